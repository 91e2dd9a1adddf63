"""Finding the further rows of a header: a survey's wordings and ids, or a row of units or types."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from branchwise.rows.columns import fold, split_words

MAX_SUBHEADERS = 3
# No one column is enough, since a row of data may have a slip or a rare label.
_MIN_EVIDENCE = 3
# Only a wide header outweighs a cell like those below it, as in a column that someone filled down.
_AGAINST_DATA = 6
_MAX_CHARACTERS = 200
_AMOUNT_OR_DATE = re.compile(r"\W{0,3}\d[\d\W]*+(t[\d\W]+z?|[ap]m)?")
_CODE = re.compile(r"[^\s\d]*+\d\S*")
_NO_VALUE = re.compile(r"#?n[./]?a|nan|null|none|nil|\\n|unknown|missing|pending|tb[acd]|not? .*|#.*")

Sign = Literal["data", "name", "unit", "prompt", "new label", "gap", "title", "sentence", "question"]


def _key(text: str) -> str:
    """Returns the start of a cell in the form for comparing, in which a dash is as empty as a blank."""
    start = text[:_MAX_CHARACTERS]
    return fold(start) if re.search(r"\w", start) else ""


def _count_words(text: str) -> int:
    """Counts words, and each two characters of a script that has no spaces as one."""
    return len(text.split()) + len(re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]{2}", text))


def holds_words(text: str, name: str) -> bool:
    return f" {' '.join(split_words(name))} " in f" {' '.join(split_words(text))} "


def _compare(name: str, text: str, values: Sequence[str]) -> Sign | None:
    """Returns what a filled cell is, going by its column's name and the values below it."""
    key = _key(text)
    is_an_object = key.startswith("{") and values and not any(value.startswith("{") for value in values)
    if is_an_object or "".join(split_words(key)) == "".join(split_words(name)):
        return "name"
    if sum(bool(_AMOUNT_OR_DATE.fullmatch(value)) for value in values) > 0.8 * len(values):
        if _AMOUNT_OR_DATE.fullmatch(key):
            return "data"
        is_a_word = not (_NO_VALUE.fullmatch(key) or re.match(r"\S*\b\d", key))
        return "unit" if is_a_word and len(values) > 1 else None
    if not values or _NO_VALUE.fullmatch(key):
        return None
    if len(values) > 3 and all(map(_CODE.fullmatch, values)) and len(set(values)) == len(values):
        return None if re.search(r"\d", key) else "unit"
    length = _count_words(key)
    lengths = list(map(_count_words, values))
    is_a_prompt = key.endswith(("?", ":"))
    is_about_the_column = holds_words(key, name) and not any(holds_words(value, name) for value in values[:5])
    if len(values) > 3 and len(set(values)) <= 0.6 * len(values) and max(lengths) < 5:
        asks = is_a_prompt and not any(value.endswith(("?", ":")) for value in values)
        return "prompt" if asks or is_about_the_column or length > max(lengths) + 1 else "new label"
    if max(lengths) < 3:
        return None
    if length < max(3, min(4, *lengths)) and not text.rstrip().endswith((".", "!")):
        return "title"
    return "question" if is_a_prompt or is_about_the_column else "sentence"


def _evidence(names: Sequence[str], cells: Sequence[str], body: Sequence[Sequence[str]]) -> int:
    """Returns how strongly a row differs from those below it as a header would."""
    found: list[tuple[Sign | None, str]] = []
    for index, (name, text) in enumerate(zip_longest(names, cells, fillvalue="")):
        key = _key(text)
        values = [value for row in body if index < len(row) and (value := _key(row[index]))]
        if not key:
            found.append(("gap" if len(values) == len(body) > 1 else None, key))
        elif key not in values:
            found.append((_compare(name[:_MAX_CHARACTERS], text, values), key))
        # Under a name that spans columns, a ticked box holds its own title.
        elif len(set(values)) > 1 or all(map(str.strip, names[index : index + 2])):
            found.append(("data", key))
    signs = Counter(sign for sign, _ in found)
    units = {key for sign, key in found if sign == "unit"}
    evidence = 2 * (signs["name"] + signs["prompt"] + len(units)) + min(2, signs["new label"])
    # Columns called Q1 and Q2 need a wording.
    evidence += bool(
        signs["prompt"] and signs["question"] and sum(map(bool, map(_CODE.fullmatch, names))) > 1
    )
    evidence -= _AGAINST_DATA * signs["data"]
    if texts := signs["sentence"] + (0 if signs["prompt"] else signs["question"]):
        return evidence - (1 if units and signs["prompt"] else 2) * min(2, texts)
    # As in `Response` and `Open-Ended Response`, or `string` and `string`.
    words = Counter(
        word for sign, key in found if sign in ("title", "new label") for word in {*split_words(key)}
    )
    shares_a_word = max(words.values(), default=0) > 1
    has_a_title = shares_a_word or any(signs[sign] for sign in ("name", "unit", "prompt", "title"))
    return evidence + shares_a_word + min(2, (signs["gap"] + 1) // 2) * has_a_title


def count_subheaders(names: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    """Returns how many of a table's first rows belong to its header. In doubt, a row is data."""
    for count in range(min(MAX_SUBHEADERS, len(rows) - 1), 0, -1):
        *above, last = (_evidence(names, cells, rows[count:]) for cells in rows[:count])
        if last >= _MIN_EVIDENCE and all(evidence > 0 for evidence in above):
            return count
    return 0
