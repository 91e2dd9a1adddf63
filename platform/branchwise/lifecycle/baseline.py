"""The plain alternative for a fixed question: a frozen sentence encoder under a logistic regression."""

import logging
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.artifacts.ref import BaseRef
from branchwise.contract.hashing import content_key
from branchwise.contract.records import Record
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError
from branchwise.lifecycle.results.evaluation import FrozenBaseline
from branchwise.loading.resolve import fetch_model
from branchwise.loading.topics import ANY_QUESTION
from branchwise.model.engine import Engine
from branchwise.model.family import get_traits
from branchwise.model.spec import EngineSettings
from branchwise.quality.predictions import Prediction, group_by
from branchwise.quality.regression import LabelledVectors, fit_regression
from branchwise.quality.truth import share_right

# Of the training states, and again of the test states: about half a minute each on two cores.
MAX_TOKENS = 400_000

logger = logging.getLogger(__name__)


def frozen_baseline(
    backbone: str, trained: Sequence[TrainedQuestion], training: Iterable[Record], test: Sequence[Prediction]
) -> FrozenBaseline | None:
    """Fits the baseline to the fixed questions, and compares it with the model's answers in `test`.

    It sets their `frozen_is_right`. `training` must be in random order, since it is read only as far as the
    budget.
    """
    fixed = {content_key(known.question) for known in trained if not known.varies}
    predictions = [prediction for prediction in test if content_key(prediction.question) in fixed]
    if not predictions:
        return None
    logger.info("Fitting the frozen-encoder baseline")
    try:
        model = fetch_model(BaseRef(backbone))
        if not get_traits(model.manifest.spec).embeds_states:
            raise InputError(f"{backbone} is not an encoder. Name one as `baseline`.")
        engine = model.engine(EngineSettings(precision="fp32", cache_mb=8))
        return _compared(backbone, engine, fixed, training, predictions)
    except InputError as error:
        logger.warning("Warning: there is no frozen-encoder baseline. %s Or set `baseline: null`.", error)
        return None


def _compared(
    backbone: str,
    engine: Engine,
    fixed: set[str],
    training: Iterable[Record],
    predictions: list[Prediction],
) -> FrozenBaseline | None:
    by_question: dict[str, LabelledVectors] = {}
    examples = _with_vectors(engine, ((record, record.state) for record in training))
    for record, vector in examples:
        for question in record.questions.values():
            if (key := content_key(question)) in fixed:
                by_question.setdefault(key, LabelledVectors(question.outcomes)).add(vector, question, record)
    classifiers = {
        key: fit_regression(rows, torch.zeros(len(rows.outcomes), len(rows.vectors[0]) + 1)).weights_KC
        for key, rows in by_question.items()
    }

    asked = [prediction for prediction in predictions if content_key(prediction.question) in classifiers]
    by_state = group_by(asked, lambda prediction: (id(prediction.record), prediction.turn))
    shuffled = random.Random(0).sample(by_state, len(by_state))
    judged = []
    for siblings, vector in _with_vectors(engine, ((siblings, siblings[0].state) for siblings in shuffled)):
        for prediction in siblings:
            key = content_key(prediction.question)
            logits = classifiers[key] @ F.pad(vector, (0, 1), value=1.0)
            winner = by_question[key].outcomes[int(logits.argmax())]
            prediction.frozen_is_right = winner == prediction.question.outcomes[prediction.gold]
        judged += siblings
    if not judged:
        return None
    return FrozenBaseline(
        backbone=backbone,
        training_records=len(examples),
        questions=len(judged),
        accuracy=sum(bool(prediction.frozen_is_right) for prediction in judged) / len(judged),
        model_accuracy=share_right(judged),
    )


def _with_vectors(engine: Engine, items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Tensor]]:
    """Returns the first items, as far as the budget, each with its state's vector in place of the state."""
    render = engine.renderer.bind(ANY_QUESTION.questions)
    pairs = []
    spent = 0
    for item, state in items:
        pairs.append((item, render(state)))
        spent += next(iter(pairs[-1][1].parts.values()))
        if spent > MAX_TOKENS:
            break
    pairs.sort(key=lambda pair: pair[1].compute_tokens)
    vectors = engine.logits([rendered for _, rendered in pairs]).vectors
    rows = () if vectors is None else torch.tensor(vectors)
    return [(item, row) for (item, _), row in zip(pairs, rows, strict=True)]
