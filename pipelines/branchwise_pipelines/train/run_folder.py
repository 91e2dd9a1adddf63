"""What a run keeps on disk, so that it can go on after losing a worker or its driver."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from branchwise.contract.content import load_json, validated
from branchwise.errors import InputError, located, require_format, suggest
from branchwise.home import home
from branchwise.model.checkpoint import TOKENIZER, trained_states
from branchwise.model.manifest import Manifest
from branchwise.model.tokens import TextEncoder

FORMAT_VERSION = 1


class Setup(BaseModel):
    """Fixed when the run begins. A resumed run uses these, even if an alias or a file has changed."""

    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    workers: int
    dataset: Path
    replayed: list[Path] = []
    parent: Path | None = None
    manifest: Manifest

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
    path: Path

    @classmethod
    def create(cls, run_id: str, setup: Setup, encoder: TextEncoder) -> Self:
        folder = cls(home() / "runs" / run_id)
        folder.path.mkdir(parents=True)
        encoder.backend.save(str(folder.path / TOKENIZER), pretty=False)
        folder.record(Progress())
        folder._write("setup.json", setup)
        return folder

    @classmethod
    def find(cls, run_id: str) -> Self:
        runs = home() / "runs"
        if not (re.fullmatch(r"\w{1,64}", run_id) and (runs / run_id / "setup.json").is_file()):
            known = sorted(runs.glob("*/setup.json"), key=lambda path: -path.stat().st_mtime)
            mend = (
                suggest(run_id, (path.parent.name for path in known), 5)
                if known
                else "Check BRANCHWISE_HOME."
            )
            raise InputError(f"There is no run {run_id!r} to resume in {runs}. {mend}")
        return cls(runs / run_id)

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def states(self) -> Path:
        """DeepSpeed's own files, by step."""
        return self.path / "states"

    def weights(self, kept: Kept) -> Path:
        return self.path / "weights" / str(kept.step)

    def setup(self) -> Setup:
        with located(str(self.path / "setup.json")):
            document = load_json((self.path / "setup.json").read_bytes())
            require_format(document.get("format_version"), FORMAT_VERSION, "the run")
            return validated(Setup, document)

    def progress(self) -> Progress:
        with located(str(self.path / "progress.json")):
            return validated(Progress, load_json((self.path / "progress.json").read_bytes()))

    def record(self, progress: Progress) -> None:
        """Call it once all that `progress` names is on disk. Only then is the rest removed."""
        self._write("progress.json", progress)
        needed = {self.weights(kept) for kept in [*progress.finished[-1:], progress.best] if kept}
        needed.add(self.states / str(progress.saved_step))
        for folder in {*self.path.glob("weights/*"), *self.path.glob("states/*")} - needed:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with (self.path / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"The run {self.run_id} is still going in another process.") from None
            yield

    def _write(self, name: str, document: BaseModel) -> None:
        scratch = self.path / f".{name}"
        scratch.write_text(document.model_dump_json(indent=2) + "\n", encoding="utf-8")
        scratch.replace(self.path / name)
