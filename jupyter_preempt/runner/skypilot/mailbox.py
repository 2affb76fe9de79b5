"""Carries out the client's orders from the bucket, and reports this machine's state there.

It is a program of its own, because only the storage's interpreter can reach the bucket.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from pathlib import Path

from ...formats import bucket_mail as mail
from ...formats.atomic_files import replacing
from ...formats.bucket_mail import Drill, MachineReport, Orders, Terms
from ...formats.event_log import read_events
from ...formats.json_files import read_json
from ...formats.launch_events import Preparing, Ready, SpotNotice, UploadFailed, Uploading
from ...formats.run_settings import RunSettings
from ..pod.bucket import Bucket, small_files
from ..pod.folder import CANCELLED, REPLACED, PodFolder, Role
from .cell_relay import CellRelay
from .machine import MachineFiles, stop

_ORDERS_EVERY = 1.0
_REPORT_EVERY = 10.0


class Mailbox:
    """Reads the orders and writes the report, until the machine leaves."""

    def __init__(self, pod: PodFolder, tag: str, terms: Terms, report: MachineReport) -> None:
        self._pod, self._files, self._tag, self._terms = pod, MachineFiles(pod), tag, terms
        plan = pod.plan()
        os.environ.update(read_json(Path(plan.secrets))["storage"])
        self._bucket = Bucket(str(plan.storage))
        self._name = f"{plan.machine}.json"
        self._report, self._sent = report, report
        self._journal_at = 0
        self._spent: float | None = None  # By the launch's earlier machines.
        self._orders: Orders | None = None
        self._drill: Drill | None = None
        self._cells = CellRelay(pod, self._bucket)

    def run(self, parent: int) -> None:
        while os.getppid() == parent and not self._sent.over:
            for step in (self._obey, self._send_report, self._relay_cells):
                try:
                    step()
                except Exception as error:  # Each kind of storage has errors of its own.
                    print(f"The bucket: {type(error).__name__}: {error}", file=sys.stderr)
                    time.sleep(5)
            due = time.monotonic() + _ORDERS_EVERY
            while time.monotonic() < due and not self._files.over.exists():
                time.sleep(0.05)

    def _obey(self) -> None:
        orders = Orders(**mail.fields_of(Orders, self._bucket.get(mail.ORDERS).decode()))
        if orders.launch != self._tag:
            stop(self._pod, REPLACED, at_once=True)
        elif orders.stop is not None and orders != self._orders:
            stop(self._pod, CANCELLED, at_once=orders.stop)
        self._orders = orders
        # To a key that may not list the whole bucket, S3 may show a missing file as forbidden.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            drill = Drill(**mail.fields_of(Drill, self._bucket.get(mail.DRILL).decode()))
            if drill != self._drill and self._report.first_attempt:
                self._evict(drill)
                self._drill = drill

    def _relay_cells(self) -> None:
        if self._report.first_attempt:
            self._cells.look(self._report.first_attempt)

    def _evict(self, drill: Drill) -> None:
        layout = self._pod.layout
        settings = RunSettings.read(layout.settings)
        dataclasses.replace(settings, drilled=drill.drilled).write(layout.settings)
        is_ours = drill.attempt >= (self._report.first_attempt or 0)
        if is_ours and not layout.superseded(drill.attempt):
            self._pod.signal(Role.ATTEMPT, signal.SIGTERM if drill.notice else signal.SIGKILL)

    def _send_report(self) -> None:
        folder, over = mail.reports_of(self._tag), self._files.over
        if self._spent is None:
            earlier = small_files(self._bucket, folder, but=[self._name]).values()
            reports = [MachineReport(**mail.fields_of(MachineReport, text)) for text in earlier]
            self._spent = sum(
                mail.price_at(self._terms.prices, r.place) * (r.until - r.since) / 3600
                for r in reports
            )
        self._read_journal()
        why = over.read_text() if over.exists() else None
        report = dataclasses.replace(self._report, until=self._sent.until, over=why)
        is_due = time.time() - report.until > _REPORT_EVERY or not self._files.contact.exists()
        if report != self._sent or is_due:
            report = dataclasses.replace(report, until=time.time())
            self._bucket.put(f"{folder}/{self._name}", mail.as_text(report).encode())
            self._sent = report
            with replacing(self._files.contact) as file:
                file.write(str(self._spent).encode())

    def _read_journal(self) -> None:
        journal = self._pod.log.with_suffix(".jsonl")
        events, self._journal_at = read_events(journal, self._journal_at)
        report, replace = self._report, dataclasses.replace
        for _, event in events:
            if isinstance(event, Preparing):
                report = replace(report, doing=event.text)
            elif isinstance(event, Ready):
                report = replace(report, doing="", first_attempt=event.first_attempt)
            elif isinstance(event, Uploading):
                trouble = "" if event.done else report.trouble
                report = replace(report, unsent=event.bytes or 0, rate=event.rate, trouble=trouble)
            elif isinstance(event, UploadFailed):
                report = replace(report, trouble=event.text)
            elif isinstance(event, SpotNotice):
                report = replace(report, had_notice=True)
        self._report = report


if __name__ == "__main__":
    folder, tag, terms, first, parent = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The last report comes after a notice.
    Mailbox(
        PodFolder(Path(folder)),
        tag,
        Terms(**read_json(Path(terms))),
        MachineReport(**mail.fields_of(MachineReport, first)),
    ).run(int(parent))
