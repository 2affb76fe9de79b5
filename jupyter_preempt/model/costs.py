"""Computes what a job costs. Sums are dollars, and prices are dollars an hour."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..formats.attempt_report import AttemptReport
from ..formats.exits import EVICTED, KILLED
from .machines import Machine
from .records import JobRecord

_LONGEST_SAVE = 120.0


class _Bill(NamedTuple):
    since: float
    until: float
    price: float
    on_demand: float | None

    def hours(self, since: float = 0.0, until: float = float("inf")) -> float:
        return max(0.0, min(until, self.until) - max(since, self.since)) / 3600


class Cost(NamedTuple):
    """What a job has cost so far."""

    spent: float
    lost: float  # On work that evictions undid, and on starting again.
    saved: float | None  # Against a run on demand that nothing interrupts.
    price: float  # What it pays an hour, or last paid.

    def projected(self, seconds_left: float | None) -> float | None:
        """The expected total, if the job runs for this much longer."""
        return None if seconds_left is None else self.spent + self.price * seconds_left / 3600


def _bills(
    job: JobRecord, attempts: Sequence[AttemptReport], machines: Sequence[Machine], now: float
) -> list[_Bill]:
    launches = {launch.tag: launch for launch in job.launches if launch.price}
    found = [_Bill(m.since, m.until or now, m.price, m.on_demand) for m in machines if m.price]
    for attempt in attempts:
        if attempt.started and (launch := launches.get(attempt.launch or "")):
            until = attempt.started + attempt.seconds
            found.append(_Bill(attempt.started, until, launch.price, launch.on_demand))
    return sorted(found, key=lambda bill: bill.since)


def _wasted(attempts: Sequence[AttemptReport], now: float) -> Iterator[tuple[float, float]]:
    """For each eviction, the time from the checkpoint that the job went back to until it ran again."""
    for attempt, following in itertools.pairwise(attempts):
        if attempt.started and attempt.exit in (None, EVICTED, KILLED):
            later = attempts[following.number - attempts[0].number :]
            resumed = next((a.resumed_at for a in later if a.resumed_at is not None), None)
            kept = attempt.saved_at.get(attempt.saved_step if resumed is None else resumed)
            again = following.running_since or (following.started if following.is_command else None)
            until = again or following.last_seen or now
            yield kept or attempt.running_since or attempt.started, until


def cost_of(
    job: JobRecord, attempts: Sequence[AttemptReport], machines: Sequence[Machine], now: float
) -> Cost | None:
    """Compute a job's cost from its machines and attempts. None if it has no price."""
    bills = _bills(job, attempts, machines, now)
    if not (bills or job.spec.has_a_price):
        return None
    spans = []
    reached = 0.0  # So that no time is counted twice.
    for since, until in _wasted(attempts, now):
        spans.append((max(since, reached), max(until, reached)))
        reached = max(until, reached)
    wasted = [sum(bill.hours(*span) for span in spans) for bill in bills]
    spent = sum(bill.price * bill.hours() for bill in bills)
    lost = sum(bill.price * hours for bill, hours in zip(bills, wasted, strict=True))
    saved = None
    if any(bill.on_demand for bill in bills):
        pairs = zip(bills, wasted, strict=True)
        saved = sum((b.on_demand or b.price) * (b.hours() - hours) for b, hours in pairs) - spent
    price = (job.spec.price or 0) * job.spec.nodes
    if job.spec.has_market_prices and bills:
        price = bills[-1].price
    return Cost(spent, lost, saved, price)


def seconds_afforded(max_cost: float, cost: Cost) -> float:
    """How much longer the job may run. Saving and fetching cost money too, so some is kept back."""
    kept_back = min(max_cost / 10, cost.price * _LONGEST_SAVE / 3600)
    return (max_cost - kept_back - cost.spent) / cost.price * 3600


def at_max_cost(job: JobRecord) -> str:
    """The message of a job that has been stopped at --max-cost."""
    return (
        f"Stopped at --max-cost {job.spec.max_cost:g}. `preempt resume {job.id} --max-cost` with a "
        "larger sum goes on."
    )
