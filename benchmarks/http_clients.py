"""Each competitor's limited HTTP client for each library, and concurrent fetches with them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import NamedTuple

import pytest

from ttlimit import PacedLimiter, RollingLimiter
from ttlimit.clients import aiohttp_middleware, limit_client

from .harness import TTLIMIT_NAME

aiohttp = pytest.importorskip("aiohttp")
httpx = pytest.importorskip("httpx")
requests = pytest.importorskip("requests")
httpx_limiter = pytest.importorskip("httpx_limiter")
aiolimiter_backend = pytest.importorskip("httpx_limiter.aiolimiter")
pyrate_backend = pytest.importorskip("httpx_limiter.pyrate")
pyrate = pytest.importorskip("pyrate_limiter")
pyrate_aiohttp = pytest.importorskip("pyrate_limiter.extras.aiohttp_limiter")
pyrate_httpx = pytest.importorskip("pyrate_limiter.extras.httpx_limiter")
pyrate_requests = pytest.importorskip("pyrate_limiter.extras.requests_limiter")
requests_ratelimiter = pytest.importorskip("requests_ratelimiter")

REQUESTS_RATELIMITER, PYRATE, HTTPX_LIMITER = (
    "requests-ratelimiter",
    "pyrate-limiter",
    "httpx-limiter",
)
ALL_COMPETITORS = [TTLIMIT_NAME, REQUESTS_RATELIMITER, PYRATE, HTTPX_LIMITER]
COMPETITORS_BY_LIBRARY = {
    "requests": [TTLIMIT_NAME, REQUESTS_RATELIMITER, PYRATE],
    "httpx": [TTLIMIT_NAME, PYRATE],
    "async httpx": [TTLIMIT_NAME, PYRATE, HTTPX_LIMITER],
    "aiohttp": [TTLIMIT_NAME, PYRATE],
}


class ClientConfig(NamedTuple):
    limit: int
    """In requests for each `period_seconds`."""
    period_seconds: int = 1
    is_token_bucket: bool = False
    """False selects a sliding window."""
    cost: int = 1
    """ttlimit counts `cost` for each request against `limit * cost`. The peers count requests."""
    pool_size: int = 100


def create_pyrate_log(limit, period_seconds):
    return pyrate.Limiter(pyrate.Rate(limit, period_seconds * 1000))


def create_pyrate_bucket(limit, period_seconds):
    return pyrate.Limiter(pyrate.StateBucket([pyrate.Rate(limit, period_seconds * 1000)]))


def create_pyrate_limiter(config):
    create_limiter = create_pyrate_bucket if config.is_token_bucket else create_pyrate_log
    return create_limiter(config.limit, config.period_seconds)


def create_ttlimit_limiter(config):
    if config.is_token_bucket:
        return PacedLimiter(config.limit * config.cost, config.period_seconds, burst="full")
    return RollingLimiter(config.limit * config.cost, config.period_seconds)


# Each factory returns clients by origin. A peer without per-host keys gets a limiter per origin.


def create_requests_clients(competitor, origins, config):
    limited_class = requests_ratelimiter.LimiterSession
    if competitor == TTLIMIT_NAME:
        session = limit_client(requests.Session(), create_ttlimit_limiter(config), cost=config.cost)
        sessions = dict.fromkeys(origins, session)
    elif competitor == PYRATE:
        sessions = {
            origin: pyrate_requests.RateLimitedRequestsSession(create_pyrate_limiter(config))
            for origin in origins
        }
    elif config.is_token_bucket:
        sessions = {
            origin: limited_class(limiter=create_pyrate_limiter(config), per_host=False)
            for origin in origins
        }
    else:
        per_second = config.limit / config.period_seconds
        session = limited_class(per_second=per_second, burst=config.period_seconds)
        sessions = dict.fromkeys(origins, session)
    retry = requests.adapters.Retry(2, status_forcelist=[503], respect_retry_after_header=False)
    for session in sessions.values():
        session.trust_env = False  # reading the environment would dominate the CPU time
        adapter = requests.adapters.HTTPAdapter(
            max_retries=retry, pool_maxsize=config.pool_size, pool_block=True
        )
        session.mount("http://", adapter)
    return sessions


HTTPX_OPTIONS = {"follow_redirects": True, "timeout": 60, "trust_env": False}


def create_httpx_clients(competitor, origins, config):
    limits = httpx.Limits(max_connections=config.pool_size)
    if competitor == PYRATE:
        mounts = {
            origin: pyrate_httpx.RateLimiterTransport(create_pyrate_limiter(config), limits=limits)
            for origin in origins
        }
        return dict.fromkeys(origins, httpx.Client(mounts=mounts, **HTTPX_OPTIONS))
    client = httpx.Client(limits=limits, **HTTPX_OPTIONS)
    limit_client(client, create_ttlimit_limiter(config), cost=config.cost)
    return dict.fromkeys(origins, client)


def create_async_httpx_clients(competitor, origins, config):
    limits = httpx.Limits(max_connections=config.pool_size)

    def create_transport():
        if competitor == PYRATE:
            limiter = create_pyrate_limiter(config)
            return pyrate_httpx.AsyncRateLimiterTransport(limiter, limits=limits)
        backend_class = (
            aiolimiter_backend.AiolimiterAsyncLimiter
            if config.is_token_bucket
            else pyrate_backend.PyrateAsyncLimiter
        )
        limiter = backend_class.create(
            httpx_limiter.Rate.create(config.limit, config.period_seconds)
        )
        return httpx_limiter.AsyncRateLimitedTransport.create(limiter, limits=limits)

    if competitor == TTLIMIT_NAME:
        client = httpx.AsyncClient(limits=limits, **HTTPX_OPTIONS)
        limit_client(client, create_ttlimit_limiter(config), cost=config.cost)
    else:
        mounts = {origin: create_transport() for origin in origins}
        client = httpx.AsyncClient(mounts=mounts, **HTTPX_OPTIONS)
    return dict.fromkeys(origins, client)


def create_aiohttp_clients(competitor, origins, config):
    create_connector = partial(aiohttp.TCPConnector, limit=config.pool_size)
    if competitor == PYRATE:
        return {
            origin: pyrate_aiohttp.RateLimitedSession(
                create_pyrate_limiter(config), connector=create_connector()
            )
            for origin in origins
        }
    middleware = aiohttp_middleware(create_ttlimit_limiter(config), cost=config.cost)
    session = aiohttp.ClientSession(connector=create_connector(), middlewares=[middleware])
    return dict.fromkeys(origins, session)


CLIENT_FACTORIES = {
    "requests": create_requests_clients,
    "httpx": create_httpx_clients,
    "async httpx": create_async_httpx_clients,
    "aiohttp": create_aiohttp_clients,
}


class Workload(NamedTuple):
    page_count: int
    worker_count: int = 8
    duration_seconds: float = inf
    """Pages that have not started by then are skipped."""
    sequential_count: int = 0
    """The number of pages that are fetched one at a time, before the workers start."""


def fetch_on_threads(create_clients, pages, workload):
    clients = create_clients()
    deadline = time.monotonic() + workload.duration_seconds

    def fetch_page(page):
        origin, path = page
        if time.monotonic() >= deadline:
            return None
        while (status := clients[origin].get(origin + path).status_code) == 503:
            pass
        return status

    statuses = [fetch_page(page) for page in pages[: workload.sequential_count]]
    with ThreadPoolExecutor(workload.worker_count) as pool:
        statuses += pool.map(fetch_page, pages[workload.sequential_count :])
    for client in set(clients.values()):
        client.close()
    return statuses


async def fetch_on_tasks(create_clients, pages, workload):
    clients, semaphore = create_clients(), asyncio.Semaphore(workload.worker_count)
    deadline = time.monotonic() + workload.duration_seconds

    async def get_status(origin, path):
        response = await clients[origin].get(origin + path)
        if isinstance(response, httpx.Response):
            return response.status_code
        await response.read()
        return response.status

    async def fetch_page(page):
        async with semaphore:
            if time.monotonic() >= deadline:
                return None
            while (status := await get_status(*page)) == 503:
                pass
            return status

    statuses = [await fetch_page(page) for page in pages[: workload.sequential_count]]
    statuses += await asyncio.gather(*map(fetch_page, pages[workload.sequential_count :]))
    for client in set(clients.values()):
        await close_client(client)
    return statuses


async def close_client(client):
    await (client.aclose() if isinstance(client, httpx.AsyncClient) else client.close())


def fetch_all(library, competitor, servers, config, workload):
    """Fetch pages from `servers` in round-robin order, without retrying a 429."""
    origins = [server.url for server in servers]
    pages = [
        (origins[index % len(origins)], f"/page/{index}") for index in range(workload.page_count)
    ]
    create_clients = partial(CLIENT_FACTORIES[library], competitor, origins, config)
    with ExitStack() as stack:
        for server in servers:
            stack.enter_context(server.running())
        if library in ("requests", "httpx"):
            statuses = fetch_on_threads(create_clients, pages, workload)
        else:
            statuses = asyncio.run(fetch_on_tasks(create_clients, pages, workload))
    assert set(statuses) <= {200, 429, None}
    assert statuses.count(429) == sum(server.refused for server in servers)


def fetch_with_default_library(competitor, server, config, workload):
    """Use async httpx for httpx-limiter, and requests for the other competitors."""
    library = "async httpx" if competitor == HTTPX_LIMITER else "requests"
    fetch_all(library, competitor, [server], config, workload)


def report_concurrent_runs(report, table, case, competitors, run_competitor):
    """Run `competitors` concurrently, since they mostly sleep. Each has its own servers."""
    with ThreadPoolExecutor(len(competitors)) as pool:
        for competitor, result in zip(competitors, pool.map(run_competitor, competitors)):
            report.add_cell(table, case, result, competitor)
