"""Calendar periods: windows whose boundaries are local times in a time zone."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple

from .errors import format_value
from .period import MONTHS_BY_UNIT, US_BY_UNIT

CALENDAR_UNITS = ("hour", "day", "week", "month", "year")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEFAULT_ANCHOR = datetime(2001, 1, 1)  # a Monday
_MICROSECOND = timedelta(microseconds=1)
_HOUR = timedelta(hours=1)


class CalendarPeriod(NamedTuple):
    """Consecutive windows of one `unit`. `create_calendar_period` validates the fields."""

    unit: str
    timezone: str = "UTC"
    """A canonical name: 'UTC', a fixed offset such as 'UTC+01:00', or an IANA key."""
    anchor: datetime | None = None
    """The local time of one boundary in `timezone`, as a naive datetime."""

    @property
    def period_us(self) -> int:
        """The nominal length: a month is 31 days, and a year is 366."""
        return US_BY_UNIT[self.unit]

    def get_window_bounds(self, epoch_us: int) -> tuple[int, int]:
        """Return the `(start_us, end_us)` for which `start_us <= epoch_us < end_us`."""
        anchor = (self.anchor or _DEFAULT_ANCHOR).replace(tzinfo=_load_zone(self.timezone))
        now = _EPOCH + epoch_us * _MICROSECOND
        if self.unit == "hour":
            start, end = _get_hour_bounds(anchor, now)
        else:
            start, end = _get_date_bounds(anchor, now, self.unit)
        return (start - _EPOCH) // _MICROSECOND, (end - _EPOCH) // _MICROSECOND

    def __str__(self) -> str:
        """Return the text that follows '/' in a rate."""
        zone_text = "" if self.timezone == "UTC" else f" in {self.timezone}"
        if self.anchor is None:
            is_implied = self.timezone == "UTC" and self.unit in MONTHS_BY_UNIT
            return self.unit if is_implied else f"{self.unit} in {self.timezone}"
        if self.anchor.time() == time.min:
            return f"{self.unit}{zone_text} from {self.anchor.date()}"
        anchor = self.anchor.replace(tzinfo=_load_zone(self.timezone))
        is_fixed_offset = self.timezone.startswith("UTC")
        return f"{self.unit}{'' if is_fixed_offset else zone_text} from {anchor.isoformat()}"


def create_calendar_period(
    unit: str, timezone: str | tzinfo | None, anchor: date | str | None
) -> CalendarPeriod:
    """Without `timezone`, the zone is that of an `anchor` datetime, or else UTC."""
    if isinstance(anchor, str):
        anchor = _parse_anchor(anchor)
    if isinstance(anchor, datetime):
        if anchor.utcoffset() is None:
            raise ValueError(
                f"anchor={anchor.isoformat()} is a naive datetime: give it a tzinfo or a UTC "
                f"offset, as in {anchor.isoformat()}+00:00, or use a date"
            )
        zone = _parse_zone(anchor.tzinfo if timezone is None else timezone)
        return CalendarPeriod(unit, str(zone), _convert_to_local_time(anchor, zone))
    if not isinstance(anchor, date | None):
        raise TypeError(f"anchor must be a date or an aware datetime, not {format_value(anchor)}")
    zone = UTC if timezone is None else _parse_zone(timezone)
    return CalendarPeriod(unit, str(zone), datetime.combine(anchor, time.min) if anchor else None)


def _get_date_bounds(anchor: datetime, now: datetime, unit: str) -> tuple[datetime, datetime]:
    """Boundary `index` is `anchor` plus `index` units in local time, so clamping never drifts.

    With `fold=0`, a repeated local time is its first occurrence, and a missing one moves forward
    by the length of the gap. A skipped day has two equal boundaries, which the search passes.
    """

    def get_boundary(index: int) -> datetime:
        if unit in MONTHS_BY_UNIT:
            return _add_months(anchor, index * MONTHS_BY_UNIT[unit]).astimezone(UTC)
        return (anchor + index * mean_length).astimezone(UTC)

    if unit in MONTHS_BY_UNIT:
        mean_length = MONTHS_BY_UNIT[unit] * timedelta(days=365.2425 / 12)
    else:
        mean_length = US_BY_UNIT[unit] * _MICROSECOND
    index = (now - anchor) // mean_length
    while (start := get_boundary(index)) > now:
        index -= 1
    while (end := get_boundary(index + 1)) <= now:
        start, index = end, index + 1
    return start, end


def _get_hour_bounds(anchor: datetime, now: datetime) -> tuple[datetime, datetime]:
    """A boundary is each instant whose local time has the minute and second of `anchor`.

    A repeated hour is therefore two windows. A window is shorter than two hours even if the UTC
    offset changes by a fraction of an hour, so only the offsets two hours from `now` can apply.
    """

    def get_time_since_boundary(instant: datetime) -> timedelta:
        # Subtracting datetimes that have the same `tzinfo` ignores their UTC offsets.
        return (instant.astimezone(anchor.tzinfo) - anchor) % _HOUR

    phases = {get_time_since_boundary(now + hour_count * _HOUR) for hour_count in (-2, 2)}
    candidates = [now - phase + count * _HOUR for phase in phases for count in (-1, 0, 1, 2)]
    boundaries = [instant for instant in candidates if not get_time_since_boundary(instant)]
    return (
        max(boundary for boundary in boundaries if boundary <= now),
        min(boundary for boundary in boundaries if boundary > now),
    )


def _add_months(anchor: datetime, month_count: int) -> datetime:
    """The day is clamped to the last day of the resulting month."""
    year, month_index = divmod(anchor.year * 12 + anchor.month - 1 + month_count, 12)
    result = anchor.replace(year, month_index + 1, 1) + timedelta(days=anchor.day - 1)
    return result if result.day == anchor.day else result - timedelta(days=result.day)


def _parse_anchor(text: str) -> date:
    iso_text = re.sub(r" (?=[Z+-])", "", " ".join(text.upper().split()))
    try:
        return (date if len(iso_text) <= len("YYYY-MM-DD") else datetime).fromisoformat(iso_text)
    except ValueError:
        raise ValueError(
            f"anchor={format_value(text)} is not a valid ISO 8601 date or datetime, such as "
            "2027-01-31 or 2027-01-31T09:30:00+01:00"
        ) from None


def _convert_to_local_time(anchor: datetime, zone: tzinfo) -> datetime:
    # `astimezone` would move a local time that is missing on the anchor's date.
    if anchor.replace(tzinfo=zone).utcoffset() != anchor.utcoffset():
        try:
            anchor = anchor.astimezone(zone)
        except OverflowError:
            raise ValueError(f"anchor={anchor.isoformat()} is out of range in {zone}") from None
    return datetime.combine(anchor.date(), anchor.time().replace(fold=0))


def _parse_zone(timezone: object) -> tzinfo:
    if isinstance(timezone, tzinfo):
        is_fixed_offset = not hasattr(timezone, "key") and timezone.utcoffset(None) is not None
        timezone = time(tzinfo=timezone).strftime("%z") if is_fixed_offset else str(timezone)
    if not isinstance(timezone, str):
        raise TypeError(f"timezone must be a str or a ZoneInfo, not {format_value(timezone)}")
    return _load_zone(timezone)


@lru_cache(1024)
def _load_zone(name: str) -> tzinfo:
    """Return the zone for `name` in any spelling. Its `str` is the canonical name."""
    normalized_name = _normalize_zone_name(name)
    if normalized_name in ("utc", "etc/utc", "z"):
        return UTC
    offset_pattern = r"(?a)(?:utc|gmt)?([+-])([01]?\d|2[0-3])((?::?[0-5]\d){0,2})"
    if match := re.fullmatch(offset_pattern, normalized_name):
        sign, hours, rest = match.groups()
        return time.fromisoformat(f"00{sign}{hours:0>2}{rest.replace(':', '')}").tzinfo or UTC
    from zoneinfo import ZoneInfo

    zone_keys = _load_zone_keys()
    if normalized_name not in zone_keys:
        hint = "write an IANA name such as 'America/Los_Angeles', or an offset such as 'UTC+01:00'"
        raise ValueError(
            f"unknown timezone {format_value(name)}: "
            f"{hint if zone_keys else 'there is no time zone database, so install tzdata'}"
        )
    return ZoneInfo(zone_keys[normalized_name])


@cache
def _load_zone_keys() -> dict[str, str]:
    """Return each IANA key by its normalized name."""
    from zoneinfo import available_timezones

    return {_normalize_zone_name(key): key for key in available_timezones()}


def _normalize_zone_name(name: str) -> str:
    return re.sub(r"[\s_]", "", name.lower())
