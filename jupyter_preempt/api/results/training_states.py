"""Leaves a library's own checkpoints out of a pull by name, since they are mostly its optimizer."""

from __future__ import annotations

import dataclasses
import re

from ...formats.checkpoints import Checkpoint
from ...model.units import format_size
from ...runner.workdir.file_kinds import item_of

_HAS_AN_OPTIMIZER = re.compile(r"\d[^/]*/(optimizer(\.pt|\.bin|_\d+/)|.*optim_states\.pt$)|\.ckpt$")
_WORTH_LEAVING_OUT = 100 * 2**20  # Bytes.


def left_out_of(checkpoint: Checkpoint, job_id: str, notes: list[str]) -> Checkpoint:
    """The same without those files, if they are large.

    Each save goes whole, since a trainer would take what is left of one for a whole one.
    """
    files = checkpoint.files
    saves = {item_of(name) for name in files if _HAS_AN_OPTIMIZER.search(name)}
    theirs = {
        name
        for name, entry in files.items()
        if entry["kind"] != "removed" and (name in saves or item_of(name) in saves)
    }
    size = sum(files[name].get("bytes", 0) for name in theirs)
    if size < _WORTH_LEAVING_OUT:
        return checkpoint
    more = f" and {len(saves) - 1} more" if len(saves) > 1 else ""
    notes.append(
        f"The trainer's checkpoints, with its optimizer, are not pulled ({format_size(size)}): "
        f"{max(saves)}{more}. `preempt pull {job_id}` with no names fetches them."
    )
    kept = {name: entry for name, entry in files.items() if name not in theirs}
    return dataclasses.replace(checkpoint, files=kept)
