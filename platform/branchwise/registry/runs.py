"""Logging to one MLflow run."""

import json
import logging
import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from branchwise.errors import BranchwiseError, first_line
from branchwise.formats.dataset import DatasetManifest
from branchwise.registry.embedded import explain_fault

STATUS_SECONDS = 15
# The recipe's sections whose keys are users' words, which MLflow may refuse as the names of params.
_NAMED_BY_USERS = ("sources", "costs")

Point = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds and step. MLflow stores a repeated one once."""

logger = logging.getLogger(__name__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def reported() -> Iterator[None]:
    """Turns MLflow's and the database's errors into a BranchwiseError that says what to check."""
    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            for cause in _causes(error):
                if isinstance(cause, sqlite3.DatabaseError) and not isinstance(cause, sqlite3.IntegrityError):
                    raise explain_fault(cause) from None
        is_refused = getattr(error, "error_code", None) in ("UNAUTHENTICATED", "PERMISSION_DENIED")
        settings = "MLFLOW_TRACKING_USERNAME and _PASSWORD" if is_refused else "MLFLOW_TRACKING_URI"
        raise BranchwiseError(
            f"MLflow failed: {getattr(error, 'message', first_line(error))} Check {settings}."
        ) from None


class Run:
    """One MLflow run, addressed by id, since an active run never reaches another thread or process."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client = client
        self.id = run_id

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.log_document(settings, "recipe.json")
        scalars = flatten({key: value for key, value in settings.items() if key not in _NAMED_BY_USERS})
        params = [Param(key, str(value)) for key, value in scalars.items()]
        with reported():
            self._client.log_batch(self.id, params=params)

    def log_dataset(self, name: str, location: str, manifest: DatasetManifest) -> None:
        self.log_document(manifest.model_dump(), "dataset.json")
        source = json.dumps({"uri": location})
        profile = manifest.model_dump_json(include={"counts", "tokens"})
        dataset = Dataset(name, manifest.fingerprint, "local", source, profile=profile)
        self._client.log_inputs(
            self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])]
        )

    def log_document(self, document: Mapping[str, Any], name: str) -> None:
        with reported():
            self._client.log_dict(self.id, document, name)

    def log_text(self, text: str, name: str) -> None:
        with reported():
            self._client.log_text(self.id, text, name)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        self.log_points([(key, value, now, step) for key, value in metrics.items()])

    def log_points(self, points: Sequence[Point]) -> None:
        rows = [Metric(re.sub(r"[^\w ./-]", "_", key), *rest) for key, *rest in points]
        with reported():
            self._client.log_batch(self.id, metrics=rows)

    def set_status(self, status: str) -> None:
        """Sets the status, waiting only briefly: finished work must not hang on a server that is down."""
        done = threading.Event()

        def send() -> None:
            with suppress(MlflowException, SQLAlchemyError):
                update = self._client.update_run if status == "RUNNING" else self._client.set_terminated
                update(self.id, status)
                done.set()

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        sender.join(STATUS_SECONDS)
        if not done.is_set():
            logger.warning("Warning: MLflow could not mark the run %s as %s.", self.id, status.lower())


def flatten(document: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(document, Mapping | list):
        return {prefix.removesuffix("."): document}
    items = document.items() if isinstance(document, Mapping) else enumerate(document)
    return {name: leaf for key, value in items for name, leaf in flatten(value, f"{prefix}{key}.").items()}
