"""What every kind of teacher does."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise_pipelines.recipe.teaching import Teacher

Replies = dict[int, Response | str]
"""By each request's number: its response, or why the teacher will never answer it."""


class Answerer(Protocol):
    """A teacher that is ready to be asked."""

    settings: Teacher
    name: str
    key: str
    """Equal for teachers that give the same answers."""
    is_calibrated: bool

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        """Yields replies as they come. Before it raises, it yields all that it has."""

    def author_of(self, response: Response) -> str:
        """Returns the name under which lineage records the response."""
