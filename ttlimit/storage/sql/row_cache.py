"""Caches the rows that this process wrote, so that one compare-and-swap can update them."""

from collections.abc import Sequence
from typing import NamedTuple

from ...core.decision import make_tuple
from ..remote.backend import Backend, CommandResult, PendingCommand
from .batch import ExpiryScheduler, apply_commands

MAX_CACHED_ROWS = 1024
CONFLICT_BACKOFF_BATCH_COUNT = 32


class CompareAndSwap(NamedTuple):
    """`result` is valid if the row still has `old_record` and `expiry_us`."""

    old_record: bytes
    expiry_us: int
    new_record: bytes
    result: CommandResult


class RowCache:
    def __init__(self, backend: Backend, expiry_scheduler: ExpiryScheduler) -> None:
        self._backend, self._expiry_scheduler = backend, expiry_scheduler
        # Not a cachetools cache: importing the package would slow down `ttlimit try`.
        self._rows: dict[bytes, tuple[bytes, int]] = {}
        self._backoff_batch_count = 0

    def put(self, storage_key: bytes, record: bytes, expiry_us: int) -> None:
        if len(self._rows) >= MAX_CACHED_ROWS:
            self._rows.clear()
        self._rows[storage_key] = record, expiry_us

    def record_conflict(self) -> None:
        """Back off: other processes write the same rows, and a conflict wastes a round trip."""
        self._backoff_batch_count = CONFLICT_BACKOFF_BATCH_COUNT

    def prepare_swap(self, batch: Sequence[PendingCommand], now_us: int) -> CompareAndSwap | None:
        """Return None unless `batch` is one command that changes only a cached row's record."""
        self._backoff_batch_count -= 1
        if len(batch) > 1 or self._backoff_batch_count >= 0:
            return None
        key = batch[0].storage_key
        record, expiry_us = self._rows.pop(key, (b"", 0))
        if not record:
            return None
        [result], writes = apply_commands(self._backend, batch, {key: record}, now_us)
        write = writes.get(key)
        if not write or not write.record or write.compute_expiry_us(expiry_us) != expiry_us:
            return None
        if self._expiry_scheduler.find_trigger(writes):
            return None
        return make_tuple(CompareAndSwap, (record, expiry_us, write.record, result))
