"""The files of a run: their names, their version, and how they are written and read."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

FORMAT = 1

# How an attempt ended, as its `exit` event says.
SUCCEEDED = "succeeded"
FAILED = "failed"
EVICTED = "evicted"
KILLED = "killed"
TIME_LIMIT = "time-limit"
MAX_TIME = "max-time"
SUPERSEDED = "superseded"

# Environment variables through which an attempt's processes find their run.
BUNDLE = "JUPYTER_PREEMPT_BUNDLE"
RUN = "JUPYTER_PREEMPT_RUN"
ATTEMPT = "JUPYTER_PREEMPT_ATTEMPT"
SCRATCH = "JUPYTER_PREEMPT_SCRATCH"
STAGE = "JUPYTER_PREEMPT_STAGE"  # Set when the job runs on its node's own disk.

AUTO = "auto"  # For a profile's key that takes a path, or `true`.
OUT_OF_MEMORY = "The job ran out of memory. Resume it with a larger --mem."

LEFT_ON_NOTICE = 75  # EX_TEMPFAIL: the exit status of an attempt that should be started again.


class PreemptError(Exception):
    """A problem that the user can fix. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback.
        return [str(self)]


class NewerFormatError(PreemptError):
    """A file comes from a later release. It is left as it is."""


@dataclass(frozen=True)
class RunLayout:
    """Where a run keeps what. A job's folder is a run folder with a record in it."""

    root: Path

    @property
    def settings(self) -> Path:
        return self.root / "run.json"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def work(self) -> Path:
        return self.root / "work"

    def attempt(self, number: int) -> Path:
        return self.root / "attempts" / str(number)

    def events(self, number: int) -> Path:
        return self.attempt(number) / "events.jsonl"

    def metrics(self, number: int) -> Path:
        return self.attempt(number) / "metrics.jsonl"

    def log(self, number: int, rank: int = 0) -> Path:
        return self.attempt(number) / (f"rank-{rank}.log" if rank else "output.log")

    def gauge(self, number: int) -> Path:
        """A native 64-bit integer: the step that the attempt is at, or -1 before it is running."""
        return self.attempt(number) / "step"

    def notice(self, number: int) -> Path:
        """Made by one who shares the folder but cannot signal the attempt, to ask it to leave."""
        return self.attempt(number) / "notice"

    def superseded(self, number: int) -> bool:
        """Whether a later attempt has started."""
        return self.attempt(number + 1).exists()

    def attempt_numbers(self) -> list[int]:
        try:
            names = os.listdir(self.root / "attempts")
        except FileNotFoundError:
            return []
        return sorted(int(name) for name in names if name.isdecimal())


@dataclass(frozen=True)
class RunSettings:
    """What `resume` may change, and which therefore lives beside the bundle. Times are seconds."""

    every_steps: int | None = None
    every_seconds: float | None = None
    keep: int = 3
    time: float | None = None
    max_time: float | None = None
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


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` whole or not at all."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with os.fdopen(os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_json(
    path: Path, content: dict[str, Any], mode: int = 0o666, fence: Callable[[], None] = lambda: None
) -> None:
    with replacing(path, mode) as file:
        fence()
        file.write(json.dumps({"format": FORMAT, **content}, indent=1).encode() + b"\n")
    sync_folder(path.parent)


def read_json(path: Path) -> dict[str, Any]:
    """Read a versioned file. Raises ValueError when it is damaged."""
    return parse_json(path.read_bytes(), path)


def parse_json(data: bytes, path: object) -> dict[str, Any]:
    content = json.loads(data)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError(f"{path} has no format version")
    version = content.pop("format")
    if version > FORMAT:
        raise NewerFormatError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade jupyter-preempt to open it."
        )
    return content
