"""Tells a cancel and a lack of memory from the endings after which a job goes on."""

from __future__ import annotations

import re
from pathlib import Path

CANCELLED = "it was cancelled"
REPLACED = "it has been submitted anew"
OUT_OF_MEMORY = "it ran out of memory"
STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "DEADLINE", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "REVOKED"}
)


def greeting(job: str) -> str:
    """What a batch script prints first."""
    return f"Slurm job {job} starts on"


def read_log(path: Path) -> str:
    """The end of a batch script's log, in which Slurm says why it ended a job."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - (1 << 20)))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def ending(job: str, state: str | None, log: str) -> str | None:
    """Why nothing may follow this Slurm job, if that is so.

    COMPLETING hides the real state, and Slurm forgets a job after MinJobAge (`state` is None).
    The batch step's line in the log is there before SIGTERM is, and stays. A step's line proves
    nothing: at the start of a grace time it reads like a cancel.
    """
    # Slurm's own lines have an array's task by its number, which the greeting gives too.
    own = (re.findall(rf"{greeting(job)} \S+ as (\d+)", log) or [job])[-1]
    memory = (
        rf"oom[-_]kill event.* in (StepId=|step ){own}\.|[= ]{own}\.\w+ exceeded .*memory limit"
    )
    if state == "OUT_OF_MEMORY" or re.search(memory, log):
        return OUT_OF_MEMORY
    if state not in (None, "COMPLETING"):
        return CANCELLED if state in ("CANCELLED", "DEADLINE") else None
    _, started, since = log.rpartition(greeting(job))
    causes = re.findall(
        rf"\*\*\* JOB {own} ON \S+ CANCELLED AT \S+(?: DUE to (.+?))? \*\*\*", since, re.I
    )
    if causes and (not causes[-1] or causes[-1].upper().startswith("SIGNAL")):
        return CANCELLED
    # Only a cancel takes a waiting job out of the queue, be it new or requeued.
    waited = "REQUEUE" in causes[-1] if causes else not started
    return CANCELLED if state is None and waited else None
