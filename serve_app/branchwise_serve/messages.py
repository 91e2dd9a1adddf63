"""What the ingress and the replicas tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from branchwise.contract.answers import Wire, find_top, get_probabilities
from branchwise.contract.remembering import recall_question
from branchwise.contract.requests import Request, content_json
from branchwise.decision.batch import Decisions

DRAINING = "draining"


@dataclass(frozen=True)
class ReplicaRequest:
    """A valid request on its way to a replica."""

    model: str
    """The version's URI."""
    request: Request
    size: int
    """The bytes of its body, which stand in for its tokens until they are counted."""
    waited: float = 0
    """The seconds that it took to get through the ingress, which count as waiting."""
    is_mirror: bool = False
    is_escalated: bool = False
    x_ask: Literal["all"] | list[str] | None = None
    """The ids under which the version knows the request's questions, which then need not be sent."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Questions go as the keys under which a replica remembers them, which is quicker than pickling."""
        keys = {} if self.x_ask else {name: content_json(q) for name, q in self.request.questions.items()}
        fields = self.size, self.waited, self.is_mirror, self.is_escalated
        return _receive, (self.model, self.request.state, self.x_ask, keys, *fields)


def _receive(model: str, state: Any, x_ask: Any, keys: dict[str, bytes], *fields: Any) -> ReplicaRequest:
    questions = {name: recall_question(key) for name, key in keys.items()}
    request = Request.model_construct(state=state, x_ask=x_ask, questions=questions)
    return ReplicaRequest(model, request, *fields)


@dataclass(frozen=True)
class Answered:
    """A replica's response, with what the ingress logs and measures of it."""

    response: Wire
    seconds: Mapping[str, float]
    """The time taken, by phase."""
    pack_requests: int
    pack_fill: float
    computed_tokens: float
    reused_tokens: float
    """This and the one before are the request's even share of its pack's."""
    replica: str
    queued_tokens: int
    decisions: Decisions | None = None
    """What the response was written from, if it must be joined with another tier's."""
    read_state: Any = None
    """The state for the next tier, where this one read it otherwise than it was sent."""

    @property
    def winners(self) -> list[str]:
        return [find_top(answer)[0] for answer in self.response["answers"].values()]

    @property
    def top_probabilities(self) -> list[tuple[str, float]]:
        """Each answer's top probability, with its question's type."""
        return [
            (one["type"], max(get_probabilities(one).values())) for one in self.response["answers"].values()
        ]

    @property
    def warnings(self) -> list[str]:
        return list_warnings(self.response)

    @property
    def question_warnings(self) -> list[str]:
        return [kind for answer in self.response["answers"].values() for kind in list_warnings(answer)]


def list_warnings(document: Wire) -> list[str]:
    """Returns the type of each warning on a response or an answer."""
    return [warning["type"] for warning in document.get("x_warnings", ())]


@dataclass(frozen=True)
class Refused:
    """Why a request gets no answer."""

    reason: Literal["max_tokens_exceeded", "invalid_request", "queue_full", "expired", "ingress_behind"]
    message: str


@dataclass(frozen=True)
class BrokenReplica:
    """Another replica must answer: this one has broken, or died."""


@dataclass(frozen=True)
class Failed:
    """The model failed on this request."""

    cause: str


Reply = Answered | Refused | BrokenReplica | Failed
QUEUE_FULL = Refused("queue_full", "The queue is full. Try again shortly.")
