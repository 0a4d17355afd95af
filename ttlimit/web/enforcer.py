"""The admission logic that the middleware and the guards of every framework share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, cast, get_args

from .. import CounterLimiter, Decision, Limiter, Permit, StoreUnavailable
from ..core.errors import format_value
from ..core.rate import RateSpec
from ..core.validation import validate_integer, validate_sync_callable
from ..limiter.permit import CompositePermit
from ..limiter.quota import OnDecision, OnStoreError, StoreSpec
from ..runtime.clock import Clock
from ..runtime.events import EventFactory, ThreadEvent
from .bound_policy import BoundPolicy
from .keys import AnyRequest, client_ip, normalize_key
from .permits import PolicyPermit, RequestPermits
from .policy import Policy, RequestCallback
from .responses import (
    QuotaStatus,
    RejectionResponse,
    ResponseTuple,
    build_default_response,
    build_ietf_headers,
    build_rejection_response,
    build_retry_headers,
    build_unavailable_response,
    response_headers,
)

HeaderStyle = Literal["x-ratelimit", "ietf"]
CallbackInvoker = Callable[[RequestCallback, AnyRequest, BoundPolicy], Any]
"""Calls a policy's callback for a request. The result is unvalidated, and may be awaitable."""


class EnforcerOptions(TypedDict, total=False):
    store: StoreSpec
    on_store_error: OnStoreError
    on_refused: Callable[[AnyRequest, Decision], ResponseTuple]
    on_decision: OnDecision | None
    clock: Clock | None
    enabled: bool
    header_style: HeaderStyle


class Rejection(NamedTuple):
    permit: Permit
    decision: Decision


class EnforcerOwner:
    if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute name

        def __setattr__(self, name: str, value: object) -> None:
            """Assigning an option would create an attribute that nothing reads."""
            if name in EnforcerOptions.__annotations__:
                raise AttributeError(f"{name} cannot change: pass it to {type(self).__name__}(...)")
            super().__setattr__(name, value)

    def _create_enforcer(self, options: Mapping[str, Any]) -> Enforcer:
        owner_name = type(self).__name__
        for unknown in options.keys() - EnforcerOptions.__annotations__.keys():
            raise TypeError(f"{owner_name} has no option {unknown}=")
        if options.get("store") is None:
            raise TypeError(
                f"{owner_name} needs a store= that all workers share, such as "
                "'redis://localhost' or 'sqlite:///limits.db', got None"
            )
        return Enforcer(**options)


class Enforcer:
    """`store` has no default, because per-process counts would multiply each limit silently."""

    def __init__(
        self,
        *,
        store: StoreSpec,
        on_store_error: OnStoreError = "raise",
        on_refused: Callable[[AnyRequest, Decision], ResponseTuple] = build_default_response,
        on_decision: OnDecision | None = None,
        clock: Clock | None = None,
        enabled: bool = True,
        header_style: HeaderStyle = "x-ratelimit",
    ) -> None:
        style = f"{header_style}".strip().lower()
        if style not in get_args(HeaderStyle):
            raise ValueError(
                f"header_style must be 'x-ratelimit' or 'ietf', got {format_value(header_style)}"
            )
        self._has_ietf_headers = style == "ietf"
        validate_sync_callable(on_refused, "on_refused")
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled must be True or False, got {format_value(enabled)}")
        self.enabled, self.on_refused, self._clock = enabled, on_refused, clock or monotonic
        self._limiter_options: dict[str, Any] = {
            "store": store if enabled else "memory://",
            "clock": clock,
            "on_store_error": on_store_error,
        }
        if on_decision is not None:
            self._limiter_options["on_decision"] = on_decision
        self._limiters_by_name: dict[str, Limiter] = {}
        self._route_policies: dict[tuple[Policy, str, int], BoundPolicy] = {}
        # Validates the options and opens the store before the first request.
        self._probe_limiter = CounterLimiter(1, name="ttlimit", **self._limiter_options)

    def bind_policy(self, policy: Policy, quota_name: str, log_label: str) -> BoundPolicy:
        create_limiter = partial(self.create_limiter, policy, quota_name)
        return BoundPolicy(policy, log_label, create_limiter, self._clock, self._has_ietf_headers)

    def bind_to_route(self, policy: Policy, route: str, duplicate_index: int) -> BoundPolicy:
        """`duplicate_index` is the number of earlier guards on `route` with the same base name."""
        bound_policy = self._route_policies.get(cache_key := (policy, route, duplicate_index))
        if bound_policy is None:
            suffix = f" #{duplicate_index + 1}" if duplicate_index else ""
            quota_name = policy.build_quota_name(f"guard {route}{suffix}")
            bound_policy = self._route_policies.setdefault(
                cache_key, self.bind_policy(policy, quota_name, route)
            )
        return bound_policy

    def create_limiter(self, policy: Policy, quota_name: str, rate: RateSpec) -> Limiter:
        """Return a limiter at `rate` that shares its counts with all others of `quota_name`."""
        if quota_name not in self._limiters_by_name:
            limiter = policy.limiter_factory(rate, name=quota_name, **self._limiter_options)
            self._limiters_by_name.setdefault(quota_name, limiter)
        return self._limiters_by_name[quota_name].with_rate(rate)

    async def enforce_limits(
        self,
        event_factory: EventFactory,
        bound_policies: Iterable[BoundPolicy],
        request: AnyRequest,
        invoke_callback: CallbackInvoker,
        admitted_permits: RequestPermits,
    ) -> RejectionResponse | None:
        """Acquire all permits and append them to `admitted_permits`, or return the rejection.

        Every callback runs before any permit is acquired, so one that raises charges nothing.
        """
        permits: list[PolicyPermit] = []
        for bound_policy in bound_policies:
            policy, limiter = bound_policy.policy, bound_policy.fixed_limiter
            cost = policy.cost
            key: Any = None
            try:
                if limiter is None:
                    assert callable(policy.rate)
                    rate = invoke_callback(policy.rate, request, bound_policy)
                    if type(rate) is not str and isawaitable(rate):
                        rate = await _require_event_loop(event_factory, rate)
                    if rate is None:
                        continue
                    limiter = bound_policy.get_limiter(rate)
                if policy.key is None:
                    pass
                elif policy.has_builtin_key:  # synchronous, and returns a normalized key
                    key = policy.key(request)
                else:
                    key = invoke_callback(policy.key, request, bound_policy)
                    if type(key) not in (str, int) and isawaitable(key):
                        key = await _require_event_loop(event_factory, key)
                    key = client_ip(request) if key is None else normalize_key(key)
                if not isinstance(cost, int):
                    result = invoke_callback(cost, request, bound_policy)
                    if type(result) is not int and isawaitable(result):
                        result = await _require_event_loop(event_factory, result)
                    cost = validate_integer(result, "cost")
            except Exception as error:
                name = f" with name={policy.name!r}" if policy.name else ""
                note = f"in a function of the limit on {bound_policy.log_label}{name}"
                if note not in getattr(error, "__notes__", ()):  # an app may reuse an exception
                    error.add_note(note)
                raise
            if policy.depends_on_status or policy.holds_slots:
                admitted_permits.depends_on_status |= policy.depends_on_status
                admitted_permits.holds_slots |= policy.holds_slots
            permit = limiter.limit(key, cost)
            permits.append((bound_policy, permit))
        is_admitted = len(permits) == 1 and permit.try_acquire_fast(False)
        if not is_admitted and (rejection := await self._acquire(event_factory, permits, request)):
            return rejection
        admitted_permits += permits
        if self._has_ietf_headers:
            statuses = await _read_quota_statuses(event_factory, permits)
            admitted_permits.quota_statuses = [*admitted_permits.quota_statuses, *statuses]
        return None

    async def _acquire(
        self, event_factory: EventFactory, permits: list[PolicyPermit], request: AnyRequest
    ) -> RejectionResponse | None:
        """Acquire the enforced permits together, and then each dry-run permit separately."""
        enforced_permits: list[PolicyPermit] = []
        dry_run_permits: list[PolicyPermit] = []
        for policy_permit in permits:
            bound_policy, _ = policy_permit
            group = dry_run_permits if bound_policy.policy.dry_run else enforced_permits
            group.append(policy_permit)
        failure = await _acquire_all_or_none(event_factory, enforced_permits)
        if isinstance(failure, StoreUnavailable):
            return build_unavailable_response()
        if failure is not None:
            if self._has_ietf_headers:
                statuses = await _read_quota_statuses(event_factory, enforced_permits, failure)
                headers = build_ietf_headers(statuses) | build_retry_headers(failure.decision)
            elif failure.permit.holds_slots:  # a slot has no reset time
                headers = build_retry_headers(failure.decision)
            else:
                headers = response_headers(failure.decision)
            return build_rejection_response(self.on_refused(request, failure.decision), headers)
        for policy_permit in dry_run_permits:
            await _acquire_all_or_none(event_factory, [policy_permit])
        return None


async def _acquire_all_or_none(
    event_factory: EventFactory, permits: Sequence[PolicyPermit]
) -> Rejection | StoreUnavailable | None:
    """Return None on success. Otherwise log and return the rejection or the store error."""
    if not permits:
        return None
    composite = CompositePermit([permit for _, permit in permits])
    try:
        rejected_permit = await composite.try_acquire(event_factory)
    except StoreUnavailable as error:
        bound_policy, _ = permits[0]
        bound_policy.log_store_error(error)
        return error
    for bound_policy, permit in permits:
        if permit is rejected_permit and composite.rejection is not None:
            bound_policy.log_rejection(composite.rejection)
            return Rejection(permit, composite.rejection)
    return None


async def _read_quota_statuses(
    event_factory: EventFactory, permits: Sequence[PolicyPermit], rejection: Rejection | None = None
) -> list[QuotaStatus]:
    """A decision describes one rate, so a limiter with several costs another store call."""
    statuses = []
    for bound_policy, permit in permits:
        if not bound_policy.has_ietf_headers:
            continue
        limiter, usages, name = cast(Limiter, permit.limiter), [], bound_policy.policy.name
        decision = permit.decision if permit.is_held else None
        if rejection and rejection.permit is permit:
            decision = rejection.decision
        has_one_rate = len(permit.rate_set.algorithms) == 1
        if decision is None or not has_one_rate:
            with suppress(StoreUnavailable):  # the request has been decided
                if event_factory is ThreadEvent:
                    usages = limiter.get_usage(permit.key)
                else:
                    usages = await limiter.get_usage_async(permit.key)
        items = {usage.rate: (usage.remaining, usage.reset_after) for usage in usages}
        if decision is not None and decision.rate is not None:
            seconds = decision.reset_after if decision.allowed else decision.retry_after
            items[decision.rate] = decision.remaining, seconds
        for rate, values in items.items():
            label = name if name and has_one_rate else f"{name or ''} {rate}".lstrip()
            statuses.append(QuotaStatus(label, rate, *values, permit.holds_slots))
    return statuses


def _require_event_loop(event_factory: EventFactory, result: Awaitable[Any]) -> Awaitable[Any]:
    """Return a callback's awaitable `result`, or raise if the caller is synchronous."""
    if event_factory is ThreadEvent:
        raise TypeError(
            f"a rate, key or cost function returned {format_value(result)}, which a synchronous "
            "request cannot await; use a synchronous function"
        )
    return result
