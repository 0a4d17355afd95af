"""Guards on Django REST framework (DRF): accuracy and overhead against its throttle, and slots."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from threading import Barrier
from uuid import uuid4
from wsgiref.util import setup_testing_defaults

import pytest

from tests.support.helpers import ROOT, fetch
from tests.support.servers import RedisServer, find_free_port, run_server, wait_until

from .drf_apps import (
    DRF_THROTTLE,
    EXPORT_LIMIT,
    REQUEST_LIMIT,
    ROLLING_GUARD,
    WORKER_PIDS_KEY,
    create_item_app,
)
from .harness import TTLIMIT_NAME, measure_seconds
from .report import Table, format_ratio
from .web_apps import GUARD, UNLIMITED

WORKER_COUNT, BURST_SIZE = 2, 200
WINDOW_REQUEST_COUNT, TIMED_REQUEST_COUNT = 100, 20
EXPORT_COUNT, CHUNK_COUNT = 20, 10
RETRY_INTERVAL_SECONDS = 0.01
SLOT_TIMEOUT_SECONDS = 20
"""Less than the default `lease_timeout`, so that a leaked slot fails before its lease expires."""


@contextmanager
def run_gunicorn(directory, thread_count):
    """Yield the port of a server with its own Redis, once every worker has loaded the app."""
    pytest.importorskip("gunicorn")
    with RedisServer(directory) as redis:
        port = find_free_port()
        options = f"--workers {WORKER_COUNT} --threads {thread_count} --bind 127.0.0.1:{port}"
        options += " --graceful-timeout 1 --log-level error --no-control-socket"
        app = f"benchmarks.drf_apps:create_worker_app({redis.url!r})"
        with run_server([sys.executable, "-m", "gunicorn", *options.split(), app], port, cwd=ROOT):
            wait_until(lambda: redis.client.scard(WORKER_PIDS_KEY) == WORKER_COUNT)
            yield port


def run_in_parallel(functions):
    """Start all `functions` together, each on its own thread, and return their results."""
    barrier = Barrier(len(functions))

    def run_function(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as executor:
        return list(executor.map(run_function, functions))


def count_admitted_requests(port, competitor):
    """Send `BURST_SIZE` parallel requests as a new user, and return the number of 200s."""
    send_request = partial(fetch, port, f"/{competitor}", **{"X-User": uuid4().hex})
    statuses = Counter(response.status for response in run_in_parallel([send_request] * BURST_SIZE))
    assert statuses.keys() <= {200, 429}
    return statuses[200]


def format_range(counts):
    return f"{min(counts)}" if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


@pytest.mark.parametrize(
    ("case", "thread_count"),
    [("1 thread per worker", 1), ("8 threads per worker", 8)],
    ids=["sync", "gthread"],
)
def test_admitted_count_in_burst(report, select_size, tmp_path, case, thread_count):
    admitted_counts = {GUARD: [], DRF_THROTTLE: []}
    with run_gunicorn(tmp_path, thread_count) as port:
        for _ in range(select_size(10, 1)):
            for competitor, counts in admitted_counts.items():
                counts.append(count_admitted_requests(port, competitor))
    assert set(admitted_counts[GUARD]) == {REQUEST_LIMIT}
    assert min(admitted_counts[DRF_THROTTLE]) >= REQUEST_LIMIT
    for competitor, column in [(GUARD, TTLIMIT_NAME), (DRF_THROTTLE, f"`{DRF_THROTTLE}`")]:
        report.add_cell(Table.DRF_ADMITTED, case, format_range(admitted_counts[competitor]), column)


def send_user_requests(app, path, user_id, request_count):
    """Return the status line of each response."""
    statuses, environ = [], {"PATH_INFO": path, "HTTP_X_USER": user_id}
    setup_testing_defaults(environ)
    for _ in range(request_count):
        list(app(dict(environ), lambda status, headers: statuses.append(status)))
    return statuses


@pytest.mark.parametrize("store_name", ["Redis", "Memory"])
def test_request_overhead(request, run_interleaved, report, store_name):
    store = request.getfixturevalue("redis_server").url if store_name == "Redis" else "memory://"
    # The timed requests find `WINDOW_REQUEST_COUNT` requests in the window on average.
    untimed_count = WINDOW_REQUEST_COUNT - TIMED_REQUEST_COUNT // 2
    limit = untimed_count + TIMED_REQUEST_COUNT

    def make_candidate(name):
        app = create_item_app(name, f"{limit}/day", store)

        def prepare_sampler():
            send_requests = partial(send_user_requests, app, f"/{name}", uuid4().hex)
            statuses = send_requests(untimed_count)

            def sample():
                seconds = measure_seconds(
                    lambda: statuses.extend(send_requests(TIMED_REQUEST_COUNT))
                )
                assert statuses == ["200 OK"] * limit
                assert send_requests(1)[0][:3] == ("200" if name == UNLIMITED else "429")
                return seconds / TIMED_REQUEST_COUNT

            return sample

        return prepare_sampler

    names = GUARD, ROLLING_GUARD, DRF_THROTTLE, UNLIMITED
    durations = run_interleaved({name: make_candidate(name) for name in names}, round_count=75)
    overheads = {name: seconds - durations[UNLIMITED] for name, seconds in durations.items()}
    for name, column in [(GUARD, "Guard"), (ROLLING_GUARD, "Guard with `RollingLimiter`")]:
        result = format_ratio(overheads[name], overheads[DRF_THROTTLE])
        report.add_cell(Table.DRF_OVERHEAD, store_name, result, column)


@contextmanager
def request_export(port, query=""):
    """Yield the unread response, and disconnect on exit."""
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", f"/export?{query}", headers={"X-User": "exporter"})
        with connection.getresponse() as response:
            assert response.status in (200, 429)
            yield response
    finally:
        connection.close()


@contextmanager
def start_export(port, query=""):
    """Retry each 429, and yield the first admitted response."""
    deadline = time.monotonic() + SLOT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with request_export(port, query) as response:
            if response.status == 200:
                yield response
                return
        time.sleep(RETRY_INTERVAL_SECONDS)
    raise AssertionError(f"no export slot was free within {SLOT_TIMEOUT_SECONDS} s")


def download_export(port):
    """Read a whole export. Return the number of exports in progress at its start."""
    with start_export(port, f"chunk_count={CHUNK_COUNT}") as response:
        lines = response.read().splitlines()
    assert len(lines) == CHUNK_COUNT
    return int(lines[0])


def abort_export(port):
    """Disconnect from an endless export. Return the number of exports in progress at its start."""
    with start_export(port) as response:
        return int(response.readline())


def test_streamed_exports_with_disconnects(report, select_size, tmp_path):
    active_counts = []
    # Either worker can serve every client at once, so that only the guard limits the exports.
    with run_gunicorn(tmp_path, thread_count=EXPORT_COUNT) as port:
        clients = [partial(download_export, port), partial(abort_export, port)]
        for _ in range(select_size(5, 1)):
            active_counts += run_in_parallel(clients * (EXPORT_COUNT // 2))
        with ExitStack() as stack:
            probes = [stack.enter_context(start_export(port)) for _ in range(EXPORT_LIMIT)]
            with request_export(port) as response:
                assert response.status == 429
    assert max(active_counts) <= EXPORT_LIMIT
    case = "Half of the clients disconnect"
    report.add_cell(Table.DRF_EXPORTS, case, f"{max(active_counts)}", "Peak in progress")
    report.add_cell(Table.DRF_EXPORTS, case, f"{len(probes)} of {EXPORT_LIMIT}", "Slots released")
