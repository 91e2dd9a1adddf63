"""The one thread that runs passes, and whether it still can."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

# Of the model's thread and those that it starts, so that on busy cores a refusal never waits for a pass.
# Much more, and any other process on the machine would starve the model.
_NICENESS = 2
# Work is hung once it has taken this many times as long as any before it, within these bounds.
HUNG_FACTOR = 100
HUNG_SECONDS = 120.0
MAX_HUNG_SECONDS = 600.0
# cuBLAS and Triton report a device's faults as plain RuntimeErrors.
_DEVICE_FAULTS = ("CUDA error", "CUDA driver error", "Triton Error [CUDA]")

T = TypeVar("T")


class Broken(Exception):
    """This process will not finish another pass."""


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, and so do some of CUDA's libraries.
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(sign in str(error) for sign in signs)


def _is_lasting(error: Exception) -> bool:
    """Returns whether every later CUDA call fails, as after an illegal access, an assert or an ECC fault."""
    is_from_device = isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError) and str(error).startswith(_DEVICE_FAULTS)
    )
    return is_from_device and not is_out_of_memory(error)


class ModelThread:
    """Runs work on the model one piece at a time, and notices a hang or a lasting fault."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(
            1, thread_name_prefix="model", initializer=os.nice, initargs=(_NICENESS,)
        )
        self._busy_since: float | None = None
        self._longest_seconds = 0.0
        self._fault: str | None = None

    def check(self) -> None:
        """Raises Broken from the first lasting fault on."""
        since = self._busy_since  # read once, since the model's thread clears it
        if since is not None:
            seconds = time.monotonic() - since
            if seconds > max(HUNG_SECONDS, min(MAX_HUNG_SECONDS, HUNG_FACTOR * self._longest_seconds)):
                self._fault = self._fault or f"A pass has not ended in {seconds:.0f} s."
        if self._fault:
            raise Broken(self._fault)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._executor.submit(self._watched, work, *arguments))

    def run_and_wait(self, work: Callable[..., T], *arguments: Any) -> T:
        """Does as `run`, for a thread other than the event loop's."""
        return self._executor.submit(self._watched, work, *arguments).result()

    def _watched(self, work: Callable[..., T], *arguments: Any) -> T:
        self.check()
        started = time.monotonic()
        self._busy_since = started
        try:
            return work(*arguments)
        except Exception as error:
            if _is_lasting(error):
                self._fault = f"The accelerator failed: {error}"
                raise Broken(self._fault) from error
            raise
        finally:
            self._busy_since = None
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - started)
