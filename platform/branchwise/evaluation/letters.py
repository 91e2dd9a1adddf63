"""The baseline that needs no training: letter the options, and read the backbone's logit for each letter."""

import random
from collections.abc import Sequence
from itertools import product
from string import ascii_uppercase

from branchwise.contract.content import as_text
from branchwise.evaluation.metrics import rows_by
from branchwise.evaluation.prediction import Prediction
from branchwise.model.engine import Engine
from branchwise.model.forest import Forest, extend
from branchwise.model.render import Rendered, RenderedQuestion, Renderer, options_of

DEFAULT_QUESTIONS = 200
# A sample of long questions ends early, once it has cost this much for each one asked for.
TOKENS_A_QUESTION = 80
# More tasks than this share as many questions as these would get.
FULLY_ASKED_TASKS = 10


def _letters(renderer: Renderer) -> list[str]:
    """After Z come the pairs that are one token, since a logit scores only one."""
    pairs = map("".join, product(ascii_uppercase, repeat=2))
    return [*ascii_uppercase, *sorted(pairs, key=lambda pair: len(renderer.encoder.encode(f" {pair}")))]


def _render(prediction: Prediction, renderer: Renderer, letters: Sequence[str]) -> Rendered:
    """With plain text alone, in the model's layout. An untrained pointer is the LM head at `Answer:`."""
    question, encode, spec = prediction.question, renderer.encoder.encode, renderer.spec
    options = [text for _, text in options_of(question)]
    lines = "".join(f"{letter}. {text}\n" for letter, text in zip(letters, options, strict=False))
    menu = encode(f"Question: {as_text(question.instructions or '')}\n{lines}")
    state = encode(f"Text: {as_text(prediction.state)}\n")
    start = () if spec.template.start_token is None else (spec.template.start_token,)
    is_menu_first = len(options) >= (spec.schema_first_from or len(options) + 1)
    # A pointer wants a read for each option too. Its learned part is zero, so any will do.
    reads = range(len(options))
    if is_menu_first:
        path = extend(extend(None, start + menu, reads, reusable=True), state)
    else:
        path = extend(extend(None, start + state), menu, reads)
    cue = encode("Answer:")
    path = extend(path, cue, [len(cue) - 1])
    names = tuple(encode(f" {letter}") for letter in letters[: len(options)])
    asked = RenderedQuestion(question.type, "pointer", [path], len(options), names, reads)
    return Rendered([asked], path.end, path.end)


def ask_by_letter(untrained: Engine, predictions: Sequence[Prediction], most: int) -> None:
    """Sets `letter_is_right` on a seeded sample of each task."""
    tasks = rows_by("tasks", predictions).values()
    for rows in tasks:
        each = min(most, max(1, most * FULLY_ASKED_TASKS // len(tasks)))
        _ask_some(untrained, [predictions[row] for row in rows], each)


def _ask_some(untrained: Engine, predictions: Sequence[Prediction], most: int) -> None:
    renderer, forest, asked = untrained.renderer, Forest(), []
    letters = _letters(renderer)
    for prediction in random.Random(0).sample(predictions, min(most, len(predictions))):
        rendered = _render(prediction, renderer, letters)
        if rendered.forest_tokens <= renderer.spec.limits.path_tokens:
            asked.append((prediction, rendered))
            if forest.add(rendered.paths).num_tokens > most * TOKENS_A_QUESTION:
                break
    for (prediction, _), (logits,) in zip(asked, untrained.logits([r for _, r in asked]), strict=True):
        prediction.letter_is_right = int(logits.argmax()) == prediction.gold
