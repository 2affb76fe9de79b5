"""Starts the processes of a job with several ranks, and ends them all when one dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats.bundle import Bundle
from ...formats.errors import PreemptError
from ...formats.json_files import read_json, write_json
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import RENDEZVOUS
from ...formats.secrets import Secrets
from ..checkpointing import rank_coordinator
from ..system import proc
from ..workdir.working_folder import Workdir
from . import processes
from .output import Output

# "NODE_NUMBER FIRST_ADDRESS ATTEMPT_MARK", for where Slurm's variables are absent.
NODE = "JUPYTER_PREEMPT_NODE"
_PLAN_FILE = "ranks.json"
_PATIENCE = 600.0


def _rendezvous() -> tuple[int, str | None, str]:
    """This node's number, the first node's address, and what tells this attempt from others."""
    if NODE in os.environ:
        node, address, mark = os.environ[NODE].split()
        return int(node), address, mark
    step = (os.environ.get(f"SLURM_{n}", "0") for n in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    # `srun` runs on the first node, and each node knows the address that it was called from.
    first = os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
    return int(os.environ.get("SLURM_PROCID", 0)), first, ".".join(step)


def node_number(settings: RunSettings) -> int:
    """This node's place among the job's nodes. The first is 0."""
    return _rendezvous()[0] if settings.nodes > 1 else 0


def _attempt_mark() -> str:
    return _rendezvous()[2]


def _first_node(settings: RunSettings) -> str:
    return str(_rendezvous()[1]) if settings.nodes > 1 else "127.0.0.1"


def _free_ports(count: int, host: str) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [port.getsockname()[1] for port in held]


def _meeting_place(attempt: Path, nodes: int) -> str:
    """A private folder for torch's `FileStore`. Empty if it would lack the locks that that needs."""
    folder = attempt / "scratch" / "rendezvous"
    if nodes > 1 and not proc.shares_locks_between_hosts(os.path.realpath(attempt)):
        return ""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(folder / "probe", "w") as probe:
            fcntl.flock(probe, fcntl.LOCK_EX)
    except OSError:
        return ""
    return str(folder)


class RankLauncher:
    """Runs this node's ranks except rank 0. On the first node it also follows the other nodes."""

    def __init__(
        self, layout: RunLayout, settings: RunSettings, number: int, plan: Any = None
    ) -> None:
        self._layout = layout
        self._settings = settings
        self._number = number
        self._node = node_number(settings)
        self._children: list[subprocess.Popen[bytes]] = []
        self._pumps: list[threading.Thread] = []
        self._connections: list[Any] = []
        self._node_statuses: list[int] = []  # Of the other nodes.
        host = "" if settings.nodes > 1 else "127.0.0.1"
        self._plan = plan or {
            "ports": _free_ports(3, host),
            "key": secrets.token_hex(),
            "meeting_place": _meeting_place(layout.attempt(number), settings.nodes),
        }
        if settings.nodes > 1 and not plan:
            if not _rendezvous()[1]:
                raise PreemptError("it needs several nodes, so start it with `sbatch`")
            accept = rank_coordinator.listen(
                host, self._plan["ports"][0], self._plan["key"], settings.nodes - 1
            )
            threading.Thread(target=self._follow, args=(accept,), daemon=True).start()

    def variables(self, local: int, tracked: bool) -> dict[str, str]:
        """A rank's environment, as `torchrun` sets it. `torchrun` itself reads those with `PET_`."""
        settings, (_, coordinator_port, torch_port) = self._settings, self._plan["ports"]
        host, node = _first_node(settings), self._node
        shared = {"MASTER_ADDR": host, "MASTER_PORT": torch_port, "NODE_RANK": node}
        shared["NNODES"] = settings.nodes
        found = {
            **shared,
            **{f"PET_{name}": value for name, value in shared.items()},
            "RANK": node * settings.ranks + local,
            "WORLD_SIZE": settings.nodes * settings.ranks,
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": settings.ranks,
            "GROUP_RANK": node,
            "TORCHELASTIC_RUN_ID": "preempt",  # Lightning would start processes of its own.
        }
        found[RENDEZVOUS] = f"{found['RANK']} {found['WORLD_SIZE']} {self._plan['meeting_place']}"
        if tracked and settings.nodes * settings.ranks > 1:
            found[rank_coordinator.ADDRESS] = f"{host} {coordinator_port} {self._plan['key']}"
        if not settings.gpus:  # Or each of Accelerate's ranks would train by itself.
            found["ACCELERATE_USE_CPU"] = "true"
        return {name: str(value) for name, value in found.items()}

    def start(self, starter: processes.ProcessStarter, hidden: Secrets) -> None:
        if self._settings.nodes > 1 and not self._node:
            path = self._layout.attempt(self._number) / _PLAN_FILE
            write_json(path, {"step": _attempt_mark(), **self._plan}, mode=0o600)
        for local in range(0 if self._node else 1, self._settings.ranks):
            variables = self.variables(local, starter.tracked)
            child = starter.start_job(variables)
            log = Output(self._layout.log(self._number, int(variables["RANK"])), hidden, echo=False)
            self._children.append(child)
            self._pumps.append(threading.Thread(target=_copy, args=(child, log), daemon=True))
            self._pumps[-1].start()

    def _follow(self, accept: Callable[[], list[Any]]) -> None:
        from multiprocessing.connection import wait

        self._connections = accept()
        waiting = list(self._connections)
        while waiting:
            ready: list[Any] = wait(waiting)
            for line in ready:
                waiting.remove(line)
                try:
                    self._node_statuses.append(line.recv())
                except (EOFError, OSError):
                    self._node_statuses.append(-signal.SIGKILL)

    def status(self) -> int | None:
        """The exit status of a rank that has failed; 0 once all have succeeded; None until either."""
        codes = [*(child.poll() for child in self._children), *self._node_statuses]
        absent = 0 if self._node else self._settings.nodes - 1 - len(self._node_statuses)
        return next(filter(None, codes), None if absent or None in codes else 0)

    def give_notice(self) -> None:
        for child in self._children:
            if child.poll() is None:
                processes.give_notice(child.pid)
        self._tell("notice")

    def _tell(self, message: str) -> None:
        for line in self._connections:
            with contextlib.suppress(OSError):
                line.send(message)

    def end(self) -> None:
        self._tell("end")
        for child in self._children:
            child.kill()
            child.wait()
        for pump in self._pumps:
            pump.join(1)


def _copy(child: subprocess.Popen[bytes], log: Output) -> None:
    assert child.stdout
    while log.pump(child.stdout.fileno()):
        pass
    log.drain([])


def _find_plan(layout: RunLayout) -> tuple[int, dict[str, Any]]:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        for number in layout.attempt_numbers()[-1:]:
            # On NFS, listing the folder shows a new file sooner than asking for it does.
            if _PLAN_FILE in os.listdir(layout.attempt(number)):
                plan = read_json(layout.attempt(number) / _PLAN_FILE)
                if plan["step"] == _attempt_mark():
                    return number, plan
        time.sleep(0.1)
    raise PreemptError(f"The first node has not started the job. Do the nodes share {layout.root}?")


def serve_node(bundle: Bundle, layout: RunLayout, settings: RunSettings) -> None:
    """Run the ranks of a node other than the first, until the first node ends the attempt."""
    number, plan = _find_plan(layout)
    line = rank_coordinator.dial(_first_node(settings), plan["ports"][0], plan["key"])
    launcher, hidden = (
        RankLauncher(layout, settings, number, plan),
        Secrets.from_environment(settings.secrets),
    )
    signal.signal(signal.SIGTERM, lambda *_: launcher.give_notice())
    workdir = Workdir.of(layout, bundle.manifest(), settings, None)
    launcher.start(
        processes.ProcessStarter(bundle, layout, settings, number, workdir, None), hidden
    )
    told = False
    with contextlib.suppress(EOFError, OSError):
        while True:
            if not told and (status := launcher.status()) is not None:
                told = True
                line.send(status)
            if line.poll(0.05):
                if line.recv() == "end":
                    break
                launcher.give_notice()
    launcher.end()
