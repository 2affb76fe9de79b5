"""What SkyPilot's word and the machines' reports together say of a launch. Pure."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from ...formats.bucket_mail import KEY_EXPIRES, UNUSED, MachineReport
from ...model import costs
from ...model.findings import Finding
from ...model.observations import Cause, Ended, Pending, Running
from ...model.records import JobRecord, Queue
from ...model.units import format_duration
from ...runner.pod.folder import DOOMED, MAX_COST, UNSTARTABLE
from .sdk import ManagedJob, plain

_NEVER_RUNS = ("FAILED_PRECHECKS", "FAILED_NO_RESOURCE", "FAILED_SETUP")
KEY_HAS_AGED = Ended(
    Cause.TAKEN_AWAY,
    findings=(
        Finding(summary="It needed a new key for its bucket, and so a new machine.", past=True),
    ),
)
FOUND_NO_MACHINE = Ended(
    Cause.TAKEN_AWAY,
    findings=(
        Finding(summary="SkyPilot found no machine in time, and is asked again.", past=True),
    ),
)


def _losses(reports: Sequence[MachineReport], is_alive: bool) -> tuple[Finding, ...]:
    lost = [r for r in reports[: -1 if is_alive else None] if r.over in (None, DOOMED)]
    if not lost:
        return ()
    how = "after a notice" if lost[-1].had_notice or lost[-1].over else "with no notice"
    evidence = [f"{r.place}, after {format_duration(max(0, r.until - r.since))}" for r in lost[-5:]]
    summary = f"Its machine in {lost[-1].place} was taken away {how}."
    return (Finding(summary=summary, evidence=evidence, past=True),)


def while_open(
    name: str, managed: ManagedJob | None, reports: Sequence[MachineReport], is_alive: bool
) -> Pending | Running:
    """The observation of a launch that has not ended."""
    number = str(managed.number) if managed else name
    queue, state = Queue(id=number), managed.state if managed else "PENDING"
    last = reports[-1] if reports else None
    if last and (is_alive or last.over not in (None, DOOMED)):
        first = last.first_attempt or sys.maxsize
        findings = _losses(reports, True)
        return Running(name, "", queue, last.doing, first_attempt=first, findings=findings)
    if state == "RUNNING" and len(reports) <= (managed.recoveries if managed else 0):
        note, findings = "The machine is setting itself up.", _losses(reports, False)
        return Running(name, "", queue, note, first_attempt=sys.maxsize, findings=findings)
    if state == "RUNNING" and last:
        text = "The machine has gone. SkyPilot is about to replace it."
        if not last.over:
            text = "The machine has not reported for a while. SkyPilot replaces it if it is lost."
        return Running(name, text, queue, findings=_losses(reports, True))
    reason = f"SkyPilot is looking for {'another' if last else 'a'} machine."
    evidence = [f"Managed job {number} is {state}.", plain(managed.detail) if managed else ""]
    waiting = Finding(
        summary=reason,
        evidence=list(filter(None, evidence)),
        fix=f"`sky jobs logs --controller {number}` shows where it has tried. More clouds in "
        "`infra`, another GPU type or a higher `max-price` give it more to choose from.",
    )
    queue = Queue(id=number, reason=reason)
    return Pending(name, reason, queue, (waiting, *_losses(reports, False)))


def needs_its_output(managed: ManagedJob | None, last: MachineReport | None) -> bool:
    """Whether only what the managed job has printed can say why it has ended."""
    is_unexplained = not last or last.over in (None, DOOMED, UNSTARTABLE)
    return bool(managed and managed.state == "FAILED" and is_unexplained)


def ending(
    job: JobRecord, managed: ManagedJob | None, reports: Sequence[MachineReport], output: str
) -> Ended:
    """How a launch has ended. `managed` is None if SkyPilot has no controller for it any more."""
    why, state = reports[-1].over if reports else None, managed.state if managed else ""
    said = "\n".join(output.splitlines()[-25:])[-2000:]

    def is_because(reason: str) -> bool:
        return why == reason or f": {reason}." in said

    if is_because(MAX_COST):
        return Ended(Cause.AT_LIMIT, costs.at_max_cost(job))
    if is_because(KEY_EXPIRES):
        return KEY_HAS_AGED
    if is_because(UNUSED):
        return Ended(
            Cause.AT_LIMIT,
            f"Its machine was given back after {format_duration(job.spec.max_unused)} in which it "
            f"could not start the job, or not reach {job.spec.storage}. Mend that, or raise "
            f"`max-unused`. Then `preempt resume {job.id}` goes on.",
        )
    if managed and state in _NEVER_RUNS:
        detail = plain(managed.detail) or state
        return Ended(Cause.REFUSED, f"SkyPilot cannot run the job: {detail}")
    if why == UNSTARTABLE or (state == "FAILED" and not reports):
        return Ended(
            Cause.REFUSED, f"The job could not be started:\n{said or 'it printed nothing'}"
        )
    if managed and state == "CANCELLED" and "wait_for_scheduling_timeout" in managed.detail:
        return FOUND_NO_MACHINE
    if state == "CANCELLED" and why in (None, DOOMED):
        return Ended(Cause.CANCELLED)
    return Ended(Cause.UNKNOWN, findings=_losses(reports, False))
