"""Creates and removes a launch's objects. Every step is safe to repeat."""

from __future__ import annotations

from collections.abc import Sequence

from ...formats.attempt_report import read_attempts
from ...formats.run_layout import RunLayout
from ...model.records import JobRecord
from ...model.transfers import Transfer
from ...sync import storage
from ...transport.kubernetes.api import Api, ignoring
from ..base import Target
from . import delivery, manifests
from .objects import Job, Json, Node

_SLOW_UPLOAD = 20e6  # Bytes a second, until one has been measured.


def time_to_save(target: Target) -> float | None:
    rate = None if target.job.worker.site else Transfer.read(target.folder).rate or _SLOW_UPLOAD
    return manifests.time_to_save(read_attempts(RunLayout(target.folder)), rate)


def objects(target: Target, nodes: Sequence[Node]) -> list[Json]:
    """The manifests of a launch: its Job, its ConfigMap and its Secret."""
    job, config = target.job, delivery.pod_config_of(target)
    assert job.worker.cluster
    grace = manifests.grace_for(time_to_save(target))
    cluster = job.worker.cluster
    keys = storage.credentials(target.client.environment) if job.worker.storage_packages else {}
    return [
        manifests.job(job.spec, cluster.template, job.id, config.tag, cluster.user, nodes, grace),
        manifests.config_map(config),
        manifests.secret(config, target.secrets, keys),
    ]


def create(api: Api, wanted: Sequence[Json]) -> Json:
    """Create a launch's objects.

    The Job owns the others, so they go with it, and nobody needs the right to read a Secret.
    """
    name = wanted[0]["metadata"]["name"]
    with ignoring(409):
        api.create(wanted[0])
    made = api.call("GET", api.path("jobs", name))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"]}
    for manifest in wanted[1:]:
        with ignoring(409):
            api.create(
                {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [owner]}}
            )
    return made


def remove(api: Api, job: JobRecord, but: str | None = None, helpers: bool = False) -> None:
    """Delete a job's Jobs, except the one named `but`. With `helpers`, its helper pods too.

    A label alone proves nothing: anybody can copy it.
    """
    ours = {manifests.name_of(launch.tag) for launch in job.launches} - {but}
    for raw in api.find("jobs", labelSelector=f"{manifests.JOB_ID}={job.id}"):
        name = Job.parse(raw).name
        if name in ours or (helpers and name.startswith(manifests.name_of("visit-"))):
            api.delete("jobs", name)
