"""Keeps a job going with no process of ours outside it.

Each Slurm job queues its own successor as it starts, held back by `afternotok`. That dependency is
released by every ending but success, a cancel too, so the decision is made twice: by the job as it
leaves, which takes the successor out of the queue, and by the successor, in case the job was killed.

Once a successor waits, requeueing is turned off, since a requeued job is held for two minutes.
Where no successor can be queued, requeueing stays on.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...formats import restart_limits
from ...formats.event_log import Event, EventLog, events_of_kind
from ...formats.launch_events import LaunchEnded, SuccessorQueued
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.sweep_ids import sweep_id_of
from ..system import proc
from . import commands, endings, sweep_throttle

# The batch script sets these two. Its log and the chain's journal are beside it.
SCRIPT = "JUPYTER_PREEMPT_SCRIPT"
ENVIRONMENT = "JUPYTER_PREEMPT_ENVIRONMENT"  # A file of what the first `sbatch` was run with.
# For a successor: the first job, the number of attempts before that one, and its predecessor.
_LINK = "JUPYTER_PREEMPT_LINK"
# From the batch script's guard: the jobs since that predecessor, which were preempted as they started.
_CUT_SHORT = "JUPYTER_PREEMPT_CUT_SHORT"
_WAIT_FOR_CONTROLLER = 600.0


class _SlurmError(Exception):
    def __init__(self, text: str, answered: bool) -> None:
        super().__init__(text)
        self.answered = answered


class _Row(NamedTuple):
    id: str
    state: str
    left: str
    limit: str
    dependency: str
    reason: str
    command: str


class Successors:
    """This Slurm job's part in a launch: it queues its successor, and cancels it at the end."""

    @classmethod
    def join(
        cls, layout: RunLayout, settings: RunSettings, launch: str | None
    ) -> Successors | None:
        """None unless one of our batch scripts has started this process."""
        if SCRIPT not in os.environ or "SLURM_JOB_ID" not in os.environ:
            return None
        return cls(layout, settings, launch)

    def __init__(self, layout: RunLayout, settings: RunSettings, launch: str | None) -> None:
        self._layout = layout
        self._max_restarts = settings.max_restarts
        self._replaced = bool(launch and settings.launch and launch != settings.launch)
        self._id = os.environ["SLURM_JOB_ID"]
        # One task has the number of its whole array, so each goes by its index.
        if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
            self._id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
        self._cap = settings.max_parallel if launch else None
        self._script = Path(os.environ.pop(SCRIPT)).absolute()
        self._journal = self._script.with_suffix(".jsonl")
        saved = os.environ.pop(ENVIRONMENT, "")
        before = settings.settled if launch else len(layout.attempt_numbers())
        cut_short = os.environ.pop(_CUT_SHORT, "").split()
        link = os.environ.pop(_LINK, "") or f"{[*cut_short, self._id][0]},{before},"
        self._first, settled, predecessor = link.split(",")
        self._predecessors = [job for job in (predecessor, *cut_short) if job]
        self._settled = int(settled)
        self._client_environment = commands.clean_environment(os.environ)
        self._sbatch_environment = _read_environment(saved) or {
            name: value
            for name, value in self._client_environment.items()
            if not name.startswith("SBATCH_")
        }
        self._successor: str | None = None
        self._thread: threading.Thread | None = None
        self._leaving = False
        self._noticed: Callable[[], bool] = lambda: False
        self._warn: Callable[[str], object] = print
        self.worker = f"{self._id}.{os.environ.get('SLURM_STEP_ID', 'batch')}"
        self.time_limit: tuple[float, float] | None = (
            None  # When, on the monotonic clock; how long.
        )

    def refusal(self) -> str | None:
        """Why this Slurm job must not become an attempt."""
        if self._replaced:
            return endings.REPLACED
        if not (self._predecessors or os.environ.get("SLURM_RESTART_COUNT")):
            return None
        why = self._recorded_end() or next(
            filter(None, map(self._ending, self._predecessors)), None
        )
        return self._end(why or self._verdict())

    def keep(self, noticed: Callable[[], bool], warn: Callable[[str], object]) -> None:
        """Queue the successor, and drop it at a cancel. The job does not wait for either."""
        self._noticed, self._warn = noticed, warn
        if self._thread:  # An attempt has ended to be rechecked, and this is the next.
            return

        def run() -> None:
            pause, retry_at = 1.0, 0.0
            while not (self._noticed() or self._leaving):
                if not self._successor and time.monotonic() >= retry_at:
                    try:
                        self._secure()
                    except _SlurmError as error:
                        if error.answered:
                            pause = 300
                            self._warn(
                                f"No successor could be queued ({error}). The job goes on after an "
                                "eviction if Slurm requeues it, or else once its supervisor runs."
                            )
                        retry_at, pause = time.monotonic() + pause, min(2 * pause, 60)
                time.sleep(0.02)
            if not self._leaving:  # At once: saving may take longer than Slurm waits.
                self._end(self._ending(self._id))

        self._thread = threading.Thread(target=run, name="chain", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """After the attempt has reported its exit, see that a successor waits if one should."""
        self._leaving = True
        if self._thread:
            self._thread.join()
        if self._end(self._recorded_end() or self._verdict() or self._ending(self._id)):
            return
        deadline = time.monotonic() + _WAIT_FOR_CONTROLLER
        while not self._successor and time.monotonic() < deadline:
            try:
                self._secure()
            except _SlurmError as error:
                if error.answered:
                    break
                time.sleep(5)
        with contextlib.suppress(_SlurmError):
            # `scontrol requeue` would bring back even a job that was cancelled.
            if not self._successor and self._state(self._id) == "RUNNING":
                self._call("scontrol", "requeue", self._id)

    def _secure(self) -> None:
        # It may be there already: from before a requeue, or from an sbatch that timed out.
        rows = self._queue(f"--user={os.getuid()}")
        for row in rows:
            left, limit = commands.seconds(row.left), commands.seconds(row.limit)
            if row.id == self._id and left is not None and limit:
                self.time_limit = time.monotonic() + left, limit
        successor = next(
            (
                row.id
                for row in rows
                if row.dependency.partition("(")[0] == f"afternotok:{self._id}"
                and row.command.endswith(self._script.name)
            ),
            None,
        )
        successor = successor or commands.job_id(
            self._call(
                *("sbatch", "--parsable", "--begin=now", "--kill-on-invalid-dep=yes"),
                f"--dependency=afternotok:{self._id}",
                str(self._script),
                environment={
                    **self._sbatch_environment,
                    _LINK: f"{self._first},{self._settled},{self._id}",
                },
            )
        )
        if not successor:
            raise _SlurmError("sbatch gave no job id", answered=False)
        self._successor = successor
        self._note(SuccessorQueued(job=successor, after=self._id, chain=self._first))
        try:
            self._call("scontrol", "update", f"JobId={self._id}", "Requeue=0")
        except _SlurmError as error:
            if error.answered and not (self._leaving or self._noticed()):
                self._warn(
                    f"Requeueing could not be turned off ({error}). Slurm may hold the job after "
                    "five evictions, and it then goes on once its supervisor runs."
                )

    def _verdict(self) -> str | None:
        return restart_limits.verdict(self._layout, self._settled, self._max_restarts)

    def _ending(self, job: str) -> str | None:
        state: str | None = "COMPLETING"  # With no answer, only the log's word counts.
        with contextlib.suppress(_SlurmError):
            state = self._state(job)
        return endings.ending(job, state, endings.read_log(self._script.with_suffix(".log")))

    def _recorded_end(self) -> str | None:
        ends = events_of_kind(self._journal, LaunchEnded)
        return next((end.why for end in ends if end.chain == self._first), None)

    def _end(self, why: str | None) -> str | None:
        if why and not self._recorded_end():
            self._note(LaunchEnded(why=why, chain=self._first))
            self._pass_the_turn_on()
        if why and self._successor:
            with contextlib.suppress(_SlurmError):  # Then it starts, reads the journal and ends.
                self._call("scancel", self._successor)
                self._successor = None
        return why

    def _pass_the_turn_on(self) -> None:
        """If this fails, the next member to end makes up for it, or the supervisor does."""
        member = self._layout.root.name
        with contextlib.suppress(_SlurmError):
            rows = self._queue(f"--user={os.getuid()}") if self._cap else []
            queued = [
                (row.id, row.reason, row.command) for row in rows if row.state != "COMPLETING"
            ]
            sweep = sweep_id_of(member)
            if due := sweep_throttle.to_release(queued, sweep, self._cap or 0, ended=member):
                self._call("scontrol", "release", ",".join(due))

    def _note(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            EventLog(self._journal).emit(event)

    def _state(self, job: str) -> str | None:
        try:
            return next((row.state for row in self._queue("--states=all", f"--jobs={job}")), None)
        except _SlurmError as error:
            if "Invalid job id" in str(error):
                return None
            raise

    def _queue(self, *options: str) -> list[_Row]:
        said = self._call(
            "squeue", "--all", "--array", "--noheader", "--format=%i|%T|%L|%l|%E|%r|%o", *options
        )
        rows = (line.split("|", len(_Row._fields) - 1) for line in said.splitlines())
        return [_Row(*row) for row in rows if len(row) == len(_Row._fields)]

    def _call(self, *words: str, environment: dict[str, str] | None = None) -> str:
        try:
            done = subprocess.run(
                words,
                env=environment or self._client_environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=60,
            )
        except subprocess.TimeoutExpired:
            raise _SlurmError(f"{words[0]} did not answer", answered=False) from None
        except OSError as error:
            raise _SlurmError(f"{words[0]}: {error.strerror}", answered=True) from None
        if done.returncode:
            # The signal that evicts the job reaches this command too.
            answered = done.returncode > 0 and not commands.NO_ANSWER.search(done.stderr)
            raise _SlurmError(" ".join(done.stderr.split()), answered)
        return done.stdout


def _read_environment(path: str) -> dict[str, str]:
    """This process's own has been through the `setup` lines, which the successor runs again."""
    try:
        return proc.parse_environment(os.fsdecode(Path(path).read_bytes()))
    except OSError:
        return {}
