"""Branchwise: decision models that answer many typed questions about one state in one pass."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError, InputError, TokenLimitError

if TYPE_CHECKING:
    from branchwise.decider import Decider
    from branchwise_pipelines.notebook import run

__version__ = "0.1.0"
__all__ = ["BranchwiseError", "Decider", "InputError", "Request", "Response", "TokenLimitError", "run"]

# Imported at first use: `--help` and recipe errors must not wait for torch.
_MODULES = {"Decider": "branchwise.decider", "run": "branchwise_pipelines.notebook"}


def __getattr__(name: str) -> Any:
    if name == "run" and not find_spec("branchwise_pipelines"):
        raise AttributeError(
            "The small runtime has no `branchwise.run`. To train, install all of Branchwise."
        )
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'branchwise' has no attribute {name!r}")
