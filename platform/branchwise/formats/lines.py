"""Gzipped JSON Lines, as the decision log and a teacher's answers are stored."""

import gzip
import zlib
from collections.abc import Iterable

from branchwise.errors import InputError
from branchwise.storage.location import Location

GZIPPED_SUFFIX = ".jsonl.gz"


def list_gzipped(folder: Location) -> list[Location]:
    names = sorted(folder.names())
    return [folder / name for name in names if name.endswith(GZIPPED_SUFFIX) and not name.startswith(".")]


def write_gzipped(file: Location, lines: Iterable[bytes]) -> None:
    file.write_bytes(gzip.compress(b"".join(line + b"\n" for line in lines), compresslevel=4))


def read_gzipped(file: Location, mend: str) -> list[bytes]:
    """`mend` says what to do about a damaged file."""
    try:
        return list(filter(bytes.strip, gzip.decompress(file.read_bytes()).splitlines()))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file} is damaged ({error}). {mend}") from None
