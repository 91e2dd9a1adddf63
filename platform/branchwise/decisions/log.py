"""A decision log's folder. Files are only ever added whole, so many endpoints can share one."""

import gzip
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Self, get_args

from pydantic import BaseModel, Field

from branchwise.contract.content import load_stored
from branchwise.decisions.entries import FORMAT_VERSION, Entry, Kind
from branchwise.errors import InputError, located
from branchwise.scratch import sweep_once
from branchwise.settings import Name, Pattern
from branchwise.storage import Place

MANIFEST = "log.json"
SUFFIX = ".jsonl.gz"


class LogManifest(BaseModel):
    """These belong to the log, so that a restart with fewer flags neither deletes nor reveals anything."""

    format_version: int = FORMAT_VERSION
    days: int = Field(default=90, ge=1, le=36_500)
    redact: dict[Name, Pattern] = {}


def line_of(entry: Entry) -> bytes:
    return entry.model_dump_json().encode()


def write_lines(file: Place, lines: Iterable[bytes]) -> None:
    file.write_bytes(gzip.compress(b"".join(line + b"\n" for line in lines), compresslevel=4))


def read_lines(file: Place) -> Iterator[tuple[str, bytes]]:
    """Each with its request id."""
    try:
        lines = gzip.decompress(file.read_bytes()).splitlines()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it, or move it out of the log.") from None
    with located(str(file)):
        for line in filter(bytes.strip, lines):
            yield load_stored(Entry, line, FORMAT_VERSION, "the decision log").request_id, line


@dataclass(frozen=True)
class DecisionLog:
    place: Place

    @classmethod
    def create(cls, location: str, redact: dict[str, str], days: int | None = None) -> Self:
        """Or goes on with the one that is there. Retention deletes, so no other folder is taken over."""
        log, manifest = cls(place := Place.at(location)), LogManifest()
        if not place.is_file() and (place / MANIFEST).is_file():
            manifest = log.manifest()
        elif place.is_file() or any(not name.startswith((".", "lost+found")) for name in place.names()):
            raise InputError(f"{place} holds something other than a decision log. Choose an empty folder.")
        manifest = LogManifest(days=days or manifest.days, redact=manifest.redact | redact)
        (place / MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode())
        return log

    @classmethod
    def open(cls, location: str) -> Self:
        log = cls(Place.at(location))
        if log.place.is_file() or not (log.place / MANIFEST).is_file():
            raise InputError(f"{log.place} is not a decision log. Give the folder of `serve --decisions`.")
        log.manifest()
        return log

    def manifest(self) -> LogManifest:
        with located(str(self.place / MANIFEST)):
            text = (self.place / MANIFEST).read_bytes()
            return load_stored(LogManifest, text, FORMAT_VERSION, "the decision log")

    def append(self, kind: Kind, lines: Iterable[bytes], name: str | None = None) -> None:
        """On disk when it returns. A retry gives the same `name`, so that it cannot write them twice."""
        day, file = (name or new_name()).split("/")
        write_lines(self.place / kind / day / file, lines)
        if self.place.is_path:  # an earlier day's folder is never written to again
            for earlier in [own for own in self._days(kind) if own < day][-1:]:
                sweep_once(Path(str(self.place / kind / earlier)))

    def _days(self, kind: Kind) -> list[str]:
        return sorted(name for name in (self.place / kind).names() if re.fullmatch(r"\d{4}-\d\d-\d\d", name))

    def files(self, kind: Kind, since: datetime | None = None) -> list[Place]:
        """Oldest first. Those written before the day of `since` hold nothing that is later."""
        first = f"{since.astimezone(UTC):%Y-%m-%d}" if since else ""
        folders = (self.place / kind / day for day in self._days(kind) if day >= first)
        return [folder / name for folder in folders for name in sorted(folder.names()) if _is_ours(name)]

    def erased(self) -> set[str]:
        return {request_id for file in self.files("erased") for request_id, _ in read_lines(file)}

    def expire(self, today: date | None = None) -> None:
        oldest = str((today or datetime.now(UTC).date()) - timedelta(self.manifest().days))
        for kind in get_args(Kind):
            for day in self._days(kind):
                if day < oldest:
                    (self.place / kind / day).remove()


def new_name() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d/%H%M%S%f}-{uuid.uuid4().hex[:8]}{SUFFIX}"


def _is_ours(name: str) -> bool:
    return name.endswith(SUFFIX) and not name.startswith(".")
