"""Each request that a client sends acquires one permit, and its other features still work."""

import asyncio
import copy
import logging
import math
import pickle
import socket

import aiohttp
import httpx
import httpx2
import pytest
import requests
import yarl
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from tests.support.client_drivers import CONNECTION_ERRORS, NO_TLS, for_libraries, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import (
    DISCONNECT,
    TIMEOUT_SECONDS,
    FixedWindow,
    Reply,
    ResponseBlocker,
    RollingWindow,
    TokenBucket,
    make_429_reply,
    make_redirect,
)
from tests.support.helpers import (
    ROOT,
    get_frozen_time,
    has_queue_length,
    run_python,
    wait_for_queue_length,
)
from tests.support.internals import count_in_flight, is_queue_empty
from tests.support.servers import wait_until
from ttlimit import CounterLimiter, PacedLimiter, RateLimitExceeded, RollingLimiter
from ttlimit.clients import aiohttp_middleware, host, limit_client, remove_limits

for_httpx_clients = for_libraries("httpx", "httpx2", "httpx-async", "httpx2-async")
for_limit_client = for_libraries("requests", "httpx", "httpx2", "httpx-async", "httpx2-async")
for_async_clients = for_libraries("httpx-async", "httpx2-async", "aiohttp")


@pytest.fixture
def closed_host():
    """A bound port on which nothing listens."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused_socket.getsockname()[1]}"


def test_requests_and_redirects_wait_for_permits_on_every_store(client, api, store_options):
    client.limit(RollingLimiter("2/min", margin=0, **store_options))
    api.queue_replies(make_redirect("/a"), make_redirect("/b"))
    assert [client.get(api.url) for _ in range(3)] == [200] * 3
    assert api.times == [0, 0, 60, 60, 120]


@pytest.mark.parametrize(
    ("quota", "limiter_class", "options"),
    [
        (RollingWindow, RollingLimiter, {}),
        (FixedWindow, CounterLimiter, {}),
        (TokenBucket, PacedLimiter, {"burst": "full"}),
    ],
)
def test_matching_limit_uses_whole_server_quota_without_429(
    client, api, clock, quota, limiter_class, options
):
    api.quota = quota(3, 60)
    client.limit(limiter_class("3/min", clock=clock, **options), follow=False)
    assert [client.get(api.url) for _ in range(9)] == [200] * 9
    assert api.times[-1] == pytest.approx(120, rel=0.1)


def test_redirect_is_charged_to_target_host(client, api, other_api, limiter):
    api.queue_replies(make_redirect(other_api.url))
    other_api.queue_replies(make_redirect("/moved"))
    assert client.limit(limiter).get(api.url) == 200
    assert (get_used_count(limiter, api.host), get_used_count(limiter, other_api.host)) == (1, 2)


def test_digest_authentication_acquires_permit_for_both_requests(make_client, api, limiter):
    challenge = 'Digest realm="api", nonce="abc", qop="auth", algorithm=MD5'
    api.queue_replies(Reply(401, {"WWW-Authenticate": challenge}))
    assert make_client(digest=("me", "word")).limit(limiter).get(api.url) == 200
    assert api.received_requests[1].headers["Authorization"].startswith("Digest")
    assert get_used_count(limiter, api.host) == 2


def test_streamed_response_is_returned_before_its_body(client, api, limiter):
    body_blocker, in_flight_counts = ResponseBlocker(), []

    def on_headers():
        in_flight_counts.append(count_in_flight(limiter))
        body_blocker.set()

    api.queue_replies(Reply(body=b"late", before_body=body_blocker))
    assert client.limit(limiter).stream(api.url, on_headers) == b"late"
    assert (in_flight_counts, get_used_count(limiter, api.host)) == ([0], 1)


@pytest.mark.parametrize("is_from_environment", [False, True])
def test_proxy_is_preserved_and_key_is_target_host(
    make_client, api, other_api, limiter, monkeypatch, is_from_environment
):
    proxy = other_api
    if is_from_environment:
        monkeypatch.setenv("http_proxy", proxy.url)
    client = make_client(proxy=None if is_from_environment else proxy.url)
    assert client.limit(limiter).get(api.url) == 200
    assert [request.target for request in proxy.received_requests] == [api.url]
    assert (get_used_count(limiter, api.host), get_used_count(limiter, proxy.host)) == (1, 0)


def test_refused_connection_is_charged_and_releases_permit(client, limiter, closed_host):
    with pytest.raises(CONNECTION_ERRORS):
        client.limit(limiter).get(f"http://{closed_host}/")
    assert (get_used_count(limiter, closed_host), count_in_flight(limiter)) == (1, 0)


def test_dropped_connection_is_charged_for_each_attempt(client, api, limiter):
    api.queue_replies(DISCONNECT, DISCONNECT)
    with pytest.raises(CONNECTION_ERRORS):
        client.limit(limiter).get(api.url)
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (
        len(api.received_requests),
        0,
    )


@for_async_clients
def test_request_cancelled_while_queued_is_not_sent_or_charged(client, api):
    limiter = RollingLimiter("1/min", clock=get_frozen_time)
    client.limit(limiter).get(api.url)
    future = client.start(api.url)
    wait_until(lambda: has_queue_length(limiter, 1, api.host))
    future.cancel()
    wait_until(lambda: is_queue_empty(limiter))
    assert (
        len(api.received_requests),
        get_used_count(limiter, api.host),
        count_in_flight(limiter),
    ) == (1, 1, 0)


@for_async_clients
def test_request_cancelled_in_flight_stays_charged(client, api, limiter, loop):
    blocker = ResponseBlocker()
    api.queue_replies(Reply(before_headers=blocker))

    async def cancel_after_arrival():
        task = asyncio.create_task(client.limit(limiter).get_async(api.url))
        await asyncio.to_thread(wait_until, lambda: api.received_requests)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert loop.run(cancel_after_arrival)
    blocker.set()
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (1, 0)


def test_rolling_permit_is_timestamped_at_response(client, api, clock, store_options):
    client.limit(RollingLimiter("1/min", margin=0, **store_options))
    api.queue_replies(Reply(before_headers=lambda: clock.advance(20)))
    client.get(api.url)
    client.get(api.url)
    assert api.times == [0, 80]


@pytest.mark.parametrize("key", [None, "everything"])
def test_constant_key_gives_all_hosts_one_quota(client, api, other_api, limiter, key):
    client.limit(limiter, key=key)
    client.get(api.url)
    client.get(other_api.url)
    assert (get_used_count(limiter, key), get_used_count(limiter, api.host)) == (2, 0)


def test_key_and_cost_functions_receive_library_request(client, api, limiter):
    def get_last_segment(request):
        return str(request.url).rpartition("/")[2]

    client.limit(
        limiter,
        key=lambda request: request.method,
        cost=lambda request: int(get_last_segment(request)),
    )
    api.queue_replies(make_redirect("/4"))
    client.get(f"{api.url}3")
    assert get_used_count(limiter, "GET") == 7


def test_no_request_is_sent_if_key_function_raises(client, api, limiter):
    with pytest.raises(ZeroDivisionError):
        client.limit(limiter, key=lambda request: 1 / 0).get(api.url)
    assert (api.received_requests, count_in_flight(limiter)) == ([], 0)


@pytest.mark.parametrize("timeout", [0, 59])
def test_delay_exceeding_timeout_raises_without_sending(client, api, clock, timeout):
    limiter = RollingLimiter("3/min", margin=0, clock=clock)
    client.limit(limiter, timeout=timeout, cost=2).get(api.url)
    with pytest.raises(RateLimitExceeded, match="60 s") as error:
        client.get(api.url)
    assert error.value.decision.retry_after == 60
    assert (api.times, count_in_flight(limiter)) == ([0], 0)


def test_cost_exceeding_limit_raises(client, api, limiter):
    with pytest.raises(RateLimitExceeded, match="never") as error:
        client.limit(limiter, cost=101).get(api.url)
    assert error.value.decision.retry_after == math.inf


def test_same_limiter_applied_twice_charges_once(client, api, store_options):
    limiter = RollingLimiter("2/min", margin=0, **store_options)
    client.limit(limiter).limit(limiter)
    assert [client.get(api.url) for _ in range(3)] == [200] * 3
    assert api.times == [0, 0, 60]


def test_two_limiters_are_charged_atomically(client, api, clock, limiter):
    strict_limiter = RollingLimiter("1/min", margin=0, clock=clock)
    client.limit(limiter).limit(strict_limiter, key=None, timeout=0).get(api.url)
    with pytest.raises(RateLimitExceeded):
        client.get(api.url)
    assert (get_used_count(limiter, api.host), get_used_count(strict_limiter, None)) == (1, 1)
    assert count_in_flight(limiter) == count_in_flight(strict_limiter) == 0


def test_credentials_and_query_appear_in_no_key_log_or_error(client, api, server, name, caplog):
    limiter = RollingLimiter("1/h", store=server.url, name=name)
    url = f"http://me:hunter2@{api.host}/?token=hunter2"
    api.queue_replies(Reply(), make_429_reply(5)._replace(before_headers=server.kill))
    client.limit(limiter, timeout=0).get(url)
    with pytest.raises(RateLimitExceeded) as error:
        client.get(url)
    keys = server.client.keys()
    assert get_used_count(limiter, api.host) == 1
    limiter.reset(api.host)
    with caplog.at_level(logging.DEBUG, "ttlimit"):
        client.get(url)
    log_messages = [record.getMessage() for record in caplog.records if record.name == "ttlimit"]
    assert keys and log_messages
    assert "hunter2" not in f"{keys} {log_messages} {error.value}"


def mount_retry_adapter(session, retry):
    session.mount("http://", HTTPAdapter(max_retries=retry))


@for_libraries("requests")
@pytest.mark.parametrize("failure", [Reply(500), DISCONNECT], ids=["status", "connection"])
def test_each_retry_of_adapter_mounted_later_waits_for_permit(client, api, clock, failure):
    client.limit(RollingLimiter("1/min", margin=0, clock=clock))
    mount_retry_adapter(client.client, Retry(total=3, status_forcelist=[500]))
    api.queue_replies(failure, failure)
    assert client.get(api.url) == 200
    assert api.times == [0, 60, 120]


@for_libraries("requests")
def test_exhausted_retries_are_all_charged(client, limiter, closed_host):
    mount_retry_adapter(client.client, 2)
    with pytest.raises(requests.ConnectionError):
        client.limit(limiter).get(f"http://{closed_host}/")
    assert (get_used_count(limiter, closed_host), count_in_flight(limiter)) == (3, 0)


@for_libraries("requests")
@pytest.mark.parametrize("raise_on_status", [True, False])
def test_throttling_response_that_exhausts_retries_pauses_key(
    client, api, limiter, raise_on_status
):
    mount_retry_adapter(
        client.client, Retry(total=1, status_forcelist=[429], raise_on_status=raise_on_status)
    )
    api.queue_replies(Reply(429), make_429_reply(30))
    error = client.limit(limiter).start(api.url).exception(TIMEOUT_SECONDS)
    assert isinstance(error, requests.exceptions.RetryError) == raise_on_status
    assert (limiter.peek(api.host).retry_after, count_in_flight(limiter)) == (30, 0)


@for_libraries("requests")
@pytest.mark.parametrize("failure", [Reply(500), DISCONNECT], ids=["status", "connection"])
def test_retry_delay_exceeding_timeout_raises(client, api, clock, failure):
    limiter = RollingLimiter("1/min", clock=clock)
    mount_retry_adapter(client.client, Retry(total=3, status_forcelist=[500]))
    api.queue_replies(failure)
    with pytest.raises(RateLimitExceeded):
        client.limit(limiter, timeout=1).get(api.url)
    assert (len(api.received_requests), count_in_flight(limiter)) == (1, 0)


@for_libraries("requests")
def test_other_session_sharing_adapter_stays_unlimited(make_client, api, limiter):
    limited, unlimited = make_client().limit(limiter), make_client()
    mount_retry_adapter(limited.client, Retry(total=1, status_forcelist=[500]))
    unlimited.client.adapters = limited.client.adapters
    limited.get(api.url)
    api.queue_replies(Reply(500))
    assert unlimited.get(api.url) == 200
    assert get_used_count(limiter, api.host) == 1


@for_libraries("requests")
def test_session_hook_can_send_nested_request(client, api, other_api, limiter):
    def send_report(response, **options):
        if response.url == api.url:
            client.client.get(other_api.url)

    client.client.hooks["response"].append(send_report)
    client.limit(limiter).get(api.url)
    assert (get_used_count(limiter, api.host), get_used_count(limiter, other_api.host)) == (1, 1)


@for_libraries("requests")
def test_pickled_session_shares_limit_and_keeps_retries(client, api, name):
    limiter = RollingLimiter("100/h", name=name)
    mount_retry_adapter(client.client, Retry(total=1, status_forcelist=[500]))
    client.limit(limiter).get(api.url)
    api.queue_replies(Reply(500))
    with pickle.loads(pickle.dumps(client.client)) as session:
        assert session.get(api.url).status_code == 200
    assert get_used_count(limiter, api.host) == 3


@for_httpx_clients
@pytest.mark.parametrize("are_set_after_limiting", [False, True])
def test_user_hooks_run_while_no_permit_is_held(client, api, limiter, are_set_after_limiting):
    observed_counts = []
    record_counts = client.wrap_hook(
        lambda message: observed_counts.append(
            (get_used_count(limiter, api.host), count_in_flight(limiter))
        )
    )
    if are_set_after_limiting:
        client.limit(limiter).get(api.url)
        limiter.reset(api.host)
    client.client.event_hooks = {"request": [record_counts], "response": [record_counts]}
    if not are_set_after_limiting:
        client.limit(limiter)
    client.get(api.url)
    assert observed_counts == [(0, 0), (1, 0)]


@for_httpx_clients
def test_throttling_response_pauses_key_even_if_user_hook_raises(client, api, limiter):
    client.client.event_hooks["response"] = [
        client.wrap_hook(lambda reply: reply.raise_for_status())
    ]
    api.queue_replies(make_429_reply(30))
    with pytest.raises((httpx.HTTPStatusError, httpx2.HTTPStatusError)):
        client.limit(limiter).get(api.url)
    assert limiter.peek(api.host).retry_after == 30


@for_libraries("httpx", "httpx2")
def test_hooks_copied_from_limited_client_do_not_charge_twice(make_client, api, other_api, limiter):
    source_client, target_client = make_client().limit(limiter), make_client()
    source_client.get(api.url)
    target_client.client.event_hooks = source_client.client.event_hooks
    target_client.limit(limiter).get(other_api.url)
    assert (get_used_count(limiter, api.host), get_used_count(limiter, other_api.host)) == (1, 1)


def test_rate_function_selects_rate_for_each_request(client, api, other_api, clock):
    rates = {api.host: "1/min"}
    limiter = RollingLimiter("2/min", margin=0, clock=clock)
    client.limit(limiter, rate=lambda request: rates.get(host(request)))
    for server in [other_api] * 2 + [api] * 2:
        client.get(server.url)
    assert (other_api.times, api.times) == ([0, 0], [0, 60])


def test_changing_rate_function_result_forgives_no_usage(client, api, limiter):
    rates = iter(["3/min", "3/min", "2/min"])
    client.limit(limiter, rate=lambda request: next(rates))
    assert [client.get(api.url) for _ in range(3)] == [200] * 3
    assert api.times == [0, 0, 60]


@for_limit_client
def test_remove_limits_removes_every_limit_and_allows_new_ones(client, api, clock, limiter):
    original_class = type(client.client)
    client.limit(limiter).limit(RollingLimiter("1/min", clock=clock), key=None).get(api.url)
    assert remove_limits(remove_limits(client.client)) is client.client
    client.get(api.url)
    assert (type(client.client), get_used_count(limiter, api.host)) == (original_class, 1)
    client.limit(limiter).get(api.url)
    assert (api.times, get_used_count(limiter, api.host)) == ([0, 0, 0], 2)


@for_limit_client
def test_copy_is_limited_and_sends_its_own_credentials(client, api, limiter):
    client.limit(limiter).client.auth = ("a", "a")
    copied_client = copy.copy(client)
    copied_client.client = copy.copy(client.client)
    copied_client.client.auth = ("b", "b")
    copied_client.get(api.url)
    client.get(api.url)
    credentials = [request.headers["Authorization"] for request in api.received_requests]
    assert credentials == ["Basic Yjpi", "Basic YTph"]
    remove_limits(copied_client.client)
    copied_client.get(api.url)
    client.get(api.url)
    assert get_used_count(limiter, api.host) == 3


@for_libraries("requests")
def test_adapter_keeps_its_type_and_charges_once_if_mounted_again(client, api, limiter):
    adapter = client.limit(limiter).client.get_adapter(api.url)
    assert type(adapter) is HTTPAdapter
    client.client.mount(api.url, adapter)
    client.get(api.url)
    assert get_used_count(limiter, api.host) == 1


def test_unlimited_client_is_not_charged_or_paused(make_client, api, limiter):
    make_client().limit(limiter).get(api.url)
    unlimited = make_client()
    api.queue_replies(make_429_reply(30))
    assert [unlimited.get(api.url) for _ in range(2)] == [429, 200]
    assert (api.times, get_used_count(limiter, api.host)) == ([0, 0, 0], 1)


@for_libraries("requests")
def test_unlimited_session_in_hook_is_not_charged(make_client, api, other_api, limiter):
    def send_report(response, **options):
        unlimited.client.get(other_api.url)

    limited, unlimited = make_client().limit(limiter), make_client()
    limited.client.hooks["response"].append(send_report)
    other_api.queue_replies(make_429_reply(30))
    limited.get(api.url)
    assert (get_used_count(limiter, api.host), get_used_count(limiter, other_api.host)) == (1, 0)


def test_limit_client_accepts_subclasses_and_returns_same_object(limiter):
    class CustomSession(requests.Session):
        pass

    for client in [CustomSession(), httpx.Client(**NO_TLS), httpx2.AsyncClient(**NO_TLS)]:
        assert limit_client(client, limiter) is client


@pytest.mark.parametrize(
    "invalid_value", [None, requests, requests.Session, "http://me:hunter2@localhost"]
)
def test_unsupported_client_raises_type_error_listing_supported_ones(invalid_value, limiter):
    with pytest.raises(TypeError, match=r"requests.*httpx.*httpx2.*aiohttp") as error:
        limit_client(invalid_value, limiter)
    assert "hunter2" not in str(error.value)


def test_unsupported_client_error_names_its_module_and_decorator(limiter):
    session_class = type("Session", (), {"__module__": "niquests.sessions"})
    with pytest.raises(TypeError, match=r"niquests\.sessions\.Session.*decorator @limiter"):
        limit_client(session_class(), limiter)


def test_aiohttp_session_error_names_aiohttp_middleware(limiter):
    async def limit_session():
        async with aiohttp.ClientSession() as session:
            limit_client(session, limiter)

    with pytest.raises(TypeError, match="aiohttp_middleware"):
        asyncio.run(limit_session())


@pytest.mark.parametrize(
    "invalid_value",
    [
        {"limiter": "10/s"},
        {"cost": -1},
        {"rate": "10/s"},
        {"timeout": -1},
        {"key": asyncio.sleep},
        {"max_pause": -1},
        {"max_pause": "1h"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_invalid_option_is_named_before_any_request(limiter, invalid_value):
    (option,) = invalid_value
    with pytest.raises((TypeError, ValueError), match=option):
        aiohttp_middleware(**{"limiter": limiter} | invalid_value)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://API.Example.com/a/b", "api.example.com"),
        ("https://example.com:443", "example.com"),
        ("http://example.com:80/", "example.com"),
        ("http://example.com:443/", "example.com:443"),
        ("https://me:word@example.com:8443/a?token=b#c", "example.com:8443"),
        ("https://example.com?next=/a@b", "example.com"),
        ("http://[::1]:8000/", "[::1]:8000"),
        ("https://bücher.example/", "xn--bcher-kva.example"),
    ],
)
def test_host_is_identical_for_every_request_type(url, key):
    forms = [url, yarl.URL(url), httpx.URL(url), requests.Request("GET", url).prepare()]
    forms += [httpx.Request("GET", url), httpx2.Request("GET", url)]
    assert [host(form) for form in forms] == [key] * len(forms)


def test_import_loads_no_client_library():
    libraries = {"requests", "urllib3", "httpx", "httpx2", "aiohttp"}
    code = f"import sys, ttlimit.clients; print(sys.modules.keys() & {libraries})"
    assert run_python("-c", code, cwd=ROOT) == "set()"


def test_request_with_higher_priority_is_sent_first(make_client, api):
    limiter = CounterLimiter("1/h")
    batch, interactive = (make_client().limit(limiter, key=None, priority=each) for each in (0, 1))
    limiter.acquire()
    batch_response = batch.start(api.url)
    wait_for_queue_length(limiter, 1)
    interactive_response = interactive.start(api.url)
    wait_for_queue_length(limiter, 2)
    limiter.rate = 2
    assert interactive_response.result(30) == 200 and not batch_response.done()
    limiter.rate = 3
    assert batch_response.result(30) == 200
