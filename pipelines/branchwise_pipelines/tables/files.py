"""Finding and opening data files: paths, folders and globs, on disk or in an object store."""

import glob
import json
import logging
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TextIO
from urllib.parse import unquote

import pyarrow
from fsspec.utils import glob_translate
from pyarrow.fs import FileSelector, FileType, LocalFileSystem

from branchwise.errors import InputError
from branchwise.rows.source import Format
from branchwise.storage import checksums
from branchwise.storage.location import is_uri, open_filesystem, split_query
from branchwise.storage.text import decoded
from branchwise_pipelines.tables import documents

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ARFF_ADVICE = (
    "is in Weka's ARFF format, which Branchwise does not read. Convert it to CSV or JSON Lines, for example "
    "with the Python package liac-arff."
)

_SIGNATURES = {
    b"PK\x03\x04": ("a workbook or a zip archive", ".xlsx, or unpack it"),
    b"\xd0\xcf\x11\xe0": ("a workbook", ".xls"),
    b"PAR1": ("Parquet", ".parquet"),
    b"\x1f\x8b": ("compressed", ".gz"),
    b"BZh": ("compressed", ".bz2"),
    b"\x28\xb5\x2f\xfd": ("compressed", ".zst"),
}
# With what Hugging Face's `save_to_disk` keeps beside its data-*.arrow.
_METADATA_FILE = re.compile(
    r"(^|/)((readme|licen[cs]e)(\.txt|\.md)?|dataset_(dict|infos?)\.json|(?!data-)[^/]*\.arrow)$",
    re.IGNORECASE,
)

warn_once = cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class DataFile:
    """One file, on disk or in an object store, that can be opened as bytes or as text."""

    name: str
    """The name by which messages and outputs call the file."""
    filesystem: Any
    path: str
    classes: tuple[str, ...] = ()
    """The folders that it was sorted into, which label it if it is read as one text."""
    is_document: bool = False
    """Whether it was found among text files that are no tables."""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.path.lower()).suffix)

    @property
    def format(self) -> Format | None:
        if self.is_document:
            return "text"
        path = PurePosixPath(self.path.lower())
        return FORMATS.get((path.with_suffix("") if self.compression else path).suffix)

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that a warehouse keeps in folder names, as in `team=billing/part-0.parquet`."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {
            key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs
        }

    def version(self) -> str:
        """Returns text that changes when the file does. A stored object is not downloaded just to tell."""
        if not isinstance(self.filesystem, LocalFileSystem):
            info = self.filesystem.get_file_info(self.path)
            return f"{self.path} {info.size} {info.mtime_ns}"
        with self._reported():
            return checksums.hash_file(Path(self.path))

    @contextmanager
    def stream(self) -> Iterator[Any]:
        with self._reported(), self.filesystem.open_input_stream(self.path, self.compression) as stream:
            yield stream

    @contextmanager
    def seekable(self) -> Iterator[Any]:
        if self.compression:
            with self.stream() as stream:
                yield pyarrow.BufferReader(stream.read())
        else:
            with self._reported(), self.filesystem.open_input_file(self.path) as file:
                yield file

    @contextmanager
    def text(self, encoding: str) -> Iterator[TextIO]:
        try:
            with self.stream() as stream:
                yield decoded(stream, encoding)
        except UnicodeError:
            with self.stream() as stream:
                start = stream.read(4)
            for signature, (kind, suffix) in _SIGNATURES.items():
                if start.startswith(signature):
                    raise InputError(
                        f"{self.name} is {kind}, and not text. End its name in {suffix}."
                    ) from None
            raise InputError(
                f"{self.name} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or set the "
                "source's `encoding` (such as cp1252 or utf-16)."
            ) from None

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {self.name}: {error}") from None


def is_absolute(location: str) -> bool:
    return is_uri(location) or location.startswith(("/", "~"))


def list_files(root: str, location: str, any_suffix: bool = False) -> list[DataFile]:
    """Returns the files in order of name. `location` is relative to `root`, unless absolute or a URI."""
    stands_alone = is_absolute(location)
    shown = split_query(location)[0]
    whole = shown if stands_alone else posixpath.join(split_query(root)[0], location)
    try:
        filesystem, base = open_filesystem(location if stands_alone else root)
        path = posixpath.normpath(base if stands_alone else posixpath.join(base, location))
        kind = filesystem.get_file_info(path).type
        if kind == FileType.File:
            return [DataFile(shown, filesystem, path, (PurePosixPath(path).parent.name,))]
        if kind == FileType.Directory:
            fixed = shown
            pattern = None
        else:
            parts = shown.split("/")
            first = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
            fixed = "/".join(parts[:first])
            pattern = "/".join(parts[first:])
            path = posixpath.normpath(posixpath.join(path, *[".."] * len(parts[first:])))
        names = _list_names(filesystem, path, pattern) if pattern != "" else []
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot list {whole}: {error}") from None

    files = [DataFile(posixpath.join(fixed, name), filesystem, posixpath.join(path, name)) for name in names]
    others = set() if pattern else _find_metadata_files(files)
    candidates = [file for file in files if file.name not in others]
    if texts := [] if any_suffix else _find_documents(candidates):
        candidates = [replace(file, is_document=True) for file in texts]
    kept = [file for file in candidates if pattern or any_suffix or file.format]
    if others := {file.name for file in files} - {file.name for file in kept}:
        warn_once(f"Left out as not data: {', '.join(sorted(others)[:3])} ({len(others):,} in all).")
    if not kept:
        raise InputError(f"there is no data file at {whole}.")
    inside = [file.path.removeprefix(path).lstrip("/") for file in kept]
    classes = documents.find_classes(inside)
    if not any("/" in name for name in inside):  # the folder of one class
        classes = documents.find_classes([f"{posixpath.basename(path)}/"]) * len(kept)
    return [replace(file, classes=folders) for file, folders in zip(kept, classes, strict=True)]


def _find_metadata_files(files: Sequence[DataFile]) -> set[str]:
    names = {file.name for file in files if _METADATA_FILE.search(file.name)}
    infos = [name for name in names if name.endswith("/dataset_info.json")]
    return names | {name.removesuffix("dataset_info.json") + "state.json" for name in infos}


def _find_documents(files: Sequence[DataFile]) -> list[DataFile]:
    """Returns the text files, if they are the data and each is one row."""
    texts = [file for file in files if documents.is_named_as_text(file.name)]
    if tables := sum(bool(file.format) for file in files) - sum(bool(file.format) for file in texts):
        # Notes beside a table are no data, and an index beside the folders of classes is none either.
        plain = [posixpath.dirname(file.name) for file in texts if file.format]
        if len(plain) <= 2 * tables or len(set(plain)) < 2:
            return []
    if len(texts) < 2:
        return []
    # Those with a table's suffix decide, so that notes beside them do not.
    judged = [file for file in texts if file.format]
    judged = judged if len(judged) > len(texts) / 10 else texts
    starts = []
    for file in judged[:: math.ceil(len(judged) / documents.MAX_PEEKED_FILES)]:
        with file.stream() as stream:
            start = stream.read(documents.PEEKED_BYTES)
        starts.append(start.decode(json.detect_encoding(start), "ignore"))
    in_classes = documents.are_in_classes([file.name for file in texts])
    return [] if documents.are_tables(starts, in_classes) else texts


def _list_names(filesystem: Any, folder: str, pattern: str | None) -> list[str]:
    """Returns relative names, without hidden files, markers such as _SUCCESS, and Excel's locks."""
    is_deep = pattern is None or "/" in pattern or "**" in pattern
    listed = filesystem.get_file_info(FileSelector(folder, allow_not_found=True, recursive=is_deep))
    names = (posixpath.relpath(f"/{info.path}", f"/{folder}") for info in listed if info.is_file)
    wanted = re.compile(glob_translate(pattern or "**"))
    return sorted(
        name
        for name in names
        if wanted.match(name) and not any(part.startswith((".", "_", "~$")) for part in name.split("/"))
    )
