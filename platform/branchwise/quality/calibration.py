"""Fitting a calibration: the temperatures that questions share, and then what each has of its own.

Shapes: Q questions, K the most outcomes.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.contract.hashing import content_hash, content_key
from branchwise.contract.requests import Question, content_json
from branchwise.contract.trained import (
    RECURRING_FROM,
    TrainedQuestion,
    collect_questions,
    get_menu,
    nearest,
    pair_options,
)
from branchwise.decision.scaling import find_calibration
from branchwise.formats.manifest import UNCALIBRATED, AnswerProfile, Calibration, QuestionCalibration
from branchwise.quality import truth
from branchwise.quality.metrics import ECE_BINS, confidence_bins
from branchwise.quality.predictions import Prediction, group_by
from branchwise.quality.question_fit import (
    MAX_TEMPERATURE,
    MIN_GROUPS,
    MIN_TEMPERATURE,
    QuestionFit,
    is_polarised,
)

FOLDS = 5
# A finer temperature fitted on this many questions moves half way from the coarser one.
HALF_WEIGHT_QUESTIONS = 50
STANDARD_ERRORS = 1.64

MIN_PROFILED = 10
_CONTENT = {"type", "instructions", "criteria"}


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    return (logits.double() / temperature).softmax(-1)


@dataclass(frozen=True)
class _Answers:
    logits_QK: Tensor
    targets_QK: Tensor

    def select(self, chosen_Q: np.ndarray) -> "_Answers":
        logits_QK = self.logits_QK[chosen_Q]
        width = int(logits_QK.isfinite().any(0).sum())
        return _Answers(logits_QK[:, :width], self.targets_QK[chosen_Q][:, :width])

    def losses(self, temperature: float) -> np.ndarray:
        log_p = (self.logits_QK / temperature).log_softmax(-1).nan_to_num(neginf=0.0)
        return -(self.targets_QK * log_p).sum(-1).numpy()

    def best_temperature(self) -> float:
        """Returns the temperature of least loss, by bisecting on the slope: the loss is convex in 1/T."""
        finite_QK = self.logits_QK.nan_to_num(neginf=0.0)
        low = MIN_TEMPERATURE
        high = MAX_TEMPERATURE
        temperature = 1.0
        for _ in range(24):
            errors_QK = probabilities(self.logits_QK, temperature) - self.targets_QK
            overconfidence = (errors_QK * finite_QK).sum()
            if overconfidence == 0:
                break
            if overconfidence > 0:
                low = temperature
            else:
                high = temperature
            temperature = math.sqrt(low * high)
        return temperature

    def shrunk_temperature(self, coarser: float) -> float:
        """Returns a temperature between the best one and `coarser`, so it is bounded as they are."""
        weight = len(self.logits_QK) / (len(self.logits_QK) + HALF_WEIGHT_QUESTIONS)
        return coarser * (self.best_temperature() / coarser) ** weight


def fit(
    predictions: Sequence[Prediction],
    trained: Sequence[TrainedQuestion] = (),
    earlier: Calibration | None = None,
    has_probe: Callable[[Question], object] = lambda question: False,
) -> Calibration:
    """Calibrates the questions that were asked. If some were not, those keep their `earlier` answers.

    A probe's logits say nothing about the model's own, so they have no part in the shared temperatures.
    """
    predictions = truth.select_judged(predictions)
    forms = _group_forms(predictions)
    by_key = {content_key(entry.asked.question): entry for entry in (earlier.by_question if earlier else ())}
    for question in trained:
        by_key.setdefault(content_key(question.question), QuestionCalibration(asked=question))
    entries = list(by_key.values())
    # A form needs a new entry if it matches none, or recurs and matches only one that stands for many.
    known = [entry.asked for entry in entries]
    new = [each for form in forms if not _is_among(known, form) for each in form]
    found = collect_questions(
        {
            "task": each.record.task,
            "questions": {each.question_id: each.redacted.model_dump(include=_CONTENT)},
        }
        for each in new
    )
    entries += [QuestionCalibration(asked=question) for question in found]

    asked = _assign(forms, entries)
    kept = earlier if _lacks_some(entries[: len(known)], asked) else None
    probed = {id(each) for form in forms if has_probe(form[0].redacted) for each in form}
    if len(probed) == len(predictions):
        kept = earlier or UNCALIBRATED
    shared = kept or _fit_shared([each for each in predictions if id(each) not in probed])

    by_question = []
    all_rows = _count_rows(predictions)
    for index, entry in enumerate(entries):
        entry_forms = asked.get(id(entry), [])
        if index >= len(known) and sum(map(len, entry_forms)) < RECURRING_FROM:
            continue  # its wording may be one user's text
        if kept and not entry_forms:
            by_question.append(entry)
        elif entry_forms and id(entry_forms[0][0]) in probed:
            by_question.append(_fit_question(entry.asked, entry_forms, UNCALIBRATED, all_rows))
        elif "instructions" in entry.asked.varies and not kept:
            by_question.append(QuestionCalibration(asked=entry.asked))
        else:
            by_question.append(_fit_question(entry.asked, entry_forms, shared, all_rows))
    is_agreement = bool(truth.list_teachers(predictions))
    fitted = shared.model_copy(
        update={"by_question": by_question, "questions": len(predictions), "is_agreement": is_agreement}
    )
    profiles = profile_answers(predictions, fitted)
    return fitted.model_copy(
        update={"profiles": profiles, "is_agreement": is_agreement or shared.is_agreement}
    )


def is_partial(predictions: Sequence[Prediction], calibration: Calibration) -> bool:
    """Whether the calibration has a question that none of the predictions asks."""
    return _lacks_some(calibration.by_question, _assign(_group_forms(predictions), calibration.by_question))


def _group_forms(predictions: Sequence[Prediction]) -> list[list[Prediction]]:
    """Returns the predictions by form, which is a question's exact wording and menu."""
    return group_by(predictions, lambda prediction: content_json(prediction.redacted))


def _assign(
    forms: Sequence[list[Prediction]], entries: Sequence[QuestionCalibration]
) -> dict[int, list[list[Prediction]]]:
    """Returns the forms by the id of the entry that holds for them."""
    asked = defaultdict(list)
    for form in forms:
        asked[id(find_calibration(entries, form[0].redacted))].append(form)
    return asked


def _lacks_some(entries: Sequence[QuestionCalibration], asked: Container[int]) -> bool:
    return any(id(entry) not in asked and not entry.asked.superseded for entry in entries)


def _is_among(known: Sequence[TrainedQuestion], form: Sequence[Prediction]) -> bool:
    match = nearest(known, form[0].redacted)
    return bool(
        match and match.is_same_question and not (match.trained.varies and len(form) >= RECURRING_FROM)
    )


def _count_rows(predictions: Sequence[Prediction]) -> int:
    return len({id(prediction.record) for prediction in predictions})


def _fit_question(
    asked: TrainedQuestion, forms: Sequence[Sequence[Prediction]], shared: Calibration, all_rows: int
) -> QuestionCalibration:
    predictions = [prediction for form in forms for prediction in form]
    # Through the shared temperature, other questions' rows speak for it too, as far as they weigh.
    rows = min(all_rows, _count_rows(predictions) + HALF_WEIGHT_QUESTIONS)
    is_ordinal = asked.question.type == "score"
    if not predictions:
        return QuestionCalibration(asked=asked, rows=rows, is_unimodal=is_ordinal)
    menu = [] if asked.varies else get_menu(asked.question)
    columns = [_find_columns(menu, form[0].redacted) for form in forms]
    logits_QK = np.full((len(predictions), max(len(menu), 1 + max(map(max, columns)))), -np.inf)
    targets_QK = np.zeros(logits_QK.shape)
    start = 0
    for form, own in zip(forms, columns, strict=True):
        cells = slice(start, start + len(form)), own
        logits_QK[cells] = torch.stack([prediction.logits for prediction in form]).double().numpy()
        targets_QK[cells] = [prediction.question.distribution() for prediction in form]
        start += len(form)
    coarser = geometric_mean(shared.get_temperature(each.type, len(each.logits)) for each in predictions)
    groups_Q = np.array([prediction.group for prediction in predictions])
    problem = QuestionFit(logits_QK, targets_QK, groups_Q, rows, coarser)
    temperature, biases = problem.solve(len(menu), is_ordinal)
    slope = None
    is_one_scale = is_ordinal and len(menu) > 2 and all(own == list(range(len(menu))) for own in columns)
    if is_one_scale and (placed := problem.place_levels(temperature, biases)):
        temperature, (slope, biases) = 1.0, placed
    return QuestionCalibration(
        asked=asked,
        temperature=temperature,
        biases=biases,
        slope=slope,
        rows=rows,
        is_unimodal=is_ordinal and not is_polarised(targets_QK.sum(0)),
    )


def _find_columns(menu: Sequence[str], question: Question) -> list[int]:
    """Returns each outcome's position in the menu. Those that it lacks come after it."""
    pairs = pair_options(menu, get_menu(question))
    added = itertools.count(len(menu))
    return [pairs[index] if index in pairs else next(added) for index in range(len(question.outcomes))]


def _fit_shared(predictions: Sequence[Prediction]) -> Calibration:
    """Fits one temperature, then those for a type and for an option count that cross-validation supports."""
    answers = _Answers(
        pad_sequence(
            [prediction.logits for prediction in predictions], batch_first=True, padding_value=-torch.inf
        ).double(),
        pad_sequence([prediction.target for prediction in predictions], batch_first=True),
    )
    _, groups_Q = np.unique([prediction.group for prediction in predictions], return_inverse=True)
    # The first fit sees every question. Each of the others leaves a fold of groups out.
    seen = [np.full(len(predictions), True), *(groups_Q % FOLDS != fold for fold in range(FOLDS))]
    overall = [answers.select(seen_Q).best_temperature() for seen_Q in seen]
    finer: dict[str, float] = {}

    def refine(name: str, cell_Q: np.ndarray, coarser: list[float]) -> list[float]:
        if len(set(groups_Q[cell_Q])) < MIN_GROUPS:
            return coarser
        refined = [
            answers.select(cell_Q & seen_Q).shrunk_temperature(temperature)
            for seen_Q, temperature in zip(seen, coarser, strict=True)
        ]
        gains_Q = np.zeros(len(predictions))
        for seen_Q, before, after in zip(seen[1:], coarser[1:], refined[1:], strict=True):
            left_out = answers.select(cell_Q & ~seen_Q)
            gains_Q[cell_Q & ~seen_Q] = left_out.losses(before) - left_out.losses(after)
        gains = np.bincount(groups_Q, gains_Q)[np.unique(groups_Q[cell_Q])]
        if gains.mean() <= 1e-4 + STANDARD_ERRORS * gains.std(ddof=1) / math.sqrt(len(gains)):
            return coarser
        finer[name] = refined[0]
        return refined

    types_Q = np.array([prediction.type for prediction in predictions])
    counts_Q = np.array([len(prediction.logits) for prediction in predictions])
    for kind in np.unique(types_Q).tolist():
        of_type = refine(kind, types_Q == kind, overall)
        counts = np.unique(counts_Q[types_Q == kind]).tolist()
        if len(counts) > 1:
            for count in counts:
                refine(f"{kind}/{count}", (types_Q == kind) & (counts_Q == count), of_type)
    rows = _count_rows(predictions)
    return Calibration(temperature=overall[0], questions=len(predictions), finer=finer, rows=rows)


def list_temperatures(calibration: Calibration) -> dict[str, float]:
    """Returns those that hold in place of the overall one, by the name of what they are for."""
    own = {f"question {q.asked.id}": q.temperature for q in calibration.by_question if q.temperature}
    return calibration.finer | own


def confidence_counts(tops: np.ndarray) -> list[int]:
    return list(np.bincount(confidence_bins(tops), minlength=ECE_BINS).tolist())


def profile_answers(predictions: Sequence[Prediction], calibration: Calibration) -> dict[str, AnswerProfile]:
    """Returns the calibration's profiles, with new ones for the questions that were asked."""
    keys = [content_hash(prediction.question) for prediction in predictions]
    counts = Counter(keys)
    groups = defaultdict(list)
    for key, prediction in zip(keys, predictions, strict=True):
        groups[key if counts[key] >= MIN_PROFILED else prediction.type].append(prediction)
    profiles = dict(calibration.profiles)
    for key, group in groups.items():
        if len(group) < MIN_PROFILED:
            continue
        log_ps = [prediction.log_probabilities(calibration) for prediction in group]
        answers = [(prediction, log_p.argmax()) for prediction, log_p in zip(group, log_ps, strict=True)]
        profiles[key] = AnswerProfile(
            right=sum(int(answer) == prediction.gold for prediction, answer in answers),
            is_agreement=calibration.is_agreement,
            confidence=confidence_counts(np.exp([log_p.max() for log_p in log_ps])),
            answers=Counter(
                prediction.question.outcomes[answer]
                for prediction, answer in answers
                if key != prediction.type
            ),
        )
    return profiles
