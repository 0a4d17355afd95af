"""One call of a client's transport, which may send no request, one, or several.

A caching transport sends none, and a retrying one several, so each `RequestAttempt` starts where
the library sends to the network. A mock or in-process transport never gets there. So until a
transport is known to, or to be a cache, the exchange acquires the first attempt's permits itself.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar

from ..runtime.events import EventFactory
from ..storage.commands import apply_updates, submit_updates
from .attempt import RequestAttempt, RequestRequeued
from .client_limit import ClientLimits

Response = TypeVar("Response")
CACHE_PACKAGES = ("cachecontrol.", "hishel.")


class TransportProfile:
    __slots__ = ("uses_network",)

    def __init__(self, transport: object) -> None:
        self.uses_network = type(transport).__module__.startswith(CACHE_PACKAGES)
        """Whether its last response came from the network or from a cache."""


class Exchange:
    __slots__ = (
        "_last_attempt",
        "_profile",
        "_reserved_attempt",
        "has_used_network",
        "limits",
        "request",
    )

    def __init__(self, limits: ClientLimits, request: object, profile: TransportProfile) -> None:
        self.limits, self.request, self._profile = limits, request, profile
        self._reserved_attempt: RequestAttempt | None = None
        self._last_attempt: RequestAttempt | None = None
        self.has_used_network = False

    async def start(self, event_factory: EventFactory) -> None:
        if not self._profile.uses_network:
            self._reserved_attempt = attempt = RequestAttempt(self.limits, self.request)
            await attempt.acquire(event_factory)

    async def create_attempt(self, event_factory: EventFactory) -> RequestAttempt:
        """Return the attempt for a request that the transport is about to send to the network."""
        self.has_used_network = self._profile.uses_network = True
        if self._last_attempt:
            await self._last_attempt.release_for_retry(event_factory)
        attempt, self._reserved_attempt = self._reserved_attempt, None
        self._last_attempt = attempt or RequestAttempt(self.limits, self.request)
        return self._last_attempt

    async def finish_locally(
        self, event_factory: EventFactory, is_cached: bool
    ) -> RequestAttempt | None:
        """For a response that used no network: return the attempt that it counts as, if any."""
        attempt, self._reserved_attempt = self._reserved_attempt, None
        self._profile.uses_network = is_cached
        if not is_cached:
            attempt = attempt or RequestAttempt(self.limits, self.request)
            await attempt.acquire(event_factory)
            return attempt
        if attempt:
            await apply_updates(event_factory, attempt.cancel())
        return None

    def abort(self) -> None:
        """The call has raised, so its caller gets no response to close."""
        if attempt := self._reserved_attempt or self._last_attempt:
            submit_updates(attempt.release())


current_exchange: ContextVar[Exchange | None] = ContextVar("current_exchange", default=None)


async def send_attempt(
    event_factory: EventFactory, attempt: RequestAttempt, send: Callable[[], Awaitable[Response]]
) -> Response:
    """Acquire the attempt's permits and call `send`, again each time that it is requeued."""
    try:
        while True:
            await attempt.acquire(event_factory)
            try:
                return await send()
            except RequestRequeued:
                pass
    except BaseException:
        submit_updates(attempt.release())
        raise


def patch_method(owner: type, name: str, replacement: Callable[..., object]) -> None:
    """Set a method of a library's class, unless it is already patched."""
    if not hasattr(getattr(owner, name), "limits_requests"):
        vars(replacement)["limits_requests"] = True
        setattr(owner, name, replacement)
