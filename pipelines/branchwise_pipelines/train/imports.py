"""Importing large libraries ahead of their use."""

import gc
import sys
from importlib import import_module

# What every backbone's own module begins by importing.
BACKBONE_PARTS = "transformers.modeling_layers"


def import_ahead(*names: str) -> None:
    """Imports the modules with the garbage collector off, which would walk their million objects often."""
    if all(name in sys.modules for name in names):
        return
    gc.disable()
    try:
        for name in names:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()
