"""One set of rates, bound to a quota."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import cast

from ..algorithms.base import StateType
from ..algorithms.rate_set import RateSet
from ..core.decision import Decision, make_tuple
from ..core.errors import StoreUnavailable
from ..core.period import US_PER_SECOND
from ..core.rate import Period, Rate, RateSpec, get_common_period, parse_rates
from ..core.validation import Key, validate_key, validate_key_and_cost
from ..runtime.clock import read_clock_us
from ..runtime.events import EventFactory
from ..storage.base import FastPath, Result
from ..storage.commands import Acquire, Adjust, Peek, PendingUpdate, get_decision
from .quota import Quota
from .wait_queue import WaitQueueMap

MAX_CACHED_BINDINGS = 4096


class RateBinding:
    __slots__ = (
        "__weakref__",
        "_retained_fast_paths",
        "active_queue_maps",
        "allowing_fast_path",
        "catch_up_rate_set",
        "default_per",
        "fast_path",
        "is_cached",
        "queues",
        "quota",
        "rate_set",
        "rates",
        "waiting_fast_path",
        "waiting_rate_set",
    )

    def __init__(self, quota: Quota, rates: Sequence[Rate], rate_set: RateSet) -> None:
        """The caller must pass it to `quota.add_binding`."""
        self.quota, self.rates, self.rate_set = quota, rates, rate_set
        self.default_per = get_common_period(rates)
        """The period of a number that replaces these rates."""
        self.waiting_rate_set = rate_set.with_margin()
        self.catch_up_rate_set = self.waiting_rate_set.with_catch_up()
        self.queues = WaitQueueMap(quota.wait_queues)
        self.active_queue_maps = quota.wait_queues.active_queue_maps
        self.is_cached = False
        """Whether `with_rate` shares it among all limiters with its rate."""
        self.fast_path: FastPath | None = None
        """For calls that do not wait. None if a call must go through `quota.storage.execute`."""
        self.allowing_fast_path: FastPath | None = None
        """The same, for a caller that repeats a rejected call there, as a ban requires."""
        self.waiting_fast_path: FastPath | None = None

    def _list_rate_sets(self) -> list[RateSet]:
        return [self.rate_set, self.waiting_rate_set, self.catch_up_rate_set]

    def update_fast_paths(self) -> None:
        quota, old_fast_path = self.quota, self.allowing_fast_path
        self._retained_fast_paths = list(
            map(quota.storage.create_fast_path, self._list_rate_sets())
        )
        fast_path, waiting_fast_path, _ = self._retained_fast_paths
        needs_warning = quota.may_be_inherited and not quota.has_warned_of_inheritance
        self.allowing_fast_path = None if quota.on_decision or needs_warning else fast_path
        self.fast_path = None if quota.ban_duration_us else self.allowing_fast_path
        is_wait_checked = quota.on_decision or quota.may_be_inherited
        self.waiting_fast_path = None if is_wait_checked else waiting_fast_path
        if old_fast_path:
            old_fast_path.invalidate()

    def has_queue(self, key: Key) -> bool:
        """Return whether a call waits for `key`, under these rates or others of the quota."""
        validate_key(key)
        return key in self.queues or any(key in each for each in list(self.active_queue_maps))

    def build_acquire(self, key: Key, cost: int) -> Acquire:
        """Validate a call that does not wait, and return its command."""
        cost = validate_key_and_cost(key, cost)
        if self.quota.may_be_inherited:
            self.quota.check_inheritance(False)
        return make_tuple(Acquire, (self.rate_set, (cost,), None, 0, False))

    def get_cached_binding(self, rate: RateSpec) -> RateBinding:
        """Return the quota's shared binding for `rate`."""
        quota = self.quota
        if quota.binding_cache is None:
            # Typed, because True equals 1 and (5, 2) equals Rate(5, 2), but neither is a rate.
            create = partial(_create_cached_binding, quota)
            quota.binding_cache = lru_cache(MAX_CACHED_BINDINGS, typed=True)(create)
        if type(rate) is str:
            return quota.binding_cache(self.default_per, None, rate)  # type: ignore[return-value]
        items = rate if isinstance(rate, list) or type(rate) is tuple else [rate]
        try:
            shape = items is rate, *[getattr(item, "fraction", None) for item in items]
            return cast(RateBinding, quota.binding_cache(self.default_per, shape, *items))
        except TypeError:
            parse_rates(rate)  # raises a clearer error for an unhashable value
            raise

    def create_successor(self, rate: RateSpec) -> RateBinding:
        """Return a binding for `rate` that has taken over this one's usage and waiters."""
        quota, rates = self.quota, parse_rates(rate, default_per=self.default_per)
        rate_set = quota.create_rate_set(rates)
        rate_set = rate_set.with_predecessor(self.rate_set, read_clock_us(quota.clock))
        successor = RateBinding(quota, rates, rate_set)
        redirects = {}
        if not self.is_cached:  # otherwise other limiters keep using this binding
            successor.queues = self.queues
            redirects = dict(zip(self._list_rate_sets(), successor._list_rate_sets()))
        quota.storage.migrate(self.rate_set, rate_set, redirects)
        return successor


def create_binding(quota: Quota, rates: Sequence[Rate]) -> RateBinding:
    binding = RateBinding(quota, rates, quota.create_rate_set(rates))
    quota.add_binding(binding)
    return binding


def _create_cached_binding(
    quota: Quota, default_per: Period | None, shape: tuple[object, ...] | None, *items: RateSpec
) -> RateBinding:
    """`shape` says whether `items` were a list, and distinguishes Rate(2.5) from Rate(1, 0.4)."""
    spec = cast(RateSpec, list(items)) if shape and shape[0] else items[0]
    binding = create_binding(quota, parse_rates(spec, default_per=default_per))
    binding.is_cached = True
    return binding


class BindingOwner:
    """The base of `Limiter`. Permits and waiters refer to it, and so see a new rate at once."""

    _binding: RateBinding
    _permit_class: type

    def _consume_unless_queued(
        self, key: Key, cost: int, result_type: type[Result]
    ) -> Result | None:
        """Use the fast path for a call that can wait. Return None if it must wait instead."""
        binding = self._binding
        fast_path = binding.waiting_fast_path
        if fast_path is None or (binding.active_queue_maps and binding.has_queue(key)):
            return None
        return fast_path.consume(key, cost, result_type)

    def _try_fast_path(self) -> bool | None:
        """`_consume_unless_queued` for one permit with no key."""
        binding = self._binding
        fast_path = binding.waiting_fast_path
        if fast_path is None or (binding.active_queue_maps and binding.has_queue(None)):
            return None
        return fast_path.consume(None, 1, bool)


async def ban_if_limited(
    event_factory: EventFactory, limiter: BindingOwner, key: Key, cost: int
) -> Decision | None:
    """For a rejected call: start a ban if the key's usage is a cause. Return a ban's decision."""
    quota, rate_set = limiter._binding.quota, limiter._binding.rate_set
    if not quota.ban_duration_us:
        return None
    try:
        result = await quota.storage.execute(event_factory, key, Peek(rate_set, cost))
    except StoreUnavailable:
        return None
    decision = result.get_decision()
    ban = await quota.apply_ban(event_factory, key, decision)
    return ban if ban is not decision or ban.reason == "pause" else None


def build_adjustments(limiter: BindingOwner, key: Key, command: Adjust) -> list[PendingUpdate]:
    """Return `command`, and the same for any periods that `rate` has gained since the charge.

    Updates are applied last first, so the old periods, from which usage migrates, come first.
    """
    reservation, binding = command.reservation, limiter._binding
    old, new = reservation.rate_set, binding.rate_set
    update: PendingUpdate = reservation.storage, key, command
    if not new.migration_targets or new.state_ids <= old.state_ids:
        return [update]
    algorithms = [each for each in new.algorithms if each.state_id not in old.state_ids]
    # A migrated log entry keeps the margin that it was charged with.
    source = old.get_migration_source(new)
    margin_us = source.margin_us if source.state_type is StateType.LOG else 0
    migrated = reservation._replace(
        rate_set=RateSet(algorithms),
        timestamp_us=reservation.timestamp_us + margin_us,
        states=[None] * len(algorithms),
    )
    # The charge has migrated only if it had not expired when `rate` was set.
    change_age_us = read_clock_us(binding.quota.clock) - new.retired_periods[-1].retired_at_us
    lifetime_us = get_decision(reservation).reset_after * US_PER_SECOND - margin_us
    refund_ttl_us = min(command.refund_ttl_us, round(lifetime_us) + change_age_us)
    migrated_command = command._replace(reservation=migrated, refund_ttl_us=refund_ttl_us)
    return [(reservation.storage, key, migrated_command), update]
