"""The files and folders of a run."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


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
        """A link to the working folder."""
        return self.root / "work"

    @property
    def undo(self) -> Path:
        """The journal of the job's changes to files outside its working folder."""
        return self.root / "undo"

    @property
    def reads(self) -> Path:
        """The record of the files that the job has read."""
        return self.root / "reads"

    @property
    def mapped(self) -> Path:
        """The list of files elsewhere that the job has mapped into memory to write into them."""
        return self.root / "mapped"

    @property
    def displaced(self) -> Path:
        """What such files held before the last resume put them back."""
        return self.root / "displaced"

    @property
    def aliases(self) -> Path:
        """The list of links that resumes have put in place of names made from the clock."""
        return self.root / "aliases.json"

    @property
    def untraced(self) -> Path:
        """The file that says why the job has to run without its file tracer, if it has to."""
        return self.root / "untraced"

    def attempt(self, number: int) -> Path:
        return self.root / "attempts" / str(number)

    def events(self, number: int) -> Path:
        return self.attempt(number) / "events.jsonl"

    def metrics(self, number: int) -> Path:
        return self.attempt(number) / "metrics.jsonl"

    def displays(self, number: int) -> Path:
        """The attempt's rich outputs."""
        return self.attempt(number) / "displays.jsonl"

    def exec_requests(self, number: int) -> Path:
        """The folder in which `preempt exec` hands cells to the attempt."""
        return self.attempt(number) / "exec"

    def trail(self, number: int) -> Path:
        """The numbers of some of the attempt's steps, which a resume compares its own with."""
        return self.attempt(number) / "trail.jsonl"

    def again(self, number: int) -> Path:
        """The file by which an attempt that has ended asks for the next to start at once."""
        return self.attempt(number) / "again"

    def log(self, number: int, rank: int = 0) -> Path:
        return self.attempt(number) / (f"rank-{rank}.log" if rank else "output.log")

    def step_counter(self, number: int) -> Path:
        """The file with the attempt's step, as a native 64-bit integer: -1 before it is running."""
        return self.attempt(number) / "step"

    def notice(self, number: int) -> Path:
        """The file that asks an attempt to leave, for a process that cannot send it a signal."""
        return self.attempt(number) / "notice"

    def begun(self, number: int) -> Path:
        """The file whose time is when a command began, by the clock of the file system."""
        return self.attempt(number) / "begun"

    def hidden(self, number: int) -> Path:
        """The list of folders that the attempt's set-up is not to see."""
        return self.attempt(number) / "hidden.json"

    def stopped(self, number: int) -> Path:
        """The file that says that the attempt was killed because it must not go on."""
        return self.attempt(number) / "stopped"

    def superseded(self, number: int) -> bool:
        """Whether a later attempt has started. NFS would remember that its name was not there."""
        return number + 1 in self.attempt_numbers()

    def attempt_numbers(self) -> list[int]:
        try:
            names = os.listdir(self.root / "attempts")
        except FileNotFoundError:
            return []
        return sorted(int(name) for name in names if name.isdecimal())
