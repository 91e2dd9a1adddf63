"""Joining a log's decisions to their outcomes.

Outcomes come in any order and at any time, so they wait in an index on disk while the decisions stream past.
"""

import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from typing import NamedTuple, TypeVar

from branchwise.errors import BranchwiseError, error_prefix
from branchwise.formats.decision_log import (
    LOG_FORMAT,
    Decision,
    DecisionLog,
    LogEntry,
    Received,
    get_time,
    read_lines,
)
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.menus import ListDeclared, find_menu_changes
from branchwise_pipelines.decision_log.outcomes import NO_DECISION, Case, NewOptions, OutcomeCounts, match

# A log has many small files, and an object store is slow to start on each.
FILES_AT_ONCE = 16
_TABLES = """
    CREATE TABLE outcomes (request_id TEXT, file INTEGER, line BLOB);
    CREATE INDEX by_request ON outcomes (request_id);
    CREATE TABLE decided (request_id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_ORPHANS = "SELECT file, line FROM outcomes WHERE request_id NOT IN decided ORDER BY rowid"

Entry = TypeVar("Entry", bound=LogEntry)

logger = logging.getLogger(__name__)


class Window(NamedTuple):
    """A span of decision times: from `since`, up to and without `until`."""

    since: datetime | None = None
    until: datetime | None = None

    def holds(self, request_id: str) -> bool:
        time = get_time(request_id)
        return not (self.since and time < self.since) and not (self.until and time >= self.until)


ALL_TIME = Window()


def read_files(files: Sequence[Location]) -> Iterator[list[tuple[str, bytes]]]:
    """Yields each file's lines, as pairs of a request id and its line."""
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        for start in range(0, len(files), FILES_AT_ONCE):
            yield from pool.map(lambda file: list(read_lines(file)), files[start : start + FILES_AT_ONCE])


def is_version_of(uri: str, model_name: str) -> bool:
    return uri.startswith(f"models:/{model_name}/")


def _parse(kind: type[Entry], file: Location, line: bytes) -> Entry:
    with error_prefix(str(file)):
        return LOG_FORMAT.loads(kind, line)


class LogReader:
    """Lists a log's files once, so that every pass reads the same ones while an endpoint writes on."""

    def __init__(self, log: DecisionLog, window: Window = ALL_TIME, model_name: str | None = None) -> None:
        """With `model_name`, it skips the decisions of other models, and their outcomes."""
        self.log = log
        self._window = window
        self._model_name = model_name
        # First, so that no outcome is read without the decision that came before it.
        self.outcome_files = log.files("outcomes", window.since)
        self.decision_files = log.files("decisions", window.since)
        logger.info("Reading %s files of %s", f"{len(self.outcome_files + self.decision_files):,}", log.root)

    def find_new_options(self, list_declared: ListDeclared | None = None) -> NewOptions:
        """Returns how to take the labels that their menus lack. It takes a pass of its own."""
        counts = OutcomeCounts()
        for _ in self.join(counts, needs_outcome=True) if self.outcome_files else ():
            pass
        return find_menu_changes(counts, list_declared)

    def join(
        self, counts: OutcomeCounts, new_options: NewOptions | None = None, needs_outcome: bool = False
    ) -> Iterator[Case]:
        """Yields each decision's case in the log's order, and counts into `counts`.

        With `needs_outcome`, a decision that no outcome settles is only counted.
        """
        try:
            # With no name, it is a private temporary file. Any thread may close an abandoned generator.
            with closing(sqlite3.connect("", check_same_thread=False)) as index:
                index.executescript(_TABLES)
                cases = self._join(index, counts, new_options or {}, needs_outcome)
                yield from (case for case in cases if case.known or not needs_outcome)
        except sqlite3.OperationalError as error:
            raise BranchwiseError(
                f"Cannot index the outcomes of {self.log.root}: {error}. Set TMPDIR to a larger disk."
            ) from None

    def _join(
        self, index: sqlite3.Connection, counts: OutcomeCounts, new_options: NewOptions, needs_outcome: bool
    ) -> Iterator[Case]:
        erased = self.log.erased()

        def is_wanted(request_id: str) -> bool:
            return request_id not in erased and self._window.holds(request_id)

        def parse_outcomes(rows: Iterable[tuple[int, bytes]]) -> Iterator[Received]:
            return (_parse(Received, self.outcome_files[file], line) for file, line in rows)

        for file_number, lines in enumerate(read_files(self.outcome_files)):
            rows = ((request_id, file_number, line) for request_id, line in lines if is_wanted(request_id))
            index.executemany("INSERT INTO outcomes VALUES (?, ?, ?)", rows)
        start = 1
        for file, lines in zip(self.decision_files, read_files(self.decision_files), strict=True):
            for number, (request_id, line) in enumerate(lines, start):
                # After a crash, a decision may be stored twice.
                is_first = index.execute("INSERT OR IGNORE INTO decided VALUES (?)", [request_id]).rowcount
                if not (is_first and is_wanted(request_id)):
                    continue
                counts.decisions += 1
                query = "SELECT file, line FROM outcomes WHERE request_id = ? ORDER BY rowid"
                outcomes = list(parse_outcomes(index.execute(query, [request_id])))
                if needs_outcome and not outcomes:
                    continue
                decision = _parse(Decision, file, line)
                if not self._model_name or is_version_of(decision.model, self._model_name):
                    yield match(decision, number, outcomes, new_options, counts)
            start += len(lines)
        for outcome in parse_outcomes(index.execute(_ORPHANS)):
            counts.refuse(outcome, NO_DECISION)
