"""Which replica gets a request."""

import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Mapping

from branchwise.contract.json import as_text
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.rendering import Askable

REMEMBERED_PREFIXES = 65_536
# A state is known by its start, so that a conversation stays on one replica as it grows.
STATE_START = 1000
MIN_SLACK_BYTES = 4096


def affinity(model: ResolvedModel, request: Askable) -> int:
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
    # Python's own hash differs from one ingress to the next.
    return zlib.crc32(f"{model.uri} {max(prefixes, key=len)}".encode())


class CacheRouter:
    """Prefers a replica that has seen the prefix, unless it is further behind than recomputing would be.

    Each prefix also has a home, which every ingress works out alike, so they agree without a word.
    """

    def __init__(self) -> None:
        self._seen_by: OrderedDict[int, set[str]] = OrderedDict()

    def choose(self, loads: Mapping[str, int], prefix: int, size: int) -> str:
        """Returns one of the replicas' ids. `loads` has the bytes that each has in hand."""
        # Rendezvous hashing: a replica that comes or goes moves only its own share of the homes.
        ranked = sorted(loads, key=lambda replica: hashlib.blake2s(f"{prefix} {replica}".encode()).digest())
        # Popped and put back, which makes it the last to be forgotten.
        seen_by = self._seen_by.pop(prefix, set()) & loads.keys()

        def cost(replica: str) -> float:
            if replica in seen_by:
                return loads[replica] - max(size, MIN_SLACK_BYTES)
            # Its home may not have it, so there it is worth less of a wait.
            return loads[replica] - (size / 2 if replica == ranked[0] else 0)

        chosen = min(ranked, key=cost)
        self._seen_by[prefix] = seen_by | {chosen}
        if len(self._seen_by) > REMEMBERED_PREFIXES:
            self._seen_by.popitem(last=False)
        return chosen
