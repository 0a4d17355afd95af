"""The base of the ASGI and WSGI middleware: it finds the rules that apply to a request."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar, Unpack

from ..core.errors import format_value
from .bound_policy import BoundPolicy
from .enforcer import EnforcerOptions, EnforcerOwner
from .policy import RequestCallback
from .request import Request
from .routing import RouteMatch, RoutePattern, RouteTrie, list_path_variants
from .rules import Rule

App = TypeVar("App")
ROUTE_CACHE_SIZE = 4096
MAX_CACHED_PATH_LENGTH = 200


class RouteEntry(NamedTuple):
    rule_index: int
    rule: Rule
    pattern: RoutePattern
    bound_policy: BoundPolicy | None


class MatchedPolicies(dict[BoundPolicy, RouteMatch]):
    """The policies that apply to one method and path, in rule order."""

    __slots__ = ()

    def invoke_callback(
        self, callback: RequestCallback, request: Request, bound_policy: BoundPolicy
    ) -> object:
        request.route_match = self[bound_policy]
        return callback(request)


class BaseMiddleware(EnforcerOwner, Generic[App]):
    """Applies `rules` to the requests of `app`."""

    def __init__(
        self, app: App, *, rules: Iterable[Rule], **options: Unpack[EnforcerOptions]
    ) -> None:
        self.app, self._enforcer = app, self._create_enforcer(options)
        self._trie: RouteTrie[RouteEntry] = RouteTrie()
        self._find_cached_policies = lru_cache(ROUTE_CACHE_SIZE)(self._find_policies)
        rules_by_name: dict[str, Rule] = {}
        for rule_index, rule in enumerate(rules):
            if not isinstance(rule, Rule):
                raise TypeError(
                    f"rules must be like [Rule('/path', '3/s')], got the item {format_value(rule)}"
                )
            self._validate_rule(rule)
            bound_policy = None
            if rule.policy.rate is not None:
                if rule.name in rules_by_name:
                    raise ValueError(
                        f"{rules_by_name[rule.name]} and {rule} are both named {rule.name!r}; set "
                        "name= on one, or merge their rates ('3/s; 100/min') or paths into one rule"
                    )
                rules_by_name[rule.name] = rule
                log_label = ",".join(pattern.text for pattern in rule.patterns)
                bound_policy = self._enforcer.bind_policy(rule.policy, rule.name, log_label)
            for pattern in rule.patterns if self._enforcer.enabled else ():
                self._trie.add_pattern(pattern, RouteEntry(rule_index, rule, pattern, bound_policy))

    def _validate_rule(self, rule: Rule) -> None:
        """Raise if this server interface does not support `rule`."""

    def _match_request(
        self, method: str, path: str, alternate_paths: tuple[str, ...]
    ) -> MatchedPolicies:
        """Match `path` and `alternate_paths`, which are shorter forms that the app may route by."""
        if len(method) + len(path) > MAX_CACHED_PATH_LENGTH:
            return self._find_policies(method, path, alternate_paths)
        return self._find_cached_policies(method, path, alternate_paths)

    def _find_policies(
        self, method: str, path: str, alternate_paths: tuple[str, ...]
    ) -> MatchedPolicies:
        matches = [
            (entry, variant)
            for candidate in (path, *alternate_paths)
            for variant in list_path_variants(candidate)
            for entry in self._find_entries(method, variant)
        ]
        policies = MatchedPolicies()
        for entry, variant in sorted(matches, key=lambda match: match[0].rule_index):
            if entry.bound_policy:
                policies.setdefault(entry.bound_policy, RouteMatch(entry.pattern, variant))
        return policies

    def _find_entries(self, method: str, path: str) -> list[RouteEntry]:
        entries, overrides_default = [], False
        for entry in self._trie.match_path(path):
            policy = entry.rule.policy
            if policy.applies_to(method):
                entries.append(entry)
                # A dry run must not change what is enforced, so it does not override a default.
                overrides_default |= not (entry.rule.default or policy.dry_run)
        if overrides_default:
            return [entry for entry in entries if not entry.rule.default]
        return entries
