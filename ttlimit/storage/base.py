"""The interface between a limiter and the storage of its usage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Protocol, TypeVar

from ..algorithms.rate_set import RateSet
from ..core.decision import Decision
from ..core.validation import Key
from ..runtime.events import EventFactory
from .commands import AcquireResult, Command, ReservationFields, Update

Listener = Callable[[Key, Update], None]
Redirects = Mapping[RateSet, RateSet]
"""Maps each rate set that no limiter will use again to its replacement."""
Result = TypeVar("Result", bool, Decision, ReservationFields)


class FastPath(Protocol):
    """Direct calls for one `RateSet`, on a storage that never blocks. They validate their input."""

    reset: Callable[[Key], None]
    """Like `Reset`, without notifying listeners."""

    def consume(self, key: Key, cost: int, result_type: type[Result] | None) -> Result | None:
        """Charge `cost` and return a `bool`, `Decision` or `tuple`; or None if it is rejected.

        With `result_type=None` it is a dry run, which returns True and charges nothing.
        """

    def peek(self, key: Key, cost: int) -> Decision: ...

    def peek_behind(self, key: Key, cost: int, queued_costs: Sequence[int]) -> Decision:
        """Return the decision for a call that must leave `queued_costs` for earlier waiters."""

    def invalidate(self) -> None:
        """Revoke whatever a limiter that used this fast path has cached."""


class Storage(ABC):
    """The usage of one quota. Each command carries the rates by which it is evaluated."""

    @abstractmethod
    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        """Execute `command` atomically.

        If the caller is cancelled or `timeout_seconds` passes, a `Query` is rolled back, and an
        `Update` is still applied.
        """

    @abstractmethod
    def submit(self, key: Key, command: Update) -> None:
        """Execute `command` without waiting for it."""

    @abstractmethod
    def subscribe(self, listener: Listener) -> None:
        """Call `listener` after each update that this process makes, as it may free capacity."""

    @abstractmethod
    def migrate(self, old: RateSet, new: RateSet, redirects: Redirects) -> None:
        """Prepare for a limiter to replace `old` with `new`, without blocking on I/O."""

    def create_fast_path(self, rate_set: RateSet) -> FastPath | None:
        return None

    def get_age_us(self, timestamp_us: int) -> float:
        """Return the time since `timestamp_us`, or infinity if that needs I/O."""
        return inf

    def get_latency_allowance(self) -> float:
        """Return the seconds by which a response may overrun a timeout: 0 if it never blocks."""
        return 0.0


class StorageWrapper(Storage):
    """Delegates to `inner`. A subclass overrides `execute` to add one behaviour."""

    def __init__(self, inner: Storage) -> None:
        self.inner = inner

    def submit(self, key: Key, command: Update) -> None:
        self.inner.submit(key, command)

    def subscribe(self, listener: Listener) -> None:
        self.inner.subscribe(listener)

    def migrate(self, old: RateSet, new: RateSet, redirects: Redirects) -> None:
        self.inner.migrate(old, new, redirects)

    def get_latency_allowance(self) -> float:
        return self.inner.get_latency_allowance()
