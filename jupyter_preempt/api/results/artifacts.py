"""Writes the files of a job's checkpoint beside the notebook, moving aside any that is in the way."""

from __future__ import annotations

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
from ...formats.folder_plan import ALIAS, RUNNERS_FOLDERS
from ...formats.pieces import Pieces, file_digest
from ...model.records import SUCCEEDED, JobRecord
from ...store.jobs import JobFolder
from .removals import Removals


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
) -> Iterator[Path]:
    """Write a checkpoint's files under `into`, and yield their paths."""
    plan = folder.bundle.manifest().workdir
    entries = {n: e for n, e in sorted(final.files.items()) if not _is_the_runners(n, e)}
    places = {}
    for name in entries:
        relative = os.path.relpath(name, plan["cwd"])
        is_above = f"{relative}/".startswith("../")
        places[name] = inside(
            into, os.path.join(f"preempt-{job.id}", name) if is_above else relative
        )
    is_the_notebooks = into.resolve() == Path(plan["origin"], plan["cwd"]).resolve()
    if is_the_notebooks and job.state == SUCCEEDED and "submitted" in plan:
        kept_in = [folder.layout.root / "removed", into / f"preempt-{job.id}-removed"]
        removals, data = Removals(plan["submitted"], kept_in), tuple(f"{n}/" for n in plan["data"])
        for name, entry in entries.items():
            if entry["kind"] == "removed" and not f"{name}/".startswith(data):
                removals.remove(places[name], name)
        notes += removals.notes()
    pieces.expect(digest for entry in entries.values() for digest in entry.get("pieces", ()))
    for name, entry in entries.items():
        path, original = places[name], inside(folder.bundle.files, name)
        if entry["kind"] == "folder" and not path.is_dir():
            _make_way(path, original, notes)
            path.mkdir(parents=True)
        elif entry["kind"] == "file":
            _write_file(path, entry, pieces, original, notes)
            yield path
    for name, entry in entries.items():
        if entry["kind"] == "link":
            _make_link(
                places[name], str(entry.get("target")), into, folder.bundle.files / name, notes
            )


def _is_the_runners(name: str, entry: dict[str, Any]) -> bool:
    is_an_alias = str(entry.get("target")).startswith(ALIAS)
    return is_an_alias or name.partition("/")[0] in RUNNERS_FOLDERS


def _write_file(
    path: Path, entry: dict[str, Any], pieces: Pieces, original: Path, notes: list[str]
) -> None:
    digest = hashlib.sha256()
    for piece in entry["pieces"]:
        digest.update(pieces.read([piece]))
    mode = entry["mode"] & 0o777 | 0o600
    if path.is_file() and not path.is_symlink() and file_digest(path) == digest.hexdigest():
        if (path.stat().st_mode ^ mode) & stat.S_IXUSR:
            path.chmod(mode)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode) as file:
            for piece in entry["pieces"]:
                file.write(pieces.read([piece]))
            file.flush()
            os.fsync(file.fileno())  # A full disk shows now, before anything has been moved aside.
            _make_way(path, original, notes, is_replaced=True)


def _make_link(path: Path, target: str, into: Path, original: Path, notes: list[str]) -> None:
    """Only a link that stays inside the folder is made, since a later pull would write through it."""
    goes_down_last = "\0" not in target and not re.search(r"(^|/)(?!\.\./)[^/]+/+\.\.(/|$)", target)
    is_safe = goes_down_last and not os.path.isabs(target)
    if not (
        is_safe and Path(os.path.realpath(path.parent / target)).is_relative_to(into.resolve())
    ):
        notes.append(
            f"{path.name} is a link out of the job's folder, to {target!r}, and is not made."
        )
    elif not (path.is_symlink() and os.readlink(path) == target):
        _make_way(path, original, notes)
        path.symlink_to(target)


def _make_way(path: Path, original: Path, notes: list[str], is_replaced: bool = False) -> None:
    """The cell would have replaced the file that it was given, but not one made since."""
    if path.is_file() and original.is_file() and file_digest(path) == file_digest(original):
        if not is_replaced:
            path.unlink()
    elif os.path.lexists(path):
        notes.append(f"{path.name} was here already, and is now {_move_aside(path).name}.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))
