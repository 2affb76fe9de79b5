"""The client's side of a job's bucket, which is its only way to the job's machines."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time

from pydantic import TypeAdapter

from ...formats import bucket_mail as mail
from ...formats.bucket_mail import Drill, MachineReport, Orders
from ...formats.errors import PreemptError
from ...formats.pieces import DamagedError
from ...sync.checkpoint_download import note_stored
from ..base import Target

SILENCE = 45.0  # After this long with no report, a machine may be gone.


class BucketLink:
    """Sends a launch its orders, and keeps the latest report of each of its machines."""

    def __init__(self, target: Target) -> None:
        assert target.job.worker.storage
        self._target, self._url = target, target.job.worker.storage
        self._storage = target.client.storage()
        self._heard = -math.inf
        self.reports: dict[str, MachineReport] = {}  # By the machine's name, oldest first.

    @property
    def newest(self) -> MachineReport | None:
        return next(reversed(self.reports.values()), None)

    @property
    def is_alive(self) -> bool:
        """Whether the newest machine is still at work."""
        newest = self.newest
        return bool(newest and not newest.over and time.time() - self._heard < SILENCE)

    def order(self, stop: bool | None) -> None:
        """Say that this launch is the one to run, or that it is to stop."""
        self._put(mail.ORDERS, Orders(self._target.launch.tag, stop))

    def drill(self, notice: bool) -> None:
        drilled = [drill.attempt for drill in self._target.job.drills]
        self._put(mail.DRILL, Drill(drilled[-1], notice, drilled))

    def _put(self, name: str, message: object) -> None:
        self._storage.ask("put_text", self._url, name=name, text=mail.as_text(message))

    def listen(self, download: bool = True) -> None:
        """Read the machines' reports. With `download`, the job's folder is then as new as they are."""
        target = self._target
        known = [f"{name}.json" for name in list(self.reports)[:-2]]  # Those write no more.
        texts, newest = self._storage.ask(
            "overview",
            self._url,
            prefix=mail.reports_of(target.launch.tag),
            but=known,
            folder=str(target.folder) if download else None,
        )
        if newest:
            with contextlib.suppress(DamagedError):
                note_stored(target.folder, target.job.spec.keep, *newest)
        before, reports = self.newest, dict(self.reports)
        for name, text in texts.items():
            with contextlib.suppress(ValueError, PreemptError):  # A machine may write anything.
                reports[name.removesuffix(".json")] = _parse(text)
        self.reports = dict(sorted(reports.items()))
        if (report := self.newest) and report != before:
            # Only a first look has to go by the machine's clock.
            self._heard = time.time() if before else min(time.time(), report.until)


def _parse(text: str) -> MachineReport:
    report = TypeAdapter(MachineReport).validate_python(mail.fields_of(MachineReport, text))
    if not all(map(math.isfinite, (report.since, report.until, report.rate or 0))):
        raise ValueError("it has a number that is none")
    texts = {name: getattr(report, name)[:300] for name in ("place", "doing", "trouble")}
    return dataclasses.replace(report, **texts)
