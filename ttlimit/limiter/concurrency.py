"""`ConcurrencyLimiter`: at most N calls at once for each key."""

from __future__ import annotations

from functools import partial
from sys import _getframe
from typing import NoReturn, Unpack, cast

from ..algorithms.slots import LeaseSet
from ..core.errors import format_value
from ..core.period import US_PER_SECOND, Duration, parse_duration_option_us
from ..core.rate import NO_PERIOD, Rate, RateSpec, parse_rates
from ..core.validation import Key
from ..runtime import fork
from ..runtime.events import TaskEvent, ThreadEvent, require_asyncio, run_sync
from ..storage.commands import Adjust, AdjustMode, PendingUpdate, Reservation, ReservationFields
from ..storage.memory.slot_storage import SlotStorage
from .binding import RateBinding
from .limiter import Limiter, set_attribute
from .permit import Permit, end_async_block, end_block
from .quota import CommonOptions, Options

MIN_LEASE_TIMEOUT_US = US_PER_SECOND // 10


class SlotPermit(Permit):
    """Holds `cost` slots until its block ends."""

    __slots__ = ()
    holds_slots = True

    def release(self) -> list[PendingUpdate]:
        reset_log, self._reset_log = self._reset_log, None
        if reset_log is None:
            return []
        return _release_slots(self.key, self._reservation)

    cancel = release


def _release_slots(key: Key, reservation: ReservationFields) -> list[PendingUpdate]:
    """Release them now if they are in memory. Otherwise return the update that does."""
    storage = reservation[0]
    if type(storage) is not SlotStorage:
        return [(storage, key, Adjust(Reservation._make(reservation), AdjustMode.CANCEL))]
    storage.release(key, reservation)
    return []


class _BlockReservations(dict[int, ReservationFields]):
    """The reservations of the running `with limiter:` blocks, by the id of each one's frame.

    A block whose frame has none, as under `ExitStack`, releases the oldest. So one from before a
    reset never frees a later block's slot.
    """

    def __init__(self) -> None:
        super().__init__()
        fork.register_after_fork(self._discard_all)

    def _discard_all(self) -> None:
        self.clear()

    def pop_oldest(self) -> ReservationFields | None:
        """Return None if the block was entered before a fork."""
        while keys := list(self):
            if reservation := self.pop(keys[0], None):
                return reservation
        return None


class ConcurrencyLimiter(Limiter):
    """At most `limit` calls at once. A call holds its slot until its block or function ends.

    On a shared store, a killed holder's slot is free within `lease_timeout`.
    """

    _permit_class = SlotPermit
    _block_reservations: _BlockReservations

    def __init__(
        self,
        limit: RateSpec,
        *,
        lease_timeout: Duration | str = 30,
        **options: Unpack[CommonOptions],
    ) -> None:
        for unknown in options.keys() - CommonOptions.__annotations__.keys():
            raise TypeError(f"ConcurrencyLimiter has no option {unknown}=")
        lease_timeout_us = parse_duration_option_us(lease_timeout, "lease_timeout")
        if lease_timeout_us < MIN_LEASE_TIMEOUT_US:
            raise ValueError(
                f"lease_timeout must be 0.1 s or more, not {format_value(lease_timeout)}"
            )
        create_algorithm = partial(_create_lease_set, lease_timeout_us)
        rates = parse_rates(limit, default_per=NO_PERIOD)
        super().__init__(
            "concurrency", create_algorithm, rates, None, cast(Options, options), SlotStorage
        )

    def _set_binding(self, binding: RateBinding) -> None:
        set_attribute(self, "_binding", binding)
        if not hasattr(self, "_block_reservations"):
            set_attribute(self, "_block_reservations", _BlockReservations())

    def __enter__(self) -> None:
        reservation = self._consume_unless_queued(None, 1, tuple)
        reservation = reservation or run_sync(self._reserve(ThreadEvent, None, 1, None))
        if self._block_reservations.setdefault(id(_getframe(1)), reservation) is not reservation:
            self._block_reservations[id(reservation)] = reservation  # a nested block

    async def __aenter__(self) -> None:
        require_asyncio()
        reservation = self._consume_unless_queued(None, 1, tuple)
        reservation = reservation or await self._reserve(TaskEvent, None, 1, None)
        if self._block_reservations.setdefault(id(_getframe(1)), reservation) is not reservation:
            self._block_reservations[id(reservation)] = reservation

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        blocks = self._block_reservations
        reservation = blocks.pop(id(_getframe(1)), None) or blocks.pop_oldest()
        if reservation and type(storage := reservation[0]) is SlotStorage:  # saves one call
            storage.release(None, reservation)
        elif reservation:
            end_block(_release_slots(None, reservation), error_type)

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        blocks = self._block_reservations
        reservation = blocks.pop(id(_getframe(1)), None) or blocks.pop_oldest()
        if reservation and (updates := _release_slots(None, reservation)):
            await end_async_block(updates)

    def _reject_call(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a ConcurrencyLimiter's slot must be released, which try_acquire, decide, acquire and "
            "throttle cannot do: write `with limiter.limit():`, or limit(timeout=0) to raise "
            "RateLimitExceeded instead of waiting"
        )

    try_acquire = decide = acquire = throttle = _reject_call
    try_acquire_async = decide_async = acquire_async = _reject_call


def _create_lease_set(
    lease_timeout_us: int, rate: Rate, counts_calls: bool, shortest_us: int
) -> LeaseSet:
    return LeaseSet(rate, lease_timeout_us)
