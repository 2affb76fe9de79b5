"""Writes new jobs to the store: all of them, or none."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Sequence

from ...capture.cell import Captured
from ...formats.bundle import ORIGIN
from ...model.records import JobRecord
from ...runner.remote.transfer_server import link_or_copy
from ...store.jobs import JobFolder, Store
from ...store.private import Private
from ...store.sweep_barrier import holding_back
from ..targets import placement


def create(
    store: Store, jobs: Sequence[JobRecord], captured: Captured, webhook: str | None
) -> None:
    """Write a job, or all members of a sweep, to the store. Members share their bundle's files."""
    made: list[JobRecord] = []
    private = Private(captured.draft.secrets.values, placement.inherited_environment(), webhook)
    with holding_back(store, jobs[0].sweep.id) if jobs[0].sweep else contextlib.nullcontext():
        try:
            for job in jobs:
                first_member = store.folder(made[0].id) if made else None
                store.create(
                    job, private, functools.partial(_fill, store, captured, job, first_member)
                )
                made.append(job)
        except BaseException:
            for job in made:
                with contextlib.suppress(OSError):
                    store.remove(job.id)
            raise


def _fill(
    store: Store,
    captured: Captured,
    job: JobRecord,
    first_member: JobFolder | None,
    folder: JobFolder,
) -> None:
    draft = captured.draft
    draft.manifest.sweep = job.sweep.id if job.sweep else None
    if first_member:
        shutil.copytree(
            first_member.bundle.folder, folder.bundle.folder, copy_function=link_or_copy
        )
    else:
        draft.write(folder.bundle.folder)
    job.run_settings(sorted(draft.secrets.values)).write(folder.layout.settings)
    captured.recipe.write(folder.path)
    if captured.checkpoint and job.parent:
        parent = store.folder(job.parent).checkpoints
        parent.lend(captured.checkpoint, folder.bundle.origin.folder, ORIGIN)
