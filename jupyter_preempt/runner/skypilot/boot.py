"""What a managed job runs. SkyPilot starts it again on each machine that replaces a lost one.

Its argument is a folder with `order.json`, `terms.json`, `secrets.json` and this runner.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from ...formats import bucket_mail as mail
from ...formats.atomic_files import replacing
from ...formats.bucket_mail import MachineReport, Terms
from ...formats.errors import PreemptError
from ...formats.json_files import read_json
from ..pod.bucket_uploader import ONLY_WAY_HOME
from ..pod.folder import UNSTARTABLE, PodFolder, Role
from ..remote.programs import module_command
from ..unattended.leader import Leader
from ..unattended.pod_config import OVER, POD_ADDRESS, PodConfig
from . import credentials, limits, nodes
from .machine import MachineFiles, stop

_OUT_OF_TOUCH = 60.0
_LAST_REPORT = 15.0
# If the controller has died, SkyPilot has an idle machine delete itself, which takes SkyPilot's role.
_POWER_OFF_LATER = ("sudo", "-n", "shutdown", "-h", "+15")


def _place() -> str:
    told = json.loads(os.environ.get("SKYPILOT_CLUSTER_INFO", "{}"))
    parts = [str(told.get("cloud", "")).lower(), told.get("region"), told.get("zone")]
    return "/".join(filter(None, parts))


def _clear(config: PodConfig) -> None:
    """A node of a cluster may have served the job before, and may serve other users too."""
    root = Path(config.root)
    if root.is_symlink() or (root.exists() and root.stat().st_uid != os.getuid()):
        raise PermissionError(f"{root} belongs to somebody else")
    for role in (Role.RESTART_LOOP, Role.ATTEMPT, Role.UPLOADER):
        if PodFolder(config.folder).pid(role) != os.getpid():
            PodFolder(config.folder).signal(role, signal.SIGKILL)
    if root.exists():  # On a shared disk, a machine that was given up may still be writing there.
        shutil.rmtree(root.rename(f"{root}-{uuid.uuid4().hex[:8]}"), ignore_errors=True)


class RentedLeader(Leader):
    """A restart loop that takes its orders from the bucket, and keeps the job's limits itself."""

    def __init__(self, config: PodConfig, given: Path, others: nodes.OtherNodes | None) -> None:
        self._others = others
        self._given, self._terms = given, Terms(**read_json(given / "terms.json"))
        self._first = MachineReport(_place(), since=time.time(), until=time.time())
        cloud = self._first.place.split("/")[0]
        notice = self._terms.notices.get(cloud)
        config = dataclasses.replace(config, settings={**config.settings, "notice": notice})
        super().__init__(config, f"{config.tag}-{int(time.time())}-{uuid.uuid4().hex[:6]}")
        self._set_plan(cloud=cloud if notice else None, notice_url=self._terms.notice_url)
        self._files = MachineFiles(self._pod)
        self._mailbox: subprocess.Popen[bytes] | None = None
        (self._pod.path / ONLY_WAY_HOME).touch()

    def serve(self) -> int:
        if why := limits.reason_to_stop(self._terms, 0.0, 0.0, time.time()):
            print(f"The job does not start: {why}.", file=sys.stderr)
            return OVER
        for watch in (self._keep_the_mailbox_open, self._keep_the_limits):
            threading.Thread(target=watch, daemon=True).start()
        if self._others:
            reactions = self._doom, lambda: stop(self._pod, UNSTARTABLE, at_once=True)
            threading.Thread(target=self._others.follow, args=reactions, daemon=True).start()
        status = super().serve()
        self._say_goodbye(str(self.why))
        return status

    def _keep_the_mailbox_open(self) -> None:
        while not (python := self._inputs.storage_python):
            time.sleep(0.05)
        words = self._config.tag, self._given / "terms.json", mail.as_text(self._first), os.getpid()
        command = module_command(python, "runner.skypilot.mailbox", self._config.folder, *words)
        while True:
            with contextlib.suppress(OSError):
                self._mailbox = subprocess.Popen(command, stdin=subprocess.DEVNULL)
                if not self._mailbox.wait():
                    return
            time.sleep(5)

    def _keep_the_limits(self) -> None:
        pod, terms, since = self._pod, self._terms, self._first.since
        price = mail.price_at(terms.prices, self._first.place)
        used, earlier, heard, stopped = since, 0.0, 0.0, None
        while True:
            now = time.time()
            with contextlib.suppress(OSError, ValueError):
                heard = self._files.contact.stat().st_mtime
                earlier = float(self._files.contact.read_text())
            if pod.pid(Role.ATTEMPT) and self._claimed and now - heard < _OUT_OF_TOUCH:
                used = max(used, heard)
            spent = earlier + price * (now - since) / 3600
            if not stopped and (why := limits.reason_to_stop(terms, spent, price, now)):
                stopped = now
                with contextlib.suppress(OSError):
                    stop(pod, why)
            if stopped and now - stopped > limits.TO_SAVE:
                pod.signal(Role.ATTEMPT, signal.SIGKILL)
            if why := limits.reason_to_give_up(terms, used, now):
                print(f"The machine gives up: {why}.", file=sys.stderr)
                self._say_goodbye(why)
                _leave(self._config, self._given, self._others, OVER)
            time.sleep(0.25)

    def _say_goodbye(self, why: str) -> None:
        with contextlib.suppress(OSError), replacing(self._files.over) as file:
            file.write(why.encode())
        deadline = time.monotonic() + _LAST_REPORT
        while self._mailbox and self._mailbox.returncode is None:
            if time.monotonic() > deadline:
                return self._mailbox.kill()
            time.sleep(0.05)


def _leave(config: PodConfig, given: Path, others: nodes.OtherNodes | None, status: int) -> None:
    with contextlib.suppress(OSError):
        if not _node() and (not others or others.has_the_folder()):
            _clear(config)
    with contextlib.suppress(OSError):
        if Terms(**read_json(given / "terms.json")).aws_profile is not None:
            subprocess.run(_POWER_OFF_LATER, stdin=subprocess.DEVNULL, capture_output=True)
    shutil.rmtree(given, ignore_errors=True)
    sys.stderr.flush()
    os._exit(status)  # The thread that echoes the log may hold the lock of the output.


def _node() -> int:
    return int(os.environ.get("SKYPILOT_NODE_RANK", 0))


def _serve(config: PodConfig, given: Path, others: nodes.OtherNodes | None) -> int:
    terms = Terms(**read_json(given / "terms.json"))
    credentials.check(terms)
    if node := _node():
        nodes.serve_other_node(config, node, terms, cloud=_place().split("/")[0])
        return 0
    _clear(config)
    Path(config.root).parent.mkdir(parents=True, exist_ok=True)
    os.mkdir(config.root, 0o700)
    if others:
        os.environ[POD_ADDRESS] = nodes.first_address()
        others.gather()
    return RentedLeader(config, given, others).serve()


def main(given: Path) -> None:
    order = {**read_json(given / "order.json"), "secrets": str(given / "secrets.json")}
    config, status = PodConfig(**order), 1
    others = nodes.OtherNodes(config) if config.settings["nodes"] > 1 else None
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # Where SkyPilot runs on Slurm, the allocation is not the runner's.
    try:
        status = _serve(config, given, others)
    except PreemptError as error:
        print(error, file=sys.stderr)
    except OSError as error:
        print(
            f"The machine cannot go on: {error}. Check that user {os.getuid()} can write to "
            f"{config.root}, and that there is room.",
            file=sys.stderr,
        )
    _leave(config, given, others, status)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
