"""The interface that every backend has."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..model.inventory import Inventory
from ..model.records import JobRecord, Launch
from ..model.rules import Observation
from ..model.spec import Spec
from ..sync.link import Link
from ..transport import Transport


@dataclass(frozen=True)
class Target:
    """One launch of one job."""

    job: JobRecord
    launch: Launch
    folder: Path  # Here. With a site, it mirrors the folder that the worker uses.
    secrets: dict[str, str]
    secrets_file: Path
    environment: dict[str, str]
    transport: Transport

    @property
    def link(self) -> Link | None:
        site = self.job.worker.site
        return Link(self.transport, site) if site else None

    @property
    def worker_folder(self) -> Path:
        site = self.job.worker.site
        return Path(site.folder(self.job.id)) if site else self.folder

    @property
    def worker_secrets(self) -> Path:
        site = self.job.worker.site
        return Path(site.secrets(self.job.id)) if site else self.secrets_file

    @property
    def command(self) -> list[str]:
        program = str(self.worker_folder / "bundle" / "job.py")
        options = ["--run", str(self.worker_folder), "--secrets", str(self.worker_secrets)]
        return [self.job.python, program, *options, "--launch", self.launch.tag]

    @property
    def output(self) -> Path:
        """Where the launch's own output goes. The job's goes to its attempt's log."""
        return self.folder / "launches" / f"{self.launch.tag}.log"

    def output_tail(self) -> str:
        try:
            return self.output.read_bytes()[-2000:].decode(errors="replace").strip()
        except FileNotFoundError:
            return ""


class Backend(abc.ABC):
    options: tuple[str, ...] = ()  # Those of `spec.BACKEND_OWN` that it uses.
    poll_seconds: tuple[float, float] = (0.0, 0.0)  # After a change, and when nothing happens.

    @abc.abstractmethod
    def check(self, spec: Spec, transport: Transport) -> list[str]:
        """Raise if the job could never run here. Returns what the user should know."""

    @abc.abstractmethod
    def inspect(self, transport: Transport) -> Inventory:
        """What there is, and what is free."""

    @abc.abstractmethod
    def submit(self, target: Target) -> str:
        """Start the launch, marked with its tag, and return a handle for it."""

    @abc.abstractmethod
    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        """One observation for each. They share a transport.

        A launch with no handle yet is looked for by its tag. Afterwards, the reports in each job's
        folder are at least as new as its observation.
        """

    @abc.abstractmethod
    def cancel(self, target: Target, force: bool) -> None:
        """End the launch for good: with notice, or at once."""

    @abc.abstractmethod
    def evict(self, target: Target, worker: str | None, notice: bool) -> None:
        """Send an attempt a notice, or kill it. `worker` is what the attempt has reported."""

    def script(self, target: Target) -> str | None:
        """What `submit` would hand over, for `--dry-run`."""
        return None

    def export(self, job: JobRecord, folder: Path) -> list[str] | None:
        """Add what submits an exported bundle by hand, and return the command to run there."""
        return None
