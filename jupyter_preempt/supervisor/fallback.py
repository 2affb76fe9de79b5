"""Moves a job that has no worker to another profile."""

from __future__ import annotations

from ..model.machines import RELEASED, Machines
from ..model.records import JobRecord, Place, changed
from ..store.jobs import JobFolder, Store
from .targets import download_checkpoints


def is_portable(job: JobRecord, folder: JobFolder) -> bool:
    """Whether a job's checkpoints have all that it needs to resume in another folder.

    A command resumes from the files that it left where it ran, which are saved only with --watch or
    on pods.
    """
    has_all = job.spec.watch or job.spec.on_pods or not folder.layout.attempt_numbers()
    return bool(has_all) or not folder.bundle.manifest().command


def _folder_identity(place: Place) -> object:
    site = place.worker.site
    claim = site and site.claim
    volume = claim and (claim.context, claim.namespace, claim.name)
    return place.spec.on_pods, place.worker.storage, site and (site.host, site.root, volume)


def shares_its_folder(job: JobRecord, place: Place) -> bool:
    """Whether the job would find its present folder at this other place."""
    return _folder_identity(job.place) == _folder_identity(place)


def moved(store: Store, job: JobRecord, place: Place) -> tuple[JobRecord, list[str]]:
    """Download the job's checkpoints if needed, and return its record for the new place, with notes."""
    folder = store.folder(job.id)
    notes = []
    if not shares_its_folder(job, place):
        download_checkpoints(store, job, *folder.checkpoints.names())
        job = changed(
            job,
            earlier_sites=[*job.earlier_sites, *filter(None, [job.worker.site])],
            earlier_storage=[*job.earlier_storage, *filter(None, [job.worker.storage])],
        )
    if (place.spec.backend, place.spec.release) != (job.spec.backend, job.spec.release):
        machines = Machines(folder.path)
        for machine in machines.kept():
            if machine.note:
                notes.append(
                    f"{machine.note} The job no longer looks after it: give it back yourself."
                )
            machines.save(machine, state=RELEASED)
    return changed(job, **{name: getattr(place, name) for name in Place.model_fields}), notes
