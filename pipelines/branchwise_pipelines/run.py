"""A recipe from end to end: ingest, train, calibrate, evaluate, register. Each needs a connection to Ray."""

import logging
from pathlib import Path
from typing import Any

import ray

from branchwise import assessment, evaluation, runtime
from branchwise.datasets import Split
from branchwise.errors import InputError
from branchwise.locate import locate
from branchwise.model.manifest import Calibration, Manifest
from branchwise.registry import Registry
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.job import train

HELD_OUT: tuple[Split, ...] = ("calibration", "validation", "test")

logger = logging.getLogger(__name__)


def train_recipe(recipe: Recipe) -> dict[str, Any]:
    dataset, _ = ingest(recipe)
    with Registry().run(recipe.name) as run:
        checkpoint = train(recipe, dataset, run)
    steps = Manifest.read(checkpoint).lineage.steps
    return {"checkpoint": str(checkpoint), "dataset": str(dataset), "run_id": run.id, "steps": steps}


def _assess(checkpoint: Path, dataset: Path, splits: list[Split]) -> tuple[Calibration, dict[str, Any]]:
    engine = locate(checkpoint).engine()
    predictions = {
        split: assessment.predict(engine, assessment.load_records(dataset, split)) for split in splits
    }
    calibration = assessment.fit(predictions["calibration"])
    return calibration, {
        split: evaluation.evaluate(rows, calibration.temperature) for split, rows in predictions.items()
    }


def run_recipe(recipe: Recipe) -> dict[str, Any]:
    dataset, data = ingest(recipe)
    for needed in ("calibration", "test"):
        if not data.counts[needed]:
            raise InputError(
                f"The {needed} split is empty ({sum(data.counts.values())} records in all). "
                f"Add rows, raise splits.{needed}, or give a source a `{needed}` file."
            )
    registry = Registry()
    with registry.run(recipe.name) as run:
        checkpoint = train(recipe, dataset, run)

        splits = [split for split in HELD_OUT if data.counts[split]]
        logger.info("Calibrating and evaluating on %d records", sum(data.counts[split] for split in splits))
        # A task, because on a cluster the driver is on a head node that must load no model.
        resources = {
            "num_cpus": runtime.num_cores() if runtime.is_embedded() else 1,
            "num_gpus": min(1, runtime.num_gpus()),
        }
        calibration, reports = ray.get(
            ray.remote(_assess).options(**resources).remote(checkpoint, dataset, splits)
        )
        assessment.warn_if_doubtful(calibration)
        Manifest.read(checkpoint).model_copy(update={"calibration": calibration}).write(checkpoint)

        metrics = {
            f"{split}.{name}": reports[split][name] for split in splits for name in assessment.HEADLINE
        }
        run.log_metrics({"temperature": calibration.temperature, **metrics})
        run.log_document(reports, "evaluation.json")
        version = registry.register(checkpoint, run, metrics)
    return {
        "model": version.uri,
        "checkpoint": str(checkpoint),
        "dataset": str(dataset),
        "run_id": run.id,
        "temperature": calibration.temperature,
        **reports["test"],
    }
