"""Linear attention on the tree: the gated delta rule, in which each token goes on from its parent's state.

The rule's chunked form holds for a tree. A chunk is a run of tokens that hang from one start state. Within
it, the ancestor mask takes the place of the causal triangle, and sums along the path take the place of
running sums. So short questions share a chunk, and the state that they fork from is never copied.

Shapes: T tokens, N chunks, C their length, H value heads, K key width, V value width, X convolved channels,
W the convolution's width.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.tree.forest import Segment

CHUNK_TOKENS = 64


class LayerState(NamedTuple):
    """All that one layer remembers of a path."""

    state_HKV: Tensor
    tail: Tensor
    """The convolution's last W - 1 inputs, the oldest first."""


Snapshot = dict[int, LayerState]
"""Each linear layer's state at the end of a segment, by the layer's number."""


@dataclass(frozen=True)
class DeltaRule:
    """What a linear layer holds between its input projections and its output norm."""

    number: int
    key_heads: int
    key_width: int
    filters_WX: Tensor
    activation: Callable[[Tensor], Tensor]
    decay_rates_H: Tensor
    decay_bias_H: Tensor

    @classmethod
    def of(cls, module: Any, device: torch.device) -> Self:
        from transformers.activations import ACT2FN

        return cls(
            module.layer_idx,
            module.num_k_heads,
            module.head_k_dim,
            module.conv1d.weight[:, 0].T.float().contiguous().to(device),
            ACT2FN[module.activation],
            module.A_log.float().exp().to(device),
            module.dt_bias.float().to(device),
        )


@dataclass
class _Chunk:
    origin: int
    """The row whose state it starts from."""
    start: int
    level: int
    """How many chunks of this pack come before it on its path."""
    length: int = 0


@dataclass(frozen=True)
class _Level:
    """Chunks whose start states are all known once the levels before are done."""

    origins: list[int]
    exported: list[int]
    """The tokens after which the state is needed: by a later chunk, or for a snapshot."""
    chunks: Tensor
    offsets: Tensor


def _chunks(parents: Sequence[int]) -> list[_Chunk]:
    """Cuts the tokens, whose parents are given, into chunks. A parent past the tokens is outside the pack."""
    chunks: list[_Chunk] = []
    levels: list[int] = []
    for token, parent in enumerate(parents):
        last = chunks[-1] if chunks else None
        joins = (
            last and last.length < CHUNK_TOKENS and (parent == last.origin or last.start <= parent < token)
        )
        if not joins:
            chunks.append(_Chunk(parent, token, levels[parent] + 1 if parent < token else 0))
        chunks[-1].length += 1
        levels.append(chunks[-1].level)
    return sorted(chunks, key=lambda chunk: chunk.level)


class TreeRecurrence:
    """One pack's plan, which serves every linear layer.

    Its rows are the pack's tokens, then the tails of the snapshots that it goes on from, then a row of zeros.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        conv_width: int,
        device: torch.device,
        past: Mapping[bytes, Snapshot] | None = None,
        wanted: Sequence[bytes] = (),
    ) -> None:
        """`past` has each parent that is not among `segments`. Those in `wanted` get a snapshot."""
        past = past or {}
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        self.num_tokens = ends[-1]
        tail = conv_width - 1
        self._zero_row = self.num_tokens + tail * len(past)
        last_rows = {segment.key: end - 1 for segment, end in zip(segments, ends, strict=True)}
        last_rows |= {key: self.num_tokens + tail * place - 1 for place, key in enumerate(past, start=1)}
        self._past = {last_rows[key]: snapshot for key, snapshot in past.items()}
        self._wanted = {key: last_rows[key] for key in wanted}
        self.snapshots: dict[bytes, Snapshot] = {key: {} for key in wanted}

        parents = np.arange(-1, self._zero_row)
        parents[self.num_tokens :: tail] = self._zero_row
        for segment, end in zip(segments, ends, strict=True):
            parent = last_rows[segment.parent.key] if segment.parent else self._zero_row
            parents[end - len(segment.tokens)] = parent
        windows = [np.arange(self.num_tokens)]
        for _ in range(tail):
            windows.insert(0, parents[windows[0]])
        self._windows_WT = torch.from_numpy(np.stack(windows)).to(device)
        self._plan_chunks(parents[: self.num_tokens].tolist(), device)

    def _plan_chunks(self, parents: Sequence[int], device: torch.device) -> None:
        chunks = _chunks(parents)
        width = max(chunk.length for chunk in chunks)
        # Padding repeats the first token, and no real token has it for an ancestor.
        tokens_NC = np.zeros((len(chunks), width), np.int64)
        ancestors_NCC = np.tile(np.eye(width, dtype=bool), (len(chunks), 1, 1))
        places_T = np.empty(self.num_tokens, np.int64)
        for number, chunk in enumerate(chunks):
            for offset, token in enumerate(range(chunk.start, chunk.start + chunk.length)):
                tokens_NC[number, offset] = token
                places_T[token] = number * width + offset
                if parents[token] != chunk.origin:
                    ancestors_NCC[number, offset] |= ancestors_NCC[number, parents[token] - chunk.start]
        self._tokens_NC = torch.from_numpy(tokens_NC).to(device)
        self._ancestors_N1CC = torch.from_numpy(ancestors_NCC[:, None]).to(device)
        self._places_T = torch.from_numpy(places_T).to(device)

        needed = {chunk.origin for chunk in chunks}.union(self._wanted.values())
        self._levels = []
        for _, grouped in groupby(chunks, lambda chunk: chunk.level):
            alike = list(grouped)
            exports = [
                (chunk.start + offset, number, offset)
                for number, chunk in enumerate(alike)
                for offset in range(chunk.length)
                if chunk.start + offset in needed
            ]
            _, numbers, offsets = torch.tensor(exports, dtype=torch.long, device=device).view(-1, 3).T
            origins = [chunk.origin for chunk in alike]
            self._levels.append(_Level(origins, [token for token, _, _ in exports], numbers, offsets))

    def __call__(self, rule: DeltaRule, inputs_TX: Tensor, decays_TH: Tensor, rates_TH: Tensor) -> Tensor:
        """Returns what each token reads from its state (T, H, V), in fp32. Padding reads zeros."""
        count = self.num_tokens
        heads = len(rule.decay_rates_H)
        tails = [snapshot[rule.number].tail for snapshot in self._past.values()]
        rows = torch.cat([inputs_TX[:count].float(), *tails, torch.zeros_like(rule.filters_WX[:1])])
        mixed_TX = rows[:count] * rule.filters_WX[-1]
        for window_T, filter_X in zip(self._windows_WT[:-1], rule.filters_WX, strict=False):
            mixed_TX.addcmul_(rows.index_select(0, window_T), filter_X)
        mixed_TX = rule.activation(mixed_TX)

        split = 2 * rule.key_heads * rule.key_width
        pairs = mixed_TX[:, :split].unflatten(1, (-1, rule.key_width))
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        if heads > rule.key_heads:
            pairs = pairs.repeat_interleave(heads // rule.key_heads, 1)
        log_decays_TH = -rule.decay_rates_H * F.softplus(decays_TH[:count].float() + rule.decay_bias_H)
        by_token = (
            *pairs.chunk(2, 1),
            mixed_TX[:, split:].unflatten(1, (heads, -1)),
            log_decays_TH[..., None],
            rates_TH[:count, :, None].float().sigmoid(),
        )
        states = {row: snapshot[rule.number].state_HKV for row, snapshot in self._past.items()}
        chunked = (part[self._tokens_NC].transpose(1, 2).contiguous() for part in by_token)
        read_NHCV = self._delta_rule(states, *chunked)

        for key, token in self._wanted.items():
            tail = rows[self._windows_WT[1:, token]]
            self.snapshots[key][rule.number] = LayerState(states[token].clone(), tail)
        read_THV = read_NHCV.transpose(1, 2).flatten(0, 1)[self._places_T] * rule.key_width**-0.5
        return F.pad(read_THV, (0, 0, 0, 0, 0, len(inputs_TX) - count))

    def _delta_rule(self, states: dict[int, Tensor], *chunked: Tensor) -> Tensor:
        """Returns the chunks' outputs. `states` has those of the past, and gains the exported ones."""
        queries_NHCK, keys_NHCK, values_NHCV, log_decays_NHC1, rates_NHC1 = chunked
        ancestors_N1CC = self._ancestors_N1CC
        since_start_NHC1 = ancestors_N1CC.float() @ log_decays_NHC1
        # What is left at each token of what each of its ancestors wrote, and of the start state.
        left_NHCC = (since_start_NHC1 - since_start_NHC1.mT).masked_fill(~ancestors_N1CC, -torch.inf).exp()
        start_left_NHC1 = since_start_NHC1.exp()

        # A token writes its value, less what its key would already read. That is one triangular system.
        overlaps_NHCC = keys_NHCK @ keys_NHCK.mT * left_NHCC * rates_NHC1
        identity_CC = torch.eye(overlaps_NHCC.shape[-1], device=overlaps_NHCC.device)
        inverse_NHCC = torch.linalg.solve_triangular(
            overlaps_NHCC, identity_CC, upper=False, unitriangular=True
        )
        solver_NHCC = inverse_NHCC * rates_NHC1.mT
        attention_NHCC = queries_NHCK @ keys_NHCK.mT * left_NHCC

        states[self._zero_row] = keys_NHCK.new_zeros(
            keys_NHCK.shape[1], keys_NHCK.shape[3], values_NHCV.shape[3]
        )
        sizes = [len(level.origins) for level in self._levels]
        parts = (
            queries_NHCK,
            keys_NHCK,
            values_NHCV,
            start_left_NHC1,
            left_NHCC,
            solver_NHCC,
            attention_NHCC,
        )
        by_level = zip(self._levels, *(part.split(sizes) for part in parts), strict=True)
        outputs = []
        for level, queries, keys, values, start_left, left, solver, attention in by_level:
            starts_NHKV = torch.stack([states[origin] for origin in level.origins])
            written_NHCV = solver @ (values - start_left * (keys @ starts_NHKV))
            outputs.append(start_left * (queries @ starts_NHKV) + attention @ written_NHCV)
            if level.exported:
                chunks = level.chunks
                weighted_keys = keys[chunks] * left[chunks, :, level.offsets, :, None]
                decayed = starts_NHKV[chunks] * start_left[chunks, :, level.offsets, :, None]
                exported = decayed + weighted_keys.mT @ written_NHCV[chunks]
                states.update(zip(level.exported, exported.unbind(), strict=True))
        return torch.cat(outputs)


def use_in(module: Any) -> None:
    """Has a stock linear layer follow the tree whenever its model is called with a `recurrence`."""
    stock_forward = module.forward

    def forward(hidden_states: Tensor, recurrence: TreeRecurrence | None = None, **others: Any) -> Any:
        if recurrence is None:
            return stock_forward(hidden_states, **others)
        inputs = hidden_states[0]
        projected = module.in_proj_qkv(inputs), module.in_proj_a(inputs), module.in_proj_b(inputs)
        read_THV = recurrence(DeltaRule.of(module, inputs.device), *projected).to(inputs.dtype)
        gated_THV = module.norm(read_THV, module.in_proj_z(inputs).view_as(read_THV))
        return module.out_proj(gated_THV.flatten(1))[None]

    module.forward = forward
