"""A server's rate limit headers can lower a client's request rate, and never raise it."""

import math
import pickle
import time
from concurrent.futures import wait
from datetime import timedelta
from email.utils import formatdate

import httpx
import pytest
import requests

from tests.support.client_drivers import CONNECTION_ERRORS, for_libraries, get_used_count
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
    make_quota_headers,
)
from tests.support.helpers import ROOT, run_concurrently, run_python
from tests.support.internals import TRACKER_EVICTION_SIZE, count_in_flight, count_waiting_for_server
from tests.support.servers import find_free_port, wait_until
from ttlimit import RateLimitExceeded, RollingLimiter
from ttlimit.clients import host, limit_client
from ttlimit.testing import fake_time

for_thread_and_task = for_libraries("requests", "httpx2-async")
for_each_quota = pytest.mark.parametrize("quota", [RollingWindow, FixedWindow, TokenBucket])


def make_quota_reply(remaining, reset_after=30, **options):
    return Reply(headers=make_quota_headers(remaining, reset_after), **options)


def send_blocked_request(client, api, reply):
    """Send a request whose response is blocked. Return a function that unblocks it."""
    blocker, arrival_count = ResponseBlocker(), len(api.received_requests)
    api.queue_replies(reply._replace(before_headers=blocker))
    future = client.start(api.url)
    wait_until(lambda: len(api.received_requests) > arrival_count)

    def unblock_response():
        blocker.set()
        return future.result(TIMEOUT_SECONDS)

    return unblock_response


def test_retry_after_pauses_host_for_all_limiters_on_store(client, api, shared_store, name):
    limiter, other_limiter = (
        RollingLimiter("100/min", store=shared_store, name=name) for _ in range(2)
    )
    api.queue_replies(make_429_reply(3600))
    assert client.limit(limiter).get(api.url) == 429
    assert 3000 < other_limiter.peek(api.host).retry_after <= 3600
    assert other_limiter.peek("another host")
    assert len(api.received_requests) == 1


@pytest.mark.parametrize(
    "reply", [make_429_reply(30), make_quota_reply(0)], ids=["throttled", "exhausted"]
)
@pytest.mark.parametrize(("follow", "times"), [(True, [0, 30]), (False, [0, 0])])
def test_next_request_is_delayed_only_with_follow(client, api, limiter, reply, follow, times):
    api.queue_replies(reply)
    client.limit(limiter, follow=follow)
    assert [client.get(api.url), client.get(api.url)] == [reply.status, 200]
    assert api.times == times


@for_thread_and_task
@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, {"Retry-After": 30}),
        Reply(503, {"Retry-After": "soon"}),
        Reply(503, {"Retry-After": -5}),
        make_quota_reply(-1),
        make_quota_reply(1),
    ],
    ids=["status 200", "malformed", "negative delay", "negative remaining", "one remaining"],
)
def test_response_without_valid_delay_causes_no_pause(client, api, limiter, reply):
    api.queue_replies(reply)
    assert client.limit(limiter).get(api.url) == reply.status
    client.get(api.url)
    assert api.times == [0, 0]


def test_high_server_quota_does_not_raise_limit(client, api, clock):
    api.quota = FixedWindow(1000, 1)
    client.limit(RollingLimiter("2/min", margin=0, clock=clock))
    for _ in range(5):
        client.get(api.url)
    assert api.times == [0, 0, 60, 60, 120]


@for_thread_and_task
@pytest.mark.parametrize(
    "late_reply", [make_429_reply(1), make_quota_reply(99)], ids=["shorter", "high remaining"]
)
def test_late_response_does_not_shorten_pause(client, api, limiter, late_reply):
    unblock_response = send_blocked_request(client.limit(limiter), api, late_reply)
    api.queue_replies(make_429_reply(30))
    client.get(api.url)
    unblock_response()
    assert limiter.peek(api.host).retry_after == 30


def test_in_flight_requests_count_against_remaining(client, api, limiter):
    unblock_response = send_blocked_request(client.limit(limiter), api, Reply())
    api.queue_replies(make_quota_reply(1))
    client.get(api.url)
    client.get(api.url)
    unblock_response()
    assert api.times == [0, 0, 30]


@for_thread_and_task
def test_clients_on_one_limiter_share_quota_estimate(make_client, api, limiter):
    api.queue_replies(make_quota_reply(2))
    for _ in range(4):
        make_client().limit(limiter).get(api.url)
    assert api.times == [0, 0, 0, 30]


@for_each_quota
def test_quota_partly_used_by_another_program_is_not_exceeded(client, api, limiter, quota):
    api.quota = quota(50, 60)
    for _ in range(30):
        api.quota.handle_request(0)
    client.limit(limiter)
    run_concurrently(lambda _: [client.get(api.url) for _ in range(5)])
    assert (api.statuses, count_in_flight(limiter)) == ([200] * 40, 0)


@for_each_quota
def test_limit_of_twice_server_quota_gets_no_429(client, api, clock, quota):
    api.quota = quota(16, 60)
    client.limit(RollingLimiter("32/min", clock=clock))
    run_concurrently(lambda _: [client.get(api.url) for _ in range(6)])
    assert api.statuses == [200] * 48


@for_thread_and_task
@for_each_quota
def test_whole_quota_is_used_with_fractional_periods(client, api, limiter, quota, clock):
    api.quota = quota(7, 10.123457)
    client.limit(limiter)
    for _ in range(28):
        client.get(api.url)
        clock.advance(0.013)
    assert api.statuses == [200] * 28
    assert api.times[-1] < 33


@pytest.fixture
def probing_client(client, api, limiter):
    """A client whose next request is the first since an exhausted quota was reset."""
    api.queue_replies(make_quota_reply(0))
    client.limit(limiter).get(api.url)
    return client


def are_pending(futures):
    return not wait(futures, 0.05).done


def test_requests_after_reset_follow_probe_response(probing_client, api):
    unblock_response = send_blocked_request(probing_client, api, make_quota_reply(0))
    other_future = probing_client.start(api.url)
    assert are_pending([other_future])
    unblock_response()
    assert other_future.result(TIMEOUT_SECONDS) == 200
    assert api.times == [0, 30, 60]


@for_thread_and_task
def test_requests_wait_at_most_one_second_for_probe(probing_client, api, clock):
    unblock_response = send_blocked_request(probing_client, api, Reply())
    other_futures = [probing_client.start(api.url) for _ in range(3)]
    assert are_pending(other_futures)
    clock.advance(1)
    assert [other_future.result(TIMEOUT_SECONDS) for other_future in other_futures] == [200] * 3
    unblock_response()


def test_failed_probe_does_not_delay_other_requests(probing_client, api):
    api.queue_replies(DISCONNECT, DISCONNECT)
    with pytest.raises(CONNECTION_ERRORS):
        probing_client.get(api.url)
    api.queued_replies.clear()
    assert probing_client.get(api.url) == 200
    assert api.times[-1] == 30


@for_thread_and_task
def test_timeout_applies_while_probe_is_in_flight(probing_client, make_client, api, limiter):
    unblock_response = send_blocked_request(probing_client, api, Reply())
    used_before_count = get_used_count(limiter, api.host)
    with pytest.raises(RateLimitExceeded):
        make_client().limit(limiter, timeout=0).get(api.url)
    unblock_response()
    assert (get_used_count(limiter, api.host), count_in_flight(limiter)) == (used_before_count, 0)


@for_libraries("requests")
def test_timeout_covers_sum_of_limiter_and_server_delays(client, api, clock):
    def pause_key_during_wait(event):
        if event.waited:  # the limiter's wait of 60 s has ended, and the server's begins
            unblock_response()

    limiter = RollingLimiter("2/min", margin=0, clock=clock, on_decision=pause_key_during_wait)
    unblock_response = send_blocked_request(
        client.limit(limiter, timeout=70), api, make_429_reply(40)
    )
    limiter.acquire(api.host)
    with pytest.raises(RateLimitExceeded, match="paused by the server"):
        client.get(api.url)
    assert len(api.times) == 1


@pytest.mark.parametrize(
    "reply",
    [Reply(), make_429_reply(30), make_quota_reply(0)],
    ids=["ok", "throttled", "exhausted"],
)
def test_response_is_returned_during_store_outage(client, api, server, name, clock, reply):
    def advance_clock_and_kill_store():
        clock.advance(10)
        server.kill()

    limiter = RollingLimiter("100/min", store=server.url, name=name, clock=clock)
    api.queue_replies(reply._replace(before_headers=advance_clock_and_kill_store))
    assert client.limit(limiter).get(api.url) == reply.status
    assert count_in_flight(limiter) == 0


@for_thread_and_task
def test_exhausted_quota_delays_request_during_store_outage(client, api, server, name, clock):
    limiter = RollingLimiter(
        "100/min", store=server.url, name=name, clock=clock, on_store_error="local"
    )
    api.queue_replies(make_quota_reply(0, before_headers=server.kill))
    client.limit(limiter).get(api.url)
    assert client.get(api.url) == 200
    assert api.times == [0, 30]


@pytest.mark.parametrize("is_overall_first", [False, True])
@pytest.mark.parametrize("overall_key", [None, "all hosts"])
@pytest.mark.parametrize(
    "reply", [make_429_reply(600), make_quota_reply(1, 600)], ids=["throttled", "one remaining"]
)
def test_one_host_does_not_pause_other_hosts_through_overall_limit(
    client, api, other_api, limiter, clock, reply, overall_key, is_overall_first
):
    overall_limiter = RollingLimiter("1000/min", clock=clock)
    limits = [(limiter, host), (overall_limiter, overall_key)]
    for each_limiter, key in reversed(limits) if is_overall_first else limits:
        client.limit(each_limiter, key=key)
    api.queue_replies(reply)
    for url in [api.url, other_api.url, other_api.url, api.url, api.url]:
        client.get(url)
    assert (other_api.times, api.times[-1]) == ([0, 0], 600)
    assert count_in_flight(limiter) == count_in_flight(overall_limiter) == 0


@for_thread_and_task
@pytest.mark.parametrize(
    ("keys", "expected_delays"),
    [
        ((None, None), [30, 30]),
        ((None, "account"), [0, 30]),
        ((lambda request: "a", lambda request: "b"), [30, 30]),
    ],
    ids=["no keys", "constant key", "key functions"],
)
def test_all_limits_with_most_specific_key_follow_server(client, api, clock, keys, expected_delays):
    limiters = {RollingLimiter("100/min", clock=clock): key for key in keys}
    for limiter, key in limiters.items():
        client.limit(limiter, key=key)
    api.queue_replies(make_429_reply(30))
    client.get(api.url)
    decisions = [
        limiter.peek(key(None) if callable(key) else key) for limiter, key in limiters.items()
    ]
    assert [decision.retry_after for decision in decisions] == expected_delays


YEAR_SECONDS = 365 * 86_400
LONG_PAUSE_REPLIES = {
    "retry-after": make_429_reply(300_000_000),
    "retry-after date": make_429_reply(formatdate(time.time() + YEAR_SECONDS, usegmt=True)),
    "reset in milliseconds": make_quota_reply(0, 3_600_000),
    "token quota": Reply(
        headers={"x-ratelimit-remaining-tokens": 0, "x-ratelimit-reset-tokens": "9000h"}
    ),
}
for_each_long_pause = pytest.mark.parametrize(
    "reply", LONG_PAUSE_REPLIES.values(), ids=LONG_PAUSE_REPLIES
)


@for_libraries("requests")
@for_each_long_pause
def test_stored_pause_is_one_hour_at_most_by_default(client, api, store_options, reply):
    limiter = RollingLimiter("100/min", **store_options)
    api.queue_replies(reply)
    client.limit(limiter).get(api.url)
    assert limiter.peek(api.host).retry_after == 3600


@for_libraries("requests", "aiohttp")
@pytest.mark.parametrize(
    ("max_pause", "expected_seconds"),
    [(0, 0), (90, 90), (timedelta(hours=2), 7200), (10**6, 9000), (None, 9000), (math.inf, 9000)],
)
def test_max_pause_caps_delay_of_next_request(client, api, limiter, max_pause, expected_seconds):
    api.queue_replies(make_quota_reply(0, 9000))
    client.limit(limiter, max_pause=max_pause).get(api.url)
    client.get(api.url)
    assert api.times == [0, expected_seconds]


@for_thread_and_task
def test_max_pause_caps_quota_that_later_requests_exhaust(client, api, limiter):
    api.queue_replies(make_quota_reply(2, YEAR_SECONDS))
    client.limit(limiter, max_pause=90)
    for _ in range(4):
        client.get(api.url)
    assert api.times == [0, 0, 0, 90]


@for_libraries("requests", "httpx2-async", "aiohttp")
@for_each_long_pause
def test_one_request_probes_after_max_pause(client, api, limiter, clock, reply):
    client.limit(limiter, max_pause=90).limit(RollingLimiter("1000/min", clock=clock), key=None)
    api.queue_replies(reply, reply)
    client.get(api.url)
    client.get(api.url)  # the first probe, whose response pauses the key again
    unblock_response = send_blocked_request(client, api, Reply())
    other_future = client.start(api.url)
    assert are_pending([other_future])
    unblock_response()
    assert other_future.result(TIMEOUT_SECONDS) == 200
    assert api.times == [0, 90, 180, 180]


def test_probe_after_max_pause_survives_eviction_of_idle_keys(limiter, clock):
    def handle_request(request):
        if request.url.path == "/throttled":
            return httpx.Response(429, headers={"Retry-After": "9000"})
        if request.url.path == "/probe":
            with pytest.raises(RateLimitExceeded):
                client.get("http://api.invalid/")
        return httpx.Response(200)

    with httpx.Client(transport=httpx.MockTransport(handle_request)) as client:
        limit_client(client, limiter, timeout=0).get("http://api.invalid/throttled")
        for index in range(TRACKER_EVICTION_SIZE):
            client.get(f"http://host{index}.invalid/")
        clock.advance(3600)
        assert client.get("http://api.invalid/probe").status_code == 200


def test_pickled_session_keeps_max_pause(api, name):
    limiter = RollingLimiter("100/min", name=name)
    api.queue_replies(make_429_reply(9000))
    session = limit_client(requests.Session(), limiter, max_pause=600)
    with pickle.loads(pickle.dumps(session)) as restored_session:
        restored_session.get(api.url)
    assert 0 < limiter.peek(api.host).retry_after <= 600


@for_thread_and_task
@pytest.mark.parametrize("reply", [make_429_reply(600), make_quota_reply(0, 600)])
def test_reset_from_another_process_clears_server_pause(client, api, shared_store, name, reply):
    limiter = RollingLimiter("100/min", store=shared_store, name=name)
    api.queue_replies(reply)
    client.limit(limiter, timeout=5).get(api.url)
    options = "--name", name, "--store", shared_store, "--key", api.host
    run_python("-m", "ttlimit", "reset", *options, cwd=ROOT)
    assert [client.get(api.url) for _ in range(3)] == [200] * 3
    assert limiter.peek(api.host).allowed


@for_thread_and_task
@pytest.mark.parametrize("reply", [make_429_reply(600), make_quota_reply(0, 600), Reply(429)])
def test_end_of_fake_time_clears_server_feedback(client, api, reply):
    client.limit(RollingLimiter("100/h"), timeout=0)
    api.queue_replies(reply)
    with fake_time():
        client.get(api.url)
    assert [client.get(api.url) for _ in range(3)] == [200] * 3


def test_refused_connections_do_not_count_against_server_quota(client, api, limiter):
    api.queue_replies(make_quota_reply(2, 3600))
    client.limit(limiter, key=None, timeout=0).get(api.url)
    for _ in range(5):
        with pytest.raises(CONNECTION_ERRORS):
            client.get(f"http://127.0.0.1:{find_free_port()}/")
    assert [client.get(api.url) for _ in range(2)] == [200] * 2


@for_thread_and_task
def test_responses_in_reverse_order_leave_rest_of_quota_usable(client, api, limiter):
    client.limit(limiter, timeout=30)
    replies = [make_quota_reply(19 - index, 3600) for index in range(15)]
    for unblock_response in reversed([send_blocked_request(client, api, each) for each in replies]):
        unblock_response()
    api.queue_replies(*(make_quota_reply(4 - index, 3600) for index in range(5)))
    assert [client.get(api.url) for _ in range(5)] == [200] * 5
    assert limiter.peek(api.host).retry_after == 3600


@for_thread_and_task
def test_request_that_waits_for_probe_reports_one_event(client, api):
    events = []
    limiter = RollingLimiter("100/min", on_decision=events.append)
    api.queue_replies(make_quota_reply(0, reset_after=0.05))
    client.limit(limiter).get(api.url)
    unblock_probe = send_blocked_request(client, api, make_quota_reply(50))
    futures = [client.start(api.url) for _ in range(8)]
    wait_until(lambda: count_waiting_for_server(limiter) + len(events) >= 10)
    unblock_probe()
    assert [each.result(TIMEOUT_SECONDS) for each in futures] == [200] * 8
    assert len(events) == len(api.times) == 10


@for_thread_and_task
def test_emptied_bucket_is_used_at_its_refill_rate(client, api, clock):
    api.quota = TokenBucket(600, 60)
    api.quota.full_at = 60
    client.limit(RollingLimiter("600/min", clock=clock))
    assert [client.get(api.url) for _ in range(41)] == [429] + [200] * 40
    assert api.times[-1] <= 40 * 0.1 / 0.9


def test_repeated_header_lines_are_all_read(client, api, limiter):
    lines = {"RateLimit": '"day";r=99;t=9999', "ratelimit": '"minute";r=0;t=30'}
    api.queue_replies(Reply(headers=lines))
    client.limit(limiter).get(api.url)
    assert limiter.peek(api.host).retry_after == 30


@for_thread_and_task
def test_timeout_error_names_key_and_server_pause(client, api, limiter):
    api.queue_replies(make_429_reply(30))
    client.limit(limiter, timeout=1).get(api.url)
    with pytest.raises(RateLimitExceeded, match=f"{api.host}.* is paused by the server"):
        client.get(api.url)


@for_thread_and_task
@pytest.mark.parametrize(
    "options",
    [{"rate": lambda request: "7/s"}, {"rate": lambda request: "7/month"}, {"cost": 0}],
    ids=["another period", "calendar period", "no cost"],
)
def test_pause_applies_to_every_rate_and_cost(client, api, store_options, options):
    api.queue_replies(make_429_reply(30))
    client.limit(RollingLimiter("100/min", **store_options), **options).get(api.url)
    client.get(api.url)
    assert api.times == [0, pytest.approx(30, abs=0.2)]


@for_thread_and_task
def test_rejection_by_server_quota_reports_one_event(client, api, clock):
    events = []
    limiter = RollingLimiter("100/min", clock=clock, on_decision=events.append)
    api.queue_replies(make_quota_reply(1, 600))
    client.limit(limiter, timeout=0).get(api.url)
    unblock_response = send_blocked_request(client, api, Reply())
    with pytest.raises(RateLimitExceeded, match="quota that the server has reported"):
        client.get(api.url)
    unblock_response()
    assert [event.decision.allowed for event in events] == [True, True, False]


@for_thread_and_task
def test_limit_without_follow_does_not_stop_others_from_following(client, api, limiter, clock):
    client.limit(limiter, key=None).limit(RollingLimiter("9/s", clock=clock), follow=False)
    api.queue_replies(make_429_reply(30))
    client.get(api.url)
    assert limiter.peek().retry_after == 30


@for_thread_and_task
@pytest.mark.parametrize(("remaining", "is_rejected"), [(250, True), (1000, False)])
def test_nearly_empty_bucket_of_tokens_limits_requests_in_flight(
    client, api, limiter, remaining, is_rejected
):
    values = {"limit": 10_000, "remaining": remaining, "reset": "58s"}
    api.queue_replies(Reply(headers={f"x-ratelimit-{k}-tokens": v for k, v in values.items()}))
    client.limit(limiter, timeout=0).get(api.url)
    unblock_functions = [send_blocked_request(client, api, Reply()) for _ in range(2)]
    error = client.start(api.url).exception(TIMEOUT_SECONDS)
    assert [unblock_response() for unblock_response in unblock_functions] == [200] * 2
    assert isinstance(error, RateLimitExceeded) == is_rejected
