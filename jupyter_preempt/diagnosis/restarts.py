"""Explains why a job's last attempt ended, and why a stopped job is not restarted."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Sequence

from ..formats import restart_limits
from ..formats.attempt_report import AttemptReport
from ..formats.exits import EVICTED, KILLED, RECHECKED, TIME_LIMIT
from ..formats.restart_limits import Limit
from ..model import records
from ..model.findings import Finding
from ..model.records import JobRecord
from ..model.units import format_duration


def _how_it_ended(job: JobRecord, attempt: AttemptReport) -> str:
    if attempt.exit == TIME_LIMIT:
        return "reached its time limit"
    if attempt.undid_a_cell:
        return "was started again, to undo a cell from `exec`"
    if attempt.exit == RECHECKED:
        return "was started again, to find out why a repeated step differs"
    if any(drill.attempt == attempt.number for drill in job.drills):
        return "was evicted as a drill"
    if attempt.exit == KILLED and attempt.code and attempt.code < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-attempt.code).name}"
    if attempt.exit == EVICTED:
        return "was evicted with notice"
    return "ended with no notice, for a cause that is not known here"


def _last_endings(job: JobRecord, attempts: Sequence[AttemptReport]) -> list[str]:
    return [
        f"Attempt {a.number} {_how_it_ended(job, a)}, on {a.host} after {format_duration(a.seconds)}"
        + ("." if a.step is None else f", at step {a.step}.")
        for a in attempts[-3:]
    ]


def last_one(job: JobRecord, attempts: Sequence[AttemptReport]) -> list[Finding]:
    """Explain the latest restart of an active job, if it has had one."""
    recent = job.recent(attempts)
    is_over = job.state == records.RECOVERING and recent and recent[-1].running
    ended = recent if is_over else recent[:-1]
    if not (job.active and ended):
        return []
    fix = ""
    if ended[-1].exit == TIME_LIMIT:
        longer = f"preempt resume {job.id} --on {job.profile} --time TIME"
        fix = f"It goes on by itself. `{longer}` gives it longer."
    elif len(ended) >= 3:
        fix = f"`preempt resume {job.id} --on PROFILE` moves it to steadier machines."
    summary = f"Attempt {ended[-1].number} {_how_it_ended(job, ended[-1])}."
    return [Finding(summary=summary, evidence=_last_endings(job, ended), fix=fix, past=True)]


def why_stopped(job: JobRecord, attempts: Sequence[AttemptReport]) -> list[Finding]:
    """Explain which limit on time or restarts has stopped a job, and how to go on."""
    recent = job.recent(attempts)
    if job.state != records.STOPPED or "--max-cost" in job.message:
        return []
    resume = f"preempt resume {job.id}"
    ran = sum(attempt.seconds for attempt in attempts)
    evidence = _last_endings(job, recent)
    match restart_limits.reached(
        recent, job.spec.max_restarts, [drill.attempt for drill in job.drills]
    ):
        case Limit.MAX_TIME:
            evidence = [f"Its attempts have run for {format_duration(ran)} together."]
            fix = f"`{resume} --max-time {format_duration(2 * max(ran, job.spec.max_time or 0))}`"
        case Limit.MAX_RESTARTS:
            fix = f"`{resume}`, or with --on for steadier machines."
        case Limit.SAME_STEP:
            fix = f"`preempt logs {job.id}` has its last output. "
            fix += f"If it was SIGKILL, try `{resume}` with a larger --mem."
        case Limit.FRUITLESS:
            fix = f"`{resume}` with a longer --time or a shorter --every."
        case None:
            return []
    return [Finding(summary=job.message.partition(". ")[0] + ".", evidence=evidence, fix=fix)]
