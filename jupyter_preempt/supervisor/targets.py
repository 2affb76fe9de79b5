"""Builds from the store what backends and transfers need to act on a job."""

from __future__ import annotations

import contextlib

from ..backends.base import Client, Target
from ..formats.pieces import DamagedError
from ..model.records import CANCELLED, JobRecord, Launch
from ..store.jobs import JobFolder, Store
from ..store.private import Private
from ..sync import jobs as sync
from ..sync.transfer_client import TransferClient


def client_of(store: Store, environment: dict[str, str]) -> Client:
    """Describe this machine to a backend: the store's root, and the environment to connect with."""
    if not store.active_folder.exists():  # A connection daemon exits when that folder is missing.
        store.prepare()
    return Client(store.root, environment)


def link_of(store: Store, job: JobRecord) -> TransferClient | None:
    """A client for transfers with the job's site. None if the job has no site."""
    site = job.worker.site
    return _client_for(store, job).link(site) if site else None


def _client_for(store: Store, job: JobRecord) -> Client:
    return Client(store.root, store.private_or_none(job.id).environment)


def private_of(store: Store, job: JobRecord) -> Private:
    """The job's secrets. One that is to start nothing more does without damaged ones."""
    is_over = not job.active or (job.ending and job.ending.state == CANCELLED)
    return store.private_or_none(job.id) if is_over else store.private(job.id)


def target_of(
    store: Store, job: JobRecord, launch: Launch | None = None, to_start: bool = True
) -> Target:
    """Describe a job and one of its launches, by default the open one, to its backend.

    Unless it may be used `to_start` the job, it does without secrets that are damaged.
    """
    launch = launch or job.launch
    private = private_of(store, job) if to_start else store.private_or_none(job.id)
    assert launch
    client = Client(store.root, private.environment)
    return Target(
        job, launch, store.folder(job.id).path, private.secrets, store.private_file(job.id), client
    )


def write_settings(store: Store, job: JobRecord) -> None:
    """Write the job's `run.json` from its record, and make the folder for its launches' output."""
    (store.folder(job.id).path / "launches").mkdir(exist_ok=True)
    job.run_settings(sorted(private_of(store, job).secrets)).write(
        store.folder(job.id).layout.settings
    )


def download_checkpoints(
    store: Store,
    job: JobRecord,
    *checkpoints: str,
    only: list[str] | None = None,
    into: JobFolder | None = None,
) -> None:
    """Make sure that these checkpoints' pieces, or `only` some of them, are on this machine."""
    folder = into or store.folder(job.id)
    transfers = link_of(store, job)
    for name in checkpoints:
        if transfers:
            sync.fetch_checkpoint(transfers, folder.path, name, only)
        elif job.worker.storage and folder.checkpoints.path(name).exists():
            with contextlib.suppress(DamagedError):
                if folder.checkpoints.pieces.missing(folder.checkpoints.manifest(name).digests()):
                    bucket = _client_for(store, job).storage()
                    bucket.ask(
                        "fetch", job.worker.storage, folder=str(folder.path), name=name, only=only
                    )
