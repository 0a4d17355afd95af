"""Leases in shared stores: renewal, killed and stopped holders, forks, outages and contention.

Renewals are scheduled in real time, but leases expire by the limiter's `clock`. So on a manual
clock a short `lease_timeout` makes renewals frequent, and a loaded machine cannot expire a lease.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from tests.support.backend_helpers import FORK
from tests.support.helpers import (
    ROOT,
    START_SECONDS,
    call_ignoring_store_error,
    run_concurrently,
    run_in_forked_process,
    run_in_thread,
    wait_for_queue_length,
)
from tests.support.servers import run_redis_cluster, wait_until
from ttlimit import ConcurrencyLimiter, RateLimitExceeded, RollingLimiter, StoreUnavailable, all_of

LEASE_TIMEOUT_SECONDS = 0.2
TIMEOUT_SECONDS = 30
STORE_ERROR_MODES = ["raise", "local", "allow"]


@pytest.fixture
def create_limiter(name, clock):
    defaults = {"name": name, "clock": clock, "lease_timeout": LEASE_TIMEOUT_SECONDS}
    return lambda limit, store, **options: ConcurrencyLimiter(
        limit, store=store, **defaults | options
    )


@pytest.fixture
def wait_for_renewal(create_limiter, clock):
    """Advance the clock by half a lease, and wait until the keys' leases are renewed from there."""

    def wait_for_renewal(store, keys=(None,)):
        clock.advance(LEASE_TIMEOUT_SECONDS / 2)
        before_new_expiry = partial(float, clock() + 0.9 * LEASE_TIMEOUT_SECONDS)
        observer = create_limiter(1, store, clock=before_new_expiry)
        for key in keys:
            wait_until(partial(count_used, observer, key), 10)

    return wait_for_renewal


@pytest.fixture
def list_warnings(caplog, name):
    """Return this test's log messages, without those of earlier tests' renewals."""
    return lambda: [message for message in caplog.messages if name in message]


def count_used(limiter, key=None):
    [usage] = limiter.get_usage(key)
    return usage.used


HOLDER_SCRIPT = """
import logging, sys, ttlimit
store, name, limit, lease_timeout, now = sys.argv[1:]
logging.basicConfig(stream=sys.stdout, format="%(message)s")
limiter = ttlimit.ConcurrencyLimiter(
    int(limit), store=store, name=name, lease_timeout=float(lease_timeout), clock=lambda: float(now)
)
with limiter:
    print("entered")
    sys.stdin.readline()
print("exited")
"""


@contextmanager
def run_holder(store, name, lease_timeout, limit=2):
    """Yield a process that holds one slot until its stdin closes. Its clock is constant."""
    arguments = map(str, [store, name, limit, lease_timeout, START_SECONDS])
    command = [sys.executable, "-u", "-c", HOLDER_SCRIPT, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "entered\n"
            yield process
        finally:
            process.kill()


def test_killed_holders_slot_is_free_after_lease_timeout(create_limiter, shared_store, name, clock):
    limiter = create_limiter(2, shared_store, lease_timeout=3600)
    with run_holder(shared_store, name, 600) as holder:
        holder.kill()
    waiter = run_in_thread(limiter.limit(cost=2)(clock))
    wait_for_queue_length(limiter, 1)
    clock.advance(599.999)
    assert (count_used(limiter), waiter.done()) == (1, False)
    clock.advance(0.001)
    assert waiter.result(TIMEOUT_SECONDS) == START_SECONDS + 600


def test_traffic_does_not_extend_a_killed_holders_lease(create_limiter, shared_store, name, clock):
    limiter = create_limiter(2, shared_store, lease_timeout=600)
    with run_holder(shared_store, name, 600) as holder:
        holder.kill()
    used_counts = []
    for _ in range(4):
        clock.advance(200)
        with limiter.limit(timeout=0):
            used_counts.append(count_used(limiter))
    assert used_counts == [2, 2, 1, 1]


def test_renewal_does_not_extend_a_killed_holders_lease(create_limiter, shared_store, name, clock):
    limiter = create_limiter(3, shared_store)
    observer = create_limiter(3, shared_store, clock=lambda: START_SECONDS + 0.25)
    with limiter.limit(cost=2):
        with run_holder(shared_store, name, LEASE_TIMEOUT_SECONDS, limit=3) as holder:
            holder.kill()
        clock.advance(0.1)
        assert wait_until(partial(count_used, observer)) == 2


def stop_outside_transaction(process, limiter):
    """Stop `process`. Retry if it then holds the store's lock, which blocks `limiter`."""

    def try_stop():
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if not (is_unlocked := call_ignoring_store_error(limiter.limit(timeout=0)(int))):
            process.send_signal(signal.SIGCONT)
        return is_unlocked

    wait_until(try_stop)


def test_stopped_holder_loses_its_lease_warns_once_and_frees_no_other_slot(
    create_limiter, shared_store, name, clock
):
    limiter = create_limiter(2, shared_store, lease_timeout=3600)
    with run_holder(shared_store, name, 0.5) as holder:
        stop_outside_transaction(holder, limiter)
        clock.advance(1)
        with limiter.limit(cost=2, timeout=0):
            holder.send_signal(signal.SIGCONT)
            warning = holder.stdout.readline()
            assert f"name='{name}' lost the lease of 1 " in warning
            assert holder.communicate(timeout=TIMEOUT_SECONDS)[0] == "exited\n"
            assert count_used(limiter) == 2


def test_lease_is_renewed_while_the_event_loop_is_blocked(
    create_limiter, shared_store, wait_for_renewal, list_warnings
):
    async def main():
        async with limiter:
            for _ in range(3):
                wait_for_renewal(shared_store)
            return count_used(limiter)

    limiter = create_limiter(1, shared_store)
    assert (asyncio.run(main()), count_used(limiter), list_warnings()) == (1, 0, [])


def test_renewal_resumes_after_an_idle_period_and_a_rate_change(
    create_limiter, shared_store, wait_for_renewal
):
    limiter = create_limiter(1, shared_store)
    limiter(int)()
    time.sleep(LEASE_TIMEOUT_SECONDS / 2)  # a round of renewals finds no lease
    with limiter:
        limiter.rate = 5
        for _ in range(2):
            wait_for_renewal(shared_store)
        assert count_used(limiter) == 1


def test_renewal_that_races_with_release_restores_no_slot(
    create_limiter, shared_store, list_warnings
):
    def hold_repeatedly(_):
        while time.monotonic() < end_seconds:
            with limiter.limit():
                time.sleep(0.001)

    limiter, end_seconds = (
        create_limiter(4, shared_store, lease_timeout=0.1),
        time.monotonic() + 0.4,
    )
    run_concurrently(hold_repeatedly, 4)
    assert (count_used(limiter), list_warnings()) == (0, [])


def test_count_follows_the_leases_that_remain(create_limiter, shared_store, clock):
    short, long = (create_limiter(9, shared_store, lease_timeout=each) for each in (600, 3600))
    with long.limit(cost=2):
        with short.limit(cost=3):
            clock.advance(600)
            assert count_used(long) == 2
            with long.limit(cost=7, timeout=0):
                assert count_used(long) == 9
        assert count_used(long) == 2  # the expired lease is not subtracted again
    assert count_used(long) == 0


@pytest.mark.parametrize("cause", ["expiry", "reset by another limiter"])
def test_lost_lease_logs_one_warning_without_its_key(
    create_limiter, shared_store, wait_for_renewal, list_warnings, clock, cause
):
    limiter = create_limiter(1, shared_store)
    with limiter.limit("alice"):
        if cause == "expiry":
            clock.advance(LEASE_TIMEOUT_SECONDS)
        else:
            create_limiter(1, shared_store).reset("alice")
        wait_until(list_warnings)
        with limiter.limit("bob"):
            wait_for_renewal(shared_store, ["bob"])
        assert count_used(limiter, "alice") == 0
    [warning] = list_warnings()
    assert "lost the lease" in warning
    assert "alice" not in warning


def test_lease_that_expires_before_any_renewal_warns_at_release(
    create_limiter, shared_store, list_warnings, clock
):
    with create_limiter(1, shared_store, lease_timeout=3600):
        clock.advance(3600)
    assert ["lost the lease" in each for each in list_warnings()] == [True]


def test_own_reset_logs_no_warning(create_limiter, shared_store, wait_for_renewal, list_warnings):
    limiter = create_limiter(1, shared_store)
    with limiter.limit("kept"), ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(limiter.limit("reset"))
            limiter.reset("reset")
            time.sleep(0.002)
        wait_for_renewal(shared_store, ["kept"])
    assert list_warnings() == []


def test_permit_that_is_never_exited_stops_being_renewed(
    create_limiter, shared_store, wait_for_renewal
):
    limiter = create_limiter(1, shared_store)
    limiter.limit("abandoned").__enter__()
    with limiter:
        wait_until(lambda: wait_for_renewal(shared_store) or not count_used(limiter, "abandoned"))
        assert count_used(limiter) == 1


def test_renewal_continues_after_the_clock_raises(
    create_limiter, shared_store, wait_for_renewal, clock
):
    def read_clock():
        if errors:
            raise errors.pop()
        return clock()

    errors = []
    limiter = create_limiter(1, shared_store, clock=read_clock)
    with limiter:
        errors.append(OSError("the time source is unavailable"))
        wait_until(lambda: not errors)
        wait_for_renewal(shared_store)
        assert count_used(limiter) == 1


def test_one_thread_renews_all_limiters_and_keys(create_limiter, redis_server, wait_for_renewal):
    store, keys = redis_server.url, [str(index) for index in range(160)]
    limiters = [create_limiter(1, store) for _ in range(20)]
    limiters += [create_limiter(1, store)] * 140  # more keys than one batch of renewals has
    with ExitStack() as stack:
        for limiter, key in zip(limiters, keys):
            stack.enter_context(limiter.limit(key))
        wait_for_renewal(store, keys)
        assert [thread.name for thread in threading.enumerate()].count("ttlimit-leases") == 1


def test_leases_of_one_key_are_renewed_in_one_batch(create_limiter, redis_server, clock):
    limiter = create_limiter(300, redis_server.url)
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(limiter)
        clock.advance(LEASE_TIMEOUT_SECONDS / 2)
        observer = create_limiter(
            1, redis_server.url, clock=lambda: clock() + 0.9 * LEASE_TIMEOUT_SECONDS
        )
        assert wait_until(partial(count_used, observer)) == 300


def test_slots_are_held_renewed_and_released_on_redis_cluster(
    create_limiter, wait_for_renewal, tmp_path
):
    keys = [str(index) for index in range(30)]
    with run_redis_cluster(tmp_path) as nodes:
        store = f"redis+cluster://127.0.0.1:{nodes[0].port}"
        limiter = create_limiter(1, store)

        async def main():
            async with all_of(*map(limiter.limit, keys[15:])):
                for _ in range(2):
                    wait_for_renewal(store, keys)
                assert all(node.client.dbsize() for node in nodes)
                with pytest.raises(RateLimitExceeded), limiter.limit(keys[0], timeout=0):
                    pass

        with all_of(*map(limiter.limit, keys[:15])):
            asyncio.run(main())
        assert not any(count_used(limiter, key) for key in keys)


@pytest.mark.parametrize("has_permit", [False, True])
def test_forked_child_does_not_release_its_parents_slot(create_limiter, store, has_permit):
    def exit_block_and_enter_another():
        with limiter.limit(timeout=0):
            stack.close()
            return count_used(limiter)

    limiter = create_limiter(2, store, lease_timeout=3600)
    with ExitStack() as stack:
        stack.enter_context(limiter.limit() if has_permit else limiter)
        expected_count = 1 if store == "memory://" else 2  # in memory the child has its own slots
        assert run_in_forked_process(exit_block_and_enter_another) == expected_count
        assert count_used(limiter) == 1
    assert count_used(limiter) == 0


def test_forked_child_renews_only_its_own_leases(create_limiter, shared_store, wait_for_renewal):
    def hold_past_parents_expiry():
        with limiter.limit("child"):
            for _ in range(3):
                wait_for_renewal(shared_store, ["child"])
            return count_used(limiter, "child"), count_used(limiter, "parent")

    limiter = create_limiter(1, shared_store)
    with limiter.limit("parent"):  # renewed by the parent's clock, which the child does not advance
        assert run_in_forked_process(hold_past_parents_expiry) == (1, 0)


@pytest.mark.parametrize("on_store_error", STORE_ERROR_MODES)
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("outcome", ["result", KeyError("the block's own")])
def test_outage_during_release_does_not_hide_the_outcome(
    create_limiter, server, caplog, on_store_error, is_async, outcome
):
    def run_body():
        server.kill()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def run_async_body():
        return run_body()

    limiter = create_limiter(1, server.url, lease_timeout=3600, on_store_error=on_store_error)
    call = partial(asyncio.run, limiter(run_async_body)()) if is_async else limiter(run_body)
    future = run_in_thread(call)
    assert (future.exception(TIMEOUT_SECONDS) or future.result()) is outcome
    assert (
        len(wait_until(lambda: [each for each in caplog.messages if str(server.port) in each])) == 1
    )


@pytest.mark.parametrize("on_store_error", STORE_ERROR_MODES)
def test_lease_survives_an_outage_shorter_than_lease_timeout(
    create_limiter, server, wait_for_renewal, list_warnings, on_store_error
):
    limiter = create_limiter(1, server.url, on_store_error=on_store_error)
    with limiter:
        server.client.execute_command("ACL", "SETUSER", "default", "-evalsha", "-eval")
        wait_until(lambda: "errorstat_NOPERM" in server.client.info("errorstats"))
        server.client.execute_command("ACL", "SETUSER", "default", "+@all")
        wait_for_renewal(server.url)
    assert (count_used(limiter), list_warnings()) == (0, [])


@pytest.mark.parametrize("on_store_error", STORE_ERROR_MODES)
def test_outage_longer_than_lease_timeout_warns_once_and_keeps_the_result(
    create_limiter, server, list_warnings, clock, on_store_error
):
    @create_limiter(1, server.url, on_store_error=on_store_error)
    def outlast_lease():
        server.kill()
        clock.advance(LEASE_TIMEOUT_SECONDS)
        wait_until(list_warnings)
        return "result"

    assert outlast_lease() == "result"
    assert ["lost the lease" in each for each in list_warnings()] == [True]


def test_on_store_error_decides_new_calls_during_an_outage(create_limiter, server):
    raising, local, allowing = (
        create_limiter(1, server.url, on_store_error=mode) for mode in STORE_ERROR_MODES
    )
    server.kill()
    with pytest.raises(StoreUnavailable), raising.limit(timeout=0):
        pass
    with allowing, allowing.limit(timeout=0) as permit:
        assert permit.decision.reason == "store_error"
    with local.limit(timeout=0):
        with pytest.raises(RateLimitExceeded, match="no free slot"), local.limit(timeout=0):
            pass
        waiter = run_in_thread(local(lambda: "admitted"))
        wait_for_queue_length(local, 1)
    assert waiter.result(TIMEOUT_SECONDS) == "admitted"


@pytest.mark.parametrize("on_store_error", ["local", "allow"])
def test_holder_admitted_during_an_outage_frees_no_slot_after_it(
    create_limiter, server, on_store_error
):
    limiter = create_limiter(1, server.url, lease_timeout=3600, on_store_error=on_store_error)
    server.kill()
    with ExitStack() as outage_block:
        outage_block.enter_context(limiter.limit())
        server.start()
        with limiter.limit():
            outage_block.close()
            assert count_used(limiter) == 1
    assert count_used(limiter) == 0


def test_processes_never_exceed_the_limit(create_limiter, shared_store):
    def hold_slot():
        with limiter:
            is_within_limit = semaphore.acquire(block=False)
            time.sleep(0.002)
            if is_within_limit:
                semaphore.release()
            return is_within_limit

    def run_workers():
        return run_concurrently(lambda _: all(hold_slot() for _ in range(8)), 3)

    limiter = create_limiter(2, shared_store, clock=None, lease_timeout=3600)
    semaphore = FORK.Semaphore(2)
    assert run_concurrently(lambda _: run_in_forked_process(run_workers), 3) == [[True] * 3] * 3
    assert count_used(limiter) == 0


def test_processes_take_two_limiters_in_opposite_orders_without_deadlock(
    create_limiter, shared_store, name
):
    def run_workers(step):
        @all_of(*limiters[::step])
        def hold_slots():
            time.sleep(0.002)
            return [count_used(limiter) for limiter in limiters] == [1, 1]

        return run_concurrently(lambda _: all(hold_slots() for _ in range(5)), 2)

    limiters = [
        create_limiter(1, shared_store, name=name + suffix, clock=None, lease_timeout=3600)
        for suffix in "ab"
    ]
    results = run_concurrently(
        lambda index: run_in_forked_process(partial(run_workers, (-1) ** index)), 4
    )
    assert results == [[True] * 2] * 4
    assert [count_used(limiter) for limiter in limiters] == [0, 0]


@pytest.mark.parametrize("other_kind", ["rate", "slots"])
def test_all_of_is_served_while_plain_callers_saturate_both_limiters(
    create_limiter, store, name, other_kind
):
    def compete(limiter):
        while not stop_event.is_set():
            with limiter:
                time.sleep(0.005)

    options = {"clock": None, "lease_timeout": 3600}
    slots, stop_event = create_limiter(1, store, **options), threading.Event()
    other = RollingLimiter("1/0.02s", store=store, name=name)
    if other_kind == "slots":
        other = create_limiter(1, store, name=f"{name}-other", **options)
    competitors = [run_in_thread(compete, limiter) for limiter in [slots, other] * 3]
    try:
        call = all_of(other, slots)(partial(count_used, slots))
        assert run_in_thread(lambda: [call() for _ in range(4)]).result(TIMEOUT_SECONDS) == [1] * 4
    finally:
        stop_event.set()
    for competitor in competitors:
        competitor.result(TIMEOUT_SECONDS)
