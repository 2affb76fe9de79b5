"""Writes the files of a job's checkpoint beside the notebook, moving aside any that is in the way."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...formats.atomic_files import replacing
from ...formats.checkpoints import Checkpoint
from ...formats.errors import PreemptError
from ...formats.folder_plan import ALIAS, MIRROR, RUNNERS_FOLDERS
from ...formats.pieces import Pieces, file_digest
from ...model.records import SUCCEEDED, JobRecord
from ...store.jobs import JobFolder
from .guarded.files import could_run
from .removals import Removals

Entry = dict[str, Any]
_GOES_UP_AGAIN = re.compile(r"(^|/)(?!\.\./)[^/]+/+\.\.(/|$)")


def inside(folder: Path, name: str) -> Path:
    """Join a folder and a name from a worker. Raises if the name leads out of the folder."""
    if os.path.isabs(name) or ".." in Path(name).parts or "\0" in name:
        raise PreemptError(
            f"The job's results name a file outside its folder ({name!r}). Nothing more is pulled."
        )
    return folder / name


def write_artifacts(
    job: JobRecord,
    folder: JobFolder,
    final: Checkpoint,
    pieces: Pieces,
    into: Path,
    notes: list[str],
    is_guarded: bool,
) -> Iterator[Path]:
    """Write a checkpoint's files under `into`, and yield their paths."""
    entries = {n: e for n, e in sorted(final.files.items()) if not _is_the_runners(n, e)}
    writer = _Writer(job, folder, pieces, into, notes)
    if is_guarded:
        entries = writer.without_code(entries)
    if job.state == SUCCEEDED or "groups" in final.details:
        writer.remove([name for name, entry in entries.items() if entry["kind"] == "removed"])
    pieces.expect(digest for entry in entries.values() for digest in entry.get("pieces", ()))
    for name, entry in entries.items():
        if entry["kind"] == "folder":
            writer.make_folder(name, entry)
        elif entry["kind"] == "file":
            yield writer.write_file(name, entry)
    for name, entry in entries.items():
        if entry["kind"] == "link":
            writer.make_link(name, str(entry.get("relative", entry.get("target"))))
    writer.conclude()


def _is_the_runners(name: str, entry: Entry) -> bool:
    is_an_alias = str(entry.get("target")).startswith(ALIAS)
    return is_an_alias or name.partition("/")[0] in RUNNERS_FOLDERS


class _Writer:
    """Puts entries in their places, and adds to `notes` what the user should know."""

    def __init__(
        self, job: JobRecord, folder: JobFolder, pieces: Pieces, into: Path, notes: list[str]
    ) -> None:
        self._job_id = job.id
        self._given = folder.bundle.files
        self._pieces = pieces
        self._into = into
        self._notes = notes
        self._plan = plan = folder.bundle.manifest().workdir
        # Zero unless this is the folder that the job was given, and its bundle says since when.
        self._submitted = plan.get("submitted", 0)
        if self._submitted and into.resolve() != Path(plan["origin"], plan["cwd"]).resolve():
            self._submitted = 0
        kept_in = [folder.layout.root / "removed", into / f"preempt-{job.id}-removed"]
        self._removals = Removals(self._submitted, kept_in)
        self._naming_the_job: list[Path] = []

    def _place_of(self, name: str) -> Path:
        relative = os.path.relpath(name, self._plan["cwd"])
        is_above = f"{relative}/".startswith("../")
        return inside(self._into, f"preempt-{self._job_id}/{name}" if is_above else relative)

    def without_code(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Leave out what might be run here, and name it."""
        held = {n for n, entry in entries.items() if could_run(n, entry, self._place_of(n))}
        files = sorted(n for n in held if entries[n]["kind"] != "folder" and "__pycache__" not in n)
        if files:
            more = f" and {len(files) - 5} more" if len(files) > 5 else ""
            self._notes.append(
                f"Not written, since they are code or settings from a machine that is not yours: "
                f"{', '.join(map(repr, files[:5]))}{more}. If you trust that machine: "
                f"`preempt pull {self._job_id} --trust`."
            )
        return {name: entry for name, entry in entries.items() if name not in held}

    def remove(self, names: list[str]) -> None:
        """Take away what the job has deleted, if this is the folder that it was given."""
        for name in names if self._submitted else ():
            if not f"{name}/".startswith(tuple(f"{place}/" for place in self._plan["data"])):
                self._removals.remove(self._place_of(name), name)

    def make_folder(self, name: str, entry: Entry) -> None:
        if not (path := self._place_of(name)).is_dir():
            self._make_way(path, name)
            path.mkdir(entry.get("mode", 0o777) & 0o777 | stat.S_IRWXU)

    def write_file(self, name: str, entry: Entry) -> Path:
        path, digest = self._place_of(name), hashlib.sha256()
        for data in (self._pieces.read([piece]) for piece in entry["pieces"]):
            digest.update(data)
            if f"/{self._job_id}/{MIRROR}/".encode() in data and path not in self._naming_the_job:
                self._naming_the_job.append(path)
        mode = entry["mode"] & 0o777 | stat.S_IRUSR
        if path.is_file() and not path.is_symlink() and file_digest(path) == digest.hexdigest():
            if (path.stat().st_mode ^ mode) & stat.S_IXUSR:
                path.chmod(mode)
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode) as file:
            for piece in entry["pieces"]:
                file.write(self._pieces.read([piece]))
            file.flush()
            os.fsync(file.fileno())  # A full disk shows now, before anything has been moved aside.
            with contextlib.suppress(
                KeyError, TypeError, OverflowError
            ):  # Release 0.1.0 had no time.
                os.utime(file.fileno(), ns=(entry["mtime"], entry["mtime"]))
            if not self._is_as_given(path, name):
                self._make_way(path, name)
        return path

    def make_link(self, name: str, target: str) -> None:
        """Only one that stays inside the folder is made, since a later pull would write through it."""
        path = self._place_of(name)
        is_plain = not ("\0" in target or os.path.isabs(target) or _GOES_UP_AGAIN.search(target))
        # From the folder that it goes up to, it passes only the user's links and those checked here.
        top = path.parent.joinpath(*(part for part in Path(target).parts if part == ".."))
        stays_inside = top == path.parent or top.resolve().is_relative_to(self._into.resolve())
        if not (is_plain and stays_inside):
            self._notes.append(
                f"{self._shown(path)} is a link out of the job's folder, to {target!r}, and "
                "is not made."
            )
        elif not (path.is_symlink() and os.readlink(path) == target):
            self._make_way(path, name)
            path.symlink_to(target)

    def _is_as_given(self, path: Path, name: str) -> bool:
        given = inside(self._given, name)
        return path.is_file() and given.is_file() and file_digest(path) == file_digest(given)

    def _make_way(self, path: Path, name: str) -> None:
        """A plain run would have replaced what the job was given, but not what has been made since."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._is_as_given(path, name):
            path.unlink()
        elif self._submitted and (path.is_symlink() or path.is_dir() or ".git" in path.parts):
            self._removals.replace(path, name)  # Git would take `master.old` for a branch.
        if os.path.lexists(path):
            names = (path.with_name(f"{path.name}.old{n or ''}") for n in itertools.count())
            aside = path.rename(next(name for name in names if not os.path.lexists(name)))
            self._notes.append(f"{self._shown(path)} was here already, and is now {aside.name}.")

    def _shown(self, path: Path) -> str:
        return os.path.relpath(path, self._into)

    def conclude(self) -> None:
        """Add the notes about all entries together."""
        self._notes += self._removals.notes()
        if files := self._naming_the_job:
            more = f" and {len(files) - 1} more" if len(files) > 1 else ""
            self._notes.append(
                f"There are paths into the job's own working folder in {self._shown(files[0])}{more}. "
                "They stop working when the job is removed."
            )
