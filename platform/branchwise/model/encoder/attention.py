"""Many sequences in one pass, end to end with no padding, each attending only to itself.

Shapes: T tokens, N sequences in a group, L their length, H heads, D head width, E = H * D.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.tokenizer import Tokens

MIN_PADDED = 16
MIN_DENSE_TOKENS = 64
# Past this, attending to every masked token costs more than a graph saves.
MAX_DENSE_TOKENS = 1024


def pads_attention(device: torch.device) -> bool:
    """A GPU pays for each kernel and a CPU for each token, so a GPU attends in a few padded groups."""
    return device.type == "cuda"


def _power_of_two(length: int) -> int:
    return max(MIN_PADDED, 1 << (length - 1).bit_length())


@dataclass(frozen=True)
class _Group:
    """Neighbouring sequences that attend in one call. The tensors are None unless some are padded."""

    count: int
    length: int
    num_tokens: int
    rows_NL: Tensor | None = None
    visible_N1LL: Tensor | None = None
    real_rows: Tensor | None = None

    @classmethod
    def build(cls, lengths: Sequence[int], device: torch.device) -> "_Group":
        longest = max(lengths)
        if min(lengths) == longest:
            return cls(len(lengths), longest, sum(lengths))
        real_NL = np.arange(longest) < np.array(lengths)[:, None]
        rows_NL = real_NL.cumsum().reshape(real_NL.shape) - 1
        is_real_NL = torch.from_numpy(real_NL).to(device)
        return cls(
            len(lengths),
            longest,
            sum(lengths),
            torch.from_numpy(rows_NL).to(device),
            # Padding sees everything, so that no row of a sliding window is empty.
            is_real_NL[:, None, None, :] | ~is_real_NL[:, None, :, None],
            torch.from_numpy(np.flatnonzero(real_NL)).to(device),
        )


class SequencePack:
    """The tokens of one pass. Give it sequences in order of length, so that they attend in few calls."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        lengths = [len(sequence) for sequence in sequences]
        total = sum(lengths)
        self.longest = max(lengths)
        self.starts = np.array([0, *accumulate(lengths[:-1])])
        owners = np.arange(len(lengths)).repeat(lengths)
        tokens = np.fromiter(chain.from_iterable(sequences), np.int64, total)
        self._lengths = lengths
        self.columns_3T = np.array([tokens, np.arange(total) - self.starts[owners], owners])
        self.tokens_T, self.positions_T, self.owners_T = torch.as_tensor(
            self.columns_3T, device=device
        ).unbind()

    @cached_property
    def _groups(self) -> list[_Group]:
        device = self.tokens_T.device
        by_size = groupby(self._lengths, _power_of_two if pads_attention(device) else None)
        return [_Group.build(list(alike), device) for _, alike in by_size]

    def padded(self) -> Tensor:
        """Returns, on the host, the columns of a `DensePack` with one of a few sizes."""
        count = len(self.tokens_T)
        size = max(MIN_DENSE_TOKENS, _power_of_two(count))
        columns_3T = F.pad(torch.from_numpy(self.columns_3T), (0, size - count))
        columns_3T[2, count:] = -1
        return columns_3T

    def attend(
        self, projected_T3HD: Tensor, bias_1HLL: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        """Returns attention's output (T, E). `reach` is how far a token sees each way."""
        dtype = projected_T3HD.dtype
        # On CPU the backward pass takes eight times as long in bf16.
        if projected_T3HD.requires_grad and projected_T3HD.is_cpu and dtype != torch.float32:
            bias_1HLL = None if bias_1HLL is None else bias_1HLL.float()
            return self.attend(projected_T3HD.float(), bias_1HLL, reach).to(dtype)
        outputs = []
        parts = projected_T3HD.split([group.num_tokens for group in self._groups])
        for group, part in zip(self._groups, parts, strict=True):
            if group.rows_NL is None:
                part_NL3HD = part.unflatten(0, (group.count, group.length))
            else:
                part_NL3HD = part[group.rows_NL]
            query_NHLD, key_NHLD, value_NHLD = part_NL3HD.permute(2, 0, 3, 1, 4).unbind()
            mask = _mask(group, bias_1HLL, reach, part.device)
            mixed_NHLD = F.scaled_dot_product_attention(query_NHLD, key_NHLD, value_NHLD, mask)
            mixed = mixed_NHLD.transpose(1, 2).reshape(group.count * group.length, -1)
            outputs.append(mixed if group.real_rows is None else mixed[group.real_rows])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class DensePack:
    """A small pass as one sequence, in which a mask keeps the texts apart. Its shape is only its length."""

    def __init__(self, columns_3T: Tensor) -> None:
        self.tokens_T, self.positions_T, owners_T = columns_3T
        self.longest = len(owners_T)
        self._together_TT = owners_T == owners_T[:, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, projected_T3HD: Tensor, bias_1HLL: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        """Within a text, tokens are as far apart here as there, so a relative bias and a window still fit."""
        if reach not in self._masks:
            visible_TT = self._together_TT if reach is None else self._together_TT.triu(-reach).tril(reach)
            bias = projected_T3HD.new_zeros(()) if bias_1HLL is None else bias_1HLL
            self._masks[reach] = torch.where(visible_TT, bias, -torch.inf)
        query, key, value = projected_T3HD[None].permute(2, 0, 3, 1, 4).unbind()
        mixed_HTD = F.scaled_dot_product_attention(query, key, value, self._masks[reach])[0]
        return mixed_HTD.transpose(0, 1).flatten(1)


def find_types(pack: SequencePack | DensePack, separator: int) -> Tensor:
    """Returns 1 for each token that follows a separator in its own sequence, and 0 for the others."""
    is_separator_T = (pack.tokens_T == separator).long()
    earlier_T = is_separator_T.cumsum(0) - is_separator_T
    starts_T = torch.arange(len(earlier_T), device=earlier_T.device) - pack.positions_T
    return (earlier_T > earlier_T[starts_T]).long()


def _mask(group: _Group, bias_1HLL: Tensor | None, reach: int | None, device: torch.device) -> Tensor | None:
    length = group.length
    visible = group.visible_N1LL
    if reach is not None and length > reach + 1:
        near_LL = torch.ones(length, length, dtype=torch.bool, device=device).triu(-reach).tril(reach)
        visible = near_LL if visible is None else visible & near_LL
    if bias_1HLL is None:
        return visible
    bias = bias_1HLL[..., :length, :length]
    return bias.contiguous() if visible is None else torch.where(visible, bias, -torch.inf)
