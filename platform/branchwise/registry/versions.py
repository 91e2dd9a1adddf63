"""Model versions: registering, finding and fetching them."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from branchwise.artifacts.ref import AliasRef, RegisteredRef, VersionRef, parse_registered_ref
from branchwise.contract.hashing import stable_hash
from branchwise.errors import BranchwiseError, InputError, error_prefix, suggest
from branchwise.formats.manifest import MANIFEST, Manifest
from branchwise.formats.versioned import StoredFormat
from branchwise.registry import embedded
from branchwise.registry.mlmodel import write_mlmodel
from branchwise.registry.runs import Run, reported
from branchwise.storage import checksums, copies, marks
from branchwise.storage.home import DISK_ADVICE, downloaded, home
from branchwise.storage.location import refuse_secret
from branchwise.storage.scratch import scratch_folder, staged

VERSION_FORMAT = StoredFormat("the registered version")
FORMAT_TAG = "branchwise.format_version"
METRIC_TAG = "branchwise.metric."
TEMPERATURE_TAG = "branchwise.temperature"
DIGEST_TAG = "branchwise.sha256"
GATE_TAG = "branchwise.gate"
VALIDATION = "validation.jsonl"
REPORT = "report.html"
MAX_RUN_NAME = 250

_EMPTY = "It is empty: `branchwise run` registers a model."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """A registered version, as MLflow's entry and its tags describe it."""

    name: str
    version: int
    aliases: list[str]
    created: str
    run_id: str
    source: str
    temperature: float
    metrics: dict[str, float]
    digest: str | None
    gate: str | None
    """Its latest verdict: passed or refused."""

    @property
    def ref(self) -> VersionRef:
        return VersionRef(self.name, self.version)

    @property
    def label(self) -> str:
        """What responses call it."""
        return f"{self.name}/{self.version}"

    @property
    def uri(self) -> str:
        return str(self.ref)


class Registry:
    """The MLflow registry: the configured server, or the embedded one."""

    def __init__(self) -> None:
        configured = _configured_uri()
        self._artifacts = None if configured else home() / embedded.ARTIFACTS
        with reported():
            self._uri = configured or embedded.ready_uri()
            self.client = MlflowClient(self._uri, self._uri)

    @contextmanager
    def run(self, name: str, resumed_id: str | None = None, about: str = "registered") -> Iterator[Run]:
        """Holds a run of the model open. A new one is called `NAME: about`."""
        with reported():
            run = Run(self.client, resumed_id or self._create_run(name, about))
            if resumed_id:
                run.set_status("RUNNING")
            try:
                yield run
            except BaseException as error:
                run.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
                raise
            run.set_status("FINISHED")

    def make_link(self, run: Run) -> str | None:
        """Returns the run's page on the tracking server, or None if there is no server."""
        return f"{self._uri.rstrip('/')}/#/runs/{run.id}" if self._uri.startswith("http") else None

    def _create_run(self, name: str, about: str) -> str:
        if experiment := self.client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            location = (self._artifacts / name).as_uri() if self._artifacts else None
            try:
                experiment_id = self.client.create_experiment(name, location)
            except MlflowException:
                if not (experiment := self.client.get_experiment_by_name(name)):
                    raise
                experiment_id = experiment.experiment_id  # another run has just made it
        return self.client.create_run(experiment_id, run_name=f"{name}: {about}"[:MAX_RUN_NAME]).info.run_id

    def store(self, checkpoint: Path, sums: Mapping[str, str], run: Run) -> None:
        try:
            with reported():
                stored = _in_the_home(f"{self.client.get_run(run.id).info.artifact_uri}/checkpoint")
                if stored:
                    with staged(stored, replace=True) as scratch:
                        copies.copy_tree(checkpoint, scratch)
                        checksums.write(scratch, sums)
                        write_mlmodel(checkpoint, run.id, scratch)
                        copies.make_read_only(scratch)
                else:
                    self._upload(checkpoint, sums, run)
        except OSError as error:
            raise BranchwiseError(f"Cannot store the checkpoint: {str(error)[:500]}. {DISK_ADVICE}") from None

    def _upload(self, checkpoint: Path, sums: Mapping[str, str], run: Run) -> None:
        for name in sums:  # and so no environment that it inherited
            parent = PurePosixPath("checkpoint", name).parent
            self.client.log_artifact(run.id, str(checkpoint / name), str(parent))
        with tempfile.TemporaryDirectory() as folder:
            checksums.write(Path(folder), sums)
            write_mlmodel(checkpoint, run.id, Path(folder))
            self.client.log_artifacts(run.id, folder, "checkpoint")

    def note_verdict(self, version: Version, has_passed: bool) -> None:
        with reported():
            verdict = "passed" if has_passed else "refused"
            self.client.set_model_version_tag(version.name, str(version.version), GATE_TAG, verdict)

    def register(
        self,
        checkpoint: Path,
        run: Run,
        metrics: Mapping[str, float],
        evidence: Mapping[str, str] | None = None,
    ) -> Version:
        """Stores a checkpoint, then creates its version, which thus never names anything that is missing."""
        manifest = Manifest.read(checkpoint)
        sums = checksums.checked(checkpoint, str(checkpoint))
        marks.add_to_named(manifest.model_dump_json(), run.id)
        tags: dict[str, Any] = {
            FORMAT_TAG: VERSION_FORMAT.version,
            TEMPERATURE_TAG: manifest.temperatures.temperature,
            DIGEST_TAG: checksums.digest(sums),
        }
        tags |= {METRIC_TAG + key: value for key, value in metrics.items()}
        with reported():
            self.store(checkpoint, sums, run)
            for name, text in (evidence or {}).items():
                run.log_text(text, name)
            info = self.client.get_run(run.id).info
            try:
                self.client.create_registered_model(manifest.name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            source = f"{info.artifact_uri}/checkpoint"
            version = _version(self.client.create_model_version(manifest.name, source, run.id, tags), {})
            about = info.run_name.removeprefix(f"{manifest.name}: ")
            self.client.update_run(run.id, name=f"{version.label}: {about}"[:MAX_RUN_NAME])
        return version

    def entries(self) -> list[Any]:
        """Returns MLflow's entry for every version, whoever registered it."""
        with reported():
            page = self.client.search_model_versions()
            entries = list(page)
            while page.token:
                page = self.client.search_model_versions(page_token=page.token)
                entries += page
        return entries

    def versions(self) -> list[Version]:
        entries = list(filter(_is_readable, self.entries()))
        with reported():
            names = {entry.name for entry in entries}
            aliases = {name: self.client.get_registered_model(name).aliases for name in names}
        versions = [_version(entry, aliases[entry.name]) for entry in entries]
        return sorted(versions, key=lambda version: (version.name, version.version))

    def model(self, name: str) -> Any:
        """Returns MLflow's entry for the model, with its aliases and tags."""
        if entry := self.find_model(name):
            return entry
        known = sorted({version.name for version in self.versions()})
        raise InputError(f"The registry has no model {name!r}. {suggest(name, known) if known else _EMPTY}")

    def find_model(self, name: str) -> Any:
        with reported():
            try:
                return self.client.get_registered_model(name)
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                return None

    def resolve(self, model: str | RegisteredRef) -> Version:
        uri = str(model)
        ref = parse_registered_ref(uri)
        name = ref.name
        with reported():
            try:
                aliases = self.client.get_registered_model(name).aliases
                if isinstance(ref, AliasRef) and ref.alias not in aliases:
                    raise InputError(
                        f"{name} has no alias {ref.alias!r}. Set it with "
                        f"`branchwise models promote models:/{name}/VERSION --alias {ref.alias}`."
                    )
                number = aliases[ref.alias] if isinstance(ref, AliasRef) else ref.version
                entry = self.client.get_model_version(name, str(number))
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                known = [version.uri for version in self.versions()]
                mend = suggest(uri, known) if known else _EMPTY
                raise InputError(f"The registry has no {uri}. {mend}") from None
        if FORMAT_TAG not in entry.tags:
            raise InputError(f"{uri} was not registered by Branchwise.")
        with error_prefix(uri):
            VERSION_FORMAT.readable_version(entry.tags[FORMAT_TAG])
        return _version(entry, aliases)

    def fetch(self, version: Version) -> Path:
        """Returns a local copy of the checkpoint, downloaded once and checked against its checksums."""

        def is_whole(folder: Path) -> bool:
            return version.digest in (None, checksums.digest(checksums.hash_folder(_find_checkpoint(folder))))

        self.unshare(version)
        key = download_key(version.source)
        return _find_checkpoint(downloaded(key, lambda folder: self._download(version, folder), is_whole))

    def unshare(self, version: Version) -> None:
        """Parts its files from any hard links, through which one write would damage several versions."""
        stored = _in_the_home(version.source)
        folders = [_find_checkpoint(home() / "downloads" / download_key(version.source))]
        try:
            if stored:  # if it has links, so have the model's other versions
                links = copies.list_linked_files(stored)
                folders += stored.parents[2].glob("*/artifacts/checkpoint") if links else [stored]
            for folder in folders:
                with suppress(FileNotFoundError):  # another process has replaced or freed it
                    copies.unshare(folder)
                    copies.make_read_only(folder)
        except OSError as error:
            logger.warning(
                "Warning: %s shares its files by hard links: %s. %s", version.uri, error, DISK_ADVICE
            )

    def verify(self, version: Version) -> None:
        """Checks the files in the store, which other machines will fetch, whatever copy this one has."""
        if stored := _in_the_home(version.source):
            _verify(version, stored)
            return
        try:
            with scratch_folder(home()) as folder:
                self._download(version, folder)
        except OSError as error:
            raise BranchwiseError(
                f"Cannot download {version.uri} to {home()}: {error}. {DISK_ADVICE}"
            ) from None

    def _download(self, version: Version, folder: Path) -> None:
        stored = _in_the_home(version.source)
        if not stored:
            self._download_with_mlflow(version, folder)
        elif stored.is_dir():
            copies.copy_tree(stored, folder)
        _verify(version, _find_checkpoint(folder))
        copies.make_read_only(_find_checkpoint(folder))

    def stored_sums(self, version: Version) -> dict[str, str]:
        """Returns the checksums with which the version was registered, or none if they are lost."""
        with suppress(MlflowException, OSError, InputError), tempfile.TemporaryDirectory() as folder:
            download_artifacts(f"{version.source}/{checksums.FILE}", dst_path=folder, tracking_uri=self._uri)
            sums = checksums.read_listed(Path(folder)) or {}
            if checksums.digest(sums) == version.digest:
                return sums
        return {}

    def _download_with_mlflow(self, version: Version, folder: Path) -> None:
        with reported():
            try:
                download_artifacts(f"{version.source}/", dst_path=str(folder), tracking_uri=self._uri)
            except MlflowException as error:
                # It reports each file's failure as text.
                cause = re.search(
                    r"No space left on device|Disk quota exceeded|File too large", error.message
                )
                if cause:
                    raise OSError(cause[0]) from None
                raise

    def manifest_text(self, source: str) -> str:
        """Returns the manifest of the version that is stored there, and downloads nothing else."""
        with reported(), tempfile.TemporaryDirectory() as folder:
            file = download_artifacts(f"{source}/{MANIFEST}", dst_path=folder, tracking_uri=self._uri)
            return Path(file).read_text("utf-8")

    def get_run(self, version: Version) -> Run:
        return Run(self.client, version.run_id)

    def validation_lines(self, version: Version) -> str:
        """Returns the version's validation records as JSON Lines, or an empty string if it has none."""
        return self.evidence(version).get(VALIDATION, "")

    def evidence(self, version: Version) -> dict[str, str]:
        """Returns the version's validation records and report as text, by file name, if it has them."""
        with reported(), tempfile.TemporaryDirectory() as folder:
            stored = {entry.path for entry in self.client.list_artifacts(version.run_id)}
            names = stored & {VALIDATION, REPORT}
            return {
                name: Path(self.client.download_artifacts(version.run_id, name, folder)).read_text("utf-8")
                for name in names
            }


def download_key(source: str) -> str:
    return f"{stable_hash(source) % 2**64:016x}"


def _in_the_home(uri: str) -> Path | None:
    """Returns the path of the embedded registry's artifact, or None for any other."""
    path = Path(unquote(uri.removeprefix("file://")))
    return path if uri.startswith("file://") and path.is_relative_to(home()) else None


def _configured_uri() -> str:
    """Returns the tracking server's URI, or an empty string for the embedded registry."""
    with error_prefix("MLFLOW_TRACKING_URI"):
        uri = refuse_secret(os.environ.get("MLFLOW_TRACKING_URI", ""))
        if re.match(r"\s*(databricks(-uc)?|uc)(:|\s*$)", uri, re.IGNORECASE):
            raise InputError(
                "Databricks and Unity Catalog are not supported, since they name models and experiments in "
                "other ways. Give an MLflow server's URL, or unset it for the built-in registry."
            )
    registry = os.environ.get("MLFLOW_REGISTRY_URI", "")
    if registry and registry.rstrip("/") != (uri.rstrip("/") or embedded.make_uri(embedded.database())):
        raise InputError(
            "MLFLOW_REGISTRY_URI names a separate registry, and Branchwise keeps runs and versions in one. "
            "Unset it, or set MLFLOW_TRACKING_URI to the same server, which cannot be Databricks."
        )
    return uri


def _verify(version: Version, checkpoint: Path) -> None:
    try:
        if version.digest or not (checkpoint / MANIFEST).is_file():
            checksums.verify(checkpoint, version.uri, version.digest)
    except InputError as error:
        raise InputError(
            f"{error} Run `branchwise models import` on its checkpoint folder or its export."
        ) from None


def _is_readable(entry: Any) -> bool:
    return entry.tags.get(FORMAT_TAG) in map(str, range(1, VERSION_FORMAT.version + 1))


def _find_checkpoint(download: Path) -> Path:
    """Returns the checkpoint in a download. Only some kinds of store keep the source's last folder."""
    return download / "checkpoint" if (download / "checkpoint").is_dir() else download


def _version(entry: Any, aliases: Mapping[str, Any]) -> Version:
    return Version(
        name=entry.name,
        version=int(entry.version),
        aliases=sorted(alias for alias, number in aliases.items() if int(number) == int(entry.version)),
        created=datetime.fromtimestamp(entry.creation_timestamp / 1000, UTC).isoformat(timespec="seconds"),
        run_id=entry.run_id,
        source=entry.source,
        digest=entry.tags.get(DIGEST_TAG),
        gate=entry.tags.get(GATE_TAG),
        temperature=float(entry.tags[TEMPERATURE_TAG]),
        metrics={
            key.removeprefix(METRIC_TAG): float(value)
            for key, value in sorted(entry.tags.items())
            if key.startswith(METRIC_TAG)
        },
    )
