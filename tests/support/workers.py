"""An application module with module-level limiters, imported by worker processes."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from ttlimit import RateLimitExceeded, RollingLimiter

LIMITERS = {
    "unnamed": RollingLimiter("3/h"),
    "named": RollingLimiter("3/h", name="api"),
    "separate": RollingLimiter("3/h", store="memory://"),
}


def call_limiter(limiter_id):
    limiter = RollingLimiter("3/h") if limiter_id == "own" else LIMITERS[limiter_id]
    try:
        return limiter.limit(timeout=0)(lambda: "admitted")()
    except RateLimitExceeded:
        return "rejected"
    except RuntimeError as error:
        has_hints = "name=" in str(error) and "memory://" in str(error)
        return "inherited" if has_hints else repr(error)


def collect_outcomes(map):
    """Return the outcomes of two calls on each limiter, and of six on the named one."""
    call_counts = {"unnamed": 2, "named": 6, "separate": 2, "own": 2}
    return {
        limiter_id: sorted(map(call_limiter, [limiter_id] * count))
        for limiter_id, count in call_counts.items()
    }


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": call_limiter("unnamed").encode()})


def print_from_pool(pool_type, method):
    context = multiprocessing.get_context(method)
    with context.Pool(2) if pool_type == "Pool" else ProcessPoolExecutor(2, context) as pool:
        print(collect_outcomes(pool.map))


if __name__ == "__main__":
    print_from_pool(*sys.argv[1:])
