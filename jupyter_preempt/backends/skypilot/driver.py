"""Drives one launch: hands it to SkyPilot, and then follows it through its bucket."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time

from ...formats.attempt_report import read_attempts
from ...formats.bucket_mail import Terms
from ...formats.errors import PreemptError
from ...formats.run_layout import RunLayout
from ...model import costs
from ...model.machines import Machines
from ...model.observations import Cause, Ended, Observation, Pending, Unreachable
from ...model.rules import CANCEL_GRACE
from ...model.spec import NOTICE_SECONDS
from ...runner.pod.folder import DOOMED
from ...sync.bucket_access import BucketAccess
from ...sync.checkpoint_download import local_trouble
from ...sync.progress import TransferProgress
from ...transport import NoAnswerError, RefusedError
from .. import unattended
from ..base import Target
from . import bills, credentials, shopping, task, verdicts
from .bucket_link import BucketLink
from .launch_file import LaunchFile
from .sdk import ManagedJob, Outcome, SkyPilot, plain

log = logging.getLogger(__name__)
_LONGEST_PAUSE = 20.0  # Between two looks at the bucket.
_ASK_ANYWAY = 300.0  # Between two questions to SkyPilot about a machine that reports.
_TO_LEAVE = 90.0  # For SkyPilot to see that a machine has finished.
_TO_DELIVER = 900.0  # For a machine that is told to stop, while it reports.
_CONTROLLER_STARTS = 5
_LONGEST_MARGIN = 900.0  # Before a key expires.


def terms_for(
    target: Target, choice: shopping.Choice, access: BucketAccess, controller_price: float
) -> Terms:
    """The prices and limits of a launch that begins now."""
    job, spec, now = target.job, target.job.spec, time.time()
    attempts = read_attempts(RunLayout(target.folder))
    cost = costs.cost_of(job, attempts, Machines(target.folder).all, now)
    ends = access.expires
    return Terms(
        max_unused=spec.max_unused,
        prices={place: spec.nodes * price for place, price in choice.prices.items()},
        on_demand={place: spec.nodes * price for place, price in choice.on_demand.items()},
        max_cost=spec.max_cost,
        spent=cost.spent if cost else 0.0,
        began=now,
        controller_price=controller_price,
        leave_at=ends and ends - min(_LONGEST_MARGIN, (ends - access.issued) / 4),
        expires=ends,
        notices=dict(NOTICE_SECONDS) if spec.spot else {},
        notice_url=spec.notice_url,
        allowed_keys=credentials.allowed_whole(spec),
        aws_profile=credentials.roles_for(spec, choice.clouds).aws,
    )


class SkyPilotDriver:
    """A thread that follows a launch. The launch itself needs nothing more of it once it is out."""

    def __init__(self, target: Target, is_new: bool) -> None:
        self.target = target
        self._name = task.name_of(target.launch.tag)
        self._sky = SkyPilot(target.client, target.job.folder)
        self._link = BucketLink(target)
        self._progress = TransferProgress(target.folder)
        self._stop: bool | None = False if target.job.ending else None
        self._ordered: bool | None = None
        self._managed: ManagedJob | None = None
        self._has_cancelled = False
        self._controller_starts = 0
        self._trouble = ""
        self._asked = -math.inf
        self._changed = self._stop_at = time.monotonic()
        self._over_since: float | None = None
        self._woken = threading.Event()
        self.informed = threading.Event()  # Its first look is over.
        self.seen: Observation = (
            Pending(self._name) if is_new else Unreachable("No answer from SkyPilot yet.")
        )
        threading.Thread(target=self._run, name=target.job.id, daemon=True).start()

    def update(self, target: Target) -> None:
        """Take the job's latest record. A cancel in it counts, even if nothing can be written."""
        before, self.target = self.target, target
        if target.job.ending and self._stop is None:
            self.cancel(force=False)
        elif target.job.drills != before.job.drills:
            self.hurry()

    def cancel(self, force: bool) -> None:
        self._stop_at = time.monotonic() if self._stop is None else self._stop_at
        self._stop = force
        self.hurry()

    def hurry(self) -> None:
        """Look often for a while, since something is about to happen."""
        self._changed = time.monotonic()
        self._woken.set()

    def _show(self, seen: Observation) -> None:
        before, self.seen = self.seen, seen
        self.informed.set()
        if seen != before:
            self._changed = time.monotonic()
            with contextlib.suppress(OSError):  # The supervisor looks at once.
                os.utime(self.target.client.folder / "active")

    def _run(self) -> None:
        while not isinstance(self.seen, Ended) and self.target.folder.exists():
            try:
                self._show(self._step())
            except PreemptError as error:
                self._trouble = str(error)
                self._show(Unreachable(self._trouble))
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self.target.folder))
            except Exception:  # The job is running, and must not be left alone for this.
                log.exception("%s", self.target.job.id)
            self._woken.wait(min(_LONGEST_PAUSE, 0.5 + (time.monotonic() - self._changed) / 10))
            self._woken.clear()

    def _step(self) -> Observation:
        target = self.target
        launch = LaunchFile.read(target.folder, target.launch.tag)
        if launch.asked is None:
            try:
                return self._hand_over() or self._step()
            except RefusedError as error:
                if LaunchFile.read(target.folder, target.launch.tag).asked:
                    self._link.order(stop=True)
                return Ended(Cause.REFUSED, str(error))
        if launch.request and launch.number is None and self._stop is None:
            if (outcome := self._sky.outcome(launch.request)) is None:
                return Pending(self._name, "Waiting for SkyPilot to take the job.")
            if outcome.failure:
                self._abandon(launch)
                return Ended(Cause.REFUSED, f"SkyPilot refuses the job: {plain(outcome.failure)}")
            launch = launch.saved(target.folder, target.launch.tag, number=outcome.number or 0)
            self._managed = ManagedJob(outcome.number, "PENDING") if outcome.number else None
        return self._follow(launch)

    def _hand_over(self) -> Ended | None:
        """Returns an end if the job is cancelled before it is out."""
        target, job, tag = self.target, self.target.job, self.target.launch.tag
        self._show(Pending(self._name, f"Sending the job to {job.worker.storage}."))
        if self._stop is not None:
            return Ended(Cause.UNKNOWN)
        unattended.send_to_bucket(target, task.root_of(job))
        self._link.order(stop=None)
        choice = shopping.choose(self._sky, job.spec)
        if self._stop is not None:
            return Ended(Cause.UNKNOWN)
        choices = choice.resources
        self._show(Pending(self._name, "Starting SkyPilot's controller."))
        if not (controller := self._start_the_controller(task.for_the_controller(tag, choices))):
            return Ended(Cause.UNKNOWN)
        sharing = min(job.sweep.size, job.spec.max_parallel) if job.sweep else 1
        access = target.client.bucket_access(job.spec, job.worker.storage, job.worker.sweep_storage)
        terms = terms_for(target, choice, access, controller.controller_price / sharing)
        bills.open_account(target)
        launch = LaunchFile(
            prices=terms.prices,
            on_demand=terms.on_demand,
            controller_price=terms.controller_price,
            leave_at=terms.leave_at,
        ).saved(target.folder, tag, asked=terms.began)
        wanted = task.for_the_job(target, choices, terms, access.variables)
        request = self._sky.launch(wanted, credentials.roles_for(job.spec, choice.clouds))
        launch.saved(target.folder, tag, request=request)
        return None

    def _start_the_controller(self, empty: dict[str, object]) -> Outcome | None:
        """None if the job is cancelled meanwhile."""
        if self._controller_starts == _CONTROLLER_STARTS:  # Each keeps it running for a while.
            raise RefusedError(f"The job could not be handed to SkyPilot. {self._trouble}")
        request = self._sky.start_controller(empty)
        self._controller_starts += 1
        while (outcome := self._sky.outcome(request)) is None:
            if self._stop is not None:
                return None
        if outcome.failure:
            raise RefusedError(f"SkyPilot cannot start its controller: {plain(outcome.failure)}")
        if outcome.number is None:
            raise NoAnswerError("SkyPilot's server has lost the request to start its controller.")
        return outcome

    def _follow(self, launch: LaunchFile) -> Observation:
        link, trouble = self._link, None
        try:
            self._pass_on_stop()
            self._listen(launch)
        except PreemptError as error:  # SkyPilot can still be asked, and told to end the bill.
            trouble = error
        if link.is_alive and time.monotonic() - self._asked < _ASK_ANYWAY and not self._is_late():
            return self._describe()
        try:
            ended = self._ask_skypilot(launch, is_heard=trouble is None)
        except PreemptError:
            if not link.is_alive:
                raise
            ended = None
        if not ended and trouble:
            raise trouble
        return ended or self._describe()

    def _pass_on_stop(self) -> None:
        """The job's time to save counts from when the order is in the bucket."""
        if self._stop is not None and self._ordered is None:
            self._link.order(stop=False)
            self._ordered, self._stop_at = False, time.monotonic()
        elif self._stop and not self._ordered and time.monotonic() - self._stop_at > CANCEL_GRACE:
            self._link.order(stop=True)
            self._ordered = True

    def _describe(self) -> Observation:
        link = self._link
        reports = list(link.reports.values())
        return verdicts.while_open(self._name, self._managed, reports, link.is_alive)

    def _listen(self, launch: LaunchFile, is_last: bool = False) -> None:
        link = self._link
        # The rules take the attempts of a launch that waits for ended, so none may arrive meanwhile.
        if isinstance(self.seen, Pending) and not is_last:
            link.listen(download=False)
            self._show(self._describe())
        if is_last or not isinstance(self.seen, Pending):
            link.listen()
        is_waiting = bool(self._managed and self._managed.is_waiting) and not link.is_alive
        bills.update(self.target, launch, link.reports, is_waiting)
        if report := link.newest:
            said = report.trouble and f"The machine cannot write to its bucket ({report.trouble})."
            unsent = report.unsent if link.is_alive else 0
            self._progress.show(bytes_in_flight=unsent, rate=report.rate, bucket=said)
            is_over = report.over not in (None, DOOMED)
            self._over_since = (self._over_since or time.monotonic()) if is_over else None

    def _is_late(self) -> bool:
        return self._stop is not None and time.monotonic() - self._stop_at > _TO_DELIVER

    def _ask_skypilot(self, launch: LaunchFile, is_heard: bool) -> Ended | None:
        """Returns the launch's end, once SkyPilot has no machine for it or is giving that back."""
        link, job = self._link, self.target.job
        self._asked = time.monotonic()
        managed = self._managed = self._sky.status(self._name)
        if managed and not managed.has_ended:
            is_stale = bool(launch.leave_at and time.time() > launch.leave_at)
            lingers = self._over_since and time.monotonic() - self._over_since > _TO_LEAVE
            # A machine that cannot be heard may be saving.
            has_had_time = is_heard or time.monotonic() - self._stop_at > _TO_LEAVE
            is_unwanted = (self._stop is not None and has_had_time) or (is_stale and is_heard)
            if not (lingers or self._is_late() or (is_unwanted and not link.is_alive)):
                return None
            self._has_cancelled = True
            self._sky.cancel(self._name, launch.request)
        elif not managed:
            self._abandon(launch)
        if self._stop is None or is_heard:
            self._listen(launch, is_last=True)
        reports, output = list(link.reports.values()), ""
        if managed and verdicts.needs_its_output(managed, link.newest):
            with contextlib.suppress(PreemptError):
                output = self._sky.output(managed.number)
        if self._has_cancelled and not self._over_since:
            return verdicts.KEY_HAS_AGED if self._stop is None else Ended(Cause.UNKNOWN)
        return verdicts.ending(job, managed, reports, output)

    def _abandon(self, launch: LaunchFile) -> None:
        """A request may yet arrive, and a machine may have outlived its controller."""
        self._sky.cancel(self._name, launch.request)
        if self._ordered is None:
            self._link.order(stop=False)
