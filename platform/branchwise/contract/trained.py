"""The questions that a model trained on, and which of them a caller's question is.

Two questions are the same one even if a caller spelled it otherwise, or changed its menu.
"""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import regex
from pydantic import BaseModel, Field

from branchwise.contract.hashing import content_key
from branchwise.contract.json import as_text
from branchwise.contract.requests import Choice, Noul, NoulCriteria, Question, Score
from branchwise.contract.wrappers import unwrap_question

# A number keeps its point and its sign, so that 1.5 is not 15.
_SPACING_AND_PUNCTUATION = regex.compile(r"(?!(?<=\d)[.,]\d|(?<!\w)-\d)[\p{P}\p{Cf}\s]")
_MAX_CACHED_LENGTH = 200
_MAX_LOOSENED_LENGTH = 1_000_000

# An id with more forms than this is asked differently in each record, and its forms are users' data.
MAX_FORMS = 20
# But a form that this many records share is a question of its own.
RECURRING_FROM = 10
MAX_QUESTIONS = 1000
_ANY = "*"
_ANY_CRITERIA = {"choice": {_ANY: None}, "score": [_ANY], "noul": None}

QuestionPart = Literal["instructions", "criteria"]


def _loosened(text: str) -> str:
    return str(_SPACING_AND_PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold()))


_remembered = lru_cache(2**14)(_loosened)


def loosely(content: Any) -> str:
    """Returns the text without its letter case, spacing and punctuation."""
    text = "" if content is None else as_text(content)
    if len(text) > _MAX_LOOSENED_LENGTH:  # it is past every token limit, and about to be refused
        return text
    return _remembered(text) if len(text) <= _MAX_CACHED_LENGTH else _loosened(text)


def _is_spelled_alike(given: Any, trained: Any, unwraps: bool) -> bool:
    """A wrapped question is the plain one. Two wrapped ones must agree in every part."""
    if unwraps and isinstance(given, dict) != isinstance(trained, dict):
        given, trained = unwrap_question(given), unwrap_question(trained)
    return loosely(given) == loosely(trained)


def get_wording(question: Question) -> tuple[str, ...]:
    """Returns what the question asks, apart from its menu. A Noul's descriptions are part of that."""
    if isinstance(question, Noul):
        sides = question.criteria or NoulCriteria()
        return loosely(question.instructions), loosely(sides.true), loosely(sides.false)
    return (loosely(question.instructions),)


def get_menu(question: Question) -> list[str]:
    """Returns each outcome's name as a person would give it: a level goes by its text."""
    return list(map(as_text, question.criteria)) if isinstance(question, Score) else question.outcomes


def pair_options(known: Sequence[str], asked: Sequence[str]) -> dict[int, int]:
    """Maps positions in `asked` to those in `known`. Names such as C and C# match only exactly."""
    exact = {name: position for position, name in enumerate(known)}
    pairs = {position: exact[name] for position, name in enumerate(asked) if name in exact}
    taken = set(pairs.values())
    free = [(loosely(name), position) for position, name in enumerate(known) if position not in taken]
    unpaired = [(loosely(name), position) for position, name in enumerate(asked) if position not in pairs]
    repeats = Counter(name for name, _ in free + unpaired)
    by_name = dict(free)
    for name, position in unpaired:
        if name in by_name and repeats[name] == 2:
            pairs[position] = by_name[name]
    return pairs


def menu_likeness(known: Question, asked: Question, is_worded_alike: bool = True) -> float:
    """Returns 0 for another menu and 1 for the same. A subset or a few added options lie between."""
    known_menu = get_menu(known)
    asked_menu = get_menu(asked)
    shared = len(pair_options(known_menu, asked_menu))
    # Under other words, a long menu is not the short one that it happens to contain.
    compared = min(len(known_menu), len(asked_menu)) if is_worded_alike else len(asked_menu)
    return shared / (len(known_menu) + len(asked_menu) - shared) if 2 * shared >= compared else 0.0


def rename_options(names: Sequence[str], renamed: Mapping[str, str], menu: Sequence[str] = ()) -> list[str]:
    """Returns each option's latest name. One that is on the `menu` is that option, whatever it once was."""
    latest = dict(zip(menu, menu, strict=True))
    latest |= {old: new for old, new in renamed.items() if old not in latest}
    pairs = pair_options(list(latest), names)
    targets = list(latest.values())
    return [targets[pairs[index]] if index in pairs else name for index, name in enumerate(names)]


class TrainedQuestion(BaseModel):
    """A question that a model trained on, as its checkpoint remembers it."""

    id: str
    question: Question
    rewordings: list[str] = []
    varies: list[QuestionPart] = []
    """What differed from record to record. `question` holds a placeholder for it."""
    schema_first: bool = False
    """Whether it keeps the schema-first layout from an ancestor, however few options it has."""
    superseded: bool = False
    """Whether it is an ancestor's question whose menu has since changed."""
    renamed: dict[str, str] = Field(default={}, exclude_if=lambda names: not names)
    """For a Choice, the option that each earlier name became. A name mapped to itself was added."""

    @classmethod
    def build(
        cls, name: str, content: Mapping[str, Any], varies: Sequence[QuestionPart] = ()
    ) -> "TrainedQuestion":
        question = {key: content.get(key) for key in ("type", "instructions", "criteria")}
        placeholders = {"instructions": _ANY, "criteria": _ANY_CRITERIA[content["type"]]}
        question |= {part: placeholders[part] for part in varies}
        return cls.model_validate({"id": name, "question": question, "varies": varies})

    @classmethod
    def make_wildcard(cls, kind: str) -> "TrainedQuestion":
        """Returns a placeholder that stands for the unlisted questions of that type."""
        return cls.build(kind, {"type": kind}, ["instructions", "criteria"])

    @property
    def is_wildcard(self) -> bool:
        return self.id == self.question.type and len(self.varies) == 2

    def is_same_as(self, other: "TrainedQuestion") -> bool:
        return self.varies == other.varies and content_key(self.question) == content_key(other.question)

    def is_schema_first(self, threshold: int) -> bool | None:
        """Whether it goes before the state. None where its menu varied, and with it perhaps its layout."""
        if "criteria" in self.varies:
            return None
        return self.schema_first or len(self.question.outcomes) >= threshold

    def rename(self, options: Sequence[str]) -> list[str]:
        """Returns the options by their names on its menu. One that it never had stays as it is."""
        return rename_options(options, self.renamed, self.question.outcomes)

    def recall_names(self, earlier: Iterable["TrainedQuestion"]) -> Question:
        """Returns its question with each renamed option under the name that an earlier model knew."""
        if not (self.renamed and isinstance(self.question, Choice)):
            return self.question
        alike = (known for known in earlier if known.id == self.id or known.is_worded_like(self.question))
        offered = {name for known in alike if not known.superseded for name in known.question.outcomes}
        former = {new: old for old, new in reversed(self.renamed.items()) if old in offered}
        criteria = {
            name if name in offered else former.get(name, name): description
            for name, description in self.question.criteria.items()
        }
        return self.question.model_copy(update={"criteria": criteria})

    def is_worded_like(self, asked: Question, unwraps: bool = True) -> bool:
        wordings = (self.question.instructions, *self.rewordings)
        is_same = any(_is_spelled_alike(asked.instructions, one, unwraps) for one in wordings)
        if not (is_same or "instructions" in self.varies):
            return False
        return get_wording(self.question)[1:] == get_wording(asked)[1:] or "criteria" in self.varies


class Match(NamedTuple):
    """The trained question that is nearest to a caller's."""

    trained: TrainedQuestion
    is_same_question: bool
    """False where the two share only the wording, or only the menu."""

    def new_options(self, asked: Question) -> list[str]:
        """Returns the asked options that training never offered, or described otherwise."""
        known = self.trained.question
        if "criteria" in self.trained.varies:
            return []
        known_menu = get_menu(known)
        menu = get_menu(asked)
        pairs = pair_options(known_menu, menu)
        if isinstance(known, Choice) and isinstance(asked, Choice):
            pairs = {
                position: other
                for position, other in pairs.items()
                if loosely(asked.criteria[menu[position]]) == loosely(known.criteria[known_menu[other]])
            }
        return [name for position, name in enumerate(menu) if position not in pairs]

    def find_places(self, asked: Question) -> list[int] | None:
        """Returns each outcome's place on the trained menu, if `asked` is that question with all of it."""
        menu = get_menu(self.trained.question)
        is_whole = self.is_same_question and not self.trained.varies and len(asked.outcomes) == len(menu)
        if not is_whole or self.new_options(asked):
            return None
        pairs = pair_options(menu, get_menu(asked))
        return [pairs[position] for position in range(len(menu))]

    def respelled(self, asked: Question, unwraps: bool) -> Question:
        """Returns `asked` with training's case, spacing and punctuation. Its options keep their order."""
        known = self.trained.question
        wordings = (
            [] if "instructions" in self.trained.varies else [known.instructions, *self.trained.rewordings]
        )
        changes = {"instructions": _spelling(asked.instructions, wordings, unwraps)}
        if "criteria" in self.trained.varies:
            return asked.model_copy(update=changes)
        pairs = pair_options(get_menu(known), get_menu(asked))
        if isinstance(known, Choice) and isinstance(asked, Choice):
            names = known.outcomes
            changes["criteria"] = {}
            for position, (name, description) in enumerate(asked.criteria.items()):
                name = names[pairs[position]] if position in pairs else name
                changes["criteria"][name] = _spelling(description, [known.criteria.get(name)])
        elif isinstance(known, Score) and isinstance(asked, Score):
            changes["criteria"] = [
                known.criteria[pairs[position]] if position in pairs else level
                for position, level in enumerate(asked.criteria)
            ]
        elif self.is_same_question:
            changes["criteria"] = known.criteria
        return asked.model_copy(update=changes)


def _spelling(given: Any, trained: Sequence[Any], unwraps: bool = False) -> Any:
    if given in trained:
        return given
    return next((content for content in trained if _is_spelled_alike(given, content, unwraps)), given)


def _evidence(is_alike: bool, varies: bool) -> int:
    if not is_alike:
        return 0
    return 1 if varies else 2


def nearest(questions: Iterable[TrainedQuestion], asked: Question, unwraps: bool = True) -> Match | None:
    """Returns the trained question that is most like `asked`, or None if none is close.

    A part that training held fixed counts for more than one that varied. A tie goes to the first. With
    `unwraps`, a question inside a client's wrapper counts as the plain one.
    """
    best = None
    best_rank = (2, -1, 0.0)
    for trained in questions:
        if trained.question.type != asked.type:
            continue
        wording = _evidence(trained.is_worded_like(asked, unwraps), "instructions" in trained.varies)
        has_any_menu = "criteria" in trained.varies
        likeness = 0.0 if has_any_menu else menu_likeness(trained.question, asked, wording == 2)
        menu = _evidence(has_any_menu or likeness > 0, has_any_menu)
        # It breaks a tie between trained questions that differ only in case or punctuation.
        known = trained.question
        verbatim_parts = (known.instructions == asked.instructions) + (known.criteria == asked.criteria)
        rank = (wording + menu, menu, likeness + 1e-9 * verbatim_parts)
        if rank > best_rank:
            best = Match(trained, bool(wording and menu))
            best_rank = rank
    return best


def collect_questions(records: Iterable[Mapping[str, Any]]) -> list[TrainedQuestion]:
    """Returns the questions in labelled records, given as JSON, in the order of their first appearance."""
    forms: dict[tuple[Any, str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    for record in records:
        for name, question in record["questions"].items():
            counts = forms[record.get("task"), name, question["type"]]
            form = json.dumps(question.get("instructions")), json.dumps(question.get("criteria"))
            if form in counts or len(counts) < MAX_QUESTIONS:
                counts[form] += 1

    questions: list[TrainedQuestion] = []
    kinds_left_out = set()
    for (_, name, kind), counts in forms.items():
        if len(questions) >= MAX_QUESTIONS:
            kinds_left_out.add(kind)
        else:
            questions += _build_questions(name, kind, counts)
    return questions + [TrainedQuestion.make_wildcard(kind) for kind in sorted(kinds_left_out)]


def _build_questions(name: str, kind: str, counts: Counter[tuple[str, str]]) -> list[TrainedQuestion]:
    def content(form: tuple[str, str]) -> dict[str, Any]:
        return {"type": kind, "instructions": json.loads(form[0]), "criteria": json.loads(form[1])}

    is_fixed = len(counts) == 1 or (len(counts) <= MAX_FORMS and counts.total() >= 2 * len(counts))
    listed = [form for form, count in counts.items() if is_fixed or count >= RECURRING_FROM]
    questions = [TrainedQuestion.build(name, content(form)) for form in listed]
    if len(listed) < len(counts):
        parts: tuple[QuestionPart, ...] = ("instructions", "criteria")
        varies = [part for index, part in enumerate(parts) if len({form[index] for form in counts}) > 1]
        questions.append(TrainedQuestion.build(name, content(next(iter(counts))), varies))
    return questions
