"""Durations. The public API takes seconds; internally they are integer microseconds."""

import re
from datetime import timedelta
from math import inf
from typing import cast

from .errors import format_value

US_PER_SECOND = 1_000_000
US_PER_YEAR = 366 * 86_400 * US_PER_SECOND

Duration = float | timedelta

NUMBER_PATTERN = r"[\d.][\d.,_]*"
UNIT_PATTERN = r"[^\W\d_]+"

_UNITS = [
    (1000, "millisecond ms msec msecs milliseconds"),
    (US_PER_SECOND, "second s sec secs seconds"),
    (60 * US_PER_SECOND, "minute m min mins minutes"),
    (3600 * US_PER_SECOND, "hour h hr hrs hours"),
    (86_400 * US_PER_SECOND, "day d days"),
    (7 * 86_400 * US_PER_SECOND, "week w wk wks weeks"),
    (31 * 86_400 * US_PER_SECOND, "month mo mon mos months"),
    (US_PER_YEAR, "year y yr yrs years"),
]
"""Each unit's nominal length and its spellings, of which the first is canonical."""
_UNIT_BY_SPELLING = {name: names.split()[0] for _, names in _UNITS for name in names.split()}
US_BY_UNIT = {name: unit_us for unit_us, names in _UNITS for name in names.split()}
MONTHS_BY_UNIT = {"month": 1, "year": 12}
"""The units that have no fixed length."""


def is_in_range(number: float, minimum: int, maximum: int) -> bool:
    try:
        return minimum <= number <= maximum
    except ArithmeticError:  # comparing a Decimal NaN raises
        return False


def parse_duration_us(duration: object, parameter_name: str) -> int:
    """Convert a number of seconds or a timedelta to microseconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not hasattr(duration, "__float__"):
        raise TypeError(
            f"{parameter_name} must be a number of seconds or a timedelta, "
            f"not {format_value(duration)}"
        )
    seconds = cast(float, duration)
    if not is_in_range(seconds, 0, 10 * US_PER_YEAR // US_PER_SECOND):
        raise ValueError(
            f"{parameter_name} must be from 0 seconds to 10 years, not {format_value(seconds)}"
        )
    return round(float(seconds) * US_PER_SECOND)


def parse_timeout_us(timeout: Duration | None) -> int | None:
    """Return None if there is no timeout."""
    return None if timeout is None or timeout == inf else parse_duration_us(timeout, "timeout")


def parse_duration_option_us(value: object, parameter_name: str) -> int:
    """Convert a number of seconds, a timedelta, or text such as '1h30m' to microseconds."""
    if not isinstance(value, str):
        return parse_duration_us(value, parameter_name)
    try:
        return parse_duration_us(_parse_duration_seconds(value), "it")
    except ValueError as error:
        raise ValueError(f"cannot parse {parameter_name}={format_value(value)}: {error}") from None


def parse_unit(spelling: str) -> str:
    """Return the canonical name of a unit."""
    if spelling == "M":
        raise ValueError("the unit 'M' is ambiguous (write min or month)")
    if spelling.lower() not in _UNIT_BY_SPELLING:
        raise ValueError(
            f"unknown unit {format_value(spelling)} (use ms, s, min, h, d, week, month or year)"
        )
    return _UNIT_BY_SPELLING[spelling.lower()]


def parse_number(digits: str, exponent: str = "") -> float:
    # '1,5' and '1.000' have different values in English and in German notation.
    has_valid_commas = re.fullmatch(r"[^,]*|[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits)
    if not has_valid_commas or re.fullmatch(r"[1-9]\d{0,2}\.\d\d0", digits):
        raise ValueError(f"{digits!r} is ambiguous (write 1500 or 1.5, and join rates with ';')")
    return float(digits.replace(",", "") + exponent)


def _parse_duration_seconds(text: str) -> float:
    text = " ".join(text.split())
    if re.fullmatch(NUMBER_PATTERN, text):
        return parse_number(text)
    term_pattern = f"({NUMBER_PATTERN}) ?({UNIT_PATTERN}) ?"
    if not re.fullmatch(f"(?:{term_pattern})+", text):
        raise ValueError("write a duration such as '90', '15 min' or '1h30m'")
    terms, total_us = re.findall(term_pattern, text), 0.0
    for digits, spelling in terms:
        unit = parse_unit(spelling.lower() if len(terms) > 1 else spelling)  # '1H30M' is minutes
        if unit in MONTHS_BY_UNIT:
            raise ValueError(f"a {unit} has no fixed length (write days, as in '30d')")
        total_us += parse_number(digits) * US_BY_UNIT[unit]
    return total_us / US_PER_SECOND
