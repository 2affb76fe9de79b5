"""Enters a launch's machines, and SkyPilot's controller, in the job's `machines.json`."""

from __future__ import annotations

import time
from collections.abc import Mapping

from ...formats.bucket_mail import MachineReport, price_at
from ...model.machines import RELEASED, Machine, Machines
from ..base import Target
from .launch_file import LaunchFile


def _enter(machines: Machines, name: str, **fields: object) -> None:
    """All are entered as released, since it is SkyPilot that holds them and gives them back."""
    number = max((machine.number for machine in machines.all), default=0) + 1
    known = next((machine for machine in machines.all if machine.name == name), None)
    machines.save(known or Machine(name=name, number=number, state=RELEASED), **fields)


def _controller(target: Target) -> str:
    return f"{target.launch.tag}-controller"


def open_account(target: Target) -> None:
    """What the job receives from here on is a stranger's, whatever its machines report."""
    job, now = target.job, time.time()
    fields = {"worker": job.worker, "is_trusted": job.spec.trust, "since": now, "until": now}
    _enter(Machines(target.folder), _controller(target), **fields)


def update(
    target: Target, launch: LaunchFile, reports: Mapping[str, MachineReport], is_waiting: bool
) -> None:
    """The prices are those of the launch. Of a machine's word, only its place and times count."""
    machines, now, began = Machines(target.folder), time.time(), launch.asked or time.time()
    until = began
    for name, report in reports.items():
        since = min(max(report.since, began), now)
        until = min(max(report.until, since), now)
        _enter(
            machines,
            name,
            address=report.place,
            price=price_at(launch.prices, report.place),
            on_demand=launch.on_demand.get(report.place),
            since=since,
            until=until,
        )
    if launch.controller_price:
        entered = [m.until or 0 for m in machines.all if m.name == _controller(target)]
        until = max(now if is_waiting else until, *entered, began)
        _enter(machines, _controller(target), price=launch.controller_price, until=until)
