"""Keeping Python's garbage collector from stalling a busy process."""

import gc

# At Python's 700, the requests in a queue are scanned again and again, though they make almost no cycles.
NEW_OBJECTS = 50_000


def collect_seldom() -> None:
    gc.set_threshold(NEW_OBJECTS)
