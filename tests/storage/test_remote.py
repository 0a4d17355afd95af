"""The contract of the remote stores: SQLite, Redis and PostgreSQL."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager

import psycopg
import pytest
import redis

from tests.support import internals
from tests.support.helpers import count_allowed, run_in_forked_process
from tests.support.servers import query_postgres
from ttlimit import CounterLimiter, ManualClock, RollingLimiter, StoreUnavailable


@pytest.fixture
def options(shared_store, name):
    return {"store": shared_store, "name": name}


@pytest.fixture
def cache_clock(monkeypatch):
    """The clock by which cached rejections expire."""
    clock = ManualClock(1)
    internals.set_rejection_cache_clock(monkeypatch, clock)
    return clock


def test_limiters_with_same_class_and_name_share_quota(options):
    first, second = CounterLimiter("3/h", **options), CounterLimiter("3/h", **options)
    assert (count_allowed(first, 2), count_allowed(second, 9)) == (2, 1)
    assert count_allowed(RollingLimiter("3/h", **options), 9) == 3


def test_changed_limit_keeps_usage(options):
    count_allowed(RollingLimiter("5/h", **options), 4)
    assert count_allowed(RollingLimiter("3/h", **options), 9) == 0
    assert count_allowed(RollingLimiter("6/h", **options), 9) == 2


def test_same_name_limiter_with_other_periods_keeps_usage_separate(options):
    hourly, daily = CounterLimiter("2/h", **options), CounterLimiter("9/d", calls="9/h", **options)
    assert count_allowed(hourly, 2) == 2 and count_allowed(daily, 20) == 9
    assert count_allowed(hourly, 2) == 0


def test_names_and_keys_never_collide(shared_store, name):
    pairs = [("a", "b:c"), ("a:b", "c"), ("a:b:c", None), ("a%3Ab", "c"), ("a:", None), ("a", "")]
    for suffix, key in pairs:
        assert CounterLimiter("1/h", store=shared_store, name=name + suffix).try_acquire(key)


def test_rejection_is_cached_for_100_ms(options, cache_clock):
    limiter = CounterLimiter("1/h", **options)
    limiter.try_acquire()
    retry_after = limiter.decide().retry_after
    run_in_forked_process(limiter.reset)
    cache_clock.advance(0.09)
    assert limiter.decide().retry_after == pytest.approx(retry_after - 0.09, abs=1e-5)
    assert limiter.peek()
    cache_clock.advance(0.011)
    assert limiter.try_acquire()


def test_cached_rejection_ignores_other_costs_and_expires_at_retry_after(options, cache_clock):
    limiter = CounterLimiter("2/h", **options)
    assert not limiter.try_acquire(cost=3) and limiter.try_acquire()
    while limiter.pause(0.05, "a") or limiter.try_acquire("a", 0):
        pass  # retry if the pause expired between the two calls
    run_in_forked_process(lambda: limiter.reset("a"))
    cache_clock.advance(0.051)
    assert limiter.try_acquire("a", 0)


def test_local_reset_or_refund_invalidates_cached_rejection(options, cache_clock):
    limiter, same_quota_limiter = CounterLimiter("1/h", **options), CounterLimiter("1/h", **options)
    with same_quota_limiter.limit() as permit:
        assert not limiter.try_acquire()
        permit.cost = 0
    assert count_allowed(limiter, 2) == 1
    same_quota_limiter.reset()
    assert limiter.try_acquire()


@contextmanager
def stall_writes(url):
    """Block every write to the store at `url`."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
        return
    if url.startswith("postgres"):
        with psycopg.connect(url) as connection:
            connection.execute("LOCK TABLE ttlimit_records")
            yield
        return
    with redis.Redis.from_url(url) as client:
        client.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
        try:
            yield
        finally:
            client.execute_command("CLIENT", "UNPAUSE")


async def is_nonblocking(url, call):
    """Return True if the event loop keeps running while `call` waits for the store."""
    with stall_writes(url):
        task = asyncio.ensure_future(call)
        for _ in range(20):
            await asyncio.sleep(0)
        was_waiting = not task.done()
    await task
    return was_waiting


@pytest.mark.parametrize("style", ["limiter", "limit()", "decorator", "throttle"])
def test_task_waiting_for_store_does_not_block_loop(options, style, monkeypatch):
    internals.set_max_retry_seconds(monkeypatch, 0)
    limiter = CounterLimiter("5/h", **options)
    limiter.try_acquire()

    async def call():
        if style == "decorator":
            await limiter(asyncio.sleep)(0)
        elif style == "throttle":
            await anext(limiter.throttle("a"))
        else:
            async with limiter if style == "limiter" else limiter.limit():
                pass

    assert asyncio.run(is_nonblocking(options["store"], call()))
    assert limiter.peek().remaining == 3


def test_async_settlement_does_not_block_loop(options):
    limiter = CounterLimiter("5/h", **options)

    async def main():
        permit = await limiter.limit().__aenter__()
        permit.cost = 3
        return await is_nonblocking(options["store"], permit.__aexit__(None, None, None))

    assert asyncio.run(main()) and limiter.peek().remaining == 2


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/limits.db"
    return request.getfixturevalue("postgres_server").create_schema()


def rewrite_records(url, transform):
    """Replace the record of a database that has only one."""
    if url.startswith("postgres"):
        [(record,)] = query_postgres(url, "SELECT record FROM ttlimit_records")
        query_postgres(url, "UPDATE ttlimit_records SET record = %s", [transform(record)])
        return
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db, db:
        [(record,)] = db.execute("SELECT record FROM records")
        db.execute("UPDATE records SET record = ?", [transform(record)])


CORRUPTIONS = {
    "empty": lambda record: b"",
    "truncated header": lambda record: record[:9],
    "truncated state": lambda record: record[:-1],
    "too long": lambda record: record + b"\0",
    "text": lambda record: b"unrelated content",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_record_is_named_isolated_from_batch_and_resettable(database, corruption):
    limiter = RollingLimiter("5/h", store=database, name="api")
    limiter.try_acquire("bad")
    rewrite_records(database, CORRUPTIONS[corruption])

    async def main():
        calls = map(limiter.try_acquire_async, ["a", "bad", "b"])
        return await asyncio.gather(*calls, return_exceptions=True)

    before, error, after = asyncio.run(main())
    assert before is after is True and isinstance(error, StoreUnavailable)
    assert "ttlimit:rolling:api:bad" in str(error) and "reset" in str(error)
    limiter.reset("bad")
    assert count_allowed(limiter, 9, "bad") == 5


def test_record_of_newer_format_is_rejected_and_kept(database):
    limiter = RollingLimiter("5/h", store=database, name="api")
    limiter.try_acquire()
    rewrite_records(database, lambda record: b"\4" + record[1:])
    for call in (limiter.try_acquire, limiter.reset, limiter.peek):
        with pytest.raises(StoreUnavailable, match="upgrade"):
            call()
