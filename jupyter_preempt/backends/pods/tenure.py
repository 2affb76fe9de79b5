"""A job's time on one machine. Every step is safe to repeat."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...environments import wanted
from ...environments.provision import Provision
from ...model.machines import Machine
from ...model.records import JobRecord, Site, changed
from ...runner.bundle import Bundle, checkpoints_in
from ...runner.disk.checkpoints import FINAL
from ...runner.disk.events import read_events
from ...runner.disk.pieces import DamagedError
from ...runner.formats import PreemptError, RunLayout
from ...runner.pod.folder import DOOMED, Plan, module_arguments
from ...sync import jobs as sync
from ...sync import storage
from ...sync.gauge import Gauge
from ...sync.incoming import Incoming, note_stored
from ...sync.link import Link, Upload
from ...transport import NoAnswerError, RefusedError
from ..base import Target
from .provider import Provider

_SILENCE = 6.0  # The pod speaks every second.
_BUCKET_SILENCE = 30.0


class DiskLostError(Exception):
    """The machine answers, and no longer has the job."""


class _EnoughError(Exception):
    """Leaves a call without waiting for the rest of its reply."""


class Agent:
    """Calls on `runner.pod.agent`."""

    def __init__(self, link: Link, job_id: str) -> None:
        self.link = link
        self.folder = link.site.folder(job_id)
        self.runtime = f"{self.folder}/pod/runtime"

    def request(self) -> dict[str, Any]:
        return {"program": module_arguments(self.runtime, "agent"), "folder": self.folder}

    def ask(self, do: str, **request: Any) -> list[dict[str, Any]]:
        return self.link.ask(do, **self.request(), **request)


def job_on(job: JobRecord, machine: Machine) -> JobRecord:
    """The record, with this machine's paths."""
    return changed(job, python=machine.python, worker=machine.worker)


class Tenure:
    def __init__(
        self, target: Target, provider: Provider, gauge: Gauge, tell: Callable[[str], object]
    ) -> None:
        self.target = target
        self._provider = provider
        self._gauge = gauge
        self._tell = tell
        self._layout = RunLayout(target.folder)
        self._incoming: Incoming | None = None
        self._agent: Agent | None = None
        self._closed = threading.Event()
        self._greeting: threading.Thread | None = None
        self._stopped: bool | None = None
        self._journal_at = 0
        self._bucket_fails = False
        self._bucket_moved = time.monotonic()
        self._attempts_before = len(self._layout.attempt_numbers())
        self.stop: bool | None = None  # Set to cancel: True for at once.
        self.following = False
        self.why: str | None = None  # The steward's reason for ending.

    @property
    def began(self) -> bool:
        return len(self._layout.attempt_numbers()) > self._attempts_before

    def close(self) -> None:
        self._closed.set()
        if self._incoming:
            self._incoming.close()

    def run(self, machine: Machine) -> None:
        """Returns when the steward has ended and all that it left is safe."""
        transport = self._provider.reach(machine)
        transport.run("true", silence=15)
        self._gauge.heard = time.monotonic()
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
        for _ in range(5):  # A steward that is killed is started again.
            self._pass_on_stop(agent)
            agent.ask("start", only_deliver=DOOMED if machine.only_deliver else None)
            self._follow(agent, machine)
            if self.why:
                return
        raise RefusedError(
            f"The job cannot be started on {transport.name}:\n{self.output(machine)}"
        )

    def output(self, machine: Machine) -> str:
        return dataclasses.replace(
            self.target, launch=changed(self.target.launch, tag=machine.name)
        ).output_tail()

    def _connect(self, machine: Machine, site: Site) -> Agent:
        link = Link(self._provider.reach(machine), site, self._gauge)
        if self._agent:
            self._agent.link.transport, self._agent.link.site = link.transport, site
            return self._agent
        agent = self._agent = Agent(link, self.target.job.id)
        keep = self.target.job.spec.keep
        self._incoming = Incoming(
            self.target.folder, keep, link, self._gauge, lambda name: agent.ask("pin", name=name)
        )
        return agent

    def _greet(self, machine: Machine) -> None:
        """Start the pod's watchdog, and keep telling it that somebody is at home."""
        settings, agent = self._provider.watchdog(machine), self._agent
        if not (settings and agent):
            return
        agent.ask("hello", watchdog=settings)

        def again() -> None:
            while not self._closed.wait(settings["linger"] / 4):
                with contextlib.suppress(PreemptError):
                    agent.ask("hello", watchdog=None)

        if not self._greeting:
            self._greeting = threading.Thread(target=again, name="greeting", daemon=True)
            self._greeting.start()

    def _prepare(self, machine: Machine) -> Machine:
        target, job, provider = self.target, self.target.job, self._provider
        transport, manifest = provider.reach(machine), Bundle(target.folder / "bundle").manifest()
        self._tell(f"Setting up {transport.name}.")
        packages = wanted.Wanted(**job.worker.packages) if job.worker.packages else None
        spec = changed(job.spec, host=machine.address)
        provision = Provision(spec, manifest, transport, target.home.folder, packages, self._gauge)
        assert provision.worker.site
        agent = self._connect(machine, provision.worker.site)
        agent.link.upload(_runtime(job.id))
        earlier = [m.name for m in provider.machines.all if m.worker and m.number < machine.number]
        attempts = max(self._layout.attempt_numbers(), default=0)
        agent.ask(
            "adopt",
            machine=machine.name,
            previous=earlier[-1] if earlier else None,
            attempts=attempts,
        )
        self._greet(machine)

        bucket, storage_python = None, None
        if job.worker.storage_packages:
            storage_python = provision.interpreter_with(
                wanted.Wanted(**job.worker.storage_packages), self._tell
            )
            bucket = storage.Storage(
                transport, target.home.environment, storage_python, agent.runtime
            )
        python, worker = provision.carry_out(self._tell, job.worker.fingerprints, bucket)
        there = dataclasses.replace(target, job=changed(job, python=python, worker=worker))
        plan = Plan(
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
        private = {
            "secrets": target.secrets,
            "storage": storage.credentials(target.home.environment) if plan.storage else {},
        }
        last = [there.settings_file, sync.as_json(f"secrets/{job.id}.json", private)]
        last.append(sync.as_json(f"jobs/{job.id}/pod/plan.json", dataclasses.asdict(plan)))
        self._tell(f"Sending the job to {transport.name}.")
        sent = sync.send_job(agent.link, target.folder, last)
        self._restore(agent, bucket, sent)
        return provider.machines.save(machine, worker=worker, python=python)

    def _restore(self, agent: Agent, bucket: storage.Storage | None, sent: str | None) -> None:
        """A newer checkpoint than the one that went with the job is in the bucket."""
        url, names = self.target.job.worker.storage, checkpoints_in(self.target.folder).names()
        if bucket and url and names and names[0] != sent:
            self._tell(f"Restoring a checkpoint from {url}.")
            sent = (
                bucket.ask("fetch", url, folder=agent.folder, name=names[0], or_another=True)
                or sent
            )
            if sent and sent != names[0]:  # Its log and metrics may be ahead of those here.
                here, last = (
                    storage.Storage(self.target.home.connect(None)),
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
            raise RefusedError(
                "None of the job's checkpoints is whole any more, so it would start again from the "
                "beginning. Put them back and resume it, or submit it anew."
            )

    def _pass_on_stop(self, agent: Agent) -> None:
        if (stop := self.stop) != self._stopped:
            agent.ask("stop", force=stop)
            self._stopped = stop

    def _follow(self, agent: Agent, machine: Machine) -> None:
        assert self._incoming
        folder, incoming, newest = self.target.folder, self._incoming, None
        request = {**agent.request(), "have": sync.report_sizes(folder)}
        with (
            contextlib.suppress(_EnoughError),
            agent.link.call("follow", silence=_SILENCE, **request) as (lines, stream),
        ):
            self.following, self._bucket_moved = True, time.monotonic()
            for line in lines:
                self._gauge.heard = time.monotonic()
                if "state" not in line:
                    if line["name"].startswith("checkpoints"):
                        raise ValueError("it sent a manifest with no pieces")
                    sync.write_report(folder, line, stream)
                    continue
                ended_before, state = self.why, line["state"]
                self.read_journal(machine)
                if state["stored"]:
                    with contextlib.suppress(DamagedError):
                        note_stored(
                            folder, self.target.job.spec.keep, **json.loads(state["stored"])
                        )
                newest = state["newest"]
                if not (self._bucket_keeps_up(incoming.has(newest)) and state["alive"]):
                    incoming.want(newest)
                self._pass_on_stop(agent)
                if ended_before and incoming.has(newest):
                    raise _EnoughError  # The steward may wait for its bucket for ever.
        self._await(incoming, newest, agent)

    def _bucket_keeps_up(self, all_safe: bool) -> bool:
        if not self.target.job.worker.storage:
            return False
        if all_safe:
            self._bucket_moved = time.monotonic()
        elif time.monotonic() - self._bucket_moved > _BUCKET_SILENCE and not self._bucket_fails:
            self._distrust_bucket("it does not answer")
        return not self._bucket_fails

    def _distrust_bucket(self, why: object) -> None:
        self._bucket_fails = True
        self._gauge.show(
            bucket=f"The pod cannot write to its bucket ({why}). Checkpoints come to this machine "
            "meanwhile, so keep it awake."
        )

    def _await(self, incoming: Incoming, newest: str | None, agent: Agent) -> None:
        while not incoming.has(newest):
            if incoming.damaged:
                if newest == FINAL:
                    raise KeepError(incoming.damaged)
                return
            if time.monotonic() - self._gauge.heard > 3:
                agent.link.transport.run("true", silence=_SILENCE)
                self._gauge.heard = time.monotonic()
            time.sleep(0.02)

    def read_journal(self, machine: Machine) -> None:
        path = self.target.folder / "launches" / f"{machine.name}.jsonl"
        events, self._journal_at = read_events(path, self._journal_at)
        for event in events:
            match event.get("event"):
                case "end":
                    self.why = str(event.get("why"))
                case "sending" if isinstance(event.get("bytes"), int):
                    rate = event.get("rate") if isinstance(event.get("rate"), float) else None
                    self._gauge.show(bytes_in_flight=event["bytes"], rate=rate)
                    self._bucket_moved = time.monotonic()
                    if event.get("done"):
                        self._bucket_fails = False
                        self._gauge.show(bucket="")
                case "undelivered":
                    self._distrust_bucket(event.get("text"))
                case "trouble":
                    self._gauge.show(trouble=str(event.get("text")))

    def catch_up(self, machine: Machine) -> None:
        """The machine has gone, perhaps long ago. Its bucket knows how far it came."""
        if url := self.target.job.worker.storage:
            here = storage.Storage(self.target.home.connect(None))
            newest = here.ask(
                "catch_up", url, folder=str(self.target.folder), number=machine.number
            )
            if newest:
                with contextlib.suppress(DamagedError):
                    note_stored(self.target.folder, self.target.job.spec.keep, *newest)
            self.read_journal(machine)

    def leave(self, finished: bool) -> None:
        if self._agent:
            with contextlib.suppress(NoAnswerError, RefusedError):
                self._agent.ask("leave", finished=finished)


class KeepError(Exception):
    """The machine has results that cannot be fetched."""


def _runtime(job_id: str) -> list[Upload]:
    """This release's runner. The job's own, in its bundle, may be an older one."""
    package = Path(storage.PACKAGE_HOME, "jupyter_preempt")
    paths = [package / "__init__.py", *(package / "runner").rglob("*.py")]
    return [Upload(f"jobs/{job_id}/pod/runtime/{p.relative_to(package.parent)}", p) for p in paths]
