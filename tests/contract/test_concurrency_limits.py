"""The contract of `ConcurrencyLimiter`, on every store, for threads and tasks."""

import asyncio
import gc
import pickle
import random
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial, wraps
from math import inf

import anyio
import pytest

from tests.support.helpers import (
    SCALE,
    enter,
    get_frozen_time,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.internals import is_queue_empty
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter, all_of
from ttlimit.testing import fake_time

TIMEOUT_SECONDS = 30
LEASE_TIMEOUT_SECONDS = 3600  # no renewal is due during a test


@pytest.fixture
def create_limiter(store_options):
    defaults = store_options | {"lease_timeout": LEASE_TIMEOUT_SECONDS}
    return lambda limit, **options: ConcurrencyLimiter(limit, **defaults | options)


@pytest.fixture
def create_rate_limiter(store_options, name):
    defaults = store_options | {"name": f"{name}-rate", "margin": 0}
    return lambda rate, **options: RollingLimiter(rate, **defaults | options)


@pytest.fixture(params=["thread", "task"])
def start_block(request):
    """Enter a block by `with` or by `async with`, and return a function that exits it."""

    def start_block(block):
        if request.param == "thread":
            stack.enter_context(block_stack := ExitStack()).enter_context(block)
            return block_stack.close
        block_stack = AsyncExitStack()
        runner.run(block_stack.enter_async_context(block))
        return stack.callback(lambda: runner.run(block_stack.aclose()))

    with asyncio.Runner() as runner, ExitStack() as stack:
        yield start_block


def count_used(limiter, key=None):
    [usage] = limiter.get_usage(key)
    return usage.used


def wait_until_released(limiter):
    wait_until(lambda: count_used(limiter) == 0, 10)


def get_rejection(start_block, block):
    with pytest.raises(RateLimitExceeded) as error:
        start_block(block)
    return error.value


def run_block(block, body=int):
    with block:
        return body()


def test_each_key_has_limit_holders(create_limiter, start_block):
    limiter = create_limiter(2)
    for key in (None, "a", "b" * 500):
        exit_first, _ = (start_block(limiter.limit(key, timeout=0)) for _ in range(2))
        error = get_rejection(start_block, limiter.limit(key, timeout=0))
        assert (error.key, error.reason, error.rate.limit) == (key, "concurrency", 2)
        assert (error.decision.remaining, error.decision.retry_after) == (0, 0.1)
        exit_first()
        start_block(limiter.limit(key, timeout=0))
        assert count_used(limiter, key) == 2


def test_cost_takes_that_many_slots(create_limiter, start_block):
    limiter = create_limiter(5)
    exit_three = start_block(limiter.limit(cost=3))
    assert get_rejection(start_block, limiter.limit(cost=3, timeout=0)).decision.remaining == 2
    start_block(limiter.limit(cost=2))
    start_block(limiter.limit(cost=0, timeout=0))()
    assert count_used(limiter) == 5
    exit_three()
    assert count_used(limiter) == 2


@pytest.mark.parametrize(("limit", "cost"), [(2, 3), (2, 10**30), (0, 1), (0, 0)])
def test_cost_that_can_never_be_allowed_raises_without_waiting(create_limiter, limit, cost):
    limiter = create_limiter(limit)
    error = run_in_thread(run_block, limiter.limit(cost=cost)).exception(TIMEOUT_SECONDS)
    assert (error.reason, error.decision.retry_after) == ("concurrency", inf)
    assert count_used(limiter) == 0


def test_release_is_idempotent(create_limiter):
    limiter = create_limiter(2)
    with limiter.limit() as permit:
        assert permit.decision[:3] == (True, 2, 1)
    with limiter.limit():
        permit.__exit__(None, None, None)
        assert count_used(limiter) == 1


BLOCKS = {
    "limiter": lambda limiter: limiter,
    "limit": lambda limiter: limiter.limit(),
    "all_of": lambda limiter: all_of(RollingLimiter("9999/s"), limiter),
}
DECORATORS = BLOCKS | {
    "stacked": lambda limiter: lambda function: RollingLimiter("9999/s")(limiter(function)),
}
each_block = pytest.mark.parametrize("create_block", BLOCKS.values(), ids=BLOCKS)


def wrap_in_function(function):
    """A decorator whose wrapper is a plain function, whatever kind `function` is."""
    return wraps(function)(lambda *args: function(*args))


def run_async_block(block, body):
    async def main():
        async with block:
            await asyncio.sleep(0)
            return body()

    return asyncio.run(main())


def run_function(decorator, body):
    return decorator(lambda: body())()


def run_coroutine(decorator, body):
    @decorator
    async def coroutine():
        await asyncio.sleep(0)
        return body()

    return asyncio.run(coroutine())


def run_generator(decorator, body):
    @decorator
    def generate():
        yield
        yield body()

    return list(generate())[-1]


def run_async_generator(decorator, body):
    @decorator
    async def generate():
        yield
        yield body()

    async def main():
        return [item async for item in generate()][-1]

    return asyncio.run(main())


def assert_slot_is_held_only_during_body(limiter, run):
    for _ in range(2):  # a decorator's later calls take another path
        assert run(partial(count_used, limiter)) == 1
        assert count_used(limiter) == 0
        with pytest.raises(ZeroDivisionError):
            run(lambda: 1 / 0)
        assert count_used(limiter) == 0


@each_block
@pytest.mark.parametrize("run", [run_block, run_async_block])
def test_block_holds_slot_until_it_returns_or_raises(create_limiter, create_block, run):
    limiter = create_limiter(1)
    assert_slot_is_held_only_during_body(limiter, lambda body: run(create_block(limiter), body))


@pytest.mark.parametrize("create_decorator", DECORATORS.values(), ids=DECORATORS)
@pytest.mark.parametrize("run", [run_function, run_coroutine, run_generator, run_async_generator])
def test_decorator_holds_slot_until_call_returns_or_raises(create_limiter, create_decorator, run):
    limiter = create_limiter(1)
    assert_slot_is_held_only_during_body(limiter, partial(run, create_decorator(limiter)))


@pytest.mark.parametrize("run", [run_coroutine, run_generator, run_async_generator])
def test_slot_is_held_while_the_result_of_a_plain_wrapper_runs(create_limiter, run):
    def decorate(function):
        return limiter.limit(timeout=0)(wrap_in_function(function))

    limiter = create_limiter(1)
    assert_slot_is_held_only_during_body(limiter, partial(run, decorate))


def test_started_generator_is_returned_unchanged():
    generator = (number for number in range(3))
    next(generator)
    assert ConcurrencyLimiter(1)(lambda: generator)() is generator


def test_every_call_of_a_decorated_function_holds_the_slots_of_its_arguments(create_limiter):
    limiter = create_limiter(5)
    by_arguments = limiter.limit(key=lambda key, _: key, cost=lambda _, cost: cost)
    get_used_count = by_arguments(lambda key, _: count_used(limiter, key))
    assert [get_used_count("a", 2), get_used_count("b", 5), get_used_count("a", 1)] == [2, 5, 1]
    get_unkeyed_count = limiter(lambda: count_used(limiter))
    assert [get_unkeyed_count() for _ in range(3)] == [1, 1, 1]


def test_limiter_stacked_on_itself_takes_a_slot_for_each(create_limiter):
    limiter = create_limiter(2)
    function = limiter(limiter(lambda: count_used(limiter)))
    assert (function(), count_used(limiter)) == (2, 0)
    with pytest.raises(RateLimitExceeded):
        limiter(function)()


@each_block
@pytest.mark.parametrize("ending", ["close", "last reference", "cycle"])
def test_unfinished_generator_releases_its_slot(create_limiter, create_block, ending):
    def generate():
        with create_block(limiter):
            yield

    limiter = create_limiter(1)
    references = [generate()]
    next(references[0])
    assert count_used(limiter) == 1
    if ending == "close":
        references[0].close()
    elif ending == "cycle":
        references.append(references)
    del references
    if ending == "cycle":
        gc.collect()
    wait_until_released(limiter)


@pytest.mark.parametrize("ending", ["aclose", "last reference", "cycle", "loop shutdown"])
def test_unfinished_async_generator_releases_its_slot(create_limiter, ending):
    limiter = create_limiter(1)

    @limiter
    async def generate():
        yield

    async def main():
        references = [generate()]
        await anext(references[0])
        assert count_used(limiter) == 1
        if ending == "loop shutdown":
            return references
        if ending == "aclose":
            await references[0].aclose()
        elif ending == "cycle":
            references.append(references)
        del references
        if ending == "cycle":
            gc.collect()
        await asyncio.to_thread(wait_until_released, limiter)

    asyncio.run(main())
    assert count_used(limiter) == 0


def test_collection_during_a_limiter_call_releases_the_slot(create_limiter):
    def read_clock():
        if is_collecting:
            gc.collect(0)
        return get_frozen_time()

    def generate():
        with limiter.limit():
            yield

    is_collecting, limiter = False, create_limiter(2, clock=read_clock)
    gc.disable()
    try:
        references = [generate()]
        next(references[0])
        references.append(references)
        del references
        is_collecting = True
        with limiter.limit():
            wait_until(lambda: count_used(limiter) == 1, 10)
    finally:
        is_collecting = False
        gc.enable()
    assert count_used(limiter) == 0


async def cancel_by_asyncio(function, iteration_count):
    task = asyncio.create_task(function())
    for _ in range(iteration_count):
        await asyncio.sleep(0.0001)
    while task.cancel():  # again at each await of its cleanup
        await asyncio.sleep(0)


async def cancel_by_anyio(function, iteration_count):
    async with anyio.create_task_group() as group:
        group.start_soon(function)
        for _ in range(iteration_count):
            await asyncio.sleep(0.0001)
        group.cancel_scope.cancel()


@each_block
@pytest.mark.parametrize("cancel", [cancel_by_asyncio, cancel_by_anyio])
def test_cancellation_at_any_await_releases_the_slot(create_limiter, create_block, cancel):
    async def hold_repeatedly():
        while True:
            async with create_block(limiter):
                await asyncio.sleep(0)

    async def main():
        for iteration_count in range(8):
            await asyncio.gather(*(cancel(hold_repeatedly, iteration_count + i) for i in range(3)))
            await asyncio.to_thread(wait_until_released, limiter)

    limiter = create_limiter(2)
    asyncio.run(main())
    assert is_queue_empty(limiter)


def test_task_cancelled_by_loop_shutdown_releases_the_slot(create_limiter):
    async def hold(has_entered):
        with anyio.CancelScope() as scope:
            async with limiter:
                has_entered.set()
                try:
                    await asyncio.Future()
                finally:
                    scope.cancel()  # so that the release cannot be awaited

    async def main():
        task = asyncio.create_task(hold(has_entered := asyncio.Event()))
        await has_entered.wait()
        return task

    limiter = create_limiter(1)
    assert asyncio.run(main()).done()
    wait_until_released(limiter)


def test_timeout_is_waited_in_full_and_takes_no_slot(create_limiter, start_block):
    limiter = create_limiter(1, clock=None)
    exit_holder = start_block(limiter)
    start_seconds = time.monotonic()
    assert get_rejection(start_block, limiter.limit(timeout=0.05)).reason == "concurrency"
    assert time.monotonic() - start_seconds >= 0.049
    exit_holder()
    assert (count_used(limiter), is_queue_empty(limiter)) == (0, True)


def test_timeout_shorter_than_retry_after_still_waits():
    async def main():
        async with limiter:
            waiter = asyncio.create_task(enter(limiter.limit(timeout=0.01)))
            await asyncio.sleep(0)
            assert not waiter.done()
        await waiter

    with fake_time():
        limiter = ConcurrencyLimiter(1)
        asyncio.run(main())


def test_waiter_behind_the_head_times_out_alone(create_limiter, start_block):
    limiter = create_limiter(1, clock=None)
    exit_holder = start_block(limiter)
    head = run_in_thread(run_block, limiter, lambda: "admitted")
    wait_for_queue_length(limiter, 1)
    for timeout in (0, 0.02):
        assert get_rejection(start_block, limiter.limit(timeout=timeout)).reason == "concurrency"
    exit_holder()
    assert head.result(TIMEOUT_SECONDS) == "admitted"


def test_threads_and_tasks_are_admitted_by_priority_and_then_arrival(create_limiter):
    limiter, order, waiters = create_limiter(1), [], []
    with limiter:
        for index, priority in enumerate([0, 0, -1, 0, 5, 5]):
            run = run_async_block if index % 2 else run_block
            body = partial(order.append, index)
            waiters.append(run_in_thread(run, limiter.limit(priority=priority), body))
            wait_for_queue_length(limiter, index + 1)
    for waiter in waiters:
        waiter.result(TIMEOUT_SECONDS)
    assert order == [4, 5, 0, 1, 3, 2]


def test_lower_cost_does_not_overtake_a_waiter(create_limiter, start_block):
    limiter = create_limiter(2)
    exit_holder = start_block(limiter)
    waiter = run_in_thread(run_block, limiter.limit(cost=2), partial(count_used, limiter))
    wait_for_queue_length(limiter, 1)
    assert get_rejection(start_block, limiter.limit(timeout=0)).reason == "concurrency"
    exit_holder()
    assert waiter.result(TIMEOUT_SECONDS) == 2


def test_peek_and_get_usage_take_no_slot(create_limiter):
    limiter = create_limiter(3)
    with limiter.limit("a", 2):
        assert limiter.peek("a")[:4] == (True, 3, 1, 0)
        rejection = asyncio.run(limiter.peek_async("a", 2))
        assert (*rejection[:4], rejection.reason) == (False, 3, 1, 0.1, "concurrency")
        assert limiter.get_usage("a") == [(rejection.rate, 2, 1, 0)]
        assert asyncio.run(limiter.get_usage_async("b")) == [(rejection.rate, 0, 3, 0)]


def test_pause_delays_new_calls_and_not_releases(create_limiter, start_block, clock):
    limiter, start_seconds = create_limiter(2), clock()
    exit_holder = start_block(limiter)
    limiter.pause(10)
    error = get_rejection(start_block, limiter.limit(timeout=5))
    assert (error.reason, error.decision.retry_after) == ("pause", 10)
    exit_holder()
    assert count_used(limiter) == 0
    start_block(limiter)
    assert clock() - start_seconds == 10


@each_block
def test_holder_from_before_a_reset_frees_no_later_slot(create_limiter, create_block, start_block):
    limiter = create_limiter(1)
    exit_earlier = start_block(create_block(limiter))
    limiter.reset()
    exit_later = start_block(create_block(limiter))
    exit_earlier()
    assert count_used(limiter) == 1
    exit_later()
    assert count_used(limiter) == 0


@each_block
@pytest.mark.parametrize("run", [run_block, run_async_block])
def test_later_block_frees_its_slot_while_a_reset_holder_runs(create_limiter, create_block, run):
    limiter = create_limiter(1)
    with create_block(limiter):
        limiter.reset()
        assert run(create_block(limiter), partial(count_used, limiter)) == 1
        assert count_used(limiter) == 0


@pytest.mark.parametrize(
    "add_capacity", [ConcurrencyLimiter.reset, lambda limiter: setattr(limiter, "rate", 2)]
)
def test_reset_and_higher_limit_admit_a_waiter(create_limiter, add_capacity):
    limiter = create_limiter(1)
    with limiter.limit():
        waiter = run_in_thread(run_block, limiter.limit(), lambda: "admitted")
        wait_for_queue_length(limiter, 1)
        add_capacity(limiter)
        assert waiter.result(TIMEOUT_SECONDS) == "admitted"
    assert count_used(limiter) == 0


def test_setting_rate_keeps_the_holders(create_limiter, start_block):
    limiter = create_limiter(3)
    exit_functions = [start_block(create_block(limiter)) for create_block in BLOCKS.values()]
    limiter.rate = 5
    assert limiter.peek().remaining == 2
    limiter.rate = 1
    for used_count in (3, 2, 1):
        assert (limiter.get_usage()[0][1:3], limiter.peek().allowed) == ((used_count, 0), False)
        exit_functions.pop()()
    limiter.rate = limiter.rate
    assert limiter.peek()[:3] == (True, 1, 1)


def test_with_rate_shares_the_holders(create_limiter, start_block):
    limiter = create_limiter(1)
    exit_functions = [start_block(limiter.with_rate(2)) for _ in range(2)]
    assert [limiter.with_rate(limit).peek().remaining for limit in (1, 2, 5)] == [0, 0, 3]
    waiter = run_in_thread(run_block, limiter, partial(count_used, limiter))
    wait_for_queue_length(limiter, 1)
    for exit_block in exit_functions:
        exit_block()
    assert waiter.result(TIMEOUT_SECONDS) == 1


def test_pickled_copy_shares_the_slots_and_lease_timeout(shared_store, name):
    limiter = ConcurrencyLimiter(
        2, store=shared_store, name=name, clock=get_frozen_time, lease_timeout="1h"
    )
    with limiter:
        copy = pickle.loads(pickle.dumps(limiter))
        with copy:
            for elapsed_seconds, used_count in [(3599, 2), (3600, 0)]:
                clock = partial(float, get_frozen_time() + elapsed_seconds)
                observer = ConcurrencyLimiter(2, store=shared_store, name=name, clock=clock)
                assert count_used(observer) == used_count
        assert count_used(copy) == 1


def test_rate_limiter_with_the_same_name_has_its_own_usage(create_limiter, store_options):
    limiter, rate_limiter = create_limiter(1), RollingLimiter("1/h", **store_options)
    with limiter:
        assert rate_limiter.try_acquire()
        rate_limiter.reset()
        assert count_used(limiter) == 1


def test_on_decision_gets_one_event_for_each_call(create_limiter, start_block):
    events = []
    limiter = create_limiter(2, on_decision=events.append)
    start_block(limiter)()
    start_block(limiter.limit("a", 2))
    get_rejection(start_block, limiter.limit("a", timeout=0))
    assert [(e.key, e.cost, e.decision.remaining, e.decision.reason) for e in events] == [
        (None, 1, 1, None),
        ("a", 2, 0, None),
        ("a", 1, 0, "concurrency"),
    ]


def test_max_keys_counts_only_keys_with_holders(start_block, clock):
    limiter = ConcurrencyLimiter(2, max_keys=2, clock=clock)
    exit_first, _ = start_block(limiter.limit("a")), start_block(limiter.limit("b"))
    clock.advance(10**6)
    assert get_rejection(start_block, limiter.limit("c", timeout=0)).reason == "max_keys"
    start_block(limiter.limit("b", timeout=0))
    exit_first()
    start_block(limiter.limit("c", timeout=1))
    assert [count_used(limiter, key) for key in "abc"] == [0, 2, 1]


def test_fake_time_isolates_slots_and_jumps_to_the_timeout(create_limiter, start_block):
    limiter = create_limiter(1, clock=None)
    with limiter.limit():
        with fake_time(limiter) as clock:
            exit_holder = start_block(limiter.limit(timeout=0))
            assert get_rejection(start_block, limiter.limit(timeout=7200)).reason == "concurrency"
            assert (clock(), count_used(limiter)) == (pytest.approx(7200), 1)
        exit_holder()
        assert count_used(limiter) == 1
    assert count_used(limiter) == 0


@pytest.mark.parametrize(
    ("limit", "options", "error_type", "message"),
    [
        ("3/s", {}, ValueError, "3/s"),
        ("3/month", {}, ValueError, "3/month"),
        ([2, 3], {}, TypeError, "2, 3"),
        (-1, {}, ValueError, "-1"),
        (2.5, {}, (TypeError, ValueError), "2.5"),
        (True, {}, TypeError, "True"),
        (None, {}, TypeError, "None"),
        (3, {"per": 60}, TypeError, "per="),
        (3, {"calls": 2}, TypeError, "calls="),
        (3, {"burst": 2}, TypeError, "burst="),
        (3, {"ban_duration": "1h"}, TypeError, "ban_duration="),
        (3, {"lease_timeout": 0.01}, ValueError, "lease_timeout.*0.01"),
        (3, {"lease_timeout": -1}, ValueError, "lease_timeout.*-1"),
        (3, {"lease_timeout": inf}, ValueError, "lease_timeout.*inf"),
        (3, {"lease_timeout": "soon"}, ValueError, "lease_timeout.*soon"),
        (3, {"lease_timeout": None}, TypeError, "lease_timeout.*None"),
    ],
)
def test_constructor_names_the_invalid_argument(limit, options, error_type, message):
    with pytest.raises(error_type, match=message):
        ConcurrencyLimiter(limit, **options)


@pytest.mark.parametrize(
    "method_name",
    [
        "try_acquire",
        "decide",
        "acquire",
        "throttle",
        "try_acquire_async",
        "decide_async",
        "acquire_async",
    ],
)
def test_method_that_cannot_release_raises(method_name):
    with pytest.raises(TypeError, match=r"limit\(timeout=0\)"):
        getattr(ConcurrencyLimiter(1), method_name)("a")


def test_invalid_use_raises_and_leaves_the_slots_unchanged():
    limiter = ConcurrencyLimiter(2)
    for set_rate in (limiter.with_rate, partial(setattr, limiter, "rate")):
        with pytest.raises(ValueError, match="5/min"):
            set_rate("5/min")
    with pytest.raises(ValueError, match="from_exit"):
        limiter.limit(from_exit=True)
    with pytest.raises(AttributeError, match="lease_timeout"):
        limiter.lease_timeout = 5
    with pytest.raises(TypeError, match="name="):
        pickle.dumps(limiter)
    with pytest.raises(ValueError, match="cost"):
        run_block(all_of(limiter, limiter.limit("a", -1)))
    with pytest.raises(TypeError, match="cost"), limiter.limit() as permit:
        permit.cost = 2
    assert limiter.peek()[:3] == (True, 2, 2)


@pytest.mark.parametrize("seed", range(SCALE))
def test_random_operations_match_the_model(create_limiter, store, clock, seed):
    rng, limit, limiter = random.Random(seed), 5, create_limiter(5)
    lifetime_seconds = inf if store == "memory://" else LEASE_TIMEOUT_SECONDS
    blocks, leases = [], {}  # each counted block's key, cost and expiry time
    for _ in range(250):
        key, cost = rng.choice([None, "a"]), rng.randint(0, 3)
        leases = {block: lease for block, lease in leases.items() if lease[2] > clock()}
        used_count = sum(lease[1] for lease in leases.values() if lease[0] == key)
        assert count_used(limiter, key) == used_count
        match rng.choices(["acquire", "release", "reset", "advance"], [10, 6, 1, 3])[0]:
            case "acquire":
                block = ExitStack()
                with suppress(RateLimitExceeded):
                    block.enter_context(limiter.limit(key, cost, timeout=0))
                    blocks.append(block)
                    leases[block] = key, cost, clock() + lifetime_seconds
                assert (block in leases) == (used_count + cost <= limit)
            case "release" if blocks:
                (block := blocks.pop(rng.randrange(len(blocks)))).close()
                leases.pop(block, None)
            case "reset":
                limiter.reset(key)
                leases = {block: lease for block, lease in leases.items() if lease[0] != key}
            case "advance":
                clock.advance(LEASE_TIMEOUT_SECONDS / 4)


@pytest.fixture(params=["rate first", "slots first"])
def combine(request):
    """`all_of`, with its limiters in each order."""
    step = 1 if request.param == "rate first" else -1
    return lambda *limiters, **options: all_of(*limiters[::step], **options)


def test_rejection_by_one_limiter_charges_no_other(
    create_limiter, create_rate_limiter, combine, start_block
):
    limiter, rate_limiter = create_limiter(1), create_rate_limiter("1/h")
    with limiter:
        error = get_rejection(start_block, combine(rate_limiter, limiter, timeout=0))
        assert (error.reason, count_used(rate_limiter)) == ("concurrency", 0)
    rate_limiter.acquire()
    error = get_rejection(start_block, combine(rate_limiter, limiter, timeout=0))
    assert (error.reason, count_used(limiter)) == ("rate", 0)


@pytest.mark.parametrize("run", [run_block, run_async_block])
def test_rate_permit_is_charged_when_the_slot_is_granted(
    create_limiter, create_rate_limiter, combine, clock, run
):
    limiter, rate_limiter = create_limiter(1), create_rate_limiter("2/min")
    with limiter:
        waiter = run_in_thread(run, combine(rate_limiter, limiter), clock)
        wait_for_queue_length(limiter, 1)
        assert count_used(rate_limiter) == 0
        clock.advance(50)
        wait_for_queue_length(limiter, 1)
    assert waiter.result(TIMEOUT_SECONDS) == clock()
    assert rate_limiter.get_usage()[0][1:] == (1, 1, 60)


def test_all_of_times_out_while_waiting_for_a_slot(create_limiter, create_rate_limiter, combine):
    limiter, rate_limiter = create_limiter(1, clock=None), create_rate_limiter("1/h", clock=None)
    with limiter:
        waiters = [
            run_in_thread(run, combine(rate_limiter, limiter, timeout=0.05), int)
            for run in (run_block, run_async_block)
        ]
        assert [each.exception(TIMEOUT_SECONDS).reason for each in waiters] == ["concurrency"] * 2
    assert (count_used(rate_limiter), count_used(limiter)) == (0, 0)


@pytest.mark.parametrize("is_clock_manual", [False, True])
def test_wait_for_a_slot_does_not_block_other_callers_of_the_rate(
    create_limiter, create_rate_limiter, combine, is_clock_manual
):
    """The holder needs the rate in order to finish, so a claim on the rate would deadlock."""
    options, rate = ({}, "1/min") if is_clock_manual else ({"clock": None}, "1/0.05s")
    limiter, rate_limiter = create_limiter(1, **options), create_rate_limiter(rate, **options)
    with limiter:
        rate_limiter.acquire()
        waiter = run_in_thread(run_block, combine(rate_limiter, limiter))
        wait_for_queue_length(limiter, 1)
        run_in_thread(lambda: [rate_limiter.acquire() for _ in range(3)]).result(10)
        assert not waiter.done()
    assert waiter.result(TIMEOUT_SECONDS) == 0


def test_holder_gets_the_rate_that_a_slot_waiter_claimed_on_a_manual_clock():
    """The waiter claims the rate first, and no time passes while it then waits for the slot."""

    async def main():
        await rate_limiter.acquire_async()
        waiter = asyncio.create_task(enter(all_of(rate_limiter, limiter)))
        await asyncio.sleep(0)
        async with limiter:
            await asyncio.wait_for(rate_limiter.acquire_async(), 10)
        await waiter

    with fake_time() as clock:
        limiter, rate_limiter = ConcurrencyLimiter(1), RollingLimiter("1/min", margin=0)
        asyncio.run(main())
        assert clock() == 120


def test_first_call_that_returns_a_coroutine_leaves_its_slot_free(create_limiter):
    async def main():
        return [await decorator(lambda: asyncio.sleep(0, "result"))() for _ in range(20)]

    decorator = create_limiter(1).limit(timeout=0)
    assert asyncio.run(main()) == ["result"] * 20
