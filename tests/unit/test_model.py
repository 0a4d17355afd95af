"""Seeded runs of every operation against the model, on every store."""

import math
import random
from collections import defaultdict
from datetime import date
from fractions import Fraction

import pytest

from tests.support.helpers import SCALE, START_SECONDS
from tests.support.model import MICROSECOND, CalendarModel, KeyModel
from ttlimit import PacedLimiter, Rate, RollingLimiter

KEYS = [None, "", "a"]
CALENDARS = [
    CalendarModel("day", "America/Los_Angeles"),
    CalendarModel("month", "UTC", 31),
    CalendarModel("day", "Australia/Lord_Howe"),
    CalendarModel("month", "Europe/Paris", 15),
]


def create_rate(limit, period):
    if isinstance(period, CalendarModel):
        anchor = date(2027, 1, period.anchor_day)
        return Rate(limit, period.unit, timezone=period.timezone, anchor=anchor)
    return Rate(limit, float(period))


class ModelChecker:
    def __init__(self, limiter_class, options, seed, calendar=None):
        self.rng = rng = random.Random(seed)
        periods = rng.sample([Fraction(1, 2), Fraction(1), Fraction(3), Fraction(7)], 3)
        rates = [(rng.choice([1, 3, 7, 60]), per, i == 2) for i, per in enumerate(periods)]
        rates = rates[: rng.choice([1, 1, 2, 3])]
        self.calendar = calendar
        if calendar:  # by seed: alone, beside a plain rate, or as `calls`
            rates = [(rng.choice([3, 7, 60]), per, i == 2) for i, per in enumerate(periods)]
            limit, _, counts_calls = rates[seed % 3]
            rates[seed % 3 :] = [(limit, calendar, counts_calls)]
        burst = rng.choice([1, 2, 50, "full"])
        self.margin = Fraction(1, 20) if limiter_class is RollingLimiter else 0
        options |= {"burst": burst, "margin": 0} if limiter_class is PacedLimiter else {}
        options |= {"margin": 0.05} if limiter_class is RollingLimiter else {}
        limiter_rates = [create_rate(limit, per) for limit, per, _ in rates]
        self.rates = limiter_rates
        self.limiter = limiter_class(limiter_rates[:2], calls=limiter_rates[2:] or None, **options)
        self.model = defaultdict(lambda: KeyModel(limiter_class.__name__, rates, burst))
        self.clock, self.now, self.blocks = options["clock"], Fraction(START_SECONDS), []

    def advance(self, seconds):
        self.now += seconds
        self.clock.advance(float(seconds))

    def check_decision(self, decision, key, wait):
        assert decision.allowed == (wait == 0) and decision.retry_after == float(wait)
        assert (decision.limit, decision.remaining) in self.model[key].get_remaining(self.now)

    def try_acquire(self, key, cost):
        for _ in range(self.rng.choice([1, 1, 40])):
            is_allowed = self.model[key].compute_delay(self.now, cost) == 0
            assert self.limiter.try_acquire(key, cost) is is_allowed
            if is_allowed:
                self.model[key].charge(self.now, cost)

    def decide(self, key, cost):
        wait = self.model[key].compute_delay(self.now, cost)
        if wait == 0:
            self.model[key].charge(self.now, cost)
        self.check_decision(self.limiter.decide(key, cost), key, wait)

    def peek(self, key, cost):
        self.check_decision(
            self.limiter.peek(key, cost), key, self.model[key].compute_delay(self.now, cost)
        )

    def get_usage(self, key, _):
        expected = zip(self.rates, self.model[key].list_usages(self.now), strict=True)
        assert self.limiter.get_usage(key) == [(rate, *usage) for rate, usage in expected]

    def check_retry_after(self, key, cost):
        wait = self.limiter.peek(key, cost).retry_after
        if 0 < wait < math.inf:
            self.advance((round(wait * 1e6) - 1) * MICROSECOND)
            assert not self.limiter.try_acquire(key, cost)
            self.advance(MICROSECOND)
            assert self.limiter.try_acquire(key, cost)
            self.model[key].charge(self.now, cost)

    def enter_block(self, key, cost):
        wait = self.model[key].compute_delay(self.now, cost)
        # A paced waiter may get an earlier timestamp, which test_algorithms.py covers.
        if wait == 0 or (wait < math.inf and not isinstance(self.limiter, PacedLimiter)):
            permit = self.limiter.limit(key, cost).__enter__()
            self.now += wait
            assert self.clock() == float(self.now)
            charges = self.model[key].charge(self.now, cost, self.margin)
            self.blocks.append((permit, key, self.model[key], charges))

    def exit_block(self, _, cost):
        if self.blocks:
            index = self.rng.randrange(len(self.blocks))
            permit, key, charged_model, charges = self.blocks.pop(index)
            cost_delta, permit.cost = cost - permit.cost, cost
            permit.__exit__(None, None, None)
            charges = charges if charged_model is self.model[key] else [None] * len(charges)
            self.model[key].settle(self.now, charges, cost_delta, self.margin)

    def pause(self, key, cost):
        self.limiter.pause(cost / 8, key)
        model = self.model[key]
        model.paused_until = max(model.paused_until, self.now + Fraction(cost, 8))

    def reset(self, key, _):
        self.limiter.reset(key)
        self.model.pop(key, None)

    def advance_randomly(self, *_):
        self.advance(self.rng.choice([1, 999, 10**5, 333_333, 10**6]) * MICROSECOND)

    def advance_to_boundary(self, *_):
        """Stop at the calendar's next boundary, or shortly before it."""
        seconds = self.calendar.find_next_boundary(self.now) - self.now
        self.advance(max(seconds - self.rng.choice([0, MICROSECOND, 1]), 0))

    def step_clock(self, *_):
        """Step the clock by an hour in either direction. One period later no key has usage."""
        while self.blocks:
            self.exit_block(None, 0)
        self.advance(self.rng.choice([-3600, 3600]))
        for key in KEYS:
            self.limiter.decide(key, 10**6)  # rejected, but the storage observes the step
        self.advance(7 + 100)  # the longest period, and more than any pause
        self.model.clear()


def run_operations(checker, extra_weights):
    weights = {
        checker.try_acquire: 20,
        checker.decide: 20,
        checker.peek: 10,
        checker.get_usage: 8,
        checker.check_retry_after: 5,
        checker.advance_randomly: 20,
        checker.enter_block: 8,
        checker.exit_block: 8,
        checker.pause: 1,
        checker.reset: 2,
        **extra_weights,
    }
    for operation in checker.rng.choices(list(weights), list(weights.values()), k=500):
        operation(checker.rng.choice(KEYS), checker.rng.choice([0, 1, 1, 1, 1, 2, 3, 8, 61]))


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_every_operation_matches_model(limiter_class, store_options, seed):
    checker = ModelChecker(limiter_class, store_options, seed)
    run_operations(checker, {checker.step_clock: 0.5})


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_every_operation_on_calendar_rate_matches_model(limiter_class, store_options, seed):
    checker = ModelChecker(limiter_class, store_options, seed, CALENDARS[seed % len(CALENDARS)])
    run_operations(checker, {checker.advance_to_boundary: 4})
