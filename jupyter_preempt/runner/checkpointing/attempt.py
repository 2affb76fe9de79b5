"""One attempt, as the job's own process sees it: counts steps, and takes checkpoints when due.

Loops add to `step`, and compare it with `alarm` after each iteration. Whatever wants a checkpoint
(the timer, `--every`, a notice of eviction, another rank) only lowers `alarm`. So the state is
always saved by the training thread, between two steps, in `Attempt.save`.
"""

from __future__ import annotations

import ast
import contextlib
import faulthandler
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

from ...formats.bundle import ORIGIN, Bundle
from ...formats.checkpoint_details import INSIDE, OUTSIDE, Details
from ...formats.checkpoints import Checkpoint
from ...formats.event_log import EventLog, EventSink
from ...formats.events import Errored, Metrics, Progress, Running, Warned
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.run_variables import BUNDLE
from ..background import activities
from ..flow.scalars import Scalars
from ..outside.outputs import Outputs
from ..state.registry import UnsaveableError, flush_libraries, wait_for_devices
from ..system import machine, stalls
from ..system.usage import peak_memory
from ..tracing.run import Run
from ..verification.verifier import Verifier
from ..workdir.append_tracking import OpenedFiles
from ..workdir.checkpoint_context import CheckpointContext
from . import load_adapters
from .job_files import JobFiles
from .postponements import Postponements
from .rank_coordinator import Moment, RankCoordinator
from .timer import CheckpointTimer
from .writer import CheckpointWriter

# Packs, and the manifest's details. A pack that is stored already is given as its digests.
CheckpointContent = tuple[dict[str, list[Any]], Details]

_NEVER = sys.maxsize
# The monitor numbers the checkpoints of a command's finished files from 1. These have to be newer.
_AFTER_THE_MONITORS = 500_001
_LAST_RANKS_SECONDS = 60.0  # How long ranks may outlast the first that ends, before a warning.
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
    """The attempt that this process runs. None outside a job, and in a forked child."""
    return _current if _current and _current.pid == os.getpid() else None


class Attempt:
    """A job's process in one attempt: its settings, folders, step count and checkpoints.

    A command that calls `preempt.loop` or `preempt.log` uses this class. A cell uses `CellAttempt`.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        run = Run()
        self.number = run.attempt
        self.layout = run.layout
        self.bundle = run.bundle
        self.manifest = run.manifest
        self.settings = run.settings
        self.secrets = run.secrets

        # Only rank 0 writes events and metrics. The others send it their warnings and errors.
        self._warned: set[str] = set()
        self.events: EventSink = EventLog(self.layout.events(self.number), self.secrets)
        self.coordinator = (
            RankCoordinator.join(self.request_checkpoint, self._report_for_rank)
            if self.manifest.tracked
            else None
        )
        self.rank = self.coordinator.rank if self.coordinator else 0
        self.ranks = self.coordinator.size if self.coordinator else 1
        if self.coordinator and self.rank:
            self.events = self.coordinator
        metrics = Path(os.devnull) if self.rank else self.layout.metrics(self.number)
        self._metrics = EventLog(metrics, self.secrets)
        self.scalars = Scalars(self._metrics, self.events.emit)
        self.logged = 0  # Rows of metrics, over all attempts.
        self.steered = 0  # Cells from `preempt exec`, likewise.

        self.checkpoints = self.bundle.checkpoints(self.layout)
        self.workdir = run.workdir
        is_a_script = self.manifest.script is not None
        self.outputs = Outputs(self.layout, self.number, self.settings, self.warn, is_a_script)
        self.opened = OpenedFiles(self.layout, self.number, self.workdir, self.rank)
        self.files = JobFiles(self.workdir, self.outputs, self.layout, self.coordinator)
        self.context = CheckpointContext(
            self.layout,
            self.number,
            self.checkpoints,
            self.workdir,
            self.settings,
            self.events,
            self.warn,
        )
        follows_the_monitor = self.manifest.command and self.settings.may_lose_its_folder
        first_number = _AFTER_THE_MONITORS if follows_the_monitor else 1
        self.writer = CheckpointWriter(self.context, self.coordinator, self.outputs, first_number)
        self._timer = CheckpointTimer(self.layout, self.number, self.settings)
        self._postponements = Postponements(self.warn)
        self._alone_since = math.inf  # When this rank first found that another had ended.

        self.step = 0
        self.saved_step = -1
        self.stalled = 0.0  # Seconds for which checkpoints have held the job up.
        self.saves = 0  # Checkpoints that this attempt has taken.
        self.alarm = _NEVER  # A loop tries a checkpoint once `step` has reached this.
        self.obstacle: str | None = None  # Why the last checkpoint that was postponed has been.
        self.stops_at_each_step = False
        # A copy of `step` in a mapped file, which the attempt monitor reads.
        self.step_counter = (
            [0] if self.rank else _map_step_counter(self.layout.step_counter(self.number))
        )
        self.total: Callable[[], int | None] = lambda: None  # Estimates the job's last step.
        self.notice = False  # Whether SIGTERM has come.
        self.explicit_loops: Any = None  # Set once `preempt.loop` has taken charge of checkpoints.
        self.awaits_explicit_loop = False  # The checkpoint to resume from is one of those.
        self.is_running = False
        self.verifier = Verifier(self)

    def trees(self) -> list[ast.AST]:
        """The syntax trees of the user's code, as far as the job has that."""
        with contextlib.suppress(OSError, SyntaxError, AttributeError):
            return [ast.parse(Path(str(sys.modules["__main__"].__file__)).read_bytes())]
        return []

    def is_the_users(self, kind: type) -> bool:
        """Whether a class is from the notebook or from one of the user's modules."""
        return self.is_the_users_module(kind.__module__)

    def is_the_users_module(self, name: str) -> bool:
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        is_beside = file.startswith(str(self.workdir.root)) and "-packages" not in file
        return is_beside or name == "__main__"

    @property
    def in_tracked_loop(self) -> bool:
        """Whether the code is inside a rewritten loop, which takes its own checkpoints."""
        return False

    def optimizer_stepped(self) -> None:
        """Called at the first step of each of torch's optimizers."""

    def install(self) -> None:
        """Make this the process's attempt, and hook into `open` and the libraries' imports."""
        global _current
        _current = self
        self.opened.install()
        stalls.offer_stack(self.layout.attempt(self.number), self.rank)
        faulthandler.enable(file=2, all_threads=False)  # The log then has the line of a crash.
        load_adapters.install(self.warn)

    def warn(self, text: str) -> None:
        """Show a warning in the job's status and log, once for each text."""
        if text not in self._warned:
            self._warned.add(text)
            self.events.emit(Warned(text=text))
            print(f"[preempt] {text}", file=sys.__stderr__, flush=True)

    def _report_for_rank(self, rank: int, event: Warned | Errored) -> None:
        """On rank 0: report another rank's warning or error."""
        if isinstance(event, Warned):
            self.warn(event.text)
            return
        message = f"Rank {rank}: {event.message}"
        self.events.emit(event._replace(message=message))
        print(
            f"[preempt] {message}\nIts output: `preempt logs --rank {rank}`.", file=sys.__stderr__
        )

    def log(self, metrics: dict[str, Any]) -> None:
        """Record one row of metrics at the current step."""
        values = {name: _plain(value) for name, value in metrics.items()}
        self._metrics.emit(Metrics(number=self.logged, step=self.step, values=values))
        self.scalars.check(self.step, values)
        self.verifier.log(values)
        self.logged += 1

    def request_checkpoint(self) -> None:
        """Take a checkpoint when the current step ends. Any thread may call this."""
        self.alarm = 0

    def count_on_from(self, name: str, checkpoint: Checkpoint, is_refitted: bool = False) -> None:
        """Take the counts of steps and metrics from a restored checkpoint, and announce the resume."""
        self.step = self.saved_step = checkpoint.step
        self.logged = checkpoint.details["logged"]
        self.steered = checkpoint.details.get("steered", 0)
        if changes := machine.changes(checkpoint.details["machine"], libraries_only=is_refitted):
            self.warn(f"Since the checkpoint, {changes}. The result may differ in its last bits.")
        print(f"[preempt] Resuming from step {self.step} (checkpoint {name}).", file=sys.__stderr__)
        if name != ORIGIN:
            self.verifier.resume(name, checkpoint, is_refitted)

    def run(self) -> None:
        """Report that the job's own code is about to run from `step`, and start the timer."""
        if self.is_running:
            return
        self.is_running = True
        self.step_counter[0] = self.step
        self.events.emit(self._running())
        self._schedule(stall=0.0)
        self.verifier.start()
        if self.saved_step < 0:  # What cannot be saved should be known long before an eviction.
            self.alarm = min(self.alarm, self.step + 1)
        threading.Thread(target=self._keep_time, name="preempt", daemon=True).start()

    def _running(self) -> Running:
        return Running(step=self.step, logged=self.logged, steered=self.steered)

    def _now_and_then(self) -> None:
        """Called a few times a second, from another thread."""

    def catch_notice(self) -> None:
        """From here on, answer SIGTERM with a checkpoint and an exit at the end of the step."""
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
        snapshot: Callable[[], CheckpointContent],
        block: bool = False,
        moment: Moment = Moment.STEP,
        is_needed: bool = True,
    ) -> None:
        """Take a checkpoint of `snapshot()`, if the state allows one here. After a notice, exit.

        `place` names the loop for the user. With `block`, this returns only once the checkpoint is
        written. Unless one `is_needed`, a state that cannot be saved is passed over in silence.
        """
        is_awaited = self._is_urgent and self.coordinator is not None
        if os.getpid() != self.pid or not self._postponements.should_try(
            place, self.notice, is_awaited
        ):
            return
        self.verifier.before_a_checkpoint(self._is_urgent)
        began = time.monotonic()
        self.writer.wait(unless=lambda: self.notice and self._may_overtake(moment))
        if not self._meet_the_other_ranks(moment, began):
            return
        try:
            content = self._take_snapshot(place, snapshot, is_needed)
            all_have_content, leaving, marks = self._agree_with_the_other_ranks(content is not None)
            if content is None or not all_have_content:
                return
            content[1][OUTSIDE] = self.outputs.mark(after=marks)
            if leaving and self._may_overtake(moment):
                self.writer.overtake()
            self._write(content, began, block=block or leaving)
            # A notice may also have come while training waited for this write.
            if self.writer.saved and (leaving or (self.notice and not self.coordinator)):
                self.leave()
        finally:
            activities.release()
            self.stalled += time.monotonic() - began
        self.saved_step = self.step
        self.saves += 1
        self.verifier.after_a_checkpoint()
        if leaving:  # The write has failed, and is not to be repeated at every step.
            self._postponements.keep_only(place)
        else:
            self._postponements.clear()
        self._schedule(stall=time.monotonic() - began)

    @property
    def _is_urgent(self) -> bool:
        """Whether an eviction is coming, or another rank is waiting for a checkpoint."""
        return self.notice or bool(self.coordinator and self.coordinator.wanted)

    def _meet_the_other_ranks(self, moment: Moment, now: float) -> bool:
        """Wait until all ranks have stopped at the same place. False if this one has to go on."""
        if not self.coordinator or self.coordinator.meet(moment):
            return True
        if not self.coordinator.over:  # Another rank is ahead: try again after the next step.
            self.alarm = 0
            return False
        if self.notice:
            self.leave()
        if self._alone_since < now - _LAST_RANKS_SECONDS:
            self.warn("A rank has ended, so the others take no more checkpoints.")
        else:
            self._alone_since = min(self._alone_since, now)
            self._timer.due_at = now + _LAST_RANKS_SECONDS + 1
        self.alarm = _NEVER
        return False

    def _take_snapshot(
        self, place: str, snapshot: Callable[[], CheckpointContent], is_needed: bool
    ) -> CheckpointContent | None:
        """Bring threads, devices and files to rest, and pack the state. None if it is postponed."""
        began = time.monotonic()
        try:
            activities.halt()
            wait_for_devices()
            flush_libraries()
            appended = self.opened.flush()
            packs, details = snapshot()
        except (UnsaveableError, OSError) as error:
            self.alarm, self.obstacle = 0, str(error)
            self._postponements.add(place, error, is_needed, time.monotonic() - began)
            return None
        details["logged"] = self.logged
        details["steered"] = self.steered
        details["numbering"] = self.verifier.numbering
        details["appended"] = appended
        details["machine"] = machine.describe()
        details["origin"] = self.manifest.workdir["origin"]
        return packs, details

    def _agree_with_the_other_ranks(self, has_content: bool) -> tuple[bool, bool, int]:
        """Whether every rank has a snapshot, whether any has had a notice, and the most marks set."""
        own = has_content, self.notice, self.outputs.count
        have_content, notices, marks = zip(
            *(self.coordinator.gather("taken", own) if self.coordinator else [own])
        )
        return all(have_content), any(notices), max(marks)

    def _write(self, content: CheckpointContent, began: float, block: bool) -> None:
        packs, details = content
        stored = {key: pack for key, pack in packs.items() if isinstance(pack[0], list)}
        new = {key: pack for key, pack in packs.items() if key not in stored}
        checkpoint = Checkpoint(self.step, packs=stored, details=details)
        self.writer.write(checkpoint, new, began, block=block)

    def _may_overtake(self, moment: Moment) -> bool:
        """Whether a save on notice should go ahead of the write in flight."""
        writing = self.writer.writing
        is_the_base = moment is Moment.INSIDE and writing and INSIDE not in writing.details
        return self.writer.is_large and not (is_the_base or self.writer.forecast.misses_notice)

    def _schedule(self, stall: float) -> None:
        """Set the step or the time of the next checkpoint. The last one stalled for `stall` seconds."""
        if every := self.settings.every_steps:
            self.alarm = (self.step // every + 1) * every
        else:
            self._timer.restart(stall, self.writer.seconds)
            self.alarm = _NEVER
        if self._is_urgent or self.stops_at_each_step:
            self.alarm = 0

    def leave(self) -> NoReturn:
        """Exit at once, and run no `finally`: the checkpoint resumes inside those blocks."""
        self.verifier.conclude()
        self.report_progress()
        print(f"[preempt] Leaving at step {self.step}, on notice.", file=sys.__stderr__, flush=True)
        os._exit(LEFT_ON_NOTICE)

    def report_progress(self, total: int | None = None) -> None:
        """Report the step, the expected total, and the process's use of memory and CPU."""
        with contextlib.suppress(RuntimeError):  # The loops changed while they were being counted.
            total = total or self.total()
        usage = resource.getrusage(resource.RUSAGE_SELF)
        peak, cpu = peak_memory(), round(usage.ru_utime + usage.ru_stime, 2)
        self.events.emit(Progress(step=self.step, total=total, peak_memory=peak, cpu_seconds=cpu))

    def _keep_time(self) -> None:
        """In a thread: ask for a checkpoint when one is due, and report progress now and then."""
        timer, writer = self._timer, self.writer
        reported_step = -1
        next_report = 0.0
        while self.is_running:
            time.sleep(max(0.005, min(0.2, timer.due_at - time.monotonic())))
            self._now_and_then()
            now = time.monotonic()
            if (now >= timer.due_at or writer.wants_another) and not writer.busy:
                timer.due_at = math.inf
                self.alarm = 0
                writer.wants_another = False
            if now >= next_report and self.step != reported_step and self.is_running:
                reported_step = self.step
                next_report = now + _between_reports(age=now - timer.began)
                self.report_progress()

    def stop_reporting(self) -> None:
        """End the thread that reports progress and asks for checkpoints."""
        self.is_running = False


def _between_reports(age: float) -> float:
    """Seconds to the next report of progress. Each takes the interpreter's lock from the job."""
    return min(1.0, age / 8) if age < 100 else min(5.0, age / 100)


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
    """A metric's value in a form that JSON can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, (int, float, str)) else str(value)
