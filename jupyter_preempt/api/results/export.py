"""Copies a job's bundle to a folder, from which it runs without jupyter-preempt."""

from __future__ import annotations

import dataclasses
import shutil
from pathlib import Path

from ...backends import backend_named
from ...environments import wanted
from ...formats.bundle import ORIGIN
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...store.jobs import Store
from ...supervisor.targets import download_checkpoints
from ..targets import trust


def export(store: Store, job_id: str, target: Path) -> tuple[list[str], list[str] | None]:
    """Copy a job's bundle to `target`. Returns the names of its secrets, and its submit command."""
    job = store.read(job_id)
    trust.refuse_if_imported(job, "be exported to run")
    folder = store.folder(job_id)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise PreemptError(f"{target} exists and is not an empty folder. Choose another place.")
    if job.awaits_parent and job.parent and store.folder(job.parent).path.exists():
        download_checkpoints(store, store.read(job.parent), FINAL)
    if job.awaits_parent and not (job.parent and store.folder(job.parent).checkpoints.finished()):
        raise PreemptError(
            f"Job {job.name} starts from the results of job {job.parent}. Export it once that has "
            "succeeded."
        )
    shutil.copytree(
        folder.bundle.folder,
        target,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    if job.awaits_parent and job.parent:
        store.folder(job.parent).checkpoints.lend(FINAL, target / ORIGIN, ORIGIN)
    secrets = sorted(store.private(job_id).secrets)
    # Nothing would start a run by hand again after its time limit.
    settings = dataclasses.replace(
        job.run_settings(secrets), time=None, max_time=None, launch=None, settled=0, drilled=[]
    )
    settings.write(target / folder.bundle.settings.name)
    if pins := wanted.from_imports(folder.bundle.manifest().imports, gpu=False).requirements:
        (target / "requirements.txt").write_text(pins)
    return secrets, backend_named(job.spec.backend).export(job, target)
