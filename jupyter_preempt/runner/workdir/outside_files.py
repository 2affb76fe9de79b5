"""What a command writes outside its folder, on a machine whose disk goes when the job ends."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterable

from ...formats.run_layout import RunLayout
from .working_folder import Workdir

COPIES = "preempt-outside"
MOST_KEPT = 2 << 30
_MOST_NOTED = 10_000


def _listed(paths: Iterable[str]) -> str:
    names = sorted(paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class OutsideFiles:
    """The record of those files, which the tracer writes and the attempt's monitor reads."""

    def __init__(self, layout: RunLayout) -> None:
        self._record = layout.root / "outside.jsonl"
        self._noted: set[str] = set()
        self._has_warned = False
        self._temporary = f"{os.environ.get('TMPDIR', '/tmp').rstrip('/')}/"

    def note(self, path: str) -> None:
        """The job is about to change this path."""
        is_new = path not in self._noted and not path.startswith(self._temporary)
        if is_new and len(self._noted) < _MOST_NOTED:
            self._noted.add(path)
            with contextlib.suppress(OSError), open(self._record, "a") as record:
                record.write(json.dumps(path) + "\n")

    def _present(self) -> dict[str, os.stat_result]:
        found = {}
        for line in self._record.read_bytes().splitlines() if self._record.exists() else ():
            with contextlib.suppress(OSError, ValueError):
                status = os.lstat(path := json.loads(line))
                if stat.S_ISREG(status.st_mode) and status.st_size:
                    found[path] = status
        return found

    def warn_once(self, warn: Callable[[str], object]) -> None:
        """Name them as soon as there are any, while the user can still do something."""
        if not self._has_warned and (found := self._present()):
            self._has_warned = True
            warn(
                f"The command has written {_listed(found)} outside the job's folder. Such files are "
                "not synced, and go with a pod that is lost. When the job ends, up to "
                f"{MOST_KEPT >> 30} GB of them are copied to {COPIES}/ for `pull`. Write what you "
                "want to keep by a relative path."
            )

    def copy_into(self, workdir: Workdir, warn: Callable[[str], object]) -> None:
        """Copy them into the working folder, the newest first, and name those that do not fit."""
        found, room, left = self._present(), MOST_KEPT, []
        for path in sorted(found, key=lambda path: -found[path].st_mtime_ns):
            if found[path].st_size <= room and _copy(path, workdir):
                room -= found[path].st_size
            else:
                left.append(path)
        if left:
            warn(
                f"There is no room in {COPIES}/ for {_listed(left)}, so `pull` does not fetch that, "
                "and it goes with the pod unless it is on a volume."
            )


def _copy(path: str, workdir: Workdir) -> bool:
    name = f"{(workdir.cwd / COPIES).relative_to(workdir.root)}{path}"
    try:
        workdir.remove(name)
        shutil.copy2(path, workdir.make_room(name, "file"))
    except OSError:
        with contextlib.suppress(OSError):
            workdir.remove(name)
        return False
    return True
