"""The recipes of docs/recipes.md and the LLM example of docs/clients.md, on the real libraries."""

import asyncio
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from types import ModuleType

import boto3
import pytest
from botocore.config import Config
from celery.signals import task_retry

from examples.strict_server import format_event_stream
from tests.project.code_blocks import extract_code_blocks
from tests.support.client_fixtures import *  # noqa: F403
from tests.support.client_servers import ApiServer, Reply, ResponseBlocker
from tests.support.helpers import ROOT, START_SECONDS, get_frozen_time, run_python
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter
from ttlimit.testing import fake_time

RECIPES, CLIENTS = ROOT / "docs" / "recipes.md", ROOT / "docs" / "clients.md"
LLM_USAGE = {"input_tokens": 7, "output_tokens": 2}


@pytest.fixture
def clock():
    """The clock of every limiter, including those that a recipe creates."""
    with fake_time(start=START_SECONDS) as clock:
        yield clock


def load_recipe(heading):
    recipe = ModuleType("recipe")
    exec(extract_code_blocks(RECIPES, "python", heading), vars(recipe))
    return recipe


def test_every_recipe_is_run_by_this_module():
    headings = re.findall(r"(?m)^## (.*)", RECIPES.read_text("utf-8"))
    source = Path(__file__).read_text("utf-8")
    assert [heading for heading in headings if f'"{heading}")' not in source] == []


if sys.version_info < (3, 14):  # as in setup.cfg: neither installs on free-threaded Python

    @pytest.fixture
    def langchain_limiter(clock, monkeypatch):
        for name in [name for name in os.environ if name.startswith(("LANGCHAIN", "LANGSMITH"))]:
            monkeypatch.delenv(name)  # these can enable tracing to a remote service
        return load_recipe("LangChain").rate_limiter

    @pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
    def test_langchain_model_waits_for_permit(langchain_limiter, clock, is_async):
        from langchain_core.language_models import FakeListChatModel

        model = FakeListChatModel(responses=["Hello."], rate_limiter=langchain_limiter)
        elapsed_minutes = []
        for _ in range(51):
            message = asyncio.run(model.ainvoke("Hi")) if is_async else model.invoke("Hi")
            assert message.content == "Hello."
            elapsed_minutes.append((clock() - START_SECONDS) // 60)
        assert elapsed_minutes == [0] * 50 + [1]

    def test_langchain_nonblocking_acquire_never_waits(langchain_limiter, clock):
        for _ in range(25):
            assert langchain_limiter.acquire(blocking=False) is True
            assert asyncio.run(langchain_limiter.aacquire(blocking=False)) is True
        assert langchain_limiter.acquire(blocking=False) is False
        assert asyncio.run(langchain_limiter.aacquire(blocking=False)) is False
        assert clock() == START_SECONDS

    @pytest.fixture
    def grpc_target(clock):
        """The address of a server whose method /clock/Read returns the elapsed seconds."""
        import grpc

        handler = grpc.unary_unary_rpc_method_handler(
            lambda request, context: b"%d" % round(clock() - START_SECONDS)
        )
        with ThreadPoolExecutor(1) as pool:
            service = grpc.method_handlers_generic_handler("clock", {"Read": handler})
            server = grpc.server(pool, [service])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            yield f"127.0.0.1:{port}"
            server.stop(None).wait()

    def test_grpc_interceptor_limits_calls(grpc_target):
        import grpc

        interceptor = load_recipe("gRPC").LimitInterceptor(RollingLimiter("2/min", margin=0))
        with grpc.insecure_channel(grpc_target) as channel:
            read_clock = grpc.intercept_channel(channel, interceptor).unary_unary("/clock/Read")
            assert [read_clock(b"") for _ in range(3)] == [b"0", b"0", b"60"]

    def test_grpc_aio_interceptor_limits_calls(grpc_target):
        import grpc

        interceptor = load_recipe("gRPC").AsyncLimitInterceptor(RollingLimiter("2/min", margin=0))

        async def read_times():
            async with grpc.aio.insecure_channel(
                grpc_target, interceptors=[interceptor]
            ) as channel:
                return [await channel.unary_unary("/clock/Read")(b"") for _ in range(3)]

        assert asyncio.run(read_times()) == [b"0", b"0", b"60"]


@pytest.fixture
def dynamodb(api, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    client = boto3.Session("dummy-id", "dummy-secret", region_name="us-east-1").client(
        "dynamodb", endpoint_url=api.url, config=Config(retries={"mode": "standard"})
    )
    with closing(client):
        yield client


def test_boto3_retries_and_pages_wait_for_permits(dynamodb, api):
    load_recipe("boto3").limit_boto3_client(dynamodb, RollingLimiter("1/30s", margin=0))
    api.queue_replies(
        Reply(500),
        Reply(body=b'{"TableNames": ["first"], "LastEvaluatedTableName": "first"}'),
        Reply(body=b'{"TableNames": ["second"]}'),
    )
    pages = dynamodb.get_paginator("list_tables").paginate()
    assert [page["TableNames"] for page in pages] == [["first"], ["second"]]
    assert (api.times, api.statuses) == ([0, 30, 60], [500, 200, 200])


def test_boto3_timeout_raises_and_sends_nothing(dynamodb, api, limiter):
    load_recipe("boto3").limit_boto3_client(dynamodb, limiter)
    limiter.pause(61)
    with pytest.raises(RateLimitExceeded):
        dynamodb.list_tables()
    assert api.received_requests == []


def test_celery_task_retries_until_it_gets_permit(clock):
    recipe, countdowns = load_recipe("Celery"), []
    recipe.app.conf.broker_url = "memory://"

    def advance_to_retry(reason, **event):
        """`apply` retries at once. Other workers take every permit of the next four periods."""
        countdowns.append(reason.when)
        clock.advance(reason.when)
        if len(countdowns) < 5:
            assert recipe.geocoder.try_acquire(cost=100)

    assert recipe.geocoder.try_acquire(cost=100)
    clock.advance(15)
    task_retry.connect(advance_to_retry)
    try:
        assert recipe.locate_address.apply(["rome"]).get() == "Rome"
    finally:
        task_retry.disconnect(advance_to_retry)
        recipe.app.close()
    assert countdowns == [45, 60, 60, 60, 60]
    assert recipe.geocoder.peek().remaining == 99


@pytest.mark.parametrize(("used_count", "expected_count"), [(0, 5), (998, 2)])
def test_xargs_commands_share_one_quota(used_count, expected_count):
    limiter = RollingLimiter("1000/day", name="api")
    assert limiter.try_acquire(cost=used_count)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["sh", "-ec", extract_code_blocks(RECIPES, "sh", "xargs")],
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.count("item") == expected_count, result.stderr
    assert (result.returncode == 0) == (expected_count == 5)
    assert limiter.get_usage()[0].used == used_count + expected_count


def test_each_host_gets_its_own_crawl_delay(api, other_api):
    api.queue_replies(Reply(body=b"User-agent: *\nCrawl-delay: 10\n"))
    other_api.queue_replies(Reply(404))
    recipe = load_recipe("A crawl delay for each host")
    with recipe.crawler:
        for server in (api, api, other_api, other_api):
            assert recipe.fetch_page(f"{server.url}page").ok
    assert [each.target for each in api.received_requests] == ["/robots.txt", "/page", "/page"]
    # Each interval includes the default margin, 5% of the period.
    assert api.times == [0, 0, 10.5]
    assert other_api.times == [10.5, 11.55, 12.6]


def make_llm_reply(**callbacks):
    body = format_event_stream("Hello.", LLM_USAGE).encode()
    return Reply(headers={"Content-Type": "text/event-stream"}, body=body, **callbacks)


def read_llm_example(url):
    code = extract_code_blocks(CLIENTS, "python", "An LLM client")
    return code.replace("http://127.0.0.1:8001", url)


def compute_key(api_key):
    return sha256(api_key.encode()).hexdigest()[:16]


def test_llm_example_settles_tokens_for_each_api_key(api):
    api.queue_replies(*[make_llm_reply()] * 4)
    example = ModuleType("example")
    exec(read_llm_example(api.url), vars(example))
    assert asyncio.run(example.complete_batch(api.url, "other-api-key", ["Hi"])) == ["Hello."]
    limiters = example.request_limiter, example.input_tokens, example.output_tokens
    for api_key, expected_usage in [("dummy-api-key", [3, 21, 6]), ("other-api-key", [1, 7, 2])]:
        assert [each.get_usage(compute_key(api_key))[0].used for each in limiters] == expected_usage


def test_llm_example_caps_open_streams_across_processes_and_stores_no_secret():
    blocker, key = ResponseBlocker(), compute_key("dummy-api-key")
    in_flight = ConcurrencyLimiter(8, name="llm-in-flight")
    with ApiServer(get_frozen_time) as api, ThreadPoolExecutor(3) as pool:
        api.queue_replies(*[make_llm_reply(before_body=blocker)] * 9)
        runs = [pool.submit(run_python, "-c", read_llm_example(api.url)) for _ in range(3)]
        try:
            wait_until(lambda: len(api.received_requests) >= 8)
            assert in_flight.get_usage(key)[0].used == len(api.received_requests) == 8
            listing = run_python("-m", "ttlimit", "list")
            assert len(api.received_requests) == 8
        finally:
            blocker.set()
        for run in runs:
            run.result()
    assert api.statuses == [200] * 9
    assert in_flight.get_usage(key)[0].used == 0
    assert key in listing and "dummy-api-key" not in listing
