"""The token bucket algorithm, stored as the bucket's deficit (equivalent to GCRA).

The deficit is in units of 1/`period_us` of a permit. A permit therefore costs `period_us` units,
each microsecond refills `limit` units, and nothing is rounded. The unit does not depend on the
limit, so a different limit reads the same deficit as the same number of permits.
"""

from __future__ import annotations

from copy import copy
from math import inf
from typing import Self

from ..core.decision import Decision, make_tuple
from ..core.period import US_PER_YEAR
from ..core.rate import Rate
from .base import Algorithm, RateReservation, StateType

BucketState = tuple[int, int, int, int]
"""`(updated_at_us, deficit, deficit_started_at_us, refund_count)`.

`refund_count` is the number of permits refunded since the bucket was last full.
"""

MAX_CATCH_UP_US = 20_000
"""A waiter that wakes up to this much late does not delay the calls after it."""
# Both bounds keep values exact in Lua's doubles.
MAX_REFILL_TIME_US = 100 * US_PER_YEAR
MAX_REFUND_COUNT = 10**15


class TokenBucket(Algorithm[BucketState]):
    """A call is allowed if its cost plus the deficit is at most `burst` permits.

    A full bucket allows any cost up to the limit, which then takes its full time to refill.
    """

    __slots__ = (
        "_capacity",
        "_idle_threshold",
        "_max_deficit",
        "_waiter_margin_us",
        "burst",
        "catch_up_us",
    )
    state_type = StateType.BUCKET
    retention_us = MAX_CATCH_UP_US + 1

    def __init__(self, rate: Rate, counts_calls: bool, burst: int, margin_us: int) -> None:
        super().__init__(rate, counts_calls)
        if self.limit and burst * self.period_us > 10 * US_PER_YEAR * self.limit:
            raise ValueError(f"burst={burst} takes over 10 years to refill at rate='{rate}'")
        self.burst, self.catch_up_us = burst if self.limit else 0, 0
        self.reported_limit = max(self.limit, self.burst)
        self.max_cost = self.reported_limit or -1
        self._waiter_margin_us = margin_us
        self._capacity = self._max_deficit = self.burst * self.period_us
        # At or below this deficit the bucket has been full for at least 1 µs, and the state is
        # reset. A smaller credit is a rounding remainder, and is kept.
        self._idle_threshold = -self.limit

    def with_margin(self) -> Self:
        variant = copy(self)
        variant.margin_us = self._waiter_margin_us
        variant._max_deficit -= self._waiter_margin_us * self.limit
        return variant

    def with_catch_up(self) -> Self:
        variant = copy(self)
        variant.catch_up_us = MAX_CATCH_UP_US
        variant._idle_threshold -= MAX_CATCH_UP_US * self.limit
        return variant

    def try_consume(self, state: BucketState | None, now_us: int, cost: int) -> BucketState | None:
        if cost > self.max_cost:
            return None
        units = self.period_us if cost == 1 else cost * self.period_us
        if state is not None:
            updated_at_us, deficit, started_at_us, refund_count = state
            deficit -= (now_us - updated_at_us) * self.limit
            if deficit > self._idle_threshold:
                new_deficit = deficit + units
                if new_deficit <= self._max_deficit or deficit <= 0:
                    return now_us, new_deficit, started_at_us, refund_count
                return None
        return now_us, units, now_us, 0

    def force_consume(
        self, state: BucketState | None, now_us: int, cost: int, delay_us: int
    ) -> BucketState:
        timestamp_us = now_us + delay_us
        idle_state = timestamp_us, self._idle_threshold, timestamp_us, 0
        updated_at_us, deficit, started_at_us, refund_count = state or idle_state
        deficit -= (timestamp_us - updated_at_us) * self.limit
        if deficit <= self._idle_threshold:
            deficit, started_at_us, refund_count = 0, timestamp_us, 0
        deficit = min(deficit + cost * self.period_us, MAX_REFILL_TIME_US * self.limit)
        return timestamp_us, deficit, started_at_us, refund_count

    def compute_deficit(self, state: BucketState | None, now_us: int) -> int:
        if state is None:
            return 0
        updated_at_us, deficit, _, _ = state
        if updated_at_us != now_us:
            deficit -= (now_us - updated_at_us) * self.limit
        return deficit if deficit > 0 else 0

    def compute_delay(
        self, state: BucketState | None, now_us: int, cost: int, queued_cost: int
    ) -> float:
        if cost > self.max_cost:
            return inf
        deficit = self.compute_deficit(state, now_us)
        if queued_cost:
            deficit += queued_cost * self.period_us
        units = self.period_us if cost == 1 else cost * self.period_us
        allowed_deficit = self._max_deficit - units
        if deficit <= allowed_deficit or not deficit:
            return 0
        excess = deficit - allowed_deficit if allowed_deficit > 0 else deficit
        return compute_refill_time(excess, self.limit)

    def build_decision(self, state: BucketState | None, now_us: int, delay_us: float) -> Decision:
        limit, rate = self.reported_limit, self.rate
        retry_after, reason = (delay_us / 1e6, "rate") if delay_us else (0.0, None)
        deficit = self.compute_deficit(state, now_us)
        if not deficit:
            return make_tuple(
                Decision, (not delay_us, limit, self.burst, retry_after, 0.0, rate, reason)
            )
        remaining = (self._capacity - deficit) // self.period_us if deficit < self._capacity else 0
        reset_after = compute_refill_time(deficit, self.limit) / 1e6
        return make_tuple(
            Decision, (not delay_us, limit, remaining, retry_after, reset_after, rate, reason)
        )

    def refund(
        self, state: BucketState, now_us: int, reservation: RateReservation, amount: int
    ) -> BucketState | None:
        updated_at_us, _, started_at_us, refund_count = state
        timestamp_us = reservation.timestamp_us
        if now_us < timestamp_us < updated_at_us:  # a gap between later reservations is unusable
            return state
        # Charges are refilled in order, and only the part not yet refilled can be refunded. This
        # one is outstanding for its own cost, or for the whole deficit after it, less refunds.
        outstanding = reservation.cost * self.period_us
        if reservation.state is not None and started_at_us <= timestamp_us:
            _, charged_deficit, _, earlier_refund_count = reservation.state
            refunded_since = (refund_count - earlier_refund_count) * self.period_us
            outstanding = max(outstanding, charged_deficit - refunded_since)
        outstanding -= (now_us - timestamp_us) * self.limit
        deficit = self.compute_deficit(state, now_us)
        units = min(amount * self.period_us, outstanding, deficit)
        if units <= 0:
            return state
        refund_count += -(-units // self.period_us)
        if refund_count > MAX_REFUND_COUNT:
            started_at_us, refund_count = now_us + 1, 0
        return now_us, deficit - units, started_at_us, refund_count

    def drop_expired(self, state: BucketState, now_us: int) -> BucketState | None:
        updated_at_us, deficit, _, _ = state
        refill = (now_us - MAX_CATCH_UP_US - updated_at_us) * self.limit
        return state if self.limit and deficit >= refill else None

    def count_used(self, state: BucketState | None, now_us: int) -> int:
        return -(-self.compute_deficit(state, now_us) // self.period_us)

    def measure_usage(self, state: BucketState, now_us: int) -> tuple[int, ...]:
        return (self.compute_deficit(state, now_us),)


def compute_refill_time(deficit: int, limit: int) -> int:
    """In microseconds, rounded up."""
    time_us = (deficit + limit - 1) // limit if limit else 0
    return time_us if time_us < MAX_REFILL_TIME_US else MAX_REFILL_TIME_US
