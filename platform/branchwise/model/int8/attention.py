"""Attention in fp32 for int8 models, in which a query's result is the same, bit for bit, in any pack.

Rounding noise from another order of sums would tip some of the next product's inputs to another integer. So
a vector holds different queries, and each sums its own keys in order. A key that it cannot see adds zero.

Shapes: Q queries, S keys, H query heads, G key heads, D head width, L the longest sequence, W a vector's
width, N the keys that one vector of queries can see, padded to a multiple of 4.
"""

from functools import partial

import numpy as np
from numpy import float32, ndarray

from branchwise.model.int8.vectors import (
    WIDTH,
    aligned_floats,
    exp,
    kernel,
    load,
    multiply_add,
    store,
    use_widest_vectors,
)

NO_WINDOW = 2**40
NO_BIAS = np.empty((0, 0, 0), float32)
_HIDDEN = float32(-1e30)
# Their weights and values stay in the first-level cache.
_KEYS_AT_A_TIME = 64


@kernel
def _visible(
    rows_W: ndarray,
    positions_W: ndarray,
    first_S: ndarray,
    end_S: ndarray,
    positions_S: ndarray,
    window: int,
    keys: ndarray,
    mask_NW: ndarray,
) -> int:
    """Lists the keys that any of these rows sees, and writes their additive mask. Returns N."""
    use_widest_vectors()
    count = 0
    for key in range(len(first_S)):
        first = first_S[key]
        end = end_S[key]
        if first > rows_W[-1] or end <= rows_W[0]:
            continue
        position = positions_S[key]
        seers = 0
        for query in range(WIDTH):
            is_near = abs(positions_W[query] - position) < window
            sees = (first <= rows_W[query]) & (rows_W[query] < end) & is_near
            mask_NW[count, query] = float32(0) if sees else _HIDDEN
            seers += sees
        if seers:
            keys[count] = key
            count += 1
    while count % 4:
        keys[count] = keys[0]
        mask_NW[count] = _HIDDEN
        count += 1
    return count


@kernel
def _score(
    queries_DW: ndarray, keys_SD: ndarray, keys_N: ndarray, mask_NW: ndarray, scores_NW: ndarray
) -> None:
    """Four keys at a time, which is enough independent sums to keep the processor busy."""
    for index in range(0, len(keys_N), 4):
        key_0, key_1, key_2, key_3 = keys_N[index], keys_N[index + 1], keys_N[index + 2], keys_N[index + 3]
        start = index * WIDTH
        sum_0 = load(mask_NW, start)
        sum_1 = load(mask_NW, start + WIDTH)
        sum_2 = load(mask_NW, start + 2 * WIDTH)
        sum_3 = load(mask_NW, start + 3 * WIDTH)
        for component in range(len(queries_DW)):
            queries = load(queries_DW, component * WIDTH)
            sum_0 = multiply_add(keys_SD[key_0, component], queries, sum_0)
            sum_1 = multiply_add(keys_SD[key_1, component], queries, sum_1)
            sum_2 = multiply_add(keys_SD[key_2, component], queries, sum_2)
            sum_3 = multiply_add(keys_SD[key_3, component], queries, sum_3)
        store(scores_NW, start, sum_0)
        store(scores_NW, start + WIDTH, sum_1)
        store(scores_NW, start + 2 * WIDTH, sum_2)
        store(scores_NW, start + 3 * WIDTH, sum_3)


@kernel
def _exponentiate(scores_NW: ndarray, highest_W: ndarray, totals_W: ndarray) -> None:
    """Turns the scores into softmax's numerators in place, and writes its denominators."""
    use_widest_vectors()
    highest_W[:] = _HIDDEN
    totals_W[:] = 0
    width = len(highest_W)
    for key in range(len(scores_NW)):
        for query in range(width):
            highest_W[query] = max(highest_W[query], scores_NW[key, query])
    for key in range(len(scores_NW)):
        for query in range(width):
            scores_NW[key, query] = exp(scores_NW[key, query] - highest_W[query])
        store(totals_W, 0, multiply_add(1.0, load(scores_NW, key * WIDTH), load(totals_W, 0)))


@kernel
def _mix(weights_NW: ndarray, values_SD: ndarray, keys_N: ndarray, mixed_DW: ndarray) -> None:
    """Four components at a time. `mixed_DW` has spare rows, in case D is no multiple of 4."""
    mixed_DW[:] = 0
    last = np.uintp(values_SD.shape[1] - 1)
    for first_key in range(0, len(keys_N), _KEYS_AT_A_TIME):
        for component in range(0, len(mixed_DW), 4):
            at_0 = np.uintp(component)
            at_1 = min(np.uintp(component + 1), last)
            at_2 = min(np.uintp(component + 2), last)
            at_3 = min(np.uintp(component + 3), last)
            start = component * WIDTH
            sum_0 = load(mixed_DW, start)
            sum_1 = load(mixed_DW, start + WIDTH)
            sum_2 = load(mixed_DW, start + 2 * WIDTH)
            sum_3 = load(mixed_DW, start + 3 * WIDTH)
            for index in range(first_key, min(first_key + _KEYS_AT_A_TIME, len(keys_N))):
                key = keys_N[np.uintp(index)]
                weights = load(weights_NW, index * WIDTH)
                sum_0 = multiply_add(values_SD[key, at_0], weights, sum_0)
                sum_1 = multiply_add(values_SD[key, at_1], weights, sum_1)
                sum_2 = multiply_add(values_SD[key, at_2], weights, sum_2)
                sum_3 = multiply_add(values_SD[key, at_3], weights, sum_3)
            store(mixed_DW, start, sum_0)
            store(mixed_DW, start + WIDTH, sum_1)
            store(mixed_DW, start + 2 * WIDTH, sum_2)
            store(mixed_DW, start + 3 * WIDTH, sum_3)


# With any strides, or each way of slicing the heads would be compiled anew.
_SIGNATURE = f"({'float32[:, :, :], ' * 3}{'int64[:], ' * 5}float64, int64, float32[:, :, :])"


@partial(kernel, signature=_SIGNATURE)
def attend(
    queries_QHD: ndarray,
    keys_SGD: ndarray,
    values_SGD: ndarray,
    rows_Q: ndarray,
    positions_Q: ndarray,
    first_S: ndarray,
    end_S: ndarray,
    positions_S: ndarray,
    scale: float,
    window: int,
    bias_HLL: ndarray,
) -> ndarray:
    """Returns attention's output (Q, H, D).

    The query of row r sees a key if first <= r < end, and their positions are less than `window` apart.
    `rows_Q` must be in order. `bias_HLL` goes by the two positions, and may be empty.
    """
    _, num_heads, width = queries_QHD.shape
    key_heads = keys_SGD.shape[1]
    group = num_heads // key_heads
    outputs_QHD = np.empty((len(rows_Q), num_heads, width), float32)
    keys = np.empty(len(first_S) + 4, np.uintp)
    mask = aligned_floats(len(keys), WIDTH)
    scores = aligned_floats(len(keys), WIDTH)
    queries_DW = aligned_floats(width, WIDTH)
    mixed_DW = aligned_floats(-(-width // 4) * 4, WIDTH)
    highest_W, totals_W = aligned_floats(1, WIDTH)[0], aligned_floats(1, WIDTH)[0]

    # The heads that share their keys lie side by side. The last vector repeats its last query.
    num_slots = len(rows_Q) * group
    for start in range(0, num_slots, WIDTH):
        slots_W = np.minimum(np.arange(start, start + WIDTH), num_slots - 1)
        queries_W = slots_W // group
        members_W = slots_W % group
        positions_W = positions_Q[queries_W]
        count = _visible(rows_Q[queries_W], positions_W, first_S, end_S, positions_S, window, keys, mask)
        keys_N = keys[:count]
        for key_head in range(key_heads):
            for slot in range(WIDTH):
                query_D = queries_QHD[queries_W[slot], key_head * group + members_W[slot]]
                for component in range(width):
                    queries_DW[component, slot] = query_D[component] * float32(scale)
            _score(queries_DW, keys_SGD[:, key_head], keys_N, mask, scores)
            if len(bias_HLL):
                for index in range(count):
                    for slot in range(WIDTH):
                        head = key_head * group + members_W[slot]
                        scores[index, slot] += bias_HLL[head, positions_W[slot], positions_S[keys_N[index]]]
            _exponentiate(scores[:count], highest_W, totals_W)
            _mix(scores, values_SGD[:, key_head], keys_N, mixed_DW)
            for slot in range(min(WIDTH, num_slots - start)):
                output_D = outputs_QHD[queries_W[slot], key_head * group + members_W[slot]]
                inverse = float32(1) / totals_W[slot]
                for component in range(width):
                    output_D[component] = mixed_DW[component, slot] * inverse
    return outputs_QHD
