"""Copies that share no file with their source, so that writing into one cannot change the other."""

import fcntl
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from branchwise.storage import checksums
from branchwise.storage.scratch import scratch_folder

_FICLONE = 0x40049409  # fcntl names it from Python 3.12 on
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def _copy_file(file: str | Path, copy: str | Path) -> None:
    """Makes a reflink, which takes no room, where the file system has them. Its owner may write to it."""
    try:
        with Path(file).open("rb") as source, Path(copy).open("xb") as destination:
            fcntl.ioctl(destination, _FICLONE, source.fileno())
    except OSError:
        shutil.copyfile(file, copy)
    Path(copy).chmod(Path(file).stat().st_mode | stat.S_IWUSR)


def copy_tree(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, copy_function=_copy_file, dirs_exist_ok=True)


def make_read_only(folder: Path) -> None:
    """Protects the files that have checksums, where it may. MLflow writes the others."""
    for name in checksums.list_names(folder):
        mode = (folder / name).stat().st_mode
        if mode & _WRITABLE:
            with suppress(OSError):
                (folder / name).chmod(mode & ~_WRITABLE)


def list_linked_files(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file() and file.stat().st_nlink > 1]


def unshare(folder: Path) -> None:
    """Replaces each of the folder's hard links with a copy. A reader finds one or the other."""
    for file in list_linked_files(folder):
        with scratch_folder(folder.parent) as scratch:
            _copy_file(file, scratch / file.name)
            (scratch / file.name).replace(file)
