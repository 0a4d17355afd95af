"""Every release reads the records of earlier ones. The files in formats/ never change."""

import json
import multiprocessing
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import redis

from tests.support.helpers import FULL_BURST_OPTIONS, START_SECONDS, count_allowed
from tests.support.internals import list_queue_priorities, rewrite_states, run_cli_main
from tests.support.servers import query_postgres
from ttlimit import (
    ConcurrencyLimiter,
    CounterLimiter,
    ManualClock,
    PacedLimiter,
    RateLimitExceeded,
    RollingLimiter,
    StoreUnavailable,
)

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
DAY = 86_400


def restore_store(version, request, tmp_path):
    """Return a store that contains the records of format `version`."""
    if request.param == "sqlite":
        return Path(shutil.copy(FORMATS_DIRECTORY / f"{version}.sqlite", tmp_path))
    server = request.getfixturevalue(f"{request.param}_server")
    if request.param == "postgres":
        url = server.create_schema()
        query_postgres(url, (FORMATS_DIRECTORY / f"{version}.postgres.sql").read_text())
        return url
    for key, value in json.loads((FORMATS_DIRECTORY / f"{version}.redis.json").read_text()).items():
        server.client.set(key, bytes.fromhex(value), ex=600)
    return server.url


@pytest.fixture(params=["sqlite", "redis"])
def format_1(request, tmp_path):
    """For each limiter class: at START and a second later, calls of cost 1 and 2 on the key None;
    cost 7 on "{é}:%"; and a pause of 90 s on "paused"."""
    return restore_store(1, request, tmp_path)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def format_2(request, tmp_path):
    """The same calls as in format 1, and those that each test describes."""
    return restore_store(2, request, tmp_path)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def format_3(request, tmp_path):
    """The calls that each test describes."""
    return restore_store(3, request, tmp_path)


def build_options(store, version):
    return {"store": store, "name": f"format:{version}", "clock": ManualClock(START_SECONDS + 2)}


def test_format_1_is_readable(format_1, limiter_class):
    check_stored_usage(limiter_class, build_options(format_1, 1))


def test_format_2_is_readable(format_2, limiter_class):
    check_stored_usage(limiter_class, build_options(format_2, 2))


def check_stored_usage(limiter_class, options):
    limiter = limiter_class(
        "7/min", calls="9/h", **options, **{"burst": 7} if limiter_class is PacedLimiter else {}
    )
    delays = {"RollingLimiter": (58, 59), "PacedLimiter": (6.571429, 7.571429)}
    delay_for_five, delay_for_one = delays.get(
        limiter_class.__name__, (58, 59 if "Counter" in limiter_class.__name__ else 58)
    )
    assert limiter.peek(cost=5)[:4] == (False, 7, 4, delay_for_five)
    assert limiter.peek("{é}:%").retry_after == delay_for_one
    assert limiter.peek("paused").retry_after == 89
    calls = limiter_class(
        "9999/d", calls="9/h", **options, **{"burst": 9} if limiter_class is PacedLimiter else {}
    )
    assert calls.peek(cost=0).remaining == 7
    assert limiter.try_acquire(cost=4) and not limiter.try_acquire()


def test_format_2_keeps_compacted_log(format_2):
    """3,000 calls, half a second apart from START - 1,500."""
    options = build_options(format_2, 2)
    limiter = RollingLimiter("5000/h", **options)
    assert limiter.peek("long").remaining == 2000
    for cost, min_delay in [(2001, 2098), (3501, 2848), (5000, 3597.5)]:
        assert min_delay <= limiter.peek("long", cost).retry_after <= min_delay + 0.004 * 3600
    assert limiter.try_acquire("long", 2000) and not limiter.try_acquire("long")


def test_format_2_keeps_sliding_log_of_paced_limiter(format_2):
    """Calls at START and in each of the two seconds before."""
    options = build_options(format_2, 2)
    limiter = PacedLimiter("10/s; 3/h", **options)
    assert limiter.peek("capped").retry_after == 3596
    options["clock"].advance(3596)
    assert limiter.try_acquire("capped") and limiter.peek("capped").retry_after == 1


def test_format_2_keeps_queue_entry_until_expiry(format_2):
    """At START + 2, a call of cost 3, and the abandoned queue entry of a waiter with cost 5."""
    options = build_options(format_2, 2)
    limiter = RollingLimiter("5/min", **options)
    assert limiter.peek("line").remaining == 2
    with pytest.raises(RateLimitExceeded):
        limiter.acquire("line", timeout=0)
    options["clock"].advance(5)
    assert limiter.acquire("line", timeout=0).remaining == 1


def execute_sql(store, sql, values):
    """`sql` is written for SQLite."""
    if isinstance(store, str):
        sql = sql.replace("records", "ttlimit_records").replace("?", "%s")
        return query_postgres(store, sql, values)
    with closing(sqlite3.connect(store)) as db, db:
        return db.execute(sql, values).fetchall()


def read_record(store, key):
    """Its first byte is its format."""
    if str(store).startswith("redis://"):
        with redis.Redis.from_url(store) as client:
            return client.get(key)
    [(record,)] = execute_sql(store, "SELECT record FROM records WHERE key = ?", [key.encode()])
    return record


def write_record(store, key, record):
    if str(store).startswith("redis://"):
        with redis.Redis.from_url(store) as client:
            client.set(key, record, ex=600)
    else:
        execute_sql(store, "UPDATE records SET record = ? WHERE key = ?", [record, key.encode()])


def test_format_1_record_is_migrated_on_first_write(format_1, limiter_class):
    options = build_options(format_1, 1) | ({"burst": 7} if limiter_class is PacedLimiter else {})
    limiter = limiter_class("7/min", calls="9/h", **options)
    key = f"ttlimit:{limiter_class.__name__.removesuffix('Limiter').lower()}:format%3A1"
    before = limiter.peek(cost=5)
    assert read_record(format_1, key)[0] == 1
    limiter.pause(0.5)
    assert read_record(format_1, key)[0] == 2
    assert limiter.peek(cost=5).retry_after == before.retry_after
    options["clock"].advance(0.5)
    assert count_allowed(limiter, 9) == 4


def acquire_remaining(store):
    return count_allowed(RollingLimiter("7/min", **build_options(store, 1)), 3)


def test_concurrent_migration_admits_exactly_remaining_permits(format_1):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert sum(pool.map(acquire_remaining, [format_1] * 4, chunksize=1)) == 4


def test_connection_of_previous_release_cannot_read_migrated_file(tmp_path):
    path = Path(shutil.copy(FORMATS_DIRECTORY / "1.sqlite", tmp_path))
    with closing(sqlite3.connect(path)) as old:
        assert old.execute("SELECT record FROM quotas").fetchall()
        RollingLimiter("7/min", **build_options(path, 1))
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            old.execute("SELECT record FROM quotas")
        assert old.execute("PRAGMA user_version").fetchall() == [(2,)]


def test_format_3_keeps_calendar_windows(format_3, limiter_class):
    """For each limiter class, calls of cost 1 and 2, at START and a second later."""
    options = build_options(format_3, 3) | ({"burst": 7} if limiter_class is PacedLimiter else {})
    rate, calls = "7/min; 20/month from 2027-01-31", "9/day in America/Los_Angeles"
    limiter = limiter_class(rate, calls=calls, **options)
    plain_usage, *calendar_usages = (usage[1:] for usage in limiter.get_usage())
    assert plain_usage[:2] == (3, 4)
    assert calendar_usages == [(3, 17, 15 * DAY - 2), (2, 7, 8 * 3600 - 2)]
    options["clock"].advance(15 * DAY)
    assert limiter.with_rate("3/month").decide().retry_after == DAY - 2
    assert limiter.with_rate("3/month from 2027-01-31").decide(cost=3)


def test_format_3_keeps_clock_offset_and_charge_times(format_3):
    """Calls of cost 1 at START + 30 and START + 60, and then of cost 3 at START."""
    options = build_options(format_3, 3)
    limiter = RollingLimiter("5/day in UTC", **options)
    assert limiter.peek("stepped").retry_after == DAY - 2
    limiter.rate = "5/h"
    assert limiter.peek("stepped").retry_after == 3598


def test_format_3_keeps_leases_until_expiry(format_3):
    """Abandoned leases of 30 s: of cost 1 at START, and of cost 2 a second later."""
    options, used_counts = build_options(format_3, 3), []
    limiter = ConcurrencyLimiter(4, **options)
    with pytest.raises(RateLimitExceeded), limiter.limit(cost=2, timeout=0):
        pass
    with limiter.limit(timeout=0) as permit:
        assert permit.decision.remaining == 0
    for seconds in (27.5, 0.5, 1):
        options["clock"].advance(seconds)
        used_counts.append(limiter.get_usage()[0].used)
    assert used_counts == [3, 2, 0]


def test_format_3_keeps_priority_of_queue_entry(format_3):
    """At START + 2, a call of cost 3, and the abandoned entry of cost 5 and priority 4."""
    assert list_queue_priorities(read_record(format_3, "ttlimit:rolling:format%3A3:queue")) == [4]
    limiter = RollingLimiter("5/month", **build_options(format_3, 3))
    with pytest.raises(RateLimitExceeded):
        limiter.acquire("queue", timeout=0, priority=4)
    assert limiter.acquire("queue", timeout=0, priority=5).remaining == 1


def test_format_3_is_written_only_while_a_record_has_a_calendar_state(format_2, limiter_class):
    options = build_options(format_2, 2)
    key = f"ttlimit:{limiter_class.__name__.removesuffix('Limiter').lower()}:format%3A2:new"
    plain, versions = limiter_class("99/30d", **options | FULL_BURST_OPTIONS[limiter_class]), []
    calendar = plain.with_rate("9/day in UTC")
    for limiter, seconds in [(plain, 0), (calendar, 0), (plain, DAY), (plain, 2 * DAY)]:
        options["clock"].advance(seconds)
        limiter.acquire("new", timeout=0)
        versions.append(read_record(format_2, key)[0])
    assert versions == [2, 3, 3, 2]


def test_record_returns_to_format_2_when_its_last_lease_is_released(format_2):
    limiter = ConcurrencyLimiter(1, **build_options(format_2, 2))
    with limiter:
        limiter.pause(60)
        assert read_record(format_2, "ttlimit:concurrency:format%3A2")[0] == 3
    assert read_record(format_2, "ttlimit:concurrency:format%3A2")[0] == 2


@pytest.mark.parametrize("format_3", ["sqlite"], indirect=True)
def test_sqlite_user_version_stays_2(format_3, tmp_path):
    for path in (format_3, tmp_path / "new.db"):
        assert CounterLimiter("9/month", **build_options(path, 3)).try_acquire()
        assert execute_sql(path, "PRAGMA user_version", []) == [(2,)]


STATE_CORRUPTIONS = {
    "no data": lambda number, data: (number, b""),
    "no lease": lambda number, data: (number, data[:16]),
    "short": lambda number, data: (number, data[:-8]),
    "long": lambda number, data: (number, data + bytes(8)),
    "unknown type": lambda number, data: (number - 20, data),
    "plain type": lambda number, data: (number // -64 * -64 - 2, data),
}


@pytest.mark.parametrize("corruption", STATE_CORRUPTIONS)
@pytest.mark.parametrize("kind", ["rolling", "concurrency"])
def test_corrupt_format_3_state_is_reported_and_can_be_reset(format_3, kind, corruption, capsys):
    options = build_options(format_3, 3)
    if kind == "rolling":
        limiter, key = RollingLimiter("5/month", **options), "queue"
    else:
        limiter, key = ConcurrencyLimiter(4, **options), None
    storage_key = f"ttlimit:{kind}:format%3A3" + (f":{key}" if key else "")
    record = rewrite_states(read_record(format_3, storage_key), STATE_CORRUPTIONS[corruption])
    write_record(format_3, storage_key, record)
    for call in (limiter.peek, limiter.get_usage, lambda key: limiter.limit(key).__enter__()):
        with pytest.raises(StoreUnavailable, match=f"corrupt record at key='{storage_key}'"):
            call(key)
    assert read_record(format_3, storage_key) == record
    url = format_3 if isinstance(format_3, str) else f"sqlite:///{format_3}"
    run_cli_main(["list", "--store", url, "--name", "format:3"])
    assert capsys.readouterr().out.count("damaged") == 1
    limiter.reset(key)
    assert limiter.get_usage(key)[0].used == 0
