"""ttlimit and its peers, each in its fastest documented configuration.

A competitor has one source line per supported operation, in which `key` and `cost` are the call's
arguments. A line that contains `#` is repeated for each rate, with `#` replaced by the rate index.
"""

import itertools
import uuid
from collections.abc import Callable
from datetime import timedelta
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from ttlimit import PacedLimiter, Rate, RollingLimiter, TTLLimiter

from .harness import TTLIMIT_NAME

MEMORY_URL = "memory://"


class LimiterSpec(NamedTuple):
    """The limiter to build. A peer builds its closest equivalent of `limiter_class`."""

    limiter_class: type
    rates: tuple[Rate, ...]
    store: str = MEMORY_URL
    name: str | None = None
    """The quota name, for processes that build the limiter separately and share its counts."""


class LimiterInstance(NamedTuple):
    global_names: dict
    """The globals of the competitor's source lines."""
    stop_background_work: Callable[[], None] = lambda: None
    """Called after each sample, so that background work is not timed in the next one."""


class Competitor(NamedTuple):
    name: str
    build: Callable[[LimiterSpec], LimiterInstance]
    source_lines: dict[str, str]
    supports: Callable[[LimiterSpec], bool] = lambda spec: True

    def get_source_line(self, operation, spec):
        source_line = self.source_lines[operation]
        if "#" not in source_line:
            return source_line
        return " and ".join(
            source_line.replace("#", str(index)) for index in range(len(spec.rates))
        )


def return_true():
    return True


def _build_ttlimit(spec):
    options = {}
    if spec.limiter_class is PacedLimiter:
        options["burst"] = min(rate.limit for rate in spec.rates)
    if spec.store != MEMORY_URL:
        options["name"] = spec.name or uuid.uuid4().hex
    limiter = spec.limiter_class(spec.rates, store=spec.store, **options)
    throttled = limiter.throttle(itertools.repeat(True))
    return LimiterInstance(
        {"limiter": limiter, "decorated": limiter(return_true), "throttled": throttled}
    )


TTLIMIT = Competitor(
    TTLIMIT_NAME,
    _build_ttlimit,
    {
        "try_acquire": "limiter.try_acquire(key)",
        "try_acquire with a cost": "limiter.try_acquire(key, cost)",
        "try_acquire in threads": "limiter.try_acquire(key)",
        "try_acquire in processes": "limiter.try_acquire(key)",
        "decide": "limiter.decide(key).allowed",
        "acquire": "limiter.acquire(key).allowed",
        "decorator": "decorated()",
        "with": "with limiter: pass",
        "with limit(key)": "with limiter.limit(key): pass",
        "settle": "with limiter.limit(key, 2) as permit: permit.cost = 1",
        "throttle": "next(throttled)",
        "try_acquire_async": "await limiter.try_acquire_async(key)",
        "decide_async": "(await limiter.decide_async(key)).allowed",
        "acquire_async": "(await limiter.acquire_async(key)).allowed",
        "async with": "async with limiter: pass",
        "peek": "limiter.peek(key).allowed",
        "reset": "limiter.reset(key) is None",
        "pause": "limiter.pause(3600, key) is None",
        "with_rate": "limiter.with_rate('2000000/day').try_acquire(key)",
    },
)


def _is_memory_or_redis(spec):
    return spec.store.startswith((MEMORY_URL, "redis"))


def _build_limits(spec):
    limits = pytest.importorskip("limits")
    is_rolling = spec.limiter_class is RollingLimiter
    strategy = "MovingWindowRateLimiter" if is_rolling else "FixedWindowRateLimiter"
    options = {} if spec.store == MEMORY_URL else {"implementation": "redispy"}
    storage = limits.storage.storage_from_string(spec.store)
    async_storage = limits.storage.storage_from_string(f"async+{spec.store}", **options)
    global_names = {
        "sync": getattr(limits.strategies, strategy)(storage),
        "aio": getattr(limits.aio.strategies, strategy)(async_storage),
    }
    for index, rate in enumerate(spec.rates):
        global_names[f"rate{index}"] = limits.RateLimitItemPerSecond(rate.limit, int(rate.per))

    def stop_expiry_timer():
        """Stop the storage's expiry thread. The next call to the storage restarts it."""
        storage.timer.cancel()
        storage.timer.join()

    return (
        LimiterInstance(global_names, stop_expiry_timer)
        if spec.store == MEMORY_URL
        else LimiterInstance(global_names)
    )


LIMITS = Competitor(
    "limits",
    _build_limits,
    {
        "try_acquire": "sync.hit(rate#, key)",
        "try_acquire with a cost": "sync.hit(rate#, key, cost=cost)",
        "try_acquire in threads": "sync.hit(rate#, key)",
        "decide": "sync.hit(rate#, key) and sync.get_window_stats(rate#, key)",
        "try_acquire_async": "await aio.hit(rate#, key)",
        "decide_async": "await aio.hit(rate#, key) and await aio.get_window_stats(rate#, key)",
        "peek": "sync.test(rate#, key)",
        "reset": "sync.clear(rate#, key) is None",
    },
    lambda spec: spec.limiter_class is not PacedLimiter and _is_memory_or_redis(spec),
)


def _build_throttled(spec):
    apis = {
        "sync": pytest.importorskip("throttled"),
        "aio": pytest.importorskip("throttled.asyncio"),
    }
    # Its sliding window is approximate, but is its closest equivalent of a sliding log.
    using = {RollingLimiter: "sliding_window", PacedLimiter: "gcra"}.get(
        spec.limiter_class, "fixed_window"
    )
    global_names = {}
    for index, rate in enumerate(spec.rates):
        for prefix, api in apis.items():
            # the default evicts keys
            memory_store = api.MemoryStore(options={"MAX_SIZE": 2_000_000})
            global_names[f"{prefix}{index}"] = api.Throttled(
                "key",
                using=using,
                quota=api.per_duration(timedelta(seconds=rate.per), rate.limit),
                store=memory_store if spec.store == MEMORY_URL else api.RedisStore(spec.store),
                key_prefix=f"rate{index}",
            )
    return LimiterInstance(global_names | {"decorated": global_names["sync0"](return_true)})


THROTTLED = Competitor(
    "throttled-py",
    _build_throttled,
    {
        "try_acquire": "not sync#.limit(key).limited",
        "try_acquire with a cost": "not sync#.limit(key, cost).limited",
        "try_acquire in threads": "not sync#.limit(key).limited",
        "decide": "not sync#.limit(key).limited",
        "acquire": "not sync#.limit(key, 1, 60).limited",
        "decorator": "decorated()",
        "with": "with sync0: pass",
        "with limit(key)": "with sync0: pass",
        "throttle": "not sync#.limit(key, 1, 60).limited",
        "try_acquire_async": "not (await aio#.limit(key)).limited",
        "decide_async": "not (await aio#.limit(key)).limited",
        "acquire_async": "not (await aio#.limit(key, 1, 60)).limited",
        "async with": "async with aio0: pass",
        "peek": "sync#.peek(key).remaining",
    },
    _is_memory_or_redis,
)


def _create_pyrate_buckets(pyrate, spec):
    """Return (sync bucket, async bucket). They differ only on Redis, which has an async client."""
    rates = [pyrate.Rate(rate.limit, int(rate.per * 1000)) for rate in spec.rates]
    # It has no GCRA on SQLite or PostgreSQL, where PacedLimiter is compared with its fixed window.
    window = (
        pyrate.SlidingWindowLog() if spec.limiter_class is RollingLimiter else pyrate.FixedWindow()
    )
    if spec.store.startswith("redis"):
        clients = [
            pytest.importorskip(module).Redis.from_url(spec.store)
            for module in ("redis", "redis.asyncio")
        ]
        if spec.limiter_class is PacedLimiter:
            stores = [pyrate.RedisStateStore(client, "state") for client in clients]
            return [pyrate.StateBucket(rates, store=store) for store in stores]
        client, async_client = clients
        bucket = pyrate.RedisBucket.init(rates, client, "log", window)
        return bucket, pyrate.RedisBucket(rates, async_client, "log", bucket.script_hash, window)
    if spec.store.startswith("sqlite"):
        path = spec.store.removeprefix("sqlite:///") + uuid.uuid4().hex
        bucket = pyrate.SQLiteBucket.init_from_file(rates, db_path=path, algorithm=window)
    elif spec.store.startswith("postgresql"):
        psycopg_pool = pytest.importorskip("psycopg_pool")
        connection_options = {"options": "-c synchronous_commit=off"}  # as in ttlimit
        pool = psycopg_pool.ConnectionPool(
            spec.store, kwargs=connection_options, min_size=1, open=True
        )
        bucket = pyrate.PostgresBucket(pool, spec.name, rates, window)
    elif spec.limiter_class is PacedLimiter:
        bucket = pyrate.StateBucket(rates)
    else:
        bucket = pyrate.InMemoryBucket(rates, window)
    return bucket, bucket


def _build_pyrate(spec):
    """Use one bucket for all keys, which saves pyrate-limiter the per-key lookup."""
    pyrate = pytest.importorskip("pyrate_limiter")
    limiter, aio = (
        pyrate.Limiter(pyrate.SingleBucketFactory(bucket, schedule_leak=False))
        for bucket in _create_pyrate_buckets(pyrate, spec)
    )
    decorated = limiter.as_decorator()(return_true)
    return LimiterInstance(
        {"limiter": limiter, "aio": aio, "decorated": decorated, "attempts": range(10_000)}
    )


PYRATE = Competitor(
    "pyrate-limiter",
    _build_pyrate,
    {
        "try_acquire": "limiter.try_acquire(key, 1, False)",
        "try_acquire with a cost": "limiter.try_acquire(key, cost, False)",
        # Its non-blocking call also rejects when another thread holds its lock.
        "try_acquire in threads": "limiter.try_acquire(key)",
        # It rejects while another process locks its table; its blocking call would sleep 50 ms.
        "try_acquire in processes": "any(limiter.try_acquire(key, 1, False) for _ in attempts)",
        "decide": "limiter.try_acquire(key, 1, False)",
        "acquire": "limiter.try_acquire(key)",
        "decorator": "decorated()",
        "with": "limiter.try_acquire(key)",
        "with limit(key)": "limiter.try_acquire(key)",
        "throttle": "limiter.try_acquire(key)",
        "try_acquire_async": "await aio.try_acquire_async(key)",
        "decide_async": "await aio.try_acquire_async(key)",
        "acquire_async": "await aio.try_acquire_async(key)",
        "async with": "await aio.try_acquire_async(key)",
    },
)


def _make_rust_competitor(name, module, construct, source_line):
    """Describe an in-memory fixed window without costs, skipped if `module` is not installed."""

    def build(spec):
        (rate,) = spec.rates
        return LimiterInstance({"limiter": construct(pytest.importorskip(module), rate)})

    def supports(spec):
        return spec.limiter_class is TTLLimiter and find_spec(module) is not None

    return Competitor(
        name, build, {"try_acquire": source_line, "try_acquire in threads": source_line}, supports
    )


PYTHON_PEERS = [LIMITS, THROTTLED, PYRATE]
RUST_PEERS = [
    _make_rust_competitor(
        "floodgate-rs",
        "floodgate",
        lambda module, rate: module.FixedMapping(rate.limit, timedelta(seconds=rate.per)),
        "limiter.trigger(key) is None",
    ),
    _make_rust_competitor(
        "rust-py-rate-limit",
        "rust_py_rate_limit",
        lambda module, rate: module.RateLimiter(rate.limit, int(rate.per)),
        "limiter.allow(key)",
    ),
]
