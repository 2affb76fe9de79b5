"""Ends a rented machine's bill with no help from the client, and never deletes the only copy."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ...formats.agent_requests import WatchdogSettings
from ...formats.launch_events import Trouble
from ..system import proc
from .folder import MAX_COST, PodFolder, Role
from .own_bill import OwnPod

_TO_SAVE = 60.0


def _own_pod(settings: WatchdogSettings) -> OwnPod:
    return OwnPod(settings["api"], {**os.environ, **proc.environment(1)})


def _run(script: str) -> list[str]:
    """Run shell lines, and return what went wrong."""
    done = subprocess.run(["bash", "-lc", script], capture_output=True, text=True, errors="replace")
    return [done.stderr.strip()[-300:] or f"status {done.returncode}"] if done.returncode else []


def prove(settings: WatchdogSettings) -> list[str]:
    """Why this machine could not end its bill. Nothing, if it can."""
    if settings["api"]:
        return _own_pod(settings).prove()
    return _run(settings["power_off_trial"])


def _end(pod: PodFolder, settings: WatchdogSettings) -> None:
    began = pod.has_started(Role.RESTART_LOOP)
    may_delete = settings["network_volume"] or pod.delivered.exists() or not began
    subprocess.run(["sync", "-f", pod.layout.root])
    if settings["api"]:
        failures = _own_pod(settings).end(may_delete)
    elif may_delete or settings["keeps_its_disk"]:
        failures = _run(settings["power_off"])
    else:
        failures = ["it has the only copy of the job's newest work, and the profile has no `wake`"]
    if failures:
        pod.note(Trouble(text=f"The machine could not end its own bill: {'; '.join(failures)}."))


def watch(pod: PodFolder, settings: WatchdogSettings) -> None:
    """End the bill when the machine is unused and unheard from, or unused for too long.

    At --max-cost, stop the job first.
    """
    linger, left = settings["linger"], settings["seconds_left"]
    used = waited_for = time.time()
    spent_at = float("inf") if left is None else used + left
    with contextlib.suppress(OSError):  # The boot timer leaves the machine to this process.
        Path(settings["marker"]).touch()
    while True:
        now = time.time()
        with contextlib.suppress(OSError):
            if pod.pid(Role.RESTART_LOOP):  # After the job's end it waits for the last upload.
                used, waited_for = used if pod.ended() else now, now
            if now >= spent_at and not pod.stop.exists():
                pod.stop.write_text(MAX_COST)
                pod.signal(Role.ATTEMPT, signal.SIGTERM)
            waited_for = max(waited_for, pod.heard.stat().st_mtime)
        if (
            now > waited_for + linger
            or now > used + settings["max_unused"]
            or now > spent_at + _TO_SAVE + min(linger, 60)
        ):
            _end(pod, settings)
            time.sleep(60)
        time.sleep(0.5)


if __name__ == "__main__":
    watch(PodFolder(Path(sys.argv[1])), json.loads(sys.argv[2]))
