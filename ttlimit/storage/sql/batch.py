"""Applies a batch of commands to database rows, so that each row is read and written once."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...core.decision import make_tuple
from ...core.period import US_PER_SECOND, US_PER_YEAR
from ..commands import EMPTY_RESULT, AcquireResult, Peek, ReadUsage, Reset
from ..remote import codec
from ..remote.backend import (
    Backend,
    CommandResult,
    PendingCommand,
    make_corrupt_record_error,
    make_format_error,
)
from ..remote.record import Record

EVICTION_BATCH_SIZE = 512
EVICTION_INTERVAL_US = US_PER_SECOND // 10
MAX_TTL_US = 200 * US_PER_YEAR
"""Longer than any valid state lasts. A larger TTL could overflow the `expires` column."""


class RowWrite(NamedTuple):
    record: bytes
    """Empty to delete the row."""
    clock_id: bytes
    """Empty for the database's clock, or the prefix of a limiter that has its own `clock`."""
    now_us: int
    ttl_us: int

    def compute_expiry_us(self, stored_expiry_us: int | None) -> int:
        """Return a padded expiry time, which most later writes keep without an index update."""
        min_expiry_us = self.now_us + self.ttl_us
        max_expiry_us = min_expiry_us + self.ttl_us + 2 * US_PER_SECOND
        if stored_expiry_us is not None and min_expiry_us < stored_expiry_us <= max_expiry_us:
            return stored_expiry_us
        return min_expiry_us + self.ttl_us // 2 + US_PER_SECOND


class ExpiryScheduler:
    """Schedules the deletion of expired rows: once an interval, or while a backlog remains."""

    def __init__(self) -> None:
        self._completed_interval: tuple[bytes, int] | None = None

    def find_trigger(self, writes: Mapping[bytes, RowWrite]) -> RowWrite | None:
        """If an eviction is due, return the write whose clock and time it should use."""
        for write in writes.values():
            interval = write.clock_id, write.now_us // EVICTION_INTERVAL_US
            return None if interval == self._completed_interval else write
        return None

    def record_eviction(self, trigger: RowWrite, deleted_count: int) -> None:
        if deleted_count < EVICTION_BATCH_SIZE:
            self._completed_interval = trigger.clock_id, trigger.now_us // EVICTION_INTERVAL_US


def is_read_only(batch: Sequence[PendingCommand]) -> bool:
    for pending in batch:  # noqa: SIM110 (all() with a generator is slower)
        if type(pending.command) not in (Peek, ReadUsage):
            return False
    return True


def apply_commands(
    backend: Backend,
    batch: Sequence[PendingCommand],
    records: Mapping[bytes, bytes | None],
    now_us: int,
) -> tuple[list[CommandResult], dict[bytes, RowWrite]]:
    """Return the results and the row writes. The results are valid once the writes commit."""
    results: list[CommandResult] = []
    writes: dict[bytes, RowWrite] = {}
    for pending in batch:
        key = pending.storage_key
        data = (writes[key].record or None) if key in writes else records.get(key)
        try:
            result, write = _apply_command(pending, data, now_us)
        except codec.UnsupportedFormatError:
            results.append(make_format_error(backend, pending))
        except (codec.CorruptRecordError, struct.error):
            results.append(make_corrupt_record_error(backend, pending))
        else:
            results.append(result)
            if write:
                writes[key] = write
    return results, writes


def _apply_command(
    pending: PendingCommand, data: bytes | None, now_us: int
) -> tuple[AcquireResult, RowWrite | None]:
    clock_id = b""
    if pending.time_us is not None:
        clock_id, now_us = pending.storage.prefix, pending.time_us
    try:
        record = Record(data, pending.storage, now_us)
        result = record.apply(pending.command)
        if not record.is_modified:
            return result, None
        new_data, ttl_us = record.encode()
        if ttl_us > MAX_TTL_US:
            raise codec.CorruptRecordError
    except (codec.CorruptRecordError, struct.error):
        if not isinstance(pending.command, Reset):
            raise
        result, new_data, ttl_us = EMPTY_RESULT, b"", 0
    if data is None and not new_data:
        return result, None
    return result, make_tuple(RowWrite, (new_data, clock_id, now_us, ttl_us))
