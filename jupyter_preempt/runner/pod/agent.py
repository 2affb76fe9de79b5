"""Answers one request of the client's on a pod. `formats.agent_requests` describes each request.

The client runs this module by its name in whichever copy of the runner the pod has. So the name
`jupyter_preempt.runner.pod.agent` is part of the stored format.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats import agent_requests as requests
from ...formats.folder_plan import MIRROR
from ...formats.pieces import DamagedError
from ..remote import transfer_server
from ..remote.programs import module_command
from ..remote.transfer_server import say
from .folder import CANCELLED, PodFolder, Role

_GLANCE = 0.05
_HEARTBEAT = 1.0


def _adopt(pod: PodFolder, request: requests.Adopt) -> None:
    owner = pod.owner.read_text() if pod.owner.exists() else None
    if owner == request.machine:
        return
    for role in Role:
        pod.signal(role, signal.SIGKILL)
    root, numbers = pod.layout.root, pod.layout.attempt_numbers()
    if owner != request.previous or max(numbers, default=0) < request.attempts:
        for name in ("attempts", "launches", "work", MIRROR, "undo", "reads"):
            shutil.rmtree(root / name, ignore_errors=True)
        manifests = pod.layout.checkpoints.glob("*.json")
        for path in (*manifests, root / "work.json", root / "copies.json"):
            path.unlink(missing_ok=True)
    for path in (pod.stop, pod.stored, pod.delivered):
        path.unlink(missing_ok=True)
    for outbox in pod.path.glob("outbox-*"):
        shutil.rmtree(outbox)
    (root / "launches").mkdir(exist_ok=True)
    pod.owner.write_text(request.machine)


def _hello(pod: PodFolder, request: requests.Hello) -> None:
    pod.heard.touch()
    if request.watchdog and not pod.pid(Role.WATCHDOG):
        words = pod.layout.root, json.dumps(request.watchdog)
        pod.spawn(Role.WATCHDOG, module_command(None, "runner.pod.watchdog", *words))


def _prove(pod: PodFolder, request: requests.Prove) -> None:
    from . import watchdog  # Its imports are slow, and no other request needs them.

    say(failures=watchdog.prove(request.watchdog))


def _start(pod: PodFolder, request: requests.Start) -> None:
    undelivered = pod.plan().storage and not pod.delivered.exists()
    if not pod.pid(Role.RESTART_LOOP) and (undelivered or not pod.ended()):
        if request.only_deliver and not pod.stop.exists():
            pod.stop.write_text(request.only_deliver)
        command = module_command(None, "runner.pod.restart_loop", pod.layout.root)
        pod.spawn(Role.RESTART_LOOP, command)


def _stop(pod: PodFolder, request: requests.Stop) -> None:
    pod.stop.write_text(CANCELLED)
    pod.signal(Role.ATTEMPT, signal.SIGKILL if request.force else signal.SIGTERM)


def _evict(pod: PodFolder, request: requests.Evict) -> None:
    if request.worker in (None, str(pod.pid(Role.ATTEMPT))):
        pod.signal(Role.ATTEMPT, signal.SIGTERM if request.notice else signal.SIGKILL)


def _die(pod: PodFolder, request: requests.Die) -> None:
    if request.worker in (None, str(pod.pid(Role.ATTEMPT))):
        pod.signal(Role.RESTART_LOOP, signal.SIGKILL)


def _state(
    pod: PodFolder, is_on_a_volume: bool, last: requests.PodState | None
) -> requests.PodState:
    alive, newest = bool(pod.pid(Role.RESTART_LOOP)), pod.newest()
    stored = None
    with contextlib.suppress(FileNotFoundError):
        if not is_on_a_volume:
            stored = pod.stored.read_text()
        elif last and last["stored"] and last["newest"] == newest:
            stored = last["stored"]
        elif newest:
            manifest = pod.checkpoints.path(newest).read_text()
            stored = json.dumps({"name": newest, "manifest": manifest})
    return {"alive": alive, "newest": newest, "stored": stored}


def _follow(pod: PodFolder, request: requests.Follow) -> None:
    is_on_a_volume = pod.plan().lasting
    last: requests.PodState | None = None
    said_at = 0.0
    while True:
        # Looked at before the reports are read, so that an end comes after all that led to it.
        state = _state(pod, is_on_a_volume, last)
        transfer_server.growing_files(str(pod.layout.root), request.have)
        if state != last or time.monotonic() - said_at > _HEARTBEAT:
            unchanged = last and last["stored"] == state["stored"]
            say(state={**state, "stored": None} if unchanged else state)
            last, said_at = state, time.monotonic()
        sys.stdout.buffer.flush()
        if not state["alive"]:
            return
        time.sleep(_GLANCE)


def _attend(pod: PodFolder, request: requests.Attend) -> None:
    if pod.pid(Role.RESTART_LOOP):
        pod.heard.touch()
        say(sent=(pod.layout.root / request.last).exists())


def _dismiss(pod: PodFolder, request: requests.Dismiss) -> None:
    pod.dismissed.touch()


def _pin(pod: PodFolder, request: requests.Pin) -> None:
    for turn in range(5):
        name = str(pod.newest()) if turn else request.name
        with contextlib.suppress(FileNotFoundError, DamagedError):
            outbox = pod.pin(name, "client")
            pinned = requests.PinnedCheckpoint(
                name=name,
                folder=str(outbox),
                manifest=(outbox / f"{name}.json").read_text(),
                sizes={path.name: path.stat().st_size for path in outbox.iterdir()},
            )
            return say(**pinned)


def _leave(pod: PodFolder, request: requests.Leave) -> None:
    for role in (Role.RESTART_LOOP, Role.UPLOADER):
        pod.signal(role, signal.SIGKILL)
    Path(pod.plan().secrets).unlink(missing_ok=True)
    if request.finished:
        shutil.rmtree(pod.layout.root, ignore_errors=True)


_HANDLERS: dict[type[requests.AgentRequest], Callable[[PodFolder, Any], None]] = {
    requests.Adopt: _adopt,
    requests.Hello: _hello,
    requests.Prove: _prove,
    requests.Start: _start,
    requests.Stop: _stop,
    requests.Evict: _evict,
    requests.Die: _die,
    requests.Follow: _follow,
    requests.Attend: _attend,
    requests.Dismiss: _dismiss,
    requests.Pin: _pin,
    requests.Leave: _leave,
}


def _answer(asked: dict[str, Any]) -> None:
    (kind,) = (kind for kind in _HANDLERS if requests.name_of(kind) == asked["do"])
    request = kind(*(asked[field] for field in kind._fields))
    _HANDLERS[kind](PodFolder(Path(asked["folder"])), request)


if __name__ == "__main__":
    try:
        _answer(json.loads(sys.stdin.buffer.readline()))
    except OSError as failure:
        sys.exit(str(failure))
