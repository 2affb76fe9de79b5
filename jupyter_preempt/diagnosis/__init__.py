"""Explains why a job is slow, has failed or restarts, from what its runner has reported.

Why a job waits is reported by its backend.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..formats.attempt_report import AttemptReport
from ..formats.run_layout import RunLayout
from ..model.findings import Finding
from ..model.records import JobRecord
from . import failures, restarts, symptoms


def diagnose(job: JobRecord, attempts: Sequence[AttemptReport], layout: RunLayout) -> list[Finding]:
    """Collect the findings about a job. The backend's come first, since it knows more of an end."""
    found = list(job.findings)
    if job.active or all(finding.past for finding in found):
        found += failures.of(job, attempts, layout) or restarts.why_stopped(job, attempts)
    found += symptoms.of(job, attempts)
    if not any(finding.past for finding in found):
        found += restarts.last_one(job, attempts)
    return found
