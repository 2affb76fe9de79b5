"""Finds the earlier jobs of the cell that is being submitted, so that one cell has one job."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from ...formats.errors import PreemptError
from ...model import records
from ...model.recipe import Recipe
from ...model.records import JobRecord
from ...store import index
from ...store.jobs import Store
from ...store.reports import Reports
from ..results import differences
from ..results.differences import Made

_MOST_SHOWN = 6


@dataclass(frozen=True)
class Twin:
    """An active job or sweep of the same cell, and how the new one would differ from it."""

    jobs: list[JobRecord]  # Of a sweep, its active members.
    changes: list[str]

    @property
    def title(self) -> str:
        first = self.jobs[0]
        if first.sweep:
            return f"sweep {first.sweep.name} ({first.sweep.id}), which is still active"
        return f"job {first.name} ({first.id}), which is still {first.state}"

    def as_text(self) -> str:
        shown = self.changes[:_MOST_SHOWN]
        if more := len(self.changes) - len(shown):
            shown.append(f"and {more} more")
        return "\n  ".join([f"This cell has {self.title}. Since then:", *shown])

    def refusal(self) -> PreemptError:
        return PreemptError(
            f"{self.as_text()}\nNothing was queued. --replace cancels that one and submits this, and "
            "--beside or another --name runs both."
        )


def _name_of(job: JobRecord) -> str:
    return job.sweep.name if job.sweep else job.name


def _is_of_the_same_cell(old: JobRecord, new: JobRecord) -> bool:
    """Another name means a second run on purpose. Not every front end gives cells ids."""
    if (_name_of(old), old.folder, old.notebook) != (_name_of(new), new.folder, new.notebook):
        return False
    if new.cell_id and old.cell_id == new.cell_id and new.is_all_of_its_cell:
        return True
    return bool(new.cell.code) and old.cell.code == new.cell.code


def of(store: Store, new: Sequence[JobRecord], recipe: Recipe) -> list[Twin]:
    """The twins of a new job, or of a new sweep's members. One that is no different comes first."""
    groups: dict[str, list[JobRecord]] = {}
    for job in store.active():
        if job.active and not job.ending and _is_of_the_same_cell(job, new[0]):
            groups.setdefault(job.sweep.id if job.sweep else job.id, []).append(job)
    found = [Twin(jobs, _changes(store, jobs[0], new, recipe)) for jobs in groups.values()]
    return sorted(found, key=lambda twin: (bool(twin.changes), -twin.jobs[0].created))


def _changes(store: Store, old: JobRecord, new: Sequence[JobRecord], recipe: Recipe) -> list[str]:
    members = store.members(old.sweep.id) if old.sweep else [old]
    before = differences.made(store, members[0])
    found = differences.between([before, Made(new[0], recipe)])
    changes = [differences.in_a_line(d) for d in found if d["kind"] != differences.COMMIT]
    swept = [[job.sweep and job.sweep.values for job in jobs] for jobs in (members, new)]
    if swept[0] != swept[1]:
        changes.append("the swept values have changed")
    if not (changes or before.recipe.packages or members[0].identity == new[0].identity):
        changes.append("something may have changed that the job has no record of")
    return changes


def note_on_a_failure(store: Store, new: JobRecord) -> list[str]:
    """Say that this cell's last job has failed with work that the new one could go on from."""
    if new.parent or not new.cell.code:
        return []
    last = next(
        (e for e in index.entries(store) if (e.name, e.folder) == (new.name, new.folder)), None
    )
    with contextlib.suppress(PreemptError):
        if last and (old := store.read(last.id)).state == records.FAILED and old.cell.code:
            safe = Reports(store.folder(old.id)).safe()
            if safe and safe.step and "frames" in safe.details:
                return [
                    f"This job starts from step 0. Job {old.name} ({old.id}) has failed with a "
                    f"checkpoint of step {safe.step}. To go on from that, submit the cell with --from "
                    f"{old.id} --replace."
                ]
    return []
