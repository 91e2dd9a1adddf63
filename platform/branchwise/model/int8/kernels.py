"""The steps of a layer in int8. A step that feeds a product hands it bytes, and no floats in between.

Shapes: T rows, K inputs, N outputs, H heads, D head width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from branchwise.model.int8 import rows
from branchwise.model.int8.products import pack_weights
from branchwise.model.int8.rows import Quantised
from branchwise.model.kernels import Activation, Kernels, Step

# The a, b and c with which x * sigmoid(a x + b x^3 + c x^5) is SiLU, GELU's tanh form, and nearly GELU.
_CURVES = np.array([(1, 0, 0), (1.5957691, 0.0713548, 0), (1.5950158, 0.0740113, -0.000703)], np.float32)
_MAX_CURVE_ERROR = 1e-4


def as_array(tensor: Tensor) -> ndarray:
    """Returns it contiguous, or numba would compile a slower kernel for it."""
    return np.ascontiguousarray(tensor.numpy())


def _quantised(inputs: Tensor | Quantised) -> Quantised:
    return inputs if isinstance(inputs, Quantised) else rows.quantise(as_array(inputs))


class Int8Projection:
    """A linear map with a scale for each row of its weights, and for each row of its inputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        bytes_NP, scales_N = rows.quantise_weights(as_array(weight.detach()))
        bias_N = np.zeros_like(scales_N) if bias is None else as_array(bias.detach())
        self.weights = pack_weights(bytes_NP, scales_N, bias_N)

    def __call__(self, inputs: Tensor | Quantised) -> Tensor:
        return torch.from_numpy(rows.project(_quantised(inputs), self.weights))


def find_curve(function: Callable[[Tensor], Tensor]) -> ndarray | None:
    """Returns the curve that is this activation, or None if it is some other."""
    x = torch.linspace(-6, 6, 121)
    for curve in _CURVES:
        linear, cubic, quintic = curve.tolist()
        drawn = x * (linear * x + cubic * x**3 + quintic * x**5).sigmoid()
        if (drawn - function(x)).abs().max() < _MAX_CURVE_ERROR:
            return curve
    return None


class Int8Kernels(Kernels):
    """Fused steps around int8 products. The residual stream and attention stay in fp32."""

    def projection(self, weight: Tensor, bias: Tensor | None) -> Step:
        return Int8Projection(weight, bias)

    def input_norm(self, weight: Tensor, epsilon: float) -> Step:
        return partial(self._norm, as_array(weight), epsilon)

    def _norm(self, weight_K: ndarray, epsilon: float, inputs_TK: Tensor) -> Quantised:
        return rows.norm_and_quantise(as_array(inputs_TK), weight_K, epsilon)

    def activation(self, function: Step, is_gated: bool) -> Activation:
        curve = find_curve(function)
        if curve is None:
            return super().activation(function, is_gated)
        return partial(self._activate, curve, is_gated)

    def _activate(self, curve: ndarray, is_gated: bool, up: Any, inputs: Any) -> Quantised:
        return rows.project_and_activate(_quantised(inputs), up.weights, curve, is_gated)

    def rotate(self, heads_THD: Tensor, chosen: slice, turns: Tensor) -> None:
        first, end, _ = chosen.indices(heads_THD.shape[1])
        rows.rotate(heads_THD.numpy().view(np.complex64), first, end, as_array(turns))
