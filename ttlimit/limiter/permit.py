"""Permits: the owners of reservations, which settle them when their block ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Self, cast

from ..algorithms.rate_set import RateSet
from ..core.decision import Decision
from ..core.errors import StoreUnavailable, TransientStoreError, format_value
from ..core.period import Duration, parse_timeout_us
from ..core.validation import MAX_LIMIT, Key, validate_integer, validate_priority
from ..runtime.events import (
    EventFactory,
    TaskEvent,
    ThreadEvent,
    is_loop_running,
    require_asyncio,
    run_sync,
)
from ..storage.commands import (
    Adjust,
    AdjustMode,
    Peek,
    PendingUpdate,
    Reservation,
    ReservationFields,
    Reset,
    apply_updates,
    get_decision,
    submit_updates,
)
from .binding import BindingOwner, ban_if_limited, build_adjustments
from .composite import CompositeWaiter
from .decorators import Decorated, F, decorate
from .quota import ResetLog
from .waiter import PermitRequest, Waiter

KeySource = Key | Callable[..., Key]
CostSource = int | Callable[..., int]

FINALIZER_TIMEOUT_SECONDS = 0.25


def end_block(updates: list[PendingUpdate], error_type: object) -> None:
    """The garbage collector may close a generator in the very thread that must send `updates`."""
    timeout_seconds = FINALIZER_TIMEOUT_SECONDS if error_type is GeneratorExit else inf
    try:
        run_sync(apply_updates(ThreadEvent, updates, timeout_seconds))
    except TransientStoreError:  # the timeout passed, and the updates are still sent
        pass


async def end_async_block(updates: list[PendingUpdate]) -> None:
    """A coroutine that is garbage collected may have no event loop."""
    if is_loop_running():
        await apply_updates(TaskEvent, updates)
    else:
        submit_updates(updates)


class _Releasable:
    """Ends a `with` or `async with` block by applying the updates that `release` returns."""

    __slots__ = ()

    def release(self) -> list[PendingUpdate]:
        raise NotImplementedError  # not an ABC, whose `isinstance` checks are slow

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if updates := self.release():
            end_block(updates, error_type)

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        if updates := self.release():
            await end_async_block(updates)


class Permit(_Releasable):
    """A decorator, or one `with` or `async with` block.

    Inside the block, set `cost` to the call's actual cost. It is settled when the block ends.
    """

    __slots__ = (
        "_actual_cost",
        "_is_used",
        "_reservation",
        "_reset_log",
        "estimated_cost",
        "from_exit",
        "key",
        "limiter",
        "priority",
        "timeout_us",
    )

    holds_slots = False
    _reservation: ReservationFields

    def __init__(
        self,
        limiter: BindingOwner,
        key: Key,
        cost: int,
        timeout_us: int | None,
        priority: int,
        from_exit: bool,
    ) -> None:
        """On a decorator, `key` and `cost` may be functions of the call's arguments."""
        self.limiter, self.key, self.timeout_us = limiter, key, timeout_us
        self.priority, self.from_exit = priority, from_exit
        self.estimated_cost = self._actual_cost = cost
        self._is_used = False
        self._reset_log: ResetLog | None = None
        """While the reservation is held, the quota's resets since it was made; otherwise None."""

    @property
    def cost(self) -> int:
        """Less than the estimate is refunded. More is charged, even beyond the limit."""
        return self._actual_cost

    @cost.setter
    def cost(self, cost: int) -> None:
        if self.holds_slots:
            raise TypeError("a slot's cost cannot be settled: pass it as limit(cost=...)")
        if self._reset_log is None:
            raise RuntimeError(
                "set permit.cost inside the with block, or before a guard's response ends: "
                "it is settled then"
            )
        self._actual_cost = validate_integer(cost, "permit.cost", 0, MAX_LIMIT)

    @property
    def decision(self) -> Decision:
        """The decision that allowed this block."""
        try:
            return get_decision(self._reservation)
        except AttributeError:
            raise RuntimeError("permit.decision is not set until the with block starts") from None

    @property
    def is_held(self) -> bool:
        return self._reset_log is not None

    @property
    def rate_set(self) -> RateSet:
        """The rates by which it is evaluated if it waits."""
        return self.limiter._binding.waiting_rate_set

    def copy(self) -> Self:
        """Return an unacquired permit for the same call."""
        return self.create_permit((), {})

    def __call__(self, function: Decorated[F]) -> F:
        return decorate(function, [self], CompositePermit)

    def __bool__(self) -> bool:
        if not self._is_used:
            raise TypeError(
                "limit(...) takes no permit until it is used as a with block or a decorator: "
                "to test for one, call try_acquire(...)"
            )
        return True

    def __enter__(self) -> Self:
        if not self.try_acquire_fast():
            run_sync(self.wait(ThreadEvent))
        return self

    async def __aenter__(self) -> Self:
        require_asyncio()
        if not self.try_acquire_fast():
            await self.wait(TaskEvent)
        return self

    def create_permit(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Self:
        """Return a permit for one call of a function that this one decorates."""
        key, cost = cast(KeySource, self.key), cast(CostSource, self.estimated_cost)
        key = key(*args, **kwargs) if callable(key) else key
        cost = cost(*args, **kwargs) if callable(cost) else cost
        return type(self)(self.limiter, key, cost, self.timeout_us, self.priority, self.from_exit)

    def try_acquire_fast(self, can_wait: bool = True, may_charge: bool = True) -> bool:
        """Mark the permit as used, and return whether the fast path has reserved it.

        A call that can wait is charged with the margin, and does not overtake queued calls.
        """
        if self._is_used:
            raise RuntimeError(
                "a Permit serves one with block, and was already entered: "
                "call limiter.limit(...) for each"
            )
        self._is_used, binding = True, self.limiter._binding
        fast_path = binding.waiting_fast_path if can_wait else binding.allowing_fast_path
        if fast_path is None or not may_charge:
            return False
        if can_wait and binding.active_queue_maps and binding.has_queue(self.key):
            return False
        reservation = fast_path.consume(self.key, self.estimated_cost, tuple)
        if reservation is None:
            return False
        self._reservation, reset_log = reservation, binding.quota.reset_log
        self._reset_log = binding.quota.start_reset_log() if reset_log is None else reset_log
        return True

    async def wait(self, event_factory: EventFactory) -> None:
        request = PermitRequest(self.limiter, self.key, self.estimated_cost, self.timeout_us)
        self.set_reservation(*await Waiter(event_factory, [request], self.priority).wait())

    def set_reservation(self, reservation: Reservation) -> None:
        self._reservation, self._is_used = reservation, True
        self._reset_log = self.limiter._binding.quota.start_reset_log()

    def release(self) -> list[PendingUpdate]:
        """End the block, and return the updates that settle it."""
        reset_log, self._reset_log = self._reset_log, None
        is_cost_unchanged = self._actual_cost == self.estimated_cost
        if reset_log is None or (is_cost_unchanged and not self.from_exit):
            return []
        was_reset = reset_log and self._was_reset(reset_log)
        if is_cost_unchanged and not was_reset:
            storage, rate_set, timestamp_us, _, _, _, _ = self._reservation
            if storage.get_age_us(timestamp_us) <= rate_set.min_margin_us:
                return []  # rescheduling would not change its expiry
        mode = AdjustMode.RESCHEDULE if self.from_exit else AdjustMode.SETTLE
        command = Adjust(
            Reservation._make(self._reservation),
            mode,
            int(self._actual_cost),
            0 if was_reset else inf,
        )
        return build_adjustments(self.limiter, self.key, command)

    def cancel(self) -> list[PendingUpdate]:
        """End the block, and return the updates that undo its charge."""
        reset_log, self._reset_log = self._reset_log, None
        if reset_log is None or self._was_reset(reset_log):
            return []
        command = Adjust(Reservation._make(self._reservation), AdjustMode.CANCEL)
        return build_adjustments(self.limiter, self.key, command)

    def reset_key(self) -> list[PendingUpdate]:
        """End the block, and return the updates that clear its key's usage."""
        quota, self._reset_log = self.limiter._binding.quota, None
        quota.append_reset(self.key)
        return [(quota.storage, self.key, Reset(ends_block=True))]

    def _was_reset(self, node: ResetLog) -> bool:
        while node:
            key, node = cast(tuple[Key, ResetLog], node)
            if key == self.key:
                return True
        return False


class CompositePermit(_Releasable):
    """A decorator, or one `with` or `async with` block that yields a `Permit` for each limiter."""

    __slots__ = ("_priority", "_timeout_us", "permits", "rejection")

    def __init__(
        self, permits: Sequence[Permit], timeout_us: int | None = None, priority: int = 0
    ) -> None:
        self.permits, self._timeout_us, self._priority = permits, timeout_us, priority
        self.rejection: Decision | None = None
        """Set by `try_acquire`."""

    def __bool__(self) -> bool:
        raise TypeError(
            "all_of(...) takes no permit until it is entered: write `with all_of(...):`"
        )

    def __call__(self, function: Decorated[F]) -> F:
        templates = [
            type(each)(
                each.limiter,
                each.key,
                each.estimated_cost,
                self._get_timeout_us(each),
                self._get_priority(),
                each.from_exit,
            )
            for each in self.permits
        ]
        return decorate(function, templates, CompositePermit)

    def __enter__(self) -> tuple[Permit, ...]:
        if not self._try_acquire_fast():
            run_sync(self.wait(ThreadEvent))
        return tuple(self.permits)

    async def __aenter__(self) -> tuple[Permit, ...]:
        require_asyncio()
        if not self._try_acquire_fast():
            await self.wait(TaskEvent)
        return tuple(self.permits)

    async def acquire(self, event_factory: EventFactory) -> None:
        if not self._try_acquire_fast():
            await self.wait(event_factory)

    def release(self) -> list[PendingUpdate]:
        updates = []
        for permit in self.permits:
            updates += permit.release()
        return updates

    def cancel(self) -> list[PendingUpdate]:
        return [update for permit in self.permits for update in permit.cancel()]

    def _get_timeout_us(self, permit: Permit) -> int | None:
        timeouts_us = [each for each in (permit.timeout_us, self._timeout_us) if each is not None]
        return min(timeouts_us, default=None)

    def _get_priority(self) -> int:
        """Return the highest of those that are set, since a call has one in all its queues."""
        priorities = [self._priority, *[permit.priority for permit in self.permits]]
        return max(filter(None, priorities), default=0)

    def _try_acquire_fast(self) -> bool:
        """The first charge is its own check. A rollback is needed only after a race."""
        permits, is_allowed = self.permits, True
        for permit in permits[1:]:
            binding = permit.limiter._binding
            fast_path = binding.waiting_fast_path
            if (
                fast_path is None
                or (binding.active_queue_maps and binding.has_queue(permit.key))
                or not fast_path.consume(permit.key, permit.estimated_cost, None)
            ):
                is_allowed = False
        entered_count = 0
        try:
            for permit in permits:
                is_allowed = permit.try_acquire_fast(True, is_allowed)
                entered_count += 1
        finally:
            if not is_allowed or entered_count < len(permits):
                submit_updates(CompositePermit(permits[:entered_count]).cancel())
        return is_allowed

    async def wait(
        self,
        event_factory: EventFactory,
        are_silent: Sequence[bool] = (),
        refunds: list[PendingUpdate] | None = None,
    ) -> None:
        """Acquire through the wait queues. See `PermitRequest.is_silent` and `Waiter.wait`."""
        requests = [
            PermitRequest(each.limiter, each.key, each.estimated_cost, self._get_timeout_us(each))
            for each in self.permits
        ]
        for request, is_silent in zip(requests, are_silent):
            request.is_silent = is_silent
        waiter_class = CompositeWaiter if len(requests) > 1 else Waiter
        waiter = waiter_class(event_factory, requests, self._get_priority())
        for permit, reservation in zip(self.permits, await waiter.wait(refunds)):
            permit.set_reservation(reservation)

    async def try_acquire(self, event_factory: EventFactory) -> Permit | None:
        """Reserve every permit without waiting; or none, and return the one that was rejected.

        Permits with a key are charged first. If a race passes the check, then the permit that is
        rolled back is one that fewer other callers need.
        """
        charge_order = sorted(self.permits, key=lambda permit: permit.key is None)
        steps = [(each, True) for each in self.permits if each is not charge_order[0]]
        try:
            for permit, is_check in [*steps, *[(each, False) for each in charge_order]]:
                binding, key = permit.limiter._binding, permit.key
                acquire = binding.build_acquire(key, permit.estimated_cost)
                command = Peek(acquire.rate_set, *acquire.costs) if is_check else acquire
                result = await binding.quota.storage.execute(event_factory, key, command)
                if result.reservations:
                    permit.set_reservation(*result.reservations)
                elif not (decision := result.get_decision()).allowed:
                    await apply_updates(event_factory, self.cancel())
                    return await self._report_rejection(event_factory, permit, decision)
        except BaseException as error:
            submit_updates(self.cancel())
            if isinstance(error, StoreUnavailable):
                binding.quota.emit_store_error(key, permit.estimated_cost, binding.rate_set)
            raise
        for permit in self.permits:
            if (quota := permit.limiter._binding.quota).on_decision:
                quota.emit_event(permit.key, permit.estimated_cost, permit.decision)
        return None

    async def _report_rejection(
        self, event_factory: EventFactory, rejected: Permit, decision: Decision
    ) -> Permit:
        """Every limiter that rejects the call starts its ban. Report the longest delay."""
        quota = rejected.limiter._binding.quota
        decision = await quota.apply_ban(event_factory, rejected.key, decision)
        for other in [each for each in self.permits if each is not rejected]:
            ban = await ban_if_limited(
                event_factory, other.limiter, other.key, other.estimated_cost
            )
            if ban is not None and ban.retry_after > decision.retry_after:
                rejected, decision = other, ban
        self.rejection = decision
        rejected.limiter._binding.quota.emit_event(rejected.key, rejected.estimated_cost, decision)
        return rejected


def all_of(
    *limits: BindingOwner | Permit, timeout: Duration | None = None, priority: int = 0
) -> CompositePermit:
    """Wait until every limiter allows the call, and charge them all at that time."""
    permits = []
    for limit in limits:
        if isinstance(limit, Permit):
            permits.append(limit)
        elif isinstance(limit, BindingOwner):
            permits.append(limit._permit_class(limit, None, 1, None, 0, False))
        else:
            raise TypeError(
                "all_of takes limiters and limiter.limit(...) objects as separate arguments, "
                f"not {format_value(limit)}"
            )
    if not permits:
        raise TypeError("all_of needs at least one limiter")
    timeout_us = None if timeout is None else parse_timeout_us(timeout)
    return CompositePermit(permits, timeout_us, validate_priority(priority))
