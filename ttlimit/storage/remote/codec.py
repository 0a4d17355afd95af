"""The binary format of a record, the same in every shared store. `lua/codec.lua` is its port.

Numbers are little-endian. Format 2 is a header, the queue entries, and then the states:

    header       format (1 byte), write time (8), clock offset (8), pause end (8),
                 queue entry count (2), state count (4)
    queue entry  ticket (8), cost (8), expiry (8)
    state        state id (8), expiry (8), data length (4), and data by state type:
      WINDOW       used count (8)
      LOG          used count (8), merge mask (8), entries
      BUCKET       update time (8), deficit in permits (8), its remainder (8),
                   deficit start time (8), refund count (8)
      BUCKET_V1    update time (8), rounding remainder (8)

Format 3 has the same layout, and adds the state types with negative ids. It is written only for a
record that has one, so that earlier releases can read all other records.

      CALENDAR     window end (8), used count (8) and last charge time (8), by the wall clock;
                   first charge time (8) and last charge time (8), by the record's clock
      LEASES       used count (8), earliest expiry (8), and each lease's id, cost and expiry
"""

from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from ...algorithms import sliding_log
from ...algorithms.base import Algorithm, AnyState, StateId, StateType
from ...algorithms.calendar_window import CalendarWindow, get_calendar_retention_us
from ...algorithms.slots import LEASE
from ...algorithms.token_bucket import BucketState, compute_refill_time
from ...core.decision import make_tuple

FORMAT, EXTENDED_FORMAT = 2, 3
LATER_FORMATS = range(EXTENDED_FORMAT + 1, 32)
HEADER, QUEUE_ENTRY, STATE_HEADER = Struct("<BqqqHI"), Struct("<qqq"), Struct("<qqI")
WINDOW, LOG, BUCKET, BUCKET_V1 = Struct("<q"), Struct("<qq"), Struct("<qqqqq"), Struct("<qq")
CALENDAR, LEASES = Struct("<qqqqq"), Struct("<qq")

HEADER_V1, STATE_HEADER_V1 = Struct("<Bqq"), Struct("<qqqI")
STATE_TYPES_V1 = {
    "ttl": StateType.WINDOW,
    "counter": StateType.WINDOW,
    "rolling": StateType.LOG,
    "paced": StateType.BUCKET_V1,
}


class CorruptRecordError(Exception):
    """The bytes are not a valid record."""


class UnsupportedFormatError(Exception):
    """A later release wrote the record."""


class QueueEntry(NamedTuple):
    """The head of some process's wait queue."""

    ticket: int
    cost: int
    expires_at_us: int


EncodedState = tuple[int, bytes]
"""`(expires_at_us, data)`."""


class RecordData(NamedTuple):
    written_at_us: int
    clock_offset_us: int
    """How far the record's time is ahead of the store's clock, after that has stepped back."""
    pause_end_us: int
    queue_entries: list[QueueEntry]
    states: dict[int, EncodedState]
    """By `encode_state_id`."""


def encode_state_id(state_id: StateId) -> int:
    period_us, state_type, counts_calls = state_id
    if state_type > 3:
        return -(period_us * 64 + state_type * 2 + counts_calls)
    return period_us * 8 + state_type * 2 + counts_calls


def decode_state_id(number: int) -> StateId:
    period_us, type_bits = divmod(number, 8) if number >= 0 else divmod(-number, 64)
    if number < 0 and type_bits // 2 not in (StateType.CALENDAR, StateType.LEASES):
        raise CorruptRecordError
    return StateId(period_us, StateType(type_bits // 2), bool(number % 2))


def get_usage_expiry_us(state_id: StateId, encoded: EncodedState) -> int:
    """A calendar window is stored for longer than its usage counts."""
    is_calendar = state_id.state_type is StateType.CALENDAR
    return encoded[0] - get_calendar_retention_us(state_id.period_us) * is_calendar


def postpone_calendar_expiry(states: dict[int, EncodedState], step_us: int) -> None:
    """A calendar window expires by the wall clock, which has stepped back by `step_us`."""
    for number, (expires_at_us, data) in states.items():
        if decode_state_id(number).state_type is StateType.CALENDAR:
            states[number] = expires_at_us + step_us, data


def decode_record(record: bytes, kind: str) -> RecordData:
    try:
        if record[0] == FORMAT:
            return _decode_format_2(record)
        if record[0] == EXTENDED_FORMAT:
            return _decode_format_3(record)
        if record[0] == 1:
            return _decode_format_1(record, STATE_TYPES_V1[kind])
    except (StructError, LookupError, TypeError):
        raise CorruptRecordError from None
    raise UnsupportedFormatError if record[0] in LATER_FORMATS else CorruptRecordError


def _decode_format_2(record: bytes) -> RecordData:
    _, written_at_us, offset_us, pause_end_us, entry_count, state_count = HEADER.unpack_from(record)
    cursor, queue_entries, states = HEADER.size, [], {}
    for _ in range(entry_count):
        queue_entries.append(QueueEntry(*QUEUE_ENTRY.unpack_from(record, cursor)))
        cursor += QUEUE_ENTRY.size
    for _ in range(state_count):
        number, expires_at_us, length = STATE_HEADER.unpack_from(record, cursor)
        cursor += STATE_HEADER.size + length
        states[number] = expires_at_us, record[cursor - length : cursor]
    if cursor != len(record):
        raise CorruptRecordError
    return make_tuple(RecordData, (written_at_us, offset_us, pause_end_us, queue_entries, states))


def _decode_format_3(record: bytes) -> RecordData:
    record_data = _decode_format_2(record)
    for number, (_, data) in record_data.states.items():
        state_type, leases_size = decode_state_id(number).state_type, len(data) - LEASES.size
        if state_type is StateType.CALENDAR and len(data) != CALENDAR.size:
            raise CorruptRecordError
        if state_type is StateType.LEASES and (leases_size <= 0 or leases_size % LEASE.size):
            raise CorruptRecordError
    return record_data


def _decode_format_1(record: bytes, state_type: StateType) -> RecordData:
    """The header is the format, the write time and the remaining pause.

    A state is `period_us * 2 + counts_calls`, its expiry, one value, and log entries.
    """
    _, written_at_us, pause_us = HEADER_V1.unpack_from(record)
    cursor, states = HEADER_V1.size, {}
    while cursor < len(record):
        number, expires_at_us, value, length = STATE_HEADER_V1.unpack_from(record, cursor)
        cursor += STATE_HEADER_V1.size + length
        if state_type is StateType.WINDOW:
            data = WINDOW.pack(value)
        elif state_type is StateType.LOG:
            entries = record[cursor - length : cursor]
            data = LOG.pack(value, 0) + (entries or sliding_log.pack_entry(expires_at_us, value))
        else:
            data = BUCKET_V1.pack(written_at_us, value)
        state_id = StateId(number // 2, state_type, bool(number % 2))
        states[encode_state_id(state_id)] = expires_at_us, data
    if cursor != len(record):
        raise CorruptRecordError
    return RecordData(written_at_us, 0, written_at_us + pause_us, [], states)


def encode_record(data: RecordData) -> bytes:
    written_at_us, offset_us, pause_end_us, entries, states = data
    version, body = FORMAT, b""
    for entry in entries:
        body += QUEUE_ENTRY.pack(*entry)
    for number, (expires_at_us, state_data) in states.items():
        body += STATE_HEADER.pack(number, expires_at_us, len(state_data)) + state_data
        if number < 0:
            version = EXTENDED_FORMAT
    header = HEADER.pack(version, written_at_us, offset_us, pause_end_us, len(entries), len(states))
    return header + body


def decode_state(state_id: StateId, encoded: EncodedState) -> AnyState:
    expires_at_us, data = encoded
    try:
        if state_id.state_type is StateType.WINDOW:
            return expires_at_us, *WINDOW.unpack(data)
        if state_id.state_type is StateType.LOG:
            return sliding_log.unpack_entries(data[LOG.size :], *LOG.unpack_from(data))
        if state_id.state_type is StateType.CALENDAR:
            return CALENDAR.unpack(data)
        if state_id.state_type is StateType.LEASES:
            return *LEASES.unpack_from(data), expires_at_us, data[LEASES.size :]
        updated_at_us, permits, remainder, started_at_us, refund_count = BUCKET.unpack(data)
        return updated_at_us, permits * state_id.period_us + remainder, started_at_us, refund_count
    except StructError:
        raise CorruptRecordError from None


def decode_bucket_v1(encoded: EncodedState, limit: int) -> BucketState:
    """Format 1 stored the refill time without its limit, so the reader's `limit` is assumed."""
    expires_at_us, data = encoded
    updated_at_us, remainder = BUCKET_V1.unpack(data)
    deficit = (expires_at_us - updated_at_us) * limit - (remainder if remainder < limit else 0)
    return updated_at_us, deficit, updated_at_us, 0


def encode_state(algorithm: Algorithm[AnyState], state: AnyState) -> EncodedState:
    if algorithm.state_type is StateType.WINDOW:
        end_us, used_count = state
        return end_us, WINDOW.pack(used_count)
    if algorithm.state_type is StateType.LOG:
        _, used_count, last_expiry_us, _, _, merge_mask = state
        return last_expiry_us, LOG.pack(used_count, merge_mask) + sliding_log.pack_entries(state)
    if algorithm.state_type is StateType.LEASES:
        used_count, min_expiry_us, max_expiry_us, leases = state
        return max_expiry_us, LEASES.pack(used_count, min_expiry_us) + leases
    if isinstance(algorithm, CalendarWindow):
        return algorithm.compute_eviction_time(state), CALENDAR.pack(*state)
    updated_at_us, deficit, started_at_us, refund_count = state
    permits, remainder = divmod(deficit, algorithm.period_us)
    expires_at_us = updated_at_us + compute_refill_time(max(deficit, 0), algorithm.limit)
    return expires_at_us, BUCKET.pack(
        updated_at_us, permits, remainder, started_at_us, refund_count
    )
