"""Explains what is wrong with a running job: a stall, a diverged loss or an idle GPU."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from ..formats.attempt_report import AttemptReport, IdleGpu, Stall
from ..formats.events import Diverged
from ..model import records
from ..model.findings import Finding
from ..model.records import JobRecord
from ..model.units import format_duration, format_size


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(moment, 0), 1e11)))


def _stalled(job: JobRecord, stall: Stall) -> Finding:
    summary = "It has taken no step for far longer than usual."
    evidence = [f"It has been at step {stall.step} since {_clock(stall.since)}."]
    if stall.usual is None:
        summary = "It has not taken a step yet."
        evidence = [f"It began at {_clock(stall.since)}."]
    else:
        evidence.append(f"No step before took more than {format_duration(stall.usual + 0.5)}.")
    evidence += [f"In {line[:300]}" for line in stall.stack] or ["Its stack could not be read."]
    fix = f"If it hangs, `preempt evict {job.id}` starts it again from its last checkpoint."
    return Finding(summary=summary, evidence=evidence, fix=fix)


def _diverged(job: JobRecord, loss: Diverged) -> Finding:
    name = loss.name[:100]
    evidence = [f"`{name}` was {loss.value} at step {loss.step}."]
    if loss.finite_at is not None and loss.finite_at < loss.step:
        evidence.append(f"It was last seen finite at step {loss.finite_at}.")
    first = f"`preempt cancel {job.id}`, and submit" if job.active else "Submit"
    return Finding(
        summary=f"The loss has gone to {'NaN' if loss.value == 'nan' else 'infinity'}.",
        evidence=evidence,
        fix=f"{first} the cell with a lower learning rate or clipped gradients. `preempt pull "
        f"{job.id}` gives its variables to look into.",
    )


def _idle(job: JobRecord, gpu: IdleGpu) -> Finding:
    held = gpu.usage.get("gpu memory", 0)
    cpu = gpu.usage.get("cpu", 0)
    fix = "Move the model and each batch to the GPU, or submit without --gpus."
    if held > 600 << 20:  # More than a context alone takes.
        fix = (
            "It may be waiting for data. Give the loader more workers, and the job more cores: "
            f"`preempt resume {job.id} --on {job.profile} --cpus {2 * (job.spec.cpus or 2)}`."
        )
    evidence = [
        f"Its load has been under 5 % since {_clock(gpu.since)}.",
        f"It holds {format_size(held)}, while the job uses {cpu:.1f} CPU cores.",
    ]
    return Finding(summary="The GPU is idle.", evidence=evidence, fix=fix)


def of(job: JobRecord, attempts: Sequence[AttemptReport]) -> Iterator[Finding]:
    """Yield a finding for each symptom of the job's last attempt."""
    if not attempts:
        return
    last = attempts[-1]
    if last.diverged:
        yield _diverged(job, last.diverged)
    if job.state in (records.STARTING, records.RUNNING) and last.exit is None:
        if last.stall:
            yield _stalled(job, last.stall)
        if last.idle_gpu:
            yield _idle(job, last.idle_gpu)
