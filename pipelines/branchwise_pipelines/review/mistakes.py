"""Which labels look wrong, judged by something that has not learned them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from branchwise.contract.hashing import content_key
from branchwise.contract.records import SourcedRecords
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.records import make_fairness_test
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import EncodeStates
from branchwise.quality.regression import LabelledVectors, out_of_fold

# Stronger than for training, so that a fit does not bend to the other wrong labels.
PENALTY = 0.3
MIN_ROWS = 20

logger = logging.getLogger(__name__)


class Opinion(NamedTuple):
    """A second opinion on one labelled question."""

    row: int
    question_id: str
    log_probabilities: np.ndarray


def _cross_validated(
    records: SourcedRecords, asked: list[tuple[int, str]], vectors: dict[int, np.ndarray]
) -> list[Opinion]:
    first_row, first_id = asked[0]
    rows = LabelledVectors(records[first_row][1].questions[first_id].outcomes)
    for row, name in asked:
        record = records[row][1]
        rows.add(torch.tensor(vectors[row]), record.questions[name], record)
    log_p = out_of_fold(rows, PENALTY).log_softmax(1).numpy()
    indices = {outcome: index for index, outcome in enumerate(rows.outcomes)}
    return [
        Opinion(row, name, own[[indices[outcome] for outcome in records[row][1].questions[name].outcomes]])
        for (row, name), own in zip(asked, log_p, strict=True)
    ]


def _by_the_model(
    model: ResolvedModel, records: SourcedRecords, asked: list[tuple[int, str]], predictor: Predictor
) -> list[Opinion]:
    alone = []
    for row, name in asked:
        place, record = records[row]
        changes = {"questions": {name: record.questions[name]}, "conversation": False}
        alone.append((place, record.model_copy(update=changes)))
    predictions = predictor.predict_alone(model, alone)
    return [
        Opinion(row, name, prediction.log_probabilities(model.manifest.temperatures))
        for (row, name), prediction in zip(asked, predictions, strict=True)
    ]


def second_opinions(
    model: ResolvedModel, records: SourcedRecords, predictor: Predictor, frozen: Callable[[], EncodeStates]
) -> list[Opinion]:
    """Returns an opinion on each real label that can be judged.

    A model repeats the labels that it trained on, wrong ones too. So it judges only states that are new to
    it, or for which it keeps cross-validated answers. A regression on a frozen encoder judges the others.
    """
    by_question = defaultdict(list)
    for row, (_, record) in enumerate(records):
        for name, question in record.questions.items():
            if question.has_real_label:
                by_question[content_key(question)].append((row, name))
    trained, is_fair = model.trained_states(), make_fairness_test(model.with_manifest(escalation=None))
    for_the_model = []
    to_fit = []
    unjudged = 0
    for asked in by_question.values():
        new = [
            (row, name) for row, name in asked if is_fair(records[row][1], records[row][1].questions[name])
        ]
        row, name = asked[0]
        knows_it = trained and not model.questions.standing(records[row][1].questions[name]).warnings
        if len(asked) >= MIN_ROWS and not (knows_it and new == asked):
            to_fit.append(asked)
        else:
            for_the_model += new
            unjudged += len(asked) - len(new)
    if unjudged:
        logger.warning(
            "Warning: %d labels are not judged: the model trained on them, and their question is rare.",
            unjudged,
        )
    opinions = _by_the_model(model, records, for_the_model, predictor) if for_the_model else []
    if rows := sorted({row for asked in to_fit for row, _ in asked}):
        logger.info("Cross-validating the labels of %s rows", f"{len(rows):,}")
        vectors = dict(zip(rows, frozen()([records[row][1].state for row in rows]), strict=True))
        opinions += [opinion for asked in to_fit for opinion in _cross_validated(records, asked, vectors)]
    return opinions


def likely_wrong(records: SourcedRecords, opinions: list[Opinion]) -> list[Opinion]:
    """Returns the opinions that go against their label, the firmest first."""

    def lead_over_the_label(opinion: Opinion) -> float:
        gold = records[opinion.row][1].questions[opinion.question_id].gold()
        return float(opinion.log_probabilities.max() - opinion.log_probabilities[gold])

    return sorted(filter(lead_over_the_label, opinions), key=lead_over_the_label, reverse=True)
