"""Showing what can go, with the room that it takes, and then removing it."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from branchwise.errors import BranchwiseError
from branchwise.registry.runs import Run, reported
from branchwise.registry.versions import Registry
from branchwise.storage.home import exclusively, home
from branchwise.storage.location import Location, storage
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.clean import Cleaning, StoredItem
from branchwise_pipelines.clean.survey import Survey, Unneeded
from branchwise_pipelines.train.driver.metrics_logger import MetricsLogger, metrics_file
from branchwise_pipelines.train.run_folder import RunFolder

_FATES = {
    "RUNNING": "it is still going, or was killed",
    "FINISHED": "it finished, and its checkpoint may be the only copy of that model",
}


def _sizes(folders: Sequence[Location]) -> list[int]:
    """Returns the bytes that removing each in turn frees. A shared file goes with its last link."""
    links: Counter[tuple[int, int]] = Counter()
    sizes = []
    for folder in folders:
        size = 0 if folder.is_path else folder.size()
        for file in Path(folder.location).rglob("*") if folder.is_path else ():
            if file.is_file():
                status = file.lstat()
                links[status.st_dev, status.st_ino] += 1
                size += status.st_size if links[status.st_dev, status.st_ino] == status.st_nlink else 0
        sizes.append(size)
    return sizes


def _about_run(registry: Registry, run_id: str) -> str:
    try:
        with reported():
            info = registry.client.get_run(run_id).info
    except BranchwiseError:
        return "this registry does not know it, so another may have its version"
    began = datetime.fromtimestamp(info.start_time / 1000, UTC)
    fate = _FATES.get(info.status, "it stopped, and --resume can go on with it")
    return f"{info.run_name}; began {began:%Y-%m-%d %H:%M} UTC; {fate}"


def _result(registry: Registry, unneeded: Sequence[Unneeded], unfinished: Sequence[Location]) -> Cleaning:
    sizes = _sizes([item.location for item in unneeded])
    items = [
        StoredItem(location=str(item.location), bytes=size, reason=item.reason)
        for item, size in zip(unneeded, sizes, strict=True)
    ]
    kept = [
        StoredItem(location=str(folder), bytes=size, reason=_about_run(registry, folder.name))
        for folder, size in zip(unfinished, _sizes(unfinished), strict=True)
    ]
    return Cleaning(unneeded=items, unfinished=kept, bytes=sum(sizes), freed=False)


def _remove(folder: Location) -> None:
    """Takes a local folder away in one step, so that nothing finds half of one and uses it."""
    if not folder.is_path:
        folder.remove()
        return
    path = Path(folder.location)
    with ExitStack() as stack:
        if path.parent == home() / "downloads":
            stack.enter_context(exclusively(path.with_suffix(".lock")))
            path.with_suffix(".files").unlink(missing_ok=True)
        path.rename(stack.enter_context(scratch_folder(path.parent)) / path.name)


def _remove_run(registry: Registry, run_id: str, is_abandoned: bool) -> None:
    metrics = metrics_file(run_id)
    if metrics.exists() and not is_abandoned:
        with MetricsLogger(Run(registry.client, run_id), metrics):  # it sends any that MLflow lacks
            pass
    names = storage() / "names"
    for name in names.names():
        if RunFolder.id_of(name) == run_id:
            (names / name).remove()
    _remove(storage() / "runs" / run_id)
    shutil.rmtree(metrics.parent, ignore_errors=True)


def clean(abandoned: Collection[str], is_confirmed: Callable[[Cleaning], bool]) -> Cleaning:
    """Finds what can go, and removes it if `is_confirmed` says so."""
    registry = Registry()
    survey = Survey(registry, abandoned)
    for run_id in abandoned:  # one that is going is refused before anything is offered
        with RunFolder(storage() / "runs" / run_id).locked():
            pass
    shown = survey.unneeded()
    result = _result(registry, shown, survey.unfinished)
    if not is_confirmed(result):
        return result
    # A run may have begun while the question waited.
    survey = Survey(registry, abandoned)
    unneeded = [item for item in survey.unneeded() if item in shown]
    result = _result(registry, unneeded, survey.unfinished)
    with ExitStack() as stack:
        for item in unneeded:
            if item.run_id:
                stack.enter_context(RunFolder(item.location).locked())
        # Runs go last, so that an interrupted `--abandon` can be repeated.
        for item in sorted(unneeded, key=lambda item: bool(item.run_id)):
            if item.run_id:
                _remove_run(registry, item.run_id, item.run_id in abandoned)
            else:
                _remove(item.location)
    result.freed = True
    return result
