"""Who needs which folders of a storage that several registries may share, so that `clean` leaves them.

A mark lasts, and says that a registry or one of its runs needs a folder. A lease ends with its process, and
covers the time in which nothing else names a data set.
"""

import json
import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from branchwise.storage import checksums
from branchwise.storage.home import exclusively, home
from branchwise.storage.location import Location, StorageError, storage
from branchwise.storage.lock import wait_until_free
from branchwise.storage.scratch import is_abandoned, scratch_name

INGESTED = "ingested"
"""The mark of a data set that has had marks from its start. Any registry may need one without it."""
OWN_HOME = "home"
"""The mark of the built-in registry whose home is the storage, so that the two move together."""
DATASET = re.compile(r"(?P<model>.+)-(?P<fingerprint>[0-9a-f]{16})")
_FORMAT = {"format_version": 1}


def cleaning_lock() -> Location:
    return storage() / "clean.lock"


def registry_mark() -> str:
    """Returns this registry's mark. A home keeps its mark when it is renamed, and a copy gets another."""
    if server := os.environ.get("MLFLOW_TRACKING_URI"):
        return f"server-{checksums.digest({server.rstrip('/'): ''})[:16]}"
    if storage() == Location.at(home()):
        return OWN_HOME
    file = home() / "id"
    with exclusively(file.with_suffix(".lock")):
        if not file.exists():
            Location.at(file).write_bytes(uuid.uuid4().hex[:16].encode())
    return f"home-{file.read_text().strip()}-{home().stat().st_ino}"


def _file(folder_name: str, mark: str) -> Location:
    return storage() / "marks" / f"{folder_name}.{mark}"


def add(folder_name: str, *marks: str) -> None:
    for mark in marks:
        if not _file(folder_name, mark).is_file():
            _file(folder_name, mark).write_bytes(json.dumps(_FORMAT).encode())


def remove(folder_name: str, *marks: str) -> None:
    for mark in marks:
        _file(folder_name, mark).remove()


def read_all() -> dict[str, set[str]]:
    """Returns the marks of each folder, by its name."""
    marks = defaultdict(set)
    for name in (storage() / "marks").names():
        folder_name, _, mark = name.rpartition(".")
        marks[folder_name].add(mark)
    return marks


def is_named(folder_name: str, text: str) -> bool:
    """A manifest knows a data set by its fingerprint alone."""
    dataset = DATASET.fullmatch(folder_name)
    return (dataset["fingerprint"] if dataset else folder_name) in text


def add_to_named(text: str, *run_ids: str) -> None:
    """Marks the data sets and checkpoints that the text names as needed by this registry, and its runs."""
    for kind in ("datasets", "checkpoints"):
        for name in (storage() / kind).names():
            if is_named(name, text):
                add(name, registry_mark(), *run_ids)


@contextmanager
def leased(model: str, text: str = "") -> Iterator[None]:
    """Keeps the model's data sets, and whatever the text names, from any `clean` during the block."""
    file = storage() / "leases" / scratch_name()
    file.write_bytes(json.dumps(_FORMAT | {"since": time.time(), "model": model, "text": text}).encode())
    try:
        # A `clean` takes its lock and then reads the leases, so one of the two always sees the other.
        wait_until_free(cleaning_lock())
        yield
    finally:
        with suppress(StorageError):
            file.remove()


def read_leases() -> list[tuple[str, str]]:
    """Returns the model and the text of each lease whose process may be alive."""
    leases = []
    for name in (storage() / "leases").names():
        content = (storage() / "leases" / name).read_if_there()
        if content is None:
            continue
        with suppress(ValueError):  # it is still being written, so its process has yet to look at the lock
            lease = json.loads(content)
            if not is_abandoned(name, lease["since"]):
                leases.append((lease["model"], lease["text"]))
    return leases
