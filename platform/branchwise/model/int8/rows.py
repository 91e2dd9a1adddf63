"""The steps between int8 products. Each kernel takes a row through all its steps while that is in cache.

A language model's activations have a few components that dwarf the rest, and would take a row's whole range.
So each block of a row is first multiplied by a Hadamard matrix, which spreads them evenly. The weights are
multiplied likewise, which leaves the product as it was. It needs no calibration data.

Shapes: T rows, K inputs, P inputs padded to whole blocks, N outputs, S rows of a strip, H heads,
D head width.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from branchwise.model.int8.products import STRIP, TILE_ROWS, ZERO_POINT, Int8Weights, blank_sums, multiply
from branchwise.model.int8.vectors import (
    WIDTH,
    aligned_floats,
    exp,
    hadamard,
    kernel,
    load,
    multiply_add,
    store,
    use_widest_vectors,
)

BLOCK = 64
MAX_CODE = 127
_SIGNLESS = np.int32(0x7FFFFFFF)
_MIN_RANGE = float32(1e-20)
# Past this square, the activations' polynomial would turn back.
_SATURATED_SQUARE = float32(50)


class Quantised(NamedTuple):
    """Rotated rows as bytes, and the scale of each. The bytes have spare rows, to fill the last tile."""

    bytes_TP: ndarray
    scales_T: ndarray


class LayerNormWeights(NamedTuple):
    weight_K: ndarray
    bias_K: ndarray
    epsilon: float


@kernel
def _blank(rows: int, inputs: int) -> tuple[ndarray, ndarray, ndarray]:
    """Returns room for the bytes (T, P), for their scales (T) and for one row of floats (P)."""
    padded = -(-inputs // BLOCK) * BLOCK
    bytes_TP = aligned_floats(-(-rows // TILE_ROWS) * TILE_ROWS, padded // 4).view(np.uint8)
    row_P = aligned_floats(1, padded)[0]
    row_P[:] = 0
    return bytes_TP, np.empty(rows, float32), row_P


@kernel
def _spread(row_P: ndarray) -> None:
    """Multiplies each block by the Hadamard matrix: within its vectors, and then between them."""
    for start in range(0, len(row_P), WIDTH):
        store(row_P, start, hadamard(load(row_P, start)))
    gap = WIDTH
    while gap < BLOCK:
        for start in range(0, len(row_P), WIDTH):
            if not start & gap:
                first, second = load(row_P, start), load(row_P, start + gap)
                store(row_P, start, multiply_add(1.0, second, first))
                store(row_P, start + gap, multiply_add(-1.0, second, first))
        gap *= 2


@kernel
def quantise_weights(weight_NK: ndarray) -> tuple[ndarray, ndarray]:
    """Returns the rotated rows as signed bytes (N, P), and the scale of each (N).

    Without VNNI, two neighbouring products are summed in 16 bits. So the scale also keeps the sum of each
    pair of weights within a byte, which costs less than half a bit and lets every processor agree.
    """
    rows, width = weight_NK.shape
    bytes_NP, scales_N, row_P = _blank(rows, width)
    for row in range(rows):
        row_P[:] = 0
        row_P[:width] = weight_NK[row]
        _spread(row_P)
        highest = np.maximum(np.abs(row_P).max(), np.abs(row_P[::2] + row_P[1::2]).max())
        scale = (highest + _MIN_RANGE) / float32(MAX_CODE)
        for index in range(len(row_P)):
            bytes_NP[row, index] = np.int32(np.rint(row_P[index] / scale))
        # Rotating both sides multiplies their product by the block's size.
        scales_N[row] = scale / BLOCK
    return bytes_NP[:rows].view(np.int8), scales_N


@kernel
def _quantise_row(row_P: ndarray, bytes_P: ndarray) -> float32:
    """Rotates the row and writes it as bytes. Returns their scale, and leaves the row's padding at zero."""
    use_widest_vectors()
    _spread(row_P)
    # Magnitudes order as their bits do, and a NaN's are the highest, so it reaches the answer.
    bits_P = row_P.view(np.int32)
    highest = np.int32(0)
    for index in range(len(bits_P)):
        highest = max(highest, np.int32(bits_P[index] & _SIGNLESS))
    scale = (np.int32(highest).view(float32) + _MIN_RANGE) / float32(MAX_CODE)
    inverse = float32(1) / scale
    for index in range(len(row_P)):
        bytes_P[index] = np.int32(np.rint(row_P[index] * inverse)) + ZERO_POINT
    row_P[-BLOCK:] = 0
    return scale


@kernel
def quantise(inputs_TK: ndarray) -> Quantised:
    use_widest_vectors()
    rows, width = inputs_TK.shape
    bytes_TP, scales_T, row_P = _blank(rows, width)
    for row in range(rows):
        for index in range(width):
            row_P[index] = inputs_TK[row, index]
        scales_T[row] = _quantise_row(row_P, bytes_TP[row])
    return Quantised(bytes_TP, scales_T)


@kernel
def norm_and_quantise(inputs_TK: ndarray, weight_K: ndarray, epsilon: float) -> Quantised:
    """Does as `quantise`, after an RMS norm. Dividing a whole row changes only its scale."""
    use_widest_vectors()
    rows, width = inputs_TK.shape
    bytes_TP, scales_T, row_P = _blank(rows, width)
    sums = np.empty(BLOCK, float32)
    for row in range(rows):
        for index in range(width):
            row_P[index] = inputs_TK[row, index]
        size = np.sqrt(_total(row_P, row_P, sums) / width + epsilon)
        for index in range(width):
            row_P[index] *= weight_K[index]
        scales_T[row] = _quantise_row(row_P, bytes_TP[row]) / size
    return Quantised(bytes_TP, scales_T)


@kernel
def project(inputs: Quantised, weights: Int8Weights) -> ndarray:
    """Returns the product in floats (T, N)."""
    use_widest_vectors()
    bytes_TP, scales_T = inputs
    scales_N, bias_N = weights.scales_N, weights.bias_N
    outputs_TN = aligned_floats(len(scales_T), len(scales_N))
    sums_SN = blank_sums(weights)
    for first in range(0, len(scales_T), STRIP):
        count = min(STRIP, len(scales_T) - first)
        multiply(bytes_TP[first:], count, weights, sums_SN)
        for row in range(count):
            scale, sums_N, outputs_N = scales_T[first + row], sums_SN[row], outputs_TN[first + row]
            for index in range(len(scales_N)):
                outputs_N[index] = float32(sums_N[index]) * scale * scales_N[index] + bias_N[index]
    return outputs_TN


@kernel
def project_and_activate(
    inputs: Quantised, weights: Int8Weights, curve: ndarray, is_gated: bool
) -> Quantised:
    """Returns the next product's inputs, through x * sigmoid(a x + b x^3 + c x^5).

    `curve` holds a, b and c. If it is gated, the second half of a row multiplies the activated first.
    """
    use_widest_vectors()
    bytes_TP, scales_T = inputs
    scales_N, bias_N = weights.scales_N, weights.bias_N
    width = len(scales_N) // 2 if is_gated else len(scales_N)
    next_bytes_TP, next_scales_T, row_P = _blank(len(scales_T), width)
    linear, cubic, quintic = curve
    gate_scales = scales_N[width:]
    gate_bias = bias_N[width:]
    sums_SN = blank_sums(weights)
    for first in range(0, len(scales_T), STRIP):
        count = min(STRIP, len(scales_T) - first)
        multiply(bytes_TP[first:], count, weights, sums_SN)
        for row in range(count):
            scale, sums_N = scales_T[first + row], sums_SN[row]
            for index in range(width):
                x = float32(sums_N[index]) * scale * scales_N[index] + bias_N[index]
                square = min(x * x, _SATURATED_SQUARE)
                row_P[index] = x / (float32(1) + exp(-x * ((quintic * square + cubic) * square + linear)))
            gate_sums = sums_N[width:]
            for index in range(len(gate_scales)):
                row_P[index] *= float32(gate_sums[index]) * scale * gate_scales[index] + gate_bias[index]
            next_scales_T[first + row] = _quantise_row(row_P, next_bytes_TP[first + row])
    return Quantised(next_bytes_TP, next_scales_T)


@kernel
def _total(values_P: ndarray, factors_P: ndarray, sums: ndarray) -> float32:
    """Returns the sum of their products, in an order that no vector's width changes."""
    use_widest_vectors()
    sums[:] = 0
    for start in range(0, len(values_P), BLOCK):
        values, factors = values_P[start:], factors_P[start:]
        for index in range(len(sums)):
            sums[index] += values[index] * factors[index]
    total = float32(0)
    for index in range(BLOCK // 4):
        total += (sums[index] + sums[index + 16]) + (sums[index + 32] + sums[index + 48])
    return total


@kernel
def add_and_norm(states_TK: ndarray, added_TK: ndarray, norm: LayerNormWeights) -> None:
    """Replaces the states by the layer norm of the sum."""
    use_widest_vectors()
    rows, width = states_TK.shape
    weight_K, bias_K, epsilon = norm
    _, _, row_P = _blank(0, width)
    ones_P, sums = np.ones_like(row_P), np.empty(BLOCK, float32)
    for row in range(rows):
        states_K, added_K = states_TK[row], added_TK[row]
        for index in range(width):
            row_P[index] = states_K[index] + added_K[index]
        mean = _total(row_P, ones_P, sums) / float32(width)
        for index in range(width):
            row_P[index] -= mean
        inverse = float32(1 / np.sqrt(_total(row_P, row_P, sums) / width + epsilon))
        for index in range(width):
            states_K[index] = row_P[index] * inverse * weight_K[index] + bias_K[index]


@kernel
def rotate(heads_THD: ndarray, first: int, end: int, turns_TD: ndarray) -> None:
    """Applies RoPE in place to the heads from `first` to `end`. Both arrays hold complex numbers."""
    for row in range(len(heads_THD)):
        for head in range(first, end):
            for index in range(turns_TD.shape[1]):
                heads_THD[row, head, index] *= turns_TD[row, index]
