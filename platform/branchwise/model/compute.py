"""Where a model computes, and in which precision. It is settled once, and passed down."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from branchwise.errors import BranchwiseError, InputError, first_line
from branchwise.model.spec import Precision


@dataclass(frozen=True)
class Compute:
    """A device, and the precision in which a model computes on it."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def for_inference(cls, precision: Precision = "auto") -> Self:
        """Chooses this process's GPU if it has one. There, `auto` is bf16 if the card has it."""
        if precision == "bf16" and not has_bf16():
            raise InputError("This processor has no bf16 instructions, so bf16 would be slower. Use fp32.")
        return cls.for_training(precision)

    @classmethod
    def for_training(cls, precision: Precision = "auto") -> Self:
        """Chooses as for inference, but may emulate bf16, so a GPU recipe can be rehearsed on any CPU."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        is_bf16 = precision == "bf16" or (precision == "auto" and device.type == "cuda" and has_bf16())
        return cls(device, torch.bfloat16 if is_bf16 else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_fp32(self) -> bool:
        return self.dtype == torch.float32

    def in_fp32(self) -> Self:
        return replace(self, dtype=torch.float32)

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


def has_bf16() -> bool:
    """Whether the hardware has bf16. Emulated, it is several times slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
