"""Reads pages of records on a dedicated connection, one statement a page, without row locks."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256

from ....core.errors import StoreUnavailable
from ...remote.backend import Backend
from ...remote.scan import PAGE_SIZE, ScanFilter, ScanPage
from .config import LibpqOptions
from .connection import PostgresConnection, UndefinedTableError, read_rows
from .queries import NOW_US, format_bytea_literal

_SELECT_PAGE = b"""SELECT %b, encode(digest, 'hex'), encode(key, 'hex'), encode(record, 'hex')
FROM ttlimit_records WHERE %b ORDER BY digest LIMIT %d"""


class PostgresScanner:
    def __init__(self, backend: Backend, options: LibpqOptions) -> None:
        self._backend, self._options = backend, options

    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        with self._connect() as connection:
            for key in storage_keys:
                digest = format_bytea_literal(sha256(key).digest())
                page, _ = _read_page(connection, b"digest = " + digest)
                yield page

    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        """Filters in the client, because one query for a rare name could read the whole table."""
        with self._connect() as connection:
            page, last_digest = _read_page(connection, b"true")
            while page.records:
                yield page.apply_filter(scan_filter)
                condition = b"digest > " + format_bytea_literal(last_digest)
                page, last_digest = _read_page(connection, condition)

    @contextmanager
    def _connect(self) -> Iterator[PostgresConnection]:
        try:
            connection = PostgresConnection(self._options, self._backend.timeout_seconds)
            with closing(connection):
                yield connection
        except UndefinedTableError:  # no limiter has used this database yet
            pass
        except StoreUnavailable as error:
            raise StoreUnavailable(self._backend.format_error(error)) from None


def _read_page(connection: PostgresConnection, condition: bytes) -> tuple[ScanPage, bytes]:
    """Return a page and the digest of its last row."""
    rows = read_rows(connection.execute_sql(_SELECT_PAGE % (NOW_US, condition, PAGE_SIZE)))
    now_us, last_digest, _, _ = rows[-1] if rows else ["0", "", "", ""]
    records = {bytes.fromhex(key): bytes.fromhex(record) for _, _, key, record in rows}
    return ScanPage(int(now_us), records), bytes.fromhex(last_digest)
