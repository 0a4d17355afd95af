"""The OpenAI and Anthropic SDKs, sync and async, on a limited `http_client`."""

import anthropic
import openai
import pytest

from tests.support.client_drivers import NO_TLS, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import (
    DISCONNECT,
    FixedWindow,
    Reply,
    ResponseBlocker,
    RollingWindow,
    TokenBucket,
    make_event_stream,
)
from tests.support.internals import count_in_flight
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter
from ttlimit.clients import limit_client

COMPLETION_REQUEST = {
    "model": "any",
    "max_tokens": 1,
    "messages": [{"role": "user", "content": "Hello"}],
}
IMMEDIATE_RETRY_HEADERS = {"retry-after-ms": 1}


class LlmDriver:
    def __init__(self, sdk, is_async, api, loop):
        self.sdk, self._is_async, self._url, self._loop = sdk, is_async, api.url, loop
        http_client = sdk.DefaultAsyncHttpxClient if is_async else sdk.DefaultHttpxClient
        self._http_client = http_client(**NO_TLS)

    def limit(self, limiter, max_retries=0, **options):
        client_class = self.sdk.AsyncClient if self._is_async else self.sdk.Client
        http_client = limit_client(self._http_client, limiter, **options)
        self.client = client_class(
            api_key="unused", base_url=self._url, http_client=http_client, max_retries=max_retries
        )
        return self

    def _run(self, call, **options):
        return self._loop.run(call, **options) if self._is_async else call(**options)

    def create_completion(self, **options):
        resource = self.client.chat.completions if self.sdk is openai else self.client.messages
        return self._run(resource.create, **COMPLETION_REQUEST, **options)

    def stream(self):
        return self.read_events(self.create_completion(stream=True))

    def read_events(self, events):
        async def collect_events():
            return [event async for event in events]

        return self._run(collect_events) if self._is_async else list(events)

    def close_events(self, events):
        self._run(events.close)

    def close(self):
        self._run(self.client.close)


@pytest.fixture(params=[openai, anthropic], ids=lambda sdk: sdk.__name__)
def sdk(request):
    return request.param


@pytest.fixture(params=["sync", "async"])
def llm(request, sdk, api, loop):
    llm = LlmDriver(sdk, request.param == "async", api, loop)
    yield llm
    llm.close()


def test_each_sdk_retry_waits_for_permit(llm, api, clock):
    api.queue_replies(Reply(500, IMMEDIATE_RETRY_HEADERS), Reply(429, IMMEDIATE_RETRY_HEADERS))
    llm.limit(RollingLimiter("1/min", margin=0, clock=clock), max_retries=2).create_completion()
    assert (api.times, api.statuses) == ([0, 60, 120], [500, 429, 200])


@pytest.mark.parametrize("quota", [RollingWindow, FixedWindow, TokenBucket])
def test_sdk_follows_lower_server_quota_without_429(llm, api, limiter, quota):
    api.quota = quota(3, 60)
    llm.limit(limiter)
    for _ in range(7):
        llm.create_completion()
    assert api.statuses == [200] * 7


def test_status_429_raises_sdk_error_and_pauses_key(llm, api, limiter):
    api.queue_replies(Reply(429, {"retry-after-ms": 1500}))
    with pytest.raises(llm.sdk.RateLimitError):
        llm.limit(limiter).create_completion()
    assert limiter.peek(api.host).retry_after == 1.5


def test_stream_acquires_one_permit(llm, api, limiter):
    api.queue_replies(make_event_stream("message_stop", {"type": "message_stop"}))
    assert len(llm.limit(limiter).stream()) == 1
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (1, 0)


@pytest.mark.parametrize("action", ["read", "close"])
def test_stream_holds_slot_until_read_or_closed(llm, api, limiter, action):
    slots, blocker = ConcurrencyLimiter(1), ResponseBlocker()
    reply = make_event_stream("message_stop", {"type": "message_stop"})
    api.queue_replies(reply._replace(before_body=blocker))
    events = llm.limit(limiter).limit(slots, timeout=0).create_completion(stream=True)
    with pytest.raises((RateLimitExceeded, llm.sdk.APIConnectionError)):
        llm.create_completion()
    if action == "close":
        llm.close_events(events)
    blocker.set()
    if action == "read":
        assert len(llm.read_events(events)) == 1
    llm.create_completion()
    assert (get_used_count(slots, api.host), get_used_count(limiter, api.host)) == (0, 2)


def test_error_event_in_stream_releases_slot(llm, api):
    slots = ConcurrencyLimiter(1)
    api.queue_replies(make_event_stream("error", {"error": {"message": "overloaded"}}))
    with pytest.raises(llm.sdk.APIError, match="overloaded"):
        llm.limit(slots).stream()
    assert get_used_count(slots, api.host) == 0


def test_sdk_retries_of_stream_need_only_one_slot(llm, api):
    slots = ConcurrencyLimiter(1)
    reply = make_event_stream("message_stop", {"type": "message_stop"})
    api.queue_replies(*[Reply(500, IMMEDIATE_RETRY_HEADERS)] * 2, reply)
    assert len(llm.limit(slots, max_retries=2, timeout=0).stream()) == 1
    assert (api.statuses, get_used_count(slots, api.host)) == ([500, 500, 200], 0)


def test_copy_of_sdk_client_is_limited(llm, api, limiter):
    llm.client = llm.limit(limiter).client.with_options(timeout=20)
    llm.create_completion()
    assert get_used_count(limiter, api.host) == 1


def test_cost_function_can_read_request_body(llm, api, clock):
    limiter = RollingLimiter("1000/min", clock=clock)
    llm.limit(limiter, cost=lambda request: len(request.content)).create_completion()
    assert get_used_count(limiter, api.host) == int(
        api.received_requests[0].headers["Content-Length"]
    )


def test_dropped_connection_releases_permit(llm, api, limiter):
    api.queue_replies(DISCONNECT)
    with pytest.raises(llm.sdk.APIConnectionError):
        llm.limit(limiter).create_completion()
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (1, 0)


def test_timeout_is_error_or_its_cause_and_sends_nothing(llm, api, limiter):
    limiter.pause(30, api.host)
    with pytest.raises((RateLimitExceeded, llm.sdk.APIConnectionError)) as error:
        llm.limit(limiter, timeout=1).create_completion()
    assert RateLimitExceeded in (error.type, type(error.value.__cause__))
    assert api.received_requests == []
