"""The lines of a decision log."""

import os
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from branchwise.contract.content import Content, check_json
from branchwise.contract.records import stable_hash
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question, QuestionId

FORMAT_VERSION = 1
ID_PATTERN = r"^req_[0-9a-f]{32}$"
MOST_OUTCOMES = 10_000
_YES_AND_NO = ("yes", "no", "true", "false")

RequestId = Annotated[str, Field(pattern=ID_PATTERN)]


def new_request_id(seconds: float | None = None) -> str:
    """It starts with its time, so an outcome tells when its decision was made."""
    return f"req_{int(time.time() if seconds is None else seconds):09x}{os.urandom(12).hex()[:23]}"


def time_of(request_id: str) -> datetime:
    """To the second."""
    return datetime.fromtimestamp(int(request_id[4:13], 16), UTC)


def masked(option: str) -> str:
    """Stands for an option's name that must not be stored, in a decision and in its outcome alike."""
    return f"[hash {stable_hash(option) % 2**64:016x}]"


class Entry(BaseModel):
    format_version: int = FORMAT_VERSION
    request_id: RequestId


class LoggedAnswer(BaseModel):
    question: Question
    content_hash: str
    """Of the question before it was redacted."""
    probabilities: list[float]
    """In the order of the question's outcomes."""
    action: str
    acted_on: str | None
    """The answer that makes the action right. None for one such as review, which suits several or none."""
    propensities: dict[str, float]
    """The chance of each action that could have been taken."""
    masked_options: dict[str, str] = {}
    """For each option or level that was redacted: its mask, and the answer that it is."""


class Decision(Entry):
    time: datetime
    model: str
    """The version's URI."""
    state: Content
    warnings: list[str] = []
    answers: dict[str, LoggedAnswer]


class Outcome(BaseModel):
    """What became known of one question."""

    model_config = ConfigDict(extra="forbid")

    request_id: RequestId
    question: QuestionId
    label: StrictBool | StrictInt | Annotated[str, Field(min_length=1)] | None = None
    was_right: StrictBool | None = None
    revision: StrictInt = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.label is None and self.was_right is None:
            raise ValueError("give a `label`, or `was_right`")
        return self

    def received(self, redactor: Redactor) -> "Received":
        text = str(self.label)
        # A position, a yes or a no tells nothing, and would match nothing once masked.
        is_plain = self.label is None or len(text) < 2 or text.lower() in _YES_AND_NO
        label = self.label if is_plain or redactor.text(text) == text else masked(text)
        return Received(**self.model_dump() | {"label": label}, time=datetime.now(UTC))


class Outcomes(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outcomes: list[Outcome] = Field(min_length=1, max_length=MOST_OUTCOMES)

    @model_validator(mode="before")
    @classmethod
    def _is_json(cls, document: Any) -> Any:
        check_json(document)
        return document


class Received(Outcome, Entry):
    time: datetime


Kind = Literal["decisions", "outcomes", "erased"]
