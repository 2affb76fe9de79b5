"""The earlier jobs that a new cell builds on, or may be expecting the results of."""

from __future__ import annotations

from ...capture.cell import Kernel
from ...capture.kernel.recorder import this_notebook
from ...capture.lineage import EarlierJob
from ...formats.errors import PreemptError
from ...model import records
from ...model.records import JobRecord
from ...runner.state import results
from ...store.jobs import Store
from ...store.reports import Reports
from ...supervisor.targets import download_checkpoints


def _earlier(store: Store, record: JobRecord) -> EarlierJob:
    folder = store.folder(record.id)
    manifest, final = folder.bundle.manifest(), Reports(folder).final()
    work = folder.layout.work / manifest.workdir["cwd"]
    changes = set(final.details.get("changed", ())) if final else set(record.cell.changes)
    variables = set(results.names_in(final)) if final else changes | set(manifest.fingerprints)
    return EarlierJob(record, changes, manifest, work, variables)


def with_checkpoints(store: Store, record: JobRecord) -> EarlierJob:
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
    if not record.active and record.state != records.SUCCEEDED:
        raise PreemptError(
            f"Job {record.name} has no final variables: its state is {record.state}. Resume it "
            f"first, or go on from its last checkpoint with --from {record.id}."
        )
    return _earlier(store, record)


def unpulled(store: Store, kernel: Kernel, parent: EarlierJob | None) -> list[EarlierJob]:
    """The jobs of this notebook whose results a new cell might be expecting."""
    everything = {record.id: record for record in store.all()}
    inherited, ancestor = set(), parent.record if parent else None
    while ancestor:
        inherited.add(ancestor.id)
        ancestor = everything.get(ancestor.parent or "")
    here = kernel.now.cwd, this_notebook()
    return [
        _earlier(store, record)
        for record in everything.values()
        if record.cell.code
        and record.id not in inherited
        and record.state not in (records.FAILED, records.CANCELLED)
        and (record.id in kernel.history.submits or (record.folder, record.notebook) == here)
    ]
