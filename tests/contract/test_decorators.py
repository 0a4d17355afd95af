"""Decorators, blocks and throttled iterators."""

import asyncio
import gc
import inspect
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import (
    ROOT,
    START_SECONDS,
    get_frozen_time,
    run_concurrently,
)
from ttlimit import CounterLimiter, RateLimitExceeded, RollingLimiter


@pytest.fixture
def limiter(clock):
    return CounterLimiter("100/h", clock=clock)


def get_used_count(limiter, key=None):
    return 100 - limiter.peek(key).remaining


def test_each_blocking_call_style_acquires_one_permit(make_limiter, clock):
    limiter = make_limiter("1/s")

    async def main():
        async with limiter:
            pass
        await limiter(asyncio.sleep)(0)
        return [item async for item in limiter.throttle("ab")]

    with limiter:
        pass
    assert limiter(abs)(-1) == 1 and list(limiter.throttle("ab")) == asyncio.run(main())
    assert clock() - START_SECONDS == 7


def test_decorated_function_keeps_name_signature_and_type(limiter):
    def sync_function(a: int, *, b="x") -> int:
        """A docstring."""

    async def coroutine(a): ...

    def generator(a):
        yield

    async def async_generator(a):
        yield

    predicates = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    )
    for function in (sync_function, coroutine, generator, async_generator):
        limited = limiter(function)
        assert (limited.__name__, limited.__doc__) == (function.__name__, function.__doc__)
        assert inspect.signature(limited) == inspect.signature(function)
        assert all(predicate(limited) == predicate(function) for predicate in predicates)


def test_instance_class_and_static_methods_can_be_limited(limiter):
    class Client:
        @limiter.limit(key=lambda self, host: host, cost=lambda self, host: len(host))
        def get(self, host):
            return self

        @limiter
        @classmethod
        def create(cls):
            return cls()

        @limiter
        @staticmethod
        def version():
            return 1

    client = Client.create()
    assert client.get(host="abc") is client and client.version() == 1
    assert (get_used_count(limiter), get_used_count(limiter, "abc")) == (2, 3)


def test_generator_costs_one_permit_and_forwards_send(limiter):
    @limiter
    def echo():
        return (yield (yield "first"))

    items = echo()
    assert (next(items), items.send("second")) == ("first", "second")
    with pytest.raises(StopIteration, match="last"):
        items.send("last")
    assert get_used_count(limiter) == 1


def test_async_generator_costs_one_permit_and_forwards_send_throw_and_close(limiter):
    closed = []

    @limiter
    async def echo():
        try:
            yield (yield "first")
        except KeyError:
            yield "caught"
        finally:
            closed.append(True)

    async def main():
        items = echo()
        yielded = [await anext(items), await items.asend("second"), await items.athrow(KeyError())]
        await items.aclose()
        assert closed
        return yielded + [item async for item in echo()]

    assert asyncio.run(main()) == ["first", "second", "caught", "first", None]
    assert get_used_count(limiter) == 2


@pytest.mark.parametrize("option", ["key", "cost"])
def test_raising_key_or_cost_function_charges_nothing(limiter, option):
    with pytest.raises(ZeroDivisionError):
        limiter.limit(**{option: lambda: 1 / 0})(pytest.fail)()
    assert get_used_count(limiter) == 0


def test_decorator_respects_timeout(limiter):
    call = limiter.limit(cost=100, timeout=1)(int)
    call()
    with pytest.raises(RateLimitExceeded):
        call()


def test_limiter_context_manager_is_reentrant_and_thread_safe(limiter):
    def work(_):
        with limiter, limiter:
            pass

    run_concurrently(work)
    assert get_used_count(limiter) == 16


@pytest.mark.parametrize("style", ["block", "decorator"])
@pytest.mark.parametrize(("from_exit", "wait"), [(True, 10), (False, 7)])
def test_from_exit_timestamps_task_permit_at_exit(store_options, clock, style, from_exit, wait):
    limiter = RollingLimiter("1/10s", margin=0, **store_options)
    limit = limiter.limit(from_exit=from_exit)

    async def work():
        clock.advance(3)

    async def block():
        async with limit:
            await work()

    asyncio.run(block() if style == "block" else limit(work)())
    assert limiter.peek().retry_after == wait


def test_misuse_raises_descriptive_error(limiter):
    block = limiter.limit()
    with block as permit, pytest.raises(ValueError, match=r"permit\.cost"):
        permit.cost = -1
    with pytest.raises(RuntimeError, match=r"permit\.cost"):
        permit.cost = 5
    with pytest.raises(RuntimeError, match=r"limit\("), block:
        pass
    with pytest.raises(TypeError, match="cost=5"):
        limiter.limit(5)(int)
    with pytest.raises(TypeError, match=r"@limiter\.limit\(\.\.\.\)"):
        limiter.limit(int)("missing parentheses")
    with pytest.raises(TypeError, match="iterable"):
        next(limiter.throttle(5))
    assert get_used_count(limiter) == 1


def test_end_of_iterable_costs_no_permit(limiter):
    async def source():
        yield 1
        yield 2

    async def main():
        return [item async for item in limiter.throttle(source(), "a")]

    assert list(limiter.throttle([], "a")) == [] and asyncio.run(main()) == [1, 2]
    assert get_used_count(limiter, "a") == 2


def test_cancelled_throttle_wait_loses_no_item():
    limiter = CounterLimiter("1/h", clock=get_frozen_time)

    async def main():
        items = limiter.throttle("abc")
        first, waiting = await anext(items), asyncio.ensure_future(anext(items))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        limiter.reset()
        return first + await anext(items)

    assert asyncio.run(main()) == "ab"


TYPED_SOURCE = """
from tests.support.helpers import run_in_thread
from ttlimit import RollingLimiter

limiter = RollingLimiter("1/s")

@limiter
def plain(a: int) -> str: return ""

@limiter.limit(key=lambda a: a)
async def waits(a: str) -> int: return 0

reveal_type(plain)
reveal_type(waits)
reveal_type(next(limiter.throttle([1.5])))
"""


def test_decorated_function_keeps_static_type(tmp_path):
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        f"--cache-dir={tmp_path}",
        "-c",
        TYPED_SOURCE,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = result.stdout.replace("builtins.", "").replace("typing.", "")
    assert result.returncode == 0, report
    assert '"def (a: int) -> str"' in report and '"float"' in report
    assert '"def (a: str) -> Coroutine[Any, Any, int]"' in report


def test_object_that_limits_its_own_bound_method_is_collected(limiter):
    class Client:
        def __init__(self):
            self.fetch = limiter(self.fetch)

        def fetch(self):
            pass

    reference = weakref.ref(Client())
    gc.collect()
    gc.collect()  # free-threaded Python needs a second pass
    assert reference() is None


def test_function_that_returns_future_raises_type_error_in_event_loop(limiter):
    async def main():
        with pytest.raises(TypeError, match="async def"):
            limiter(asyncio.get_running_loop().create_future)()

    asyncio.run(main())
    with ThreadPoolExecutor(1) as pool:
        assert limiter(pool.submit)(abs, -1).result() == 1
    assert limiter.peek().remaining == 99


if sys.version_info < (3, 14):  # as in setup.cfg: grpcio has no free-threaded wheel

    @pytest.mark.parametrize("call_type", ["unary_unary", "unary_stream"])
    def test_grpc_aio_call_raises_type_error_and_charges_nothing(limiter, tmp_path, call_type):
        import grpc

        async def main():
            async with grpc.aio.insecure_channel(f"unix:{tmp_path}/socket") as channel:
                with pytest.raises(TypeError, match="async def"):
                    limiter(getattr(channel, call_type)("/service/method"))(b"")

        asyncio.run(main())
        assert limiter.peek().remaining == 100


def test_reset_cost_does_not_grow_with_running_blocks():
    def count_reset_lines(block_count):
        limiter, events = CounterLimiter("5/min"), []
        permits = [limiter.limit(str(index)).__enter__() for index in range(block_count)]
        previous_trace = sys.gettrace()
        sys.settrace(trace := lambda frame, event, _: events.append(event) or trace)
        try:
            limiter.reset("0")
        finally:
            sys.settrace(previous_trace)
        return len(events), permits

    assert count_reset_lines(500)[0] == count_reset_lines(5)[0]
