"""The Lua port and the Python code produce identical results and records from the same commands."""

import json
import math
import random

import pytest

from tests.support.helpers import ROOT, SCALE
from tests.support.internals import (
    Acquire,
    Adjust,
    AdjustMode,
    CommandRunner,
    Dequeue,
    Pause,
    Peek,
    QueuePosition,
    ReadUsage,
    Renew,
    Reset,
    build_migrated_adjustments,
    get_decision,
    list_queue_priorities,
    list_rate_sets,
)
from tests.support.servers import wait_until
from ttlimit import ConcurrencyLimiter, PacedLimiter, Rate, RollingLimiter

CALENDARS_BY_UNIT = {
    "hour": ["in UTC", "in Asia/Kolkata", "from 2027-01-01T00:10:00+00:00"],
    "day": ["in UTC", "in America/Los_Angeles", "in Asia/Tokyo"],
    "month": ["in UTC", "from 2027-01-31", "in Europe/Paris from 2026-12-17"],
}


class ParityChecker:
    def __init__(self, server, limiter, record=None):
        self.client, self.runner, self.record = server.client, CommandRunner(limiter), record
        self.max_priority_count = 0
        """The most distinct priorities that the queue has held at once."""
        if record:
            self.client.set(self.runner.storage_key, record)

    def execute(self, python_command, lua_command=None):
        """Return both results. An `Adjust` differs, as each side has its own reservation."""
        key = self.runner.storage_key
        python_result, self.record = self.runner.execute_in_python(python_command, self.record)
        pending = self.runner.send_to_lua(lua_command or python_command)
        lua_result = wait_until(lambda: pending.result)
        _, record = self.client.pipeline().persist(key).get(key).execute()
        assert record == self.record
        assert summarize_result(lua_result) == summarize_result(python_result)
        priorities = list_queue_priorities(record) if record else []
        assert priorities == sorted(priorities, reverse=True)
        self.max_priority_count = max(self.max_priority_count, len(set(priorities)))
        return python_result, lua_result


def summarize_result(result):
    reservations = [
        (each.timestamp_us, each.cost, get_decision(each), each.delay_seconds)
        for each in result.reservations
    ]
    return result._replace(
        reservations=reservations,
        usages=list(result.usages),
        lost_lease_ids=list(result.lost_lease_ids),
    )


def generate_position(rng, ticket):
    durations_us = [0, 1000, 10**6, 10**15]
    timeout_us, priority = rng.choice(durations_us), rng.choice([0, 0, -9, 1, 9])
    return QueuePosition(ticket, timeout_us, *rng.choices(durations_us[:3], k=2), priority)


def generate_command(rng, rate_set, costs, tickets):
    cost, ticket = rng.choice(costs), rng.choice([0, *tickets[-3:]])
    max_delay_us = rng.choice([0, 0, 25_000, 10**6]) if rate_set.supports_reservation else 0
    position = generate_position(rng, ticket)
    weighted_commands = [
        (Peek(rate_set, cost), 9),
        (ReadUsage(rate_set), 6),
        (Acquire(rate_set, (cost,)), 40),
        (Acquire(rate_set, ()), 2),
        (Acquire(rate_set, tuple(rng.choices(costs, k=3)), position, max_delay_us), 30),
        (Acquire(rate_set, tuple(rng.choices(costs, k=2)), position, max_delay_us, True), 10),
        (Dequeue(ticket), 2),
        (Pause(cost % 10**6), 1),
        (Reset(), 1),
    ]
    [command] = rng.choices(*zip(*weighted_commands))
    return command


def check_rate_commands(limiter_class, server, options, rng, limits, generate_rates, generate_step):
    """Compare random commands. `generate_step` returns the seconds that pass before each."""
    clock, name = options["clock"], options["name"]
    options = options | {"store": server.url, "calls": rng.choice([None, None, generate_rates()])}
    if limiter_class is PacedLimiter:
        options["burst"] = rng.choice([1, max(min(limits), 1), "full"])
    limiter = limiter_class(generate_rates(), **options)
    # Setting `rate` may send a command, so that is done on another quota.
    changing = limiter_class(limiter.rate, **options | {"name": f"{name} changing"})
    rate_sets = list_rate_sets(limiter) * 2 + list_rate_sets(limiter.with_rate(generate_rates()))
    checker, reservations, tickets = ParityChecker(server, limiter), [], [0]
    costs = [0, 1, 1, 2, limits[0] // 3, limits[0], limits[0] + 1]
    modes = [*AdjustMode] if limiter_class is RollingLimiter else [*AdjustMode][:2]

    for step in range(300):
        clock.advance(round(generate_step(), 6) * rng.choice([1] * 9 + [-1]))
        if step % 25 == 10:
            changing.rate = generate_rates()
            rate_sets[9:] = list_rate_sets(changing) * 3
        if reservations and rng.random() < 0.25:
            refund_ttl_us = rng.choice([math.inf, math.inf, 0, 10**6])
            arguments = rng.choice(modes), rng.choice(costs), refund_ttl_us
            adjustments = [
                build_migrated_adjustments(changing, Adjust(reservation, *arguments))
                for reservation in rng.choice(reservations[-3:])
            ]
            for python_command, lua_command in zip(*adjustments, strict=True):
                checker.execute(python_command, lua_command)
            continue
        command = generate_command(rng, rng.choice(rate_sets), costs, tickets)
        python_result, lua_result = checker.execute(command)
        reservations += zip(python_result.reservations, lua_result.reservations)
        tickets += [python_result.ticket] * bool(python_result.ticket)


@pytest.mark.parametrize("seed", range(24 * SCALE))
def test_lua_and_python_produce_identical_results_and_records(
    limiter_class, redis_server, name, clock, seed
):
    rng = random.Random(seed)
    limits = rng.choice([[1, 3, 7], [0, 5, 5], [300_000, 999_983], [10**12, 10**12 - 11]])
    periods = rng.sample([0.001, 0.7, 1, 60, 86_400, 3650 * 86_400], 3)

    def generate_rates():
        return [Rate(rng.choice(limits), per) for per in rng.sample(periods, rng.choice([1, 2]))]

    def generate_step():
        return rng.choice([0, 0, 1e-6, 0.01, min(periods[0], 1e6) * rng.random() / 3])

    options = {"name": name, "clock": clock}
    check_rate_commands(
        limiter_class, redis_server, options, rng, limits, generate_rates, generate_step
    )


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_lua_and_python_agree_on_calendar_rates(limiter_class, redis_server, name, clock, seed):
    """Each rate has a random zone or anchor, and `rate` moves to and from plain periods."""
    rng = random.Random(seed)
    limits = [[3, 7, 20], [1, 0, 5, 5], [10**12, 10**12 - 11]][seed % 3]
    periods = [*rng.sample([*CALENDARS_BY_UNIT], 2), rng.choice(["min", "h", "d"])]
    max_step_seconds = {"hour": 1200, "day": 30_000, "month": 400_000}[periods[0]]

    def generate_rates():
        return [
            f"{rng.choice(limits)}/{period} {rng.choice(CALENDARS_BY_UNIT.get(period, ['']))}"
            for period in rng.sample(periods, rng.choice([1, 1, 2]))
        ]

    def generate_step():
        if rng.random() < 0.03:
            return 10 * max_step_seconds
        seconds_to_hour = -clock() % 3600
        return rng.choice([0, 0, 0, 1e-6, 0.2, seconds_to_hour, max_step_seconds * rng.random()])

    options = {"name": name, "clock": clock}
    check_rate_commands(
        limiter_class, redis_server, options, rng, limits, generate_rates, generate_step
    )


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_lua_and_python_agree_on_leases(redis_server, name, clock, seed):
    rng, options = random.Random(seed), {"store": redis_server.url, "name": name, "clock": clock}
    limiters = [
        ConcurrencyLimiter(limit, lease_timeout=lease_timeout, **options)
        for limit, lease_timeout in [(5, 1), (5, 1), (9, 3), (3, 0.1), (0, 1)]
    ]
    checker, reservations, tickets = ParityChecker(redis_server, limiters[0]), [], [0]
    lost_count = renewed_count = 0
    for _ in range(500):
        clock.advance(rng.choice([0, 0, 0, 0, 1e-6, 0.01, 0.1, 0.5]) * rng.choice([1] * 9 + [-1]))
        rate_set, *_ = list_rate_sets(rng.choice(limiters))
        operation = rng.choice(["release", "renew", "other", "other", "other"])
        if reservations and operation == "release":
            pair = rng.choice(reservations[-5:])
            checker.execute(*(Adjust(each, AdjustMode.CANCEL) for each in pair))
        elif reservations and operation == "renew":
            lease_ids = sorted(
                {each.timestamp_us for each, _ in reservations[-rng.randint(1, 5) :]}
            )
            result, _ = checker.execute(Renew(rate_set, lease_ids, lambda result: None))
            lost_count += len(result.lost_lease_ids)
            renewed_count += len(lease_ids) - len(result.lost_lease_ids)
        else:
            command = generate_command(rng, rate_set, [0, 1, 1, 1, 2, 4, 6], tickets)
            python_result, lua_result = checker.execute(command)
            reservations += zip(python_result.reservations, lua_result.reservations)
            tickets += [python_result.ticket] * bool(python_result.ticket)
    assert lost_count and renewed_count and checker.max_priority_count >= 2


def test_lua_and_python_order_priorities_identically(limiter_class, redis_server, name, clock):
    limiter = limiter_class("2/s; 999/month", store=redis_server.url, name=name, clock=clock)
    rng, checker, tickets = random.Random(0), ParityChecker(redis_server, limiter), [0]
    for _ in range(200):
        clock.advance(rng.choice([0, 0, 1e-6, 0.1]))
        position = generate_position(rng, rng.choice([0, *tickets[-3:]]))
        result, _ = checker.execute(Acquire(list_rate_sets(limiter)[1], [1, 1], position))
        tickets += [result.ticket] * bool(result.ticket)
    assert checker.max_priority_count == 4


def test_lua_and_python_compact_a_long_log_identically(redis_server, name, clock):
    limiter = RollingLimiter("1000000/s", store=redis_server.url, name=name, clock=clock)
    rng, rate_sets = random.Random(0), list_rate_sets(limiter)
    checker = ParityChecker(redis_server, limiter)
    for _ in range(4000):
        clock.advance(rng.randrange(900) / 1e6)
        results = checker.execute(Acquire(rng.choice(rate_sets), [rng.randint(1, 9)]))
        if rng.random() < 0.05:
            checker.execute(*(Adjust(*each.reservations, AdjustMode.CANCEL) for each in results))


@pytest.mark.parametrize("rate", ["7/min", "3/min", "70/min; 9/s"])
def test_lua_and_python_migrate_format_1_identically(
    limiter_class, redis_server, name, clock, rate
):
    options = {"store": redis_server.url, "name": name, "clock": clock}
    options |= {"burst": 7} if limiter_class is PacedLimiter else {}
    limiter = limiter_class(rate, calls="9/h", **options)
    (rate_set, *_), compared_count = list_rate_sets(limiter), 0
    clock.advance(2)
    for key, value in json.loads((ROOT / "tests/formats/1.redis.json").read_text()).items():
        if key.startswith(f"ttlimit:{CommandRunner(limiter).kind}:"):
            checker = ParityChecker(redis_server, limiter, bytes.fromhex(value))
            checker.execute(Peek(rate_set, 1))
            for cost in (7, 1, 1):
                checker.execute(Acquire(rate_set, [cost]))
            compared_count += 1
    assert compared_count == 3
