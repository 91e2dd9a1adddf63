"""Keeping a second driver out of a run. A killed one must not keep its successor out."""

import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from branchwise.errors import InputError
from branchwise.storage import Place, StorageError

BEAT_SECONDS = 4.0
BEATS_MISSED = 4

logger = logging.getLogger(__name__)


def held(lock: Place, refusal: str) -> AbstractContextManager[None]:
    return (_locked if lock.is_path else _beating)(lock, refusal)


@contextmanager
def _locked(lock: Place, refusal: str) -> Iterator[None]:
    with Path(lock.location).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
        yield


@contextmanager
def _beating(lock: Place, refusal: str) -> Iterator[None]:
    """A store has no locks, so the holder keeps rewriting a file. No two machines' clocks are compared."""

    def last_beat() -> bytes | None:
        return lock.read_bytes() if lock.is_file() else None

    def beat() -> None:
        lock.write_bytes(uuid.uuid4().hex.encode())

    def keep_beating() -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(StorageError):
                beat()

    if found := last_beat():
        logger.info("Checking that the run's last driver has gone")
        for _ in range(BEATS_MISSED):
            time.sleep(BEAT_SECONDS)
            if last_beat() not in (found, None):
                raise InputError(refusal)
    beat()
    stop, heart = threading.Event(), threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        stop.set()
        heart.join()
        with suppress(StorageError):
            lock.remove()
