"""A job's state as `show --json` gives it."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Any

from ...diagnosis import diagnose, sizing
from ...formats.attempt_report import AttemptReport
from ...formats.exits import EVICTED, FAILED, MAX_TIME, SUCCEEDED, TIME_LIMIT
from ...model import costs, records
from ...model.machines import Machines
from ...model.records import JobRecord
from ...model.transfers import Transfer
from ...store.jobs import JobFolder
from ...store.reports import Reports


def _reason(job: JobRecord, attempt: AttemptReport, last_of_launch: bool) -> str | None:
    launch = next((launch for launch in job.launches if launch.tag == attempt.launch), None)
    ended = launch.ended if launch else None
    if attempt.exit in (SUCCEEDED, FAILED, TIME_LIMIT, MAX_TIME):
        return attempt.exit
    if last_of_launch and ended in (records.CANCELLED, FAILED, SUCCEEDED):
        return ended
    if last_of_launch and not ended and (job.ending or not attempt.exit):
        return None
    return EVICTED


def _queue(job: JobRecord) -> dict[str, Any] | None:
    if not (queue := job.queue):
        return None
    left = queue.ends and max(0, round(queue.ends - time.time()))
    return {
        **queue.model_dump(include={"id", "reason", "position", "expected_start"}),
        "time_left": left,
    }


def _at_risk(attempt: AttemptReport, safe_step: int | None) -> dict[str, int]:
    """What would be done again if the worker and its disk went now."""
    since = attempt.saved_at.get(safe_step, attempt.started)
    until = time.time() if attempt.exit is None else attempt.last_seen
    seconds = until - since if since and until and attempt.running else 0
    return {
        "steps": max(0, (attempt.step or 0) - (safe_step or 0)),
        "seconds": max(0, round(seconds)),
    }


def seconds_left(
    job: JobRecord, progress: dict[str, Any], attempts: Sequence[AttemptReport]
) -> int | None:
    """Of running, at the last pace that is known."""
    rate = next((attempt.rate for attempt in reversed(attempts) if attempt.rate), None)
    if not (job.active and rate and progress["total"]):
        return None
    return round((progress["total"] - progress["step"]) / rate)


def _cost(cost: costs.Cost, left: float | None) -> dict[str, float | None]:
    sums = {
        "spent": cost.spent,
        "projected": cost.projected(left),
        "lost": cost.lost,
        "saved": cost.saved,
    }
    return {name: dollars and round(dollars, 4) for name, dollars in sums.items()}


def describe(job: JobRecord, folder: JobFolder, reports: Reports) -> dict[str, Any]:
    attempts, checkpoint = reports.attempts(), reports.safe()
    last_of = {attempt.launch: attempt for attempt in attempts}
    safe = checkpoint and {"step": checkpoint.step, "bytes": checkpoint.bytes}
    saving = attempts[-1].saving if attempts and job.state == records.RUNNING else None
    if attempts and job.active and not saving and attempts[-1].saved_step is not None:
        saving = attempts[-1].saved_step, attempts[-1].saved_bytes
    transfer = Transfer.read(folder.path) if job.active else Transfer()
    warnings = [text for attempt in attempts for text in attempt.warnings] + [
        transfer.trouble,
        transfer.bucket,
        transfer.notice,
    ]
    machines = Machines(folder.path)
    warnings += [
        f"{m.note} `preempt rm {job.id}` gives it back." for m in machines.kept() if m.note
    ]
    steps = [attempt.step for attempt in attempts if attempt.step is not None]
    totals = [attempt.total for attempt in attempts if attempt.total]
    step = (
        checkpoint.step
        if checkpoint and job.state == records.SUCCEEDED
        else steps[-1]
        if steps
        else 0
    )
    progress = {"step": step, "total": max(step, totals[-1]) if totals else None}
    cost = costs.cost_of(job, attempts, machines.all, time.time())
    return {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "message": job.message,
        "backend": job.spec.backend,
        "profile": job.profile,
        "dir": str(folder.path),
        "created": job.created,
        "attempts": [
            {
                "number": attempt.number,
                "host": attempt.host,
                "reason": _reason(job, attempt, last_of[attempt.launch] is attempt),
                "first_step": attempt.resumed_at,
                "last_step": attempt.step,
                "seconds": round(attempt.seconds, 1),
            }
            for attempt in attempts
        ],
        "stale_since": job.stale_since if job.active else None,
        "queue": _queue(job),
        "progress": progress,
        "checkpoint": {
            "latest": {"step": saving[0], "bytes": saving[1]} if saving else safe,
            "safe": safe,
        },
        "sync": {
            **transfer.model_dump(include={"bytes_in_flight", "rate"}),
            "at_risk": _at_risk(attempts[-1], safe["step"] if safe else None)
            if attempts and job.active
            else None,
        },
        "why": [finding.model_dump() for finding in diagnose(job, attempts, folder.layout)],
        "usage": sizing.usage(job, attempts),
        "cost": cost and _cost(cost, seconds_left(job, progress, attempts)),
        "fallbacks": [place.profile for place in job.fallbacks],
        "sweep": job.sweep
        and {
            **job.sweep.model_dump(include={"id", "name", "number"}),
            "values": json.loads(json.dumps(job.sweep.parsed, default=repr, skipkeys=True)),
        },
        "notes": job.notes,
        "warnings": list(dict.fromkeys(filter(None, warnings))),
    }
