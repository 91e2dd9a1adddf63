"""Finding what can go. Whatever is in doubt stays."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.artifacts.ref import VersionRef
from branchwise.errors import BranchwiseError, InputError, suggest
from branchwise.formats.manifest import MANIFEST, Manifest
from branchwise.registry import embedded
from branchwise.registry.aliases import Aliases
from branchwise.registry.versions import FORMAT_TAG, Registry, download_key
from branchwise.storage import checksums, in_use, marks
from branchwise.storage.home import home
from branchwise.storage.location import Location, storage
from branchwise_pipelines.clean.ownership import RUN_ID, Ownership
from branchwise_pipelines.train.run_folder import RunFolder

_VERSIONS_COPY = re.compile(r"[0-9a-f]{16}")
_STORES_COPY = re.compile(r"[0-9a-f]{24}")
_IMPORTED_MODEL = re.compile(r'"(?:chat|hub):([^"]+)"')


@dataclass(frozen=True)
class Unneeded:
    location: Location
    reason: str
    run_id: str | None = None
    """If it is a run's own folder, that run."""


def _list_folders(parent: Location) -> list[Location]:
    return [parent / name for name in sorted(parent.names()) if not name.startswith(".")]


def _read_text(file: Location) -> str:
    return file.read_bytes().decode(errors="replace") if file.is_file() else ""


def _is_free(folder: Location) -> bool:
    if not folder.is_path:
        return True
    with in_use.claimed(Path(folder.location)) as is_free:
        return is_free


def _keep_alphanumerics(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "", name)


class Survey:
    """The registry and the storage at one moment.

    A folder is needed if a version, a lease, a run that stays or a checkpoint that stays names it. Their
    files are searched as text, so that a key of a later release keeps its folder too.
    """

    def __init__(self, registry: Registry, abandoned: Collection[str]) -> None:
        # First, since a lease ends only once a run's folder and its marks have taken over.
        leases = marks.read_leases()
        self._ingesting = {model for model, _ in leases}
        self._leased = "\n".join(text for _, text in leases)
        self._registry = registry
        self._entries = registry.entries()
        self._versions = {version.run_id: version for version in registry.versions()}
        self._runs = {folder.name: folder for folder in _list_folders(storage() / "runs")}
        self.ownership = Ownership(registry, self._entries)
        registered = {entry.run_id for entry in self._entries}
        without_version = [run_id for run_id in self._runs if run_id not in registered]
        for run_id in abandoned:
            self._check_may_abandon(run_id, without_version)
        self._abandoned = set(abandoned)
        self.unfinished = [self._runs[run_id] for run_id in without_version if run_id not in abandoned]
        # Starting a named run again must find it finished, and not train anew.
        named = {_read_text(file) for file in _list_folders(storage() / "names")}
        self._finished = {
            run_id
            for run_id in self._runs.keys() & self._versions.keys() - named
            if not (self.ownership.is_anothers(run_id) or self._is_going(run_id))
        }
        self._staying = self._runs.keys() - self._finished - self._abandoned

        texts = [self._read_manifest(entry) for entry in self._entries if FORMAT_TAG in entry.tags]
        self._in_versions = "\n".join([*texts, *(str(entry.source) for entry in self._entries)])
        texts = [_read_text(self._runs[run_id] / "setup.json") for run_id in self._staying]
        self._checkpoints = _list_folders(storage() / "checkpoints")
        texts += [
            _read_text(folder / MANIFEST) for folder in self._checkpoints if not self._is_abandoned(folder)
        ]
        self._named = "\n".join([self._in_versions, self._leased, *texts])

    def _check_may_abandon(self, run_id: str, without_version: list[str]) -> None:
        if run_id not in without_version:
            hint = suggest(run_id, without_version, 5) if without_version else "There are none."
            raise InputError(f"{run_id!r} is not a run without a version. {hint}")
        if not self.ownership.run_info(run_id):
            raise InputError(
                f"The run {run_id} is another registry's, which may have its version. Abandon it with the "
                "BRANCHWISE_HOME and MLFLOW_TRACKING_URI that it ran with."
            )
        if self._is_going(run_id):
            raise InputError(f"The run {run_id} is still going in another process.")

    def _is_going(self, run_id: str) -> bool:
        return run_id in self._leased or RunFolder(self._runs[run_id]).is_locked()

    def update_marks(self, freed: Collection[Unneeded]) -> None:
        """Also marks what the versions need, which a copied home or one from before the marks has not."""
        for item in freed:
            self.ownership.forget(item.location.name)
        if not self._ingesting:  # or a run may have marked what nothing names yet
            self.ownership.withdraw("\n".join([self._named, *self._runs]))
        marks.add_to_named(self._in_versions)

    def _read_manifest(self, entry: Any) -> str:
        try:
            return self._registry.manifest_text(entry.source)
        except (BranchwiseError, OSError) as error:
            raise BranchwiseError(
                f"Cannot tell what {VersionRef(entry.name, int(entry.version))} needs, so nothing is freed. "
                f"{error} Import that version again, or delete it in MLflow."
            ) from None

    def _is_abandoned(self, checkpoint: Location) -> bool:
        return any(run_id in checkpoint.name for run_id in self._abandoned)

    def unneeded(self) -> list[Unneeded]:
        found = [*self._find_old_runs(), *self._find_spare_checkpoints(), *self._find_datasets()]
        found += [*self._find_deleted_versions(), *self._find_downloads(), *self._find_conversions()]
        return [item for item in found if _is_free(item.location)]

    def _find_old_runs(self) -> Iterator[Unneeded]:
        for run_id in sorted(self._finished | self._abandoned):
            version = self._versions.get(run_id)
            reason = f"the finished run of {version.uri}" if version else "an abandoned run"
            yield Unneeded(self._runs[run_id], reason, run_id)

    def _find_spare_checkpoints(self) -> Iterator[Unneeded]:
        """Any other checkpoint may be the only copy of a model."""
        for folder in self._checkpoints:
            run_id = next(iter(RUN_ID.findall(folder.name)[-1:]), "")
            if folder.name in self._named or run_id in self._staying:
                continue
            if self.ownership.is_anothers(folder.name) or not _is_free(folder):
                continue
            if run_id in self._abandoned:
                yield Unneeded(folder, "the checkpoint of an abandoned run, which no version holds")
            elif run_id in self._versions and self._is_a_second_copy(folder, run_id):
                yield Unneeded(folder, f"a second copy of {self._versions[run_id].uri}")

    def _is_a_second_copy(self, folder: Location, run_id: str) -> bool:
        version = self._versions[run_id]
        if checksums.digest(folder.file_sums()) != version.digest:
            return False
        try:
            self._registry.verify(version)
        except InputError:  # this is what would mend it
            return False
        return True

    def _find_datasets(self) -> Iterator[Unneeded]:
        for folder in _list_folders(storage() / "datasets"):
            name = marks.DATASET.fullmatch(folder.name)
            if not name or marks.is_named(folder.name, self._named) or name["model"] in self._ingesting:
                continue
            if self.ownership.may_free_dataset(folder.name, name["model"]):
                yield Unneeded(folder, "a data set that no version or run has trained on")

    def _find_deleted_versions(self) -> Iterator[Unneeded]:
        live_runs = {entry.run_id for entry in self._entries} | self._staying
        for folder in sorted((home() / embedded.ARTIFACTS).glob("*/*/artifacts/checkpoint")):
            run_id = folder.parents[1].name
            is_needed = run_id in live_runs or f"{run_id}/artifacts" in self._named
            if not is_needed and self._has_ended(run_id):
                yield Unneeded(Location(str(folder)), "the files of a deleted version")

    def _has_ended(self, run_id: str) -> bool:
        """False too for another registry's run."""
        info = self.ownership.run_info(run_id)
        return bool(info) and info.status != "RUNNING"

    def _list_servable(self) -> set[str]:
        """Returns the versions that an alias, a rollback or a canary would load."""
        numbers = set()
        for name in {version.name for version in self._versions.values()}:
            aliases = Aliases(self._registry, name)
            canaries = filter(None, map(aliases.canary, aliases.holders))
            earlier = [number for move in aliases.history() for number in (move.version, move.previous)]
            for number in (*aliases.holders.values(), *earlier, *(canary.version for canary in canaries)):
                numbers.add(str(VersionRef(name, number or 0)))
        return numbers

    def _find_downloads(self) -> Iterator[Unneeded]:
        downloads = home() / "downloads"
        by_key = {download_key(version.source): version for version in self._versions.values()}
        served = self._list_servable()
        # A machine works from these without asking the store, so they are more than a cache.
        lasting = {link.resolve().name for link in downloads.glob("*.link")}
        for folder in _list_folders(Location(str(downloads))):
            version = by_key.get(folder.name)
            if folder.name in self._named or folder.name in lasting:
                continue
            if version:
                if not (version.uri in served or f'"{version.uri}"' in self._named):
                    yield Unneeded(folder, f"a download of {version.uri}, which has no alias")
            elif _VERSIONS_COPY.fullmatch(folder.name):
                yield Unneeded(folder, "a download of a version that this registry does not have")
            elif _STORES_COPY.fullmatch(folder.name) and not self.unfinished:
                yield Unneeded(folder, "a download from a store")

    def _find_conversions(self) -> Iterator[Unneeded]:
        """Of a model that something names, the latest conversion stays. Any other is made again if needed."""
        sources = list(map(_keep_alphanumerics, _IMPORTED_MODEL.findall(self._named)))
        folders = [path for path in (home() / "downloads").glob("converted-*") if path.is_dir()]
        kept = set()
        for folder in sorted(folders, key=lambda path: -path.stat().st_mtime_ns):
            with suppress(InputError):  # a damaged one goes
                manifest = Manifest.read(folder)
                model = (manifest.name, manifest.spec.backbone.name)
                is_named = any(_keep_alphanumerics(manifest.name) in source for source in sources)
                if is_named and model not in kept:
                    kept.add(model)
                    continue
            if folder.name not in self._named:
                yield Unneeded(Location(str(folder)), "a conversion of a chat model or a published one")
