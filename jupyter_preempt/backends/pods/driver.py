"""Drives one launch from machine to machine. Its state is stored in `machines.json`."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from ...formats import agent_requests as requests
from ...formats import restart_limits
from ...formats.errors import PreemptError
from ...formats.run_layout import RunLayout
from ...model import machines as states
from ...model.costs import at_max_cost
from ...model.machines import Machine
from ...model.observations import Cause, Ended, Observation, Pending, Running, Unreachable
from ...model.units import format_duration
from ...runner.pod.folder import CANCELLED, DOOMED, MAX_COST, UNSTARTABLE
from ...sync.checkpoint_download import local_trouble
from ...sync.progress import TransferProgress
from ...transport import LoginNeededError, NoAnswerError, RefusedError
from ..base import Target
from . import halting
from .departure import SILENT, Departure
from .follower import UnfetchedResultsError
from .launch_state import LaunchOverError, LaunchState
from .machine_use import DiskLostError, MachineUse, catch_up
from .provider import Provider
from .release import MachineRelease
from .streak import Streak
from .supply import MachineSupply

log = logging.getLogger(__name__)
_REFUSING = 30.0  # How long a prepared machine may answer and yet be unable to run the job.


class PodDriver:
    """A thread that gets a machine, runs the job on it, and replaces the machine if it is lost."""

    def __init__(self, target: Target, provider: Provider) -> None:
        stop = False if target.job.ending else None
        self._state = LaunchState(target, TransferProgress(target.folder), stop)
        self._provider = provider
        self._machines = provider.machines
        self._layout = RunLayout(target.folder)
        self._release = MachineRelease(provider)
        self._supply = MachineSupply(self._state, provider)
        self._use: MachineUse | None = None
        self._errors = Streak(gap=120)
        self._last_error = ""
        self._ended: Ended | None = None
        self._thread = threading.Thread(target=self._run, name=target.job.id, daemon=True)
        self._thread.start()

    @property
    def target(self) -> Target:
        return self._state.target

    def update(self, target: Target) -> None:
        """Take the job's latest record. A cancel in it counts, even if nothing can be written."""
        self._state.target = target
        if target.job.ending and not self._state.is_cancelled:
            self.cancel(force=False)

    def cancel(self, force: bool) -> None:
        """Stop the job: after a last checkpoint, or with `force` at once."""
        self._state.stop = force
        if self._use:
            self._use.stop = force

    def observe(self) -> Observation:
        """The launch's state as the thread last saw it. This does not wait for the machine."""
        handle, use = self.target.launch.tag, self._use
        if self._ended:
            return self._ended
        if self._state.needs_login and not self.target.job.ending:
            return Unreachable(self._state.silence, needs_login=True, heard=self._state.in_touch)
        if use and use.following and use.began:
            self._note_contact(use)
            if self._state.silent_for() < SILENT:
                return Running(handle)
            said = self._state.silence or "The machine has stopped answering."
            paused = f"{said} {self._state.activity}".strip()
            return Running(handle, paused, silent=True, heard=self._state.in_touch)
        text = f"{self._state.silence} {self._state.activity}".strip()
        if len(self._layout.attempt_numbers()) <= self.target.job.settled_attempts:
            return Running(handle, note=text) if use else Pending(handle, text)
        if use and not text:  # A new supervisor, which has not heard from it yet.
            return Unreachable("")
        paused, silent = text or "Looking for a machine.", bool(use and self._state.silence)
        return Running(handle, paused, vacant=not use, silent=silent, heard=self._state.in_touch)

    def _note_contact(self, use: MachineUse) -> None:
        self._state.in_touch = use.heard_at or self._state.in_touch

    def _run(self) -> None:
        while not self._ended and self.target.folder.exists():
            try:
                self._go_on()
            except LaunchOverError as over:
                with contextlib.suppress(OSError):
                    self._release.wind_up()
                    self._ended = over.ended
            except OSError as error:
                self._state.progress.show(trouble=local_trouble(error, self.target.folder))
                time.sleep(3)
            except Exception as error:  # The job is running, and must not be left alone for this.
                is_a_fault = not isinstance(error, PreemptError)
                log.error("%s: %s", self.target.job.id, error, exc_info=is_a_fault)
                self._state.activity = str(error)
                # With no machine, waiting for the network costs nothing.
                is_free = isinstance(error, NoAnswerError) and not self._machines.in_use()
                if not is_free and self._errors.add() > self._state.patience:
                    self._give_up(f"The job could not be looked after: {error}")
                time.sleep(0 if self._ended else 5)

    def _give_up(self, text: str) -> None:
        """Stop the job and the bills of its machines, and delete nothing of its work."""
        for machine in filter(lambda m: m.worker, self._machines.in_use()):
            with contextlib.suppress(PreemptError, OSError):
                halting.agent_on(self._provider, machine).ask(requests.Stop(force=False))
            with contextlib.suppress(OSError):
                self._release.keep(machine, "may have a newer checkpoint than the safe one")
        with contextlib.suppress(OSError):
            self._release.wind_up()
            self._ended = Ended(Cause.REFUSED, text)

    def _read_the_bucket(self) -> None:
        """Fetch what lost machines have left there. The job cannot go on from anything older."""
        for machine in filter(lambda m: m.is_unread, self._machines.all):
            try:
                catch_up(self.target, machine)
            except RefusedError as error:
                raise LaunchOverError(Cause.REFUSED, f"{error} Then resume the job.") from None
            except NoAnswerError:
                for spare in filter(lambda m: not m.worker, self._machines.in_use()):
                    self._release.release(spare)
                if not self._state.is_cancelled:
                    raise
            else:
                self._machines.save(machine, is_unread=False)

    def _go_on(self) -> None:
        """Get a machine and run the job on it, until the job ends or the machine is lost."""
        self._read_the_bucket()
        first = next(iter(self._machines.in_use()), None)
        if not (first and first.worker):
            self._end_if_over()
        machine = first if first and first.state == states.READY else self._wait_for_machine()
        use = self._use = MachineUse(self.target, self._provider, self._state.progress, self._tell)
        self._supply.pause(0)
        use.stop, self._state.activity = self._state.stop, ""
        self._state.progress.heard = time.monotonic()
        try:
            self._serve(machine, use)
        finally:
            use.close()
            self._use, self._state.silence = None, ""
        machine = self._machines.save(machine)
        self._supply.note_use(machine)
        if self._supply.has_wasted_too_many() and not self._state.is_cancelled:
            raise LaunchOverError(
                Cause.REFUSED,
                f"One machine after another was lost before the job could start. {self._last_error} "
                "Check that they run sshd and accept your key, then resume the job.",
            )
        if use.why == UNSTARTABLE:
            raise LaunchOverError(
                Cause.REFUSED, f"The job could not be started:\n{use.output(machine)}"
            )
        if (
            use.why == CANCELLED and not self._state.is_cancelled
        ):  # By a command that could not record it.
            self._state.stop = False
            raise LaunchOverError(Cause.CANCELLED)
        if use.why == MAX_COST:
            raise self._out_of_money()

    def _tell(self, text: str) -> None:
        """Show the next step of preparing a machine. Raises if the job has been cancelled."""
        if self._state.is_cancelled:
            raise NoAnswerError("The job is cancelled.")
        self._state.activity, self._state.silence = text, ""

    def _end_if_over(self) -> None:
        if self._state.is_cancelled:
            raise LaunchOverError(Cause.UNKNOWN)
        job = self.target.job
        over = restart_limits.verdict(self._layout, job.settled_attempts, job.spec.max_restarts)
        if over == restart_limits.HAS_SUCCEEDED and not self._state.has_results():
            over = None  # Its results went with its machine.
        if over or self._state.has_results():
            raise LaunchOverError(Cause.UNKNOWN)
        if (
            job.spec.max_cost
            and not job.spec.price
            and self._machines.spent() >= 0.98 * job.spec.max_cost
        ):
            raise self._out_of_money()

    def _out_of_money(self) -> LaunchOverError:
        return LaunchOverError(Cause.AT_LIMIT, at_max_cost(self.target.job))

    def _wait_for_machine(self) -> Machine:
        while not (machine := self._supply.try_to_obtain()):
            self._end_if_over()
            time.sleep(0.2)
        return machine

    def _serve(self, machine: Machine, use: MachineUse) -> None:
        """Run the job on this machine, reconnecting as needed, until the job has left it."""
        refusals, failures, began = Streak(3 * _REFUSING), Streak(600), time.monotonic()
        departure = Departure(self._state, self._provider, self._supply, use)
        while self.target.folder.exists():
            machine = self._machines.save(machine)
            try:
                use.run(machine)
            except DiskLostError:
                return departure.part(machine, lost=True)
            except UnfetchedResultsError as error:
                self._release.keep(machine, "has results that could not be fetched")
                raise LaunchOverError(Cause.REFUSED, str(error)) from None
            except OSError as error:
                self._state.progress.show(trouble=local_trouble(error, self.target.folder))
                time.sleep(3)
            except (NoAnswerError, RefusedError) as error:
                machine = self._machines.save(machine)
                is_final = isinstance(error, RefusedError) and self._provider.answers(machine)
                if is_final and (not machine.worker or refusals.add() > _REFUSING):
                    self._give_up_on(machine, use)
                    raise LaunchOverError(Cause.REFUSED, str(error)) from None
                if machine.contacted and not machine.worker:
                    self._end_a_hopeless_set_up(machine, error, failures, began)
                self._state.silence = (
                    str(error) if machine.contacted else f"Waiting for {machine.name} to start."
                )
                self._last_error = str(error)
                self._state.needs_login = (
                    isinstance(error, LoginNeededError) and not self._provider.rents
                )
                self._note_contact(use)
                if departure.has_gone(machine):
                    return None
                time.sleep(0.5 if self._state.silent_for() < 60 else 5)
            else:
                self._state.in_touch = time.time()
                use.leave(finished=self._state.has_results())
                self._machines.save(machine, doomed=use.why == DOOMED)
                return departure.part(machine, lost=False)

    def _end_a_hopeless_set_up(
        self, machine: Machine, error: PreemptError, failures: Streak, began: float
    ) -> None:
        limit = self._state.spec.max_unused
        if self._provider.rents and time.monotonic() - began > limit:
            what = f"was not set up within `max-unused`, {format_duration(limit)}"
        elif self._provider.answers(machine) and failures.add() > self._state.patience:
            what = "could not be set up"
        else:
            return
        raise LaunchOverError(Cause.REFUSED, f"{machine.name} {what}: {error}")

    def _give_up_on(self, machine: Machine, use: MachineUse) -> None:
        nothing_ran = use.following and not self._layout.attempt_numbers()
        if machine.worker and not nothing_ran:
            use.close()
            self._release.keep(machine, "cannot run the job, and may have a newer checkpoint")

    def tidy(self) -> None:
        """Give back a spare that was not needed, and kept machines that the job has overtaken."""
        use = self._use
        if use and use.following and self._state.silent_for() < 2 and not self._supply.is_pausing():
            self._state.activity = self._state.silence = ""
            self._state.needs_login = False
            for machine in [*self._machines.in_use()[1:], *self._release.overtaken()]:
                self._supply.pause(60)
                self._release.release(machine)
