"""What a run keeps in the storage, so that it can go on after losing a worker or its driver."""

import re
import zipfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, field_validator

from branchwise.artifacts.checkpoint import TOKENIZER, Checkpoint
from branchwise.artifacts.dataset import Dataset
from branchwise.errors import BranchwiseError, InputError, suggest
from branchwise.formats.manifest import CHECKPOINT_FORMAT, Manifest
from branchwise.formats.versioned import StoredFormat
from branchwise.loading.resolve import fetch_model
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.storage.location import Location, storage
from branchwise.storage.lock import LockCheck, hold_lock

V1_NOISE_DRAWS = 4

RUN_FORMAT = StoredFormat("the run", [lambda setup: setup | {"began_in_version_1": True}], is_strict=True)
PROGRESS_FORMAT = StoredFormat("the run's progress", default_version=1, is_strict=True)


class Setup(BaseModel):
    """What is fixed when a run begins. A resumed run uses it, even if an alias or a file has changed."""

    format_version: int = RUN_FORMAT.version
    recipe: dict[str, Any]
    workers: int
    dataset: str
    replayed: list[str] = []
    parent_found_at: Path | None = None
    manifest: Manifest
    began_in_version_1: bool = False
    """Such a run goes on with the estimator and the defaults that `rlcd` and `reward` had in that version."""

    @field_validator("manifest", mode="before")
    @classmethod
    def _has_a_version_of_its_own(cls, manifest: Any) -> Any:
        return CHECKPOINT_FORMAT.upgraded(manifest) if isinstance(manifest, dict) else manifest

    def fetch_dataset(self) -> Dataset:
        return Dataset.at(self.dataset).download()

    def fetch_replayed(self) -> list[Dataset]:
        return [Dataset.at(location).download() for location in self.replayed]

    def fetch_parent(self) -> Checkpoint | None:
        """Returns the checkpoint of `start_from`. A node that lacks the driver's folder downloads its own."""
        if self.parent_found_at is None:
            return None
        if self.parent_found_at.is_dir():
            return Checkpoint(self.parent_found_at)
        return fetch_model(str(self.manifest.lineage.parent)).checkpoint

    def inherited_states(self) -> set[int]:
        parent = self.fetch_parent()
        return parent.trained_states() if parent else set()


class KeptWeights(BaseModel):
    """The weights that a stage hands on, or would if it ended now."""

    step: int
    metrics: dict[str, float] = {}
    ignoring_the_state: list[str] = []


class Progress(BaseModel):
    """How far a run has come, as of its last saved state."""

    format_version: int = PROGRESS_FORMAT.version
    finished: list[KeptWeights] = []
    """One for each stage that is over."""
    steps_run: int = 0
    last_step: int = 0
    """Steps keep their planned numbers, so after an early stop this is more than `steps_run`."""
    # The rest is about the stage in hand.
    saved_step: int | None = None
    best: KeptWeights | None = None
    lowest_badness: float | None = None
    has_moved: bool = False
    validations_since_best: int = 0
    reward_variance: float | None = None


@dataclass(frozen=True)
class RunFolder:
    """A run's folder in the storage: its setup, progress, saved states and kept weights."""

    root: Location

    @classmethod
    def create(cls, run_id: str, setup: Setup, tokenizer: SafeTokenizer, name: str | None = None) -> Self:
        folder = cls(storage() / "runs" / run_id)
        (folder.root / TOKENIZER).write_bytes(tokenizer.backend.to_str().encode())
        folder.record(Progress())
        folder._write("setup.json", setup)
        if name:
            _id_file(name).write_bytes(run_id.encode())
        return folder

    @classmethod
    def find(cls, run_id: str) -> Self:
        runs = storage() / "runs"
        if not (re.fullmatch(r"\w{1,64}", run_id) and (runs / run_id / "setup.json").is_file()):
            known = sorted(runs.names())
            mend = suggest(run_id, known, 5) if known else "Check BRANCHWISE_HOME and BRANCHWISE_STORAGE."
            raise InputError(f"There is no run {run_id!r} to resume in {runs}. {mend}")
        return cls(runs / run_id)

    @staticmethod
    def read_id(name: str) -> str | None:
        file = _id_file(name)
        return file.read_bytes().decode() if file.is_file() else None

    @property
    def run_id(self) -> str:
        return self.root.name

    @property
    def extras(self) -> Location:
        """The files that join the last weights in the checkpoint. They exist from the end of training."""
        return self.root / "extras"

    def checkpoint(self, name: str) -> Location:
        return storage() / "checkpoints" / f"{name}-{self.run_id}"

    def state(self, step: int) -> Location:
        """Returns the folder of DeepSpeed's own files, which has a folder for each worker."""
        return self.root / "states" / str(step)

    def weights(self, kept: KeptWeights) -> Location:
        return self.root / "weights" / str(kept.step)

    def tokenizer(self) -> SafeTokenizer:
        return Checkpoint((self.root / TOKENIZER).download().parent).tokenizer()

    def setup(self) -> Setup:
        setup = RUN_FORMAT.read(Setup, self.root / "setup.json")
        setup.dataset = self._moved(setup.dataset)
        setup.replayed = list(map(self._moved, setup.replayed))
        if setup.parent_found_at:
            setup.parent_found_at = Path(self._moved(str(setup.parent_found_at)))
        return setup

    def _moved(self, location: str) -> str:
        """Returns where a data set or checkpoint is now, if the storage was moved or copied with the run."""
        before = Location(location)
        now = self.root.parent.parent / before.parent.name / before.name
        is_in_a_storage = now.is_path and before.parent.name in ("datasets", "checkpoints")
        return str(now) if is_in_a_storage and now.exists() else location

    def progress(self) -> Progress:
        return PROGRESS_FORMAT.read(Progress, self.root / "progress.json")

    def record(self, progress: Progress) -> None:
        """Writes `progress`, and then removes what it does not name. All that it names must be stored."""
        self._write("progress.json", progress)
        needed = {
            "weights": {str(kept.step) for kept in [*progress.finished[-1:], progress.best] if kept},
            "states": {str(progress.saved_step)},
        }
        for kind, steps in needed.items():
            for step in (self.root / kind).names() - steps:
                (self.root / kind / step).remove()

    def locked(self) -> AbstractContextManager[LockCheck]:
        return hold_lock(self.root / "lock", f"The run {self.run_id} is still going in another process.")

    def is_locked(self) -> bool:
        if not (self.root / "lock").is_file():
            return False
        try:
            with self.locked():
                return False
        except InputError:
            return True

    def _write(self, name: str, document: BaseModel) -> None:
        (self.root / name).write_bytes(f"{document.model_dump_json(indent=2)}\n".encode())


def _id_file(name: str) -> Location:
    return storage() / "names" / name


def check_state(location: Location) -> None:
    """Refuses a damaged state on the driver, where it cannot pass for a lost worker."""
    if not location.is_path:  # a store has checksums instead
        return
    for file in sorted(Path(str(location)).glob("*/*.pt")):
        try:
            with zipfile.ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except (zipfile.BadZipFile, EOFError):
            is_whole = False
        if not is_whole:
            raise BranchwiseError(
                f"The training state {file} is damaged. Restore it from a copy, or start a new run."
            )
