"""When two questions are the same one, though a caller spelled it otherwise or changed its menu."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import regex

from branchwise.contract.content import as_text
from branchwise.contract.requests import Noul, NoulCriteria, Question, Score

# A number keeps its point and its sign, so that 1.5 is not 15.
_SPACING_AND_PUNCTUATION = regex.compile(r"(?!(?<=\d)[.,]\d|(?<!\w)-\d)[\p{P}\p{Cf}\s]")
_LONGEST_REMEMBERED = 200
_LONGEST_LOOSENED = 1_000_000


def _loosened(text: str) -> str:
    return str(_SPACING_AND_PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold()))


_remembered = lru_cache(2**14)(_loosened)


def loosely(content: Any) -> str:
    """The text without its letter case, spacing and punctuation."""
    text = "" if content is None else as_text(content)
    if len(text) > _LONGEST_LOOSENED:  # it is past every token limit, and about to be refused
        return text
    return _remembered(text) if len(text) <= _LONGEST_REMEMBERED else _loosened(text)


def wording_of(question: Question) -> tuple[str, ...]:
    """What it asks, apart from its menu. A Noul's descriptions are part of that."""
    if isinstance(question, Noul):
        sides = question.criteria or NoulCriteria()
        return loosely(question.instructions), loosely(sides.true), loosely(sides.false)
    return (loosely(question.instructions),)


def menu_of(question: Question) -> list[str]:
    """Each outcome's name as a person would give it: a level goes by its text."""
    return list(map(as_text, question.criteria)) if isinstance(question, Score) else question.outcomes


def pair_options(known: Sequence[str], asked: Sequence[str]) -> dict[int, int]:
    """From positions in `asked` to those in `known`. Names such as C and C# match only exactly."""
    exact = {name: position for position, name in enumerate(known)}
    pairs = {position: exact[name] for position, name in enumerate(asked) if name in exact}
    taken = set(pairs.values())
    free = [(loosely(name), position) for position, name in enumerate(known) if position not in taken]
    unpaired = [(loosely(name), position) for position, name in enumerate(asked) if position not in pairs]
    repeats, by_name = Counter(name for name, _ in free + unpaired), dict(free)
    for name, position in unpaired:
        if name in by_name and repeats[name] == 2:
            pairs[position] = by_name[name]
    return pairs


def menu_likeness(known: Question, asked: Question, is_worded_alike: bool = True) -> float:
    """From 0, for another menu, to 1 for the same. A subset or a few added options lie between."""
    known_menu, asked_menu = menu_of(known), menu_of(asked)
    shared = len(pair_options(known_menu, asked_menu))
    # Under other words, a long menu is not the short one that it happens to contain.
    compared = min(len(known_menu), len(asked_menu)) if is_worded_alike else len(asked_menu)
    return shared / (len(known_menu) + len(asked_menu) - shared) if 2 * shared >= compared else 0.0
