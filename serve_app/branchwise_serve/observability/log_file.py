"""A rotating log that several processes write at once."""

import fcntl
import math
import os
import time
from contextlib import suppress
from pathlib import Path

from branchwise.storage.private import make_private, open_private

LOG_BYTES = 100 * 2**20
LOGS_KEPT = 4
CHECK_SECONDS = 1


class LogFile:
    """Appends each line in one write, so lines never mix. Whichever writer finds the file full rotates it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        for number in range(LOGS_KEPT):
            make_private(Path(f"{path}.{number + 1}"))
        self._path = path
        self._file = open_private(path)
        self._checked_at = -math.inf

    def write(self, line: str) -> None:
        with suppress(OSError):  # a full disk costs lines, and no answers
            if time.monotonic() - self._checked_at >= CHECK_SECONDS:
                self._checked_at = time.monotonic()
                self._follow_rotation()
            self._file.write(line.encode())

    def _is_current(self) -> bool:
        return self._path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _follow_rotation(self) -> None:
        if os.fstat(self._file.fileno()).st_size >= LOG_BYTES:
            with suppress(BlockingIOError):  # another writer is rotating it
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._is_current():
                    self._rotate()
        if not self._is_current():
            self._file, old = open_private(self._path), self._file
            old.close()

    def _rotate(self) -> None:
        for number in reversed(range(LOGS_KEPT)):
            with suppress(FileNotFoundError):
                Path(f"{self._path}.{number}" if number else self._path).replace(f"{self._path}.{number + 1}")
