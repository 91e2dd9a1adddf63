"""Telling this registry's folders from those that another registry on the same storage may need."""

import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from mlflow.exceptions import MlflowException

from branchwise.registry.runs import reported
from branchwise.registry.versions import Registry
from branchwise.storage import marks
from branchwise.storage.location import storage

RUN_ID = re.compile(r"[0-9a-f]{32}")
_REPORT = re.compile(r"(?P<model>.+)-(?P<version>\d+)\.html")


class Ownership:
    """The storage's marks at one moment, as this registry sees them."""

    def __init__(self, registry: Registry, entries: Iterable[Any]) -> None:
        self._registry = registry
        self._versions = {(entry.name, int(entry.version)) for entry in entries}
        self._mark = marks.registry_mark()
        self._marks = marks.read_all()
        self.run_info = cache(self._run_info)

    def _run_info(self, run_id: str) -> Any:
        """Returns what MLflow knows of the run, or None if it is not this registry's."""
        with reported():
            try:
                return self._registry.client.get_run(run_id).info
            except MlflowException as error:
                if error.error_code == "INTERNAL_ERROR":
                    raise
                return None

    def _find_own_marks(self, name: str) -> set[str]:
        found = self._marks.get(name, ())
        return {
            mark for mark in found if mark == self._mark or (RUN_ID.fullmatch(mark) and self.run_info(mark))
        }

    def is_anothers(self, name: str) -> bool:
        """Whether another registry has marked the folder. It may be this one's too."""
        return bool(self._marks.get(name, set()) - self._find_own_marks(name) - {marks.INGESTED})

    def may_free_dataset(self, name: str, model: str) -> bool:
        """A data set from before the marks is this registry's only in its own home, if no other uses that."""
        if marks.INGESTED in self._marks.get(name, ()):
            return not self.is_anothers(name)
        return self._is_alone and model not in self._reported_elsewhere

    @cached_property
    def _is_alone(self) -> bool:
        if self._mark != marks.OWN_HOME or any(map(self.is_anothers, self._marks)):
            return False
        names = (storage() / "runs").names() | (storage() / "checkpoints").names()
        return all(self.run_info(run_id) for name in names for run_id in RUN_ID.findall(name))

    @cached_property
    def _reported_elsewhere(self) -> set[str]:
        """The models that have a report on a version which this registry lacks."""
        reports = filter(None, map(_REPORT.fullmatch, (storage() / "reports").names()))
        return {
            each["model"] for each in reports if (each["model"], int(each["version"])) not in self._versions
        }

    def withdraw(self, needs: str) -> None:
        """Takes this registry's marks off the folders that the text does not name, for another to free."""
        for name in self._marks:
            if not marks.is_named(name, needs):
                marks.remove(name, *self._find_own_marks(name))

    def forget(self, name: str) -> None:
        marks.remove(name, *self._marks.pop(name, ()))
