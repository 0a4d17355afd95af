"""Time sources."""

import sys
import time
from collections.abc import Callable
from types import MethodType

from ..core.errors import format_value
from ..core.period import US_PER_SECOND
from .locks import ForkSafeLockMixin, synchronized

Clock = Callable[[], float]
NanosecondClock = Callable[[], int]
"""In nanoseconds, so that the `time` module's functions need no wrapper."""

EPOCH_CLOCKS: list[Clock] = [time.time]
"""The last one gives the time for response headers. `fake_time` appends its own."""


def validate_clock(clock: object) -> None:
    is_in_nanoseconds = getattr(clock, "__name__", "").endswith("_ns")
    if clock is not None and (is_in_nanoseconds or isinstance(clock, type) or not callable(clock)):
        raise TypeError(
            "clock must be a function that returns seconds, such as time.time or ManualClock(), "
            f"not {format_value(clock)}"
        )


def make_nanosecond_clock(clock: Clock) -> NanosecondClock:
    return lambda: round(clock() * US_PER_SECOND) * 1000


def read_clock_us(clock: Clock | None) -> int:
    """Read `clock`, or the system's monotonic clock if it is None."""
    return round(clock() * US_PER_SECOND) if clock else time.monotonic_ns() // 1000


class WallClockOffset:
    """How far a storage's clock is ahead of the wall clock."""

    def __init__(self, wall_offset_us: int = 0) -> None:
        self.wall_offset_us = wall_offset_us

    def measure_offset(self) -> None:
        """Update `wall_offset_us`, if it can have changed."""


class SystemClock(WallClockOffset):
    """Never decreases, and advances while the machine is suspended."""

    def __init__(self) -> None:
        self.read_ns: NanosecondClock = time.monotonic_ns
        if sys.platform != "win32":
            # `time.monotonic` stops during a suspend. A method is faster to call than a partial.
            clock_id = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
            self.read_ns = MethodType(time.clock_gettime_ns, clock_id)
        self.measure_offset()

    def measure_offset(self) -> None:
        wall_time_ns = time.time_ns()  # first, so that a delay makes a window start late, not early
        self.wall_offset_us = (self.read_ns() - wall_time_ns) // 1000 + 1


class MonotonicClockAdapter(ForkSafeLockMixin, WallClockOffset):
    """Wraps a user's clock, and treats a backward step as zero elapsed time."""

    def __init__(self, clock: Clock) -> None:
        ForkSafeLockMixin.__init__(self)
        WallClockOffset.__init__(self)
        self._clock_ns = make_nanosecond_clock(clock)
        self._previous_ns: int | None = None

    @synchronized
    def read_ns(self) -> int:
        now_ns = self._clock_ns()
        if self._previous_ns is not None and now_ns < self._previous_ns:
            self.wall_offset_us += (self._previous_ns - now_ns) // 1000
        self._previous_ns = now_ns
        return now_ns + self.wall_offset_us * 1000


def make_monotonic_clock(clock: Clock | None) -> SystemClock | MonotonicClockAdapter:
    return MonotonicClockAdapter(clock) if clock else SystemClock()
