"""The paused keys of one quota in memory."""

from __future__ import annotations

from math import inf

from ...core.errors import log_warning
from ...runtime.clock import NanosecondClock
from .table import StoredKey


class PauseTable:
    """Uses a monotonic clock, so that a wall clock step does not change a pause's duration."""

    def __init__(self, clock_ns: NanosecondClock, max_keys: int) -> None:
        self.end_times_us: dict[StoredKey, int] = {}
        self._overflow_end_us: float = -inf
        self._clock_ns, self._max_keys = clock_ns, max_keys
        self._next_eviction_us: float = inf

    def get_remaining_us(self, key: StoredKey) -> int:
        if key not in self.end_times_us:
            return 0
        remaining_us = self.end_times_us[key] - self._clock_ns() // 1000
        if remaining_us <= 0:
            del self.end_times_us[key]
        return max(remaining_us, 0)

    def get_overflow_remaining_us(self) -> float:
        """Return how long all unknown keys count as paused, for pauses beyond `max_keys`."""
        if self._overflow_end_us == -inf:
            return 0
        return max(self._overflow_end_us - self._clock_ns() // 1000, 0)

    def has_capacity_for(self, key: StoredKey) -> bool:
        self.evict_expired()
        return key is None or key in self.end_times_us or len(self.end_times_us) < self._max_keys

    def add(self, key: StoredKey, duration_us: int) -> None:
        if duration_us > self.get_remaining_us(key):
            self.end_times_us[key] = end_us = self._clock_ns() // 1000 + duration_us
            self._next_eviction_us = min(self._next_eviction_us, end_us + len(self.end_times_us))

    def add_overflow(self, duration_us: int) -> None:
        if duration_us and not self.get_overflow_remaining_us():
            log_warning(
                "a limiter holds max_keys=%d paused keys, so it rejects all new keys until the "
                "additional pauses end: raise max_keys or pass store=",
                self._max_keys,
            )
        self._overflow_end_us = max(self._overflow_end_us, self._clock_ns() // 1000 + duration_us)

    def evict_expired(self) -> None:
        now_us = self._clock_ns() // 1000
        if now_us >= self._next_eviction_us:
            end_times_us = self.end_times_us  # updated in place, as fast paths refer to it
            for key in [key for key, end_us in end_times_us.items() if end_us <= now_us]:
                del end_times_us[key]
            if not end_times_us:
                end_times_us.clear()  # which frees its memory
            # Waiting 1 µs for each key between passes limits eviction to a tenth of the time.
            earliest_end_us = min(end_times_us.values(), default=inf)
            self._next_eviction_us = max(earliest_end_us, now_us + len(end_times_us))
