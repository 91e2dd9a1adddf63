"""Products of bytes, by whichever route is fastest on this processor. All give the same sums.

Shapes: T rows, P inputs, N outputs, G groups of 4 inputs, B blocks of a vector of outputs.
"""

from functools import cache

import numpy as np
import torch
from numpy import ndarray

from branchwise.model.int8.rows import BLOCK, LARGEST
from branchwise.model.int8.vectors import WIDTH, add_products, kernel, load, store
from branchwise.model.projection import TYPICAL_ROWS

_GROUP = 4


class PlainProduct:
    """For AVX-512 with VNNI, where it is as fast as a prepacked one, and a call costs less."""

    zero_point = 0

    def __init__(self, weight_NP: ndarray) -> None:
        self._weight_PN = torch.from_numpy(weight_NP).T.contiguous()

    def __call__(self, bytes_TP: ndarray) -> ndarray:
        return torch._int_mm(torch.from_numpy(bytes_TP.view(np.int8)), self._weight_PN).numpy()


class PrepackedProduct:
    """For AMX and AVX-VNNI. Inputs are unsigned, or without AMX the kernel would be 1,000 times as slow."""

    zero_point = 128

    def __init__(self, weight_NP: ndarray) -> None:
        outputs, inputs = weight_NP.shape
        self._weight = torch.ops.onednn.qlinear_prepack(torch.from_numpy(weight_NP), [TYPICAL_ROWS, inputs])
        self._scales = torch.ones(outputs)
        self._zero_points = torch.zeros(outputs, dtype=torch.long)

    def __call__(self, bytes_TP: ndarray) -> ndarray:
        inputs = (torch.from_numpy(bytes_TP), 1.0, self.zero_point)
        weights = (self._weight, self._scales, self._zero_points)
        outputs = (1.0, 0, torch.float32)
        return torch.ops.onednn.qlinear_pointwise.default(
            *inputs, *weights, None, *outputs, "none", [], ""
        ).numpy()


@kernel
def _multiply(bytes_TP: ndarray, blocks_BP: ndarray, offsets_N: ndarray) -> ndarray:
    """Four rows at a time, whose sums stay in registers. The last row is repeated to make up four."""
    words_TG = bytes_TP.view(np.uint32)
    rows, groups = words_TG.shape
    sums_TN = np.empty((rows, len(offsets_N)), np.int32)
    for block in range(len(blocks_BP)):
        column = block * WIDTH
        for row_0 in range(0, rows, 4):
            row_1 = min(row_0 + 1, rows - 1)
            row_2 = min(row_0 + 2, rows - 1)
            row_3 = min(row_0 + 3, rows - 1)
            sums_0 = sums_1 = sums_2 = sums_3 = load(offsets_N, column)
            for group in range(groups):
                start = (block * groups + group) * _GROUP * WIDTH
                sums_0 = add_products(sums_0, words_TG[np.uintp(row_0), group], blocks_BP, start)
                sums_1 = add_products(sums_1, words_TG[np.uintp(row_1), group], blocks_BP, start)
                sums_2 = add_products(sums_2, words_TG[np.uintp(row_2), group], blocks_BP, start)
                sums_3 = add_products(sums_3, words_TG[np.uintp(row_3), group], blocks_BP, start)
            store(sums_TN, row_0 * len(offsets_N) + column, sums_0)
            store(sums_TN, row_1 * len(offsets_N) + column, sums_1)
            store(sums_TN, row_2 * len(offsets_N) + column, sums_2)
            store(sums_TN, row_3 * len(offsets_N) + column, sums_3)
    return sums_TN


class Avx2Product:
    """For AVX2 without VNNI. A call to oneDNN's costs as much as a short request's sums.

    Its rows of sums are padded to whole vectors.
    """

    zero_point = 128

    def __init__(self, weight_NP: ndarray) -> None:
        padded_NP = np.pad(weight_NP, ((0, -len(weight_NP) % WIDTH), (0, 0)))
        num_blocks = len(padded_NP) // WIDTH
        by_group = torch.from_numpy(padded_NP).view(num_blocks, WIDTH, -1, _GROUP).transpose(1, 2)
        self._blocks_BP = by_group.reshape(num_blocks, -1).numpy()  # torch aligns it to a cache line
        self._offsets_N = -self.zero_point * padded_NP.sum(1, dtype=np.int32)

    def __call__(self, bytes_TP: ndarray) -> ndarray:
        return _multiply(bytes_TP, self._blocks_BP, self._offsets_N)


Product = PlainProduct | PrepackedProduct | Avx2Product


def _has_vnni() -> bool:
    """Tries a product that saturates without it, since oneDNN may be capped below the processor."""
    multiply = PrepackedProduct(np.full((BLOCK, BLOCK), LARGEST, np.int8))
    sums = multiply(np.full((BLOCK, BLOCK), LARGEST + multiply.zero_point, np.uint8))
    return bool((sums == BLOCK * LARGEST**2).all())


@cache
def best_product() -> type[Product]:
    if not _has_vnni():
        return Avx2Product
    capabilities = torch.cpu.get_capabilities()
    return (
        PlainProduct
        if capabilities.get("avx512_vnni") and not capabilities.get("amx_int8")
        else PrepackedProduct
    )
