"""The interface that every backend has."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..model.records import JobRecord, Launch
from ..model.rules import Observation
from ..model.spec import Spec
from ..runner.formats import PreemptError


class RefusedError(PreemptError):
    """The backend has answered no. Asking again will not help."""


class NoAnswerError(PreemptError):
    """The backend did not answer. What was asked may or may not have happened."""


@dataclass(frozen=True)
class Target:
    """One launch of one job."""

    job: JobRecord
    launch: Launch
    folder: Path
    secrets: Path
    environment: dict[str, str]

    @property
    def command(self) -> list[str]:
        program = str(self.folder / "bundle" / "job.py")
        options = ["--run", str(self.folder), "--secrets", str(self.secrets)]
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
    def check(self, spec: Spec, environment: dict[str, str]) -> list[str]:
        """Raise if the job could never run here. Returns what the user should know."""

    @abc.abstractmethod
    def submit(self, target: Target) -> str:
        """Start the launch, marked with its tag, and return a handle for it."""

    @abc.abstractmethod
    def poll(self, targets: Sequence[Target]) -> list[Observation]:
        """One observation for each. A launch with no handle yet is looked for by its tag."""

    @abc.abstractmethod
    def cancel(self, target: Target, force: bool) -> None:
        """End the launch for good: with notice, or at once."""

    @abc.abstractmethod
    def evict(self, target: Target, notice: bool) -> None:
        """Send the running attempt a notice, or kill it."""
