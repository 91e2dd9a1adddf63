"""Products of bytes. Every instruction set reads the same layout, and gives the same sums.

oneDNN has these too, but each of its calls costs more than a short request's sums, and no kernel can call it.

Shapes: S rows of a strip, P inputs, N outputs, G groups of 4 inputs, B blocks of a vector of outputs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy import ndarray

from branchwise.model.int8.instructions import (
    AMX,
    VNNI,
    add_by_amx,
    add_by_avx2,
    add_by_vnni,
    best_instructions,
    configure_tiles,
    load_tile,
    prefetch,
    release_tiles,
    store_tile,
)
from branchwise.model.int8.vectors import WIDTH, aligned_floats, kernel, load, store

ZERO_POINT = 128
"""Added to the inputs, which must be unsigned."""
TILE_ROWS = 32
STRIP = 64
"""The rows that are multiplied at a time, so that their sums are still in cache for the next step."""
_GROUP = 4
_LINE = 64
# In a small pass the weights come from memory, and must be asked for this many bytes ahead.
_AHEAD = 8192


class Int8Weights(NamedTuple):
    """A linear map as the kernels take it."""

    blocks_BP: ndarray
    offsets_N: ndarray
    """What undoes the zero point, padded to whole blocks."""
    scales_N: ndarray
    bias_N: ndarray
    instructions: int


def pack_weights(bytes_NP: ndarray, scales_N: ndarray, bias_N: ndarray) -> Int8Weights:
    padded_NP = np.pad(bytes_NP, ((0, -len(bytes_NP) % WIDTH), (0, 0)))
    num_blocks = len(padded_NP) // WIDTH
    by_group = torch.from_numpy(padded_NP).view(num_blocks, WIDTH, -1, _GROUP).transpose(1, 2)
    blocks_BP = by_group.reshape(num_blocks, -1).numpy()  # torch aligns it to a cache line
    offsets_N = -ZERO_POINT * padded_NP.sum(1, dtype=np.int32)
    return Int8Weights(blocks_BP, offsets_N, scales_N, bias_N, best_instructions())


@kernel
def blank_sums(weights: Int8Weights) -> ndarray:
    """Each row has a spare line, or a column's rows might all compete for the same places in the cache."""
    return aligned_floats(STRIP, len(weights.offsets_N) + 16).view(np.int32)


@njit(inline="always")
def _by_vectors(add: Any, bytes_SP: ndarray, rows: int, weights: Int8Weights, sums_SN: ndarray) -> None:
    """Four rows at a time, whose sums stay in registers."""
    words_SG = bytes_SP.view(np.uint32)
    groups = words_SG.shape[1]
    stride = sums_SN.shape[1]
    blocks_BP = weights.blocks_BP
    for block in range(len(blocks_BP)):
        column = block * WIDTH
        for row in range(0, rows, 4):
            sums_0 = sums_1 = sums_2 = sums_3 = load(weights.offsets_N, column)
            for group in range(groups):
                start = (block * groups + group) * _GROUP * WIDTH
                sums_0 = add(sums_0, words_SG[np.uintp(row), group], blocks_BP, start)
                sums_1 = add(sums_1, words_SG[np.uintp(row + 1), group], blocks_BP, start)
                sums_2 = add(sums_2, words_SG[np.uintp(row + 2), group], blocks_BP, start)
                sums_3 = add(sums_3, words_SG[np.uintp(row + 3), group], blocks_BP, start)
            store(sums_SN, row * stride + column, sums_0)
            store(sums_SN, (row + 1) * stride + column, sums_1)
            store(sums_SN, (row + 2) * stride + column, sums_2)
            store(sums_SN, (row + 3) * stride + column, sums_3)


@kernel
def _by_tiles(bytes_SP: ndarray, rows: int, weights: Int8Weights, sums_SN: ndarray) -> None:
    """32 rows by 32 outputs at a time. Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights."""
    inputs = bytes_SP.shape[1]
    stride = sums_SN.shape[1]
    blocks_BP, offsets_N = weights.blocks_BP, weights.offsets_N
    configure_tiles()
    for block in range(len(blocks_BP)):
        column = block * WIDTH
        for row in range(0, rows, TILE_ROWS):
            load_tile(0, offsets_N, column, 0)
            load_tile(1, offsets_N, column + 16, 0)
            load_tile(2, offsets_N, column, 0)
            load_tile(3, offsets_N, column + 16, 0)
            for first in range(0, inputs, _LINE):
                start = (block * inputs + first) * WIDTH
                load_tile(4, bytes_SP, row * inputs + first, inputs)
                load_tile(6, blocks_BP, start, 2 * _LINE)
                add_by_amx(0, 4, 6)
                load_tile(7, blocks_BP, start + _LINE, 2 * _LINE)
                add_by_amx(1, 4, 7)
                if row + 16 < rows:
                    load_tile(5, bytes_SP, (row + 16) * inputs + first, inputs)
                    add_by_amx(2, 5, 6)
                    add_by_amx(3, 5, 7)
                if not row:
                    for line in range(WIDTH):
                        prefetch(blocks_BP, start + _AHEAD + line * _LINE)
            store_tile(0, sums_SN, row * stride + column, 4 * stride)
            store_tile(1, sums_SN, row * stride + column + 16, 4 * stride)
            if row + 16 < rows:
                store_tile(2, sums_SN, (row + 16) * stride + column, 4 * stride)
                store_tile(3, sums_SN, (row + 16) * stride + column + 16, 4 * stride)
    release_tiles()


@kernel
def multiply(bytes_SP: ndarray, rows: int, weights: Int8Weights, sums_SN: ndarray) -> None:
    """Writes the sums of the first rows. Both arrays must have room to round those up to whole tiles."""
    if weights.instructions == AMX:
        _by_tiles(bytes_SP, rows, weights, sums_SN)
    elif weights.instructions == VNNI:
        _by_vectors(add_by_vnni, bytes_SP, rows, weights, sums_SN)
    else:
        _by_vectors(add_by_avx2, bytes_SP, rows, weights, sums_SN)
