"""Fixed windows on calendar boundaries.

Boundaries are wall clock times, and a storage's clock may differ from the wall clock: it is
monotonic in memory, and a record's ignores backward steps. Names that end in `_wall_us` are on the
wall clock.
"""

from __future__ import annotations

from copy import copy
from typing import Self

from ..core.calendar_period import CalendarPeriod
from ..core.decision import Decision
from ..core.period import US_PER_SECOND
from ..core.rate import Rate
from ..runtime.clock import WallClockOffset
from .base import Algorithm, RateReservation, StateType
from .fixed_window import FixedWindow

CalendarState = tuple[int, int, int, int, int]
"""`(end_wall_us, used_count, last_charge_wall_us, first_charge_us, last_charge_us)`."""


def get_calendar_retention_us(period_us: int) -> int:
    """Return the length of the longest window, which includes a change to standard time."""
    return period_us + 3600 * US_PER_SECOND


class CalendarWindow(Algorithm[CalendarState]):
    """The state does not depend on the time zone or the anchor, so changing them keeps the usage.

    A window keeps the end that it was opened with, also when the clock steps back. Another calendar
    counts the usage until then, or until its own window of `last_charge_wall_us` ends. Its charges
    change neither time, so two calendars on one key cannot prolong a window indefinitely.

    A storage keeps a state for `retention_us` after its window, so every method accepts one that
    has expired.
    """

    __slots__ = ("_boundaries", "_calendar", "_window", "clock", "retention_us")
    state_type = StateType.CALENDAR
    is_aligned = True
    supports_reservation = False

    def __init__(self, rate: Rate, counts_calls: bool, calendar: CalendarPeriod) -> None:
        super().__init__(rate, counts_calls)
        self._calendar, self._window = calendar, FixedWindow(rate, counts_calls)
        self.clock = WallClockOffset()
        self.retention_us = get_calendar_retention_us(self.period_us)
        self._boundaries = 0, 0, 0, 0

    def with_wall_clock(self, clock: WallClockOffset) -> Self:
        variant = copy(self)
        variant.clock = clock
        return variant

    def list_boundaries(self, now_wall_us: int) -> tuple[int, int, int, int]:
        """Return the bounds of the previous, the current and the next window."""
        _, start_wall_us, end_wall_us, _ = boundaries = self._boundaries
        if not start_wall_us <= now_wall_us < end_wall_us:
            start_wall_us, end_wall_us = self._calendar.get_window_bounds(now_wall_us)
            previous_wall_us, _ = self._calendar.get_window_bounds(start_wall_us - 1)
            _, next_wall_us = self._calendar.get_window_bounds(end_wall_us)
            boundaries = previous_wall_us, start_wall_us, end_wall_us, next_wall_us
            self._boundaries = boundaries
        return boundaries

    def try_consume(
        self, state: CalendarState | None, now_us: int, cost: int
    ) -> CalendarState | None:
        """A state of the current window is inlined here; `force_consume` handles the others."""
        if state is not None:
            end_wall_us, used_count, last_charge_wall_us, first_charge_us, _ = state
            now_wall_us = now_us - self.clock.wall_offset_us
            if last_charge_wall_us <= now_wall_us < end_wall_us == self._boundaries[2]:
                used_count += cost
                if used_count > self.limit:
                    return None
                return end_wall_us, used_count, now_wall_us, first_charge_us, now_us
        _, used_count, _, _, _ = state = self.force_consume(state, now_us, cost, 0)
        return state if used_count <= self.limit else None

    def force_consume(
        self, state: CalendarState | None, now_us: int, cost: int, delay_us: int
    ) -> CalendarState:
        now_wall_us = now_us - self.clock.wall_offset_us
        _, _, end_wall_us, _ = self.list_boundaries(now_wall_us)
        if state is None or not self.drop_expired(state, now_us):
            return end_wall_us, cost, now_wall_us, now_us, now_us
        stored_end_wall_us, used_count, last_charge_wall_us, first_charge_us, _ = state
        if stored_end_wall_us == end_wall_us:
            last_charge_wall_us = max(last_charge_wall_us, now_wall_us)
        return stored_end_wall_us, used_count + cost, last_charge_wall_us, first_charge_us, now_us

    def import_usage(self, now_us: int, permit_count: int, first_charge_us: int) -> CalendarState:
        """Return a state whose refunds apply to reservations from `first_charge_us` on."""
        end_wall_us, _, now_wall_us, _, _ = self.force_consume(None, now_us, permit_count, 0)
        return end_wall_us, permit_count, now_wall_us, first_charge_us, now_us

    def _convert_to_window(self, state: CalendarState | None, now_us: int) -> tuple[int, int]:
        """Return the equivalent `WindowState`, on the storage's clock."""
        offset_us = self.clock.wall_offset_us
        if state is None or not now_us - offset_us < state[0] == self._boundaries[2]:
            state = state and self.drop_expired(state, now_us)
            state = state or self.force_consume(None, now_us, 0, 0)
        return state[0] + offset_us, state[1]

    def compute_delay(
        self, state: CalendarState | None, now_us: int, cost: int, queued_cost: int
    ) -> float:
        if state is not None and state[1] + queued_cost + cost <= self.max_cost:
            return 0
        window_state = self._convert_to_window(state, now_us)
        return self._window.compute_delay(window_state, now_us, cost, queued_cost)

    def build_decision(self, state: CalendarState | None, now_us: int, delay_us: float) -> Decision:
        return self._window.build_decision(self._convert_to_window(state, now_us), now_us, delay_us)

    def refund(
        self, state: CalendarState, now_us: int, reservation: RateReservation, amount: int
    ) -> CalendarState:
        end_wall_us, used_count, last_charge_wall_us, first_charge_us, last_charge_us = state
        if reservation.timestamp_us < first_charge_us:
            return state
        used_count = max(used_count - amount, 0)
        return end_wall_us, used_count, last_charge_wall_us, first_charge_us, last_charge_us

    def drop_expired(self, state: CalendarState, now_us: int) -> CalendarState | None:
        now_wall_us = now_us - self.clock.wall_offset_us
        _, start_wall_us, end_wall_us, _ = self.list_boundaries(now_wall_us)
        stored_end_wall_us, _, last_charge_wall_us, _, _ = state
        if last_charge_wall_us >= start_wall_us and stored_end_wall_us < end_wall_us:
            return end_wall_us, *state[1:]
        return state if now_wall_us < stored_end_wall_us else None

    def evict_expired(self, state: CalendarState, now_us: int) -> CalendarState | None:
        """Another calendar may still count it, and so may this one after the clock steps back."""
        return state if now_us < self.compute_eviction_time(state) else None

    def compute_eviction_time(self, state: CalendarState) -> int:
        end_wall_us, _, _, _, _ = state
        return end_wall_us + self.clock.wall_offset_us + self.retention_us

    def measure_usage(self, state: CalendarState, now_us: int) -> tuple[int, ...]:
        end_wall_us, used_count, _, _, _ = state
        return used_count, end_wall_us
