"""A request is within the limit when it is written, however long it waited for a connection."""

from functools import partial

import pytest

from tests.support.backend_helpers import create_certificate
from tests.support.client_drivers import for_libraries, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import TIMEOUT_SECONDS, FixedWindow, RollingWindow, TokenBucket
from tests.support.client_wire import *  # noqa: F403
from tests.support.client_wire import (
    ExplicitClock,
    Http2Server,
    KeepAliveServer,
    get_results,
    wait_for_request_count,
)
from tests.support.helpers import START_SECONDS
from tests.support.internals import count_in_flight
from tests.support.servers import wait_until
from ttlimit import (
    ConcurrencyLimiter,
    CounterLimiter,
    PacedLimiter,
    RateLimitExceeded,
    RollingLimiter,
)

with_explicit_clock = pytest.mark.parametrize(
    "clock", [pytest.param(None, id="explicit")], indirect=True
)


@pytest.fixture
def clock(request, clock):
    return ExplicitClock(START_SECONDS) if hasattr(request, "param") else clock


@pytest.fixture
def occupy_connection(api, stall):
    """Start a request whose response stalls. Return its blocker and its future."""

    def occupy_connection(client, url=None):
        request_count, blocker = len(api.times), stall("before_headers")
        future = client.start(url or api.url)
        wait_for_request_count(api, request_count + 1)
        return blocker, future

    return occupy_connection


def get_path_key(request):
    return str(request.url).rpartition("/")[2]


@pytest.mark.parametrize(
    ("create_limiter", "create_quota"),
    [
        (partial(RollingLimiter, margin=0), partial(RollingWindow, 5, 1)),
        (partial(PacedLimiter, margin=0), partial(TokenBucket, 1, 0.2)),
        (CounterLimiter, partial(FixedWindow, 5, 1)),
    ],
    ids=["rolling", "paced", "fixed"],
)
@pytest.mark.usefixtures("avoid_httpcore_race")
def test_requests_queued_in_pool_stay_within_rate(
    make_client, api, clock, start_admitted, occupy_connection, create_limiter, create_quota
):
    events = []
    limiter = create_limiter("5/s", clock=clock, on_decision=events.append)
    client, api.quota = make_client(pool_size=2).limit(limiter, follow=False), create_quota()
    blockers, stalled_futures = zip(*[occupy_connection(client) for _ in range(2)])
    futures = [start_admitted(client, api.url) for _ in range(12)]
    clock.advance(4)
    # On one connection, no wait can advance the clock while another request is in transit.
    blockers[0].set()
    assert get_results(futures) == [200] * 12
    blockers[1].set()
    assert get_results(stalled_futures) == [200] * 2
    assert api.times[-1] - api.times[2] < 2.5
    assert len(events) == 14


@for_libraries("requests", "httpx-async")
def test_request_queued_in_pool_is_charged_once_on_every_store(
    make_client, api, clock, store_options, start_admitted, occupy_connection
):
    limiter = RollingLimiter("100/min", margin=0, **store_options)
    client = make_client(pool_size=1).limit(limiter)
    blocker, stalled_future = occupy_connection(client)
    future = start_admitted(client, api.url)
    clock.advance(4)
    blocker.set()
    assert get_results([stalled_future, future]) == [200] * 2
    assert get_used_count(limiter, api.host) == 2


@pytest.fixture
def start_requeued(api, clock, start_admitted, occupy_connection):
    """Start a request whose key is paused for a minute while it is in the pool's queue."""

    def start_requeued(client, body=None, **options):
        limiter = RollingLimiter("100/h", margin=0, clock=clock)
        client.limit(limiter, key=get_path_key, **options)
        blocker, stalled_future = occupy_connection(client, f"{api.url}other")
        future = start_admitted(client, f"{api.url}paused", body)
        clock.advance(4)
        limiter.pause(60, "paused")
        blocker.set()
        assert stalled_future.result(TIMEOUT_SECONDS) == 200
        return limiter, future

    return start_requeued


@with_explicit_clock
@pytest.mark.parametrize("has_slot_limit", [False, True])
def test_long_wait_holds_no_connection_or_slot(
    make_client, api, clock, start_requeued, has_slot_limit
):
    client, slots = make_client(pool_size=1), ConcurrencyLimiter(2)
    limiter, future = start_requeued(client.limit(slots, key=None) if has_slot_limit else client)
    wait_until(lambda: clock.poll_count)
    assert client.get(f"{api.url}other") == 200
    wait_until(lambda: get_used_count(slots, None) == 0)
    clock.advance(60)
    assert future.result(TIMEOUT_SECONDS) == 200
    assert (api.times, get_used_count(limiter, "paused")) == ([0, 4, 64], 1)


@with_explicit_clock
@pytest.mark.parametrize("body_type", ["bytes", "iterator", "file"])
def test_request_body_survives_requeue(make_client, api, clock, start_requeued, body_type):
    client = make_client(pool_size=1)
    create_body = {
        "bytes": bytes,
        "iterator": lambda content: client.create_iterator_body([content[:3], content[3:]]),
        "file": client.create_file_body,
    }[body_type]
    _, future = start_requeued(client, create_body(b"payload"))
    wait_until(lambda: clock.poll_count)
    clock.advance(60)
    assert future.result(TIMEOUT_SECONDS) == 200
    assert (api.times, api.received_bodies) == ([0, 64], [b"payload"])


def test_requeued_request_raises_if_delay_exceeds_timeout(make_client, api, start_requeued):
    client = make_client(pool_size=1)
    limiter, future = start_requeued(client, timeout=10)
    assert isinstance(future.exception(TIMEOUT_SECONDS), RateLimitExceeded)
    assert client.get(f"{api.url}other") == 200
    assert (len(api.times), count_in_flight(limiter)) == (2, 0)


@pytest.mark.usefixtures("avoid_httpcore_race")
def test_time_in_pool_queue_does_not_count_toward_timeout(
    make_client, api, clock, start_admitted, occupy_connection
):
    limiter = PacedLimiter("1/s", margin=0, clock=clock)
    client = make_client(pool_size=1).limit(limiter, timeout=3)
    blocker, stalled_future = occupy_connection(client)
    futures = [start_admitted(client, api.url) for _ in range(2)]
    clock.advance(18)
    blocker.set()
    assert get_results([stalled_future, *futures]) == [200] * 3
    assert api.times == [0, 20, 21]


@pytest.fixture
def http2_api(clock, loop):
    with Http2Server(clock, loop).serve(max_stream_count=2) as api:
        yield api


@for_libraries("httpx", "httpx2", "httpx-async", "httpx2-async")
def test_each_http2_stream_takes_permit_and_releases_slot(http2_api, make_client, clock):
    client = make_client(http1=False, http2=True).limit(ConcurrencyLimiter(1, clock=clock))
    client.limit(RollingLimiter("2/min", margin=0, clock=clock))
    assert [client.get(http2_api.url) for _ in range(3)] == [200] * 3
    assert http2_api.times == [0, 0, 60]
    assert [version for version, _ in http2_api.connections] == ["2"]


@with_explicit_clock
@for_libraries("httpx-async", "httpx2-async")
def test_requests_queued_for_http2_stream_stay_within_rate(
    http2_api, make_client, clock, start_admitted
):
    api, limiter = http2_api, CounterLimiter("3/s", clock=clock)
    client = make_client(http1=False, http2=True).limit(limiter)
    client.get(api.url)  # the response follows the server's SETTINGS frame
    stalled_futures = [client.start(f"{api.url}stall") for _ in range(2)]
    wait_for_request_count(api, 3)
    futures, bodies = [], [b"%d" % index for index in range(9)]
    for index, body in enumerate(bodies):
        clock.advance(0 if index % 3 else 2)
        futures.append(start_admitted(client, api.url, client.create_iterator_body([body])))
    clock.advance(4)
    api.unblock()
    for done_count in 3, 6, 9:
        wait_until(lambda count=done_count: sum(future.done() for future in futures) >= count)
        clock.advance(2)
    assert get_results(stalled_futures + futures) == [200] * 11
    assert api.times[3:] == [10] * 3 + [12] * 3 + [14] * 3
    assert (sorted(api.bodies[3:]), len(api.connections)) == (bodies, 1)


@pytest.fixture(scope="module")
def certificate_paths(tmp_path_factory):
    return create_certificate(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1")


@pytest.fixture
def proxy(clock):
    with KeepAliveServer(clock) as proxy:
        yield proxy


def test_connect_tunnel_takes_no_extra_permit(make_client, api, proxy, limiter, certificate_paths):
    api.enable_tls(*certificate_paths)
    client = make_client(proxy=proxy.url, ca_path=certificate_paths[0])
    client.limit(limiter).limit(ConcurrencyLimiter(1))
    assert [client.get(api.url) for _ in range(2)] == [200] * 2
    assert proxy.tunnel_targets == [api.host]
    assert (get_used_count(limiter, api.host), get_used_count(limiter, proxy.host)) == (2, 0)


def test_permit_is_renewed_after_slow_connect_tunnel(
    make_client, api, proxy, clock, certificate_paths
):
    api.enable_tls(*certificate_paths)
    proxy.before_tunnel = partial(clock.advance, 4)
    client = make_client(proxy=proxy.url, ca_path=certificate_paths[0])
    client.limit(PacedLimiter("1/s", margin=0, clock=clock))
    assert [client.get(api.url) for _ in range(2)] == [200] * 2
    assert api.times == [4, 5]


@pytest.mark.parametrize("route", ["forward", "tunnel"])
@pytest.mark.usefixtures("avoid_httpcore_race")
def test_requests_queued_for_proxy_connection_stay_within_rate(
    make_client,
    api,
    proxy,
    clock,
    start_admitted,
    occupy_connection,
    certificate_paths,
    route,
):
    if route == "tunnel":
        api.enable_tls(*certificate_paths)
        url, options = api.url, {"proxy": proxy.url, "ca_path": certificate_paths[0]}
    else:  # `api` is the proxy, and responds itself
        url, options = f"{proxy.url}a%20b?c=d", {"proxy": api.url}
    limiter = PacedLimiter("1/s", margin=0, clock=clock)
    client = make_client(pool_size=1, **options).limit(limiter)
    blocker, stalled_future = occupy_connection(client, url)
    futures = [start_admitted(client, url) for _ in range(3)]
    clock.advance(7)
    blocker.set()
    assert get_results([stalled_future, *futures]) == [200] * 4
    assert api.times == [0, 10, 11, 12]
