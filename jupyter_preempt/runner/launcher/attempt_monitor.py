"""The first process of an attempt. It starts the job's process and reports how that ends.

It is apart from the job so that it survives the job's crashes, sees output from C and from
subprocesses, and can take secrets out of that output.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from ...formats import inputs
from ...formats.attempt_report import earlier_attempts, lost_state, read_attempts
from ...formats.bundle import Bundle
from ...formats.checkpoints import FINAL, Checkpoint
from ...formats.errors import PreemptError
from ...formats.event_log import EventLog, events_of_kind
from ...formats.events import (
    Errored,
    Exit,
    Heartbeat,
    Paused,
    ProcessStarted,
    Running,
    Start,
    Warned,
)
from ...formats.exits import (
    EVICTED,
    FAILED,
    KILLED,
    LEFT_ON_NOTICE,
    MAX_TIME,
    OUT_OF_MEMORY,
    RECHECKED,
    SUCCEEDED,
    SUPERSEDED,
    TIME_LIMIT,
)
from ...formats.json_files import read_json
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.secrets import Secrets
from ..slurm.successor import Successors
from ..system import proc, usage
from ..system.stalls import Stalls
from ..workdir import clock_names, real_copies
from ..workdir.checkpoint_context import CheckpointContext
from ..workdir.external_checkpoints import NEWEST, ExternalCheckpoints
from ..workdir.finished_files import FinishedFiles
from ..workdir.scratch import Scratch, choose_folder
from ..workdir.working_folder import Workdir
from . import gpu_check, processes
from .hang_watch import HangWatch
from .output import Output
from .rank_launcher import RankLauncher, node_number, serve_node

GRACE_AT_LIMIT = 120.0  # How long a job at its time limit gets to finish its step and save.
_GRACE_AFTER_FINAL = 30.0
_HEARTBEAT = 10.0


def start(program: str) -> NoReturn:
    """Run one attempt of the job whose `job.py` is `program`, and exit with its status."""
    parser = argparse.ArgumentParser(description="Run this job, or resume it.")
    parser.add_argument("--run", type=Path, help="the folder for checkpoints and logs (./run)")
    parser.add_argument(
        "--secrets", type=Path, help="a file of secrets; else they come from the environment"
    )
    parser.add_argument("--launch", help="a tag for this start; output then goes to the log alone")
    options = parser.parse_args()
    bundle = Bundle(Path(program).resolve().parent)
    layout = RunLayout((options.run or bundle.folder / "run").resolve())
    try:
        if bundle.checkpoints(layout).finished():
            print("This job has finished already.")
            sys.exit(0)
        settings = RunSettings.read(layout.settings, bundle.settings)
        if node_number(settings):
            os.environ.update(read_json(options.secrets)["secrets"] if options.secrets else {})
            serve_node(bundle, layout, settings)
            sys.exit(0)
        successors = Successors.join(layout, settings, options.launch)
        if successors and (why := successors.refusal()):
            print(f"The job does not go on: {why}.")
            sys.exit(0)
        if options.secrets:
            os.environ.update(read_json(options.secrets)["secrets"])
        monitor = AttemptMonitor(bundle, layout, settings, options.launch, successors)
        while (status := monitor.run()) is None:
            monitor = AttemptMonitor(bundle, layout, settings, options.launch, successors, monitor)
        sys.exit(status)
    except PreemptError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(
            f"The job cannot go on: {error}. Check that {layout.root} has room, then resume it."
        )


class AttemptMonitor:
    """Starts one attempt's processes, passes notices on to them, and reports how they end."""

    def __init__(
        self,
        bundle: Bundle,
        layout: RunLayout,
        settings: RunSettings,
        launch: str | None,
        successors: Successors | None,
        rechecked: AttemptMonitor | None = None,
    ) -> None:
        """`rechecked` is this process's monitor before, whose attempt has asked for this one."""
        self._bundle = bundle
        self._layout = layout
        self._settings = settings
        self._is_standalone = launch is None
        self._successors = successors
        self._manifest = bundle.manifest()
        self._secrets = Secrets.from_environment(settings.secrets)
        self._workdir = Workdir.of(layout, self._manifest, settings, None)
        self._scratch: Scratch | None = None
        self._watcher: ExternalCheckpoints | None = None
        self._ranks: RankLauncher | None = None
        self._checkpoints = bundle.checkpoints(layout)
        self._notice: str = ""
        self._child: subprocess.Popen[bytes] | None = None
        self._kill_at = math.inf
        self._began = time.monotonic()
        self._launched: float = rechecked._launched if rechecked else self._began
        self._paused = 0.0
        self._continued = False
        self._warned: set[str] = set()
        self._oom_kills = processes.oom_kills()
        signal.signal(signal.SIGTERM, lambda *_: self._give_notice(EVICTED))
        signal.signal(signal.SIGINT, lambda *_: self._give_notice(EVICTED))
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_continued", True))
        if rechecked and rechecked._notice:
            self._give_notice(rechecked._notice)
        self._number = self._claim_number()
        self._used = earlier_attempts(layout, self._number)[0] if settings.max_time else 0.0
        self._events = EventLog(layout.events(self._number), self._secrets)
        worker = successors.worker if successors else str(os.getpid())
        self._events.emit(
            Start(host=socket.gethostname(), pid=os.getpid(), launch=launch, worker=worker)
        )
        self._peaks = usage.Peaks(self._events, wants_gpu=bool(settings.gpus))
        self._stalls = Stalls(layout.attempt(self._number), self._events)
        self._hangs = HangWatch(layout, self._number, self._events, settings.max_idle)
        self._hangs.is_a_resume = bool(self._checkpoints.names())
        self._output = Output(layout.log(self._number), self._secrets, echo=self._is_standalone)

    def _claim_number(self) -> int:
        """Making the folder is also what stops older attempts from writing."""
        self._checkpoints.pieces.clear_cut_off()  # First, since the folder needs room too.
        while True:
            number = max(self._layout.attempt_numbers(), default=0) + 1
            with contextlib.suppress(FileExistsError):
                self._layout.attempt(number).mkdir(parents=True)
                self._checkpoints.shut_out_older_attempts()
                for name in ("scratch", "spool"):
                    shutil.rmtree(self._layout.attempt(number - 1) / name, ignore_errors=True)
                return number

    def _superseded(self) -> bool:
        return self._layout.superseded(self._number)

    def _give_notice(self, reason: str) -> None:
        self._notice = self._notice or reason
        if self._child and self._child.returncode is None:
            if self._watcher:
                self._watcher.note_notice()
            processes.give_notice(self._child.pid)
        if self._ranks:
            self._ranks.give_notice()

    def run(self) -> int | None:
        """Run the attempt to its end. Returns the exit status, or None if another is to follow."""
        if self._successors:
            self._successors.keep(lambda: bool(self._notice), self._warn)
        try:
            code = self._watch(self._spawn())
        except (OSError, PreemptError) as error:
            self._fail(f"The job could not be started: {error}.")
            code = 1
        if self._ranks:
            self._ranks.end()
        if self._watcher:
            killed = (code < 0 or code > 128) and abs(code) % 128 != signal.SIGTERM
            self._watcher.finish(cut_off=code != 0 or bool(self._notice), killed=killed)
        reason = self._conclude(code) if self._leave_scratch(code) else self._notice
        shutil.rmtree(self._layout.attempt(self._number) / "scratch", ignore_errors=True)
        if reason in (SUCCEEDED, FAILED):
            with contextlib.suppress(OSError):
                self._workdir.surroundings.unlink_all()
        self._peaks.conclude()
        self._events.emit(Exit(reason=reason, code=code))
        owns_its_group = not self._is_standalone and os.getpgrp() == os.getpid()
        if reason == RECHECKED:
            if owns_its_group:
                processes.kill_leftovers()
            return None
        if self._successors and not self._superseded():
            self._successors.leave()
        if owns_its_group:
            processes.end_leftovers()
        if reason == SUCCEEDED and (lost := lost_state(read_attempts(self._layout))):
            self._output.say(lost)
            return int(self._is_standalone)  # A scheduler must not start it again.
        return {SUCCEEDED: 0, FAILED: 1}.get(reason, LEFT_ON_NOTICE)

    def _spawn(self) -> subprocess.Popen[bytes]:
        manifest, settings, layout = self._manifest, self._settings, self._layout
        layout.step_counter(self._number).write_bytes(struct.pack("q", -1))
        inputs.check(layout, settings, self._warn)
        # A command may keep checkpoints of its own, so its files stay as it left them.
        if fresh := bool(manifest.command) and not self._workdir.take_over():
            self._workdir.lay_out(self._bundle)
        elif manifest.command:
            self._workdir.surroundings.link_all()
        workdir, stage = self._workdir, None
        if settings.scratch:
            stage = choose_folder(settings.scratch, layout, self._warn)
            self._scratch = Scratch(stage, self._bundle, layout, settings, workdir, self._warn)
            self._scratch.stage_in()
            workdir = self._scratch.workdir
        starter = processes.ProcessStarter(
            self._bundle, layout, settings, self._number, workdir, stage
        )
        env = starter.env
        if manifest.command:
            saves_all = settings.may_lose_its_folder and not manifest.has_explicit_loop
            kind = FinishedFiles if saves_all else ExternalCheckpoints
            self._watcher = kind(self._checkpoint_context(workdir))
            env.pop(NEWEST, None)
            if newest := self._watcher.put_back(fresh):
                env[NEWEST] = newest
                self._output.say(f"Put back the watched files. The newest is {newest}.")
            if settings.watch:
                self._events.emit(Running(step=self._watcher.step))
        if why := starter.why_untraced:
            real_copies.do_without_a_tracer(workdir, why, self._warn)
        gpu_check.require_gpu(starter, manifest, settings, layout)
        command = manifest.command
        if settings.nodes * settings.ranks > 1 or manifest.joins_ranks:
            self._ranks = RankLauncher(layout, settings, self._number)
            self._ranks.start(starter, self._secrets)
        self._child = starter.start_job(
            self._ranks.variables(0, starter.tracked) if self._ranks else {}
        )
        self._events.emit(ProcessStarted(pid=self._child.pid, command=bool(command)))
        usage.follow(self._child, layout.metrics(self._number), self._peaks)
        if self._notice:
            self._give_notice(self._notice)
        if self._watcher:
            self._watcher.start()
        if self._scratch:
            self._scratch.start(
                lambda: not self._superseded() and (bool(command) or self._step() >= 0)
            )
        return self._child

    def _limit(self) -> tuple[float, str]:
        """When the job is asked to leave, and why: ahead of a limit that a scheduler enforces."""
        settings, limits = self._settings, [(math.inf, "")]
        ends = [(self._launched + settings.time, settings.time)] if settings.time else []
        ends += (
            [self._successors.time_limit]
            if self._successors and self._successors.time_limit
            else []
        )
        limits += [(at - min(GRACE_AT_LIMIT, span / 10), TIME_LIMIT) for at, span in ends]
        if settings.max_time:
            limits.append((self._began + settings.max_time - self._used, MAX_TIME))
        at, reason = min(limits)
        return at + self._paused, reason

    def _watch(self, child: subprocess.Popen[bytes]) -> int:
        assert child.stdout
        pipes = [child.stdout.fileno()]
        looked = beat = now = time.monotonic()
        # A shell dies of a notice at once, while the program that it started is still saving.
        while child.poll() is None or (pipes and self._notice and self._manifest.command):
            if select.select(pipes, [], [], 0.1 if pipes else 0.005)[0]:
                pipes = pipes if self._output.pump(pipes[0]) else []
            before, now = now, time.monotonic()
            self._keep_time_limits(now, now - before)
            if now - looked >= 1:
                looked = now
                self._look_for_a_stall(now - self._began - self._paused)
            if now - beat >= min(_HEARTBEAT, max(1.0, (now - self._began) / 30)):
                beat = now
                self._beat(now)
            if self._ranks and (failed := self._ranks.status()):
                child.kill()
                child.wait()
                self._output.drain(pipes)
                return failed
            if now >= self._kill_at:
                child.kill()
                break
        child.wait()
        self._output.drain(pipes)
        return child.returncode or self._wait_for_ranks()

    def _keep_time_limits(self, now: float, since_last_call: float) -> None:
        """Give the job notice when it nears a limit. Time spent suspended counts towards none."""
        if self._continued and since_last_call > 1:
            self._paused += since_last_call
            self._events.emit(Paused(seconds=since_last_call))
        self._continued = False
        at, reason = self._limit()
        if now >= at and not self._notice:
            self._give_notice(reason)
            self._kill_at = now + GRACE_AT_LIMIT

    def _beat(self, now: float) -> None:
        """Report that the attempt is alive, and look in its folder for a reason to end it."""
        self._events.emit(Heartbeat())
        if not self._notice and self._layout.notice(self._number).exists():
            self._give_notice(EVICTED)
        if self._superseded():
            self._notice, self._kill_at = SUPERSEDED, now
        elif self._kill_at == math.inf and self._checkpoints.path(FINAL).exists():
            self._kill_at = now + _GRACE_AFTER_FINAL  # A thread of the job's never ends.

    def _look_for_a_stall(self, age: float) -> None:
        with contextlib.suppress(OSError, struct.error):
            # A command that reports no steps has no usual pace.
            if (step := self._step()) >= 0 or self._manifest.tracked:
                self._stalls.look(step, age, proc.family(os.getpid()))
            if not self._notice and (why := self._hangs.look(age, step, self._peaks.gpu_load)):
                self._fail(why)
                self._layout.stopped(self._number).touch()
                self._kill_at = 0.0

    def _wait_for_ranks(self) -> int:
        """The other ranks of a command may still be writing its files."""
        while self._ranks and not (self._notice or self._checkpoints.path(FINAL).exists()):
            if (status := self._ranks.status()) is not None:
                return status
            time.sleep(0.05)
        return 0

    def _leave_scratch(self, code: int) -> bool:
        """False if a notice came while the node still had the only copy of a command's files."""
        if self._scratch is None or self._superseded():
            return True
        while not self._scratch.finish(killed=code < 0) and self._manifest.command:
            if self._notice:
                return False
            time.sleep(5)
        self._scratch.remove()
        return True

    def _checkpoint_context(self, workdir: Workdir) -> CheckpointContext:
        return CheckpointContext(
            self._layout,
            self._number,
            self._checkpoints,
            workdir,
            self._settings,
            self._events,
            self._warn,
        )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._events.emit(Warned(text=text))
            self._output.say(text)

    def _fail(self, message: str) -> None:
        self._events.emit(Errored(message=message))
        self._output.say(message)

    def _conclude(self, code: int) -> str:
        if self._manifest.command and code == 0 and not self._notice:
            self._save_files()
        if self._checkpoints.path(FINAL).exists() and self._checkpoints.finished():
            clock_names.remove_aliases(self._layout)
            for path in self._workdir.surroundings.strays():
                self._warn(f"The job wrote {path}, above its folder. `pull` does not fetch that.")
            for folder in (self._layout.undo, self._layout.reads):
                shutil.rmtree(folder, ignore_errors=True)
            return SUCCEEDED
        if self._layout.stopped(self._number).exists():
            return FAILED
        if self._layout.again(self._number).exists() and not self._notice:
            return RECHECKED
        if self._notice or code == LEFT_ON_NOTICE:
            # An error after a notice is put down to it: the signal may have ended a subprocess.
            return self._notice or EVICTED
        if code < 0 or (self._manifest.command and code - 128 in (signal.SIGKILL, signal.SIGTERM)):
            if processes.oom_kills() == self._oom_kills:
                return KILLED
            self._fail(OUT_OF_MEMORY)
        if not events_of_kind(self._layout.events(self._number), Errored):
            what = "command" if self._manifest.command else "job's process"
            self._fail(f"The {what} exited with status {code}.")
        return FAILED

    def _step(self) -> int:
        return int(struct.unpack("q", self._layout.step_counter(self._number).read_bytes())[0])

    def _save_files(self) -> None:
        from ..checkpointing.writer import CheckpointWriter

        step, watcher = self._step(), self._watcher
        writer = CheckpointWriter(self._checkpoint_context(self._workdir))
        if watcher:
            writer.files_elsewhere = watcher.files_elsewhere
        writer.finish(
            Checkpoint(max(step, watcher.step if watcher else 0)),
            {},
            give_up=lambda: bool(self._notice),
        )
