"""Seeded workloads that combine features, through the public API, and check safety and liveness.

Threads and tasks draw random requests: one limit or `all_of`, on a limiter or a `with_rate` view,
with settlement, concurrency slots, priorities, timeouts and cancellation. Meanwhile the main thread
changes rates, including a calendar rate, and pauses keys.
The seed fixes the requests but not the scheduling, so each assertion holds for every interleaving.

To add a feature, add a function to `THREAD_OPERATIONS`, `TASK_OPERATIONS` or `RATE_CHANGES`, or an
option to `Workload.draw_request`, and put its invariant in `TrackedQuota`.
"""

import asyncio
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager, nullcontext, suppress
from datetime import date, timedelta
from typing import NamedTuple

import pytest

from tests.support.helpers import (
    FULL_BURST_OPTIONS,
    SCALE,
    run_concurrently,
    run_in_forked_process,
    run_in_thread,
)
from tests.support.proxy import run_latency_proxy
from tests.support.servers import wait_until
from ttlimit import (
    ConcurrencyLimiter,
    Limiter,
    PacedLimiter,
    RateLimitExceeded,
    StoreUnavailable,
    all_of,
)

KEYS = [None, "a"]
MAX_COST = 3
MIN_LIMIT = 2 * MAX_COST  # both limits of a request fit, even on the same quota and key
LONG_PERIOD_SECONDS = 3650 * 86400  # nothing expires or refills during a test
SHORT_PERIOD_SECONDS = 0.05
SLOT_COUNT = MAX_COST
LIVENESS_TIMEOUT_SECONDS = 30
CLOCK_TOLERANCE_SECONDS = 0.002  # between time.monotonic() and a store's clock
# A reply that is lost to a store timeout may be charged, so a loaded machine must not cause one.
STORE_TIMEOUT_OPTIONS = {
    "memory": "",
    "sqlite": "",  # its timeout is fixed
    "redis": "?socket_timeout=60",
    "postgresql": "?connect_timeout=60",
}


class Admission(NamedTuple):
    started_at: float
    returned_at: float
    min_cost: int  # the lower of the estimate and the settled cost: what certainly had to fit
    settled_cost: int
    max_limit: int  # the highest limit that had been set when the call returned


class TrackedQuota:
    """The limiters on one quota, and a record of what they admitted."""

    def __init__(self, limiter, limit, period_seconds, view_count):
        self.limiters = [limiter, *(limiter.with_rate(limiter.rate) for _ in range(view_count))]
        self.max_limit, self.period_seconds = limit, period_seconds
        self.admissions = defaultdict(list)
        self.pause_intervals = defaultdict(list)
        self.unacknowledged_costs = Counter()  # of calls whose timeout passed before the reply
        self.lock = threading.Lock()

    def format_rate(self, limit):
        return f"{limit}/{self.period_seconds}s"

    def change_period(self):
        self.period_seconds -= 86400

    def set_limit(self, limit, change_rate):
        self.max_limit = max(self.max_limit, limit)
        change_rate(self, limit)

    def pause(self, seconds, key):
        earliest_end = time.monotonic() + seconds - CLOCK_TOLERANCE_SECONDS
        self.limiters[-1].pause(seconds, key)
        self.pause_intervals[key].append((time.monotonic(), earliest_end))

    def record_admission(self, key, started_at, cost, settled_cost):
        with self.lock:
            min_cost = min(cost, settled_cost)
            self.admissions[key].append(
                Admission(started_at, time.monotonic(), min_cost, settled_cost, self.max_limit)
            )

    def record_unacknowledged(self, key, cost):
        with self.lock:
            self.unacknowledged_costs[key] += cost

    def get_charge_bounds(self, key):
        """Return the lowest and the highest usage that the storage may hold for `key`."""
        with self.lock:
            admitted_cost = sum(admission.settled_cost for admission in self.admissions[key])
            return admitted_cost, admitted_cost + self.unacknowledged_costs[key]

    def get_max_charge(self):
        return max(self.get_charge_bounds(key)[1] for key in KEYS)

    def assert_charged_equals_admitted(self, key, limit):
        min_charge, max_charge = self.get_charge_bounds(key)

        def list_wrong_charges():
            charges = [limit - limiter.peek(key).remaining for limiter in self.limiters]
            return [charge for charge in charges if not min_charge <= charge <= max_charge]

        with suppress(AssertionError):  # the refund of a cancelled call is asynchronous
            wait_until(lambda: not list_wrong_charges(), LIVENESS_TIMEOUT_SECONDS)
        assert not list_wrong_charges(), f"key={key!r} was admitted a cost of {min_charge}"

    def assert_total_within_limit(self, key):
        total_cost = 0
        for admission in self.admissions[key]:
            total_cost += admission.min_cost
            assert total_cost <= admission.max_limit, f"key={key!r} exceeded its limit"

    def assert_rate_within_limit(self, key):
        """An interval overlaps at most two more windows than it has whole periods."""
        admissions = self.admissions[key]
        for interval_start in (admission.started_at for admission in admissions):
            total_cost = 0
            for admission in admissions:
                if admission.started_at >= interval_start:
                    total_cost += admission.min_cost
                    period_count = (admission.returned_at - interval_start) / self.period_seconds
                    assert total_cost <= admission.max_limit * (period_count + 2)

    def assert_pauses_respected(self, key):
        for start, end in self.pause_intervals[key]:
            for admission in self.admissions[key]:
                assert not (start < admission.started_at and admission.returned_at < end)


class TrackedCalendarQuota(TrackedQuota):
    anchor = date.today() - timedelta(days=30)  # so that no window ends during a test

    def format_rate(self, limit):
        return f"{limit}/year from {self.anchor}"

    def change_period(self):
        self.anchor -= timedelta(days=1)


class TrackedSlots:
    """A concurrency limiter, and the cost of the blocks that are running."""

    def __init__(self, limiter):
        self.limiters = [limiter, limiter.with_rate(SLOT_COUNT)]
        self.running_costs, self.lock = Counter(), threading.Lock()

    @contextmanager
    def track_holder(self, key, cost):
        with self.lock:
            self.running_costs[key] += cost
            assert self.running_costs[key] <= SLOT_COUNT, f"key={key!r} exceeded its slots"
        try:
            yield
        finally:
            with self.lock:
                self.running_costs[key] -= cost

    def assert_all_released(self):
        """The release of a cancelled call is asynchronous."""
        wait_until(lambda: not any(self.limiters[0].get_usage(key)[0].used for key in KEYS))


def change_limit(quota, limit):
    for limiter in quota.limiters:
        limiter.rate = quota.format_rate(limit)


def change_limit_by_bare_number(quota, limit):
    for limiter in quota.limiters:
        limiter.rate = limit


RATE_CHANGES = [change_limit, change_limit_by_bare_number]


class Claim(NamedTuple):
    """What a request needs from one limiter."""

    quota: TrackedQuota
    limiter: Limiter
    key: str | None
    cost: int
    settled_cost: int


class SlotClaim(NamedTuple):
    slots: TrackedSlots
    limiter: ConcurrencyLimiter
    key: str | None
    cost: int


class Request:
    """Only the operations that can release a slot use `slot_claim`."""

    def __init__(self, claims, timeout, priority=0, slot_claim=None):
        self.claims, self.timeout, self.priority = claims, timeout, priority
        self.slot_claim = slot_claim
        self.started_at = time.monotonic()

    def create_permits(self, **options):
        """Return a permit for each claim, and last the one for the slots, if any."""
        return [
            claim.limiter.limit(claim.key, claim.cost, timeout=self.timeout, **options)
            for claim in filter(None, [*self.claims, self.slot_claim])
        ]

    def create_composite(self):
        return all_of(*self.create_permits(), priority=self.priority)

    def create_permit(self, index):
        return self.create_permits(priority=self.priority)[index]

    def track_slots(self):
        claim = self.slot_claim
        return claim.slots.track_holder(claim.key, claim.cost) if claim else nullcontext()

    def record_estimates(self, claim_count=None):
        for claim in self.claims[:claim_count]:
            claim.quota.record_admission(claim.key, self.started_at, claim.cost, claim.cost)

    def settle(self, permits):
        for claim, permit in zip(self.claims, permits):
            permit.cost = claim.settled_cost
            claim.quota.record_admission(claim.key, self.started_at, claim.cost, permit.cost)

    @contextmanager
    def allow_timeout(self):
        """Suppress the errors of a request that has a timeout. Any other must be admitted."""
        try:
            yield
        except (RateLimitExceeded, StoreUnavailable) as error:
            if self.timeout is None:
                raise
            if isinstance(error, StoreUnavailable):
                for claim in self.claims:
                    claim.quota.record_unacknowledged(claim.key, claim.cost)


def call_try_acquire(request):
    claim, request.timeout = request.claims[0], 0
    if claim.limiter.try_acquire(claim.key, claim.cost):
        request.record_estimates(1)


def call_acquire(request):
    claim = request.claims[0]
    claim.limiter.acquire(claim.key, claim.cost, timeout=request.timeout, priority=request.priority)
    request.record_estimates(1)


def call_stacked_decorators(request):
    def function():
        with request.track_slots():
            request.record_estimates()

    for permit in request.create_permits(priority=request.priority):
        function = permit(function)
    function()


def enter_permit(request):
    with request.create_permit(0) as permit:
        request.settle([permit])


def enter_all_of(request):
    with request.create_composite() as permits, request.track_slots():
        request.settle(permits)
        time.sleep(0.002)


def hold_slots(request):
    request.claims = []
    if request.slot_claim:
        with request.create_permit(0), request.track_slots():
            time.sleep(0.002)


async def call_try_acquire_async(request):
    claim, request.timeout = request.claims[0], 0
    if await claim.limiter.try_acquire_async(claim.key, claim.cost):
        request.record_estimates(1)


async def call_acquire_async(request):
    claim = request.claims[0]
    await claim.limiter.acquire_async(
        claim.key, claim.cost, timeout=request.timeout, priority=request.priority
    )
    request.record_estimates(1)


async def enter_permit_async(request):
    async with request.create_permit(0) as permit:
        request.settle([permit])
        await asyncio.sleep(0.002)


async def enter_all_of_async(request):
    async with request.create_composite() as permits:
        with request.track_slots():
            request.settle(permits)
            await asyncio.sleep(0.002)


async def hold_slots_async(request):
    request.claims = []
    if request.slot_claim:
        async with request.create_permit(0):
            with request.track_slots():
                await asyncio.sleep(0.002)


THREAD_OPERATIONS = [
    call_try_acquire,
    call_acquire,
    call_stacked_decorators,
    enter_permit,
    enter_all_of,
    hold_slots,
]
TASK_OPERATIONS = [
    call_try_acquire_async,
    call_acquire_async,
    enter_permit_async,
    enter_all_of_async,
    hold_slots_async,
]


class Workload:
    """Four threads, and two event loops of four tasks, that each make `request_count` requests."""

    def __init__(self, quotas, slots, seed, request_count, min_priority=-9):
        self.quotas, self.rng, self.request_count = quotas, random.Random(seed), request_count
        self.slots, self.min_priority = slots, min_priority

    def draw_request(self, rng):
        claims = []
        for quota in rng.choices(self.quotas, k=2):
            cost, settled_cost = rng.randint(1, MAX_COST), rng.randint(1, MAX_COST)
            limiter = rng.choice(quota.limiters)
            claims.append(Claim(quota, limiter, rng.choice(KEYS), cost, settled_cost))
        limiter, cost = rng.choice(self.slots.limiters), rng.randint(1, MAX_COST)
        slot_claim = SlotClaim(self.slots, limiter, rng.choice(KEYS), cost)
        return Request(
            claims,
            timeout=rng.choice([None, None, None, 0, 0.02]),
            priority=rng.choice([0, rng.randint(self.min_priority, 9)]),
            slot_claim=rng.choice([slot_claim, slot_claim, None]),
        )

    def run_thread(self, rng):
        for _ in range(self.request_count):
            request = self.draw_request(rng)
            with request.allow_timeout():
                rng.choice(THREAD_OPERATIONS)(request)

    async def run_task(self, rng):
        for _ in range(self.request_count):
            request = self.draw_request(rng)
            task = asyncio.create_task(rng.choice(TASK_OPERATIONS)(request))
            if rng.random() < 0.3:
                asyncio.get_running_loop().call_later(rng.choice([0, 0.001, 0.01]), task.cancel)
            await asyncio.wait([task])
            if not task.cancelled():
                with request.allow_timeout():
                    task.result()

    async def run_tasks(self, rngs):
        await asyncio.gather(*map(self.run_task, rngs))

    def run(self, draw_limit, change_rate):
        """Set limits to `draw_limit(quota, rng)` and pause keys until all requests end."""
        rngs = [random.Random(self.rng.random()) for _ in range(12)]
        workers = [run_in_thread(self.run_thread, rng) for rng in rngs[:4]]
        workers += [run_in_thread(asyncio.run, self.run_tasks(rngs[i : i + 4])) for i in (4, 8)]
        deadline = time.monotonic() + LIVENESS_TIMEOUT_SECONDS
        while True:
            finished, running = wait(workers, 0.005, FIRST_EXCEPTION)
            for worker in finished:
                worker.result()
            if not running:
                return self.slots.assert_all_released()
            assert time.monotonic() < deadline, f"{len(running)} workers were never served"
            quota = self.rng.choice(self.quotas)
            quota.set_limit(draw_limit(quota, self.rng), change_rate)
            if self.rng.random() < 0.1:
                quota.pause(0.01, self.rng.choice(KEYS))
                self.slots.limiters[0].rate = SLOT_COUNT  # a new binding, with the same holders


def add_store_timeout(store):
    return store + STORE_TIMEOUT_OPTIONS[store.partition(":")[0]]


@pytest.fixture
def slots(store, name):
    limiter = ConcurrencyLimiter(
        SLOT_COUNT, store=add_store_timeout(store), name=name, lease_timeout=3600
    )
    return TrackedSlots(limiter)


@pytest.fixture
def create_limiter(limiter_class, name):
    """Return a factory of limiters on the store's own clock, whose burst is their whole limit."""

    def create_limiter(store, name_suffix, rate):
        url, class_options = add_store_timeout(store), FULL_BURST_OPTIONS[limiter_class]
        return limiter_class(rate, store=url, name=name + name_suffix, **class_options)

    return create_limiter


@pytest.fixture
def create_quotas(create_limiter, store):
    """Return a factory of two quotas, of which the first also has a `with_rate` view."""

    def create_quotas(period_seconds):
        rate = f"{MIN_LIMIT}/{period_seconds}s"
        return [
            TrackedQuota(create_limiter(store, suffix, rate), MIN_LIMIT, period_seconds, view_count)
            for suffix, view_count in [("first", 1), ("second", 0)]
        ]

    return create_quotas


@pytest.fixture
def calendar_quota(create_limiter, store):
    rate = f"{MIN_LIMIT}/year from {TrackedCalendarQuota.anchor}"
    return TrackedCalendarQuota(create_limiter(store, "calendar", rate), MIN_LIMIT, None, 1)


def assert_freed_capacity_is_used(quotas, change_rate):
    """Exhaust the quotas, start waiters, and raise each limit once, by exactly what they need."""
    key = "exhausted"
    for quota in quotas:
        quota.limiters[0].acquire(key, quota.max_limit, timeout=LIVENESS_TIMEOUT_SECONDS)
    permits = [quota.limiters[-1].limit(key) for quota in quotas]
    decorators = [*permits, all_of(*permits), all_of(*reversed(permits))]
    waiters = [run_in_thread(decorator(int)) for decorator in decorators * 2]
    assert not wait(waiters, 0.02).done
    for quota in quotas:
        quota.set_limit(quota.max_limit + 6, change_rate)
    for waiter in waiters:
        waiter.result(LIVENESS_TIMEOUT_SECONDS)
    assert not any(quota.limiters[0].try_acquire(key) for quota in quotas)


@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.parametrize("change_rate", RATE_CHANGES)
def test_combined_features_charge_exactly_the_admitted_cost(
    create_quotas, calendar_quota, slots, change_rate, seed
):
    def draw_limit(quota, rng):
        """Stay near the usage, so that calls are admitted, queued and rejected throughout."""
        return max(quota.get_max_charge() + rng.randint(-2, 3 * MIN_LIMIT), MIN_LIMIT)

    quotas = [*create_quotas(LONG_PERIOD_SECONDS), calendar_quota]
    for phase in range(2):
        Workload(quotas, slots, 2 * seed + phase, request_count=7).run(draw_limit, change_rate)
        for quota in quotas:
            final_limit = max(quota.max_limit, quota.get_max_charge()) + 1
            quota.set_limit(final_limit, change_rate)
            for key in KEYS:
                quota.assert_total_within_limit(key)
                quota.assert_pauses_respected(key)
                quota.assert_charged_equals_admitted(key, final_limit)
            if phase == 0:  # between phases, since a store call in flight keeps the old period
                quota.change_period()
                quota.set_limit(final_limit, change_limit)
    assert_freed_capacity_is_used(quotas, change_rate)


@contextmanager
def run_in_background(functions):
    """Call each function repeatedly, in a thread of its own, until the block ends."""
    stop_event = threading.Event()

    def repeat(function):
        while not stop_event.is_set():
            function()

    threads = [run_in_thread(repeat, function) for function in functions]
    try:
        yield
    finally:
        stop_event.set()
    for thread in threads:
        thread.result(LIVENESS_TIMEOUT_SECONDS)


@pytest.mark.parametrize("seed", range(SCALE))
def test_combined_features_serve_every_waiter_on_saturated_quotas(
    create_quotas, store, slots, seed
):
    def create_competitor(quota, limiter, key):
        return lambda: call_acquire(Request([Claim(quota, limiter, key, 1, 1)], timeout=None))

    def draw_limit(quota, rng):
        return MIN_LIMIT + rng.randrange(3)

    quotas = create_quotas(SHORT_PERIOD_SECONDS)
    competitors = [
        create_competitor(quota, quota.limiters[0], key) for quota in quotas for key in KEYS
    ]
    with run_in_background(competitors * 2):
        # A priority below the competitors' would never be served.
        Workload(quotas, slots, seed, request_count=3, min_priority=0).run(draw_limit, change_limit)
    for quota in quotas:
        for key in KEYS:
            quota.assert_rate_within_limit(key)
            quota.assert_pauses_respected(key)


def test_rejected_composites_hold_no_capacity_of_other_callers(create_limiter, store):
    available = create_limiter(store, "available", f"20/{LONG_PERIOD_SECONDS}s")
    exhausted = create_limiter(store, "exhausted", f"1/{LONG_PERIOD_SECONDS}s")
    exhausted.acquire()

    async def enter_and_expect_rejection():
        with pytest.raises(RateLimitExceeded):
            async with all_of(available, exhausted, timeout=0):
                pass

    async def flood():
        await asyncio.gather(*(enter_and_expect_rejection() for _ in range(40)))

    def try_acquire_after_delay():
        time.sleep(0.005)
        return available.try_acquire()

    with run_in_background([lambda: asyncio.run(flood())]):
        assert [try_acquire_after_delay() for _ in range(21)] == [True] * 20 + [False]


def test_composites_of_several_processes_progress_under_network_latency(redis_server, name):
    def make_calls():
        call = all_of(*limiters)(int)
        return len(run_concurrently(lambda _: [call() for _ in range(5)], 4))

    with run_latency_proxy(redis_server.port, 0.005) as port:
        url = f"redis://127.0.0.1:{port}{STORE_TIMEOUT_OPTIONS['redis']}"
        limiters = [PacedLimiter(rate, store=url, name=f"{name}{rate}") for rate in (50, 40)]
        assert run_concurrently(lambda _: run_in_forked_process(make_calls), 3) == [4] * 3
