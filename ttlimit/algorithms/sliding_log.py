"""The sliding window log algorithm."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from copy import copy
from math import inf
from struct import Struct, unpack
from typing import Self

from ..core.decision import Decision, make_tuple
from ..core.rate import Rate
from .base import Algorithm, RateReservation, StateType, get_default_margin_us

LogState = tuple[int, int, int, int, bytes, int]
"""`(first_expiry_us, used_count, last_expiry_us, last_cost, older_entries, merge_mask)`.

An entry is an expiry time and a cost. All but the last are packed in order in `older_entries`.
`merge_mask` is 0 until the log is first compacted. From then on, expiry times that differ only in
its bits share one entry, which expires at the latest of them.
"""

ENTRY = Struct("<qq")
ENTRY_SIZE = ENTRY.size
MAX_LOG_BYTES = 1024 * ENTRY_SIZE
COMPACTION_THRESHOLD_BYTES = 128 * ENTRY_SIZE
"""A log whose limit exceeds its capacity is compacted early, because every call copies it."""
pack_entry, unpack_entry = ENTRY.pack, ENTRY.unpack_from
_EMPTY_LOG: LogState = 0, 0, 0, 0, b"", 0


class SlidingLog(Algorithm[LogState]):
    """Each permit counts against the limit for one period after its timestamp."""

    __slots__ = ("_entry_ttl_us", "_max_exact_bytes", "_waiter_margin_us")
    state_type = StateType.LOG

    def __init__(self, rate: Rate, counts_calls: bool, margin_us: int | None) -> None:
        super().__init__(rate, counts_calls)
        self._waiter_margin_us = get_default_margin_us(rate) if margin_us is None else margin_us
        self._entry_ttl_us = self.period_us
        fits_in_log = self.limit * ENTRY_SIZE <= MAX_LOG_BYTES
        self._max_exact_bytes = MAX_LOG_BYTES if fits_in_log else COMPACTION_THRESHOLD_BYTES

    def with_margin(self) -> Self:
        variant = copy(self)
        variant.margin_us = self._waiter_margin_us
        variant._entry_ttl_us = self.period_us + self._waiter_margin_us
        return variant

    def try_consume(self, state: LogState | None, now_us: int, cost: int) -> LogState | None:
        """Appending an entry is inlined here; `force_consume` handles the other cases."""
        expiry_us = now_us + self._entry_ttl_us
        if state is None:
            return (expiry_us, cost, expiry_us, cost, b"", 0) if cost <= self.limit else None
        first_expiry_us, used_count, last_expiry_us, last_cost, older, merge_mask = state
        if now_us >= first_expiry_us:
            return self.try_consume(drop_expired_entries(state, now_us), now_us, cost)
        used_count += cost
        if used_count > self.limit:
            return None
        if expiry_us > (last_expiry_us | merge_mask if merge_mask else last_expiry_us):
            older += pack_entry(last_expiry_us, last_cost)
            if len(older) < (MAX_LOG_BYTES if merge_mask else self._max_exact_bytes):
                return first_expiry_us, used_count, expiry_us, cost, older, merge_mask
        elif expiry_us >= last_expiry_us:  # merge it into the last entry
            first_expiry_us = first_expiry_us if older else expiry_us
            return first_expiry_us, used_count, expiry_us, last_cost + cost, older, merge_mask
        return self.force_consume(state, now_us, cost, 0)

    def force_consume(
        self, state: LogState | None, now_us: int, cost: int, delay_us: int
    ) -> LogState:
        expiry_us = now_us + self._entry_ttl_us + delay_us
        _, used_count, last_expiry_us, last_cost, older, merge_mask = state or _EMPTY_LOG
        if state is None or now_us >= last_expiry_us:
            return expiry_us, cost, expiry_us, cost, b"", 0
        if expiry_us < last_expiry_us:
            entries = _insert_entry(pack_entries(state), expiry_us, cost)
        elif expiry_us <= last_expiry_us | merge_mask:
            entries = older + pack_entry(expiry_us, last_cost + cost)
        else:
            entries = pack_entries(state) + pack_entry(expiry_us, cost)
        return self._compact_log(unpack_entries(entries, used_count + cost, merge_mask), now_us)

    def _compact_log(self, state: LogState, now_us: int) -> LogState:
        """Drop expired entries, and merge adjacent ones if the log is still too long."""
        state = drop_expired_entries(state, now_us) or state
        _, used_count, last_expiry_us, _, older, merge_mask = state
        if len(older) < (MAX_LOG_BYTES if merge_mask else self._max_exact_bytes):
            return state
        # Merge intervals are powers of two, so they nest, and repeated merges add no further error.
        merge_mask = max(merge_mask, (1 << ((last_expiry_us - now_us) // 512).bit_length()) - 1)
        entries = _merge_entries(pack_entries(state), merge_mask)
        return unpack_entries(entries, used_count, merge_mask)

    def compute_delay(
        self, state: LogState | None, now_us: int, cost: int, queued_cost: int
    ) -> float:
        _, used_count, last_expiry_us, _, older, _ = state or _EMPTY_LOG
        if used_count + queued_cost + cost <= self.max_cost:
            return 0
        if cost > self.max_cost:
            return inf
        # Each full limit in the queue takes one period. The remainder waits for entries to expire.
        full_period_count = (queued_cost + cost - 1) // self.limit if queued_cost else 0
        excess_cost = used_count + queued_cost + cost - (full_period_count + 1) * self.limit
        expiry_us, offset = now_us, 0
        while excess_cost > 0:
            is_last = offset >= len(older)
            expiry_us, freed_cost = (
                (last_expiry_us, excess_cost) if is_last else unpack_entry(older, offset)
            )
            excess_cost -= freed_cost
            offset += ENTRY_SIZE
        return (
            expiry_us - now_us if expiry_us > now_us else 0
        ) + full_period_count * self._entry_ttl_us

    def build_decision(self, state: LogState | None, now_us: int, delay_us: float) -> Decision:
        limit, rate = self.limit, self.rate
        retry_after, reason = (delay_us / 1e6, "rate") if delay_us else (0.0, None)
        if state is None:
            return make_tuple(
                Decision, (not delay_us, limit, limit, retry_after, 0.0, rate, reason)
            )
        first_expiry_us, used_count, last_expiry_us, _, _, _ = state
        if now_us >= first_expiry_us:
            return self.build_decision(drop_expired_entries(state, now_us), now_us, delay_us)
        remaining = limit - used_count if used_count < limit else 0
        reset_after = (last_expiry_us - now_us) / 1e6
        return make_tuple(
            Decision, (not delay_us, limit, remaining, retry_after, reset_after, rate, reason)
        )

    def refund(
        self, state: LogState, now_us: int, reservation: RateReservation, amount: int
    ) -> LogState | None:
        _, used_count, last_expiry_us, _, _, merge_mask = state
        charged_expiry_us = reservation.timestamp_us + self._entry_ttl_us
        if not now_us < charged_expiry_us <= last_expiry_us:
            return state
        entries = pack_entries(state)
        offset = _find_entry(entries, charged_expiry_us)
        expiry_us, cost = unpack_entry(entries, offset)
        if expiry_us > charged_expiry_us | merge_mask:  # that entry is another call's
            return state
        amount = min(amount, cost)
        replacement = pack_entry(expiry_us, cost - amount) if amount < cost else b""
        entries = entries[:offset] + replacement + entries[offset + ENTRY_SIZE :]
        return unpack_entries(entries, used_count - amount, merge_mask) if entries else None

    def drop_expired(self, state: LogState, now_us: int) -> LogState | None:
        return drop_expired_entries(state, now_us)

    def measure_usage(self, state: LogState, now_us: int) -> tuple[int, ...]:
        _, used_count, last_expiry_us, _, _, _ = state
        return used_count, last_expiry_us


def drop_expired_entries(state: LogState, now_us: int) -> LogState | None:
    first_expiry_us, used_count, last_expiry_us, last_cost, older, merge_mask = state
    if now_us < first_expiry_us:
        return state
    if now_us >= last_expiry_us:
        return None
    offset = 0
    for expiry_us, cost in ENTRY.iter_unpack(older):
        if expiry_us > now_us:
            return expiry_us, used_count, last_expiry_us, last_cost, older[offset:], merge_mask
        used_count -= cost
        offset += ENTRY_SIZE
    return last_expiry_us, used_count, last_expiry_us, last_cost, b"", merge_mask


def pack_entries(state: LogState) -> bytes:
    _, _, last_expiry_us, last_cost, older, _ = state
    return older + pack_entry(last_expiry_us, last_cost)


def unpack_entries(entries: bytes, used_count: int, merge_mask: int) -> LogState:
    first_expiry_us, _ = unpack_entry(entries)
    last_expiry_us, last_cost = unpack_entry(entries, len(entries) - ENTRY_SIZE)
    return first_expiry_us, used_count, last_expiry_us, last_cost, entries[:-ENTRY_SIZE], merge_mask


def _find_entry(entries: bytes, expiry_us: int) -> int:
    """Return the offset of the first entry that expires at or after `expiry_us`."""
    offsets = range(0, len(entries), ENTRY_SIZE)
    index = bisect_left(offsets, (expiry_us,), key=lambda offset: unpack_entry(entries, offset))
    return index * ENTRY_SIZE


def _insert_entry(entries: bytes, expiry_us: int, cost: int) -> bytes:
    start = end = _find_entry(entries, expiry_us)
    existing_expiry_us, existing_cost = unpack_entry(entries, start)
    if existing_expiry_us == expiry_us:
        cost, end = cost + existing_cost, end + ENTRY_SIZE
    return entries[:start] + pack_entry(expiry_us, cost) + entries[end:]


def _merge_entries(entries: bytes, merge_mask: int) -> bytes:
    numbers = unpack(f"<{len(entries) // 8}q", entries)
    expiries_us, costs = numbers[::2], numbers[1::2]
    merged, start = [], 0
    while start < len(expiries_us):
        end = bisect_right(expiries_us, expiries_us[start] | merge_mask, start)
        merged.append(pack_entry(expiries_us[end - 1], sum(costs[start:end])))
        start = end
    return b"".join(merged)
