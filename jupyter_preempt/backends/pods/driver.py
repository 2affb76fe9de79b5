"""Drives one launch from machine to machine. Its state is stored in `machines.json`."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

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
from ...runner.pod.folder import CANCELLED, DOOMED, MAX_COST, UNSTARTABLE
from ...sync.checkpoint_download import local_trouble
from ...sync.progress import TransferProgress
from ...transport import LoginNeededError, NoAnswerError, RefusedError
from ..base import Target
from .follower import UnfetchedResultsError
from .machine_use import DiskLostError, MachineUse
from .provider import MachineObservation, NoMachineError, Provider
from .release import MachineRelease

log = logging.getLogger(__name__)
SILENT = 12.0  # Seconds after which a machine counts as lost, once there is another that answers.
_SILENT_YET_RUNNING = 300.0  # The same, while its provider says that it runs.
_REFUSING = 30.0  # How long a prepared machine may answer and yet be unable to run the job.
_BOOT = 900.0
_LATELY = 120.0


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
        self._retry_at = self._wake_at = 0.0
        self._cannot_wake = False
        self._useless = 0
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
                log.error(
                    "%s: %s",
                    self.target.job.id,
                    error,
                    exc_info=not isinstance(error, PreemptError),
                )
                self._activity = str(error)
                time.sleep(5)

    def _go_on(self) -> None:
        """Get a machine and run the job on it, until the job ends or the machine is lost."""
        first = next(iter(self._machines.in_use()), None)
        if not (first and first.worker):
            self._end_if_over()
        machine = first if first and first.state == states.READY else self._wait_for_machine()
        use = self._use = MachineUse(self.target, self._provider, self._progress, self._tell)
        self._retry_at = 0.0
        use.stop, self._activity, self._wake_at = self._stop, "", 0.0
        self._progress.heard = time.monotonic()
        try:
            self._serve(machine, use)
        finally:
            use.close()
            self._use, self._silence = None, ""
        machine = self._machines.save(machine)
        self._useless = 0 if machine.worker else self._useless + (1 if machine.contacted else 3)
        if self._useless >= 9 and self._stop is None:  # Each of them costs money.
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
        refusals: list[float] = []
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
                now = time.monotonic()
                if isinstance(error, RefusedError) and self._provider.answers(machine):
                    refusals = [at for at in refusals if now - at < 3 * _REFUSING] + [now]
                    if not machine.worker or now - refusals[0] > _REFUSING:
                        self._give_up_on(machine, use)
                        raise _OverError(Cause.REFUSED, str(error)) from None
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
        elif self._is_lost(machine, use, observed, silent):
            self._part(machine, use, lost=True)
        else:
            return False
        return True

    def _is_lost(
        self, machine: Machine, use: MachineUse, observed: MachineObservation, silent: float
    ) -> bool:
        """Whether to go on without a machine that has been silent for this many seconds."""
        if not machine.contacted:
            return silent >= _BOOT
        patience = _SILENT_YET_RUNNING if observed is MachineObservation.RUNNING else SILENT
        if silent <= patience or self._needs_login:
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            if self._is_delivered(machine, use):
                return True
        # If this end is the one that is cut off, no other machine answers either.
        if not (spare := self._try_to_obtain(1)):
            return False
        with contextlib.suppress(NoAnswerError, RefusedError):
            spare = self._provider.look(spare)[1]
        return self._provider.answers(spare) and not self._provider.answers(machine)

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
        use.catch_up(machine)
        if not machine.worker or spec.volume or self._checkpoints.path(FINAL).exists():
            self._part(machine, use, lost=True)
            return True
        if time.monotonic() >= self._wake_at:
            self._wake_at = time.monotonic() + 30
            try:
                self._provider.wake(self._machines.save(machine, only_deliver=True))
                self._progress.heard, self._cannot_wake = time.monotonic(), False
            except (NoAnswerError, RefusedError) as error:
                self._cannot_wake = True
                self._activity = (
                    f"{machine.name} is stopped, and has the only copy of the job's newest work. "
                    f"{self._provider.keep(machine)} It cannot be started: {error} That is tried "
                    "again. To go on from the last safe checkpoint instead, cancel and resume the job."
                )
        # Where little is at stake, a new pod is quicker.
        if not (self._cannot_wake and (lately or spec.storage or self._stop is not None)):
            return False
        use.close()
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
        """Fetch what a lost machine has left in the bucket, and give the machine back."""
        use.close()
        if lost and machine.worker:
            use.catch_up(machine)
        machine = self._machines.save(machine)
        self._release.release(
            machine, machine.until or (self._last_alive(machine) if lost else time.time())
        )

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
