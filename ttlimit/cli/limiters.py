"""Creates the limiters that the command's options describe."""

from collections.abc import Callable

import ttlimit

from .. import Limiter
from ..core.rate import has_byte_unit, parse_rates
from .arguments import CONCURRENCY_KIND, LIMITER_CLASS_NAMES, Arguments


def _get_limiter_class(algorithm: str) -> Callable[..., Limiter]:
    """Look the class up by name, because importing `TTLLimiter` loads cachetools."""
    limiter_class: Callable[..., Limiter] = getattr(ttlimit, LIMITER_CLASS_NAMES[algorithm])
    return limiter_class


def create_rate_limiter(args: Arguments, **options: float | str) -> Limiter:
    """`--margin` and `--burst` override the same names in `options`."""
    algorithm = args.algorithm or ("paced" if has_byte_unit(args.rate) else "rolling")
    if args.margin is not None and algorithm not in ("rolling", "paced"):
        raise ValueError(f"--margin requires --algorithm rolling or paced, got {algorithm}")
    for option, value in [("margin", args.margin), ("burst", args.burst)]:
        if value is not None:
            if all(rate.calendar for rate in parse_rates(args.rate)):
                raise ValueError(f"--{option} has no effect on the calendar rate {args.rate!r}")
            options[option] = value
    return _get_limiter_class(algorithm)(args.rate, store=args.store, name=args.name, **options)


def create_concurrency_limiter(args: Arguments) -> Limiter:
    options = {} if args.lease_timeout is None else {"lease_timeout": args.lease_timeout}
    limiter_class = _get_limiter_class(CONCURRENCY_KIND)
    return limiter_class(args.concurrency, store=args.store, name=args.name, **options)


def create_record_limiter(algorithm: str, name: str, store: str | None) -> Limiter:
    """Return a limiter for `reset` and `pause`, which apply to a record whatever its limit."""
    return _get_limiter_class(algorithm)(1, store=store, name=name)
