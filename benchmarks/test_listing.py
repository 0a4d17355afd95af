"""`ttlimit list` on a large store: its duration, its memory, and concurrent calls' latency."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

from tests.support.servers import RedisServer
from ttlimit import CounterLimiter

from .harness import measure_seconds
from .report import Table, format_duration

# The child reads its own VmHWM, since its `ru_maxrss` includes the parent's memory at the fork.
LIST_COMMAND_SOURCE = """import re, sys
from ttlimit.cli import main
main(["list", "--store", sys.argv[1]])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)"""
KEY_PREFIX = b"ttlimit:counter:a"


def create_limiter_with_record(url):
    limiter = CounterLimiter("1000000/3650d", store=url, name="a")
    assert limiter.try_acquire()
    return limiter


def measure_listing(url, limiter, key_count, directory):
    latencies, start = [], time.perf_counter()
    with open(directory / "list.txt", "w+b") as output:
        command = [sys.executable, "-c", LIST_COMMAND_SOURCE, url]
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE) as process:
            while process.poll() is None:
                latencies.append(measure_seconds(limiter.try_acquire))
                time.sleep(0.01)
            elapsed_seconds = time.perf_counter() - start
            peak_memory_kib = int(process.stderr.read())
        output.seek(0)
        assert sum(b" used, free in " in line for line in output) == key_count + 1
    memory = f"{peak_memory_kib * 1024 / 1e6:.0f} MB"
    duration, max_latency = format_duration(elapsed_seconds), format_duration(max(latencies))
    return f"{duration} in {memory}; maximum concurrent call latency {max_latency}"


def test_listing_sqlite(report, select_size, tmp_path):
    url, key_count = f"sqlite:///{tmp_path}/limits.db", select_size(1_000_000, 99)
    limiter = create_limiter_with_record(url)
    with closing(sqlite3.connect(tmp_path / "limits.db")) as db, db:
        row = db.execute("SELECT clock, expires, record FROM records").fetchone()
        copies = ((b"%b:%07d" % (KEY_PREFIX, number), *row) for number in range(key_count))
        db.executemany("INSERT INTO records VALUES (NULL, ?, ?, ?, ?)", copies)
    result = measure_listing(url, limiter, key_count, tmp_path)
    report.add_cell(Table.STORES, "SQLite: `ttlimit list` of 1,000,000 keys", result)


def test_listing_redis(report, select_size, tmp_path):
    key_count, batch_size = select_size((1_000_000, 10_000), (99, 99))
    with RedisServer(tmp_path) as server:
        limiter = create_limiter_with_record(server.url)
        record = server.client.get(KEY_PREFIX)
        for batch_start in range(0, key_count, batch_size):
            numbers = range(batch_start, batch_start + batch_size)
            server.client.mset({b"%b:%07d" % (KEY_PREFIX, number): record for number in numbers})
        result = measure_listing(server.url, limiter, key_count, tmp_path)
    report.add_cell(Table.STORES, "Redis: `ttlimit list` of 1,000,000 keys", result)
