"""Keeping a second process out of a run or a `clean`. A killed one must not keep its successor out."""

import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from branchwise.errors import InputError
from branchwise.storage.home import exclusively
from branchwise.storage.location import Location, StorageError

BEAT_SECONDS = 4.0
BEATS_MISSED = 4

logger = logging.getLogger(__name__)


LockCheck = Callable[[], None]


def hold_lock(lock: Location, refusal: str) -> AbstractContextManager[LockCheck]:
    """Yields a check, which raises the refusal once another driver has taken the lock."""
    return _locked(lock, refusal) if lock.is_path else _beating(lock, refusal)


@contextmanager
def hold_in_turn(lock: Location, refusal: str) -> Iterator[LockCheck]:
    """Waits for the lock. Only in a store can another take it first, which raises the refusal."""
    if lock.is_path:
        Path(lock.location).parent.mkdir(parents=True, exist_ok=True)
        with exclusively(Path(lock.location)):
            yield lambda: None
    else:
        wait_until_free(lock)
        with _beating(lock, refusal) as check:
            yield check


def wait_until_free(lock: Location) -> None:
    if lock.is_path:
        with suppress(FileNotFoundError), Path(lock.location).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        return
    beat = lock.read_if_there()
    missed = 0
    while beat and missed < BEATS_MISSED:
        time.sleep(BEAT_SECONDS)
        earlier, beat = beat, lock.read_if_there()
        missed = missed + 1 if beat == earlier else 0


@contextmanager
def _locked(lock: Location, refusal: str) -> Iterator[LockCheck]:
    with Path(lock.location).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
        yield lambda: None


@contextmanager
def _beating(lock: Location, refusal: str) -> Iterator[LockCheck]:
    """Holds a lock in a store, which has none, by rewriting a file again and again.

    No two machines' clocks are compared. The last writer wins, so a holder that reads back another's id gives
    way.
    """
    owner = uuid.uuid4().hex.encode()
    stop = threading.Event()
    lost = threading.Event()

    def beat() -> None:
        lock.write_bytes(owner + b" " + uuid.uuid4().hex.encode())

    def is_held() -> bool:
        if not (lock.read_if_there() or b"").startswith(owner):
            lost.set()
        return not lost.is_set()

    def keep_beating() -> None:
        while not (stop.wait(BEAT_SECONDS) or lost.is_set()):
            with suppress(StorageError):
                if is_held():
                    beat()

    def check() -> None:
        if lost.is_set():
            raise InputError(refusal)

    if earlier_beat := lock.read_if_there():
        logger.info("Checking that the last holder of %s has gone", lock)
        for _ in range(BEATS_MISSED):
            time.sleep(BEAT_SECONDS)
            if lock.read_if_there() not in (earlier_beat, None):
                raise InputError(refusal)
    beat()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        stop.set()
        heart.join()
        with suppress(StorageError):
            if is_held():
                lock.remove()
