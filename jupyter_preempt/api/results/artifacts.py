"""Writes the files of a job's checkpoint beside the notebook, moving aside any that is in the way."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ...formats.atomic_files import replacing
from ...formats.checkpoints import Checkpoint
from ...formats.errors import PreemptError
from ...formats.pieces import Pieces, file_digest
from ...model.records import JobRecord
from ...store.jobs import JobFolder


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
    cwd = folder.bundle.manifest().workdir["cwd"]
    pieces.expect(digest for entry in final.files.values() for digest in entry.get("pieces", ()))
    for name, entry in sorted(final.files.items()):
        if entry["kind"] != "file":
            continue
        original = inside(folder.bundle.files, name)
        relative = os.path.relpath(name, cwd)
        path = inside(
            into,
            os.path.join(f"preempt-{job.id}", name) if relative.startswith("../") else relative,
        )
        digest = hashlib.sha256()
        for piece in entry["pieces"]:
            digest.update(pieces.read([piece]))
        present = file_digest(path) if path.is_file() else None
        if present != digest.hexdigest():
            # The cell would have replaced the file that it was given, but not one made since.
            if os.path.lexists(path) and not (
                original.is_file() and present == file_digest(original)
            ):
                notes.append(f"{path.name} was here already, and is now {_move_aside(path).name}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, entry["mode"] & 0o777 | 0o600) as file:
                for piece in entry["pieces"]:
                    file.write(pieces.read([piece]))
        yield path


def _move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))
