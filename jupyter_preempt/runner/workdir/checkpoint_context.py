"""The parts of an attempt that are needed to commit a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...formats.checkpoints import Checkpoints
from ...formats.event_log import EventSink
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from .working_folder import Workdir


@dataclass(frozen=True)
class CheckpointContext:
    """Where an attempt's checkpoints go, which files they cover, and where they are reported."""

    layout: RunLayout
    attempt: int
    checkpoints: Checkpoints
    workdir: Workdir
    settings: RunSettings
    events: EventSink
    warn: Callable[[str], object]

    @property
    def attempt_folder(self) -> Path:
        """The folder with this attempt's own files, such as its log."""
        return self.layout.attempt(self.attempt)

    def checkpoint_name(self, number: int) -> str:
        """The name of this attempt's checkpoint of that number, counted from 1."""
        return f"{self.attempt:04}-{number:06}"
