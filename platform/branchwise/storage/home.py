"""This machine's own folder: its downloads, the embedded registry and, by default, the storage."""

import fcntl
import getpass
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from branchwise.errors import BranchwiseError
from branchwise.storage.scratch import staged, sweep

MAKE_ROOM = "Make sure that the disk has room and that you may write there, or set BRANCHWISE_HOME."


def _location() -> Path:
    return Path(os.environ.get("BRANCHWISE_HOME") or "~/.branchwise").expanduser().resolve()


def home() -> Path:
    folder = _location()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BranchwiseError(f"Cannot make the folder {folder}: {error.strerror}. {MAKE_ROOM}") from None
    return folder


def who_am_i() -> str:
    try:
        return os.environ.get("BRANCHWISE_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"uid {os.getuid()}"


def sweep_home() -> None:
    """Removes abandoned scratch files from the home. Any other folder is swept when next written to."""
    for name in ("", "checkpoints", "datasets", "downloads", "reports"):
        sweep(_location() / name)


@contextmanager
def exclusively(lock: Path) -> Iterator[None]:
    """Holds a file lock for the block. Other processes on this machine wait."""
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _stamps(folder: Path) -> dict[str, list[int]]:
    files = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: [file.st_size, int(file.st_mtime)] for name, file in files.items()}


def is_as_downloaded(folder: Path, is_whole: Callable[[Path], bool] = Path.is_dir) -> bool:
    """Whether the files keep their noted sizes and times. Where none were noted, `is_whole` decides."""
    try:
        noted = json.loads(folder.with_suffix(".files").read_bytes())
    except (OSError, ValueError):
        return folder.is_dir() and is_whole(folder)
    return noted.items() <= _stamps(folder).items()


def downloaded(
    key: str, download: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.is_dir
) -> Path:
    """Returns the folder that `download` fills, once on this machine, and again if its files are damaged."""
    folder = home() / "downloads" / key
    if is_as_downloaded(folder, is_whole):
        return folder
    try:
        folder.parent.mkdir(exist_ok=True)
        with exclusively(folder.with_suffix(".lock")):
            if not is_as_downloaded(folder, is_whole):
                with staged(folder, replace=True) as scratch:
                    download(scratch)
                    folder.with_suffix(".files").write_text(json.dumps(_stamps(scratch)))
    except OSError as error:
        raise BranchwiseError(f"Cannot download to {folder}: {error}. {MAKE_ROOM}") from None
    return folder


def is_ours(folder: Path) -> bool:
    """Whether Branchwise made the folder. A user may yet write into any other, so it is never shared."""
    places = [home() / "checkpoints", home() / "downloads", *home().glob(".scratch-*")]
    return any(map(folder.resolve().is_relative_to, places))


def link_tree(source: Path, destination: Path) -> None:
    """Copies a folder, sharing its files where it can, so they must be replaced and never written to."""

    def link_or_copy(file: str, copy: str) -> None:
        try:
            os.link(Path(file).resolve(), copy)
        except OSError:
            shutil.copy2(file, copy)

    shutil.copytree(source, destination, copy_function=link_or_copy, dirs_exist_ok=True)
