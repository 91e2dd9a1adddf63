"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from branchwise.artifacts.ref import CHAMPION
from branchwise.cluster import session
from branchwise.cluster.resources import Capacity
from branchwise.errors import BranchwiseError
from branchwise.formats.manifest import Escalation, LogPosition
from branchwise.formats.takeover import Takeover, TrafficCase
from branchwise.lifecycle.encoded import KnownVectors
from branchwise.lifecycle.finish import RunEvaluation, fit_and_judge, register
from branchwise.lifecycle.fit import warn_if_doubtful
from branchwise.lifecycle.judge import Champion, find_champion
from branchwise.lifecycle.policy import Policy
from branchwise.lifecycle.promote import promote, promote_once
from branchwise.lifecycle.results.versions import Verdict
from branchwise.registry.aliases import Aliases, check_names
from branchwise.registry.versions import Registry, Version
from branchwise.storage.location import Location, storage
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train import RunResult, TrainResult
from branchwise_pipelines.train.driver.draft import Draft
from branchwise_pipelines.train.driver.launch import train
from branchwise_pipelines.train.driver.setup import open_run
from branchwise_pipelines.train.run_folder import Setup

logger = logging.getLogger(__name__)


def train_recipe(recipe: Recipe, resume: str | None = None, name: str | None = None) -> TrainResult:
    """Ingests and trains, and stops at the uncalibrated checkpoint."""
    with open_run(recipe, resume, name, will_evaluate=False) as (folder, run, check_lock):
        draft, _ = train(recipe, folder, run, check_lock, will_evaluate=False)
        checkpoint = draft.publish()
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


class Finished(NamedTuple):
    """A run whose version is registered."""

    result: RunResult
    version: Version
    verdict: Verdict


@dataclass(frozen=True)
class Terms:
    """What `retrain` adds to a recipe."""

    policy: Policy | None = None
    read: LogPosition | None = None
    takeover: Takeover | None = None
    """Set only for a student, as are the fields below."""
    teacher: Escalation | None = None
    traffic: Sequence[TrafficCase] = ()
    speed_up: Callable[[Draft, Setup, KnownVectors, Location], Draft] | None = None
    """Returns a faster draft, and writes the files that it adds to the given folder."""


def run_recipe(
    recipe: Recipe, resume: str | None = None, name: str | None = None, champion_anyway: str | None = None
) -> RunResult:
    """Trains, calibrates, evaluates and registers a model, and promotes it if the recipe says so.

    `champion_anyway` is a reason to make the new version the champion, whatever the policy says.
    """
    result, version, verdict = register_recipe(recipe, resume, name, Terms())
    registry = Registry()
    if recipe.promote_to:
        result.promoted = verdict.passed
        if verdict.passed:
            reason = "Its recipe says so, and the default policy passed it."
            promote_once(registry, version, verdict, recipe.promote_to, reason)
    if champion_anyway:
        holder = Aliases(registry, version.name).holders.get(CHAMPION)
        promote(version, verdict, CHAMPION, holder, champion_anyway, force=True)
    return result


def register_recipe(recipe: Recipe, resume: str | None, name: str | None, terms: Terms) -> Finished:
    """Trains, calibrates, judges and registers a model. No alias moves."""
    alias = recipe.promote_to or CHAMPION
    check_names(alias, None)
    with open_run(recipe, resume, name, will_evaluate=True) as (folder, run, check_lock):
        draft, vectors = train(recipe, folder, run, check_lock, will_evaluate=True)
        logger.info("Calibrating and evaluating")
        try:
            registry = Registry()
            champion = find_champion(registry, recipe.name, alias)
            capacity = Capacity.of_cluster("training")
            if terms.speed_up and not draft.out.is_whole():
                draft = capacity.run(terms.speed_up, draft, folder.setup(), vectors, folder.root / "faster")
            finished: RunEvaluation = capacity.run(
                _finish, draft, folder.setup(), champion, recipe.baseline, vectors, terms
            )
            check_lock()
            warn_if_doubtful(finished.model.manifest.temperatures)
            checkpoint = draft.publish(finished.model)
            known = registry.versions() if resume or name else []
            version = next((version for version in known if version.run_id == run.id), None)
            if not version:
                logger.info("Registering")
                version = register(
                    registry, checkpoint.download(), run, folder.progress().last_step, finished
                )
        except (BranchwiseError, ray.exceptions.RayError) as error:
            raise BranchwiseError(
                f"{session.unwrapped_error(error) or error}\n"
                f"The trained weights are safe. To finish the run, add --resume {run.id}"
            ) from None

    page = storage() / "reports" / f"{version.name}-{version.version}.html"
    page.write_bytes(finished.report.html(version.label).encode())
    verdict = finished.verdict
    if verdict.agreement_with:
        logger.warning("Warning: %s", verdict.notes[0])
    test_results = finished.evaluations["test"].model_dump(exclude_unset=True)
    test_results["model"] = version.uri
    result = RunResult(
        **test_results,
        checkpoint=str(checkpoint),
        dataset=folder.setup().dataset,
        run_id=run.id,
        report=str(page),
        failed_rules=[rule.replace(verdict.model, version.uri) for rule in verdict.failed_rules],
        checks=finished.checks,
    )
    return Finished(result, version, verdict)


def _finish(
    draft: Draft,
    setup: Setup,
    champion: Champion | None,
    baseline: str | None,
    vectors: KnownVectors,
    terms: Terms,
) -> RunEvaluation:
    """Runs on a node that may load the model."""
    replayed = list(setup.fetch_replayed())
    datasets = [setup.fetch_dataset(), *replayed]
    training = Recipe.model_validate(setup.recipe).train
    keeps_others = training.keeps_other_questions(setup.manifest.spec, reads_their_rows=bool(replayed))
    parent = setup.fetch_parent() if keeps_others else None
    inherited = parent.manifest().calibration if parent else None
    with draft.opened() as model:
        if terms.read and not model.manifest.lineage.read:  # a repeated run keeps what it stored
            model = model.with_manifest(
                lineage=model.manifest.lineage.model_copy(update={"read": terms.read})
            )
            if terms.takeover:
                model = model.with_manifest(takeover=terms.takeover, escalation=terms.teacher)
        return fit_and_judge(
            model, datasets, champion, baseline, vectors, inherited, terms.policy, terms.traffic
        )
