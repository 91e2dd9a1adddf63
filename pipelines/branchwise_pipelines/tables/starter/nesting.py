"""The values inside a row, each under the path by which a recipe would name it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from branchwise.contract.json import load_json
from branchwise.errors import InputError
from branchwise.rows.columns import BEFORE_REPLY, EACH, REPLY, get_text, has_reply, split_words
from branchwise_pipelines.tables.mapping.tags import listed
from branchwise_pipelines.tables.starter import names

_MAX_DEPTH = 10
# The keys by which an item of a list says what it answers.
_SUBJECTS = ("from_name", "question_name")
_ROLES = ("role", "from")
_WRAPPERS = {*names.ANSWERS, "result", "value", "choices", "content", "accept", "messages", "conversations"}

Leaf = tuple[str, Any, bool]
"""A path, its value, and whether the path leads into a list."""


def _expanded(value: Any) -> Any:
    """Returns a value, parsed if it is an object, or a list of them, that a table holds as JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")) and listed(value) is None:
        with suppress(InputError):
            return load_json(value)
    return value


def leaves(value: Any, path: str = "", is_in_a_list: bool = False) -> Iterator[Leaf]:
    value = _expanded(value)
    may_descend = path.count(".") < _MAX_DEPTH
    if isinstance(value, dict) and may_descend and (listed(value) is None or not path):
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else name, is_in_a_list)
        return
    yield path, value, is_in_a_list
    is_a_taxonomy = isinstance(value, list) and listed(value) not in (None, value)
    is_open = isinstance(value, list) and may_descend and not is_a_taxonomy
    items = [item for item in value if not _is_a_span(item)] if is_open else []
    if items:
        for step, item in _steps(items, path):
            if step == BEFORE_REPLY:
                yield f"{path}.{step}", item, True
            else:
                yield from leaves(item, f"{path}.{step}", True)


def _is_a_span(item: Any) -> bool:
    """Whether an annotation labels some words, and not the whole text."""
    fields = item.get("value", item) if isinstance(item, dict) else None
    return isinstance(fields, dict) and not {"start", "start_offset"}.isdisjoint(fields)


def _steps(items: list[Any], path: str) -> Iterator[tuple[str, Any]]:
    """Yields the parts of a list that may be a text or a label, each after the step that names it."""
    words = split_words(path)
    first = items[0]
    if not all(isinstance(item, dict) for item in items):
        if words[-1:] == ["responses"]:  # one for each person, and not several labels
            yield "0", first
        return
    names_a_person = any(names.PEOPLE.intersection(split_words(key)) for key in first)
    if role := next((key for key in _ROLES if key in first), None):
        yield from _parts_of_a_chat(items, role)
    elif subject := next((key for key in _SUBJECTS if key in first), None):
        by_subject = {get_text(item.get(subject)): item for item in reversed(items)}
        for name, item in reversed(by_subject.items()):
            if "." not in name:  # which would end the step
                yield f"{subject}={name}", item
    elif names_a_person or names.ANSWERS.intersection(words):
        yield from _first_that_stands(items)
    else:
        for key, value in first.items():
            if not isinstance(value, dict | list):
                yield f"{EACH}.{key}", [item[key] for item in items if key in item]


def _parts_of_a_chat(turns: list[dict[str, Any]], role: str) -> Iterator[tuple[str, Any]]:
    def said(turn: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in turn.items() if key not in (role, "name", "weight")}

    if has_reply(turns):
        yield REPLY, said(turns[-1])
        yield BEFORE_REPLY, turns[:-1]
        asked = [turn for turn in turns[:-1] if turn.get(role) not in ("system", "developer")]
        if len(asked) == 1:
            yield f"{role}={asked[0].get(role)}", said(asked[0])


def _first_that_stands(answers: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    if "was_cancelled" in answers[0]:
        key = "was_cancelled"
        wanted = "false"
    elif answers[0].get("status") in ("submitted", "draft", "discarded"):
        key = "status"
        wanted = "submitted"
    else:
        yield "0", answers[0]
        return
    if standing := [answer for answer in answers if get_text(answer.get(key)) == wanted]:
        yield f"{key}={wanted}", standing[0]


def is_a_persons_answer(path: str) -> bool:
    """Whether a path leads to an answer as labelling tools store it, and not to a note about one."""
    steps = path.split(".")
    is_listed = any(step.isdigit() or "=" in step for step in steps)
    is_in_answers = not names.ANSWERS.isdisjoint(steps) or "status=submitted" in steps
    return path == "accept" or (is_in_answers and is_listed and ("value" in steps or steps[-1].isdigit()))


def name_path(path: str, is_in_a_list: bool) -> str:
    """Returns what a person would call the value at a path."""
    if not (is_in_a_list or path == "accept" or path.isdigit()):
        return path
    steps = path.split(".")
    subject_prefixes = tuple(f"{key}=" for key in _SUBJECTS)
    subjects = [step.partition("=")[2] for step in steps if step.startswith(subject_prefixes)]
    unnamed = (EACH, REPLY, *_WRAPPERS)
    named = [step for step in steps if not (step.isdigit() or "=" in step or step in unnamed)]
    return " ".join(subjects or named) or "label"
