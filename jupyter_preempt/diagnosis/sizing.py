"""What a job has used, and what it should ask for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..formats.attempt_report import AttemptReport
from ..model import records
from ..model.records import JobRecord
from ..model.status import Usage
from ..model.units import format_duration

_MARGIN = 1.25


def as_option(size: float) -> str:
    """Write a size for `--mem`, rounded up to 256 MB or to whole gigabytes."""
    megabytes = math.ceil(size / 2**20)
    if megabytes > 768:
        return f"{math.ceil(megabytes / 1024)}G"
    return f"{math.ceil(megabytes / 256) * 256}M"


def peak(attempts: Sequence[AttemptReport], name: str) -> float | None:
    """The highest value of one kind of usage over all attempts."""
    return max((a.peaks[name] for a in attempts if name in a.peaks), default=None)


def usage(job: JobRecord, attempts: Sequence[AttemptReport]) -> Usage:
    """Summarise a job's peak usage. Options are suggested only once it has succeeded."""
    memory, cpus = peak(attempts, "memory"), peak(attempts, "cpu")
    seconds = sum(attempt.seconds for attempt in attempts)
    suggested = {}
    if job.state == records.SUCCEEDED and memory:
        # The samples are of the first process and its children, and each rank needs as much.
        ranks = job.spec.ranks or 1
        minutes = math.ceil(seconds * _MARGIN / 60 / 5) * 5
        suggested = {
            "mem": as_option(memory * ranks * _MARGIN),
            "cpus": str(max(1, math.ceil((cpus or 0) * ranks - 0.2))),
            "time": format_duration(
                60 * (minutes if minutes < 600 else math.ceil(minutes / 60) * 60)
            ),
        }
    return {
        "memory": memory,
        "cpus": cpus,
        "gpu": peak(attempts, "gpu"),
        "gpu_memory": peak(attempts, "gpu memory"),
        "seconds": round(seconds, 1),
        "suggested": suggested,
    }
