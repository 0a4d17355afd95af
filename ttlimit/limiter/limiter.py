"""The methods that all limiter classes share.

Each uses its binding's fast path if it has one, and otherwise sends a command to the storage.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Self

from ..algorithms.rate_set import AlgorithmFactory
from ..core.decision import Decision, Usage
from ..core.errors import StoreUnavailable, format_value, log_warning
from ..core.period import US_PER_SECOND, Duration, parse_timeout_us
from ..core.rate import PeriodSpec, Rate, RateSpec, get_common_period, parse_rates
from ..core.retry_after import RetryAfterValue, compute_delay_us
from ..core.validation import Key, validate_key, validate_key_and_cost, validate_priority
from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, require_asyncio, run_sync
from ..storage.commands import Pause, Peek, ReadUsage, Reservation, Reset, get_decision
from ..storage.memory.storage import MemoryStorage
from .binding import BindingOwner, RateBinding, create_binding
from .decorators import Decorated, F, reject_missing_parentheses
from .permit import CostSource, KeySource, Permit
from .quota import WARNING_THRESHOLD_US, Options, Quota, StorageFactory
from .throttle import SizedThrottledIterator, T, ThrottledIterator
from .waiter import PermitRequest, Waiter

Timeout = Duration | None
IMMUTABLE_OPTIONS = {"burst", "lease_timeout", "margin", "per", *Options.__annotations__}
RESET = Reset()
ZERO = 0  # `priority is ZERO` is the cheapest check, and distinguishes 0 from False
set_attribute = object.__setattr__


class Limiter(BindingOwner):
    """The base class of all limiters, and the type to annotate any of them with."""

    _permit_class: type[Permit] = Permit
    _supports_from_exit = False

    def __init__(
        self,
        kind: str,
        create_algorithm: AlgorithmFactory,
        rate: RateSpec,
        per: PeriodSpec | None,
        options: Options,
        create_memory_storage: StorageFactory = MemoryStorage,
    ) -> None:
        for unknown in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} has no option {unknown}=")
        rates, calls = parse_rates(rate, per), options.get("calls")
        try:
            call_rates = [] if calls is None else parse_rates(calls, None, get_common_period(rates))
        except (TypeError, ValueError) as error:
            raise type(error)(f"in calls={format_value(calls)}: {error}") from None
        quota = Quota(kind, create_algorithm, create_memory_storage, call_rates, options)
        self._set_binding(create_binding(quota, rates))

    def _set_binding(self, binding: RateBinding) -> None:
        set_attribute(self, "_binding", binding)

    if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute name

        def __setattr__(self, name: str, value: object) -> None:
            """Assigning an option would create an attribute that nothing reads."""
            if name in IMMUTABLE_OPTIONS or (name == "limit" and not callable(value)):
                raise AttributeError(f"{name} cannot change: set rate, or create a new limiter")
            set_attribute(self, name, value)

    def __repr__(self) -> str:
        quota = self._binding.quota
        calls = f", calls={'; '.join(map(str, quota.call_rates))}" if quota.call_rates else ""
        store = f", {quota.name!r} on {quota.backend}" if quota.backend else ""
        return f"<{type(self).__name__} {self.rate}{calls}{store}>"

    def __getstate__(self) -> tuple[Quota, Sequence[Rate]]:
        return self._binding.quota, self._binding.rates

    def __setstate__(self, state: tuple[Quota, Sequence[Rate]]) -> None:
        self._set_binding(create_binding(*state))

    @property
    def rate(self) -> str:
        """The rates, as text. Setting it takes effect at once, and keeps the usage."""
        return "; ".join(map(str, self._binding.rates))

    @rate.setter
    def rate(self, rate: RateSpec) -> None:
        old = self._binding
        self._set_binding(new := old.create_successor(rate))
        new.quota.add_binding(new)
        if old.fast_path:
            old.fast_path.invalidate()
        new.quota.wait_queues.on_rate_change(old.queues, new.queues is not old.queues)

    def with_rate(self, rate: RateSpec) -> Self:
        """Return a limiter with the same options and usage, and another rate."""
        limiter = object.__new__(type(self))
        limiter._set_binding(self._binding.get_cached_binding(rate))
        return limiter

    def try_acquire(self, key: Key = None, cost: int = 1) -> bool:
        """Take `cost` permits if they are available now. Never waits."""
        fast_path = self._binding.fast_path
        if fast_path is not None:
            return fast_path.consume(key, cost, bool) is not None
        fast_path = self._binding.allowing_fast_path
        if fast_path is not None and fast_path.consume(key, cost, bool):
            return True
        return run_sync(self._decide(ThreadEvent, key, cost)).allowed

    def decide(self, key: Key = None, cost: int = 1) -> Decision:
        """Like `try_acquire`, but return a `Decision`."""
        fast_path = self._binding.fast_path
        if fast_path is None:
            fast_path = self._binding.allowing_fast_path
            decision = None if fast_path is None else fast_path.consume(key, cost, Decision)
            return run_sync(self._decide(ThreadEvent, key, cost)) if decision is None else decision
        while (decision := fast_path.consume(key, cost, Decision)) is None:
            decision = fast_path.peek(key, cost)
            if not decision.allowed:  # otherwise capacity was freed between the two calls
                break
        return decision

    def peek(self, key: Key = None, cost: int = 1) -> Decision:
        """Return whether that call would be allowed, and what remains now. Charges nothing."""
        fast_path = self._binding.allowing_fast_path
        if fast_path is not None:
            return fast_path.peek(key, cost)
        return run_sync(self._peek(ThreadEvent, key, cost))

    def get_usage(self, key: Key = None) -> list[Usage]:
        """Return the key's usage of each rate, and then of each `calls` rate. Charges nothing."""
        return run_sync(self._read_usage(ThreadEvent, key))

    def acquire(
        self, key: Key = None, cost: int = 1, *, timeout: Timeout = None, priority: int = 0
    ) -> Decision:
        """Wait for `cost` permits, in order of `priority` and then of arrival.

        Raises `RateLimitExceeded` as soon as the wait is known to exceed `timeout`.
        """
        timeout_us = None if timeout is None else parse_timeout_us(timeout)
        priority = priority if priority is ZERO else validate_priority(priority)
        decision = self._consume_unless_queued(key, cost, Decision)
        if decision is None:
            return get_decision(
                run_sync(self._reserve(ThreadEvent, key, cost, timeout_us, priority))
            )
        return decision

    def pause(self, seconds: RetryAfterValue, key: Key = None) -> None:
        """Reject the key for that long, or until that time. Never shortens a pause."""
        run_sync(self._pause(ThreadEvent, key, compute_delay_us(seconds)))

    def reset(self, key: Key = None) -> None:
        """Clear the key's usage and pause."""
        fast_path, quota = self._binding.fast_path, self._binding.quota
        if fast_path is None or quota.reset_log is not None:
            return run_sync(self._reset(ThreadEvent, key))
        fast_path.reset(key)
        if quota.wait_queues.active_queue_maps:
            quota.wait_queues.on_update(key, RESET)

    async def try_acquire_async(self, key: Key = None, cost: int = 1) -> bool:
        if self._binding.allowing_fast_path is not None:
            return self.try_acquire(key, cost)
        return (await self._decide(TaskEvent, key, cost)).allowed

    async def decide_async(self, key: Key = None, cost: int = 1) -> Decision:
        if self._binding.allowing_fast_path is not None:
            return self.decide(key, cost)
        return await self._decide(TaskEvent, key, cost)

    async def peek_async(self, key: Key = None, cost: int = 1) -> Decision:
        if self._binding.allowing_fast_path is not None:
            return self.peek(key, cost)
        return await self._peek(TaskEvent, key, cost)

    async def get_usage_async(self, key: Key = None) -> list[Usage]:
        return await self._read_usage(TaskEvent, key)

    async def acquire_async(
        self, key: Key = None, cost: int = 1, *, timeout: Timeout = None, priority: int = 0
    ) -> Decision:
        require_asyncio()
        timeout_us = None if timeout is None else parse_timeout_us(timeout)
        priority = priority if priority is ZERO else validate_priority(priority)
        decision = self._consume_unless_queued(key, cost, Decision)
        if decision is None:
            return get_decision(await self._reserve(TaskEvent, key, cost, timeout_us, priority))
        return decision

    async def pause_async(self, seconds: RetryAfterValue, key: Key = None) -> None:
        await self._pause(TaskEvent, key, compute_delay_us(seconds))

    async def reset_async(self, key: Key = None) -> None:
        await self._reset(TaskEvent, key)

    def limit(
        self,
        key: KeySource = None,
        cost: CostSource = 1,
        *,
        timeout: Timeout = None,
        priority: int = 0,
        from_exit: bool = False,
    ) -> Permit:
        """Return a decorator, or one `with` or `async with` block, that waits as `acquire` does.

        On a decorator, `key` and `cost` may be functions of the call's arguments. With
        `from_exit`, the permit counts for a period from the end of the block.
        """
        if key is not None and type(key) is not str:
            reject_missing_parentheses(key)
        if from_exit and not self._supports_from_exit:
            raise ValueError(f"from_exit=True needs a RollingLimiter, not a {type(self).__name__}")
        timeout_us = None if timeout is None else parse_timeout_us(timeout)
        priority = priority if priority is ZERO else validate_priority(priority)
        return self._permit_class(self, key, cost, timeout_us, priority, from_exit)  # type: ignore[arg-type]

    def throttle(
        self,
        iterable: Iterable[T] | AsyncIterable[T],
        key: KeySource = None,
        cost: CostSource = 1,
        *,
        priority: int = 0,
    ) -> ThrottledIterator[T]:
        """Yield the items at the allowed rate, to `for` or `async for`.

        `key` and `cost` may be functions of the item.
        """
        iterator_class = (
            SizedThrottledIterator if isinstance(iterable, Sized) else ThrottledIterator
        )
        return iterator_class(self, iterable, key, cost, validate_priority(priority))

    def __call__(self, function: Decorated[F]) -> F:
        return self.limit()(function)

    def __enter__(self) -> None:
        if not self._try_fast_path():
            run_sync(self._reserve(ThreadEvent, None, 1, None))

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        pass

    async def __aenter__(self) -> None:
        require_asyncio()
        if not self._try_fast_path():
            await self._reserve(TaskEvent, None, 1, None)

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        pass

    async def _decide(self, event_factory: EventFactory, key: Key, cost: int) -> Decision:
        binding = self._binding
        quota, command = binding.quota, binding.build_acquire(key, cost)
        try:
            result = await quota.storage.execute(event_factory, key, command)
        except StoreUnavailable:
            quota.emit_store_error(key, cost, binding.rate_set)
            raise
        if (decision := result.decision) is None:
            decision = get_decision(result.reservations[0])
        elif quota.ban_duration_us:
            decision = await quota.apply_ban(event_factory, key, decision)
        if quota.on_decision:
            quota.emit_event(key, cost, decision)
        return decision

    async def _peek(self, event_factory: EventFactory, key: Key, cost: int) -> Decision:
        binding = self._binding
        command = Peek(binding.rate_set, validate_key_and_cost(key, cost))
        return (await binding.quota.storage.execute(event_factory, key, command)).get_decision()

    async def _read_usage(self, event_factory: EventFactory, key: Key) -> list[Usage]:
        validate_key(key)
        binding = self._binding
        result = await binding.quota.storage.execute(
            event_factory, key, ReadUsage(binding.rate_set)
        )
        rates = [*binding.rates, *binding.quota.call_rates]
        indexes = {id(rate): index for index, rate in enumerate(rates)}  # equal rates may recur
        return sorted(result.usages, key=lambda usage: indexes[id(usage.rate)])

    async def _reserve(
        self,
        event_factory: EventFactory,
        key: Key,
        cost: int,
        timeout_us: int | None,
        priority: int = 0,
    ) -> Reservation:
        waiter = Waiter(event_factory, [PermitRequest(self, key, cost, timeout_us)], priority)
        [reservation] = await waiter.wait()
        return reservation

    async def _pause(self, event_factory: EventFactory, key: Key, duration_us: int) -> None:
        validate_key(key)
        quota = self._binding.quota
        await quota.storage.execute(event_factory, key, Pause(duration_us))
        if duration_us > WARNING_THRESHOLD_US and quota.is_new_long_pause(key, duration_us):
            limiter = f"name={format_value(quota.name)}" if quota.name else f"rate={self.rate!r}"
            scope = "" if key is None else " for one key"  # a key may identify a person
            seconds = duration_us / US_PER_SECOND
            log_warning("the limiter with %s is paused%s for %.0f s", limiter, scope, seconds)

    async def _reset(self, event_factory: EventFactory, key: Key) -> None:
        validate_key(key)
        quota = self._binding.quota
        if quota.reset_log is not None:
            quota.append_reset(key)
        await quota.storage.execute(event_factory, key, RESET)


def get_quota(limiter: Limiter) -> Quota:
    """For front ends, which need its identity and its clock."""
    return limiter._binding.quota
