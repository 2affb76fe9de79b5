"""Builds from the store what backends and transfers need to act on a job."""

from __future__ import annotations

import contextlib

from ..backends.base import Client, Target
from ..formats.pieces import DamagedError
from ..model.records import JobRecord, Launch
from ..store.jobs import Store
from ..sync import jobs as sync
from ..sync.storage import Storage
from ..sync.transfer_client import TransferClient


def client_of(store: Store, environment: dict[str, str]) -> Client:
    """Describe this machine to a backend: the store's root, and the environment to connect with."""
    if not store.active_folder.exists():  # A connection daemon exits when that folder is missing.
        store.prepare()
    return Client(store.root, environment)


def link_of(store: Store, job: JobRecord) -> TransferClient | None:
    """A client for transfers with the job's site. None if the job has no site."""
    site = job.worker.site
    return Client(store.root, store.private(job.id).environment).link(site) if site else None


def target_of(store: Store, job: JobRecord, launch: Launch | None = None) -> Target:
    """Describe a job and one of its launches, by default the open one, to its backend."""
    launch = launch or job.launch
    private = store.private(job.id)
    assert launch
    client = Client(store.root, private.environment)
    return Target(
        job, launch, store.folder(job.id).path, private.secrets, store.private_file(job.id), client
    )


def write_settings(store: Store, job: JobRecord) -> None:
    """Write the job's `run.json` from its record, and make the folder for its launches' output."""
    (store.folder(job.id).path / "launches").mkdir(exist_ok=True)
    job.run_settings(sorted(store.private(job.id).secrets)).write(
        store.folder(job.id).layout.settings
    )


def download_checkpoints(
    store: Store, job: JobRecord, *checkpoints: str, only: list[str] | None = None
) -> None:
    """Make sure that these checkpoints' pieces, or `only` some of them, are on this machine."""
    folder = store.folder(job.id)
    transfers = link_of(store, job)
    for name in checkpoints:
        if transfers:
            sync.fetch_checkpoint(transfers, folder.path, name, only)
        elif job.worker.storage and folder.checkpoints.path(name).exists():
            with contextlib.suppress(DamagedError):
                if folder.checkpoints.pieces.missing(folder.checkpoints.manifest(name).digests()):
                    bucket = Storage(
                        Client(store.root, store.private(job.id).environment).connect(None)
                    )
                    bucket.ask(
                        "fetch", job.worker.storage, folder=str(folder.path), name=name, only=only
                    )
