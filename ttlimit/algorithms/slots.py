"""Concurrency limits: a call holds slots until it releases them.

In a shared store each holder has a lease, which expires unless it is renewed. In memory a holder
cannot be killed without its storage, so slots are only counted.
"""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from math import inf
from struct import Struct

from ..core.decision import Decision, make_tuple
from ..core.rate import Rate
from .base import Algorithm, RateReservation, State, StateType

SLOT_RETRY_US = 100_000
"""The `retry_after` of a call that finds no free slot. The actual delay is unknown."""

LEASE = Struct("<qqq")
"""A lease's id, cost and expiry time."""
LeaseState = tuple[int, int, int, bytes]
"""`(used_count, min_expiry_us, max_expiry_us, leases)`.

`leases` are packed in order of id. The other fields are recomputed from them whenever one expires
or is renewed; after a release the two times are only bounds.
"""


class SlotAlgorithm(Algorithm[State]):
    __slots__ = ()
    state_type = StateType.LEASES
    supports_reservation = False

    @abstractmethod
    def count_used(self, state: State | None, now_us: int) -> int: ...

    def try_consume(self, state: State | None, now_us: int, cost: int) -> State | None:
        if self.compute_delay(state, now_us, cost, 0):
            return None
        return self.force_consume(state, now_us, cost, 0)

    def compute_delay(self, state: State | None, now_us: int, cost: int, queued_cost: int) -> float:
        if self.count_used(state, now_us) + queued_cost + cost <= self.max_cost:
            return 0
        return inf if cost > self.max_cost else SLOT_RETRY_US

    def build_decision(self, state: State | None, now_us: int, delay_us: float) -> Decision:
        limit, reason = self.limit, "concurrency" if delay_us else None
        remaining = max(limit - self.count_used(state, now_us), 0)
        return make_tuple(
            Decision, (not delay_us, limit, remaining, delay_us / 1e6, 0.0, self.rate, reason)
        )

    def measure_usage(self, state: State, now_us: int) -> tuple[int, ...]:
        return (self.count_used(state, now_us),)


class LeaseSet(SlotAlgorithm[LeaseState]):
    """Its methods require a state that has been through `drop_expired`.

    A lease's id is the time of its charge, made unique. It is its reservation's `timestamp_us`.
    """

    __slots__ = ("lease_timeout_us",)

    def __init__(self, rate: Rate, lease_timeout_us: int) -> None:
        super().__init__(rate, False)
        self.lease_timeout_us = lease_timeout_us

    def count_used(self, state: LeaseState | None, now_us: int) -> int:
        return state[0] if state else 0

    def force_consume(
        self, state: LeaseState | None, now_us: int, cost: int, delay_us: int
    ) -> LeaseState:
        expiry_us = now_us + self.lease_timeout_us
        if state is None:
            return cost, expiry_us, expiry_us, LEASE.pack(now_us, cost, expiry_us)
        used_count, min_expiry_us, max_expiry_us, leases = state
        leases += LEASE.pack(max(now_us, get_newest_lease_id(state) + 1), cost, expiry_us)
        min_expiry_us, max_expiry_us = min(min_expiry_us, expiry_us), max(max_expiry_us, expiry_us)
        return used_count + cost, min_expiry_us, max_expiry_us, leases

    def refund(
        self, state: LeaseState, now_us: int, reservation: RateReservation, amount: int
    ) -> LeaseState | None:
        """Remove the whole lease, if it still exists."""
        used_count, min_expiry_us, max_expiry_us, leases = state
        offset = LEASE.size * bisect_left(
            range(0, len(leases) - LEASE.size, LEASE.size),
            (reservation.timestamp_us,),
            key=lambda offset: LEASE.unpack_from(leases, offset),
        )
        lease_id, cost, _ = LEASE.unpack_from(leases, offset)
        if lease_id != reservation.timestamp_us:
            return state
        leases = leases[:offset] + leases[offset + LEASE.size :]
        return (used_count - cost, min_expiry_us, max_expiry_us, leases) if leases else None

    def drop_expired(self, state: LeaseState, now_us: int) -> LeaseState | None:
        _, min_expiry_us, _, leases = state
        if now_us < min_expiry_us:
            return state
        return _pack_leases([each for each in LEASE.iter_unpack(leases) if each[2] > now_us])


def get_newest_lease_id(state: LeaseState) -> int:
    _, _, _, leases = state
    lease_id: int = LEASE.unpack_from(leases, len(leases) - LEASE.size)[0]
    return lease_id


def renew_leases(
    state: LeaseState | None, lease_ids: Sequence[int], expiry_us: int
) -> tuple[LeaseState | None, list[int]]:
    """Return the state with `lease_ids` expiring at `expiry_us`, and the ids that it lacks."""
    missing_ids, leases = set(lease_ids), []
    for lease_id, cost, old_expiry_us in LEASE.iter_unpack(state[3] if state else b""):
        leases.append((lease_id, cost, expiry_us if lease_id in missing_ids else old_expiry_us))
        missing_ids.discard(lease_id)
    return _pack_leases(leases), [each for each in lease_ids if each in missing_ids]


def _pack_leases(leases: Sequence[tuple[int, ...]]) -> LeaseState | None:
    if not leases:
        return None
    lease_ids, costs, expiries_us = zip(*leases)
    packed = b"".join(map(LEASE.pack, lease_ids, costs, expiries_us))
    return sum(costs), min(expiries_us), max(expiries_us), packed


class ReleaseCounter:
    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


SlotState = tuple[int, ReleaseCounter]
"""The slots acquired so far, and those released."""


class SlotCounter(SlotAlgorithm[SlotState]):
    """A release increments the counter of the state that was charged, and replaces no state.

    So it is safe in a finalizer that interrupts a charge, and frees no slot after a reset.
    """

    __slots__ = ()

    def count_used(self, state: SlotState | None, now_us: int) -> int:
        return state[0] - state[1].count if state else 0

    def try_consume(self, state: SlotState | None, now_us: int, cost: int) -> SlotState | None:
        acquired_count, released = state or (0, ReleaseCounter())
        acquired_count += cost
        return (acquired_count, released) if acquired_count - released.count <= self.limit else None

    def force_consume(
        self, state: SlotState | None, now_us: int, cost: int, delay_us: int
    ) -> SlotState:
        acquired_count, released = state or (0, ReleaseCounter())
        return acquired_count + cost, released

    def refund(
        self, state: SlotState, now_us: int, reservation: RateReservation, amount: int
    ) -> SlotState:
        _, released = reservation.state
        released.count += amount
        return state

    def drop_expired(self, state: SlotState, now_us: int) -> SlotState | None:
        return state if self.count_used(state, now_us) else None
