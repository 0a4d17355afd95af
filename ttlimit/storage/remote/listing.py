"""Summarizes a store's records for a reader that does not know their limits."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ...algorithms import sliding_log
from ...algorithms.base import StateId, StateType
from ...algorithms.slots import LEASE
from ...core.period import US_PER_SECOND
from . import codec
from .backend import Backend
from .keys import RecordId, decode_key
from .scan import ScanFilter

CORRUPT, UNSUPPORTED_FORMAT = "damaged", "newer format"  # values of the command's JSON output


class QuotaSummary(NamedTuple):
    storage_key: bytes
    record_id: RecordId | None
    used: int | None = None
    """The highest count among its states, or None if the record does not determine it."""
    reset_after: float | None = None
    paused_for: float | None = None
    problem: str | None = None

    @property
    def is_active(self) -> bool:
        """Whether it can delay a call. A record is kept for a while after its usage expires."""
        return bool(self.problem or self.reset_after)


def iterate_summaries(backend: Backend, scan_filter: ScanFilter) -> Iterator[QuotaSummary]:
    storage_keys = scan_filter.list_storage_keys()
    for page in backend.get_records(storage_keys) if storage_keys else backend.scan(scan_filter):
        for storage_key, record in page.records.items():
            yield _summarize_record(storage_key, record, page.now_us)


def _summarize_record(storage_key: bytes, record: bytes, store_time_us: int) -> QuotaSummary:
    record_id = decode_key(storage_key)
    if record_id is None:
        return QuotaSummary(storage_key, None, problem=CORRUPT)
    try:
        data = codec.decode_record(record, record_id.kind)
        now_us = max(store_time_us + data.clock_offset_us, data.written_at_us)
        reset_at_us, counts = max(data.pause_end_us, now_us), []
        for number, encoded in data.states.items():
            state_id = codec.decode_state_id(number)
            if (expires_at_us := codec.get_usage_expiry_us(state_id, encoded)) > now_us:
                count = _count_used_permits(state_id, encoded, now_us)
                if count != 0:
                    reset_at_us = max(reset_at_us, expires_at_us)
                    counts.append(count)
    except codec.UnsupportedFormatError:
        return QuotaSummary(storage_key, record_id, problem=UNSUPPORTED_FORMAT)
    except (codec.CorruptRecordError, struct.error):
        return QuotaSummary(storage_key, record_id, problem=CORRUPT)
    used = None if None in counts else max(filter(None, counts), default=0)
    reset_after = (reset_at_us - now_us) / US_PER_SECOND
    paused_for = max(data.pause_end_us - now_us, 0) / US_PER_SECOND
    return QuotaSummary(storage_key, record_id, used, reset_after, paused_for)


def _count_used_permits(state_id: StateId, encoded: codec.EncodedState, now_us: int) -> int | None:
    """The state must not have expired."""
    if state_id.state_type is StateType.LEASES:
        _, _, _, leases = codec.decode_state(state_id, encoded)
        return sum(cost for _, cost, expiry_us in LEASE.iter_unpack(leases) if expiry_us > now_us)
    if state_id.period_us <= 0:
        raise codec.CorruptRecordError
    if state_id.state_type is StateType.BUCKET_V1:  # converting it to permits needs the limit
        return None
    state = codec.decode_state(state_id, encoded)
    if state_id.state_type in (StateType.WINDOW, StateType.CALENDAR):
        _, used_count, *_ = state
        return int(used_count)
    if state_id.state_type is StateType.LOG:
        entries = sliding_log.ENTRY.iter_unpack(sliding_log.pack_entries(state))
        return sum(cost for expiry_us, cost in entries if expiry_us > now_us)
    # The deficit refills linearly until the state expires. A fraction of a permit counts as one.
    (expires_at_us, _), (updated_at_us, deficit, _, _) = encoded, state
    if now_us > updated_at_us:
        deficit = deficit * (expires_at_us - now_us) // (expires_at_us - updated_at_us)
    return int(-(-deficit // state_id.period_us))
