"""The lines of a starter recipe that say what a row means."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from branchwise.rows.columns import split_words
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.starter.names import RATER
from branchwise_pipelines.tables.starter.nesting import is_a_persons_answer
from branchwise_pipelines.tables.starter.questions import guess_question
from branchwise_pipelines.tables.starter.roles import Roles
from branchwise_pipelines.tables.starter.sample import TableSample


def state_columns(texts: list[Column]) -> list[Column]:
    """Returns one conversation, if it is most of the text, or else the plain texts."""
    conversations = [column for column in texts if column.lists == column.filled]
    turns = max(conversations, key=lambda column: column.characters, default=None)
    plain = [column for column in texts if column not in conversations]
    is_most = turns and (not plain or turns.characters > 2 * sum(column.characters for column in plain))
    return [turns] if turns and is_most else plain


def mapping_lines(sample: TableSample, roles: Roles, questions: Iterable[str] | None = None) -> Iterator[str]:
    """`questions` are the lines of a question that was given, and needs no label."""
    state, labels, verdict = roles.state, roles.labels, roles.verdict
    if len(state) > 1 or roles.features:
        assumed = "all are known before the decision. Remove any that is not"
        in_order = sorted(state, key=sample.columns.index) if roles.features else state
        yield setting(4, "state", [column.name for column in in_order], assumed)
    elif state[0].lists == state[0].filled:
        yield setting(4, "turns", state[0].name, "a list of turns. Keep out any that give the answer away")
    else:
        yield setting(4, "state", state[0].name, "the text that the model reads")
    if roles.other_answers:
        listed = ", ".join(repr(column.name) for column in roles.other_answers[:30])
        yield f"    # Kept out of the state, since they look like further answers about the text: {listed}"
    for column, label in roles.leaks:
        yield f"    # Kept out of the state, since it gives {label.title!r} away: {column.name!r}"
    outer = [column for column in sample.columns if not column.is_in_a_list]
    unused = [column for column in outer if column not in (*state, *labels, verdict)]
    if any(RATER.intersection(split_words(column.name)) for column in unused):
        yield "    # one_row_per_rater: true  # if several raters judged each text"
    yield from _where(sample, roles._replace(labels=[]) if questions else roles)
    yield "    questions:"
    if questions:
        yield from questions
    elif verdict and roles.says_yes_or_no:
        yield from _question_on_a_verdict(labels[0], verdict)
    else:
        yield from _questions(labels, sample.rows - len(sample.faults))
    used = [*state, *labels]
    unused = [column for column in unused if not any(part.lies_inside(column) for part in used)]
    if unused:
        listed = ", ".join(repr(column.name) for column in unused[:30])
        yield f"    # Not used: {listed}. See `init --text` and `init --label`."


def _answered(column: Column) -> int:
    return column.filled + (column.empty_lists if column.tags else 0)


def _where(sample: TableSample, roles: Roles) -> Iterator[str]:
    readable = sample.rows - len(sample.faults)
    conditions: dict[str, Any] = {}
    reasons = []
    if len(roles.state) == 1 and (count := readable - roles.state[0].filled):
        column = roles.state[0]
        conditions[column.name] = {"none_of": ["", "[]"] if column.empty_lists else ""}
        reasons.append(f"{count:,} with no {column.title!r}")
    # A question that is answered wherever any is stands for them all.
    answered = len(set().union(*(column.rows for column in roles.labels)))
    for column in [column for column in roles.labels if column.filled == answered][:1]:
        gaps = {"": readable - column.filled if roles.says_yes_or_no else 0}  # its label words the question
        gaps["[]"] = 0 if column.tags else column.empty_lists
        gaps["-1"] = column.labels["-1"] if column.marks_gaps_with_minus_one else 0
        if any(gaps.values()):
            conditions[column.name] = {"none_of": [gap for gap, count in gaps.items() if count]}
            reasons.append(f"{sum(gaps.values()):,} with no {column.title!r}")
    for column in roles.labels:
        # Beside a list of people's answers, a list of whether each stands by it.
        status = sample.by_name.get(f"{column.name.removesuffix('.0')}.status")
        if status and column.name.endswith(".0") and "submitted" in status.labels and len(status.labels) > 1:
            conditions[f"{status.name}.0"] = ["submitted", ""]
            reasons.append("drafts and discarded answers")
    status = sample.by_name.get("status")
    if status and "discarded" in status.labels and status not in roles.labels:
        conditions[status.name] = {"none_of": "discarded"}
        reasons.append("those discarded")
    if roles.verdict:
        conditions[roles.verdict.name] = ["accept", "reject"] if roles.says_yes_or_no else ["accept"]
        reasons.append("those that the person skipped" if roles.says_yes_or_no else "those not accepted")
    if conditions:
        yield setting(4, "where", conditions, f"leave out rows: {', '.join(reasons)}")


def _question_on_a_verdict(label: Column, verdict: Column) -> Iterator[str]:
    yield "      applies:"
    yield setting(8, "type", "noul", "a person accepted or rejected each row's label")
    if len(label.labels) > 1:
        yield setting(8, "instructions_from", f"Is it about {{{label.name}}}?")
    else:
        yield setting(8, "instructions", f"Is it about {next(iter(label.spellings.values()))}?")
    yield setting(8, "label", verdict.name)
    yield setting(8, "positive", ["accept"])


def name_questions(labels: Sequence[Column]) -> list[str]:
    ids = ["_".join(column.words) for column in labels]
    return [
        name if name and ids.count(name) == 1 else column.name
        for column, name in zip(labels, ids, strict=True)
    ]


def _questions(labels: list[Column], rows: int) -> Iterator[str]:
    for column, name in zip(labels, name_questions(labels), strict=True):
        guess = guess_question(column)
        yield f"      {as_yaml(name)}:"
        notes = {
            "type": guess.reason,
            "instructions": "as the header words it"
            if guess.settings["instructions"] == column.question
            else "made from the column's name. Your own words teach it faster",
        }
        yield from (setting(8, key, value, notes.get(key, "")) for key, value in guess.settings.items())
        is_one_of_several = column.is_in_a_list and is_a_persons_answer(column.name)
        yield setting(8, "label", column.name, "the first person's answer" if is_one_of_several else "")
        if _answered(column) < rows:
            yield setting(8, "optional", "true", f"{rows - _answered(column):,} rows have no answer")


def as_yaml(value: Any) -> str:
    """Returns a value on one line, quoted unless it is a plain word, so that users' text stays text."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if isinstance(value, dict):
        pairs = ", ".join(f"{as_yaml(key)}: {as_yaml(item)}" for key, item in value.items())
        return "{" + pairs + "}"
    if not isinstance(value, str):
        return str(value)
    if re.fullmatch(r"[A-Za-z/][\w./-]*", value) and value != "null":
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def setting(indent: int, key: str, value: Any, assumed: str = "") -> str:
    line = f"{' ' * indent}{as_yaml(key)}: {as_yaml(value)}"
    return f"{line}  # assumed: {assumed}" if assumed else line
