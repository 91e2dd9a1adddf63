"""The journal: where a decision waits on this machine's disk, from its reply until the log has it.

It is a folder of segments. Each has one writer, starts with a line that gives its version, and becomes the
log's file of the same name, so storing it twice does no harm. Any process may store and remove any segment
under its lock, and the writer then starts another. So nobody needs to know whether a writer is alive.
"""

import errno
import fcntl
import json
import logging
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from branchwise.contract.json import load_json
from branchwise.errors import error_prefix
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.private import make_private_folder, open_private

JOURNAL_FORMAT = StoredFormat("the decision log's journal")
SEGMENT_SUFFIX = ".jsonl"
MAX_SEGMENT_BYTES = 4 * 2**20
_HEADER = json.dumps({JOURNAL_FORMAT.version_key: JOURNAL_FORMAT.version}).encode() + b"\n"
_TIME = "%Y-%m-%d_%H%M%S%f"
_NAME = re.compile(r"\d{4}-\d\d-\d\d_\d{12}-[0-9a-f]{8}\.jsonl")

logger = logging.getLogger(__name__)

Lines = list[tuple[str, bytes]]
"""Each line, after its request id."""


class _Entry(BaseModel):
    request_id: str


@dataclass(frozen=True)
class JournalSegment:
    """One file of the journal. All its decisions were made on the day on which it started."""

    path: Path

    @property
    def started(self) -> datetime:
        return datetime.strptime(self.path.stem.rpartition("-")[0], _TIME).replace(tzinfo=UTC)

    @property
    def stored_name(self) -> str:
        """The day and the name of the file that it becomes."""
        return f"{self.path.name.replace('_', '/')}.gz"

    def size(self) -> int:
        with suppress(FileNotFoundError):
            return self.path.stat().st_size
        return 0

    def read(self) -> Lines:
        # What follows the last line break was cut short, so it was never acknowledged.
        whole = self.path.read_bytes().split(b"\n")[:-1]
        if whole and whole[0].startswith(b"{"):
            with error_prefix(str(self.path)):
                JOURNAL_FORMAT.upgraded(load_json(whole.pop(0)))
        lines = []
        for line in whole:
            with suppress(ValidationError):
                lines.append((_Entry.model_validate_json(line).request_id, line))
        if damaged := len(whole) - len(lines):
            logger.warning("Warning: %s has lost %d lines, as after a power cut.", self.path, damaged)
        return lines

    def drain(self, store: Callable[[Lines], None], waits: bool) -> None:
        """Hands its lines to `store`, and removes it. Unless it `waits`, it leaves one that is in use."""
        try:
            file = self.path.open("r+b")
        except FileNotFoundError:
            return
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                return
            if self.path.exists():
                store(self.read())
                self.path.unlink(missing_ok=True)


def list_segments(folder: Path) -> list[JournalSegment]:
    return [JournalSegment(path) for path in sorted(folder.glob("*")) if _NAME.fullmatch(path.name)]


class JournalWriter:
    """Appends lines. Once the kernel has a line, it outlives this process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._day = datetime.min.date()

    def append(self, line: bytes) -> None:
        """Raises OSError unless the whole line was written."""
        now = datetime.now(UTC)
        if now.date() != self._day:
            self.close()
        while not (self._file and _append(self._file, line + b"\n")):
            self.close()
            make_private_folder(self._folder)
            self._file = open_private(self._folder / f"{now:{_TIME}}-{uuid.uuid4().hex[:8]}{SEGMENT_SUFFIX}")
            self._day = now.date()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def _append(file: BinaryIO, line: bytes) -> bool:
    """Returns False if the segment is full, or is being stored, or has been."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            size = Path(file.name).stat().st_size
            if size >= MAX_SEGMENT_BYTES:
                return False
            content = line if size else _HEADER + line
            if file.write(content) < len(content):
                file.truncate(size)
                raise OSError(errno.ENOSPC, "No space left on device")
            return True
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
    except (BlockingIOError, FileNotFoundError):
        return False
