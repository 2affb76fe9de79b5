"""The files that a job has written, as of its newest safe checkpoint. They are only ever bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ..formats.checkpoints import FINAL
from ..formats.errors import PreemptError
from ..formats.pieces import DamagedError
from ..store.jobs import Store
from ..store.reports import Reports
from ..supervisor.targets import download_checkpoints, link_of
from ..sync.jobs import fetch_pieces

_LISTED = 500
# No SVG, which can hold a script.
_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}


def picture_type(name: str) -> str | None:
    kind = _PICTURES.get(os.path.splitext(name)[1].lower())
    return kind and f"image/{kind}"


def _entries(store: Store, job_id: str) -> tuple[int | None, dict[str, dict[str, Any]]]:
    checkpoint = Reports(store.folder(job_id)).safe()
    files = checkpoint.files if checkpoint else {}
    found = {name: entry for name, entry in files.items() if entry["kind"] == "file"}
    return checkpoint.step if checkpoint else None, found


def listing(store: Store, job_id: str) -> dict[str, Any]:
    step, entries = _entries(store, job_id)
    names = sorted(entries, key=lambda name: (not picture_type(name), name))[:_LISTED]
    files = [
        {
            "name": name,
            "bytes": entries[name].get("bytes", 0),
            "picture": picture_type(name),
            "version": "".join(entries[name].get("pieces", ())[:1])[:16],
        }
        for name in names
    ]
    return {"step": step, "files": files, "count": len(entries)}


def content(store: Store, job_id: str, name: str) -> Iterator[bytes]:
    """Raises before the first piece if any is not to be had."""
    job, folder = store.read(job_id), store.folder(job_id)
    entry = _entries(store, job_id)[1].get(name)
    if entry is None:
        raise PreemptError(f"The safe checkpoint of job {job.name} has no file `{name}`.")
    checkpoints, digests = folder.checkpoints, entry.get("pieces", [])
    if missing := checkpoints.pieces.missing(digests):
        if link := link_of(store, job):
            there = f"{link.site.folder(job_id)}/checkpoints/pieces"
            fetch_pieces(link, there, missing, checkpoints.pieces)
        else:
            download_checkpoints(
                store, job, *([FINAL] if Reports(folder).final() else checkpoints.names()[:1])
            )
    try:
        paths = [checkpoints.pieces.locate(digest) for digest in digests]
    except DamagedError as error:
        raise PreemptError(f"Cannot read `{name}`: {error}. Try again.") from None
    return (path.read_bytes() for path in paths)
