"""Runs jobs on any machine with sshd and Python: one that a profile lists, or rents."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..formats.errors import PreemptError
from ..model.inventory import GpuCount, Inventory, Node, Partition
from ..model.machines import Machine, Machines
from ..model.records import JobRecord, changed
from ..model.spec import Spec
from ..transport import NoAnswerError, PodAccess, RefusedError, Transport
from ..transport.logout import ends_jobs_at_logout
from .base import Client
from .pods import POD_OPTIONS, PodBackend
from .pods.provider import NoMachineError, Provider
from .provisioned_hosts import ProvisionedHosts, notes_on_the_bill

_DOOMED_FOR = 180.0  # Seconds for which a host that has had a spot notice is not chosen again.
_IDLE_GPU_MIB = 500  # A GPU with less than this in use counts as free.
_SURVEY = """nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; cut -d' ' -f1 /proc/loadavg
nvidia-smi --query-gpu=name,memory.used --format=csv,noheader,nounits 2>/dev/null; true"""


def _hosts(spec: Spec) -> list[str]:
    return spec.hosts or ([spec.host] if spec.host else [])


class ListedHosts(Provider):
    """Chooses among the hosts that a profile lists. They are not rented, so none is given back."""

    rents = False

    def obtain(self, machine: Machine) -> Machine:
        taken = {m.address for m in self.machines.in_use() if m.number != machine.number}
        taken |= {
            m.address
            for m in self.machines.all
            if m.doomed and time.time() - (m.until or 0) < _DOOMED_FOR
        }
        last = next((m.address for m in reversed(self.machines.all) if m.worker), None)
        busy = self._used_by_others()
        # The last one may still have the job's data and environment.
        for host in sorted(_hosts(self.spec), key=lambda host: (host in busy, host != last)):
            if host not in taken and self.answers(changed(machine, address=host)):
                return self.ready_at(self.machines.save(machine, contacted=True), host)
        which = "No other host" if taken else "No host"
        raise NoMachineError(f"{which} of the profile answers. It is tried again.", 2)

    def _used_by_others(self) -> set[str | None]:
        folders = [
            self.folder.with_name(marker.name)
            for marker in (self.client.folder / "active").iterdir()
        ]
        used: set[str | None] = set()
        for folder in set(folders) - {self.folder}:
            with contextlib.suppress(PreemptError):  # Another job's damage is not this one's.
                used.update(m.address for m in Machines(folder).in_use())
        return used


class SshBackend(PodBackend):
    """Runs a job on a machine that is reached over SSH."""

    options = (
        *POD_OPTIONS,
        "host",
        "hosts",
        "control_socket",
        "provision",
        "release",
        "wake",
        "power_off",
        "cloud",
        "notice_url",
    )

    def provider(self, job: JobRecord, folder: Path, client: Client) -> Provider:
        return (ProvisionedHosts if job.spec.provision else ListedHosts)(
            job, folder, client, Machines(folder)
        )

    def _reach(self, host: str, spec: Spec, client: Client) -> Transport:
        return client.connect(
            host, spec.control_socket, PodAccess(str(client.folder / "known_hosts"), False)
        )

    def check(self, spec: Spec, client: Client) -> list[str]:
        if bool(spec.provision) == bool(_hosts(spec)) or bool(spec.provision) != bool(spec.release):
            raise RefusedError(
                "An ssh profile needs either `host`, or both `provision` and `release`."
            )
        errors, killing = [], []
        for host in _hosts(spec):
            try:
                if ends_jobs_at_logout(self._reach(host, spec, client)):
                    killing.append(host)
            except (NoAnswerError, RefusedError) as error:
                errors.append(error)
        if errors and len(errors) == len(_hosts(spec)):
            raise errors[0]
        notes = list(map(str, errors)) + self.check_storage(spec, client)
        notes += notes_on_the_bill(spec) if spec.provision else []
        if killing:
            notes.append(
                f"{', '.join(killing)} ends your processes when you log out (KillUserProcesses), so "
                "the job runs only while you are connected. Run `loginctl enable-linger` there."
            )
        if asked := [f"--{name}" for name in ("cpus", "mem", "disk") if getattr(spec, name)]:
            notes.append(f"The ssh backend does not reserve or limit {', '.join(asked)}.")
        return notes

    def log_in(self, spec: Spec, client: Client) -> None:
        for host in _hosts(spec):
            self._reach(host, spec, client).run("true")

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        nodes = []
        for host in _hosts(spec):
            try:
                cpus, memory, load, *lines = (
                    self._reach(host, spec, client).run(_SURVEY).out.splitlines()
                )
                gpus = [
                    (name, int(used)) for name, _, used in (line.rpartition(", ") for line in lines)
                ]
                counts = [
                    GpuCount(
                        kind,
                        sum(n == kind for n, _ in gpus),
                        sum(n == kind and u < _IDLE_GPU_MIB for n, u in gpus),
                    )
                    for kind in dict(gpus)
                ]
                free = max(0, int(cpus) - round(float(load)))
                nodes.append(Node(host, True, int(cpus), free, int(memory) << 10, gpus=counts))
            except (NoAnswerError, RefusedError, ValueError):
                nodes.append(Node(host, False, 0, 0, 0))
        return Inventory([Partition(node.name, [node], up=node.up) for node in nodes])
