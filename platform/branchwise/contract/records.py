"""A labelled record: a request whose questions carry a label, a soft target or logged feedback."""

import math
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, field_validator, model_validator

from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import Content, as_text
from branchwise.contract.requests import Choice, Noul, QuestionId, Score, StateDocument
from branchwise.errors import suggest

DEFAULT_TASK = "default"


def as_outcome(answer: str | int | bool | None) -> str:
    return str(answer).lower() if isinstance(answer, bool) else str(answer)


def _check_answer(what: str, answer: str | int | bool, outcomes: list[str]) -> None:
    if as_outcome(answer) not in outcomes:
        mend = suggest(as_outcome(answer), outcomes)
        raise ValueError(f"{what} {answer!r} is not an answer to this question. {mend}")


@lru_cache(1)  # ingest asks several times for each state
def hash_text(text: str) -> int:
    return stable_hash(" ".join(text.casefold().split()))


class Feedback(BaseModel):
    """What is known when only the answer that was acted on was ever checked."""

    model_config = ConfigDict(extra="forbid")

    action: StrictBool | StrictInt | str
    outcome: float = Field(ge=0, le=1)
    """1 or true if the action was right."""
    propensity: float = Field(default=1.0, gt=0, le=1)
    """The chance with which that action was chosen."""


class Labelled(BaseModel):
    """What a record adds to a question: a label, a soft target or feedback."""

    label: str | int | bool | None = None
    target: dict[str, Annotated[float, Field(ge=0, strict=True)]] | None = None
    feedback: Feedback | None = None
    taught_by: str | None = None
    """The model whose answer `target` is. With no target, the question is still to be asked."""

    if TYPE_CHECKING:

        @property
        def outcomes(self) -> list[str]: ...

    @property
    def is_labelled(self) -> bool:
        """Whether the question has a label or a target, and not only feedback."""
        return self.label is not None or self.target is not None

    @property
    def has_real_label(self) -> bool:
        """Whether it has a label or a target that no teacher gave."""
        return self.is_labelled and not self.taught_by

    @property
    def is_unanswered(self) -> bool:
        return not (self.is_labelled or self.feedback)

    @model_validator(mode="after")
    def _names_real_outcomes(self) -> Self:
        if self.label is not None:
            self.taught_by = None  # the label counts as right, whoever gave the target
        if self.is_unanswered and not self.taught_by:
            raise ValueError("needs a label or a target, or else feedback")
        outcomes = self.outcomes
        if self.feedback:
            _check_answer("the feedback's action", as_outcome(self.feedback.action), outcomes)
            if len(outcomes) < 2:
                raise ValueError("feedback needs a question with two or more answers")
        if self.label is not None:
            _check_answer("the label", self.label, outcomes)
        if self.target is not None:
            for key in self.target:
                _check_answer("the target key", key, outcomes)
            if not 0 < sum(self.target.values()) < math.inf:
                raise ValueError("the target's values must have a positive, finite sum")
        return self

    def distribution(self) -> list[float]:
        """Returns what training aims at, in the order of `outcomes`. A target wins over a label.

        With only feedback it is all zeros.
        """
        mass = self.target or {as_outcome(self.label): 1.0}
        total = sum(mass.values())
        return [mass.get(outcome, 0.0) / total for outcome in self.outcomes]

    def gold(self) -> int:
        """Returns the position of the outcome that counts as right. A label wins over a target."""
        if self.label is not None:
            return self.outcomes.index(as_outcome(self.label))
        distribution = self.distribution()
        return distribution.index(max(distribution))

    def action(self) -> int:
        assert self.feedback
        return self.outcomes.index(as_outcome(self.feedback.action))


class LabelledChoice(Choice, Labelled):
    """A Choice whose label is an option's name."""

    label: str | None = None


class LabelledScore(Score, Labelled):
    """A Score whose label is a level's number, from 0."""

    label: StrictInt | None = None

    @field_validator("label", mode="before")
    @classmethod
    def _is_no_name(cls, label: object) -> object:
        if isinstance(label, str):
            raise ValueError("a Score's label is the number of its level, counted from 0")
        return label


class LabelledNoul(Noul, Labelled):
    """A Noul whose label is true or false."""

    label: StrictBool | None = None


LabelledQuestion = Annotated[LabelledChoice | LabelledScore | LabelledNoul, Field(discriminator="type")]


class Record(StateDocument):
    """One state with its labelled questions: the unit of training and evaluation."""

    format_version: int = 1
    """A record that names none is of version 1, so `as_json` writes it only from version 2 on."""
    questions: dict[QuestionId, LabelledQuestion] = Field(min_length=1)
    task: str = DEFAULT_TASK
    group: str | int | None = None
    time: str | float | None = None
    x_request_id: str | None = None
    """The logged request that it was made from, by which an erasure finds it."""
    slices: dict[str, str] | list[str] | None = None
    weight: float = Field(default=1.0, gt=0)
    conversation: StrictBool = False
    """Whether the state is a list of turns, with the questions also asked after each of them."""

    @model_validator(mode="after")
    def _a_conversation_has_turns(self) -> Self:
        if self.conversation and not (isinstance(self.state, list) and self.state):
            raise ValueError("a conversation's state must be a list of one or more turns")
        return self

    @property
    def num_prefixes(self) -> int:
        return len(self.state) if self.conversation else 1

    def prefixes(self) -> list[Content]:
        """Returns each state that the questions are asked of, the shortest first."""
        if self.conversation and isinstance(self.state, list):
            return [self.state[:count] for count in range(1, len(self.state) + 1)]
        return [self.state]

    def as_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def state_hash(self) -> int:
        """Hashes the state, ignoring case and spacing. Checkpoints store this, so it must never change."""
        return hash_text(as_text(self.state))

    def is_among(self, state_hashes: Container[int]) -> bool:
        """Whether the state has one of these hashes, with its accents composed, decomposed or as written."""
        text = as_text(self.state)
        forms = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
        return any(hash_text(form) in state_hashes for form in forms)

    def split_hash(self) -> int:
        return self.state_hash() if self.group is None else stable_hash(f"group {self.group}")


SourcedRecords = Sequence[tuple[str, Record]]
"""Records, each with the file and line that it came from."""


def select_questions(
    records: Iterable[tuple[str, Record]], is_kept: Callable[[Record, LabelledQuestion], bool]
) -> list[tuple[str, Record]]:
    """Returns the records with only the questions that are kept. One that is left with none is dropped."""
    selected = []
    for place, record in records:
        kept = {name: question for name, question in record.questions.items() if is_kept(record, question)}
        if len(kept) == len(record.questions):
            selected.append((place, record))
        elif kept:
            selected.append((place, record.model_copy(update={"questions": kept})))
    return selected
