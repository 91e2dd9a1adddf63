"""What an endpoint's reply amounts to: a response with whole probabilities, or a failure."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple

from pydantic import ValidationError

from branchwise.contract.answers import Response, get_probabilities
from branchwise.contract.requests import Request
from branchwise.contract.schema import describe
from branchwise.remote.quoting import quote

# What the API's compatibility suite allows.
MAX_SUM_ERROR = 0.05

Kind = Literal[
    "refused", "forbidden", "malformed", "failed", "timed out", "busy", "bad key", "unpaid", "untrusted"
]


class Failure(NamedTuple):
    """Why a call got no answer. That alone seldom tells whether the row or the teacher is at fault."""

    kind: Kind
    cause: str
    wait: float | None = None
    """The seconds for which the endpoint asks to be left alone, if it says."""


def adds_up(probabilities: Collection[float]) -> bool:
    """Whether they may be a whole distribution that was rounded, to two decimals or more."""
    if not (all(0 <= p <= 1 for p in probabilities) and any(probabilities)):
        return False
    decimals = next((n for n in (2, 3) if all(abs(round(p, n) - p) < 1e-7 for p in probabilities)), 4)
    rounding = 0.5 * 10**-decimals
    excess = sum(probabilities) - 1
    num_rounded = sum(p > 0 for p in probabilities) if excess > 0 else len(probabilities)
    return bool(abs(excess) <= max(MAX_SUM_ERROR, rounding * num_rounded) + 1e-9)


def find_failed_escalation(response: Response) -> str | None:
    """Returns why a larger model did not answer. It may do so the next time."""
    warnings = (warning for answer in response.answers.values() for warning in answer.x_warnings)
    return next((warning.message for warning in warnings if warning.type == "escalation_failed"), None)


def _find_flaw(response: Response, request: Request) -> str | None:
    for name, question in request.questions.items():
        answer = response.answers.get(name)
        if not (answer and answer.type == question.type):
            return f"it has no {question.type} answer to {name!r}"
        chances = get_probabilities(answer)
        if unknown := chances.keys() - set(question.outcomes):
            return f"its answer to {name!r} has the unknown option {quote(min(unknown))}"
        if len(chances) < len(question.outcomes):
            return (
                f"it gives probabilities for {len(chances)} of {len(question.outcomes)} answers to {name!r}"
            )
        if not all(0 <= chance <= 1 for chance in chances.values()):
            return f"its probabilities for {name!r} are not all between 0 and 1"
        if not adds_up(chances.values()):
            return f"its probabilities for {name!r} add up to {sum(chances.values()):.3g}, and not to 1"
    return None


def _read_wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, unit * float(headers[name]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _classify(status: int, text: str) -> Kind:
    if status in (429, 529):
        return "busy"
    if status == 408 or status >= 500:
        return "failed"
    if status == 401 or (status == 403 and "authentication_error" in text):
        return "bad key"
    if status in (400, 413, 422):
        return "refused"
    # A firewall gives 403 for a row that looks like an attack.
    return "unpaid" if status == 402 else "forbidden" if status == 403 else "malformed"


def read_reply(status: int, headers: Mapping[str, str], text: str, request: Request) -> Response | Failure:
    if status != 200:
        return Failure(_classify(status, text), f"It replied {status}: {quote(text)}", _read_wait(headers))
    try:
        response = Response.model_validate_json(text)
    except ValidationError as error:
        return Failure("malformed", f"It replied 200: {quote(text)}, which fails as {quote(describe(error))}")
    if flaw := _find_flaw(response, request):
        return Failure("malformed", f"It replied 200, but {flaw}")
    if cause := find_failed_escalation(response):
        return Failure("failed", f"It replied with escalation_failed: {quote(cause)}")
    return response
