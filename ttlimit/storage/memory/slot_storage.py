"""The `Storage` of a concurrency limit in memory."""

from ...algorithms.rate_set import RateSet
from ...algorithms.slots import SlotCounter
from ...core.validation import Key
from ...runtime import fork
from ...runtime.clock import Clock
from ..base import Result
from ..commands import Pause, ReservationFields
from .fast_path import ONE, MemoryFastPath
from .storage import MemoryStorage

RELEASE_NOTICE = Pause(0)
"""An update that changes nothing, and makes the waiters retry."""


class SlotFastPath(MemoryFastPath):
    def consume(self, key: Key, cost: int, result_type: type[Result] | None) -> Result | None:
        """One more slot of a known key needs no clock, since slots do not expire."""
        table, lock = self.single_table, self._tables.lock
        if table and cost is ONE and result_type is tuple and (key is None or type(key) is str):
            try:
                lock.acquire()  # `synchronized`, inlined
                shard = table.primary_shard
                if (state := shard.get(key)) and not self.paused_keys:
                    state = self._algorithm.try_consume(state, 0, 1)
                    if state is None:
                        return None
                    shard[key] = state
                    return self._storage, self.rate_set, 0, 1, (state,), None, 0.0  # type: ignore[return-value]
            finally:
                try:
                    lock.release()
                except RuntimeError:
                    pass
        return super().consume(key, cost, result_type)


class SlotStorage(MemoryStorage):
    def __init__(self, clock: Clock | None, max_keys: int) -> None:
        super().__init__(clock, max_keys)
        fork.register_after_fork(self._discard_holders)

    def _discard_holders(self) -> None:
        """The threads that would release their slots do not exist in a forked child."""
        for table in self.active_tables:
            table.primary_shard, table.shards = {}, []

    def _build_fast_path(self, rate_set: RateSet) -> MemoryFastPath:
        counters = [SlotCounter(each.rate, False) for each in rate_set.algorithms]
        return SlotFastPath(self, self, RateSet(counters))

    def release(self, key: Key, reservation: ReservationFields) -> None:
        """The fast path of an `Adjust` that cancels `reservation`."""
        _, _, _, cost, (state,), _, _ = reservation
        if not cost:
            return
        lock = self.lock
        try:
            lock.acquire()  # `synchronized`, inlined
            state[1].count += cost
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass
        for listener in self._listeners:
            listener(key, RELEASE_NOTICE)
