"""The fixed window algorithm."""

from __future__ import annotations

from math import inf

from ..core.decision import Decision, make_tuple
from ..core.rate import Rate
from .base import Algorithm, RateReservation, StateType

WindowState = tuple[int, int]
"""`(end_us, used_count)`."""


class FixedWindow(Algorithm[WindowState]):
    """A window starts at its first call, and allows `limit` permits until it ends."""

    __slots__ = ()
    state_type = StateType.WINDOW
    supports_reservation = False

    def compute_window_end(self, start_us: int) -> int:
        return start_us + self.period_us

    def try_consume(self, state: WindowState | None, now_us: int, cost: int) -> WindowState | None:
        if state is not None:
            end_us, used_count = state
            if now_us < end_us:
                used_count += cost
                return (end_us, used_count) if used_count <= self.limit else None
        return (self.compute_window_end(now_us), cost) if cost <= self.limit else None

    def force_consume(
        self, state: WindowState | None, now_us: int, cost: int, delay_us: int
    ) -> WindowState:
        state = state and self.drop_expired(state, now_us)
        end_us, used_count = state or (self.compute_window_end(now_us), 0)
        return end_us, used_count + cost

    def compute_delay(
        self, state: WindowState | None, now_us: int, cost: int, queued_cost: int
    ) -> float:
        end_us, used_count = state or (now_us, 0)
        if (used_count if now_us < end_us else 0) + queued_cost + cost <= self.max_cost:
            return 0
        if cost > self.max_cost:
            return inf
        if now_us >= end_us:
            end_us, used_count = self.compute_window_end(now_us), 0
        excess_cost = max(queued_cost + cost - max(self.limit - used_count, 0), 1)
        return end_us - now_us + (excess_cost - 1) // self.limit * self.period_us

    def build_decision(self, state: WindowState | None, now_us: int, delay_us: float) -> Decision:
        limit, rate = self.limit, self.rate
        retry_after, reason = (delay_us / 1e6, "rate") if delay_us else (0.0, None)
        end_us, used_count = state or (now_us, 0)
        if now_us >= end_us or not used_count:
            return make_tuple(
                Decision, (not delay_us, limit, limit, retry_after, 0.0, rate, reason)
            )
        remaining = limit - used_count if used_count < limit else 0
        reset_after = (end_us - now_us) / 1e6
        return make_tuple(
            Decision, (not delay_us, limit, remaining, retry_after, reset_after, rate, reason)
        )

    def refund(
        self, state: WindowState, now_us: int, reservation: RateReservation, amount: int
    ) -> WindowState:
        end_us, used_count = state
        if not end_us - self.period_us <= reservation.timestamp_us < end_us:
            return state
        return end_us, max(used_count - amount, 0)

    def cancel(
        self, state: WindowState, now_us: int, reservation: RateReservation
    ) -> WindowState | None:
        """If only this call used the window, discard the window too."""
        end_us, used_count = self.refund(state, now_us, reservation, reservation.cost)
        return (end_us, used_count) if used_count else None

    def drop_expired(self, state: WindowState, now_us: int) -> WindowState | None:
        end_us, _ = state
        return state if now_us < end_us else None

    def measure_usage(self, state: WindowState, now_us: int) -> tuple[int, ...]:
        end_us, used_count = state
        return used_count, end_us


class AlignedWindow(FixedWindow):
    """Windows start at multiples of the period since the epoch, for all keys alike."""

    __slots__ = ()
    is_aligned = True

    def compute_window_end(self, start_us: int) -> int:
        return start_us - start_us % self.period_us + self.period_us


class WindowCounter(Algorithm[int]):
    """`AlignedWindow` for a table that is emptied after each window. A state is `used_count`."""

    __slots__ = ("_window",)
    state_type = StateType.WINDOW
    is_aligned = True
    supports_reservation = False

    def __init__(self, rate: Rate, counts_calls: bool) -> None:
        super().__init__(rate, counts_calls)
        self._window = AlignedWindow(rate, counts_calls)

    def try_consume(self, state: int | None, now_us: int, cost: int) -> int | None:
        used_count = (state or 0) + cost
        return used_count if used_count <= self.limit else None

    def force_consume(self, state: int | None, now_us: int, cost: int, delay_us: int) -> int:
        return (state or 0) + cost

    def compute_delay(self, state: int | None, now_us: int, cost: int, queued_cost: int) -> float:
        if (state or 0) + queued_cost + cost <= self.max_cost:
            return 0
        window_state = self._window.compute_window_end(now_us), state or 0
        return self._window.compute_delay(window_state, now_us, cost, queued_cost)

    def build_decision(self, state: int | None, now_us: int, delay_us: float) -> Decision:
        limit, rate = self.limit, self.rate
        retry_after, reason = (delay_us / 1e6, "rate") if delay_us else (0.0, None)
        if not state:
            return make_tuple(
                Decision, (not delay_us, limit, limit, retry_after, 0.0, rate, reason)
            )
        remaining = limit - state if state < limit else 0
        reset_after = (self.period_us - now_us % self.period_us) / 1e6
        return make_tuple(
            Decision, (not delay_us, limit, remaining, retry_after, reset_after, rate, reason)
        )

    def refund(
        self, state: int, now_us: int, reservation: RateReservation, amount: int
    ) -> int | None:
        window_state = self._window.compute_window_end(now_us), state
        _, used_count = self._window.refund(window_state, now_us, reservation, amount)
        return used_count or None

    def drop_expired(self, state: int, now_us: int) -> int | None:
        return state

    def measure_usage(self, state: int, now_us: int) -> tuple[int, ...]:
        return (state,)
