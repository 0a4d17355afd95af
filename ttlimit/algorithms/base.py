"""The interface of an algorithm, which enforces one rate.

A state is an immutable value, or None for a key with no usage. Storage commits an update by
assigning the new state, so an interrupt cannot leave it half applied. States are plain tuples,
because building a NamedTuple takes longer than a whole update. Times are integer microseconds.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any, Generic, NamedTuple, Self, TypeVar

from ..core.decision import Decision
from ..core.period import US_PER_SECOND
from ..core.rate import Rate
from ..runtime.clock import WallClockOffset

State = TypeVar("State")
AnyState = Any
"""The state of an algorithm whose class is known only at run time."""


class StateType(IntEnum):
    """The values are part of the stored format."""

    WINDOW = 0
    LOG = 1
    BUCKET = 2
    BUCKET_V1 = 3  # as format 1 stored it
    CALENDAR = 4
    LEASES = 5


class StateId(NamedTuple):
    """Identifies one of a key's states. It omits the limit, so a new limit keeps the usage."""

    period_us: int
    state_type: StateType
    counts_calls: bool


class RateReservation(NamedTuple):
    """One rate's part of a reservation, by which a refund finds the charge."""

    timestamp_us: int
    cost: int
    state: AnyState
    """The state just after the charge, or None if the charge was made under another period."""


class Algorithm(ABC, Generic[State]):
    # Slots keep attribute access fast on instances that `copy` has read or created.
    __slots__ = (
        "__weakref__",
        "counts_calls",
        "limit",
        "margin_us",
        "max_cost",
        "period_us",
        "rate",
        "reported_limit",
        "state_id",
    )

    state_type: StateType
    is_aligned = False
    """Whether its windows start at multiples of the period."""
    supports_reservation = True
    """Whether it can charge a call for a time in the future."""
    burst = catch_up_us = 0  # token buckets only
    lease_timeout_us = 0  # lease sets only
    retention_us = 0
    """How long `evict_expired` keeps a state after its usage has expired."""

    def __init__(self, rate: Rate, counts_calls: bool) -> None:
        self.rate, self.limit, self.period_us = rate, rate.limit, rate.period_us
        self.counts_calls = counts_calls
        """Whether each call counts as 1, whatever its cost."""
        self.state_id = StateId(self.period_us, self.state_type, counts_calls)
        self.margin_us = 0
        """The capacity, as time, that it withholds to absorb network jitter."""
        self.reported_limit = self.limit
        self.max_cost = self.limit or -1
        """The highest cost that can be allowed. It is -1 for limit 0, which rejects cost 0 too."""

    def with_margin(self) -> Self:
        """Return the variant for calls that can wait."""
        return self

    def with_catch_up(self) -> Self:
        """Return the variant for calls that have slept, and may have woken late."""
        return self

    def with_wall_clock(self, clock: WallClockOffset) -> Self:
        """Return the variant for a storage whose clock is not the wall clock."""
        return self

    @abstractmethod
    def try_consume(self, state: State | None, now_us: int, cost: int) -> State | None:
        """Return the state after charging `cost` > 0, or None if that would exceed the limit."""

    @abstractmethod
    def force_consume(self, state: State | None, now_us: int, cost: int, delay_us: int) -> State:
        """Charge `cost`, even beyond the limit, for a call that starts at `now_us + delay_us`."""

    @abstractmethod
    def compute_delay(self, state: State | None, now_us: int, cost: int, queued_cost: int) -> float:
        """Return the microseconds until `cost` is allowed, if `queued_cost` is charged first."""

    @abstractmethod
    def build_decision(self, state: State | None, now_us: int, delay_us: float) -> Decision:
        """Return the decision for a call that must wait `delay_us`; 0 means allowed."""

    @abstractmethod
    def refund(
        self, state: State, now_us: int, reservation: RateReservation, amount: int
    ) -> State | None:
        """Return `amount` permits of `reservation`, unless they have expired."""

    def cancel(self, state: State, now_us: int, reservation: RateReservation) -> State | None:
        return self.refund(state, now_us, reservation, reservation.cost)

    @abstractmethod
    def drop_expired(self, state: State, now_us: int) -> State | None:
        """Return the state without expired usage, or None if none is left."""

    def evict_expired(self, state: State, now_us: int) -> State | None:
        """Return what a storage must keep of the state."""
        return self.drop_expired(state, now_us)

    def count_used(self, state: State | None, now_us: int) -> int:
        """Return the permits that count against the limit."""
        state = state and self.drop_expired(state, now_us)
        return self.measure_usage(state, now_us)[0] if state else 0

    @abstractmethod
    def measure_usage(self, state: State, now_us: int) -> tuple[int, ...]:
        """Return a sort key that is greater for a more restrictive state."""


def get_default_margin_us(rate: Rate) -> int:
    return min(rate.period_us // 20, US_PER_SECOND)
