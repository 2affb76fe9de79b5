"""From the store to what backends and transfers work with."""

from __future__ import annotations

from ..backends.base import Target
from ..model.records import JobRecord, Launch, Site
from ..runner.slurm.clients import clean_environment
from ..store.jobs import Store
from ..sync import jobs as sync
from ..sync.link import Link
from ..transport import Transport, connect


def transport_to(
    store: Store, host: str | None, control_socket: str | None, environment: dict[str, str]
) -> Transport:
    if host:
        store.prepare()
    return connect(host, control_socket, clean_environment(environment), store.active_folder)


def link_to(store: Store, site: Site, environment: dict[str, str]) -> Link:
    return Link(transport_to(store, site.host, site.control_socket, environment), site)


def link_of(store: Store, job: JobRecord) -> Link | None:
    site = job.worker.site
    return link_to(store, site, store.private(job.id).environment) if site else None


def target_of(store: Store, job: JobRecord, launch: Launch | None = None) -> Target:
    launch, private, spec = launch or job.launch, store.private(job.id), job.spec
    assert launch
    return Target(
        job,
        launch,
        store.folder(job.id).path,
        private.secrets,
        store.private_file(job.id),
        private.environment,
        transport_to(store, spec.host, spec.control_socket, private.environment),
    )


def write_settings(store: Store, job: JobRecord) -> None:
    job.run_settings(sorted(store.private(job.id).secrets)).write(
        store.folder(job.id).layout.settings
    )


def bring_home(store: Store, job: JobRecord, *checkpoints: str) -> None:
    """Make sure that these checkpoints' pieces are on this machine."""
    if link := link_of(store, job):
        for name in checkpoints:
            sync.fetch_checkpoint(link, store.folder(job.id).path, name)
