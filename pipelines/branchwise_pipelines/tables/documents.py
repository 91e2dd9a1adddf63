"""Folders with a text file for each row, and often a folder for each class."""

import csv
import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from branchwise.rows.columns import parse_split_name

MAX_PEEKED_FILES = 8
PEEKED_BYTES = 8192
MIN_FILES_IN_A_CLASS = 3
_LINES = 20
_TEXT_SUFFIX = re.compile(r"(\.(txt|text|md|eml|\d*))?", re.IGNORECASE)
_UNLABELLED = re.compile(r"unsup(ervised)?|unlabell?ed", re.IGNORECASE)


def is_named_as_text(name: str) -> bool:
    return bool(_TEXT_SUFFIX.fullmatch(posixpath.splitext(name)[1]))


def are_in_classes(names: Sequence[str]) -> bool:
    sizes = Counter(parts[0] for parts in find_classes(names) if parts)
    return sum(size >= MIN_FILES_IN_A_CLASS for size in sizes.values()) > 1


def are_tables(starts: Sequence[str], in_classes: bool) -> bool:
    """Whether files that start so hold rows: they share a header, a width, or the marks of a format.

    Greetings and transcripts look a little so, and where folders sort many files, that is not enough.
    """
    files = [lines for start in starts if (lines := list(filter(str.strip, start.splitlines()))[:_LINES])]
    firsts = {lines[0] for lines in files}
    if all(line.startswith("{") or "__label__" in line for line in firsts):
        return True
    is_a_header = len(firsts) == 1 and re.fullmatch(r"\w+(, \w+)*", min(firsts).replace('"', ""))
    if is_a_header and not in_classes and all(len(lines) > 1 for lines in files):
        return True
    if in_classes and len(firsts) > 1 and any(len(lines) < _LINES for lines in files):
        return False
    for separator in ",\t;|":
        rows = [cells for lines in files for cells in csv.reader(lines, delimiter=separator) if cells]
        # In prose, a space follows a comma.
        widths = Counter(len(cells) for cells in rows if len(cells) > 1 and cells[-1][:1] not in (" ", ""))
        if len(rows) >= 2 * len(files) and max(widths.values(), default=0) > 0.6 * len(rows):
            return True
    return False


def find_classes(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Returns each file's folders from its class down, without those that wrap all or name a split."""
    folders = [tuple(part for part in name.split("/")[:-1] if "=" not in part) for name in names]
    while any(len(parts) > 1 for parts in folders):
        tops = {parts[0] for parts in folders if parts}
        if len(tops) > 1 and not all(map(parse_split_name, tops)):
            break
        folders = [parts[1:] for parts in folders]
    return [() if parts and _UNLABELLED.fullmatch(parts[0]) else parts for parts in folders]
