"""Rents machines from any cloud, through the commands of an `ssh` profile."""

from __future__ import annotations

import re
import shlex
import time

from ..formats.agent_requests import WatchdogSettings
from ..model.machines import Machine
from ..model.spec import Spec
from ..model.units import format_duration
from ..transport import NoAnswerError, RefusedError
from ..transport.base import Done
from .pods import boot_timer
from .pods.provider import NoMachineError, Provider

_ADDRESS = re.compile(r"(?:ssh://)?(?:[\w.][\w.-]*@)?(?:\w[\w.-]*|\[[\da-fA-F:]+\])(?::\d+)?")
_SYSTEMCTL = '$([ "$(id -u)" = 0 ] || echo sudo -n) systemctl'


def notes_on_the_bill(spec: Spec) -> list[str]:
    """Say how the machines' bills end. Raises if that could only be at the cost of results."""
    if not spec.watchdog:
        return [
            "The profile has `watchdog = false`, so a machine bills until this one releases it."
        ]
    if not (spec.storage or spec.wake):
        raise RefusedError(
            "A machine from `provision` powers itself off when its job ends while this one sleeps, "
            "and its results must outlive that. Give the profile `storage`, or a `wake` command "
            "that starts the machine again. With `watchdog = false` it bills until this one is awake. "
            "An existing job takes a changed profile with `resume --on`."
        )
    note = (
        f"A machine that is unused for {format_duration(spec.linger)} powers itself off. Its disk "
        "and address may still bill, and on Azure all of it, until this machine releases it."
    )
    if not spec.wake:
        note += " It stays on while it has results that the bucket lacks."
    if "PREEMPT_BOOT_SCRIPT" not in str(spec.provision):
        note += " Until the first login that needs `provision` to pass on $PREEMPT_BOOT_SCRIPT."
    return [note]


class ProvisionedHosts(Provider):
    """Rents, wakes and returns machines through the profile's commands."""

    def _run(self, script: str, machine: Machine, **more: str) -> Done:
        variables = {"PREEMPT_MACHINE": machine.name, "PREEMPT_HOST": machine.address or "", **more}
        start = "".join(
            f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()
        )
        start += f"cd {shlex.quote(self.job.folder)} 2>/dev/null\nset -e\n"
        return self.client.connect(None).run(start + script, silence=1800)

    @property
    def _power_off(self) -> str:
        return self.spec.power_off or f"{_SYSTEMCTL} poweroff"

    def _marker(self, machine: Machine) -> str:
        # A cloud may run the boot script at each boot. /var/tmp outlasts one, and so keeps the timer
        # from a machine that may have results and could not be started again.
        return f"{'' if self.spec.wake else '/var'}/tmp/{machine.name}.watched"

    def _write_boot_script(self, machine: Machine) -> str:
        path = self.folder / "launches" / f"{machine.name}.boot.sh"
        timer = boot_timer.script(self.spec, self._marker(machine), self._power_off)
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{timer if self.spec.watchdog else ''}\n")
        return str(path)

    def obtain(self, machine: Machine) -> Machine:
        if machine.unanswered:  # An earlier run of the command may have made one.
            self._run(str(self.spec.release), machine)
        machine = self.machines.save(machine, unanswered=time.time())
        boot_script = self._write_boot_script(machine)
        done = self._run(str(self.spec.provision), machine, PREEMPT_BOOT_SCRIPT=boot_script)
        if done.status in (126, 127):
            raise RefusedError(f"The profile's `provision` command cannot be run: {_said(done)}.")
        if done.status:
            raise NoMachineError(
                f"The `provision` command failed, and is tried again: {_said(done)}.", 15
            )
        if not _ADDRESS.fullmatch(address := _last_line(done)):
            raise RefusedError(
                f"The `provision` command must print [USER@]HOST[:PORT] last, and printed "
                f"`{address[:100]}`."
            )
        return self.ready_at(machine, address)

    def release(self, machine: Machine) -> None:
        if not self.spec.release:  # The job's record is damaged.
            raise RefusedError("The profile's `release` command is not known.")
        done = self._run(str(self.spec.release), machine)
        if done.status and machine.address:
            raise NoAnswerError(f"The `release` command failed: {done.err[-300:] or done.status}.")

    def may_be_off(self, machine: Machine) -> bool:
        return bool(machine.worker and machine.is_watched and self.spec.wake)

    def wake(self, machine: Machine) -> None:
        done = self._run(str(self.spec.wake), machine)
        if done.status:
            raise NoMachineError(f"The `wake` command failed: {_said(done)}.", 30)
        if _ADDRESS.fullmatch(address := _last_line(done)):
            self.machines.save(machine, address=address)

    def watchdog(self, machine: Machine) -> WatchdogSettings | None:
        if not self.spec.watchdog or (machine.worker and not machine.is_watched):
            return None
        own = self.spec.power_off
        return {
            **self.deadlines(machine),
            "marker": self._marker(machine),
            "power_off": self._power_off,
            # A command of the user's cannot be tried without its effect.
            "power_off_trial": "true" if own else f"{_SYSTEMCTL} show --property=Version",
            "keeps_its_disk": bool(self.spec.wake),
        }


def _said(done: Done) -> str:
    return (done.err.splitlines() or ["it printed nothing"])[-1]


def _last_line(done: Done) -> str:
    return (done.out.strip().splitlines() or [""])[-1].strip()
