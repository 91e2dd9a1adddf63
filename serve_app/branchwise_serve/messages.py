"""What the ingress and the replicas tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from branchwise.contract.answers import EscalationReason, Response, question_warnings, top_of
from branchwise.contract.requests import Request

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


@dataclass(frozen=True)
class Answered:
    """A replica's response, with what the ingress logs and measures of it."""

    body: str
    winners: list[str]
    top_probabilities: list[tuple[str, float]]
    """Each answer's top probability, with its question's type."""
    warnings: list[str]
    question_warnings: list[str]
    input_tokens: int
    seconds: Mapping[str, float]
    """The time taken, by phase."""
    pack_requests: int
    pack_fill: float
    computed_tokens: float
    reused_tokens: float
    """This and the one before are the request's even share of its pack's."""
    replica: str
    queued_tokens: int
    to_escalate: Mapping[str, EscalationReason] = field(default_factory=dict)
    """The questions that the larger model should answer, each with the reason."""
    read_state: Any = None
    """The state for the larger model, where the small one read it otherwise than it was sent."""


def summary_of(response: Response) -> dict[str, Any]:
    """Returns the fields of `Answered` that come from the response, so that no ingress need parse it."""
    winners = [(answer.type, *top_of(answer)) for answer in response.answers.values()]
    return {
        "body": response.model_dump_json(),
        "winners": [name for _, name, _ in winners],
        "top_probabilities": [(kind, probability) for kind, _, probability in winners],
        "warnings": [warning.type for warning in response.x_warnings],
        "question_warnings": question_warnings(response),
    }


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
