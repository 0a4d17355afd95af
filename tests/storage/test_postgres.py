"""The PostgreSQL store on a real server: the table, URL options and outages."""

import asyncio
import os
import signal
import time
import traceback

import pytest

from tests.support import internals
from tests.support.backend_helpers import FORK, stop_inside_transaction
from tests.support.helpers import (
    ROOT,
    call_ignoring_store_error,
    count_allowed,
    run_concurrently,
    run_in_forked_process,
    run_in_thread,
    run_python,
)
from tests.support.servers import PostgresServer, find_free_port, query_postgres, wait_until
from ttlimit import CounterLimiter, ManualClock, RollingLimiter, StoreUnavailable

LONG_TIMEOUT_OPTION = "connect_timeout=30"


@pytest.fixture
def url(postgres_server):
    return postgres_server.create_schema()


@pytest.fixture(scope="module")
def dedicated_server():
    """A server that a test may stall, kill or reconfigure."""
    with PostgresServer() as server:
        yield server


def retry_until_available(function):
    return wait_until(lambda: call_ignoring_store_error(function))[0]


def run_in_processes(function, process_count=4):
    barrier, results = FORK.Barrier(process_count), FORK.Queue()

    def run_child():
        barrier.wait(30)
        try:
            results.put(function())
        except StoreUnavailable as error:
            results.put(error)

    workers = [FORK.Process(target=run_child, daemon=True) for _ in range(process_count)]
    for worker in workers:
        worker.start()
    return_values = [results.get(timeout=60) for _ in workers]
    for worker in workers:
        worker.join()
    return return_values


def count_rows(url):
    return query_postgres(url, "SELECT count(*) FROM ttlimit_records")[0][0]


def test_restart_between_calls_fails_no_call_and_loses_no_count(dedicated_server):
    limiter = CounterLimiter("5/h", store=dedicated_server.create_schema(), name="a")
    assert count_allowed(limiter, 2) == 2
    dedicated_server.query("CHECKPOINT")
    dedicated_server.kill()
    dedicated_server.start()
    assert count_allowed(limiter, 9) == 3


def test_outage_raises_or_counts_locally_and_waiters_retry(dedicated_server, caplog):
    options = {"store": dedicated_server.create_schema(), "name": "a"}
    limiter = CounterLimiter("5/h", **options)
    local = CounterLimiter("5/h", **options, on_store_error="local")
    assert limiter.try_acquire()
    dedicated_server.query("CHECKPOINT")
    dedicated_server.kill()
    try:
        with pytest.raises(
            StoreUnavailable, match=f"PostgreSQL at 127.0.0.1:{dedicated_server.port}"
        ):
            limiter.try_acquire()
        assert count_allowed(local, 9) == 5 and caplog.text.count("in this process alone") == 1
        waiter = run_in_thread(limiter.acquire)
        wait_until(lambda: "waiting up to" in caplog.text)
    finally:
        dedicated_server.start()
    assert waiter.result(30).remaining == 3
    assert count_allowed(local, 9) == 3


def test_stalled_server_times_out_and_charges_nothing(dedicated_server):
    limiter = CounterLimiter("5/h", store=dedicated_server.create_schema(), name="a")
    assert limiter.try_acquire()
    with dedicated_server.suspend():
        with pytest.raises(StoreUnavailable, match="no reply within 1 s"):
            limiter.try_acquire()
        with pytest.raises(StoreUnavailable, match="no reply within 1 s"):
            asyncio.run(limiter.try_acquire_async())
    assert retry_until_available(limiter.peek).remaining == 4


def test_command_with_a_lost_commit_reply_is_charged_once(url, monkeypatch):
    limiter = CounterLimiter("5/h", store=url, name="a")
    assert limiter.try_acquire()
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="was lost"):
        internals.drop_postgres_write_replies(patch, "the reply was lost")
        limiter.try_acquire()
    assert retry_until_available(limiter.peek).remaining == 3


def assert_store_unavailable(limiter):
    with pytest.raises(StoreUnavailable):
        limiter.try_acquire()


def test_killed_lock_holder_releases_the_lock_and_charges_nothing(url):
    limiter = CounterLimiter("5/h", store=f"{url}&{LONG_TIMEOUT_OPTION}", name="a")
    assert limiter.try_acquire()
    with stop_inside_transaction(lambda: assert_store_unavailable(limiter)) as process:
        assert limiter.try_acquire("another key") and limiter.peek().remaining == 4
        process.kill()
        assert count_allowed(limiter, 9) == 4


def test_stopped_lock_holder_is_disconnected_and_admits_nothing(url):
    limiter = CounterLimiter("5/h", store=url, name="a")
    assert limiter.try_acquire()
    with stop_inside_transaction(lambda: assert_store_unavailable(limiter)) as process:
        assert limiter.acquire(cost=4).remaining == 0
        os.kill(process.pid, signal.SIGCONT)
        process.join(30)
        assert process.exitcode == 0
    assert limiter.peek().remaining == 0


@pytest.mark.parametrize("isolation", ["read%5C%20committed", "serializable"])
def test_concurrent_processes_can_create_the_table(url, isolation):
    url += f"%20-cdefault_transaction_isolation%3D{isolation}&{LONG_TIMEOUT_OPTION}"
    limiter = CounterLimiter("9/h", store=url, name="a")
    assert sum(run_in_processes(lambda: count_allowed(limiter, 3), process_count=8)) == 9


def test_dropped_table_is_recreated(url):
    limiter = CounterLimiter("5/h", store=url, name="a")
    assert limiter.try_acquire()
    query_postgres(url, "DROP TABLE ttlimit_records")
    assert limiter.peek().remaining == 5 and count_allowed(limiter, 9) == 5


@pytest.fixture
def role(url, name):
    """A role with only USAGE on the schema."""
    role, schema = f"role_{name}", url.rpartition("%3D")[2]
    query_postgres(url, f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {role}")
    return role


def test_role_without_create_privilege_works_with_the_documented_table(url, role):
    limiter = CounterLimiter("5/h", store=url.replace("ttlimit@", f"{role}@"), name="a")
    with pytest.raises(StoreUnavailable, match=r"cannot create the table.*CREATE on its schema"):
        limiter.acquire()
    sql = (ROOT / "docs" / "stores.md").read_text("utf-8").split("```sql")[1].split("```")[0]
    query_postgres(url, sql.replace("TO app", f"TO {role}"))
    assert count_allowed(limiter, 9) == 5
    limiter.reset()
    assert count_rows(url) == 0


def test_role_without_delete_privilege_logs_one_warning(url, role, clock, caplog):
    CounterLimiter(1, store=url, name="a").peek()
    query_postgres(url, f"GRANT SELECT, INSERT, UPDATE ON ttlimit_records TO {role}")
    limiter = CounterLimiter(1, store=url.replace("ttlimit@", f"{role}@"), name="a", clock=clock)
    for _ in range(3):
        assert limiter.try_acquire()
        clock.advance(5)
    assert caplog.text.count("cannot delete expired rows") == 1


def test_expired_rows_of_any_name_are_evicted_only_by_their_own_clock(url):
    old, new = (CounterLimiter("1/h", store=url, name=name) for name in ("old", "new"))
    early = CounterLimiter("1/h", store=url, name="early", clock=ManualClock(0))
    late = CounterLimiter("1/h", store=url, name="late", clock=ManualClock(4e9))
    assert all(old.try_acquire(str(key)) for key in range(20))
    assert early.try_acquire() and late.try_acquire() and count_rows(url) == 22
    backdate_sql = "UPDATE ttlimit_records SET expires = expires - 86400e6 WHERE clock = ''"
    query_postgres(url, backdate_sql)
    assert new.try_acquire()
    assert count_rows(url) == 3 and not early.try_acquire() and not late.try_acquire()


def test_time_comes_from_the_database_clock(url, monkeypatch):
    limiter = RollingLimiter("1/h", store=url, name="a")
    assert limiter.try_acquire()
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    monkeypatch.setattr(time, "time_ns", lambda: int(tomorrow * 1e9))
    assert 3000 < limiter.peek().retry_after < 3600


def test_counts_are_exact_behind_a_pooler_in_transaction_mode(dedicated_server):
    with dedicated_server.run_pgbouncer() as pooled:
        limiter = CounterLimiter("50/h", store=f"{pooled}?{LONG_TIMEOUT_OPTION}", name="a")

        def call_from_threads():
            return sum(
                run_concurrently(
                    lambda index: count_allowed(limiter, 10, "ab"[index % 2]), threads=4
                )
            )

        assert sum(run_in_processes(call_from_threads)) == 100
        assert dedicated_server.query("SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []
        settings = "SELECT current_setting('synchronous_commit'), current_setting('lock_timeout')"
        assert query_postgres(pooled, settings) == [("on", "0")]


def test_names_and_keys_cannot_inject_sql(url):
    texts = ["'", '"', "\\", "\\x00", "a\0b", "a\0c", "%s", "$1", "é", "e\u0301", "\ud800"]
    texts += ["'); DROP TABLE ttlimit_records; --", "".join(map(chr, range(0x20000, 0x21000)))]
    for text in texts:
        limiter = CounterLimiter("1/h", store=url, name=text, clock=ManualClock(0))
        assert count_allowed(limiter, 2, text) == 1
    assert count_rows(url) == len(texts)


def test_forked_child_opens_its_own_connection(url, name):
    limiter = CounterLimiter("9/h", store=f"{url}&application_name={name}", name="a")
    sessions_sql = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"
    assert limiter.try_acquire()
    parent_sessions = query_postgres(url, sessions_sql)
    assert run_in_forked_process(
        lambda: (count_allowed(limiter, 2), len(query_postgres(url, sessions_sql)))
    ) == (2, 2)
    assert count_allowed(limiter, 9) == 6
    wait_until(lambda: query_postgres(url, sessions_sql) == parent_sessions)


def test_unreachable_host_is_skipped(url):
    two_host_url = url.replace("@", f"@127.0.0.1:{find_free_port()},").replace(
        "postgresql:", "Postgres:"
    )
    assert count_allowed(CounterLimiter("2/h", store=two_host_url, name="a"), 3) == 2


@pytest.mark.parametrize(
    ("url_suffix", "expected_message"),
    [
        ("hunter2@127.0.0.1:1/db?colour=red", "colour"),
        ("hunter2@127.0.0.1:1/db?sslmode=maybe", "sslmode"),
        ("hunter2@127.0.0.1:1/db?connect_timeout=0.5", "connect_timeout"),
        ("hunter2@127.0.0.1:1/db?keepalives_idle=soon", "keepalives_idle"),
        ("hunter2@127.0.0.1:1/db?hostaddr=nowhere", "hostaddr"),
        ("hunter2@127.0.0.1:1/db?service=no-such-service", "service"),
        ("hunter2@127.0.0.1/db?port=1,2", "'s port"),
        ("hunter2@127.0.0.1:99999/db", "'s port"),
        ("hunter2@127.0.0.1:x/db", "'s port"),
        ("hunter2@[::1/db", "cannot parse"),
        ("hunter2@127.0.0.1:1/d\0b", "cannot parse"),
        ("hunter2%zz@127.0.0.1:1/db", "percent-encode"),
        ("hunter2/x@127.0.0.1:1/db", "percent-encode"),
        ("x@hunter2@127.0.0.1:1/db", "percent-encode"),
        ("1/x?hunter2=x@127.0.0.1:1/db", "percent-encode"),
    ],
)
def test_invalid_url_raises_at_construction_without_the_password(url_suffix, expected_message):
    with pytest.raises(ValueError, match=expected_message) as caught:
        CounterLimiter(1, store=f"postgresql://user:{url_suffix}", name="a")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_wrong_password_is_a_permanent_error_and_is_not_shown(url):
    query_postgres(url, "CREATE ROLE with_password LOGIN SUPERUSER PASSWORD 'a/b@c'")
    valid_limiter, invalid_limiter = (
        CounterLimiter(1, store=url.replace("ttlimit@", f"with_password:{password}@"), name="a")
        for password in ("a%2Fb%40c", "hunter2")
    )
    assert valid_limiter.try_acquire()
    with pytest.raises(StoreUnavailable, match="authentication failed") as caught:
        invalid_limiter.try_acquire()
    assert (
        not internals.is_transient(caught.value)
        and "hunter2" not in f"{caught.value} {invalid_limiter!r}"
    )


@pytest.mark.parametrize(
    ("url_suffix", "expected_message"),
    [("_missing", "does not exist"), ("?sslmode=require", "SSL"), ("?options=-cx%3D1", '"x"')],
)
def test_permanent_connection_error_is_not_retried(postgres_server, url_suffix, expected_message):
    with pytest.raises(StoreUnavailable, match=expected_message) as caught:
        CounterLimiter(1, store=postgres_server.url + url_suffix, name="a").acquire(timeout=5)
    assert not internals.is_transient(caught.value)


def test_missing_driver_error_names_the_extra():
    code = """if True:
        import sys, ttlimit
        sys.modules["psycopg"] = None
        try:
            ttlimit.CounterLimiter(1, store="postgresql://127.0.0.1:1/db", name="a")
        except ImportError as error:
            print(error)"""
    assert "[postgres]" in run_python("-c", code, cwd=ROOT)


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "postgresql+asyncpg"])
def test_sqlalchemy_url_selects_the_same_database(url, scheme):
    assert CounterLimiter("1/h", store=url.replace("postgresql", scheme), name="a").try_acquire()
    assert not CounterLimiter("1/h", store=url, name="a").try_acquire()


def test_required_gss_encryption_is_accepted_and_enforced(url):
    limiter = CounterLimiter(1, store=f"{url}&gssencmode=require", name="a")
    with pytest.raises(StoreUnavailable, match=r"(?i)gss") as caught:
        limiter.try_acquire()
    assert not internals.is_transient(caught.value)


@pytest.mark.parametrize(
    ("variable", "url_suffix", "expected_seconds"),
    [("2", "", 2), ("30", "&connect_timeout=1", 1), ("0", "", 1)],
)
def test_pgconnect_timeout_is_the_default_timeout(
    dedicated_server, monkeypatch, variable, url_suffix, expected_seconds
):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    limiter = CounterLimiter(1, store=dedicated_server.create_schema() + url_suffix, name="a")
    expected_message = f"within {expected_seconds} s"
    with dedicated_server.suspend(), pytest.raises(StoreUnavailable, match=expected_message):
        limiter.try_acquire()


def test_read_only_host_error_names_the_option_that_skips_it(
    postgres_server, dedicated_server, name
):
    role = f"role_{name}"
    for server in postgres_server, dedicated_server:
        server.query(f"CREATE ROLE {role} LOGIN SUPERUSER")
    dedicated_server.query(f"ALTER ROLE {role} SET default_transaction_read_only = on")
    url = postgres_server.create_schema() + f"&{LONG_TIMEOUT_OPTION}"
    url = url.replace("ttlimit@", f"{role}@127.0.0.1:{dedicated_server.port},")
    dedicated_server.query(f"CREATE SCHEMA {url.partition('%3D')[2].partition('&')[0]}")
    with pytest.raises(StoreUnavailable, match=r"read-only.*target_session_attrs=read-write"):
        CounterLimiter(1, store=url, name="a").try_acquire()
    assert CounterLimiter(1, store=f"{url}&target_session_attrs=read-write", name="a").try_acquire()
