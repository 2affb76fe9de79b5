"""What the backends for pods share: machines reached over SSH, whose disks may vanish at any time."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...formats import agent_requests as requests
from ...formats.errors import PreemptError
from ...model.observations import Observation
from ...model.records import JobRecord
from ...model.spec import Spec
from ...sync import jobs as sync
from ...sync.checkpoint_download import fetch_newest_stored
from ...sync.transfer_client import TransferClient
from ...transport import RefusedError
from ...transport.interactive import InteractiveProcess
from ..base import Backend, Client, ExecTarget, Target, no_worker
from . import halting, pod_secrets
from .driver import PodDriver
from .follower import AgentClient
from .machine_use import job_on
from .provider import Provider

POD_OPTIONS = ("workdir", "storage", "storage_role")


class PodBackend(Backend):
    """The base of backends that run a job on one machine after another, over SSH.

    A launch lasts until the job ends. A `PodDriver`, in a thread of the supervisor, drives it.
    """

    def __init__(self) -> None:
        self._drivers: dict[str, PodDriver] = {}

    @abc.abstractmethod
    def provider(self, job: JobRecord, folder: Path, client: Client) -> Provider:
        """Where this job's machines come from."""

    def check_storage(self, spec: Spec, client: Client) -> list[str]:
        """Check the job's bucket, and say what depends on this machine staying awake."""
        start = "Keep this machine awake until the job is running."
        notes = client.check_buckets(spec)
        if not spec.storage:
            return [
                f"{start} Checkpoints are safe only once they have come here, and a lost pod is "
                "replaced only from here. While this machine sleeps, all work since then is at risk. "
                "`storage` in the profile keeps checkpoints safe without it."
            ]
        return [
            f"{start} After that its checkpoints are safe in {spec.storage}, but a lost pod is "
            "replaced only while this machine is awake.",
            *notes,
        ]

    def _driver(self, target: Target) -> PodDriver:
        tag = target.launch.tag
        if tag not in self._drivers:
            self._drivers[tag] = PodDriver(
                target, self.provider(target.job, target.folder, target.client)
            )
        self._drivers[tag].update(target)
        return self._drivers[tag]

    def submit(self, target: Target) -> str:
        self._driver(target)
        return target.launch.tag

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        seen = []
        for target in targets:
            driver = self._driver(target)
            driver.tidy()
            seen.append(driver.observe())
        return seen

    def cancel(self, target: Target, force: bool) -> None:
        self._driver(target).cancel(force)

    def halt(self, target: Target, discarding: bool) -> list[str]:
        provider = self.provider(target.job, target.folder, target.client)
        provider.machines.in_memory = True
        if discarding and provider.rents:  # Giving them back ends the job.
            return []
        return [text for m in provider.machines.in_use() for text in halting.halt(provider, m)]

    def fetch_newest(self, target: Target, folder: Path) -> None:
        provider = self.provider(target.job, target.folder, target.client)
        for machine in filter(lambda m: m.worker, provider.machines.in_use()):
            if url := target.job.worker.storage:
                bucket = target.client.storage()
                fetch_newest_stored(bucket, url, folder, machine.number)
            halting.agent_on(provider, machine).fetch_newest(folder)

    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        provider = self.provider(target.job, target.folder, target.client)
        for machine in provider.machines.in_use()[:1]:
            if machine.worker and machine.worker.site:
                agent = AgentClient(
                    TransferClient(provider.reach(machine), machine.worker.site), target.job.id
                )
                there = dataclasses.replace(target, job=job_on(target.job, machine))
                agent.link.upload([there.settings_file])
                agent.ask(requests.Evict(worker, notice))

    @contextlib.contextmanager
    def enter(self, job: JobRecord, client: Client, or_a_copy: bool) -> Iterator[ExecTarget]:
        provider = self.provider(job, client.folder / "jobs" / job.id, client)
        machine = next(iter(provider.machines.in_use()), None)
        if not (job.launch and machine and machine.worker and machine.worker.site):
            raise no_worker(job)
        transport, folder = provider.reach(machine), machine.worker.site.folder(job.id)
        start = InteractiveProcess.starter(transport, machine.python, job.spec.setup)
        yield ExecTarget(transport.name, machine.python, folder, start)

    def discard(self, job: JobRecord, folder: Path, client: Client) -> None:
        provider = self.provider(job, folder, client)
        if provider.rents:
            halting.release_all(provider)
        left = {m.address: m for m in provider.machines.all if m.worker and not provider.rents}
        for machine in left.values():
            with contextlib.suppress(PreemptError):  # It may be gone for good.
                assert machine.worker and machine.worker.site
                link = TransferClient(provider.reach(machine), machine.worker.site)
                with contextlib.suppress(RefusedError):
                    AgentClient(link, job.id).ask(requests.Stop(force=True))
                pod_secrets.remove(link.transport, link.site, job.id)
                sync.remove_job(link, job.id, job.sweep.id if job.sweep else None)
