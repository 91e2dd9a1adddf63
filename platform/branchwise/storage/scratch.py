"""Scratch files and folders. Their names say which process owns them, so those of a killed one can go."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from branchwise.errors import InputError

# Whether a process on another machine still runs cannot be asked.
ABANDONED_SECONDS = 7 * 24 * 3600
_NAME = re.compile(r"\.scratch-(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}")


@cache
def _machine() -> str:
    """Returns an id for this machine. Containers may share a host's name, but not its process ids."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    identity = f"{socket.gethostname()} {namespace}"
    return f"{zlib.crc32(identity.encode()):08x}"


def scratch_name() -> str:
    return f".scratch-{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def is_abandoned(scratch: str, written: float) -> bool:
    """Whether the process that chose this name, and last wrote at that time, has ended."""
    name = _NAME.fullmatch(scratch)
    if not name:
        return False
    if name["machine"] != _machine():
        return time.time() - written > ABANDONED_SECONDS
    try:
        os.kill(int(name["pid"]), 0)
    except OSError as error:  # another user's process refuses the signal
        return isinstance(error, ProcessLookupError)
    return False


def sweep(folder: Path) -> None:
    """Removes what killed processes left in the folder, as far as it may."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if _NAME.fullmatch(entry.name) and is_abandoned(entry.name, entry.stat().st_mtime):
                    remove = shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink
                    remove(entry.path)


# For a folder that gets thousands of files, where listing it for each would be slow.
sweep_once = lru_cache(1024)(sweep)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    sweep(parent)
    folder = parent / scratch_name()
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` on success, so a reader never finds half of one."""
    with scratch_folder(folder.parent) as scratch:
        new = scratch / "new"
        new.mkdir()
        yield new
        if replace and folder.exists():
            folder.rename(scratch / "old")
        new.replace(folder)


def staged_in_empty(folder: Path) -> AbstractContextManager[Path]:
    """Does as `staged`, for a folder that a user named."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    return staged(folder)
