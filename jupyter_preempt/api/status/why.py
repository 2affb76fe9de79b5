"""Why a job is as it is."""

from __future__ import annotations

from typing import Any

from ...model import records
from ...model.findings import Finding
from . import status_text

_UNKNOWN = {
    records.RUNNING: "It is running, and nothing is known to hold it up.",
    records.SUCCEEDED: "It has succeeded.",
    records.CANCELLED: "It was cancelled.",
}


def answers(now: dict[str, Any]) -> list[dict[str, Any]]:
    """What holds now comes first. With no diagnosis, that is the job's own message."""
    found = sorted(now["why"], key=lambda finding: finding["past"])
    if found and not (found[0]["past"] or now["stale_since"]):
        return found
    summary, *evidence = now["message"].splitlines() or [
        _UNKNOWN.get(now["state"], f"It is {now['state']}, and no reason is known.")
    ]
    can_resume = now["state"] in (records.FAILED, records.CANCELLED, records.STOPPED)
    fix = f"`preempt logs {now['id']}` has its output, and `preempt resume {now['id']}` goes on."
    if now["state"] == records.FAILED:
        evidence.append("It fits none of the causes that are known here.")
        fix += f" After mending the cell, submit it with --from {now['id']}."
    own = Finding(summary=summary, evidence=evidence + now["warnings"], fix=fix * can_resume)
    return [own.model_dump(), *found]


def as_text(now: dict[str, Any], fixes: bool = True) -> str:
    return written_out(status_text.headline(now), answers(now), fixes)


def written_out(headline: str, findings: list[dict[str, Any]], fixes: bool = True) -> str:
    lines = [headline]
    for finding in findings:
        lines += ["", "Last restart: " * finding["past"] + finding["summary"]]
        lines += [f"  - {line}" for line in finding["evidence"]]
        lines += [f"  Fix: {finding['fix']}"] * bool(fixes and finding["fix"])
    return "\n".join(lines)
