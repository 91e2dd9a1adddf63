"""Running a model over labelled records, to evaluate it or to fit its temperature."""

import logging
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from branchwise import evaluation
from branchwise.calibration import HIGHEST_TEMPERATURE, LOWEST_TEMPERATURE, fit_temperature
from branchwise.contract.records import Record
from branchwise.datasets import Split, located, read_records
from branchwise.errors import InputError
from branchwise.evaluation import Prediction
from branchwise.home import home, staged
from branchwise.locate import Located, locate
from branchwise.model import checkpoint
from branchwise.model.engine import Engine
from branchwise.model.manifest import Calibration

HEADLINE = ("accuracy", "nll", "brier", "ece")
_RECORDS_AT_A_TIME = 128
FEW_QUESTIONS = 100

logger = logging.getLogger(__name__)

Placed = Sequence[tuple[str, Record]]


def labelled_only(records: Iterable[tuple[str, Record]]) -> tuple[Placed, int]:
    """Also how many questions were left out. Feedback does not say which answer was right."""
    kept, left_out = [], 0
    for place, record in records:
        labelled = {name: question for name, question in record.questions.items() if question.is_labelled}
        left_out += len(record.questions) - len(labelled)
        if labelled:
            record.questions = labelled
            kept.append((place, record))
    return kept, left_out


def load_records(data: Path, split: Split) -> Placed:
    records, left_out = labelled_only(read_records(data, split))
    if left_out:
        logger.warning("Warning: %d questions have only feedback, and are left out.", left_out)
    if not records:
        raise InputError(
            f"{data} holds no labelled records. Give a JSON Lines file, or an ingested {split} split."
        )
    return records


def _predictions(record: Record, rows: Sequence[torch.Tensor]) -> Iterator[Prediction]:
    asked = product(range(1, record.num_prefixes + 1), record.questions.items())
    for (count, (question_id, question)), logits in zip(asked, rows, strict=True):
        target, gold = torch.tensor(question.distribution(), dtype=torch.float64), question.gold()
        name, turn = question.outcomes[gold], count if record.conversation else None
        yield Prediction(record.task, question_id, question.type, logits.clone(), target, gold, name, turn)


def predict(engine: Engine, records: Placed) -> list[Prediction]:
    predictions: list[Prediction] = []
    with tqdm(total=len(records), desc="Scoring", unit="record", leave=False, disable=None) as bar:
        for start in range(0, len(records), _RECORDS_AT_A_TIME):
            batch, rendered = records[start : start + _RECORDS_AT_A_TIME], []
            for place, record in batch:
                with located(place):
                    rendered.append(engine.renderer.render_record(record))
            for (_, record), rows in zip(batch, engine.logits(rendered), strict=True):
                predictions += _predictions(record, rows)
            bar.update(len(batch))
    return predictions


def fit(predictions: Sequence[Prediction]) -> Calibration:
    temperature = fit_temperature([p.logits for p in predictions], [p.target for p in predictions])
    return Calibration(temperature=temperature, questions=len(predictions))


def warn_if_doubtful(calibration: Calibration) -> None:
    if calibration.questions < FEW_QUESTIONS:
        logger.warning(
            "Warning: the temperature rests on only %d questions. Use %d or more before trusting it.",
            calibration.questions,
            FEW_QUESTIONS,
        )
    if any(math.isclose(calibration.temperature, end) for end in (LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE)):
        logger.warning(
            "Warning: the temperature stopped at its bound, %.2f: on these records the model is always "
            "right or little better than chance.",
            calibration.temperature,
        )


def _trained_on(found: Located, records: Placed) -> list[str]:
    seen = checkpoint.trained_states(found.folder) if found.folder else set()
    return [place for place, record in records if record.state_hash() in seen]


def evaluate(model: str, data: Path) -> dict[str, Any]:
    records, found = load_records(data, "test"), locate(model)
    if repeats := _trained_on(found, records):
        logger.warning("Warning: the model trained on %d of these %d states.", len(repeats), len(records))
    temperature = found.manifest.temperature
    report = evaluation.evaluate(predict(found.engine(), records), temperature)
    return {"model": found.uri, "temperature": temperature, **report}


def calibrate(model: str, data: Path) -> dict[str, Any]:
    """A folder is updated in place. A registered version gets a successor, a backbone a new folder."""
    records, found = load_records(data, "calibration"), locate(model)
    if repeats := _trained_on(found, records):
        raise InputError(
            f"The model trained on {len(repeats):,} of these {len(records):,} states (first: {repeats[0]}), "
            "so a temperature fitted on them would be overconfident. Calibrate on held-out records."
        )
    predictions = predict(found.engine(), records)
    calibration = fit(predictions)
    warn_if_doubtful(calibration)
    report = evaluation.evaluate(predictions, calibration.temperature)
    return {"model": _store(found, calibration, report), "temperature": calibration.temperature, **report}


def _store(found: Located, calibration: Calibration, report: dict[str, Any]) -> str:
    manifest = found.manifest.model_copy(update={"calibration": calibration}, deep=True)
    if found.folder is None:
        folder = home() / "checkpoints" / f"{manifest.name}-{manifest.created:%Y%m%d-%H%M%S-%f}"
        with staged(folder) as scratch:
            checkpoint.save(found.load(), manifest, [], scratch)
        return str(folder)
    if not found.is_registered:
        manifest.write(found.folder)
        return found.uri

    from branchwise.registry import Registry

    registry, manifest.lineage.parent = Registry(), found.uri
    metrics = {f"calibration.{name}": report[name] for name in HEADLINE}
    with tempfile.TemporaryDirectory() as copy, registry.run(manifest.name) as run:
        shutil.copytree(found.folder, copy, dirs_exist_ok=True)
        manifest.write(Path(copy))
        run.log_metrics({"temperature": calibration.temperature, **metrics})
        uri = registry.register(Path(copy), run, metrics).uri
    logger.info("No alias has moved. To serve the new version: branchwise models promote %s", uri)
    return uri
