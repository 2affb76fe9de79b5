"""A *run folder* is one that a job's set-up makes for its loop to fill, such as `logs/version_3`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

from ...formats.checkpoint_details import EXPLICIT_LOOP, INSIDE, OUTSIDE, RUN_FOLDERS, SET_UP
from ...formats.checkpoints import Checkpoint
from ...formats.json_files import write_json
from ...formats.run_layout import RunLayout
from ..system import tracer_requests
from ..system.tracer_requests import untraced
from ..tracing import syscalls
from ..workdir.clock_names import shape_of
from ..workdir.working_folder import Workdir

# One with more in it by the loop's first step holds data, which is not to be fetched again.
_MOST_ENTRIES, _MOST_BYTES = 30, 4 << 20
_MOST_BESIDE = 2000


def among(made: Iterable[str], workdir: Workdir) -> dict[str, list[str]]:
    """The run folders among these paths. One elsewhere has the like-named ones beside it."""
    found = {}
    with untraced():
        for name in made:
            path = os.path.join(workdir.root, name)
            if os.path.isdir(path) and not os.path.islink(path) and _is_nearly_empty(path):
                parent = os.path.dirname(path)
                beside = os.listdir(parent) if os.path.isabs(name) else []
                alike = [n for n in beside if shape_of(f"{parent}/{n}") == shape_of(path)]
                if len(alike) <= _MOST_BESIDE:
                    found[name] = alike
    return found


def _is_nearly_empty(folder: str) -> bool:
    inner = (f"{above}/{name}" for above, one, other in os.walk(folder) for name in one + other)
    paths = list(itertools.islice(inner, _MOST_ENTRIES + 1))
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    return len(paths) <= _MOST_ENTRIES and size <= _MOST_BYTES


def clear_away(checkpoint: Checkpoint, workdir: Workdir, layout: RunLayout, attempt: int) -> None:
    """Before the set-up runs again, take its run folders out of its sight.

    Those in the working folder are deleted, since the checkpoint has them. After a light set-up, so
    is all else that the job has changed there. The tracer hides the others.
    """
    is_in_a_loop = INSIDE in checkpoint.details or EXPLICIT_LOOP in checkpoint.details
    folders = checkpoint.details.get(RUN_FOLDERS, {}) if is_in_a_loop else {}
    is_light = is_in_a_loop and checkpoint.details[SET_UP]["light"]
    with untraced():
        if is_light:
            workdir.undo_all_but({}, lambda name: False)
        for name in (name for name in folders if not os.path.isabs(name)):
            workdir.remove(name)
    elsewhere = {path: folders[path] for path in folders if os.path.isabs(path)}
    ahead = _written_by_the_loop(checkpoint, workdir) if EXPLICIT_LOOP in checkpoint.details else []
    if elsewhere or ahead:
        write_json(layout.hidden(attempt), {"folders": elsewhere, "ahead": ahead})
        if tracer_requests.ask(tracer_requests.HIDE, 1):
            syscalls.install_filter(every_look_up=True)


def _written_by_the_loop(checkpoint: Checkpoint, workdir: Workdir) -> list[str]:
    """The files that a repeated set-up finds in a later state than the first one did."""
    details = checkpoint.details
    times = {path: time for path, (_, time, _) in details[OUTSIDE]["files"].items()}
    if not details[SET_UP]["light"]:
        times |= {f"{workdir.root}/{n}": e.get("mtime", 0) for n, e in checkpoint.files.items()}
    return [path for path, time in times.items() if time > details[SET_UP]["ended"]]
