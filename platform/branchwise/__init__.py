"""Branchwise: decision models that answer many typed questions about one state in one pass."""

from typing import TYPE_CHECKING, Any

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError, InputError, TokenLimitError

if TYPE_CHECKING:
    from branchwise.decider import Decider

__version__ = "0.1.0"
__all__ = ["BranchwiseError", "Decider", "InputError", "Request", "Response", "TokenLimitError"]


def __getattr__(name: str) -> Any:
    # Decider brings in torch, which `--help` and recipe errors must not wait for.
    if name == "Decider":
        from branchwise.decider import Decider

        return Decider
    raise AttributeError(f"module 'branchwise' has no attribute {name!r}")
