"""Lists and reads the files in a job's newest safe checkpoint. Nothing is unpickled."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from ..formats.checkpoints import FINAL, Checkpoint
from ..formats.errors import PreemptError
from ..formats.pieces import DamagedError
from ..store.jobs import Store
from ..store.reports import Reports
from ..supervisor.targets import download_checkpoints, link_of
from ..sync.jobs import fetch_pieces
from .messages import FileListing, JobFile

_LISTED = 500
# No SVG, which can hold a script.
_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}


def picture_type(name: str) -> str | None:
    """The MIME type of a file that is safe to show as a picture, or None."""
    kind = _PICTURES.get(os.path.splitext(name)[1].lower())
    return kind and f"image/{kind}"


def _files_in(checkpoint: Checkpoint | None) -> dict[str, dict[str, Any]]:
    files = checkpoint.files if checkpoint else {}
    return {name: entry for name, entry in files.items() if entry["kind"] == "file"}


class FileList:
    """Lists a job's files again whenever it has a new safe checkpoint."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._checkpoint: Checkpoint | None = None
        self._told: FileListing | None = None

    def news(self) -> FileListing | None:
        """The listing, or None if it is the same as at the last call."""
        checkpoint = self._reports.safe()
        if self._told and checkpoint is self._checkpoint:
            return None
        self._checkpoint = checkpoint
        before = self._told
        self._told = _listing(checkpoint)
        return None if self._told == before else self._told


def _by_number(name: str) -> str:
    """A key that sorts `epoch-9` before `epoch-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _listing(checkpoint: Checkpoint | None) -> FileListing:
    entries = _files_in(checkpoint)
    names = sorted(entries, key=lambda name: (not picture_type(name), _by_number(name)))[:_LISTED]
    files: list[JobFile] = [
        {
            "name": name,
            "bytes": entries[name].get("bytes", 0),
            "picture": picture_type(name),
            "version": "".join(entries[name].get("pieces", ())[:1])[:16],
        }
        for name in names
    ]
    return {"step": checkpoint.step if checkpoint else None, "files": files, "count": len(entries)}


def content(store: Store, job_id: str, name: str) -> Iterator[bytes]:
    """Stream a file's bytes. It is downloaded first, so any error comes before the first block."""
    job = store.read(job_id)
    folder = store.folder(job_id)
    entry = _files_in(Reports(folder).safe()).get(name)
    if entry is None:
        raise PreemptError(f"The safe checkpoint of job {job.name} has no file `{name}`.")
    checkpoints = folder.checkpoints
    digests = entry.get("pieces", [])
    if missing := checkpoints.pieces.missing(digests):
        if transfers := link_of(store, job):
            there = f"{transfers.site.folder(job_id)}/checkpoints/pieces"
            fetch_pieces(transfers, there, missing, checkpoints.pieces)
        else:
            download_checkpoints(
                store, job, *([FINAL] if Reports(folder).final() else checkpoints.names()[:1])
            )
    try:
        paths = [checkpoints.pieces.locate(digest) for digest in digests]
    except DamagedError as error:
        raise PreemptError(f"Cannot read `{name}`: {error}. Try again.") from None
    return (path.read_bytes() for path in paths)
