"""Executes commands on one key's record in a shared store. `lua/record.lua` is its port."""

from bisect import insort
from collections.abc import Iterator
from math import inf

from ...algorithms.base import Algorithm, AnyState, StateId, StateType
from ...algorithms.migration import get_paired_state_id, merge_usage
from ...algorithms.rate_set import RateSet, States
from ...algorithms.slots import get_newest_lease_id, renew_leases
from ...algorithms.token_bucket import MAX_CATCH_UP_US
from ...core.decision import Decision, delay_decision, make_tuple
from ...core.period import US_PER_SECOND
from ...runtime.clock import WallClockOffset, read_clock_us
from ..commands import (
    EMPTY_RESULT,
    Acquire,
    AcquireResult,
    Adjust,
    Command,
    Dequeue,
    Pause,
    Peek,
    ReadUsage,
    Renew,
    Reservation,
    Reset,
    get_decision,
)
from . import codec
from .backend import CommandSource
from .codec import EncodedState, QueueEntry, RecordData, encode_state_id

MAX_CLOCK_SKEW_US = US_PER_SECOND // 10
"""A time this far behind the record's may have been read just before another caller's write.
A larger difference is a clock step."""
MAX_QUEUE_ENTRIES = 4096
PRIORITY_SPAN_US = 4 * 10**14
"""A ticket is its time of arrival, less this (12 years) for each level of priority."""
POLL_INTERVAL_US = US_PER_SECOND
"""How often the first waiter retries, since another process's reset or refund does not wake it."""


class Record:
    def __init__(self, data: bytes | None, storage: CommandSource, store_time_us: int) -> None:
        self._storage, self._store_time_us = storage, store_time_us
        self.is_modified = False
        self._now_us, self._clock_offset_us, self._pause_end_us = store_time_us, 0, 0
        self._queue_entries: list[QueueEntry] = []
        self._states: dict[int, EncodedState] = {}  # including those that only other rates use
        self._loaded_states: dict[int, EncodedState] = {}  # including expired ones, for migration
        if data is not None:
            self._load(codec.decode_record(data, storage.kind))

    def _load(self, data: RecordData) -> None:
        written_at_us, offset_us, pause_end_us, queue_entries, self._loaded_states = data
        now_us = self._store_time_us + offset_us
        if now_us < written_at_us:
            if written_at_us - now_us > MAX_CLOCK_SKEW_US:  # treat the step as zero elapsed time
                offset_us, self.is_modified = written_at_us - self._store_time_us, True
                codec.postpone_calendar_expiry(self._loaded_states, written_at_us - now_us)
            now_us = written_at_us
        for number, encoded in self._loaded_states.items():
            if encoded[0] + MAX_CATCH_UP_US >= now_us:
                self._states[number] = encoded
        if queue_entries:
            self._queue_entries = [each for each in queue_entries if each.expires_at_us > now_us]
        if self._states or self._queue_entries or pause_end_us > now_us:
            self._now_us, self._clock_offset_us = now_us, offset_us
            self._pause_end_us = pause_end_us if pause_end_us > now_us else 0

    def encode(self) -> tuple[bytes, int]:
        """Return the bytes to store, which are empty if nothing is left, and their `ttl_us`."""
        now_us, entries, states = self._now_us, self._queue_entries, self._states
        if not (states or entries or self._pause_end_us):
            return b"", 0
        last_expiry_us = max(now_us, self._pause_end_us)
        for expires_at_us, _ in states.values():
            last_expiry_us = max(last_expiry_us, expires_at_us)
        for entry in entries:
            last_expiry_us = max(last_expiry_us, entry.expires_at_us)
        fields = now_us, self._clock_offset_us, self._pause_end_us, entries, states
        return codec.encode_record(make_tuple(RecordData, fields)), last_expiry_us - now_us

    def apply(self, command: Command) -> AcquireResult:
        if isinstance(command, Acquire):
            return self._acquire(command)
        if isinstance(command, Peek | ReadUsage):
            self.is_modified, rate_set = False, self._bind_clock(command.rate_set)
            states = self._read_states(rate_set)
            if isinstance(command, ReadUsage):
                return AcquireResult(usages=rate_set.list_usages(states, self._now_us))
            return AcquireResult((), self._describe(rate_set, states, command.cost, 0))
        if isinstance(command, Renew):
            rate_set, lease_ids, _ = command
            [state], expiry_us = (
                self._read_states(rate_set),
                self._now_us + rate_set.lease_timeout_us,
            )
            state, lost_lease_ids = renew_leases(state, lease_ids, expiry_us)
            self._save_states(rate_set, [state])
            return AcquireResult(lost_lease_ids=lost_lease_ids)
        if isinstance(command, Adjust):
            rate_set = self._bind_clock(command.reservation.rate_set)
            states = command.apply(rate_set, self._read_states(rate_set), self._now_us)
            self._save_states(rate_set, states)
        elif isinstance(command, Dequeue):
            self._remove_queue_entry(command.ticket)
        elif isinstance(command, Reset):  # the waiters keep their order
            self._states, self._pause_end_us, self.is_modified = {}, 0, True
        elif isinstance(command, Pause) and command.duration_us > self._get_pause_us():
            self._pause_end_us, self.is_modified = self._now_us + command.duration_us, True
        return EMPTY_RESULT

    def _bind_clock(self, rate_set: RateSet) -> RateSet:
        windows = rate_set.calendar_windows
        if windows and windows[0].clock.wall_offset_us != self._clock_offset_us:
            return rate_set.with_wall_clock(WallClockOffset(self._clock_offset_us))
        return rate_set

    def _get_pause_us(self) -> int:
        return self._pause_end_us and self._pause_end_us - self._now_us

    def _acquire(self, command: Acquire) -> AcquireResult:
        rate_set, costs, position, max_delay_us, is_dry_run = command
        if rate_set.calendar_windows:
            rate_set = self._bind_clock(rate_set)
        now_us, states, ticket, queued_costs = self._now_us, self._read_states(rate_set), 0, []
        if position:
            self._remove_queue_entry(ticket := position.ticket)
            new_ticket = now_us - position.priority * PRIORITY_SPAN_US
            last_arrival = new_ticket + PRIORITY_SPAN_US // 2  # behind all of equal priority
            if abs(ticket - new_ticket) > PRIORITY_SPAN_US // 2:  # it had another priority
                ticket = 0
            arrival = ticket or (new_ticket - position.age_us if position.age_us else last_arrival)
            queued_costs = [each.cost for each in self._queue_entries if each.ticket < arrival]
        reservations: list[Reservation] = []
        for cost in costs:
            own_delay_us = delay_us = rate_set.compute_delay(states, now_us, cost)
            if self._pause_end_us:
                own_delay_us = delay_us = max(delay_us, self._get_pause_us())
            if queued_costs:
                delay_us = max(delay_us, rate_set.compute_delay(states, now_us, cost, queued_costs))
            if delay_us > max_delay_us:
                break
            # The entries ahead fit too, so this call may take the earliest time.
            states = rate_set.force_consume(states, now_us, cost, int(own_delay_us))
            storage, timestamp_us = self._storage, now_us + int(own_delay_us)
            fields = storage, rate_set, timestamp_us, cost, states, None, own_delay_us / 1e6
            reservation = make_tuple(Reservation, fields)
            reservations.append(
                _convert_to_lease(reservation) if rate_set.lease_timeout_us else reservation
            )
            if position:  # later costs in the batch are new arrivals
                arrival = last_arrival
                queued_costs = [each.cost for each in self._queue_entries if each.ticket < arrival]
        if is_dry_run and reservations:
            if position and ticket:
                expires_at_us = now_us + max_delay_us + position.entry_ttl_us
                self._add_queue_entry(QueueEntry(ticket, costs[0], expires_at_us))
            return AcquireResult(reservations, None, position.ticket if position else 0)
        if reservations or (not costs and any(states)):
            self._save_states(rate_set, states)
        else:
            self._extend_expiry(rate_set, states)
        if len(reservations) == len(costs):
            return make_tuple(AcquireResult, (reservations, None, 0, inf, (), ()))
        decision = self._describe(
            rate_set, states, cost, delay_us if delay_us > own_delay_us else 0
        )
        if not position:
            return AcquireResult(reservations, decision)
        # A waiter further back polls less often.
        retry_us = int(min(delay_us - max_delay_us, POLL_INTERVAL_US * (1 + len(queued_costs))))
        if delay_us > position.timeout_us or len(self._queue_entries) >= MAX_QUEUE_ENTRIES:
            return AcquireResult(reservations, decision, 0, retry_us / US_PER_SECOND)
        tickets = [each.ticket for each in self._queue_entries]
        ticket = arrival
        if arrival == last_arrival:
            ticket = max([new_ticket, *[each for each in tickets if each < arrival]])
        while ticket in tickets:
            ticket += 1
        # A waiter loses more by being late after a long wait, so it is given more time.
        expires_at_us = now_us + 3 * retry_us // 2 + position.entry_ttl_us
        self._add_queue_entry(QueueEntry(ticket, cost, expires_at_us))
        return AcquireResult(reservations, decision, ticket, retry_us / US_PER_SECOND)

    def _add_queue_entry(self, entry: QueueEntry) -> None:
        insort(self._queue_entries, entry)
        self.is_modified = True

    def _remove_queue_entry(self, ticket: int) -> None:
        others = [each for each in self._queue_entries if each.ticket != ticket]
        self.is_modified |= len(others) < len(self._queue_entries)
        self._queue_entries = others

    def _describe(
        self, rate_set: RateSet, states: States, cost: int, queue_delay_us: float
    ) -> Decision:
        decision = rate_set.peek(states, self._now_us, cost)
        return apply_record_delay(decision, self._get_pause_us(), queue_delay_us)

    def _read_states(self, rate_set: RateSet) -> States:
        now_us, states = self._now_us, []
        for algorithm in rate_set.algorithms:
            encoded = self._states.get(encode_state_id(algorithm.state_id))
            state = encoded and codec.decode_state(algorithm.state_id, encoded)
            if self._storage.kind == "paced" and algorithm.rate.calendar is None:
                state = state or self._read_format_1_bucket(algorithm)
                paired_id = get_paired_state_id(algorithm.state_id)
                if paired := self._states.get(encode_state_id(paired_id)):
                    paired_state = codec.decode_state(paired_id, paired)
                    state = merge_usage(algorithm, state, paired_id, paired_state, now_us)
            if rate_set.migration_targets:
                for source_id, source, as_of_us in self._find_sources(rate_set, algorithm):
                    source_state = codec.decode_state(source_id, source)
                    state = merge_usage(algorithm, state, source_id, source_state, now_us, as_of_us)
            if state and algorithm.rate.calendar is None:  # a calendar state outlives its window
                state = algorithm.drop_expired(state, now_us)
            states.append(state)
        return states

    def _read_format_1_bucket(self, algorithm: Algorithm[AnyState]) -> AnyState:
        """In format 1, every period of a paced limiter was a bucket, even one that is now a log."""
        encoded = self._states.get(_encode_v1_state_id(algorithm.state_id))
        state = encoded and codec.decode_bucket_v1(encoded, algorithm.limit)
        if not state or algorithm.state_type is StateType.BUCKET:
            return state
        bucket_id = get_paired_state_id(algorithm.state_id)
        return merge_usage(algorithm, None, bucket_id, state, self._now_us)

    def _find_sources(
        self, rate_set: RateSet, algorithm: Algorithm[AnyState]
    ) -> Iterator[tuple[StateId, EncodedState, int]]:
        """Yield each state that had usage when its period was retired, and that time."""
        if algorithm.state_id not in rate_set.migration_targets:
            return
        client_time_us = self._store_time_us if self._storage.clock else read_clock_us(None)
        for min_period_us, max_period_us, retired_at_us, _ in rate_set.retired_periods:
            as_of_us = self._now_us - max(client_time_us - retired_at_us, 0)
            for number, encoded in self._loaded_states.items():
                state_id = codec.decode_state_id(number)
                if (
                    min_period_us <= state_id.period_us <= max_period_us
                    and codec.get_usage_expiry_us(state_id, encoded) > as_of_us
                    and state_id != algorithm.state_id
                    and not state_id.counts_calls
                    and state_id.state_type is not StateType.BUCKET_V1
                ):
                    yield state_id, encoded, as_of_us

    def _save_states(self, rate_set: RateSet, states: States) -> None:
        for algorithm, state in zip(rate_set.algorithms, states):
            self._set_state(algorithm.state_id, state and codec.encode_state(algorithm, state))

    def _extend_expiry(self, rate_set: RateSet, states: States) -> None:
        """After a rejection, save each state that outlives the stored ones it was derived from.

        That is a bucket under a lower limit than the one that wrote it, or migrated usage.
        """
        if not (self._storage.kind == "paced" or rate_set.migration_targets):
            return
        for algorithm, state in zip(rate_set.algorithms, states):
            if state:
                encoded = codec.encode_state(algorithm, state)
                expiry_us, _ = self._states.get(encode_state_id(algorithm.state_id), (-inf, b""))
                # An aligned window restamps imported usage, so saving it at every change of a
                # fractional rate would keep one call alive indefinitely.
                is_restamped = algorithm.is_aligned and algorithm.limit == 1
                for source_id, (end_us, _), _ in self._find_sources(rate_set, algorithm):
                    expiry_us = max(expiry_us, end_us + source_id.period_us * is_restamped)
                if encoded[0] > expiry_us:
                    self._set_state(algorithm.state_id, encoded)

    def _set_state(self, state_id: StateId, encoded: EncodedState | None) -> None:
        self.is_modified = True
        if encoded:
            self._states[encode_state_id(state_id)] = encoded
        else:
            self._states.pop(encode_state_id(state_id), None)
        if self._storage.kind == "paced" and state_id.state_type is not StateType.CALENDAR:
            self._states.pop(_encode_v1_state_id(state_id), None)


def _convert_to_lease(reservation: Reservation) -> Reservation:
    """Keep the new lease's id, but not the state, which has every holder's lease."""
    [state] = reservation.states
    lease_id = get_newest_lease_id(state) if reservation.cost else reservation.timestamp_us
    decision = get_decision(reservation)
    return reservation._replace(timestamp_us=lease_id, states=[None], decision=decision)


def apply_record_delay(decision: Decision, pause_us: float, queue_delay_us: float) -> Decision:
    """Add the delays that are not due to the key's usage: a pause, and the entries ahead."""
    delay_us = max(pause_us, queue_delay_us)
    if not 0 < delay_us < inf:
        return decision
    return delay_decision(decision, delay_us / US_PER_SECOND, "pause" if pause_us else None)


def _encode_v1_state_id(state_id: StateId) -> int:
    return encode_state_id(state_id) + 2 * (StateType.BUCKET_V1 - state_id.state_type)
