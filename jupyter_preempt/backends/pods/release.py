"""Gives a job's machines back, and keeps those that may hold the only copy of something."""

from __future__ import annotations

import contextlib
import time

from ...formats.attempt_report import read_attempts
from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
from ...formats.errors import PreemptError
from ...formats.pieces import DamagedError
from ...formats.run_layout import RunLayout
from ...model import machines as states
from ...model.machines import Machine
from .provider import Provider


class MachineRelease:
    """Releases or keeps a job's machines, and records that in `machines.json`."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._machines = provider.machines
        self._checkpoints = checkpoints_in(provider.folder)

    def release(self, machine: Machine, until: float | None = None) -> None:
        """Give a machine back. `until` is when its bill stopped, if that was earlier."""
        for pause in (1, 3, 10, None):
            try:
                self._provider.release(machine)
                break
            except PreemptError as error:
                if pause is None:
                    note = (
                        f"{machine.name} could not be given back, and may still cost money: {error}"
                    )
                    self._machines.save(machine, state=states.KEPT, step=0, note=note)
                    return
                time.sleep(pause)
        self._machines.save(
            machine, state=states.RELEASED, until=machine.until or until or time.time()
        )
        for pins in self._provider.folder.glob(f"launches/{machine.name}-*.known_hosts"):
            pins.unlink(missing_ok=True)

    def keep(self, machine: Machine, because: str) -> None:
        """Keep a machine that may have the only copy of something, and note why for the user."""
        attempts, cost = read_attempts(RunLayout(self._provider.folder)), ""
        with contextlib.suppress(PreemptError):
            cost = self._provider.keep(machine)
        note = f"{machine.name} {because}, so it is kept. {cost}" if self._provider.rents else ""
        step = (attempts[-1].step or 0) + 1 if attempts else 0
        until = machine.until or time.time()
        self._machines.save(machine, state=states.KEPT, step=step, note=note.strip(), until=until)

    def overtaken(self) -> list[Machine]:
        """The kept machines that had no more than is safe by now."""
        kept, step = self._machines.kept(), 0
        if not kept or self._checkpoints.path(FINAL).exists():
            return kept
        with contextlib.suppress(DamagedError, IndexError):
            step = self._checkpoints.manifest(self._checkpoints.names()[0]).step
        return [machine for machine in kept if step >= machine.step]

    def wind_up(self) -> None:
        """Give back all machines that are not needed, once the job has ended."""
        for machine in [*self._machines.in_use(), *self.overtaken()]:
            self.release(machine)
