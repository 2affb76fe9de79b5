"""Replaces a working folder's links by copies, for a job whose writes no tracer can redirect."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ...formats.errors import PreemptError
from ...formats.inputs import files_under
from ..system.tracer_requests import untraced
from . import layout
from .links import LEFT_OUT, Links, Original, is_ours, source_of, target_of

if TYPE_CHECKING:
    from .working_folder import Workdir

MOST_UNNAMED = 2 << 30  # Bytes that are copied although the job's code does not name them.
_MOST_UNNAMED_FILES = 50_000
_ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class NoRoomError(PreemptError):
    """An input can neither be copied nor be linked safely."""


def do_without_a_tracer(workdir: Workdir, why: str, warn: Callable[[str], object]) -> None:
    """Replace the links, and tell the user `why` there is no tracer."""
    replace_links(workdir, f"The job runs without its file tracer, because {why}", warn)


def replace_links(workdir: Workdir, reason: str, warn: Callable[[str], object]) -> None:
    """Copy each original that could be written through its link. `reason` begins the warning."""
    links, room, left_out = workdir.links, MOST_UNNAMED, []
    named = tuple(f"{name}/" for name in (*workdir.plan["large"], *workdir.inputs))
    with untraced():
        for link in sorted(layout.our_links_in(links.root), key=os.path.isdir):
            name, source = links.name_of(link), Path(source_of(target_of(link)))
            is_named = f"{name}/".startswith(named) or any(n.startswith(f"{name}/") for n in named)
            is_named = is_named or source.is_relative_to(workdir.bundle_files)
            if not (source.exists() and _is_writable(source)):
                continue
            size = _size_of(source, None if is_named else room)
            if size is None:
                links.note({name: Original(LEFT_OUT)})
                os.unlink(link)
                left_out.append(name)
            elif size > shutil.disk_usage(links.root).free:
                raise NoRoomError(
                    f"{reason}, so it needs its own copy of {name}, and {links.root} has no room for "
                    f"that. Make the original read-only (`chmod -R a-w {source}`), and resume the job."
                )
            else:
                room -= 0 if is_named else size
                _copy(links, link, [])
    text = f"{reason}. Outside its folder, a resume takes back only the lines that Python appends."
    if left_out:
        text += (
            f" These are too large to copy, and are left out: {', '.join(left_out[:5])}. Name those "
            "that the job needs with --data."
        )
    warn(text)


def _is_writable(source: Path) -> bool:
    def can_change(path: str) -> bool:
        return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & _ANY_WRITE)

    inner = (f"{folder}/{name}" for folder, one, other in os.walk(source) for name in one + other)
    return can_change(str(source)) or any(map(can_change, inner))


def _size_of(source: Path, most: int | None) -> int | None:
    """The bytes in a file or folder. None if that is more than `most`, or it has too many files."""
    total = 0
    for count, file in enumerate(files_under(source)):
        total += file.stat().st_size
        if most is not None and (total > most or count > _MOST_UNNAMED_FILES):
            return None
    return total


def _copy(links: Links, path: str, above: list[str]) -> None:
    """`above` has the originals that are being copied, which a user's link may lead back to."""
    target = target_of(path)
    if not is_ours(target) or not os.access(path, os.R_OK):
        return
    if not os.path.isdir(path):
        links.copy_up(path)
    elif not any(Path(folder).is_relative_to(source_of(target)) for folder in above):
        links.open_up(path)
        for name in os.listdir(path):
            _copy(links, f"{path}/{name}", [*above, source_of(target)])
