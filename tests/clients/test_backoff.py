"""A 429 without usable headers lowers its key's rate, which then recovers."""

from itertools import cycle

import httpx
import pytest

from tests.support.client_drivers import for_libraries
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import (
    TIMEOUT_SECONDS,
    FixedWindow,
    Reply,
    ResponseBlocker,
    RollingWindow,
    TokenBucket,
    make_429_reply,
)
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter
from ttlimit.clients import limit_client

URL = "http://127.0.0.1/"


class HeaderlessApi:
    """An in-process API that enforces `quota`, and sends none of its headers."""

    def __init__(self, clock, quota):
        self._clock, self.quota, self.times, self.statuses = clock, quota, [], []

    def handle_request(self, request):
        self.times.append(self._clock())
        self.statuses.append(self.quota.handle_request(self._clock()).status if self.quota else 200)
        self._clock.advance(0.0001)
        return httpx.Response(self.statuses[-1])

    def send_requests(self, limiter, seconds, **options):
        """Send requests for `seconds`. Return their statuses."""
        start_index, end_time = len(self.statuses), self._clock() + seconds
        transport = httpx.MockTransport(self.handle_request)
        with limit_client(httpx.Client(transport=transport), limiter, **options) as client:
            while self._clock() < end_time:
                client.get(URL)
        return self.statuses[start_index:]


@pytest.mark.parametrize("quota", [RollingWindow, FixedWindow, TokenBucket])
@pytest.mark.parametrize(
    ("limit", "period", "factor", "seconds", "max_refused_share"),
    [
        (1, 60, 2, 7200, 0.15),
        (60, 60, 3, 900, 0.05),
        (12, 1, 2, 60, 0.05),
        (12, 1, 3, 60, 0.05),
        (100, 0.1, 2, 2, 0.05),
    ],
)
def test_unpublished_limit_is_found(
    clock, quota, limit, period, factor, seconds, max_refused_share
):
    api = HeaderlessApi(clock, quota(limit, period))
    statuses = api.send_requests(RollingLimiter(limit * factor, period, clock=clock), seconds)
    assert 0 < statuses.count(429) < max_refused_share * len(statuses)
    assert statuses.count(200) >= 0.8 * limit * seconds / period


def test_client_with_only_concurrency_limit_backs_off(clock):
    api = HeaderlessApi(clock, RollingWindow(12, 1))
    statuses = api.send_requests(ConcurrencyLimiter(4, clock=clock), 60)
    assert statuses.count(429) < 0.05 * len(statuses)
    assert statuses.count(200) >= 0.7 * 12 * 60


def test_rate_recovers_to_configured_rate_and_never_exceeds_it(clock):
    api, limiter = HeaderlessApi(clock, TokenBucket(2, 1)), RollingLimiter(5, margin=0, clock=clock)
    assert len(api.send_requests(limiter, 60)) < 3 * 60
    api.quota = None
    api.send_requests(limiter, 300)
    assert len(api.send_requests(limiter, 20)) >= 5 * 20 - 1
    assert all(end - start >= 1 for start, end in zip(api.times, api.times[5:], strict=False))


def test_429_has_no_effect_without_follow(clock):
    api = HeaderlessApi(clock, RollingWindow(1, 1))
    statuses = api.send_requests(RollingLimiter(5, margin=0, clock=clock), 10, follow=False)
    assert len(statuses) > 5 * 10


@pytest.mark.parametrize("reply", [Reply(429), make_429_reply("soon"), make_429_reply(-5)])
def test_429_slows_only_its_own_key(client, api, other_api, limiter, reply):
    api.queue_replies(reply)
    assert client.limit(limiter).get(api.url) == 429
    for each in [other_api] * 3 + [api] * 2:
        client.get(each.url)
    assert other_api.times == [0, 0, 0]
    assert api.times[1] > 0 and api.times[2] - api.times[1] > 60 / 100


@for_libraries("requests", "httpx2-async")
def test_429s_of_concurrent_requests_lower_rate_once(client, api, other_api, limiter):
    blocker = ResponseBlocker()
    api.queue_replies(*[Reply(429, before_headers=blocker)] * 6)
    other_api.queue_replies(Reply(429))
    futures = [client.limit(limiter).start(api.url) for _ in range(6)]
    wait_until(lambda: len(api.times) == 6)
    blocker.set()
    assert [each.result(TIMEOUT_SECONDS) for each in futures] == [429] * 6
    client.get(other_api.url)
    assert limiter.peek(api.host).retry_after == limiter.peek(other_api.host).retry_after > 0


@for_libraries("requests", "httpx2-async")
def test_reset_restores_configured_rate(client, api, limiter):
    api.queue_replies(Reply(429))
    client.limit(limiter).get(api.url)
    limiter.reset(api.host)
    for _ in range(3):
        client.get(api.url)
    assert api.times == [0] * 4


@for_libraries("requests", "httpx2-async")
def test_timeout_error_names_key_and_lowered_rate(client, api, clock):
    events = []
    limiter = RollingLimiter("100/min", clock=clock, on_decision=events.append)
    api.queue_replies(Reply(429))
    client.limit(limiter, timeout=0).get(api.url)
    clock.advance(10)
    client.get(api.url)
    with pytest.raises(RateLimitExceeded, match=f"{api.host}.* has a lowered rate"):
        client.get(api.url)
    assert [event.decision.allowed for event in events] == [True, True, False]


@pytest.mark.parametrize("max_pause", [5, 3600])
def test_endless_429s_pause_for_bounded_time(clock, max_pause):
    limiter = RollingLimiter("100/min", clock=clock)
    transport = httpx.MockTransport(lambda request: httpx.Response(429))
    with httpx.Client(transport=transport) as client:
        limit_client(client, limiter, key=None, max_pause=max_pause)
        for _ in range(100):
            client.get(URL)
    assert limiter.peek().retry_after == min(max_pause, 60)


def measure_seconds(clock, limiter, statuses, request_count, **options):
    status_iterator, started_at = iter(statuses), clock()
    transport = httpx.MockTransport(lambda request: httpx.Response(next(status_iterator, 200)))
    with limit_client(httpx.Client(transport=transport), limiter, **options) as client:
        for _ in range(request_count):
            client.get(URL)
    return clock() - started_at


def test_429s_that_ignore_rate_do_not_lower_it_without_end(clock):
    limiter, statuses = RollingLimiter("10/s", clock=clock), cycle([200] * 19 + [429])
    assert measure_seconds(clock, limiter, statuses, 1500) < 30 * 1500 / 10


@pytest.mark.parametrize(
    ("rate", "cost"), [("1000/day", 1), ("10000/month", 1), ("9000000/min", 80_000)]
)
def test_one_429_does_not_spread_long_quota_over_its_period(clock, rate, cost):
    limiter = RollingLimiter(rate, clock=clock)
    assert measure_seconds(clock, limiter, [200] * 5 + [429], 106, cost=cost) < 20
