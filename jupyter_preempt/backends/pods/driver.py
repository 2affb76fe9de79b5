"""Drives one launch from machine to machine. Its state is stored in `machines.json`."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from ...formats import agent_requests as requests
from ...formats import restart_limits
from ...formats.attempt_report import read_attempts
from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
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
from . import boot_timer, halting
from .follower import UnfetchedResultsError
from .machine_use import DiskLostError, MachineUse, catch_up
from .provider import MachineObservation, NoMachineError, Provider
from .release import MachineRelease
from .streak import Streak

log = logging.getLogger(__name__)
SILENT = 12.0  # Seconds after which a machine counts as lost, once there is another that answers.
_SILENT_YET_RUNNING = 300.0  # The same, while its provider says that it runs.
_REFUSING = 30.0  # How long a prepared machine may answer and yet be unable to run the job.
_LATELY = 120.0
_MOST_USELESS = (
    9  # A machine that is lost while it is set up counts 1, and one that never answers 3.
)
_MOST_WAKES = 3


class _OverError(Exception):
    def __init__(self, cause: Cause, text: str = "") -> None:
        self.ended = Ended(cause, text)


class PodDriver:
    """A thread that gets a machine, runs the job on it, and replaces the machine if it is lost."""

    def __init__(self, target: Target, provider: Provider) -> None:
        self.target = target
        self._provider = provider
        self._machines = provider.machines
        self._layout = RunLayout(target.folder)
        self._checkpoints = checkpoints_in(target.folder)
        self._release = MachineRelease(provider)
        self._progress = TransferProgress(target.folder)
        self._use: MachineUse | None = None
        self._stop: bool | None = False if target.job.ending else None
        self._activity = ""
        self._silence = ""
        self._needs_login = False
        self._in_touch: float | None = None  # By the wall clock, which runs while a laptop sleeps.
        self._retry_at = self._wake_at = self._woken_at = 0.0
        self._cannot_wake = False
        self._useless = self._wakes = 0
        self._spare_since: dict[int, float] = {}
        self._patience = boot_timer.seconds_to_answer(target.job.spec)
        self._errors = Streak(gap=120)
        self._last_error = ""
        self._ended: Ended | None = None
        self._thread = threading.Thread(target=self._run, name=target.job.id, daemon=True)
        self._thread.start()

    def update(self, target: Target) -> None:
        """Take the job's latest record. A cancel in it counts, even if nothing can be written."""
        self.target = target
        if target.job.ending and self._stop is None:
            self.cancel(force=False)

    def cancel(self, force: bool) -> None:
        """Stop the job: after a last checkpoint, or with `force` at once."""
        self._stop = force
        if self._use:
            self._use.stop = force

    def observe(self) -> Observation:
        """The launch's state as the thread last saw it. This does not wait for the machine."""
        handle, use = self.target.launch.tag, self._use
        if self._ended:
            return self._ended
        if self._needs_login and not self.target.job.ending:
            return Unreachable(self._silence, needs_login=True, heard=self._in_touch)
        if use and use.following and use.began:
            if time.monotonic() - self._progress.heard < SILENT:
                self._in_touch = time.time() - (time.monotonic() - self._progress.heard)
                return Running(handle)
            said = self._silence or "The machine has stopped answering."
            paused = f"{said} {self._activity}".strip()
            return Running(handle, paused, silent=True, heard=self._in_touch)
        text = f"{self._silence} {self._activity}".strip()
        if len(self._layout.attempt_numbers()) <= self.target.job.settled_attempts:
            return Running(handle, note=text) if use else Pending(handle, text)
        if use and not text:  # A new supervisor, which has not heard from it yet.
            return Unreachable("")
        paused, silent = text or "Looking for a machine.", bool(use and self._silence)
        return Running(handle, paused, vacant=not use, silent=silent, heard=self._in_touch)

    def _run(self) -> None:
        while not self._ended and self.target.folder.exists():
            try:
                self._go_on()
            except _OverError as over:
                with contextlib.suppress(OSError):
                    self._release.wind_up()
                    self._ended = over.ended
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self.target.folder))
                time.sleep(3)
            except Exception as error:  # The job is running, and must not be left alone for this.
                is_a_fault = not isinstance(error, PreemptError)
                log.error("%s: %s", self.target.job.id, error, exc_info=is_a_fault)
                self._activity = str(error)
                # With no machine, waiting for the network costs nothing.
                is_free = isinstance(error, NoAnswerError) and not self._machines.in_use()
                if not is_free and self._errors.add() > self._patience:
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
                raise _OverError(Cause.REFUSED, f"{error} Then resume the job.") from None
            except NoAnswerError:
                for spare in filter(lambda m: not m.worker, self._machines.in_use()):
                    self._release.release(spare)
                if self._stop is None:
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
        use = self._use = MachineUse(self.target, self._provider, self._progress, self._tell)
        self._retry_at, self._wakes, self._cannot_wake = 0.0, 0, False
        use.stop, self._activity, self._wake_at = self._stop, "", 0.0
        self._progress.heard = time.monotonic()
        try:
            self._serve(machine, use)
        finally:
            use.close()
            self._use, self._silence = None, ""
        machine = self._machines.save(machine)
        self._useless = 0 if machine.worker else self._useless + (1 if machine.contacted else 3)
        if self._useless >= _MOST_USELESS and self._stop is None:  # Each of them costs money.
            raise _OverError(
                Cause.REFUSED,
                f"One machine after another was lost before the job could start. {self._last_error} "
                "Check that they run sshd and accept your key, then resume the job.",
            )
        if use.why == UNSTARTABLE:
            raise _OverError(Cause.REFUSED, f"The job could not be started:\n{use.output(machine)}")
        if use.why == CANCELLED and self._stop is None:  # By a command that could not record it.
            self._stop = False
            raise _OverError(Cause.CANCELLED)
        if use.why == MAX_COST:
            raise self._out_of_money()

    def _tell(self, text: str) -> None:
        """Show the next step of preparing a machine. Raises if the job has been cancelled."""
        if self._stop is not None:
            raise NoAnswerError("The job is cancelled.")
        self._activity, self._silence = text, ""

    def _end_if_over(self) -> None:
        if self._stop is not None:
            raise _OverError(Cause.UNKNOWN)
        job = self.target.job
        over = restart_limits.verdict(self._layout, job.settled_attempts, job.spec.max_restarts)
        if over == restart_limits.HAS_SUCCEEDED and not self._checkpoints.path(FINAL).exists():
            over = None  # Its results went with its machine.
        if over or self._checkpoints.path(FINAL).exists():
            raise _OverError(Cause.UNKNOWN)
        if (
            job.spec.max_cost
            and not job.spec.price
            and self._machines.spent() >= 0.98 * job.spec.max_cost
        ):
            raise self._out_of_money()

    def _out_of_money(self) -> _OverError:
        return _OverError(Cause.AT_LIMIT, at_max_cost(self.target.job))

    def _wait_for_machine(self) -> Machine:
        while not (machine := self._try_to_obtain(0)):
            self._end_if_over()
            time.sleep(0.2)
        return machine

    def _try_to_obtain(self, place: int) -> Machine | None:
        """Get the job's machine (place 0), or the spare that would replace it (place 1)."""
        in_use, number = self._machines.in_use(), len(self._machines.all) + 1
        machine = (
            in_use[place]
            if len(in_use) > place
            else Machine(name=self._provider.name(number), number=number)
        )
        if machine.state == states.READY:
            return machine
        if time.monotonic() < self._retry_at:
            return None
        try:
            self._activity = self._activity or "Looking for a machine."
            return self._provider.obtain(self._machines.save(machine))
        except NoAnswerError as error:
            self._activity = str(error)
            self._retry_at = time.monotonic() + (
                error.wait if isinstance(error, NoMachineError) else 5
            )
        except RefusedError as error:
            if not place:
                raise _OverError(Cause.REFUSED, str(error)) from None
            self._activity, self._retry_at = str(error), time.monotonic() + 60
        return None

    def _serve(self, machine: Machine, use: MachineUse) -> None:
        """Run the job on this machine, reconnecting as needed, until the job has left it."""
        refusals, failures, began = Streak(3 * _REFUSING), Streak(600), time.monotonic()
        while self.target.folder.exists():
            machine = self._machines.save(machine)
            try:
                use.run(machine)
            except DiskLostError:
                return self._part(machine, use, lost=True)
            except UnfetchedResultsError as error:
                self._release.keep(machine, "has results that could not be fetched")
                raise _OverError(Cause.REFUSED, str(error)) from None
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self.target.folder))
                time.sleep(3)
            except (NoAnswerError, RefusedError) as error:
                machine = self._machines.save(machine)
                is_final = isinstance(error, RefusedError) and self._provider.answers(machine)
                if is_final and (not machine.worker or refusals.add() > _REFUSING):
                    self._give_up_on(machine, use)
                    raise _OverError(Cause.REFUSED, str(error)) from None
                if machine.contacted and not machine.worker:
                    self._end_a_hopeless_set_up(machine, error, failures, began)
                self._silence = (
                    str(error) if machine.contacted else f"Waiting for {machine.name} to start."
                )
                self._last_error = str(error)
                self._needs_login = isinstance(error, LoginNeededError) and not self._provider.rents
                if self._has_gone(machine, use):
                    return None
                time.sleep(0.5 if time.monotonic() - self._progress.heard < 60 else 5)
            else:
                self._in_touch = time.time()
                use.leave(finished=self._checkpoints.path(FINAL).exists())
                self._machines.save(machine, doomed=use.why == DOOMED)
                return self._part(machine, use, lost=False)

    def _end_a_hopeless_set_up(
        self, machine: Machine, error: PreemptError, failures: Streak, began: float
    ) -> None:
        limit = self.target.job.spec.max_unused
        if self._provider.rents and time.monotonic() - began > limit:
            what = f"was not set up within `max-unused`, {format_duration(limit)}"
        elif self._provider.answers(machine) and failures.add() > self._patience:
            what = "could not be set up"
        else:
            return
        raise _OverError(Cause.REFUSED, f"{machine.name} {what}: {error}")

    def _give_up_on(self, machine: Machine, use: MachineUse) -> None:
        nothing_ran = use.following and not self._layout.attempt_numbers()
        if machine.worker and not nothing_ran:
            use.close()
            self._release.keep(machine, "cannot run the job, and may have a newer checkpoint")

    def _has_gone(self, machine: Machine, use: MachineUse) -> bool:
        """Decide about a machine that does not answer, and return whether the job has left it."""
        observed = MachineObservation.UNKNOWN
        with contextlib.suppress(NoAnswerError, RefusedError):
            observed, machine = self._provider.look(machine)
        silent, top = time.monotonic() - self._progress.heard, self.target.job.spec.max_price
        if top and not machine.worker and machine.price > 1.05 * top:
            raise _OverError(
                Cause.REFUSED,
                f"The pod costs ${machine.price:g} an hour, above `max-price`. It is given back.",
            )
        if observed is MachineObservation.GONE or (not machine.worker and self._stop is not None):
            self._part(machine, use, lost=True)
        elif observed is MachineObservation.STOPPED:
            return self._when_stopped(machine, use)
        elif self._stop is not None and silent > 2 * SILENT:
            use.close()
            with contextlib.suppress(NoAnswerError, RefusedError):
                use.catch_up(machine)
            self._release.keep(machine, "did not answer when the job was cancelled")
        elif not self._is_lost(machine, use, observed, silent):
            return False
        elif self._may_have_the_only_copy(machine):
            use.close()
            self._machines.save(machine, is_unread=True)
            self._release.keep(machine, "does not answer, and may have a newer checkpoint")
        else:
            self._part(machine, use, lost=True)
        return True

    def _may_have_the_only_copy(self, machine: Machine) -> bool:
        """Whether a silent machine may only be off, with work that nobody has seen."""
        is_done = self._checkpoints.path(FINAL).exists()
        return not is_done and (machine.only_deliver or self._may_be_off(machine))

    def _may_be_off(self, machine: Machine) -> bool:
        """Whether this end has been away for so long that a machine may have powered itself off."""
        away = time.time() - (self._in_touch or 0)
        return self._provider.may_be_off(machine) and away > self.target.job.spec.linger / 2

    def _tries_to_wake(self, machine: Machine) -> bool:
        """Start a machine that is off, unless that was tried just now. Returns whether it starts."""
        if time.monotonic() < self._wake_at:
            return False
        self._wake_at, self._cannot_wake = time.monotonic() + 30, True
        if self._wakes >= _MOST_WAKES:
            self._activity = f"It has been started {_MOST_WAKES} times."
            return False
        try:
            self._provider.wake(machine)
        except (NoAnswerError, RefusedError) as error:
            self._activity = str(error)
            return False
        self._progress.heard, self._cannot_wake = time.monotonic(), False
        self._wakes, self._woken_at = self._wakes + 1, time.time()
        return True

    def _is_lost(
        self, machine: Machine, use: MachineUse, observed: MachineObservation, silent: float
    ) -> bool:
        """Whether to go on without a machine that has been silent for this many seconds."""
        if not machine.contacted:
            return silent >= self._patience
        patience = _SILENT_YET_RUNNING if observed is MachineObservation.RUNNING else SILENT
        is_waking = self._wakes and self._woken_at > (self._in_touch or 0)
        if silent <= (self._patience if is_waking else patience) or self._needs_login:
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            if self._is_delivered(machine, use):
                return True
        if self._may_be_off(machine) and not is_waking and self._tries_to_wake(machine):
            return False
        # If this end is the one that is cut off, no other machine answers either.
        return self._a_spare_answers(machine) and not self._provider.answers(machine)

    def _a_spare_answers(self, machine: Machine) -> bool:
        """Get the machine that would replace this one. One that never answers is given back."""
        if not (spare := self._try_to_obtain(1)):
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            spare = self._provider.look(spare)[1]
        if self._provider.answers(spare):
            return True
        since = self._spare_since.setdefault(spare.number, time.monotonic())
        if self._provider.rents and time.monotonic() - since > self._patience:
            self._release.release(spare)
            self._useless += 3
            if self._useless >= _MOST_USELESS:
                if machine.worker:
                    self._release.keep(machine, "does not answer, and may still run the job")
                raise _OverError(
                    Cause.REFUSED,
                    f"Neither {machine.name} nor any machine that was rented to replace it answers. "
                    "Check that this network allows SSH to them, then resume the job.",
                )
        return False

    def _is_delivered(self, machine: Machine, use: MachineUse) -> bool:
        """Whether the job's results are safe, so that it needs no other machine."""
        if (
            machine.worker
            and time.monotonic() >= self._retry_at
            and len(self._machines.in_use()) == 1
        ):
            use.catch_up(machine)
        return self._checkpoints.path(FINAL).exists()

    def _when_stopped(self, machine: Machine, use: MachineUse) -> bool:
        """Deal with a stopped machine, and return whether the job goes on without it.

        It was evicted, or its watchdog has stopped it. Its volume may have the newest checkpoint.
        """
        spec, lately = self.target.job.spec, self._lately()
        machine = self._machines.save(machine, until=machine.until or self._last_alive(machine))
        with contextlib.suppress(NoAnswerError, RefusedError):
            use.catch_up(machine)
        if not machine.worker or spec.volume or self._checkpoints.path(FINAL).exists():
            self._part(machine, use, lost=True)
            return True
        is_due = time.monotonic() >= self._wake_at
        if is_due and not self._tries_to_wake(self._machines.save(machine, only_deliver=True)):
            why = self._activity
            self._activity = (
                f"{machine.name} is stopped, and has the only copy of the job's newest work. "
                f"{self._provider.keep(machine)} It cannot be started: {why} That is tried "
                "again. To go on from the last safe checkpoint instead, cancel and resume the job."
            )
            if self._wakes >= _MOST_WAKES:
                self._release.keep(machine, "is stopped, and has work that could not be fetched")
                raise _OverError(Cause.REFUSED, f"{machine.name} keeps stopping. {why}")
        # Where little is at stake, a new pod is quicker.
        if not (self._cannot_wake and (lately or spec.storage or self._stop is not None)):
            return False
        use.close()
        self._machines.save(machine, is_unread=True)
        self._release.keep(machine, "is stopped, and may have a newer checkpoint than the safe one")
        return True

    def _lately(self) -> bool:
        return self._in_touch is not None and time.time() - self._in_touch < _LATELY

    def _last_alive(self, machine: Machine) -> float:
        """An estimate of when its bill stopped."""
        if self._lately():
            return time.time()
        seen = [a.last_seen or 0.0 for a in read_attempts(self._layout)]
        return min(time.time(), max([machine.since, *seen]) + self.target.job.spec.linger)

    def _part(self, machine: Machine, use: MachineUse, lost: bool) -> None:
        """Give a machine back. Nothing that can fail comes before that."""
        use.close()
        machine = self._machines.save(machine, is_unread=lost and bool(machine.worker))
        self._release.release(
            machine, machine.until or (self._last_alive(machine) if lost else time.time())
        )
        with contextlib.suppress(NoAnswerError, RefusedError):  # `_go_on` insists on it.
            if machine.is_unread:
                use.catch_up(machine)
                self._machines.save(machine, is_unread=False)

    def tidy(self) -> None:
        """Give back a spare that was not needed, and kept machines that the job has overtaken."""
        use = self._use
        if (
            use
            and use.following
            and time.monotonic() - self._progress.heard < 2
            and time.monotonic() > self._retry_at
        ):
            self._activity = self._silence = ""
            self._needs_login = False
            for machine in [*self._machines.in_use()[1:], *self._release.overtaken()]:
                self._retry_at = time.monotonic() + 60
                self._release.release(machine)
