"""Keeps a file whose writer was signalled or killed from taking the place of its safe version."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ..system import completeness, proc
from .file_kinds import A_LOG, LOOKS_LIKE_A_CHECKPOINT, ONLY_A_LOG, PASSING, item_of
from .file_names import FileNames
from .outside_files import OutsideFiles
from .saved_files import Entry
from .working_folder import Workdir

UNFINISHED = "preempt-unfinished"
# A log is of use wherever it ends, and SQLite mends its own files.
_BEARS_A_CUT = re.compile(rf"{ONLY_A_LOG.pattern}|-(wal|shm|journal)$")


def _may_be_torn(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            is_sqlite = file.read(15) == b"SQLite format 3"
        return not (is_sqlite or _BEARS_A_CUT.search(path.name) or completeness.is_whole(path))
    except OSError:
        return False


class CutOffFiles:
    """One attempt's record of such files, by their `FileNames`."""

    def __init__(self, layout: RunLayout, attempt: int, workdir: Workdir) -> None:
        self._record = layout.attempt(attempt) / "cut-off.jsonl"
        self._unchecked = layout.attempt(attempt) / "unchecked"
        self._aside = layout.attempt(attempt) / "cut-off"
        self._workdir = workdir
        self._names = FileNames(workdir)
        self._outside = OutsideFiles(layout, workdir)
        self._noted: set[str] = set()  # By this process.

    def _append(self, names: Iterable[str], is_cut_off: bool) -> None:
        with contextlib.suppress(OSError), open(self._record, "a") as record:
            record.write("".join(json.dumps([name, is_cut_off]) + "\n" for name in names))

    def begin_record(self) -> None:
        """Say that a tracer keeps the record."""
        self._append([], True)

    def has_a_record(self) -> bool:
        return self._record.exists()

    def note_open_in(self, pids: Iterable[int]) -> None:
        """Note the files that these processes are writing."""
        self.note(path for pid in pids for path in proc.overwritten_by(pid))

    def note(self, paths: Iterable[str]) -> None:
        """Note those of these paths that are in the working folder, or are outputs elsewhere."""
        start, paths = f"{self._workdir.root}/", set(paths)
        inside = {path for path in paths if path.startswith(start)}
        outside = paths & self._outside.paths().keys() if paths - inside else set()
        if names := set(map(self._names.name_of, inside | outside)):
            self._noted |= names
            self._append(names, True)

    def note_written_again(self, path: str) -> None:
        """The job opens a path for writing, or gives another file its name."""
        if self._noted and (name := self._names.name_of(path)) in self._noted:
            self._noted.remove(name)
            self._append([name], False)

    def names(self) -> set[str]:
        """Those that may be half written."""
        last = {}
        with contextlib.suppress(OSError, ValueError):  # A line may be cut off too.
            for line in self._record.read_bytes().splitlines():
                name, last[name] = json.loads(line)
        return {n for n, is_cut in last.items() if is_cut and _may_be_torn(self._names.path_of(n))}

    @property
    def is_unchecked(self) -> bool:
        """Whether the attempt's command has run, and what it left has not been through `mend`."""
        return self._unchecked.exists()

    def set_unchecked(self, is_unchecked: bool) -> None:
        if is_unchecked:
            self._unchecked.touch()
        else:
            self._unchecked.unlink(missing_ok=True)

    def mend(
        self, safe: dict[str, Entry], pieces: Pieces, killed: bool, warn: Callable[[str], object]
    ) -> None:
        """Move those in the working folder aside, and put the `safe` versions back.

        If the command was `killed` with no warning, any file that is not safe may be one of them.
        """
        workdir = self._workdir
        safe = {name: entry for name, entry in safe.items() if entry["kind"] == "file"}
        changed = {
            name
            for name, status in workdir.changes().written.items()
            if stat.S_ISREG(status.st_mode) and not PASSING.search(name)
            if not (name in safe and _begins_with(workdir.root / name, safe[name], pieces))
        }
        suspects = (
            {n for n in changed if _may_be_torn(workdir.root / n)} if killed else self.names()
        )
        torn = {name for name in changed & suspects if name in safe or _is_a_save(name)}
        gone = torn | _saved_with(torn, changed, safe)
        for name in gone:
            (self._aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(str(workdir.root / name), self._aside / name)
            if name in safe:
                workdir.restore({name: safe[name]}, pieces, exactly=False)
            else:
                workdir.take_back(name)
        for folder in {item_of(name) for name in gone} - gone:
            if not any(files for _, _, files in os.walk(workdir.root / folder)):
                workdir.remove(folder)
        if gone:
            first = sorted(gone, key=lambda name: (name not in torn, name))
            more = f" and {len(gone) - 3} more" if len(gone) > 3 else ""
            warn(
                f"The command was cut off, and may have been saving {', '.join(first[:3])}{more}. "
                "That save is set aside, and the last safe one counts. A file that is written under "
                "a name with `.tmp` at its end, and then renamed, is never half written."
            )
        self._append([name for name in self.names() if not self._names.is_outside(name)], False)
        self.set_unchecked(False)

    def hand_over(self) -> None:
        """Move what was set aside into the working folder, under names that no trainer loads."""
        for path in [path for path in self._aside.rglob("*") if path.is_file()]:
            name = unfinished_name(self._workdir, str(path.relative_to(self._aside)))
            shutil.move(str(path), self._workdir.make_room(name, "file"))


def unfinished_name(workdir: Workdir, name: str) -> str:
    """The name under which `pull` gives a file that may be half written."""
    return str((workdir.cwd / UNFINISHED / f"{name}.part").relative_to(workdir.root))


def _is_a_save(name: str) -> bool:
    """Whether a trainer would load this new file. It may go on filling a `.bin` or an `.h5`."""
    telling = re.sub(r"\.(bin|h5)$", "", name)
    return bool(LOOKS_LIKE_A_CHECKPOINT.fullmatch(telling) and not A_LOG.search(name))


def _saved_with(torn: set[str], changed: set[str], safe: dict[str, Entry]) -> set[str]:
    """The other files of the same saves. New weights are of no use with an old optimizer."""
    saves = {name for name in torn if not A_LOG.search(name)}
    beside = {os.path.dirname(name) for name in saves & safe.keys()}
    new_items = set(map(item_of, saves)) - set(map(item_of, safe))
    return {
        name
        for name in changed
        if item_of(name) in new_items
        or (name in safe and os.path.dirname(name) in beside and not A_LOG.search(name))
    }


def _begins_with(path: Path, entry: Entry, pieces: Pieces) -> bool:
    """Whether a file is as it was saved, or has only been added to."""
    status = path.stat()
    if (status.st_size, status.st_mtime_ns) == (entry["bytes"], entry.get("mtime")):
        return True
    with open(path, "rb") as file:
        saved = (pieces.read([digest]) for digest in entry["pieces"])
        return status.st_size >= entry["bytes"] and all(file.read(len(d)) == d for d in saved)


def mend_after_a_kill(
    layout: RunLayout,
    workdir: Workdir,
    safe: dict[str, Entry],
    pieces: Pieces,
    warn: Callable[[str], object],
) -> None:
    """Mend what was left by an attempt whose monitor was killed too, as by a power-off."""
    for number in layout.attempt_numbers():
        if (files := CutOffFiles(layout, number, workdir)).is_unchecked:
            files.mend(safe, pieces, killed=True, warn=warn)
