"""Which requests a client's limits apply to, and how often each is charged."""

from contextlib import closing
from dataclasses import dataclass

import httpx
import pytest
import requests
import urllib3
from cachecontrol import CacheControlAdapter
from cachecontrol.cache import DictCache

from tests.support.client_drivers import NO_TLS, for_libraries, get_used_count
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import Reply, make_429_reply
from ttlimit import RollingLimiter
from ttlimit.clients import limit_client


@for_libraries("requests")
def test_urllib3_request_to_another_host_in_hook_is_not_limited(client, api, other_api, limiter):
    def call_other_api(response, **options):
        with urllib3.PoolManager(retries=False) as pools:
            pools.request("GET", other_api.url)

    other_api.queue_replies(make_429_reply(600))
    client.client.hooks["response"].append(call_other_api)
    client.limit(limiter).get(api.url)
    assert (other_api.statuses, get_used_count(limiter, api.host)) == ([429], 1)


def test_each_signed_copy_of_request_takes_permit(api, limiter):
    class SigningTransport(httpx.HTTPTransport):
        def handle_request(self, request):
            for number in range(3):
                url = request.url.copy_add_param("signature", number)
                response = super().handle_request(httpx.Request(request.method, url))
                response.read()
            return response

    with limit_client(httpx.Client(transport=SigningTransport(**NO_TLS)), limiter) as client:
        client.get(api.url)
    assert get_used_count(limiter, api.host) == len(api.times) == 3


def test_first_call_of_new_session_is_served_from_cache_without_permit(api, clock):
    limiter, cache = RollingLimiter("1/h", clock=clock), DictCache()
    api.queue_replies(Reply(headers={"Cache-Control": "max-age=3600"}))
    for _ in range(2):
        with limit_client(requests.Session(), limiter, timeout=0) as session:
            session.mount("http://", CacheControlAdapter(cache))
            assert session.get(api.url).ok
    assert len(api.times) == 1


def test_unhashable_adapter_is_limited(api, limiter):
    @dataclass
    class Adapter(requests.adapters.HTTPAdapter):
        def __post_init__(self):
            super().__init__()

    with closing(limit_client(requests.Session(), limiter)) as session:
        session.mount("http://", Adapter())
        session.get(api.url)
    assert get_used_count(limiter, api.host) == 1


@for_libraries("requests")
@pytest.mark.parametrize(("rate", "key"), [("10/min", "a"), ("10/min", "b"), ("10/h", "a")])
def test_view_of_limiter_charges_each_usage_once(client, api, limiter, rate, key):
    view = limiter.with_rate(rate)
    client.limit(limiter, key="a").limit(view, key=key).get(api.url)
    assert get_used_count(limiter, "a") == get_used_count(view, key) == 1
