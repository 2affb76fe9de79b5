"""`--watch`: makes checkpoints out of the files that someone else's trainer saves.

An *item* is a file or folder that matches a pattern. It is saved once it is whole: by its format,
because a later one has appeared, or because it has been closed and unchanged for a while.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Collection
from pathlib import Path

from ...formats.checkpoint_details import WATCHED
from ...formats.checkpoints import Checkpoint, SupersededError, fence_of
from ...formats.events import Progress, Saved
from ...formats.inputs import files_under
from ...formats.pieces import DamagedError
from ..system import completeness, proc
from .checkpoint_context import CheckpointContext
from .cut_off_files import CutOffFiles
from .file_names import FileNames
from .links import Stamp, stamp_of
from .restless_files import RestlessFiles
from .saved_files import Entry

NEWEST = "PREEMPT_CHECKPOINT"

_GLANCE = 0.2
# How long an item has to stay as it is. A folder is written file by file, with pauses.
_QUIET = 1.0
_QUIET_FIRST_FOLDER = 10.0
_QUIET_SMALLER_FOLDER = 60.0
_NEVER_QUIET = 300.0

Shape = dict[str, Stamp]  # The stamp of each of an item's files.


class ExternalCheckpoints:
    """Watches a trainer's files from a thread, and commits a checkpoint for each new whole item."""

    shortest_pause, longest_pause = _GLANCE, 1.0  # Seconds between two looks.

    def __init__(self, context: CheckpointContext) -> None:
        self._context = context
        self._checkpoints = context.checkpoints
        self._workdir = context.workdir
        self._names = FileNames(context.workdir)
        self._fence = fence_of(context.layout, context.attempt)
        self._items: dict[str, dict[str, Entry]] = {}  # The files of each item that is saved.
        self._taken: dict[str, Shape] = {}  # What each item was like when it was saved.
        self._seen: dict[str, tuple[Shape, float]] = {}  # What each is like, and since when.
        self._cut_off = CutOffFiles(context.layout, context.attempt, context.workdir)
        self._restless = RestlessFiles(self._names, context.checkpoints.pieces)
        self._unsaved_since: dict[str, float] = {}
        self._held: set[str] = set()  # The items that were open or cut off at the last look.
        self._has_warned = False
        self._count = self.step = 0
        self._restored = Checkpoint(0, details={WATCHED: []})
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="watch", daemon=True)

    def put_back(self, fresh: bool) -> str | None:
        """Restore the last checkpoint's items, and move others aside. Returns the newest one's path."""
        found = (c for _, c in self._checkpoints.whole(self._context.warn, having=WATCHED))
        checkpoint = self._restored = next(found, self._restored)
        root = self._workdir.root
        files = checkpoint.files
        self.step = checkpoint.step
        for item in checkpoint.details[WATCHED]:
            self._items[item] = {n: e for n, e in files.items() if f"{n}/".startswith(f"{item}/")}
        self._move_unsaved_items_aside()
        if not fresh:
            files = {
                n: e
                for entries in self._items.values()
                for n, e in entries.items()
                if not (root / n).exists()
            }
        self._restore(files)
        self._taken = self._matches()
        of_first_pattern = self._matches(self._context.settings.watch[:1])
        main = [item for item in self._items if item in of_first_pattern]
        return os.path.relpath(root / main[-1], self._workdir.cwd) if main else None

    def _restore(self, files: dict[str, Entry]) -> None:
        self._workdir.restore(files, self._checkpoints.pieces, exactly=False)

    def _move_unsaved_items_aside(self) -> None:
        """Hide from the trainer each item that differs from its saved copy: it may be half written."""
        for item, shape in self._matches(self._context.settings.watch).items():
            if not self._is_saved(item, shape):
                aside = self._context.attempt_folder / "unfinished" / item
                aside.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(str(self._workdir.root / item), aside)

    def _is_saved(self, item: str, shape: Shape) -> bool:
        saved = {
            name: (e["bytes"], e.get("mtime")) for name, e in self._items.get(item, {}).items()
        }
        return saved == {name: (stamp[1], stamp[2]) for name, stamp in shape.items()}

    def start(self) -> None:
        """Start watching, if the job has any patterns."""
        if self._context.settings.watch:
            self._thread.start()

    def note_notice(self) -> None:
        """The trainer is about to be signalled. If it has a tracer, that sees what it is writing."""
        if self._thread.is_alive() and not self._cut_off.has_a_record():
            self._cut_off.note_open_in(proc.family(os.getpid()))

    def finish(self, cut_off: bool, killed: bool = False) -> None:
        """Stop, and look once more.

        If the trainer was `cut_off`, it may have been writing. `killed`: it had no time to react.
        """
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
            if cut_off:  # A shell's children outlive it.
                group = os.getpgrp()
                self._cut_off.note_open_in(p.pid for p in proc.all_processes() if p.group == group)
            self._look_at_the_end(cut_off, killed)

    def _look_at_the_end(self, cut_off: bool, killed: bool) -> None:
        self._try_to_look(ended=True, cut_off=cut_off)

    def files_elsewhere(self) -> dict[str, Entry]:
        """What the command's results have beside the working folder."""
        return {}

    def _follow(self) -> None:
        pause = self.shortest_pause
        while not self._stopping.wait(pause):
            began = time.thread_time()
            saved = self._try_to_look()
            affordable = min(self.longest_pause, 20 * (time.thread_time() - began))
            pause = max(self.shortest_pause, affordable) if saved else 10

    def _try_to_look(self, ended: bool = False, cut_off: bool = False) -> bool:
        try:
            self._look(ended, cut_off)
        except (SupersededError, FileNotFoundError):  # Or the trainer has just removed something.
            return True
        except (OSError, DamagedError) as error:
            self._context.warn(f"A watched file could not be saved: {error}. It is tried again.")
            return False
        return True

    def _matches(self, patterns: list[str] | None = None) -> dict[str, Shape]:
        found, root = {}, self._workdir.root
        self._workdir.catch_up()
        for pattern in self._context.settings.watch if patterns is None else patterns:
            for match in map(
                Path, glob.glob(f"{glob.escape(str(self._workdir.cwd))}/{pattern}", recursive=True)
            ):
                with contextlib.suppress(FileNotFoundError):
                    own = [p for p in files_under(match) if self._workdir.contains(str(p))]
                    shape = {str(path.relative_to(root)): stamp_of(path.stat()) for path in own}
                    item = str(match.relative_to(root))
                    is_original = all(map(self._workdir.is_original, shape, shape.values()))
                    if not (is_original or match.is_symlink() or self._names.is_outside(item)):
                        found[item] = shape
        return found

    def _new_items(self, matches: dict[str, Shape], now: float) -> list[str]:
        """Note since when each item has been unchanged. Returns the unsaved ones, oldest first."""
        self._seen = {
            item: self._seen[item] if self._seen.get(item, ({},))[0] == shape else (shape, now)
            for item, shape in matches.items()
        }
        new = [item for item in matches if self._taken.get(item) != matches[item]]
        return sorted(new, key=lambda item: age_of(matches[item]))

    def _look(self, ended: bool, cut_off: bool) -> None:
        """Store each new item that is whole, and commit a checkpoint if there was one."""
        now = time.monotonic()
        matches = self._matches()
        new = self._new_items(matches, now)
        busy = proc.open_for_writing() if new and not ended else set()
        torn = self._cut_off.names() if new and (cut_off or not ended) else set()
        newest_of_kind = {kind_of(item): item for item in new}
        stored, closed = {}, []
        for item in new:
            shape, since = self._seen[item]
            if not (busy.isdisjoint(s[0] for s in shape.values()) and torn.isdisjoint(shape)):
                self._seen[item] = shape, now  # Quiet counts from when it is closed.
                continue
            closed.append(item)
            sure = (ended and not cut_off) or newest_of_kind[kind_of(item)] != item
            if self._is_whole(item, shape, now - since, sure):
                with contextlib.suppress(FileNotFoundError):
                    stored[item] = {name: self._store(name, stamp) for name, stamp in shape.items()}
        self._held = set(new).difference(closed)
        after = self._matches() if stored else {}  # One may have been written again meanwhile.
        stored = {item: files for item, files in stored.items() if after.get(item) == matches[item]}
        taken = {item: matches[item] for item in stored}
        if not ended:
            restless = self._store_restless(
                {i: matches[i] for i in new if i not in stored}, closed, torn
            )
            stored.update({name: {name: entry} for name, entry in restless.items()})
            taken.update(
                {n: matches[n] for n, e in restless.items() if e["mtime"] == matches[n][n][2]}
            )
        self._conclude_look(stored, matches)
        self._taken.update(taken)
        self._warn_of_the_never_quiet([item for item in new if item not in stored], closed, now)

    def _store_restless(
        self, unsaved: dict[str, Shape], closed: list[str], torn: set[str]
    ) -> dict[str, Entry]:
        files = {item for item, shape in unsaved.items() if item in shape}
        self._restless.note(
            {name: unsaved[name][name] for name in files.intersection(closed)}, files
        )
        sizes = {n: e["bytes"] for item in files for n, e in self._items.get(item, {}).items()}
        stored = self._restless.store(files, torn, sizes)
        for name in stored:
            self._restless.forget(name)
        return stored

    def _conclude_look(
        self, stored: dict[str, dict[str, Entry]], matches: dict[str, Shape]
    ) -> None:
        if stored:
            self._commit(self._with(stored, matches))

    def _with(
        self, stored: dict[str, dict[str, Entry]], present: Collection[str]
    ) -> dict[str, dict[str, Entry]]:
        """The saved items and these. What the trainer has removed goes now that there is more."""
        return {
            **{i: e for i, e in self._items.items() if i in present and i not in stored},
            **stored,
        }

    def _warn_of_the_never_quiet(self, unsaved: list[str], closed: list[str], now: float) -> None:
        self._unsaved_since = {item: self._unsaved_since.get(item, now) for item in unsaved}
        for item in self._unsaved_since.keys() & closed:
            is_changing = (
                self._seen[item][1] == now and now - self._unsaved_since[item] > _NEVER_QUIET
            )
            if is_changing and not self._has_warned:
                self._has_warned = True
                self._context.warn(
                    f"{item} keeps changing, so no whole version of it could be saved for "
                    f"{_NEVER_QUIET / 60:g} minutes. Give each save a new name."
                )

    def _is_whole(self, item: str, shape: Shape, quiet: float, sure: bool) -> bool:
        """Whether an item that has been `quiet` so long is complete. `sure`: its writer is done."""
        told = [completeness.is_whole(self._names.path_of(name)) for name in shape]
        if False in told or sure:
            return False not in told
        if item in shape:  # One file.
            return told[0] or quiet >= _QUIET
        before = next((i for i in reversed(self._items) if kind_of(i) == kind_of(item)), None)
        if before is None:
            return quiet >= _QUIET_FIRST_FOLDER
        as_full = {n[len(before) :] for n in self._items[before]} <= {n[len(item) :] for n in shape}
        return quiet >= (_QUIET if as_full else _QUIET_SMALLER_FOLDER)

    def _store(self, name: str, stamp: Stamp) -> Entry:
        path = self._names.path_of(name)
        mode, pieces = stat.S_IMODE(path.stat().st_mode), self._checkpoints.pieces.put_file(path)
        return {
            "kind": "file",
            "mode": mode,
            "bytes": stamp[1],
            "mtime": stamp[2],
            "pieces": pieces,
        }

    def _watched_of(self, items: dict[str, dict[str, Entry]]) -> list[str]:
        return list(items)

    def _files_of(self, items: dict[str, dict[str, Entry]]) -> dict[str, Entry]:
        return {name: entry for entries in items.values() for name, entry in entries.items()}

    def _commit(self, items: dict[str, dict[str, Entry]]) -> None:
        files = self._files_of(items)
        watched, step = self._watched_of(items), self.step
        if watched and items[watched[-1]] is not self._items.get(watched[-1]):
            numbers = re.findall(r"\d{1,15}", Path(watched[-1]).name)
            step = int(numbers[-1]) if numbers else self.step + 1
        size = sum(entry.get("bytes", 0) for entry in files.values())
        name = self._context.checkpoint_name(self._count + 1)
        self._checkpoints.commit(
            name, Checkpoint(step, size, {}, files, {WATCHED: watched}), self._fence
        )
        self._items = items
        self._count += 1
        self.step = step
        if watched:
            self._context.events.emit(Progress(step=step))
        self._context.events.emit(Saved(name=name, step=step, bytes=size))
        self._checkpoints.prune(self._context.settings.keep, self._fence)


def age_of(shape: Shape) -> int:
    """When an item was last written, in nanoseconds since the epoch."""
    return max(stamp[2] for stamp in shape.values())


def kind_of(item: str) -> str:
    """An item's name without its numbers, which is the same for a series of checkpoints."""
    return re.sub(r"\d+", "#", item)
