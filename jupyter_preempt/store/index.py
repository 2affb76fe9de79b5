"""`index.json`: a cache of the facts about each job that never change, such as its name.

With it, finding a job takes one listing and one file, however many records there are. The listing
of `jobs/` says which jobs exist, and whoever reads the index adds what it lacks. So it needs no
lock, and no crash, lost write or release that knows nothing of it can make it wrong.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ..formats.atomic_files import replacing
from ..formats.errors import PreemptError
from ..formats.json_files import FORMAT, read_json
from ..model.records import JobRecord
from .jobs import Store


class IndexEntry(NamedTuple):
    """The fields of a job's record that are fixed at its submit, and that jobs are found by."""

    id: str
    name: str
    created: float
    sweep_name: str | None
    parent: str | None
    folder: str
    notebook: str
    is_cell: bool


def entries(store: Store) -> list[IndexEntry]:
    """An entry for each job, newest first. A job whose record was never readable has none."""
    path = store.root / "index.json"
    cached = _read(path)
    found = {}
    for job_id in store.ids():
        if job_id in cached:
            found[job_id] = cached[job_id]
        else:
            with contextlib.suppress(PreemptError):
                found[job_id] = _entry_of(store.read(job_id))
    if found.keys() != cached.keys():
        content = {"format": FORMAT, "jobs": list(found.values())}
        # On a full or read-only disk, the next reader does the same work again.
        with contextlib.suppress(OSError), replacing(path, 0o600) as file:
            file.write(json.dumps(content).encode())
    return sorted(found.values(), key=lambda entry: entry.created, reverse=True)


def _entry_of(job: JobRecord) -> IndexEntry:
    return IndexEntry(
        id=job.id,
        name=job.name,
        created=job.created,
        sweep_name=job.sweep.name if job.sweep else None,
        parent=job.parent,
        folder=job.folder,
        notebook=job.notebook,
        is_cell=bool(job.cell.code),
    )


def _read(path: Path) -> dict[str, IndexEntry]:
    try:
        stored = TypeAdapter(list[IndexEntry]).validate_python(read_json(path)["jobs"])
    except (OSError, ValueError, KeyError, PreemptError):
        return {}
    return {entry.id: entry for entry in stored}
