"""A frozen linear map for inference. On CPU oneDNN holds its weights prepacked.

oneDNN can also fuse an activation or a sum into the product, but on AVX2 that measured slower than doing
them in place afterwards.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The row count that oneDNN lays the weights out for. Any other count works with the same layout.
TYPICAL_ROWS = 512

# oneDNN compiles about 1 MB of code for each shape, and torch keeps 1,024 more in each thread. Compiling
# takes as long as a short text's pass, so there is room for the four products of 64 lengths.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def _can_prepack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Projection:
    """A linear map whose weights are prepacked where oneDNN can do that."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._prepacked = _can_prepack(weight)
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS) if self._prepacked else weight
        )
        self._bias = bias

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._weight.dtype)
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return F.linear(inputs, self._weight, self._bias)


def read_update(linear: Any) -> tuple[Tensor, Tensor]:
    """Returns a map's low-rank update. It has rank 0 where a published adapter leaves the map out."""
    if not hasattr(linear, "lora_A"):
        return torch.empty(0, linear.in_features), torch.empty(linear.out_features, 0)
    return linear.lora_A.default.weight, linear.lora_B.default.weight * linear.scaling["default"]


class Updated:
    """A projection plus a low-rank update that is not merged into it."""

    def __init__(self, base: Callable[[Tensor], Tensor], down: Tensor, up: Tensor) -> None:
        self._base = base
        self._down = down
        self._up = up

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._down.dtype)
        return self._base(inputs).addmm_(F.linear(inputs, self._down), self._up.T)
