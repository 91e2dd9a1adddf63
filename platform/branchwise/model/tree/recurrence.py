"""Linear attention on the tree: the gated delta rule, in which each token goes on from its parent's state.

The rule's chunked form holds for a tree. A chunk is a run of tokens that hang from one start state. Within
it, the ancestor mask takes the place of the causal triangle, and sums along the path take the place of
running sums. So short questions share a chunk, and the state that they fork from is never copied.

Shapes: T tokens, N chunks, C their length, H value heads, K key width, V value width, X convolved channels,
W the convolution's width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.tree.chunks import ChunkPlan
from branchwise.model.tree.snapshot_pool import SnapshotPool

_NO_SNAPSHOTS = torch.empty(0), torch.empty(0)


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
    def build(cls, module: Any, device: torch.device) -> Self:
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


Recurrence = Callable[[DeltaRule, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's rule, inputs (T, X), decays and rates (T, H), and returns the tokens' reads (T, H, V)."""


@dataclass(frozen=True)
class _Level:
    """Chunks whose start states are all known once the levels before are done."""

    origins: list[int]
    exported: list[int]
    """The tokens after which the state is needed: by a later chunk, or for a snapshot."""
    chunks: Tensor
    offsets: Tensor


class TreeRecurrence:
    """One pack's recurrence in torch's own operators, a level of chunks at a time. It serves every layer."""

    def __init__(self, plan: ChunkPlan, device: torch.device, pool: SnapshotPool | None = None) -> None:
        """`pool` is needed if the plan reads or writes snapshots."""
        self._plan = plan
        self._pool = pool
        self._windows_WT = torch.from_numpy(plan.windows_WT).to(device)
        chunks = sorted(plan.chunks, key=lambda chunk: chunk.level)
        offsets_C = np.arange(max(chunk.length for chunk in chunks))
        starts_N1, lengths_N1 = np.array([(chunk.start, chunk.length) for chunk in chunks]).T[..., None]
        # Padding repeats the first token, and no real token has it for an ancestor.
        is_real_NC = offsets_C < lengths_N1
        tokens_NC = np.where(is_real_NC, starts_N1 + offsets_C, 0)
        ends_NC = np.where(
            is_real_NC, np.minimum(plan.ends_T[tokens_NC] - starts_N1, lengths_N1), offsets_C + 1
        )
        ancestors_NCC = (offsets_C <= offsets_C[:, None]) & (offsets_C[:, None] < ends_NC[:, None])
        indices_T = np.empty(plan.num_tokens, np.int64)
        indices_T[tokens_NC[is_real_NC]] = np.flatnonzero(is_real_NC)
        self._tokens_NC = torch.from_numpy(tokens_NC).to(device)
        self._ancestors_N1CC = torch.from_numpy(ancestors_NCC[:, None]).to(device)
        self._indices_T = torch.from_numpy(indices_T).to(device)

        self._levels = []
        for _, grouped in groupby(chunks, lambda chunk: chunk.level):
            alike = list(grouped)
            exports = [
                (token, number, token - chunk.start)
                for number, chunk in enumerate(alike)
                for token in chunk.exported
            ]
            _, numbers, offsets = torch.tensor(exports, dtype=torch.long, device=device).view(-1, 3).T
            origins = [chunk.origin for chunk in alike]
            self._levels.append(_Level(origins, [token for token, _, _ in exports], numbers, offsets))

    def __call__(self, rule: DeltaRule, inputs_TX: Tensor, decays_TH: Tensor, rates_TH: Tensor) -> Tensor:
        """Returns what each token reads from its state (T, H, V), in fp32. Padding reads zeros."""
        count = self._plan.num_tokens
        heads = len(rule.decay_rates_H)
        states_SHKV, tails_SWX = self._pool.get_layer(rule.number) if self._pool else _NO_SNAPSHOTS
        tails = [tails_SWX[slot] for slot in self._plan.past.values()]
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
        states = {row: states_SHKV[slot] for row, slot in self._plan.past.items()}
        chunked = (part[self._tokens_NC].transpose(1, 2).contiguous() for part in by_token)
        read_NHCV = self._delta_rule(states, *chunked)

        for token, slot in self._plan.wanted.items():
            states_SHKV[slot] = states[token]
            tails_SWX[slot] = rows[self._windows_WT[1:, token]]
        read_THV = read_NHCV.transpose(1, 2).flatten(0, 1)[self._indices_T] * rule.key_width**-0.5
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

        states[self._plan.zero_row] = keys_NHCK.new_zeros(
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


def install(module: Any) -> None:
    """Has a stock linear layer follow the tree whenever its model is called with a `recurrence`."""
    stock_forward = module.forward

    def forward(hidden_states: Tensor, recurrence: TreeRecurrence | None = None, **others: Any) -> Any:
        if recurrence is None:
            return stock_forward(hidden_states, **others)
        inputs = hidden_states[0]
        projected = module.in_proj_qkv(inputs), module.in_proj_a(inputs), module.in_proj_b(inputs)
        read_THV = recurrence(DeltaRule.build(module, inputs.device), *projected).to(inputs.dtype)
        gated_THV = module.norm(read_THV, module.in_proj_z(inputs).view_as(read_THV))
        return module.out_proj(gated_THV.flatten(1))[None]

    module.forward = forward
