"""The decision log: what an endpoint answered, and how it turned out.

Files are only ever added whole, so many endpoints can share one folder.
"""

import gzip
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import Content, check_json
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, QuestionId
from branchwise.contract.schema import Name, Pattern
from branchwise.errors import InputError, error_prefix
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.location import Location
from branchwise.storage.scratch import sweep_once

LOG_FORMAT = StoredFormat("the decision log")
ID_PATTERN = r"^req_[0-9a-f]{32}$"
MOST_OUTCOMES = 10_000
_YES_AND_NO = ("yes", "no", "true", "false")

RequestId = Annotated[str, Field(pattern=ID_PATTERN)]

LOG_MANIFEST = "log.json"
SUFFIX = ".jsonl.gz"


def new_request_id(seconds: float | None = None) -> str:
    """It starts with its time, so an outcome tells when its decision was made."""
    return f"req_{int(time.time() if seconds is None else seconds):09x}{os.urandom(12).hex()[:23]}"


def time_of(request_id: str) -> datetime:
    """To the second."""
    return datetime.fromtimestamp(int(request_id[4:13], 16), UTC)


def masked(option: str) -> str:
    """Stands for an option's name that must not be stored, in a decision and in its outcome alike."""
    return f"[hash {stable_hash(option) % 2**64:016x}]"


class LogEntry(BaseModel):
    format_version: int = LOG_FORMAT.version
    request_id: RequestId


class LoggedAnswer(BaseModel):
    question: Question
    content_hash: str
    """Of the question before it was redacted."""
    probabilities: list[float]
    """In the order of the question's outcomes."""
    action: str
    acted_on: str | None
    """The answer that makes the action right. None for one such as review, which suits several or none."""
    propensities: dict[str, float]
    """The chance of each action that could have been taken."""
    masked_options: dict[str, str] = {}
    """For each option or level that was redacted: its mask, and the answer that it is."""


class Decision(LogEntry):
    time: datetime
    model: str
    """The version's URI."""
    state: Content
    warnings: list[str] = []
    answers: dict[str, LoggedAnswer]


class Outcome(BaseModel):
    """What became known of one question."""

    model_config = ConfigDict(extra="forbid")

    request_id: RequestId
    question: QuestionId
    label: StrictBool | StrictInt | Annotated[str, Field(min_length=1)] | None = None
    was_right: StrictBool | None = None
    revision: StrictInt = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.label is None and self.was_right is None:
            raise ValueError("give a `label`, or `was_right`")
        return self

    def received(self, redactor: Redactor) -> "Received":
        text = str(self.label)
        # A position, a yes or a no tells nothing, and would match nothing once masked.
        is_plain = self.label is None or len(text) < 2 or text.lower() in _YES_AND_NO
        label = self.label if is_plain or redactor.text(text) == text else masked(text)
        return Received(**self.model_dump() | {"label": label}, time=datetime.now(UTC))


class Outcomes(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outcomes: list[Outcome] = Field(min_length=1, max_length=MOST_OUTCOMES)

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, document: Any) -> Any:
        check_json(document)
        return document


class Received(Outcome, LogEntry):
    time: datetime


LogKind = Literal["decisions", "outcomes", "erased"]


class LogManifest(BaseModel):
    """These belong to the log, so that a restart with fewer flags neither deletes nor reveals anything."""

    format_version: int = LOG_FORMAT.version
    days: int = Field(default=90, ge=1, le=36_500)
    redact: dict[Name, Pattern] = {}


def line_of(entry: LogEntry) -> bytes:
    return entry.model_dump_json().encode()


def write_lines(file: Location, lines: Iterable[bytes]) -> None:
    file.write_bytes(gzip.compress(b"".join(line + b"\n" for line in lines), compresslevel=4))


def read_lines(file: Location) -> Iterator[tuple[str, bytes]]:
    """Each with its request id."""
    try:
        lines = gzip.decompress(file.read_bytes()).splitlines()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it, or move it out of the log.") from None
    with error_prefix(str(file)):
        for line in filter(bytes.strip, lines):
            yield LOG_FORMAT.loads(LogEntry, line).request_id, line


@dataclass(frozen=True)
class DecisionLog:
    root: Location

    @classmethod
    def create(cls, location: str, redact: dict[str, str], days: int | None = None) -> Self:
        """Or goes on with the one that is there. Retention deletes, so no other folder is taken over."""
        log = cls(place := Location.at(location))
        manifest = LogManifest()
        if not place.is_file() and (place / LOG_MANIFEST).is_file():
            manifest = log.manifest()
        elif place.is_file() or any(not name.startswith((".", "lost+found")) for name in place.names()):
            raise InputError(f"{place} holds something other than a decision log. Choose an empty folder.")
        manifest = LogManifest(days=days or manifest.days, redact=manifest.redact | redact)
        (place / LOG_MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode())
        return log

    @classmethod
    def open(cls, location: str) -> Self:
        log = cls(Location.at(location))
        if log.root.is_file() or not (log.root / LOG_MANIFEST).is_file():
            raise InputError(f"{log.root} is not a decision log. Give the folder of `serve --decisions`.")
        log.manifest()
        return log

    def manifest(self) -> LogManifest:
        return LOG_FORMAT.read(LogManifest, self.root / LOG_MANIFEST)

    def append(self, kind: LogKind, lines: Iterable[bytes], name: str | None = None) -> None:
        """On disk when it returns. A retry gives the same `name`, so that it cannot write them twice."""
        day, file = (name or new_name()).split("/")
        write_lines(self.root / kind / day / file, lines)
        if self.root.is_path:  # an earlier day's folder is never written to again
            for earlier in [own for own in self._days(kind) if own < day][-1:]:
                sweep_once(Path(str(self.root / kind / earlier)))

    def _days(self, kind: LogKind) -> list[str]:
        return sorted(name for name in (self.root / kind).names() if re.fullmatch(r"\d{4}-\d\d-\d\d", name))

    def files(self, kind: LogKind, since: datetime | None = None) -> list[Location]:
        """Oldest first. Those written before the day of `since` hold nothing that is later."""
        first = f"{since.astimezone(UTC):%Y-%m-%d}" if since else ""
        folders = (self.root / kind / day for day in self._days(kind) if day >= first)
        return [folder / name for folder in folders for name in sorted(folder.names()) if _is_ours(name)]

    def erased(self) -> set[str]:
        return {request_id for file in self.files("erased") for request_id, _ in read_lines(file)}

    def expire(self, today: date | None = None) -> None:
        oldest = str((today or datetime.now(UTC).date()) - timedelta(self.manifest().days))
        for kind in get_args(LogKind):
            for day in self._days(kind):
                if day < oldest:
                    (self.root / kind / day).remove()


def new_name() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d/%H%M%S%f}-{uuid.uuid4().hex[:8]}{SUFFIX}"


def _is_ours(name: str) -> bool:
    return name.endswith(SUFFIX) and not name.startswith(".")
