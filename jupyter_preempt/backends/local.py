"""Runs jobs on this machine, each in a session of its own."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

import psutil

from ..formats.attempt_report import AttemptReport
from ..formats.run_layout import RunLayout
from ..model.hosts import this_host
from ..model.inventory import Inventory, Node, Partition
from ..model.observations import Absent, Cause, Ended, Observation, Running
from ..model.records import JobRecord
from ..model.spec import Spec
from ..transport import RefusedError
from ..transport.interactive import InteractiveProcess
from .base import Backend, Client, ExecTarget, Target, no_worker, until_halted

_SILENT = 90.0  # Nine heartbeats, and longer than NFS keeps a write to itself.


class LocalBackend(Backend):
    """Runs each launch as a detached process on this machine."""

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def check(self, spec: Spec, client: Client) -> list[str]:
        asked = [f"--{name}" for name in ("gpus", "cpus", "mem", "disk") if getattr(spec, name)]
        if not asked:
            return []
        return [
            f"The local backend does not reserve or limit {', '.join(asked)}: the job shares this "
            "machine."
        ]

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        cpus = psutil.cpu_count() or 1
        free = max(0, cpus - round(os.getloadavg()[0]))
        node = Node(socket.gethostname(), True, cpus, free, psutil.virtual_memory().total)
        return Inventory([Partition("local", [node], default=True)])

    def submit(self, target: Target) -> str:
        command = target.command
        if setup := target.setup:
            command = ["bash", "-lc", "\n".join(["set -e", *setup, f"exec {shlex.join(command)}"])]
        try:
            with open(target.output, "ab") as output:
                child = subprocess.Popen(
                    command,
                    cwd=target.folder,
                    env=target.client.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise RefusedError(f"Cannot start {command[0]}: {error.strerror}.") from None
        self._children[target.launch.tag] = child
        return f"{this_host(target.client.folder)}:{child.pid}"

    def _process(self, target: Target) -> psutil.Process | None:
        """A PID may have been given to another process since, so the tag has to be there too."""
        handle = target.launch.handle
        for pid in [int(handle.rpartition(":")[2])] if handle else psutil.pids():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                process = psutil.Process(pid)
                if os.getsid(pid) != pid or process.status() == psutil.STATUS_ZOMBIE:
                    continue
                words = process.cmdline()
                # A process has no command line for an instant while it calls `exec` or exits.
                if (handle and not words) or any(target.launch.tag in word for word in words):
                    return process
        return None

    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        return [self._observe(target) for target in targets]

    def _observe(self, target: Target) -> Observation:
        handle, here = target.launch.handle, this_host(target.client.folder)
        host = handle.rpartition(":")[0] if handle else here
        if host != here:
            return _from_afar(target)
        child = self._children.get(target.launch.tag)
        if child and child.poll() is None:
            return Running(f"{here}:{child.pid}")
        if process := self._process(target):
            return Running(f"{here}:{process.pid}")
        if handle is None:
            return Absent()
        output = target.output_tail()
        status = self._children.pop(target.launch.tag).returncode if child else None
        exited = bool(output) if status is None else status >= 0
        return Ended(Cause.EXITED if exited else Cause.TAKEN_AWAY, output)

    def cancel(self, target: Target, force: bool) -> None:
        self.evict(target, None, notice=not force)

    def halt(self, target: Target, discarding: bool) -> list[str]:
        host = (target.launch.handle or "").rpartition(":")[0] or target.job.host
        if host != this_host(target.client.folder):
            return _halt_from_afar(target, host)
        return super().halt(target, discarding)

    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        on_this_host = (target.launch.handle or "").rpartition(":")[0] == this_host(
            target.client.folder
        )
        process = self._process(target) if on_this_host else None
        if not on_this_host and (attempt := _own_attempt(target)):
            RunLayout(target.folder).notice(attempt.number).touch()
        with contextlib.suppress(ProcessLookupError):
            if process and notice:
                os.kill(process.pid, signal.SIGTERM)
            elif process:
                os.killpg(process.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def enter(self, job: JobRecord, client: Client, or_a_copy: bool) -> Iterator[ExecTarget]:
        host = ((job.launch and job.launch.handle) or "").rpartition(":")[0]
        if host not in ("", this_host(client.folder)):
            raise RefusedError(f"Job {job.name} runs on {host}. Log in there first.")
        if not (host or or_a_copy):
            raise no_worker(job)
        start = InteractiveProcess.starter(client.connect(None), job.python, job.spec.setup)
        yield ExecTarget(
            "the job's folder", job.python, str(client.folder / "jobs" / job.id), start
        )


def _own_attempt(target: Target) -> AttemptReport | None:
    layout = RunLayout(target.folder)
    last = [AttemptReport(number).update(layout) for number in layout.attempt_numbers()[-1:]]
    return next((attempt for attempt in last if attempt.launch == target.launch.tag), None)


def _halt_from_afar(target: Target, host: str) -> list[str]:
    """Silence proves nothing here: on a full disk, a job that runs cannot report."""
    with contextlib.suppress(OSError):
        for is_late in until_halted(0.2):
            if (attempt := _own_attempt(target)) and attempt.exit:
                return []
            if is_late or not attempt:
                break
            RunLayout(target.folder).notice(attempt.number).touch()
    raise RefusedError(f"It was started on {host}, and can be ended only from there.")


def _from_afar(target: Target) -> Observation:
    """It was started on another host with the same home, so only its reports can be seen.

    To take it for dead too soon costs time, but no work: its successor fences it off.
    """
    attempt = _own_attempt(target)
    heard = (attempt and attempt.last_seen) or target.launch.made
    if (attempt and attempt.exit) or time.time() - heard > _SILENT:
        return Ended(Cause.TAKEN_AWAY)
    return Running(str(target.launch.handle), silent=time.time() - heard > _SILENT / 3, heard=heard)
