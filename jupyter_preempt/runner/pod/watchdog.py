"""Ends a RunPod pod's bill with no help from the client. It uses the key that RunPod gives the pod."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from ...formats.agent_requests import WatchdogSettings
from ...formats.launch_events import Trouble
from ..system import proc
from .folder import MAX_COST, PodFolder, Role

_TO_SAVE = 60.0


def _act(api: str, action: str) -> None:
    # A session that sshd starts does not have the container's variables.
    env = {**os.environ, **proc.environment(1)}
    request = urllib.request.Request(
        f"{api}/v2/pods/{env['RUNPOD_POD_ID']}/action",
        json.dumps({"action": action}).encode(),
        {
            "Authorization": f"Bearer {env['RUNPOD_API_KEY']}",
            "Content-Type": "application/json",
            "User-Agent": "jupyter-preempt",
        },
    )
    urllib.request.urlopen(request, timeout=30).close()


def _end(pod: PodFolder, settings: WatchdogSettings) -> None:
    """A stopped pod keeps its volume, and a terminated one does not."""
    began = pod.has_started(Role.RESTART_LOOP)
    spare = settings["network_volume"] or pod.delivered.exists() or not began
    subprocess.run(["sync", "-f", pod.layout.root])
    for action in ("terminate", "stop") if spare else ("stop",):
        try:
            return _act(settings["api"], action)
        except (OSError, KeyError, http.client.HTTPException) as error:
            pod.note(Trouble(text=f"The pod could not {action} itself: {error}."))


def watch(pod: PodFolder, settings: WatchdogSettings) -> None:
    """Stop or terminate the pod once it is idle and unheard from, or has spent --max-cost."""
    linger, idle_since = settings["linger"], time.time()
    deadline = (
        time.time() + settings["seconds_left"] if settings["seconds_left"] is not None else None
    )
    while True:
        now = time.time()
        idle_since = now if pod.pid(Role.RESTART_LOOP) else idle_since
        with contextlib.suppress(OSError):
            unheard = now - max(idle_since, pod.heard.stat().st_mtime)
            spent = deadline is not None and now >= deadline
            if spent and not pod.stop.exists():
                pod.stop.write_text(MAX_COST)
                pod.signal(Role.ATTEMPT, signal.SIGTERM)
            if unheard > linger or (deadline and now > deadline + _TO_SAVE + min(linger, 60)):
                _end(pod, settings)
                time.sleep(60)
        time.sleep(0.5)


if __name__ == "__main__":
    watch(PodFolder(Path(sys.argv[1])), json.loads(sys.argv[2]))
