"""One quota's tables in memory: their creation, eviction and size limits."""

from __future__ import annotations

from collections import deque
from weakref import WeakValueDictionary

from ...algorithms.base import Algorithm, AnyState, StateId, StateType
from ...algorithms.migration import get_paired_state_id
from ...core.errors import log_warning
from ...core.validation import Key
from ...runtime.clock import Clock, NanosecondClock, WallClockOffset, make_monotonic_clock
from ...runtime.locks import HotLockMixin, synchronized
from .pauses import PauseTable
from .table import (
    MAX_UNHASHED_KEY_LENGTH,
    CalendarTable,
    ExpiringStateTable,
    StateTable,
    StoredKey,
    normalize_key,
)

MAX_PERIODS = 4096


class TableSet(HotLockMixin):
    """One table for each `StateId`, and the pauses. `lock` guards all of them."""

    def __init__(self, clock: Clock | None, max_keys: int) -> None:
        super().__init__()
        monotonic_clock = make_monotonic_clock(clock)
        self.clock_ns: NanosecondClock = monotonic_clock.read_ns
        self.wall_clock: WallClockOffset = monotonic_clock
        self.max_keys = max_keys
        self.pauses = PauseTable(self.clock_ns, max_keys)
        # A table lives while a fast path refers to it, or while it is in `active_tables`.
        self._tables: WeakValueDictionary[StateId, StateTable] = WeakValueDictionary()
        self.active_tables: deque[StateTable] = deque()
        self._logged_warnings: set[str] = set()

    @synchronized
    def get_table(self, algorithm: Algorithm[AnyState]) -> StateTable:
        table = self._tables.get(algorithm.state_id)
        if table is None:
            table = self._tables[algorithm.state_id] = self.create_table(algorithm)
        table.register_algorithm(algorithm)
        return table

    def create_table(self, algorithm: Algorithm[AnyState]) -> StateTable:
        if algorithm.state_type is StateType.CALENDAR:
            return CalendarTable(algorithm, self.max_keys, self.wall_clock)
        table = ExpiringStateTable(algorithm, self.max_keys)
        if algorithm.state_type in (StateType.LOG, StateType.BUCKET):
            paired_table = self._tables.get(get_paired_state_id(algorithm.state_id))
            if isinstance(paired_table, ExpiringStateTable):
                table.paired_table, paired_table.paired_table = paired_table, table
                paired_table.invalidate()
        return table

    def refresh_table(self, table: StateTable, now_us: int) -> int:
        """Make `table` ready for a call, and return the current time. Requires `lock`."""
        if not table.is_active:
            # Several, so that tables are evicted faster than they are added.
            for _ in range(min(len(self.active_tables), 4)):
                self._evict_next_table(now_us, table)
            if len(self.active_tables) < MAX_PERIODS:
                self.active_tables.append(table)
                table.is_active = True
        elif len(self.active_tables) > 1:
            self._evict_next_table(now_us, table)
        if self.pauses.end_times_us:
            self.pauses.evict_expired()
        now_us = table.refresh(now_us)
        if not table.is_active:
            table.invalidate()
        return now_us

    def _evict_next_table(self, now_us: int, table_in_use: StateTable) -> None:
        """Visit the tables round-robin, so that those which get no calls are freed too."""
        self.active_tables.rotate(1)
        table = self.active_tables[0]
        if table is not table_in_use and table.evict_idle(now_us):
            self.deactivate(table)

    def deactivate(self, table: StateTable) -> None:
        table.invalidate()
        table.is_active, table.free_key_count = False, 0
        self.active_tables.remove(table)

    def reserve_key(self, table: StateTable, key: StoredKey, now_us: int) -> float:
        """Reserve space for a new key, or return the microseconds to wait. Requires `lock`."""
        if table.free_key_count <= 0:
            if not table.is_active or (key is not None and not table.check_capacity(key, now_us)):
                self._log_capacity_warning(table)
                return table.estimate_capacity_delay(now_us)
            if overflow_us := self.pauses.get_overflow_remaining_us():
                table.free_key_count = 0  # so that each new key is checked here
                return 0 if key is None or self._has_usage(key) else overflow_us
        table.free_key_count -= 1
        return 0

    def _has_usage(self, key: StoredKey) -> bool:
        return any(table.get_state(key) is not None for table in self.active_tables)

    def _log_capacity_warning(self, table: StateTable) -> None:
        if table.is_active:
            message = (
                f"a limiter holds max_keys={self.max_keys} active keys and rejects new ones until "
                "some expire: raise max_keys or pass store="
            )
        else:
            message = f"a limiter has usage for {MAX_PERIODS} periods and rejects calls on new ones"
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log_warning(message)

    @synchronized
    def pause(self, key: StoredKey, duration_us: int) -> None:
        for table in self.active_tables:
            table.get_shard(key).get(key)  # a read for update reclaims TTLLimiter's permit batch
        if self.pauses.has_capacity_for(key) or self._has_usage(key):
            self.pauses.add(key, duration_us)
        else:
            self.pauses.add_overflow(duration_us)
            for table in self.active_tables:
                table.free_key_count = 0

    def reset(self, key: Key) -> None:
        is_short = type(key) is str and len(key) <= MAX_UNHASHED_KEY_LENGTH
        stored_key, lock = key if is_short else normalize_key(key), self.lock
        try:
            lock.acquire()  # `synchronized`, inlined
            for table in self.active_tables:  # including those that only other rates use
                table.get_shard(stored_key).pop(stored_key, None)
            if self.pauses.end_times_us:
                self.pauses.end_times_us.pop(stored_key, None)
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass
