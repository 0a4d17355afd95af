"""Utilities for testing code that uses limiters."""

import time
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime

from .core.errors import format_value
from .limiter.limiter import Limiter, get_quota
from .limiter.quota import FAKE_TIME_HOOKS, QUOTAS, Quota
from .runtime.clock import EPOCH_CLOCKS
from .runtime.manual_clock import ManualClock
from .storage.base import Storage


@contextmanager
def fake_time(*limiters: Limiter, start: float | datetime = 0.0) -> Iterator[ManualClock]:
    """Give limiters one manual clock and empty memory storage, and restore them afterwards.

    With no argument it covers every limiter, middleware and guard, including those that are
    created inside the block. The clock starts at `start`, an epoch time or an aware datetime.
    """
    for limiter in limiters:
        if not isinstance(limiter, Limiter):
            raise TypeError(f"fake_time takes limiters or no argument, not {format_value(limiter)}")
    clock = ManualClock(start)
    storages: dict[Hashable, Storage] = {}  # limiters that share a quota share its substitute

    with ExitStack() as restore:

        def substitute_storage(quota: Quota) -> None:
            quota_id = quota.get_quota_id()
            if quota_id not in storages:
                storages[quota_id] = quota.create_memory_storage(clock)
            storages[quota_id].subscribe(quota.wait_queues.on_update)
            restore.callback(quota.set_storage, quota.storage, quota.clock)
            quota.set_storage(storages[quota_id], clock)

        for quota in list(map(get_quota, limiters) if limiters else QUOTAS):
            substitute_storage(quota)
        if not limiters:
            FAKE_TIME_HOOKS.append(substitute_storage)
            restore.callback(FAKE_TIME_HOOKS.remove, substitute_storage)
            epoch_offset = 0 if start else time.time()
            EPOCH_CLOCKS.append(lambda: clock() + epoch_offset)
            restore.callback(EPOCH_CLOCKS.pop)
        yield clock
