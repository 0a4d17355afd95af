"""Validation of keys, costs, integer options and callbacks."""

from math import inf
from operator import index
from typing import SupportsIndex

from .errors import format_value

Key = str | None
MAX_KEY_LENGTH = 4096
MAX_LIMIT = 10**12
MAX_PRIORITY = 9


def validate_key(key: object) -> None:
    if key is None:
        return
    if not isinstance(key, str):
        hint = "decode it" if isinstance(key, bytes) else "for a key pass its str()"
        if isinstance(key, int | float):
            hint = f"for a cost write cost={format_value(key)}, {hint}"
        elif callable(key):
            hint = "a key function works only on a decorator"
        raise TypeError(f"key must be a str or None, not {format_value(key)}: {hint}")
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(
            f"key={key[:20]!r}... has {len(key):,} characters, and the maximum is "
            f"{MAX_KEY_LENGTH:,}: pass a hash of it"
        )


def validate_integer(
    value: object, parameter_name: str, minimum: int = 0, maximum: float = inf
) -> int:
    """Return `value` as an int. A float with no fractional part is accepted."""
    if type(value) is int:
        number = value
    elif isinstance(value, float):
        if not value.is_integer():
            raise ValueError(
                f"{parameter_name} must be an integer, not {format_value(value)}: round it up"
            )
        number = int(value)
    elif isinstance(value, SupportsIndex) and not isinstance(value, bool):
        number = index(value)
    else:
        raise TypeError(f"{parameter_name} must be an int, not {format_value(value)}")
    if not minimum <= number <= maximum:
        bound = f"{minimum} or more" if number < minimum else f"at most {maximum:,}"
        raise ValueError(f"{parameter_name} must be {bound}, not {format_value(number)}")
    return number


def validate_key_and_cost(key: object, cost: object) -> int:
    """Return `cost` as an int."""
    if key is not None and (type(key) is not str or len(key) > MAX_KEY_LENGTH):
        validate_key(key)
    return cost if type(cost) is int and cost >= 0 else validate_integer(cost, "cost")


def validate_priority(priority: object) -> int:
    """Return `priority` as an int."""
    if type(priority) is int and -MAX_PRIORITY <= priority <= MAX_PRIORITY:
        return priority
    if isinstance(priority, float | int) and not abs(priority) <= MAX_PRIORITY:
        raise ValueError(f"priority must be from -9 to 9, not {format_value(priority)}")
    if isinstance(priority, float) and not priority.is_integer():
        raise ValueError(f"priority must be an integer, not {format_value(priority)}")
    return validate_integer(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY)


def is_async_function(function: object) -> bool:
    from inspect import iscoroutinefunction

    return callable(function) and any(map(iscoroutinefunction, (function, type(function).__call__)))


def validate_sync_callable(function: object, parameter_name: str) -> None:
    if not callable(function) or is_async_function(function):
        raise TypeError(
            f"{parameter_name} must be a synchronous function, not {format_value(function)}"
        )
