"""Warns early if the state cannot be saved within an eviction's notice, or will not fit the disk."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from ...formats.run_settings import RunSettings
from ..slurm.commands import clean_environment

_LARGER = 4  # Times.
_SHORTEST_NOTICE = 1.0  # A save that is quicker than this is not worth asking a scheduler about.


class Forecast:
    """Predicts the time and the space that checkpoints need, from the writes so far.

    An attempt's first checkpoint, or the first of a much larger state, also holds what will never
    change again, such as frozen weights. So where that one is too slow or too large, the next is taken
    at once, and is judged by what has changed in between, before it is written.
    """

    def __init__(self, settings: RunSettings, folder: Path, warn: Callable[[str], object]) -> None:
        self._settings = settings
        self._folder = folder
        self._warn = warn
        self._ranks = settings.ranks * settings.nodes
        self._largest = 0, 0.0  # The bytes and seconds of this rank's largest write so far.
        self._small_ones = 0  # The checkpoints on the disk that are of a much smaller state.
        self._written = 0
        self._told_of_the_disk = False
        self.misses_notice = False

    @functools.cached_property
    def _notice(self) -> float | None:
        return self._settings.notice or _slurms_notice()

    def _is_too_slow(self, seconds: float) -> bool:
        return seconds > _SHORTEST_NOTICE and seconds > (self._notice or seconds)

    def _is_of_a_larger_state(self, size: int) -> bool:
        """The time of a small write is mostly what any write takes, and says nothing of a large one."""
        return size > _LARGER * self._largest[0]

    def after_a_write(self, size: int, seconds: float) -> bool:
        """Note what a write cost. Returns whether the next checkpoint is wanted at once."""
        is_the_first, keep = self._is_of_a_larger_state(size), self._settings.keep
        self._small_ones = min(self._written, keep) if is_the_first else self._small_ones
        self._written = 1 if is_the_first else self._written + 1
        self._small_ones = max(min(self._small_ones, keep - self._written), 0)
        self._largest = max(self._largest, (size, seconds))
        fills_the_disk = keep * size * self._ranks > self._free()
        return is_the_first and (fills_the_disk or self._is_too_slow(seconds))

    def before_a_write(self, size: int, existing: Callable[[], int]) -> None:
        """Warn if writing the `size` bytes that changed on this rank is too slow, or fills the disk.

        `existing` counts the checkpoints on the disk.
        """
        if not size or self._is_of_a_larger_state(size):
            return
        largest_size, largest_seconds = self._largest
        seconds = largest_seconds * size / largest_size
        whole = size * self._ranks
        if not self.misses_notice and self._is_too_slow(seconds):
            self.misses_notice = True
            self._warn(
                f"Saving the {_gigabytes(whole)} that change between checkpoints takes about "
                f"{seconds:.0f} s, and an eviction here gives {self._notice:.0f} s of notice. It "
                "will go back to the last checkpoint before it. A faster disk or more --cpus "
                "shorten a save, and --every limits what is lost."
            )
        free, keep = self._free(), self._settings.keep
        if self._told_of_the_disk or free >= keep * whole:
            return
        # One more is there while it is being written.
        fitting = existing() - self._small_ones + free // whole - 1
        if fitting < keep:
            self._told_of_the_disk = True
            effect = f"Only {fitting} can be kept" if fitting > 0 else "No new one can be written"
            self._warn(
                f"Each checkpoint adds {_gigabytes(whole)}, and {self._folder} has "
                f"{_gigabytes(free)} free. {effect}. Give the job a larger disk: --keep {keep} "
                f"needs room for {keep + 1}."
            )

    def _free(self) -> int:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self._folder).free
        return 1 << 60


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 1 << 30 else f"{size / 2**20:.1f} MB"


def _slurms_notice() -> float | None:
    """Slurm's seconds of notice: the partition's grace time, plus the wait before SIGKILL."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    if not partition:
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # An image may have no Slurm.
        said = "".join(
            subprocess.check_output(
                ["scontrol", "--all", "show", *words],
                env=clean_environment(os.environ),
                text=True,
                timeout=10,
            )
            for words in (["partition", partition], ["config"])
        )
        return sum(map(int, re.findall(r"\b(?:GraceTime|KillWait)\s*=\s*(\d+)", said)))
    return None
