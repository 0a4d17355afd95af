"""The actions on stored quotas that need no limit: `list`, `reset` and `pause`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from heapq import nlargest

from ..core.rate import parse_rates
from ..core.retry_after import compute_delay_us
from .arguments import LIMITER_CLASS_NAMES, Arguments
from .exit_codes import ExitCode, exit_with_error
from .limiters import create_record_limiter
from .listing import (
    find_active_quotas,
    find_quotas,
    format_json,
    format_text,
    list_key_variants,
    print_lines,
)


def run_list_command(args: Arguments) -> None:
    summaries = find_active_quotas(args, match_all_keys=True)
    if args.top is not None:
        summaries = nlargest(args.top, summaries, key=lambda summary: summary.used or 0)
    print_lines(map(format_json if args.json else format_text, summaries))


def run_reset_command(args: Arguments) -> None:
    if args.rate is not None:
        parse_rates(args.rate)  # unused, but a stray argument must not be accepted as a rate
    if args.name is None and not args.all_names:
        print_lines(f"would remove {format_text(summary)}" for summary in find_active_quotas(args))
        exit_with_error(
            ExitCode.USAGE,
            "nothing was removed: pass --name to reset --key in one quota, or --all-names for all",
        )
    get_limiter, has_removed_quota = lru_cache(create_record_limiter), False
    for summary in find_quotas(args, match_all_keys=bool(args.all_keys)):
        if record_id := summary.record_id:
            get_limiter(record_id.kind, record_id.name, args.store).reset(record_id.key)
            if summary.is_active:
                print_lines([f"removed {format_text(summary)}"])  # now: the next reset may fail
                has_removed_quota = True
    if not has_removed_quota:
        hint = "; --all-keys covers the name's keys" if not (args.key or args.all_keys) else ""
        print_lines([f"nothing to remove: no such quota is in use (see ttlimit list{hint})"])


def run_pause_command(args: Arguments) -> None:
    """Without `--algorithm`, pause under every algorithm, since an idle quota has no record.

    Pause the variants of `--key` that have a record, or all of them if none has.
    """
    duration = timedelta(microseconds=compute_delay_us(args.duration))
    if not duration:
        print_lines([f"nothing to pause: {args.duration!r} is zero or in the past"])
        return
    records = {each.record_id: each for each in find_active_quotas(args) if each.record_id}
    algorithms = [args.algorithm] if args.algorithm else list(LIMITER_CLASS_NAMES)
    for key in dict.fromkeys(each.key for each in records) or list_key_variants(args.key):
        for algorithm in algorithms:
            with _suppress_warnings():  # each limiter would log a long pause
                create_record_limiter(algorithm, args.name, args.store).pause(duration, key)
        summaries = {each.kind: summary for each, summary in records.items() if each.key == key}
        # A pause never shortens an earlier one.
        earlier_seconds = min(
            (summaries[each].paused_for or 0) if each in summaries else 0 for each in algorithms
        )
        seconds = max(duration.total_seconds(), earlier_seconds)
        key_text = "without a key, not its keys," if key is None else f"key {key!r}"
        used_algorithms = ", ".join(each for each in summaries if summaries[each].used != 0)
        usage_text = f"in use: {used_algorithms}" if used_algorithms else "not in use now"
        scope = args.algorithm or "every algorithm"
        print_lines(
            [f"paused {args.name!r} {key_text} for {seconds:.1f} s under {scope} ({usage_text})"]
        )


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    import logging

    logger = logging.getLogger("ttlimit")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
