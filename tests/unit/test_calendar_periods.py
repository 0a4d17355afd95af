"""The window boundaries of calendar rates."""

import calendar
import random
from bisect import bisect_right
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

import pytest

from tests.support.helpers import SCALE
from ttlimit import Rate

UNITS = ["hour", "day", "week", "month", "year"]
HOUR_SECONDS, DAY_SECONDS = 3600, 86_400
YEAR_SECONDS = 365 * DAY_SECONDS
MIN_SECONDS, MAX_SECONDS = (int(datetime(y, 1, 1, tzinfo=UTC).timestamp()) for y in (1900, 2200))


def parse_epoch_us(text):
    return round(datetime.fromisoformat(text).timestamp()) * 10**6


def get_offset_seconds(zone, epoch_seconds):
    return int(datetime.fromtimestamp(epoch_seconds, zone).utcoffset().total_seconds())


def list_transitions(zone, start_seconds, end_seconds, step_seconds):
    """Return the first second of each new UTC offset that sampling at `step_seconds` finds."""
    samples = range(start_seconds, end_seconds + step_seconds, step_seconds)
    offsets = [(sample, get_offset_seconds(zone, sample)) for sample in samples]
    return [
        low
        + bisect_right(range(low, high), False, key=lambda s: get_offset_seconds(zone, s) != old)
        for (low, old), (high, new) in pairwise(offsets)
        if old != new
    ]


def list_hour_boundaries(zone, anchor, epoch_seconds):
    """Return both occurrences of each nearby local time with the anchor's minute, if it exists."""
    local_times = {
        datetime.fromtimestamp(epoch_seconds + hour_count * HOUR_SECONDS, zone).replace(
            minute=anchor.minute, second=anchor.second, tzinfo=None
        )
        + timedelta(hours=local_hour_count)
        for hour_count in range(-2, 3)
        for local_hour_count in (-1, 0, 1)
    }
    return [
        boundary
        for local_time in local_times
        for boundary in (local_time.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if datetime.fromtimestamp(boundary, zone).replace(tzinfo=None) == local_time
    ]


def list_date_boundaries(unit, zone, anchor, epoch_seconds):
    today = datetime.fromtimestamp(epoch_seconds, zone).date()
    if unit in ("day", "week"):
        dates = [today + timedelta(day_count) for day_count in range(-9, 10)]
        dates = [each for each in dates if unit == "day" or each.weekday() == anchor.weekday()]
    else:
        dates = [
            date(year, month, min(anchor.day, calendar.monthrange(year, month)[1]))
            for year in range(today.year - 2, today.year + 3)
            for month in (range(1, 13) if unit == "month" else [anchor.month])
            if unit == "year" or abs((year - today.year) * 12 + month - today.month) <= 2
        ]
    return [datetime.combine(each, anchor.time(), zone).timestamp() for each in dates]


def get_expected_bounds(unit, zone, anchor, epoch_seconds):
    """The oracle: enumerate the nearby boundaries, and select the two around `epoch_seconds`."""
    if unit == "hour":
        boundaries = sorted(list_hour_boundaries(zone, anchor, epoch_seconds))
    else:
        boundaries = sorted(list_date_boundaries(unit, zone, anchor, epoch_seconds))
    index = bisect_right(boundaries, epoch_seconds)
    return int(boundaries[index - 1]) * 10**6, int(boundaries[index]) * 10**6


def generate_target_seconds(rng, zone):
    """Return the largest offset change of `zone`, random transitions, and random month ends."""
    coarse_transitions = list_transitions(zone, MIN_SECONDS, 60 * YEAR_SECONDS, 3 * YEAR_SECONDS)
    coarse_transitions.sort(
        key=lambda s: abs(get_offset_seconds(zone, s) - get_offset_seconds(zone, s - 1))
    )
    targets = coarse_transitions[-1:]
    for _ in range(SCALE):
        start_seconds = rng.randrange(-30 * YEAR_SECONDS, 70 * YEAR_SECONDS)
        end_seconds = start_seconds + YEAR_SECONDS
        transitions = list_transitions(zone, start_seconds, end_seconds, 60 * DAY_SECONDS)
        month_end = datetime(rng.randrange(1900, 2200), rng.randint(1, 12), 1, tzinfo=zone)
        targets += [*(transitions or coarse_transitions[:1]), int(month_end.timestamp())]
    return targets


def generate_anchor(rng, zone, target_seconds):
    """Return None, a date late in a month, or a datetime near the target's local time."""
    local_time = datetime.fromtimestamp(target_seconds - 1, zone)
    return rng.choice(
        [
            None,
            date(rng.choice([1904, 2028, 2196]), rng.randint(2, 12), 1)
            - timedelta(rng.randint(1, 3)),
            local_time + timedelta(seconds=rng.choice([1, rng.randint(-4000, 4000)])),
        ]
    )


def test_window_bounds_match_oracle_in_every_zone():
    zone_keys = sorted(available_timezones())
    assert zone_keys
    for zone in map(ZoneInfo, zone_keys):
        rng = random.Random(zone.key)
        for target_seconds in generate_target_seconds(rng, zone):
            for unit in UNITS:
                anchor = generate_anchor(rng, zone, target_seconds)
                rate = Rate(1, unit, timezone=zone, anchor=anchor)
                assert Rate.parse(str(rate)) == rate
                if not isinstance(anchor, datetime):
                    anchor = datetime.combine(anchor or date(2024, 1, 1), time.min)  # a Monday
                seconds = target_seconds + rng.choice([-1, 0, rng.randint(-5400, 5400)])
                start_us, end_us = expected = get_expected_bounds(unit, zone, anchor, seconds)
                get_bounds, context = rate.calendar.get_window_bounds, (rate, seconds)
                for epoch_us in (start_us, seconds * 10**6, end_us - 1):
                    assert get_bounds(epoch_us) == expected, context
                assert get_bounds(start_us - 1)[1] == start_us, context
                assert get_bounds(end_us)[0] == end_us, context
                assert unit != "hour" or end_us - start_us < 2 * HOUR_SECONDS * 10**6, context


CONSECUTIVE_BOUNDARIES = {
    "month": "1969-12-01T00Z 1970-01-01T00Z 1970-02-01T00Z",
    "year": "1899-01-01T00Z 1900-01-01T00Z 1901-01-01T00Z",
    "week in UTC": "1969-12-29T00Z 1970-01-05T00Z",
    "month from 2027-01-31": "2026-12-31T00Z 2027-01-31T00Z 2027-02-28T00Z 2027-03-31T00Z",
    "month from 2027-01-30": "2200-01-30T00Z 2200-02-28T00Z 2200-03-30T00Z",
    "year from 2028-02-29": "2027-02-28T00Z 2028-02-29T00Z 2029-02-28T00Z",
    "week from 2027-01-06T09:30:00+01:00": "2027-06-30T08:30Z 2027-07-07T08:30Z",
    "day in Europe/Berlin from 2027-01-06T08:30Z": "2027-07-01T09:30+02 2027-07-02T09:30+02",
    # Days of 23 and 25 hours.
    "day in America/Los_Angeles": "2027-03-14T00-08 2027-03-15T00-07",
    "day in America/New_York": "2027-11-07T00-04 2027-11-08T00-05",
    # A missing midnight, a repeated midnight, and a skipped day.
    "day in America/Santiago": "2026-09-05T00-04 2026-09-06T01-03 2026-09-07T00-03",
    "day in America/Havana": "2026-10-31T00-04 2026-11-01T00-04 2026-11-02T00-05",
    "day in Pacific/Apia": "2011-12-29T00-10 2011-12-31T00+14 2012-01-01T00+14",
    # A repeated hour, and offsets that are not whole hours.
    "hour in America/New_York": "2027-11-07T01-04 2027-11-07T01-05 2027-11-07T02-05",
    "hour in Asia/Kolkata": "2027-01-01T00:30Z 2027-01-01T01:30Z",
    "hour in Asia/Kathmandu": "2027-01-01T00:15Z 2027-01-01T01:15Z",
    "hour in Australia/Lord_Howe": "2026-04-05T01+11 2026-04-05T02+10:30 2026-04-05T03+10:30",
}


@pytest.mark.parametrize(("period", "boundaries"), CONSECUTIVE_BOUNDARIES.items())
def test_window_bounds_match_known_boundaries(period, boundaries):
    get_bounds = Rate.parse(f"1/{period}").calendar.get_window_bounds
    for start_us, end_us in pairwise(map(parse_epoch_us, boundaries.split())):
        for epoch_us in (*range(start_us, end_us, (end_us - start_us) // 50), end_us - 1):
            assert get_bounds(epoch_us) == (start_us, end_us)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("epoch_seconds", [MIN_SECONDS, 0, MAX_SECONDS])
def test_boundary_has_exact_microseconds_of_anchor(unit, epoch_seconds):
    anchor = datetime.fromtimestamp(epoch_seconds, UTC).replace(microsecond=1)
    get_bounds = Rate(1, unit, anchor=anchor).calendar.get_window_bounds
    anchor_us = epoch_seconds * 10**6 + 1
    assert get_bounds(anchor_us - 1)[1] == get_bounds(anchor_us)[0] == anchor_us
