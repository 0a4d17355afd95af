"""Per-request overhead of rate limiting, and server throughput under load."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from itertools import cycle
from wsgiref.util import setup_testing_defaults

import pytest

from tests.support.helpers import ROOT, fetch
from tests.support.servers import RedisServer, find_free_port, run_server, wait_until
from ttlimit.web import ASGIMiddleware

from .harness import make_candidate_without_setup, measure_seconds
from .report import Table, format_ratio
from .web_apps import (
    GUARD,
    MIDDLEWARE,
    UNLIMITED,
    create_django_app,
    create_fastapi_app,
    create_flask_app,
    make_rules,
)

RATE = "1000000000/day"


def send_asgi_requests(app, runner, request_count, path="/items/1"):
    """Return the last response's status, and whether it has rate limit headers."""
    response_starts = []
    scope = {"type": "http", "method": "GET", "path": path, "root_path": "", "query_string": b""}
    scope |= {"headers": [(b"host", b"test"), (b"accept", b"*/*")], "client": ("192.0.2.1", 1)}

    async def send(message):
        if message["type"] == "http.response.start":
            response_starts.append(message)

    async def main():
        for _ in range(request_count):
            await app(dict(scope), None, send)

    runner.run(main())
    last_start = response_starts[-1]
    return last_start["status"], b"x-ratelimit-limit" in dict(last_start["headers"])


def send_wsgi_requests(app, runner, request_count):
    response_starts, environ = [], {"PATH_INFO": "/items/1", "REMOTE_ADDR": "192.0.2.1"}
    setup_testing_defaults(environ)
    for _ in range(request_count):
        list(app(dict(environ), lambda *start: response_starts.append(start)))
    return int(response_starts[-1][0][:3]), "X-RateLimit-Limit" in dict(response_starts[-1][1])


async def minimal_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


def make_request_candidate(send_requests, request_count):
    """Return a candidate that sends `request_count` requests per sample."""
    return make_candidate_without_setup(
        lambda: measure_seconds(partial(send_requests, request_count)) / request_count
    )


@pytest.mark.parametrize(
    ("framework", "create_app", "send_requests", "integrations", "peer"),
    [
        ("FastAPI", create_fastapi_app, send_asgi_requests, [MIDDLEWARE, GUARD], "slowapi"),
        ("Flask", create_flask_app, send_wsgi_requests, [MIDDLEWARE, GUARD], "Flask-Limiter"),
        ("Django", create_django_app, send_wsgi_requests, [GUARD], "django-ratelimit"),
    ],
    ids=["FastAPI", "Flask", "Django"],
)
def test_request_overhead(
    run_interleaved, report, runner, framework, create_app, send_requests, integrations, peer
):
    def make_candidate(name):
        send = partial(send_requests, create_app(name, RATE, "memory://"), runner)
        has_headers = name not in (UNLIMITED, "django-ratelimit")
        assert send(1) == (200, has_headers)
        return make_request_candidate(send, 100)

    durations = run_interleaved(
        {name: make_candidate(name) for name in (*integrations, peer, UNLIMITED)}, round_count=100
    )
    for name in integrations:
        result = format_ratio(
            durations[name] - durations[UNLIMITED], durations[peer] - durations[UNLIMITED]
        )
        report.add_cell(Table.WEB, f"Overhead in {framework}: {name} against {peer}", result)


def test_dynamic_rate_with_many_plans(run_interleaved, report, runner):
    plans = [f"{1_000_000_000 + number}/day" for number in range(1000)]
    plan_cycle = cycle(plans)

    def make_candidate(rate):
        app = ASGIMiddleware(minimal_app, rules=make_rules(rate), store="memory://")
        send = partial(send_asgi_requests, app, runner)
        assert send(len(plans)) == (200, True)
        return make_request_candidate(send, len(plans))

    candidates = {
        "dynamic": make_candidate(lambda request: next(plan_cycle)),
        "fixed": make_candidate(RATE),
    }
    durations = run_interleaved(candidates, round_count=51)
    overhead_seconds = durations["dynamic"] - durations["fixed"]
    result = f"{overhead_seconds * 1e6:+.2f} µs"
    report.add_cell(Table.WEB, "A rate function with 1,000 plans, against a fixed rate", result)


@pytest.mark.parametrize(("case", "path"), [("matched", "/items/1"), ("unmatched", "/free/1")])
def test_many_rules(run_interleaved, report, select_size, runner, case, path):
    def make_candidate(rule_count):
        app = ASGIMiddleware(minimal_app, rules=make_rules(RATE, rule_count), store="memory://")
        assert send_asgi_requests(app, runner, 1, path) == (200, case == "matched")
        return make_request_candidate(
            partial(send_asgi_requests, app, runner, path=path), select_size(1000, 1)
        )

    durations = run_interleaved(
        {"500 rules": make_candidate(500), "5 rules": make_candidate(5)}, round_count=31
    )
    result = format_ratio(durations["500 rules"], durations["5 rules"])
    report.add_cell(Table.WEB, f"One {case} request: 500 rules against 5", result)


def run_uvicorn(port, *app_arguments):
    command = "-m uvicorn --factory benchmarks.web_apps:create_fastapi_app"
    command += " --workers 2 --log-level error"
    command = [sys.executable, *command.split(), "--port", str(port)]
    environment = os.environ | {"APP": " ".join(app_arguments)}
    return run_server(command, port, cwd=ROOT, env=environment, stderr=subprocess.DEVNULL)


WRK_SCRIPT = """
function response(status, headers)
  print(status, headers["x-ratelimit-remaining"])
end
"""


def run_wrk(tmp_path, duration_seconds, competitor, store):
    """Run wrk against a limit of 1,000/s.

    Return the requests per second, the set of statuses, and the number of allowed responses for
    each value of X-RateLimit-Remaining.
    """
    (tmp_path / "responses.lua").write_text(WRK_SCRIPT)
    port = find_free_port()
    with run_uvicorn(port, competitor, "1000/second", store):
        wait_until(lambda: fetch(port, "/").status == 404)
        time.sleep(1)  # lets the second worker start
        command = ["wrk", "-t1", "-c32", f"-d{duration_seconds}s", "-s", tmp_path / "responses.lua"]
        output = subprocess.check_output([*command, f"http://127.0.0.1:{port}/items/1"], text=True)
    responses = re.findall(r"^(\d{3})\t(\w+)$", output, re.MULTILINE)
    remaining_counts = Counter(int(remaining) for status, remaining in responses if status == "200")
    throughput = float(re.search(r"Requests/sec:\s*(\S+)", output)[1])
    return throughput, {status for status, _ in responses}, remaining_counts


def test_two_workers_throughput(report, select_size, tmp_path, redis_server):
    pytest.importorskip("slowapi")
    if not shutil.which("wrk"):
        pytest.skip("wrk is not installed")
    duration_seconds = select_size(10, 2)
    peer_throughput, _, _ = run_wrk(tmp_path, duration_seconds, "slowapi", redis_server.url)
    for name, store in [("SQLite", f"sqlite:///{tmp_path}/limits.db"), ("Redis", redis_server.url)]:
        throughput, statuses, remaining_counts = run_wrk(
            tmp_path, duration_seconds, MIDDLEWARE, store
        )
        assert "200" in statuses and statuses <= {"200", "429"}
        # An exact window reports each remaining value, 999 to 0, once. The last one is partial.
        counts = [remaining_counts[remaining] for remaining in range(1000)]
        is_exact = max(counts) - min(counts) <= 1 and max(counts) <= duration_seconds + 1
        accuracy = "exact" if is_exact else "not exact"
        result = f"{throughput / peer_throughput:.1f}× ({throughput:,.0f}/s), no 5xx, {accuracy}"
        case = f"wrk on 2 workers and {name}, against slowapi on Redis"
        report.add_cell(Table.WEB, case, result)


def test_latency_with_stalled_redis(report, tmp_path):
    port = find_free_port()
    with RedisServer(tmp_path) as redis, run_uvicorn(port, MIDDLEWARE, RATE, redis.url):
        assert fetch(port, "/items/1").status == 200
        with redis.suspend():
            statuses = []
            elapsed_seconds = max(
                measure_seconds(lambda: statuses.append(fetch(port, "/items/1").status))
                for _ in range(9)
            )
    assert statuses == [503] * 9
    report.add_cell(
        Table.WEB, "Maximum 503 latency while Redis is stalled", f"{elapsed_seconds:.2f} s"
    )
