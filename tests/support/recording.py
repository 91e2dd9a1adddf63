"""A stand-in for CUDA graphs on any device. It too replays operators, and not the Python around them."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from branchwise.model import graphs
from branchwise.model.tree.attention import flex
from branchwise.model.tree.engine import runners, shared

aten = torch.ops.aten
# The kernels behind one operator of our own, with the one that clears their output.
SCAN_LAUNCHES = 5
_NO_KERNEL = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)


class Recording(TorchDispatchMode):
    """Lists the operators that run, down to those that have a kernel."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:
                return operator.decompose(*arguments, **options)
        if operator is aten._to_copy.default and arguments[0].is_meta and str(options.get("device")) == "cpu":
            result = torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        else:
            result = operator(*arguments, **options)
        self.calls.append((operator, arguments, options, result))
        return result

    def tensors(self, call):
        return [leaf for leaf in tree_leaves(call) if torch.is_tensor(leaf)]

    def count_launches(self, device):
        return sum(
            SCAN_LAUNCHES if "tree_scan" in call[0].name() else 1
            for call in self.calls
            if not (call[0].is_view or call[0].overloadpacket in _NO_KERNEL)
            and any(tensor.device == device and tensor.numel() for tensor in self.tensors(call))
        )

    def outline(self):
        """All that a graph would freeze: each operator with its shapes and its plain arguments."""
        return [str(tree_map_only(torch.Tensor, lambda each: tuple(each.shape), call)) for call in self.calls]


def capture(work, inputs):
    with Recording() as recording:
        outputs = work(inputs)
    for call in recording.calls:
        assert call[0] not in (aten._local_scalar_dense.default, aten.nonzero.default), (
            "it waits for the device"
        )
        on_host = [
            tensor for tensor in recording.tensors(call) if tensor.dim() and tensor.device != inputs.device
        ]
        assert not on_host, f"{call[0]} reads or writes the host's memory"

    def replay():
        if inputs.is_meta:
            inputs.add_(0)  # the one launch
            return
        fresh = {}

        def latest(tensor):
            return fresh.get(id(tensor), tensor)

        for operator, arguments, options, result in recording.calls:
            now = tree_map_only(torch.Tensor, latest, (arguments, options))
            fresh |= zip(map(id, tree_leaves(result)), tree_leaves(operator(*now[0], **now[1])), strict=True)
        outputs.copy_(fresh[id(outputs)])

    return replay, outputs


def dense_attention(query, key, value, block_mask, scale, **unused):
    """In place of FlexAttention's compiled kernel, which no recording can look into."""
    assert block_mask.kv_indices.device == query.device
    queries, keys = (torch.arange(each.shape[2], device=query.device) for each in (query, key))
    mask = block_mask.mask_mod(0, 0, queries[:, None], keys)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def with_graphs(monkeypatch, device):
    monkeypatch.setitem(graphs.CAPTURERS, device, lambda: capture)
    monkeypatch.setitem(shared.RUNNERS, device, runners.BucketedRunner)
    monkeypatch.setattr(flex, "_compiled_attention", lambda: dense_attention)
    if device == "meta":  # which has no numbers to compare
        monkeypatch.setattr(graphs, "agree", lambda *_: True)
