"""What an unattended pod is told, and what its exit status means."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

POD_ADDRESS = "JUPYTER_PREEMPT_POD_ADDRESS"  # An environment variable, for a job of several pods.

# Exit statuses, besides 0 and `formats.LEFT_ON_NOTICE`. Any other says that it could not start.
NO_CLIENT = 69
OVER = 70  # It has failed, was cancelled, or is at a limit. Its reports say which.

# A file in the job's folder, which the client sends last to a pod that waits for it.
READY = "ready"


@dataclass(frozen=True)
class PodConfig:
    """All that a launch's pods need in order to fetch the rest."""

    job: str
    tag: str
    number: int  # Of the launch. An earlier one gives way to a later one.
    settings: dict[str, Any]
    image: str
    linger: float
    root: str  # It holds the job's folder, its data and its environments.
    secrets: str  # The path of a file.
    on_claim: bool = False
    storage: str | None = None
    parcel: str = ""  # The archive in the bucket that has the bundle.
    packages: dict[str, str] | None = None
    storage_packages: dict[str, str] | None = None
    downloads: dict[str, str] = field(default_factory=dict)  # Addresses, by the input's name.

    @property
    def folder(self) -> Path:
        return Path(self.root, "jobs", self.job)
