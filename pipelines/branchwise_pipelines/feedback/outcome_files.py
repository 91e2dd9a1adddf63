"""Outcomes from any file that a recipe reads. It is taken whole or not at all."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from branchwise.contract.json import check_json
from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.decision_log import ID_PATTERN, DecisionLog, Outcome, dump_line
from branchwise.rows.columns import Values, cell, fold, get_text, is_blank
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise.rows.values import TRUTH, label_key
from branchwise_pipelines.feedback import OutcomesAdded
from branchwise_pipelines.recipe.load import apply_override
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.inputs import Input

OUTCOMES_A_FILE = 100_000
COLUMNS = tuple(Outcome.model_fields)
_ID_SPELLINGS = ("request_id", "request id", "request-id", "requestid")


def request_id(text: Any) -> str:
    lowered = get_text(text).lower()
    if not re.match(ID_PATTERN, lowered):
        raise InputError(
            f"{get_text(text)[:60]!r} is not a request id. Give the response's x-typesafe-request-id: "
            "req_ and 32 hex digits."
        )
    return lowered


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", fold(name))


def _parse_overrides(overrides: Sequence[str]) -> tuple[Layout, dict[str, str]]:
    """Returns the layout, and the columns that were given for our names."""
    keys: dict[str, Any] = {}
    renamed = {}
    for override in overrides:
        name, _, column = override.partition("=")
        if name in COLUMNS and column:
            renamed[name] = column
        else:
            apply_override(keys, override)
    return validated(Layout, keys), renamed


def _select_columns(values: Values, renamed: Mapping[str, str]) -> Values:
    """Finds our columns with or without their underscores."""
    cells = {name: cell(values, column) for name, column in renamed.items()}
    for name in COLUMNS:
        if name in renamed:
            continue
        columns = [column for column in values if _plain(column) == _plain(name)]
        if len(columns) > 1:
            raise InputError(f"{columns[0]!r} and {columns[1]!r} both look like {name}. Give {name}=COLUMN.")
        if columns:
            cells[name] = values[columns[0]]
    if "request_id" not in cells:
        raise InputError(
            f"there is no request_id among {', '.join(map(repr, values))}. Give request_id=COLUMN."
        )
    return cells


def _parse_outcome(values: Values, question: str | None) -> Outcome | None:
    given = {name: value for name, value in values.items() if not is_blank(value)}
    given["request_id"] = request_id(values["request_id"])
    if not given.keys() & {"label", "was_right"}:
        return None
    if "question" not in given and question is None:
        raise InputError("it names no question. Fill in a column `question`, or give --question ID.")
    given["question"] = get_text(given.get("question", question))
    label = given.get("label")
    if isinstance(label, float):  # a data frame's column of positions with gaps
        given["label"] = int(label) if label.is_integer() else str(label)
    if "was_right" in given:
        key = label_key(get_text(given["was_right"]))
        if key not in TRUTH:
            raise InputError(f"was_right is {key[:60]!r}. Write yes or no.")
        given["was_right"] = TRUTH[key]
    if "revision" in given:
        key = label_key(get_text(given["revision"]))
        if key.removeprefix("-").isdecimal():
            given["revision"] = int(key)
    try:
        check_json(given)
    except ValueError as error:
        raise InputError(str(error)) from None
    return validated(Outcome, given)


def read_outcomes(location: str, overrides: Sequence[str], question: str | None) -> tuple[list[Outcome], int]:
    """Returns the outcomes, and how many rows have none yet."""
    outcomes = []
    blank = 0
    has_column = False
    layout, renamed = _parse_overrides(overrides)
    for file in list_files(".", location, any_suffix=bool(layout.format)):
        for row in Input(file, layout, Wanted(list(renamed.values()), True, _ID_SPELLINGS)).rows():
            with error_prefix(f"{file.name}, line {row.line}"):
                if row.fault:
                    raise InputError(row.fault)
                values = _select_columns(row.values, renamed)
                if outcome := _parse_outcome(values, question):
                    outcomes.append(outcome)
                else:
                    blank += 1
            has_column |= "label" in values or "was_right" in values
    if blank and not has_column:
        raise InputError(
            f"{location} has no column `label` or `was_right`. Give label=COLUMN or was_right=COLUMN."
        )
    return outcomes, blank


def add_outcomes(
    log: DecisionLog, location: str, overrides: Sequence[str], question: str | None
) -> OutcomesAdded:
    outcomes, blank = read_outcomes(location, overrides, question)
    redactor = log.manifest().redactor()
    for start in range(0, len(outcomes), OUTCOMES_A_FILE):
        batch = outcomes[start : start + OUTCOMES_A_FILE]
        log.append("outcomes", (dump_line(outcome.received(redactor)) for outcome in batch))
    return OutcomesAdded(stored=len(outcomes), blank=blank)
