"""The `Storage` of a quota that one process keeps in memory."""

from __future__ import annotations

from math import inf
from weakref import WeakValueDictionary

from ...algorithms.base import Algorithm, AnyState, StateType
from ...algorithms.rate_set import RateSet
from ...core.decision import make_tuple
from ...core.validation import Key
from ...runtime.clock import Clock
from ...runtime.events import EventFactory
from ...runtime.locks import synchronized
from ..base import Listener, Redirects, Storage
from ..commands import (
    EMPTY_RESULT,
    Acquire,
    AcquireResult,
    Adjust,
    Command,
    Pause,
    Peek,
    ReadUsage,
    Reservation,
    Reset,
    Update,
)
from . import table_set
from .fast_path import MemoryFastPath, merge_table_usage
from .table import ExpiringStateTable, StateTable, normalize_key


class MemoryStorage(table_set.TableSet, Storage):
    def __init__(self, clock: Clock | None, max_keys: int) -> None:
        super().__init__(clock, max_keys)
        self._listeners: list[Listener] = []
        self._fast_paths: WeakValueDictionary[RateSet, MemoryFastPath] = WeakValueDictionary()

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def create_fast_path(self, rate_set: RateSet) -> MemoryFastPath:
        """It is cached for as long as the caller keeps it."""
        fast_path = self._fast_paths.get(rate_set)
        if fast_path is None:
            fast_path = self._build_fast_path(rate_set)
            self._fast_paths[rate_set] = self._fast_paths[fast_path.rate_set] = fast_path
        return fast_path

    def _build_fast_path(self, rate_set: RateSet) -> MemoryFastPath:
        return MemoryFastPath(self, self, rate_set.with_wall_clock(self.wall_clock))

    def get_age_us(self, timestamp_us: int) -> float:
        return self.clock_ns() // 1000 - timestamp_us

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        if isinstance(command, Acquire):
            return self._acquire(key, command)
        if isinstance(command, Peek):
            return AcquireResult(
                (), self.create_fast_path(command.rate_set).peek(key, command.cost)
            )
        if isinstance(command, ReadUsage):
            fast_path = self.create_fast_path(command.rate_set)
            return AcquireResult(usages=fast_path.list_usages(normalize_key(key)))
        self.submit(key, command)
        return EMPTY_RESULT

    def _acquire(self, key: Key, command: Acquire) -> AcquireResult:
        fast_path, costs = self.create_fast_path(command.rate_set), command.costs
        if command.is_dry_run:
            while decision := fast_path.peek(key, costs[0]):
                if simulated := fast_path.simulate(normalize_key(key), costs):
                    return AcquireResult(simulated)
            return AcquireResult((), decision)
        reservations: list[Reservation] = []
        for cost in costs:
            while (fields := fast_path.consume(key, cost, tuple)) is None:
                decision = fast_path.peek(key, cost)
                if not decision.allowed:  # otherwise capacity was freed between the two calls
                    return AcquireResult(reservations, decision)
            reservations.append(make_tuple(Reservation, fields))
        return make_tuple(AcquireResult, (reservations, None, 0, inf, (), ()))

    def submit(self, key: Key, command: Update) -> None:
        stored_key = normalize_key(key)
        if isinstance(command, Adjust):
            self.create_fast_path(command.reservation.rate_set).adjust(stored_key, command)
        elif isinstance(command, Pause):
            self.pause(stored_key, command.duration_us)
        elif isinstance(command, Reset):
            self.reset(key)
        for listener in self._listeners:
            listener(key, command)

    @synchronized
    def migrate(self, old: RateSet, new: RateSet, redirects: Redirects) -> None:
        """Move each key's usage now, so that the fast path need not check for it."""
        now_us = self.clock_ns() // 1000
        old_limits = {each.state_id: each.limit for each in old.algorithms}
        old_tables = {each.state_id: table for each, table in self._refresh_tables(old, now_us)}
        for algorithm in new.algorithms:
            table = old_tables.get(algorithm.state_id)
            is_lowered = algorithm.limit < old_limits.get(algorithm.state_id, 0)
            is_bucket = algorithm.state_type is StateType.BUCKET
            if is_lowered and is_bucket and isinstance(table, ExpiringStateTable):
                table.evict_all_expired(now_us)  # the lower limit would count refilled permits
        if new.state_ids <= old.state_ids:
            return
        source_id = old.get_migration_source(new).state_id
        source = old_tables[source_id]
        for window in self.create_fast_path(old).rate_set.calendar_windows:
            if window.state_id == source_id:  # the table's algorithm may have another anchor
                source.algorithm = window
        source.get_shard(None).get(None)  # a read for update reclaims TTLLimiter's permit batch
        if source.is_active and len(self.active_tables) >= table_set.MAX_PERIODS:
            self.deactivate(source)
        for algorithm, target in self._refresh_tables(new, now_us):
            for key in source.list_keys() if algorithm.state_id not in old.state_ids else ():
                state = target.get_shard(key).get(key)
                merged = merge_table_usage(algorithm, state, source, key, now_us)
                if merged and state is None:
                    self.reserve_key(target, key, now_us)  # adds shards as the table grows
                target.replace_state(key, state, merged)
        for old_rate_set, new_rate_set in redirects.items():
            if fast_path := self._fast_paths.get(old_rate_set):
                fast_path.redirect(self.create_fast_path(new_rate_set))

    def _refresh_tables(
        self, rate_set: RateSet, now_us: int
    ) -> list[tuple[Algorithm[AnyState], StateTable]]:
        algorithm_tables = self.create_fast_path(rate_set).algorithm_tables
        for _, table in algorithm_tables:
            self.refresh_table(table, now_us)
        return algorithm_tables
