"""Limits the awaitables that a synchronous function returns, without blocking the event loop."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from types import AsyncGeneratorType, CoroutineType
from typing import Protocol

from ..runtime.events import is_loop_running


class AsyncBlock(Protocol):
    async def __aenter__(self) -> object: ...

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None: ...


def is_deferred_awaitable(result: object) -> bool:
    """Return whether `result` does its work asynchronously, so a wait would block the loop."""
    if isinstance(result, CoroutineType | AsyncGeneratorType):
        return True
    result_type = type(result)
    if hasattr(result_type, "__await__") and not hasattr(result_type, "add_done_callback"):
        return True
    is_async_only = (
        hasattr(result_type, "__await__")
        or (hasattr(result_type, "__aenter__") and not hasattr(result_type, "__enter__"))
        or (hasattr(result_type, "__aiter__") and hasattr(result_type, "add_done_callback"))
    )
    return is_async_only and is_loop_running()


def wrap_awaitable(permit: AsyncBlock, result: object, function: object) -> object:
    """Return `result`, changed to run inside `permit`. Raise if that would change its type."""
    if isinstance(result, CoroutineType):
        return _await_coroutine(permit, result)
    if isinstance(result, AsyncGeneratorType):
        return wrap_async_generator_function(lambda: result, lambda args, kwargs: permit)()
    if isinstance(result, Coroutine):
        result.close()
    elif hasattr(result, "cancel") and not hasattr(result, "get_loop"):
        result.cancel()  # a scheduled RPC of grpc.aio; an asyncio future may have other users
    name = getattr(function, "__qualname__", type(function).__name__)
    raise TypeError(
        f"cannot limit {name}, as the {type(result).__name__} that it returns runs asynchronously: "
        "limit an async def that awaits or enters it, or put `async with limiter:` around that"
    )


async def _await_coroutine(
    permit: AsyncBlock, coroutine: Coroutine[object, object, object]
) -> object:
    try:
        async with permit:
            return await coroutine
    finally:
        coroutine.close()  # in case it never started


def wrap_async_generator_function(
    function: Callable[..., AsyncGenerator[object, object]],
    create_permit: Callable[[tuple[object, ...], dict[str, object]], AsyncBlock],
) -> Callable[..., object]:
    async def limited(*args: object, **kwargs: object) -> AsyncGenerator[object, object]:
        async with create_permit(args, kwargs):
            generator = function(*args, **kwargs)
            step: Awaitable[object] = generator.asend(None)
            while True:  # async generators have no `yield from`
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = generator.asend((yield item))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as error:
                    step = generator.athrow(error)

    return limited
