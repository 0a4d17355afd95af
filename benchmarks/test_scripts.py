"""`all_of` in one process, and the `pipe` command."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.helpers import count_max_per_window
from ttlimit import RollingLimiter, all_of

from .harness import TTLIMIT_NAME, compile_loop, measure_per_call
from .report import Table, format_duration

MB = 10**6


@pytest.mark.parametrize("store", ["memory", "SQLite"])
def test_crawl_with_per_host_and_total_limits(report, select_size, runner, tmp_path, store):
    url = "memory://" if store == "memory" else tmp_path / "limits.db"
    per_host = RollingLimiter("5/s", store=url, name="host")
    total = RollingLimiter("20/s", store=url, name="total")
    interleaved_count = select_size(120, 25)
    hosts = [f"host{index % 12}" for index in range(interleaved_count)]
    hosts += ["last"] * select_size(15, 1)

    @all_of(per_host.limit(key=lambda host: host), total)
    async def fetch(host):
        return time.monotonic()

    async def crawl():
        return await asyncio.gather(*map(fetch, hosts))

    call_times = runner.run(crawl())
    max_per_host = max(
        count_max_per_window(
            [call_time for call_time, call_host in zip(call_times, hosts) if call_host == host]
        )
        for host in set(hosts)
    )
    # Measure from the first call to the call `period_count` full periods later.
    period_count = (interleaved_count - 1) // 20
    utilization_percent = (
        100 * period_count / (sorted(call_times)[20 * period_count] - min(call_times))
    )
    max_total = count_max_per_window(call_times)
    result = (
        f"peak {max_per_host}/s and {max_total}/s; {utilization_percent:.1f}% of the overall rate"
    )
    report.add_cell(Table.SCRIPTS, f"A crawl at 5/s per host and 20/s overall, {store}", result)


@pytest.mark.parametrize(
    "arguments",
    ["a.limit(key), b", "a.limit(key), b.limit()", "a, b"],
    ids=["mixed", "limits", "bare"],
)
def test_all_of_against_nested_blocks(report, select_size, run_interleaved, arguments):
    calls = [("host", 1)] * select_size(5000, 5)

    def make_candidate(source_line):
        def prepare_sampler():
            limiters = {name: RollingLimiter("1000000/d") for name in "ab"}
            loop = compile_loop(source_line, limiters | {"all_of": all_of})
            return lambda: measure_per_call(loop, calls)

        return prepare_sampler

    candidates = {
        TTLIMIT_NAME: make_candidate(f"with all_of({arguments}): pass"),
        "nested": make_candidate(f"with {arguments}: pass"),
    }
    durations = run_interleaved(candidates, select_size(21, 1))
    all_of_seconds, nested_seconds = durations[TTLIMIT_NAME], durations["nested"]
    result = f"{all_of_seconds / nested_seconds:.2f}× the time ({format_duration(all_of_seconds)})"
    report.add_cell(Table.SCRIPTS, f"`with all_of({arguments})`, against nested blocks", result)


def run_pipe_command(rate, byte_count):
    """Pipe zeros through the command. Return each read's (time, total bytes), and peak memory."""
    command = [sys.executable, "-m", "ttlimit", "pipe", rate]
    with (
        subprocess.Popen(["cat", "/dev/zero"], stdout=subprocess.PIPE) as source,
        subprocess.Popen(command, 0, stdin=source.stdout, stdout=subprocess.PIPE) as pipe,
    ):
        progress, received_bytes = [], 0
        while received_bytes < byte_count:
            chunk = pipe.stdout.read(MB)
            assert chunk, f"EOF after {received_bytes} of byte_count={byte_count} bytes"
            received_bytes += len(chunk)
            progress.append((time.perf_counter(), received_bytes))
        status = Path(f"/proc/{pipe.pid}/status").read_text()
        pipe.terminate()
        source.terminate()
    return progress, 1024 * int(status.split("VmHWM:")[1].split()[0])


def compute_throughput(progress):
    (start, start_bytes), (end, end_bytes) = progress[0], progress[-1]
    return (end_bytes - start_bytes) / (end - start)


@pytest.mark.parametrize("rate", ["10/s", "100GB/s"])
def test_pipe_throughput_without_newlines(report, select_size, rate):
    progress, peak_memory_bytes = run_pipe_command(rate, select_size(2000 * MB, 5 * MB))
    throughput = compute_throughput(progress)
    result = f"{throughput / MB:,.0f} MB/s in {peak_memory_bytes / MB:.0f} MB of memory"
    report.add_cell(Table.SCRIPTS, f"`pipe {rate}`, 2 GB with no newline", result)


@pytest.mark.parametrize(
    ("rate_text", "rate"), [("10kB/s", 10**4), ("1MB/s", MB), ("100MB/s", 100 * MB)]
)
def test_pipe_byte_rate_accuracy(report, select_size, rate_text, rate):
    progress, _ = run_pipe_command(rate_text, select_size(5, 0.3) * rate)
    steady_state_start = progress[0][0] + select_size(1, 0)
    steady_state_progress = [sample for sample in progress if sample[0] >= steady_state_start]
    error_percent = 100 * (compute_throughput(steady_state_progress) / rate - 1)
    report.add_cell(
        Table.SCRIPTS, f"`pipe {rate_text}`, after the first second", f"{error_percent:+.2f}% error"
    )
