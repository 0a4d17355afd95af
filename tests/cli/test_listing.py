"""`list`, and how `status`, `reset` and `pause` find a quota in the store."""

import json
import os
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from hashlib import sha256
from subprocess import PIPE

import pytest
from redis.crc import key_slot

from tests.support.helpers import LIMITER_CLASSES
from tests.support.internals import (
    CLI_COMMANDS_MODULE,
    LISTING_MODULE,
    PAGE_SIZE,
    encode_format_1_record,
    hash_key,
    normalize_ip_address,
    run_cli_main,
)
from tests.support.servers import RedisServer, query_postgres, run_redis_cluster
from ttlimit import CounterLimiter, ManualClock, PacedLimiter, RollingLimiter, TTLLimiter

SECONDS_PER_HOUR = 3600


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def url(request, tmp_path, monkeypatch):
    """The URL of an empty store of each type, which is also set as the default store."""
    url = f"sqlite:///{tmp_path}/limits.db"
    if request.param == "redis":
        url = request.getfixturevalue("server").url
    elif request.param == "postgres":
        url = request.getfixturevalue("postgres_server").create_schema()
    monkeypatch.setenv("TTLIMIT_STORE", url)
    return url


@pytest.fixture
def write_record(url, request):
    """A function that writes arbitrary bytes under a storage key."""
    CounterLimiter("1/h", name="creates the table").peek()

    def write_record(storage_key, record):
        row = storage_key, b"", 2**62, record
        if url.startswith("redis"):
            request.getfixturevalue("server").client.set(storage_key, record)
        elif url.startswith("postgres"):
            insert = "INSERT INTO ttlimit_records VALUES (%s, %s, %s, %s, %s)"
            query_postgres(url, insert, (sha256(storage_key).digest(), *row))
        else:
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection, connection:
                connection.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?)", row)

    return write_record


@pytest.fixture
def run_ttlimit(capsys):
    def run(arguments, *extra_arguments):
        assert run_cli_main([*arguments.split(), *extra_arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def list_quotas(run_ttlimit):
    return lambda *extra_arguments: [
        json.loads(line) for line in run_ttlimit("list --json", *extra_arguments).splitlines()
    ]


def get_sorted_keys(rows):
    return sorted(row["key"] for row in rows)


def exhaust_keys(name, *keys, limiter_class=CounterLimiter, **options):
    limiter = limiter_class("1/3650d", name=name, **options)
    assert all(limiter.try_acquire(key) for key in keys)
    return limiter


def test_empty_store_has_nothing_to_list_or_reset(url, run_ttlimit):
    assert run_ttlimit("list") == ""
    assert run_ttlimit("reset --name a").startswith("nothing to remove")
    assert run_ttlimit("status 5/h --name a").startswith("5 of 5 left")


def test_list_shows_usage_and_reset_time_for_each_algorithm(url, list_quotas):
    limiter_classes = {
        "counter": CounterLimiter,
        "paced": PacedLimiter,
        "rolling": RollingLimiter,
        "ttl": TTLLimiter,
    }
    limiters = {
        algorithm: limiter_class("9/3650d", name="a")
        for algorithm, limiter_class in limiter_classes.items()
    }
    assert all(limiter.try_acquire("k", 3) for limiter in limiters.values())
    rows = list_quotas()
    assert sorted(row["algorithm"] for row in rows) == list(limiter_classes)
    for row in rows:
        assert (row["name"], row["key"], row["used"], row["problem"]) == ("a", "k", 3, None)
        reset_after = limiters[row["algorithm"]].peek("k").reset_after
        assert row["reset_after"] == pytest.approx(reset_after, abs=60)


def test_list_omits_expired_usage(url, list_quotas):
    clock = ManualClock(time.time() - 1.5 * SECONDS_PER_HOUR)
    rolling = RollingLimiter("9/h", name="rolling", clock=clock)
    assert rolling.try_acquire("ended") and rolling.try_acquire("part", 5)
    assert PacedLimiter("9/9h", name="paced", clock=clock).try_acquire("part", 4)
    clock.advance(0.75 * SECONDS_PER_HOUR)
    assert rolling.try_acquire("part", 2)
    used_counts = {(row["name"], row["key"]): row["used"] for row in list_quotas()}
    assert used_counts == {("rolling", "part"): 2, ("paced", "part"): 3}


def test_paused_key_without_usage_is_listed(url, list_quotas, run_ttlimit):
    RollingLimiter("9/h", name="a").pause(SECONDS_PER_HOUR)
    (row,) = list_quotas()
    assert (row["key"], row["used"]) == (None, 0)
    assert row["reset_after"] == row["paused_for"] == pytest.approx(SECONDS_PER_HOUR, abs=60)
    assert run_ttlimit("list").startswith("'a' rolling: 0 used, paused for 3")


def test_list_reads_format_1(write_record, list_quotas):
    now_us, hour_us = time.time_ns() // 1000, SECONDS_PER_HOUR * 10**6
    for algorithm in ("counter", "rolling", "paced"):
        record = encode_format_1_record(algorithm, now_us, 2 * hour_us, now_us + hour_us, 7)
        write_record(f"ttlimit:{algorithm}:old".encode(), record)
    rows = list_quotas()
    used_counts = {row["algorithm"]: row["used"] for row in rows}
    assert used_counts == {"counter": 7, "rolling": 7, "paced": None}
    assert [row["reset_after"] for row in rows] == pytest.approx([SECONDS_PER_HOUR] * 3, abs=60)


def test_list_returns_each_key_once_across_pages(url, list_quotas):
    all_keys = sorted(map(str, range(2 * PAGE_SIZE + 1)))
    exhaust_keys("a", *all_keys)
    assert get_sorted_keys(list_quotas()) == get_sorted_keys(list_quotas("--name", "a")) == all_keys


def test_list_top_prints_highest_usage_first(write_record, list_quotas):
    limiter = CounterLimiter("9/3650d", name="a")
    assert all(limiter.try_acquire(str(cost), cost) for cost in (3, 9, 1, 7))
    exhaust_keys("b", "k")
    write_record(b"ttlimit:counter:a:bad", b"junk")
    assert [row["used"] for row in list_quotas("--top", "2")] == [9, 7]
    assert [row["used"] for row in list_quotas("--top", "99")] == [9, 7, 3, 1, 1, None]
    assert get_sorted_keys(list_quotas("--top", "1", "--name", "b")) == ["k"]


def test_list_top_does_not_hold_every_record_in_memory(list_quotas):
    key_count, key_length = 16 * PAGE_SIZE, 4000
    exhaust_keys("a", *(str(index).zfill(key_length) for index in range(key_count)))
    tracemalloc.start()
    try:
        assert len(list_quotas("--top", "3")) == 3
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < key_count * key_length / 2


def test_name_and_key_filters_match_exactly(url, list_quotas):
    names = ["a", "ab", "a:b", "a%3Ab", "*", "[a]", "%", "_", "'", "{a}", "\\"]
    for name in names:
        exhaust_keys(name, name, "other")
    for name in names:
        assert get_sorted_keys(list_quotas("--name", name)) == sorted([name, "other"])
        assert [row["name"] for row in list_quotas("--key", name)] == [name]
    exhaust_keys("a", "rolls", limiter_class=RollingLimiter)
    assert get_sorted_keys(list_quotas("--algorithm", "rolling")) == ["rolls"]


def test_output_contains_no_control_characters(url, run_ttlimit, list_quotas):
    text = "\x1b[2J\x9b\x07\x7f\r\n\x00\u202e\udc80é"
    exhaust_keys(text, text)
    assert [(row["name"], row["key"]) for row in list_quotas()] == [(text, text)]
    for output in (
        run_ttlimit("list"),
        run_ttlimit("list --json"),
        run_ttlimit("pause 1h --algorithm counter --name", text, "--key", text),
        run_ttlimit("reset --all-names --key", text),
    ):
        assert "[2J" in output and output.removesuffix("\n").isprintable()


def test_key_is_escaped_if_stdout_cannot_encode_it():
    exhaust_keys("a", "é")
    command = [sys.executable, "-m", "ttlimit", "list"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output.startswith(rb"'a' counter '\xe9': 1 used, free in ")


def test_corrupt_record_is_listed_and_does_not_stop_scan(write_record, run_ttlimit, list_quotas):
    write_record(b"ttlimit:counter:a:bad", b"junk")
    write_record(b"ttlimit:counter:a:new", b"\x04")
    write_record(b"ttlimit:\xff", b"junk")
    exhaust_keys("a", "good")
    problems = {row["key"]: row["problem"] for row in list_quotas()}
    expected = {"bad": "damaged", "new": "newer format", "ttlimit:\\xff": "damaged", "good": None}
    assert problems == expected
    assert run_ttlimit("reset --all-names --key bad") == "removed 'a' counter 'bad': damaged\n"
    assert len(run_ttlimit("list").splitlines()) == 3


def test_redis_key_of_wrong_type_is_listed_as_damaged_and_can_be_reset(server, run_ttlimit):
    server.client.rpush("ttlimit:counter:a", "x")
    server.client.set("unrelated key", "x")
    assert run_ttlimit(f"list --store {server.url}") == "'a' counter: damaged\n"
    assert run_ttlimit(f"reset --name a --store {server.url}").startswith("removed")
    assert server.client.keys() == [b"unrelated key"]


def test_stalled_list_blocks_no_call_and_exits_0_on_broken_pipe(url):
    limiter = exhaust_keys("a", *(f"{index:01000}" for index in range(2 * PAGE_SIZE)))
    command = [sys.executable, "-m", "ttlimit", "list"]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline().startswith(b"'a' counter '0")
        assert limiter.try_acquire("new") and process.poll() is None
        process.stdout.close()
        assert process.wait(20) == 0 and process.stderr.read() == b""


def test_status_detects_algorithm_and_reports_ambiguity(url, run_ttlimit, capsys):
    exhaust_keys("a", "k")
    assert run_ttlimit("status 1/3650d --name a --key k").startswith("0 of 1 left")
    exhaust_keys("a", "k", limiter_class=PacedLimiter)
    with pytest.raises(SystemExit, match="2"):
        run_ttlimit("status 1/3650d --name a --key k")
    assert "'a' counter 'k', 'a' paced 'k'" in capsys.readouterr().err
    assert run_ttlimit("status 1/3650d --name a --key k --algorithm paced").startswith(
        "0 of 1 left"
    )


def test_reset_removes_and_prints_only_matching_quotas(url, run_ttlimit, list_quotas):
    def reset_quotas(options):
        return sorted(
            line.partition(":")[0] for line in run_ttlimit(f"reset {options}").splitlines()
        )

    exhaust_keys("a", None, "k", "other")
    exhaust_keys("a", "k", limiter_class=TTLLimiter)
    exhaust_keys("a", "k", limiter_class=PacedLimiter)
    exhaust_keys("b", "k")
    assert reset_quotas("--name a") == ["removed 'a' counter"]
    assert reset_quotas("--name a --key k --algorithm paced") == ["removed 'a' paced 'k'"]
    expected_lines = ["removed 'a' counter 'k'", "removed 'a' ttl 'k'", "removed 'b' counter 'k'"]
    assert reset_quotas("--key k --all-names") == expected_lines
    assert reset_quotas("--key k --all-names") == ["nothing to remove"]
    assert get_sorted_keys(list_quotas()) == ["other"]


def test_reset_all_keys_clears_one_name_across_pages(url, run_ttlimit, list_quotas):
    exhaust_keys("a", None, *map(str, range(2 * PAGE_SIZE)))
    exhaust_keys("a", "k", limiter_class=PacedLimiter)
    exhaust_keys("ab", "k")
    assert run_ttlimit("reset --name a --all-keys --algorithm paced").count("removed") == 1
    assert run_ttlimit("reset --name a --all-keys").count("removed") == 2 * PAGE_SIZE + 1
    assert [row["name"] for row in list_quotas()] == ["ab"]


def test_reset_without_name_lists_matches_and_removes_nothing(run_ttlimit, list_quotas, capsys):
    exhaust_keys("billing", "k", "other")
    exhaust_keys("login", "k")
    with pytest.raises(SystemExit, match="2"):
        run_ttlimit("reset --key k")
    output, error_output = capsys.readouterr()
    assert sorted(line.partition(":")[0] for line in output.splitlines()) == [
        "would remove 'billing' counter 'k'",
        "would remove 'login' counter 'k'",
    ]
    assert "--all-names" in error_output and len(list_quotas()) == 3


def test_pause_applies_to_idle_and_used_quotas_of_name(url, run_ttlimit):
    assert CounterLimiter("5/h", name="a").try_acquire("k")
    expected = "paused 'a' key 'k' for 3600.0 s under every algorithm (in use: counter)\n"
    assert run_ttlimit("pause 1h --name a --key k") == expected
    for limiter_class in LIMITER_CLASSES:
        limiter = limiter_class("5/h", name="a")
        assert limiter.peek("k").reason == "pause" and limiter.peek("other") and limiter.peek()
    assert "next call in 3" in run_ttlimit("status 5/h --name a --key k")
    run_ttlimit("reset --name a --key k")
    assert run_ttlimit("list") == ""


def test_pause_reports_quota_that_is_not_in_use(url, run_ttlimit, caplog):
    expected = "paused 'a' without a key, not its keys, for 3600.0 s "
    expected += "under every algorithm (not in use now)\n"
    assert run_ttlimit("pause 1h --name a") == expected and not caplog.records
    assert "next call in 3" in run_ttlimit("status 5/h --name a")


def test_pause_with_algorithm_leaves_other_algorithms(run_ttlimit, list_quotas):
    assert "under paced" in run_ttlimit("pause 1h --name a --algorithm paced")
    assert [row["algorithm"] for row in list_quotas()] == ["paced"]


@pytest.mark.parametrize(
    "format_duration",
    [
        lambda end: "5400",
        lambda end: "1h30m",
        lambda end: str(end.timestamp()),
        datetime.isoformat,
        format_datetime,
    ],
)
def test_pause_accepts_durations_and_times(format_duration, run_ttlimit):
    run_ttlimit("pause --name a", format_duration(datetime.now(UTC) + timedelta(seconds=5400)))
    assert RollingLimiter("5/h", name="a").peek().retry_after == pytest.approx(5400, abs=60)


def test_pause_reports_past_time_and_longer_existing_pause(run_ttlimit):
    assert run_ttlimit("pause 2020-01-01T00:00Z --name a").startswith("nothing to pause")
    run_ttlimit("pause 1h --name a")
    assert " for 3" in run_ttlimit("pause 1s --name a")


KEY_VARIANT_CASES = pytest.mark.parametrize(
    ("key_option", "stored_key"),
    [
        ("2001:db8::1", normalize_ip_address("2001:db8::2")),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("an API key", hash_key("an API key")),
    ],
)


@KEY_VARIANT_CASES
def test_pause_applies_to_web_client_without_record(key_option, stored_key, run_ttlimit):
    assert repr(stored_key) in run_ttlimit("pause 1h --name /login --key", key_option)
    assert CounterLimiter("5/h", name="/login").peek(stored_key).reason == "pause"


@KEY_VARIANT_CASES
def test_pause_writes_only_key_variant_in_use(key_option, stored_key, run_ttlimit, list_quotas):
    exhaust_keys("/login", stored_key)
    run_ttlimit("pause 1h --name /login --key", key_option)
    assert {row["key"] for row in list_quotas() if row["paused_for"]} == {stored_key}


@KEY_VARIANT_CASES
def test_web_client_is_found_and_reset_by_address_or_api_key(
    key_option, stored_key, run_ttlimit, list_quotas
):
    exhaust_keys("/login", stored_key, "", "192.0.2.2")
    assert get_sorted_keys(list_quotas("--key", key_option)) == [stored_key]
    assert run_ttlimit("status 1/3650d --name /login --key", key_option).startswith("0 of 1 left")
    assert run_ttlimit("reset --all-names --key", key_option).startswith(
        f"removed '/login' counter {stored_key!r}: 1 used"
    )
    assert get_sorted_keys(list_quotas()) == ["", "192.0.2.2"]


def test_list_error_names_required_acl_and_named_reset_needs_no_scan(server, run_ttlimit, capsys):
    rules = "~ttlimit:* +evalsha +eval +get +set +del +time"
    server.client.execute_command(f"ACL SETUSER me on >secret {rules}")
    url = server.url.replace("//", "//me:secret@")
    exhaust_keys("a", None, "k", store=url)
    assert run_ttlimit(f"reset --name a --store {url}").startswith("removed")
    with pytest.raises(SystemExit, match="69"):
        run_ttlimit(f"list --store {url}")
    assert f"'{rules} +scan'" in capsys.readouterr().err
    server.client.execute_command("ACL SETUSER me +scan")
    assert run_ttlimit(f"list --store {url}").startswith("'a' counter 'k'")


def test_list_and_reset_cover_every_cluster_node(tmp_path, run_ttlimit, list_quotas, capsys):
    with run_redis_cluster(tmp_path) as nodes:
        url, all_keys = f"redis+cluster://127.0.0.1:{nodes[0].port}", sorted(map(str, range(20)))
        exhaust_keys("a", *all_keys, store=url)
        assert all(node.client.dbsize() for node in nodes)
        assert get_sorted_keys(list_quotas("--store", url)) == all_keys
        for key in all_keys:
            assert run_ttlimit(f"reset --name a --key {key} --store {url}").startswith("removed")
        assert list_quotas("--store", url) == []
        assert key_slot(b"ttlimit:counter:a") >= 16384 // 3  # so the first node redirects
        with pytest.raises(SystemExit, match="69"):
            run_ttlimit(f"reset --name a --store {nodes[0].url}")
        assert "redis+cluster://" in capsys.readouterr().err


def test_list_finds_master_through_sentinel(server, tmp_path, list_quotas):
    sentinel_config = f"sentinel monitor main 127.0.0.1 {server.port} 1"
    exhaust_keys("a", "k", store=server.url)
    with RedisServer(tmp_path, sentinel_config, sentinel=True) as sentinel:
        assert get_sorted_keys(
            list_quotas("--store", f"redis+sentinel://127.0.0.1:{sentinel.port}/main")
        ) == ["k"]


def test_try_imports_no_unneeded_module():
    command = [sys.executable, "-X", "importtime", "-m", "ttlimit", "try", "1/h", "--name", "a"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert CLI_COMMANDS_MODULE in imports and "cachetools" not in imports
    assert "logging" not in imports and "zoneinfo" not in imports
    assert "ttlimit.web" not in imports and LISTING_MODULE not in imports
