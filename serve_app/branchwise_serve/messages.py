"""What the ingress and the replicas tell each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from branchwise.contract.answers import Wire, find_top
from branchwise.contract.remembering import recall_question
from branchwise.contract.requests import QuestionsDocument, content_json
from branchwise.decision.batch import Decisions

DRAINING = "draining"


@dataclass
class ReplicaRequest:
    """A valid request on its way to a replica. One with no states asks for the questions' `StateCapacity`."""

    model: str
    """The version's URI."""
    request: QuestionsDocument
    states: Sequence[Any]
    size: int
    """The bytes of its body, which stand in for its tokens until they are counted."""
    waited: float = 0
    """The seconds that it took to get through the ingress, which count as waiting."""
    is_mirror: bool = False
    is_escalated: bool = False
    x_ask: Literal["all"] | list[str] | None = None
    """The ids under which the version knows the request's questions, which then need not be sent."""
    positions: Sequence[int] | None = None
    """Where its states are in the caller's batch, so that an error can name one."""
    may_be_easy: bool = True
    """False once the words are known to leave every one of its states."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Questions go as the keys under which a replica remembers them, which is quicker than pickling."""
        keys = {} if self.x_ask else {name: content_json(q) for name, q in self.request.questions.items()}
        return _receive, (keys, vars(self) | {"request": None})


def _receive(keys: dict[str, bytes], fields: dict[str, Any]) -> ReplicaRequest:
    questions = {name: recall_question(key) for name, key in keys.items()}
    fields["request"] = QuestionsDocument.model_construct(x_ask=fields["x_ask"], questions=questions)
    return ReplicaRequest(**fields)


class Work(NamedTuple):
    """What a replica did for a request."""

    replica: str
    pack_requests: int
    pack_fill: float
    computed_tokens: float
    reused_tokens: float
    """This and the one before are the request's even share of its pack's."""
    queued_tokens: int


@dataclass(slots=True)
class Answered:
    """A response for each state of a request, with what the ingress logs and measures of them."""

    responses: list[Wire]
    seconds: Mapping[str, float]
    """The time taken, by phase."""
    work: Work | None = None
    """None if the words answered it all."""
    decisions: Decisions | None = None
    """What the responses were written from, if they must be joined with another tier's."""
    read_states: Sequence[Any] | None = None
    """With those, the states for the next tier, as this one read them."""

    @property
    def answers(self) -> list[Wire]:
        return [answer for response in self.responses for answer in response["answers"].values()]

    @property
    def winners(self) -> list[str]:
        return [find_top(answer)[0] for answer in self.answers]


def list_warnings(document: Wire) -> list[str]:
    """Returns the type of each warning on a response or an answer."""
    return [warning["type"] for warning in document["x_warnings"]] if "x_warnings" in document else []


@dataclass(frozen=True)
class StateCapacity:
    """The most tokens that a state may have beside some questions."""

    tokens: int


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


Reply = Answered | StateCapacity | Refused | BrokenReplica | Failed
SLOW_PATTERN = Refused("invalid_request", "The model's redaction took too long on this state.")
QUEUE_FULL = Refused("queue_full", "The queue is full. Try again shortly.")
