"""One attempt, inside the job's process: its steps, reports, notice, and when to checkpoint."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ...formats.attempt_report import earlier_attempts
from ...formats.bundle import Bundle
from ...formats.checkpoints import INSIDE, Checkpoint
from ...formats.event_log import EventLog, EventSink
from ...formats.events import Errored, Metrics, Progress, Running, Warned
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import ATTEMPT, BUNDLE, RUN
from ...formats.secrets import Secrets
from ..flow.scalars import Scalars
from ..state.registry import UnsaveableError, flush_libraries, wait_for_devices
from ..system import machine, stalls
from ..system.usage import Load, peak_memory
from ..workdir.append_tracking import OpenedFiles
from ..workdir.working_folder import Workdir
from . import checkpoint_interval, load_adapters
from .rank_coordinator import Moment, RankCoordinator
from .writer import CheckpointWriter

# Packs, and the manifest's details. A pack that is stored already is given as its digests.
Snapshot = tuple[dict[str, list[Any]], dict[str, Any]]

_NEVER = sys.maxsize
_PATIENCE = 60.0  # A checkpoint that is only waiting for its moment is reported after this long.
_current: Attempt | None = None


def current() -> Attempt | None:
    """This process's attempt. A command's process joins its attempt on first use."""
    if _current is None and Bundle(Path(os.environ[BUNDLE])).manifest().command:
        import multiprocessing

        if multiprocessing.parent_process() is None:
            joined = Attempt()
            joined.workdir.take_over()
            joined.install()
            joined.opened.adopt()
    return of_this_process()


def of_this_process() -> Attempt | None:
    return _current if _current and _current.pid == os.getpid() else None


class Attempt:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._warned: set[str] = set()
        self.stops_at_each_step = False
        self.number = int(os.environ[ATTEMPT])
        self.layout = RunLayout(Path(os.environ[RUN]))
        self.bundle = Bundle(Path(os.environ[BUNDLE]))
        self.manifest = self.bundle.manifest()
        self.settings = RunSettings.read(self.layout.settings, self.bundle.settings)
        self.secrets = Secrets.from_environment(self.settings.secrets)
        self.events: EventSink = EventLog(self.layout.events(self.number), self.secrets)
        self.coordinator = (
            RankCoordinator.join(self.request_checkpoint, self._heard)
            if self.manifest.tracked
            else None
        )
        self.rank = self.coordinator.rank if self.coordinator else 0
        self.ranks = self.coordinator.size if self.coordinator else 1
        if self.coordinator and self.rank:
            self.events = self.coordinator
        self.checkpoints = self.bundle.checkpoints(self.layout)
        self.workdir = Workdir.current(self.layout, self.manifest, self.settings)
        self.opened = OpenedFiles(self.layout, self.number, self.workdir, self.rank)
        self.writer = CheckpointWriter(
            self.layout,
            self.number,
            self.checkpoints,
            self.workdir,
            self.events,
            self.settings,
            self.warn,
            self.coordinator,
        )
        self.step = 0
        self.alarm = _NEVER  # Loops call `boundary` once `step` has reached this.
        self.step_counter = (
            [0] if self.rank else _map_step_counter(self.layout.step_counter(self.number))
        )
        self.notice = False
        self.logged = 0
        self.saved_step = -1
        self.total: Callable[[], int | None] = lambda: None
        self.by_hand: Any = None  # Set once `preempt.loop` has taken charge of checkpoints.
        self.awaits_loop_by_hand = False
        metrics = Path(os.devnull) if self.rank else self.layout.metrics(self.number)
        self._metrics = EventLog(metrics, self.secrets)
        self.scalars = Scalars(
            self._metrics, (lambda *_, **__: None) if self.rank else self.events.emit
        )
        self._earlier = earlier_attempts(self.layout, self.number)
        self._began = time.monotonic()
        self._due_at = self._alone_since = math.inf
        self._load = Load(self.settings.ranks)
        self._running = False
        self._put_off: dict[str, _PutOff] = {}

    @property
    def in_tracked_loop(self) -> bool:
        return False

    def optimizer_stepped(self) -> None:
        """Called at the first step of each of torch's optimizers."""

    def install(self) -> None:
        global _current
        _current = self
        self.opened.install()
        stalls.offer_stack(self.layout.attempt(self.number), self.rank)
        load_adapters.install(self.warn)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.events.emit(Warned(text=text))
            print(f"[preempt] {text}", file=sys.__stderr__, flush=True)

    def _heard(self, rank: int, event: Warned | Errored) -> None:
        if isinstance(event, Warned):
            self.warn(event.text)
            return
        message = f"Rank {rank}: {event.message}"
        self.events.emit(Errored(message=message, place=event.place))
        print(
            f"[preempt] {message}\nIts output: `preempt logs --rank {rank}`.", file=sys.__stderr__
        )

    def log(self, metrics: dict[str, Any]) -> None:
        values = {name: _plain(value) for name, value in metrics.items()}
        self._metrics.emit(Metrics(number=self.logged, step=self.step, values=values))
        self.scalars.check(self.step, values)
        self.logged += 1

    def request_checkpoint(self) -> None:
        self.alarm = 0

    def take_up(self, name: str, checkpoint: Checkpoint, is_refitted: bool = False) -> None:
        """Count on from a checkpoint."""
        self.step = self.saved_step = checkpoint.step
        self.logged = checkpoint.details["logged"]
        if changes := machine.changes(checkpoint.details["machine"], libraries_only=is_refitted):
            self.warn(f"Since the checkpoint, {changes}. The result may differ in its last bits.")
        print(f"[preempt] Resuming from step {self.step} (checkpoint {name}).", file=sys.__stderr__)

    def run(self) -> None:
        """The job's own code is about to run from `step`."""
        if self._running:
            return
        self._running = True
        self.step_counter[0] = self.step
        self.events.emit(Running(step=self.step, logged=self.logged))
        self._schedule(stall=0.0)
        if self.saved_step < 0:  # What cannot be saved should be known long before an eviction.
            self.alarm = min(self.alarm, self.step + 1)
        threading.Thread(target=self._report, name="preempt", daemon=True).start()

    def catch_notice(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_notice)
            signal.siginterrupt(signal.SIGTERM, False)
            os.register_at_fork(after_in_child=_forget_notice)

    def _on_notice(self, *_: Any) -> None:
        self.notice = True
        self.alarm = 0

    def save(
        self,
        place: str,
        snapshot: Callable[[], Snapshot],
        block: bool = False,
        moment: Moment = Moment.STEP,
        is_needed: bool = True,
    ) -> None:
        """Take a checkpoint, if the state allows one here. After a notice, leave.

        Unless it `is_needed`, nothing is said if the state does not.
        """
        put_off, coordinator = self._put_off.get(place), self.coordinator
        urgent = self.notice or bool(coordinator and coordinator.wanted)
        if os.getpid() != self.pid or (put_off and not put_off.try_again(urgent)):
            return
        began = time.monotonic()
        self.writer.wait(unless=lambda: self.notice and self._may_overtake(moment))
        if coordinator and not coordinator.meet(moment):
            if coordinator.over and self.notice:
                self.leave()
            if coordinator.over and self._alone_since < began - _PATIENCE:
                self.warn("A rank has ended, so the others take no more checkpoints.")
            elif coordinator.over:
                self._alone_since, self._due_at = (
                    min(self._alone_since, began),
                    began + _PATIENCE + 1,
                )
            self.alarm = _NEVER if coordinator.over else 0
            return
        taken = None
        try:
            wait_for_devices()
            flush_libraries()
            mark = self.opened.flush()
            taken = snapshot()
        except (UnsaveableError, OSError) as error:
            self._postpone(place, error, is_needed)
        own = taken is not None, self.notice
        able, noticed = zip(*(coordinator.gather("taken", own) if coordinator else [own]))
        if taken is None or not all(able):
            return
        packs, details = taken
        details.update(logged=self.logged, appended=mark, machine=machine.describe())
        details["origin"] = self.manifest.workdir["origin"]
        stored = {key: pack for key, pack in packs.items() if isinstance(pack[0], list)}
        leaving = any(noticed)
        if leaving and self._may_overtake(moment):
            self.writer.overtake()
        self.writer.write(
            Checkpoint(self.step, packs=stored, details=details),
            {key: pack for key, pack in packs.items() if key not in stored},
            began,
            block=block or leaving,
        )
        # A notice may also have come while training waited for this write.
        if self.writer.saved and (leaving or (self.notice and not coordinator)):
            self.leave()
        self.saved_step = self.step
        self._put_off = {} if not leaving else {place: put_off or _PutOff()}
        self._schedule(time.monotonic() - began)

    def _may_overtake(self, moment: Moment) -> bool:
        """Whether a save on notice should go ahead of the write in flight."""
        writing = self.writer.writing
        is_the_base = moment is Moment.INSIDE and writing and INSIDE not in writing.details
        return self.writer.is_large and not (is_the_base or self.writer.forecast.misses_notice)

    def _postpone(self, place: str, error: Exception, is_needed: bool) -> None:
        put_off = self._put_off.setdefault(place, _PutOff())
        put_off.ready = getattr(error, "ready", None)
        self.alarm = 0
        if is_needed and (not put_off.ready or time.monotonic() - put_off.since > _PATIENCE):
            self.warn(
                f"No checkpoint can be taken in the loop at {place}: {error}. One is taken as soon "
                "as that is no longer so. Until then, an eviction goes back to the checkpoint "
                "before, or to the start."
            )

    def _schedule(self, stall: float) -> None:
        every, now = self.settings.every_steps, time.monotonic()
        if not every:
            age = now - self._began
            ran, evictions = self._earlier
            write = self.writer.seconds
            cost = checkpoint_interval.cost_of(stall, write, self._load.since_last())
            seconds = self.settings.every_seconds or checkpoint_interval.interval(
                cost, write, age, ran + age, evictions
            )
            self._due_at = now + seconds
        self.alarm = (self.step // every + 1) * every if every else _NEVER
        if self.notice or self.stops_at_each_step or (self.coordinator and self.coordinator.wanted):
            self.alarm = 0

    def leave(self) -> NoReturn:
        """End like a kill would, with no `finally` run: the checkpoint is from inside those blocks."""
        self.report_progress()
        print(f"[preempt] Leaving at step {self.step}, on notice.", file=sys.__stderr__, flush=True)
        os._exit(LEFT_ON_NOTICE)

    def report_progress(self, total: int | None = None) -> None:
        with contextlib.suppress(RuntimeError):  # The loops changed while they were being counted.
            total = total or self.total()
        usage = resource.getrusage(resource.RUSAGE_SELF)
        peak, cpu = peak_memory(), round(usage.ru_utime + usage.ru_stime, 2)
        self.events.emit(Progress(step=self.step, total=total, peak_memory=peak, cpu_seconds=cpu))

    def _report(self) -> None:
        reported, next_report = -1, 0.0
        while self._running:
            time.sleep(max(0.005, min(0.2, self._due_at - time.monotonic())))
            now = time.monotonic()
            if (now >= self._due_at or self.writer.wants_another) and not self.writer.busy:
                self._due_at, self.alarm, self.writer.wants_another = math.inf, 0, False
            if now >= next_report and self.step != reported and self._running:
                reported, next_report = self.step, now + min(5.0, (now - self._began) / 100)
                self.report_progress()

    def stop_reporting(self) -> None:
        self._running = False


class _PutOff:
    """A place where a checkpoint failed. It is tried again after 1, 2, 4, ... iterations."""

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.ready: Callable[[], bool] | None = None
        self._passed = 0

    def try_again(self, urgent: bool) -> bool:
        self._passed += 1
        ready = self.ready is not None and (urgent or self.ready())
        return ready or not self._passed & (self._passed - 1) or not self._passed % 4096


def _forget_notice() -> None:
    with contextlib.suppress(ValueError):  # Forked from a thread.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _map_step_counter(path: Path) -> Any:
    try:
        with open(path, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    except (OSError, ValueError):
        return [0]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, (int, float, str)) else str(value)
