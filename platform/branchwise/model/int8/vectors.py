"""Compiling kernels with numba, and the few vector instructions that its compiler does not find by itself."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, models, register_model

FEATURES = set((numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))
"""What numba compiles for, such as `+avx2`."""
WIDTH = 32 if "+avx512f" in FEATURES else 16
"""The floats in a vector, which takes two registers. No kernel's result depends on it."""

_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), WIDTH)


# numba's cache watches only a kernel's own file, and kernels here call those of other files.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


class _DiskCache(FunctionCache):
    """A damaged file is compiled again, where numba would fail."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling may raise anything
            with suppress(OSError):
                self.flush()
            return None


def kernel(function: Callable[..., Any], signature: str | None = None) -> Callable[..., Any]:
    """Compiles the function, at its first call if it has no signature. The result is kept on disk."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    function.__qualname__ += f"_{zlib.crc32(_SOURCES):08x}"  # which names its files in the cache
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder can be written to
        compiled._cache = _DiskCache(function)
    if signature:
        compiled.compile(signature)
        compiled.disable_compile()
    return compiled


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _FLOATS)


def get_address(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), _FLOATS.as_pointer())


def indices(positions: Iterable[int]) -> Any:
    listed = list(positions)
    return ir.VectorType(ir.IntType(32), len(listed))(listed)


def _fused(builder: Any, first: Any, second: Any, added: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fma = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fma.v{WIDTH}f32")
    return builder.call(fma, [first, second, added])


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """Returns the vector that starts at that element of a contiguous array. No bound is checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(get_address(context, builder, array, *arguments), align=4)

    return Vector()(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], get_address(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def multiply_add(typing: Any, factor: Any, vector: Any, added: Any) -> Any:
    """Returns `factor * vector + added`, for a scalar factor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(ir.Undefined), arguments[0], ir.IntType(32)(0))
        return _fused(builder, builder.shuffle_vector(first, first, _INDICES(None)), *arguments[1:])

    return Vector()(types.float32, vector, added), generate


@intrinsic
def hadamard(typing: Any, vector: Any) -> Any:
    """Returns the vector times the Hadamard matrix of its size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for level in range(WIDTH.bit_length() - 1):
            bit = 1 << level
            partners = builder.shuffle_vector(result, result, indices(n ^ bit for n in range(WIDTH)))
            signs = _FLOATS([-1.0 if n & bit else 1.0 for n in range(WIDTH)])
            result = _fused(builder, signs, result, partners)
        return result

    return Vector()(vector), generate


@intrinsic
def use_widest_vectors(typing: Any) -> Any:
    """Lets the calling kernel's loops use AVX-512, which the compiler avoids on Intel's processors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own add refuses it

    return types.void(), generate


@intrinsic
def _float_from_bits(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate


# numba takes a bare number for a double, which would halve the speed.
_SERIES = tuple(map(np.float32, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1)))
_LOG_2 = np.float32(np.log(2))
_LOG2_E = np.float32(np.log2(np.e))
_MAX_EXPONENT = np.float32(60)


@numba.njit(inline="always")
def exp(x: Any) -> Any:
    """An exponential that vectorises, good to six digits. It is exactly 0 far below 0, and never infinite."""
    bounded = min(max(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    power = np.rint(bounded * _LOG2_E)
    rest = bounded - power * _LOG_2
    fifth, fourth, third, second, one = _SERIES
    series = ((((fifth * rest + fourth) * rest + third) * rest + second) * rest + one) * rest + one
    result = series * _float_from_bits((np.int32(power) + 127) << 23)
    return np.float32(0) if x < -_MAX_EXPONENT else result


@kernel
def aligned_floats(rows: int, width: int) -> np.ndarray:
    """Returns an empty array that starts on a cache line."""
    floats = np.empty(rows * width + 16, np.float32)
    skipped = (-np.intp(floats.ctypes.data) % 64) // 4
    return floats[skipped : skipped + rows * width].reshape(rows, width)
