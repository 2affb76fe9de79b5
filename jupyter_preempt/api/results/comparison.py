"""A sweep's members side by side."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ...formats.errors import PreemptError
from ...formats.event_log import stream_events
from ...formats.events import Metrics, ScalarSample
from ...model import records
from ...model.suggest import did_you_mean
from ...store.jobs import JobFolder
from ...store.reports import Reports

Row = dict[str, Any]  # A member's status, and its `numbers`.
_TAIL = 1 << 18
_MOST_NUMBERS = 40


def numbers(folder: JobFolder, reports: Reports) -> dict[str, float | None]:
    """The last of each metric. A final variable is exact, so it wins over a sample of the loop's."""
    found: dict[str, dict[str, Any]] = {"metrics": {}, "scalars": {}}
    for number in folder.layout.attempt_numbers():
        with contextlib.suppress(OSError):
            path = folder.layout.metrics(number)
            for _, event in stream_events(path, max(0, os.path.getsize(path) - _TAIL)):
                if isinstance(event, Metrics):
                    found["metrics"].update(event.values or {})
                elif isinstance(event, ScalarSample):
                    found["scalars"].update(event.values or {})
    final = reports.final()
    exact = final.details.get("numbers") if final else None
    merged = {**found["scalars"], **(exact if isinstance(exact, dict) else {}), **found["metrics"]}
    usable = [(n[:200], v) for n, v in merged.items() if type(v) in (int, float) and n != "step"]
    return {
        name: v if abs(v) < 1e300 and math.isfinite(v) else None
        for name, v in usable[:_MOST_NUMBERS]
    }


def columns(rows: Sequence[Row]) -> list[str]:
    swept = rows[0]["sweep"]["values"] if rows else ()
    return list(dict.fromkeys(name for row in rows for name in row["numbers"] if name not in swept))


def counts(rows: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(f"{n} {state}" for state, n in Counter(row["state"] for row in rows).items())


def warnings(rows: Sequence[Row]) -> list[str]:
    alike, shown = defaultdict(list), columns(rows)
    for row in rows:
        if row["state"] == records.SUCCEEDED and shown:
            alike[tuple(row["numbers"].get(name) for name in shown)].append(row["name"])
    return [
        f"{', '.join(names[:4])}{' and more' * (len(names) > 4)} ended with the very same numbers. "
        "A swept name may have had no effect."
        for found, names in alike.items()
        if len(names) > 1 and any(n is not None and round(n, 4) != n for n in found)
    ][:1]


def best(rows: Sequence[Row], metric: str, highest: bool) -> Row:
    """Among those that have succeeded."""
    done = [row for row in rows if row["state"] == records.SUCCEEDED]
    if not done:
        raise PreemptError(f"No member has succeeded yet: {counts(rows)}.")
    known = columns(done)
    if metric not in known:
        listed = f"They have: {', '.join(known)}." if known else "Record one with preempt.log()."
        raise PreemptError(
            f"The members have no number `{metric}`.{did_you_mean(metric, known)} {listed}"
        )
    if not (ranked := [row for row in done if row["numbers"].get(metric) is not None]):
        raise PreemptError(f"`{metric}` is not finite in any member.")
    return (max if highest else min)(ranked, key=lambda row: row["numbers"][metric])
