"""The commands that a storage executes on one key, and their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from math import inf
from typing import NamedTuple, Protocol

from ..algorithms.base import RateReservation
from ..algorithms.rate_set import RateSet, States, get_effective_cost
from ..core.decision import Decision, Usage
from ..core.errors import StoreUnavailable
from ..core.validation import Key
from ..runtime.events import EventFactory


class UpdateExecutor(Protocol):
    """The part of `Storage` through which a reservation is adjusted."""

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Update, timeout_seconds: float = inf
    ) -> object: ...

    def submit(self, key: Key, command: Update) -> None: ...

    def get_age_us(self, timestamp_us: int) -> float: ...


class Reservation(NamedTuple):
    """An allowed call, with everything that is needed to adjust or cancel it."""

    storage: UpdateExecutor
    rate_set: RateSet
    timestamp_us: int
    """On the storage's clock. It is also the id of a lease."""
    cost: int
    states: States
    """The states just after the charge. All are None if it was made under other periods."""
    decision: Decision | None = None
    """None if it can be derived from `states`."""
    delay_seconds: float = 0.0
    """From the storage's response until the call may start."""


ReservationFields = tuple[UpdateExecutor, RateSet, int, int, States, Decision | None, float]
"""A `Reservation` as a plain tuple, which the fast path builds in a seventh of the time."""


def get_decision(reservation: ReservationFields) -> Decision:
    _, rate_set, timestamp_us, cost, states, decision, _ = reservation
    if decision is not None:
        return decision
    if len(states) == 1:
        return rate_set.algorithms[0].build_decision(states[0], timestamp_us, 0)
    return rate_set.build_allowed_decision(states, timestamp_us, cost)


class QueuePosition(NamedTuple):
    """A waiter's position in a shared store's wait queue, which orders processes."""

    ticket: int = 0
    """Identifies the queue entry from an earlier rejection, or is 0."""
    timeout_us: int = 0
    """No queue entry is created if the computed delay exceeds this."""
    entry_ttl_us: int = 0
    """How long the entry outlives the time at which its waiter should retry."""
    age_us: int = 0
    """Without a ticket, the waiter is ahead of entries created less than this long ago."""
    priority: int = 0
    """The waiter is ahead of all entries with a lower one."""


class Acquire(NamedTuple):
    """Charge `costs` in order, and stop at the first rejection. With none, save migrated usage."""

    rate_set: RateSet
    costs: Sequence[int]
    position: QueuePosition | None = None
    """None for a call that does not wait, which ignores the wait queue."""
    max_delay_us: int = 0
    """How far in the future a reservation may be, to hide the round trip."""
    is_dry_run: bool = False
    """Return the same result, but charge nothing and keep the queue entry."""


class Peek(NamedTuple):
    rate_set: RateSet
    cost: int


class ReadUsage(NamedTuple):
    rate_set: RateSet


class AdjustMode(IntEnum):
    CANCEL = 0
    """The call was not made, or releases its slots."""
    SETTLE = 1
    """Refund or charge the difference between the reserved cost and `cost`."""
    RESCHEDULE = 2
    """Replace the reservation with a charge of `cost` now, which expires no earlier."""


class Adjust(NamedTuple):
    reservation: Reservation
    mode: AdjustMode
    cost: int = 0
    refund_ttl_us: float = inf
    """An older reservation is no longer part of the usage, and gets no refund. 0 after a reset."""

    def apply(self, rate_set: RateSet, states: States, now_us: int) -> States:
        """Return `states` after the adjustment."""
        (_, _, timestamp_us, reserved_cost, charged_states, _, _), mode, cost, refund_ttl_us = self
        is_refundable = max(now_us - timestamp_us, 0) < refund_ttl_us
        new_states = []
        for algorithm, state, charged_state in zip(rate_set.algorithms, states, charged_states):
            old_cost = get_effective_cost(algorithm, reserved_cost)
            new_cost = 0 if mode is AdjustMode.CANCEL else get_effective_cost(algorithm, cost)
            kept_cost = min(old_cost, new_cost) if mode is AdjustMode.SETTLE else 0
            if state and is_refundable and old_cost > kept_cost:
                reservation = RateReservation(timestamp_us, old_cost, charged_state)
                if mode is AdjustMode.SETTLE:
                    state = algorithm.refund(state, now_us, reservation, old_cost - kept_cost)
                else:
                    state = algorithm.cancel(state, now_us, reservation)
            if new_cost > kept_cost:
                # The margin covers the time until a request arrives, which has now passed.
                is_rescheduled = mode is AdjustMode.RESCHEDULE
                delay_us = max(timestamp_us - now_us, -algorithm.margin_us) if is_rescheduled else 0
                state = algorithm.force_consume(state, now_us, new_cost - kept_cost, delay_us)
            new_states.append(state)
        return new_states


class Renew(NamedTuple):
    """Extend the leases that still exist. It is only submitted, and only to a shared store."""

    rate_set: RateSet
    lease_ids: Sequence[int]
    on_result: Callable[[AcquireResult | StoreUnavailable], None]


class Dequeue(NamedTuple):
    ticket: int


class Pause(NamedTuple):
    duration_us: int


class Reset:
    def __init__(self, ends_block: bool = False) -> None:
        self.ends_block = ends_block
        """If True, a store error is logged and not raised, as for `Adjust`."""


Query = Acquire | Peek | ReadUsage
Update = Adjust | Renew | Dequeue | Pause | Reset
Command = Query | Update


class AcquireResult(NamedTuple):
    reservations: Sequence[Reservation] = ()
    """One for each cost that was allowed."""
    decision: Decision | None = None
    """The decision of a `Peek`, or on the first cost that was rejected."""
    ticket: int = 0
    """The queue entry of the rejected call or of a dry run, or 0."""
    retry_delay_seconds: float = inf
    """When to retry, if that is before `decision.retry_after`."""
    usages: Sequence[Usage] = ()
    """The result of `ReadUsage`."""
    lost_lease_ids: Sequence[int] = ()
    """The result of `Renew`."""

    def get_decision(self) -> Decision:
        """Return the decision of a command with one cost."""
        return get_decision(self.reservations[0]) if self.decision is None else self.decision


EMPTY_RESULT = AcquireResult()

PendingUpdate = tuple[UpdateExecutor, Key, Update]


async def apply_updates(
    event_factory: EventFactory, updates: list[PendingUpdate], timeout_seconds: float = inf
) -> None:
    """Execute `updates`, last first. If the caller is cancelled, submit the rest."""
    try:
        while updates:
            storage, key, command = updates.pop()
            await storage.execute(event_factory, key, command, timeout_seconds)
    finally:
        submit_updates(updates)


def submit_updates(updates: list[PendingUpdate]) -> None:
    """Submit `updates`, last first, and empty the list."""
    while updates:
        storage, key, command = updates.pop()
        storage.submit(key, command)
