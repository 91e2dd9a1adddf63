"""A words tier's part in measuring and fitting a version: its answers to records, and its calibration."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from branchwise.artifacts.folds import WORDS_OUT_OF_FOLD, OutOfFold
from branchwise.decision.layout import InWords
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import calibration, truth
from branchwise.quality.predictions import Prediction, attribute, one_for_each_state

# With fewer of a question's rows left to it, the backbone is calibrated on the words' rows too.
MIN_GOING_ON = 100


def locate_in_words(model: ResolvedModel, predictions: Sequence[Prediction]) -> Iterator[InWords | None]:
    return (model.questions.standing(each.question).in_words for each in predictions)


def read_predictions(
    model: ResolvedModel, predictions: Sequence[Prediction]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the words' logits for each prediction's state, and whether they may answer it at all.

    Where the backbone's answer is cross-validated and the words trained on the record, so is theirs.
    """
    assert model.words and model.checkpoint
    distinct = one_for_each_state(predictions)
    numbers = {prediction.state_key: number for number, prediction in enumerate(distinct)}
    rows = [numbers[prediction.state_key] for prediction in predictions]
    states = [each.state for each in distinct]
    logits_SR, is_familiar_S = model.words.read(states)
    is_familiar_S[list(model.guard.check(states)) if model.guard else []] = False
    if any(prediction.is_cross_validated for prediction in predictions):
        out_of_fold = OutOfFold.read(model.checkpoint, WORDS_OUT_OF_FOLD)
        by_state = defaultdict(list)
        located = locate_in_words(model, predictions)
        for row, prediction, in_words in zip(rows, predictions, located, strict=True):
            found = prediction.is_cross_validated and out_of_fold.find(prediction.record, prediction.question)
            if in_words and found:
                by_state[row].append((in_words.columns, found[-1]))
        for row, known in by_state.items():
            is_familiar_S[row] = not any(np.isnan(logits).any() for _, logits in known)
            for columns, logits in known:
                logits_SR[row, columns] = np.nan_to_num(logits)
    return logits_SR[rows], is_familiar_S[rows]


def let_words_answer(model: ResolvedModel, predictions: list[Prediction]) -> list[Prediction]:
    """Returns the backbone's predictions, with the words' in place of those that callers get from them."""
    if model.words and predictions:
        logits_NR, is_familiar_N = read_predictions(model, predictions)
        is_sure_NT = model.words.find_sure(logits_NR) & is_familiar_N[:, None]
        answered = []
        located = locate_in_words(model, predictions)
        for row, (prediction, in_words) in enumerate(zip(predictions, located, strict=True)):
            answered.append(replace(prediction, is_vouched=bool(is_sure_NT[row].all()), manifest=None))
            if in_words and is_sure_NT[row, in_words.question]:
                answered[-1].logits = torch.from_numpy(logits_NR[row, in_words.columns])
                answered[-1].backbone_logits = prediction.logits
        predictions = answered
    attribute(predictions, model.manifest)
    return predictions


def calibrate_tiers(model: ResolvedModel, predictions: Sequence[Prediction]) -> ResolvedModel:
    """Calibrates the words and the backbone, each on the answers that it gives."""
    manifest, words = model.manifest, model.manifest.words
    assert words
    trained = manifest.spec.questions or []
    judged = truth.select_judged(predictions)
    if own := [replace(each, calibration=None) for each in judged if each.is_by_words]:
        earlier = words.calibration if words.calibration.questions else None
        fitted = calibration.fit(own, [trained[question.index] for question in words.questions], earlier)
        words = words.model_copy(update={"calibration": fitted.model_copy(update={"profiles": {}})})
    model = model.with_manifest(words=words)
    attribute(predictions, model.manifest)

    counts = Counter((each.record.task, each.question_id) for each in judged if not each.is_by_words)
    going_on = [
        each if each.backbone_logits is None else replace(each, logits=each.backbone_logits, calibration=None)
        for each in judged
        if not each.is_by_words or counts[each.record.task, each.question_id] < MIN_GOING_ON
    ]
    fitted = calibration.fit(going_on, trained, manifest.calibration)
    # Live traffic is compared with these, and there both answer.
    whole = {"profiles": calibration.profile_answers(judged, fitted), "questions": len(judged)}
    return model.with_manifest(calibration=fitted.model_copy(update=whole))
