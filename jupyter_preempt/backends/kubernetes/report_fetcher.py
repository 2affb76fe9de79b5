"""Downloads, from the claim or the bucket, the reports of pods that ended with nobody listening."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from ...formats.attempt_report import AttemptReport
from ...formats.pieces import DamagedError
from ...formats.run_layout import RunLayout
from ...sync import jobs as sync
from ...sync.checkpoint_download import note_stored
from ...sync.progress import TransferProgress
from ...sync.transfer_client import TransferClient
from ...transport.kubernetes.helper_pod import HelperPod
from ..base import Target
from .cluster import JobObservation


class ReportFetcher:
    """Knows whether the job's folder here lacks reports of earlier pods, and fetches them."""

    def __init__(self, target: Target, progress: TransferProgress, behind: bool) -> None:
        self.behind = behind  # A pod may have reported something that is not here.
        self._target = target
        site = target.job.worker.site
        self._link = (
            TransferClient(target.client.link(site).transport, site, progress) if site else None
        )
        transport = self._link and self._link.transport
        self._visit = transport if isinstance(transport, HelperPod) else None
        self._started: set[str] = set()

    def note(self, observed: JobObservation) -> None:
        started = {pod.name for pod in observed.pods if pod.running or pod.ended}
        self.behind |= bool(started - self._started)
        self._started |= started

    def has_seen_an_attempt(self) -> bool:
        layout, tag = RunLayout(self._target.folder), self._target.launch.tag
        return any(
            AttemptReport(n).update(layout).launch == tag for n in layout.attempt_numbers()[-1:]
        )

    def link(self, give_up: Callable[[], object]) -> TransferClient | None:
        if self._visit:
            self._visit.give_up_when(give_up)
        return self._link

    def helper_name(self, ended: bool = False) -> str:
        return "" if not self._visit else self._visit.last_job if ended else self._visit.job

    def leave(self) -> None:
        if self._visit:
            self._visit.leave()

    def before_a_pod(self) -> None:
        """Fetch the earlier reports that a new pod will not be able to send.

        A pod has all that is on its claim, but of a bucket only what it needs.
        """
        if self._target.job.worker.storage and self.behind:
            self.catch_up(0)

    def catch_up(self, patience: float, give_up: Callable[[], object] = bool) -> None:
        target, deadline = self._target, time.monotonic() + patience
        if link := self.link(lambda: time.monotonic() > deadline or give_up()):
            try:
                sync.fetch_reports(link, [target.folder])
            finally:
                self.leave()
        elif url := target.job.worker.storage:
            here = target.client.storage()
            if newest := here.ask("catch_up", url, folder=str(target.folder), number=None):
                with contextlib.suppress(DamagedError):
                    note_stored(target.folder, target.job.spec.keep, *newest)
        self.behind = False
