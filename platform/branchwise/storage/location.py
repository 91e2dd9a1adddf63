"""Files and folders at a path, or at any URI that pyarrow opens.

A folder in a store is written whole, with its checksums, and read through a copy on this machine.
"""

import json
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from branchwise.contract.json import load_json
from branchwise.errors import BranchwiseError, InputError, error_prefix
from branchwise.storage import checksums, in_use
from branchwise.storage.home import downloaded, home, is_as_downloaded
from branchwise.storage.scratch import scratch_folder, scratch_name, staged, sweep_once

STORAGE_VARIABLE = "BRANCHWISE_STORAGE"
COPYING_THREADS = 8

_SECRET = re.compile(
    r"://[^/:@]*:(?!\d+([/?]|$)).*@|://.*[?&](sig|[\w-]*(secret|token|password|key)\w*)=", re.IGNORECASE
)
_WITHOUT_FOLDERS = ("s3", "gcs")


class StorageError(BranchwiseError):
    """A file or folder could not be read, written or removed."""


def is_uri(location: str) -> bool:
    return "://" in location


def refuse_secret(location: str) -> str:
    if _SECRET.search(location):
        raise InputError(
            "a URI with a password or a token would be stored and logged. Put that in the environment."
        )
    return location


def split_query(location: str) -> tuple[str, str]:
    """Splits a store's options off a URI. They follow a question mark, which is otherwise a wildcard."""
    base, _, query = location.rpartition("?")
    if base and is_uri(location) and "=" in query:
        return base, f"?{query}"
    return location, ""


@cache
def _store(uri: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    filesystem, top = FileSystem.from_uri(uri)
    if filesystem.type_name == "s3":
        # Background writes queue all that the network has not yet taken, and no URI can turn them off.
        _, (options,) = filesystem.__reduce__()
        filesystem = type(filesystem)(**options | {"background_writes": False})
    return filesystem, top


def open_filesystem(location: str) -> tuple[Any, str]:
    if not is_uri(location):
        return _store("file:///")[0], str(Path(location).expanduser().absolute())
    base, query = split_query(refuse_secret(location))
    scheme, _, rest = base.partition("://")
    store, _, path = rest.partition("/")
    filesystem, top = _store(f"{scheme}://{store}/{query}")
    return filesystem, posixpath.normpath(posixpath.join(top, unquote(path)))


def storage() -> "Location":
    """Returns where data sets, runs and checkpoints go."""
    with error_prefix(STORAGE_VARIABLE):
        return Location.at(os.environ.get(STORAGE_VARIABLE) or home())


@dataclass(frozen=True)
class Location:
    """A file or a folder, on disk or in an object store."""

    location: str

    @classmethod
    def at(cls, given: "str | Path | Location") -> Self:
        base, query = split_query(refuse_secret(str(given)))
        if is_uri(base):
            return cls(re.sub(r"(?<=[^/:])/+$", "", base) + query)
        return cls(str(Path(base).expanduser().resolve()))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Location":
        base, query = split_query(self.location)
        return Location(posixpath.join(base, name if self.is_path else quote(name, "/=@+*")) + query)

    @property
    def is_path(self) -> bool:
        return not is_uri(self.location)

    @property
    def name(self) -> str:
        name = posixpath.basename(split_query(self.location)[0])
        return name if self.is_path else unquote(name)

    @property
    def parent(self) -> "Location":
        """The folder that holds it. A bucket is its own parent."""
        base, query = split_query(self.location)
        return Location(posixpath.dirname(base) + query) if self.is_path or base.count("/") > 2 else self

    @contextmanager
    def _opened(self, verb: str = "read") -> Iterator[tuple[Any, str]]:
        import pyarrow

        try:
            yield open_filesystem(self.location)
        except (OSError, pyarrow.ArrowException) as error:
            mend = "" if self.is_path else " Check that its bucket exists, and this machine's credentials."
            raise StorageError(f"Cannot {verb} {self}: {str(error).rstrip('.')}.{mend}") from None

    def _kind(self) -> str:
        with self._opened() as (filesystem, path):
            return str(filesystem.get_file_info(path).type.name)

    def is_file(self) -> bool:
        return self._kind() == "File"

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def _listed(self, is_deep: bool) -> dict[str, Any]:
        from pyarrow.fs import FileSelector

        with self._opened() as (filesystem, path):
            infos = filesystem.get_file_info(FileSelector(path, allow_not_found=True, recursive=is_deep))
        return {posixpath.relpath(f"/{info.path}", f"/{path}"): info for info in infos}

    def names(self) -> set[str]:
        """Returns the names of the files and folders in this folder."""
        return set(self._listed(is_deep=False))

    def _files(self) -> dict[str, str]:
        """Maps each file's name to a stamp that changes when the file does."""
        listed = self._listed(is_deep=True)
        return {name: f"{self} {_version(info)}" for name, info in listed.items() if info.is_file}

    def size(self) -> int:
        """Returns the bytes of this file, or of all the files in this folder."""
        with self._opened() as (filesystem, path):
            if (own := filesystem.get_file_info(path)).is_file:
                return int(own.size)
        return sum(info.size for info in self._listed(is_deep=True).values() if info.is_file)

    def read_bytes(self) -> bytes:
        with self._opened() as (filesystem, path), filesystem.open_input_stream(path, None) as file:
            return bytes(file.read())

    def read_if_there(self) -> bytes | None:
        """For a file that another process may remove at any moment."""
        try:
            return self.read_bytes()
        except StorageError:
            if self.exists():
                raise
            return None

    @contextmanager
    def _output(self) -> Iterator[Any]:
        """Yields a stream to write the file through. A reader finds the file whole or not at all."""
        with self._opened("write") as (filesystem, path):
            scratch = path
            if filesystem.type_name not in _WITHOUT_FOLDERS:
                folder = posixpath.dirname(path)
                filesystem.create_dir(folder)
                scratch = f"{folder}/{scratch_name()}"
                if self.is_path:
                    sweep_once(Path(folder))
            try:
                with filesystem.open_output_stream(scratch, None) as file:
                    yield file
            except OSError:
                if scratch != path:  # or each attempt on a full disk would leave one
                    with suppress(OSError):
                        filesystem.delete_file(scratch)
                raise
            if self.is_path:
                _sync(scratch)
            if scratch != path:
                filesystem.move(scratch, path)
            if self.is_path:  # its name, and that of a folder made for it
                _sync(*Path(path).parents[:2])

    def write_bytes(self, content: bytes) -> None:
        with self._output() as file:
            file.write(content)

    def remove(self) -> None:
        kind = self._kind()
        with self._opened("remove") as (filesystem, path), suppress(FileNotFoundError):
            if kind == "File":
                filesystem.delete_file(path)
            else:
                filesystem.delete_dir(path)

    @contextmanager
    def probe(self) -> Iterator["Location"]:
        """Yields an empty file in this folder, and removes it after the block."""
        file = self / scratch_name()
        file.write_bytes(b"")
        try:
            yield file
        finally:
            file.remove()

    def check_is_writable(self) -> None:
        with self.probe():
            pass

    def _send(self, source: Path) -> None:
        try:
            with source.open("rb") as content, self._output() as file:
                shutil.copyfileobj(content, file, 2**23)
        except StorageError:
            with suppress(StorageError):  # closing the stream may have stored the start of it
                self.remove()
            raise

    def _write_sums(self, sums: Mapping[str, str]) -> None:
        (self / checksums.FILE).write_bytes(json.dumps(sums, indent=2).encode())

    def upload(self, files: Mapping[str, Path], sums: Mapping[str, str]) -> None:
        """Uploads a folder. The checksums go first, so that an interrupted upload is known for one."""
        self._write_sums(sums)
        _in_threads(lambda name: (self / name)._send(files[name]), sums)

    def add(self, files: Mapping[str, Path]) -> None:
        """Gives a whole folder the files that it lacks. The checksums go last, so it stays whole."""
        sums = self._sums()
        present = sums or self._files()
        missing = files.keys() - present.keys()
        _in_threads(lambda name: (self / name)._send(files[name]), missing)
        if sums and missing:
            self._write_sums(sums | {name: checksums.hash_file(files[name]) for name in missing})

    @contextmanager
    def written(self) -> Iterator[Path]:
        """Yields a scratch folder that replaces this one on success."""
        if self.is_path:
            with staged(Path(self.location), replace=True) as folder:
                yield folder
            return
        with scratch_folder(home()) as scratch:
            yield scratch
            sums = checksums.hash_folder(scratch)
            for name in self.names():
                (self / name).remove()
            self.upload({name: scratch / name for name in sums}, sums)

    def _sums(self) -> dict[str, str] | None:
        if not (self / checksums.FILE).is_file():
            return None
        with error_prefix(str(self / checksums.FILE)):
            sums = load_json((self / checksums.FILE).read_bytes())
            if not isinstance(sums, dict) or any(
                name.startswith("/") or ".." in name.split("/") for name in sums
            ):
                raise InputError("it does not list this folder's files. Copy it again from its source.")
        return sums

    def file_sums(self) -> dict[str, str]:
        """Returns the checksums of a folder's files: for a store, as they were when it was written."""
        return checksums.hash_folder(Path(self.location)) if self.is_path else self._sums() or {}

    def is_whole(self) -> bool:
        """Whether `written` or `upload` got to the end."""
        files = self._files()
        return bool(files) and files.keys() >= (self._sums() or {}).keys()

    def download_files(
        self, names: Iterable[str], folder: Path, sums: Mapping[str, str] | None = None
    ) -> None:
        """Downloads those of the named files that exist into `folder`, which must be empty."""

        def fetch(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (
                (self / name)._opened() as (filesystem, path),
                suppress(FileNotFoundError),
                filesystem.open_input_stream(path, None) as source,
                (folder / name).open("wb") as file,
            ):
                shutil.copyfileobj(source, file, 2**23)

        names = list(names)
        _in_threads(fetch, names)
        sums = sums or self._sums()
        if sums:
            with error_prefix(f"{self} is damaged"):
                checksums.compare(
                    {name: sums[name] for name in names if name in sums}, checksums.hash_folder(folder)
                )

    def _link(self, without: tuple[str, ...]) -> Path:
        key = checksums.digest({self.location: "".join(without)})
        return home() / "downloads" / f"{key[:24]}.link"

    def copy_here(self, without: tuple[str, ...] = ()) -> Path | None:
        """Returns this machine's copy of a folder that never changes, or None if it has no sound one."""
        copies = (link.resolve() for link in map(self._link, ((), without)) if link.exists())
        return next(filter(is_as_downloaded, copies), None)

    def download(self, without: tuple[str, ...] = (), never_changes: bool = False) -> Path:
        """Returns a copy on this machine, less names that end in `without`. A path is its own copy.

        Of a folder that `never_changes`, a machine that has a copy does not ask the store again.
        """
        if self.is_path:
            in_use.hold(Path(self.location))
            return Path(self.location)
        copy = self.copy_here(without) if never_changes else None
        if copy:
            return copy
        if self.is_file():
            with self._opened() as (filesystem, path):
                key = checksums.digest({self.location: _version(filesystem.get_file_info(path))})
            folder = downloaded(key[:24], lambda scratch: self.parent.download_files([self.name], scratch))
            return folder / self.name
        sums = self._sums()
        stamps = sums or self._files()
        files = {name: stamp for name, stamp in stamps.items() if not name.endswith(without)}
        if not files:
            raise InputError(f"There is nothing at {self}.")
        key = checksums.digest(files)
        folder = downloaded(key[:24], lambda scratch: self.download_files(files, scratch, sums))
        if never_changes:
            with suppress(FileExistsError):
                self._link(without).symlink_to(folder.name)
        return folder


def _sync(*paths: str | Path) -> None:
    for path in filter(lambda path: os.access(path, os.R_OK), paths):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _version(info: Any) -> str:
    return f"{info.size} {info.mtime_ns}"


def _in_threads(copy: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(COPYING_THREADS) as threads:
        list(threads.map(copy, names))
