"""The decision log's entries and files: what an endpoint answered, and how it turned out.

Files are only ever added whole, so many endpoints can share one folder.
"""

import os
import re
import time
import uuid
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
from branchwise.formats.lines import read_gzipped, write_gzipped
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.location import Location
from branchwise.storage.scratch import sweep_once

LOG_FORMAT = StoredFormat("the decision log")
ID_PATTERN = r"^req_[0-9a-f]{32}$"
LOG_MANIFEST = "log.json"
SUFFIX = ".jsonl.gz"
MOST_OUTCOMES = 10_000
_YES_AND_NO = ("yes", "no", "true", "false")

RequestId = Annotated[str, Field(pattern=ID_PATTERN)]
LogKind = Literal["decisions", "outcomes", "erased"]


def new_request_id(seconds: float | None = None) -> str:
    """Returns an id that starts with its time, so an outcome tells when its decision was made."""
    if seconds is None:
        seconds = time.time()
    return f"req_{int(seconds):09x}{os.urandom(12).hex()[:23]}"


def time_of(request_id: str) -> datetime:
    """Returns the time at which the id was made, to the second."""
    return datetime.fromtimestamp(int(request_id[4:13], 16), UTC)


def masked(option: str) -> str:
    """Returns the stand-in for an option's name that must not be stored, in decisions and outcomes alike."""
    return f"[hash {stable_hash(option) % 2**64:016x}]"


class LogEntry(BaseModel):
    """What every line of the log has: its format version and its request's id."""

    format_version: int = LOG_FORMAT.version
    request_id: RequestId


class LoggedAnswer(BaseModel):
    """One question of a decision, with its probabilities and the action taken."""

    question: Question
    content_hash: str
    """The hash of the question before it was redacted."""
    probabilities: list[float]
    """The probabilities, in the order of the question's outcomes."""
    action: str
    acted_on: str | None
    """The answer that makes the action right. None for one such as review, which suits several or none."""
    propensities: dict[str, float]
    """The chance of each action that could have been taken."""
    masked_options: dict[str, str] = {}
    """For each option or level that was redacted: its mask, and the answer that it is."""
    answered_by: str | None = Field(default=None, exclude_if=lambda uri: uri is None)
    """Where the version escalates, the URI of whichever model answered."""
    warnings: list[str] | None = None
    """The types of the answer's own warnings. None in an entry that did not record them."""


class Decision(LogEntry):
    """One answered request, as the log keeps it."""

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
        fields = self.model_dump() | {"label": label}
        return Received(**fields, time=datetime.now(UTC))


class Outcomes(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outcomes: list[Outcome] = Field(min_length=1, max_length=MOST_OUTCOMES)

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, document: Any) -> Any:
        check_json(document)
        return document


class Received(Outcome, LogEntry):
    """An outcome as the log keeps it, with the time at which it arrived."""

    time: datetime


class LogManifest(BaseModel):
    """The log's settings. It keeps them, so a restart with fewer flags deletes and reveals nothing."""

    format_version: int = LOG_FORMAT.version
    days: int = Field(default=90, ge=1, le=36_500)
    redact: dict[Name, Pattern] = {}


def line_of(entry: LogEntry) -> bytes:
    return entry.model_dump_json().encode()


def read_lines(file: Location) -> Iterator[tuple[str, bytes]]:
    """Yields each line of a log file, after its request id."""
    lines = read_gzipped(file, "Restore it, or move it out of the log.")
    with error_prefix(str(file)):
        for line in lines:
            yield LOG_FORMAT.loads(LogEntry, line).request_id, line


@dataclass(frozen=True)
class DecisionLog:
    """A decision log's folder, with a folder for each kind of entry and each day."""

    root: Location

    @classmethod
    def create(cls, location: str, redact: dict[str, str], days: int | None = None) -> Self:
        """Starts a log, or goes on with the one there. Retention deletes, so other folders are refused."""
        root = Location.at(location)
        log = cls(root)
        manifest = LogManifest()
        if not root.is_file() and (root / LOG_MANIFEST).is_file():
            manifest = log.manifest()
        elif root.is_file() or any(not name.startswith((".", "lost+found")) for name in root.names()):
            raise InputError(f"{root} holds something other than a decision log. Choose an empty folder.")
        manifest = LogManifest(days=days or manifest.days, redact=manifest.redact | redact)
        (root / LOG_MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode())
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
        """Writes the lines to disk. A retry gives the same `name`, so that it cannot write them twice."""
        day, file = (name or new_name()).split("/")
        write_gzipped(self.root / kind / day / file, lines)
        if self.root.is_path:  # an earlier day's folder is never written to again
            earlier_days = [other for other in self._days(kind) if other < day]
            if earlier_days:
                sweep_once(Path(str(self.root / kind / earlier_days[-1])))

    def _days(self, kind: LogKind) -> list[str]:
        return sorted(name for name in (self.root / kind).names() if re.fullmatch(r"\d{4}-\d\d-\d\d", name))

    def files(self, kind: LogKind, since: datetime | None = None) -> list[Location]:
        """Returns the files, oldest first, from the day of `since`. Earlier ones hold nothing later."""
        first = f"{since.astimezone(UTC):%Y-%m-%d}" if since else ""
        folders = (self.root / kind / day for day in self._days(kind) if day >= first)
        return [folder / name for folder in folders for name in sorted(folder.names()) if _is_ours(name)]

    def erased(self) -> set[str]:
        return {request_id for file in self.files("erased") for request_id, _ in read_lines(file)}

    def expire(self, today: date | None = None) -> None:
        today = today or datetime.now(UTC).date()
        oldest = str(today - timedelta(self.manifest().days))
        for kind in get_args(LogKind):
            for day in self._days(kind):
                if day < oldest:
                    (self.root / kind / day).remove()


def new_name() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d/%H%M%S%f}-{uuid.uuid4().hex[:8]}{SUFFIX}"


def _is_ours(name: str) -> bool:
    return name.endswith(SUFFIX) and not name.startswith(".")
