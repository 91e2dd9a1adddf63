"""Finding the rate that an endpoint holds at a latency target."""

import asyncio
import itertools
import json
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import aiohttp
import numpy as np

from branchwise.contract.answers import WORDS_SUFFIX
from branchwise.errors import BranchwiseError
from branchwise.remote.trust import explain_distrust
from branchwise_serve.client.http import Benchmark, RateTrial

TOLERATED_FAILURES = 0.01
MIN_REQUESTS = 20
CLOSE_ENOUGH = 1.15
REPLY_SECONDS = 30
# If the words answer none of so many requests, the model is taken to have no words tier.
MAX_TRIES_FOR_WORDS = 10


def _uncached(state: Any) -> Any:
    mark = uuid.uuid4().hex[:4]
    if not isinstance(state, dict):
        return [mark, *state] if isinstance(state, list) else f"{mark} {state}"
    # A trained model reads a new key last, so its cache would still hold the others.
    marked = {mark: 0, **state}
    if texts := [key for key, value in state.items() if isinstance(value, str | list | dict)]:
        longest = max(texts, key=lambda key: len(str(state[key])))
        marked[longest] = _uncached(state[longest])
    return marked


def _is_from_words(reply: str) -> bool:
    """Whether the words tier alone gave the reply, which may be any server's."""
    try:
        response = json.loads(reply)
        authors = [answer["x_model"] for answer in response["answers"].values()]
        return not response["usage"]["input_tokens"] and all(name.endswith(WORDS_SUFFIX) for name in authors)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


class Load:
    """Sends some requests to an endpoint, in turn and without end."""

    def __init__(
        self, url: str, key: str | None, requests: Sequence[Mapping[str, Any]], is_cached: bool
    ) -> None:
        self._url = f"{url}/v1/systemone"
        self._requests = requests
        self._turns = itertools.cycle(range(len(requests)))
        self._unchanged = set(range(len(requests)) if is_cached else ())
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def session(self, reply_seconds: float = REPLY_SECONDS) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(reply_seconds)
        connector = aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(headers=self._headers, timeout=timeout, connector=connector)

    async def send(self, session: aiohttp.ClientSession, due: float | None = None) -> tuple[int, float, str]:
        """Sends one request. Returns the status (0 for none), the seconds since it was due, and the reply."""
        number = next(self._turns)
        request = self._requests[number]
        if number not in self._unchanged:
            request = {**request, "state": _uncached(request["state"])}
        return await self._post(session, request, due or time.monotonic())

    async def find_easy(self, session: aiohttp.ClientSession) -> None:
        """Finds the requests that the words tier answers, so that they are sent unchanged.

        No cache helps those, and a new word would send them to the backbone.
        """
        for number, request in enumerate(self._requests):
            if number in self._unchanged or (number >= MAX_TRIES_FOR_WORDS and not self._unchanged):
                return
            _, _, reply = await self._post(session, request, time.monotonic())
            if _is_from_words(reply):
                self._unchanged.add(number)

    async def _post(
        self, session: aiohttp.ClientSession, request: Mapping[str, Any], due: float
    ) -> tuple[int, float, str]:
        body = json.dumps(request)
        try:
            async with session.post(self._url, data=body, allow_redirects=False) as response:
                text = await response.text(errors="replace")
                return response.status, time.monotonic() - due, text
        except (aiohttp.ClientError, TimeoutError) as error:
            if distrust := explain_distrust(error):
                raise BranchwiseError(f"{self._url} was not called. {distrust}.") from None
            return 0, time.monotonic() - due, str(error) or "no reply"

    async def at_rate(
        self, session: aiohttp.ClientSession, rate: float, seconds: float
    ) -> list[tuple[int, float, str]]:
        """Sends requests at random times, never waiting for a reply, as independent callers would."""
        count = max(MIN_REQUESTS, round(rate * seconds))
        start = time.monotonic()
        tasks = []
        for due in sorted(start + random.random() * count / rate for _ in range(count)):
            await asyncio.sleep(due - time.monotonic())
            tasks.append(asyncio.create_task(self.send(session, due)))
        return await asyncio.gather(*tasks)


async def find_rate(
    load: Load,
    tell: Callable[[RateTrial], None],
    latency_ms: float,
    percentile: float,
    seconds: float,
    max_rate: float,
) -> Benchmark:
    """Doubles the rate until it fails, and then bisects."""
    async with load.session() as session:
        idle = []
        for _ in range(3):
            status, taken, text = await load.send(session)
            if status not in (200, 429):
                raise BranchwiseError(f"The endpoint answered {status or 'nothing'}: {text[:300]}")
            if status == 200:
                idle.append(taken)
        alone = min(idle, default=0)
        if alone * 1000 > latency_ms:
            raise BranchwiseError(
                f"One request alone takes {1000 * alone:.0f} ms, over the target of {latency_ms:g}."
            )

        await load.find_easy(session)
        trials: list[RateTrial] = []
        held = 0.0
        failed = None
        first = min(max_rate, 0.5 / (alone or 1))
        rate = first
        while True:
            replies = await load.at_rate(session, rate, seconds)
            times = [1000 * taken for status, taken, _ in replies if status == 200]
            p50, tail = np.percentile(times, [50, percentile]).tolist() if times else (None, None)
            lost = len(replies) - len(times)
            holds = tail is not None and tail <= latency_ms and lost <= TOLERATED_FAILURES * len(replies)
            trials.append(RateTrial(rate, len(replies), lost, p50, tail, holds))
            tell(trials[-1])
            if holds:
                held = rate
            else:
                failed = rate
            if held >= max_rate or (failed and (failed <= CLOSE_ENOUGH * held or failed < first / 16)):
                return Benchmark(rate=held, latency_ms=latency_ms, percentile=percentile, trials=trials)
            if failed is None:
                rate = min(max_rate, 2 * rate)
            elif held:
                rate = (held * failed) ** 0.5
            else:
                rate = failed / 2
