"""What every kind of teacher does."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from branchwise.contract.answers import Response, find_top
from branchwise.contract.guesses import find_guess_warnings
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.formats.teacher_answers import TeacherAnswer
from branchwise_pipelines.recipe.teaching import Teacher

Replies = dict[int, Response | str]
"""By each request's number: its response, or why it got none."""


class StoredAnswer(NamedTuple):
    """One of a record's questions, with the answer that an earlier run stored."""

    record: Record
    name: str
    answer: TeacherAnswer


class Answerer(Protocol):
    """A teacher that is ready to be asked."""

    settings: Teacher
    name: str
    key: str
    """Names the folder of its stored answers."""
    is_calibrated: bool
    may_flag_states: bool
    """Whether it may warn of a state in a way that `find_outdated` cannot foresee."""
    is_reachable: bool
    """False once `find_outdated` has tried in vain to reach it."""
    out_of_scope: Collection[str]
    """The options that mean "none of my topics", as far as that is known."""

    def find_outdated(self, stored: Sequence[StoredAnswer], max_calls: int) -> set[str]:
        """Returns the keys of the stored answers that must be asked again."""

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        """Yields replies as they come. Before it raises, it yields all the responses that it has."""

    def name_author(self, response: Response) -> str:
        """Returns the name under which lineage records the response."""


def make_request(record: Record, names: Iterable[str]) -> Request:
    """Only the state and the questions reach a teacher."""
    parts = {"type", "instructions", "criteria"}
    questions = {name: record.questions[name].model_dump(include=parts) for name in names}
    return Request.model_validate({"state": record.state, "questions": questions})


def read_warnings(response: Response, name: str, out_of_scope: Collection[str] = ()) -> list[str]:
    """Returns the warnings that make one of the response's answers a guess."""
    answer = response.answers[name]
    return find_guess_warnings(
        (warning.type for warning in answer.x_warnings),
        (warning.type for warning in response.x_warnings),
        is_escalated=bool(answer.x_escalated),
        top=find_top(answer)[0],
        out_of_scope=out_of_scope,
    )
