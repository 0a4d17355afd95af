"""An iterator that waits for a permit before it yields each item."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Generic, Self, TypeVar, cast

from ..core.validation import Key, validate_key_and_cost
from ..runtime.events import EventFactory, TaskEvent, ThreadEvent, require_asyncio, run_sync
from .binding import BindingOwner
from .decorators import validate_sources
from .permit import CostSource, KeySource
from .waiter import PermitRequest, Waiter

T = TypeVar("T")


class ThrottledIterator(Generic[T]):
    """Fetches each item before it waits, so that reaching the end costs no permit."""

    def __init__(
        self,
        limiter: BindingOwner,
        iterable: Iterable[T] | AsyncIterable[T],
        key: KeySource,
        cost: CostSource,
        priority: int,
    ) -> None:
        validate_sources(key, cost)
        self._limiter, self._iterable, self._key, self._cost = limiter, iterable, key, cost
        self._priority = priority
        self._fixed_request = None if callable(key) or callable(cost) else (key, cost)
        self._iterator: Iterator[T] | None = None
        self._async_iterator: AsyncIterator[T] | None = None
        self._pending_items: list[T] = []  # an item whose wait was cancelled or interrupted

    if TYPE_CHECKING:  # see `SizedThrottledIterator`

        def __len__(self) -> int: ...

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = iter(cast(Iterable[T], self._iterable))
        item = self._pending_items.pop() if self._pending_items else next(self._iterator)
        key, cost = self._fixed_request or self._compute_key_and_cost(item)
        if not self._limiter._consume_unless_queued(key, cost, bool):
            run_sync(self._wait(ThreadEvent, item, key, cost))
        return item

    async def __anext__(self) -> T:
        require_asyncio()
        if self._pending_items:
            item = self._pending_items.pop()
        elif hasattr(self._iterable, "__aiter__"):
            if self._async_iterator is None:
                self._async_iterator = aiter(cast(AsyncIterable[T], self._iterable))
            item = await anext(self._async_iterator)
        else:
            if self._iterator is None:
                self._iterator = iter(self._iterable)
            try:
                item = next(self._iterator)
            except StopIteration:
                raise StopAsyncIteration from None
        key, cost = self._fixed_request or self._compute_key_and_cost(item)
        if not self._limiter._consume_unless_queued(key, cost, bool):
            await self._wait(TaskEvent, item, key, cost)
        return item

    def _compute_key_and_cost(self, item: T) -> tuple[Key, int]:
        key = self._key(item) if callable(self._key) else self._key
        cost = self._cost(item) if callable(self._cost) else self._cost
        return key, validate_key_and_cost(key, cost)

    async def _wait(self, event_factory: EventFactory, item: T, key: Key, cost: int) -> None:
        try:
            request = PermitRequest(self._limiter, key, cost, None)
            await Waiter(event_factory, [request], self._priority).wait()
        except BaseException:
            self._pending_items.append(item)
            raise


class SizedThrottledIterator(ThrottledIterator[T]):
    """Has its iterable's length, for progress bars."""

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))
