"""The decision log's entries and files: what an endpoint answered, and how it turned out.

Files are only ever added whole, so many endpoints can share one folder. Decisions come through the journal.
"""

import fcntl
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from branchwise.contract.answers import EscalationReason
from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import Content, check_json
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, QuestionId
from branchwise.contract.schema import Name, Pattern
from branchwise.contract.trained import get_menu
from branchwise.errors import InputError, error_prefix
from branchwise.formats.journal import SEGMENT_SUFFIX, JournalSegment, Lines, list_segments
from branchwise.formats.lines import GZIPPED_SUFFIX, list_gzipped, read_gzipped, write_gzipped
from branchwise.formats.masking import LogRedactor, mask_if_matched, masked
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.home import home
from branchwise.storage.location import Location, StorageError, open_filesystem
from branchwise.storage.private import make_private, make_private_folder, make_tree_private
from branchwise.storage.scratch import sweep, sweep_once

LOG_FORMAT = StoredFormat("the decision log")
ID_PATTERN = r"^req_[0-9a-f]{32}$"
LOG_MANIFEST = "log.json"
JOURNAL = "journal"
MAX_OUTCOMES = 10_000
_YES_AND_NO = ("yes", "no", "true", "false")

RequestId = Annotated[str, Field(pattern=ID_PATTERN)]
LogKind = Literal["decisions", "outcomes", "erased"]


def new_request_id(seconds: float | None = None) -> str:
    """Returns an id that starts with its time, so an outcome tells when its decision was made."""
    if seconds is None:
        seconds = time.time()
    return f"req_{int(seconds):09x}{os.urandom(12).hex()[:23]}"


def get_time(request_id: str) -> datetime:
    """Returns the time at which the id was made, to the second."""
    return datetime.fromtimestamp(int(request_id[4:13], 16), UTC)


class LogEntry(BaseModel):
    """What every line of the log has: its format version and its request's id."""

    format_version: int = LOG_FORMAT.version
    request_id: RequestId


class Teaching(BaseModel):
    """Why a student's teacher gave an answer."""

    reason: EscalationReason
    has_action: bool = False
    breaches: int = 0
    """The student's `LearnedQuestion.breaches`."""
    differs: bool = False
    """In an audit, whether the student would have given another answer."""
    may_differ: float | None = Field(default=None, exclude_if=lambda share: share is None)
    """The student's `LearnedQuestion.may_differ`."""

    @property
    def is_random(self) -> bool:
        """Whether the teacher would have been asked whatever the state."""
        return self.reason in ("untrained", "withdrawn", "audit")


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
    teaching: Teaching | None = Field(default=None, exclude_if=lambda teaching: teaching is None)

    @property
    def distribution(self) -> dict[str, float]:
        return dict(zip(self.question.outcomes, self.probabilities, strict=True))

    @property
    def top(self) -> str:
        """The most probable answer."""
        return self.question.outcomes[self.probabilities.index(max(self.probabilities))]

    def find_masked(self, label: str) -> str | None:
        """Returns the answer that a label names, where the decision, the outcome or both masked that name."""
        menu = zip(get_menu(self.question), self.question.outcomes, strict=True)
        answers = {masked(name): outcome for name, outcome in menu} if label.startswith("[hash ") else {}
        answers |= self.masked_options
        return answers.get(label, answers.get(masked(label)))


class Decision(LogEntry):
    """One answered request, as the log keeps it."""

    time: datetime
    model: str
    """The version's URI."""
    state: Content
    warnings: list[str] = []
    answers: dict[str, LoggedAnswer]
    """By the question's id, or by its mask if a pattern matched it."""

    def find_question(self, given: str) -> str | None:
        """Returns the key in `answers` of an outcome's question, whichever of the two masked its id."""
        if given in self.answers:
            return given
        mask = masked(given)
        return next((name for name in self.answers if name == mask or masked(name) == given), None)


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
        # A yes or a no tells nothing, and would match nothing once masked.
        is_plain = self.label is None or text.lower() in _YES_AND_NO
        label = self.label if is_plain or mask_if_matched(text, redactor) == text else masked(text)
        fields = self.model_dump() | {"label": label, "question": mask_if_matched(self.question, redactor)}
        return Received(**fields, time=datetime.now(UTC))


class Outcomes(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outcomes: list[Outcome] = Field(min_length=1, max_length=MAX_OUTCOMES)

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
    """Those of `--redact`, which apply to everything."""
    redact_outcomes: list[tuple[Name, Pattern]] = []
    """Every other that a decision may have met. An outcome does not say which version it is about."""

    def redactor(self) -> Redactor:
        return LogRedactor([*self.redact.items(), *self.redact_outcomes])

    def with_patterns(self, patterns: Iterable[tuple[str, str]]) -> Self:
        new = [pair for pair in patterns if pair not in self.redact.items()]
        return self.model_copy(update={"redact_outcomes": list(dict.fromkeys(self.redact_outcomes + new))})


def dump_line(entry: LogEntry) -> bytes:
    return entry.model_dump_json().encode()


def read_lines(file: Location) -> Iterator[tuple[str, bytes]]:
    """Yields each line of a log file, after its request id."""
    if file.name.endswith(SEGMENT_SUFFIX):
        segment = JournalSegment(Path(str(file)))
        with suppress(FileNotFoundError):
            yield from segment.read()
            return
        file = file.parent.parent / "decisions" / segment.stored_name  # it has been stored since
    lines = read_gzipped(file, "Restore it, or move it out of the log.")
    with error_prefix(str(file)):
        for line in lines:
            yield LOG_FORMAT.loads(LogEntry, line).request_id, line


@dataclass(frozen=True)
class DecisionLog:
    """A decision log's folder, with a folder for each kind of entry and each day. On disk it is private."""

    root: Location

    @classmethod
    def create(cls, location: str, redact: dict[str, str], days: int | None = None) -> Self:
        """Starts a log, or goes on with the one there. Retention deletes, so other folders are refused."""
        root = Location.at(location)
        log = cls(root)
        if not log._exists() and (
            root.is_file() or any(not name.startswith((".", "lost+found")) for name in root.names())
        ):
            raise InputError(f"{root} holds something other than a decision log. Choose an empty folder.")
        with log._changing_manifest():
            old = log.manifest() if log._exists() else LogManifest()
            new = LogManifest(days=days or old.days, redact=old.redact | redact)
            log._write_manifest(new.with_patterns([*old.redact_outcomes, *old.redact.items()]))
        if folder := log._folder:
            for name in (JOURNAL, *get_args(LogKind)):
                make_tree_private(folder / name)
        return log

    @classmethod
    def open(cls, location: str) -> Self:
        log = cls(Location.at(location))
        if not log._exists():
            raise InputError(f"{log.root} is not a decision log. Give the folder of `serve --decisions`.")
        log.manifest()
        return log

    def _exists(self) -> bool:
        return not self.root.is_file() and (self.root / LOG_MANIFEST).is_file()

    def manifest(self) -> LogManifest:
        return LOG_FORMAT.read(LogManifest, self.root / LOG_MANIFEST)

    def learn_patterns(self, patterns: Mapping[str, str]) -> None:
        """Notes a version's patterns before it answers, so that outcomes are masked by them too."""
        with self._changing_manifest():
            old = self.manifest()
            new = old.with_patterns(patterns.items())
            if new != old:
                self._write_manifest(new)

    @property
    def _folder(self) -> Path | None:
        """Where it is on disk, unless it is in an object store."""
        is_on_disk = self.root.is_path or str(self.root).startswith("file://")
        return Path(open_filesystem(str(self.root))[1]) if is_on_disk else None

    def _make_folders(self, *names: str) -> None:
        if folder := self._folder:
            try:
                for depth in range(len(names) + 1):
                    make_private_folder(folder.joinpath(*names[:depth]))
            except OSError as error:
                raise StorageError(f"Cannot write {error.filename}: {error.strerror}.") from None

    @contextmanager
    def _changing_manifest(self) -> Iterator[None]:
        """Keeps out any other endpoint on the same disk."""
        self._make_folders()
        if not self._folder:
            yield
            return
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # NFS cannot lock a folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _write_manifest(self, manifest: LogManifest) -> None:
        (self.root / LOG_MANIFEST).write_bytes(manifest.model_dump_json(indent=2).encode())
        if self._folder:
            make_private(self._folder / LOG_MANIFEST)

    def rewrite(self, file: Location, lines: Iterable[bytes]) -> None:
        """Writes one of its files whole."""
        write_gzipped(file, lines)
        if self._folder:
            make_private(Path(open_filesystem(str(file))[1]))

    def append(self, kind: LogKind, lines: Iterable[bytes], name: str | None = None) -> None:
        """Writes the lines to disk. A retry gives the same `name`, so that it cannot write them twice."""
        if kind == "erased":  # so that whatever must go is in the files that `files` lists
            self.store_journal()
            for folder in self._folder.glob("*/????-??-??") if self._folder else ():
                sweep(folder)
        name = name or f"{datetime.now(UTC):%Y-%m-%d/%H%M%S%f}-{uuid.uuid4().hex[:8]}{GZIPPED_SUFFIX}"
        day, file = name.split("/")
        self._make_folders(kind, day)
        self.rewrite(self.root / kind / day / file, lines)
        if self.root.is_path:  # an earlier day's folder is never written to again
            earlier_days = [other for other in self._days(kind) if other < day]
            if earlier_days:
                sweep_once(Path(str(self.root / kind / earlier_days[-1])))

    def _days(self, kind: LogKind) -> list[str]:
        return sorted(name for name in (self.root / kind).names() if re.fullmatch(r"\d{4}-\d\d-\d\d", name))

    def files(self, kind: LogKind, since: datetime | None = None) -> list[Location]:
        """Returns the files, oldest first, from the day of `since`. Earlier ones hold nothing later.

        The journal's decisions are stored first. Where that fails, its segments count as files.
        """
        waiting = []
        if kind == "decisions":
            try:
                self.store_journal()
            except (StorageError, OSError):
                waiting = self.segments()
        files = self.list_stored(kind, f"{since.astimezone(UTC):%Y-%m-%d}" if since else "")
        # A segment holds all that its file does, and may hold more.
        replaced = {self.root / kind / segment.stored_name for segment in waiting}
        return [file for file in files if file not in replaced] + [Location(str(one.path)) for one in waiting]

    def list_stored(self, kind: LogKind, first_day: str = "") -> list[Location]:
        """Returns the files from that day on, oldest first. It leaves the journal alone."""
        folders = (self.root / kind / day for day in self._days(kind) if day >= first_day)
        return [file for folder in folders for file in list_gzipped(folder)]

    def erased(self, since: datetime | None = None) -> set[str]:
        return {request_id for file in self.files("erased", since) for request_id, _ in read_lines(file)}

    @property
    def journal(self) -> Path:
        """The folder in which this machine's ingresses journal. A URI is too slow for each reply to wait."""
        return Path(str(self.root), JOURNAL) if self.root.is_path else self._journal_at_home

    @property
    def _journal_at_home(self) -> Path:
        return home() / "journals" / f"{stable_hash(str(self._folder or self.root)) % 2**64:016x}"

    def segments(self) -> list[JournalSegment]:
        # A folder on disk may be served by its path and read by its URI, or the other way round.
        folders = [self._journal_at_home, *([self._folder / JOURNAL] if self._folder else [])]
        return [segment for folder in folders for segment in list_segments(folder)]

    def store_journal(self, min_seconds: float = 0) -> None:
        """Moves the journal's decisions into the log. With `min_seconds`, only idle segments of that age."""
        now = datetime.now(UTC)
        unreadable = None
        for segment in self.segments():
            if abs((now - segment.started).total_seconds()) >= min_seconds:
                try:
                    segment.drain(partial(self._store_segment, segment), waits=not min_seconds)
                except InputError as error:  # it must not hold up the rest
                    unreadable = error
        if unreadable:
            raise unreadable

    def _store_segment(self, segment: JournalSegment, lines: Lines) -> None:
        stored = None
        # Checked again after writing, since an erasure on another machine may not have seen the new file.
        while lines and (erased := self.erased(segment.started)) != stored:
            kept = (line for request_id, line in lines if request_id not in erased)
            self.append("decisions", kept, segment.stored_name)
            stored = erased

    def expire(self, today: date | None = None) -> None:
        """Erased ids stay, since what was made from the log outlives it."""
        today = today or datetime.now(UTC).date()
        oldest = today - timedelta(self.manifest().days)
        for segment in self.segments():
            if segment.started.date() < oldest:
                segment.path.unlink(missing_ok=True)
        for kind in ("decisions", "outcomes"):
            for day in self._days(kind):
                if day < str(oldest):
                    (self.root / kind / day).remove()
