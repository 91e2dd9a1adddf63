"""What a model's answers were like when it was calibrated, for live answers to be compared with."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from branchwise.contract.costs import content_hash
from branchwise.evaluation.metrics import ECE_BINS, confidence_bins
from branchwise.evaluation.prediction import Prediction
from branchwise.model.manifest import AnswerProfile, Calibration

FEWEST_QUESTIONS = 10


def confidence_counts(tops: np.ndarray) -> list[int]:
    return list(np.bincount(confidence_bins(tops), minlength=ECE_BINS).tolist())


def profiles_of(predictions: Sequence[Prediction], calibration: Calibration) -> dict[str, AnswerProfile]:
    keys = [content_hash(prediction.question) for prediction in predictions]
    counts, groups = Counter(keys), defaultdict(list)
    for key, prediction in zip(keys, predictions, strict=True):
        groups[key if counts[key] >= FEWEST_QUESTIONS else prediction.type].append(prediction)
    return {
        key: AnswerProfile(
            right=sum(p.answer == p.gold for p in own),
            confidence=confidence_counts(np.exp([p.log_probabilities(calibration).max() for p in own])),
            answers=Counter(p.question.outcomes[p.answer] for p in own if key != p.type),
        )
        for key, own in groups.items()
        if len(own) >= FEWEST_QUESTIONS
    }
