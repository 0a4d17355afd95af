"""The `Storage` of a quota in a shared store: it sends each command to a `Backend`."""

from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic
from weakref import WeakValueDictionary

from ...algorithms.rate_set import RateSet
from ...core.errors import StoreUnavailable, TransientStoreError, format_value, log_warning
from ...core.period import US_PER_SECOND
from ...core.validation import MAX_LIMIT, Key
from ...runtime.clock import Clock
from ...runtime.events import EventFactory, ThreadEvent
from ..base import Listener, Redirects, Storage
from ..commands import (
    EMPTY_RESULT,
    Acquire,
    AcquireResult,
    Adjust,
    AdjustMode,
    Command,
    Dequeue,
    Peek,
    ReadUsage,
    Renew,
    Reset,
    Update,
)
from .backend import DEFAULT_TIMEOUT_SECONDS, Backend, PendingCommand
from .keys import encode_key, encode_prefix

MIN_QUEUE_ENTRY_TTL_SECONDS = 0.025
MIN_LATENCY_ALLOWANCE_SECONDS = 0.25
RECENT_CALL_COUNT = 1000
RECORD_RETENTION_US = US_PER_SECOND
"""Every backend keeps a record for at least this long after its usage has expired."""
COST_CEILING = MAX_LIMIT + 1
"""Replaces any higher cost: it too exceeds every limit, and it fits in 64 bits."""


class RemoteStorage(Storage):
    def __init__(self, backend: Backend, kind: str, name: str, clock: Clock | None) -> None:
        self.backend, self.kind, self.clock, self._name = backend, kind, clock, name
        self.prefix = encode_prefix(kind, name)
        self.on_update_error: Callable[[Key, Update, StoreUnavailable], None] | None = None
        """Replaces the warning for an update that could not be applied."""
        self.on_release_error: Callable[[Key, Adjust, StoreUnavailable], None] | None = None
        """Replaces both for a concurrency limit, whose only `Adjust` is a release."""
        self._listeners: list[Listener] = []
        self._recent_keys: deque[Key] = deque(maxlen=RECENT_CALL_COUNT)
        self._same_quota_storages: WeakValueDictionary[int, RemoteStorage] = (
            backend.storages_by_prefix.setdefault(self.prefix, WeakValueDictionary())
        )
        self._same_quota_storages[id(self)] = self

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def get_latency_allowance(self) -> float:
        round_trip_seconds = self.backend.round_trip_seconds
        if round_trip_seconds is None:
            return min(self.backend.timeout_seconds, DEFAULT_TIMEOUT_SECONDS)
        return max(3 * round_trip_seconds, MIN_LATENCY_ALLOWANCE_SECONDS)

    def migrate(self, old: RateSet, new: RateSet, redirects: Redirects) -> None:
        """A record migrates when it is next used, but under the old period it could expire first.

        So the recently charged keys migrate now, by a command with no costs. That is skipped for
        short periods, and between similar fractional rates, which a controller sets often.
        """
        source = old.get_migration_source(new)
        targets = [each for each in new.algorithms if each.state_id not in old.state_ids]
        if any(
            target.period_us > RECORD_RETENTION_US
            and (max(source.limit, target.limit) > 1 or target.period_us > 2 * source.period_us)
            for target in targets
        ):
            for key in {None, *self._recent_keys.copy()}:
                storage_key = encode_key(self.prefix, key)
                self.backend.send(PendingCommand(self, key, storage_key, Acquire(new, ()), False))

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        is_update = False
        if isinstance(command, Acquire):
            self._recent_keys.append(key)
            if command.position or command.costs[0] > COST_CEILING:
                command = self._prepare_acquire(command)
        elif isinstance(command, Peek):
            command = Peek(command.rate_set, min(command.cost, COST_CEILING))
        else:
            is_update = not isinstance(command, ReadUsage)
        backend = self.backend
        pending = PendingCommand(self, key, encode_key(self.prefix, key), command, is_update)
        try:
            if event_factory is not ThreadEvent:
                pending.event = event = event_factory()
                backend.send_from_task(pending, event)
            elif timeout_seconds >= backend.timeout_seconds:
                backend.send_from_thread(pending)
            else:  # a round trip in this thread could outlast `timeout_seconds`
                backend.send(pending)
            if pending.result is None:
                event = pending.event = pending.event or event_factory()
                deadline_seconds = monotonic() + timeout_seconds
                while pending.result is None:
                    if timeout_seconds <= 0:
                        raise TransientStoreError(
                            f"the store {backend} did not respond within the call's timeout"
                        )
                    await event.wait(timeout_seconds)
                    timeout_seconds = deadline_seconds - monotonic()
        except BaseException:
            pending.cancel()
            raise
        result = pending.result
        if isinstance(result, AcquireResult):
            return result
        if isinstance(command, Adjust) or (isinstance(command, Reset) and command.ends_block):
            return EMPTY_RESULT  # an error here would hide the block's own outcome
        raise result

    def _prepare_acquire(self, command: Acquire) -> Acquire:
        """Cap the costs, and allow for the round trip in a waiter's times."""
        rate_set, costs, position, max_delay_us, is_dry_run = command
        round_trip_seconds = self.backend.round_trip_seconds or 0
        allowance_seconds = min(MIN_QUEUE_ENTRY_TTL_SECONDS + 3 * round_trip_seconds, 2)
        allowance_us = round(allowance_seconds * US_PER_SECOND)
        if position:
            position = position._replace(entry_ttl_us=position.entry_ttl_us + allowance_us)
        can_reserve = rate_set.supports_reservation and self.clock is None
        max_delay_us = min(max_delay_us, allowance_us) if can_reserve else 0
        costs = [min(cost, COST_CEILING) for cost in costs]
        return Acquire(rate_set, costs, position, max_delay_us, is_dry_run)

    def submit(self, key: Key, command: Update) -> None:
        self.backend.send(PendingCommand(self, key, encode_key(self.prefix, key), command, True))

    def on_complete(self, pending: PendingCommand) -> None:
        """Publish an update, or roll back a query whose caller has stopped waiting."""
        key, command, result = pending.key, pending.command, pending.result
        if not isinstance(command, Update):
            if isinstance(result, AcquireResult) and isinstance(command, Acquire):
                for reservation in () if command.is_dry_run else reversed(result.reservations):
                    self.submit(key, Adjust(reservation, AdjustMode.CANCEL))
                if result.ticket:
                    self.submit(key, Dequeue(result.ticket))
        elif isinstance(command, Renew):
            command.on_result(result or EMPTY_RESULT)
        elif isinstance(result, StoreUnavailable):
            if isinstance(command, Adjust) and self.on_release_error:
                self.on_release_error(key, command, result)
            else:
                (self.on_update_error or self._log_update_error)(key, command, result)
        elif not isinstance(command, Dequeue):
            for reference in self._same_quota_storages.valuerefs():  # a thread-safe snapshot
                if storage := reference():
                    for listener in storage._listeners:
                        listener(key, command)

    def _log_update_error(self, key: Key, command: Update, error: StoreUnavailable) -> None:
        if isinstance(command, Adjust):
            log_warning(
                "a call on name=%s with reserved cost=%d could not be settled at cost=%d (%s)",
                format_value(self._name),
                command.reservation.cost,
                command.cost,
                error,
            )
        elif isinstance(command, Reset) and command.ends_block:
            log_warning("a key of name=%s could not be reset (%s)", format_value(self._name), error)
