"""This machine's own folder: its downloads, the embedded registry and, by default, the storage."""

import fcntl
import getpass
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def home() -> Path:
    folder = Path(os.environ.get("BRANCHWISE_HOME") or "~/.branchwise").expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def who_am_i() -> str:
    try:
        return os.environ.get("BRANCHWISE_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return f"uid {os.getuid()}"


@contextmanager
def staged(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` on success, so a reader never finds half of one."""
    scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    replaced = scratch.with_name(f"{scratch.name}.old")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if replace and folder.exists():
            folder.rename(replaced)
        scratch.replace(folder)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def downloaded(key: str, download: Callable[[Path], None]) -> Path:
    """The folder that `download` fills, once on this machine. Other processes that want it wait."""
    folder = home() / "downloads" / key
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in folder.parent.glob(f".{key}.*"):
                shutil.rmtree(abandoned)
            if not folder.exists():
                with staged(folder) as scratch:
                    download(scratch)
    return folder


def link_tree(source: Path, destination: Path) -> None:
    """A copy that shares the files where it can, so they must be replaced and never written to."""

    def link_or_copy(file: str, copy: str) -> None:
        try:
            os.link(Path(file).resolve(), copy)
        except OSError:
            shutil.copy2(file, copy)

    shutil.copytree(source, destination, copy_function=link_or_copy, dirs_exist_ok=True)
