"""Letting a loaded model answer in the child of a fork, which inherits none of its parent's threads."""

import os
import sys
import threading
from functools import cache
from weakref import WeakSet

_locks: "WeakSet[threading.Lock]" = WeakSet()
_held: "list[threading.Lock]" = []
_one_fork_at_a_time = threading.Lock()


def new_lock() -> threading.Lock:
    """Returns a lock to hold during a pass. A fork waits for it, so no child gets half a pass."""
    lock = threading.Lock()
    with _one_fork_at_a_time:
        _watch_forks()
        _locks.add(lock)
    return lock


def _finish_passes() -> None:
    _one_fork_at_a_time.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    while _held:
        _held.pop().release()
    _one_fork_at_a_time.release()


def _start_child() -> None:
    if _held and (torch := sys.modules.get("torch")):  # the small runtime has none
        from branchwise.model.lanes import forget_threads

        forget_threads()
        torch.set_num_threads(1)  # OpenMP would wait for the parent's team for ever
    _release()


@cache
def _watch_forks() -> None:
    """Called once a model is loaded, so that it runs before handlers that take locks which a pass needs."""
    os.register_at_fork(before=_finish_passes, after_in_parent=_release, after_in_child=_start_child)
