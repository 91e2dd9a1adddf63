"""The baseline that needs no training: letter the options, and read the backbone's logit for each letter."""

import random
from collections.abc import Sequence

from branchwise.model.engine import Engine
from branchwise.model.family import get_family
from branchwise.model.rendering import Batch
from branchwise.quality.metrics import group_rows
from branchwise.quality.predictions import Prediction

DEFAULT_QUESTIONS = 200
# A sample of long questions ends early, once it has cost this much for each one asked for.
TOKENS_A_QUESTION = 80
# More tasks than this share as many questions as these would get.
FULLY_ASKED_TASKS = 10


def ask_by_letter(untrained: Engine, predictions: Sequence[Prediction], max_questions: int) -> None:
    """Sets `letter_is_right` on a seeded sample of each task."""
    tasks = group_rows("tasks", predictions).values()
    for rows in tasks:
        per_task = min(max_questions, max(1, max_questions * FULLY_ASKED_TASKS // len(tasks)))
        _ask_some(untrained, [predictions[row] for row in rows], per_task)


def _ask_some(untrained: Engine, predictions: Sequence[Prediction], max_questions: int) -> None:
    spec = untrained.renderer.spec
    render = get_family(spec).baseline_renderer(untrained.renderer)
    batch = Batch()
    asked = []
    for prediction in random.Random(0).sample(predictions, min(max_questions, len(predictions))):
        rendered = render(prediction.state, prediction.question)
        if rendered.compute_tokens <= spec.limits.path_tokens:
            asked.append((prediction, rendered))
            batch.add(rendered)
            if batch.tokens > max_questions * TOKENS_A_QUESTION:
                break
    answers = untrained.logits([rendered for _, rendered in asked])
    for (prediction, _), (logits,) in zip(asked, answers, strict=True):
        prediction.letter_is_right = int(logits.argmax()) == prediction.gold
