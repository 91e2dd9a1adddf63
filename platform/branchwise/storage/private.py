"""Files and folders that only their owner can read, whatever the umask."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def make_private(path: Path) -> None:
    """Leaves alone a device, a file that has gone, and what is someone else's, such as a mount point."""
    with suppress(FileNotFoundError, PermissionError):
        mode = path.stat().st_mode
        wanted = 0o700 if stat.S_ISDIR(mode) else 0o600
        if (stat.S_ISDIR(mode) or stat.S_ISREG(mode)) and stat.S_IMODE(mode) != wanted:
            path.chmod(wanted)


def make_tree_private(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent), *(Path(parent, name) for name in names)):
            make_private(path)


def make_private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    make_private(folder)


def open_private(path: Path) -> BinaryIO:
    """Opens a file to append to, unbuffered."""
    file = open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    make_private(path)
    return file
