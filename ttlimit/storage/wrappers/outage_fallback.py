"""`on_store_error`: decides calls in this process while the store is unavailable."""

from abc import abstractmethod
from math import inf
from time import monotonic

from ...algorithms.rate_set import RateSet
from ...core.decision import Decision
from ...core.errors import StoreUnavailable, format_value, log_warning
from ...core.validation import Key
from ...runtime.events import EventFactory
from ..base import Listener, Redirects, Storage, StorageWrapper
from ..commands import (
    EMPTY_RESULT,
    Acquire,
    AcquireResult,
    Adjust,
    Command,
    Peek,
    ReadUsage,
    Reservation,
    Update,
    get_decision,
)

STORE_RETRY_INTERVAL_SECONDS = 1.0


class OutageFallback(StorageWrapper):
    _warning: str

    def __init__(self, inner: Storage, name: str) -> None:
        super().__init__(inner)
        self._name = name
        self._is_active, self._logged_at_seconds = False, -inf

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        try:
            result = await self.inner.execute(event_factory, key, command, timeout_seconds)
        except StoreUnavailable as error:
            if isinstance(command, ReadUsage):  # this process does not know it
                raise
            fallback_result = await self._execute_fallback(event_factory, key, command)
            if fallback_result is None:
                raise
            self._log_activation(error)
        else:
            self._is_active = False
            return result
        decision = fallback_result.decision
        return fallback_result._replace(
            reservations=[
                each._replace(decision=_mark_store_error(get_decision(each)))
                for each in fallback_result.reservations
            ],
            decision=None if decision is None else _mark_store_error(decision),
            retry_delay_seconds=STORE_RETRY_INTERVAL_SECONDS,
        )

    @abstractmethod
    async def _execute_fallback(
        self, event_factory: EventFactory, key: Key, command: Command
    ) -> AcquireResult | None:
        """Return None to raise the store's error."""

    def _log_activation(self, error: StoreUnavailable) -> None:
        if not self._is_active and monotonic() > self._logged_at_seconds + 1:
            self._is_active, self._logged_at_seconds = True, monotonic()
            message = "%s for name=%s until the store recovers (%s)"
            log_warning(message, self._warning, format_value(self._name), error)


def _mark_store_error(decision: Decision) -> Decision:
    """A pause or a held slot remains the reason, since a waiter or a ban depends on it."""
    is_specific = decision.reason not in (None, "rate")
    return decision if is_specific else decision._replace(reason="store_error")


class LocalFallback(OutageFallback):
    _warning = "counting in this process alone"

    def __init__(self, inner: Storage, name: str, memory: Storage) -> None:
        super().__init__(inner, name)
        self._memory = memory

    def subscribe(self, listener: Listener) -> None:
        super().subscribe(listener)
        self._memory.subscribe(listener)

    def migrate(self, old: RateSet, new: RateSet, redirects: Redirects) -> None:
        super().migrate(old, new, redirects)
        self._memory.migrate(old, new, redirects)

    async def _execute_fallback(
        self, event_factory: EventFactory, key: Key, command: Command
    ) -> AcquireResult:
        if isinstance(command, Update):
            return EMPTY_RESULT  # `on_update_error` has applied it
        return await self._memory.execute(event_factory, key, command)

    def on_update_error(self, key: Key, command: Update, error: StoreUnavailable) -> None:
        """Apply an update in memory after the store has failed to."""
        self._log_activation(error)
        if isinstance(command, Adjust):
            command = command._replace(refund_ttl_us=0)  # memory was not charged
        self._memory.submit(key, command)


class AllowFallback(OutageFallback):
    """Decides each call as if its key had no usage. An update still raises."""

    _warning = "allowing every call"

    async def _execute_fallback(
        self, event_factory: EventFactory, key: Key, command: Command
    ) -> AcquireResult | None:
        if not isinstance(command, Acquire | Peek):
            return None
        rate_set = command.rate_set
        reservations: list[Reservation] = []
        states = [None] * len(rate_set.algorithms)
        for cost in command.costs if isinstance(command, Acquire) else [command.cost]:
            decision = rate_set.peek(states, 0, cost)
            if isinstance(command, Peek) or not decision.allowed:  # the cost exceeds a limit
                return AcquireResult(reservations, decision)
            reservations.append(Reservation(_UNCHARGED, rate_set, 0, cost, states, decision))
        return AcquireResult(reservations)


class _UnchargedStorage:
    """The storage of a reservation that charged nothing, and so has nothing to adjust."""

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Update, timeout_seconds: float = inf
    ) -> None:
        pass

    def submit(self, key: Key, command: Update) -> None:
        pass

    def get_age_us(self, timestamp_us: int) -> float:
        return 0


_UNCHARGED = _UnchargedStorage()
