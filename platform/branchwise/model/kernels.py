"""The steps that an engine's layers are made of, for each precision and device.

Shapes: T rows, H heads, D head width.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.projection import Projection

Step = Callable[[Any], Any]
"""One step on a pack's rows. What goes into a projection may be in a form that only it reads."""

Activation = Callable[[Step, Any], Any]
"""Takes a feed-forward's first projection and its input, and returns the second one's input."""

# Each backbone and each precision compiles a few kernels, and torch's own limit would fail the ninth.
RECOMPILE_LIMIT = 1024


def rms_norm(weight: Tensor, epsilon: float, inputs: Tensor) -> Tensor:
    return F.rms_norm(inputs.float(), weight.shape, weight, epsilon)


def activate(function: Step, is_gated: bool, up: Step, inputs: Tensor) -> Tensor:
    """If it is gated, the second half of each row multiplies the activated first."""
    if not is_gated:
        return function(up(inputs))
    activated, gate = up(inputs).chunk(2, -1)
    return function(activated) * gate if gate.requires_grad else function(activated).mul_(gate)


class Kernels:
    """torch's own operators, in floating point."""

    def projection(self, weight: Tensor, bias: Tensor | None) -> Step:
        return Projection(weight, bias)

    def input_norm(self, weight: Tensor, epsilon: float) -> Step:
        """Returns an RMS norm whose output only projections read."""
        return partial(rms_norm, weight, epsilon)

    def activation(self, function: Step, is_gated: bool) -> Activation:
        return partial(activate, function, is_gated)

    def gated_norm(self, stock: Any) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a linear layer's output norm, which also takes its gates."""
        return stock

    def rotate(self, heads_THD: Tensor, chosen: slice, turns: Tensor) -> None:
        """Applies RoPE in place, as one complex product. The weights made the two of each pair neighbours."""
        heads = heads_THD[:, chosen, : 2 * turns.shape[1]]
        exact = heads.float()
        torch.view_as_complex(exact.unflatten(-1, (-1, 2))).mul_(turns[:, None])
        if exact is not heads:
            heads.copy_(exact)


def _gate(function: Step, inner: Tensor) -> Tensor:
    activated, gate = inner.chunk(2, -1)
    return function(activated) * gate


def _turn(heads_THD: Tensor, turns_TD2: Tensor) -> Tensor:
    """Inductor has no complex numbers."""
    real, imaginary = heads_THD.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = turns_TD2[:, None].unbind(-1)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    return turned.flatten(-2).to(heads_THD.dtype)


def _norm_and_round(weight: Tensor, epsilon: float, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return (inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(dtype)


def _norm_and_gate(weight: Tensor, epsilon: float, inputs: Tensor, gates: Tensor) -> Tensor:
    return (_norm_and_round(weight, epsilon, inputs.dtype, inputs) * F.silu(gates.float())).to(gates.dtype)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _run_compiled(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Only the number of rows may vary, so that one kernel serves every pass and every layer."""
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.dim() > 1:
            torch._dynamo.maybe_mark_dynamic(argument, 0)
    with torch._dynamo.config.patch(
        recompile_limit=RECOMPILE_LIMIT, accumulated_recompile_limit=RECOMPILE_LIMIT
    ):
        return _compiled(function)(*arguments)


class CompiledKernels(Kernels):
    """For a GPU, where each of these steps becomes one Triton kernel in place of two or three."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def input_norm(self, weight: Tensor, epsilon: float) -> Step:
        return partial(_run_compiled, _norm_and_round, weight, epsilon, self._dtype)

    def activation(self, function: Step, is_gated: bool) -> Activation:
        if not is_gated:
            return super().activation(function, is_gated)
        return lambda up, inputs: _run_compiled(_gate, function, up(inputs))

    def gated_norm(self, stock: Any) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(_run_compiled, _norm_and_gate, stock.weight.detach(), stock.variance_epsilon)

    def rotate(self, heads_THD: Tensor, chosen: slice, turns: Tensor) -> None:
        heads = heads_THD[:, chosen, : 2 * turns.shape[1]]
        heads.copy_(_run_compiled(_turn, heads, torch.view_as_real(turns)))
