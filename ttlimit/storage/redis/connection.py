"""Pipelines script runs on one non-blocking socket, for both threads and event loops."""

import selectors
from collections import deque
from collections.abc import Callable, Sequence
from socket import socket
from ssl import SSLWantReadError, SSLWantWriteError
from time import monotonic

from ...core.errors import StoreUnavailable, TransientStoreError
from ..remote.backend import Backend, PendingCommand
from ..remote.batcher import Connection
from .config import ConnectionOptions
from .script import decode_reply, encode_command
from .transport import ErrorReply, RedisTransport, is_transient_reply, make_socket_error

WOULD_BLOCK_ERRORS = BlockingIOError, SSLWantReadError, SSLWantWriteError


class RedisConnection(Connection):
    socket: socket

    def __init__(
        self,
        backend: Backend,
        get_options: Callable[[], ConnectionOptions],
        on_error_reply: Callable[[PendingCommand, str], None],
    ) -> None:
        """`on_error_reply` must complete or resend the command."""
        self._backend, self._get_options = backend, get_options
        self._on_error_reply = on_error_reply
        self._transport: RedisTransport | None = None
        self.pending_commands: deque[PendingCommand] = deque()
        self._read_buffer = b""
        self._is_replica = False

    def _open(self) -> None:
        try:
            self._transport = RedisTransport(self._get_options())
        except ErrorReply as error:
            is_transient = is_transient_reply(str(error))
            raise (TransientStoreError if is_transient else StoreUnavailable)(error) from None
        self.socket = self._transport.socket
        self.socket.setblocking(False)
        # Not epoll or kqueue, whose descriptor a forked child would share.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self.socket, selectors.EVENT_READ)

    def close(self) -> None:
        transport, self._transport = self._transport, None
        self.pending_commands, self._read_buffer, self._is_replica = deque(), b"", False
        if transport:
            transport.close()

    def is_usable(self) -> bool:
        """Probe an idle connection, so that an earlier server restart fails no command."""
        if self._transport is None or self._is_replica:
            return False
        try:
            self.socket.recv(1)
        except WOULD_BLOCK_ERRORS:
            return True
        except OSError:
            pass
        return False

    def execute_batch(self, batch: Sequence[PendingCommand]) -> None:
        timeout_seconds = self._backend.timeout_seconds
        try:
            if not self.is_usable():
                self.close()
                self._open()
            start_seconds = monotonic()
            self._send_blocking(self.start_request(batch))
            while self.pending_commands:
                if not self._selector.select(timeout_seconds):
                    raise TimeoutError
                try:
                    self.read_replies()
                except WOULD_BLOCK_ERRORS:
                    pass
        except OSError as error:
            raise make_socket_error(error, timeout_seconds) from None
        self._backend.record_latency(monotonic() - start_seconds)

    def _send_blocking(self, request: bytes) -> None:
        try:
            request = request[self.socket.send(request) :]
        except WOULD_BLOCK_ERRORS:
            pass
        if request:  # the socket's send buffer is full
            self.socket.settimeout(self._backend.timeout_seconds)
            self.socket.sendall(request)
            self.socket.setblocking(False)

    def get_unanswered(self, batch: Sequence[PendingCommand]) -> Sequence[PendingCommand]:
        return list(self.pending_commands) or batch

    def start_request(self, batch: Sequence[PendingCommand]) -> bytes:
        """Add `batch` to `pending_commands`, and return the bytes to send."""
        self.pending_commands += batch
        return b"".join(map(encode_command, batch))

    def read_replies(self) -> list[PendingCommand]:
        """Read from the socket once, and return the commands whose replies were handled."""
        data = self.socket.recv(65536)
        if not data:
            raise ConnectionResetError("the server closed the connection")
        data, offset, answered = self._read_buffer + data, 0, []
        while (line_end := data.find(b"\r\n", offset)) > 0:
            reply_type, line = data[offset : offset + 1], data[offset + 1 : line_end]
            body_start = line_end + 2
            reply_end = body_start + int(line) + 2 if reply_type == b"$" else body_start
            if reply_end > len(data):
                break
            offset = reply_end
            if reply_type == b"+":  # the reply to ASKING
                continue
            if not self.pending_commands:  # an unsolicited error precedes a disconnect
                raise ConnectionResetError(line.decode(errors="replace"))
            pending = self.pending_commands.popleft()
            answered.append(pending)
            if reply_type == b"$":
                pending.set_result(decode_reply(pending, data[body_start : reply_end - 2]))
            else:
                self._is_replica |= b"READONLY" in line
                self._on_error_reply(pending, line.decode(errors="replace"))
        self._read_buffer = data[offset:]
        return answered
