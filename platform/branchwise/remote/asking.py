"""Asking an endpoint from code that has no event loop of its own."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.errors import InputError
from branchwise.remote.address import KEY_VARIABLE, Endpoint, is_loopback
from branchwise.remote.client import Client, open_session
from branchwise.remote.quoting import read_key
from branchwise.remote.replies import Failure

MAX_OPEN_CALLS = 8
ATTEMPTS = 3
# A shorter key is a dummy, which a URL may hold by chance.
MIN_SECRET_LENGTH = 16

T = TypeVar("T")

logger = logging.getLogger(__name__)


def check_endpoint(endpoint: Endpoint) -> None:
    """Refuses an address that would store the key, and warns of what a user should know before a call."""
    key = read_key()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has characters that no key has. Set it again.")
    if len(key) >= MIN_SECRET_LENGTH and key in f"{endpoint.model} {endpoint.url}":
        raise InputError(f"teacher: its `url` and `model` are stored, so neither may hold {KEY_VARIABLE}.")
    address = urlsplit(endpoint.url)
    if address.fragment:
        raise InputError("teacher.url: give the endpoint's root, without the # and what follows it.")
    if address.scheme == "http" and not is_loopback(endpoint.url):
        logger.warning("Warning: the teacher's URL is not https, so the rows and the key travel unencrypted.")
    if f".{address.hostname}".rstrip(".").endswith(".typesafe.ai"):
        logger.warning(
            "Warning: the teacher is hosted by TypeSafe, whose terms are reported to restrict training a "
            "model on Jev's output. Read your agreement with TypeSafe before you train on its answers."
        )


def _run(work: Coroutine[Any, Any, T]) -> T:
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs a loop
        return thread.submit(asyncio.run, work).result()


def list_models(endpoint: Endpoint) -> list[dict[str, Any]]:
    """Returns the cards of the endpoint's models, or none if it lists none."""

    async def fetch() -> list[dict[str, Any]] | Failure:
        async with open_session(endpoint) as session:
            return await Client(endpoint, session).list_models()

    listed = _run(fetch())
    if not isinstance(listed, Failure):
        return listed
    if listed.kind == "untrusted":  # unlike an outage, this will not pass
        raise InputError(f"{endpoint.url} was not called. {listed.cause}.")
    return []


def ask(endpoint: Endpoint, requests: Sequence[Request]) -> list[Response | Failure]:
    """Returns each request's reply. Once the endpoint is plainly down, the rest fail without a call."""
    replies: dict[int, Response | Failure] = {}
    failures: list[Failure] = []
    waiting = iter(enumerate(requests))

    async def keep_calling(client: Client) -> None:
        for number, request in waiting:
            is_down = len(failures) >= MAX_OPEN_CALLS
            replies[number] = reply = failures[-1] if is_down else await client.call(request, ATTEMPTS)
            if isinstance(reply, Response):
                failures.clear()
            elif reply.kind != "refused":
                failures.append(reply)

    async def call_all() -> None:
        async with Client.open(endpoint) as client:
            await asyncio.gather(*(keep_calling(client) for _ in range(MAX_OPEN_CALLS)))

    if requests:
        _run(call_all())
    return [replies[number] for number in range(len(requests))]
