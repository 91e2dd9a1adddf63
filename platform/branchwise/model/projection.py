"""A frozen linear map for inference. On CPU oneDNN holds it prepacked and fuses what follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The row count that oneDNN lays the weights out for. Any other count works with the same layout.
_TYPICAL_ROWS = 512
# By transformers' name: the function, and oneDNN's name and algorithm for it.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], str, str]] = {
    "silu": (F.silu, "swish", ""),
    "gelu": (F.gelu, "gelu", "none"),
    "gelu_pytorch_tanh": (partial(F.gelu, approximate="tanh"), "gelu", "tanh"),
}


def activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_act", None) or config.hidden_activation)


class Projection:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._prepacked = weight.is_cpu and torch.backends.mkldnn.is_available()
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if self._prepacked else weight
        )
        self._bias = bias

    def __call__(self, inputs: Tensor, activation: str | None = None) -> Tensor:
        function, name, algorithm = ACTIVATIONS[activation] if activation else (None, "none", "")
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, name, [], algorithm)
        outputs = F.linear(inputs, self._weight, self._bias)
        return function(outputs) if function else outputs

    def combined(self, inputs: Tensor, operation: str, other: Tensor) -> Tensor:
        """The projection, then `add` or `mul` with `other`."""
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise.binary(
                inputs, other, self._weight, self._bias, operation
            )
        return getattr(self(inputs), f"{operation}_")(other)
