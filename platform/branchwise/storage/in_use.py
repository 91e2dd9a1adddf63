"""Telling `clean` which folders on this machine a process reads. Its hold ends with it, however it ends."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

# Each takes a file descriptor, so a process keeps only its latest.
MAX_HELD = 128
_CLEANED = ("checkpoints", "datasets", "downloads")


class _Hold:
    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@lru_cache(MAX_HELD)
def _held(folder: Path, inode: int) -> _Hold:
    return _Hold(folder)


def hold(path: Path) -> None:
    """Keeps `clean` from the folder that has `path`. Look at its files afterwards: it may have just gone."""
    for folder in (path, *path.parents):
        if folder.parent.name in _CLEANED:
            with suppress(OSError):
                _held(folder, folder.stat().st_ino)


def release_all() -> None:
    _held.cache_clear()


@contextmanager
def claimed(folder: Path) -> Iterator[bool]:
    """Yields whether the folder is there and nothing holds it. If so, nothing can until the block ends."""
    is_free = False
    with ExitStack() as stack:
        with suppress(BlockingIOError, FileNotFoundError, NotADirectoryError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free
