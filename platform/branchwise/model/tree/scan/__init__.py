"""The recurrence on a GPU, in four kernels that read the chunks' plan from the device.

So a pass's shape depends on its number of tokens alone, and a graph can replay it for any tree.
flash-linear-attention's kernels know only sequences: each branch would be one, with a copy of the state.

Shapes: T tokens, H value heads, K key width, V value width, X convolved channels, W the convolution's width.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.errors import first_line
from branchwise.model import graphs
from branchwise.model.spec import SnapshotShape
from branchwise.model.tree.chunks import CHUNK_TOKENS, ChunkPlan
from branchwise.model.tree.forest import extend
from branchwise.model.tree.recurrence import DeltaRule, TreeRecurrence
from branchwise.model.tree.snapshot_pool import EMPTY_SLOT, SnapshotPool

# The forks that a pass can have open at once. One with more gets more, and so a shape of its own.
MIN_SCRATCH_STATES = 8

logger = logging.getLogger(__name__)


class ScanPlan(NamedTuple):
    """A `ChunkPlan` as flat tensors, padded to sizes that follow from the number of tokens.

    A state is named by its slot in the pool, or by -1, -2 and so on in the pass's scratch.
    """

    counts: Tensor
    """The numbers of chunks and of exports."""
    windows: Tensor
    """(W, T): a token, or else -1, -2 and so on for the rows of the pool's tails."""
    ends: Tensor
    chunks: Tensor
    """(T, 4): each one's first token, its length, its start state, and where its exports end."""
    exports: Tensor
    """(T, 2): a token, and the state that is written after it."""
    scratch: Tensor
    """As long as there are scratch states."""

    def to(self, device: torch.device) -> "ScanPlan":
        return ScanPlan(*(tensor.to(device) for tensor in self))


def lay_out_scan(plan: ChunkPlan, num_tokens: int) -> ScanPlan:
    states = {plan.zero_row: EMPTY_SLOT} | plan.past | plan.wanted
    last_users = {chunk.origin: chunk for chunk in plan.chunks}
    free: list[int] = []
    num_scratch = 0
    chunks = []
    exports = []
    for chunk in plan.chunks:
        origin = states[chunk.origin]
        if origin < 0 and last_users[chunk.origin] is chunk:
            free.append(origin)
        for token in chunk.exported:
            if token not in states:
                num_scratch += not free
                states[token] = free.pop() if free else -num_scratch
            exports.append((token, states[token]))
        chunks.append((chunk.start, chunk.length, origin, len(exports)))

    tail = len(plan.windows_WT) - 1
    slots = np.array([*plan.past.values(), EMPTY_SLOT])
    rows = np.concatenate(
        [np.arange(plan.num_tokens), -1 - (slots[:, None] * tail + np.arange(tail)).ravel()]
    )
    padding = (0, num_tokens - plan.num_tokens)

    def padded(values: Sequence[tuple[int, ...]], width: int) -> Tensor:
        return F.pad(
            torch.tensor(values, dtype=torch.long).flatten(), (0, width * (num_tokens - len(values)))
        )

    return ScanPlan(
        torch.tensor([len(chunks), len(exports)]),
        F.pad(torch.from_numpy(rows[plan.windows_WT]), padding, value=int(rows[plan.zero_row])).flatten(),
        F.pad(torch.from_numpy(plan.ends_T), padding),
        padded(chunks, 4),
        padded(exports, 2),
        torch.zeros(max(MIN_SCRATCH_STATES, 1 << (num_scratch - 1).bit_length()), dtype=torch.long),
    )


@torch.library.custom_op("branchwise::tree_scan", mutates_args=("states", "tails"))
def _scan(
    by_token: list[Tensor], weights: list[Tensor], plan: list[Tensor], states: Tensor, tails: Tensor
) -> Tensor:
    from branchwise.model.tree.scan.kernels import launch  # only a GPU's torch brings Triton

    return launch(by_token, weights, plan, states, tails, CHUNK_TOKENS)


@_scan.register_fake
def _scan_without_values(
    by_token: list[Tensor], weights: list[Tensor], plan: list[Tensor], states: Tensor, tails: Tensor
) -> Tensor:
    return states.new_empty(len(by_token[0]), states.shape[1], states.shape[3])


def scan(
    plan: ScanPlan,
    pool: SnapshotPool,
    rule: DeltaRule,
    inputs_TX: Tensor,
    decays_TH: Tensor,
    rates_TH: Tensor,
) -> Tensor:
    """Given its plan and its pool, it is a `Recurrence`."""
    weights = [rule.filters_WX, rule.decay_rates_H, rule.decay_bias_H]
    return _scan([inputs_TX, decays_TH, rates_TH], weights, list(plan), *pool.get_layer(rule.number))


def check_scan(rule: DeltaRule, shape: SnapshotShape, dtype: torch.dtype) -> bool:
    """Whether the kernels run here, and agree with the plain recurrence on a tree with every kind of fork."""
    device = rule.filters_WX.device
    past = extend(None, [0])
    long = extend(past, [1] * 70)
    state = extend(long, [2] * 80)
    segments = [
        long,
        state,
        extend(state, [3] * 5),
        extend(state, [4] * 2),
        extend(long, [5]),
        extend(None, [6] * 9),
    ]
    plan = ChunkPlan(segments, len(rule.filters_WX), {past.key: 1}, {state.key: 2})
    heads = len(rule.decay_rates_H)
    widths = [shape.tail[1], heads, heads]
    by_token = torch.randn(256, sum(widths), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    results = []
    for is_plain in (True, False):
        pool = SnapshotPool(replace(shape, layers=[rule.number]), 2, device)
        for part in pool.get_layer(rule.number):
            part[1:] = torch.randn(part[1:].shape, generator=torch.Generator().manual_seed(1)).to(device)
        if is_plain:
            read = TreeRecurrence(plan, device, pool)(rule, *by_token.split(widths, 1))
        else:
            on_device = lay_out_scan(plan, len(by_token)).to(device)
            try:
                read = scan(on_device, pool, rule, *by_token.split(widths, 1))
            except Exception as error:  # a compiler may raise anything
                return _give_up(f"do not run here ({first_line(error)})")
        results.append([read, *(part[2] for part in pool.get_layer(rule.number))])
    if all(graphs.agree(found, expected, dtype) for expected, found in zip(*results, strict=True)):
        return True
    return _give_up("differ from the plain path")


def _give_up(fault: str) -> bool:
    logger.warning(
        "Warning: the linear layers' kernels %s, so this model runs without them, and slowly.", fault
    )
    return False
