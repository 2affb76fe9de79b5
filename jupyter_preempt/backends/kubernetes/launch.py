"""Creates and removes a launch's objects. Every step is safe to repeat."""

from __future__ import annotations

from collections.abc import Sequence

from ...formats.attempt_report import read_attempts
from ...formats.run_layout import RunLayout
from ...model.records import JobRecord, changed
from ...model.spec import Spec
from ...model.transfers import Transfer
from ...sync.bucket_access import OF_THE_MACHINE, BucketAccess
from ...transport.kubernetes.api import Api, ignoring
from ..base import Client, Target
from . import delivery, manifests
from .objects import Job, Json, Node

_SLOW_UPLOAD = 20e6  # Bytes a second, until one has been measured.


def time_to_save(target: Target) -> float | None:
    rate = None if target.job.worker.site else Transfer.read(target.folder).rate or _SLOW_UPLOAD
    return manifests.time_to_save(read_attempts(RunLayout(target.folder)), rate)


def with_its_role(spec: Spec, template: Json, client: Client) -> Spec:
    """A service account gives the pod credentials of its own, unless the user has keys for it."""
    has_own = "serviceAccountName" in template.get("spec", {})
    if has_own and not (spec.storage_role or "AWS_ACCESS_KEY_ID" in client.environment):
        return changed(spec, storage_role=OF_THE_MACHINE)
    return spec


def bucket_access(target: Target) -> BucketAccess:
    """Fresh access to its buckets for a launch's pods."""
    job = target.job
    assert job.worker.cluster
    spec = with_its_role(job.spec, job.worker.cluster.template, target.client)
    return target.client.bucket_access(spec, job.worker.storage, job.worker.sweep_storage)


def renew_secret(api: Api, target: Target, access: BucketAccess) -> None:
    """Replace the key in a launch's Secret. The kubelet passes it on to the pods."""
    secret = manifests.secret(delivery.pod_config_of(target), target.secrets, access.variables)
    api.call("PUT", api.path("secrets", secret["metadata"]["name"]), _owned(api, secret))


def _owned(api: Api, manifest: Json) -> Json:
    name = manifest["metadata"]["name"]
    uid = api.call("GET", api.path("jobs", name))["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [owner]}}


def objects(target: Target, nodes: Sequence[Node], access: BucketAccess) -> list[Json]:
    """The manifests of a launch: its Job, its ConfigMap and its Secret."""
    job, config = target.job, delivery.pod_config_of(target)
    assert job.worker.cluster
    grace = manifests.grace_for(time_to_save(target))
    cluster = job.worker.cluster
    return [
        manifests.job(job.spec, cluster.template, job.id, config.tag, cluster.user, nodes, grace),
        manifests.config_map(config),
        manifests.secret(config, target.secrets, access.variables),
    ]


def create(api: Api, wanted: Sequence[Json]) -> None:
    """Create a launch's objects.

    The Job owns the others, so they go with it, and nobody needs the right to read a Secret.
    """
    with ignoring(409):
        api.create(wanted[0])
    for manifest in wanted[1:]:
        with ignoring(409):
            api.create(_owned(api, manifest))


def remove(api: Api, job: JobRecord, but: str | None = None, helpers: bool = False) -> None:
    """Delete a job's Jobs, except the one named `but`. With `helpers`, its helper pods too.

    A label alone proves nothing: anybody can copy it.
    """
    ours = {manifests.name_of(launch.tag) for launch in job.launches} - {but}
    for raw in api.find("jobs", labelSelector=f"{manifests.JOB_ID}={job.id}"):
        name = Job.parse(raw).name
        if name in ours or (helpers and name.startswith(manifests.name_of("visit-"))):
            api.delete("jobs", name)
