"""`pod/` in a job's folder on its machine: the plan, and which processes are ours."""

from __future__ import annotations

import contextlib
import enum
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ...formats.atomic_files import replacing
from ...formats.bundle import checkpoints_in
from ...formats.checkpoints import FINAL
from ...formats.event_log import Event, EventLog, events_of_kind
from ...formats.json_files import read_json
from ...formats.launch_events import LaunchEnded
from ...formats.run_layout import RunLayout
from ..system import proc

# Why a restart loop has ended, besides the verdicts of `restart_limits`.
CANCELLED = "it was cancelled"
DOOMED = "its machine is being taken away"
MAX_COST = "it has reached --max-cost"
REPLACED = "another machine has taken its place"
UNSTARTABLE = "it could not be started"

# An environment variable: where `pod/` is, if the job's folder serves several machines.
ELSEWHERE = "JUPYTER_PREEMPT_POD_FOLDER"


class Role(enum.Enum):
    """Our processes on a pod. A value is the name of a stored file, `VALUE.pid`."""

    WATCHDOG = "watchdog"
    RESTART_LOOP = "steward"
    ATTEMPT = "guard"  # The monitor of the running attempt.
    UPLOADER = "courier"


@dataclass(frozen=True)
class PodPlan:
    """`plan.json`: what the client tells a pod about running the job."""

    machine: str
    number: int  # Of this machine, among the job's.
    command: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    secrets: str = ""
    cloud: str | None = None
    notice_url: str | None = None
    storage: str | None = None
    storage_python: str | None = None
    lasting: bool = False  # The job's folder outlives the machine.


class PodFolder:
    """The files through which our processes on a pod find and signal each other."""

    def __init__(self, root: Path) -> None:
        self.layout = RunLayout(root)
        self.path = Path(os.environ.get(ELSEWHERE) or root / "pod")
        self.log_folder = root / "launches"
        self.checkpoints = checkpoints_in(root)
        self.owner = self.path / "owner"  # The name under which this machine serves the job.
        self.stop = self.path / "stop"  # Holds the reason.
        self.heard = self.path / "heard"  # The client touches it.
        self.dismissed = self.path / "dismissed"  # The client has the results.
        self.stored = self.path / "stored.json"  # The newest checkpoint in the bucket.
        self.delivered = self.path / "delivered"  # The job has ended, and the bucket has it all.

    def plan(self) -> PodPlan:
        return PodPlan(**read_json(self.path / "plan.json"))

    @property
    def log(self) -> Path:
        return self.log_folder / f"{self.owner.read_text()}.log"

    def note(self, event: Event) -> None:
        """Add an event to the launch's journal."""
        with (
            contextlib.suppress(OSError),
            contextlib.closing(EventLog(self.log.with_suffix(".jsonl"))) as log,
        ):
            log.emit(event)

    def ended(self) -> bool:
        return bool(events_of_kind(self.log.with_suffix(".jsonl"), LaunchEnded))

    def newest(self) -> str | None:
        names = [FINAL] if self.checkpoints.path(FINAL).exists() else self.checkpoints.names()
        return names[0] if names else None

    def pin(self, name: str, holder: str) -> Path:
        """Link a checkpoint's pieces into a folder where pruning does not reach them."""
        outbox = self.path / f"outbox-{holder}"
        if not (outbox / f"{name}.json").exists():
            shutil.rmtree(outbox, ignore_errors=True)
            outbox.mkdir()
            own, spare = self.checkpoints.pieces.folder, self.layout.root / "bundle/pieces"
            digests = self.checkpoints.manifest(name).digests()
            pieces = [own / d if (own / d).exists() else spare / d for d in digests]
            for source in (*pieces, self.checkpoints.path(name)):
                try:
                    os.link(source, outbox / source.name)
                except OSError:  # No hard links here. If it has been pruned, this raises too.
                    shutil.copyfile(source, outbox / source.name)
        return outbox

    def spawn(
        self, role: Role, command: list[str], output: IO[bytes] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a process in a session of its own, so that it outlives the connection."""
        with open(self.log, "ab") as log:
            child = subprocess.Popen(
                command,
                cwd=self.layout.root,
                stdin=options.pop("stdin", subprocess.DEVNULL),
                stdout=output or log,
                stderr=output or log,
                start_new_session=True,
                **options,
            )
        self.register(role, child.pid)
        return child

    def register(self, role: Role, pid: int) -> None:
        with replacing(self.path / f"{role.value}.pid") as file:
            file.write(f"{pid} {_identity(pid)}".encode())

    def has_started(self, role: Role) -> bool:
        """Whether such a process has ever run here."""
        return (self.path / f"{role.value}.pid").exists()

    def pid(self, role: Role) -> int | None:
        """The id of the live process with this role. A reused id is not mistaken for it."""
        with contextlib.suppress(OSError, ValueError):
            pid, identity = (self.path / f"{role.value}.pid").read_text().split(" ", 1)
            return int(pid) if _identity(int(pid)) == identity else None
        return None

    def signal(self, role: Role, number: signal.Signals) -> None:
        """Signal the process with this role. SIGKILL goes to its whole group."""
        if pid := self.pid(role):
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number == signal.SIGKILL else os.kill)(pid, number)


def _identity(pid: int) -> str | None:
    """What tells a live process from any other that has had its number.

    The host's name is no part of it: a cloud may set that some time after the boot.
    """
    process = proc.stat(pid)
    if process is None or process.is_zombie:
        return None
    return f"{process.started} {proc.boot_id()}"
