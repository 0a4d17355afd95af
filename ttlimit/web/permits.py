"""The permits of one admitted request, from its admission to the end of its response."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence

from .. import Decision, Permit
from ..limiter.permit import end_block
from ..runtime.events import TaskEvent
from ..storage.commands import PendingUpdate, apply_updates, submit_updates
from .bound_policy import BoundPolicy
from .responses import QuotaStatus, build_ietf_headers, response_headers

PolicyPermit = tuple[BoundPolicy, Permit]
"""A policy, and the request's permit on its limiter."""


class RequestPermits(list[PolicyPermit]):
    """A front end calls `apply_status` and `build_headers`, and at the end `release`."""

    depends_on_status = False
    """If False, `apply_status` returns nothing, and callers need not determine the status."""
    holds_slots = False
    quota_statuses: Sequence[QuotaStatus] = ()
    """The items of the IETF header fields, if a policy has that style."""

    def get_header_decision(self) -> Decision | None:
        """Return the decision with the lowest `remaining`, of those that the headers report."""
        lowest = None
        for bound_policy, permit in self:
            if bound_policy.has_legacy_headers:
                decision = permit.decision
                if lowest is None or decision.remaining < lowest.remaining:
                    lowest = decision
        return lowest

    def build_headers(self) -> dict[str, str]:
        decision = self.get_header_decision()
        headers = {} if decision is None else response_headers(decision)
        return headers | build_ietf_headers(self.quota_statuses) if self.quota_statuses else headers

    def apply_status(self, status: int) -> list[PendingUpdate]:
        """Return the updates that `reset_if` and `count_if` ask for."""
        updates = []
        for bound_policy, permit in self if self.depends_on_status else ():
            if permit.is_held and bound_policy.policy.resets_on_status(status):
                updates += permit.reset_key()
            elif not bound_policy.policy.counts_status(status):
                updates += permit.cancel()
        return updates

    def release(self, keeps_refundable: bool = False) -> list[PendingUpdate]:
        """Return the updates that free the slots and settle the costs. It may be called again.

        With `keeps_refundable`, the permits whose policy still needs the status stay held.
        """
        updates = []
        for bound_policy, permit in self:
            if not (keeps_refundable and bound_policy.policy.depends_on_status):
                updates += permit.release()
        return updates

    def release_and_wait(self) -> None:
        """For a thread. The wait is bounded, since a finalizer may close a response."""
        if updates := self.release():
            end_block(updates, GeneratorExit)

    def cancel_all(self) -> list[PendingUpdate]:
        """Remove every permit, and return the updates that refund them."""
        updates = [update for _, permit in self for update in permit.cancel()]
        self.clear()
        self.quota_statuses = ()
        return updates


class PermitHolder:
    """Releases the permits when it is closed, or dropped with a response that was never sent."""

    def __init__(self, permits: RequestPermits) -> None:
        self._permits = permits

    def close(self) -> None:
        self._permits.release_and_wait()

    def __del__(self) -> None:
        submit_updates(self._permits.release())


class StreamedBody(PermitHolder):
    def __init__(self, permits: RequestPermits, chunks: Iterable[bytes]) -> None:
        self._permits, self._chunks = permits, chunks

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._chunks
        finally:
            self._permits.release_and_wait()

    def close(self) -> None:
        """The body's own cleanup runs first, since it may set `permit.cost`."""
        try:
            if close_chunks := getattr(self._chunks, "close", None):
                close_chunks()
        finally:
            super().close()


class AsyncStreamedBody(PermitHolder):
    def __init__(self, permits: RequestPermits, chunks: AsyncIterable[bytes]) -> None:
        self._permits, self._chunks = permits, chunks

    async def __aiter__(self) -> AsyncIterator[bytes]:
        from asyncio import current_task  # a WSGI app need not import it

        # After a disconnect the sending task is cancelled, and nothing closes the response.
        permits, task = self._permits, current_task()
        assert task is not None
        task.add_done_callback(lambda task: submit_updates(permits.release()))
        async for chunk in self._chunks:
            yield chunk
        await apply_updates(TaskEvent, permits.release())
