"""Executes a batch as one transaction in two round trips: lock and read, then write and commit.

Every value in a statement is a number or hexadecimal, which rules out SQL injection. The primary
key is the digest of the storage key, because the longest keys do not fit in an index.
"""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from time import monotonic, monotonic_ns

from ....core.errors import StoreUnavailable, log_warning
from ....core.period import US_PER_SECOND
from ...remote.backend import Backend, PendingCommand
from ...remote.batcher import Connection
from ..batch import EVICTION_BATCH_SIZE, ExpiryScheduler, RowWrite, apply_commands, is_read_only
from ..row_cache import RowCache
from .config import LibpqOptions
from .connection import (
    InsufficientPrivilegeError,
    PostgresConnection,
    UndefinedTableError,
    read_rows,
)

NOW_US = b"(date_part('epoch', clock_timestamp()) * 1000000)::bigint"

_CREATE_TABLE = b"""BEGIN;
SET LOCAL synchronous_commit = off;
SELECT pg_advisory_xact_lock(x'74746c696d6974'::bigint);
CREATE TABLE IF NOT EXISTS ttlimit_records (
    digest bytea PRIMARY KEY, key bytea NOT NULL,
    clock bytea NOT NULL, expires bigint NOT NULL, record bytea NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX IF NOT EXISTS ttlimit_records_by_expiry ON ttlimit_records (sha256(clock), expires);
COMMIT"""
# An advisory lock also covers a row that does not exist yet. The server disconnects a process
# that is stopped while it holds one. As on SQLite, a commit does not wait for fsync.
_LOCK_KEYS = b"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT set_config('synchronous_commit', 'off', true), set_config('lock_timeout', '%d', true),
    set_config('idle_in_transaction_session_timeout', '%d', true), %b;"""
_SELECT_ROWS = b"""SELECT %b, '', 0, NULL UNION ALL
SELECT 0, encode(digest, 'hex'), expires, encode(record, 'hex')
FROM ttlimit_records WHERE digest IN (%b)"""
_UPSERT_ROWS = b"""INSERT INTO ttlimit_records VALUES %b ON CONFLICT (digest) DO UPDATE
SET clock = excluded.clock, expires = excluded.expires, record = excluded.record;"""
_DELETE_ROWS = b"DELETE FROM ttlimit_records WHERE digest IN (%b);"
_COMPARE_AND_SWAP = b"""UPDATE ttlimit_records SET record = %b
WHERE digest = %b AND record = %b AND expires = %d AND %b - %d BETWEEN 0 AND %d"""
_DELETE_EXPIRED = b"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL synchronous_commit = off;
DELETE FROM ttlimit_records WHERE digest = ANY (ARRAY(
    SELECT digest FROM ttlimit_records WHERE sha256(clock) = sha256(%b) AND expires < %d
    LIMIT %d FOR UPDATE SKIP LOCKED))"""


def format_bytea_literal(data: bytes) -> bytes:
    return b"E'\\\\x%b'::bytea" % data.hex().encode()


def _format_bytea_list(values: Iterable[bytes]) -> bytes:
    return b",".join(map(format_bytea_literal, values))


class PostgresBatchExecutor(Connection):
    def __init__(self, backend: Backend, options: LibpqOptions) -> None:
        self._backend, self._options = backend, options
        self._connection: PostgresConnection | None = None
        self._expiry_scheduler = ExpiryScheduler()
        self._row_cache = RowCache(backend, self._expiry_scheduler)
        self._clock_offset_us = 0  # a lower bound on the database's clock minus the monotonic one
        self._has_logged_eviction_error = False

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def execute_batch(self, batch: Sequence[PendingCommand]) -> None:
        if self._connection is None or not self._connection.is_usable():
            self.close()
            self._connection = PostgresConnection(self._options, self._backend.timeout_seconds)
        connection, start_seconds = self._connection, monotonic()
        digests = {pending.storage_key: sha256(pending.storage_key).digest() for pending in batch}
        if self._try_compare_and_swap(connection, batch, digests):
            return
        needs_lock = not is_read_only(batch)
        statements = _SELECT_ROWS % (NOW_US, _format_bytea_list(digests.values()))
        if needs_lock:
            statements = b"BEGIN;" + self._build_lock_statements(digests.values()) + statements
        now_us, expiries_us, records_by_digest = self._select_rows(connection, statements)
        self._clock_offset_us = now_us - monotonic_ns() // 1000
        records = {key: records_by_digest.get(digest) for key, digest in digests.items()}
        results, writes = apply_commands(self._backend, batch, records, now_us)
        if needs_lock:
            statements = self._build_write_statements(writes, digests, expiries_us)
            connection.execute_sql(statements + b"COMMIT")
        self._backend.record_latency(monotonic() - start_seconds)
        for pending, result in zip(batch, results):
            pending.set_result(result)
        if trigger := self._expiry_scheduler.find_trigger(writes):
            self._evict_expired(connection, trigger)

    def _try_compare_and_swap(
        self,
        connection: PostgresConnection,
        batch: Sequence[PendingCommand],
        digests: dict[bytes, bytes],
    ) -> bool:
        """Try to execute `batch` in one round trip, from the cached row and an estimated time.

        The database checks that the row is unchanged and that the estimate is recent.
        """
        now_us = monotonic_ns() // 1000 + self._clock_offset_us
        swap = self._row_cache.prepare_swap(batch, now_us)
        if swap is None:
            return False
        [pending], [digest] = batch, digests.values()
        max_clock_error_us = 1000 + int((self._backend.round_trip_seconds or 0) * US_PER_SECOND)
        literals = map(format_bytea_literal, (swap.new_record, digest, swap.old_record))
        update = _COMPARE_AND_SWAP % (*literals, swap.expiry_us, NOW_US, now_us, max_clock_error_us)
        try:
            result = connection.execute_sql(self._build_lock_statements([digest]) + update)
        except UndefinedTableError:
            return False
        if not result.command_tuples:
            self._row_cache.record_conflict()
            return False
        self._row_cache.put(pending.storage_key, swap.new_record, swap.expiry_us)
        pending.set_result(swap.result)
        return True

    def _build_lock_statements(self, digests: Iterable[bytes]) -> bytes:
        lock_ids = sorted({int.from_bytes(digest[:7]) for digest in digests})  # avoids deadlocks
        locks = b",".join(b"pg_advisory_xact_lock(%d)" % lock_id for lock_id in lock_ids)
        timeout_ms = self._backend.timeout_seconds * 1000
        return _LOCK_KEYS % (timeout_ms, 2 * timeout_ms, locks)

    def _select_rows(
        self, connection: PostgresConnection, statements: bytes
    ) -> tuple[int, dict[bytes, int], dict[bytes, bytes]]:
        """Return the database's time, and the expiry times and records by digest."""
        try:
            result = connection.execute_sql(statements)
        except UndefinedTableError:
            connection.execute_sql(b"ROLLBACK")
            try:
                connection.execute_sql(_CREATE_TABLE)
            except StoreUnavailable as error:
                raise type(error)(f"cannot create the table ttlimit_records: {error}") from None
            result = connection.execute_sql(statements)
        now_us, expiries_us, records = 0, {}, {}
        for time_us, hex_digest, expiry_us, hex_record in read_rows(result):
            if digest := bytes.fromhex(hex_digest):
                expiries_us[digest], records[digest] = int(expiry_us), bytes.fromhex(hex_record)
            else:
                now_us = int(time_us)
        return now_us, expiries_us, records

    def _build_write_statements(
        self,
        writes: dict[bytes, RowWrite],
        digests: dict[bytes, bytes],
        expiries_us: dict[bytes, int],
    ) -> bytes:
        rows, deleted_digests = [], []
        for key, write in writes.items():
            digest = digests[key]
            if write.record:
                expiry_us = write.compute_expiry_us(expiries_us.get(digest))
                self._row_cache.put(key, write.record, expiry_us)
                identity = _format_bytea_list((digest, key, write.clock_id))
                rows.append(
                    b"(%b,%d,%b)" % (identity, expiry_us, format_bytea_literal(write.record))
                )
            else:
                deleted_digests.append(digest)
        statements = _UPSERT_ROWS % b",".join(rows) if rows else b""
        if deleted_digests:
            statements += _DELETE_ROWS % _format_bytea_list(deleted_digests)
        return statements

    def _evict_expired(self, connection: PostgresConnection, trigger: RowWrite) -> None:
        """Runs after the commit, so that it holds no key's lock and cannot deadlock."""
        clock_id, deleted_count = format_bytea_literal(trigger.clock_id), 0
        try:
            statements = _DELETE_EXPIRED % (clock_id, trigger.now_us, EVICTION_BATCH_SIZE)
            deleted_count = connection.execute_sql(statements).command_tuples or 0
        except InsufficientPrivilegeError as error:  # logged, since the commands have succeeded
            if not self._has_logged_eviction_error:
                self._has_logged_eviction_error = True
                log_warning("cannot delete expired rows from %s (%s)", self._backend, error)
        self._expiry_scheduler.record_eviction(trigger, deleted_count)
