"""The first process of an attempt. It starts the job's process and reports how that ends.

It is apart from the job so that it survives the job's crashes, sees output from C and from
subprocesses, and can take secrets out of that output.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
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

from . import formats
from .bundle import Bundle
from .disk.checkpoints import FINAL, Checkpoint, Checkpoints
from .disk.events import EventLog, read_events
from .disk.workdir import Workdir
from .formats import PreemptError, RunLayout, RunSettings, read_json
from .history import earlier_attempts
from .secrets import Secrets

GRACE_AT_LIMIT = 120.0  # How long a job at its time limit gets to finish its step and save.
_GRACE_AFTER_FINAL = 30.0
_HEARTBEAT = 10.0
_WORKER = (
    "import sys; sys.path[0] = sys.argv.pop(); import jupyter_preempt.runner.worker as w; w.main()"
)


def start(program: str) -> NoReturn:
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
        if Checkpoints(layout.checkpoints, [bundle.pieces.folder]).finished():
            print("This job has finished already.")
            sys.exit(0)
        if options.secrets:
            os.environ.update(read_json(options.secrets)["secrets"])
        sys.exit(Guard(bundle, layout, options.launch).run())
    except PreemptError as error:
        sys.exit(str(error))


class Guard:
    def __init__(self, bundle: Bundle, layout: RunLayout, launch: str | None) -> None:
        self._bundle = bundle
        self._layout = layout
        self._echo = launch is None
        self._manifest = bundle.manifest()
        self._settings = RunSettings.read(layout.settings, bundle.settings)
        self._secrets = Secrets.from_environment(self._settings.secrets)
        self._workdir = Workdir(layout.work, self._manifest.workdir)
        self._checkpoints = Checkpoints(layout.checkpoints, [bundle.pieces.folder])
        self._notice = ""
        self._child: subprocess.Popen[bytes] | None = None
        self._kill_at = math.inf
        self._held = b""
        signal.signal(signal.SIGTERM, lambda *_: self._give_notice(formats.EVICTED))
        signal.signal(signal.SIGINT, lambda *_: self._give_notice(formats.EVICTED))
        self._number = self._claim_number()
        self._events = EventLog(layout.events(self._number), self._secrets)
        self._events.emit("start", host=socket.gethostname(), pid=os.getpid(), launch=launch)
        self._log = os.open(layout.log(self._number), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _claim_number(self) -> int:
        """Making the folder is also what stops older attempts from writing."""
        while True:
            number = max(self._layout.attempt_numbers(), default=0) + 1
            with contextlib.suppress(FileExistsError):
                self._layout.attempt(number).mkdir(parents=True)
                for name in ("scratch", "spool"):
                    shutil.rmtree(self._layout.attempt(number - 1) / name, ignore_errors=True)
                return number

    def _give_notice(self, reason: str) -> None:
        self._notice = self._notice or reason
        if self._child:
            self._child.terminate()

    def run(self) -> int:
        try:
            code = self._watch(self._spawn())
        except OSError as error:
            self._fail(f"The job could not be started: {error}.")
            code = 1
        reason = self._conclude(code)
        shutil.rmtree(self._layout.attempt(self._number) / "scratch", ignore_errors=True)
        self._events.emit("exit", reason=reason, code=code)
        if not self._echo and os.getpgrp() == os.getpid():  # What the job left running.
            os.killpg(0, signal.SIGTERM)
        return {formats.SUCCEEDED: 0, formats.FAILED: 1}.get(reason, formats.LEFT_ON_NOTICE)

    def _spawn(self) -> subprocess.Popen[bytes]:
        scratch = self._layout.attempt(self._number) / "scratch"
        scratch.mkdir()
        self._layout.gauge(self._number).write_bytes(struct.pack("q", -1))
        given = {
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),  # The order of sets of text.
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "MPLBACKEND": f"module://{__package__}.adapters.figures",
            **self._manifest.env,
            **self._settings.env,
            "ARTIFACTS_DIR": str(self._workdir.artifacts),
            "PERSISTENT_ARTIFACTS_DIR": str(self._workdir.artifacts),
            formats.BUNDLE: str(self._bundle.folder),
            formats.RUN: str(self._layout.root),
            formats.ATTEMPT: str(self._number),
            formats.SCRATCH: str(scratch),
        }
        env = {
            name: self._secrets.reveal(value) for name, value in given.items() if value is not None
        }
        command, cwd = [sys.executable, "-c", _WORKER, str(self._bundle.runtime)], self._layout.root
        if self._manifest.command:
            # A command may keep checkpoints of its own, so its files stay as it left them.
            if not self._workdir.take_over():
                self._workdir.lay_out(self._bundle.files)
            command, cwd = (
                list(map(self._secrets.reveal, self._manifest.command)),
                self._workdir.cwd,
            )
            paths = [env.get("PYTHONPATH"), str(self._bundle.runtime)]
            env.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PWD=str(cwd))
        self._child = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=_die_with_parent,
        )
        self._events.emit("process", pid=self._child.pid, command=bool(self._manifest.command))
        if self._notice:
            self._child.terminate()
        return self._child

    def _limits(self) -> list[tuple[float, str]]:
        limits = []
        if self._settings.time:
            # A scheduler enforces this one too, so the job is asked to leave ahead of it.
            ahead = min(GRACE_AT_LIMIT, self._settings.time / 10)
            limits.append((self._settings.time - ahead, formats.TIME_LIMIT))
        if self._settings.max_time:
            used, _ = earlier_attempts(self._layout, self._number)
            limits.append((self._settings.max_time - used, formats.MAX_TIME))
        return sorted(limits)

    def _watch(self, child: subprocess.Popen[bytes]) -> int:
        assert child.stdout
        pipes = [child.stdout.fileno()]
        began = beat = time.monotonic()
        limits = self._limits()
        while child.poll() is None:
            if select.select(pipes, [], [], 0.1 if pipes else 0.005)[0] and not self._pump(
                pipes[0]
            ):
                pipes = []
            now = time.monotonic()
            if limits and now - began >= limits[0][0] and not self._notice:
                self._give_notice(limits[0][1])
                self._kill_at = now + GRACE_AT_LIMIT
            if now - beat >= min(_HEARTBEAT, max(1.0, (now - began) / 30)):
                beat = now
                self._events.emit("heartbeat")
                if self._layout.attempt(self._number + 1).exists():
                    self._notice, self._kill_at = formats.SUPERSEDED, now
                elif self._kill_at == math.inf and self._checkpoints.path(FINAL).exists():
                    self._kill_at = now + _GRACE_AFTER_FINAL  # A thread of the job's never ends.
            if now >= self._kill_at:
                child.kill()
        deadline = time.monotonic() + 1
        while (
            select.select(pipes, [], [], 0)[0]
            and time.monotonic() < deadline
            and self._pump(pipes[0])
        ):
            pass
        self._write(self._held)
        return child.returncode

    def _pump(self, pipe: int) -> bool:
        data = os.read(pipe, 1 << 16)
        text = self._secrets.hide_bytes(self._held + data)
        cut = len(text) - self._secrets.unfinished(text)
        self._held = text[cut:]
        self._write(text[:cut])
        return bool(data)

    def _write(self, data: bytes) -> None:
        for descriptor in (self._log, 1) if self._echo else (self._log,):
            with contextlib.suppress(OSError):  # A full disk loses output; the job goes on.
                os.write(descriptor, data)

    def _fail(self, message: str) -> None:
        self._events.emit("error", message=message)
        self._write(self._secrets.hide(f"[preempt] {message}\n").encode(errors="replace"))

    def _conclude(self, code: int) -> str:
        if self._manifest.command and code == 0 and not self._notice:
            self._save_files()
        if self._checkpoints.path(FINAL).exists() and self._checkpoints.finished():
            return formats.SUCCEEDED
        if self._notice or code == formats.LEFT_ON_NOTICE:
            # An error after a notice is put down to it: the signal may have ended a subprocess.
            return self._notice or formats.EVICTED
        if code < 0 or (self._manifest.command and code - 128 in (signal.SIGKILL, signal.SIGTERM)):
            return formats.KILLED
        events, _ = read_events(self._layout.events(self._number))
        if not any(event.get("event") == "error" for event in events):
            what = "command" if self._manifest.command else "job's process"
            self._fail(f"The {what} exited with status {code}.")
        return formats.FAILED

    def _save_files(self) -> None:
        from .disk.writer import Writer

        def warn(text: str) -> None:
            self._events.emit("warning", text=text)

        keep = self._settings.keep
        writer = Writer(
            self._layout, self._number, self._checkpoints, self._workdir, self._events, keep, warn
        )
        (step,) = struct.unpack("q", self._layout.gauge(self._number).read_bytes())
        writer.finish(Checkpoint(max(step, 0)), {}, give_up=lambda: bool(self._notice))


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
