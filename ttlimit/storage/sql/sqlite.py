"""The SQLite backend: one database file in WAL mode, shared by the processes of one machine."""

import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from random import random
from threading import RLock
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from ...core.errors import StoreUnavailable, TransientStoreError, format_value
from ...runtime.fork import ProcessLocal, register_fork_hooks
from ...runtime.locks import synchronized
from ..remote.backend import Backend, CommandResult, PendingCommand
from ..remote.batcher import CommandBatcher, Connection
from ..remote.codec import FORMAT
from ..remote.scan import PAGE_SIZE, ScanFilter, ScanPage
from .batch import EVICTION_BATCH_SIZE, ExpiryScheduler, apply_commands, is_read_only
from .row_cache import RowCache

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

APPLICATION_ID = 0x74746C6D  # "ttlm"
MIN_SQLITE_VERSION = (3, 24)  # for upserts
FILE_CHECK_INTERVAL_SECONDS = 0.25
"""How often to check that the path still refers to the open file."""
# On free-threaded Python only the thread that cached a statement frees it. Until then the
# connection stays open, and a forked child would inherit its lock state.
STATEMENT_CACHE_SIZE = 0 if "t" in getattr(sys, "abiflags", "") else 16

_CREATE_SCHEMA = (
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE,
        clock BLOB NOT NULL, expires INTEGER NOT NULL, record BLOB NOT NULL
    )""",
    "CREATE INDEX by_expiry ON records (clock, expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
# Each record is migrated on its next write. A format 1 process checks the version only when it
# opens the file, so the table is renamed to keep it from misreading a migrated record.
_MIGRATE_FORMAT_1 = ("ALTER TABLE quotas RENAME TO records",)
_SELECT_FILE_IDENTITY = """SELECT *, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
_SELECT_ROW = "SELECT expires, record FROM records WHERE key = ?"
_SELECT_RANGE = f"""SELECT key, CAST(record AS BLOB) FROM records
    WHERE key BETWEEN ? AND ? ORDER BY key LIMIT {PAGE_SIZE}"""
_COMPARE_AND_SWAP = "UPDATE records SET record = ? WHERE key = ? AND record = ? AND expires = ?"
_DELETE_ROW = "DELETE FROM records WHERE key = ?"
_UPSERT_ROW = """INSERT INTO records (key, clock, expires, record) VALUES (?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE
    SET clock = excluded.clock, expires = excluded.expires, record = excluded.record"""
_DELETE_EXPIRED = f"""DELETE FROM records WHERE id IN
    (SELECT id FROM records WHERE clock = ? AND expires < ? LIMIT {EVICTION_BATCH_SIZE})"""
_MISSING_ROW = None, None

_backends_by_path: "WeakValueDictionary[str, SQLiteBackend]" = WeakValueDictionary()
_backends_locked_for_fork: "list[SQLiteBackend]" = []
_backends_lock = RLock()


class SQLiteBackend(Backend, Connection):
    creates_directory = False
    error_hint = ""
    """Appended to the message of a permanent error."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self.lock = RLock()
        self._cursor: sqlite3.Cursor | None = None
        self._expiry_scheduler = ExpiryScheduler()
        self._row_cache = RowCache(self, self._expiry_scheduler)
        self._batcher = ProcessLocal(lambda: CommandBatcher(self, lambda: self))

    def __str__(self) -> str:
        return repr(self._path)

    def __reduce__(self) -> tuple[object, ...]:
        return get_sqlite_backend, (self._path,)

    @synchronized
    def validate(self) -> None:
        try:
            self._get_cursor()
        except (sqlite3.Error, OSError) as error:
            if not _is_busy_error(error):
                raise StoreUnavailable(self.format_error(f"{error}{self.error_hint}")) from None

    def send(self, pending: PendingCommand) -> None:
        self._batcher.get().send(pending)

    def send_from_thread(self, pending: PendingCommand) -> None:
        self._batcher.get().send_from_thread(pending)

    @synchronized
    def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            if sys.version_info >= (3, 12) and self._process_id != os.getpid():
                # The WAL that an inherited connection would checkpoint may be stale.
                cursor.connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            cursor.connection.close()

    __del__ = close

    def _get_cursor(self) -> sqlite3.Cursor:
        """Requires `lock`. Reopens the file if it was replaced, or after a fork that ran no hook.

        An inherited connection must be closed first: SQLite shares lock state among a process's
        connections, so a new one would assume that it holds the parent's file locks.
        """
        if self._cursor and (
            self._process_id != os.getpid()
            or (time.monotonic() > self._next_file_check_seconds and self._is_file_replaced())
        ):
            self.close()
        return self._cursor or self._open()

    def _is_file_replaced(self) -> bool:
        self._next_file_check_seconds: float = time.monotonic() + FILE_CHECK_INTERVAL_SECONDS
        try:
            return not os.path.samestat(self._file_status, os.stat(self._path))
        except FileNotFoundError:
            return True

    def _open(self) -> sqlite3.Cursor:
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise sqlite3.NotSupportedError(f"SQLite {sqlite3.sqlite_version} is older than 3.24")
        if self.creates_directory:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        # O_EXCL, because closing a descriptor of an existing file releases this process's locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._file_status: os.stat_result = os.stat(self._path)
        self._process_id: int = os.getpid()
        self._next_file_check_seconds = time.monotonic() + FILE_CHECK_INTERVAL_SECONDS
        connection = sqlite3.connect(
            self._path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=STATEMENT_CACHE_SIZE,
        )
        try:
            if self._read_format_version(connection) < FORMAT:
                self._migrate_schema(connection)
            for pragma in (
                "journal_mode = WAL",
                "synchronous = NORMAL",
                "wal_autocheckpoint = 1900",  # infrequent, because a checkpoint calls fsync
                "journal_size_limit = 8000000",  # truncates the WAL after a long read transaction
                "wal_checkpoint(PASSIVE)",  # for processes that write once and exec, like `run`
            ):
                connection.execute(f"PRAGMA {pragma}").fetchone()
        except BaseException:
            connection.close()
            raise
        self._cursor = connection.cursor()
        return self._cursor

    def _read_format_version(self, connection: sqlite3.Connection) -> int:
        """Return the file's format version, or 0 if the file is empty."""
        application_id, version, table_count = connection.execute(_SELECT_FILE_IDENTITY).fetchone()
        is_foreign = application_id != APPLICATION_ID and (application_id or version or table_count)
        if is_foreign or self._file_status.st_size == 1:  # SQLite treats a 1-byte file as empty
            raise sqlite3.DatabaseError("it is not a ttlimit file, so choose another path")
        if version > FORMAT:
            raise sqlite3.DatabaseError(f"it has the newer format {version}, so upgrade ttlimit")
        return int(version)

    def _migrate_schema(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN EXCLUSIVE")
            version = self._read_format_version(connection)  # another process may have migrated
            if version == 0:
                # Other processes may still hold the WAL index of a deleted database open.
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._path}-shm")
            for statement in {0: _CREATE_SCHEMA, 1: _MIGRATE_FORMAT_1}.get(version, ()):
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT}")

    def execute_batch(self, batch: Sequence[PendingCommand]) -> None:
        results = self._retry_while_busy(self._run_transaction, batch)
        self.round_trip_seconds = 0.0
        for pending, result in zip(batch, results):
            pending.set_result(result)

    def _retry_while_busy(self, function: Callable[[*Arguments], T], *args: *Arguments) -> T:
        start_seconds = time.monotonic()
        while True:
            try:
                return function(*args)
            except (sqlite3.Error, OSError) as error:
                if not _is_busy_error(error):
                    raise StoreUnavailable(f"{error}{self.error_hint}") from None
                if time.monotonic() - start_seconds > self.timeout_seconds:
                    raise TransientStoreError(
                        f"{error} after {self.timeout_seconds:g} s: another process holds the "
                        "file's write lock; if it is stopped inside a transaction (Ctrl-Z, a "
                        "debugger), resume or terminate it"
                    ) from None
                # SQLite's busy handler backs off to 100 ms, which starves the longest waiters.
                time.sleep(0.0005 + 0.0025 * random())

    @synchronized
    def _run_transaction(self, batch: Sequence[PendingCommand]) -> list[CommandResult]:
        cursor = self._get_cursor()
        execute = cursor.execute
        if swap := self._row_cache.prepare_swap(batch, time.time_ns() // 1000):
            key = batch[0].storage_key
            execute(_COMPARE_AND_SWAP, (swap.new_record, key, swap.old_record, swap.expiry_us))
            if cursor.rowcount:
                self._row_cache.put(key, swap.new_record, swap.expiry_us)
                return [swap.result]
            self._row_cache.record_conflict()
        with cursor.connection:  # commits, or rolls back
            if not is_read_only(batch):
                execute("BEGIN IMMEDIATE")
            expiries_us, records = {}, {}
            for pending in batch:
                if (key := pending.storage_key) not in records:
                    row = execute(_SELECT_ROW, (key,)).fetchone() or _MISSING_ROW
                    expiries_us[key], records[key] = row
            results, writes = apply_commands(self, batch, records, time.time_ns() // 1000)
            for key, write in writes.items():
                expiry_us = write.compute_expiry_us(expiries_us[key])
                if not write.record:
                    execute(_DELETE_ROW, (key,))
                    continue
                if expiry_us == expiries_us[key]:  # leaves the expiry index unchanged
                    execute(_COMPARE_AND_SWAP, (write.record, key, records[key], expiry_us))
                else:
                    execute(_UPSERT_ROW, (key, write.clock_id, expiry_us, write.record))
                self._row_cache.put(key, write.record, expiry_us)
            if trigger := self._expiry_scheduler.find_trigger(writes):
                execute(_DELETE_EXPIRED, (trigger.clock_id, trigger.now_us))
                self._expiry_scheduler.record_eviction(trigger, cursor.rowcount)
            return results

    def get_records(self, storage_keys: Sequence[bytes]) -> Iterator[ScanPage]:
        return (self._read_page(key, key) for key in storage_keys)

    def scan(self, scan_filter: ScanFilter) -> Iterator[ScanPage]:
        for prefix in scan_filter.list_prefixes():
            min_key, max_key = prefix, prefix + b"\xff"  # 0xFF never occurs in UTF-8
            while (page := self._read_page(min_key, max_key)).records:
                yield page.apply_filter(scan_filter)
                min_key = max(page.records) + b"\0"

    def _read_page(self, min_key: bytes, max_key: bytes) -> ScanPage:
        try:
            return self._retry_while_busy(self._select_range, min_key, max_key)
        except StoreUnavailable as error:
            raise StoreUnavailable(self.format_error(error)) from None

    @synchronized
    def _select_range(self, min_key: bytes, max_key: bytes) -> ScanPage:
        rows = self._get_cursor().execute(_SELECT_RANGE, (min_key, max_key)).fetchall()
        return ScanPage(time.time_ns() // 1000, dict(rows))


def parse_sqlite_url(url: str) -> str:
    """Return the path in a `sqlite:///` URL."""
    path = url[len("sqlite:///") :]
    option_name, equals_sign, _ = path.partition("?")[2].partition("=")
    if equals_sign:
        raise ValueError(
            f"the SQLite store does not support the URL option {format_value(option_name)}: "
            "remove it, or pass a pathlib.Path if it is part of the file name"
        )
    return path


def get_sqlite_backend(path: str) -> SQLiteBackend:
    """Return this process's only backend for the file at `path`."""
    if not path or path == ":memory:" or "\0" in path:
        raise ValueError(
            f"store has no file name (path={path!r}): use 'sqlite:///limits.db' or 'memory://'"
        )
    path = os.path.realpath(os.path.expanduser(path))
    with _backends_lock:  # registers it for the fork hooks before it can open a connection
        return _backends_by_path.get(path) or _backends_by_path.setdefault(
            path, SQLiteBackend(path)
        )


def _is_busy_error(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    if code == sqlite3.SQLITE_IOERR_DELETE_NOENT:  # another process removed a stale WAL first
        return True
    return code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _lock_and_close_backends() -> None:
    """SQLite does not support carrying an open connection across a fork."""
    _backends_lock.acquire()
    for backend in list(_backends_by_path.values()):
        backend.lock.acquire()
        _backends_locked_for_fork.append(backend)
        backend.close()


def _unlock_backends() -> None:
    while _backends_locked_for_fork:
        _backends_locked_for_fork.pop().lock.release()
    _backends_lock.release()


register_fork_hooks(
    before=_lock_and_close_backends,
    after_in_parent=_unlock_backends,
    after_in_child=_unlock_backends,
)
