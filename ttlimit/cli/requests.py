"""What one call needs from its rate limiter and its concurrency limiter."""

from collections.abc import Iterable
from typing import NamedTuple

from .. import Decision, Limiter
from .arguments import Arguments
from .limiters import create_concurrency_limiter, create_rate_limiter


class Request(NamedTuple):
    limiter: Limiter
    key: str | None
    cost: int

    def peek(self) -> Decision:
        return self.limiter.peek(self.key, self.cost)


def create_requests(args: Arguments, **rate_options: float) -> list[Request]:
    """Return the request for RATE, if any, and then the one for `--concurrency`, if any."""
    requests = []
    if args.rate is not None:
        requests.append(Request(create_rate_limiter(args, **rate_options), args.key, args.cost))
    if args.concurrency is not None:
        slot_count = args.cost if args.rate is None else 1
        requests.append(Request(create_concurrency_limiter(args), args.key, slot_count))
    return requests


def select_longest_wait(decisions: Iterable[Decision]) -> Decision:
    """Return the first decision if all allow the call."""
    return max(decisions, key=lambda decision: decision.retry_after)
