"""An ingress's calls to other endpoints. Each is made once, since a caller's SDK retries by itself."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from branchwise.contract.answers import Response
from branchwise.contract.requests import Question, Request
from branchwise.remote.address import Endpoint
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.observability.traces import Traces

if TYPE_CHECKING:
    import aiohttp

MAX_OPEN_CALLS = 4096


class Remotes:
    """Keeps a session open to each endpoint that a version escalates to."""

    def __init__(self) -> None:
        self._sessions: dict[Endpoint, aiohttp.ClientSession] = {}
        self._open_calls = 0
        self.traces: Traces | None = None

    async def ask(self, endpoint: Endpoint, state: Any, questions: Mapping[str, Question]) -> Response:
        """Returns the response, or raises the refusal that the caller would have got from that endpoint."""
        from branchwise.remote.client import Client, open_session  # most endpoints call no other

        if self._open_calls >= MAX_OPEN_CALLS:
            raise Refusal(
                529, "overloaded", "Too many calls wait for the other endpoint.", reason="queue_full"
            )
        if endpoint not in self._sessions:
            self._sessions[endpoint] = open_session(endpoint)
        self._open_calls += 1
        try:
            request = Request.model_construct(state=state, questions=dict(questions))
            traces = self.traces
            headers: dict[str, str] = {}
            with traces.calling(f"{endpoint.url}/v1/systemone", headers) if traces else nullcontext() as span:
                reply = await Client(endpoint, self._sessions[endpoint]).call_once(request, headers)
                if traces and span and not isinstance(reply, Response):
                    traces.mark_failed(span, reply.kind)
        finally:
            self._open_calls -= 1
        if isinstance(reply, Response):
            return reply
        if reply.kind == "refused":
            raise Refusal(400, "invalid_request", f"The other endpoint refuses it. {reply.cause}.")
        if reply.kind == "busy":
            message = "The other endpoint is busy. Try again shortly."
            raise Refusal(529, "overloaded", message, reason="queue_full", retry_seconds=reply.wait or 1)
        raise Refusal(
            503, "unavailable", "The other endpoint gave no answer. See the log.", cause=reply.cause
        )

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()
