"""A table that maps keys to the states of one `StateId`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from copy import copy
from operator import attrgetter
from typing import Protocol
from weakref import WeakSet

from ...algorithms.base import Algorithm, AnyState
from ...core.period import US_PER_SECOND
from ...core.validation import Key, validate_key
from ...runtime.clock import WallClockOffset

StoredKey = str | bytes | None
MIN_TIMESTAMP_US = -(2**62)  # an int, because comparing an int with a float is slow
MAX_UNHASHED_KEY_LENGTH = 128
PRIMARY_SHARD_SIZE = 16_384
SHARD_COUNT = 61
"""Further keys are spread over this many dicts, since resizing one large dict stalls a call."""


def normalize_key(key: Key) -> StoredKey:
    """Validate `key`. A long key is replaced by its digest, which as bytes equals no other key."""
    validate_key(key)
    if key is None or len(key) <= MAX_UNHASHED_KEY_LENGTH:
        return key
    from hashlib import blake2b

    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Shard(dict[StoredKey, AnyState]):
    """A `dict` subclass stays tracked by the garbage collector.

    CPython untracks a plain dict of atomic values, and tracks it again in generation 0 on the next
    insert. That makes each young collection O(key count).
    """

    __slots__ = ()


class StateMapping(Protocol):
    def get(self, key: StoredKey, /) -> AnyState: ...

    def __setitem__(self, key: StoredKey, state: AnyState, /) -> None: ...

    def pop(self, key: StoredKey, default: None, /) -> AnyState: ...


class StateTable(ABC):
    """Holds only validated keys. Except for `get_state`, callers must hold the storage's lock."""

    def __init__(self, algorithm: Algorithm[AnyState], max_keys: int) -> None:
        self.algorithm = algorithm
        """Decides when a state has expired."""
        self.primary_shard: dict[StoredKey, AnyState] = {}
        self.shards: list[dict[StoredKey, AnyState]] = []
        self.max_keys = max_keys
        self.free_key_count = 0
        """A lower bound on the keys that can be added. `check_capacity` recomputes it."""
        self.valid_from_us = self.valid_until_us = MIN_TIMESTAMP_US
        """Outside this interval, `refresh` must be called before the table is used."""
        self.is_active = False
        """Whether the storage lists it as having usage. Only then does it accept keys."""
        self.paired_table: StateTable | None = None
        """The same period's sliding logs, if these states are token buckets, or the reverse."""

    def get_shard(self, key: StoredKey) -> StateMapping:
        """Return the mapping that holds `key`, or that would hold it."""
        primary_shard, shards = self.primary_shard, self.shards
        if not shards or key is None or key in primary_shard:
            return primary_shard
        shard = shards[hash(key) % SHARD_COUNT]
        has_space = len(primary_shard) < PRIMARY_SHARD_SIZE
        return primary_shard if has_space and key not in shard else shard

    def get_state(self, key: StoredKey) -> AnyState:
        """Read a state that the caller will not update."""
        return self.get_shard(key).get(key)

    def replace_state(self, key: StoredKey, old_state: AnyState, new_state: AnyState) -> None:
        """Write a state even beyond `max_keys`, since it counts calls that have been made."""
        if new_state is None:
            self.get_shard(key).pop(key, None)
        elif new_state is not old_state:
            self.free_key_count -= old_state is None
            self.get_shard(key)[key] = new_state

    def list_keys(self) -> list[StoredKey]:
        return [key for shard in (self.primary_shard, *self.shards) for key in shard]

    def check_capacity(self, key: StoredKey, now_us: int) -> bool:
        """Recompute `free_key_count`, and return whether the new `key` can be added."""
        if self._count_keys() >= self.max_keys:
            self.free_capacity(now_us)
        if not self.shards and len(self.primary_shard) >= PRIMARY_SHARD_SIZE:
            self.shards += [Shard() for _ in range(SHARD_COUNT)]
        self.free_key_count = min(self.max_keys - self._count_keys(), PRIMARY_SHARD_SIZE)
        return self.free_key_count > 0

    def _count_keys(self) -> int:
        primary_count = len(self.primary_shard) - (None in self.primary_shard)
        return primary_count + sum(map(len, self.shards))

    def invalidate(self) -> None:
        """Send the next call to the slow path, which calls `refresh`."""
        self.valid_until_us = MIN_TIMESTAMP_US

    def register_algorithm(self, algorithm: Algorithm[AnyState]) -> None:  # noqa: B027
        """Keep states for as long as `algorithm` counts them."""

    def free_capacity(self, now_us: int) -> None:  # noqa: B027
        """Evict expired keys ahead of schedule."""

    @abstractmethod
    def refresh(self, now_us: int) -> int:
        """Evict some expired states, and set the validity interval. Return the current time."""

    @abstractmethod
    def evict_idle(self, now_us: int) -> bool:
        """Evict from a table that no call is using. Return whether it is empty."""

    @abstractmethod
    def estimate_capacity_delay(self, now_us: int) -> int:
        """Return about how many microseconds it will be until a key expires."""


class ExpiringStateTable(StateTable):
    """Each state has its own expiry. An eviction pass handles one shard in each call."""

    def __init__(self, algorithm: Algorithm[AnyState], max_keys: int) -> None:
        super().__init__(algorithm, max_keys)
        self._algorithms: WeakSet[Algorithm[AnyState]] = WeakSet()
        self._pending_shard_count = 0
        self._next_eviction_us = self._last_early_eviction_us = MIN_TIMESTAMP_US

    def register_algorithm(self, algorithm: Algorithm[AnyState]) -> None:
        if algorithm.limit:
            self._algorithms.add(algorithm)

    def refresh(self, now_us: int) -> int:
        if now_us >= self._next_eviction_us:
            self._evict_next_shard(now_us)
        if self.paired_table is None:  # only the slow path merges paired usage
            self.valid_until_us = self._next_eviction_us
        return now_us

    def _evict_next_shard(self, now_us: int, ignores_retention: bool = False) -> None:
        cutoff_us = now_us + self.algorithm.retention_us if ignores_retention else now_us
        if self._pending_shard_count:
            index = self._pending_shard_count = self._pending_shard_count - 1
            self.shards[index] = Shard(self._copy_unexpired(self.shards[index], cutoff_us))
            if not index and not any(self.shards):
                self.shards = []
        else:
            # A token bucket's state lasts longest under the lowest limit.
            lowest = min(self._algorithms, key=attrgetter("limit"), default=self.algorithm)
            self.algorithm = copy(lowest)  # a copy, so that `_algorithms` can release it
            self.primary_shard = self._copy_unexpired(self.primary_shard, cutoff_us)
            self._pending_shard_count = len(self.shards)
        interval_us = min(max(self.algorithm.period_us, US_PER_SECOND // 10), 600 * US_PER_SECOND)
        self._next_eviction_us = (
            MIN_TIMESTAMP_US if self._pending_shard_count else now_us + interval_us
        )
        self.invalidate()

    def _copy_unexpired(
        self, states: dict[StoredKey, AnyState], now_us: int
    ) -> dict[StoredKey, AnyState]:
        """Copy, because a dict does not shrink when keys are deleted."""
        evict = self.algorithm.evict_expired
        return {key: kept for key, state in states.items() if (kept := evict(state, now_us))}

    def evict_all_expired(self, now_us: int) -> None:
        self._pending_shard_count = 0
        for _ in range(1 + len(self.shards)):
            self._evict_next_shard(now_us, ignores_retention=True)

    def evict_idle(self, now_us: int) -> bool:
        if now_us < self._next_eviction_us:
            return False
        had_shards = bool(self.shards)
        self._evict_next_shard(now_us)
        return not (self.primary_shard or had_shards)

    def free_capacity(self, now_us: int) -> None:
        # Waiting 1 µs for each key between passes limits eviction to a tenth of the time.
        if self._pending_shard_count or now_us > self._last_early_eviction_us + self.max_keys:
            self._last_early_eviction_us = now_us
            self._evict_next_shard(now_us, ignores_retention=True)

    def estimate_capacity_delay(self, now_us: int) -> int:
        shard = next(filter(None, [self.primary_shard, *self.shards]), {})
        oldest = next((state for key, state in shard.items() if key is not None), None)
        reset_after = self.algorithm.build_decision(oldest, now_us, 0).reset_after
        return max(round(reset_after * US_PER_SECOND), 1000)


class CalendarTable(ExpiringStateTable):
    """Measures the wall clock's offset every second, so that its windows follow a clock step."""

    def __init__(
        self, algorithm: Algorithm[AnyState], max_keys: int, wall_clock: WallClockOffset
    ) -> None:
        super().__init__(algorithm, max_keys)
        self._wall_clock = wall_clock

    def refresh(self, now_us: int) -> int:
        self._wall_clock.measure_offset()
        super().refresh(now_us)
        self.valid_until_us = min(self.valid_until_us, now_us + US_PER_SECOND)
        return now_us
