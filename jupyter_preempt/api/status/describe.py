"""Builds a job's status, as `Job.status()` and `preempt show --json` give it."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import cast

from ...diagnosis import diagnose, sizing
from ...formats import resume_outcomes
from ...formats.attempt_report import AttemptReport, lost_state
from ...formats.checkpoint_details import stop_time
from ...formats.checkpoints import Checkpoint
from ...formats.exits import (
    CRASHED,
    EVICTED,
    FAILED,
    MAX_TIME,
    RECHECKED,
    SUCCEEDED,
    TIME_LIMIT,
)
from ...formats.restart_limits import SAME_STEP_DEATHS, Limit, reached
from ...model import costs, records
from ...model.machines import Machines
from ...model.records import JobRecord, Member
from ...model.status import (
    AttemptSummary,
    CheckpointStatus,
    CheckpointSummary,
    CostSummary,
    Explanation,
    Failure,
    JobStatus,
    Membership,
    Progress,
    QueueStatus,
    ResumeCheck,
    Steer,
    WorkAtRisk,
)
from ...model.transfers import Transfer
from ...model.units import format_duration
from ...model.viewing import note_view
from ...store.jobs import JobFolder
from ...store.reports import Reports

_LONGEST_VERDICT = 600
_WORTH_A_WARNING = 60  # Seconds of work at risk.
_UNRECORDED = "It can be resumed once the supervisor has been able to record its end."


def _reason(job: JobRecord, attempt: AttemptReport, last_of_launch: bool) -> str | None:
    launch = next((launch for launch in job.launches if launch.tag == attempt.launch), None)
    ended = launch.ended if launch else None
    if attempt.exit in (SUCCEEDED, FAILED, TIME_LIMIT, MAX_TIME, RECHECKED):
        return attempt.exit
    if last_of_launch and ended in (records.CANCELLED, FAILED, SUCCEEDED):
        return ended
    if last_of_launch and not ended and (job.ending or not attempt.exit):
        return None
    return CRASHED if attempt.has_crashed else EVICTED


def _attempts(job: JobRecord, attempts: Sequence[AttemptReport]) -> list[AttemptSummary]:
    last_of_launch = {attempt.launch: attempt for attempt in attempts}
    recent, drilled = job.recent(attempts), [drill.attempt for drill in job.drills]
    dying = set()  # No scheduler kills a job at one step again and again.
    if job.state == records.STOPPED and reached(recent, None, drilled) is Limit.SAME_STEP:
        dying = {*[a.number for a in recent if a.number not in drilled][-SAME_STEP_DEATHS:]}
    return [
        {
            "number": attempt.number,
            "host": attempt.host,
            "reason": CRASHED
            if attempt.number in dying
            else _reason(job, attempt, last_of_launch[attempt.launch] is attempt),
            "first_step": attempt.resumed_at,
            "last_step": attempt.step,
            "seconds": round(attempt.seconds, 1),
        }
        for attempt in attempts
    ]


def _resumes(attempts: Sequence[AttemptReport]) -> list[ResumeCheck]:
    """An attempt that was rechecked has its verdict in the next, once that has one."""
    numbers = {attempt.number for attempt in attempts if attempt.checked}
    return [
        {
            "attempt": attempt.number,
            "outcome": attempt.checked.outcome,
            "text": resume_outcomes.in_words(*attempt.checked)[:_LONGEST_VERDICT],
        }
        for attempt in attempts
        if attempt.checked and not (attempt.exit == RECHECKED and attempt.number + 1 in numbers)
    ]


def _most_telling(resumes: Sequence[ResumeCheck]) -> ResumeCheck | None:
    """The newest of those with the gravest outcome."""
    return max(reversed(resumes), key=lambda r: resume_outcomes.gravity(r["outcome"]), default=None)


def _steered(attempts: Sequence[AttemptReport]) -> list[Steer]:
    """The cells from `preempt exec`, without those that a resume has taken back."""
    kept: list[tuple[int, Steer]] = []
    for attempt in attempts:
        if attempt.resumed_at is not None:
            kept = [pair for pair in kept if pair[0] < attempt.steered_before]
        kept += [
            (e.number, {"step": e.step, "time": at, "code": e.code[:500]})
            for at, e in attempt.steered
        ]
    return [steer for _, steer in kept]


def _queue(job: JobRecord) -> QueueStatus | None:
    if not (queue := job.queue):
        return None
    return {
        "id": queue.id,
        "reason": queue.reason,
        "position": queue.position,
        "expected_start": queue.expected_start,
        "time_left": None if queue.ends is None else max(0, round(queue.ends - time.time())),
    }


def _progress(
    job: JobRecord, attempts: Sequence[AttemptReport], safe: Checkpoint | None
) -> Progress:
    steps = [attempt.step for attempt in attempts if attempt.step is not None]
    totals = [attempt.total for attempt in attempts if attempt.total]
    step = steps[-1] if steps else 0
    if safe and job.state == records.SUCCEEDED:
        step = safe.step
    return {"step": step, "total": max(step, totals[-1]) if totals else None}


def _checkpoints(
    job: JobRecord, attempts: Sequence[AttemptReport], safe: Checkpoint | None
) -> CheckpointStatus:
    summary = CheckpointSummary(step=safe.step, bytes=safe.bytes) if safe else None
    latest = summary
    if attempts and job.active:
        last = attempts[-1]
        if last.saving and job.state == records.RUNNING:
            latest = {"step": last.saving[0], "bytes": last.saving[1]}
        elif last.saved_step is not None:
            latest = {"step": last.saved_step, "bytes": last.saved_bytes}
    is_ahead = bool(latest) and (latest and latest["step"]) != (safe and safe.step)
    if attempts and job.active and safe and attempts[-1].stop:
        is_ahead |= attempts[-1].stop > (stop_time(safe.details) or 0)
    return {"latest": latest, "safe": summary, "is_ahead": is_ahead}


def _at_risk(attempt: AttemptReport, safe: Checkpoint | None) -> WorkAtRisk:
    """What would be done again if the worker and its disk went now."""
    safe_step = safe.step if safe else None
    since = attempt.saved_at.get(safe_step, attempt.started)
    if stop := safe and stop_time(safe.details):
        since = max(stop, attempt.started or 0)
    elif attempt.stop and safe_step == attempt.saved_step:  # That time is of a newer one.
        since = attempt.started
    until = time.time() if attempt.exit is None else attempt.last_seen
    seconds = until - since if since and until and attempt.running else 0
    return {
        "steps": max(0, (attempt.step or 0) - (safe_step or 0)),
        "seconds": max(0, round(seconds)),
    }


def _protection(job: JobRecord, attempts: Sequence[AttemptReport]) -> str | None:
    """What the submit has said, unless the job has been seen to be in a long call."""
    call = attempts[-1].call if attempts and job.state == records.RUNNING else None
    if call and call.obstacle:
        return None
    if call and attempts[-1].stop:
        return f"Resumes at each step of {call.work} ({call.place})"
    return (job.protection or None) if job.active else None


def _unprotected(
    job: JobRecord, attempts: Sequence[AttemptReport], risk: WorkAtRisk | None
) -> str | None:
    call = attempts[-1].call if attempts and job.state == records.RUNNING else None
    if not (call and call.obstacle and risk and risk["seconds"] >= _WORTH_A_WARNING):
        return None
    return (
        f"{format_duration(risk['seconds'])} of work is at risk. No checkpoint can be taken inside "
        f"{call.work} ({call.place}): {call.obstacle}."
    )


def seconds_left(
    job: JobRecord, progress: Progress, attempts: Sequence[AttemptReport]
) -> int | None:
    """Estimate the job's remaining running time from its last known rate of steps."""
    rate = next((attempt.rate for attempt in reversed(attempts) if attempt.rate), None)
    if not (job.active and rate and progress["total"]):
        return None
    return round((progress["total"] - progress["step"]) / rate)


def _cost(cost: costs.Cost, left: float | None) -> CostSummary:
    projected = cost.projected(left)
    return {
        "spent": round(cost.spent, 4),
        "projected": None if projected is None else round(projected, 4),
        "lost": round(cost.lost, 4),
        "saved": None if cost.saved is None else round(cost.saved, 4),
    }


def _failure(job: JobRecord, attempts: Sequence[AttemptReport]) -> Failure | None:
    raised = attempts[-1].raised if attempts and job.state == records.FAILED else None
    if not (raised and raised.place):
        return None
    return {"place": raised.place, "line": raised.line or "", "error": raised.message}


def _membership(member: Member) -> Membership:
    values = json.loads(json.dumps(member.parsed, default=repr, skipkeys=True))
    return {"id": member.id, "name": member.name, "number": member.number, "values": values}


def _warnings(
    job: JobRecord, attempts: Sequence[AttemptReport], transfer: Transfer, machines: Machines
) -> list[str]:
    found = [text for attempt in attempts for text in attempt.warnings]
    found += [transfer.trouble, transfer.bucket, transfer.notice]
    found += [f"{m.note} `preempt rm {job.id}` gives it back." for m in machines.kept() if m.note]
    return list(dict.fromkeys(filter(None, found)))


def state_of(job: JobRecord, reports: Reports) -> str:
    """The job's state for the user, which is ahead of its record if a command has halted it."""
    if not job.is_halted:
        return job.state
    if not reports.final():
        return records.CANCELLED
    return records.FAILED if lost_state(reports.attempts()) else records.SUCCEEDED


def describe(job: JobRecord, folder: JobFolder, reports: Reports) -> JobStatus:
    """Build a job's status from its record and from what its runner has reported."""
    if job.state in (records.QUEUED, records.RECOVERING):
        note_view(folder.path)
    attempts = reports.attempts()
    safe = reports.safe()
    transfer = Transfer.read(folder.path) if job.active else Transfer()
    machines = Machines(folder.path)
    progress = _progress(job, attempts, safe)
    cost = costs.cost_of(job, attempts, machines.all, time.time())
    at_risk = None
    if attempts and job.active:
        at_risk = _at_risk(attempts[-1], safe)
    resumes = _resumes(attempts)
    findings = diagnose(job, attempts, folder.layout)
    return {
        "id": job.id,
        "name": job.name,
        "state": cast(records.State, state_of(job, reports)),
        "message": _UNRECORDED if job.is_halted else job.message,
        "failure": _failure(job, attempts),
        "backend": job.spec.backend,
        "profile": job.profile,
        "dir": str(folder.path),
        "created": job.created,
        "attempts": _attempts(job, attempts),
        "resumes": resumes,
        "resume": _most_telling(resumes),
        "steered": _steered(attempts),
        "stale_since": job.stale_since if job.active else None,
        "queue": _queue(job),
        "progress": progress,
        "checkpoint": _checkpoints(job, attempts, safe),
        "protection": _protection(job, attempts),
        "unprotected": _unprotected(job, attempts, at_risk),
        "sync": {
            "bytes_in_flight": transfer.bytes_in_flight,
            "rate": transfer.rate,
            "at_risk": at_risk,
        },
        "why": [cast(Explanation, finding.model_dump()) for finding in findings],
        "usage": sizing.usage(job, attempts),
        "cost": _cost(cost, seconds_left(job, progress, attempts)) if cost else None,
        "fallbacks": [place.profile for place in job.fallbacks],
        "sweep": _membership(job.sweep) if job.sweep else None,
        "notes": job.notes,
        "warnings": _warnings(job, attempts, transfer, machines),
    }
