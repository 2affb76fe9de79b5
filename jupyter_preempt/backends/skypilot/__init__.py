"""Runs jobs as SkyPilot's managed jobs, whose controller replaces a lost machine on any cloud."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NoReturn

import yaml

from ...formats.bundle import BundleManifest
from ...formats.errors import PreemptError
from ...model.cloud_keys import cloud_keys_among
from ...model.inventory import Inventory
from ...model.observations import Observation
from ...model.records import JobRecord, Worker, changed
from ...model.spec import Spec
from ...sync.bucket_access import BucketAccess
from ...sync.checkpoint_download import fetch_newest_stored
from ...transport import RefusedError
from ..base import Backend, Client, NotSetUpError, Target, until_halted
from ..drivers import Drivers
from ..unattended import plan_inputs
from . import cells, shopping, task
from .bucket_link import BucketLink
from .driver import SkyPilotDriver, terms_for
from .launch_file import LaunchFile
from .sdk import SkyPilot

_KEY = (
    "The machine gets a key for the job's folder in the bucket alone, which lasts for {lasts}. "
    "Before it expires the job saves and gives its machine back, and it goes on when this one is "
    "awake. A key that you set aside has no such limit."
)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


class SkyPilotBackend(Backend):
    """Runs each launch as one managed job, which a `SkyPilotDriver` follows."""

    options = (
        *("infra", "spot", "storage", "storage_role", "image", "max_price", "notice_url"),
        *("workdir", "machine_credentials"),
    )
    has_nodes = True
    script_name = "SkyPilot task"

    def __init__(self) -> None:
        self._drivers = Drivers(SkyPilotDriver)
        self._drilled: dict[str, object] = {}

    def recovers_alone(self, spec: Spec) -> bool:
        return True

    def check(self, spec: Spec, client: Client) -> list[str]:
        if not spec.storage:
            raise RefusedError(
                "A SkyPilot job goes on from a bucket when its machine is lost. Give the profile "
                'one, as in storage = "s3://bucket/jobs".'
            )
        if spec.scratch:
            raise RefusedError(
                "A SkyPilot job runs on its machine's own disk, so leave `scratch` out."
            )
        if spec.nodes > 1 and not spec.workdir:
            raise RefusedError(
                "The machines of a job with --nodes share its folder. Mount a network disk in the "
                'profile\'s `setup`, and name it there, as in workdir = "/mnt/shared".'
            )
        if spec.workdir and (not spec.workdir.startswith("/") or "$" in spec.workdir):
            raise RefusedError(
                "On SkyPilot, `workdir` has to be the same on every machine. Give an absolute path, "
                "with no `~` and no variable."
            )
        if spec.image and Path(spec.image).is_absolute():
            raise RefusedError(
                f"SkyPilot cannot run the file {spec.image}. Name a Docker image in a registry."
            )
        choice = shopping.choose(SkyPilot(client), spec)
        notes = [*choice.notes, *client.check_buckets(spec, _KEY)]
        if own := sorted(cloud_keys_among(client.environment) - set(spec.secret)):
            notes.append(f"The job's code does not get {', '.join(own)}. --secret passes one on.")
        return notes

    def plan_worker(
        self, spec: Spec, manifest: BundleManifest, worker: Worker, client: Client
    ) -> Worker:
        inputs, delivery = plan_inputs(spec, manifest, root="")
        # Its machines number themselves, and so must not meet those of another backend.
        storage = f"{worker.storage}-skypilot"
        return changed(worker, inputs=inputs, delivery=delivery, storage=storage)

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        return shopping.inventory(SkyPilot(client), spec)

    def script(self, target: Target) -> str:
        spec = target.job.spec
        try:
            choice = shopping.choose(SkyPilot(target.client), spec)
            choices = choice.resources
        except NotSetUpError:
            choice, wanted = shopping.Choice([], []), shopping.resources(spec)
            choices = [{**wanted, "infra": infra} for infra in spec.infra] or [wanted]
        terms = terms_for(target, choice, BucketAccess(), controller_price=0.0)
        shown = task.for_the_job(target, choices, terms, storage=None)
        return yaml.dump(shown, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

    def submit(self, target: Target) -> str:
        self._drivers.start(target)
        return task.name_of(target.launch.tag)

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        return [self._drivers.of(target).seen for target in targets]

    def cancel(self, target: Target, force: bool) -> None:
        self._drivers.of(target).cancel(force)

    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        # The supervisor asks again until the bucket shows that the attempt has gone.
        drill = target.launch.tag, target.job.drills[-1], notice
        if self._drilled.get(target.job.id) != drill:
            BucketLink(target).drill(notice)
            self._drilled[target.job.id] = drill

    def release(self, target: Target) -> None:
        self._drivers.forget(target)
        self._drilled.pop(target.job.id, None)

    def halt(self, target: Target, discarding: bool) -> list[str]:
        link, tag, request = BucketLink(target), target.launch.tag, None
        with contextlib.suppress(PreemptError):  # The bill has to end all the same.
            request = LaunchFile.read(target.folder, tag).request
        with contextlib.suppress(PreemptError):
            link.order(stop=discarding)
            for _ in () if discarding else until_halted(1.0):
                link.listen(download=False)
                if not link.is_alive:
                    break
        SkyPilot(target.client, target.job.folder).cancel(task.name_of(tag), request)
        return []

    def fetch_newest(self, target: Target, folder: Path) -> None:
        fetch_newest_stored(target.client.storage(), str(target.job.worker.storage), folder, None)

    def send_cell(
        self, job: JobRecord, client: Client, attempt: int, request: bytes
    ) -> Generator[bytes, None, None]:
        return cells.send(job, client, attempt, request)

    def enter(self, job: JobRecord, client: Client, or_a_copy: bool) -> NoReturn:
        raise RefusedError(
            "SkyPilot has no way into the machine of a managed job, so there is no shell and no "
            f"forwarded port. `preempt exec {job.id}`, `logs` and `pull` work while it runs."
        )
