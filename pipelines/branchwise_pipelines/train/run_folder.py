"""What a run keeps in the storage, so that it can go on after losing a worker or its driver."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from branchwise.contract.content import load_json, load_stored, validated
from branchwise.errors import InputError, located, suggest
from branchwise.locate import folder_of
from branchwise.model.checkpoint import trained_states
from branchwise.model.files import TOKENIZER, load_encoder
from branchwise.model.manifest import Manifest
from branchwise.model.tokens import TextEncoder
from branchwise.storage import Place, storage
from branchwise_pipelines.train.lock import Check, held

FORMAT_VERSION = 1


class Setup(BaseModel):
    """Fixed when the run begins. A resumed run uses these, even if an alias or a file has changed."""

    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    workers: int
    dataset: str
    replayed: list[str] = []
    parent_found_at: Path | None = None
    manifest: Manifest

    @property
    def records(self) -> Path:
        """The data set, on this machine."""
        return Place(self.dataset).local()

    @property
    def replayed_records(self) -> list[Path]:
        return [Place(location).local() for location in self.replayed]

    @property
    def parent(self) -> Path | None:
        return self.parent_found_at and folder_of(str(self.manifest.lineage.parent), self.parent_found_at)

    def inherited_states(self) -> set[int]:
        return trained_states(self.parent) if self.parent else set()


class Kept(BaseModel):
    """The weights that a stage hands on, or would if it ended now."""

    step: int
    metrics: dict[str, float] = {}
    ignoring_the_state: list[str] = []


class Progress(BaseModel):
    finished: list[Kept] = []
    """One for each stage that is over."""
    steps_run: int = 0
    last_step: int = 0
    """Steps keep their planned numbers, so after an early stop this is more than `steps_run`."""
    # The rest is about the stage in hand.
    saved_step: int | None = None
    best: Kept | None = None
    lowest_badness: float | None = None
    has_moved: bool = False
    validations_since_best: int = 0
    reward_variance: float | None = None


@dataclass(frozen=True)
class RunFolder:
    place: Place

    @classmethod
    def create(cls, run_id: str, setup: Setup, encoder: TextEncoder, name: str | None = None) -> Self:
        folder = cls(storage() / "runs" / run_id)
        (folder.place / TOKENIZER).write_bytes(encoder.backend.to_str().encode())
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
    def id_of(name: str) -> str | None:
        return file.read_bytes().decode() if (file := _id_file(name)).is_file() else None

    @property
    def run_id(self) -> str:
        return self.place.name

    def state(self, step: int) -> Place:
        """DeepSpeed's own files, in a folder for each worker."""
        return self.place / "states" / str(step)

    def weights(self, kept: Kept) -> Place:
        return self.place / "weights" / str(kept.step)

    def encoder(self) -> TextEncoder:
        return load_encoder((self.place / TOKENIZER).local().parent)

    def setup(self) -> Setup:
        with located(str(self.place / "setup.json")):
            setup = load_stored(Setup, (self.place / "setup.json").read_bytes(), FORMAT_VERSION, "the run")
        setup.dataset, setup.replayed = self._moved(setup.dataset), list(map(self._moved, setup.replayed))
        if setup.parent_found_at:
            setup.parent_found_at = Path(self._moved(str(setup.parent_found_at)))
        return setup

    def _moved(self, location: str) -> str:
        """Where a data set or a checkpoint is now, if the storage was moved or copied with this run in it."""
        before = Place(location)
        now = self.place.parent.parent / before.parent.name / before.name
        is_in_a_storage = now.is_path and before.parent.name in ("datasets", "checkpoints")
        return str(now) if is_in_a_storage and now.exists() else location

    def progress(self) -> Progress:
        with located(str(self.place / "progress.json")):
            return validated(Progress, load_json((self.place / "progress.json").read_bytes()))

    def record(self, progress: Progress) -> None:
        """Call it once all that `progress` names is stored. Only then is the rest removed."""
        self._write("progress.json", progress)
        needed = {
            "weights": {str(kept.step) for kept in [*progress.finished[-1:], progress.best] if kept},
            "states": {str(progress.saved_step)},
        }
        for kind, steps in needed.items():
            for step in (self.place / kind).names() - steps:
                (self.place / kind / step).remove()

    def locked(self) -> AbstractContextManager[Check]:
        return held(self.place / "lock", f"The run {self.run_id} is still going in another process.")

    def _write(self, name: str, document: BaseModel) -> None:
        (self.place / name).write_bytes(f"{document.model_dump_json(indent=2)}\n".encode())


def _id_file(name: str) -> Place:
    return storage() / "names" / name
