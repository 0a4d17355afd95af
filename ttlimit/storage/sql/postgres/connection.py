"""A PostgreSQL connection on which every wait is bounded by the store's timeout.

psycopg has no client-side timeout for queries, so this uses its libpq wrapper, `psycopg.pq`.
Statements use the simple query protocol, several in a round trip, which any pooler supports.
"""

import encodings.idna  # noqa: F401 (a fork during getaddrinfo's lazy import would deadlock)
import selectors

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_attempts, make_conninfo
from psycopg.pq.abc import PGresult

from ....core.errors import StoreUnavailable, TransientStoreError
from ...remote.backend import format_timeout
from .config import LibpqOptions

UNDEFINED_TABLE, INSUFFICIENT_PRIVILEGE, READ_ONLY_TRANSACTION = "42P01", "42501", "25006"
TRANSIENT_SQLSTATES = ("08", "25", "40", "53", "55P03", "57")
"""Lost connections, read-only standbys, deadlocks, resource limits, lock timeouts, shutdowns."""
PERMANENT_ERROR_PATTERNS = (
    "authentication failed",
    "does not exist",
    "no password",
    "pg_hba",
    "certificate",
    "permission denied",
    "not permitted",
    "does not support",
    "parameter",
    "no such database",
    "no such user",
    "GSSAPI encryption required",
)
"""Matched against connection errors, for which libpq reports no SQLSTATE."""


class UndefinedTableError(StoreUnavailable):
    pass


class InsufficientPrivilegeError(StoreUnavailable):
    pass


class PostgresConnection:
    def __init__(self, options: LibpqOptions, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        try:
            attempts = conninfo_attempts(options)  # one for each host and IP address
        except psycopg.OperationalError as error:
            raise TransientStoreError(error) from None
        *earlier_conninfos, last_conninfo = (make_conninfo("", **attempt) for attempt in attempts)
        for conninfo in earlier_conninfos:
            try:
                self._connect(conninfo)
                return
            except TransientStoreError:
                pass
        self._connect(last_conninfo)

    def _connect(self, conninfo: str) -> None:
        self._pgconn = pgconn = pq.PGconn.connect_start(conninfo.encode())
        try:
            while pgconn.status != pq.ConnStatus.BAD:
                status = pgconn.connect_poll()
                if status == pq.PollingStatus.OK:
                    pgconn.nonblocking = 1
                    self._read_selector = _create_selector(pgconn.socket, selectors.EVENT_READ)
                    return
                if status == pq.PollingStatus.READING:
                    self._wait_for_events(selectors.EVENT_READ)
                elif status == pq.PollingStatus.WRITING:
                    self._wait_for_events(selectors.EVENT_WRITE)
            message = " ".join(pgconn.error_message.decode(errors="replace").split())
            is_permanent = any(pattern in message for pattern in PERMANENT_ERROR_PATTERNS)
            raise (StoreUnavailable if is_permanent else TransientStoreError)(message)
        except BaseException:
            pgconn.finish()
            raise

    def _wait_for_events(self, events: int) -> None:
        with _create_selector(self._pgconn.socket, events) as selector:
            self._wait_on_selector(selector)

    def _wait_on_selector(self, selector: selectors.BaseSelector) -> None:
        if not selector.select(self._timeout_seconds):
            raise TransientStoreError(format_timeout(self._timeout_seconds))

    def is_usable(self) -> bool:
        """An idle connection is readable only if the server has closed it."""
        return not self._read_selector.select(0)

    def execute_sql(self, statements: bytes) -> PGresult:
        """Return the result of the last statement. An error skips the remaining statements."""
        pgconn, results = self._pgconn, []
        try:
            pgconn.send_query(statements)
            while pgconn.flush():
                self._wait_for_events(selectors.EVENT_READ | selectors.EVENT_WRITE)
                pgconn.consume_input()
            while True:
                while pgconn.is_busy():
                    self._wait_on_selector(self._read_selector)
                    pgconn.consume_input()
                if (result := pgconn.get_result()) is None:
                    break
                results.append(result)
        except psycopg.OperationalError as error:
            raise TransientStoreError(" ".join(str(error).split())) from None
        if results[-1].status == pq.ExecStatus.FATAL_ERROR:
            raise _make_error(results[-1])
        return results[-1]

    def close(self) -> None:
        self._read_selector.close()
        self._pgconn.finish()


def read_rows(result: PGresult) -> list[list[str]]:
    """Return the rows as text, with an empty string for NULL."""
    columns = range(result.nfields)
    return [
        [(result.get_value(row, column) or b"").decode() for column in columns]
        for row in range(result.ntuples)
    ]


def _create_selector(descriptor: int, events: int) -> selectors.BaseSelector:
    selector = selectors.DefaultSelector()
    selector.register(descriptor, events)
    return selector


def _make_error(result: PGresult) -> StoreUnavailable:
    sqlstate = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
    encoded_message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    message = encoded_message.decode(errors="replace")
    if sqlstate == UNDEFINED_TABLE:
        return UndefinedTableError(message)
    if sqlstate == INSUFFICIENT_PRIVILEGE:
        return InsufficientPrivilegeError(
            f"{message}: the role needs SELECT, INSERT, UPDATE and DELETE on ttlimit_records, "
            "and CREATE on its schema unless another role has created that table"
        )
    if sqlstate == READ_ONLY_TRANSACTION:
        message += ": if the URL lists a standby, add target_session_attrs=read-write"
    is_transient = sqlstate.startswith(TRANSIENT_SQLSTATES)
    return (TransientStoreError if is_transient else StoreUnavailable)(message)
