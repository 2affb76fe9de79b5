"""From the store to what backends and transfers work with."""

from __future__ import annotations

import contextlib

from ..backends.base import Home, Target
from ..model.records import JobRecord, Launch
from ..runner.disk.pieces import DamagedError
from ..store.jobs import Store
from ..sync import jobs as sync
from ..sync.link import Link
from ..sync.storage import Storage


def home_of(store: Store, environment: dict[str, str]) -> Home:
    if not store.active_folder.exists():  # A kept connection lasts as long as that does.
        store.prepare()
    return Home(store.home, environment)


def link_of(store: Store, job: JobRecord) -> Link | None:
    site = job.worker.site
    return Home(store.home, store.private(job.id).environment).link(site) if site else None


def target_of(store: Store, job: JobRecord, launch: Launch | None = None) -> Target:
    launch, private = launch or job.launch, store.private(job.id)
    assert launch
    home = Home(store.home, private.environment)
    return Target(
        job, launch, store.folder(job.id).path, private.secrets, store.private_file(job.id), home
    )


def write_settings(store: Store, job: JobRecord) -> None:
    job.run_settings(sorted(store.private(job.id).secrets)).write(
        store.folder(job.id).layout.settings
    )


def bring_home(
    store: Store, job: JobRecord, *checkpoints: str, only: list[str] | None = None
) -> None:
    """Make sure that these checkpoints' pieces, or `only` some of them, are on this machine."""
    folder, link = store.folder(job.id), link_of(store, job)
    for name in checkpoints:
        if link:
            sync.fetch_checkpoint(link, folder.path, name, only)
        elif job.worker.storage and folder.checkpoints.path(name).exists():
            with contextlib.suppress(DamagedError):
                if folder.checkpoints.pieces.missing(folder.checkpoints.manifest(name).digests()):
                    here = Storage(
                        Home(store.home, store.private(job.id).environment).connect(None)
                    )
                    here.ask(
                        "fetch", job.worker.storage, folder=str(folder.path), name=name, only=only
                    )
