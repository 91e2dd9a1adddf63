"""Runs and model versions in MLflow: the server at MLFLOW_TRACKING_URI, or SQLite under BRANCHWISE_HOME."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from branchwise.contract.records import stable_hash
from branchwise.datasets import DatasetManifest
from branchwise.errors import BranchwiseError, InputError, require_format, suggest
from branchwise.home import home, staged
from branchwise.model.manifest import Manifest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# The default spends four minutes on a dead server, each call.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.exceptions import MlflowException

FORMAT_VERSION = 1
FORMAT_TAG = "branchwise.format_version"
METRIC_TAG = "branchwise.metric."
TEMPERATURE_TAG = "branchwise.temperature"
CHAMPION = "champion"
STATUS_SECONDS = 15

Point = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds and step. MLflow stores a repeated one once."""

_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>\d{1,9})|@(?P<alias>[\w-]+))")

logging.getLogger("alembic").setLevel(logging.ERROR)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    name: str
    version: int
    aliases: list[str]
    created: str
    run_id: str
    source: str
    temperature: float
    metrics: dict[str, float]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


class Run:
    """One MLflow run, addressed by id, since an active run never reaches another thread or process."""

    def __init__(self, client: Any, run_id: str) -> None:
        self._client = client
        self.id = run_id

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.log_document(settings, "recipe.json")
        scalars = flatten({key: value for key, value in settings.items() if key != "sources"})
        self._client.log_batch(self.id, params=[Param(key, str(value)) for key, value in scalars.items()])

    def log_dataset(self, name: str, folder: Path, manifest: DatasetManifest) -> None:
        self.log_document(manifest.model_dump(), "dataset.json")
        source, profile = (
            json.dumps({"uri": str(folder)}),
            manifest.model_dump_json(include={"counts", "tokens"}),
        )
        dataset = Dataset(name, manifest.fingerprint, "local", source, profile=profile)
        self._client.log_inputs(
            self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])]
        )

    def log_document(self, document: Mapping[str, Any], name: str) -> None:
        with _reported():
            self._client.log_dict(self.id, document, name)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        self.log_points([(key, value, now, step) for key, value in metrics.items()])

    def log_points(self, points: Sequence[Point]) -> None:
        rows = [Metric(re.sub(r"[^\w ./-]", "_", key), *rest) for key, *rest in points]
        with _reported():
            self._client.log_batch(self.id, metrics=rows)

    def set_status(self, status: str) -> None:
        """Waits only briefly, since finished work must not hang on a server that is down."""
        done = threading.Event()

        def send() -> None:
            with suppress(MlflowException):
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


class Registry:
    def __init__(self) -> None:
        configured = os.environ.get("MLFLOW_TRACKING_URI")
        # Absolute, because MLflow's defaults hang on the working directory, which differs on workers.
        self._uri = configured or f"sqlite:///{home() / 'mlflow.db'}"
        self._artifacts = None if configured else home() / "artifacts"
        with _reported():
            self._client = MlflowClient(self._uri, self._uri)

    @contextmanager
    def run(self, name: str, resumed_id: str | None = None) -> Iterator[Run]:
        with _reported():
            run = Run(self._client, resumed_id or self._create_run(name))
            if resumed_id:
                run.set_status("RUNNING")
            try:
                yield run
            except BaseException as error:
                run.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            run.set_status("FINISHED")

    def _create_run(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            location = (self._artifacts / name).as_uri() if self._artifacts else None
            experiment_id = self._client.create_experiment(name, location)
        return self._client.create_run(experiment_id).info.run_id

    def register(self, checkpoint: Path, run: Run, metrics: Mapping[str, float]) -> Version:
        """The version is created last, so it never names weights or a temperature that are not there."""
        manifest = Manifest.read(checkpoint)
        tags: dict[str, float] = {FORMAT_TAG: FORMAT_VERSION, TEMPERATURE_TAG: manifest.temperature}
        tags |= {METRIC_TAG + key: value for key, value in metrics.items()}
        with _reported():
            self._client.log_artifacts(run.id, str(checkpoint), "checkpoint")
            source = f"{self._client.get_run(run.id).info.artifact_uri}/checkpoint"
            try:
                self._client.create_registered_model(manifest.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            return _version(self._client.create_model_version(manifest.name, source, run.id, tags), {})

    def versions(self) -> list[Version]:
        with _reported():
            entries, token = [], None
            while True:
                page = self._client.search_model_versions(page_token=token)
                entries += [entry for entry in page if entry.tags.get(FORMAT_TAG) == str(FORMAT_VERSION)]
                if not (token := page.token):
                    break
            aliases = {
                name: self._client.get_registered_model(name).aliases for name in {e.name for e in entries}
            }
        versions = [_version(entry, aliases[entry.name]) for entry in entries]
        return sorted(versions, key=lambda version: (version.name, version.version))

    def resolve(self, uri: str) -> Version:
        match = _URI.fullmatch(uri)
        if not match:
            raise InputError(f"{uri!r} names no version. Write models:/NAME/VERSION or models:/NAME@ALIAS.")
        name = match["name"]
        with _reported():
            try:
                aliases = self._client.get_registered_model(name).aliases
                number = match["version"] or aliases.get(match["alias"])
                if number is None:
                    raise InputError(
                        f"{name} has no alias {match['alias']!r}. Set it with "
                        f"`branchwise models promote models:/{name}/VERSION --alias {match['alias']}`."
                    )
                entry = self._client.get_model_version(name, str(number))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                known = [version.uri for version in self.versions()]
                mend = suggest(uri, known) if known else "It is empty: `branchwise run` registers a model."
                raise InputError(f"The registry has no {uri}. {mend}") from None
        if FORMAT_TAG not in entry.tags:
            raise InputError(f"{uri} was not registered by Branchwise.")
        require_format(int(entry.tags[FORMAT_TAG]), FORMAT_VERSION, uri)
        return _version(entry, aliases)

    def promote(self, uri: str, alias: str = CHAMPION) -> Version:
        version = self.resolve(uri)
        if not re.fullmatch(r"[\w-]+", alias) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
            raise InputError(
                f"{alias!r} cannot be an alias. Use letters, digits, - and _, but not latest or v1, v2..."
            )
        with _reported():
            self._client.set_registered_model_alias(version.name, alias, str(version.version))
        return self.resolve(version.uri)

    def fetch(self, version: Version) -> Path:
        """A local copy of the version's checkpoint, downloaded once."""
        folder = home() / "downloads" / f"{stable_hash(version.source) % 2**64:016x}"
        if not folder.exists():
            try:
                with _reported(), staged(folder) as scratch:
                    download_artifacts(f"{version.source}/", dst_path=str(scratch), tracking_uri=self._uri)
            except OSError:
                if not folder.exists():  # otherwise another replica finished first
                    raise
        return folder / "checkpoint" if (folder / "checkpoint").is_dir() else folder


def _version(entry: Any, aliases: Mapping[str, Any]) -> Version:
    return Version(
        name=entry.name,
        version=int(entry.version),
        aliases=sorted(alias for alias, number in aliases.items() if int(number) == int(entry.version)),
        created=datetime.fromtimestamp(entry.creation_timestamp / 1000, UTC).isoformat(timespec="seconds"),
        run_id=entry.run_id,
        source=entry.source,
        temperature=float(entry.tags[TEMPERATURE_TAG]),
        metrics={
            key.removeprefix(METRIC_TAG): float(value)
            for key, value in sorted(entry.tags.items())
            if key.startswith(METRIC_TAG)
        },
    )


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise BranchwiseError(f"MLflow failed: {error.message} Check MLFLOW_TRACKING_URI.") from None
