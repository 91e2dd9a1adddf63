"""The x86 instructions that multiply bytes: AVX2's, VNNI's and AMX's.

One that this processor lacks compiles to nothing, so a kernel may name them all and choose as it runs.
"""

import os
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from branchwise.model.int8.vectors import FEATURES, WIDTH, Vector, get_address, indices

AVX2, VNNI, AMX = range(3)
_HAS_VNNI = ("+avx512vnni" if WIDTH == 32 else "+avxvnni") in FEATURES
_HAS_AMX = _HAS_VNNI and WIDTH == 32 and "+amx-int8" in FEATURES


@cache
def best_instructions() -> int:
    """Returns the best set that this processor has, within the cap that torch's own products obey."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    if not _HAS_VNNI or cap in ("SSE41", "AVX", "AVX2", "AVX512_CORE"):
        return AVX2
    # Linux must first let the process use the tiles.
    return AMX if _HAS_AMX and ("AMX" in cap or "AVX" not in cap) and torch.cpu._init_amx() else VNNI


def _x86(builder: Any, name: str, returned: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returned, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return builder.call(function, arguments)


def _by_avx2(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """It saturates if two neighbouring products pass 16 bits."""
    as_bytes, as_pairs = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
    factors = (builder.bitcast(words, as_bytes) for words in (inputs, weights))
    pairs = _x86(builder, "avx2.pmadd.ub.sw", as_pairs, *factors)
    return builder.add(sums, _x86(builder, "avx2.pmadd.wd", sums.type, pairs, as_pairs([1] * 16)))


def _by_vnni(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    return _x86(builder, f"avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, inputs, weights)


def _joined(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(builder, parts[: len(parts) // 2]), _joined(builder, parts[len(parts) // 2 :])
    return builder.shuffle_vector(first, second, indices(range(2 * first.type.count)))


def _adding_products(add: Any, words_in_a_register: int) -> Any:
    as_words = ir.VectorType(ir.IntType(32), words_in_a_register)

    @intrinsic
    def add_products(typing: Any, sums: Any, inputs: Any, weights: Any, start: Any) -> Any:
        """Adds to each sum the products of 4 unsigned bytes, given as one word, with 4 weights of its own.

        The sums are the bits of 32-bit integers.
        """

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            before = builder.bitcast(arguments[0], ir.VectorType(ir.IntType(32), WIDTH))
            word = builder.insert_element(as_words(ir.Undefined), arguments[1], ir.IntType(32)(0))
            repeated = builder.shuffle_vector(word, word, as_words(None))
            first = builder.bitcast(
                get_address(context, builder, weights, *arguments[2:]), as_words.as_pointer()
            )
            after = []
            for register, start in enumerate(range(0, WIDTH, as_words.count)):
                part = builder.shuffle_vector(before, before, indices(range(start, start + as_words.count)))
                loaded = builder.load(builder.gep(first, [ir.IntType(32)(register)]), align=1)
                after.append(add(builder, part, repeated, loaded))
            return builder.bitcast(_joined(builder, after), arguments[0].type)

        return Vector()(sums, types.uint32, weights, types.intp), generate

    return add_products


add_by_avx2 = _adding_products(_by_avx2, 8)
add_by_vnni = _adding_products(_by_vnni, WIDTH // 2) if _HAS_VNNI else add_by_avx2


def _amx(builder: Any, name: str, *arguments: Any) -> None:
    if _HAS_AMX:
        _x86(builder, name, ir.VoidType(), *arguments)


def _tile(number: Any) -> Any:
    return ir.IntType(8)(number.literal_value)


def _moving_a_tile(name: str) -> Any:
    @intrinsic(prefer_literal=True)
    def move(typing: Any, tile: Any, array: Any, start: Any, stride: Any) -> Any:
        """Moves 16 rows of 64 bytes, from that element of the array on, `stride` bytes apart."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first = builder.bitcast(get_address(context, builder, array, *arguments[1:3]), cgutils.voidptr_t)
            _amx(builder, name, _tile(tile), first, arguments[3])

        return types.void(tile, array, types.intp, types.intp), generate

    return move


load_tile = _moving_a_tile("tileloadd64")
store_tile = _moving_a_tile("tilestored64")


@intrinsic(prefer_literal=True)
def add_by_amx(typing: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Adds to one tile the matrix product of two others, of unsigned and of signed bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _amx(builder, "tdpbusd", *map(_tile, (sums, inputs, weights)))

    return types.void(sums, inputs, weights), generate


@intrinsic
def configure_tiles(typing: Any) -> Any:
    """Gives this thread 8 tiles of 16 rows of 64 bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        settings = bytearray([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
        constant = cgutils.global_constant(builder.module, "tiles", cgutils.make_bytearray(settings))
        _amx(builder, "ldtilecfg", builder.bitcast(constant, cgutils.voidptr_t))

    return types.void(), generate


@intrinsic
def release_tiles(typing: Any) -> Any:
    """Or every switch of threads would save them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _amx(builder, "tilerelease")

    return types.void(), generate


@intrinsic
def prefetch(typing: Any, array: Any, start: Any) -> Any:
    """Asks for that element's cache line in the second-level cache. It may lie past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = builder.bitcast(get_address(context, builder, array, *arguments), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [line.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [line, word(0), word(2), word(1)])

    return types.void(array, types.intp), generate
