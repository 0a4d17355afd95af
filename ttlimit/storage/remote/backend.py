"""The interface of a shared store's backend, and the commands that are in flight to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from ...core.errors import StoreUnavailable, format_value
from ...core.period import US_PER_SECOND
from ...core.validation import Key
from ...runtime.events import WakeEvent, set_events
from ..commands import AcquireResult, Command
from .scan import ScanFilter, ScanPage

DEFAULT_TIMEOUT_SECONDS = 1.0

CommandResult = AcquireResult | StoreUnavailable


class CommandSource(Protocol):
    """The storage that issued a command."""

    @property
    def backend(self) -> Backend: ...

    @property
    def prefix(self) -> bytes: ...

    @property
    def kind(self) -> str: ...

    @property
    def clock(self) -> Callable[[], float] | None: ...

    def on_complete(self, pending: PendingCommand) -> None:
        """Called once, when an update or a cancelled query has its result."""


class Redirect(NamedTuple):
    """How to resend a command that Redis reports it did not execute."""

    attempt_count: int = 0
    needs_script: bool = False
    address: tuple[str, int] | None = None
    is_asking: bool = False


class PendingCommand:
    """A command awaiting its result. It is resent only if the store did not execute it."""

    __slots__ = (
        "_completion_token",
        "command",
        "event",
        "is_cancelled",
        "is_update",
        "key",
        "queued_at_seconds",
        "redirect",
        "result",
        "storage",
        "storage_key",
        "time_us",
    )

    queued_at_seconds: float
    """Monotonic time, set by `CommandBatcher.send`."""

    def __init__(
        self,
        storage: CommandSource,
        key: Key,
        storage_key: bytes,
        command: Command,
        is_update: bool,
    ) -> None:
        self.storage, self.key, self.storage_key = storage, key, storage_key
        self.command, self.is_update = command, is_update
        self.time_us = round(storage.clock() * US_PER_SECOND) if storage.clock else None
        """The time by the limiter's `clock`, or None to use the store's clock."""
        self.result: CommandResult | None = None
        self.event: WakeEvent | None = None
        self.is_cancelled = False
        self.redirect: Redirect | None = None
        self._completion_token = [True]

    def set_result(self, result: CommandResult) -> None:
        self.result = result
        if self.is_update or self.is_cancelled:
            self._notify_storage()

    def cancel(self) -> None:
        """Stop waiting. An update is still executed; a query is dropped or rolled back."""
        self.is_cancelled = True
        if self.result is not None:
            self._notify_storage()

    @property
    def should_send(self) -> bool:
        return self.is_update or not self.is_cancelled

    def _notify_storage(self) -> None:
        try:
            self._completion_token.pop()  # atomic, because `set_result` and `cancel` may race
        except IndexError:
            return
        self.storage.on_complete(self)


def wake_callers(batch: Iterable[PendingCommand]) -> None:
    set_events([pending.event for pending in batch if pending.result is not None and pending.event])


class Backend(ABC):
    """A database file or server deployment. `str(backend)` never contains a password."""

    timeout_seconds = DEFAULT_TIMEOUT_SECONDS

    def __init__(self) -> None:
        self.round_trip_seconds: float | None = None
        """An exponential moving average, or None before the first round trip."""
        self.storages_by_prefix: WeakValueDictionary[bytes, WeakValueDictionary[int, Any]] = (
            WeakValueDictionary()
        )
        """This process's storages for each quota, by `id`."""

    @abstractmethod
    def send(self, pending: PendingCommand) -> None:
        """Queue `pending` for the next batch, without blocking."""

    def send_from_task(self, pending: PendingCommand, event: WakeEvent) -> None:
        """Like `send`, but the backend may do the I/O on `event.loop`."""
        self.send(pending)

    @abstractmethod
    def send_from_thread(self, pending: PendingCommand) -> None:
        """Like `send`, but an idle backend executes `pending` in the calling thread."""

    @abstractmethod
    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        """Yield the records that exist under `storage_keys`."""

    @abstractmethod
    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        """Yield the matching records. No lock or transaction is held between pages."""

    def validate(self) -> None:  # noqa: B027
        """Raise `StoreUnavailable` for a permanent error. Servers are not contacted."""

    def record_latency(self, seconds: float) -> None:
        average = self.round_trip_seconds
        # Outliers are clamped, because a blocked event loop inflates the measurement.
        self.round_trip_seconds = (
            seconds if average is None else 0.75 * average + 0.25 * min(seconds, 3 * average)
        )

    def format_error(self, cause: object) -> str:
        return f"cannot use the store {self}: {cause}"


def format_timeout(timeout_seconds: float) -> str:
    return f"no reply within {timeout_seconds:g} s"


def make_corrupt_record_error(backend: Backend, pending: PendingCommand) -> StoreUnavailable:
    return _make_record_error("corrupt record at {}: reset it, or change name=", backend, pending)


def make_format_error(backend: Backend, pending: PendingCommand) -> StoreUnavailable:
    template = "the record at {} has a newer format: upgrade ttlimit, or change name="
    return _make_record_error(template, backend, pending)


def _make_record_error(
    template: str, backend: Backend, pending: PendingCommand
) -> StoreUnavailable:
    key_text = f"key={format_value(pending.storage_key.decode(errors='backslashreplace'))}"
    error = StoreUnavailable(template.format(f"{key_text} in the store {backend}"))
    error.key_text = key_text
    return error
