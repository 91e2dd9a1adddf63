"""Compiling kernels with numba, and the few vector instructions that its compiler does not find by itself.

numba's cache watches only a kernel's own file. After a change here, delete `__pycache__`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

WIDTH = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""The floats in a vector, which takes two registers. No kernel's result depends on it."""

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)


def kernel(function: Callable[..., Any], signature: str | None = None) -> Callable[..., Any]:
    """Compiles the function, at its first call if it has no signature. The result is kept on disk."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return numba.njit(signature, cache=True, **options)(function)
    except RuntimeError:  # no folder can be written to
        return numba.njit(signature, **options)(function)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _FLOATS)


def _address(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), _FLOATS.as_pointer())


def _indices(places: Iterable[int]) -> Any:
    listed = list(places)
    return ir.VectorType(ir.IntType(32), len(listed))(listed)


def _fused(builder: Any, first: Any, second: Any, added: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fma = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{WIDTH}f32")
    return builder.call(fma, [first, second, added])


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Returns the vector that starts at that element of a contiguous array. No bound is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=4)

    return _Vector()(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def multiply_add(typing: Any, factor: Any, vector: Any, added: Any) -> Any:
    """Returns `factor * vector + added`, for a scalar factor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(ir.Undefined), arguments[0], ir.IntType(32)(0))
        return _fused(builder, builder.shuffle_vector(first, first, _INDICES(None)), *arguments[1:])

    return _Vector()(types.float32, vector, added), generate


@intrinsic
def hadamard(typing: Any, vector: Any) -> Any:
    """Returns the vector times the Hadamard matrix of its size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for level in range(WIDTH.bit_length() - 1):
            bit = 1 << level
            partners = builder.shuffle_vector(result, result, _indices(n ^ bit for n in range(WIDTH)))
            signs = _FLOATS([-1.0 if n & bit else 1.0 for n in range(WIDTH)])
            result = _fused(builder, signs, result, partners)
        return result

    return _Vector()(vector), generate


def _x86(builder: Any, name: str, returned: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returned, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), arguments
    )


def _joined(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    first, second = _joined(builder, parts[: len(parts) // 2]), _joined(builder, parts[len(parts) // 2 :])
    return builder.shuffle_vector(first, second, _indices(range(2 * first.type.count)))


@intrinsic
def add_products(typing: Any, sums: Any, inputs: Any, weights: Any, start: Any) -> Any:
    """Adds to each sum the products of 4 unsigned bytes, given as one word, with 4 signed weights of its own.

    The sums are the bits of 32-bit integers. It needs AVX2, and saturates if two products pass 16 bits.
    """
    as_bytes, as_pairs, as_words = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.insert_element(as_words(ir.Undefined), arguments[1], ir.IntType(32)(0))
        repeated = builder.bitcast(builder.shuffle_vector(word, word, as_words(None)), as_bytes)
        address = builder.bitcast(_address(context, builder, weights, *arguments[2:]), as_bytes.as_pointer())
        products = []
        for register in range(WIDTH // as_words.count):
            loaded = builder.load(builder.gep(address, [ir.IntType(32)(register)]), align=1)
            pairs = _x86(builder, "avx2.pmadd.ub.sw", as_pairs, repeated, loaded)
            products.append(_x86(builder, "avx2.pmadd.wd", as_words, pairs, as_pairs([1] * as_pairs.count)))
        added = builder.add(builder.bitcast(arguments[0], _INDICES), _joined(builder, products))
        return builder.bitcast(added, _FLOATS)

    return _Vector()(sums, types.uint32, weights, types.intp), generate


@intrinsic
def _float_from_bits(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate


# numba takes a bare number for a double, which would halve the speed.
_SERIES = tuple(map(np.float32, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1)))
_LOG_2 = np.float32(np.log(2))
_LOG2_E = np.float32(np.log2(np.e))
_LARGEST_EXPONENT = np.float32(60)


@numba.njit(inline="always")
def exp(x: Any) -> Any:
    """An exponential that vectorises, good to six digits. It is exactly 0 far below 0, and never infinite."""
    bounded = min(max(x, -_LARGEST_EXPONENT), _LARGEST_EXPONENT)
    power = np.rint(bounded * _LOG2_E)
    rest = bounded - power * _LOG_2
    fifth, fourth, third, second, one = _SERIES
    series = ((((fifth * rest + fourth) * rest + third) * rest + second) * rest + one) * rest + one
    result = series * _float_from_bits((np.int32(power) + 127) << 23)
    return np.float32(0) if x < -_LARGEST_EXPONENT else result
