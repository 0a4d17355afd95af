import asyncio
import os
import pwd
import re
import resource
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support import internals
from tests.support.backend_helpers import FORK, stop_inside_transaction
from tests.support.helpers import count_allowed, run_in_forked_process
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, ManualClock, StoreUnavailable


@pytest.fixture
def path(tmp_path):
    return tmp_path / "limits.connection"


def execute_sql(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


@contextmanager
def hold_write_lock(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def test_equivalent_paths_open_one_private_file_in_wal_mode(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    stores = [path, f"sqlite:///{path}", " SQLite:///limits.connection "]
    limiters = [CounterLimiter("2/h", store=store, name="a") for store in stores]
    assert [limiter.try_acquire() for limiter in limiters] == [True, True, False]
    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3
    assert execute_sql(path, "PRAGMA journal_mode") == [("wal",)]


def test_concurrent_processes_can_create_the_file(tmp_path):
    barrier, results = FORK.Barrier(8), FORK.SimpleQueue()

    def run_worker():
        for round_index in range(10):
            barrier.wait(20)
            try:
                results.put(
                    count_allowed(
                        CounterLimiter("9/h", store=tmp_path / str(round_index), name="a"), 3
                    )
                )
            except StoreUnavailable as error:
                results.put(error)

    workers = [FORK.Process(target=run_worker) for _ in range(8)]
    for worker in workers:
        worker.start()
    assert sum(results.get() for _ in range(80)) == 90
    for worker in workers:
        worker.join()


def test_connection_is_closed_before_fork(path):
    limiter = CounterLimiter("9/h", store=path, name="a")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limiter.try_acquire).result()
        files_in_child = run_in_forked_process(lambda: list(path.parent.iterdir()))
    assert files_in_child == [path]  # closing the connection deletes the WAL


def write_newer_format(path):
    CounterLimiter(1, store=path, name="a")
    internals.close_sqlite_connection(path)
    execute_sql(path, "PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("write_file", "expected_message"),
    [
        (lambda path: path.write_text("my notes\n" * 99), "not a database"),
        (lambda path: path.write_text("\n"), "not a ttlimit file"),
        (lambda path: execute_sql(path, "CREATE TABLE users (id)"), "not a ttlimit file"),
        (write_newer_format, "newer format 3"),
    ],
)
def test_foreign_or_newer_file_is_rejected_and_unchanged(path, write_file, expected_message):
    write_file(path)
    original_bytes = path.read_bytes()
    with pytest.raises(StoreUnavailable, match=expected_message):
        CounterLimiter(1, store=path, name="a", on_store_error="local").try_acquire()
    assert path.read_bytes() == original_bytes and list(path.parent.iterdir()) == [path]


def test_missing_directory_error_names_the_path(tmp_path):
    with pytest.raises(StoreUnavailable, match=r"missing.*No such file"):
        CounterLimiter(1, store=tmp_path / "missing" / "limits.connection", name="a")


def test_expired_rows_of_any_name_are_evicted_only_by_their_own_clock(path, clock, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: round(clock() * 1e9))
    old, new = (CounterLimiter("1/s", store=path, name=name) for name in ("old", "new"))
    early = CounterLimiter("1/h", store=path, name="early", clock=ManualClock(0))
    late = CounterLimiter("1/h", store=path, name="late", clock=ManualClock(4e9))
    assert all(old.try_acquire(str(key)) for key in range(1000))
    assert early.try_acquire() and late.try_acquire() and not old.peek("0")
    clock.advance(5)
    assert all(new.try_acquire(key) for key in "abcde")
    assert execute_sql(path, "SELECT count(*) FROM records") == [(7,)] and not early.try_acquire()


def test_lock_timeout_opens_the_circuit_breaker(path, monkeypatch):
    limiter = CounterLimiter("5/h", store=path, name="a")
    local = CounterLimiter("5/h", store=path, name="a", on_store_error="local")
    with hold_write_lock(path):
        with pytest.raises(StoreUnavailable, match="locked"):
            limiter.try_acquire()
        with monkeypatch.context() as patch:
            internals.replace_sqlite_transaction(patch, path, pytest.fail)
            with pytest.raises(StoreUnavailable, match="locked"):
                limiter.try_acquire()
            assert count_allowed(local, 9) == 5
    wait_until(local.try_acquire)
    assert count_allowed(limiter, 9) == 4


def test_locked_file_does_not_block_the_event_loop(path):
    limiter = CounterLimiter("5/h", store=path, name="a")

    async def main():
        with hold_write_lock(path):
            call = asyncio.create_task(limiter.try_acquire_async())
            for _ in range(10):
                await asyncio.sleep(0)
            assert not call.done()
        return await call

    assert asyncio.run(main())


def test_full_disk_raises_and_loses_no_count(path):
    limiter = CounterLimiter("1000000/h", store=path, name="a")

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard_limit))
        allowed_count = 0
        with pytest.raises(StoreUnavailable):
            while True:
                allowed_count += limiter.try_acquire()
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
        return allowed_count + limiter.try_acquire()

    allowed_count = run_in_forked_process(fill_disk)
    assert 1 < allowed_count == 1_000_000 - limiter.peek().remaining
    assert execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.fixture
def statements(monkeypatch):
    """The SQL of every statement that a cursor executes."""
    executed, connect = [], sqlite3.connect

    class Cursor(sqlite3.Cursor):
        def execute(self, sql, *values):
            executed.append(sql)
            return super().execute(sql, *values)

    class Connection(sqlite3.Connection):
        def cursor(self):
            return super().cursor(Cursor)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Connection))
    return executed


def test_queued_commands_share_a_transaction(path, statements):
    limiter = CounterLimiter("60/h", store=path, name="a")

    async def main():
        with internals.get_sqlite_lock(path):  # simulates a running batch
            calls = [asyncio.create_task(limiter.try_acquire_async()) for _ in range(100)]
            await asyncio.sleep(0)
        return await asyncio.gather(*calls)

    assert asyncio.run(main()) == [True] * 60 + [False] * 40
    assert 1 <= sum(sql.startswith("BEGIN") for sql in statements) <= 2


def test_statements_have_no_numbered_placeholder(path, statements, clock):
    """Python 3.12.1 mistakes one for a named placeholder, and warns."""
    limiter = CounterLimiter("5/h", store=path, name="a", clock=clock)
    assert count_allowed(limiter, 2) == 2
    limiter.reset()
    assert {sql.split()[0] for sql in statements} >= {"SELECT", "INSERT", "UPDATE", "DELETE"}
    assert [sql for sql in statements if re.search(r"\?\d", sql)] == []


def test_unsupported_sqlite_version_error_names_the_minimum(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    with pytest.raises(StoreUnavailable, match=r"older than 3\.24"):
        CounterLimiter(1, store=path, name="a")
    assert not path.exists()


def test_wal_is_truncated_after_a_read_transaction_ends(path):
    limiter, wal = (
        CounterLimiter("1000000/h", store=path, name="a"),
        path.with_suffix(".connection-wal"),
    )
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM records").fetchall()
        allowed_count = count_allowed(limiter, 3000)
        assert wal.stat().st_size > 10_000_000
    allowed_count += count_allowed(limiter, 10)
    assert wal.stat().st_size <= 8_000_000
    assert limiter.peek().remaining == 1_000_000 - allowed_count


@pytest.mark.parametrize("pattern", ["limits.connection", "limits.connection*"])
def test_processes_share_one_quota_after_the_file_is_deleted(path, pattern, monkeypatch):
    internals.check_sqlite_file_on_every_call(monkeypatch)
    limiter = CounterLimiter("30/h", store=path, name="a")
    barrier, results = FORK.Barrier(5), FORK.Queue()

    def run_worker():
        limiter.try_acquire()
        barrier.wait(20)
        barrier.wait(20)
        results.put(count_allowed(limiter, 20))

    workers = [FORK.Process(target=run_worker, daemon=True) for _ in range(4)]
    for worker in workers:
        worker.start()
    barrier.wait(20)
    for file in list(path.parent.glob(pattern)):
        file.unlink()
    barrier.wait(20)
    assert sum(results.get(timeout=20) for _ in workers) == 30
    for worker in workers:
        worker.join()
    assert not limiter.try_acquire() and execute_sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_vacuumed_copy_keeps_its_counts_and_returns_to_wal_mode(path):
    count_allowed(CounterLimiter("5/h", store=path, name="a"), 2)
    copy = path.with_name("copy.connection")
    execute_sql(path, f"VACUUM INTO '{copy}'")
    assert execute_sql(copy, "PRAGMA journal_mode") == [("delete",)]
    assert count_allowed(CounterLimiter("5/h", store=copy, name="a"), 9) == 3
    assert execute_sql(copy, "PRAGMA journal_mode") == [("wal",)]


def test_out_of_range_expiry_time_is_reported_as_corrupt(path):
    limiter = CounterLimiter("9/h", store=path, name="a")
    limiter.try_acquire("k")
    ((record,),) = execute_sql(path, "SELECT record FROM records")
    offset = internals.RECORD_HEADER_SIZE + 8  # the expiry time of the only state
    corrupt_record = bytearray(record)
    corrupt_record[offset : offset + 8] = (2**63 - 1).to_bytes(8, "little")
    execute_sql(path, f"UPDATE records SET record = x'{corrupt_record.hex()}'")
    with pytest.raises(StoreUnavailable, match="ttlimit:counter:a:k"):
        limiter.try_acquire("k")


def test_lock_timeout_error_names_a_stopped_process_as_the_cause(path):
    limiter = CounterLimiter("5/h", store=path, name="a")
    other_limiter = CounterLimiter("5/h", store=path, name="b")
    with stop_inside_transaction(limiter.try_acquire) as process:
        with pytest.raises(StoreUnavailable, match=r"locked.*stopped inside a transaction"):
            other_limiter.try_acquire()
        os.kill(process.pid, signal.SIGCONT)
        assert other_limiter.acquire(timeout=30)


@pytest.mark.parametrize("home", [None, "relative"])
def test_default_store_requires_an_absolute_home_directory(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # KeyError, as for an unknown user id
    with pytest.raises(StoreUnavailable, match=r"HOME=.*TTLIMIT_STORE"):
        CounterLimiter(1, name="a")
    assert list(tmp_path.iterdir()) == []


def test_unwritable_home_directory_error_names_the_store_variable(tmp_path, monkeypatch):
    (tmp_path / ".local").touch()  # unlike a permission bit, this also stops root
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StoreUnavailable, match=r"limits\.db.*TTLIMIT_STORE"):
        CounterLimiter(1, name="a")
