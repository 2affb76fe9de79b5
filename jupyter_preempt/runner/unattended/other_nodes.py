"""What each pod but the first does in a job of several nodes: it runs its ranks in each round."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time

from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
from ...formats.exits import LEFT_ON_NOTICE
from .pod_config import PodConfig
from .rendezvous import Rendezvous


def serve(config: PodConfig, node: int, doomed: threading.Event) -> int:
    """Take part until the job has finished, or this node is `doomed`. Returns an exit status."""
    rendezvous, final = Rendezvous(config), checkpoints_in(config.folder).path(FINAL)
    status = 0
    while not (final.exists() or doomed.is_set() or status > 0):
        rendezvous.call(node, afresh=status < 0)
        python, status = None, 0
        while not (final.exists() or doomed.is_set() or (python := rendezvous.answer())):
            if rendezvous.was_passed_over():
                break
            time.sleep(0.1)
        if python:
            status = _take_part(config, rendezvous, node, python, doomed)
    if final.exists():
        return 0
    return LEFT_ON_NOTICE if doomed.is_set() else status


def _take_part(
    config: PodConfig, rendezvous: Rendezvous, node: int, python: str, doomed: threading.Event
) -> int:
    command = [python, str(config.folder / "bundle/job.py"), "--run", str(config.folder)]
    child = subprocess.Popen(
        [*command, "--secrets", config.secrets],
        env={**os.environ, **rendezvous.variables(node)},
        start_new_session=True,
    )
    told, began = False, time.monotonic()
    while child.poll() is None and not rendezvous.is_over():
        if doomed.is_set() and not told:
            told = True
            child.terminate()
        time.sleep(0.1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    # One that fails this late has waited in vain for a first pod that was taken away.
    return -signal.SIGKILL if child.wait() and time.monotonic() - began > 300 else child.wait()
