"""Training's matrix products on CPU, through oneDNN.

torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors. There oneDNN is twice as
fast, and with AVX2 alone it is about a tenth faster.
"""

from typing import Any

import torch
from torch import Tensor, nn


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """Returns `gradient.T @ inputs`. The narrower of the two goes first, since that one is copied."""
    if gradient.shape[1] <= inputs.shape[1]:
        return _product(gradient.T, inputs.T)
    return _product(inputs.T, gradient.T).T


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The parameter itself and no view of it, so that ZeRO-3 can empty it until the backward pass.
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        of_inputs, of_weight, of_bias = context.needs_input_grad
        return (
            _product(gradient, weight.T) if of_inputs else None,
            _weight_gradient(rows, inputs.flatten(0, -2)) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs, self.weight, self.bias)


def install(backbone: nn.Module) -> None:
    if torch.backends.mkldnn.is_available():
        for module in backbone.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear
