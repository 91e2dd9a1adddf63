"""What is stored so that an erased request stays out of training: its entry, and where its log is."""

from datetime import datetime

from pydantic import BaseModel

from branchwise.formats.decision_log import LogEntry
from branchwise.formats.versioned import StoredFormat

ORIGIN_FORMAT = StoredFormat("the log's address")
# The underscore keeps it from being read as data.
ORIGIN = "_log.json"
# The task of the records that `feedback records` writes.
LIVE_TASK = "live"


class ErasedRequest(LogEntry):
    """A line of a log's `erased` folder."""

    time: datetime | None = None
    """The decision's time, if the log still held it. A record with no request id is known by this."""


class LogOrigin(BaseModel):
    """Names the log that a folder's records or erasures came from."""

    format_version: int = ORIGIN_FORMAT.version
    log: str
