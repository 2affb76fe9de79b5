"""What a command writes outside its folder, on a machine whose disk goes when the job ends."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import stat
from collections.abc import Callable, Iterable

from ...formats.folder_plan import CARRIED_OUTPUTS
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ..system import proc
from .file_kinds import LOOKS_LIKE_A_CHECKPOINT, PASSING, item_of
from .file_names import FileNames
from .saved_files import Entry, SavedFiles, write_back
from .working_folder import Workdir

_MOST_BYTES = 2 << 30  # Of what is no checkpoint on this machine's own disk, such as a data set.
_MOST_NOTED = 10_000


def _listed(paths: Iterable[str]) -> str:
    names = sorted(paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _size_and_time(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def temporary_prefix() -> str:
    """How the paths of temporary files begin. Those are no outputs to keep."""
    return f"{os.environ.get('TMPDIR', '/tmp').rstrip('/')}/"


def past_the_limit(sizes: dict[str, int], is_on_this_machine: Callable[[str], bool]) -> set[str]:
    """The files that are not synced: the largest of those that are no checkpoints on a local disk."""
    room, left = _MOST_BYTES, set()
    for path in sorted(sizes, key=sizes.__getitem__):
        is_a_save = LOOKS_LIKE_A_CHECKPOINT.fullmatch(path) or item_of(path) != path
        if not (is_a_save and is_on_this_machine(os.path.dirname(path))):
            room -= sizes[path]
            if room < 0:
                left.add(path)
    return left


def not_synced(paths: Iterable[str]) -> str:
    """The warning for such files."""
    return (
        f"{_listed(paths) or 'Some of what the command writes'} is not synced, and goes with the pod "
        f"unless it is on a volume. Outside the job's folder, {_MOST_NOTED:,} files are, and "
        f"{_MOST_BYTES >> 30} GB of those that are no checkpoints. Write what you want to keep by a "
        "relative path."
    )


class OutsideFiles:
    """The record of those files, which the tracer writes and the attempt's monitor reads."""

    def __init__(self, layout: RunLayout, workdir: Workdir) -> None:
        self._record = layout.root / "outside.jsonl"
        self._names = FileNames(workdir)
        self._noted: set[str] = set()
        self._temporary = temporary_prefix()
        self._is_on_this_machine = functools.cache(proc.is_on_this_machine)
        self._has_warned = False

    def note(self, path: str) -> None:
        """The job is about to change this path."""
        is_new = path not in self._noted and not path.startswith(self._temporary)
        if is_new and len(self._noted) <= _MOST_NOTED:
            self._noted.add(path)
            self._append(path, _size_and_time(path))

    def _append(self, path: str, before: list[int] | None) -> None:
        with contextlib.suppress(OSError), open(self._record, "a") as record:
            record.write(json.dumps([path, before]) + "\n")

    def note_carried(self, files: Iterable[str]) -> None:
        """Note the outputs among the files of a script's own checkpoint, which its resume puts back."""
        for name in files:
            if name.startswith(f"{CARRIED_OUTPUTS}/"):
                self._append(name[len(CARRIED_OUTPUTS) :], None)

    def paths(self) -> dict[str, list[int] | None]:
        """All that have been noted, each with the size and time that it had before."""
        found: dict[str, list[int] | None] = {}
        for line in self._record.read_bytes().splitlines() if self._record.exists() else ():
            with contextlib.suppress(ValueError):
                found.setdefault(*json.loads(line))
        return found

    def written(self, warn: Callable[[str], object]) -> dict[str, os.stat_result]:
        """The files and links that are to be saved, by name. `warn` hears of those that are not."""
        noted, changed = self.paths(), {}
        for path, before in noted.items():
            if PASSING.search(path):
                continue
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                is_kept = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
                if is_kept and [status.st_size, status.st_mtime_ns] != before:
                    changed[path] = status
        left = past_the_limit({p: s.st_size for p, s in changed.items()}, self._is_on_this_machine)
        if (left or len(noted) > _MOST_NOTED) and not self._has_warned:
            self._has_warned = True
            warn(not_synced(left))
        return {self._names.name_of(p): status for p, status in changed.items() if p not in left}

    def entries(self, pieces: Pieces, warn: Callable[[str], object]) -> dict[str, Entry]:
        """Manifest entries for them as they are now, whose content `saved_files.store` stores."""
        found = {self._names.path_of(name): status for name, status in self.written(warn).items()}
        entries = SavedFiles().entries(found, pieces, spool=None)
        for path, entry in entries.items():
            if os.path.isabs(entry.get("target", "")):  # For `pull`.
                entry["relative"] = os.path.relpath(entry["target"], path.parent)
        return {self._names.name_of(str(path)): entry for path, entry in entries.items()}

    def put_back(
        self, files: dict[str, Entry], pieces: Pieces, warn: Callable[[str], object]
    ) -> None:
        """On a new machine: write the saved ones where they were.

        A newer file, as on a volume, stays. An older one, as from the image, gets another name.
        """
        for name, entry in files.items():
            if not self._names.is_outside(name):
                continue
            path = self._names.path_of(name)
            self._append(str(path), None)
            now = _size_and_time(str(path))
            if now and now[1] >= entry.get("mtime", 0):
                continue
            try:
                if now:
                    path.rename(f"{path}.before-resume-{now[1]}")
                path.parent.mkdir(parents=True, exist_ok=True)
                write_back(path, entry, pieces)
            except OSError as error:
                warn(f"{path} could not be put back ({error.strerror}). The result may differ.")
