"""Temperature scaling: it makes probabilities honest, and never changes the winner.

Shapes: Q questions, K the most outcomes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.contract.hashing import content_hash
from branchwise.formats.manifest import AnswerProfile, Calibration
from branchwise.quality import truth
from branchwise.quality.metrics import ECE_BINS, confidence_bins
from branchwise.quality.predictions import Prediction

MIN_TEMPERATURE = 0.25
MAX_TEMPERATURE = 8.0
FOLDS = 5
# A finer temperature fitted on this many questions moves half way from the coarser one.
HALF_WEIGHT_QUESTIONS = 50
MIN_GROUPS = 25
STANDARD_ERRORS = 1.64

MIN_PROFILED = 10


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


def fit(predictions: Sequence[Prediction]) -> Calibration:
    """Fits one temperature, then those for a type and for an option count that cross-validation supports."""
    predictions = truth.select_judged(predictions)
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
    is_agreement = bool(truth.list_teachers(predictions))
    fitted = Calibration(
        temperature=overall[0], questions=len(predictions), finer=finer, is_agreement=is_agreement
    )
    return fitted.model_copy(update={"profiles": profile_answers(predictions, fitted)})


def confidence_counts(tops: np.ndarray) -> list[int]:
    return list(np.bincount(confidence_bins(tops), minlength=ECE_BINS).tolist())


def profile_answers(predictions: Sequence[Prediction], calibration: Calibration) -> dict[str, AnswerProfile]:
    keys = [content_hash(prediction.question) for prediction in predictions]
    counts = Counter(keys)
    groups = defaultdict(list)
    for key, prediction in zip(keys, predictions, strict=True):
        groups[key if counts[key] >= MIN_PROFILED else prediction.type].append(prediction)
    profiles = {}
    for key, group in groups.items():
        if len(group) < MIN_PROFILED:
            continue
        tops = np.exp([prediction.log_probabilities(calibration).max() for prediction in group])
        profiles[key] = AnswerProfile(
            right=sum(prediction.answer == prediction.gold for prediction in group),
            is_agreement=calibration.is_agreement,
            confidence=confidence_counts(tops),
            answers=Counter(
                prediction.question.outcomes[prediction.answer]
                for prediction in group
                if key != prediction.type
            ),
        )
    return profiles
