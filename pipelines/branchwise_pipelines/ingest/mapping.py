"""Turning a row's columns into a labelled record."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from branchwise.contract.requests import MAX_OPTIONS, Choice, Noul, Question
from branchwise.errors import InputError, suggest
from branchwise_pipelines.ingest.readers import fold
from branchwise_pipelines.recipe import Source

YES = ("true", "yes", "y", "t", "1")
NO = ("false", "no", "n", "f", "0")


def label_text(value: Any, column: str) -> str:
    """Labels are text, so `NA`, `None` and `01` stay what they are."""
    if isinstance(value, dict | list):
        raise InputError(f"column {column!r} holds a list or an object. A label is one value.")
    text = value.strip() if isinstance(value, str) else json.dumps(value)
    if value is None or not text:
        raise InputError(f"column {column!r} is empty. Fill in the label, or remove the row.")
    return text


def options_from_labels(counts: Counter[str], column: str) -> list[str]:
    """Labels that fold to the same text are one option, under its commonest spelling."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(_label_key(label), label)
    if len(spellings) > MAX_OPTIONS:
        raise InputError(
            f"Column {column!r} has more than {MAX_OPTIONS} different labels, the most that a choice can "
            "offer. Check that it is the label column."
        )
    return [spellings[folded] for folded in sorted(spellings)]


def _label_key(label: str) -> str:
    """Folded, and with 1.0 as 1, which is how spreadsheets and data frames write it."""
    text = fold(label)
    whole, point, decimals = text.partition(".")
    return whole if point and whole.isdigit() and not decimals.strip("0") else text


def _match(text: str, names: list[Any]) -> int | None:
    if text in names:
        return names.index(text)
    folded = [
        i for i, name in enumerate(names) if isinstance(name, str) and _label_key(name) == _label_key(text)
    ]
    return folded[0] if len(folded) == 1 else None


def parse_label(value: Any, question: Question, column: str) -> str | int | bool:
    text = label_text(value, column)
    if isinstance(question, Noul):
        if (word := _label_key(text)) in YES + NO:
            return word in YES
        mend = "A noul's label is yes or no, true or false, 1 or 0."
    elif isinstance(question, Choice):
        if (index := _match(text, question.outcomes)) is not None:
            return question.outcomes[index]
        mend = f"{suggest(text, question.outcomes)} Or add it to the question's `criteria`."
    else:
        names, number = [level for level in question.criteria if isinstance(level, str)], _label_key(text)
        if (index := _match(text, question.criteria)) is not None:
            return index
        # Where levels are named by numbers, another number is a mistake and not a position.
        if number in question.outcomes and not any(name.isdigit() for name in names):
            return int(number)
        last = len(question.criteria) - 1
        mend = f"A score's label is a level or its position, 0 to {last}."
        mend += f" {suggest(text, names)}" if names else ""
    raise InputError(f"column {column!r} holds {text[:80]!r}, which is not an answer to its question. {mend}")


def to_record(row: Mapping[str, Any], source: Source, questions: Mapping[str, Question]) -> dict[str, Any]:
    assert source.state is not None
    state = row[source.state]
    if (state.strip() if isinstance(state, str) else state) in (None, "", [], {}):
        raise InputError(f"column {source.state!r} is empty. Fill in the state, or remove the row.")
    labelled = {}
    for question_id, question in questions.items():
        column = source.questions[question_id].label
        labelled[question_id] = {**question.model_dump(), "label": parse_label(row[column], question, column)}
    return {"state": state, "questions": labelled}
