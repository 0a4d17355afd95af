"""The validated options of one rule or guard."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypedDict, cast
from uuid import UUID

from .. import ConcurrencyLimiter, CounterLimiter, Limiter
from ..core.errors import format_value, log_error
from ..core.period import Duration
from ..core.rate import RateSpec, parse_rates
from ..core.validation import MAX_LIMIT, is_async_function, validate_integer, validate_sync_callable
from .keys import header, is_builtin_key_function
from .request import HTTP_TOKEN_PATTERN

WebKey = str | int | UUID | None
RateSource = RateSpec | Callable[..., RateSpec | Awaitable[RateSpec | None] | None] | None
KeyCallback = Callable[..., WebKey | Awaitable[WebKey]]
CostCallback = Callable[..., int | Awaitable[int]]
RequestCallback = Callable[..., object]
"""A rate, key or cost function."""

SHARED_OPTIONS = ("store", "clock", "on_store_error", "on_decision")
StatusPredicate = Callable[[int], object]


class PolicyOptions(TypedDict, total=False):
    key: KeyCallback | None
    cost: CostCallback | int
    methods: Iterable[str] | str | None
    limiter: Callable[..., Limiter]
    name: str | None
    count_if: StatusPredicate | None
    reset_if: StatusPredicate | None
    ban_duration: Duration | str | None
    dry_run: bool


class Policy:
    def __init__(
        self,
        rate: RateSource,
        *,
        key: KeyCallback | None = None,
        cost: CostCallback | int = 1,
        methods: Iterable[str] | str | None = None,
        limiter: Callable[..., Limiter] = CounterLimiter,
        name: str | None = None,
        count_if: StatusPredicate | None = None,
        reset_if: StatusPredicate | None = None,
        ban_duration: Duration | str | None = None,
        dry_run: bool = False,
    ) -> None:
        if cast(object, key) is header or not (key is None or callable(key)):
            raise TypeError(
                f"key must be a function such as client_ip or header(...), got {format_value(key)}"
            )
        if isinstance(rate, Limiter):
            raise TypeError(
                f"rate must be a rate, got {format_value(rate)}; pass the limiter class as limiter="
            )
        if not isinstance(dry_run, bool):
            raise TypeError(f"dry_run must be True or False, got {format_value(dry_run)}")
        if not (name is None or (isinstance(name, str) and name)):
            raise ValueError(f"name must be a non-empty str, got {format_value(name)}")
        self.holds_slots = isinstance(_create_sample_limiter(limiter, rate), ConcurrencyLimiter)
        for option, predicate in ("count_if", count_if), ("reset_if", reset_if):
            if predicate is not None:
                validate_sync_callable(predicate, option)
                if self.holds_slots:
                    raise ValueError(f"{option} needs a rate, but limiter is a ConcurrencyLimiter")
        if ban_duration is not None:
            limiter(1, store="memory://", ban_duration=ban_duration)  # validates it
            if not dry_run:  # a stored ban would reject the client once the limit is enforced
                limiter = partial(limiter, ban_duration=ban_duration)
        self.rate, self.key, self.limiter_factory, self.name = rate, key, limiter, name
        self.cost = cost if callable(cost) else validate_integer(cost, "cost")
        self.methods = None if methods is None else _parse_methods(methods)
        self.count_if, self.reset_if, self.dry_run = count_if, reset_if, dry_run
        self.depends_on_status = bool(count_if or reset_if)
        self.has_builtin_key = is_builtin_key_function(key)
        self.callbacks: list[RequestCallback] = [
            option for option in (rate, key, cost) if callable(option)
        ]
        self.async_callbacks = list(filter(is_async_function, self.callbacks))
        if rate is None and (
            key or self.depends_on_status or ban_duration or dry_run or name or self.cost != 1
        ):
            raise ValueError(
                "rate=None disables the limit, so key, cost, name, count_if, reset_if, "
                "ban_duration and dry_run must be omitted"
            )

    def reject_async_callbacks(self, owner_description: str) -> None:
        for callback in self.async_callbacks:
            raise TypeError(
                f"{owner_description} cannot await {_get_function_name(callback)}; "
                "use a synchronous function"
            )

    def applies_to(self, method: str) -> bool:
        return not self.methods or method in self.methods

    def counts_status(self, status: int) -> bool:
        """Return True if a response with `status` counts against the limit."""
        return _test_status(self.count_if, "count_if", status, True)

    def resets_on_status(self, status: int) -> bool:
        return _test_status(self.reset_if, "reset_if", status, False)

    def counts_denied_request(self, status: int) -> bool:
        """Return True if it applies to a request that an API framework denied with `status`.

        Limits by address or header, and limits on failures, must count wrong credentials. The
        callbacks of any other policy may require an authenticated user.
        """
        if self.count_if:
            return self.counts_status(status)
        return self.has_builtin_key and self.callbacks == [self.key]

    def build_quota_name(self, route: str) -> str:
        """Return `name`, or a default that is identical across workers and restarts."""
        key_name = _get_function_name(self.key) if self.key else ""
        flags = ["count_if"] * bool(self.count_if) + ["dry_run"] * self.dry_run
        flags += ["concurrency"] * self.holds_slots
        return self.name or " ".join(filter(None, [route, key_name, *flags]))


def _test_status(
    predicate: StatusPredicate | None, option: str, status: int, default: bool
) -> bool:
    try:
        return default if predicate is None else bool(predicate(status))
    except Exception:
        log_error("%s raised for status=%s; the request remains counted", option, status)
        return default


def _get_function_name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _create_sample_limiter(factory: Callable[..., object], rate: RateSource) -> Limiter:
    """It validates `factory` and a fixed `rate`."""
    for option in factory.keywords if isinstance(factory, partial) else ():
        if option == "name" or option in SHARED_OPTIONS:
            owner = "the Rule or guard(...)" if option == "name" else "the middleware or Guard"
            raise TypeError(f"limiter must not set {option}=; pass that option to {owner}")
    sample_rate = MAX_LIMIT if rate is None or callable(rate) else rate
    parse_rates(sample_rate)
    if callable(factory) and not isinstance(factory, Limiter):
        limiter = factory(sample_rate, store="memory://")
        if isinstance(limiter, Limiter):
            return limiter
    raise TypeError(f"limiter must be a class such as RollingLimiter, got {format_value(factory)}")


def _parse_methods(methods: Iterable[str] | str) -> frozenset[str]:
    if not isinstance(methods, Iterable):
        raise TypeError(f"methods must be a list or a str, got {format_value(methods)}")
    names = methods.replace(",", " ").split() if isinstance(methods, str) else list(methods)
    if not names or not all(
        isinstance(name, str) and re.fullmatch(HTTP_TOKEN_PATTERN, name.strip()) and "*" not in name
        for name in names
    ):
        raise ValueError(
            "methods must be HTTP methods such as ['GET', 'POST'], or None for all, "
            f"got {format_value(methods)}"
        )
    parsed = frozenset(name.strip().upper() for name in names)
    return parsed | {"GET", "HEAD"} if parsed & {"GET", "HEAD"} else parsed
