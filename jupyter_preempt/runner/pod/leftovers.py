"""What a command has left in its folder, which would go with its machine."""

from __future__ import annotations

import glob
import os

from ...formats.bundle import Bundle
from ...formats.checkpoint_details import WATCHED
from ...formats.checkpoints import FINAL, Checkpoint
from ...formats.event_log import EventLog
from ...formats.events import Warned
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..system.completeness import is_whole
from ..workdir.cut_off_files import CutOffFiles, mend_after_a_kill, unfinished_name
from ..workdir.file_names import FileNames
from ..workdir.outside_files import OutsideFiles
from ..workdir.saved_files import Entry, store
from ..workdir.working_folder import Workdir


def _watched_folders(workdir: Workdir, patterns: list[str]) -> tuple[str, ...]:
    """What `--watch` matches, each as a prefix of names in the working folder."""
    cwd = glob.escape(str(workdir.cwd))
    matches = [m for pattern in patterns for m in glob.glob(f"{cwd}/{pattern}", recursive=True)]
    return tuple(f"{os.path.relpath(match, workdir.root)}/" for match in matches)


def _gather(
    layout: RunLayout, workdir: Workdir, last: Checkpoint, pieces: Pieces
) -> dict[str, Entry]:
    """Mend the working folder, and return entries for it and for what is left elsewhere."""
    number, names = layout.attempt_numbers()[-1], FileNames(workdir)

    def warn(text: str) -> None:
        EventLog(layout.events(number)).emit(Warned(text=text))

    mend_after_a_kill(layout, workdir, last.files, pieces, warn)
    CutOffFiles(layout, number, workdir).hand_over()
    files = workdir.snapshot(pieces, spool=None)
    safe = {name: entry for name, entry in last.files.items() if names.is_outside(name)}
    for name, entry in OutsideFiles(layout, workdir).entries(pieces, warn).items():
        if entry["kind"] == "file" and entry["mtime"] != safe.get(name, {}).get("mtime"):
            files[unfinished_name(workdir, name)] = entry
    return {**files, **safe}


def keep_everything(layout: RunLayout, bundle: Bundle) -> None:
    """Before its machine is given back, put all that a command has written into a checkpoint."""
    manifest, numbers = bundle.manifest(), layout.attempt_numbers()
    if not (manifest.command and numbers):
        return
    checkpoints = bundle.checkpoints(layout)
    last = next((c for _, c in checkpoints.whole(warn=print)), Checkpoint(0, details={WATCHED: []}))
    settings = RunSettings.read(layout.settings)
    workdir = Workdir.of(layout, manifest, settings, None)
    if WATCHED in last.details and not checkpoints.path(FINAL).exists() and workdir.take_over():
        files = _gather(layout, workdir, last, checkpoints.pieces)
        store(files, checkpoints.pieces)
        for name in files.keys() & last.files.keys():  # A torn file does not replace a whole one.
            is_new = files[name]["kind"] == "file" and files[name] is not last.files[name]
            if is_new and is_whole(workdir.root / name) is False:
                files[name] = last.files[name]
        # Of what is watched, only whole items may be put back.
        items = _watched_folders(workdir, settings.watch)
        files = {n: e for n, e in files.items() if not f"{n}/".startswith(items)}
        whole = tuple(f"{item}/" for item in last.details[WATCHED])
        files.update({n: e for n, e in last.files.items() if f"{n}/".startswith(whole)})
        files.update(
            {n: e for n, e in last.files.items() if e["kind"] == "link" and f"{n}/" in items}
        )
        size = sum(entry.get("bytes", 0) for entry in files.values())
        checkpoints.commit(
            f"{numbers[-1]:04}-999999",
            Checkpoint(last.step, size, {}, files, last.details),
            lambda: None,
        )
