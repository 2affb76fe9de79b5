"""What home asks of a pod, one request for each run. The wire is that of `far`."""

from __future__ import annotations

import contextlib
import json
import shutil
import signal
import sys
import time
from pathlib import Path

from ...formats.pieces import DamagedError
from ..remote import transfer_server
from ..remote.programs import module_command
from ..remote.transfer_server import Request, say
from .folder import CANCELLED, PodFolder

_GLANCE = 0.05
_HEARTBEAT = 1.0


def adopt(pod: PodFolder, request: Request) -> None:
    """Make the folder this machine's. What a machine left that has since been replaced is dropped."""
    owner = pod.owner.read_text() if pod.owner.exists() else None
    if owner != request["machine"]:
        for role in ("watchdog", "steward", "guard", "courier"):
            pod.signal(role, signal.SIGKILL)
        root, numbers = pod.layout.root, pod.layout.attempt_numbers()
        if owner != request["previous"] or max(numbers, default=0) < request["attempts"]:
            for name in ("attempts", "launches", "work"):
                shutil.rmtree(root / name, ignore_errors=True)
            for path in (
                *pod.layout.checkpoints.glob("*.json"),
                root / "work.json",
                root / "copies.json",
            ):
                path.unlink(missing_ok=True)
        for path in (pod.stop, pod.stored, pod.delivered):
            path.unlink(missing_ok=True)
        for outbox in pod.path.glob("outbox-*"):
            shutil.rmtree(outbox)
        (root / "launches").mkdir(exist_ok=True)
        pod.owner.write_text(request["machine"])


def hello(pod: PodFolder, request: Request) -> None:
    pod.heard.touch()
    if request["watchdog"] and not pod.pid("watchdog"):
        pod.spawn(
            "watchdog",
            module_command(
                None, "runner.pod.watchdog", pod.layout.root, json.dumps(request["watchdog"])
            ),
        )


def start(pod: PodFolder, request: Request) -> None:
    undelivered = pod.plan().storage and not pod.delivered.exists()
    if not pod.pid("steward") and (undelivered or not pod.ended()):
        if request["only_deliver"] and not pod.stop.exists():
            pod.stop.write_text(request["only_deliver"])
        pod.spawn("steward", module_command(None, "runner.pod.restart_loop", pod.layout.root))


def stop(pod: PodFolder, request: Request) -> None:
    pod.stop.write_text(CANCELLED)
    pod.signal("guard", signal.SIGKILL if request["force"] else signal.SIGTERM)


def evict(pod: PodFolder, request: Request) -> None:
    if request["worker"] in (None, str(pod.pid("guard"))):
        pod.signal("guard", signal.SIGTERM if request["notice"] else signal.SIGKILL)


def follow(pod: PodFolder, request: Request) -> None:
    """Reports as they grow, and a line of state when that changes or a second has passed."""
    have, root = request["have"], str(pod.layout.root)
    last, said_at, lasting = None, 0.0, pod.plan().lasting
    on_volume: str | None = None
    while True:
        # Looked at before the reports are read, so that an end comes after all that led to it.
        state = {"alive": bool(pod.pid("steward")), "newest": pod.newest(), "stored": None}
        with contextlib.suppress(FileNotFoundError):
            if not lasting:
                state["stored"] = pod.stored.read_text()
            elif name := state["newest"]:
                if not (last and last["stored"] and last["newest"] == name):
                    manifest = pod.checkpoints.path(str(name)).read_text()
                    on_volume = json.dumps({"name": name, "manifest": manifest})
                state["stored"] = on_volume
        transfer_server.growing_files(root, have)
        if state != last or time.monotonic() - said_at > _HEARTBEAT:
            unchanged = last and last["stored"] == state["stored"]
            say(state={**state, "stored": None if unchanged else state["stored"]})
            last, said_at = state, time.monotonic()
        sys.stdout.buffer.flush()
        if not state["alive"]:
            return
        time.sleep(_GLANCE)


def attend(pod: PodFolder, request: Request) -> None:
    """Says whether the steward is there yet, and tells it that somebody listens."""
    if pod.pid("steward"):
        pod.heard.touch()
        say(sent=(pod.layout.root / request["last"]).exists())


def die(pod: PodFolder, request: Request) -> None:
    """With no notice. A Kubernetes pod ends with its steward."""
    if request["worker"] in (None, str(pod.pid("guard"))):
        pod.signal("steward", signal.SIGKILL)


def dismiss(pod: PodFolder, request: Request) -> None:
    pod.dismissed.touch()


def pin(pod: PodFolder, request: Request) -> None:
    """On a slow line, the one that is asked for may always be pruned by now. Then it is the newest."""
    for turn in range(5):
        name = pod.newest() if turn else request["name"]
        with contextlib.suppress(FileNotFoundError, DamagedError):
            outbox = pod.pin(str(name), "home")
            sizes = {path.name: path.stat().st_size for path in outbox.iterdir()}
            manifest = (outbox / f"{name}.json").read_text()
            return say(name=name, folder=str(outbox), manifest=manifest, sizes=sizes)


def leave(pod: PodFolder, request: Request) -> None:
    """All is safe. A machine that stays keeps no secret, and nothing of a job that has succeeded."""
    for role in ("steward", "courier"):
        pod.signal(role, signal.SIGKILL)
    Path(pod.plan().secrets).unlink(missing_ok=True)
    if request["finished"]:
        shutil.rmtree(pod.layout.root, ignore_errors=True)


if __name__ == "__main__":
    asked = json.loads(sys.stdin.buffer.readline())
    try:
        globals()[asked["do"]](PodFolder(Path(asked["folder"])), asked)
    except OSError as failure:
        sys.exit(str(failure))
