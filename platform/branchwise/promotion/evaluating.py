"""`evaluate`: a model's metrics on some records and, if asked for, the report on it."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from branchwise import assessment
from branchwise.assessment import Assessor
from branchwise.evaluation import letters, metrics
from branchwise.evaluation.prediction import Placed
from branchwise.locate import Located
from branchwise.promotion import report
from branchwise.promotion.policy import load_policy
from branchwise.promotion.review import review
from branchwise.storage import Place

logger = logging.getLogger(__name__)


def evaluate(
    model: Located,
    records: Placed,
    assessor: Assessor,
    folder: Place | None = None,
    error_rate: float = metrics.DEFAULT_ERROR_RATE,
    letter_questions: int = letters.DEFAULT_QUESTIONS,
) -> dict[str, Any]:
    if repeats := assessment.trained_on(model, records):
        logger.warning("Warning: the model trained on %d of these %d states.", len(repeats), len(records))
    registry = champion = None
    if folder:
        folder.check_is_writable()
        if model.is_registered:
            from branchwise.promotion.gate import champion_of
            from branchwise.registry.versions import Registry

            champion = champion_of(registry := Registry(), model.manifest.name, with_records=False)
    predictions = assessor.predict(model, records)
    rival = champion if champion and champion.uri != model.uri else None
    found = review(model, records, load_policy(), rival, assessor, predictions) if folder else None
    assessor.ask_by_letter(model, predictions, letter_questions)
    result = assessment.results(model, predictions, error_rate) | {"trained_on": len(repeats)}
    if not (folder and found):
        return result

    page = report.render(
        found, predictions, "the given records", "the given records, under the default policy", result
    )
    result |= {"checks": found.checks, "report": str(folder / "report.html")}
    (folder / "report.html").write_bytes(page.encode())
    (folder / "metrics.json").write_bytes(f"{json.dumps(result, indent=2)}\n".encode())
    if registry:
        run = registry.run_of(registry.resolve(model.uri))
        run.log_text(page, f"evaluate-{datetime.now(UTC):%Y%m%d-%H%M%S}.html")
    return result
