"""Sets one machine up for a job, and runs the job on it. Every step is safe to repeat."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...environments import wanted
from ...environments.provision import Provision
from ...formats import agent_requests as requests
from ...formats.bundle import Bundle, checkpoints_in
from ...formats.errors import PreemptError
from ...formats.pieces import DamagedError
from ...formats.run_layout import RunLayout
from ...model.machines import Machine
from ...model.records import JobRecord, Site, changed
from ...runner.pod.folder import DOOMED, PodPlan
from ...runner.remote.programs import source_of
from ...sync import jobs as sync
from ...sync import storage
from ...sync.checkpoint_download import note_stored
from ...sync.progress import TransferProgress
from ...sync.runtime_archive import runtime_archive
from ...sync.transfer_client import TransferClient, Upload
from ...transport import NoAnswerError, RefusedError, Transport
from ..base import Target
from . import pod_secrets
from .follower import AgentClient, Follower
from .provider import Provider


class DiskLostError(Exception):
    """The machine answers, and no longer has the job."""


def job_on(job: JobRecord, machine: Machine) -> JobRecord:
    """The job's record, with the interpreter and the paths that it has on this machine."""
    return changed(job, python=machine.python, worker=machine.worker)


def catch_up(target: Target, machine: Machine) -> None:
    """Download a machine's reports from the job's bucket, and note its newest checkpoint as safe."""
    if url := target.job.worker.storage:
        here = target.client.storage()
        if newest := here.ask("catch_up", url, folder=str(target.folder), number=machine.number):
            with contextlib.suppress(DamagedError):
                note_stored(target.folder, target.job.spec.keep, *newest)


def _import_ahead(transport: Transport, python: str, packages: wanted.PackageRequest) -> None:
    command = [python, "-I", "-c", source_of("runner.remote.import_ahead"), packages.requirements]
    transport.run(f"{shlex.join(command)} </dev/null &>/dev/null &")


class MachineUse:
    """One job's use of one machine, from the first login until the job leaves it."""

    def __init__(
        self,
        target: Target,
        provider: Provider,
        progress: TransferProgress,
        tell: Callable[[str], object],
    ) -> None:
        self.target = target
        self._provider = provider
        self._progress = progress
        self._tell = tell
        self._layout = RunLayout(target.folder)
        self._follower: Follower | None = None
        self._agent: AgentClient | None = None
        self._closed = threading.Event()
        self._greeting: threading.Thread | None = None
        self._secrets = pod_secrets.PodSecrets(target, progress)
        self._renewing: threading.Thread | None = None
        self._attempts_before = len(self._layout.attempt_numbers())
        self.stop: bool | None = None  # Set to cancel: True for at once.

    @property
    def following(self) -> bool:
        return bool(self._follower and self._follower.following)

    @property
    def heard_at(self) -> float | None:
        return self._follower.heard_at if self._follower else None

    @property
    def why(self) -> str | None:
        return self._follower.why if self._follower else None

    @property
    def began(self) -> bool:
        return len(self._layout.attempt_numbers()) > self._attempts_before

    def close(self) -> None:
        self._closed.set()
        if self._follower:
            self._follower.close()

    def run(self, machine: Machine) -> None:
        """Set the machine up if needed, and follow the job until it has ended there and is safe."""
        transport = self._provider.reach(machine)
        transport.run("true", silence=15)
        self._progress.heard = time.monotonic()
        machine = self._provider.machines.save(machine, contacted=True)
        if not machine.worker:
            machine = self._prepare(machine)
        else:
            self._attempts_before = -1
        assert machine.worker and machine.worker.site
        agent = self._connect(machine, machine.worker.site)
        if agent.link.ask("read", path=f"{agent.folder}/pod/owner") != [{"text": machine.name}]:
            raise DiskLostError
        self._greet(machine)
        self._secrets.restore(agent.link.transport, agent.link.site)
        self._keep_renewing(agent)
        assert self._follower
        for _ in range(5):  # A restart loop that is killed is started again.
            self._follower.pass_on_stop()
            agent.ask(requests.Start(only_deliver=DOOMED if machine.only_deliver else None))
            self._follower.follow()
            if self.why:
                return
        raise RefusedError(
            f"The job cannot be started on {transport.name}:\n{self.output(machine)}"
        )

    def output(self, machine: Machine) -> str:
        return dataclasses.replace(
            self.target, launch=changed(self.target.launch, tag=machine.name)
        ).output_tail()

    def _connect(self, machine: Machine, site: Site) -> AgentClient:
        link = TransferClient(self._provider.reach(machine), site, self._progress)
        if self._agent:
            self._agent.link.transport, self._agent.link.site = link.transport, site
            return self._agent
        agent = self._agent = AgentClient(link, self.target.job.id)
        self._follower = Follower(
            self.target, agent, machine.name, self._progress, lambda: self.stop
        )
        return agent

    def _greet(self, machine: Machine) -> None:
        """Start the pod's watchdog, and keep telling it that the client is awake."""
        settings, agent = self._provider.watchdog(machine), self._agent
        if not (settings and agent):
            return
        agent.ask(requests.Hello(settings))

        def again() -> None:
            while not self._closed.wait(settings["linger"] / 4):
                with contextlib.suppress(PreemptError):
                    agent.ask(requests.Hello(watchdog=None))

        if not self._greeting:
            self._greeting = threading.Thread(target=again, name="greeting", daemon=True)
            self._greeting.start()

    def _keep_renewing(self, agent: AgentClient) -> None:
        def renew() -> None:
            while not self._closed.is_set():
                with contextlib.suppress(PreemptError):
                    self._secrets.renew(agent.link.transport, agent.link.site)
                self._closed.wait(60)

        if self.target.job.worker.storage and not self._renewing:
            self._renewing = threading.Thread(target=renew, name="renewing", daemon=True)
            self._renewing.start()

    def _prove_the_watchdog(self, machine: Machine, agent: AgentClient) -> None:
        """Refuse a machine that could not end its own bill, while the user is still there."""
        if not (settings := self._provider.watchdog(machine)):
            return
        for reply in agent.ask(requests.Prove(settings)):
            if reply.get("failures"):
                fix = (
                    "" if settings["api"] else "Give the profile a `power-off` command that works. "
                )
                raise RefusedError(
                    f"{machine.name} could not end its own bill while this machine sleeps, so it is "
                    f"given back ({'; '.join(map(str, reply['failures']))[:600]}). {fix}With "
                    "`watchdog = false` in the profile, it bills until this machine is awake."
                )
        self._provider.machines.save(machine, is_watched=True)

    def _prepare(self, machine: Machine) -> Machine:
        target, job, provider = self.target, self.target.job, self._provider
        transport, manifest = provider.reach(machine), Bundle(target.folder / "bundle").manifest()
        self._tell(f"Setting up {transport.name}.")
        packages = wanted.PackageRequest(**job.worker.packages) if job.worker.packages else None
        spec = changed(job.spec, host=machine.address, setup=provider.setup())
        provision = Provision(
            spec, manifest, transport, target.client.folder, packages, self._progress
        )
        assert provision.worker.site
        agent = self._connect(machine, provision.worker.site)
        agent.link.upload([Upload(f"jobs/{job.id}/pod/runtime.zip", runtime_archive())])
        earlier = [m.name for m in provider.machines.all if m.worker and m.number < machine.number]
        attempts = max(self._layout.attempt_numbers(), default=0)
        agent.ask(requests.Adopt(machine.name, earlier[-1] if earlier else None, attempts))
        self._prove_the_watchdog(machine, agent)
        self._greet(machine)

        bucket, storage_python = None, None
        if job.worker.storage_packages:
            storage_python = provision.interpreter_with(
                wanted.PackageRequest(**job.worker.storage_packages), self._tell
            )
            bucket = storage.Storage(
                transport, self._secrets.access().variables, storage_python, agent.runtime
            )
        self._tell(f"Sending the job to {transport.name}.")
        with ThreadPoolExecutor(1) as meanwhile:
            sending = meanwhile.submit(self._send_the_job, agent, bucket)
            python, worker = provision.carry_out(self._tell, job.worker.fingerprints, bucket)
            if packages and not sending.done():
                _import_ahead(transport, python, packages)
                self._tell(f"Sending the job to {transport.name}.")
            sending.result()
        there = dataclasses.replace(target, job=changed(job, python=python, worker=worker))
        plan = PodPlan(
            machine.name,
            machine.number,
            there.command,
            spec.setup,
            str(there.worker_secrets),
            spec.cloud,
            spec.notice_url,
            job.worker.storage,
            storage_python,
        )
        plan_file = sync.as_json(f"jobs/{job.id}/pod/plan.json", dataclasses.asdict(plan))
        agent.link.upload([there.settings_file, plan_file])
        self._secrets.send(transport, agent.link.site)
        return provider.machines.save(machine, worker=worker, python=python, is_trusted=spec.trust)

    def _send_the_job(self, agent: AgentClient, bucket: storage.Storage | None) -> None:
        sent = sync.send_job(agent.link, self.target.folder, then=())
        if bucket:  # That may have taken as long as the first key lasts.
            bucket.use(self._secrets.access().variables)
        self._restore(agent, bucket, sent)

    def _restore(
        self, agent: AgentClient, bucket: storage.Storage | None, sent: str | None
    ) -> None:
        """Have the pod download a checkpoint from the bucket, if that is newer than the one sent."""
        url, names = self.target.job.worker.storage, checkpoints_in(self.target.folder).names()
        if bucket and url and names and names[0] != sent:
            self._tell(f"Restoring a checkpoint from {url}.")
            sent = (
                bucket.ask("fetch", url, folder=agent.folder, name=names[0], or_another=True)
                or sent
            )
            if sent and sent != names[0]:  # Its log and metrics may be ahead of those here.
                here, last = (
                    self.target.client.storage(),
                    int(sent.split("-")[0]),
                )
                for machine in filter(lambda m: m.worker, self._provider.machines.all[-3:]):
                    here.ask(
                        "catch_up",
                        url,
                        folder=str(self.target.folder),
                        number=machine.number,
                        last=last,
                    )
        if names and not sent:
            raise RefusedError(sync.NONE_WHOLE)

    def catch_up(self, machine: Machine) -> None:
        """Download from the bucket what a machine that has gone had reported."""
        catch_up(self.target, machine)
        if self._follower:
            self._follower.read_journal()

    def leave(self, finished: bool) -> None:
        if self._agent:
            with contextlib.suppress(NoAnswerError, RefusedError):
                link = self._agent.link
                self._closed.set()
                if self._renewing:
                    self._renewing.join()
                pod_secrets.remove(link.transport, link.site, self.target.job.id)
                self._agent.ask(requests.Leave(finished))
