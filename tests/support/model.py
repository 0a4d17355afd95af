"""Reference models of the algorithms, in exact fractions, that share no code with ttlimit."""

import calendar
import math
from datetime import datetime, timedelta
from fractions import Fraction
from typing import NamedTuple
from zoneinfo import ZoneInfo

MICROSECOND = Fraction(1, 10**6)


def round_up(time):
    return math.ceil(time / MICROSECOND) * MICROSECOND


class CalendarModel(NamedTuple):
    """Days, or months that start on `anchor_day` or else on their last day."""

    unit: str
    timezone: str
    anchor_day: int = 1

    def find_next_boundary(self, now):
        midnight = datetime.fromtimestamp(math.floor(now), ZoneInfo(self.timezone))
        midnight = midnight.replace(hour=0, minute=0, second=0)
        while True:
            midnight += timedelta(days=1)
            _, day_count = calendar.monthrange(midnight.year, midnight.month)
            if self.unit == "day" or midnight.day == min(self.anchor_day, day_count):
                return Fraction(midnight.timestamp())


class WindowModel:
    """A fixed or sliding window. Each charge is `[expires_at, cost]`."""

    def __init__(self, class_name, limit, period):
        self.class_name, self.limit, self.period, self.charges = class_name, limit, period, []

    def get_used(self, now):
        return sum(cost for expires_at, cost in self.charges if now < expires_at)

    def get_remaining(self, now):
        return max(self.limit - self.get_used(now), 0)

    def get_reset_after(self, now):
        return max([0, *(expires_at - now for expires_at, cost in self.charges if cost)])

    def compute_delay(self, now, cost):
        times = [now] + [expires_at for expires_at, _ in self.charges if expires_at > now]
        delays = [time - now for time in times if self.get_used(time) + cost <= self.limit]
        return min(delays, default=math.inf)

    def charge(self, now, cost, margin):
        self.charges = [charge for charge in self.charges if now < charge[0]]
        if isinstance(self.period, CalendarModel):
            expires_at = self.period.find_next_boundary(now)
        elif self.class_name == "TTLLimiter":
            expires_at = (now // self.period + 1) * self.period
        elif self.class_name == "CounterLimiter" and self.charges:
            expires_at = self.charges[0][0]
        else:
            expires_at = now + self.period + margin
        charge = [expires_at, cost]
        self.charges += [charge] if cost else []
        return charge

    def refund(self, now, charge, amount):
        charge[1] -= amount


class BucketModel:
    def __init__(self, limit, period, burst):
        self.limit, self.burst, self.interval = max(limit, burst), burst, period / limit
        self.full_at, self.refunds = -1, []

    def get_used(self, now):
        return math.ceil(max(self.full_at - now, 0) / self.interval)

    def get_reset_after(self, now):
        return round_up(max(self.full_at - now, 0))

    def get_remaining(self, now):
        return max(math.floor(self.burst - max(self.full_at - now, 0) / self.interval), 0)

    def compute_delay(self, now, cost):
        if cost > self.limit:
            return math.inf
        return max(self.full_at - max(self.burst - cost, 0) * self.interval - now, 0)

    def charge(self, now, cost, margin):
        if cost:
            if now - self.full_at >= MICROSECOND:
                self.full_at, self.refunds = now, []
            self.full_at += cost * self.interval
        return now + cost * self.interval, self.full_at, self.refunds, len(self.refunds)

    def refund(self, now, charge, amount):
        refill_end, full_at, refunds, refund_index = charge
        later_refund_time = sum(refunds[refund_index:]) * self.interval
        full_at = full_at - later_refund_time if refunds is self.refunds else 0
        max_refund_time = min(max(refill_end, full_at), self.full_at) - now
        refund_time = min(amount * self.interval, max_refund_time)
        if refund_time > 0:
            self.refunds.append(math.ceil(refund_time / self.interval))
            self.full_at -= refund_time


class KeyModel:
    """One key under several `(limit, period, counts_calls)` rates."""

    def __init__(self, class_name, rates, burst):
        min_period = min(
            (period for _, period, _ in rates if not isinstance(period, CalendarModel)), default=0
        )

        def create_rate_model(limit, period, counts_calls):
            if class_name != "PacedLimiter" or isinstance(period, CalendarModel):
                return WindowModel(class_name, limit, period)
            if burst == "full":
                return BucketModel(limit, period, limit)
            if period > min_period:
                return WindowModel("RollingLimiter", limit, period)
            return BucketModel(limit, period, min(burst, limit) if counts_calls else burst)

        self.rate_models = [
            (create_rate_model(limit, period, counts_calls), counts_calls)
            for limit, period, counts_calls in rates
        ]
        self.paused_until = -1

    def compute_delay(self, now, cost):
        delays = [
            rate_model.compute_delay(now, 1 if counts_calls else cost)
            for rate_model, counts_calls in self.rate_models
        ]
        delay = max(self.paused_until - now, *delays)
        return delay if delay == math.inf else round_up(delay)

    def get_remaining(self, now):
        is_paused = now < self.paused_until
        return {
            (rate_model.limit, 0 if is_paused else rate_model.get_remaining(now))
            for rate_model, _ in self.rate_models
        }

    def list_usages(self, now):
        """Return `(used, remaining, reset_after)` for each rate. A pause is not usage."""
        return [
            (each.get_used(now), each.get_remaining(now), float(each.get_reset_after(now)))
            for each, _ in self.rate_models
        ]

    def charge(self, now, cost, margin=0):
        return [
            rate_model.charge(now, 1 if counts_calls else cost, margin)
            for rate_model, counts_calls in self.rate_models
        ]

    def settle(self, now, charges, cost_delta, margin):
        for (rate_model, counts_calls), charge in zip(self.rate_models, charges, strict=True):
            if not counts_calls and cost_delta > 0:
                rate_model.charge(now, cost_delta, margin)
            elif not counts_calls and cost_delta < 0 and charge is not None:
                rate_model.refund(now, charge, -cost_delta)
