"""Where a job's machines come from."""

from __future__ import annotations

import abc
import time
from enum import Enum
from pathlib import Path

from ...formats.agent_requests import WatchdogSettings
from ...model import machines as states
from ...model.machines import Machine, Machines
from ...model.records import JobRecord
from ...transport import NoAnswerError, PodAccess, RefusedError, Transport
from ..base import Client


class MachineObservation(Enum):
    """What a provider says of a machine that does not answer."""

    UNKNOWN = "unknown"
    RUNNING = "running"
    STOPPED = "stopped"  # Its volume is still there.
    GONE = "gone"


class NoMachineError(NoAnswerError):
    """No machine is to be had at present. `wait` is the seconds until the next try."""

    def __init__(self, text: str, wait: float) -> None:
        super().__init__(text)
        self.wait = wait


class Provider(abc.ABC):
    """Gets and returns the machines of one job. Each pod backend has its own kind."""

    rents = True  # Giving a machine back destroys its disk.

    def __init__(self, job: JobRecord, folder: Path, client: Client, machines: Machines) -> None:
        self.job = job
        self.spec = job.spec
        self.folder = folder
        self.client = client
        self.machines = machines

    def name(self, number: int) -> str:
        return f"preempt-{self.job.id}-{number}"

    @abc.abstractmethod
    def obtain(self, machine: Machine) -> Machine:
        """Make it READY. Asking again after a crash or with no answer never gives a second one."""

    def ready_at(self, machine: Machine, address: str) -> Machine:
        """Record that a machine with the profile's prices has this address from now on."""
        prices = {"price": self.spec.price or 0.0, "on_demand": self.spec.on_demand_price}
        return self.machines.save(
            machine, state=states.READY, address=address, since=time.time(), **prices
        )

    def setup(self) -> list[str]:
        """The shell lines that run before the job's environment is built, and before each attempt."""
        return self.spec.setup

    def look(self, machine: Machine) -> tuple[MachineObservation, Machine]:
        """Ask the provider about a machine that does not answer. Its address may have changed."""
        return MachineObservation.UNKNOWN, machine

    def release(self, machine: Machine) -> None:
        """Give a machine back. Safe to repeat, and for one that was asked for and may not exist."""
        return None

    def keep(self, machine: Machine) -> str:
        """Make it as cheap as it can be with its files intact. Returns what to say about its cost."""
        return "It may still cost money."

    def may_be_off(self, machine: Machine) -> bool:
        """Whether it can power itself off with the job's files, and `look` cannot tell."""
        return False

    def wake(self, machine: Machine) -> None:
        """Start a stopped one, to fetch its files."""
        raise NoMachineError("It cannot be started.", 60)

    def watchdog(self, machine: Machine) -> WatchdogSettings | None:
        """The settings of the pod's own watchdog, if it can have one."""
        return None

    def deadlines(self, machine: Machine) -> WatchdogSettings:
        """A watchdog's settings, without a way to end the bill."""
        left = None
        if self.spec.max_cost and machine.price and not machine.only_deliver:
            left = (self.spec.max_cost - self.machines.spent()) / machine.price * 3600
            # Saving and fetching cost money too. One that is woken past the limit needs time for it.
            left = max(0.0, left - min(120, left / 10))
        return WatchdogSettings(
            linger=self.spec.linger,
            max_unused=self.spec.max_unused,
            seconds_left=left,
            marker="",
            network_volume=False,
            api="",
            power_off="",
            power_off_trial="",
            keeps_its_disk=False,
        )

    def identity(self) -> str | None:
        """The path of an SSH key that is for this job's machines alone, if there is one."""
        return None

    def pins(self, machine: Machine) -> Path:
        """The file that holds a machine's host key.

        Removing that of a rented machine closes the connection to it.
        """
        if not self.rents:
            return self.client.folder / "known_hosts"
        boot = "".join(filter(str.isalnum, machine.boot))
        return self.folder / "launches" / f"{machine.name}-{boot}.known_hosts"

    def reach(self, machine: Machine) -> Transport:
        """A transport to the machine."""
        if not machine.address:
            raise NoAnswerError("It has no address yet.")
        self.pins(machine).parent.mkdir(exist_ok=True)
        if not self.pins(machine).exists():
            self.pins(machine).touch()
        access = PodAccess(str(self.pins(machine)), self.rents, self.identity())
        return self.client.connect(machine.address, self.spec.control_socket, access)

    def answers(self, machine: Machine) -> bool:
        """Whether a command can be run on the machine now."""
        try:
            return self.reach(machine).run("true", silence=15).status == 0
        except (NoAnswerError, RefusedError):
            return False
