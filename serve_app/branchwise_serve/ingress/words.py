"""The versions' words tiers. They answer in the ingress, so an easy request waits for no replica."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from branchwise.decision.decide import FirstAnswers, decide, read_words
from branchwise.decision.questions import MAX_SET_BYTES, PreparedQuestions
from branchwise.loading.resolve import ResolvedModel
from branchwise_serve.batcher import Batcher
from branchwise_serve.control.routes import Route
from branchwise_serve.ingress.body import INLINE_BYTES
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.responses import Written, write_shares

BUSY_REQUESTS = 16
RETRY_SECONDS = 60
STARTING_SECONDS = 10


class Easy(NamedTuple):
    """The states of a request that the words answered in full."""

    rows: list[int]
    written: Written


class LoadedWords:
    """One version's words tier."""

    def __init__(self, model: ResolvedModel, thread: ThreadPoolExecutor, is_busy: Callable[[], bool]) -> None:
        self.model = model.fetched_here()
        self._tier = self.model.tier
        self.model.questions.prepare_own()
        self.state_capacities: WeakKeyDictionary[PreparedQuestions, int] = WeakKeyDictionary()
        """The most tokens that a state may have beside those questions. Only a replica has the tokenizer."""
        self._thread = thread
        self._batcher = Batcher(self._answer, is_busy)

    def knows(self, questions: PreparedQuestions) -> bool:
        """Returns whether it can answer them all. Long ones are slow to judge, and are left to a replica."""
        assert self._tier.words
        is_short = questions.num_bytes <= MAX_SET_BYTES
        is_few = len(questions.by_id) <= len(self._tier.words.counts_T)
        return is_short and is_few and questions.layout.all_have_words

    async def read_states(self, states: Sequence[Any], size: int) -> list[Any]:
        reading = map(self.model.read_state, states)
        # Users' patterns may be slow on any text.
        is_quick = size <= INLINE_BYTES and not self.model.manifest.spec.redact
        return list(reading) if is_quick else await asyncio.to_thread(list, reading)

    def answer(self, questions: PreparedQuestions, states: Sequence[Any], size: int) -> asyncio.Future[Easy]:
        """Takes states as the model reads them, which are within its limits."""
        if size <= INLINE_BYTES:
            return self._batcher.submit(questions, states)
        return asyncio.wrap_future(self._thread.submit(lambda: self._answer(questions, [states])[0]))

    def _answer(self, questions: PreparedQuestions, requests: Sequence[Sequence[Any]]) -> list[Easy]:
        states = [state for request in requests for state in request]
        first = read_words(self._tier, questions, states)
        assert first
        left = set(first.left)
        rows = [row for row in range(len(states)) if row not in left]
        if not rows:
            return [Easy([], Written([]))] * len(requests)
        if left:  # a state with warnings is among those
            first = FirstAnswers(
                first.logits_NP[rows], first.is_sure_NQ[rows], first.is_vouched_N[rows], {}, []
            )
        decisions = decide(self._tier, questions, None, [states[row] for row in rows], None, first)
        by_request = [
            [row - start for row in rows[bisect_left(rows, start) : bisect_left(rows, end)]]
            for start, end in pairwise(accumulate(map(len, requests), initial=0))
        ]
        shares = write_shares(questions, decisions, [0] * len(rows), list(map(len, by_request)))
        return list(map(Easy, by_request, shares))


class WordsTiers:
    """Loads the words of each version that is served or tried. Until then, replicas give their answers."""

    def __init__(self, monitor: Monitor, count_requests: Callable[[], int]) -> None:
        """`count_requests` returns how many the ingress has in hand."""
        self._monitor = monitor
        self._is_busy = lambda: count_requests() >= BUSY_REQUESTS
        self.loaded: dict[str, LoadedWords] = {}
        """By the version's URI."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="words")

    def follow(self, routes: Sequence[Route]) -> None:
        versions = (model for route in routes for model in (route.model, route.tried) if model)
        wanted = {model.uri: model for model in versions if model.manifest.words}
        for uri in self._tasks.keys() - wanted.keys():
            self._tasks.pop(uri).cancel()
            self.loaded.pop(uri, None)
        for uri in wanted.keys() - self._tasks.keys():
            self._tasks[uri] = asyncio.create_task(self._load(wanted[uri]))

    async def wait_until_loaded(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=STARTING_SECONDS)

    async def _load(self, model: ResolvedModel) -> None:
        while model.uri not in self.loaded:
            try:
                self.loaded[model.uri] = await asyncio.to_thread(
                    LoadedWords, model, self._thread, self._is_busy
                )
            except Exception as error:
                self._monitor.log("words_error", model=model.name, cause=repr(error)[:500])
                await asyncio.sleep(RETRY_SECONDS)
