"""Decides when a job leaves a machine that does not answer, and whether that machine is kept."""

from __future__ import annotations

import contextlib
import time

from ...formats.attempt_report import read_attempts
from ...formats.run_layout import RunLayout
from ...model.machines import Machine
from ...model.observations import Cause
from ...model.records import CANCELLED
from ...transport import NoAnswerError, RefusedError
from .launch_state import LaunchOverError, LaunchState
from .machine_use import MachineUse
from .provider import MachineObservation, Provider
from .release import MachineRelease
from .supply import MachineSupply

SILENT = 12.0  # Seconds after which a machine counts as lost, once there is another that answers.
_SILENT_YET_RUNNING = 300.0  # The same, while its provider says that it runs.
_LATELY = 120.0
_TO_WAKE = 300.0  # How long the end of a job waits for a machine that is started again.
_MOST_WAKES = 3


class Departure:
    """The end of one use of a machine."""

    def __init__(
        self, state: LaunchState, provider: Provider, supply: MachineSupply, use: MachineUse
    ) -> None:
        self._state = state
        self._provider = provider
        self._machines = provider.machines
        self._release = MachineRelease(provider)
        self._supply = supply
        self._use = use
        self._wake_at = self._woken_at = 0.0
        self._wakes = 0
        self._cannot_wake = False

    def has_gone(self, machine: Machine) -> bool:
        """Decide about a machine that does not answer, and return whether the job has left it."""
        observed = MachineObservation.UNKNOWN
        with contextlib.suppress(NoAnswerError, RefusedError):
            observed, machine = self._provider.look(machine)
        silent, top = self._state.silent_for(), self._state.spec.max_price
        if top and not machine.worker and machine.price > 1.05 * top:
            raise LaunchOverError(
                Cause.REFUSED,
                f"The pod costs ${machine.price:g} an hour, above `max-price`. It is given back.",
            )
        if observed is MachineObservation.GONE or (not machine.worker and self._state.is_cancelled):
            self.part(machine, lost=True)
        elif observed is MachineObservation.STOPPED:
            return self._when_stopped(machine)
        elif self._state.is_cancelled:
            if self._may_yet_deliver(machine, silent):
                return False
            self._use.close()
            with contextlib.suppress(NoAnswerError, RefusedError):
                self._use.catch_up(machine)
            self._release.keep(machine, "did not answer when the job was cancelled")
        elif not self._is_lost(machine, observed, silent):
            return False
        elif self._may_have_the_only_copy(machine):
            self._use.close()
            self._machines.save(machine, is_unread=True)
            self._release.keep(machine, "does not answer, and may have a newer checkpoint")
        else:
            self.part(machine, lost=True)
        return True

    def _may_yet_deliver(self, machine: Machine, silent: float) -> bool:
        """Whether a job that is ending waits for its silent machine. One that may be off is woken."""
        patience = min(self._state.patience, _TO_WAKE)
        if self._is_waking():
            return silent <= patience
        if silent <= SILENT or self._state.has_results() or not self._provider.may_be_off(machine):
            return silent <= 2 * SILENT
        # It is not to run the job, nor to power off at --max-cost while its work is fetched.
        self._tries_to_wake(self._machines.save(machine, only_deliver=True))
        ending = self._state.target.job.ending
        is_waited_for = not ending or ending.state == CANCELLED  # By the user.
        return not self._cannot_wake or silent <= (2 * SILENT if is_waited_for else patience)

    def _is_waking(self) -> bool:
        """Whether the machine has been started, and has not been heard since."""
        return self._woken_at > (self._state.in_touch or 0)

    def _may_have_the_only_copy(self, machine: Machine) -> bool:
        """Whether a silent machine may only be off, with work that nobody has seen."""
        is_done = self._state.has_results()
        return not is_done and (machine.only_deliver or self._may_be_off(machine))

    def _may_be_off(self, machine: Machine) -> bool:
        """Whether this end has been away for so long that a machine may have powered itself off."""
        away = time.time() - (self._state.in_touch or 0)
        return self._provider.may_be_off(machine) and away > self._state.spec.linger / 2

    def _tries_to_wake(self, machine: Machine) -> bool:
        """Start a machine that is off, unless that was tried just now. Returns whether it starts."""
        if time.monotonic() < self._wake_at:
            return False
        self._wake_at, self._cannot_wake = time.monotonic() + 30, True
        if self._wakes >= _MOST_WAKES:
            self._state.activity = f"It has been started {_MOST_WAKES} times."
            return False
        try:
            self._provider.wake(machine)
        except (NoAnswerError, RefusedError) as error:
            self._state.activity = str(error)
            return False
        self._state.progress.heard, self._cannot_wake = time.monotonic(), False
        self._wakes, self._woken_at = self._wakes + 1, time.time()
        return True

    def _is_lost(self, machine: Machine, observed: MachineObservation, silent: float) -> bool:
        """Whether to go on without a machine that has been silent for this many seconds."""
        if not machine.contacted:
            return silent >= self._state.patience
        patience = _SILENT_YET_RUNNING if observed is MachineObservation.RUNNING else SILENT
        is_waking = self._is_waking()
        if silent <= (self._state.patience if is_waking else patience) or self._state.needs_login:
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            if self._is_delivered(machine):
                return True
        if self._may_be_off(machine) and not is_waking and self._tries_to_wake(machine):
            return False
        # If this end is the one that is cut off, no other machine answers either.
        return self._supply.a_spare_answers(machine) and not self._provider.answers(machine)

    def _is_delivered(self, machine: Machine) -> bool:
        """Whether the job's results are safe, so that it needs no other machine."""
        if machine.worker and not self._supply.is_pausing() and len(self._machines.in_use()) == 1:
            self._use.catch_up(machine)
        return self._state.has_results()

    def _when_stopped(self, machine: Machine) -> bool:
        """Deal with a stopped machine, and return whether the job goes on without it.

        It was evicted, or its watchdog has stopped it. Its volume may have the newest checkpoint.
        """
        spec, lately = self._state.spec, self._lately()
        machine = self._machines.save(machine, until=machine.until or self._last_alive(machine))
        with contextlib.suppress(NoAnswerError, RefusedError):
            self._use.catch_up(machine)
        if not machine.worker or spec.volume or self._state.has_results():
            self.part(machine, lost=True)
            return True
        is_due = time.monotonic() >= self._wake_at
        if is_due and not self._tries_to_wake(self._machines.save(machine, only_deliver=True)):
            why = self._state.activity
            self._state.activity = (
                f"{machine.name} is stopped, and has the only copy of the job's newest work. "
                f"{self._provider.keep(machine)} It cannot be started: {why} That is tried "
                "again. To go on from the last safe checkpoint instead, cancel and resume the job."
            )
            if self._wakes >= _MOST_WAKES:
                self._release.keep(machine, "is stopped, and has work that could not be fetched")
                raise LaunchOverError(Cause.REFUSED, f"{machine.name} keeps stopping. {why}")
        # Where little is at stake, a new pod is quicker.
        if not (self._cannot_wake and (lately or spec.storage or self._state.is_cancelled)):
            return False
        self._use.close()
        self._machines.save(machine, is_unread=True)
        self._release.keep(machine, "is stopped, and may have a newer checkpoint than the safe one")
        return True

    def _lately(self) -> bool:
        return self._state.in_touch is not None and time.time() - self._state.in_touch < _LATELY

    def _last_alive(self, machine: Machine) -> float:
        """An estimate of when its bill stopped."""
        if self._lately():
            return time.time()
        seen = [a.last_seen or 0.0 for a in read_attempts(RunLayout(self._provider.folder))]
        return min(time.time(), max([machine.since, *seen]) + self._state.spec.linger)

    def part(self, machine: Machine, lost: bool) -> None:
        """Give a machine back. Nothing that can fail comes before that."""
        self._use.close()
        machine = self._machines.save(machine, is_unread=lost and bool(machine.worker))
        self._release.release(
            machine, machine.until or (self._last_alive(machine) if lost else time.time())
        )
        with contextlib.suppress(NoAnswerError, RefusedError):  # The driver insists on it.
            if machine.is_unread:
                self._use.catch_up(machine)
                self._machines.save(machine, is_unread=False)
