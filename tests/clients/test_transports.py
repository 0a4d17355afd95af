"""Only a request that reaches the network takes a permit, unless its transport is in-process."""

from contextlib import closing
from importlib import import_module
from io import BytesIO

import hishel
import hishel.requests
import pytest
import redis.asyncio
import requests
import requests_cache
from cachecontrol import CacheControlAdapter
from httpx_retries import Retry, RetryTransport

from tests.support.client_drivers import NO_TLS, for_libraries, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import DISCONNECT, Reply, make_quota_headers
from tests.support.client_wire import *  # noqa: F403
from tests.support.client_wire import POOLED_DRIVERS
from tests.support.internals import count_in_flight
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter

CACHEABLE_HEADERS = {"Cache-Control": "max-age=3600"}
IN_PROCESS_HOST = "127.0.0.1:1"
IN_PROCESS_URL = f"http://{IN_PROCESS_HOST}/"

for_httpx_clients = for_libraries("httpx", "httpx2", "httpx-async", "httpx2-async")


@pytest.fixture
def module(library):
    return import_module(library.removesuffix("-async"))


@pytest.fixture
def retrying_client(make_client, module, library):
    transport_class = module.AsyncHTTPTransport if "async" in library else module.HTTPTransport
    return make_client(transport=RetryTransport(transport_class(**NO_TLS), Retry(total=5)))


@for_libraries("httpx", "httpx-async")
@pytest.mark.parametrize("failure", [Reply(503), DISCONNECT], ids=["status", "connection"])
def test_each_retry_of_transport_waits_for_permit_and_one_slot(
    retrying_client, api, clock, failure
):
    slots = ConcurrencyLimiter(1, clock=clock)
    retrying_client.limit(RollingLimiter("2/min", margin=0, clock=clock)).limit(slots, timeout=600)
    api.queue_replies(*[failure] * 5)
    assert retrying_client.get(api.url) == 200
    assert (api.times, get_used_count(slots, api.host)) == ([0, 0, 60, 60, 120, 120], 0)


@for_libraries("httpx", "httpx-async")
def test_retry_delay_exceeding_timeout_ends_retries(retrying_client, api, clock):
    limiter = RollingLimiter("1/min", clock=clock)
    api.queue_replies(Reply(503))
    with pytest.raises(RateLimitExceeded):
        retrying_client.limit(limiter, timeout=1).get(api.url)
    assert (api.times, count_in_flight(limiter)) == ([0], 0)


@pytest.fixture(
    params=[
        "hishel/httpx",
        "hishel/httpx2",
        "hishel/httpx-async",
        "hishel/httpx2-async",
        "hishel/requests",
        "cachecontrol/requests",
        "requests-cache/requests",
    ]
)
def cached_client(request, loop, name, tmp_path):
    cache_name, library = request.param.split("/")
    module_name, _, is_async = library.partition("-")
    if is_async:  # hishel's asynchronous SQLite storage needs another package
        redis_client = redis.asyncio.from_url(request.getfixturevalue("redis_server").url)
        options = {"storage": hishel.AsyncRedisStorage(redis_client, key_prefix=name), "rfc": True}
    elif cache_name == "hishel":
        options = {"storage": hishel.SqliteStorage(database_path=tmp_path / "cache"), "rfc": True}
    if library == "requests":
        client = POOLED_DRIVERS[library](loop)
        if cache_name == "hishel":
            client.client.mount("http://", hishel.requests.CacheAdapter(**options))
        elif cache_name == "cachecontrol":
            client.client.mount("http://", CacheControlAdapter())
        else:
            client.client = requests_cache.CachedSession(backend="memory", cache_control=True)
    else:
        module, caches = import_module(module_name), import_module(f"hishel.{module_name}")
        if is_async:
            transport = caches.AsyncCacheTransport(module.AsyncHTTPTransport(**NO_TLS), **options)
        else:
            transport = caches.CacheTransport(module.HTTPTransport(**NO_TLS), **options)
        client = POOLED_DRIVERS[library](loop, transport=transport)
    with closing(client):
        yield client


def test_cached_response_takes_no_permit_or_slot(cached_client, api, clock):
    limiter, slots = RollingLimiter("1/min", margin=0, clock=clock), ConcurrencyLimiter(1)
    api.queue_replies(Reply(headers=CACHEABLE_HEADERS))
    cached_client.limit(limiter, timeout=0).limit(slots, timeout=0).get(api.url)
    with slots.limit(api.host, timeout=0):
        assert [cached_client.get(api.url) for _ in range(3)] == [200] * 3
    with pytest.raises(RateLimitExceeded):
        cached_client.get(f"{api.url}uncached")
    assert (api.times, count_in_flight(limiter)) == ([0], 0)


def test_response_cached_before_limiting_is_not_charged_or_followed(cached_client, api, limiter):
    api.queue_replies(Reply(headers=CACHEABLE_HEADERS | make_quota_headers(0, 600)))
    cached_client.get(api.url)
    cached_client.limit(limiter)
    assert [cached_client.get(api.url) for _ in range(2)] == [200] * 2
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (0, 0)
    cached_client.get(f"{api.url}uncached")
    assert (api.times, get_used_count(limiter, api.host)) == ([0, 0], 1)


def test_rate_limit_headers_apply_once_and_not_from_cache(cached_client, api, clock, limiter):
    api.queue_replies(Reply(headers=CACHEABLE_HEADERS | make_quota_headers(0, 30)))
    cached_client.limit(limiter).get(api.url)
    assert limiter.peek(api.host).retry_after == 30
    clock.advance(30)
    cached_client.get(api.url)
    cached_client.get(f"{api.url}uncached")
    assert api.times == [0, 30]


def test_revalidation_takes_permit_and_releases_slot(cached_client, api, limiter):
    headers, slots = {"Cache-Control": "max-age=0", "ETag": '"1"'}, ConcurrencyLimiter(1)
    api.queue_replies(Reply(headers=headers), Reply(304, headers, b""))
    cached_client.limit(limiter).limit(slots, timeout=0)
    assert [cached_client.get(api.url) for _ in range(2)] == [200] * 2
    assert api.received_requests[1].headers["If-None-Match"] == '"1"'
    assert (get_used_count(limiter, api.host), get_used_count(slots, api.host)) == (2, 0)


class MockAdapter(requests.adapters.BaseAdapter):
    def __init__(self, get_headers):
        self._get_headers = get_headers

    def send(self, request, **options):
        response = requests.Response()
        response.status_code, response.raw, response.request = 200, BytesIO(b"{}"), request
        response.headers.update(self._get_headers())
        return response

    def close(self):
        pass


def create_app_transport(module, is_async, get_headers):
    async def asgi_app(scope, receive, send):
        headers = [(name.encode(), value.encode()) for name, value in get_headers().items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"{}"})

    def wsgi_app(environ, start_response):
        start_response("200 OK", list(get_headers().items()))
        return [b"{}"]

    return module.ASGITransport(asgi_app) if is_async else module.WSGITransport(wsgi_app)


@pytest.mark.parametrize(
    ("library", "kind"),
    [
        (library, kind)
        for library in POOLED_DRIVERS
        for kind in ("mock", "app")
        if "httpx" in library or (library, kind) == ("requests", "mock")
    ],
)
def test_in_process_transport_is_limited_and_followed(make_client, module, library, clock, kind):
    def get_headers():
        times.append(clock() - started_at)
        return {"RateLimit": "remaining=0, reset=100"} if len(times) == 3 else {}

    times, started_at, slots = [], clock(), ConcurrencyLimiter(1, clock=clock)
    if library == "requests":
        client = make_client()
        client.client.mount("http://", MockAdapter(get_headers))
    elif kind == "mock":
        transport = module.MockTransport(lambda _: module.Response(200, headers=get_headers()))
        client = make_client(transport=transport)
    else:
        client = make_client(
            transport=create_app_transport(module, "async" in library, get_headers)
        )
    client.limit(RollingLimiter("2/min", margin=0, clock=clock)).limit(slots)
    assert [client.get(IN_PROCESS_URL) for _ in range(4)] == [200] * 4
    assert (times, get_used_count(slots, IN_PROCESS_HOST)) == ([0, 0, 60, 160], 0)


@for_httpx_clients
def test_error_in_mock_transport_is_charged_and_releases_slot(make_client, module, limiter):
    client, slots = (
        make_client(transport=module.MockTransport(lambda _: 1 / 0)),
        ConcurrencyLimiter(1),
    )
    with pytest.raises(ZeroDivisionError):
        client.limit(limiter).limit(slots).get(IN_PROCESS_URL)
    assert [get_used_count(each, IN_PROCESS_HOST) for each in (limiter, slots)] == [1, 0]


@for_libraries("httpx", "httpx2")
def test_unlimited_client_inside_transport_is_not_charged(
    make_client, module, api, other_api, limiter
):
    class TokenTransport(module.HTTPTransport):
        def handle_request(self, request):
            unlimited.client.get(other_api.url)
            return super().handle_request(request)

    unlimited = make_client()
    make_client(transport=TokenTransport(**NO_TLS)).limit(limiter).get(api.url)
    assert (get_used_count(limiter, api.host), get_used_count(limiter, other_api.host)) == (1, 0)
