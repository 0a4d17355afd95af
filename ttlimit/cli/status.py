"""The `status` action: whether a call would be allowed, why not, and the usage of each limit."""

import json
import math
from collections.abc import Iterator

from .. import Decision, Usage
from .arguments import CONCURRENCY_KIND, RATE_ALGORITHMS, Arguments
from .listing import find_single_quota, print_lines
from .requests import create_requests, select_longest_wait


def run_status_command(args: Arguments) -> None:
    record_id = find_single_quota(args, RATE_ALGORITHMS) if args.rate is not None else None
    if record_id:
        args.algorithm, args.key = record_id.kind, record_id.key
    elif args.concurrency is not None:
        record_id = find_single_quota(args, [CONCURRENCY_KIND])
        args.key = record_id.key if record_id else args.key
    requests = create_requests(args)
    decisions = [request.peek() for request in requests]
    usages = [request.limiter.get_usage(request.key) for request in requests]
    if args.json:
        all_usages = [usage for limiter_usages in usages for usage in limiter_usages]
        print_lines([_format_json(select_longest_wait(decisions), all_usages)])
        return
    if args.rate is not None:
        print_lines(_format_rate_lines(decisions[0], usages[0]))
    if args.concurrency is not None:
        held_text = f"{usages[-1][0].used} of {args.concurrency} slots held"
        print_lines([f"{held_text}; {_format_next_call(decisions[-1])}"])


def _format_rate_lines(decision: Decision, usages: list[Usage]) -> Iterator[str]:
    max_reset_after = max(decision.reset_after, *(usage.reset_after for usage in usages))
    yield (
        f"{decision.remaining} of {decision.limit} left; {_format_next_call(decision)}; "
        f"all free in {max_reset_after:.1f} s"
    )
    if len(usages) > 1:
        for rate, used, remaining, reset_after in usages:
            yield f"  {rate}: {used} used, {remaining} left, free in {reset_after:.1f} s"


def _format_next_call(decision: Decision) -> str:
    if decision.allowed:
        return "next call now"
    if decision.retry_after == math.inf:
        delay_text = "never"
    elif decision.reason == "concurrency":
        delay_text = "when a slot is released"
    else:
        delay_text = f"in {decision.retry_after:.1f} s"
    rate_text = f" {decision.rate}" if decision.reason == "rate" else ""
    return f"next call {delay_text} (reason: {decision.reason}{rate_text})"


def _format_json(decision: Decision, usages: list[Usage]) -> str:
    return json.dumps(
        decision._asdict()
        | {
            "retry_after": None if decision.retry_after == math.inf else decision.retry_after,
            "rate": str(decision.rate),
            "usage": [usage._asdict() | {"rate": str(usage.rate)} for usage in usages],
        }
    )
