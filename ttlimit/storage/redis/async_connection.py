"""Drives a `RedisConnection` from an event loop, which saves each task a thread handoff."""

from asyncio import AbstractEventLoop, TimerHandle, sleep
from collections.abc import AsyncGenerator
from os import getpid
from time import monotonic
from typing import cast

from ...runtime.events import TaskEvent, run_sync
from ..remote.backend import Backend, PendingCommand
from ..remote.batcher import CommandBatcher
from .connection import WOULD_BLOCK_ERRORS, RedisConnection
from .transport import make_socket_error

POLL_INTERVAL_SECONDS = 0.001


class AsyncConnection:
    """Sends the commands of one loop iteration together, without waiting for earlier replies.

    Only the loop holds a strong reference to it, so an abandoned loop can be garbage-collected.
    """

    def __init__(
        self,
        loop: AbstractEventLoop,
        backend: Backend,
        batcher: CommandBatcher,
        connection: RedisConnection,
    ) -> None:
        self.loop, self._backend, self._batcher = loop, backend, batcher
        self._connection = connection
        self._process_id = getpid()
        self._descriptor = connection.socket.fileno()
        loop.add_reader(self._descriptor, self._read)
        self.is_running = True
        self._queue: list[PendingCommand] = []
        self._write_buffer = b""
        self._should_batch = False  # whether the last read resumed several tasks
        self._last_activity_seconds = 0.0  # the last read, or the first send after an idle period
        self._timeout_timer: TimerHandle | None = None
        self._shutdown_hook = self._release_on_loop_shutdown()
        run_sync(self._shutdown_hook.asend(None))

    def send(self, pending: PendingCommand) -> None:
        self._queue.append(pending)
        if not (self._should_batch or self._connection.pending_commands):
            self._flush()
        elif len(self._queue) == 1:
            self.loop.call_soon(self._flush)

    def close(self) -> None:
        self._stop()
        self._connection.close()

    def _flush(self) -> None:
        batch, self._queue = [pending for pending in self._queue if pending.should_send], []
        connection = self._connection
        if self.is_running and not connection.pending_commands:
            self._last_activity_seconds = monotonic()
            if not connection.is_usable():
                self.close()
        if not self.is_running:
            for pending in batch:
                self._batcher.send(pending)
        elif batch:
            is_write_scheduled = bool(self._write_buffer)
            self._write_buffer += connection.start_request(batch)
            if self._timeout_timer is None:
                self._schedule_timeout_check(self._backend.timeout_seconds)
            if not is_write_scheduled:
                self._write()

    def _write(self) -> None:
        if not self.is_running:
            return
        try:
            sent_byte_count = self._connection.socket.send(self._write_buffer)
            self._write_buffer = self._write_buffer[sent_byte_count:]
        except WOULD_BLOCK_ERRORS:
            pass
        except OSError as error:
            return self._handle_failure(error)
        if self._write_buffer:
            self.loop.call_later(POLL_INTERVAL_SECONDS, self._write)

    def _read(self) -> None:
        if self._process_id != getpid():  # a forked child is running its parent's loop
            return
        try:
            answered = self._connection.read_replies()
        except WOULD_BLOCK_ERRORS:
            return
        except OSError as error:
            return self._handle_failure(error)
        now_seconds = monotonic()
        if not self._connection.pending_commands and not self._should_batch:
            self._backend.record_latency(now_seconds - self._last_activity_seconds)
        self._last_activity_seconds, self._should_batch = now_seconds, len(answered) > 1
        _wake_tasks(answered)

    def _schedule_timeout_check(self, delay_seconds: float) -> None:
        self._timeout_timer = self.loop.call_later(delay_seconds, self._check_read_timeout)

    def _check_read_timeout(self) -> None:
        self._timeout_timer = None
        if self.is_running and self._connection.pending_commands:
            self._read()  # the reply may have arrived while the loop was blocked
        if self.is_running and self._connection.pending_commands:
            idle_seconds = monotonic() - self._last_activity_seconds
            if (remaining_seconds := self._backend.timeout_seconds - idle_seconds) > 0:
                self._schedule_timeout_check(remaining_seconds + POLL_INTERVAL_SECONDS)
            else:
                self._handle_failure(TimeoutError())

    def _handle_failure(self, error: OSError) -> None:
        unanswered = list(self._connection.pending_commands)
        self.close()
        if unanswered:
            timeout_seconds = self._backend.timeout_seconds
            elapsed_seconds = timeout_seconds if isinstance(error, TimeoutError) else 0
            store_error = make_socket_error(error, timeout_seconds)
            self._batcher.handle_failure(unanswered, store_error, elapsed_seconds)
            _wake_tasks(unanswered)

    def _stop(self) -> None:
        self.is_running = False
        if not self.loop.is_closed():
            self.loop.remove_reader(self._descriptor)
            if self._timeout_timer:
                self._timeout_timer.cancel()

    async def _release_on_loop_shutdown(self) -> AsyncGenerator[None, None]:
        """`loop.shutdown_asyncgens` runs the `finally` block: asyncio has no shutdown hook."""
        try:
            yield
        finally:
            if self._process_id == getpid():  # a child shares the loop's poller with its parent
                # Wait for the replies to cancelled commands, which may need a rollback.
                while self.is_running and (self._queue or self._connection.pending_commands):
                    await sleep(POLL_INTERVAL_SECONDS)
                if self.is_running:
                    self._stop()
                    self._batcher.release_connection(self._connection)


def _wake_tasks(batch: list[PendingCommand]) -> None:
    for pending in batch:
        if pending.result is not None:
            cast(TaskEvent, pending.event).set_on_loop()
