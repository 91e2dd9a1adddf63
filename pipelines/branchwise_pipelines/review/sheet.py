"""The review sheet, as CSV or Excel. `ingest/reviews.py` reads it back."""

import io
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xlsxwriter
from xlsxwriter.utility import xl_range_abs

from branchwise.contract.hashing import content_key
from branchwise.contract.records import Record
from branchwise.errors import InputError
from branchwise.rows.columns import fold
from branchwise_pipelines.ingest.reviews import KEY, SUGGESTED, Part, review_key, spell_answers
from branchwise_pipelines.tables.formulas import inert_csv

# A spreadsheet's cell holds 32,767 units of UTF-16, and a character may take two.
CELL_CHARACTERS = 16_000
_STATE = "text"


class SheetRow(NamedTuple):
    """A record, why it is in the sheet, and what is suggested for its questions."""

    part: Part
    place: str
    record: Record
    suggestions: dict[str, np.ndarray]
    """Log-probabilities by question id."""


def _shown(state: Any) -> str:
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False, indent=1)
    if len(text) > CELL_CHARACTERS:
        return f"{text[:CELL_CHARACTERS]} ... ({len(text):,} characters in all: see the source)"
    return text


def _cells(row: SheetRow, name: str) -> tuple[str | None, float | None, str | None]:
    """Returns a question's suggested answer, that one's probability, and the real label so far."""
    question = row.record.questions.get(name)
    if question is None:
        return None, None, None
    answers = spell_answers(question)
    label = answers[question.gold()] if question.has_real_label else None
    log_p = row.suggestions.get(name)
    if log_p is None:
        return None, None, label
    return answers[int(log_p.argmax())], round(float(np.exp(log_p.max())), 2), label


def _table(rows: Sequence[SheetRow]) -> tuple[dict[str, list[Any]], dict[str, list[str]]]:
    """Returns the columns by name, and the answers to each question that is the same in every row."""
    ids = list(dict.fromkeys(name for row in rows for name in row.record.questions))
    title = _STATE if _STATE not in map(fold, ids) else "state"
    columns: list[tuple[str, list[Any]]] = [(title, [_shown(row.record.state) for row in rows])]
    menus = {}
    for name in ids:
        asked = [row.record.questions.get(name) for row in rows]
        if len({content_key(question) for question in asked if question}) == 1:
            menus[name] = spell_answers(next(filter(None, asked)))
        else:
            spelled = [
                each and f"{_shown(each.instructions or '')} ({' | '.join(spell_answers(each))})"
                for each in asked
            ]
            columns.append((f"{name} asks", spelled))
        suggested, chances, labels = map(list, zip(*(_cells(row, name) for row in rows), strict=True))
        columns.append((name, [None] * len(rows)))
        columns += [(name + SUGGESTED, suggested), (f"{name} probability", chances)]
        if any(labels):
            columns.append((f"{name} now", labels))
    columns.append(("source", [row.place for row in rows]))
    columns.append((KEY, [review_key(row.part, row.record.state_hash()) for row in rows]))
    name, count = Counter(fold(name) for name, _ in columns).most_common(1)[0]
    if count > 1:
        raise InputError(f"Two columns of the sheet would be named {name!r}. Rename the question.")
    return dict(columns), menus


def as_csv(rows: Sequence[SheetRow]) -> bytes:
    return inert_csv(_table(rows)[0])


def as_excel(rows: Sequence[SheetRow]) -> bytes:
    """Each answer's cell offers a list. Cells are text, so editing one makes no formula or date."""
    columns, menus = _table(rows)
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("review")
        lists = workbook.add_worksheet("answers")
        as_text = {"num_format": "@", "text_wrap": True, "valign": "top"}
        text = workbook.add_format(as_text)
        header = workbook.add_format(as_text | {"bold": True})
        tinted = {"bg_color": "#FFF8DC", "border": 1, "border_color": "#DDDDDD"}
        to_fill = workbook.add_format(as_text | tinted)
        figure = workbook.add_format({"valign": "top"})
        sheet.freeze_panes(1, 0)
        for column, (name, cells) in enumerate(columns.items()):
            sheet.set_column(column, column, 28 if column else 70)
            sheet.write_string(0, column, name, header)
            for line, cell in enumerate(cells, start=1):
                if isinstance(cell, float):
                    sheet.write_number(line, column, cell, figure)
                elif cell is not None:
                    sheet.write_string(line, column, cell, text)
                elif name + SUGGESTED in columns:
                    sheet.write_blank(line, column, None, to_fill)
        for column, (name, answers) in enumerate(menus.items()):
            for line, answer in enumerate(answers):
                lists.write_string(line, column, answer, text)
            source = f"=answers!{xl_range_abs(0, column, len(answers) - 1, column)}"
            filled = list(columns).index(name)
            sheet.data_validation(1, filled, len(rows), filled, {"validate": "list", "source": source})
    return content.getvalue()
