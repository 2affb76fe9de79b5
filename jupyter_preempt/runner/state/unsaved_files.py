"""Refuses a checkpoint while a file is being written by something that the checkpoint does not hold.

Such a file may lack what its writer holds back, and a resume could only start it afresh.
"""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Iterable
from typing import Any

from ...formats.run_variables import BUNDLE, RUN, STAGE
from ..system import proc
from ..system.proc import WrittenFile
from . import open_files, temporary_state
from .open_files import adapter_of, depth, is_open, path_of, writes
from .packing import Packer
from .registry import UnsaveableError

# No result depends on these, or another adapter looks after them.
_OF_NO_CONCERN = re.compile(
    r"^/(dev|proc|sys|run|var/log)/|-packages/|(^|/)(\.cache|__pycache__|wandb)/"
    r"|/(\.nv|\.triton|torchinductor_[^/]*|torch_extensions|ray/session_[^/]*)/"
    r"|tfevents|\.lock$|(^|/)\.coverage[^/]*$"
)
_TEMPORARY = re.compile(r"/tmp\w{8}[^/]*$")
_BESIDE_A_DATABASE = re.compile(r"-(wal|shm|journal)$")

# Writers that may be in the middle of something while another, saved one has the same file.
SHARING: weakref.WeakSet[Any] = weakref.WeakSet()
_holders: dict[WrittenFile, list[weakref.ref[Any]]] = {}
_seen: set[WrittenFile] = set()  # What was open when a handle was last made.
_refused: set[str] = set()


def is_of_concern(path: str) -> bool:
    """Whether a file may be a result of the job, unlike a cache or one of the runner's own."""
    for variable in (STAGE, RUN, BUNDLE):
        folder = os.environ.get(variable)
        if folder and path.startswith(prefix := os.path.join(os.path.realpath(folder), "")):
            path = path.removeprefix(prefix)
            if not path.startswith("work/"):
                return False
            break
    return not _OF_NO_CONCERN.search(path)


def _written(pid: int) -> list[WrittenFile]:
    files = proc.written_files(pid)
    streams = {file.inode for file in files if file.descriptor <= 2}
    found = [file for file in files if file.inode not in streams and is_of_concern(file.path)]
    inherited = {file.path for file in proc.written_files(os.getppid())} if found else ()
    return [file for file in found if file.path not in inherited]


def _written_by_other_programs() -> list[WrittenFile]:
    """Such as the video that `ffmpeg` makes of the frames that the job sends it."""
    own = proc.executable(os.getpid())
    others = [pid for pid in proc.family(os.getpid()) if proc.executable(pid) != own]
    return [file for pid in others for file in _written(pid) if "log" not in _name(file)]


def _name(file: WrittenFile) -> str:
    return os.path.basename(file.path).lower()


def _is_among(path: str, paths: set[str]) -> bool:
    """Whether a file is one of these, or belongs to a database that is."""
    main = _BESIDE_A_DATABASE.sub("", path.removesuffix("-lock"))
    return path in paths or main in paths or os.path.dirname(path) in paths


def _holders_of(file: WrittenFile) -> list[Any]:
    """The writers with an adapter that have this file open, outermost first."""
    known = [reference() for reference in _holders.get(file, ())]
    if file in _holders and all(map(is_open, known)):
        return known
    found: list[Any] = []
    for generation in range(3):  # A file that has just been opened is found without a full search.
        found += [w for w in open_files.writers(generation) if _is_among(file.path, {path_of(w)})]
        if any(adapter_of(writer).inner(writer) is None for writer in found):
            break
    found.sort(key=depth, reverse=True)
    _holders[file] = [weakref.ref(writer) for writer in found]
    return found


def _is_an_idle_database(file: WrittenFile) -> bool:
    if file.path.endswith(("-wal", "-shm")):
        return True
    # Opening and closing the file would drop the locks that SQLite has on it.
    start = os.pread(file.descriptor, 16, 0)
    is_named_so = file.path.endswith((".db", ".sqlite", ".sqlite3"))
    return start == b"SQLite format 3\0" or (not start and is_named_so)


def _needs_no_saving(file: WrittenFile, allows_plain_files: bool, has_handles: bool) -> bool:
    if holders := _holders_of(file):
        if allows_plain_files and all(adapter_of(holder).is_plain for holder in holders):
            return True
        return bool(adapter_of(holders[0]).is_at_rest(holders[0]))
    with contextlib.suppress(OSError):
        if "log" in _name(file) and proc.appends(file.descriptor):
            return True
        if _is_an_idle_database(file):
            return True
    if proc.path_of(file.descriptor) != file.path:  # Another thread has closed it meanwhile.
        return True
    return not has_handles and bool(
        _TEMPORARY.search(file.path) or file.path in proc.shared_mappings()
    )


def check(*packers: Packer, allows_plain_files: bool = False) -> None:
    """Raise `UnsaveableError` if a file is open for writing, and these packs lack its writer.

    `allows_plain_files` is for loops whose own code runs again, and so opens its files again.
    """

    def noted(kind: str) -> list[Any]:
        return [value for packer in packers for value in packer.found.get(kind, ())]

    saved = {id(value): value for value in noted("open file") if writes(value)}
    paths = {*map(path_of, saved.values()), *map(os.path.realpath, noted("path"))}
    written = _written(os.getpid())
    for gone in _holders.keys() - set(written):
        del _holders[gone]
    unsaved = [
        file.path
        for file in written
        if not _is_among(file.path, paths)
        and not _needs_no_saving(file, allows_plain_files, bool(noted("handle")))
    ]
    unsaved += [
        path
        for value in list(SHARING)
        if id(value) not in saved and (path := path_of(value)) and is_of_concern(path)
        if not adapter_of(value).is_at_rest(value)
    ]
    own = {file.path for file in written}
    unsaved += [file.path for file in _written_by_other_programs() if file.path not in own]
    is_new = _refused.isdisjoint(unsaved)  # A thread that saves a file may soon be done.
    _refused.clear()
    _refused.update(unsaved)
    if unsaved:
        raise UnsaveableError(
            f"{open_files.portable(unsaved[0])} is being written by something that cannot be saved, "
            "so a resume would lose data in it (open and close it within one step, or write a file "
            "for each step)",
            ready=(lambda: True) if is_new else None,
        )


def is_new_holder(handle: Any, arguments: Iterable[Any]) -> bool:
    """Whether a handle that has just been made from these arguments writes a file."""
    if any(path_of(given) and writes(given) for given in arguments):
        return True
    written = set(_written(os.getpid()))
    new = written - _seen
    _seen.clear()
    _seen.update(written)
    new = {file for file in new if not _needs_no_saving(file, False, False)}
    inside = {id(part) for _, part in temporary_state.reachable(handle)} if new else set()
    return any(
        not holders or inside.intersection(map(id, holders)) for holders in map(_holders_of, new)
    )
