"""Moves usage from one state to another that has a different period or algorithm.

That is needed after `rate` is set to a new period, and on a `PacedLimiter` whenever one period is
a token bucket under some rates and a sliding log under others. The source's charges are replayed
at their original times. The source is not modified, and merging it again changes nothing.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ..core.period import US_PER_SECOND
from .base import Algorithm, AnyState, StateId, StateType
from .calendar_window import CalendarState, CalendarWindow
from .sliding_log import ENTRY, LogState, drop_expired_entries, pack_entries

MAX_RETIRED_PERIODS = 8


class RetiredPeriods(NamedTuple):
    """A range of periods that a limiter has stopped using."""

    min_period_us: int
    max_period_us: int
    retired_at_us: int
    is_fraction: bool
    """Whether the limit was 1. Each fractional rate has its own period, so they share a range."""


def retire_period(
    history: Sequence[RetiredPeriods], algorithm: Algorithm[AnyState], now_us: int
) -> list[RetiredPeriods]:
    """Return `history` with the period of `algorithm` added."""
    low_us = high_us = algorithm.period_us
    is_fraction, kept = algorithm.limit == 1, []
    for old in history:
        is_similar = old.min_period_us <= 2 * high_us and low_us <= 2 * old.max_period_us
        if old[:2] == (low_us, high_us) or (is_fraction and old.is_fraction and is_similar):
            low_us, high_us = min(low_us, old.min_period_us), max(high_us, old.max_period_us)
        else:
            kept.append(old)
    return [*kept, RetiredPeriods(low_us, high_us, now_us, is_fraction)][-MAX_RETIRED_PERIODS:]


def get_paired_state_id(state_id: StateId) -> StateId:
    """Return the sliding log's id for a token bucket's, and the reverse."""
    is_bucket = state_id.state_type is StateType.BUCKET
    return state_id._replace(state_type=StateType.LOG if is_bucket else StateType.BUCKET)


def merge_usage(
    target: Algorithm[AnyState],
    state: AnyState,
    source_id: StateId,
    source: AnyState,
    now_us: int,
    retired_at_us: int | None = None,
) -> AnyState:
    """Return `state` with the usage of `source`, as it was at `retired_at_us` or else now.

    A sliding log gains the source log's newer entries. Any other state does not record single
    calls, so it is replaced by the source's total if that is more restrictive.
    """
    state = state and target.drop_expired(state, now_us)
    if not target.limit:
        return state
    as_of_us, cutoff_us = now_us, inf
    if retired_at_us is not None:
        # A margin moves a timestamp a little ahead. Any later charge is another limiter's.
        as_of_us = retired_at_us
        cutoff_us = retired_at_us + 2 * US_PER_SECOND + target.margin_us
    if source_id.state_type is target.state_type is StateType.LOG:
        source = drop_expired_entries(source, as_of_us)
        return _append_newer_entries(target, state, source_id, source, now_us, cutoff_us)
    timestamp_us, permit_count = _sum_usage(source_id, source, target, as_of_us)
    if permit_count <= 0 or timestamp_us > cutoff_us:
        return state
    imported: AnyState
    if isinstance(target, CalendarWindow):
        imported = target.import_usage(as_of_us, permit_count, timestamp_us - source_id.period_us)
    else:
        imported = target.force_consume(None, timestamp_us, permit_count, -target.margin_us)
    imported = target.drop_expired(imported, now_us)
    if state and imported:
        is_stricter = target.measure_usage(imported, now_us) > target.measure_usage(state, now_us)
        return imported if is_stricter else state
    return state or imported


def _append_newer_entries(
    target: Algorithm[LogState],
    state: LogState | None,
    source_id: StateId,
    source: LogState | None,
    now_us: int,
    cutoff_us: float,
) -> LogState | None:
    if source is None:
        return state
    _, _, last_expiry_us, last_cost, _, _ = state or (0, 0, now_us, inf, b"", 0)
    newest_us = last_expiry_us - target.period_us
    _, _, source_last_expiry_us, _, _, _ = source
    if min(source_last_expiry_us - source_id.period_us, cutoff_us) < newest_us:
        return state
    for expiry_us, cost in ENTRY.iter_unpack(pack_entries(source)):
        timestamp_us = expiry_us - source_id.period_us
        if timestamp_us == newest_us:
            cost -= last_cost
        if newest_us <= timestamp_us <= cutoff_us and cost > 0:
            delay_us = timestamp_us - now_us - target.margin_us
            state = target.force_consume(state, now_us, cost, delay_us)
    return state


def _sum_usage(
    source_id: StateId, state: AnyState, target: Algorithm[AnyState], as_of_us: int
) -> tuple[int, int]:
    """Return the source's usage as one charge: `(timestamp_us, permit_count)`."""
    period_us = source_id.period_us
    if source_id.state_type is StateType.WINDOW:
        end_us, used_count = (as_of_us, state) if isinstance(state, int) else state
        start_us = end_us - period_us
        # A fixed window starts with a call. An aligned one has no record of when its calls were.
        return as_of_us if target.is_aligned else start_us, used_count * (start_us <= as_of_us)
    if source_id.state_type is StateType.CALENDAR:
        return _sum_calendar_usage(state, target, as_of_us)
    if source_id.state_type is StateType.LOG:
        state = drop_expired_entries(state, as_of_us + max(period_us - target.period_us, 0))
        _, used_count, last_expiry_us, *_ = state or (0, 0, 0)
        return last_expiry_us - period_us, used_count
    updated_at_us, deficit, _, _ = state
    return updated_at_us, -(-deficit // period_us)


def _sum_calendar_usage(
    state: CalendarState, target: Algorithm[AnyState], as_of_us: int
) -> tuple[int, int]:
    """Only the first and the last charge have a known time, so the others count as the last."""
    _, used_count, _, first_charge_us, last_charge_us = state
    if first_charge_us > as_of_us:
        return as_of_us, 0
    if target.is_aligned:
        return as_of_us, used_count
    timestamp_us = min(last_charge_us, as_of_us)
    if last_charge_us - first_charge_us >= target.period_us:
        # A month's usage as one charge would leave a bucket of 10/s in deficit for hours.
        return timestamp_us, min(used_count, target.limit)
    return first_charge_us if target.state_type is StateType.WINDOW else timestamp_us, used_count
