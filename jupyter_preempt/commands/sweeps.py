"""How the commands show a sweep."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ..api.results import comparison
from ..api.results.comparison import Row
from ..api.status import status_text, why
from ..api.sweep import headline
from ..model import records
from .output import table

_COLUMNS = 6


def _shown(number: float | None) -> str:
    return "not finite" if number is None else f"{number:.5g}"


def as_text(rows: list[Row]) -> str:
    swept, metrics = list(rows[0]["sweep"]["values"]), comparison.columns(rows)[:_COLUMNS]
    lines = [
        (
            row["name"],
            row["state"],
            *(str(row["sweep"]["values"][name]) for name in swept),
            *(_shown(row["numbers"][name]) if name in row["numbers"] else "" for name in metrics),
            status_text.progress_text(row),
            str(status_text.evictions(row)),
        )
        for row in rows
    ]
    parts = [headline(rows), table(("JOB", "STATE", *swept, *metrics, "STEP", "EVICTIONS"), lines)]
    if costs := [row["cost"] for row in rows if row["cost"]]:
        sums = {key: [cost[key] for cost in costs] for key in ("spent", "lost", "saved")}
        total = {key: None if None in found else sum(found) for key, found in sums.items()}
        parts.append(f"Cost: {status_text.cost_text(total)}")
    parts += [f"Warning: {text}" for text in comparison.warnings(rows)]
    return "\n".join(parts)


def reasons(rows: list[Row]) -> list[dict[str, Any]]:
    """Each kind of answer once, with the members that it is true of as its first evidence."""
    alike: dict[str, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for row in [row for row in rows if row["state"] != records.SUCCEEDED] or rows:
        first = why.answers(row)[0]
        alike[first["summary"]].append((row["name"], first))
    return [
        {
            **found[0][1],
            "evidence": [", ".join(name for name, _ in found), *found[0][1]["evidence"]],
        }
        for found in alike.values()
    ]
