"""Evaluates calls against a quota's tables in memory, for one `RateSet`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...algorithms.base import Algorithm, AnyState
from ...algorithms.migration import merge_usage
from ...algorithms.rate_set import RateSet, States
from ...core.decision import Decision, Reason, Usage, delay_decision
from ...core.period import US_PER_SECOND
from ...core.validation import Key, validate_integer, validate_key
from ...runtime.locks import synchronized
from ..base import Result
from ..commands import Adjust, Reservation, UpdateExecutor, get_decision
from .table import MAX_UNHASHED_KEY_LENGTH, StateMapping, StateTable, StoredKey, normalize_key
from .table_set import TableSet

if TYPE_CHECKING:
    from _thread import RLock

ONE = 1  # `cost is ONE` is the cheapest check, and distinguishes 1 from True and 1.0


class MemoryFastPath:
    """`consume` and `peek` inline the common case: one rate, and a short key that is not paused."""

    def __init__(self, storage: UpdateExecutor, tables: TableSet, rate_set: RateSet) -> None:
        self._storage, self._tables, self.rate_set = storage, tables, rate_set
        self._clock_ns, self.paused_keys = tables.clock_ns, tables.pauses.end_times_us
        self.algorithm_tables = [(each, tables.get_table(each)) for each in rate_set.algorithms]
        (self._algorithm, table), *others = self.algorithm_tables
        self.single_table = None if others else table
        self.successor: MemoryFastPath | None = None
        self.reset: Callable[[Key], None] = tables.reset

    @property
    def lock(self) -> RLock:
        return self._tables.lock

    def consume(self, key: Key, cost: int, result_type: type[Result] | None) -> Result | None:
        if cost is not ONE and (type(cost) is not int or cost < 0):
            cost = validate_integer(cost, "cost")
        tables, clock_ns = self._tables, self._clock_ns
        lock = tables.lock
        if tables.is_busy:
            tables.yield_to_owner()
        try:
            tables.is_busy = True
            lock.acquire()  # `synchronized`, inlined
            now_us = clock_ns() // 1000  # under the lock, so that updates are in time order
            table, paused_keys = self.single_table, self.paused_keys
            if (
                table is None
                or not cost
                or now_us >= table.valid_until_us
                or now_us < table.valid_from_us
                or (paused_keys and key in paused_keys)
            ):
                return self._consume_slow_path(key, cost, result_type, now_us)
            shard: StateMapping = table.primary_shard
            state = shard.get(key)
            if state is None:
                if key is not None and (type(key) is not str or len(key) > MAX_UNHASHED_KEY_LENGTH):
                    return self._consume_slow_path(key, cost, result_type, now_us)
                if table.shards or key is None:
                    shard = table.get_shard(key)
                    state = shard.get(key)
                if state is None:
                    if table.free_key_count <= 0:
                        return self._consume_slow_path(key, cost, result_type, now_us)
                    table.free_key_count -= 1
            state = self._algorithm.try_consume(state, now_us, cost)
            if state is None:
                return None
            if result_type is None:
                return True  # type: ignore[return-value]
            shard[key] = state
            if result_type is bool:
                return True
        except TypeError:
            validate_key(key)  # it is unhashable
            raise
        finally:
            tables.is_busy = False
            try:
                lock.release()
            except RuntimeError:
                pass
        if result_type is Decision:
            return self._algorithm.build_decision(state, now_us, 0)  # type: ignore[return-value]
        return self._storage, self.rate_set, now_us, cost, (state,), None, 0.0  # type: ignore[return-value]

    def _consume_slow_path(
        self, key: Key, cost: int, result_type: type[Result] | None, now_us: int
    ) -> Result | None:
        """Requires `lock`."""
        if self.successor:
            self._tables.is_busy = False
            return self.successor.consume(key, cost, result_type)
        is_short = key is None or (type(key) is str and len(key) <= MAX_UNHASHED_KEY_LENGTH)
        stored_key = key if is_short else normalize_key(key)
        if self.paused_keys and self._tables.pauses.get_remaining_us(stored_key):
            return None
        updates = []
        for algorithm, table in self.algorithm_tables:
            if now_us >= table.valid_until_us or now_us < table.valid_from_us:
                now_us = self._tables.refresh_table(table, now_us)
            shard: StateMapping = table.primary_shard
            state = shard.get(stored_key)
            if state is None:
                shard = table.get_shard(stored_key)
                if (state := shard.get(stored_key)) is None:
                    if self._tables.reserve_key(table, stored_key, now_us):
                        return None
                    shard = table.get_shard(stored_key)  # `reserve_key` may have replaced it
            if table.paired_table:
                state = merge_table_usage(algorithm, state, table.paired_table, stored_key, now_us)
            effective_cost = 1 if algorithm.counts_calls else cost
            if effective_cost:
                state = algorithm.try_consume(state, now_us, effective_cost)
                if state is None:
                    return None
            elif algorithm.compute_delay(state, now_us, 0, 0):
                return None
            updates.append((shard, state))
        if result_type is None:
            return True  # type: ignore[return-value]
        for shard, state in updates:
            if state:
                shard[stored_key] = state
        if result_type is bool:
            return True
        states = [state for _, state in updates]
        fields = self._storage, self.rate_set, now_us, cost, states, None, 0.0
        return get_decision(fields) if result_type is Decision else fields  # type: ignore[return-value]

    def peek(self, key: Key, cost: int) -> Decision:
        """The common case takes no lock, since a state is one immutable value."""
        table, paused_keys = self.single_table, self.paused_keys
        if (
            table is not None
            and (cost is ONE or (type(cost) is int and cost >= 0))
            and (key is None or (type(key) is str and len(key) <= MAX_UNHASHED_KEY_LENGTH))
            and not (paused_keys and key in paused_keys)
        ):
            has_one_shard = key is not None and not table.shards
            state = table.primary_shard.get(key) if has_one_shard else table.get_state(key)
            algorithm, clock_ns = self._algorithm, self._clock_ns
            now_us = clock_ns() // 1000
            is_valid = table.valid_from_us <= now_us < table.valid_until_us
            if is_valid and (state is not None or table.free_key_count > 0):
                delay_us = algorithm.compute_delay(state, now_us, cost, 0)
                return algorithm.build_decision(state, now_us, delay_us)
        return self._peek_slow_path(normalize_key(key), validate_integer(cost, "cost"))

    @synchronized
    def _peek_slow_path(self, key: StoredKey, cost: int) -> Decision:
        states, now_us = self._read_states(key)
        delay_us: float = self._tables.pauses.get_remaining_us(key)
        reason: Reason = "pause" if delay_us else "max_keys"
        for _, table in self.algorithm_tables:
            if table.get_state(key) is None:
                delay_us = max(delay_us, self._tables.reserve_key(table, key, now_us))
        decision = self.rate_set.peek(states, now_us, cost)
        return delay_decision(decision, delay_us / US_PER_SECOND, reason) if delay_us else decision

    @synchronized
    def peek_behind(self, key: Key, cost: int, queued_costs: Sequence[int]) -> Decision:
        decision, (states, now_us) = self.peek(key, cost), self._read_states(normalize_key(key))
        delay_us = self.rate_set.compute_delay(states, now_us, cost, queued_costs)
        if delay_us / US_PER_SECOND <= decision.retry_after:
            return decision
        return delay_decision(decision, delay_us / US_PER_SECOND, decision.reason)

    @synchronized
    def list_usages(self, key: StoredKey) -> list[Usage]:
        return self.rate_set.list_usages(*self._read_states(key))

    @synchronized
    def simulate(self, key: StoredKey, costs: Sequence[int]) -> list[Reservation]:
        """Return reservations for the leading `costs` that the rates allow, and charge nothing."""
        states, now_us = self._read_states(key)
        reservations = []
        for cost in costs:
            if self.rate_set.compute_delay(states, now_us, cost):
                break
            states = self.rate_set.force_consume(states, now_us, cost, 0)
            reservations.append(Reservation(self._storage, self.rate_set, now_us, cost, states))
        return reservations

    @synchronized
    def adjust(self, key: StoredKey, command: Adjust) -> None:
        states, now_us = self._read_states(key)
        new_states = command.apply(self.rate_set, states, now_us)
        for (_, table), old_state, new_state in zip(self.algorithm_tables, states, new_states):
            table.replace_state(key, old_state, new_state)

    def _read_states(self, key: StoredKey) -> tuple[States, int]:
        """Return the key's states and the current time. Requires `lock`."""
        states, now_us = [], self._clock_ns() // 1000
        for algorithm, table in self.algorithm_tables:
            if not table.valid_from_us <= now_us < table.valid_until_us:
                now_us = self._tables.refresh_table(table, now_us)
            state = table.get_shard(key).get(key)
            if table.paired_table:
                state = merge_table_usage(algorithm, state, table.paired_table, key, now_us)
            states.append(state)
        return states, now_us

    def redirect(self, successor: MemoryFastPath) -> None:
        """Forward the calls that were waiting for `lock` while the usage migrated."""
        self.successor, self.single_table = successor, None
        self.invalidate()

    def invalidate(self) -> None:
        """Only `TTLLimiter` caches anything."""


def merge_table_usage(
    algorithm: Algorithm[AnyState], state: AnyState, source: StateTable, key: StoredKey, now_us: int
) -> AnyState:
    """Return `state` merged with the key's unexpired usage in the table `source`."""
    source_state = source.get_state(key)
    source_state = source_state and source.algorithm.drop_expired(source_state, now_us)
    if not source_state:
        return state
    return merge_usage(algorithm, state, source.algorithm.state_id, source_state, now_us)
