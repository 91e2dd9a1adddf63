"""The plain alternative for a fixed question: a frozen sentence encoder under a logistic regression."""

import logging
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.artifacts.ref import BaseRef
from branchwise.contract.hashing import content_key
from branchwise.contract.records import Record
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError
from branchwise.lifecycle.encoded import KnownVectors, collect_vectors, has_same_vectors, reuse_vectors
from branchwise.lifecycle.results.evaluation import FrozenBaseline
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.loading.topics import ANY_QUESTION, state_encoder
from branchwise.model.engine import Engine
from branchwise.model.family import get_traits
from branchwise.model.spec import EngineSettings
from branchwise.quality.predictions import Prediction, group_by
from branchwise.quality.regression import LabelledVectors, fit_regression, out_of_fold
from branchwise.quality.truth import share_right

# Of the training states, and again of the test states: about half a minute each on two cores.
MAX_TOKENS = 400_000

logger = logging.getLogger(__name__)


def frozen_baseline(
    backbone: str,
    trained: Sequence[TrainedQuestion],
    training: Iterable[Record],
    test: Sequence[Prediction],
    own: ResolvedModel | None = None,
    vectors: KnownVectors | None = None,
) -> FrozenBaseline | None:
    """Fits the baseline to the fixed questions, and compares it with the model's answers in `test`.

    It sets their `frozen_is_right`. `training` must be in random order, since it is read only as far as the
    budget. If `own`, the model, is the same frozen encoder, its `vectors` and those in `test` are reused.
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
        known: KnownVectors = {}
        if own and has_same_vectors(own, model):
            known = {**(vectors or {}), **collect_vectors(predictions)}
        return _compare(backbone, partial(_attach_vectors, engine, known), fixed, training, predictions)
    except InputError as error:
        logger.warning("Warning: there is no frozen-encoder baseline. %s Or set `baseline: null`.", error)
        return None


def _compare(
    backbone: str,
    with_vectors: Callable[[Iterable[tuple[Any, Any]]], list[tuple[Any, Tensor]]],
    fixed: set[str],
    training: Iterable[Record],
    predictions: list[Prediction],
) -> FrozenBaseline | None:
    by_state = group_by(predictions, lambda prediction: prediction.state_key)
    shuffled = random.Random(0).sample(by_state, len(by_state))
    tested = with_vectors((siblings, siblings[0].state) for siblings in shuffled)
    # Cross-validated records are the training records, so they are encoded once, and answered by folds.
    is_cross_validated = predictions[0].is_cross_validated
    examples = [] if is_cross_validated else with_vectors((each, each.state) for each in training)
    pairs = [(prediction, vector) for siblings, vector in tested for prediction in siblings]
    labelled = [(asked, each, vector) for each, vector in examples for asked in each.questions.values()]
    labelled += [(each.question, each.record, vector) for each, vector in pairs if is_cross_validated]
    by_question: dict[str, LabelledVectors] = {}
    for question, record, vector in labelled:
        if (key := content_key(question)) in fixed:
            by_question.setdefault(key, LabelledVectors(question.outcomes)).add(vector, question, record)

    judged = []
    keys = [content_key(prediction.question) for prediction, _ in pairs]
    for key, rows in by_question.items():
        asked = [pair for pair, own in zip(pairs, keys, strict=True) if own == key]
        regression = fit_regression(rows)
        if is_cross_validated:
            logits = list(out_of_fold(rows, regression.penalty))
        else:
            logits = [regression.weights_KC @ F.pad(vector, (0, 1), value=1.0) for _, vector in asked]
        for (prediction, _), row in zip(asked, logits, strict=True):
            prediction.frozen_is_right = rows.outcomes[int(row.argmax())] == prediction.gold_name
            judged.append(prediction)
    if not judged:
        return None
    return FrozenBaseline(
        backbone=backbone,
        training_records=len(examples or tested),
        questions=len(judged),
        accuracy=sum(bool(prediction.frozen_is_right) for prediction in judged) / len(judged),
        model_accuracy=share_right(judged),
    )


def _attach_vectors(
    engine: Engine, known: KnownVectors, items: Iterable[tuple[Any, Any]]
) -> list[tuple[Any, Tensor]]:
    """Returns the first items, as far as the budget, each with its state's vector in place of the state."""
    render = engine.renderer.bind(ANY_QUESTION.questions)
    pairs = []
    spent = 0
    for item, state in items:
        tokens = next(iter(render(state).parts.values()))
        pairs.append((item, state, tokens))
        spent += tokens
        if spent > MAX_TOKENS:
            break
    pairs.sort(key=lambda pair: pair[2])
    rows = torch.tensor(reuse_vectors(known, state_encoder(engine))([state for _, state, _ in pairs]))
    return [(item, row) for (item, *_), row in zip(pairs, rows, strict=True)]
