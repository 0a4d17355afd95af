"""With a `ConcurrencyLimiter`, a request holds a slot until its response body is read or closed."""

import gc

import aiohttp
import httpx
import httpx2
import pytest
import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from tests.support.client_drivers import CONNECTION_ERRORS, NO_TLS, for_libraries, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import DISCONNECT, TIMEOUT_SECONDS, Reply, make_redirect
from tests.support.client_wire import *  # noqa: F403
from tests.support.client_wire import get_results, wait_for_request_count
from tests.support.helpers import wait_for_queue_length
from tests.support.internals import is_queue_empty
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter

TIMEOUT_ERRORS = (*CONNECTION_ERRORS, requests.Timeout)
for_async_clients = for_libraries("httpx-async", "httpx2-async", "aiohttp")


@pytest.fixture
def slots():
    return ConcurrencyLimiter(1)


def wait_for_release(slots, api):
    wait_until(lambda: get_used_count(slots, api.host) == 0)


@pytest.mark.parametrize("action", ["read", "close"])
def test_slot_is_held_until_body_is_read_or_closed(client, api, slots, stall, action):
    blocker = stall("before_body")
    response = client.limit(slots).open_stream(api.url)
    future = client.start(api.url)
    wait_for_queue_length(slots, 1, api.host)
    assert len(api.times) == 1
    if action == "read":
        blocker.set()
        assert client.read_body(response) == b"{}"
    else:
        client.close_response(response)
    assert future.result(TIMEOUT_SECONDS) == 200
    assert get_used_count(slots, api.host) == 0


def test_closing_response_again_releases_no_other_slot(client, api, slots, stall):
    stall("before_body"), stall("before_body")
    first_response = client.limit(slots).open_stream(api.url)
    client.close_response(first_response)
    second_response = client.open_stream(api.url)
    client.close_response(first_response)
    assert get_used_count(slots, api.host) == 1
    client.close_response(second_response)


def test_response_without_body_releases_slot(client, api, slots):
    api.queue_replies(Reply(204, body=b""))
    assert client.limit(slots).get(api.url) == 204
    assert get_used_count(slots, api.host) == 0


def test_garbage_collected_response_releases_slot(client, api, slots, stall, library):
    blocker = stall("before_body")
    response = client.limit(slots).open_stream(api.url)
    assert get_used_count(slots, api.host) == 1
    del response
    if library == "aiohttp":  # its connector references the response until the body has arrived
        blocker.set()

    def is_released():
        client.call(gc.collect)
        return get_used_count(slots, api.host) == 0

    wait_until(is_released)


def test_dropped_connection_releases_slot(client, api, slots):
    api.queue_replies(DISCONNECT, DISCONNECT)
    error = client.limit(slots).start(api.url).exception(TIMEOUT_SECONDS)
    assert isinstance(error, CONNECTION_ERRORS)
    assert get_used_count(slots, api.host) == 0


@pytest.mark.parametrize("stage", ["before_headers", "before_body"])
def test_read_timeout_releases_slot(make_client, api, slots, stall, stage):
    stall(stage)
    error = make_client(read_timeout=0.05).limit(slots).start(api.url).exception(TIMEOUT_SECONDS)
    assert isinstance(error, TIMEOUT_ERRORS)
    assert get_used_count(slots, api.host) == 0


def test_failed_read_releases_slot_of_unclosed_response(client, api, slots, stall):
    def abort_connection():
        blocker()
        raise ConnectionAbortedError

    blocker = stall("before_body")
    api.queued_replies[0] = Reply(before_body=abort_connection)
    response = client.limit(slots).open_stream(api.url)
    blocker.set()
    with pytest.raises((*CONNECTION_ERRORS, requests.RequestException, aiohttp.ClientError)):
        client.read_body(response)
    assert get_used_count(slots, api.host) == 0


@for_libraries("httpx-async", "httpx2-async")
def test_cancelled_read_releases_slot_of_unclosed_response(client, api, slots, stall):
    stall("before_body")
    response = client.limit(slots).open_stream(api.url)
    future = client.start_call(response.aread)
    wait_until(lambda: response.is_stream_consumed)
    future.cancel()
    wait_for_release(slots, api)


@for_libraries("requests")
def test_error_in_response_hook_releases_slot(client, api, slots):
    client.client.hooks["response"].append(lambda response, **_: response.raise_for_status())
    api.queue_replies(Reply(500))
    error = client.limit(slots).start(api.url).exception(TIMEOUT_SECONDS)
    assert (error.response.status_code, get_used_count(slots, api.host)) == (500, 0)


@for_async_clients
@pytest.mark.parametrize("stage", ["before_headers", "before_body"])
def test_cancelled_request_releases_slot(client, api, slots, stall, stage):
    stall(stage)
    future = client.limit(slots).start(api.url)
    wait_for_request_count(api, 1)
    assert get_used_count(slots, api.host) == 1
    future.cancel()
    wait_for_release(slots, api)


@for_async_clients
def test_request_cancelled_while_waiting_for_slot_is_not_sent(client, api, slots):
    with slots.limit(api.host):
        future = client.limit(slots).start(api.url)
        wait_for_queue_length(slots, 1, api.host)
        future.cancel()
        wait_until(lambda: is_queue_empty(slots))
    assert (api.times, get_used_count(slots, api.host)) == ([], 0)


def test_timeout_raises_while_no_slot_is_free(client, api, slots):
    with slots.limit(api.host), pytest.raises(RateLimitExceeded):
        client.limit(slots, timeout=0).get(api.url)
    assert client.get(api.url) == 200
    assert len(api.times) == 1


def test_redirects_need_only_one_slot(client, api, slots):
    api.queue_replies(make_redirect("/a"), make_redirect("/b")._replace(body=bytes(2**20)))
    assert client.limit(slots, timeout=0).get(api.url) == 200
    assert get_used_count(slots, api.host) == 0


@for_libraries("requests")
@pytest.mark.parametrize("failure", [Reply(500), DISCONNECT], ids=["status", "connection"])
def test_urllib3_retries_need_only_one_slot(client, api, slots, failure):
    client.client.mount("http://", HTTPAdapter(max_retries=Retry(3, status_forcelist=[500])))
    api.queue_replies(failure, failure)
    response = client.limit(slots, timeout=0).open_stream(api.url)
    assert (response.status_code, get_used_count(slots, api.host)) == (200, 1)
    response.close()
    assert get_used_count(slots, api.host) == 0


@for_libraries("httpx", "httpx2")
def test_transport_that_retries_without_closing_needs_only_one_slot(
    make_client, api, slots, library
):
    class RetryTransport({"httpx": httpx, "httpx2": httpx2}[library].HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            return super().handle_request(request) if response.is_error else response

    api.queue_replies(Reply(500))
    client = make_client(transport=RetryTransport(**NO_TLS)).limit(slots, timeout=0)
    assert client.get(api.url) == 200
    assert get_used_count(slots, api.host) == 0


@for_libraries("aiohttp")
@pytest.mark.parametrize("retry_index", [0, 2], ids=["outer", "inner"])
def test_middleware_that_retries_without_closing_needs_only_one_slot(
    client, api, slots, limiter, stall, retry_index
):
    async def retry_once(request, handler):
        response = await handler(request)
        return response if response.ok else await handler(request)

    stall("before_body", Reply(500))
    client.limit(slots, timeout=0).limit(limiter).middlewares.insert(retry_index, retry_once)
    assert client.get(api.url) == 200
    assert (get_used_count(slots, api.host), get_used_count(limiter, api.host)) == (0, 2)


@pytest.mark.parametrize("is_rate_first", [False, True])
def test_waiting_for_slot_spends_no_rate_permit(client, api, clock, slots, stall, is_rate_first):
    limiter = RollingLimiter("2/min", margin=0, clock=clock)
    for each in (limiter, slots) if is_rate_first else (slots, limiter):
        client.limit(each)
    stall("before_body")
    response = client.open_stream(api.url)
    future = client.start(api.url)
    wait_for_queue_length(slots, 1, api.host)
    assert get_used_count(limiter, api.host) == 1
    clock.advance(10)
    client.close_response(response)
    assert [future.result(TIMEOUT_SECONDS), client.get(api.url)] == [200] * 2
    assert api.times == [0, 10, 60]


@pytest.mark.usefixtures("avoid_httpcore_race")
def test_no_more_requests_are_in_flight_than_slots(client, api, stall):
    slots, blockers = ConcurrencyLimiter(3), [stall("before_body") for _ in range(6)]
    client.limit(slots)
    futures = [client.start(api.url) for _ in blockers]
    for done_count, blocker in enumerate(blockers):
        if done_count < 3:
            wait_for_request_count(api, done_count + 3)
            wait_for_queue_length(slots, 3 - done_count, api.host)
            assert len(api.times) == done_count + 3
        blocker.set()
    assert get_results(futures) == [200] * 6


@for_libraries("requests", "httpx", "httpx2-async", "aiohttp")
def test_clients_share_slots_through_store(make_client, api, stall, shared_store, name):
    slots, other_slots = (ConcurrencyLimiter(1, store=shared_store, name=name) for _ in range(2))
    client, other_client = make_client().limit(slots), make_client().limit(other_slots, timeout=0)
    api.queue_replies(make_redirect("/a"))
    blocker = stall("before_body")
    response = client.open_stream(api.url)
    with pytest.raises(RateLimitExceeded):
        other_client.get(api.url)
    blocker.set()
    client.read_body(response)
    wait_for_release(other_slots, api)
    assert other_client.get(api.url) == 200
    wait_for_release(slots, api)
