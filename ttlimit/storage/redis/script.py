"""Encodes a command as a call of the Lua script, and decodes the script's reply."""

import time
from functools import cache
from hashlib import sha1
from math import inf
from pathlib import Path
from struct import Struct, pack, unpack
from struct import error as StructError

from ...algorithms.base import AnyState, StateType
from ...algorithms.rate_set import RateSet
from ...core.decision import Decision, get_limit_reason, make_tuple
from ...runtime.clock import read_clock_us
from ..commands import (
    EMPTY_RESULT,
    Acquire,
    AcquireResult,
    Adjust,
    Dequeue,
    Pause,
    Peek,
    ReadUsage,
    Renew,
    Reservation,
)
from ..remote.backend import CommandResult, PendingCommand, make_corrupt_record_error
from ..remote.codec import CorruptRecordError, encode_state_id
from ..remote.record import Record, apply_record_delay

_PEEK, _ACQUIRE, _ADJUST, _DEQUEUE, _PAUSE, _RESET, _RENEW, _READ = range(8)
_ALGORITHM_FILES = {
    "ttl": "fixed_window",
    "counter": "fixed_window",
    "rolling": "sliding_log",
    "paced": "sliding_log token_bucket",
    "concurrency": "slots",
}
_NO_ALGORITHMS = pack("<BB", 0, 0)
_COMMAND_HEADER = Struct("<BdBd")  # has_time, time_us, command code, first argument
_SINGLE_ACQUIRE = Struct("<BdBdBd")  # the commonest command at once: the header, flags and a cost
_HAS_POSITION, _IS_DRY_RUN = 1, 2
# Both start with a type byte and the index of the most restrictive algorithm.
_RESERVATION = Struct("<xBqqdd")  # remaining, timestamp_us, reset_us, delay_us
_REJECTION = Struct("<xBqqddddd")  # remaining, ticket; reset, own, pause, queue and retry in µs
_BUCKET_SNAPSHOT = Struct("<qqq")  # deficit in permits, its remainder, refund_count


@cache
def _build_request_prefixes(kind: str, reads_calendars: bool) -> tuple[bytes, bytes]:
    """Return the start of the RESP request for `EVALSHA`, and for `EVAL`."""
    directory = Path(__file__).with_name("lua")
    algorithm_files = _ALGORITHM_FILES[kind] + " fixed_window calendar_window" * reads_calendars
    names = dict.fromkeys(f"prelude {algorithm_files} codec migration record".split())
    script = b"\n".join((directory / f"{name}.lua").read_bytes() for name in names)
    digest = sha1(script, usedforsecurity=False).hexdigest().encode()
    prefix = b"*5\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n$1\r\n1\r\n"
    return prefix % (7, b"EVALSHA", 40, digest), prefix % (4, b"EVAL", len(script), script)


def encode_command(pending: PendingCommand) -> bytes:
    """Return the RESP request. The script's one argument is the rate set and then the command."""
    key, (argument, reads_calendars) = pending.storage_key, _encode_argument(pending)
    prefix, eval_prefix = _build_request_prefixes(pending.storage.kind, reads_calendars)
    if redirect := pending.redirect:
        prefix = eval_prefix if redirect.needs_script else prefix
        prefix = b"*1\r\n$6\r\nASKING\r\n" * redirect.is_asking + prefix
    return b"%b$%d\r\n%b\r\n$%d\r\n%b\r\n" % (prefix, len(key), key, len(argument), argument)


def _encode_argument(pending: PendingCommand) -> tuple[bytes, bool]:
    """Also return whether the script may have to read a calendar window."""
    command, has_time, time_us = pending.command, pending.time_us is not None, pending.time_us or 0
    rate_set, tail = None, b""
    if isinstance(command, Acquire):
        rate_set, costs, position, argument, is_dry_run = command
        if (
            position is None
            and len(costs) == 1
            and rate_set.encoded
            and not (rate_set.migration_targets or rate_set.calendar_windows)
        ):
            fields = has_time, time_us, _ACQUIRE, argument, _IS_DRY_RUN * is_dry_run, costs[0]
            return rate_set.encoded + _SINGLE_ACQUIRE.pack(*fields), False
        code, flags = _ACQUIRE, _HAS_POSITION * bool(position) + _IS_DRY_RUN * is_dry_run
        numbers = (*position, *costs) if position else costs
        tail = pack(f"<B{len(numbers)}d", flags, *numbers)
    elif isinstance(command, Peek):
        code, (rate_set, argument) = _PEEK, command
    elif isinstance(command, Adjust):
        code, rate_set, argument = _ADJUST, command.reservation.rate_set, command.cost
        tail = _encode_adjustment(command)
    elif isinstance(command, Dequeue | Pause):
        code, (argument,) = _DEQUEUE if isinstance(command, Dequeue) else _PAUSE, command
    elif isinstance(command, Renew):
        code, rate_set, argument = _RENEW, command.rate_set, 0
        tail = pack(f"<{len(command.lease_ids)}d", *command.lease_ids)
    else:
        code, argument = _READ if isinstance(command, ReadUsage) else _RESET, 0
    header = _COMMAND_HEADER.pack(has_time, time_us, code, argument)
    if rate_set is None:
        return _NO_ALGORITHMS + header, False
    encoded = rate_set.encoded or _encode_rate_set(rate_set)
    for window in rate_set.calendar_windows:
        boundaries = window.list_boundaries(time_us if has_time else time.time_ns() // 1000)
        encoded += pack("<dddd", *boundaries)
    if rate_set.migration_targets:
        now_us = time_us if has_time else read_clock_us(None)
        for min_period_us, max_period_us, retired_at_us, _ in rate_set.retired_periods:
            encoded += pack("<ddd", min_period_us, max_period_us, max(now_us - retired_at_us, 0))
    return encoded + header + tail, bool(rate_set.calendar_windows or rate_set.migration_targets)


def _encode_rate_set(rate_set: RateSet) -> bytes:
    retired_count = len(rate_set.retired_periods) if rate_set.migration_targets else 0
    encoded = pack("<BB", len(rate_set.algorithms), retired_count)
    for each in rate_set.algorithms:
        numbers = each.period_us, each.limit, each.max_cost, each.margin_us, each.burst
        flags = each.counts_calls, each.is_aligned, each.state_id in rate_set.migration_targets
        number = encode_state_id(each.state_id)
        encoded += pack("<7d4B", number, *numbers, each.catch_up_us, each.state_type, *flags)
        if each.lease_timeout_us:
            encoded += pack("<d", each.lease_timeout_us)
    rate_set.encoded = encoded
    return encoded


def _encode_adjustment(command: Adjust) -> bytes:
    _, rate_set, timestamp_us, cost, states, _, _ = command.reservation
    encoded = pack("<dddB", timestamp_us, cost, command.refund_ttl_us, command.mode)
    for algorithm, state in zip(rate_set.algorithms, states):
        if algorithm.state_type is StateType.BUCKET:
            _, deficit, _, refund_count = state or (0, 0, 0, 0)
            encoded += pack("<ddd", *divmod(deficit, algorithm.period_us), refund_count)
    return encoded


def decode_reply(pending: PendingCommand, reply: bytes) -> CommandResult:
    command = pending.command
    if not reply:
        return EMPTY_RESULT
    if not isinstance(command, (Acquire, Peek)):
        return _decode_other_reply(pending, reply)
    rate_set, cursor = command.rate_set, 0
    algorithms = rate_set.algorithms
    reservations: list[Reservation] = []
    while isinstance(command, Acquire) and reply[cursor]:
        index, remaining, timestamp_us, reset_us, delay_us = _RESERVATION.unpack_from(reply, cursor)
        cursor += _RESERVATION.size
        # A refund needs the state only of a bucket. For the others, any value but None will do.
        states: list[AnyState] = [True] * len(algorithms)
        if pending.storage.kind == "paced":
            cursor = _decode_bucket_snapshots(rate_set, reply, cursor, timestamp_us, states)
        algorithm, cost = algorithms[index], command.costs[len(reservations)]
        limit, rate = algorithm.reported_limit, algorithm.rate
        decision = make_tuple(Decision, (True, limit, remaining, 0.0, reset_us / 1e6, rate, None))
        fields = pending.storage, rate_set, timestamp_us, cost, states, decision, delay_us / 1e6
        reservations.append(make_tuple(Reservation, fields))
        if cursor == len(reply):
            ticket = command.position.ticket if command.is_dry_run and command.position else 0
            return make_tuple(AcquireResult, (reservations, None, ticket, inf, (), ()))
    index, remaining, ticket, reset_us, delay_us, pause_us, queue_delay_us, retry_us = (
        _REJECTION.unpack_from(reply, cursor)
    )
    limit, rate = algorithms[index].reported_limit, algorithms[index].rate
    reason = get_limit_reason(rate) if delay_us else None
    decision = Decision(
        not delay_us, limit, remaining, delay_us / 1e6, reset_us / 1e6, rate, reason
    )
    decision = apply_record_delay(decision, pause_us, queue_delay_us)
    return make_tuple(AcquireResult, (reservations, decision, ticket, retry_us / 1e6, (), ()))


def _decode_other_reply(pending: PendingCommand, reply: bytes) -> CommandResult:
    """`Renew` returns lease ids. `ReadUsage` returns the time and the record, to evaluate here."""
    if isinstance(pending.command, Renew):
        return AcquireResult(lost_lease_ids=list(map(int, unpack(f"<{len(reply) // 8}d", reply))))
    [now_us], data = unpack("<d", reply[:8]), reply[8:]
    try:
        return Record(data or None, pending.storage, int(now_us)).apply(pending.command)
    except (CorruptRecordError, StructError):
        return make_corrupt_record_error(pending.storage.backend, pending)


def _decode_bucket_snapshots(
    rate_set: RateSet, reply: bytes, cursor: int, timestamp_us: int, states: list[AnyState]
) -> int:
    """Fill in the buckets' `states`, and return the new cursor."""
    for index, algorithm in enumerate(rate_set.algorithms):
        if algorithm.state_type is StateType.BUCKET:
            permits, remainder, refund_count = _BUCKET_SNAPSHOT.unpack_from(reply, cursor)
            cursor += _BUCKET_SNAPSHOT.size
            deficit = permits * algorithm.period_us + remainder
            states[index] = timestamp_us, deficit, timestamp_us, refund_count
    return cursor
