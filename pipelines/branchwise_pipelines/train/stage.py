"""One stage on one worker: its steps, its validations, and the checkpoints that it leaves."""

import logging
import math
import time
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from branchwise.calibration import HIGHEST_TEMPERATURE
from branchwise.contract.records import Record
from branchwise.errors import BranchwiseError, InputError
from branchwise_pipelines.train import states, weights
from branchwise_pipelines.train.assignment import Assignment
from branchwise_pipelines.train.distributed import from_every_worker, is_lead
from branchwise_pipelines.train.learner import Learner
from branchwise_pipelines.train.news import Note, Reached
from branchwise_pipelines.train.pool import Pool
from branchwise_pipelines.train.run_folder import Kept, Progress
from branchwise_pipelines.train.schedule import Step
from branchwise_pipelines.train.validation import FEWEST_TO_JUDGE, Validation

# Unless the recipe sets an interval, saving takes about a twentieth of the time at most.
FEWEST_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE = 30, 20


def _badness(metrics: dict[str, float]) -> float:
    return -metrics["reward"] if "reward" in metrics else metrics["loss"]


def _comments(index: int, before: dict[str, float], progress: Progress, last: Step) -> Iterator[Note]:
    """On a stage that has ended. `before` is how the weights that it started from did."""
    assert progress.best
    after, warning = progress.best.metrics, f"Warning: train.stages.{index}"
    if progress.best.step != last.number:
        yield Note(f"Keeping the weights of step {progress.best.step}, which did best on validation.")
    if not progress.has_moved:
        yield Note(f"{warning} learned nothing: no draw or action did better than another.", logging.WARNING)
    if not before:
        return
    # A reward sharpens the probabilities, which is no harm while a temperature can undo it.
    limit = before["loss"] * (HIGHEST_TEMPERATURE if "reward" in after else 1.1) + 0.01
    worse = ["loss"] * (after["loss"] > limit)
    if "reward" in after and after["reward"] < before["reward"] - 0.05 * abs(before["reward"]):
        worse.append("reward")
    for name in worse:
        change = f"from {before[name]:.3f} to {after[name]:.3f}"
        yield Note(f"{warning} made the validation {name} worse, {change}.", logging.WARNING)


class StageRun:
    def __init__(
        self, job: Assignment, pool: Pool, progress: Progress, checkpointing: bool, is_last: bool
    ) -> None:
        self._job, self._pool, self._progress, self._is_last = job, pool, progress, is_last
        self._index = len(progress.finished)
        self._stage = stage = job.recipe.train.stages[self._index]
        self._doing = f"{stage.tune} {stage.objective}"
        self._inherited = job.setup.inherited_states()
        self._sample, self._is_held_out = pool.sample(self._inherited)
        if not self._is_held_out and any(
            own.patience or own.validate_every for own in job.recipe.train.stages
        ):
            raise InputError(
                "`patience` and `validate_every` need validation records that the model has not trained on. "
                "Raise splits.validation, or give a source a `validation` file."
            )
        self._start = (
            job.folder.weights(progress.finished[-1]).local() if progress.finished else job.setup.parent
        )
        self._model = weights.load(self._start, job.setup.manifest.spec, job.encoder, job.recipe, stage.tune)
        if checkpointing and stage.tune != "head":
            self._model.recompute_activations()
        reward = job.rewards[stage.reward] if stage.objective == "reward" and stage.reward else None
        self._learner = Learner(job.recipe, pool, stage, self._model, reward)
        self._next_save = time.monotonic() + FEWEST_SECONDS_BETWEEN_SAVES

    def train(self) -> Progress:
        """Returns the progress that the next stage starts with."""
        job, stage, progress = self._job, self._stage, self._progress
        if stage.objective == "feedback" and stage.anchor_weight:
            self._learner.anchor(self._steps())
        before = (
            self._look().metrics(stage, self._learner.reward) if self._start and self._is_held_out else {}
        )
        if progress.saved_step:
            states.restore(self._learner.engine, job.folder.state(progress.saved_step))
        job.tell(Reached(next(self._steps()).number - 1, self._doing, {}))

        for step in self._steps():
            metrics = {f"train.{name}": value for name, value in self._learner.take(step, progress).items()}
            progress.steps_run += 1
            progress.has_moved |= metrics["train.gradient_norm"] > 0
            if validates := step.ends_stage or (step.validates and self._is_held_out):
                metrics |= {f"validation.{name}": value for name, value in self._validate(step).items()}
            job.tell(Reached(step.number, self._doing, metrics))
            if step.ends_stage:
                break
            if progress.validations_since_best == stage.patience:
                job.tell(
                    Note(
                        f"Stopping early at step {step.number}: {stage.patience} validations brought no gain."
                    )
                )
                break
            if validates or self._is_time_to_save(step):
                self._save(step.number)

        assert progress.best
        for note in _comments(self._index, before, progress, step):
            job.tell(note)
        self._learner.engine.destroy()
        following = Progress(
            finished=[*progress.finished, progress.best], steps_run=progress.steps_run, last_step=step.number
        )
        self._record(following, step.number)
        return following

    def _steps(self) -> Iterator[Step]:
        """Those still to take."""
        done = self._progress.saved_step or 0
        return (step for step in self._pool.steps() if step.stage_index == self._index and step.number > done)

    def _look(self, records: Sequence[Record] | None = None) -> Validation:
        return Validation(records or self._sample, self._model.renderer, self._learner.passes.logits)

    def _validate(self, step: Step) -> dict[str, float]:
        progress, look = self._progress, self._look()
        metrics = look.metrics(self._stage, self._learner.reward)
        if not all(map(math.isfinite, metrics.values())):
            raise BranchwiseError(
                f"The validation loss is not finite after step {step.number}. Lower the stage's lr."
            )
        is_best = progress.lowest_badness is None or _badness(metrics) < progress.lowest_badness
        progress.validations_since_best = 0 if is_best else progress.validations_since_best + 1
        if is_best:
            progress.lowest_badness = _badness(metrics)
        metrics = metrics if self._is_held_out else {}
        if is_best or self._stage.keep == "last":
            ignoring = self._ignoring_the_state(look) if self._is_last else []
            progress.best = Kept(step=step.number, metrics=metrics, ignoring_the_state=ignoring)
            self._export(progress.best)
        return metrics

    def _ignoring_the_state(self, look: Validation) -> list[str]:
        if self._is_held_out and len(self._sample) < FEWEST_TO_JUDGE:
            look = self._look(self._pool.training_sample(3 * FEWEST_TO_JUDGE))
        return look.ignoring_the_state()

    def _export(self, kept: Kept) -> None:
        job, ends = self._job, [earlier.step for earlier in self._progress.finished] + [kept.step]
        rows, manifest = set[int](), job.setup.manifest.model_copy(deep=True)
        for step in self._pool.steps():
            if step.stage_index < len(ends) and step.number <= ends[step.stage_index]:
                rows.update(step.rows)
                manifest.lineage.steps += 1
        hashes = self._inherited.union(self._pool.state_hashes(rows))
        weights.export(self._model, manifest, hashes, self._start, self._stage.tune, job.folder.weights(kept))

    def _is_time_to_save(self, step: Step) -> bool:
        if every := self._job.recipe.train.checkpoint_every:
            return step.number % every == 0
        return any(from_every_worker(time.monotonic() > self._next_save))

    def _save(self, step: int) -> None:
        started = time.monotonic()
        states.save(self._learner.engine, self._job.folder.state(step))
        self._progress.saved_step = step
        self._record(self._progress, step)
        now = time.monotonic()
        self._next_save = now + max(FEWEST_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * (now - started))

    def _record(self, progress: Progress, step: int) -> None:
        # Recorded steps are never taken again, so a stop would lose any of their metrics still in the queue.
        self._job.tell_and_wait(Reached(step, self._doing, {}))
        dist.barrier()
        if is_lead():
            self._job.folder.record(progress)
        dist.barrier()
