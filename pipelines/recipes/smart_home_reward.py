"""A reward in steps, which has no gradient, for smart_home.yaml."""

from typing import Any

import numpy as np

RIGHT = 1.0
REVIEWED = 0.0
WRONG = -4.0
# Below this chance of being right, answering earns less than a review.
THRESHOLD = (REVIEWED - WRONG) / (RIGHT - WRONG)


def reward(probabilities: np.ndarray, question: dict[str, Any], record: dict[str, Any]) -> np.ndarray:
    """Pays each draw for its answer, or for leaving the question to a person."""
    is_right = probabilities.argmax(1) == question["outcomes"].index(question["label"])
    return np.where(probabilities.max(1) < THRESHOLD, REVIEWED, np.where(is_right, RIGHT, WRONG))
