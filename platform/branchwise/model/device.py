"""Where the engine computes, and in which precision."""

import torch

from branchwise.errors import BranchwiseError, InputError, first_line
from branchwise.model.spec import Precision


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
    """In hardware: emulated, it is several times slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def dtype_for(precision: Precision) -> torch.dtype:
    if precision == "bf16" and not has_bf16():
        raise InputError("This processor has no bf16 instructions, so bf16 would be slower. Use fp32.")
    wanted = precision == "bf16" or (precision == "auto" and torch.cuda.is_available() and has_bf16())
    return torch.bfloat16 if wanted else torch.float32
