"""Gets a job's machines, and gives up when one after another is of no use."""

from __future__ import annotations

import contextlib
import time

from ...model import machines as states
from ...model.machines import Machine
from ...model.observations import Cause
from ...transport import NoAnswerError, RefusedError
from .launch_state import LaunchOverError, LaunchState
from .provider import NoMachineError, Provider
from .release import MachineRelease

# Each useless machine costs money. One that never answers costs more than one that is lost while
# it is set up, since it is waited for.
_MOST_WASTE = 9
_WASTE_IF_SILENT = 3


class MachineSupply:
    """The job's machine, and the spare that would replace it."""

    def __init__(self, state: LaunchState, provider: Provider) -> None:
        self._state = state
        self._provider = provider
        self._machines = provider.machines
        self._release = MachineRelease(provider)
        self._retry_at = 0.0
        self._waste = 0
        self._spare_since: dict[int, float] = {}

    def is_pausing(self) -> bool:
        """Whether the provider is to be left alone for now."""
        return time.monotonic() < self._retry_at

    def pause(self, seconds: float) -> None:
        self._retry_at = time.monotonic() + seconds

    def note_use(self, machine: Machine) -> None:
        """Count a machine that the job has left."""
        if machine.worker:
            self._waste = 0
        else:
            self._waste += 1 if machine.contacted else _WASTE_IF_SILENT

    def has_wasted_too_many(self) -> bool:
        return self._waste >= _MOST_WASTE

    def try_to_obtain(self, as_a_spare: bool = False) -> Machine | None:
        """The machine, once the provider has one."""
        in_use, number = self._machines.in_use()[as_a_spare:], len(self._machines.all) + 1
        machine = in_use[0] if in_use else Machine(name=self._provider.name(number), number=number)
        if machine.state == states.READY:
            return machine
        if self.is_pausing():
            return None
        try:
            self._state.activity = self._state.activity or "Looking for a machine."
            return self._provider.obtain(self._machines.save(machine))
        except NoAnswerError as error:
            self._state.activity = str(error)
            self.pause(error.wait if isinstance(error, NoMachineError) else 5)
        except RefusedError as error:
            if not as_a_spare:
                raise LaunchOverError(Cause.REFUSED, str(error)) from None
            self._state.activity = str(error)
            self.pause(60)
        return None

    def a_spare_answers(self, machine: Machine) -> bool:
        """Get the machine that would replace this one. One that never answers is given back."""
        if not (spare := self.try_to_obtain(as_a_spare=True)):
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            spare = self._provider.look(spare)[1]
        if self._provider.answers(spare):
            return True
        since = self._spare_since.setdefault(spare.number, time.monotonic())
        if self._provider.rents and time.monotonic() - since > self._state.patience:
            self._release.release(spare)
            self._waste += _WASTE_IF_SILENT
            if self.has_wasted_too_many():
                if machine.worker:
                    self._release.keep(machine, "does not answer, and may still run the job")
                raise LaunchOverError(
                    Cause.REFUSED,
                    f"Neither {machine.name} nor any machine that was rented to replace it answers. "
                    "Check that this network allows SSH to them, then resume the job.",
                )
        return False
