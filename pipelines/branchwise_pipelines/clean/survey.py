"""Finding what can go. Whatever is in doubt stays."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.artifacts.ref import VersionRef
from branchwise.errors import BranchwiseError, InputError, suggest
from branchwise.formats.manifest import MANIFEST
from branchwise.registry import embedded
from branchwise.registry.aliases import Aliases
from branchwise.registry.runs import reported
from branchwise.registry.versions import FORMAT_TAG, Registry, download_key
from branchwise.storage import checksums
from branchwise.storage.home import home
from branchwise.storage.location import Location, storage

_DATASET = re.compile(r"(?P<model>.+)-(?P<fingerprint>[0-9a-f]{16})")
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_VERSIONS_COPY = re.compile(r"[0-9a-f]{16}")
_STORES_COPY = re.compile(r"[0-9a-f]{24}")


@dataclass(frozen=True)
class Unneeded:
    """A folder that can go."""

    location: Location
    reason: str
    run_id: str | None = None
    """If it is a run's own folder, that run, which must not be going."""


def _folders(parent: Location) -> list[Location]:
    return [parent / name for name in sorted(parent.names()) if not name.startswith(".")]


def _text_of(file: Location) -> str:
    return file.read_bytes().decode(errors="replace") if file.is_file() else ""


def _shares_its_files(folder: Location) -> bool:
    files = Path(folder.location).rglob("*") if folder.is_path else ()
    return any(file.is_file() and file.stat().st_nlink > 1 for file in files)


class Survey:
    """The registry and the storage at one moment.

    A folder is needed if a version, a run that stays or a checkpoint that stays names it. Their files are
    searched as text, so that a key of a later release keeps its folder too.
    """

    def __init__(self, registry: Registry, abandoned: Collection[str]) -> None:
        self._registry = registry
        self._entries = registry.entries()
        self._versions = {version.run_id: version for version in registry.versions()}
        self._runs = {folder.name: folder for folder in _folders(storage() / "runs")}
        registered = {entry.run_id for entry in self._entries}
        without_version = [run_id for run_id in self._runs if run_id not in registered]
        for run_id in set(abandoned) - set(without_version):
            mend = suggest(run_id, without_version, 5) if without_version else "There are none."
            raise InputError(f"{run_id!r} is not a run without a version. {mend}")
        self._abandoned = set(abandoned)
        self.unfinished = [self._runs[run_id] for run_id in without_version if run_id not in abandoned]
        # Starting a named run again must find it finished, and not train anew.
        named = {_text_of(file) for file in _folders(storage() / "names")}
        self._finished = self._runs.keys() & self._versions.keys() - named
        self._staying = self._runs.keys() - self._finished - self._abandoned

        texts = [self._manifest_of(entry) for entry in self._entries if FORMAT_TAG in entry.tags]
        texts += [str(entry.source) for entry in self._entries]
        texts += [_text_of(self._runs[run_id] / "setup.json") for run_id in self._staying]
        self._checkpoints = _folders(storage() / "checkpoints")
        texts += [
            _text_of(folder / MANIFEST) for folder in self._checkpoints if not self._is_abandoned(folder)
        ]
        self._named = "\n".join(texts)

    def _manifest_of(self, entry: Any) -> str:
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
        found = [*self._old_runs(), *self._spare_checkpoints(), *self._datasets(), *self._deleted_versions()]
        return [*found, *self._downloads()]

    def _old_runs(self) -> Iterator[Unneeded]:
        for run_id in sorted(self._finished | self._abandoned):
            version = self._versions.get(run_id)
            reason = f"the finished run of {version.uri}" if version else "an abandoned run"
            yield Unneeded(self._runs[run_id], reason, run_id)

    def _spare_checkpoints(self) -> Iterator[Unneeded]:
        """Any other checkpoint may be the only copy of a model."""
        for folder in self._checkpoints:
            run_id = next(iter(_RUN_ID.findall(folder.name)[-1:]), "")
            if folder.name in self._named or run_id in self._staying:
                continue
            if run_id in self._abandoned:
                yield Unneeded(folder, "the checkpoint of an abandoned run, which no version holds")
            elif run_id in self._versions and self._is_a_second_copy(folder, run_id):
                yield Unneeded(folder, f"a second copy of {self._versions[run_id].uri}")

    def _is_a_second_copy(self, folder: Location, run_id: str) -> bool:
        version = self._versions[run_id]
        if _shares_its_files(folder) or checksums.digest(folder.file_sums()) != version.digest:
            return False
        try:
            self._registry.verify(version)
        except InputError:  # this is what would mend it
            return False
        return True

    def _datasets(self) -> Iterator[Unneeded]:
        known = {entry.name for entry in self._entries}
        reported_on = {re.sub(r"-\d+\.html", "", name) for name in (storage() / "reports").names()}
        for folder in _folders(storage() / "datasets"):
            name = _DATASET.fullmatch(folder.name)
            # A model with a report and no version here is in another registry, whose needs are unknown.
            if name and name["fingerprint"] not in self._named and name["model"] not in reported_on - known:
                yield Unneeded(folder, "a data set that no version or run has trained on")

    def _deleted_versions(self) -> Iterator[Unneeded]:
        in_use = {entry.run_id for entry in self._entries} | self._staying
        for folder in sorted((home() / embedded.ARTIFACTS).glob("*/*/artifacts/checkpoint")):
            run_id = folder.parents[1].name
            if run_id not in in_use and f"{run_id}/artifacts" not in self._named and self._has_ended(run_id):
                yield Unneeded(Location(str(folder)), "the files of a deleted version")

    def _has_ended(self, run_id: str) -> bool:
        """False too for another registry's run."""
        try:
            with reported():
                return bool(self._registry.client.get_run(run_id).info.status != "RUNNING")
        except BranchwiseError:
            return False

    def _may_be_served(self) -> set[str]:
        """Returns the versions that an alias, a rollback or a canary would load."""
        numbers = set()
        for name in {version.name for version in self._versions.values()}:
            aliases = Aliases(self._registry, name)
            canaries = filter(None, map(aliases.canary, aliases.holders))
            earlier = [number for move in aliases.history() for number in (move.version, move.previous)]
            for number in (*aliases.holders.values(), *earlier, *(canary.version for canary in canaries)):
                numbers.add(str(VersionRef(name, number or 0)))
        return numbers

    def _downloads(self) -> Iterator[Unneeded]:
        downloads = home() / "downloads"
        by_key = {download_key(version.source): version for version in self._versions.values()}
        served = self._may_be_served()
        # A machine works from these without asking the store, so they are more than a cache.
        lasting = {link.resolve().name for link in downloads.glob("*.link")}
        for folder in _folders(Location(str(downloads))):
            version = by_key.get(folder.name)
            if folder.name in self._named or folder.name in lasting:
                continue
            if version:
                is_wanted = version.uri in served or f'"{version.uri}"' in self._named
                if not (is_wanted or _shares_its_files(folder)):
                    yield Unneeded(folder, f"a download of {version.uri}, which has no alias")
            elif _VERSIONS_COPY.fullmatch(folder.name):
                yield Unneeded(folder, "a download of a version that this registry does not have")
            elif _STORES_COPY.fullmatch(folder.name) and not self.unfinished:
                yield Unneeded(folder, "a download from a store")
