"""The OpenAI SDK against local servers that limit requests, tokens and requests in flight."""

import asyncio
import json
import multiprocessing
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial

import pytest
import redis.asyncio

from ttlimit import ConcurrencyLimiter, PacedLimiter
from ttlimit.clients import limit_client

from .api_servers import LlmApi, LlmLimits, StreamingLlmApi
from .harness import TTLIMIT_NAME
from .http_clients import HTTPX_LIMITER, PYRATE, create_pyrate_bucket, report_concurrent_runs
from .processes import run_in_processes
from .report import Table

httpx = pytest.importorskip("httpx")
openai = pytest.importorskip("openai")
httpx_limiter = pytest.importorskip("httpx_limiter")
pyrate_backend = pytest.importorskip("httpx_limiter.pyrate")
pyrate = pytest.importorskip("pyrate_limiter")


def test_llm_client_with_token_bucket_server(report, select_size):
    capacity, period_seconds, max_tokens = 20_000, 4, 800
    token_counts = random.Random(0).choices(range(200, max_tokens), k=select_size(200, 4))

    def run_competitor(competitor):
        http_client = openai.DefaultHttpxClient()
        if competitor == TTLIMIT_NAME:
            limit_client(http_client, PacedLimiter(100, period_seconds, burst="full"))
        token_limiter = PacedLimiter(capacity, period_seconds, burst="full")
        peer_limiter = create_pyrate_bucket(capacity, period_seconds)

        def request_completion(token_count):
            messages = [{"role": "user", "content": str(token_count)}]
            with suppress(openai.RateLimitError):
                response = llm.chat.completions.create(
                    model="any", messages=messages, max_tokens=max_tokens
                )
                return response.usage.total_tokens
            return 0

        def request_with_settlement(token_count):
            with token_limiter.limit(cost=max_tokens) as permit:
                permit.cost = request_completion(token_count)

        def request_with_estimated_cost(token_count):  # pyrate-limiter has no refunds
            peer_limiter.try_acquire("tokens", max_tokens)
            request_completion(token_count)

        with (
            LlmApi(capacity, period_seconds).running() as server,
            openai.OpenAI(
                base_url=server.url, api_key="none", max_retries=0, http_client=http_client
            ) as llm,
            ThreadPoolExecutor(8) as pool,
        ):
            is_ttlimit = competitor == TTLIMIT_NAME
            send_request = request_with_settlement if is_ttlimit else request_with_estimated_cost
            list(pool.map(send_request, token_counts))
        assert len(server.served) + server.refused == len(token_counts)
        return f"{server.refused}, at {server.compute_token_utilization():.0%}"

    case = "200 calls of the OpenAI SDK on a token bucket"
    report_concurrent_runs(report, Table.CLIENTS, case, [TTLIMIT_NAME, PYRATE], run_competitor)


# A streamed batch on several processes, which share their limits in Redis.

PROCESS_COUNT, TASKS_PER_PROCESS, DURATION_SECONDS = 3, 8, 15
BATCH_CASES = {
    "10 requests per second": LlmLimits(requests=20, tokens=24_000),
    "5,000 tokens per second": LlmLimits(requests=48, tokens=10_000),
    "8 requests in flight": LlmLimits(requests=48, tokens=24_000),
}
"""By binding limit. A mean request has 500 tokens, and so streams for 0.5 s."""


# Each context manager yields an HTTP client, and a function that guards a call of `max_tokens`.


@asynccontextmanager
async def open_ttlimit_client(limits, url, name, slot_count):
    def get_max_tokens(request):
        return json.loads(request.content)["max_tokens"]

    create_bucket = partial(PacedLimiter, per=limits.period_seconds, burst="full", store=url)
    client = openai.DefaultAsyncHttpxClient(trust_env=False)
    limit_client(client, create_bucket(limits.requests, name=f"{name}-requests"))
    limit_client(client, create_bucket(limits.tokens, name=f"{name}-tokens"), cost=get_max_tokens)
    limit_client(client, ConcurrencyLimiter(limits.in_flight, store=url, name=f"{name}-slots"))
    yield client, lambda max_tokens: nullcontext()


def create_shared_pyrate_bucket(connection, key, limit, period_seconds):
    store = pyrate.RedisStateStore(connection, key)
    rate = pyrate.Rate(limit, period_seconds * 1000)
    return pyrate.Limiter(pyrate.StateBucket([rate], store=store))


@asynccontextmanager
async def open_pyrate_client(limits, url, name, slot_count):
    """Its transport has no cost, and does not hold a slot, so the limits go around the call."""
    semaphore = asyncio.Semaphore(slot_count)
    async with redis.asyncio.from_url(url) as connection:
        request_limiter, token_limiter = (
            create_shared_pyrate_bucket(connection, f"{name}-{unit}", limit, limits.period_seconds)
            for unit, limit in [("requests", limits.requests), ("tokens", limits.tokens)]
        )

        @asynccontextmanager
        async def guard_call(max_tokens):
            async with semaphore:
                await token_limiter.try_acquire_async("tokens", max_tokens)
                await request_limiter.try_acquire_async("requests")
                yield

        yield openai.DefaultAsyncHttpxClient(trust_env=False), guard_call


@asynccontextmanager
async def open_httpx_limiter_client(limits, url, name, slot_count):
    """It has no cost, so it cannot limit tokens."""
    semaphore = asyncio.Semaphore(slot_count)
    async with redis.asyncio.from_url(url) as connection:
        bucket = create_shared_pyrate_bucket(
            connection, name, limits.requests, limits.period_seconds
        )
        limiter = pyrate_backend.PyrateAsyncLimiter(limiter=bucket)
        transport = httpx_limiter.AsyncRateLimitedTransport.create(limiter)
        yield httpx.AsyncClient(transport=transport, timeout=60), lambda max_tokens: semaphore


BATCH_CLIENTS = {
    TTLIMIT_NAME: open_ttlimit_client,
    PYRATE: open_pyrate_client,
    HTTPX_LIMITER: open_httpx_limiter_client,
}


async def stream_completions(completions, guard_call, token_counts):
    """Stream until `token_counts` or `DURATION_SECONDS` ends. Return the number of 429s."""
    deadline, rejected_count = time.monotonic() + DURATION_SECONDS, 0
    for max_tokens in token_counts:
        if time.monotonic() >= deadline:
            break
        try:
            async with guard_call(max_tokens):
                stream = await completions.create(
                    model="any", messages=[], max_tokens=max_tokens, stream=True
                )
                assert len([chunk async for chunk in stream]) == StreamingLlmApi.CHUNK_COUNT
        except openai.RateLimitError:
            rejected_count += 1
    return rejected_count


@pytest.mark.parametrize("case", BATCH_CASES)
def test_streamed_batch_across_processes(report, select_size, redis_server, case):
    limits, name = BATCH_CASES[case], uuid.uuid4().hex
    servers = {competitor: StreamingLlmApi(limits) for competitor in BATCH_CLIENTS}
    process_indexes = multiprocessing.get_context("fork").SimpleQueue()
    for index in range(PROCESS_COUNT):
        process_indexes.put(index)

    def prepare_process():
        index, runner, clients = process_indexes.get(), asyncio.Runner(), AsyncExitStack()
        # The peers have no shared concurrency limit, so their processes divide the slots.
        slot_count = len(range(index, limits.in_flight, PROCESS_COUNT))
        token_counts = random.Random(index).choices(range(250, 750), k=select_size(1000, 1))

        async def prepare_competitor(competitor):
            http_client, guard_call = await clients.enter_async_context(
                BATCH_CLIENTS[competitor](
                    limits, redis_server.url, f"{name}-{competitor}", slot_count
                )
            )
            llm = openai.AsyncOpenAI(
                base_url=servers[competitor].url,
                api_key="none",
                max_retries=0,
                http_client=http_client,
            )
            await clients.enter_async_context(llm)
            return partial(stream_completions, llm.chat.completions, guard_call, iter(token_counts))

        async def run_tasks(run_task):
            return sum(await asyncio.gather(*(run_task() for _ in range(TASKS_PER_PROCESS))))

        async def run_competitors():
            async with clients:
                return await asyncio.gather(*map(run_tasks, task_functions))

        task_functions = [runner.run(prepare_competitor(competitor)) for competitor in servers]
        return lambda: runner.run(run_competitors())

    with ExitStack() as stack:
        for server in servers.values():
            stack.enter_context(server.running())
        results = run_in_processes(prepare_process, PROCESS_COUNT)
    for (competitor, server), rejected_counts in zip(servers.items(), zip(*results)):
        assert sum(rejected_counts) == server.refused
        text = f"{server.refused}, at {server.compute_utilization(DURATION_SECONDS):.0%}"
        report.add_cell(Table.CLIENT_LLM_BATCH, f"Bound by {case}", text, competitor)
