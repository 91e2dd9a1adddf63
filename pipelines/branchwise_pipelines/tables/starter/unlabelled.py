"""The question for rows that have no labels: its options come from a flag or a file."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError
from branchwise.formats.yaml import parse_yaml
from branchwise.rows.columns import fold, get_text, is_id, trimmed
from branchwise_pipelines.tables.files import DataFile, list_files
from branchwise_pipelines.tables.starter.mapping import as_yaml, setting

CHAT_TEACHER = "chat:HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION_ID = "intent"
_USUAL_QUESTION = "What is this about?"
_HEADERS = {"option", "intent", "label", "name", "category", "class", "topic", "answer"}
# Titles that are just as likely to be an option.
_DOUBTFUL = {"name", "class", "answer"}
_DESCRIBES = ("descr", "defin", "meaning")
_OTHER_TITLES = (*_DESCRIBES, "expla", "example", "note", "detail", "what ", "when ", "criteri")
_BEFORE_A_DESCRIPTION = re.compile(r":[\s\u200b\u2060\ufeff]|[\t\uff1a]")
# A Markdown fence, Excel's note of the separator, or an exporter's `# Source: ...`.
_NO_OPTION = re.compile(r"```|sep=.?$|# \w+: ")
_ABOVE_THE_HEADER = 3
_MAX_BYTES = 2**20

Options = dict[str, str | None]


class Menu(NamedTuple):
    """The question that `init` was given."""

    options: Options
    instructions: str | None = None
    note: str = ""
    """What was assumed in reading the options."""


def _names_the_options(title: str) -> bool:
    word = fold(title).removesuffix(" name").removesuffix("_name")
    return word in _HEADERS or word.removesuffix("s") in _HEADERS or word in ("categories", "classes")


def _is_header(rows: Sequence[Sequence[str]], number: int, follows_a_gap: bool, origin: str) -> bool:
    """Whether a row names the columns, and is not an option that happens to be called `answer` or `label`."""
    row = rows[number]
    name = next((index for index, title in enumerate(row) if _names_the_options(title)), None)
    if name is None:
        return False
    others = [title for index, title in enumerate(row) if title and index != name]
    if any(fold(title).startswith(_OTHER_TITLES) or is_id(title) for title in others):
        return True
    if not (follows_a_gap or all(map(_speaks_of_the_list, rows[:number]))):
        return False
    options = [cells[name] for cells in rows[number + 1 :] if len(cells) > name and cells[name]]
    if all(option[0].isupper() != row[name][0].isupper() for option in options):
        return True
    is_doubtful = fold(row[name]) in _DOUBTFUL
    is_described = any(len(title.split()) > 2 for title in others)
    if not (is_doubtful or is_described):
        return True
    if (name > 0 and is_described) or (
        is_doubtful and (is_described or any(map(_names_the_options, options)))
    ):
        return False
    raise InputError(
        f"{origin}: {row[name]!r} may be a header or an option. Make the first row a header that starts "
        "with `option`."
    )


def _speaks_of_the_list(row: Sequence[str]) -> bool:
    """Whether a row is a title such as `Our intents`."""
    words = " ".join(row).split()
    return len(words) > 1 and sum(map(bool, row)) == 1 and any(map(_names_the_options, words))


def _named_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Returns each row's name and description. Among several other columns, the title must say which."""
    name = next(index for index, title in enumerate(header) if _names_the_options(title))
    others = [index for index, title in enumerate(header) if title and index != name and not is_id(title)]
    described = [index for index in others if fold(header[index]).startswith(_DESCRIBES)]
    indices = [name, *(described or others * (len(others) == 1))[:1]]
    return [[row[index] if index < len(row) else "" for index in indices] for row in rows]


def _read_rows(file: DataFile) -> list[list[str]]:
    """Returns each row's cells: a name, and perhaps a description."""
    if file.format == "excel":
        try:
            with file.seekable() as stream:
                sheet = CalamineWorkbook.from_filelike(io.BytesIO(stream.read())).get_sheet_by_index(0)
        except CalamineError as error:
            raise InputError(f"Cannot read {file.name}: {error}") from None
        return [list(map(get_text, row)) for row in sheet.to_python()]
    with file.text("utf-8-sig") as stream:
        text = stream.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise InputError(f"{file.name} is too large to be a list of options. Is it the file of rows?")
    name = file.name.lower()
    if name.endswith((".json", ".yaml", ".yml")):
        listed = parse_yaml(text, file.name)
        pairs = listed.items() if isinstance(listed, dict) else ((item, "") for item in listed or ())
        rows = [[item, description or ""] for item, description in pairs]
        if isinstance(listed, str) or not all(isinstance(cell, str) for row in rows for cell in row):
            raise InputError(f"{file.name} must be a list of names, or map each name to its description.")
        return rows
    if name.endswith((".csv", ".tsv")):
        lines = text.splitlines()
        separator = max(",;\t|", key=lambda sign: sum(sign in line for line in lines) + (sign == "\t") / 2)
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    return [_BEFORE_A_DESCRIPTION.split(line, 1) for line in text.splitlines()]


def _options(rows: Sequence[Sequence[str]], origin: str) -> Options:
    options: Options = {}
    for name, *rest in rows:
        if not name:
            raise InputError(f"{origin}: the row after {len(options)} options has no name. Fill it in.")
        if fold(name) in map(fold, options):
            raise InputError(f"{origin}: {name!r} is there twice. List each option once.")
        options[name] = next(filter(None, rest), None)
        if len(options) > MAX_OPTIONS:
            raise InputError(
                f"{origin} has more than {MAX_OPTIONS} options, the most that a choice can offer."
            )
    if len(options) < 2:
        raise InputError(
            f"{origin} needs two or more options: in a flag with commas between, in a file one a line."
        )
    return options


def read_menu(names: Sequence[str], path: str | None, instructions: str | None) -> Menu:
    if path is None:
        listed = [
            trimmed(name) for text in names for name in (text.split(",") if len(names) == 1 else [text])
        ]
        return Menu(_options([[name] for name in listed if name], "--options"), instructions)
    file = list_files(".", path, any_suffix=True)[0]
    try:
        lines = [list(map(trimmed, row)) for row in _read_rows(file)]
    except InputError as error:
        raise InputError(str(error).partition(", or set the source's")[0]) from None
    numbers = [number for number, row in enumerate(lines) if any(row) and not _NO_OPTION.match(row[0])]
    rows = [lines[number] for number in numbers]
    if file.format == "excel" or file.name.lower().endswith((".csv", ".tsv")):
        for number, header in enumerate(rows[: _ABOVE_THE_HEADER + 1]):
            # An empty line sets a title apart, unless one follows every row.
            follows_a_gap = (
                number > 0 and numbers[number] - 1 not in numbers and numbers[number] + 1 in numbers
            )
            if _is_header(rows, number, follows_a_gap, file.name):
                skipped = ", ".join(repr(" ".join(row)[:40]) for row in rows[: number + 1])
                options = _options(_named_columns(header, rows[number + 1 :]), file.name)
                return Menu(options, instructions, f"these rows are a title or a header: {skipped}")
    return Menu(_options(rows, file.name), instructions)


def question_lines(menu: Menu, label: str | None) -> Iterator[str]:
    yield f"      {as_yaml(label or QUESTION_ID)}:"
    yield setting(8, "type", "choice")
    assumed = "" if menu.instructions else "a question in your own words gets better answers. See --question"
    yield setting(8, "instructions", menu.instructions or _USUAL_QUESTION, assumed)
    yield f"        criteria:  # assumed: {menu.note}" if menu.note else "        criteria:"
    for name, description in menu.options.items():
        yield setting(10, name, description) if description else f"          {as_yaml(name)}: null"
    if label:
        yield setting(8, "label", label, "the teacher answers where it is empty")
