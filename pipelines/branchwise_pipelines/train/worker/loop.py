"""The training loop, as every worker runs it.

`work` runs each stage. `StageRun.train` takes a stage's steps, validates and saves. Each step is
`Learner.take`, in learner.py.
"""

import gc
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import ray
import torch
import torch.distributed as dist

from branchwise.artifacts.backbones import load_config
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.folds import OutOfFold
from branchwise.cluster.resources import require_assigned_gpu
from branchwise.contract.records import Record
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.dataset import SPLITS
from branchwise.model.linear import LinearNetwork
from branchwise.model.network import Network
from branchwise.model.probed import ProbedNetwork
from branchwise.quality.question_fit import MAX_TEMPERATURE
from branchwise.quality.regression import MIN_HELD_OUT
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.training import Stage
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.data.schedule import Step, exact_stages
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Notice, StepReport
from branchwise_pipelines.train.ranks import from_every_worker, is_lead
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.run_folder import KeptWeights, Progress
from branchwise_pipelines.train.worker import planning, weights, zero
from branchwise_pipelines.train.worker.fit import HeadFit
from branchwise_pipelines.train.worker.learner import Learner
from branchwise_pipelines.train.worker.loss import StepLoss
from branchwise_pipelines.train.worker.loss_v1 import StepLossV1
from branchwise_pipelines.train.worker.passes import HeadPasses, Passes
from branchwise_pipelines.train.worker.probe_fit import ProbeFit
from branchwise_pipelines.train.worker.validation import MIN_TO_JUDGE, Validation

# Unless the recipe sets an interval, saving takes about a twentieth of the time at most.
MIN_SECONDS_BETWEEN_SAVES = 30
WORK_PER_SAVE = 20


def work(job: TrainingJob) -> None:
    """Checks that the run fits on this worker, and then trains each stage that is left."""
    require_assigned_gpu()
    nodes = from_every_worker(ray.util.get_node_ip_address())
    level = logging.INFO if len(set(nodes)) > 1 else logging.DEBUG
    job.tell(Notice(f"The workers are on {', '.join(dict.fromkeys(nodes))}.", level))
    exact = exact_stages(job.recipe.train, job.setup.manifest.spec)
    training_records = TrainingRecords(
        job.recipe, job.setup.fetch_dataset(), job.setup.fetch_replayed(), exact
    )
    progress = job.folder.progress()
    training_records.check_serves_every_stage()

    packs = list(planning.largest_packs(job, training_records))
    parent = job.setup.fetch_parent()
    tuned = parent.tuned_backbone() if parent else None
    config = load_config(job.setup.manifest.spec, tuned)
    planning.try_later_phases(job, config)
    checkpointing = planning.plan_memory(job, config, packs)

    try:
        while len(progress.finished) < len(packs):
            is_last = len(progress.finished) == len(packs) - 1
            progress = StageRun(job, training_records, progress, checkpointing, is_last).train()
            gc.collect()  # an engine and its model refer to each other
    except torch.OutOfMemoryError:
        raise BranchwiseError(f"A worker ran out of memory. {planning.SAVE_MEMORY}") from None


class StageRun:
    """One stage of the run on this worker: its steps, its validations and its saved states."""

    def __init__(
        self,
        job: TrainingJob,
        training_records: TrainingRecords,
        progress: Progress,
        checkpointing: bool,
        is_last: bool,
    ) -> None:
        self._job = job
        self._records = training_records
        self._progress = progress
        self._is_last = is_last
        self._index = len(progress.finished)
        stage = job.recipe.train.stages[self._index]
        self._stage = stage
        self._doing = f"{stage.tune} {stage.objective}"
        spec = job.setup.manifest.spec
        self._fits_probes = stage.fits_probes(spec)
        self._inherited = job.setup.inherited_states()
        self._sample, self._is_held_out = training_records.sample(self._inherited)
        if not self._is_held_out and stage.is_solved_exactly(spec):
            self._sample = self._sample[: 3 * MIN_TO_JUDGE]  # they only show that the state is read
        needs_held_out = any(other.patience or other.validate_every for other in job.recipe.train.stages)
        if needs_held_out and not self._is_held_out:
            raise InputError(
                "`patience` and `validate_every` need validation records that the model has not trained on. "
                "Raise splits.validation, or give a source a `validation` file."
            )
        if progress.finished:
            self._start: Checkpoint | None = Checkpoint(job.folder.weights(progress.finished[-1]).download())
        else:
            self._start = job.setup.fetch_parent()
        if self._start and (probes := self._start.manifest().spec.probes):  # an earlier stage may add some
            spec = spec.model_copy(update={"probes": probes})
        self._model = weights.load(self._start, spec, job.tokenizer, job.recipe, stage.tune)
        if checkpointing and stage.tune != "head":
            self._model.recompute_activations()
        reward = None
        if stage.objective == "reward" and stage.reward:
            reward = replace(job.rewards[stage.reward], takes_arrays=stage.reward_arrays)
        loss_class = StepLossV1 if job.setup.began_in_version_1 else StepLoss
        self._learner = start_learner(job.recipe, training_records, stage, self._model, reward, loss_class)
        self._next_save = time.monotonic() + MIN_SECONDS_BETWEEN_SAVES
        self._out_of_fold: OutOfFold | None = None

    def train(self) -> Progress:
        """Takes the stage's steps, and returns the progress that the next stage starts with."""
        job = self._job
        stage = self._stage
        progress = self._progress
        anchors_every_row = stage.objective == "feedback" and stage.anchor_weight > 0
        anchors = {}
        if anchors_every_row or (job.setup.manifest.lineage.anchor and not self._fits_probes):
            job.tell(Notice("Noting the model's present answers, to hold it near them"))
            anchors = {step.number: self._answer(step, anchors_every_row) for step in self._steps()}
        before: dict[str, float] = {}
        if self._start and self._is_held_out and not self._fits_probes:
            before = self._look().metrics(stage, self._learner.reward)
        if progress.saved_step:
            zero.restore_state(self._learner.passes.engine, job.folder.state(progress.saved_step))
        first_step = next(self._steps())
        job.tell(StepReport(first_step.number - 1, self._doing, {}))

        for step in self._steps():
            if step.is_exact:
                taken = self._fit(step)
            else:
                anchored = self._records.anchored(step.rows)
                taken = self._learner.take(step, progress, anchors.pop(step.number, {}), anchored)
            metrics = {f"train.{name}": value for name, value in taken.items()}
            progress.steps_run += 1
            if step.is_exact or metrics["train.gradient_norm"] > 0:
                progress.has_moved = True
            validates = step.ends_stage or (step.validates and self._is_held_out)
            if validates:
                metrics |= {f"validation.{name}": value for name, value in self._validate(step).items()}
            job.tell(StepReport(step.number, self._doing, metrics))
            if step.ends_stage:
                break
            if progress.validations_since_best == stage.patience:
                reason = f"{stage.patience} validations brought no gain"
                job.tell(Notice(f"Stopping early at step {step.number}: {reason}."))
                break
            if validates or self._is_time_to_save(step):
                self._save(step.number)

        assert progress.best
        for notice in _comments(self._index, before, progress, step):
            job.tell(notice)
        self._learner.passes.engine.destroy()
        following = Progress(
            finished=[*progress.finished, progress.best], steps_run=progress.steps_run, last_step=step.number
        )
        self._record(following, step.number)
        return following

    def _answer(self, step: Step, every_row: bool) -> dict[int, torch.Tensor]:
        """Returns the model's present logits, which take far less memory than a frozen copy of it."""
        anchored = self._records.anchored(step.rows)
        rows = [row for row in step.rows if every_row or row in anchored]
        logits = self._learner.passes.logits(self._learner.make_examples(replace(step, rows=rows)))
        return dict(zip(rows, logits, strict=True))

    def _fit(self, step: Step) -> dict[str, float]:
        """Solves the stage exactly. Its folds' answers stand in for any split that is empty."""
        job, model, passes = self._job, self._model, self._learner.passes
        trained = self._start.trained_states() if self._start else None
        fit: HeadFit | ProbeFit
        if isinstance(model, ProbedNetwork):
            fit = ProbeFit(model, passes, self._records, job)
            metrics = fit.take(step, trained or set())
        else:
            assert isinstance(model, LinearNetwork)
            blends = bool(model.spec.blend) and self._index == job.recipe.train.find_blend_stage()
            fit = HeadFit(model, passes, self._records, job, blends)
            validation, is_held_out = (
                self._records.sample(self._inherited, MIN_HELD_OUT) if self._start else ([], False)
            )
            metrics = fit.take(step, trained, validation if is_held_out else [])
        counts = job.setup.fetch_dataset().manifest().counts
        if job.recipe.can_cross_validate(self._model.spec) and not all(counts[split] for split in SPLITS):
            self._out_of_fold = OutOfFold.collect(fit.held_out_predictions())
        return metrics

    def _steps(self) -> Iterator[Step]:
        """Returns the stage's steps that are still to take."""
        done = self._progress.saved_step or 0
        return (
            step for step in self._records.steps() if step.stage_index == self._index and step.number > done
        )

    def _look(self, records: Sequence[Record] | None = None) -> Validation:
        return Validation(records or self._sample, self._model.renderer, self._learner.passes.logits)

    def _validate(self, step: Step) -> dict[str, float]:
        """Keeps the weights if they are the ones to hand on, and returns their held-out metrics."""
        progress = self._progress
        if self._fits_probes:  # its folds have judged it, and a large model's every pass takes long
            progress.best = KeptWeights(step=step.number, metrics={})
            self._export(progress.best)
            return {}
        look = self._look()
        metrics = look.metrics(self._stage, self._learner.reward)
        if not all(map(math.isfinite, metrics.values())):
            raise BranchwiseError(
                f"The validation loss is not finite after step {step.number}. Lower the stage's lr."
            )
        is_best = progress.lowest_badness is None or _badness(metrics) < progress.lowest_badness
        if is_best:
            progress.validations_since_best = 0
            progress.lowest_badness = _badness(metrics)
        else:
            progress.validations_since_best += 1
        if not self._is_held_out:
            metrics = {}
        if is_best or self._stage.keep == "last":
            ignoring = self._ignoring_the_state(look) if self._is_last else []
            progress.best = KeptWeights(step=step.number, metrics=metrics, ignoring_the_state=ignoring)
            self._export(progress.best)
        return metrics

    def _ignoring_the_state(self, look: Validation) -> list[str]:
        if self._is_held_out and len(self._sample) < MIN_TO_JUDGE:
            look = self._look(self._records.training_sample(3 * MIN_TO_JUDGE))
        return look.ignoring_the_state()

    def _export(self, kept: KeptWeights) -> None:
        job = self._job
        ends = [earlier.step for earlier in self._progress.finished] + [kept.step]
        rows: set[int] = set()
        manifest = job.setup.manifest.model_copy(deep=True)
        manifest.spec.probes = self._model.spec.probes
        for step in self._records.steps():
            if step.stage_index < len(ends) and step.number <= ends[step.stage_index]:
                rows.update(self._records.times_drawn(step))
                manifest.lineage.steps += 1
        hashes = self._inherited.union(self._records.state_hashes(rows))
        weights.export(
            self._model,
            manifest,
            hashes,
            self._start,
            self._stage.tune,
            job.folder.weights(kept),
            self._out_of_fold,
        )

    def _is_time_to_save(self, step: Step) -> bool:
        if every := self._job.recipe.train.checkpoint_every:
            return step.number % every == 0
        return any(from_every_worker(time.monotonic() > self._next_save))

    def _save(self, step: int) -> None:
        started = time.monotonic()
        zero.save_state(self._learner.passes.engine, self._job.folder.state(step))
        self._progress.saved_step = step
        self._record(self._progress, step)
        now = time.monotonic()
        self._next_save = now + max(MIN_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * (now - started))

    def _record(self, progress: Progress, step: int) -> None:
        # Recorded steps are never taken again, so a stop would lose any of their metrics still in the queue.
        self._job.tell_and_wait(StepReport(step, self._doing, {}))
        dist.barrier()
        if is_lead():
            self._job.folder.record(progress)
        dist.barrier()


def _badness(metrics: dict[str, float]) -> float:
    return -metrics["reward"] if "reward" in metrics else metrics["loss"]


def _comments(index: int, before: dict[str, float], progress: Progress, last: Step) -> Iterator[Notice]:
    """Yields notices on a stage that has ended. `before` has the metrics of the weights it started from."""
    assert progress.best
    after = progress.best.metrics
    warning = f"Warning: train.stages.{index}"
    if progress.best.step != last.number:
        yield Notice(f"Keeping the weights of step {progress.best.step}, which did best on validation.")
    if not progress.has_moved:
        yield Notice(
            f"{warning} learned nothing: no draw or action did better than another.", logging.WARNING
        )
    if not before:
        return
    # A reward sharpens the probabilities, which is no harm while a temperature can undo it.
    limit = before["loss"] * (MAX_TEMPERATURE if "reward" in after else 1.1) + 0.01
    is_worse = {
        "loss": after["loss"] > limit,
        "reward": "reward" in after and after["reward"] < before["reward"] - 0.05 * abs(before["reward"]),
    }
    for name in filter(is_worse.get, is_worse):
        change = f"from {before[name]:.3f} to {after[name]:.3f}"
        yield Notice(f"{warning} made the validation {name} worse, {change}.", logging.WARNING)


def start_learner(
    recipe: Recipe,
    records: TrainingRecords,
    stage: Stage,
    model: Network,
    reward: Reward | None,
    loss_class: type[StepLoss] = StepLoss,
) -> Learner:
    """Returns a learner whose weights DeepSpeed updates."""
    is_exact = stage.is_solved_exactly(model.spec)
    engine = zero.start_engine(model, recipe.train, is_exact)
    engine.train()
    # An exact fit changes the blend, whose logits are among the features that HeadPasses would keep.
    keeps_features = stage.tune == "head" and not is_exact
    passes = (HeadPasses if keeps_features else Passes)(engine, model, recipe.train.pack_tokens)
    update = partial(zero.update, engine, recipe.train)
    make_examples = partial(records.examples, renderer=model.renderer)
    return Learner(make_examples, records.place, passes, update, recipe.seed, reward, loss_class)
