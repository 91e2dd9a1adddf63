"""Thresholds from a largest error rate, for those who cannot price a mistake."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from branchwise.contract.costs import Costs, content_key
from branchwise.contract.trained import MOST_FORMS
from branchwise.evaluation.prediction import Prediction
from branchwise.model.manifest import Calibration

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cut:
    question: str
    threshold: float
    """The top probability from which an answer is acted on."""
    questions: int
    automated: int
    wrong: int
    """Of those automated."""

    @property
    def costs(self) -> Costs:
        """Those under which review is cheaper just below the threshold."""
        return Costs(error=1, review=1 - self.threshold)


def _cut(name: str, rate: float, predictions: Sequence[Prediction], calibration: Calibration) -> Cut:
    """The lowest at which both the errors seen and those that the probabilities promise are within `rate`."""
    tops = np.exp([prediction.log_probabilities(calibration).max() for prediction in predictions])
    order = np.argsort(-tops)
    tops, wrong = tops[order], np.cumsum([predictions[n].answer != predictions[n].gold for n in order])
    allowed, next_lower = rate * np.arange(1, len(tops) + 1), np.append(tops[1:], tops[-1] - 1e-6)
    is_within = (wrong <= allowed) & ((1 - tops).cumsum() <= allowed) & (next_lower < tops)
    if not is_within.any():
        logger.warning("Warning: no threshold holds %r to that error rate, so all go to review.", name)
        return Cut(name, 1.0, len(tops), 0, 0)
    last = int(np.flatnonzero(is_within)[-1])
    if allowed[last] < 3:
        logger.warning(
            "Warning: %r has only %d answers above its threshold, too few to vouch for that error rate.",
            name,
            last + 1,
        )
    return Cut(name, float(tops[last] + next_lower[last]) / 2, len(tops), last + 1, int(wrong[last]))


def cuts_for(rate: float, predictions: Sequence[Prediction], calibration: Calibration) -> list[Cut]:
    by_id = defaultdict(list)
    for prediction in predictions:
        by_id[prediction.question_id].append(prediction)
    cuts = []
    for name, own in by_id.items():
        if len({content_key(prediction.question) for prediction in own}) > MOST_FORMS:
            logger.warning("Warning: %r differs from record to record, so it gets no threshold.", name)
        else:
            cuts.append(_cut(name, rate, own, calibration))
    return cuts
