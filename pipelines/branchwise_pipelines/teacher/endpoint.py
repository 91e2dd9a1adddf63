"""A teacher that is a System One endpoint.

One process makes every call, so the rate limit is exact and the key never reaches Ray.
"""

import asyncio
import logging
import random
from collections.abc import Collection, Iterator, Sequence

from branchwise.contract.answers import Response
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError, InputError
from branchwise.remote.address import KEY_VARIABLE, SDK_DEFAULT_MODEL
from branchwise.remote.asking import MAX_OPEN_CALLS, check_endpoint
from branchwise.remote.client import MAX_ATTEMPTS, Client, back_off
from branchwise.remote.quoting import hide_key
from branchwise.remote.replies import Failure
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.answerer import Replies, StoredAnswer, make_request, read_warnings

MAX_ROW_ATTEMPTS = 4
MAX_PROBES = 32
# If so many rows fail, and it has never answered one, the fault is not the rows'.
MAX_FAILED_AT_FIRST = 20
STORE_SECONDS = 2

# Any working endpoint answers this. It is asked only of one that has answered no row yet.
_QUESTION = {"type": "choice", "instructions": "Is it a greeting?", "criteria": {"yes": None, "no": None}}
_GREETING = Request.model_validate({"state": "Hello.", "questions": {"greeting": _QUESTION}})

logger = logging.getLogger(__name__)


def _blame(teacher: str, failure: Failure) -> BranchwiseError:
    """Returns the error for a failure that is the teacher's, and not a row's."""
    said = f"{failure.cause}."
    kept = "Its answers so far are kept."
    lasting = {
        "bad key": f"refuses the key. {said} Set {KEY_VARIABLE}.",
        "forbidden": f"forbids every request. {said} Check {KEY_VARIABLE}, and any firewall before it.",
        "unpaid": f"wants payment. {said} Add credit, and run it again. {kept}",
        "untrusted": f"was not called. {said}",
        "refused": f"refuses every request. {said}",
        "malformed": f"is not a System One endpoint. {said}",
    }
    if failure.kind in lasting:
        return InputError(f"The teacher, {teacher}, {lasting[failure.kind]}")
    return BranchwiseError(f"The teacher, {teacher}, does not answer. {said} Run it again later. {kept}")


class _Calling:
    """One round of calls. A failure counts against its row only once the teacher has answered after it."""

    def __init__(self, teacher: "EndpointTeacher", requests: Sequence[Request]) -> None:
        self._teacher = teacher
        self._requests = requests
        self._failures: dict[int, Failure] = {}
        self._since_an_answer: list[Failure] = []
        self._fault: Failure | None = None
        self._checking = asyncio.Lock()
        self.arrived: Replies = {}

    async def run(self) -> None:
        # In random order, so that a file may begin with any number of bad rows.
        numbers = random.sample(range(len(self._requests)), len(self._requests))
        async with Client.open(self._teacher.settings.endpoint) as client:
            for attempt in range(MAX_ROW_ATTEMPTS):
                if attempt:
                    await back_off(attempt)
                waiting = iter(numbers)
                await asyncio.gather(*(self._keep_calling(client, waiting) for _ in range(MAX_OPEN_CALLS)))
                if any(failure.kind != "refused" for failure in self._since_an_answer):
                    await self._check_teacher(client)
                if self._fault:
                    raise _blame(self._teacher.name, self._fault)
                numbers = [number for number, failure in self._failures.items() if failure.kind == "failed"]
                if not numbers:
                    break
        self.arrived |= {number: f"{failure.cause}." for number, failure in self._failures.items()}

    async def _keep_calling(self, client: Client, waiting: Iterator[int]) -> None:
        """After a fault it starts no call, but those in hand are finished and kept."""
        for number in waiting:
            async with self._checking:
                if len(self._since_an_answer) >= MAX_OPEN_CALLS:
                    await self._check_teacher(client)
            if self._fault:
                return
            outcome = await client.call(self._requests[number])
            if isinstance(outcome, Response):
                self.arrived[number] = outcome
                self._failures.pop(number, None)
                self._since_an_answer.clear()
                self._teacher.answered = self._requests[number]
                continue
            self._failures[number] = outcome
            self._since_an_answer.append(outcome)
            is_useless = not self._teacher.answered and len(self._failures) >= MAX_FAILED_AT_FIRST
            is_rationed = outcome.kind == "busy" and outcome.wait is not None
            if is_useless or is_rationed or outcome.kind in ("bad key", "unpaid", "untrusted"):
                self._fault = self._fault or outcome

    async def _check_teacher(self, client: Client) -> None:
        if not self._fault:
            outcome = await client.call(self._teacher.answered or _GREETING, MAX_ATTEMPTS)
            if isinstance(outcome, Failure):
                # A row's failure of the same kind names the user's own question, so it says more.
                alike = (failure for failure in self._since_an_answer if failure.kind == outcome.kind)
                self._fault = next(alike, outcome)
            self._since_an_answer.clear()


class EndpointTeacher:
    """Calls an endpoint within its limits, and tries again where that may help."""

    is_calibrated = True
    may_flag_states = True
    out_of_scope: Collection[str] = ()

    def __init__(self, settings: Teacher) -> None:
        self.settings = settings
        self.name = f"{settings.model} at {settings.url}" if settings.model else str(settings.url)
        self.key = f"{settings.model or SDK_DEFAULT_MODEL} at {settings.url}"
        self.is_reachable = True
        self.answered: Request | None = None
        """One that it has answered, now or in an earlier run. It tells a bad row from a broken teacher."""
        check_endpoint(settings.endpoint)

    def name_author(self, response: Response) -> str:
        return f"{hide_key(response.model[:1000])[:100]} at {self.settings.url}"

    def find_outdated(self, stored: Sequence[StoredAnswer], max_calls: int) -> set[str]:
        """Asks a stored question again, to see who answers now.

        Of answers that were stored without their warnings, it asks one for each question's id.
        """
        shuffled = random.sample(stored, len(stored))
        self.answered = make_request(shuffled[-1].record, [shuffled[-1].name])
        unchecked = {answer.name: answer for answer in shuffled if answer.answer.warnings is None}
        probes = [*unchecked.values()] or shuffled[:1]
        requests = [make_request(each.record, [each.name]) for each in probes[: min(MAX_PROBES, max_calls)]]
        outcomes = asyncio.run(self._probe(requests)) if requests else []
        responses = [outcome for outcome in outcomes if isinstance(outcome, Response)]
        if not responses:
            self.is_reachable = False
            causes = (outcome.cause for outcome in outcomes if isinstance(outcome, Failure))
            logger.warning(
                "Warning: the teacher could not be asked whether it is still the same model, so its stored "
                "answers are used. %s.",
                next(causes, "teacher.most_calls leaves no call for that"),
            )
            return set()

        authors = set(map(self.name_author, responses))
        guessed = {
            name
            for response in responses
            for name in response.answers
            if set(read_warnings(response, name)) - set(self.settings.ignore_warnings)
        }
        replaced = [answer.answer for answer in stored if answer.answer.teacher not in authors]
        if replaced:
            logger.warning(
                "The teacher answers as %r, so the %s stored answers of %r are asked again.",
                min(authors),
                f"{len(replaced):,}",
                replaced[0].teacher,
            )
        suspect = (each.answer for each in stored if each.answer.warnings is None and each.name in guessed)
        return {answer.key for answer in (*replaced, *suspect)}

    async def _probe(self, requests: Sequence[Request]) -> list[Response | Failure]:
        async with Client.open(self.settings.endpoint) as client:
            return await asyncio.gather(*(client.call(request, MAX_ROW_ATTEMPTS) for request in requests))

    def replies(self, requests: Sequence[Request]) -> Iterator[Replies]:
        calling = _Calling(self, requests)
        with asyncio.Runner() as runner:
            task = runner.get_loop().create_task(calling.run())
            while not task.done():
                try:
                    runner.run(asyncio.wait([task], timeout=STORE_SECONDS))
                finally:  # on Ctrl-C too
                    yield dict(calling.arrived)
                    calling.arrived.clear()
            task.result()
