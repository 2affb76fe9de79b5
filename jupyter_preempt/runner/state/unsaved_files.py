"""Refuses a checkpoint while a file is being written by something that the checkpoint does not hold.

Such a file may lack what its writer holds back, and a resume could only start it afresh.
"""

from __future__ import annotations

import contextlib
import gc
import os
import re
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from ..system import proc
from ..system.proc import WrittenFile
from . import temporary_state, written_files
from .open_files import adapter_of, path_of, portable, writes
from .packing import Packer
from .registry import UnsaveableError
from .written_files import holders_of, is_a_log, is_among, is_of_concern

_TEMPORARY = re.compile(r"/tmp\w{8}[^/]*$")

# Writers that may be in the middle of something while another, saved one has the same file.
SHARING: weakref.WeakSet[Any] = weakref.WeakSet()
_seen: set[WrittenFile] = set()  # What was open when a handle was last made.
_refused: set[str] = set()


def refusal(path: str, writer: str = "something that cannot be saved") -> str:
    """Why no checkpoint can be taken while this file is open."""
    return (
        f"{portable(path)} is being written by {writer}, so a resume would lose data in it (open "
        "and close it within one step, or write a file for each step)"
    )


def check(*packers: Packer, reopened: Collection[str] | None = None) -> None:
    """Raise `UnsaveableError` if a file is open for writing, and these packs lack its writer.

    `reopened` is given for a loop whose own code runs again on a resume: the files that it opens
    before its first step. Warnings are noted in the first packer.
    """

    def noted(kind: str) -> list[Any]:
        return [value for packer in packers for value in packer.found.get(kind, ())]

    saved = {id(value): value for value in noted("open file") if writes(value)}
    paths = {*map(path_of, saved.values()), *map(os.path.realpath, noted("path"))}
    has_handles = bool(noted("handle"))
    unsaved = []
    written = written_files.by_this_process()
    for file in written:
        if is_among(file.path, paths) or _needs_no_saving(file, has_handles):
            continue
        if file.path in (reopened or ()) and _is_plain(file):
            continue
        if _is_appended_to(file) and _is_plain(file) and (has_handles or reopened is not None):
            continue
        if _is_appended_to(file) and is_a_log(file.path) and not _is_from_os_open(file):
            packers[0].note(
                "warning",
                f"{portable(file.path)} is kept open by something that is not saved, so the lines "
                "after an eviction may be missing from it. Write it through a variable or `logging`.",
            )
        else:
            unsaved.append(file.path.removesuffix("-shm"))
    unsaved += [
        path
        for value in list(SHARING)
        if id(value) not in saved and (path := path_of(value)) and is_of_concern(path)
        if not adapter_of(value).is_at_rest(value)
    ]
    _refuse([*unsaved, *written_files.by_other_programs()])


def _refuse(paths: list[str]) -> None:
    is_new = _refused.isdisjoint(paths)
    _refused.clear()
    _refused.update(paths)
    if paths and is_new:  # Its writer may be garbage, or a thread that is soon done.
        gc.collect()
        raise UnsaveableError(refusal(paths[0]), ready=lambda: True)
    if paths:
        raise UnsaveableError(refusal(paths[0]))


def _is_plain(file: WrittenFile) -> bool:
    holders = holders_of(file)
    return bool(holders) and all(adapter_of(holder).is_plain for holder in holders)


def _is_appended_to(file: WrittenFile) -> bool:
    with contextlib.suppress(OSError):
        return proc.appends(file.descriptor)
    return False


def _is_from_os_open(file: WrittenFile) -> bool:
    """A variable would keep its number, which after a resume is another file's."""
    with contextlib.suppress(OSError):
        return not (holders_of(file) or os.get_inheritable(file.descriptor))
    return False


def _needs_no_saving(file: WrittenFile, has_handles: bool) -> bool:
    if proc.path_of(file.descriptor) != file.path:  # Another thread has closed it meanwhile.
        return True
    if holders := holders_of(file):
        return bool(adapter_of(holders[0]).is_at_rest(holders[0]))
    with contextlib.suppress(OSError):
        if _is_of_sqlite(file):
            return not proc.has_a_write_lock(file.descriptor)  # As a transaction does.
    is_temporary = bool(_TEMPORARY.search(file.path))
    return not has_handles and (is_temporary or file.path in proc.shared_mappings())


def _is_of_sqlite(file: WrittenFile) -> bool:
    if file.path.endswith(("-wal", "-shm")):
        return True
    # Opening and closing the file would drop the locks that SQLite has on it.
    start = os.pread(file.descriptor, 16, 0)
    is_named_so = file.path.endswith((".db", ".sqlite", ".sqlite3"))
    return start == b"SQLite format 3\0" or (not start and is_named_so)


def is_new_holder(handle: Any, arguments: Iterable[Any]) -> bool:
    """Whether a handle that has just been made from these arguments writes a file."""
    if any(path_of(given) and writes(given) for given in arguments):
        return True
    written = set(written_files.by_this_process())
    new = written - _seen
    _seen.clear()
    _seen.update(written)
    new = {
        file
        for file in new
        if not _needs_no_saving(file, False)
        and not (_is_appended_to(file) and (_is_plain(file) or is_a_log(file.path)))
    }
    inside = {id(part) for _, part in temporary_state.reachable(handle)} if new else set()
    return any(
        not holders or inside.intersection(map(id, holders)) for holders in map(holders_of, new)
    )
