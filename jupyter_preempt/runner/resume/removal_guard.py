"""Keeps a set-up that runs again from deleting what earlier attempts have written."""

from __future__ import annotations

import os
import time
from typing import Any

from ...formats.errors import PreemptError
from ..cell.cell_attempt import CellAttempt

_REMOVALS = ("os.remove", "shutil.rmtree")


class RemovalGuard:
    """An audit hook. The working folder needs none, since a checkpoint puts that back."""

    def __init__(self, cell: CellAttempt) -> None:
        self._cell = cell
        self._began = time.time()

    def __call__(self, event: str, arguments: Any) -> None:
        if event not in _REMOVALS or not self._cell.setting_up:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_relative_to_a_descriptor = arguments[1:] and arguments[1] not in (None, -1)
        if is_relative_to_a_descriptor or not os.path.exists(path) or path.endswith(".lock"):
            return
        if os.path.getmtime(path) < self._began - 1 and not self._cell.workdir.contains(path):
            raise PreemptError(
                f"To go on here the job runs its set-up again, and that would delete {path}. Nothing "
                "is lost. Leave that out of the cell, and submit it with --from."
            )
