"""Puts together the answer of `preempt why`."""

from __future__ import annotations

from ...model import records
from ...model.status import Explanation, JobStatus
from . import status_text

_WITHOUT_A_MESSAGE = {
    records.RUNNING: "It is running, and nothing is known to hold it up.",
    records.SUCCEEDED: "It has succeeded.",
    records.CANCELLED: "It was cancelled.",
}


def answers(status: JobStatus) -> list[Explanation]:
    """The explanations of a job's state, current ones first.

    Its message stands in if there is none.
    """
    found = sorted(status["why"], key=lambda finding: finding["past"])
    if found and not (found[0]["past"] or status["stale_since"]):
        return found
    summary, *evidence = status["message"].splitlines() or [
        _WITHOUT_A_MESSAGE.get(status["state"], f"It is {status['state']}, and no reason is known.")
    ]
    job_id = status["id"]
    fix = ""
    if status["state"] in (records.FAILED, records.CANCELLED, records.STOPPED):
        fix = f"`preempt logs {job_id}` has its output, and `preempt resume {job_id}` goes on."
    if status["state"] == records.FAILED:
        evidence.append("It fits none of the causes that are known here.")
    if status["failure"]:
        fix += f" After mending the cell, submit it with --from {job_id}."
    evidence += status["warnings"]
    return [Explanation(summary=summary, evidence=evidence, fix=fix, past=False), *found]


def as_text(status: JobStatus, fixes: bool = True) -> str:
    """A job's headline and explanations as text."""
    return written_out(status_text.headline(status), answers(status), fixes)


def written_out(headline: str, findings: list[Explanation], fixes: bool = True) -> str:
    """Write explanations under a headline, each with its evidence and perhaps its fix."""
    lines = [headline]
    for finding in findings:
        prefix = "Last restart: " if finding["past"] else ""
        lines += ["", prefix + finding["summary"]]
        lines += [f"  - {line}" for line in finding["evidence"]]
        if fixes and finding["fix"]:
            lines.append(f"  Fix: {finding['fix']}")
    return "\n".join(lines)
