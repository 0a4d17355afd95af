"""A fast, exact rate limiter: `TTLLimiter(100).try_acquire()`."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import testing
from .core.decision import Decision, Event, RateLimitExceeded, Usage
from .core.errors import StoreUnavailable
from .core.rate import Rate
from .limiter.concurrency import ConcurrencyLimiter
from .limiter.limiter import Limiter
from .limiter.limiters import CounterLimiter, PacedLimiter, RollingLimiter
from .limiter.permit import Permit, all_of
from .runtime.manual_clock import ManualClock

if TYPE_CHECKING:
    from .guava.atomic_counter import AtomicCounter
    from .guava.loading_cache import LoadingCache
    from .guava.ttl_limiter import TTLLimiter
    from .storage.redis import RedisStore as RedisStore
else:
    _LAZY_MODULES = {  # each imports another package
        "AtomicCounter": ".guava.atomic_counter",
        "LoadingCache": ".guava.loading_cache",
        "TTLLimiter": ".guava.ttl_limiter",
        "RedisStore": ".storage.redis",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'ttlimit' has no attribute {name!r}")
        return globals().setdefault(
            name, getattr(import_module(_LAZY_MODULES[name], __name__), name)
        )

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Without RedisStore, so that `import *` works without the redis extra.
__all__ = [
    "AtomicCounter",
    "ConcurrencyLimiter",
    "CounterLimiter",
    "Decision",
    "Event",
    "Limiter",
    "LoadingCache",
    "ManualClock",
    "PacedLimiter",
    "Permit",
    "Rate",
    "RateLimitExceeded",
    "RollingLimiter",
    "StoreUnavailable",
    "TTLLimiter",
    "Usage",
    "all_of",
    "testing",
]
