"""Wake events for threads and asyncio tasks.

Code that may block is written once, as a coroutine that takes an `EventFactory`. A task awaits it
with `TaskEvent`. A thread passes it to `run_sync` with `ThreadEvent`, whose waits block, so the
coroutine never suspends.
"""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from importlib import import_module
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from .manual_clock import ManualClock

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Handle

T = TypeVar("T")


class WakeEvent(ABC):
    """An auto-reset event with one waiter. A `set` before `wait` makes that wait return at once."""

    loop: AbstractEventLoop | None = None

    @abstractmethod
    def set(self) -> None:
        """Thread-safe."""

    @abstractmethod
    async def wait(self, timeout_seconds: float) -> None: ...

    @abstractmethod
    async def wait_on_manual_clock(self, clock: ManualClock, until_seconds: float) -> None:
        """Wait by advancing `clock` to `until_seconds`."""


EventFactory = type[WakeEvent]


class ThreadEvent(WakeEvent):
    def __init__(self) -> None:
        self._lock = threading.Lock()  # looked up at call time, as gevent may have patched it
        self._lock.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # already set
            self._lock.release()

    async def wait(self, timeout_seconds: float) -> None:
        is_unbounded = timeout_seconds > threading.TIMEOUT_MAX
        self._lock.acquire(timeout=-1 if is_unbounded else max(timeout_seconds, 0))

    async def wait_on_manual_clock(self, clock: ManualClock, until_seconds: float) -> None:
        clock.advance_to(until_seconds)


class TaskEvent(WakeEvent):
    loop: AbstractEventLoop

    def __init__(self) -> None:
        self.loop = get_running_loop()
        self._future: Future[None] = self.loop.create_future()
        self._timer: Handle | None = None

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self.set_on_loop)

    def set_on_loop(self) -> None:
        """Call it only from the event loop's thread."""
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, timeout_seconds: float) -> None:
        if timeout_seconds != inf:
            deadline_seconds = monotonic() + timeout_seconds
            self._timer = self.loop.call_later(timeout_seconds, self._on_timer, deadline_seconds)
        await self._wait_until_set()

    async def wait_on_manual_clock(self, clock: ManualClock, until_seconds: float) -> None:
        self._timer = clock.call_at(self.loop, until_seconds, self.set_on_loop)
        await self._wait_until_set()

    def _on_timer(self, deadline_seconds: float) -> None:
        remaining_seconds = deadline_seconds - monotonic()
        if remaining_seconds > 0:  # uvloop rounds timers to milliseconds, so they can fire early
            delay_seconds = max(remaining_seconds, 0.001)
            self._timer = self.loop.call_later(delay_seconds, self._on_timer, deadline_seconds)
        else:
            self.set_on_loop()

    async def _wait_until_set(self) -> None:
        try:
            await self._future
        finally:
            self._future = self.loop.create_future()
            if self._timer:
                self._timer.cancel()


def get_running_loop() -> AbstractEventLoop:
    asyncio = sys.modules.get("asyncio") or import_module("asyncio")  # faster than `import`
    try:
        loop: AbstractEventLoop = asyncio.get_running_loop()
        return loop
    except RuntimeError:
        raise RuntimeError(
            "ttlimit's async methods need a running asyncio loop. Trio is not supported: there, "
            "call the synchronous method through trio.to_thread.run_sync"
        ) from None


def is_loop_running() -> bool:
    """Return whether this thread runs an event loop. It does not import asyncio."""
    try:
        return "asyncio" in sys.modules and get_running_loop() is not None
    except RuntimeError:
        return False


def require_asyncio() -> None:
    """Raise under Trio, so that the first call that may wait fails, even if it need not wait."""
    # Trio registers with sniffio, which is much faster to query than asyncio.
    if "sniffio" in sys.modules and sys.modules["sniffio"].thread_local.name == "trio":
        get_running_loop()


def set_events(events: Iterable[WakeEvent]) -> None:
    """Set all of `events`, with one cross-thread call for each event loop."""
    events_by_loop: dict[AbstractEventLoop, list[TaskEvent]] = {}
    for event in events:
        if isinstance(event, TaskEvent):
            events_by_loop.setdefault(event.loop, []).append(event)
        else:
            event.set()
    for loop, task_events in events_by_loop.items():
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_set_events_on_loop, task_events)


def _set_events_on_loop(events: list[TaskEvent]) -> None:
    for event in events:
        event.set_on_loop()


def run_sync(coroutine: Coroutine[None, None, T]) -> T:
    """Run a coroutine that never suspends, such as one that waits on `ThreadEvent`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("run_sync got a coroutine that suspended")
