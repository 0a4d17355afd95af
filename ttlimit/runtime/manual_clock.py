"""A clock for tests: waiting on it takes no real time."""

from collections.abc import Callable
from datetime import datetime, timedelta
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from ..core.errors import format_value
from .locks import ForkSafeLockMixin, synchronized

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Handle

LOOP_ITERATIONS_PER_ADVANCE = 12
"""Between two advances, woken tasks get this many event loop iterations to run."""


class ScheduledCallback(NamedTuple):
    time_seconds: float
    sequence_number: int
    handle: "Handle"
    callback: Callable[[], None]


class ManualClock(ForkSafeLockMixin):
    """A clock that moves only by `advance`. Waiting on it advances it instead of sleeping."""

    def __init__(self, start: float | datetime = 0.0) -> None:
        """`start` is an epoch time in seconds, or an aware datetime."""
        super().__init__()
        if isinstance(start, datetime) and start.utcoffset() is None:
            raise ValueError(f"start={start!r} has no time zone: pass one, as tzinfo=UTC")
        start = start.timestamp() if isinstance(start, datetime) else start
        if not hasattr(start, "__float__"):
            raise TypeError(
                f"start must be seconds or an aware datetime, not {format_value(start)}"
            )
        self._now_ns = _convert_to_ns(start)  # an int, so that advances add up without drift
        self._scheduled: WeakKeyDictionary[AbstractEventLoop, list[ScheduledCallback]] = (
            WeakKeyDictionary()
        )
        self._sequence_numbers = count()

    def __call__(self) -> float:
        return self._now_ns / 10**9

    def __reduce__(self) -> tuple[object, ...]:
        return ManualClock, (self(),)

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock forward. A negative value steps it back, as a wall clock may."""
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        self._add_time(round(+seconds * 10**9))

    @synchronized
    def _add_time(self, duration_ns: int) -> None:
        self._now_ns += duration_ns

    @synchronized
    def advance_to(self, time_seconds: float, /) -> None:
        """Move the clock forward to `time_seconds`, unless that has passed."""
        self._now_ns = max(self._now_ns, _convert_to_ns(time_seconds))

    def call_at(
        self, loop: "AbstractEventLoop", time_seconds: float, callback: Callable[[], None]
    ) -> "Handle":
        """Schedule `callback`. The clock advances to each of a loop's callbacks in time order."""
        from asyncio import Handle

        if loop not in self._scheduled:
            self._scheduled[loop] = []
            loop.call_soon(self._run_next_callback, loop, LOOP_ITERATIONS_PER_ADVANCE)
        handle = Handle(callback, (), loop)
        entry = ScheduledCallback(time_seconds, next(self._sequence_numbers), handle, callback)
        heappush(self._scheduled[loop], entry)
        return handle

    def _run_next_callback(self, loop: "AbstractEventLoop", iterations_left: int) -> None:
        scheduled = self._scheduled[loop]
        if iterations_left:
            loop.call_soon(self._run_next_callback, loop, iterations_left - 1)
            return
        if scheduled and not (entry := heappop(scheduled)).handle.cancelled():
            self.advance_to(entry.time_seconds)
            entry.callback()
        if scheduled:
            loop.call_soon(self._run_next_callback, loop, LOOP_ITERATIONS_PER_ADVANCE)
        else:
            del self._scheduled[loop]


def _convert_to_ns(seconds: float) -> int:
    """Round to whole microseconds, which is the limiters' resolution."""
    return round(+seconds * 10**6) * 1000  # `+` rejects a string, which `*` would repeat
