"""Opens and authenticates a socket to a Redis server, and runs blocking commands on it.

redis-py's connections do not expose their socket, which an event loop needs, and cannot verify a
certificate against a name other than the host that they connect to.
"""

import encodings.idna  # noqa: F401 (a fork during getaddrinfo's lazy import would deadlock)
import re
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from ...core.errors import StoreUnavailable, TransientStoreError
from ..remote.backend import format_timeout
from .config import ConnectionOptions

KEEPALIVE_IDLE_SECONDS = 30
"""Shorter than the idle timeout of a typical NAT gateway or load balancer."""
TRANSIENT_ERROR_PATTERNS = (
    "LOADING",
    "BUSY",
    "CLUSTERDOWN",
    "TRYAGAIN",
    "MASTERDOWN",
    "READONLY",
    "max number of clients",
)
_SUPPORTED_TLS_OPTIONS = re.compile(
    r"ssl_(ca_(certs|data|path)|cert_reqs|certfile|keyfile|password|check_hostname|ciphers"
    r"|min_version|(in|ex)clude_verify_flags|.*ocsp.*)"
)
_VERIFY_MODES = {
    None: ssl.CERT_NONE,
    "none": ssl.CERT_NONE,
    "optional": ssl.CERT_OPTIONAL,
    "required": ssl.CERT_REQUIRED,
}

RedisCommand = Sequence[bytes | str | int]


class ErrorReply(Exception):
    """Its text is the server's message, including the error code."""


class RedisTransport:
    """Raises `OSError` for a network failure and `ErrorReply` for a rejected handshake."""

    def __init__(self, options: ConnectionOptions) -> None:
        self.socket = _open_tls_socket(options) if options.has_tls else _open_socket(options)
        self._reader = self.socket.makefile("rb")
        try:
            self._run_handshake(options)
        except BaseException:
            self.close()
            raise

    def _run_handshake(self, options: ConnectionOptions) -> None:
        if credentials := options.get_credentials():
            try:
                self.execute("AUTH", *credentials)
            except ErrorReply as error:
                if "wrong number of arguments" not in str(error):
                    # An "unknown command" error would echo the password.
                    raise ErrorReply(str(error).partition(", with args")[0]) from None
                self.execute("AUTH", credentials[-1])  # Redis 5 has no usernames
        if client_name := options.values.get("client_name"):
            self.execute("CLIENT", "SETNAME", client_name)
        if database := options.values.get("db"):
            self.execute("SELECT", database)
        # A stalled server still accepts connections, and would execute a command long after its
        # timeout. Any reply shows that the server is running, so the ACL need not allow PING.
        [reply] = self.execute_pipeline([["PING"]])
        if isinstance(reply, ErrorReply) and not str(reply).startswith(("NOPERM", "ERR unknown")):
            raise reply

    def execute(self, *command: bytes | str | int) -> Any:
        [reply] = self.execute_pipeline([command])
        if isinstance(reply, ErrorReply):
            raise reply
        return reply

    def execute_pipeline(self, commands: Sequence[RedisCommand]) -> list[Any]:
        """Return each command's reply: bytes, an int, None, a list or an `ErrorReply`."""
        self.socket.sendall(b"".join(map(_encode_command, commands)))
        return [self._read_reply() for _ in commands]

    def _read_reply(self) -> object:
        line = self._reader.readline(65536)
        reply_type, text = line[:1], line[1:-2]
        if not line.endswith(b"\r\n") or reply_type not in b"+-:$*":
            raise ConnectionError("the server closed the connection, or is not a Redis server")
        if reply_type == b"+":
            return text
        if reply_type == b"-":
            return ErrorReply(text.decode(errors="replace"))
        number = int(text)
        if reply_type == b":":
            return number
        if number < 0:
            return None
        if reply_type == b"*":
            return [self._read_reply() for _ in range(number)]
        if len(data := self._reader.read(number + 2)) < number + 2:
            raise ConnectionError("the server closed the connection")
        return data[:-2]

    def close(self) -> None:
        """Close the descriptor without a shutdown, which would also end a parent's connection."""
        if hasattr(self, "_reader"):
            self._reader.close()
            self.socket.close()

    __del__ = close


def is_transient_reply(message: str) -> bool:
    return any(pattern in message for pattern in TRANSIENT_ERROR_PATTERNS)


def make_socket_error(error: OSError, timeout_seconds: float) -> StoreUnavailable:
    if isinstance(error, ssl.SSLCertVerificationError):
        return StoreUnavailable(error)
    is_timeout = isinstance(error, TimeoutError)
    return TransientStoreError(format_timeout(timeout_seconds) if is_timeout else error)


def _encode_command(command: RedisCommand) -> bytes:
    parts = [part if isinstance(part, bytes) else str(part).encode() for part in command]
    return b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%b\r\n" % (len(p), p) for p in parts)


def _open_socket(options: ConnectionOptions) -> socket.socket:
    values = options.values
    connect_timeout_seconds = values.get("socket_connect_timeout", options.timeout_seconds)
    if "path" in values:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(connect_timeout_seconds)
            connection.connect(values["path"])
        except BaseException:
            connection.close()
            raise
    else:
        connection = socket.create_connection(options.address, connect_timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if values.get("socket_keepalive", True):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                connection.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS
                )
    connection.settimeout(options.timeout_seconds)
    return connection


def _open_tls_socket(options: ConnectionOptions) -> socket.socket:
    """The certificate must match one of `options.certificate_names`, or the host."""
    if any(value for name, value in options.values.items() if name.startswith("ssl_validate")):
        _validate_ocsp_status(options)
    context = _create_ssl_context(options.values)
    for name in options.certificate_names:
        with suppress(ssl.SSLCertVerificationError):
            return context.wrap_socket(_open_socket(options), server_hostname=name)
    return context.wrap_socket(_open_socket(options), server_hostname=options.address.host)


def _validate_ocsp_status(options: ConnectionOptions) -> None:
    """The `ssl` module has no OCSP support, so redis-py checks it on a connection of its own."""
    connection = options.create_redis_py_connection()
    try:
        connection.connect()
    except redis.RedisError as error:
        raise ConnectionError(error) from None
    finally:
        connection.disconnect()


def _create_ssl_context(values: dict[str, Any]) -> ssl.SSLContext:
    """Apply redis-py's `ssl_*` options. One from a later release is rejected, not ignored."""
    for name, value in values.items():
        if value and name.startswith("ssl") and not _SUPPORTED_TLS_OPTIONS.fullmatch(name):
            raise StoreUnavailable(f"the TLS option {name!r} is not supported: remove it")
    context = ssl.create_default_context()
    verify_mode = values.get("ssl_cert_reqs", "required")
    verify_mode = _VERIFY_MODES.get(verify_mode, verify_mode)
    context.check_hostname = verify_mode != ssl.CERT_NONE and values.get("ssl_check_hostname", True)
    context.verify_mode = verify_mode
    for flag in values.get("ssl_include_verify_flags", ()):
        context.verify_flags |= flag
    for flag in values.get("ssl_exclude_verify_flags", ()):
        context.verify_flags &= ~flag
    if certificate_path := values.get("ssl_certfile"):
        key_path, password = values.get("ssl_keyfile"), values.get("ssl_password")
        context.load_cert_chain(certificate_path, key_path, password)
    if any(authorities := [values.get(f"ssl_ca_{name}") for name in ("certs", "path", "data")]):
        context.load_verify_locations(*authorities)
    if "ssl_min_version" in values:
        context.minimum_version = values["ssl_min_version"]
    if ciphers := values.get("ssl_ciphers"):
        context.set_ciphers(ciphers)
    return context
