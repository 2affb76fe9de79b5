"""Starts a job's attempts on this machine, one after another, until there is a reason not to."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ...formats import restart_limits
from ...formats.bundle import Bundle
from ...formats.launch_events import LaunchEnded, SpotNotice
from ...formats.run_settings import RunSettings
from ..remote.programs import module_command
from . import notices
from .folder import DOOMED, REPLACED, UNSTARTABLE, PodFolder, PodPlan, Role
from .leftovers import keep_everything


def _keep_from_cleaning(secrets: str) -> None:
    """They are in /tmp, where systemd deletes old files unless their folder is locked."""
    with contextlib.suppress(OSError):
        folder = os.open(os.path.dirname(os.path.realpath(secrets)), os.O_RDONLY)
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)


class RestartLoop:
    """Runs one attempt after another on a pod, and the bucket uploader beside them."""

    def __init__(self, pod: PodFolder, plan: PodPlan | None = None) -> None:
        self._pod = pod
        self._plan = plan or pod.plan()
        self._doomed = False

    def _doom(self, *_: object) -> None:
        self._doomed = True
        self._pod.signal(Role.ATTEMPT, signal.SIGTERM)

    def _listen(self, cloud: str) -> None:
        notices.wait_for(cloud, self._plan.notice_url)
        self._pod.note(SpotNotice(cloud=cloud))
        self._doom()

    def run(self) -> str | None:
        """Run until the job ends. Returns why, unless an earlier loop had ended it already."""
        pod, plan, uploader, why = self._pod, self._plan, None, None
        signal.signal(signal.SIGTERM, self._doom)
        _keep_from_cleaning(plan.secrets)
        if plan.cloud:
            threading.Thread(target=self._listen, args=(plan.cloud,), daemon=True).start()
        if plan.storage:
            pod.signal(Role.UPLOADER, signal.SIGKILL)
            command = module_command(
                plan.storage_python, "runner.pod.bucket_uploader", pod.layout.root
            )
            uploader = pod.spawn(Role.UPLOADER, command)
        if not pod.ended():
            while pod.pid(Role.ATTEMPT):  # An earlier loop's.
                time.sleep(0.2)
            why = self._run_attempts()
            # A doomed machine has no time for that. Its attempt has saved the finished files.
            if why not in (DOOMED, REPLACED):
                keep_everything(pod.layout, Bundle(pod.layout.root / "bundle"))
            pod.note(LaunchEnded(why=why))
        self._wait_until_safe(uploader)
        return why

    def _wait_until_safe(self, uploader: subprocess.Popen[bytes] | None) -> None:
        if uploader:
            uploader.wait()

    def _reason_to_stop(self) -> str | None:
        pod = self._pod
        if pod.checkpoints.finished():
            return restart_limits.HAS_SUCCEEDED
        settings = RunSettings.read(pod.layout.settings)
        verdict = restart_limits.verdict(pod.layout, settings.settled, settings.max_restarts)
        if verdict == restart_limits.HAS_SUCCEEDED:  # Its results went with an earlier machine.
            verdict = None
        return (
            verdict
            or (pod.stop.read_text() if pod.stop.exists() else None)
            or (DOOMED if self._doomed else None)
        )

    def _run_attempts(self) -> str:
        pod, command = self._pod, self._plan.command
        if self._plan.setup:
            lines = ["set -e", *self._plan.setup, f"exec {shlex.join(command)}"]
            command = ["bash", "-lc", "\n".join(lines)]
        while not (why := self._reason_to_stop()):
            before = pod.layout.attempt_numbers()
            code = self._attempt(command)
            if code is not None and code >= 0 and pod.layout.attempt_numbers() == before:
                return self._reason_to_stop() or UNSTARTABLE
        return why

    def _attempt(self, command: list[str]) -> int | None:
        """Run one attempt. Returns its monitor's exit status, or None if none was started."""
        monitor = self._pod.spawn(Role.ATTEMPT, command)
        if self._doomed or self._pod.stop.exists():
            monitor.terminate()
        code = monitor.wait()
        with contextlib.suppress(ProcessLookupError):  # What it left running.
            os.killpg(monitor.pid, signal.SIGKILL)
        return code


if __name__ == "__main__":
    RestartLoop(PodFolder(Path(sys.argv[1]))).run()
