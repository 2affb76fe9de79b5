"""Takes a job that has no worker to another place."""

from __future__ import annotations

from ..model.machines import RELEASED, Machines
from ..model.records import JobRecord, Place, changed
from ..store.jobs import JobFolder, Store
from .targets import download_checkpoints


def is_portable(job: JobRecord, folder: JobFolder) -> bool:
    """A command goes on from the files that it left where it ran, unless its checkpoints have them."""
    has_all = job.spec.watch or job.spec.on_pods or not folder.layout.attempt_numbers()
    return bool(has_all) or not folder.bundle.manifest().command


def _whereabouts(place: Place) -> object:
    site = place.worker.site
    claim = site and site.claim
    volume = claim and (claim.context, claim.namespace, claim.name)
    return place.spec.on_pods, place.worker.storage, site and (site.host, site.root, volume)


def shares_its_folder(job: JobRecord, place: Place) -> bool:
    return _whereabouts(job.place) == _whereabouts(place)


def moved(store: Store, job: JobRecord, place: Place) -> tuple[JobRecord, list[str]]:
    """The record, once the job's checkpoints can follow it, and what the user should know."""
    folder, notes = store.folder(job.id), []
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
