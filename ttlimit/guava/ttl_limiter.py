"""`TTLLimiter`: the Guava counter limiter. In Java it is

    LoadingCache<Long, AtomicLong> cache = CacheBuilder.newBuilder()
        .expireAfterWrite(2, SECONDS)
        .build(CacheLoader.from(second -> new AtomicLong(0)));

    long second = System.currentTimeMillis() / 1000;
    return cache.get(second).incrementAndGet() <= limit;

`WindowTable` builds that cache and gets the epoch second's entry; `TTLLimiter.try_acquire`
increments its counter. Two optimizations make it fast. The cache is accessed once for each window,
not for each call. And the increments that fit the limit are reserved in advance as a
`PermitBatch`, so that a call only reads the clock and pops one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Unpack, cast

from ..algorithms.base import Algorithm, AnyState, StateType
from ..algorithms.fixed_window import AlignedWindow, WindowCounter
from ..algorithms.rate_set import RateSet
from ..core.errors import format_value
from ..core.rate import PeriodSpec, Rate, RateSpec
from ..core.validation import Key
from ..limiter.binding import RateBinding
from ..limiter.limiter import Limiter, set_attribute
from ..limiter.quota import Options
from ..runtime import fork
from ..runtime.clock import Clock, WallClockOffset, make_nanosecond_clock
from ..runtime.locks import synchronized
from ..storage.memory.fast_path import ONE, MemoryFastPath
from ..storage.memory.storage import MemoryStorage
from ..storage.memory.table import (
    MAX_UNHASHED_KEY_LENGTH,
    MIN_TIMESTAMP_US,
    SHARD_COUNT,
    StateMapping,
    StateTable,
    StoredKey,
)
from .atomic_counter import AtomicCounter, PermitBatch, reclaim_and_get_count, reserve_batch
from .loading_cache import LoadingCache

Loader = Callable[[int], AtomicCounter]
WindowEntry = tuple[AtomicCounter, dict[StoredKey, int], list[dict[StoredKey, int]]]
"""A cache entry: the counter for calls without a key, then the keys' counts and their shards."""

EMPTY_BATCH = PermitBatch(0, time.time, start_time=0, end_time=0)
LOADER_USAGE_MESSAGE = "loader= requires one rate, in memory, and key=None"
BATCH_BACKOFF_CALL_COUNT = 256
"""After another kind of call reclaims a batch, this many calls go without one."""


class WindowTable(StateTable):
    """One period's cache of windows. It keeps a reference to the current entry."""

    def __init__(self, storage: TTLCacheStorage, algorithm: Algorithm[AnyState]) -> None:
        super().__init__(algorithm, storage.max_keys)
        self._storage, self._loader, self._period_us = storage, storage.loader, algorithm.period_us
        clock_ns, period_ns = storage.clock_ns, algorithm.period_us * 1000
        # The cache's clock is the window index, so an entry expires when its window ends.
        self.cache = WindowCache(self, self._load_entry, clock=lambda: clock_ns() // period_ns)
        self._window_index = MIN_TIMESTAMP_US
        self.counter = _NO_COUNTER
        self.start_time = self.end_time = 0.0
        """`valid_from_us` and `valid_until_us`, in seconds."""
        self.batch = EMPTY_BATCH
        self._counter_mapping = _CounterMapping(self)
        self._pending_shards: list[dict[StoredKey, int]] = []
        self._share_storage_lock()
        fork.register_after_fork(self._share_storage_lock)

    def _share_storage_lock(self) -> None:
        self.cache.lock = self._storage.lock

    def _load_entry(self, window_index: int) -> WindowEntry:
        counter = AtomicCounter(0) if self._loader is None else self._loader(window_index)
        if not isinstance(counter, AtomicCounter):
            raise TypeError(f"loader must return an AtomicCounter, not {format_value(counter)}")
        return counter, {}, []

    def refresh(self, now_us: int, batch_size: int = 0) -> int:
        """Roll over to the window that contains `now_us`: by default, the epoch second.

        If the window's counter is new and private, reserve `batch_size` of its increments.
        """
        window_index = now_us // self._period_us
        is_new = window_index > self._window_index and self._loader is None
        if window_index != self._window_index or self.counter is _NO_COUNTER:
            self.batch.end_time = self.end_time = 0.0
            self.valid_until_us, self.free_key_count = MIN_TIMESTAMP_US, 0
            if self.shards:
                self._pending_shards += self.shards
            if is_new:  # the default loader can neither block nor fail, so `get` is not needed
                entry = self.cache._entries[window_index] = AtomicCounter(), {}, []
            else:
                try:
                    entry = self._get_entry(window_index)
                except Exception:  # the loader failed: read the clock again, and retry once
                    now_us = self._storage.clock_ns() // 1000
                    entry = self._get_entry(window_index := now_us // self._period_us)
            self.counter, self.primary_shard, self.shards = entry
            self._window_index = window_index
        self.valid_from_us = start_us = window_index * self._period_us
        if self._pending_shards:  # one in each call, as freeing a million keys at once stalls it
            self._pending_shards.pop()
            return now_us
        self.valid_until_us = end_us = start_us + self._period_us
        # Half a microsecond early, because a clock in seconds is rounded to the nearest one.
        self.start_time, self.end_time = (start_us - 0.5) / 1e6, (end_us - 0.5) / 1e6
        if batch_size and is_new:
            batch = PermitBatch(batch_size, self._storage.clock, self.start_time, self.end_time)
            self.batch = self.counter._batch = batch
        return now_us

    def _get_entry(self, window_index: int) -> WindowEntry:
        entry = self.counter, self.primary_shard, self.shards
        if window_index < self._window_index:  # the clock stepped back, and will repeat keys
            self.cache.invalidate_all()
            if window_index == self._window_index - 1 and entry[0] is not _NO_COUNTER:
                self.cache._entries[window_index] = entry  # a small step keeps the usage
        return self.cache.get(window_index)

    def on_cache_removal(self) -> None:
        """Drop the references to the current entry, if it is no longer in the cache."""
        if self._window_index not in self.cache._entries:
            self.invalidate()
            self.batch.end_time = 0.0
            self._pending_shards += self.shards
            self.counter, self.primary_shard, self.shards = _NO_COUNTER, {}, []

    def invalidate(self) -> None:
        super().invalidate()
        self.end_time = 0.0

    def get_shard(self, key: StoredKey) -> StateMapping:
        return self._counter_mapping if key is None else super().get_shard(key)

    def get_state(self, key: StoredKey) -> AnyState:
        return self.counter.get() if key is None else super().get_state(key)

    def list_keys(self) -> list[StoredKey]:
        return [None, *super().list_keys()]

    def check_capacity(self, key: StoredKey, now_us: int) -> bool:
        if self._loader:
            raise ValueError(f"{LOADER_USAGE_MESSAGE}, got key={format_value(key)}")
        return super().check_capacity(key, now_us)

    def evict_idle(self, now_us: int) -> bool:
        if now_us // self._period_us > self._window_index:
            self.cache.clean_up()
        if self._pending_shards:
            self._pending_shards.pop()
        return self.counter is _NO_COUNTER and not self._pending_shards

    def estimate_capacity_delay(self, now_us: int) -> int:
        return self._period_us - now_us % self._period_us


class TTLLimiter(Limiter):
    """N calls in each window, counted from the epoch in UTC: by default, the epoch second."""

    _batch: PermitBatch

    def __init__(
        self,
        rate: RateSpec,
        per: PeriodSpec | None = None,
        *,
        loader: Loader | None = None,
        **options: Unpack[Options],
    ) -> None:
        if loader is not None and not callable(loader):
            raise TypeError(
                f"loader must be a function of the epoch second, not {format_value(loader)}"
            )
        create_storage = partial(TTLCacheStorage, loader)
        super().__init__("ttl", _create_aligned_window, rate, per, options, create_storage)
        if loader and self._binding.quota.backend:
            raise ValueError(f"{LOADER_USAGE_MESSAGE}: omit store= and name=")

    def _set_binding(self, binding: RateBinding) -> None:
        set_attribute(self, "_binding", binding)
        set_attribute(self, "_batch", EMPTY_BATCH)

    @property
    def cache(self) -> LoadingCache[int, WindowEntry]:
        """The cache that holds the counts; with several rates, that of the shortest period."""
        fast_path = self._binding.quota.storage.create_fast_path(self._binding.rate_set)
        for _, table in fast_path.algorithm_tables if isinstance(fast_path, MemoryFastPath) else ():
            if isinstance(table, WindowTable):
                return table.cache
        raise AttributeError("a TTLLimiter on a shared store, or on calendar rates, has no cache")

    def try_acquire(self, key: Key = None, cost: int = 1) -> bool:
        """Take `cost` permits if they are available now. Never waits."""
        if key is None and cost is ONE:
            batch = self._batch
            clock = batch.clock
            if batch.permits:
                if clock() < batch.end_time:
                    try:
                        return batch.permits.pop()
                    except IndexError:  # another thread took the last one
                        pass
            # `is_final_batch` is read after the list was seen empty: see `PermitBatch.reclaim`.
            elif batch.is_final_batch and batch.start_time <= clock() < batch.end_time:
                return False

        fast_path = self._binding.fast_path
        if type(fast_path) is not WindowFastPath:
            return Limiter.try_acquire(self, key, cost)
        # With keys, the entry holds a plain int for each, and the lock makes the increment atomic.
        storage = fast_path.storage
        lock = storage.lock
        if storage.is_busy:
            storage.yield_to_owner()
        try:
            storage.is_busy = True
            lock.acquire()  # `synchronized`, inlined
            table = fast_path.single_table
            if type(key) is str and table and (cost is ONE or (type(cost) is int and cost > 0)):
                clock, paused_keys = fast_path.clock, fast_path.paused_keys
                is_valid = table.start_time <= clock() < table.end_time
                if is_valid and not (paused_keys and key in paused_keys):
                    counts = table.primary_shard
                    used_count = counts.get(key)
                    if used_count is None:
                        if table.shards:
                            counts = table.shards[hash(key) % SHARD_COUNT]
                            used_count = counts.get(key)
                        is_short = len(key) <= MAX_UNHASHED_KEY_LENGTH
                        if used_count is None and is_short and table.free_key_count > 0:
                            table.free_key_count -= 1
                            used_count = 0
                    if used_count is not None:
                        used_count += cost
                        if used_count > fast_path.limit:
                            return False
                        counts[key] = used_count
                        return True
            elif key is None and cost is ONE and not fast_path.successor:
                batch = fast_path.renew_batch()
                set_attribute(self, "_batch", batch)
                if self._binding.fast_path is not fast_path:  # `rate` was set meanwhile
                    set_attribute(self, "_batch", EMPTY_BATCH)
                try:
                    return batch.permits.pop()
                except IndexError:
                    pass
        finally:
            storage.is_busy = False
            try:
                lock.release()
            except RuntimeError:
                pass
        return fast_path.consume(key, cost, bool) is not None

    def _try_fast_path(self) -> bool | None:
        """A window has no margin, so a call that can wait takes the same path."""
        binding = self._binding
        if (
            binding.fast_path is None
            or binding.waiting_fast_path is None
            or binding.active_queue_maps
        ):
            return super()._try_fast_path()
        return self.try_acquire()


class WindowFastPath(MemoryFastPath):
    """The window tables of one `RateSet`, and the batch reserved from their counters."""

    single_table: WindowTable | None

    def __init__(self, storage: TTLCacheStorage, rate_set: RateSet) -> None:
        super().__init__(storage, storage, rate_set)
        self.storage, self.clock = storage, storage.clock
        self.table_limits = [
            (cast(WindowTable, table), algorithm.limit)
            for algorithm, table in self.algorithm_tables
        ]
        (_, self.limit), *_ = self.table_limits
        self._batch, self._backoff_call_count = EMPTY_BATCH, 0

    def renew_batch(self) -> PermitBatch:
        """Return a batch that is valid now, or `EMPTY_BATCH`. Requires `lock`."""
        storage, batch = self.storage, self._batch
        if self._backoff_call_count:
            self._backoff_call_count -= 1
            return EMPTY_BATCH
        now_us = storage.clock_ns() // 1000
        table = self.single_table
        # The common rollover: nothing else in the storage needs checking or eviction.
        if (
            table
            and now_us >= table.valid_until_us
            and table.is_active
            and not self.paused_keys
            and len(storage.active_tables) == 1
        ):
            old_batch = table.batch
            now_us = table.refresh(now_us, self.limit)
            if table.batch is not old_batch:
                self._batch = table.batch
                return table.batch
        if now_us < batch.end_time * 1e6:
            if batch.is_reclaimed:
                self._batch, self._backoff_call_count = EMPTY_BATCH, BATCH_BACKOFF_CALL_COUNT
            if batch.is_reclaimed or batch.permits:
                return self._batch
        limits, start_time, end_time = [], -inf, inf
        for table, limit in self.table_limits:
            if not table.valid_from_us <= now_us < table.valid_until_us:
                now_us = storage.refresh_table(table, now_us)
            limits.append((table.counter, limit))
            start_time = table.start_time if table.start_time > start_time else start_time
            end_time = table.end_time if table.end_time < end_time else end_time
        if not end_time or (self.paused_keys and storage.pauses.get_remaining_us(None)):
            return EMPTY_BATCH
        self._batch = batch = reserve_batch(limits, self.clock, start_time, end_time)
        for table, _ in self.table_limits:
            table.batch = batch
        return batch

    def invalidate(self) -> None:
        self._batch.end_time = 0.0


class WindowCache(LoadingCache[int, WindowEntry]):
    """Notifies its table of explicit removals. `refresh` handles those of a rollover."""

    def __init__(
        self, table: WindowTable, loader: Callable[[int], WindowEntry], clock: Clock
    ) -> None:
        super().__init__(loader, ttl=1, clock=clock)
        self._table = table

    def _clear_entries(self) -> None:
        super()._clear_entries()
        self._notify_table()

    def _count_entries(self) -> int:
        self._notify_table()
        return super()._count_entries()

    @synchronized
    def _notify_table(self) -> None:
        self._table.on_cache_removal()


class TTLCacheStorage(MemoryStorage):
    """Memory on the wall clock, whose tables are caches of windows."""

    def __init__(self, loader: Loader | None, clock: Clock | None, max_keys: int) -> None:
        super().__init__(clock, max_keys)
        self.loader, self.clock = loader, clock or time.time
        self.clock_ns = make_nanosecond_clock(clock) if clock else time.time_ns
        self.wall_clock = WallClockOffset()

    def create_table(self, algorithm: Algorithm[AnyState]) -> StateTable:
        is_window = algorithm.state_type is StateType.WINDOW
        return WindowTable(self, algorithm) if is_window else super().create_table(algorithm)

    def _build_fast_path(self, rate_set: RateSet) -> MemoryFastPath:
        counters = [
            each if each.rate.calendar else WindowCounter(each.rate, each.counts_calls)
            for each in rate_set.algorithms
        ]
        if self.loader and len(counters) > 1:
            raise ValueError(f"{LOADER_USAGE_MESSAGE}, got {len(counters)} rates")
        if not rate_set.calendar_windows:
            return WindowFastPath(self, RateSet(counters))
        if self.loader:
            raise ValueError(f"{LOADER_USAGE_MESSAGE}, got the calendar rate '{counters[0].rate}'")
        return MemoryFastPath(self, self, RateSet(counters))  # each key has its own boundaries


class _CounterMapping:
    """Presents the current window's counter as the state of the key None."""

    def __init__(self, table: WindowTable) -> None:
        self._table, self._read_count = table, 0

    def get(self, key: StoredKey, /) -> int:
        self._read_count = reclaim_and_get_count(self._table.counter)
        return self._read_count

    def __setitem__(self, key: StoredKey, used_count: int, /) -> None:
        # Add the difference, since the loader's counter may have other users.
        self._table.counter.add_and_get(used_count - self._read_count)

    def pop(self, key: StoredKey, default: None, /) -> None:
        if self.get(key):
            self[key] = 0


_NO_COUNTER = AtomicCounter()


def _create_aligned_window(rate: Rate, counts_calls: bool, shortest_us: int) -> AlignedWindow:
    return AlignedWindow(rate, counts_calls)
