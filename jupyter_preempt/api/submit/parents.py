"""The earlier jobs that a new cell builds on, or may be expecting the results of."""

from __future__ import annotations

from pathlib import Path

from ...capture.cell import Kernel
from ...capture.kernel.recorder import this_notebook
from ...capture.lineage import EarlierJob
from ...formats.errors import PreemptError
from ...formats.folder_plan import root_in
from ...model import records
from ...model.recipe import Recipe
from ...model.records import JobRecord
from ...runner.state import results
from ...store import index
from ...store.jobs import Store
from ...store.lookup import find_job
from ...store.reports import Reports
from ...supervisor.targets import download_checkpoints
from ..targets import trust

# For each ended job that `unpulled` has read: its record's stamp, and what was made of it. So a
# kernel reads its notebook's jobs once, and not at each submit.
_ended: dict[Path, tuple[str, EarlierJob | None]] = {}


def _earlier(store: Store, record: JobRecord) -> EarlierJob:
    folder = store.folder(record.id)
    manifest = folder.bundle.manifest()
    final = Reports(folder).final()
    work = root_in(folder.layout.root, manifest.workdir) / manifest.workdir["cwd"]
    changes = set(final.details.get("changed", ())) if final else set(record.cell.changes)
    variables = set(results.names_in(final)) if final else changes | set(manifest.fingerprints)
    return EarlierJob(record, changes, folder.bundle, manifest, work, variables)


def named(store: Store, reference: str, name: str, cell_id: str | None, text: str) -> JobRecord:
    """The job that `--from` or `--after` means, for a new job of this name, cell and code.

    Once `--name bug --from bug` has been run, `bug` is that cell's own job. While that is active,
    running the cell again means the same parent as before.
    """
    job = find_job(store, reference)
    trust.refuse_if_imported(job, "be gone on from")
    if not (job.active and job.parent and reference == name == job.name):
        return job
    recipe = Recipe.read(store.folder(job.id).path)
    has_this_code = recipe is not None and recipe.code.strip() == text.strip()
    is_its_own = has_this_code or (cell_id is not None and job.cell_id == cell_id)
    return store.read(job.parent) if is_its_own else job


def with_checkpoints(store: Store, record: JobRecord) -> EarlierJob:
    """The parent for `--from`, with its checkpoints downloaded. Raises while it is active."""
    if record.active:
        raise PreemptError(
            f"Job {record.name} is still {record.state}. Cancel it first, which saves a "
            f"checkpoint: `%preempt cancel {record.id}`."
        )
    job = _earlier(store, record)
    checkpoints = store.folder(record.id).checkpoints
    download_checkpoints(store, record, *checkpoints.names())
    job.checkpoints = list(checkpoints.whole(warn=print))
    job.variables |= {
        name for _, found in job.checkpoints for name in found.details.get("variables", ())
    }
    return job


def to_wait_for(store: Store, record: JobRecord) -> EarlierJob:
    """The parent for `--after`. Raises if it has ended without results."""
    if record.state == records.FAILED and Reports(store.folder(record.id)).final():
        raise PreemptError(
            f"Job {record.name} has lost state in a resume, so its results are in doubt. To go on "
            f"from them anyway, run `%preempt pull {record.id}` and submit without --after."
        )
    if not record.active and record.state != records.SUCCEEDED:
        raise PreemptError(
            f"Job {record.name} has no final variables: its state is {record.state}. Resume it "
            f"first, or go on from its last checkpoint with --from {record.id}."
        )
    return _earlier(store, record)


def unpulled(store: Store, kernel: Kernel, parent: EarlierJob | None) -> list[EarlierJob]:
    """The jobs of this notebook whose results a new cell might be expecting, newest first."""
    entries = {entry.id: entry for entry in index.entries(store)}
    inherited = set()
    ancestor = parent.record.id if parent else None
    while ancestor in entries:
        inherited.add(ancestor)
        ancestor = entries[ancestor].parent
    here = kernel.at_submit.cwd, this_notebook()
    found = (
        _if_it_may_have_results(store, entry.id)
        for entry in entries.values()
        if entry.is_cell
        and entry.id not in inherited
        and (entry.id in kernel.history.submits or (entry.folder, entry.notebook) == here)
    )
    return list(filter(None, found))


def _if_it_may_have_results(store: Store, job_id: str) -> EarlierJob | None:
    path = store.folder(job_id).path
    stamp = store.stamp(job_id)
    if path in _ended and _ended[path][0] == stamp:
        return _ended[path][1]
    try:
        record = store.read(job_id)
    except PreemptError:  # It has been removed or damaged since it was indexed.
        return None
    job = None if record.state in (records.FAILED, records.CANCELLED) else _earlier(store, record)
    if not record.active:
        _ended[path] = stamp, job
    return job
