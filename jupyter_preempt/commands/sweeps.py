"""How the commands show a sweep."""

from __future__ import annotations

from collections import defaultdict

from ..api.results import comparison
from ..api.status import status_text, why
from ..api.sweep import headline
from ..model import records
from ..model.status import CostSummary, Explanation, MemberStatus
from .output import table

_COLUMNS = 6


def _shown(number: float | None) -> str:
    return "not finite" if number is None else f"{number:.5g}"


def _total(costs: list[CostSummary]) -> CostSummary:
    saved = [cost["saved"] for cost in costs if cost["saved"] is not None]
    return {
        "spent": sum(cost["spent"] for cost in costs),
        "projected": None,
        "lost": sum(cost["lost"] for cost in costs),
        "saved": sum(saved) if len(saved) == len(costs) else None,
    }


def as_text(rows: list[MemberStatus]) -> str:
    """A sweep's table of members, with its cost and warnings."""
    swept = list(comparison.membership(rows[0])["values"])
    metrics = comparison.columns(rows)[:_COLUMNS]
    lines = [
        (
            row["name"],
            row["state"],
            *(str(comparison.membership(row)["values"][name]) for name in swept),
            *(_shown(row["numbers"][name]) if name in row["numbers"] else "" for name in metrics),
            status_text.progress_text(row),
            str(status_text.evictions(row)),
        )
        for row in rows
    ]
    parts = [headline(rows), table(("JOB", "STATE", *swept, *metrics, "STEP", "EVICTIONS"), lines)]
    if costs := [row["cost"] for row in rows if row["cost"]]:
        parts.append(f"Cost: {status_text.cost_text(_total(costs))}")
    parts += [f"Warning: {text}" for text in comparison.warnings(rows)]
    return "\n".join(parts)


def reasons(rows: list[MemberStatus]) -> list[Explanation]:
    """Explain a sweep: each distinct answer once, with the members that it fits as its evidence."""
    alike: dict[str, list[tuple[str, Explanation]]] = defaultdict(list)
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
