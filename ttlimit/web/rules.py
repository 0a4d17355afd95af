"""`Rule`: one entry in a middleware's list of limits."""

from collections.abc import Sequence
from typing import Unpack

from ..core.errors import format_value
from .policy import Policy, PolicyOptions, RateSource
from .routing import RoutePattern


class Rule:
    """A limit on the requests that match `pattern` (one or several), with a quota for each `key`.

    `rate`, `key` and `cost` may be functions of the `Request`; a rate of None exempts the request,
    and a key of None means `client_ip`. `limiter` is a limiter class, or a `functools.partial` of
    one with its options. A `default` rule applies only to requests that match no other rule.
    """

    def __init__(
        self,
        pattern: str | Sequence[str],
        rate: RateSource,
        *,
        default: bool = False,
        **options: Unpack[PolicyOptions],
    ) -> None:
        self._repr = f"Rule({pattern!r}, {getattr(rate, '__name__', None) or repr(rate)})"
        texts = pattern if isinstance(pattern, list | tuple) else [pattern]
        self.patterns = [RoutePattern(text) for text in texts]  # type: ignore[arg-type]
        try:
            if not self.patterns:
                raise ValueError(f"pattern must contain at least one path, got {pattern!r}")
            if not isinstance(default, bool):
                raise ValueError(f"default must be True or False, got {format_value(default)}")
            if default and rate is None:
                raise ValueError("default=True requires a rate, got rate=None")
            self.policy, self.default = Policy(rate, **options), default
        except (TypeError, ValueError) as error:
            raise type(error)(f"in {self}: {error}") from None
        methods = ",".join(sorted(self.policy.methods or "*"))
        paths = ",".join("/" + "/".join(parsed.segments) for parsed in self.patterns)
        self.name = self.policy.build_quota_name(f"{methods} {paths}")

    def __repr__(self) -> str:
        return self._repr
