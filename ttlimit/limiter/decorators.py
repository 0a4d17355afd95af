"""Wraps a function in one of the same kind, which runs each call inside a permit."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial, wraps
from types import FunctionType, GeneratorType
from typing import Annotated, Any, NoReturn, Protocol, Self, TypeVar, cast

from ..core.errors import format_value
from ..core.rate import is_rate_string
from ..core.validation import Key, is_async_function, validate_key_and_cost
from ..runtime.events import ThreadEvent, is_loop_running, require_asyncio, run_sync
from ..storage.commands import PendingUpdate, apply_updates
from .awaitables import (
    AsyncBlock,
    is_deferred_awaitable,
    wrap_async_generator_function,
    wrap_awaitable,
)
from .binding import BindingOwner

F = TypeVar("F", bound=Callable[..., object])
Args = tuple[object, ...]
Kwargs = dict[str, object]
_STACK_ATTRIBUTE = "_ttlimit_stack"


class _RejectFastAPIDependency:
    """FastAPI would treat a limiter's `function` parameter as a query field, and return 422."""

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> NoReturn:
        raise TypeError(
            "a limiter is not a FastAPI dependency: write Depends(guard('10/min')), with a Guard "
            "from ttlimit.web.fastapi"
        )


Decorated = Annotated[F, _RejectFastAPIDependency()]


class Block(AsyncBlock, Protocol):
    def __enter__(self) -> object: ...

    def __exit__(self, error_type: object, error: object, traceback: object) -> None: ...

    def cancel(self) -> list[PendingUpdate]: ...


class PermitSpec(Block, Protocol):
    """A `Permit` used as a decorator. Its key and cost may be functions."""

    limiter: BindingOwner
    key: Key
    estimated_cost: int
    from_exit: bool
    holds_slots: bool

    def create_permit(self, args: Args, kwargs: Kwargs) -> Self: ...


Spec = TypeVar("Spec", bound=PermitSpec)
PermitFactory = Callable[[Args, Kwargs], Block]
FastPathAcquire = Callable[[], object]
"""Charges a call and returns a true value if it can do so without creating a permit."""


def decorate(function: F, specs: Sequence[Spec], combine: Callable[[list[Spec]], Block]) -> F:
    """Limiters stacked directly on each other are merged, and their permits go to `combine`."""
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorate(function.__func__, specs, combine)))
    _validate_function(function)
    for spec in specs:
        _validate_spec(spec)
    inner = function
    # `functools.wraps` copies the attribute to other decorators' wrappers, so it names its owner.
    if isinstance(function, FunctionType) and (stack := vars(function).get(_STACK_ATTRIBUTE)):
        owner, stacked_function, stacked_specs = stack
        if owner is function:
            inner, specs = stacked_function, [*specs, *stacked_specs]
    first, *others = specs

    def create_composite(args: Args, kwargs: Kwargs) -> Block:
        return combine([spec.create_permit(args, kwargs) for spec in specs])

    limiter, key, cost = first.limiter, first.key, first.estimated_cost
    holds_slots = any(spec.holds_slots for spec in specs)
    try_fast_path: FastPathAcquire = partial(limiter._consume_unless_queued, key, cost, bool)
    if others or first.from_exit or holds_slots or callable(key) or callable(cost):
        try_fast_path = bool  # which returns False
    elif key is None and cost == 1:
        try_fast_path = limiter._try_fast_path
    create_permit = create_composite if others else first.create_permit
    wrapper = wraps(function)(_wrap_function(inner, create_permit, try_fast_path, holds_slots))
    setattr(wrapper, _STACK_ATTRIBUTE, (wrapper, inner, specs))
    return cast(F, wrapper)


def _validate_function(function: object) -> None:
    if isinstance(function, type) and function.__module__ != "builtins":
        raise TypeError(
            f"cannot limit the class {function.__name__}: put the limiter on each method that "
            "should take a permit"
        )
    if not callable(function):
        hint = "write @limiter or @limiter.limit(...) directly on a def"
        if is_rate_string(function):
            hint = f"for another rate write @limiter.with_rate({format_value(function)})"
        raise TypeError(f"cannot limit {format_value(function)}: {hint}")


def _validate_spec(spec: PermitSpec) -> None:
    validate_sources(spec.key, spec.estimated_cost)
    if is_rate_string(spec.key):
        raise TypeError(
            f"limit({spec.key!r}) would use that text as the key, and not change the rate: "
            f"write @limiter.with_rate({spec.key!r})"
        )


def validate_sources(key: object, cost: object) -> None:
    """Validate a key and a cost, either of which may be a function that returns it."""
    validate_key_and_cost(None if callable(key) else key, 1 if callable(cost) else cost)
    for name, source in [("key", key), ("cost", cost)]:
        if callable(source) and is_async_function(source):
            raise TypeError(
                f"the {name} function cannot be async: make it synchronous, or await it first "
                f"and use `async with limiter.limit({name}=...)`"
            )


def reject_missing_parentheses(key: Callable[..., object] | str) -> None:
    """Raise for `@limiter.limit`, where `key` is the function that the caller is defining."""
    import inspect

    code = getattr(inspect.unwrap(key), "__code__", None) if callable(key) else None
    frame = sys._getframe(2)
    if code and code.co_name != "<lambda>" and code in frame.f_code.co_consts:
        last_line = max(line or 0 for _, _, line in code.co_lines())
        if code.co_firstlineno <= frame.f_lineno <= last_line:
            raise TypeError(
                "@limiter.limit needs parentheses: write @limiter or @limiter.limit(...)"
            )


def _wrap_function(
    function: Callable[..., Any],
    create_permit: PermitFactory,
    try_fast_path: FastPathAcquire,
    holds_slots: bool,
) -> Callable[..., object]:
    import inspect

    async def limited_coroutine(*args: object, **kwargs: object) -> object:
        require_asyncio()
        if try_fast_path():
            return await function(*args, **kwargs)
        async with create_permit(args, kwargs):
            return await function(*args, **kwargs)

    candidates = function, type(function).__call__
    if is_async_function(function):
        return limited_coroutine
    if any(map(inspect.isgeneratorfunction, candidates)):
        return _wrap_generator_function(function, create_permit)
    if any(map(inspect.isasyncgenfunction, candidates)):
        return wrap_async_generator_function(function, create_permit)
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    wraps_async_code = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
    return _wrap_sync_function(
        function, create_permit, try_fast_path, wraps_async_code, holds_slots
    )


def _wrap_generator_function(
    function: Callable[..., Any], create_permit: PermitFactory
) -> Callable[..., object]:
    def limited_generator(*args: object, **kwargs: object) -> Generator[object, object, object]:
        with create_permit(args, kwargs):
            return (yield from function(*args, **kwargs))

    return limited_generator


def _is_unstarted_generator(result: object) -> bool:
    from inspect import GEN_CREATED, getgeneratorstate

    return isinstance(result, GeneratorType) and getgeneratorstate(result) == GEN_CREATED


def _wrap_sync_function(
    function: Callable[..., object],
    create_permit: PermitFactory,
    try_fast_path: FastPathAcquire,
    returns_deferred: bool,
    holds_slots: bool,
) -> Callable[..., object]:
    """It may return an awaitable, as many SDKs' async methods do. Only its results show that.

    A slot must also be held while a returned generator runs.
    """
    last_result_type: type | None = None  # None unless the last result was a plain value

    def limited(*args: object, **kwargs: object) -> object:
        if last_result_type and try_fast_path():
            result = function(*args, **kwargs)
            return (
                result if type(result) is last_result_type else inspect_result(result, args, kwargs)
            )
        permit = create_permit(args, kwargs)
        if returns_deferred and is_loop_running():  # a wait would block it
            result = function(*args, **kwargs)
            if not is_deferred_awaitable(result):
                with permit:
                    pass
            return inspect_result(result, args, kwargs)
        with permit:
            result = function(*args, **kwargs)
            if type(result) is last_result_type:
                return result
            if is_deferred_awaitable(result) or is_deferred_generator(result):
                run_sync(apply_updates(ThreadEvent, permit.cancel()))  # the result takes its own
        return inspect_result(result, args, kwargs)

    def is_deferred_generator(result: object) -> bool:
        return holds_slots and _is_unstarted_generator(result)

    def inspect_result(result: object, args: Args, kwargs: Kwargs) -> object:
        nonlocal last_result_type, returns_deferred
        returns_deferred = is_deferred_awaitable(result)
        is_plain = not (returns_deferred or (holds_slots and isinstance(result, GeneratorType)))
        last_result_type = type(result) if is_plain else None
        if returns_deferred:
            return wrap_awaitable(create_permit(args, kwargs), result, function)
        if is_deferred_generator(result):
            permit = create_permit(args, kwargs)
            return _wrap_generator_function(lambda: result, lambda args, kwargs: permit)()
        return result

    return limited
