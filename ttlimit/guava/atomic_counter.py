"""Java's `AtomicLong`, with batches of increments that callers take without a lock."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..core.validation import validate_integer
from ..runtime.clock import Clock
from ..runtime.locks import ForkSafeLockMixin, synchronized

MAX_BATCH_SIZE = 1024


class PermitBatch:
    """Increments reserved from one or more counters, as a list that callers pop.

    `list.pop` is atomic, also on free-threaded Python, so each permit either goes to exactly one
    caller or is reclaimed. The permits are valid while `start_time <= clock() < end_time`.
    """

    __slots__ = (
        "_reclaimed",
        "_size",
        "clock",
        "end_time",
        "is_final_batch",
        "permits",
        "start_time",
    )

    def __init__(self, capacity: int, clock: Clock, start_time: float, end_time: float) -> None:
        self.is_final_batch = capacity <= MAX_BATCH_SIZE
        """While this is True, an empty list means that the limit is reached."""
        self._size = size = capacity if capacity <= MAX_BATCH_SIZE else MAX_BATCH_SIZE
        self.permits = [True] * size
        self.clock, self.start_time, self.end_time = clock, start_time, end_time
        self._reclaimed: list[bool] | None = None

    @property
    def is_reclaimed(self) -> bool:
        return self._reclaimed is not None

    def get_used_count(self) -> int:
        return self._size - len(self._reclaimed or ()) - len(self.permits)

    def reclaim(self) -> int:
        """Remove the unused permits, and return the used count. It is idempotent."""
        self.is_final_batch = False  # first, or a caller would take the empty list for the limit
        if self._reclaimed is None:
            self._reclaimed = []
        if self.permits:
            with suppress(IndexError):
                self._reclaimed.extend(iter(self.permits.pop, None))
        return self.get_used_count()


class AtomicCounter:
    """A thread-safe counter."""

    __slots__ = ("__weakref__", "_batch", "_value")

    def __init__(self, start: int = 0) -> None:
        is_valid = type(start) is int and start >= 0
        self._value = start if is_valid else validate_integer(start, "start")
        self._batch: PermitBatch | None = None

    def __repr__(self) -> str:
        return f"AtomicCounter({self.get()})"

    def get(self) -> int:
        while True:
            batch, value = self._batch, self._value
            used_count = batch.get_used_count() if batch else 0
            if batch and batch.is_reclaimed:
                return self.add_and_get(0)
            if batch is self._batch:  # otherwise `value` may already include that batch
                return value + used_count

    def increment_and_get(self) -> int:
        return self.add_and_get(1)

    def add_and_get(self, amount: int, /) -> int:
        return _add_and_get(_LOCK_OWNER, self, amount)


# One lock for all counters: it is held only briefly, and a batch may span several of them.
_LOCK_OWNER = ForkSafeLockMixin()


@synchronized
def _add_and_get(lock_owner: ForkSafeLockMixin, counter: AtomicCounter, amount: int) -> int:
    if counter._batch is not None:
        amount += counter._batch.reclaim()
    counter._value += amount
    counter._batch = None
    return counter._value


def reclaim_and_get_count(counter: AtomicCounter) -> int:
    return counter.add_and_get(0) if counter._batch else counter._value


def reserve_batch(
    limits: Sequence[tuple[AtomicCounter, int]], clock: Clock, start_time: float, end_time: float
) -> PermitBatch:
    """Reserve increments that keep each counter within its limit, until one is next updated."""
    return _reserve_batch(_LOCK_OWNER, limits, clock, start_time, end_time)


@synchronized
def _reserve_batch(
    lock_owner: ForkSafeLockMixin,
    limits: Sequence[tuple[AtomicCounter, int]],
    clock: Clock,
    start_time: float,
    end_time: float,
) -> PermitBatch:
    capacity = min(limit - reclaim_and_get_count(counter) for counter, limit in limits)
    batch = PermitBatch(max(capacity, 0), clock, start_time, end_time)
    for counter, _ in limits:
        counter._batch = batch
    return batch
