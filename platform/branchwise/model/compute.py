"""Where a model computes, and in which precision. It is settled once, and passed down."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from branchwise.errors import BranchwiseError, InputError, first_line
from branchwise.model.kernels import CompiledKernels, Kernels
from branchwise.model.spec import NumberFormat, Precision, TrainingPrecision

# On a CPU, torch.compile needs a C++ compiler.
COMPILED_ON = {"cuda"}


@dataclass(frozen=True)
class Compute:
    """A device, and the precision in which a model computes on it."""

    device: torch.device
    dtype: torch.dtype
    is_int8: bool = False
    """Whether an engine's products are in int8. Weights are loaded, and all else is computed, in fp32."""

    @classmethod
    def for_inference(cls, precision: Precision = "auto") -> Self:
        """Chooses this process's GPU if it has one. There, `auto` is bf16 if the card has it.

        int8 always runs on the CPU.
        """
        if precision == "bf16" and not has_bf16():
            raise InputError("This processor has no bf16 instructions, so bf16 would be slower. Use fp32.")
        if precision == "int8":
            if not has_int8():
                raise InputError("int8 needs an x86 processor with AVX2. Use fp32.")
            return cls(torch.device("cpu"), torch.float32, is_int8=True)
        return cls.for_training(precision)

    @classmethod
    def for_training(cls, precision: TrainingPrecision = "auto") -> Self:
        """Chooses as for inference, but may emulate bf16, so a GPU recipe can be rehearsed on any CPU."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda":  # torch prefers it on new cards, and it plans anew for every shape
            torch.backends.cuda.enable_cudnn_sdp(False)
        is_bf16 = precision == "bf16" or (precision == "auto" and device.type == "cuda" and has_bf16())
        return cls(device, torch.bfloat16 if is_bf16 else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_fp32(self) -> bool:
        return self.dtype == torch.float32

    def in_fp32(self) -> Self:
        return replace(self, dtype=torch.float32, is_int8=False)

    @property
    def precision(self) -> NumberFormat:
        if self.is_int8:
            return "int8"
        return "fp32" if self.is_fp32 else "bf16"

    def kernels(self) -> Kernels:
        """Returns the steps that an engine's layers are made of."""
        if self.is_int8:
            from branchwise.model.int8.kernels import Int8Kernels  # a GPU host may lack numba

            return Int8Kernels()
        return CompiledKernels(self.dtype) if self.device.type in COMPILED_ON else Kernels()

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.is_gpu else "CPU"

    def gpu_bytes(self) -> int | None:
        return torch.cuda.mem_get_info()[1] if self.is_gpu else None


def start_cuda() -> None:
    """Runs a kernel, since a driver may count cards that this build of torch cannot use."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:  # the first, from a build without CUDA
        reason = first_line(error).rstrip(".")
        raise BranchwiseError(
            f"CUDA does not start in torch {torch.__version__}: {reason}. It needs a CUDA build of torch, "
            "and a driver and a card that the build supports. docs/gpus.md lists them."
        ) from None


def suited_precisions() -> list[NumberFormat]:
    """Returns the precisions that this machine's GPU, or else its processor, has instructions for."""
    suits: dict[NumberFormat, bool] = {
        "fp32": True,
        "bf16": has_bf16(),
        "int8": has_int8() and not torch.cuda.is_available(),
    }
    return [precision for precision in suits if suits[precision]]


def has_int8() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def has_bf16() -> bool:
    """Whether the hardware has bf16. Emulated, it is several times slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
