"""Joining and erasing across a whole log, on Ray Data. Both need a connection to Ray."""

import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import pyarrow

from branchwise.artifacts.erasures import follow_log
from branchwise.cluster.sharing import require_shared
from branchwise.errors import error_prefix
from branchwise.formats.decision_log import (
    LOG_FORMAT,
    Decision,
    DecisionLog,
    LogEntry,
    LogKind,
    Received,
    line_of,
    read_lines,
    time_of,
)
from branchwise.formats.erasures import ErasedRequest
from branchwise.storage.location import Location
from branchwise_pipelines.cluster.ray_data import as_result, numbered, results_of
from branchwise_pipelines.feedback import Erasure
from branchwise_pipelines.tables.outcomes import Case, NewOptions, OutcomeCounts, match, with_outcomes

BUCKETS = 256
_JOINED: tuple[LogKind, ...] = ("decisions", "outcomes")
_LINES = pyarrow.schema({"bucket": pyarrow.int32(), "order": pyarrow.int64(), "line": pyarrow.large_binary()})

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Window:
    """A span of decision times: from `since`, up to and without `until`."""

    since: datetime | None = None
    until: datetime | None = None

    def holds(self, request_id: str) -> bool:
        time = time_of(request_id)
        return not (self.since and time < self.since) and not (self.until and time >= self.until)


def _files(log: DecisionLog, since: datetime | None = None) -> list[tuple[LogKind, Location]]:
    require_shared(log.root, "serve --decisions", is_only_read=True)
    return [(kind, file) for kind in _JOINED for file in log.files(kind, since)]


def join(
    log: DecisionLog,
    window: Window,
    work: Callable[[Sequence[Case]], list[T]],
    counts: OutcomeCounts,
    adds_options: bool = True,
) -> Iterator[T]:
    """Yields what `work` makes of each share of the cases, on the workers, and counts into `counts`.

    With `adds_options`, a label that recurs though its menu lacks it becomes an option.
    """
    files = _files(log, window.since)
    erased = log.erased()
    logger.info("Reading %s files of %s", f"{len(files):,}", log.root)

    def read(batch: dict[str, Any]) -> Iterator[pyarrow.Table]:
        rows: list[dict[str, Any]] = []
        for number in batch["id"].tolist():
            rows += [
                {
                    "bucket": zlib.crc32(request_id.encode()) % BUCKETS,
                    "order": number << 32 | position,
                    "line": line,
                }
                for position, (request_id, line) in enumerate(read_lines(files[number][1]))
                if window.holds(request_id) and request_id not in erased
            ]
            if len(rows) >= 1000:
                yield pyarrow.Table.from_pylist(rows, _LINES)
                rows = []
        yield pyarrow.Table.from_pylist(rows, _LINES)

    def matched(new_options: NewOptions, bucket: pyarrow.Table) -> pyarrow.Table:
        decisions = []
        outcomes = []
        for row in bucket.sort_by("order").to_pylist():
            kind, file = files[row["order"] >> 32]
            with error_prefix(str(file)):
                if kind == "decisions":
                    decisions.append(LOG_FORMAT.loads(Decision, row["line"]))
                else:
                    outcomes.append(LOG_FORMAT.loads(Received, row["line"]))
        cases, bucket_counts = match(
            decisions, sorted(outcomes, key=lambda outcome: outcome.time), new_options
        )
        return as_result((work(cases), bucket_counts))

    if not files:
        return
    lines = numbered(len(files)).map_batches(read, batch_size=None).materialize()
    if not lines.count():
        return
    grouped = lines.groupby("bucket")
    buckets = grouped.map_groups(partial(matched, {}), batch_format="pyarrow").materialize()
    first_counts = OutcomeCounts()
    for _, bucket_counts in results_of(buckets) if adds_options else ():
        first_counts.add(bucket_counts)
    if new_options := first_counts.find_new_options():
        buckets = grouped.map_groups(partial(matched, new_options), batch_format="pyarrow")
    for results, bucket_counts in results_of(buckets):
        counts.add(bucket_counts)
        yield from results


def erase(log: DecisionLog, request_ids: set[str]) -> Erasure:
    """Removes the requests' decisions and outcomes from the log."""
    # The ids are written down first, so that no reader uses them, whatever is still on its way.
    log.append("erased", (line_of(LogEntry(request_id=request_id)) for request_id in sorted(request_ids)))
    erased = log.erased()
    files = _files(log, min(map(time_of, erased)))

    def rewrite(batch: dict[str, Any]) -> pyarrow.Table:
        removed = []
        for kind, file in (files[number] for number in batch["id"]):
            lines = list(read_lines(file))
            matches = [(kind, request_id) for request_id, _ in lines if request_id in erased]
            if matches and kind == "decisions":  # before they go: records with no id are known by time
                gone = (LOG_FORMAT.loads(ErasedRequest, line) for key, line in lines if key in erased)
                log.append("erased", map(line_of, gone))
            if matches:
                log.rewrite(file, (line for request_id, line in lines if request_id not in erased))
                removed += matches
        return as_result(removed)

    parts = results_of(numbered(len(files)).map_batches(rewrite, batch_size=None)) if files else ()
    removed = [pair for part in parts for pair in part]
    follow_log(log)
    decisions = [request_id for kind, request_id in removed if kind == "decisions"]
    return Erasure(
        decisions=len(decisions),
        outcomes=len(removed) - len(decisions),
        not_found=sorted(request_ids - set(decisions)),
    )


def cases_with_outcomes(log: DecisionLog, window: Window) -> list[Case]:
    """Returns the cases that have an outcome, oldest first."""
    cases = join(log, window, with_outcomes, OutcomeCounts(), adds_options=False)
    return sorted(cases, key=lambda case: case.decision.request_id)
