"""Changing what a model stores beside its weights: its temperatures, its profile and its costs.

A folder on disk is updated in place. A registered version gets a successor, and anything else a new folder.
"""

import logging
import math
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from branchwise import assessment, calibration, checksums
from branchwise.assessment import Assessor, Data, MappedRows
from branchwise.contract.costs import Costs
from branchwise.errors import InputError
from branchwise.evaluation import thresholds
from branchwise.evaluation.error_rate import cuts_for
from branchwise.evaluation.prediction import Placed
from branchwise.guard import Guard
from branchwise.home import home
from branchwise.locate import Located, locate
from branchwise.model import checkpoint
from branchwise.model.manifest import Calibration, Manifest
from branchwise.registry import validation_records
from branchwise.scratch import scratch_folder
from branchwise.settings import Versioned, read_settings
from branchwise.storage import is_uri, storage

FEW_QUESTIONS = 100
_AT_A_BOUND = {
    calibration.LOWEST_TEMPERATURE: "these records show too few mistakes to tell how sure the model should "
    "be. Calibrate on more, or on harder ones.",
    calibration.HIGHEST_TEMPERATURE: "on these records the model's confidence says little about whether it "
    "is right. Check their labels, or train it on more like them.",
}

logger = logging.getLogger(__name__)


class CostsFile(Versioned):
    costs: dict[str, Costs | None] = Field(min_length=1)


def warn_if_doubtful(fitted: Calibration) -> None:
    if fitted.questions < FEW_QUESTIONS:
        logger.warning(
            "Warning: the temperature rests on only %d questions. Use %d or more before trusting it.",
            fitted.questions,
            FEW_QUESTIONS,
        )
    for bound, why in _AT_A_BOUND.items():
        if math.isclose(fitted.temperature, bound, rel_tol=1e-4):
            logger.warning("Warning: the temperature stopped at its bound, %.2f: %s", bound, why)


def _held_out(model: Located, data: Data) -> Placed:
    records = assessment.load_records(data, "calibration")
    repeats = assessment.trained_on(model, records)
    if isinstance(data, MappedRows) and 0 < len(repeats) < len(records):
        logger.info(
            "The model trained on %d of these %d rows, which are left out.", len(repeats), len(records)
        )
        return assessment.unseen(records, model.trained_states())
    if repeats:
        raise InputError(
            f"The model or an ancestor trained on {len(repeats):,} of these {len(records):,} states (first: "
            f"{repeats[0]}), so it is overconfident on them. Use held-out records."
        )
    return records


def _stored_records(model: Located) -> Placed:
    records: Placed = []
    if model.is_registered:
        from branchwise.registry.versions import Registry

        records = validation_records.of_version(Registry(), model.uri)
    if not records:
        raise InputError(f"{model.uri} holds no validation records. Give DATA.")
    return records


def calibrate(model: str, data: Data) -> dict[str, Any]:
    records = _held_out(found := locate(model), data)
    predictions, plain = Assessor().predict(found, records), [record for _, record in records]
    warn_if_doubtful(fitted := calibration.fit(predictions))
    guard = found.guard.widened(plain) if found.guard else Guard.fit(plain, [])
    manifest = found.manifest.model_copy(update={"calibration": fitted, "profile": guard.profile})
    result = assessment.results(replace(found, manifest=manifest, found_at=None), predictions)
    metrics = {f"calibration.{name}": result[name] for name in assessment.HEADLINE}
    return result | {"model": _store(found, manifest, guard, metrics, records)}


def set_costs(
    model: str,
    data: Data | None,
    costs: Path | None,
    is_dry_run: bool = False,
    error_rate: float | None = None,
) -> dict[str, Any]:
    """`error_rate` gives costs to each question that the file does not name."""
    given = read_settings(CostsFile, costs).costs if costs else {}
    found = locate(model)
    if not found.manifest.calibration:
        raise InputError(
            f"{found.uri} is not calibrated, so its costs would mislead. Run `branchwise calibrate`."
        )
    records = _stored_records(found) if data is None else _held_out(found, data)
    plain = [record for _, record in records]
    policies = thresholds.bind(given, plain, found.manifest.policies)
    predictions, result = Assessor().predict(found, records), dict[str, Any]()
    if error_rate is not None:
        others = [prediction for prediction in predictions if prediction.question_id not in given]
        cuts = cuts_for(error_rate, others, found.manifest.temperatures)
        if not (cuts or given):
            raise InputError("These records have no question that can be given a threshold.")
        policies = thresholds.bind({cut.question: cut.costs for cut in cuts}, plain, policies)
        result["thresholds"] = [asdict(cut) for cut in cuts]
    manifest = found.manifest.model_copy(update={"policies": policies})
    result["costs"] = thresholds.sweep(predictions, manifest)
    return {"model": found.uri if is_dry_run else _store(found, manifest, found.guard, {}), **result}


def _store(
    found: Located,
    manifest: Manifest,
    guard: Guard | None,
    metrics: Mapping[str, float],
    fitted_on: Placed = (),
) -> str:
    def write(folder: Path) -> None:
        if guard:
            guard.save_ngrams(folder)
        (folder / checksums.FILE).unlink(missing_ok=True)  # from a registry, and about to be stale
        manifest.write(folder)

    if found.folder is None or is_uri(found.uri):
        name = re.sub(r"[^\w-]", "_", manifest.name)  # anyone may have written the manifest
        place = storage() / "checkpoints" / f"{name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        with place.written() as scratch:
            if found.folder:
                shutil.copytree(found.folder, scratch, dirs_exist_ok=True)
            else:
                checkpoint.save(found.load(), manifest, [], scratch)
            write(scratch)
        return str(place)
    if not found.is_registered:
        write(found.folder)
        return found.uri

    from branchwise.registry.versions import VALIDATION, Registry

    registry, manifest.lineage = Registry(), manifest.lineage.model_copy(update={"parent": found.uri})
    parent = registry.resolve(found.uri)
    # Of the parent's figures, only accuracy and the counts outlive a new temperature.
    kept = {
        name: value
        for name, value in parent.metrics.items()
        if not metrics or name.endswith((".accuracy", ".questions"))
    }
    stored = validation_records.of_version(registry, found.uri)
    fair = assessment.unseen(stored, {record.state_hash() for _, record in fitted_on})
    if len(fair) < len(stored):
        logger.warning(
            "Warning: %d of these are validation records, which the gate will no longer use.",
            len(stored) - len(fair),
        )
    evidence = {VALIDATION: validation_records.as_lines(fair)}
    with scratch_folder(home()) as copy, registry.run(manifest.name) as run:
        write(shutil.copytree(found.folder, copy, dirs_exist_ok=True))
        run.log_metrics({"temperature": manifest.temperatures.temperature, **kept, **metrics})
        uri = registry.register(copy, run, {**kept, **metrics}, evidence).uri
    logger.info("No alias has moved. To serve the new version: branchwise models promote %s", uri)
    return uri
