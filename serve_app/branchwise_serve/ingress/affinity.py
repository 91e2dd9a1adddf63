"""Which replica gets a request."""

import random
from collections import OrderedDict, defaultdict
from typing import Any

from ray.serve.request_router import RequestRouter

from branchwise.contract.json import as_text
from branchwise.contract.requests import Request
from branchwise.lifecycle.resolve import ResolvedModel
from branchwise_serve.messages import ReplicaRequest

REMEMBERED_PREFIXES = 65_536
# A state is known by its start, so that a conversation stays on one replica as it grows.
STATE_START = 1000
LEAST_SLACK_BYTES = 4096


def affinity(model: ResolvedModel, request: Request) -> int:
    """Returns a hash of the largest thing that a replica could cache: the state, or a menu before it."""
    state = request.state
    spec = model.manifest.spec
    start = as_text(state[0] if isinstance(state, list) and state else state)[:STATE_START]
    # By the count alone, which costs the ingress nothing. A shortened menu only misses some cache hits.
    questions = request.questions.values()
    prefixes = [
        " ".join(sorted(question.outcomes)) for question in questions if spec.has_large_menu(question)
    ]
    if len(prefixes) < len(questions):
        prefixes.append(start)
    return hash((model.uri, max(prefixes, key=len)))


class CacheRouter(RequestRouter):
    """Prefers a replica that has seen the prefix, unless it is further behind than recomputing would be."""

    def initialize_state(self, **unused: Any) -> None:
        self._seen_by: OrderedDict[int, set[Any]] = OrderedDict()
        self._in_flight: dict[Any, dict[str, list[int]]] = defaultdict(dict)

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        loads = {
            replica.replica_id: sum(map(sum, self._in_flight[replica.replica_id].values()))
            for replica in candidate_replicas
        }
        for gone in self._in_flight.keys() - loads.keys():
            del self._in_flight[gone]
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if job := _job_of(pending_request):
            for replica_id in self._seen_by.get(job.affinity, set()) & loads.keys():
                loads[replica_id] -= max(job.size, LEAST_SLACK_BYTES)
        if job and job.avoid:
            # A broken replica fails at once, and so is always the least loaded.
            candidate_replicas = [
                replica for replica in candidate_replicas if replica.replica_id.unique_id not in job.avoid
            ]
        ranked = sorted(candidate_replicas, key=lambda replica: (loads[replica.replica_id], random.random()))
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        if job := _job_of(pending_request):
            # A request and its mirror have one id.
            request_id = pending_request.metadata.internal_request_id
            self._in_flight[replica_id].setdefault(request_id, []).append(job.size)
            # Popped and put back, which makes it the last to be forgotten.
            replica_ids = self._seen_by.pop(job.affinity, set()) & self._in_flight.keys()
            self._seen_by[job.affinity] = replica_ids | {replica_id}
            if len(self._seen_by) > REMEMBERED_PREFIXES:
                self._seen_by.popitem(last=False)

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        if sizes := self._in_flight[replica_id].get(internal_request_id):
            sizes.pop()
            if not sizes:
                del self._in_flight[replica_id][internal_request_id]


def _job_of(pending_request: Any) -> ReplicaRequest | None:
    arguments = pending_request.args if pending_request else ()
    return arguments[0] if arguments and isinstance(arguments[0], ReplicaRequest) else None
