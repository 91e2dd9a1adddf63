"""Whether a model finds the answers other than its usual one, which accuracy hides when they are rare."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from branchwise.contract.costs import REVIEW
from branchwise.quality.predictions import Prediction
from branchwise.quality.results import Detection

# An answer is rare under this part of an even share: under 20% of two answers, or 8% of five.
RARE_SHARE = 0.4
MIN_UNFLAGGED = 0.02


def _find_commonest(names_N: np.ndarray) -> str:
    return str(Counter(names_N.tolist()).most_common(1)[0][0])


def measure_detection(predictions: Sequence[Prediction], actions: Sequence[str] | None) -> Detection:
    """Counts what callers would get: the `actions`, or without costs the most probable answers."""
    labels_N = np.array([prediction.gold_name for prediction in predictions])
    answers_N = np.array([prediction.answer_name for prediction in predictions])
    actions_N = np.array(actions) if actions else answers_N
    is_reviewed_N = (actions_N == REVIEW) & bool(actions)
    given_N = np.where(is_reviewed_N, answers_N, actions_N)
    menus = {frozenset(each.question.outcomes) for each in predictions}
    outcomes = set().union(*menus)

    # An action with a name of its own stands for the commonest label of the cases that get it.
    usual = _find_commonest(given_N)
    meant = usual if usual in outcomes else _find_commonest(labels_N[given_N == usual])
    commonest = _find_commonest(labels_N)
    if actions and usual in outcomes and np.mean(given_N == commonest) >= MIN_UNFLAGGED:
        usual = meant = commonest  # a high recall may take flagging most cases, which is the user's choice
    is_other_N = labels_N != meant
    found = float(np.mean(given_N[is_other_N] != usual)) if is_other_N.any() else 0.0
    if is_reviewed_N.any() and 0 < is_other_N.mean() < 1:
        # A person finds them too, but only as far as they are sent more often than the usual cases.
        is_apart_N = actions_N != usual
        found = max(found, float(is_apart_N[is_other_N].mean() - is_apart_N[~is_other_N].mean()))

    groups_N = np.array([each.group for each in predictions])
    detection = Detection(
        commonest=commonest,
        other_cases=len(np.unique(groups_N[labels_N != commonest])),
        usual=usual,
        others_found=found,
        unmeasured=sorted(outcomes - set(labels_N.tolist())) if len(menus) == 1 else [],
    )

    if not outcomes.issuperset(actions_N[~is_reviewed_N].tolist()):
        actions_N = answers_N
    cases = Counter(labels_N.tolist())
    hits = Counter(labels_N[labels_N == actions_N].tolist())
    rare = [
        name for name in cases if len(menus) == 1 and cases[name] < RARE_SHARE * len(labels_N) / len(outcomes)
    ]
    if detection.other_cases and (detection.gives_one_answer or not detection.is_measured):
        fallback = meant if detection.is_measured and not actions else commonest
        rare = [_find_commonest(labels_N[labels_N != fallback])]
    if rare:
        detection.rare = name = min(rare, key=lambda name: (hits[name] / cases[name], -cases[name]))
        detection.rare_cases, detection.rare_found = cases[name], hits[name]
        detection.rare_reviewed = int((is_reviewed_N & (labels_N == name)).sum())
    return detection
