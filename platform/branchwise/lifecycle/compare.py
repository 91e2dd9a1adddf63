"""Two models on the same records: paired figures, and the answers that changed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from branchwise.contract.json import as_text
from branchwise.contract.records import SourcedRecords
from branchwise.errors import InputError
from branchwise.lifecycle.menus import ASKED_OWN_MENU, fair_records_across, find_menus, predict_across
from branchwise.lifecycle.name_changes import UNDECLARED, describe_name_changes, find_undeclared
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.records import Data, gate_records, load_records, pooled
from branchwise.lifecycle.report.questions import outcome_name
from branchwise.lifecycle.results.comparison import ChangedAnswer, ModelComparison, PairedFigures, SideFigures
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import metrics, truth
from branchwise.quality.bootstrap import intervals
from branchwise.quality.predictions import Prediction

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answers:
    """One model's answers, and their table from `metrics.tabulate`."""

    predictions: list[Prediction]
    table: np.ndarray

    def rows(self, rows: Sequence[int]) -> "_Answers":
        return _Answers([self.predictions[row] for row in rows], self.table[rows])

    def figures(self) -> SideFigures:
        return SideFigures(accuracy=self.table["accuracy"].mean(), nll=self.table["nll"].mean())


def choose_records(first: ResolvedModel, second: ResolvedModel, data: Data | None) -> SourcedRecords:
    """Returns the records of `data`, or else the validation records of both."""
    conform = find_menus(first, second).conform_all
    if data:
        return conform(load_records(data, "test"))
    records = pooled(conform(gate_records(second)), conform(gate_records(first)))
    if not records:
        raise InputError("Neither model keeps validation records. Give DATA, a file of labelled rows.")
    return records


def _paired(first: _Answers, second: _Answers) -> PairedFigures:
    def gaps(weights: Tensor) -> dict[str, Tensor]:
        return {
            metric: metrics.average(second.table[metric] - first.table[metric], weights)
            for metric in SideFigures.model_fields
        }

    gain = second.table["accuracy"] - first.table["accuracy"]
    pairs = zip(first.predictions, second.predictions, strict=True)
    return PairedFigures(
        questions=len(gain),
        first=first.figures(),
        second=second.figures(),
        intervals=intervals(gaps, first.table["group"]),
        changed=sum(before.answer != after.answer for before, after in pairs),
        fixed=int((gain > 0).sum()),
        broken=int((gain < 0).sum()),
    )


def _changes(first: _Answers, second: _Answers) -> list[ChangedAnswer]:
    changes = []
    for row, (before, after) in enumerate(zip(first.predictions, second.predictions, strict=True)):
        if before.answer != after.answer:
            outcomes = {before.answer: "broken", after.answer: "fixed"}
            change = ChangedAnswer(
                change=outcomes.get(after.gold, "still wrong"),
                question=after.question_id,
                label=outcome_name(after, after.gold),
                first=outcome_name(before, before.answer),
                first_probability=first.table["top"][row],
                second=outcome_name(after, after.answer),
                second_probability=second.table["top"][row],
                state=as_text(after.state),
                place=after.place,
            )
            changes.append(change)
    return sorted(changes, key=lambda change: (change.change, -change.second_probability))


def compare(
    first: ResolvedModel, second: ResolvedModel, records: SourcedRecords, predictor: Predictor
) -> ModelComparison:
    menus = find_menus(first, second)
    fair = fair_records_across(records, menus, (first, second))
    if not fair:
        raise InputError(f"One of the two trained on all {len(records):,} records. Give DATA with new rows.")
    judged = truth.select_judged_records(fair)
    sides = []
    for model in (first, second):
        logger.info("Asking %s", model.uri)
        predictions = predict_across(predictor, model, judged, menus)
        sides.append(_Answers(predictions, metrics.tabulate(predictions, model.manifest.temperatures)))
    before, after = sides
    result = ModelComparison(
        first=first.uri,
        model=second.uri,
        agreement_with=truth.list_teachers(after.predictions),
        trained_on=len(records) - len(fair),
        overall=_paired(before, after),
        by_question={
            name: _paired(before.rows(rows), after.rows(rows))
            for name, rows in metrics.rows_by_question(after.predictions).items()
        },
        changes=_changes(before, after),
    )
    if notes := describe_name_changes(first, second):
        result.notes = notes + (
            [UNDECLARED] if find_undeclared(first, second) else [ASKED_OWN_MENU] * bool(menus)
        )
    return result
