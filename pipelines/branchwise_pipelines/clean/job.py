"""Showing what can go, with the disk space that it takes, and then removing it."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from branchwise.registry.runs import Run
from branchwise.registry.versions import Registry
from branchwise.storage import in_use, marks
from branchwise.storage.home import exclusively, home
from branchwise.storage.location import Location, storage
from branchwise.storage.lock import hold_in_turn
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.clean import Cleaning, StoredItem
from branchwise_pipelines.clean.survey import Survey, Unneeded
from branchwise_pipelines.train.driver.metrics_logger import MetricsLogger, metrics_file
from branchwise_pipelines.train.run_folder import RunFolder

_BUSY = "Another `branchwise clean` is going. Try again when it has ended."
_FATES = {
    "RUNNING": "it is still going, or was killed",
    "FINISHED": "it finished, and its checkpoint may be the only copy of that model",
}


def _measure(folders: Iterable[tuple[Location, str]]) -> Iterator[StoredItem]:
    """Yields each folder, its reason and the bytes that it frees. A shared file goes with its last link."""
    links: Counter[tuple[int, int]] = Counter()
    for folder, reason in folders:
        size = 0 if folder.is_path else folder.size()
        walk = os.walk(folder.location) if folder.is_path else ()
        for file in (Path(parent, name) for parent, _, names in walk for name in names):
            with suppress(FileNotFoundError):  # a run that is going removes its earlier states
                status = file.lstat()
                links[status.st_dev, status.st_ino] += 1
                size += status.st_size if links[status.st_dev, status.st_ino] == status.st_nlink else 0
        yield StoredItem(location=str(folder), bytes=size, reason=reason)


def _describe_run(info: Any) -> str:
    if not info:
        return "this registry does not know it, so another may have its version"
    began = datetime.fromtimestamp(info.start_time / 1000, UTC)
    fate = _FATES.get(info.status, "it stopped, and --resume can go on with it")
    return f"{info.run_name}; began {began:%Y-%m-%d %H:%M} UTC; {fate}"


def _summarise(survey: Survey, unneeded: Sequence[Unneeded]) -> Cleaning:
    items = list(_measure((item.location, item.reason) for item in unneeded))
    runs = [(folder, _describe_run(survey.ownership.run_info(folder.name))) for folder in survey.unfinished]
    size = sum(item.bytes for item in items)
    return Cleaning(unneeded=items, unfinished=list(_measure(runs)), bytes=size, freed=False)


def _remove(folder: Location) -> bool:
    """Returns False if a process has begun to use it. A local one goes in one step, so none finds half."""
    if not folder.is_path:
        folder.remove()
        return True
    path = Path(folder.location)
    is_download = path.parent == home() / "downloads"
    with ExitStack() as stack:
        if is_download:
            stack.enter_context(exclusively(path.with_suffix(".lock")))
        if not stack.enter_context(in_use.claimed(path)):
            return False
        path.rename(stack.enter_context(scratch_folder(path.parent)) / path.name)
        if is_download:
            path.with_suffix(".files").unlink(missing_ok=True)
    return True


def _remove_run(registry: Registry, run_id: str, is_abandoned: bool) -> bool:
    metrics = metrics_file(run_id)
    if metrics.exists() and not is_abandoned:
        with MetricsLogger(Run(registry.client, run_id), metrics):  # it sends any that MLflow lacks
            pass
    names = storage() / "names"
    for name in names.names():
        if RunFolder.read_id(name) == run_id:
            (names / name).remove()
    if not _remove(storage() / "runs" / run_id):
        return False
    shutil.rmtree(metrics.parent, ignore_errors=True)
    return True


def clean(abandoned: Collection[str], is_confirmed: Callable[[Cleaning], bool]) -> Cleaning:
    """Finds what can go, and removes it if `is_confirmed` says so."""
    registry = Registry()
    in_use.release_all()
    with hold_in_turn(marks.cleaning_lock(), _BUSY):
        survey = Survey(registry, abandoned)
        shown = survey.unneeded()
        result = _summarise(survey, shown)
    if not is_confirmed(result):
        return result
    # A run may have begun while the question waited. One that begins from here on waits for the lock.
    with hold_in_turn(marks.cleaning_lock(), _BUSY) as check_lock:
        survey = Survey(registry, abandoned)
        unneeded = [item for item in survey.unneeded() if item in shown]
        result = _summarise(survey, unneeded)
        freed = []
        # Runs go last, so that an interrupted `--abandon` can be repeated.
        for item in sorted(unneeded, key=lambda item: bool(item.run_id)):
            check_lock()
            run_id = item.run_id
            if _remove_run(registry, run_id, run_id in abandoned) if run_id else _remove(item.location):
                freed.append(item)
        survey.update_marks(freed)
    for version in registry.versions():
        registry.unshare(version)
    result.unneeded = [entry for entry, item in zip(result.unneeded, unneeded, strict=True) if item in freed]
    result.bytes = sum(item.bytes for item in result.unneeded)
    result.freed = True
    return result
