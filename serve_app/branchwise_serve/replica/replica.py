"""One replica: some versions behind one scheduler."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from branchwise.contract.patterns import SlowPatternError
from branchwise.decision.questions import PreparedQuestions
from branchwise.errors import TokenLimitError
from branchwise.loading.resolve import ResolvedModel
from branchwise_serve.batcher import Batcher
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.messages import (
    QUEUE_FULL,
    SLOW_PATTERN,
    Answered,
    BrokenReplica,
    Refused,
    ReplicaRequest,
    Reply,
    StateCapacity,
    Work,
)
from branchwise_serve.replica.link_server import LinkServer
from branchwise_serve.responses import Written
from branchwise_serve.settings import BYTES_A_TOKEN, ServeSettings
from branchwise_serve.shared_state import TABLE, TABLE_NUMBER, ReplicaMember, SharedState

if TYPE_CHECKING:
    from branchwise_serve.replica.loaded_version import LoadedVersion

# Below these, a thread costs more than the work.
INLINE_BYTES = 8192
INLINE_STATES = 64
TARGET_SHARE_OF_QUEUE = 0.25

logger = logging.getLogger("ray.serve")


def _respond_together(
    key: tuple["LoadedVersion", PreparedQuestions, bool], requests: Sequence[Any]
) -> list[Written]:
    """Decides the requests of one pass that ask one version the same questions."""
    loaded, _, is_escalated = key
    return loaded.respond(requests, is_escalated)


class Replica:
    """Answers with its pool's versions. The routing table names them, and says which are only being tried."""

    async def __init__(self, pool: str, shared_state: SharedState, settings: ServeSettings) -> None:  # type: ignore[misc]
        # Imported here so that the ingress, which imports this module, never loads torch.
        from branchwise_serve.replica.scheduler import Scheduler
        from branchwise_serve.replica.versions import Versions

        self._pool = pool
        self._shared_state = shared_state
        self._settings = settings
        self._table: RoutingTable = shared_state.read(TABLE)
        self._scheduler = Scheduler(
            settings.engine.pack_tokens, settings.queue_tokens, settings.queue_seconds
        )
        self._versions = Versions(settings.engine, self._scheduler)
        self._responding = Batcher(_respond_together)
        self._was_asked = False
        self._is_broken = False
        self._updating: asyncio.Task[None] | None = None
        await self._update()
        self._links = LinkServer(self._decide, self._scheduler.small_queue, settings.large_bytes)
        name, node = shared_state.identify()
        self._member = ReplicaMember(name, node, pool, await self._links.listen(node), self._links.secret)
        shared_state.put(self._member.key, self._member)

    def _wanted(self) -> Mapping[str, tuple[ResolvedModel, bool]]:
        return self._table.list_versions(self._pool)

    async def _read_table(self) -> None:
        """On a thread, so that answers go on while the head is down."""
        if await asyncio.to_thread(self._shared_state.read, TABLE_NUMBER) > self._table.number:
            table = await asyncio.to_thread(self._shared_state.read, TABLE)
            self._table = max(table, self._table, key=lambda table: table.number)

    async def _update(self) -> None:
        await self._read_table()
        for model, is_serving in self._wanted().values():
            if is_serving:
                await self._versions.add(model)
        await self._versions.keep_only(self._wanted)

    async def check_health(self) -> None:
        """Raises if it is broken, and lets retired versions go. Serve calls it every few seconds."""
        try:
            self._scheduler.check_health()
        except Exception:
            self._give_up()
            raise
        if self._updating is None or self._updating.done():
            if self._updating and (error := self._updating.exception()):
                logger.error("A replica could not update its versions: %r", error)
            self._updating = asyncio.create_task(self._update())

    def _give_up(self) -> None:
        self._is_broken = True
        self._links.stop_taking_requests()

    async def __del__(self) -> None:
        """Serve awaits this. A broken replica leaves its entry, so that the controller reports it."""
        if hasattr(self, "_member"):
            await self._links.drain()
            if not self._is_broken:
                self._shared_state.remove(self._member.key)

    async def wake(self) -> None:
        self._was_asked = True

    async def record_autoscaling_stats(self) -> dict[str, float]:
        scheduler = self._scheduler
        was_asked = self._was_asked
        self._was_asked = False
        target = self._settings.target_tokens or TARGET_SHARE_OF_QUEUE * scheduler.capacity
        # One huge request cannot be spread over replicas, so it counts for no more than a full queue.
        load = min(scheduler.queued_tokens, max(scheduler.capacity, 2 * target)) / target
        return {"load": load, "was_asked": float(was_asked)}

    async def prepare(self, model: ResolvedModel) -> str | None:
        """Loads a version. Returns why it cannot be served, if it cannot."""
        try:
            await self._read_table()  # or an older one would have it let go at once
            await self._versions.add(model)
        except Exception as error:
            return str(error) or repr(error)
        return None

    async def _decide(self, job: ReplicaRequest) -> Reply:
        from branchwise_serve.replica.model_thread import Broken
        from branchwise_serve.replica.scheduler import Expired, LargeQueueFull, QueueFull

        self._was_asked = True
        try:
            if job.model not in self._versions.held:  # it started during a rollout
                await self._read_table()
                await self._versions.add(self._wanted()[job.model][0])
            with self._versions.using(job.model) as loaded:
                if not job.states:
                    return StateCapacity(await asyncio.to_thread(loaded.measure_capacity, job.request))
                return await self._answer(loaded, job)
        except Broken:
            self._give_up()
            return BrokenReplica()
        except TokenLimitError as error:
            return Refused("max_tokens_exceeded", f"max_tokens_exceeded: {error}")
        except SlowPatternError:
            return SLOW_PATTERN
        except LargeQueueFull:
            return Refused("queue_full", "The queue for large requests is full. Try again shortly.")
        except QueueFull:
            return QUEUE_FULL
        except Expired:
            return Refused(
                "expired", f"The request waited {self._settings.queue_seconds:g} s. Try again shortly."
            )

    async def _answer(self, loaded: "LoadedVersion", job: ReplicaRequest) -> Answered:
        from branchwise_serve.replica.versions import in_a_brief_thread

        pack_tokens = self._settings.engine.pack_tokens
        is_small = job.size <= INLINE_BYTES and len(job.states) <= INLINE_STATES
        arrived = time.monotonic()
        guess = job.size // BYTES_A_TOKEN
        with self._scheduler.reserve(guess, guess > pack_tokens, job.is_mirror):
            prepare = partial(loaded.prepare, job.request, job.states, job.positions, job.may_be_easy)
            # Users' patterns may be slow on any text.
            is_quick = is_small and not loaded.model.manifest.spec.redact
            prepared = prepare() if is_quick else await asyncio.to_thread(prepare)
        queued = time.monotonic()
        seconds = {"tokenize": queued - arrived}
        scores = work = None
        if prepared.rendered:
            waited = job.waited + queued - arrived
            outcome = await self._scheduler.submit(
                loaded.engine, prepared.rendered, job.is_mirror, waited=waited, states=prepared.going_on
            )
            seconds |= {"queue": outcome.started - queued, "compute": time.monotonic() - outcome.started}
            scores = outcome.scores
            work = Work(
                replica=self._member.id,
                pack_requests=outcome.pack_requests,
                pack_fill=outcome.computed_tokens / outcome.passes / pack_tokens,
                computed_tokens=outcome.computed_tokens / outcome.pack_requests,
                reused_tokens=outcome.reused_tokens / outcome.pack_requests,
                queued_tokens=self._scheduler.queued_tokens,
            )
        if is_small and not prepared.first:
            key = loaded, prepared.questions, job.is_escalated
            responses, decisions = await self._responding.submit(key, (prepared, scores))
        else:
            respond = partial(loaded.respond, [(prepared, scores)], job.is_escalated)
            ((responses, decisions),) = respond() if is_small else await in_a_brief_thread(respond)
        read_states = prepared.states if decisions and not job.is_escalated else None
        return Answered(responses, seconds, work, decisions, read_states)
