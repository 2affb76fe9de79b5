"""Runs jobs as Kubernetes Jobs, which the cluster itself restarts after an eviction."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...formats import agent_requests as requests
from ...formats.bundle import BundleManifest
from ...model.inventory import Inventory
from ...model.observations import Observation
from ...model.records import JobRecord, OnCluster, Worker
from ...model.spec import Spec
from ...model.units import format_duration
from ...runner.kubernetes.paths import ROOT
from ...sync.bucket_access import BucketAccess
from ...sync.checkpoint_download import fetch_newest_stored
from ...transport import NoAnswerError, RefusedError
from ...transport.kubernetes.api import Api, locate
from ...transport.kubernetes.commands import Command
from ...transport.kubernetes.helper_pod import JOB_NAME, HelperPod
from ..base import Backend, Client, ExecTarget, Target, until_halted
from ..drivers import Drivers
from ..unattended import after_setup
from . import fit, inventory, launch, manifests, storage_plan, template
from .cluster import Cluster, JobObservation
from .driver import KubernetesDriver
from .objects import Pod
from .pod_connection import agent_in


def _place(spec: Spec, client: Client) -> OnCluster:
    context, namespace = locate(spec.context, spec.namespace, client.environment)
    user = os.environ.get("JUPYTERHUB_USER") or os.environ.get("USER") or str(os.getuid())
    return OnCluster(
        context=context, namespace=namespace, user=user, template=template.read(spec.template)
    )


def _api(place: OnCluster | None, client: Client) -> Api:
    assert place
    return Api.of(place.context, place.namespace, client.environment)


def _first_pod(api: Api, tag: str) -> Pod | None:
    """Asked for directly, by a process that has no watch."""
    pods = api.find("pods", labelSelector=f"{JOB_NAME}={manifests.name_of(tag)}")
    return JobObservation(None, sorted(map(Pod.parse, pods), key=lambda pod: pod.created)).first


def _driver(target: Target, is_new: bool) -> KubernetesDriver:
    cluster = Cluster.of(_api(target.job.worker.cluster, target.client))
    return KubernetesDriver(target, cluster, is_new)


class KubernetesBackend(Backend):
    """Runs each launch as one Kubernetes Job, which a `KubernetesDriver` follows."""

    options = (
        *("image", "template", "volume", "storage", "spot", "cloud", "context", "namespace"),
        *("node_selector", "tolerations", "priority_class", "shm", "pull_secrets", "queue"),
        *("max_mem", "storage_role"),
    )
    has_nodes = True
    script_name = "manifests"

    def __init__(self) -> None:
        self._drivers = Drivers(_driver)

    def recovers_alone(self, spec: Spec) -> bool:
        return bool(spec.volume or spec.storage)

    def check(self, spec: Spec, client: Client) -> list[str]:
        fit.check_options(spec)
        place = _place(spec, client)
        notes = fit.check(Cluster.of(_api(place, client)), spec, place.template, place.user)
        notes += client.check_buckets(launch.with_its_role(spec, place.template, client))
        if not (spec.storage or spec.volume):
            notes.append(
                "The profile has neither `volume` nor `storage`, so checkpoints are safe only once "
                "they have come to this machine. While it sleeps, an eviction loses all work since "
                f"then, a new pod gives up after {format_duration(spec.linger)}, and one that has "
                "finished holds its node until its results are fetched."
            )
        return notes

    def plan_worker(
        self, spec: Spec, manifest: BundleManifest, worker: Worker, client: Client
    ) -> Worker:
        return storage_plan.plan_worker(spec, manifest, worker, _place(spec, client))

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        return inventory.read(Cluster(_api(_place(spec, client), client)).capacity())

    def script(self, target: Target) -> str:
        nodes = Cluster.of(_api(target.job.worker.cluster, target.client)).nodes()
        job, given, secret = launch.objects(target, nodes or (), BucketAccess())
        given["binaryData"] = dict.fromkeys(given["binaryData"], "")
        secret["stringData"] = dict.fromkeys(secret["stringData"], "(left out here)")
        return template.as_yaml([job, given, secret])

    def submit(self, target: Target) -> str:
        self._drivers.start(target)
        return manifests.name_of(target.launch.tag)

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        return [self._drivers.of(target).observe() for target in targets]

    def cancel(self, target: Target, force: bool) -> None:
        self._drivers.of(target).cancel(force)

    def halt(self, target: Target, discarding: bool) -> list[str]:
        job, tag = target.job, target.launch.tag
        api = _api(job.worker.cluster, target.client)
        if not (discarding or self.recovers_alone(job.spec)) and (pod := _first_pod(api, tag)):
            agent_in(api, pod.name, target).stop_and_wait(target.folder)
            return [
                f"The pod {pod.name} has the only copy of the job's newest work, so it holds its "
                f"node until that is here. `preempt rm --force {job.id}` deletes it."
            ]
        launch.remove(api, job)
        for is_late in until_halted(0.5):
            if is_late or not _first_pod(api, tag):  # The cluster ends it within its grace time.
                break
        return []

    def fetch_newest(self, target: Target, folder: Path) -> None:
        api = _api(target.job.worker.cluster, target.client)
        if pod := _first_pod(api, target.launch.tag):
            agent_in(api, pod.name, target).fetch_newest(folder)
        elif url := target.job.worker.storage:
            fetch_newest_stored(target.client.storage(), url, folder, None)
        else:
            super().fetch_newest(target, folder)

    def release(self, target: Target) -> None:
        self._drivers.of(target).release()
        self._drivers.forget(target)

    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        api = _api(target.job.worker.cluster, target.client)
        if pod := _first_pod(api, target.launch.tag):
            agent = agent_in(api, pod.name, target)
            with contextlib.suppress(NoAnswerError):  # It ends under the command.
                if notice:
                    api.delete("pods", pod.name)
                else:
                    agent.ask(requests.Die(worker))

    def discard(self, job: JobRecord, folder: Path, client: Client) -> None:
        launch.remove(_api(job.worker.cluster, client), job, helpers=True)

    @contextlib.contextmanager
    def enter(self, job: JobRecord, client: Client, or_a_copy: bool) -> Iterator[ExecTarget]:
        assert job.worker.cluster
        api, python = _api(job.worker.cluster, client), manifests.python_of(job.spec)
        folder = f"{ROOT}/jobs/{job.id}"

        def entrance(pod: str, name: str) -> ExecTarget:
            setup = after_setup(job.spec)
            return ExecTarget(
                name, python, folder, lambda w, tty: Command(api, pod, setup + w, tty)
            )

        if job.launch and (pod := _first_pod(api, job.launch.tag)):
            yield entrance(pod.name, f"the pod {pod.name}")
            return
        if not or_a_copy:
            raise RefusedError(f"Job {job.name} has no running pod: its state is {job.state}.")
        manifest = manifests.helper(job.spec, job.worker.cluster.template, job_id=job.id)
        helper = HelperPod(api, job.spec.volume, manifest)
        helper.name = "the job's image" if not job.spec.volume else helper.name
        try:
            yield entrance(helper.pod(), f"a debug pod with {helper.name}")
        finally:
            helper.end()
