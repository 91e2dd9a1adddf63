"""The Triton kernels of the gated delta rule on a tree. `recurrence.py` has the same arithmetic in torch.

`_solve` does all of a chunk's work that needs no state, for every chunk at once. What is left for `_carry`,
which takes the chunks in order, is a product with the state to read it, and two to move it on.

Shapes: T tokens, C a chunk's, H value heads, G key heads, K key width, V value width, X convolved channels,
W the convolution's width. B is a block of columns, and BK is K padded to a power of two.
"""

# Triton takes an annotation for the type of a value on the device.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

CONV_TOKENS = 16
CONV_CHANNELS = 256
# With more at a time, fp32 would not fit in the shared memory of the smaller cards.
COLUMNS = 32


@triton.jit
def _load_rows(inputs, stride, tails, rows, channels, X: tl.constexpr):
    is_token = (rows >= 0) & (channels < X)
    is_tail = (rows < 0) & (channels < X)
    own = tl.load(inputs + rows * stride + channels, is_token, 0.0).to(tl.float32)
    return own + tl.load(tails + (-1 - rows) * X + channels, is_tail, 0.0)


@triton.jit
def _convolve(
    inputs, stride, tails, filters, windows, mixed, T,
    W: tl.constexpr, X: tl.constexpr, BT: tl.constexpr, BX: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT))[:, None]
    channels = (tl.program_id(1) * BX + tl.arange(0, BX))[None, :]
    total = tl.zeros((BT, BX), tl.float32)
    for tap in tl.static_range(W):
        rows = _load_rows(inputs, stride, tails, tl.load(windows + tap * T + tokens), channels, X)
        total += rows * tl.load(filters + tap * X + channels, channels < X, 0.0)
    tl.store(mixed + tokens * X + channels, total * tl.sigmoid(total), channels < X)


@triton.jit
def _keep_tails(
    inputs, stride, tails, windows, counts, exports, T, W: tl.constexpr, X: tl.constexpr, BX: tl.constexpr
):
    channels = tl.program_id(0) * BX + tl.arange(0, BX)
    export = 0
    while export < tl.load(counts + 1):
        token = tl.load(exports + 2 * export)
        slot = tl.load(exports + 2 * export + 1)
        if slot >= 0:
            for tap in tl.static_range(1, W):
                row = _load_rows(inputs, stride, tails, tl.load(windows + tap * T + token), channels, X)
                tl.store(tails + (slot * (W - 1) + tap - 1) * X + channels, row, channels < X)
        export += 1


@triton.jit
def _invert(lower, C: tl.constexpr, PRECISION: tl.constexpr):
    """Inverts the identity plus a lower triangle, in blocks that double. A power series would cancel."""
    rows = tl.arange(0, C)[:, None]
    columns = tl.arange(0, C)[None, :]
    inverse = tl.where(rows == columns, 1.0, 0.0) - tl.where((rows ^ columns) == 1, lower, 0.0)
    size = 2
    while size < C:
        corners = tl.where((rows ^ columns) // size == 1, lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _solve(
    mixed, decays, rates, stride, decay_rates, decay_bias, counts, ends, chunks, by_key, writes, reads, since,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    C: tl.constexpr, B: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    offsets = tl.arange(0, C)
    columns = tl.arange(0, B)[None, :]
    chunk = tl.program_id(0)
    while chunk < tl.load(counts):
        tokens = tl.load(chunks + 4 * chunk) + offsets
        is_real = offsets < tl.load(chunks + 4 * chunk + 1)
        subtree_ends = tl.load(ends + tokens, is_real, 0)
        is_ancestor = (tokens[None, :] <= tokens[:, None]) & (tokens[:, None] < subtree_ends[None, :])
        is_ancestor &= is_real[:, None]

        decay = tl.load(decays + tokens * stride + head, is_real, 0.0).to(tl.float32) + tl.load(
            decay_bias + head
        )
        softplus = tl.maximum(decay, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(decay)))
        softplus = tl.where(decay < -8.0, tl.exp(decay), softplus)  # where adding 1 would round it away
        log_decay = -tl.load(decay_rates + head) * softplus
        since_start = tl.sum(tl.where(is_ancestor, log_decay[None, :], 0.0), 1)
        left = tl.exp(tl.where(is_ancestor, since_start[:, None] - since_start[None, :], float("-inf")))
        start_left = tl.exp(since_start)[:, None]
        rate = tl.sigmoid(tl.load(rates + tokens * stride + head, is_real, 0.0).to(tl.float32))
        tl.store(since + tokens * H + head, since_start, is_real)

        rows = mixed + tokens[:, None] * (2 * G * K + H * V) + columns
        query_rows = rows + head // (H // G) * K
        overlaps = tl.zeros((C, C), tl.float32)
        attention = tl.zeros((C, C), tl.float32)
        query_squares = tl.zeros((C,), tl.float32)
        key_squares = tl.zeros((C,), tl.float32)
        for first in range(0, K, B):
            is_there = is_real[:, None] & (first + columns < K)
            queries = tl.load(query_rows + first, is_there, 0.0).to(tl.float32)
            keys = tl.load(query_rows + G * K + first, is_there, 0.0).to(tl.float32)
            overlaps += tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
            attention += tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            query_squares += tl.sum(queries * queries, 1)
            key_squares += tl.sum(keys * keys, 1)
        query_scale = (K**-0.5 / tl.sqrt(query_squares + 1e-6))[:, None]
        key_scale = 1 / tl.sqrt(key_squares + 1e-6)
        attention *= left * query_scale * key_scale[None, :]
        overlaps *= left * (rate * key_scale)[:, None] * key_scale[None, :]
        lower = tl.where(offsets[None, :] < offsets[:, None], overlaps, 0.0)
        solver = _invert(lower, C, PRECISION) * rate[None, :]

        # From a state S, the tokens write `written - erased @ S`, and read `reads + readers @ S`.
        for first in range(0, K, B):
            is_there = is_real[:, None] & (first + columns < K)
            key_rows = by_key + (tokens[:, None] * H + head) * 3 * K + first + columns
            queries = tl.load(query_rows + first, is_there, 0.0).to(tl.float32) * query_scale
            keys = tl.load(query_rows + G * K + first, is_there, 0.0).to(tl.float32) * key_scale[:, None]
            erased = tl.dot(solver, start_left * keys, input_precision=PRECISION)
            readers = start_left * queries - tl.dot(attention, erased, input_precision=PRECISION)
            tl.store(key_rows, keys, is_there)
            tl.store(key_rows + K, erased, is_there)
            tl.store(key_rows + 2 * K, readers, is_there)
        for first in range(0, V, B):
            is_there = is_real[:, None] & (first + columns < V)
            value_rows = (tokens[:, None] * H + head) * V + first + columns
            values = tl.load(rows + 2 * G * K + head * V + first, is_there, 0.0).to(tl.float32)
            written = tl.dot(solver, values, input_precision=PRECISION)
            tl.store(writes + value_rows, written, is_there)
            tl.store(reads + value_rows, tl.dot(attention, written, input_precision=PRECISION), is_there)
        chunk += tl.num_programs(0)


@triton.jit
def _carry(
    by_key, writes, reads, since, counts, ends, chunks, exports, pool, scratch,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    C: tl.constexpr, B: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program takes some columns of one head's states through every chunk, so it waits for no other."""
    head = tl.program_id(1)
    offsets = tl.arange(0, C)
    k = tl.arange(0, BK)
    v = (tl.program_id(0) * B + tl.arange(0, B))[None, :]
    cells = (head * K + k[:, None]) * V + v
    is_cell = (k[:, None] < K) & (v < V)
    export = 0
    chunk = 0
    while chunk < tl.load(counts):
        tokens = tl.load(chunks + 4 * chunk) + offsets
        is_real = offsets < tl.load(chunks + 4 * chunk + 1)
        origin = tl.load(chunks + 4 * chunk + 2)
        state = tl.load(pool + origin * H * K * V + cells, is_cell & (origin >= 0), 0.0)
        state += tl.load(scratch + (-1 - origin) * H * K * V + cells, is_cell & (origin < 0), 0.0)
        tl.debug_barrier()  # an export may take the origin's place

        has_key = is_real[:, None] & (k[None, :] < K)
        has_value = is_real[:, None] & (v < V)
        key_rows = by_key + (tokens[:, None] * H + head) * 3 * K + k[None, :]
        value_rows = (tokens[:, None] * H + head) * V + v
        read = tl.dot(tl.load(key_rows + 2 * K, has_key, 0.0), state, input_precision=PRECISION)
        tl.store(reads + value_rows, tl.load(reads + value_rows, has_value, 0.0) + read, has_value)

        erased = tl.dot(tl.load(key_rows + K, has_key, 0.0), state, input_precision=PRECISION)
        written = tl.load(writes + value_rows, has_value, 0.0) - erased
        since_start = tl.load(since + tokens * H + head, is_real, 0.0)
        subtree_ends = tl.load(ends + tokens, is_real, 0)
        while export < tl.load(chunks + 4 * chunk + 3):
            token = tl.load(exports + 2 * export)
            target = tl.load(exports + 2 * export + 1)
            until = tl.load(since + token * H + head)
            is_ancestor = (tokens <= token) & (token < subtree_ends)
            left = tl.exp(tl.where(is_ancestor, until - since_start, float("-inf")))
            keys = tl.trans(tl.load(key_rows, has_key, 0.0))
            after = tl.exp(until) * state + tl.dot(keys, written * left[:, None], input_precision=PRECISION)
            tl.store(pool + target * H * K * V + cells, after, is_cell & (target >= 0))
            tl.store(scratch + (-1 - target) * H * K * V + cells, after, is_cell & (target < 0))
            export += 1
        tl.debug_barrier()  # other threads of this program read what these wrote
        chunk += 1


def launch(
    by_token: Sequence[Tensor],
    weights: Sequence[Tensor],
    plan: Sequence[Tensor],
    states_SHKV: Tensor,
    tails: Tensor,
    chunk_tokens: int,
) -> Tensor:
    """Returns what each token reads (T, H, V), in fp32. Padding reads zeros."""
    inputs_TX, decays_TH, rates_TH = by_token
    filters_WX, decay_rates_H, decay_bias_H = weights
    counts, windows, ends, chunks, exports, scratch = plan
    (T, X), W, (_, H, K, V) = inputs_TX.shape, len(filters_WX), states_SHKV.shape
    stride = inputs_TX.stride(0)
    assert T % CONV_TOKENS == 0 and decays_TH.stride(0) == rates_TH.stride(0)

    mixed_TX = inputs_TX.new_empty(T, X)
    blocks = triton.cdiv(X, CONV_CHANNELS)
    _convolve[T // CONV_TOKENS, blocks](
        inputs_TX, stride, tails, filters_WX, windows, mixed_TX, T, W, X, CONV_TOKENS, CONV_CHANNELS
    )
    _keep_tails[blocks,](inputs_TX, stride, tails, windows, counts, exports, T, W, X, CONV_CHANNELS)

    new = states_SHKV.new_empty
    reads_THV = states_SHKV.new_zeros(T, H, V)
    solved = new(T, H, 3, K), new(T, H, V), reads_THV, new(T, H)
    # Three products in tf32 are about as exact as one in fp32, and still use the tensor cores.
    precision = "tf32x3" if inputs_TX.dtype == torch.float32 else "tf32"
    settings = {"H": H, "K": K, "V": V, "C": chunk_tokens, "B": COLUMNS, "PRECISION": precision}
    # Chunks are seldom under half full, and a program takes several if need be.
    _solve[2 * triton.cdiv(T, chunk_tokens), H](
        mixed_TX, decays_TH, rates_TH, decays_TH.stride(0), decay_rates_H, decay_bias_H, counts, ends, chunks,
        *solved, G=(X - H * V) // (2 * K), **settings, num_warps=8, num_stages=1,
    )  # fmt: skip
    _carry[triton.cdiv(V, COLUMNS), H](
        *solved, counts, ends, chunks, exports, states_SHKV, new(len(scratch), H, K, V),
        BK=max(16, triton.next_power_of_2(K)), **settings, num_warps=8, num_stages=1,
    )  # fmt: skip
    return reads_THV
