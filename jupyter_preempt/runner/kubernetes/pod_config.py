"""What a pod is told through its ConfigMap, where it finds things, and what its exit status means."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...formats.json_files import read_json

GIVEN = "/preempt/given"  # The ConfigMap.
RUNTIME = f"{GIVEN}/runtime.zip"  # The runner of the release that made the launch.
SECRETS = "/preempt/secrets/secrets.json"
OWN = "/preempt/own"  # The pod's own disk: its home, and what only it needs to know.
VOLUME = "/volume"  # The claim, or else more of the pod's own disk.
ROOT = f"{VOLUME}/jupyter-preempt"

# Environment variables.
POD_NAME = "JUPYTER_PREEMPT_POD_NAME"
POD_ADDRESS = "JUPYTER_PREEMPT_POD_ADDRESS"

# Exit statuses, besides 0 and `formats.LEFT_ON_NOTICE`. Any other says that it could not start.
NO_CLIENT = 69
OVER = 70  # It has failed, was cancelled, or is at a limit. Its reports say which.

READY = (
    "ready"  # A file in the job's folder, which the client sends last to a pod that waits for it.
)


@dataclass(frozen=True)
class PodConfig:
    """The content of a launch's ConfigMap."""

    job: str
    tag: str
    number: int  # Of the launch. An earlier one gives way to a later one.
    settings: dict[str, Any]
    image: str
    linger: float
    on_claim: bool = False
    storage: str | None = None
    parcel: str = ""  # The archive in the bucket that has the bundle.
    packages: dict[str, str] | None = None
    storage_packages: dict[str, str] | None = None
    downloads: dict[str, str] = field(default_factory=dict)  # Addresses, by the input's name.

    @classmethod
    def read(cls) -> PodConfig:
        return cls(**read_json(Path(GIVEN, "order.json")))

    @property
    def folder(self) -> Path:
        return Path(ROOT, "jobs", self.job)
