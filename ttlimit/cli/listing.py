"""Finds the stored quotas that match the command's options, and formats them."""

import json
import sys
from collections.abc import Container, Iterable, Iterator

from ..core.validation import Key
from ..storage.factory import open_backend
from ..storage.remote.keys import RecordId
from ..storage.remote.listing import QuotaSummary, iterate_summaries
from ..storage.remote.scan import ScanFilter
from .arguments import CONCURRENCY_KIND, Arguments


def find_quotas(args: Arguments, match_all_keys: bool = False) -> Iterator[QuotaSummary]:
    """Without `--key`, match every key if `match_all_keys`, and otherwise only `key=None`."""
    keys = None if args.key is None and match_all_keys else list_key_variants(args.key)
    backend = open_backend(args.store, "any" if args.name is None else args.name)
    if backend is None and args.action == "pause":
        raise ValueError("pause requires a shared store: no other process reads memory://")
    if backend is not None:
        yield from iterate_summaries(backend, ScanFilter(args.algorithm, args.name, keys))


def find_active_quotas(args: Arguments, match_all_keys: bool = False) -> Iterable[QuotaSummary]:
    return (summary for summary in find_quotas(args, match_all_keys) if summary.is_active)


def list_key_variants(key: Key) -> tuple[Key, ...]:
    """Return `key`, and the keys that `client_ip` and `header` would store for that value."""
    if not key:
        return (key,)
    from ..web.keys import hash_key, normalize_ip_address

    return tuple(dict.fromkeys([key, normalize_ip_address(key) or key, hash_key(key.strip())]))


def find_single_quota(args: Arguments, kinds: Container[str]) -> RecordId | None:
    """Return the one matching quota that has usage, or else the one with the longest pause.

    An exact key takes precedence over its variants.
    """
    summaries = {
        each.record_id: each
        for each in find_active_quotas(args)
        if each.record_id and each.record_id.kind in kinds
    }
    record_ids = [record_id for record_id, summary in summaries.items() if summary.used != 0]
    matches = [record_id for record_id in record_ids if record_id.key == args.key] or record_ids
    if len(matches) > 1:
        labels = ", ".join(map(_format_record_id, matches))
        raise ValueError(f"several quotas match ({labels}): select one with --algorithm or --key")
    if matches:
        return matches[0]
    return max(summaries, key=lambda each: summaries[each].paused_for or 0, default=None)


def _format_record_id(record_id: RecordId) -> str:
    """Use `repr`, which escapes every non-printable character."""
    key_text = "" if record_id.key is None else f" {record_id.key!r}"
    return f"{record_id.name!r} {record_id.kind}{key_text}"


def _format_storage_key(summary: QuotaSummary) -> str:
    return summary.storage_key.decode(errors="backslashreplace")


def format_text(summary: QuotaSummary) -> str:
    label = (
        _format_record_id(summary.record_id)
        if summary.record_id
        else repr(_format_storage_key(summary))
    )
    if summary.problem:
        return f"{label}: {summary.problem}"
    used_text = "some" if summary.used is None else summary.used
    pause_text = f", paused for {summary.paused_for:.1f} s" if summary.paused_for else ""
    if summary.record_id and summary.record_id.kind == CONCURRENCY_KIND:
        return f"{label}: {used_text} {'slot' if summary.used == 1 else 'slots'} held{pause_text}"
    return f"{label}: {used_text} used{pause_text}, free in {summary.reset_after:.1f} s"


def format_json(summary: QuotaSummary) -> str:
    algorithm, name, key = summary.record_id or (None, None, _format_storage_key(summary))
    return json.dumps(
        {
            "name": name,
            "algorithm": algorithm,
            "key": key,
            "used": summary.used,
            "reset_after": summary.reset_after,
            "paused_for": summary.paused_for,
            "problem": summary.problem,
        }
    )


def print_lines(lines: Iterable[str]) -> None:
    """Write `lines` to stdout, escaping the characters that its encoding cannot represent."""
    encoding = sys.stdout.encoding
    for line in lines:
        sys.stdout.write(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
