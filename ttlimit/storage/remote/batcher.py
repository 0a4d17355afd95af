"""Batches the commands for one server or file, and pools its connections.

A thread that finds the batcher idle executes its own command. Worker threads execute all batches,
so that one caller's interrupt or cancellation cannot affect another's command.
"""

import atexit
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from weakref import WeakSet

from ...core.errors import StoreUnavailable, TransientStoreError
from ...runtime.events import ThreadEvent, run_sync
from ...runtime.locks import synchronized
from .backend import Backend, PendingCommand, format_timeout, wake_callers
from .circuit_breaker import CircuitBreaker

MAX_BATCH_SIZE = 256
MAX_WORKERS = 12
WORKER_IDLE_TIMEOUT_SECONDS = 2.0


class Connection(ABC):
    @abstractmethod
    def execute_batch(self, batch: Sequence[PendingCommand]) -> None:
        """Complete or redirect each command. Raise `StoreUnavailable` if the round trip fails."""

    def get_unanswered(self, batch: Sequence[PendingCommand]) -> Sequence[PendingCommand]:
        """Return the commands of a failed `batch` that were not redirected."""
        return batch

    @abstractmethod
    def close(self) -> None: ...


class CommandBatcher:
    """Valid in one process only: hold it in a `ProcessLocal`."""

    def __init__(
        self,
        backend: Backend,
        create_connection: Callable[[], Connection],
        max_workers: int = 1,
        on_failure: Callable[[], object] | None = None,
    ) -> None:
        """`create_connection` must not block: a connection opens during its first batch."""
        self._backend, self._create_connection = backend, create_connection
        self._max_workers, self._on_failure = max_workers, on_failure
        self.lock = threading.RLock()
        self.circuit_breaker = CircuitBreaker(backend.timeout_seconds)
        self._queue: deque[PendingCommand] = deque()
        self._idle_connections: list[Connection] = []
        self._connected_at_seconds = 0.0
        self._inline_command: PendingCommand | None = None
        # A worker is identified by the event that wakes it.
        self._busy_workers: set[ThreadEvent] = set()
        self._idle_workers: list[ThreadEvent] = []
        self._process_id = os.getpid()
        _batchers.add(self)

    def send(self, pending: PendingCommand) -> None:
        if self.circuit_breaker.is_open:
            _fail_commands([pending], TransientStoreError, self.circuit_breaker.failure_message)
            wake_callers([pending])
            return
        pending.queued_at_seconds = monotonic()
        self._queue.append(pending)
        # With network latency, more workers let a command leave while earlier ones are in flight.
        round_trip_ms = int((self._backend.round_trip_seconds or 0) * 1000)
        if new_worker := self._wake_worker(min(1 + 2 * round_trip_ms, self._max_workers)):
            self._start_worker(new_worker)

    def send_from_thread(self, pending: PendingCommand) -> None:
        try:
            if (
                self._inline_command is None
                and not self._busy_workers
                and self.circuit_breaker.is_closed
            ):
                # If two threads race to here, the second uses another connection.
                self._inline_command = pending
                self._execute_batch([pending])
                return
        finally:
            if self._inline_command is pending:
                self._inline_command = None
        self.send(pending)

    @synchronized
    def _wake_worker(self, target_worker_count: int) -> ThreadEvent | None:
        """Wake an idle worker if one is needed. If none is idle, return a new one to start."""
        if len(self._busy_workers) >= target_worker_count:
            return None
        if not self._idle_workers:
            return ThreadEvent()
        self._idle_workers[-1].set()  # first, so an interrupt cannot mark a sleeping worker busy
        self._busy_workers.add(self._idle_workers[-1])
        del self._idle_workers[-1]
        return None

    def _start_worker(self, worker: ThreadEvent) -> None:
        try:
            self._busy_workers.add(worker)
            threading.Thread(
                target=self._run_worker, args=[worker], name="ttlimit", daemon=True
            ).start()
        except BaseException:
            self._busy_workers.discard(worker)
            raise

    def _run_worker(self, worker: ThreadEvent) -> None:
        while True:
            while batch := self._pop_batch(worker):
                if self._queue:
                    self._shed_backlog()
                if batch := [pending for pending in batch if pending.should_send]:
                    self._execute_batch(batch)
                    wake_callers(batch)
            run_sync(worker.wait(WORKER_IDLE_TIMEOUT_SECONDS))
            if self._try_stop_worker(worker):
                return

    @synchronized
    def _pop_batch(self, worker: ThreadEvent) -> list[PendingCommand]:
        """Return the next batch. If it is empty, mark `worker` idle."""
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_BATCH_SIZE))]
        if not batch:
            self._busy_workers.discard(worker)
            self._idle_workers.append(worker)
        return batch

    def _shed_backlog(self) -> None:
        """Fail the queued queries that cannot complete within the store's timeout.

        They need the round trip of the batch that is starting, and then their own. Time spent
        opening a connection is not counted, since it has its own timeout.
        """
        backend = self._backend
        round_trip_seconds = backend.round_trip_seconds or 0
        max_age_seconds = max(backend.timeout_seconds - 2 * round_trip_seconds, round_trip_seconds)
        cutoff_seconds = monotonic() - max_age_seconds
        if backend.round_trip_seconds is not None and self._connected_at_seconds < cutoff_seconds:
            expired = self._pop_queries_older_than(cutoff_seconds)
            cause = f"{format_timeout(backend.timeout_seconds)}: too many commands are queued"
            _fail_commands(expired, TransientStoreError, backend.format_error(cause))
            wake_callers(expired)

    @synchronized
    def _pop_queries_older_than(self, cutoff_seconds: float) -> list[PendingCommand]:
        """Updates stay queued, because a dropped settlement would lose usage."""
        expired = []
        while self._queue and self._queue[0].queued_at_seconds < cutoff_seconds:
            expired.append(self._queue.popleft())
        self._queue.extendleft([pending for pending in reversed(expired) if pending.is_update])
        return [pending for pending in expired if not pending.is_update]

    @synchronized
    def _try_stop_worker(self, worker: ThreadEvent) -> bool:
        if worker in self._idle_workers:
            self._idle_workers.remove(worker)
        if self._queue:
            self._busy_workers.add(worker)
        return worker not in self._busy_workers

    def _execute_batch(self, batch: list[PendingCommand]) -> None:
        circuit_breaker, start_seconds = self.circuit_breaker, monotonic()
        if not (circuit_breaker.is_closed or circuit_breaker.try_start_probe()):
            _fail_commands(batch, TransientStoreError, circuit_breaker.failure_message)
            return
        pooled_connection = self.get_idle_connection()
        connection = pooled_connection or self._create_connection()
        try:
            connection.execute_batch(batch)
        except BaseException as error:
            unanswered = connection.get_unanswered(batch)
            connection.close()  # otherwise a late reply would be matched to the next command
            if not isinstance(error, Exception):
                raise
            self.handle_failure(unanswered, error, monotonic() - start_seconds)
        else:
            if pooled_connection is None:
                self._connected_at_seconds = monotonic()
            circuit_breaker.record_success()
            self.release_connection(connection)

    def get_idle_connection(self) -> Connection | None:
        try:
            return self._idle_connections.pop()
        except IndexError:
            return None

    def release_connection(self, connection: Connection) -> None:
        if len(self._idle_connections) > MAX_WORKERS:
            connection.close()
        else:
            self._idle_connections.append(connection)

    def handle_failure(
        self, batch: Sequence[PendingCommand], error: Exception, elapsed_seconds: float
    ) -> None:
        """Fail the commands of a round trip that raised `error`."""
        message = self._backend.format_error(error)
        self.circuit_breaker.record_failure(message, elapsed_seconds)
        while connection := self.get_idle_connection():  # after a failover, each would time out
            connection.close()
        if self._on_failure:
            self._on_failure()
        is_transient = isinstance(error, TransientStoreError)
        _fail_commands(batch, TransientStoreError if is_transient else StoreUnavailable, message)

    def drain(self) -> None:
        """Wait for the queued commands, up to the store's timeout."""
        if self._process_id != os.getpid():
            return
        deadline_seconds = monotonic() + self._backend.timeout_seconds
        while (self._busy_workers or self._queue) and monotonic() < deadline_seconds:
            sleep(0.001)


def _fail_commands(
    batch: Sequence[PendingCommand], error_type: type[StoreUnavailable], message: str
) -> None:
    for pending in batch:
        if pending.result is None:
            pending.set_result(error_type(message))


_batchers: WeakSet[CommandBatcher] = WeakSet()


@atexit.register
def _drain_batchers() -> None:
    """Send the remaining refunds and settlements before the daemon workers are stopped."""
    for batcher in list(_batchers):
        batcher.drain()
