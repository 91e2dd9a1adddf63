"""Lets the leaves of a Choice affect each other's odds. Nothing in it knows their order.

Shapes: Q questions, K the most options, E model width, U this module's width, H heads, D head width.
"""

import torch
from torch import Tensor, nn

WIDTH = 128
HEADS = 4
MIN_VARIANCE = 1e-3  # so that rounding errors between equal leaves stay small


def _differences(options_QKE: Tensor, real_QK: Tensor) -> Tensor:
    """Returns each option's difference from its question's mean, scaled to unit size.

    A question's leaves can be 95% alike, and that common part would saturate the tanh within a few steps.
    """
    shares_QK1 = (real_QK / real_QK.sum(-1, keepdim=True))[..., None]
    centred_QKE = options_QKE - (shares_QK1 * options_QKE).sum(1, keepdim=True)
    variance_Q11 = (shares_QK1 * centred_QKE.square()).sum(1, keepdim=True).mean(2, keepdim=True)
    return centred_QKE * (variance_Q11 + MIN_VARIANCE).rsqrt()


class SetAttention(nn.Module):
    """Attention among options, in plain layers: ZeRO-3 misses the weights of `nn.MultiheadAttention`."""

    def __init__(self, model_width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(model_width + 1, WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.shift = nn.Linear(WIDTH, 1, bias=False)
        nn.init.zeros_(self.shift.weight)

    def forward(self, options_QKE: Tensor, real_QK: Tensor) -> Tensor:
        """Returns what to add to each option's logit."""
        log_count_QK1 = real_QK.sum(-1).log()[:, None, None].expand(*real_QK.shape, 1)
        inputs = torch.cat([_differences(options_QKE.float(), real_QK), log_count_QK1], -1)
        options_QKU = self.narrow(inputs.to(options_QKE.dtype))
        by_head = self.query_key_value(options_QKU).unflatten(-1, (3, HEADS, WIDTH // HEADS))
        query_QHKD, key_QHKD, value_QHKD = by_head.permute(2, 0, 3, 1, 4)
        scores_QHKK = query_QHKD @ key_QHKD.mT / (WIDTH // HEADS) ** 0.5
        weights_QHKK = scores_QHKK.masked_fill(~real_QK[:, None, None], -torch.inf).softmax(-1)
        others_QKU = self.mix((weights_QHKK @ value_QHKD).transpose(1, 2).flatten(2))
        return self.shift(torch.tanh(options_QKU + others_QKU))[..., 0]
