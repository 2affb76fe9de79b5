"""The evidence from which a job's wait is explained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...model.spec import Spec
from .cluster import Capacity, JobObservation
from .objects import Job, StatusReason


@dataclass(frozen=True)
class Evidence:
    """What is known about one job on a cluster at one moment."""

    job_id: str
    spec: Spec
    namespace: str
    observed: JobObservation
    now: float
    # These two cost requests, so they are called only when they can tell something.
    capacity: Callable[[], Capacity]
    admission: Callable[[Job], StatusReason | None]

    def event(self, about: str, *reasons: str) -> StatusReason | None:
        """The cluster's event about this object with one of these reasons, if there is one."""
        events = self.observed.events
        return next((e.said for e in events if e.about == about and e.said.reason in reasons), None)

    def resume(self, options: str = "") -> str:
        """The commands with which the user would restart the job with other options."""
        command = f"preempt resume {self.job_id} {options}".strip()
        return f"`preempt cancel {self.job_id}`, then `{command}`"
