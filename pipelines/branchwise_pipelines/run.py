"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import ray

from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.ref import CHAMPION
from branchwise.cluster import session
from branchwise.cluster.resources import Capacity
from branchwise.cluster.sharing import require_shared, require_tracking_server
from branchwise.contract.records import SourcedRecords
from branchwise.decision.guard import Guard
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.dataset import Split
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.baseline import frozen_baseline
from branchwise.lifecycle.calibrate import calibrated, warn_if_doubtful
from branchwise.lifecycle.escalate import with_cut
from branchwise.lifecycle.evaluate import evaluation_of, with_baseline
from branchwise.lifecycle.judge import Champion, champion_of, judge
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promote import promote
from branchwise.lifecycle.records import as_lines, labelled_only, unseen
from branchwise.lifecycle.report.page import Report
from branchwise.lifecycle.results.evaluation import Evaluation
from branchwise.lifecycle.results.versions import Verdict
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.loading.topics import MAX_RECORDS, held_out_vectors, known_vectors
from branchwise.quality import topics, truth
from branchwise.quality.predictions import Prediction
from branchwise.registry.aliases import Aliases, check_names
from branchwise.registry.runs import Run
from branchwise.registry.versions import REPORT, VALIDATION, Registry, Version
from branchwise.storage import marks
from branchwise.storage.home import link_tree
from branchwise.storage.location import STORAGE_VARIABLE, Location, storage
from branchwise.storage.lock import LockCheck
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train import RunResult, TrainResult
from branchwise_pipelines.train.driver.guard import MAX_TRAINED
from branchwise_pipelines.train.driver.launch import rewards_of, train
from branchwise_pipelines.train.driver.setup import check_unchanged, set_up
from branchwise_pipelines.train.run_folder import RunFolder, Setup

HELD_OUT: tuple[Split, ...] = ("calibration", "validation", "test")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunEvaluation:
    """What follows training: the calibrated model, the held-out metrics, the verdict and its evidence."""

    manifest: Manifest
    guard: Guard | None
    evaluations: dict[Split, Evaluation]
    checks: dict[str, Any]
    verdict: Verdict
    report: Report
    validation_lines: str


def train_recipe(recipe: Recipe, resume: str | None = None, name: str | None = None) -> TrainResult:
    """Ingests and trains, and stops at the uncalibrated checkpoint."""
    with _running(recipe, resume, name) as (folder, run, check_lock):
        checkpoint = train(recipe, folder, run, check_lock, will_evaluate=False)
    progress = folder.progress()
    kept = progress.finished[-1]
    return TrainResult(
        checkpoint=str(checkpoint),
        dataset=folder.setup().dataset,
        run_id=run.id,
        steps=progress.steps_run,
        kept_step=kept.step,
        **{f"validation_{metric}": value for metric, value in kept.metrics.items()},
    )


def run_recipe(
    recipe: Recipe, resume: str | None = None, name: str | None = None, champion_anyway: str | None = None
) -> RunResult:
    """Trains, calibrates, evaluates and registers a model, and promotes it if the recipe says so.

    `champion_anyway` is a reason to make the new version the champion, whatever the policy says.
    """
    alias = recipe.promote_to or CHAMPION
    check_names(alias, None)
    with _running(recipe, resume, name, _check_held_out) as (folder, run, check_lock):
        checkpoint = train(recipe, folder, run, check_lock, will_evaluate=True)
        dataset = Dataset(Location(folder.setup().dataset))
        replayed = [Dataset(Location(location)) for location in folder.setup().replayed]

        logger.info("Calibrating and evaluating")
        try:
            registry = Registry()
            champion = champion_of(registry, recipe.name, alias)
            capacity = Capacity.of_cluster("training")
            finished: RunEvaluation = capacity.run(
                calibrate_and_judge, checkpoint, dataset, replayed, champion, recipe.baseline
            )
            check_lock()
            warn_if_doubtful(finished.manifest.temperatures)
            checkpoint = _with_calibration(checkpoint, finished)
            known = registry.versions() if resume or name else []
            version = next((version for version in known if version.run_id == run.id), None)
            if not version:
                logger.info("Registering")
                version = _register(registry, checkpoint.download(), run, folder, finished)
        except (BranchwiseError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"{session.unwrapped_error(error) or error}\n"
                f"The model is safe in {checkpoint}. To register it, add --resume {run.id}"
            ) from None

    page = storage() / "reports" / f"{version.name}-{version.version}.html"
    page.write_bytes(finished.report.named(version.label).html().encode())
    verdict = finished.verdict
    if verdict.agreement_with:
        logger.warning("Warning: %s", verdict.notes[0])
    test_results = finished.evaluations["test"].model_dump(exclude_unset=True)
    test_results["model"] = version.uri
    result = RunResult(
        **test_results,
        checkpoint=str(checkpoint),
        dataset=str(dataset),
        run_id=run.id,
        report=str(page),
        failed_rules=verdict.failed_rules,
        checks=finished.checks,
    )
    if recipe.promote_to:
        result.promoted = verdict.passed
        if verdict.passed:
            _promote_once(registry, version, verdict, alias)
    if champion_anyway:
        holder = Aliases(registry, version.name).holders.get(CHAMPION)
        promote(version, verdict, CHAMPION, holder, champion_anyway, force=True)
    return result


@contextmanager
def _running(
    recipe: Recipe, resume: str | None, name: str | None, check: Callable[[Recipe, Setup], None] | None = None
) -> Iterator[tuple[RunFolder, Run, LockCheck]]:
    """Holds a new run open, or the one to resume. `check` sees its data set before any training."""
    rewards_of(recipe)  # a faulty file is reported before the run begins
    require_shared(storage(), STORAGE_VARIABLE)
    require_tracking_server()
    registry = Registry()
    if resume is None and name:
        resume = RunFolder.id_of(name)
        if resume:
            logger.info("There is a run named %s. It goes on, with the data that it began with.", name)
    # The lease lasts until the run's own folder is locked, and names all that it needs.
    with ExitStack() as stack:
        with marks.leased(recipe.name, f"{resume} {recipe.model_dump_json()}"):
            folder = RunFolder.find(resume) if resume is not None else None
            if folder:
                setup = folder.setup()
                check_unchanged(recipe, setup)
            else:
                setup, tokenizer = set_up(recipe)
            if check:
                check(recipe.for_model(setup.manifest.spec), setup)
            if folder:
                check_lock = stack.enter_context(folder.locked())
            run = stack.enter_context(registry.run(recipe.name, resume, _about(setup, name)))
            logger.info("MLflow run: %s", registry.link_to(run) or run.id)
            marks.add(run.id, marks.registry_mark())
            marks.add_to_named(setup.model_dump_json(), run.id)
            if not folder:
                run.log_settings(setup.recipe | {"workers": setup.workers})
                run.log_dataset(recipe.name, setup.dataset, Dataset.at(setup.dataset).manifest())
                setup.manifest.lineage.run_id = run.id
                folder = RunFolder.create(run.id, setup, tokenizer, name)
                check_lock = stack.enter_context(folder.locked())
        try:
            yield folder, run, check_lock
        except KeyboardInterrupt:
            logger.warning("To go on from the last checkpoint, add --resume %s", run.id)
            raise


def _about(setup: Setup, name: str | None) -> str:
    """Returns what tells the run from the model's others, for its name in MLflow."""
    recipe = Recipe.model_validate(setup.recipe)
    start = Location(setup.manifest.lineage.parent or setup.manifest.spec.backbone.name).name
    if str(setup.manifest.lineage.parent).startswith("models:/"):
        start = str(setup.manifest.lineage.parent).removeprefix("models:/")
    stages = [
        "head" if stage.is_solved_exactly(setup.manifest.spec) else f"{stage.tune} at lr {stage.lr:g}"
        for stage in recipe.train.stages
    ]
    return ", ".join(filter(None, [name, f"trained from {start}", *stages]))


def _check_held_out(recipe: Recipe, setup: Setup) -> None:
    dataset = setup.fetch_dataset()
    counts = dataset.manifest().counts
    seen = setup.inherited_states()
    if escalation := setup.manifest.escalation:
        seen |= fetch_model(escalation.to).trained_states()
    for split in ("calibration", "test"):
        if split == "calibration" and not counts[split] and recipe.can_cross_validate(setup.manifest.spec):
            logger.info("There is no calibration split, so cross-validation will give the temperature.")
            continue
        if not counts[split]:
            raise InputError(
                f"The {split} split is empty ({sum(counts.values())} records in all). "
                f"Add rows, raise splits.{split}, or give a source a `{split}` file."
            )
        usable = len(held_out(dataset, split, seen))
        why = "have only feedback, or were trained on already"
        if not usable:
            raise InputError(
                f"All the {split} records {why}. Give a source a `{split}` file of new, labelled rows, "
                "or use `branchwise train`."
            )
        if left_out := counts[split] - usable:
            logger.warning("Warning: %d %s records %s, and are left out.", left_out, split, why)


def held_out(dataset: Dataset, split: Split, seen: set[int]) -> SourcedRecords:
    """Returns the split's labelled records, without the states that the model, or its parent, has seen."""
    return unseen(labelled_only(dataset.records(split))[0], seen)


def calibrate_and_judge(
    checkpoint: Location,
    dataset: Dataset,
    replayed: Sequence[Dataset],
    champion: Champion | None,
    baseline: str | None,
) -> RunEvaluation:
    """Calibrates the checkpoint, evaluates it and judges it. It runs on a node that may load the model."""
    model = fetch_model(checkpoint)
    dataset = dataset.download()
    if champion:
        champion = champion.fetched_here()
    predictor = LocalPredictor()
    seen = model.states_known_to_either()
    records = {split: held_out(dataset, split, seen) for split in HELD_OUT}
    predictions = {}
    for split in HELD_OUT:
        if records[split]:
            logger.info("Answering the %s %s records", f"{len(records[split]):,}", split)
        predictions[split] = predictor.predict_alone(model, records[split])

    model = _with_topics(
        model, [dataset, *replayed], predictions["calibration"] or predictions["validation"], predictor
    )
    if predictions["calibration"]:
        model = calibrated(model, predictions["calibration"])
        model = with_cut(model, predictions["calibration"], predictor)
    elif not model.manifest.calibration:
        raise InputError("No training record has a label to calibrate on. Raise splits.calibration.")
    predictions = {split: predictor.escalated(model, own) for split, own in predictions.items()}
    judgement = judge(
        model, records["validation"], load_policy(), champion, predictor, predictions["validation"]
    )
    evaluations = {
        split: evaluation_of(model, predictions[split]) for split in HELD_OUT[:2] if predictions[split]
    }
    frozen = None
    if baseline:
        training = dataset.sample("train", MAX_TRAINED)
        tested = truth.to_judge_on(predictions["test"], enough=1)
        frozen = frozen_baseline(baseline, model.manifest.spec.questions or [], training, tested)
    evaluations["test"] = with_baseline(model, predictions["test"], predictor)
    if frozen:
        evaluations["test"].frozen_encoder = frozen
    judged_on = "the validation split, under the default policy"
    report = Report.of(judgement, predictions["test"], "the test split", judged_on, evaluations["test"])
    lines = as_lines(records["validation"])
    return RunEvaluation(
        model.manifest, model.guard, evaluations, judgement.checks, judgement.verdict, report, lines
    )


def _with_topics(
    model: ResolvedModel, datasets: Sequence[Dataset], held_out: list[Prediction], predictor: LocalPredictor
) -> ResolvedModel:
    settings = model.manifest.topics
    if not (settings and model.guard) or settings.limit is not None:  # a resumed run has fitted them
        return model
    samples = [dataset.download().sample("train", MAX_RECORDS) for dataset in datasets]
    in_turn = filter(None, chain.from_iterable(zip_longest(*samples)))
    known = known_vectors(predictor.state_encoder(model), in_turn, settings)
    return model.with_guard(topics.fitted(model.guard, known, held_out_vectors(held_out, settings)))


def _with_calibration(checkpoint: Location, finished: RunEvaluation) -> Location:
    """Returns the calibrated checkpoint. A store cannot change a folder in one step, so it gets a sibling."""
    folder = checkpoint.download()
    fitted = {name: getattr(finished.manifest, name) for name in ("calibration", "profile", "escalation")}
    manifest = Manifest.read(folder).model_copy(update=fitted)
    if checkpoint.is_path:
        write_revision(folder, manifest, finished.guard)
        return checkpoint
    sibling = checkpoint.parent / f"{checkpoint.name}-calibrated"
    if not sibling.is_whole():
        with sibling.written() as scratch:
            link_tree(folder, scratch)
            write_revision(scratch, manifest, finished.guard)
    return sibling


def _register(
    registry: Registry, checkpoint: Path, run: Run, folder: RunFolder, finished: RunEvaluation
) -> Version:
    metrics = {
        name: value
        for split, evaluation in finished.evaluations.items()
        for name, value in evaluation.headline(split).items()
    }
    # After the last step, so that `validation.accuracy` ends its curve and does not begin it.
    run.log_metrics(
        {"temperature": finished.manifest.temperatures.temperature, **metrics},
        folder.progress().last_step + 1,
    )
    document = {str(split): evaluation.dump() for split, evaluation in finished.evaluations.items()}
    run.log_document(document | {"checks": finished.checks}, "evaluation.json")
    evidence = {REPORT: finished.report.html(), VALIDATION: finished.validation_lines}
    version = registry.register(checkpoint, run, metrics, evidence)
    run.log_text(finished.report.named(version.label).html(), REPORT)  # only now has it a number
    registry.note_verdict(version, finished.verdict.passed)
    return version


def _promote_once(registry: Registry, version: Version, verdict: Verdict, alias: str) -> None:
    """Promotes, unless it has before: a repeated run must not undo a rollback or a later promotion."""
    if any(move.version == version.version for move in Aliases(registry, version.name).history(alias)):
        logger.info("%s has been the %s before, so the alias stays where it is.", version.uri, alias)
        return
    previous = registry.resolve(verdict.champion).version if verdict.champion else None
    try:
        promote(version, verdict, alias, previous, "Its recipe says so, and the default policy passed it.")
    except BranchwiseError as error:
        raise BranchwiseError(
            f"{error}\n{version.uri} is registered. To judge it again: "
            f"branchwise models promote {version.uri} --alias {alias}"
        ) from None
    replaced = f", in place of {verdict.champion}" if previous not in (None, version.version) else ""
    logger.info("The gate passed %s. It is now the %s%s.", version.uri, alias, replaced)
