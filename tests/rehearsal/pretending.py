"""Making Inductor treat CPU tensors as CUDA's, so that it writes the Triton kernels that a card would get.

It patches torch for good, so only a process of its own may use it.
"""

import ast
import inspect
import linecache
import sys
import types
from unittest import mock

import torch

from branchwise.model.tree.attention import flex


class Kernel:
    def __init__(self, source):
        # The launcher's decorator needs a driver, so only its arguments are kept.
        tree = ast.parse(source)
        entry = next(node for node in tree.body if len(getattr(node, "decorator_list", ())) == 2)
        launcher = entry.decorator_list.pop(0)
        module = sys.modules["rehearsed_kernel"] = types.ModuleType("rehearsed_kernel")
        module.__file__ = __file__
        _run(ast.unparse(tree), vars(module))
        self.function = getattr(module, entry.name)
        self.launch = {word.arg: eval(ast.unparse(word.value), vars(module)) for word in launcher.keywords}
        self.is_attention = launcher.func.attr == "template"
        self.direction = "backward" if "backward" in entry.name else "forward"

    def run(self, *arguments, stream):
        """Launches nothing."""


def pretend(card, kernel_from):
    """`kernel_from` turns the source of each of Inductor's kernels into a Kernel."""
    from torch.utils import _triton

    _triton.has_triton, _triton.triton_hash_with_backend = (lambda: True), (lambda: "rehearsal")
    from torch._inductor import async_compile, choices, config, lowering, scheduler  # noqa: F401
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
    from torch.nn.attention import flex_attention as frontend

    # As defaults, since a setting holds only in the thread that made it.
    for name, value in {"cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}.items():
        config._config[name].default = value
    torch._functorch.config._config["enable_autograd_cache"].default = False
    scheduler.has_triton, frontend._validate_device = _triton.has_triton, lambda *_: None
    _without_cpu_branch(frontend, "_apply_kernel_options")
    _without_cpu_branch(sys.modules["torch._inductor.kernel.flex.flex_attention"], "flex_attention")
    async_compile.AsyncCompile.triton = lambda self, name, source, device_str=None: kernel_from(source)

    def on_the_card(configs):
        def choose(self, width, dtype, device=None):
            with mock.patch.object(torch.cuda, "get_device_capability", return_value=card.capability):
                return configs(CUDAConfigHeuristic(), width, dtype)

        return choose

    chooser, heuristic = choices.InductorChoices, CUDAConfigHeuristic
    chooser.get_flex_attention_fwd_configs = on_the_card(heuristic.get_flex_attn_fwd_configs)
    chooser.get_flex_attention_bwd_configs = on_the_card(heuristic.get_flex_attn_bwd_configs)
    flex.shared_memory, flex.FIXED_LENGTHS = (lambda device: card.shared_memory), set()


def _without_cpu_branch(module, function):
    source = inspect.getsource(inspect.unwrap(getattr(module, function)))
    assert 'type == "cpu"' in source, f"torch has changed {function}"
    _run(source.replace('type == "cpu"', 'type == "no device"'), vars(module))


def _run(source, namespace):
    """Dynamo and Triton both read a function's source back."""
    name = f"<rehearsal {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
