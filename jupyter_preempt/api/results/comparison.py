"""Compares the members of a sweep by their metrics."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ...formats.errors import PreemptError
from ...model import records
from ...model.status import Membership, MemberStatus
from ...model.suggest import did_you_mean
from ...store.last_values import LastValues
from ...store.reports import Reports

_MOST_NUMBERS = 200


def numbers(last_values: LastValues, reports: Reports) -> dict[str, float | None]:
    """The last value of each of a job's metrics.

    What it has logged comes first, and wins. A final variable wins over a sample of it.
    """
    logged, sampled = last_values.read()
    final = reports.final()
    exact = final.details.get("numbers") if final else None
    merged = {**logged, **sampled, **(exact if isinstance(exact, dict) else {}), **logged}
    usable = [(n[:200], v) for n, v in merged.items() if type(v) in (int, float) and n != "step"]
    return {
        name: v if abs(v) < 1e300 and math.isfinite(v) else None
        for name, v in usable[:_MOST_NUMBERS]
    }


def membership(row: MemberStatus) -> Membership:
    """The sweep of a member, and the member's swept values."""
    assert row["sweep"]
    return row["sweep"]


def columns(rows: Sequence[MemberStatus]) -> list[str]:
    """The names of the metrics that any member has, without the swept names."""
    swept = membership(rows[0])["values"] if rows else ()
    return list(dict.fromkeys(name for row in rows for name in row["numbers"] if name not in swept))


def counts(states: Iterable[str]) -> str:
    """Count members by state, as in "2 running, 1 succeeded"."""
    return ", ".join(f"{count} {state}" for state, count in Counter(states).items())


def warnings(rows: Sequence[MemberStatus]) -> list[str]:
    """Warn if members ended with identical metrics, which suggests that the sweep changed nothing."""
    shown = columns(rows)
    alike = defaultdict(list)
    for row in rows:
        if row["state"] == records.SUCCEEDED and shown:
            alike[tuple(row["numbers"].get(name) for name in shown)].append(row["name"])
    for values, names in alike.items():
        # Round numbers, such as counts, may well be the same.
        if len(names) > 1 and any(n is not None and round(n, 4) != n for n in values):
            more = " and more" if len(names) > 4 else ""
            return [
                f"{', '.join(names[:4])}{more} ended with the very same numbers. "
                "A swept name may have had no effect."
            ]
    return []


def best(rows: Sequence[MemberStatus], metric: str, highest: bool) -> MemberStatus:
    """The member with the lowest or highest value of a metric, of those that have succeeded."""
    done = [row for row in rows if row["state"] == records.SUCCEEDED]
    if not done:
        raise PreemptError(f"No member has succeeded yet: {counts(row['state'] for row in rows)}.")
    known = columns(done)
    if metric not in known:
        listed = f"They have: {', '.join(known)}." if known else "Record one with preempt.log()."
        raise PreemptError(
            f"The members have no number `{metric}`.{did_you_mean(metric, known)} {listed}"
        )
    scored = [(value, row) for row in done if (value := row["numbers"].get(metric)) is not None]
    if not scored:
        raise PreemptError(f"`{metric}` is not finite in any member.")
    choose = max if highest else min
    return choose(scored, key=lambda pair: pair[0])[1]
