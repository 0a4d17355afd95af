"""Repeats a recent rejection, so that a flood of rejected calls does not load the store."""

from math import inf
from time import monotonic
from typing import NamedTuple

from ...core.decision import Decision
from ...core.validation import Key
from ...runtime.events import EventFactory
from ..base import Storage, StorageWrapper
from ..commands import Acquire, AcquireResult, Command, Update

REJECTION_CACHE_TTL_SECONDS = 0.1


class CachedRejection(NamedTuple):
    command: Acquire
    sent_at_seconds: float
    received_at_seconds: float
    decision: Decision


class RejectionCache(StorageWrapper):
    """Caches only for calls that do not wait. An update by this process clears it."""

    def __init__(self, inner: Storage) -> None:
        super().__init__(inner)
        # All entries expire together, which bounds the cache without a lock.
        self._rejections: dict[Key, CachedRejection] = {}
        self._expires_at_seconds = 0.0
        inner.subscribe(self._on_update)

    def _on_update(self, key: Key, command: Update) -> None:
        self._rejections = {}

    async def execute(
        self, event_factory: EventFactory, key: Key, command: Command, timeout_seconds: float = inf
    ) -> AcquireResult:
        now_seconds = monotonic()
        if now_seconds > self._expires_at_seconds:
            self._rejections = {}
            self._expires_at_seconds = now_seconds + REJECTION_CACHE_TTL_SECONDS
        rejections = self._rejections  # an update during the call replaces it, and drops our entry
        cached = rejections.get(key)
        # The store decided between the two times: expire by the first, and report by the second.
        if (
            cached
            and cached.command == command
            and now_seconds - cached.sent_at_seconds < cached.decision.retry_after
        ):
            decision, age_seconds = cached.decision, now_seconds - cached.received_at_seconds
            _, limit, remaining, retry_after, reset_after, rate, reason = decision
            retry_after, reset_after = retry_after - age_seconds, max(reset_after - age_seconds, 0)
            return AcquireResult(
                (), Decision(False, limit, remaining, retry_after, reset_after, rate, reason)
            )
        result = await self.inner.execute(event_factory, key, command, timeout_seconds)
        if result.decision is None or result.decision.allowed:
            if cached:
                rejections.pop(key, None)
        elif isinstance(command, Acquire) and command.position is None:
            rejections[key] = CachedRejection(command, now_seconds, monotonic(), result.decision)
        return result
