"""Telling a quoted field of several lines from two stray quotes that swallow the rows between them."""

import re
from collections import defaultdict

from branchwise.errors import InputError
from branchwise_pipelines.tables.header import Cells

_MAX_SHAPES = 1000
# A column has shown the shapes that it takes once it has this many rows for each.
_MIN_ROWS_A_SHAPE = 10


def valid_rows(separator: str) -> re.Pattern[str]:
    """Returns a pattern for rows as RFC 4180 has them: a field that holds a quote is itself quoted."""
    ends = re.escape(separator) + r"\n"
    field = rf'(?: *+"(?:[^"]++|"")*+"|[^"{ends}]*+)'
    return re.compile(rf"{field}(?:[{ends}]{field})*+")


def _shape(text: str) -> str:
    """Returns a cell in a form that all of a column's dates share, or its numbers, or one label's rows."""
    return re.sub(r"\d+", "0", text[:100].strip(' "').casefold())


class QuoteWatch:
    """Watches for quotes that were left unescaped, two of which swallow the rows between.

    A valid file can look the same, so it is refused only if it also breaks the rules of quoting.
    """

    def __init__(self, name: str, separator: str, is_spaced: bool) -> None:
        """`is_spaced` says that the file puts a space after its separators."""
        self._name = name
        self._separator = separator
        self._is_spaced = is_spaced
        self._valid = valid_rows(separator)
        self._suspect_line = 0
        self._has_bare_quotes = False
        self._rows = 0
        self._shapes: dict[int, set[str]] = defaultdict(set)

    def is_first_suspect(self, line: int, written: str, cells: Cells, fits: bool) -> bool:
        if self._rows < _MAX_SHAPES:
            self._rows += 1
            for index, text in enumerate(cells):
                self._shapes[index].add(_shape(text))
        if '"' not in written:
            return False
        if not self._valid.fullmatch(written):
            self._has_bare_quotes = True
        has_line_breaks = any("\n" in text for text in cells)
        is_first = has_line_breaks and not self._suspect_line and self._looks_like_rows(written, cells)
        if is_first:
            self._suspect_line = line
        if (has_line_breaks and not fits) or (self._suspect_line and self._has_bare_quotes):
            raise InputError(
                f"{self._name}, line {self._suspect_line if fits else line}: a quoted field runs over what "
                "look like further rows. Set the source's `quotes: false` if quotes in this file are plain "
                "text, or `quotes: true` if they are not."
            )
        return is_first

    def _looks_like_rows(self, written: str, cells: Cells) -> bool:
        """Whether each line is as wide as a row, with cells that suit the columns that they would be in."""
        rows = [line.split(self._separator) for line in written.removesuffix("\n").split("\n")]
        if len(cells) == 1 or any(len(row) != len(cells) for row in rows):
            return False
        quoted = next(index for index, text in enumerate(cells) if "\n" in text)
        swallowed = [(index, text) for row in rows[1:] for index, text in enumerate(row[:quoted])]
        swallowed += [(index, row[index]) for row in rows[:-1] for index in range(quoted + 1, len(row))]
        strange = [(index, text) for index, text in swallowed if _shape(text) not in self._shapes[index]]
        if not self._is_spaced and any(re.match(r" +\S", text) for _, text in strange):
            return False  # the separator is a sentence's punctuation
        if any(text.strip() and (index, text) not in strange for index, text in swallowed):
            return True
        if any(self._rows >= _MIN_ROWS_A_SHAPE * len(self._shapes[index]) for index, _ in strange):
            return False
        # Too few rows to tell. In prose, a comma may also end a line or mark thousands.
        divides = re.search(r",(?!\n|$|(?<=\d,)\d{3}\b)", cells[quoted])
        return self._separator != "," or bool(divides and len(swallowed) > 1)
