"""Keeps a sweep's cap. Its array is queued on hold, and each member that ends lets the next go.

The array's own throttle would not count the successors of evicted members, which are plain jobs.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...formats.sweep_ids import member_id, sweep_id_of

HELD = "JobHeldUser"
_SCRIPT = re.compile(r"/launches/((\w+)-(\w+))\.sh")


def order_of(job: str) -> tuple[int, ...]:
    """A sort key for a Slurm job, which is `ID`, or `ID_INDEX` for an array's task."""
    return tuple(map(int, job.split("_")))


def is_job(text: str) -> bool:
    """Whether this is the id of a Slurm job or of an array's task."""
    return bool(re.fullmatch(r"[0-9]{1,18}(_[0-9]{1,18})?", text))


def launch_of(job: str, script: str) -> tuple[str, str] | None:
    """The ids of our job and our launch, if this Slurm job is one of ours."""
    if not (found := _SCRIPT.search(script)):
        return None
    own = member_id(found[2], order_of(job)[1]) if "_" in job else found[2]
    return own, f"{own}-{found[3]}"


def to_release(
    queued: Iterable[tuple[str, str, str]], sweep: str, cap: int, ended: str | None = None
) -> list[str]:
    """The held members that may start now.

    `queued` has each job that has not ended, with its reason and script. `ended` is a member.
    """
    held, busy = [], set()
    for job, reason, script in queued:
        member = (launch_of(job, script) or [""])[0]
        if sweep_id_of(member) == sweep and member != ended:
            held.append(job) if reason == HELD and "_" in job else busy.add(member)
    return sorted(held, key=order_of)[: max(0, cap - len(busy))]
