"""The `Rate` types, and their construction from a limiter's arguments."""

import math
import re
from collections.abc import Sequence
from datetime import date, tzinfo
from typing import Any, NamedTuple, Self, cast

from .calendar_period import CALENDAR_UNITS, CalendarPeriod, create_calendar_period
from .errors import format_value
from .period import (
    MONTHS_BY_UNIT,
    NUMBER_PATTERN,
    UNIT_PATTERN,
    US_BY_UNIT,
    US_PER_SECOND,
    US_PER_YEAR,
    Duration,
    is_in_range,
    parse_duration_us,
    parse_number,
    parse_unit,
)
from .rate_grammar import has_byte_unit as has_byte_unit
from .rate_grammar import parse_clause, split_clauses
from .validation import MAX_LIMIT

MAX_RATES = 16
MAX_TEXT_LENGTH = 1000

Period = float | CalendarPeriod
PeriodSpec = Duration | str | CalendarPeriod
NO_PERIOD = 0.0
"""The period of a `ConcurrencyLimit`."""


class _RateFields(NamedTuple):
    limit: int
    per: float


class Rate(_RateFields):
    """`limit` permits every `per` seconds. A fractional limit becomes 1 per `per / limit`.

    `per` may also be a unit, such as "day". "month" and "year" are calendar periods, and so are
    "hour", "day" and "week" with a `timezone` or an `anchor`.
    """

    fraction: tuple[float, float] | None = None
    """For a fractional limit, `limit` and `per` as they were given."""
    calendar: CalendarPeriod | None = None
    """For a calendar rate, its windows. `per` is then their nominal length."""

    def __new__(
        cls,
        limit: float,
        per: PeriodSpec = 1,
        *,
        timezone: str | tzinfo | None = None,
        anchor: date | str | None = None,
    ) -> "Rate":
        per = _parse_period(per, timezone, anchor)
        if isinstance(per, CalendarPeriod):
            return CalendarRate(limit, per)
        _validate_limit(limit)
        given_period_us = parse_duration_us(per, "per")
        period_us: float = given_period_us
        description = f"{limit!r} per {per!r} s"
        fraction = (float(limit), given_period_us / US_PER_SECOND) if limit % 1 else None
        if fraction:
            limit, period_us = 1, round(period_us / float(limit), 3)
            description += f", which is 1 per {period_us / US_PER_SECOND:g} s"
        if not 1000 <= period_us <= 10 * US_PER_YEAR:
            raise ValueError(f"period must be from 1 ms to 10 years, not {description}")
        rate = super().__new__(cls, int(limit), math.ceil(period_us) / US_PER_SECOND)
        if fraction:
            rate.fraction = fraction
        return rate

    @property
    def period_us(self) -> int:
        return round(self.per * US_PER_SECOND)

    def __str__(self) -> str:
        """Return text that parses to this rate."""
        is_plain_fraction = self.fraction and re.fullmatch(r"\d+\.\d+", repr(self.fraction[0]))
        limit, per = self.fraction if self.fraction and is_plain_fraction else self
        for unit in ("d", "h", "min", "s", "ms"):
            unit_count, remainder = divmod(round(per * US_PER_SECOND), US_BY_UNIT[unit])
            if not remainder:
                return f"{limit}/{'' if unit_count == 1 else unit_count}{unit}"
        return f"{limit}/{per:.6f}".rstrip("0") + "s"

    @staticmethod
    def parse(text: str) -> "Rate":
        """Parse one rate, such as '10/s' or '5 per 2 seconds'."""
        first, *others = parse_rates(text)
        if others:
            raise ValueError(f"{text!r} holds several rates: parse each, or pass it to a limiter")
        return first


class CalendarRate(Rate):
    """`limit` permits in each window of `calendar`. `Rate(...)` returns it."""

    calendar: CalendarPeriod

    def __new__(cls, limit: float, calendar: CalendarPeriod) -> Self:
        limit = _validate_integer_limit(limit, f"the calendar period {str(calendar)!r}")
        rate = tuple.__new__(cls, (limit, calendar.period_us / US_PER_SECOND))
        rate.calendar = calendar
        return rate

    def __getnewargs__(self) -> tuple[int, CalendarPeriod]:
        return self.limit, self.calendar

    def _replace(self, **changes: Any) -> Any:
        return Rate(**{"limit": self.limit, "per": self.calendar, **changes})

    __replace__ = _replace

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rate) and self.__getnewargs__() == (other.limit, other.calendar)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.limit, self.calendar))

    def __str__(self) -> str:
        return f"{self.limit}/{self.calendar}"

    def __repr__(self) -> str:
        return f"Rate.parse({str(self)!r})"


class ConcurrencyLimit(Rate):
    """At most `limit` slots held at once."""

    def __new__(cls, limit: float) -> Self:
        limit = _validate_integer_limit(limit, "a concurrency limit")
        return tuple.__new__(cls, (limit, NO_PERIOD))

    def __getnewargs__(self) -> tuple[int]:
        return (self.limit,)

    def __str__(self) -> str:
        return f"{self.limit} concurrent"

    def __repr__(self) -> str:
        return f"ConcurrencyLimit({self.limit})"


RateSpec = float | str | Rate | Sequence[str | Rate]


def parse_rates(
    spec: RateSpec, per: PeriodSpec | None = None, default_per: Period | None = 1
) -> list[Rate]:
    """Parse a limiter's `rate` argument.

    A number without a period gets `per`, or else `default_per`, which is None where several
    periods would be possible, and `NO_PERIOD` for a `ConcurrencyLimit`. Only `per` conflicts with
    a rate that has its own period.
    """
    if isinstance(spec, str):
        if len(spec) > MAX_TEXT_LENGTH:
            raise ValueError(f"rate={spec[:20]!r}... is over {MAX_TEXT_LENGTH} characters")
        rates = [_parse_rate(clause, spec, per, default_per) for clause in split_clauses(spec)]
    elif isinstance(spec, Rate):
        if per is not None:
            raise ValueError(f"rate={spec!r} has its own period: omit per={per!r}")
        rates = [spec]
    elif isinstance(spec, list | tuple):
        validate_rate_count(len(spec))
        if not all(isinstance(item, str | Rate) for item in spec):
            raise TypeError(
                f"rate must list items like '5/2s' or Rate(5, 2), not {format_value(spec)}"
            )
        rates = [rate for item in spec for rate in parse_rates(item, per, default_per)]
    else:
        rates = [_add_period(cast(float, spec), per, default_per)]
    if not rates:
        raise ValueError(f"there is no rate in rate={spec!r}: write one such as '10/s'")
    return rates


def validate_rate_count(count: int) -> None:
    if count > MAX_RATES:
        raise ValueError(f"a limiter takes up to {MAX_RATES} rates, not {count}")


def get_common_period(rates: Sequence[Rate]) -> Period | None:
    """Return the calendar, or the seconds as given, that all of `rates` have, if there is one."""
    periods = {rate.calendar or (rate.fraction or rate)[1] for rate in rates}
    return periods.pop() if len(periods) == 1 else None


def is_rate_string(value: object) -> bool:
    """Return whether `value` is text in which each rate is more than a bare number."""
    try:
        return isinstance(value, str) and bool(parse_rates(value, default_per=None))
    except ValueError:
        return False


def _validate_limit(limit: float) -> None:
    if isinstance(limit, bool) or not hasattr(limit, "__float__"):
        raise TypeError(f"rate must be like 100 or '100/s', not {format_value(limit)}")
    if not is_in_range(limit, 0, MAX_LIMIT):
        raise ValueError(f"limit must be from 0 to 10**12, not {format_value(limit)}")


def _validate_integer_limit(limit: float, context: str) -> int:
    _validate_limit(limit)
    if limit % 1:
        raise ValueError(f"limit must be an integer for {context}, not {format_value(limit)}")
    return int(limit)


def _parse_period(
    per: PeriodSpec, timezone: str | tzinfo | None, anchor: date | str | None
) -> Duration | CalendarPeriod:
    has_calendar_option = timezone is not None or anchor is not None
    period: Duration | CalendarPeriod
    if isinstance(per, str):
        match = re.fullmatch(rf"(?:({NUMBER_PATTERN})\s*)?({UNIT_PATTERN})", per.strip())
        if not match:
            raise ValueError(
                f"per must be seconds or a unit such as 'day' or '5 min', not {format_value(per)}"
            )
        unit_count, unit = parse_number(match[1] or "1"), parse_unit(match[2])
        if unit in MONTHS_BY_UNIT or (has_calendar_option and unit in CALENDAR_UNITS):
            if unit_count != 1:
                raise ValueError(
                    f"{format_value(per)} is a multiple of a calendar unit, which is unsupported: "
                    f"write one {'day' if (unit_count, unit) == (24, 'hour') else unit}, "
                    "or a fixed length such as '90d' with no zone or anchor"
                )
            return create_calendar_period(unit, timezone, anchor)
        period = unit_count * US_BY_UNIT[unit] / US_PER_SECOND
    else:
        period = per
    if has_calendar_option:
        name, value = ("anchor", anchor) if timezone is None else ("timezone", timezone)
        raise ValueError(
            f"{name}={format_value(str(value))} needs the period 'hour', 'day', 'week', 'month' "
            f"or 'year', not {format_value(per)}"
        )
    return period


def _add_period(limit: float, per: PeriodSpec | None, default_per: Period | None) -> Rate:
    if per is not None:
        return Rate(limit, per)
    if default_per is None:
        _validate_limit(limit)
        raise ValueError(
            f"{float(limit):g} needs a period, since rate has several: "
            f"write it like '{float(limit):g}/min'"
        )
    return ConcurrencyLimit(limit) if default_per == NO_PERIOD else Rate(limit, default_per)


def _parse_rate(clause: str, text: str, per: PeriodSpec | None, default_per: Period | None) -> Rate:
    try:
        limit, is_concurrent, period, timezone, anchor = parse_clause(clause)
        if not (period or is_concurrent):
            return _add_period(limit, per, default_per)
        if per is not None:
            raise ValueError(f"it has {'its own' if period else 'no'} period, so omit per={per!r}")
        if period:
            return Rate(limit, period, timezone=timezone, anchor=anchor)
        return ConcurrencyLimit(limit)
    except ValueError as error:
        context = "" if clause == text.strip() else f" in {text!r}"
        raise ValueError(f"cannot parse the rate {clause!r}{context}: {error}") from None
