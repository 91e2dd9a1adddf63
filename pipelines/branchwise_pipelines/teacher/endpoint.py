"""A teacher that is a System One endpoint.

One process makes every call, so the rate limit is exact and the key never reaches Ray.
"""

import asyncio
import ipaddress
import logging
import math
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from branchwise.contract.answers import Response, probabilities_of, question_warnings
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError, InputError
from branchwise_pipelines.recipe.teaching import KEY_VARIABLE, Teacher
from branchwise_pipelines.teacher.answerer import Replies

DEFAULT_MODEL = "jev-latest"
AT_A_TIME = 8
ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 300
REPLY_SECONDS = 300
STORE_SECONDS = 2
# If so many are refused before any is answered, the fault is not the rows'.
MOST_REFUSED_AT_FIRST = 20
_ABOUT_THE_REQUEST = (400, 413, 422)
_SHOWN_CHARACTERS = 300

logger = logging.getLogger(__name__)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds for which the endpoint asks to be left alone, if it says."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, unit * float(headers[name]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _answers_all(response: Response, request: Request) -> bool:
    for name, question in request.questions.items():
        answer = response.answers.get(name)
        chances = probabilities_of(answer) if answer and answer.type == question.type else {}
        are_chances = all(0 <= chance <= 1 for chance in chances.values()) and sum(chances.values()) > 0
        if not (are_chances and chances.keys() <= set(question.outcomes)):
            return False
    return True


class EndpointTeacher:
    """Calls an endpoint within its limits, and tries again where that may help."""

    is_calibrated = True

    def __init__(self, settings: Teacher) -> None:
        self.settings = settings
        self._model = settings.model or DEFAULT_MODEL
        self.name = self.key = f"{self._model} at {settings.url}"
        self._next_call = 0.0
        self._paused_until = 0.0
        self._answered = 0
        self._refused = 0

    def author_of(self, response: Response) -> str:
        return f"{response.model[:100]} at {self.settings.url}"

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        arrived: Replies = {}
        with asyncio.Runner() as runner:
            calling = runner.get_loop().create_task(self._call_all(requests, arrived))
            while not calling.done():
                try:
                    runner.run(asyncio.wait([calling], timeout=STORE_SECONDS))
                finally:  # on Ctrl-C too
                    yield dict(arrived)
                    arrived.clear()
            calling.result()

    async def _call_all(self, requests: Sequence[Request], arrived: Replies) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that no key has. Set it again.")
        address = urlsplit(str(self.settings.url))
        is_local = _is_loopback(str(address.hostname))
        if address.scheme == "http" and not is_local:
            logger.warning(
                "Warning: the teacher's URL is not https, so the rows and the key travel unencrypted."
            )
        waiting = iter(enumerate(requests))
        faults: list[BranchwiseError] = []

        async def keep_calling() -> None:
            """After a fault it starts no call, but those in hand are finished and kept."""
            for number, request in waiting:
                try:
                    arrived[number] = await self._reply(session, request)
                except BranchwiseError as error:
                    faults.append(error)
                if faults:
                    return

        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(REPLY_SECONDS),
            trust_env=not is_local,
        ) as session:
            await asyncio.gather(*(keep_calling() for _ in range(AT_A_TIME)))
        if faults:
            message = str(faults[0]).replace(key, "[the key]") if key else str(faults[0])
            raise type(faults[0])(f"The teacher, {self.name}, {message}")

    async def _wait_for_a_turn(self) -> None:
        while (wait := max(self._next_call, self._paused_until) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._next_call = time.monotonic() + 1 / (self.settings.rate or math.inf)

    async def _reply(self, session: aiohttp.ClientSession, request: Request) -> Response | str:
        body = request.model_dump(mode="json", exclude={"model"}) | {"model": self._model}
        url = f"{self.settings.url}/v1/systemone"
        failures = 0
        while True:
            await self._wait_for_a_turn()
            answered_before = self._answered
            wait = None
            try:
                # A redirect could lead the rows and the key anywhere.
                async with session.post(url, json=body, allow_redirects=False) as reply:
                    text = await reply.text(errors="replace")
                if (outcome := self._outcome(reply.status, text, request)) is not None:
                    return outcome
                cause = f"It replied {reply.status}: {text[:_SHOWN_CHARACTERS]!r}"
                wait = _asked_wait(reply.headers)
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error) or f"It gave no reply in {REPLY_SECONDS} s"
            failures += 1
            if failures >= ATTEMPTS or (wait or 0) > LONGEST_WAIT_SECONDS:
                raise BranchwiseError(
                    f"does not answer. {cause}. Its answers so far are kept, so run it again."
                )
            if wait is None:
                await asyncio.sleep(FIRST_WAIT_SECONDS * 2 ** (failures - 1) * random.uniform(0.75, 1))
            else:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
                await asyncio.sleep(wait)
                if self._answered > answered_before:  # it only lost its turn to another call
                    failures = 0

    def _outcome(self, status: int, text: str, request: Request) -> Response | str | None:
        """Returns the response, or why this request is refused, or None if it is worth another try."""
        said = f"{status}: {text[:_SHOWN_CHARACTERS]!r}"
        if status in (408, 429) or status >= 500:
            return None
        if status in (401, 403):
            raise InputError(f"refuses the key ({status}). Set {KEY_VARIABLE}.")
        if status in _ABOUT_THE_REQUEST:
            self._refused += 1
            if not self._answered and self._refused >= MOST_REFUSED_AT_FIRST:
                raise InputError(f"refuses every request, with {said}")
            return f"It replied {said}"
        with suppress(ValidationError):
            response = Response.model_validate_json(text)
            if status == 200 and _answers_all(response, request):
                if "escalation_failed" in question_warnings(response):
                    return None
                self._answered += 1
                return response
        raise InputError(f"is not a System One endpoint. It replied {said}")
