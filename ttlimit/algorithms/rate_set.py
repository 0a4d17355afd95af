"""Several rates on one key: a call is charged against all of them, or none."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.decision import Decision, Usage
from ..core.rate import Rate, validate_rate_count
from ..runtime.clock import WallClockOffset
from .base import Algorithm, AnyState, StateId
from .calendar_window import CalendarWindow
from .migration import RetiredPeriods, retire_period

AlgorithmFactory = Callable[[Rate, bool, int], Algorithm[AnyState]]
"""Takes a rate, whether it counts calls, and the limiter's shortest plain `period_us`."""
States = Sequence[AnyState]
"""One key's state for each algorithm of a `RateSet`."""


class RateSet:
    def __init__(
        self,
        algorithms: Sequence[Algorithm[AnyState]],
        migration_targets: frozenset[StateId] = frozenset(),
        retired_periods: Sequence[RetiredPeriods] = (),
    ) -> None:
        self.algorithms = algorithms
        self.state_ids = frozenset(algorithm.state_id for algorithm in algorithms)
        self.migration_targets, self.retired_periods = migration_targets, retired_periods
        """The states that were added by setting `rate`, and where their usage comes from."""
        self.supports_reservation = all(each.supports_reservation for each in algorithms)
        self.min_margin_us = min(each.margin_us for each in algorithms)
        self.calendar_windows = [each for each in algorithms if isinstance(each, CalendarWindow)]
        self.lease_timeout_us = algorithms[0].lease_timeout_us
        """0 unless its one algorithm is a `LeaseSet`."""
        self.encoded: bytes | None = None
        """A cache for the backend's encoding of the algorithms."""

    def with_margin(self) -> RateSet:
        return self._with_algorithms([each.with_margin() for each in self.algorithms])

    def with_catch_up(self) -> RateSet:
        return self._with_algorithms([each.with_catch_up() for each in self.algorithms])

    def with_wall_clock(self, clock: WallClockOffset) -> RateSet:
        return self._with_algorithms([each.with_wall_clock(clock) for each in self.algorithms])

    def _with_algorithms(self, algorithms: list[Algorithm[AnyState]]) -> RateSet:
        if algorithms == self.algorithms:
            return self
        return RateSet(algorithms, self.migration_targets, self.retired_periods)

    def with_predecessor(self, old: RateSet, now_us: int) -> RateSet:
        """Return this set as the replacement of `old`, whose usage it takes over."""
        added = self.state_ids - old.state_ids
        targets = frozenset(each for each in added if not each.counts_calls)
        retired = old.retired_periods
        if targets:
            retired = retire_period(retired, old.get_migration_source(self), now_us)
        return RateSet(self.algorithms, targets | (old.migration_targets & self.state_ids), retired)

    def get_migration_source(self, new: RateSet) -> Algorithm[AnyState]:
        """Return the longest period that `new` drops, or the longest of all if it drops none."""
        candidates = [each for each in self.algorithms if not each.counts_calls]
        return ([each for each in candidates if each.state_id not in new.state_ids] or candidates)[
            -1
        ]

    def can_ever_allow(self, cost: int) -> bool:
        return all(get_effective_cost(each, cost) <= each.max_cost for each in self.algorithms)

    def compute_delay(
        self, states: States, now_us: int, cost: int, queued_costs: Sequence[int] = ()
    ) -> float:
        """Return the microseconds until `cost` is allowed, if `queued_costs` are charged first."""
        max_delay_us: float = 0
        for algorithm, state in zip(self.algorithms, states):
            if algorithm.counts_calls:
                delay_us = algorithm.compute_delay(state, now_us, 1, len(queued_costs))
            else:
                delay_us = algorithm.compute_delay(state, now_us, cost, sum(queued_costs))
            if delay_us > max_delay_us:
                max_delay_us = delay_us
        return max_delay_us

    def force_consume(self, states: States, now_us: int, cost: int, delay_us: int) -> States:
        return [
            algorithm.force_consume(state, now_us, effective_cost, delay_us)
            if (effective_cost := get_effective_cost(algorithm, cost))
            else state
            for algorithm, state in zip(self.algorithms, states)
        ]

    def peek(self, states: States, now_us: int, cost: int) -> Decision:
        decisions = []
        for algorithm, state in zip(self.algorithms, states):
            delay_us = algorithm.compute_delay(
                state, now_us, get_effective_cost(algorithm, cost), 0
            )
            decisions.append(algorithm.build_decision(state, now_us, delay_us))
        return self._select_most_restrictive(decisions, cost)

    def build_allowed_decision(self, states: States, timestamp_us: int, cost: int) -> Decision:
        """`states` are those after the call was charged."""
        decisions = [
            algorithm.build_decision(state, timestamp_us, 0)
            for algorithm, state in zip(self.algorithms, states)
        ]
        return self._select_most_restrictive(decisions, cost)

    def list_usages(self, states: States, now_us: int) -> list[Usage]:
        usages = []
        for algorithm, state in zip(self.algorithms, states):
            decision = algorithm.build_decision(state, now_us, 0)
            used_count = algorithm.count_used(state, now_us)
            usages.append(
                Usage(algorithm.rate, used_count, decision.remaining, decision.reset_after)
            )
        return usages

    def _select_most_restrictive(self, decisions: list[Decision], cost: int) -> Decision:
        """Select by the longest delay, and then by the fewest remaining calls of this cost."""
        selected, highest_rank = decisions[0], None
        if len(decisions) > 1:
            for algorithm, decision in zip(self.algorithms, decisions):
                remaining_calls = decision.remaining // (get_effective_cost(algorithm, cost) or 1)
                rank = decision.retry_after, -remaining_calls, decision.reset_after
                if highest_rank is None or rank > highest_rank:
                    selected, highest_rank = decision, rank
        return selected


def get_effective_cost(algorithm: Algorithm[AnyState], cost: int) -> int:
    return 1 if algorithm.counts_calls else cost


def create_rate_set(
    create_algorithm: AlgorithmFactory, rates: Sequence[Rate], call_rates: Sequence[Rate]
) -> RateSet:
    """`rates` count costs, and `call_rates` count calls."""
    validate_rate_count(len(rates) + len(call_rates))
    periods_us = [rate.period_us for rate in (*rates, *call_rates) if rate.calendar is None]
    return RateSet(
        [
            create_algorithm(rate, counts_calls, min(periods_us))
            if rate.calendar is None
            else CalendarWindow(rate, counts_calls, rate.calendar)
            for counts_calls, group in [(False, rates), (True, call_rates)]
            for rate in _deduplicate_by_period(group)
        ]
    )


def _deduplicate_by_period(rates: Sequence[Rate]) -> list[Rate]:
    """Keep the lowest limit of each period, sorted by period."""
    lowest: dict[tuple[float, bool], Rate] = {}
    for rate in sorted(rates, key=lambda rate: (rate.per, rate.limit)):
        kept = lowest.setdefault((rate.per, rate.calendar is None), rate)
        if kept.calendar != rate.calendar:
            raise ValueError(
                f"the rates '{kept}' and '{rate}' have one calendar unit with different "
                "boundaries: give each its own limiter, and combine those with all_of"
            )
    return list(lowest.values())
