"""What follows training: the temperatures, the held-out metrics, the gate's verdict and the report."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from branchwise import assessment, calibration
from branchwise.assessment import Assessor
from branchwise.datasets import Split, read_records
from branchwise.evaluation import letters
from branchwise.evaluation.prediction import Placed
from branchwise.locate import locate
from branchwise.model.manifest import Calibration
from branchwise.promotion import report
from branchwise.promotion.policy import load_policy
from branchwise.promotion.review import Champion, review
from branchwise.promotion.rules import Rule
from branchwise.registry.validation_records import as_lines
from branchwise.registry.versions import REPORT, VALIDATION
from branchwise.storage import Place

HELD_OUT: tuple[Split, ...] = ("calibration", "validation", "test")


@dataclass(frozen=True)
class Finished:
    calibration: Calibration
    results: dict[Split, dict[str, Any]]
    checks: dict[str, Any]
    failed: list[Rule]
    evidence: dict[str, str]


def held_out(dataset: Path, split: Split, seen: set[int]) -> Placed:
    """A model that starts from another may have met held-out states already."""
    return assessment.unseen(assessment.labelled_only(read_records(dataset, split))[0], seen)


def finish(checkpoint: Place, data: Place, champion: Champion | None) -> Finished:
    model, dataset, assessor = locate(checkpoint), data.local(), Assessor()
    seen = model.trained_states()
    records = {split: held_out(dataset, split, seen) for split in HELD_OUT}
    predictions = {split: assessor.predict(model, records[split]) for split in HELD_OUT}
    fitted = calibration.fit(predictions["calibration"])
    model = replace(model, manifest=model.manifest.model_copy(update={"calibration": fitted}))
    found = review(model, records["validation"], load_policy(), champion, assessor, predictions["validation"])
    assessor.ask_by_letter(model, predictions["test"], letters.DEFAULT_QUESTIONS)
    results = {split: assessment.results(model, own) for split, own in predictions.items() if own}
    page = report.render(
        found,
        predictions["test"],
        "the test split",
        "the validation split, under the default policy",
        results["test"],
    )
    evidence = {REPORT: page, VALIDATION: as_lines(records["validation"])}
    return Finished(fitted, results, found.checks, found.failed, evidence)
