"""The recipe's schema for one question: what it asks, and which columns answer it."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from branchwise.contract.json import Content
from branchwise.contract.requests import MAX_OPTIONS, Choice, Noul, QuestionType, Score
from branchwise.contract.schema import AnyCase, OneOrMore, Section, describe
from branchwise.rows.columns import fold, list_columns

TAG = "{tag}"

_KINDS: dict[str, type[Choice | Score | Noul]] = {"choice": Choice, "score": Score, "noul": Noul}
_EXCLUSIVE = (
    ("instructions", "instructions_from"),
    ("rewordings", "instructions_from"),
    ("criteria", "criteria_from"),
    ("votes", "raters"),
    ("bins", "positive"),
    *(("tags", other) for other in ("bins", "instructions_from", "criteria", "votes", "raters", "feedback")),
    ("bins", "positions_from"),
    ("bins", "criteria_from"),
)


class FeedbackColumns(Section):
    """The columns of a log that say which action was taken, and whether it was right."""

    action: str
    """The column with the answer that was acted on, which is written like a label."""
    outcome: str
    """The column that says whether the action was right: yes or no, or a number from 0 to 1."""
    propensity: str | None = None
    """The column with the chance with which the action was chosen. With no such column, that chance is 1."""


class QuestionMapping(Section):
    """One question of a source: what it asks, and which columns answer it."""

    type: Annotated[QuestionType, AnyCase]
    """`choice` picks one of several options, `score` one of several ordered levels, and `noul` says yes or
    no. With `tags` it may be left out."""
    instructions: Content | None = None
    """The question that the model is asked, as in a request. With `tags`, it must hold `{tag}`."""
    instructions_from: str | None = None
    """A column or template that gives each row its own question, in place of `instructions`."""
    rewordings: OneOrMore | None = None
    """Other wordings of the question. At each step, training draws evenly among these and `instructions`."""
    criteria: dict[str, Content | None] | list[Content] | None = None
    """A Choice's options, as a list of names or as names mapped to descriptions; left out, they are every
    label in the source, sorted. A Score lists its levels, lowest first. A Noul may have descriptions under
    `true` and `false`."""
    criteria_from: str | Annotated[list[str], Field(min_length=2)] | None = None
    """Gives each row its own options or levels, in place of `criteria`. Name one column that holds a list or
    an object, or list a column for each option, whose name may then be the label."""

    label: str | None = None
    """The column that holds the answer, which several questions may share. A Choice's label is an option's
    name, and a Score's is a level as written or, unless levels are named by numbers, its position from 0. A
    Noul's is `true`, `yes`, `y`, `t` or `1`, or else `false`, `no`, `n`, `f` or `0`."""
    votes: str | OneOrMore | dict[str, str] | None = None
    """Vote counts, which training aims at; a `label` beside them decides what counts as right. Name one
    column that holds a list of counts in the order of `criteria` (for a Noul: no, yes), an object of counts
    by label, or a Noul's share of yes. Or name a column for each answer, with a count or a yes or no, as
    `[joy, anger]` or `{joy: n_joy, anger: n_anger}`, which also names a Choice's options."""
    raters: OneOrMore | None = None
    """Columns that each hold one rater's label, in place of `votes`. An empty cell is no vote. Training aims
    at the votes, and a `label` beside them decides what counts as right."""
    feedback: FeedbackColumns | None = None
    """The columns of a log in which only the answer that was acted on was checked. Give them in place of
    `label`, or beside it for the rows that have none. `run` still needs labelled rows for calibration and
    test."""
    optional: bool = False
    """`true` where a row with no answer is simply not asked this question. Otherwise such a row is a bad
    row. A training row that answers no question makes no record, and an encoder learns from its state."""

    label_map: dict[str, str] | None = None
    """Renames or merges labels before they are read, as in `{1: world, refunds: billing}`. Other labels pass
    unchanged."""
    positive: OneOrMore | None = None
    """The labels for which a Noul is yes, as in `[spam, phishing]`; it is no for all others. The cell may
    hold several labels, as a list or parted by `label_separator`."""
    tags: OneOrMore | None = Field(default=None, exclude_if=lambda tags: tags is None)
    """Makes a Noul for each of these labels, with the id `ID_TAG` and the tag in place of `{tag}` in its
    instructions. The cell is text with the `label_separator`, a list, a list as text, or a multi-hot vector
    such as `[1, 0]` in the order of `tags`. An empty list is no to all, and an empty cell has no answer
    unless you add `label_map: {"": none}`."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """The text between several labels in one cell, such as `;`. It needs `tags` or `positive`."""
    bins: Annotated[list[float], Field(min_length=1)] | None = None
    """The rising edges between the answers, where a label is a number: `[4, 24]` means under 4, from 4, and
    from 24. Give one edge fewer than there are answers, so one for a Noul."""
    positions_from: int | None = None
    """Says that a label is the position of an option or level, counted from this number. A Score whose labels
    are positions needs it if 0 never occurs among them."""

    @property
    def takes_options_from_labels(self) -> bool:
        return self.type == "choice" and self.criteria is None and self.criteria_from is None

    @property
    def varies_by_row(self) -> bool:
        return bool(self.instructions_from or self.criteria_from)

    @property
    def asking_columns(self) -> list[str]:
        expressions = [*_listed(self.instructions_from), *_listed(self.criteria_from)]
        return [column for expression in expressions for column in list_columns(expression)]

    @property
    def answer_columns(self) -> list[str]:
        logged = self.feedback.model_dump(exclude_none=True) if self.feedback else None
        return [*_listed(self.label), *_listed(self.votes), *_listed(self.raters), *_listed(logged)]

    def question(self, **from_row: Any) -> Choice | Score | Noul:
        fixed = {"type": self.type, "instructions": self.instructions, "criteria": self.criteria}
        return _KINDS[self.type].model_validate(fixed | from_row)

    def for_each_tag(self, question_id: str) -> dict[str, Self]:
        """Returns a Noul for each of the `tags`, with it as `positive`, or else this question, by id."""
        if not self.tags or self.positive:
            return {question_id: self}
        questions = {}
        for tag in self.tags:
            spoken = tag.replace("_", " ")
            rewordings = [text.replace(TAG, spoken) for text in self.rewordings] if self.rewordings else None
            changed = {
                "positive": [tag],
                "instructions": self.instructions.replace(TAG, spoken),  # type: ignore[union-attr]
                "rewordings": rewordings,
            }
            questions[f"{question_id}_{tag}"] = self.model_copy(update=changed)
        return questions

    @model_validator(mode="before")
    @classmethod
    def _tags_have_defaults(cls, document: Any) -> Any:
        if isinstance(document, dict) and document.get("tags"):
            return {"type": "noul", "instructions": f"Does this apply: {TAG}?"} | document
        return document

    @model_validator(mode="after")
    def _is_a_valid_question(self) -> Self:
        for one, other in _EXCLUSIVE:
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"give `{one}` or `{other}`, not both")
        self._tidy_criteria()
        if self.type == "noul" and (self.criteria_from or self.positions_from is not None):
            raise ValueError("a noul has no options, so no `criteria_from` and no `positions_from`")
        if self.positive and self.type != "noul":
            raise ValueError("`positive` names the labels that mean yes, so it needs `type: noul`")
        if self.tags:
            self._check_tags(self.tags)
        elif self.label_separator and not self.positive:
            raise ValueError("`label_separator` is for a noul with `tags` or `positive` labels")
        if self.takes_options_from_labels:
            if self.bins or self.positions_from is not None:
                raise ValueError("`bins` and `positions_from` need the options listed in `criteria`")
        elif not self.criteria_from:
            stand_in = {"instructions": "?"} if self.instructions_from else {}
            try:
                question = self.question(**stand_in)
            except ValidationError as error:
                raise ValueError(describe(error)) from None
            self._check_counts(len(question.outcomes))
        if self.rewordings and not self.instructions:
            raise ValueError("`rewordings` need the `instructions` that they reword")
        return self

    def _check_tags(self, tags: list[str]) -> None:
        if self.type != "noul":
            raise ValueError("`tags` asks yes or no of each tag, so it needs `type: noul`")
        if len(set(map(fold, tags))) < len(tags) or len(tags) > MAX_OPTIONS:
            raise ValueError(f"tags: list up to {MAX_OPTIONS}, each once")
        wordings = [self.instructions, *(self.rewordings or ())]
        if self.positive:
            if not set(self.positive) <= set(tags):
                raise ValueError("give `tags` or `positive`, not both")
        elif not all(isinstance(text, str) and TAG in text for text in wordings):
            raise ValueError(f'with `tags`, the instructions need {TAG}, as in "Is it about {TAG}?"')

    def _tidy_criteria(self) -> None:
        if self.type == "choice" and isinstance(self.criteria, list):
            names = [name for name in self.criteria if isinstance(name, str)]
            if len(set(names)) != len(self.criteria):
                raise ValueError("criteria: list each option's name once, or map names to descriptions")
            self.criteria = dict.fromkeys(names)
        if self.takes_options_from_labels and isinstance(self.votes, list | dict):
            self.criteria = dict.fromkeys(self.votes)
        if self.type == "score" and not self.criteria_from:
            if not isinstance(self.criteria, list):
                raise ValueError("criteria: a score needs a list of its levels, lowest first")
            if len(set(map(str, self.criteria))) != len(self.criteria):
                raise ValueError("criteria: list each level once")
        if self.type == "noul" and isinstance(self.criteria, dict):
            self.criteria = {side.lower(): text for side, text in self.criteria.items()}
            if unknown := set(self.criteria) - {"true", "false"}:
                raise ValueError(f"criteria: a noul describes `true` and `false`, not {min(unknown)!r}")

    def _check_counts(self, answers: int) -> None:
        are_rising = all(low < high for low, high in pairwise(self.bins or ()))
        if self.bins and (len(self.bins) != answers - 1 or not are_rising):
            raise ValueError(f"bins: {answers} answers need {answers - 1} rising edges between them")
        if isinstance(self.votes, list) and len(self.votes) != answers:
            raise ValueError(f"votes: list a column for each of the {answers} answers, in their order")


def _listed(columns: str | list[str] | dict[str, str] | None) -> list[str]:
    if isinstance(columns, dict):
        return list(columns.values())
    return [columns] if isinstance(columns, str) else columns or []
