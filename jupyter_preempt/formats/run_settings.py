"""`run.json`: the settings of a run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path

from .json_files import read_json, write_json

AUTO = "auto"  # For a profile's key that takes a path, or `true`.


@dataclass(frozen=True)
class RunSettings:
    """What `resume` may change, and which therefore lives beside the bundle. Times are seconds."""

    every_steps: int | None = None
    every_seconds: float | None = None
    keep: int = 3
    time: float | None = None
    max_time: float | None = None
    max_idle: float | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    launch: str | None = None  # The only one that may start attempts.
    settled: int = 0  # The attempts before the last resume, which count towards no limit.
    drilled: list[int] = field(default_factory=list)
    max_restarts: int | None = None
    gpus: int = 0
    nodes: int = 1
    ranks: int = 1  # Processes on each node.
    notice: float | None = None  # What an eviction gives, where only the submit can know it.
    scratch: str | None = None
    away: bool = False  # The notebook's folder is on another machine.
    may_lose_its_folder: bool = False  # The job's folder goes with its worker.
    inputs: dict[str, str] = field(default_factory=dict)  # By their place in the working folder.
    fingerprints: dict[str, str | None] = field(default_factory=dict)  # Of those given by --data.
    watch: list[str] = field(default_factory=list)
    image: str | None = None
    image_python: str | None = None
    isolated: bool = False  # It has packages of its own, which an inherited PYTHONPATH would hide.
    bin: str | None = None  # A folder to put first on the PATH.
    swept: dict[str, str] = field(default_factory=dict)  # A sweep's values, as Python literals.
    max_parallel: int | None = None  # Of the sweep's members.

    @classmethod
    def read(cls, *paths: Path) -> RunSettings:
        """The settings in the first of these files that exists."""
        for path in paths:
            if path.exists():
                stored = read_json(path)
                return cls(**{k: v for k, v in stored.items() if k in cls.__dataclass_fields__})
        return cls()

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))
