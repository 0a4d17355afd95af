"""HTTP clients: the overhead per request, with in-process stubs and no limit reached."""

import io
import time
from functools import partial

import pytest

from ttlimit import RollingLimiter
from ttlimit.clients import aiohttp_middleware, limit_client

from .harness import TTLIMIT_NAME, compile_loop, make_candidate_without_setup, measure_per_call
from .http_clients import (
    HTTPX_LIMITER,
    PYRATE,
    REQUESTS_RATELIMITER,
    close_client,
    create_pyrate_bucket,
    create_pyrate_log,
)
from .report import Table, format_duration, format_factor

aiohttp = pytest.importorskip("aiohttp")
httpx = pytest.importorskip("httpx")
requests = pytest.importorskip("requests")
httpx_limiter = pytest.importorskip("httpx_limiter")
aiolimiter_backend = pytest.importorskip("httpx_limiter.aiolimiter")
pyrate_aiohttp = pytest.importorskip("pyrate_limiter.extras.aiohttp_limiter")
pyrate_httpx = pytest.importorskip("pyrate_limiter.extras.httpx_limiter")
pyrate_requests = pytest.importorskip("pyrate_limiter.extras.requests_limiter")
requests_ratelimiter = pytest.importorskip("requests_ratelimiter")

UNLIMITED = "no limiter"
URL = "http://127.0.0.1/page"
HIGH_LIMIT = 1_000_000
PLAIN_HEADERS = {"Content-Type": "text/plain", "Content-Length": "0", "Server": "stub"}


class StubAdapter(requests.adapters.HTTPAdapter):
    def __init__(self, headers):
        super().__init__()
        self._headers = headers

    def send(self, request, **options):
        response = requests.Response()
        response.status_code, response.raw = 200, io.BytesIO()
        response.headers.update(self._headers)
        return response


class StubTransport(httpx.HTTPTransport):
    def handle_request(self, request):
        return httpx.Response(200, headers=PLAIN_HEADERS)


class AsyncStubTransport(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        return httpx.Response(200, headers=PLAIN_HEADERS)


class PyrateStubTransport(pyrate_httpx.RateLimiterTransport, StubTransport):
    pass


class PyrateAsyncStubTransport(pyrate_httpx.AsyncRateLimiterTransport, AsyncStubTransport):
    pass


class StubResponse:
    """The attributes of an aiohttp response that `ClientSession` reads."""

    status, headers = 200, PLAIN_HEADERS
    connection = _raw_cookie_headers = None


async def stub_middleware(request, handler):
    return StubResponse()


def create_pyrate_variants(create_client):
    return {
        (PYRATE, create_limiter.__name__): create_client(create_limiter(HIGH_LIMIT, 1))
        for create_limiter in (create_pyrate_log, create_pyrate_bucket)
    }


# Each factory returns clients by (competitor, variant). The fastest variant is reported.


def create_stubbed_requests(headers=PLAIN_HEADERS):
    limited_class = requests_ratelimiter.LimiterSession
    sessions = {
        (TTLIMIT_NAME, ""): limit_client(requests.Session(), RollingLimiter(HIGH_LIMIT)),
        (UNLIMITED, ""): requests.Session(),
        (REQUESTS_RATELIMITER, "log"): limited_class(per_second=HIGH_LIMIT),
        (REQUESTS_RATELIMITER, "bucket"): limited_class(
            limiter=create_pyrate_bucket(HIGH_LIMIT, 1), per_host=False
        ),
        **create_pyrate_variants(pyrate_requests.RateLimitedRequestsSession),
    }
    for session in sessions.values():
        session.trust_env = False  # reading the environment would dominate the request's time
        session.mount("http://", StubAdapter(headers))
    return sessions


def create_stubbed_requests_with_quota():
    quota_headers = {
        "X-RateLimit-Remaining": str(HIGH_LIMIT),
        "X-RateLimit-Reset": str(int(time.time()) + 3600),
    }
    return create_stubbed_requests(PLAIN_HEADERS | quota_headers)


def create_stubbed_httpx():
    return {
        (TTLIMIT_NAME, ""): limit_client(
            httpx.Client(transport=StubTransport()), RollingLimiter(HIGH_LIMIT)
        ),
        (UNLIMITED, ""): httpx.Client(transport=StubTransport()),
        **create_pyrate_variants(
            lambda limiter: httpx.Client(transport=PyrateStubTransport(limiter))
        ),
    }


def create_stubbed_async_httpx():
    bucket = aiolimiter_backend.AiolimiterAsyncLimiter.create(httpx_limiter.Rate.create(HIGH_LIMIT))
    transports = {
        (TTLIMIT_NAME, ""): AsyncStubTransport(),
        (UNLIMITED, ""): AsyncStubTransport(),
        **create_pyrate_variants(PyrateAsyncStubTransport),
        (HTTPX_LIMITER, ""): httpx_limiter.AsyncRateLimitedTransport(
            limiter=bucket, transport=AsyncStubTransport()
        ),
    }
    clients = {
        name: httpx.AsyncClient(transport=transport) for name, transport in transports.items()
    }
    limit_client(clients[TTLIMIT_NAME, ""], RollingLimiter(HIGH_LIMIT))
    return clients


def create_stubbed_aiohttp():
    middleware = aiohttp_middleware(RollingLimiter(HIGH_LIMIT))
    create_peer_session = partial(pyrate_aiohttp.RateLimitedSession, middlewares=[stub_middleware])
    return {
        (TTLIMIT_NAME, ""): aiohttp.ClientSession(middlewares=[middleware, stub_middleware]),
        (UNLIMITED, ""): aiohttp.ClientSession(middlewares=[stub_middleware]),
        **create_pyrate_variants(create_peer_session),
    }


OVERHEAD_CASES = {
    "requests": (create_stubbed_requests, "client.get(url).status_code == 200"),
    "requests, with GitHub's headers": (
        create_stubbed_requests_with_quota,
        "client.get(url).status_code == 200",
    ),
    "httpx": (create_stubbed_httpx, "client.get(url).status_code == 200"),
    "async httpx": (create_stubbed_async_httpx, "(await client.get(url)).status_code == 200"),
    "aiohttp": (create_stubbed_aiohttp, "(await client.get(url)).status == 200"),
}


@pytest.mark.parametrize("case", OVERHEAD_CASES)
def test_request_overhead(report, select_size, run_interleaved, runner, case):
    create_clients, source_line = OVERHEAD_CASES[case]
    is_async, urls = "await" in source_line, [URL] * select_size(100, 2)

    async def create_clients_in_event_loop():  # aiohttp requires a running loop
        return create_clients()

    def make_candidate(client):
        loop = compile_loop(source_line, {"client": client}, "url")
        sync_loop = (lambda calls: runner.run(loop(calls))) if is_async else loop
        return make_candidate_without_setup(partial(measure_per_call, sync_loop, urls))

    clients = runner.run(create_clients_in_event_loop())
    candidates = {" ".join(name): make_candidate(client) for name, client in clients.items()}
    durations = run_interleaved(candidates, select_size(60, 1))
    for client in clients.values():
        if is_async:
            runner.run(close_client(client))
        else:
            client.close()

    min_durations = {}
    for (competitor, _), elapsed_seconds in zip(clients, durations.values()):
        min_durations[competitor] = min(
            elapsed_seconds, min_durations.get(competitor, elapsed_seconds)
        )
    baseline_seconds = min_durations.pop(UNLIMITED)
    overhead_seconds = min_durations.pop(TTLIMIT_NAME) - baseline_seconds
    report.add_cell(
        Table.CLIENT_OVERHEAD, case, format_duration(baseline_seconds), "Without a limiter"
    )
    report.add_cell(Table.CLIENT_OVERHEAD, case, format_duration(overhead_seconds), TTLIMIT_NAME)
    for peer, elapsed_seconds in min_durations.items():
        peer_overhead_seconds = elapsed_seconds - baseline_seconds
        factor = format_factor(overhead_seconds, peer_overhead_seconds)
        text = f"{factor} (peer {format_duration(peer_overhead_seconds)})"
        report.add_cell(Table.CLIENT_OVERHEAD, case, text, f"against {peer}")
