"""`index.json`: a cache of the facts about each job that never change, such as its name.

With it, finding a job takes one listing and one file, however many records there are. The listing
of `jobs/` says which jobs exist, and whoever reads the index adds what it lacks. So it needs no
lock, and no crash, lost write or release that knows nothing of it can make it wrong.
"""

from __future__ import annotations

import contextlib
import json

from ..formats.atomic_files import replacing
from ..formats.errors import PreemptError
from ..formats.json_files import FORMAT
from ..model.records import JobRecord
from .index_file import INDEX, IndexEntry, read_index
from .jobs import Store
from .salvage import Guessed


def entries(store: Store) -> list[IndexEntry]:
    """An entry for each job, newest first. A job whose record was never readable has none."""
    path = store.root / INDEX
    cached = read_index(store.root)
    found = {}
    for job_id in store.ids():
        if job_id in cached:
            found[job_id] = cached[job_id]
        else:
            with contextlib.suppress(PreemptError):
                if not isinstance(job := store.read_or_salvage(job_id), Guessed):
                    found[job_id] = _entry_of(job)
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
