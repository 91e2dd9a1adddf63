"""Finding out before the first step whether a machine can do every phase of a run.

Each phase's memory is estimated from the backbone's shape. Each is then tried on a stand-in: two narrow
random layers with the backbone's own attention heads, on which a GPU's kernels depend.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from branchwise.artifacts.backbones import load_network
from branchwise.cluster import ray_compat
from branchwise.errors import BranchwiseError, first_line
from branchwise.model.compute import Compute
from branchwise.model.family import choose_family, get_family
from branchwise.model.spec import DEFAULT_ENGINE, Backbone, EngineSettings, ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.quality.checks import suite
from branchwise.quality.checks.mechanism import make_request
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from branchwise_pipelines.recipe.training import Tune
from branchwise_pipelines.train.memory import GIB, OVERHEAD_BYTES, Setting

_REQUEST = make_request("Red.", {"q": {"type": "choice", "criteria": {"red": None, "blue": None}}})


@dataclass(frozen=True)
class Machine:
    """A machine's memory, in bytes."""

    gpu: float | None
    host: float

    @classmethod
    def this(cls) -> "Machine":
        return cls(Compute.for_inference().gpu_bytes(), ray_compat.machine_memory())


@dataclass(frozen=True)
class Phase:
    """A phase of a run, with its peak memory in bytes."""

    name: str
    gpu: float
    """On each card. 0 where the CPU computes."""
    host: float
    """Of all its processes on one node."""

    def __str__(self) -> str:
        on_gpu = f"{self.gpu / GIB:.1f} GiB a GPU and " if self.gpu else ""
        return f"{self.name}: {on_gpu}{self.host / GIB:.1f} GiB on the host"


def shortfalls(phases: Iterable[Phase], machine: Machine) -> list[str]:
    return [
        f"{phase.name} needs about {need / GIB:.1f} GiB of {kind} memory, and there is {capacity / GIB:.1f}"
        for phase in phases
        for kind, need, capacity in (("GPU", phase.gpu, machine.gpu or 0), ("host", phase.host, machine.host))
        if need > capacity
    ]


def training(setting: Setting, tune: Tune, tokens: int, checkpointing: bool, workers_here: int) -> Phase:
    name = f"tuning ({tune})"
    need = setting.need(tune, tokens, checkpointing).total
    if setting.compute.is_gpu:
        return Phase(name, need, workers_here * setting.host_bytes(tune))
    return Phase(name, 0, workers_here * need)


def finishing(config: Any, path_tokens: int, longest_record: int, compute: Compute) -> list[Phase]:
    """Returns the phases that `run` goes through after training."""
    checked_tokens = min(path_tokens, suite.count_path_tokens(longest_record))
    return [
        _engine("evaluation", config, compute, path_tokens, DEFAULT_ENGINE),
        _engine("checking in fp32", config, compute.in_fp32(), checked_tokens, suite.SETTINGS),
    ]


def serving(config: Any, path_tokens: int, compute: Compute) -> Phase:
    """Returns the phase of one replica that serves with the default cache."""
    return _engine("serving", config, compute, path_tokens, DEFAULT_ENGINE)


def _engine(name: str, config: Any, compute: Compute, path_tokens: int, settings: EngineSettings) -> Phase:
    family = choose_family(config)
    shape = family.shape(config)
    weights = shape.weights * compute.dtype.itemsize
    activations = settings.pack_tokens * shape.activations * torch.float32.itemsize
    if not compute.is_gpu:  # a CPU pays only for the part of the cache that it fills
        return Phase(name, 0, weights + activations + OVERHEAD_BYTES)
    cache = family.gpu_cache_bytes(shape, compute.dtype.itemsize, path_tokens, settings)
    # The weights are whole on the host before they move.
    return Phase(name, weights + cache + activations + OVERHEAD_BYTES, weights + OVERHEAD_BYTES)


@dataclass(frozen=True)
class StandIn:
    """A tiny random model with the backbone's attention heads, on which each phase is tried."""

    spec: ModelSpec
    tokenizer: SafeTokenizer
    head_width: int

    def learn(self, compute: Compute) -> None:
        with self._trying("Training", compute):
            model = load_network(self.spec, self.tokenizer, compute).to(compute.device)
            model.backbone.requires_grad_(True)
            model([model.renderer.render(_REQUEST)]).sum().backward()
            gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            if not all(gradient.isfinite().all() for gradient in gradients):
                raise ValueError("a gradient is not finite.")

    def answer(self) -> None:
        compute = Compute.for_inference()
        with self._trying("Answering", compute):
            network = load_network(self.spec, self.tokenizer, compute)
            engine = get_family(self.spec).engine(network, EngineSettings(cache_mb=1))
            for _ in ("cold", "cached", "captured"):
                engine.logits([engine.renderer.render(_REQUEST)])

    def check(self) -> None:
        compute = Compute.for_inference("fp32")
        with self._trying("The checks", compute):
            network = load_network(self.spec, self.tokenizer, compute)
            checks = run_checks(engine_for_checks(network, []))
            if not (checks["isolation"]["passed"] and checks["packed"]["passed"]):
                raise ValueError("questions in one pass change each other's answers.")

    @contextmanager
    def _trying(self, phase: str, compute: Compute) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = first_line(error)
            raise BranchwiseError(
                f"{phase} would fail here, in {compute.precision} with heads of {self.head_width}: {reason}"
            ) from error


@contextmanager
def stand_in(config: Any, spec: ModelSpec, tokenizer: SafeTokenizer) -> Iterator[StandIn]:
    family = get_family(spec)
    with TemporaryDirectory() as folder, torch.random.fork_rng([]):
        small_config, weights = family.create_stand_in(config)
        # Not `save_pretrained`, which writes on the first of a run's workers only.
        small_config.to_json_file(Path(folder, CONFIG_NAME))
        save_file(weights, Path(folder, SAFE_WEIGHTS_NAME))
        small = spec.model_copy(update={"backbone": Backbone(name=folder)})
        yield StandIn(small, tokenizer, family.shape(config).head_width)
    gc.collect()
    torch.cuda.empty_cache()
