"""The erased requests, and which records were made from them.

The storage follows each log that it has met, and copies its erasures, since records outlive their log.
"""

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Self

from branchwise.errors import error_prefix
from branchwise.formats.decision_log import LOG_FORMAT, DecisionLog, get_time, read_lines
from branchwise.formats.erasures import LIVE_TASK, ORIGIN, ORIGIN_FORMAT, ErasedRequest, LogOrigin
from branchwise.storage import checksums
from branchwise.storage.location import Location, StorageError, storage

FOLDER = "erasures"
# A request's id has the time of its arrival, and its decision the time of its answer.
MAX_TIME_TO_ANSWER = timedelta(minutes=15)

logger = logging.getLogger(__name__)


def _read_origin(folder: Location) -> DecisionLog | None:
    if not (folder / ORIGIN).is_file():
        return None
    return DecisionLog(Location.at(ORIGIN_FORMAT.read(LogOrigin, folder / ORIGIN).log))


def follow_log(log: DecisionLog) -> None:
    """Notes the log in the storage, and copies the erasures that are new."""
    folder = storage() / FOLDER / checksums.digest({"log": str(log.root)})[:16]
    if not (folder / ORIGIN).is_file():
        (folder / ORIGIN).write_bytes(LogOrigin(log=str(log.root)).model_dump_json().encode())
    copied = {file.name for file in DecisionLog(folder).files("erased")}
    for file in log.files("erased"):
        if file.name not in copied:
            (folder / "erased" / file.parent.name / file.name).write_bytes(file.read_bytes())


def _read_entries(files: Iterable[Location]) -> Iterator[ErasedRequest]:
    for file in files:
        for _, line in read_lines(file):
            with error_prefix(str(file)):
                yield LOG_FORMAT.loads(ErasedRequest, line)


def _parse_time(text: Any) -> datetime | None:
    """Returns a record's time, if it is written as the log's readers write it."""
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time if time.tzinfo is UTC and time.microsecond else None


class Erasures:
    """The requests that were erased from any log that the storage follows."""

    def __init__(self, logs: Iterable[DecisionLog] = (), entries: Iterable[ErasedRequest] = ()) -> None:
        entries = list(entries)
        self._logs = list(logs)
        self._ids = {entry.request_id for entry in entries}
        self._times = {entry.time for entry in entries if entry.time}
        untimed = self._ids - {entry.request_id for entry in entries if entry.time}
        self._arrivals = sorted(map(get_time, untimed))

    @classmethod
    def load(cls, beside: Iterable[Location] = ()) -> Self:
        """`beside` are folders of records, which may name a log that the storage has not met."""
        copies = storage() / FOLDER
        folders = [*beside, *(copies / name for name in sorted(copies.names()))]
        logs = []
        for log in dict.fromkeys(filter(None, map(_read_origin, folders))):
            try:
                follow_log(log)
                logs.append(log)
            except StorageError as error:
                logger.warning("Warning: the latest erasures of %s are not known. %s", log.root, error)
        files = (file for name in copies.names() for file in DecisionLog(copies / name).files("erased"))
        return cls(logs, _read_entries(files))

    def __bool__(self) -> bool:
        return bool(self._ids)

    def digest(self) -> str:
        return checksums.digest(dict.fromkeys(sorted(self._ids), ""))

    def covers(self, record: Mapping[str, Any], file: str) -> bool:
        """Whether a record, as plain JSON from `file`, was made from an erased request."""
        request_id = record.get("x_request_id")
        if request_id or not self:
            return str(request_id) in self._ids
        # With no id, its time tells: that is its decision's, to the microsecond.
        time = _parse_time(record.get("time"))
        if time is None or time in self._times:
            return time is not None
        # Of some erasures only the id is left. Its record is soon after, and is not in the log.
        earlier = bisect_right(self._arrivals, time)
        is_soon_after = earlier > 0 and time - self._arrivals[earlier - 1] <= MAX_TIME_TO_ANSWER
        is_logged = record.get("task") == LIVE_TASK or Location(file.rstrip("/")).name in self._log_names
        return is_soon_after and is_logged and time not in self._surviving_times

    @cached_property
    def _log_names(self) -> set[str]:
        return {log.root.name for log in self._logs}

    @cached_property
    def _surviving_times(self) -> set[datetime | None]:
        files = (file for log in self._logs for file in log.files("decisions", self._arrivals[0]))
        return {entry.time for entry in _read_entries(files) if entry.request_id not in self._ids}
