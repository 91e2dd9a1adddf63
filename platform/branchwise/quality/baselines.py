"""The model beside each simpler way to answer, on the same cases."""

from collections.abc import Sequence

import numpy as np

from branchwise.quality.bootstrap import Z_95, standard_error
from branchwise.quality.metrics import mark_majority
from branchwise.quality.predictions import Prediction
from branchwise.quality.results import BaselineGap


def measure_gap(predictions: Sequence[Prediction], are_right: Sequence[bool | None]) -> BaselineGap | None:
    """`are_right` are the baseline's verdicts, with None where it was not asked."""
    pairs = zip(predictions, are_right, strict=True)
    both = [(each.is_right, right, each.group) for each, right in pairs if right is not None]
    if not both:
        return None
    own_N, theirs_N, groups_N = np.array(both, np.int64).T
    return BaselineGap(
        questions=len(both),
        accuracy=theirs_N.mean(),
        model_accuracy=own_N.mean(),
        is_within_noise=bool(
            abs((own_N - theirs_N).mean()) <= Z_95 * standard_error(own_N - theirs_N, groups_N)
        ),
    )


def compare_baselines(predictions: Sequence[Prediction], table: np.ndarray) -> dict[str, BaselineGap]:
    """`table` is from `metrics.tabulate`."""
    verdicts = {
        "bag_of_words": [each.words_is_right for each in predictions],
        "frozen_encoder": [each.frozen_is_right for each in predictions],
        "letter_logits": [each.letter_is_right for each in predictions],
        "majority": mark_majority(table).tolist(),
    }
    return {name: gap for name, right in verdicts.items() if (gap := measure_gap(predictions, right))}
