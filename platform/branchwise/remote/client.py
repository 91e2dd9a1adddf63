"""Calls to a System One endpoint, within the limits of rate, time and size."""

import asyncio
import json
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import aiohttp

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.remote.address import SDK_DEFAULT_MODEL, Endpoint, is_loopback
from branchwise.remote.quoting import quote, read_key
from branchwise.remote.replies import Failure, read_reply
from branchwise.remote.trust import explain_distrust

MAX_ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 300
MAX_LISTING_SECONDS = 10
MAX_REPLY_BYTES = 8 * 2**20
MAX_CONNECTIONS = 256
STALL_SECONDS = 20

logger = logging.getLogger(__name__)


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    key = read_key()
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        trust_env=not is_loopback(endpoint.url),
        connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS),
    )


async def back_off(failures: int) -> None:
    await asyncio.sleep(FIRST_WAIT_SECONDS * 2 ** (failures - 1) * random.uniform(0.75, 1))


class Client:
    """An open connection. It says so when the endpoint keeps it waiting."""

    def __init__(self, endpoint: Endpoint, session: aiohttp.ClientSession) -> None:
        self._endpoint = endpoint
        self._session = session
        self._model = endpoint.model or SDK_DEFAULT_MODEL
        self._next_call = 0.0
        self._paused_until = 0.0
        self._answered = 0
        self._last_failure: Failure | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        async with open_session(endpoint) as session:
            client = cls(endpoint, session)
            reporting = asyncio.create_task(client._report_stalls())
            try:
                if not endpoint.model:
                    client._model = await client._find_default_model()
                yield client
            finally:
                reporting.cancel()

    async def _report_stalls(self) -> None:
        silent = 0.0
        while True:
            answered = self._answered
            await asyncio.sleep(STALL_SECONDS)
            silent = silent + STALL_SECONDS if self._answered == answered else 0
            if silent:
                last = f" {self._last_failure.cause}." if self._last_failure else ""
                logger.warning("Still waiting: the teacher has given no answer for %g s.%s", silent, last)

    async def list_models(self) -> list[dict[str, Any]] | Failure:
        reply = await self._send("GET", "models", None, min(MAX_LISTING_SECONDS, self._endpoint.timeout))
        if isinstance(reply, Failure):
            return reply
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            cards = json.loads(reply[2])["models"]
            return [card | {"name": str(card["name"]), "description": card["description"]} for card in cards]
        return []

    async def _find_default_model(self) -> str:
        """Returns the endpoint's own name for its default model, or the alias if it lists none."""
        listed = await self.list_models()
        cards = {} if isinstance(listed, Failure) else {card["name"]: card["description"] for card in listed}
        names = [name for name in cards if not name.startswith("jev")]
        default = cards.get(SDK_DEFAULT_MODEL)
        return str(max(names, key=lambda name: cards[name] == default, default=SDK_DEFAULT_MODEL))

    async def _send(
        self, method: str, route: str, body: bytes | None, seconds: float, headers: Mapping[str, str] = {}
    ) -> tuple[int, Mapping[str, str], str] | Failure:
        try:
            async with self._session.request(
                method,
                f"{self._endpoint.url}/v1/{route}",
                data=body,
                headers={"Content-Type": "application/json", **headers} if body else None,
                timeout=aiohttp.ClientTimeout(seconds),
                allow_redirects=False,  # a redirect could lead the rows and the key anywhere
            ) as reply:
                content = bytearray()
                async for piece in reply.content.iter_any():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        return Failure("malformed", f"Its reply is over {MAX_REPLY_BYTES // 2**20} MiB")
                return reply.status, reply.headers, content.decode(errors="replace")
        except TimeoutError:
            return Failure("timed out", f"It gave no whole reply in {seconds:g} s (teacher.timeout)")
        except aiohttp.ClientError as error:
            if distrust := explain_distrust(error):
                return Failure("untrusted", distrust)
            return Failure("failed", f"The call failed with {quote(str(error) or type(error).__name__)}")

    async def _wait_for_a_turn(self) -> None:
        while (wait := max(self._next_call, self._paused_until) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._next_call = time.monotonic() + 1 / (self._endpoint.rate or math.inf)

    async def call_once(self, request: Request, headers: Mapping[str, str] = {}) -> Response | Failure:
        body = request.model_copy(update={"model": self._model}).model_dump_json().encode()
        reply = await self._send("POST", "systemone", body, self._endpoint.timeout, headers)
        return reply if isinstance(reply, Failure) else read_reply(*reply, request)

    async def call(self, request: Request, attempts: int = 1) -> Response | Failure:
        """`attempts` is for calls that fail. A busy endpoint always gets the most."""
        failures = 0
        waited = 0.0
        while True:
            await self._wait_for_a_turn()
            answered_before = self._answered
            outcome = await self.call_once(request)
            if isinstance(outcome, Response):
                self._answered += 1
                self._last_failure = None
                return outcome
            self._last_failure = outcome
            failures += 1
            waited += outcome.wait or 0
            if failures >= {"busy": MAX_ATTEMPTS, "failed": attempts}.get(outcome.kind, 1):
                return outcome
            if waited > MAX_WAIT_SECONDS:
                return outcome._replace(cause=f"{outcome.cause}, and asks for a wait of {waited:,.0f} s")
            if outcome.wait is None:
                await back_off(failures)
                continue
            self._paused_until = max(self._paused_until, time.monotonic() + outcome.wait)
            await asyncio.sleep(outcome.wait)
            if outcome.kind == "busy" and self._answered > answered_before:  # it only lost its turn
                failures = 0
                waited = 0
