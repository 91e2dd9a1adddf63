"""This machine's own folder: its downloads, the embedded registry and, by default, the storage."""

import fcntl
import getpass
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from branchwise.errors import BranchwiseError
from branchwise.storage import checksums, in_use
from branchwise.storage.scratch import scratch_name, staged, sweep

DISK_ADVICE = "Make sure that the disk has room and that you may write there, or set BRANCHWISE_HOME."


def _location() -> Path:
    return Path(os.environ.get("BRANCHWISE_HOME") or "~/.branchwise").expanduser().resolve()


def home() -> Path:
    folder = _location()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BranchwiseError(f"Cannot make the folder {folder}: {error.strerror}. {DISK_ADVICE}") from None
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
    """No writer can set the time of a file's last change, as `cp -p` sets that of its contents."""
    files = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: [file.st_size, int(file.st_mtime), file.st_ctime_ns] for name, file in files.items()}


def _note(folder: Path, stamps: dict[str, list[int]], sums: dict[str, str]) -> None:
    scratch = folder.with_name(scratch_name())
    scratch.write_text(json.dumps({name: [*stamps[name], sums[name]] for name in sums}))
    scratch.replace(folder.with_suffix(".files"))


def is_as_downloaded(folder: Path, is_whole: Callable[[Path], bool] = Path.is_dir) -> bool:
    """Whether the files are those that were noted. If so, `clean` leaves them while this process lives.

    They are read only if they have been touched. Where no checksums were noted, `is_whole` decides.
    """
    in_use.hold(folder)
    try:
        noted = json.loads(folder.with_suffix(".files").read_bytes())
    except (OSError, ValueError):
        noted = {}
    try:
        stamps = _stamps(folder)
        if noted and all(stamps.get(name) == note[:3] for name, note in noted.items()):
            return True
        if not (folder.is_dir() and noted.keys() <= stamps.keys()):
            return False
        sums = {name: checksums.hash_file(folder / name) for name in noted or stamps}
        if noted and all(note[3:] for note in noted.values()):
            is_sound = sums == {name: note[3] for name, note in noted.items()}
        else:  # a note may have only a size and a time
            is_sound = all(stamps[name][:2] == note for name, note in noted.items()) and is_whole(folder)
    except FileNotFoundError:  # another process is replacing it
        return False
    if is_sound:
        with suppress(OSError):
            _note(folder, stamps, sums)
    return is_sound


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
                    stamps = _stamps(scratch)
                    _note(folder, stamps, {name: checksums.hash_file(scratch / name) for name in stamps})
                in_use.hold(folder)
    except OSError as error:
        raise BranchwiseError(f"Cannot download to {folder}: {error}. {DISK_ADVICE}") from None
    return folder


def link_tree(source: Path, destination: Path) -> None:
    """Copies a folder by hard links where it can. It is for scratch: what lasts needs `copy_tree`."""

    def link_or_copy(file: str, copy: str) -> None:
        try:
            os.link(Path(file).resolve(), copy)
        except OSError:
            shutil.copy2(file, copy)

    shutil.copytree(source, destination, copy_function=link_or_copy, dirs_exist_ok=True)
