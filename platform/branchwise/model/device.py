"""Where the engine computes, and in which precision."""

import torch

from branchwise.errors import InputError
from branchwise.model.spec import Precision


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
