"""The framework-independent part of guards: limits declared on a handler, with per-route quotas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, update_wrapper
from types import FunctionType
from typing import Any, Unpack
from weakref import WeakKeyDictionary

from .. import CounterLimiter, Limiter, Permit
from ..core.errors import format_value
from ..core.rate import RateSpec
from ..runtime.events import EventFactory
from ..storage.commands import apply_updates
from .bound_policy import BoundPolicy
from .enforcer import CallbackInvoker, Enforcer, EnforcerOptions, EnforcerOwner
from .key_normalizing_limiter import accept_web_keys
from .keys import AnyRequest
from .permits import RequestPermits
from .policy import Policy, PolicyOptions, RateSource
from .responses import RejectionResponse

ViewFunction = Callable[..., Any]
REQUEST_STATE_KEY = "ttlimit.request_state"


class GuardRule:
    """The result of one `guard(...)` call. It may be applied to any number of routes."""

    def __init__(self, guard: BaseGuard, policy: Policy) -> None:
        self.guard, self.policy, self.get_enforcer = guard, policy, guard._get_enforcer
        self.base_name = policy.build_quota_name("")


class BaseGuard(EnforcerOwner):
    def __init__(self, **options: Unpack[EnforcerOptions]) -> None:
        self._policies_by_name: dict[str, Policy] = {}
        self._configure(options)

    def _configure(self, options: EnforcerOptions) -> None:
        self._enforcer = self._create_enforcer(options)

    def _get_enforcer(self) -> Enforcer:
        return self._enforcer

    def get_limiter(self, name: str, rate: RateSpec) -> Limiter:
        """Return a limiter on the counts of the guards with `name`, to read, reset or pause them.

        Its methods take a key as the key function returns it.
        """
        if name not in self._policies_by_name:
            raise ValueError(
                f"no guard has name={format_value(name)}; the names are "
                f"{sorted(self._policies_by_name)}"
            )
        policy = self._policies_by_name[name]
        return accept_web_keys(self._get_enforcer().create_limiter(policy, name, rate))

    def get_permit(self, request: AnyRequest, name: str | None = None) -> Permit:
        """Return the request's permit, whose `cost` is settled when the response ends.

        Of several guards on the route, it is the one with `name`, or else the one with a `cost`.
        """
        raw = getattr(request, "META", None) or getattr(request, "environ", None) or request.scope
        state: RequestState = raw.get(REQUEST_STATE_KEY) or RequestState()
        rules = [
            rule for rule in state.rules if rule.guard is self and name in (None, rule.policy.name)
        ]
        if not rules:
            suffix = "" if name is None else f" with name={format_value(name)}"
            raise RuntimeError(f"no guard of this Guard{suffix} has run for the request")
        ranks = [
            _rank_for_settlement(rule.policy, getattr(request, "method", "GET")) for rule in rules
        ]
        if ranks.count(max(ranks)) > 1:
            raise RuntimeError(
                "the request has several guards whose cost could be settled: give one a name=, "
                "and pass that to get_permit"
            )
        return state.get_permit(rules[ranks.index(max(ranks))])

    def _create_rule(self, rate: RateSource, options: PolicyOptions) -> GuardRule:
        try:
            if rate is None:
                raise ValueError("rate must be a rate or a function that returns one, got None")
            policy = Policy(rate, **options)
            first = (
                self._policies_by_name.setdefault(policy.name, policy) if policy.name else policy
            )
            if _describe_factory(first) != _describe_factory(policy):
                raise ValueError(
                    f"guards with name={policy.name!r} must use the same limiter= and ban_duration="
                )
        except (TypeError, ValueError) as error:
            rate_text = getattr(rate, "__name__", None) or repr(rate)
            raise type(error)(f"in guard({rate_text}): {error}") from None
        return GuardRule(self, policy)


def _describe_factory(policy: Policy) -> object:
    factory = policy.limiter_factory  # partials compare by identity
    return (
        (factory.func, factory.args, factory.keywords) if isinstance(factory, partial) else factory
    )


def _rank_for_settlement(policy: Policy, method: str) -> tuple[bool, ...]:
    return not policy.holds_slots, policy.cost != 1, policy.applies_to(method), not policy.dry_run


@cache
def _get_unlimited_limiter() -> Limiter:
    return CounterLimiter(1, store="memory://")


class RequestState:
    """The rules and permits of one request, whose guards may run one at a time.

    It is stored under `REQUEST_STATE_KEY` in the ASGI scope or WSGI environ.
    """

    __slots__ = ("_exempt_permits", "has_response", "permits", "rules")

    def __init__(self) -> None:
        self.rules: dict[GuardRule, int] = {}
        """With the number of rules of the same `base_name` that were registered before each."""
        self.permits, self.has_response = RequestPermits(), False
        self._exempt_permits: dict[GuardRule, Permit] = {}

    def register_rule(self, rule: GuardRule) -> int:
        duplicate_index = 0
        for earlier_rule in self.rules:
            duplicate_index += earlier_rule.base_name == rule.base_name
        return self.rules.setdefault(rule, duplicate_index)

    def select_rules(self, rules: list[GuardRule], denied_status: int | None) -> list[GuardRule]:
        """`denied_status` is the error status if an API framework has denied the request."""
        for rule in rules:  # quota names must not depend on which rules are skipped
            self.register_rule(rule)
        if denied_status is None:
            return rules
        return [rule for rule in rules if rule.policy.counts_denied_request(denied_status)]

    def get_permit(self, rule: GuardRule) -> Permit:
        """If `rule` has exempted the request, return a permit whose cost is never settled."""
        for bound_policy, permit in self.permits:
            if bound_policy.policy is rule.policy:
                return permit
        if rule not in self._exempt_permits:
            self._exempt_permits[rule] = _get_unlimited_limiter().limit(cost=0).__enter__()
        return self._exempt_permits[rule]

    async def enforce_rules(
        self,
        event_factory: EventFactory,
        rules: Sequence[GuardRule],
        route: str,
        request: AnyRequest,
        invoke_callback: CallbackInvoker,
    ) -> RejectionResponse | None:
        """On a rejection or an exception, also refund the permits of the request's other guards."""
        method = getattr(request, "method", "GET")  # a WebSocket has no method
        policies_by_enforcer: dict[Enforcer, list[BoundPolicy]] = {}
        for rule in rules:
            duplicate_index, enforcer = self.register_rule(rule), rule.get_enforcer()
            is_charged = (
                any(each.policy is rule.policy for each, _ in self.permits)
                if self.permits
                else False
            )
            if enforcer.enabled and rule.policy.applies_to(method) and not is_charged:
                bound_policy = enforcer.bind_to_route(rule.policy, route, duplicate_index)
                policies_by_enforcer.setdefault(enforcer, []).append(bound_policy)
        is_admitted = False
        try:
            for enforcer, bound_policies in policies_by_enforcer.items():
                if rejection := await enforcer.enforce_limits(
                    event_factory, bound_policies, request, invoke_callback, self.permits
                ):
                    return rejection
            is_admitted = True
            return None
        finally:
            if not is_admitted:
                await apply_updates(event_factory, self.permits.cancel_all())


_guard_wrappers: WeakKeyDictionary[ViewFunction, tuple[ViewFunction, list[GuardRule]]] = (
    WeakKeyDictionary()
)
"""The wrapped view and the rules of each wrapper that `wrap_view` has returned."""


def wrap_view(
    view: ViewFunction,
    rule: GuardRule,
    create_wrapper: Callable[[ViewFunction, list[GuardRule]], ViewFunction],
) -> ViewFunction:
    """Apply `rule` to `view`. Adjacent guards merge into one wrapper, which acquires atomically."""
    inner_view, rules = view, [rule]
    if isinstance(view, FunctionType) and view in _guard_wrappers:  # others may be unhashable
        inner_view, inner_rules = _guard_wrappers[view]
        rules += inner_rules
    # Copy attributes from `view`, not `inner_view`: a decorator between two guards, such as DRF's
    # `permission_classes`, may have set them on the wrapper that this one replaces.
    wrapper = update_wrapper(create_wrapper(inner_view, rules), view)
    _guard_wrappers[wrapper] = inner_view, rules
    return wrapper
