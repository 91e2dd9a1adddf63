"""Whether the ingress itself keeps up with what arrives."""

import time

# A burst or a pause is waited out. Only after this long with no prompt request is the ingress behind.
BEHIND_SECONDS = 0.5
PROMPT_SECONDS = 0.02
# The share of a core at which another ingress is wanted.
TARGET_BUSY = 0.6


class Pace:
    """Watches how long requests wait for the ingress's attention, and how busy its process is."""

    def __init__(self) -> None:
        self._late_since: float | None = None
        self._last_at = time.monotonic()
        self._clocks = time.monotonic(), time.process_time()

    def is_too_late(self, arrived: float) -> bool:
        """Returns whether to refuse a request unread, which is several times cheaper than to pass it on."""
        now = time.monotonic()
        has_paused = now - self._last_at > BEHIND_SECONDS
        self._last_at = now
        if now - arrived <= PROMPT_SECONDS:
            self._late_since = None
            return False
        if self._late_since is None or has_paused:
            self._late_since = now
        return now - self._late_since > BEHIND_SECONDS

    def load(self) -> float:
        """Returns how many ingresses its work since the last call should have had."""
        wall, cpu = self._clocks
        self._clocks = time.monotonic(), time.process_time()
        return (self._clocks[1] - cpu) / (self._clocks[0] - wall) / TARGET_BUSY
