"""Checking API keys, and holding each to its rate limit over all the ingresses."""

import hmac
import time
from collections import Counter
from collections.abc import Mapping

from branchwise_serve.control.keys import hash_key
from branchwise_serve.shared_state import Rates

# The longest that one ingress usually takes to hear of another's request.
NEWS_SECONDS = 0.5


class Keys:
    """The keys that an endpoint accepts, and what each has left to spend.

    Every ingress keeps each key's whole allowance, and takes from it what the others say that they admitted.
    That news is a moment old, so an allowance can go into debt, which the key then waits out.
    """

    def __init__(self) -> None:
        self.rates: Rates = {}
        self.spent: Counter[str] = Counter()
        self._allowances: dict[str, tuple[float, float]] = {}
        self._spent_elsewhere: Mapping[str, Mapping[str, int]] | None = None

    def identify(self, authorization: str) -> str | None:
        """Returns the digest of a known key. Every key is compared, so the time taken says nothing of any."""
        scheme, _, key = authorization.partition(" ")
        given = hash_key(key.strip())
        matches = [digest for digest in self.rates if hmac.compare_digest(digest, given)]
        return matches[0] if matches and scheme.lower() == "bearer" else None

    def take_turn(self, digest: str) -> float:
        """Returns the seconds to wait, or 0 and counts the request."""
        return self._admit(digest, 1, min_left=1)

    def take_more(self, digest: str, requests: int) -> float:
        """Does as `take_turn` for the further states of a batch, which may leave the key in debt."""
        return self._admit(digest, requests, min_left=0)  # less if another batch was admitted meanwhile

    def _admit(self, digest: str, requests: int, min_left: int) -> float:
        rate = self.rates.get(digest)
        if rate is None:
            return 0
        left = self._take(digest, rate, 0)
        if left < min_left:
            return (1 - left) / rate
        self._take(digest, rate, requests)
        self.spent[digest] += requests
        return 0

    def merge_totals(self, spent_elsewhere: Mapping[str, Mapping[str, int]]) -> None:
        """Takes each other ingress's totals. What they admitted before this one started is not its debt."""
        earlier = spent_elsewhere if self._spent_elsewhere is None else self._spent_elsewhere
        self._spent_elsewhere = spent_elsewhere
        for ingress, spent in spent_elsewhere.items():
            for digest, total in spent.items():
                rate = self.rates.get(digest)
                requests = total - earlier.get(ingress, {}).get(digest, 0)
                if rate and requests:
                    self._take(digest, rate, requests, NEWS_SECONDS)

    def _take(self, digest: str, rate: float, requests: int, seconds_ago: float = 0) -> float:
        """Returns what is left. A key can save up one second's worth."""
        now = time.monotonic()
        capacity = max(1.0, rate)
        left, then = self._allowances.get(digest, (capacity, now))
        saved = min(capacity + seconds_ago * rate, left + (now - then) * rate)
        left = min(capacity, saved - requests)
        self._allowances[digest] = left, now
        return left
