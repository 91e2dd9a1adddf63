"""The steps between int8 products. Each kernel takes a row through all its steps while that is in cache.

A language model's activations have a few components that dwarf the rest, and would take a row's whole range.
So each block of a row is first multiplied by a Hadamard matrix, which spreads them evenly. The weights are
multiplied likewise, which leaves the product as it was. It needs no calibration data.

Shapes: T rows, K inputs, P inputs padded to whole blocks, N outputs, H heads, D head width.
"""

import numpy as np
from numpy import float32, ndarray

from branchwise.model.int8.vectors import WIDTH, exp, hadamard, kernel, load, multiply_add, store

BLOCK = 64
LARGEST = 127
_SIGNLESS = np.int32(0x7FFFFFFF)
_SMALLEST_RANGE = float32(1e-20)
# Past this square, the activations' polynomial would turn back.
_SATURATED_SQUARE = float32(50)


@kernel
def _blank(rows: int, inputs: int) -> tuple[ndarray, ndarray, ndarray]:
    """Returns room for the bytes (T, P), for their scales (T) and for one row of floats (P)."""
    padded = -(-inputs // BLOCK) * BLOCK
    return np.empty((rows, padded), np.uint8), np.empty(rows, float32), np.zeros(padded, float32)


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
        scale = (highest + _SMALLEST_RANGE) / float32(LARGEST)
        for place in range(len(row_P)):
            bytes_NP[row, place] = np.int32(np.rint(row_P[place] / scale))
        # Rotating both sides multiplies their product by the block's size.
        scales_N[row] = scale / BLOCK
    return bytes_NP.view(np.int8), scales_N


@kernel
def _quantise_row(row_P: ndarray, zero_point: int, bytes_P: ndarray) -> float32:
    """Rotates the row and writes it as bytes. Returns their scale, and leaves the row's padding at zero."""
    _spread(row_P)
    # Magnitudes order as their bits do, and a NaN's are the highest, so it reaches the answer.
    bits_P = row_P.view(np.int32)
    highest = np.int32(0)
    for place in range(len(bits_P)):
        highest = max(highest, np.int32(bits_P[place] & _SIGNLESS))
    scale = (np.int32(highest).view(float32) + _SMALLEST_RANGE) / float32(LARGEST)
    inverse = float32(1) / scale
    for place in range(len(row_P)):
        bytes_P[place] = np.int32(np.rint(row_P[place] * inverse)) + zero_point
    row_P[-BLOCK:] = 0
    return scale


@kernel
def quantise(inputs_TK: ndarray, zero_point: int) -> tuple[ndarray, ndarray]:
    """Returns the rotated rows as bytes (T, P), and the scale of each (T)."""
    rows, width = inputs_TK.shape
    bytes_TP, scales_T, row_P = _blank(rows, width)
    for row in range(rows):
        for place in range(width):
            row_P[place] = inputs_TK[row, place]
        scales_T[row] = _quantise_row(row_P, zero_point, bytes_TP[row])
    return bytes_TP, scales_T


@kernel
def norm_and_quantise(
    inputs_TK: ndarray, weight_K: ndarray, epsilon: float, zero_point: int
) -> tuple[ndarray, ndarray]:
    """Does as `quantise`, after an RMS norm. Dividing a whole row changes only its scale."""
    rows, width = inputs_TK.shape
    bytes_TP, scales_T, row_P = _blank(rows, width)
    squares = np.empty(BLOCK, float32)
    for row in range(rows):
        for place in range(width):
            row_P[place] = inputs_TK[row, place]
        squares[:] = 0
        for start in range(0, len(row_P), BLOCK):
            block = row_P[start:]
            for place in range(BLOCK):
                squares[place] += block[place] * block[place]
        for place in range(width):
            row_P[place] *= weight_K[place]
        scale = _quantise_row(row_P, zero_point, bytes_TP[row])
        scales_T[row] = scale / np.sqrt(squares.sum() / width + epsilon)
    return bytes_TP, scales_T


@kernel
def dequantise(sums_TN: ndarray, scales_T: ndarray, scales_N: ndarray, bias_N: ndarray) -> ndarray:
    outputs_TN = np.empty((len(sums_TN), len(scales_N)), float32)
    for row in range(len(sums_TN)):
        scale = scales_T[row]
        for place in range(len(scales_N)):
            outputs_TN[row, place] = float32(sums_TN[row, place]) * scale * scales_N[place] + bias_N[place]
    return outputs_TN


@kernel
def activate_and_quantise(
    sums_TN: ndarray,
    scales_T: ndarray,
    scales_N: ndarray,
    bias_N: ndarray,
    curve: ndarray,
    is_gated: bool,
    zero_point: int,
) -> tuple[ndarray, ndarray]:
    """Turns one product's sums into the next one's bytes, through x * sigmoid(a x + b x^3 + c x^5).

    `curve` holds a, b and c. If it is gated, the second half of a row multiplies the activated first.
    """
    rows = len(sums_TN)
    width = len(scales_N) // 2 if is_gated else len(scales_N)
    bytes_TP, next_scales_T, row_P = _blank(rows, width)
    linear, cubic, quintic = curve
    gate_scales = scales_N[width:]
    gate_bias = bias_N[width:]
    for row in range(rows):
        scale = scales_T[row]
        for place in range(width):
            x = float32(sums_TN[row, place]) * scale * scales_N[place] + bias_N[place]
            square = min(x * x, _SATURATED_SQUARE)
            row_P[place] = x / (float32(1) + exp(-x * ((quintic * square + cubic) * square + linear)))
        gate_sums = sums_TN[row, width:]
        for place in range(len(gate_scales)):
            row_P[place] *= float32(gate_sums[place]) * scale * gate_scales[place] + gate_bias[place]
        next_scales_T[row] = _quantise_row(row_P, zero_point, bytes_TP[row])
    return bytes_TP, next_scales_T


@kernel
def rotate(heads_THD: ndarray, first: int, end: int, turns_TD: ndarray) -> None:
    """Applies RoPE in place to the heads from `first` to `end`. Both arrays hold complex numbers."""
    for row in range(len(heads_THD)):
        for head in range(first, end):
            for place in range(turns_TD.shape[1]):
                heads_THD[row, head, place] *= turns_TD[row, place]
