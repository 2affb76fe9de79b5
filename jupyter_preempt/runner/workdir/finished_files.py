"""Saves each file that a command has finished, where the job's folder would go with its pod."""

from __future__ import annotations

import contextlib
import os
import stat

from ...formats.checkpoint_details import WATCHED
from ...formats.pieces import DamagedError
from .checkpoint_context import CheckpointContext
from .cut_off_files import CutOffFiles, mend_after_a_kill
from .external_checkpoints import ExternalCheckpoints, Shape
from .file_kinds import A_LOG, ONLY_A_LOG, PASSING, item_of
from .links import stamp_of
from .outside_files import OutsideFiles
from .saved_files import Entry
from .saved_links import leads_to, links_to_save

_FOR_NEIGHBOURS = 60.0  # Seconds for which a file waits for those beside it.


class FinishedFiles(ExternalCheckpoints):
    """Adds to the watched items each other file, or folder of one save, that the command writes."""

    shortest_pause, longest_pause = 1.0, 60.0

    def __init__(self, context: CheckpointContext) -> None:
        super().__init__(context)
        self._others: set[str] = set()
        self._busy_folders: set[str] = set()
        self._overdue: set[str] = set()
        self._links: dict[str, Entry] = {}  # Those that are saved.
        self._links_found: list[str] = []
        self._outside = OutsideFiles(context.layout, context.workdir)
        self._doubts_outside = False  # Whether a cut may have left half a save there.

    def put_back(self, fresh: bool) -> str | None:
        newest = super().put_back(fresh)
        self._links = {n: e for n, e in self._restored.files.items() if e["kind"] == "link"}
        if self._has_no_checkpoints_of_its_own():
            self._mend_what_was_left(fresh)
        elif fresh:
            with contextlib.suppress(DamagedError):
                newest_own = self._checkpoints.manifest(self._checkpoints.names()[0])
                self._outside.note_carried(newest_own.files)
        watched = self._watched_prefixes(self._items)
        for name, entry in self._restored.files.items():
            if entry["kind"] == "file" and not f"{name}/".startswith(watched):
                self._items.setdefault(item_of(name), {})[name] = entry
                self._others.add(item_of(name))
        for item in self._others & self._taken.keys():
            # Nothing outside the folder is mended, so there an unsaved item has to change first.
            if not (self._is_saved(item, self._taken[item]) or self._names.is_outside(item)):
                del self._taken[item]
        return newest

    def _restore(self, files: dict[str, Entry]) -> None:
        super()._restore({n: e for n, e in files.items() if not self._names.is_outside(n)})
        self._outside.put_back(files, self._checkpoints.pieces, self._context.warn)

    def _mend_what_was_left(self, fresh: bool) -> None:
        layout, workdir, pieces = self._context.layout, self._workdir, self._checkpoints.pieces
        for number in layout.attempt_numbers() if fresh else ():
            CutOffFiles(layout, number, workdir).set_unchecked(False)
        mend_after_a_kill(layout, workdir, self._restored.files, pieces, self._context.warn)
        paths = {name: workdir.root / name for name in self._links}
        dangling = [name for name, path in paths.items() if path.is_symlink() and not path.exists()]
        workdir.restore({name: self._links[name] for name in dangling}, pieces, exactly=False)

    def start(self) -> None:
        self._cut_off.set_unchecked(True)
        self._thread.start()

    def _look_at_the_end(self, cut_off: bool, killed: bool) -> None:
        warn = self._context.warn
        if self._context.layout.superseded(self._context.attempt):  # The folder is another's now.
            return
        try:
            if cut_off and self._has_no_checkpoints_of_its_own():
                safe = self._files_of(self._items)
                self._cut_off.mend(safe, self._checkpoints.pieces, killed, warn)
            self._cut_off.set_unchecked(False)
        except (OSError, DamagedError) as error:
            warn(f"The command's last files could not be checked, and are not saved: {error}.")
            return
        self._doubts_outside = cut_off and (killed or bool(self._cut_off.names()))
        super()._look_at_the_end(cut_off, killed)

    def files_elsewhere(self) -> dict[str, Entry]:
        return self._outside.entries(self._checkpoints.pieces, self._context.warn)

    @staticmethod
    def _watched_prefixes(items: dict[str, Shape] | dict[str, dict[str, Entry]]) -> tuple[str, ...]:
        return tuple(f"{item}/" for item in items)

    def _matches(self, patterns: list[str] | None = None) -> dict[str, Shape]:
        found = super()._matches(patterns)
        if patterns is not None:
            return found
        watched, others = self._watched_prefixes(found), dict[str, Shape]()
        inside = self._workdir.changes().written.items()
        written = {name: status for name, status in inside if not self._names.is_outside(name)}
        written.update(self._outside.written(self._context.warn))
        self._links_found = [
            n for n, s in written.items() if stat.S_ISLNK(s.st_mode) and not PASSING.search(n)
        ]
        for name, status in written.items():
            is_wanted = stat.S_ISREG(status.st_mode) and not PASSING.search(name)
            if is_wanted and not f"{name}/".startswith(watched):
                item = item_of(name)
                # A log that stays open must not hold back its folder, nor may a watched item be in one.
                is_apart = A_LOG.search(name) and name.count("/") > item.count("/") + 1
                is_apart = is_apart or any(prefix.startswith(f"{item}/") for prefix in watched)
                others.setdefault(name if is_apart else item, {})[name] = stamp_of(status)
        self._others = (self._others | others.keys()) - found.keys()
        return {**others, **found}

    def _new_items(self, matches: dict[str, Shape], now: float) -> list[str]:
        new = super()._new_items(matches, now)
        being_replaced = self._held & self._items.keys()
        self._busy_folders = {
            os.path.dirname(item)
            for item in new
            if now - self._seen[item][1] < self.shortest_pause or item in being_replaced
            if not A_LOG.search(item)
        }
        self._overdue = {i for i, at in self._unsaved_since.items() if now - at >= _FOR_NEIGHBOURS}
        return [i for i in new if not (self._doubts_outside and self._names.is_outside(i))]

    def _is_whole(self, item: str, shape: Shape, quiet: float, sure: bool) -> bool:
        # Weights and an optimizer's state, side by side, are only of use as a pair.
        waits = item in shape and os.path.dirname(item) in self._busy_folders
        is_ending = self._stopping.is_set()
        if item in self._others and waits and item not in self._overdue and not is_ending:
            return False
        if item in self._others and is_ending:  # Nothing is going to change any more.
            quiet = max(quiet, 10.0)
        return super()._is_whole(item, shape, quiet, sure)

    def _watched_of(self, items: dict[str, dict[str, Entry]]) -> list[str]:
        return [item for item in items if item not in self._others]

    def _files_of(self, items: dict[str, dict[str, Entry]]) -> dict[str, Entry]:
        return {**super()._files_of(items), **self._links}

    def _conclude_look(
        self, stored: dict[str, dict[str, Entry]], matches: dict[str, Shape]
    ) -> None:
        """Commit the new items, and the links that lead to what is saved."""
        before, links = self._links, dict[str, Entry]()
        if stored:
            stored = {**self._open_logs(), **stored}
        items = self._with(stored, matches)
        if self._links_found:
            unsaved = [name for item in matches.keys() - items.keys() for name in matches[item]]
            links = links_to_save(
                self._names, self._links_found, before, super()._files_of(items), unsaved
            )
        if not stored and links.items() <= before.items():
            return
        # What the trainer has removed stays while a link leads to it, or while nothing is newer.
        targets = {leads_to(self._names, name, entry) for name, entry in links.items()}
        for item, files in self._items.items():
            is_needed = not stored or item in targets or not targets.isdisjoint(files)
            is_replaced = any(f"{item}/".startswith(f"{name}/") for name in links)
            if is_needed and not is_replaced and item not in items:
                items = {item: files, **items}
        self._links = links
        try:
            self._commit(items)
        except BaseException:
            self._links = before
            raise

    def _open_logs(self) -> dict[str, dict[str, Entry]]:
        """They are of use wherever they end, so they go along whenever something else is saved."""
        logs = (item for item in self._held & self._others if ONLY_A_LOG.search(item))
        entries = {name: self._restless.store_so_far(name) for name in logs}
        return {name: {name: entry} for name, entry in entries.items() if entry}

    def _has_no_checkpoints_of_its_own(self) -> bool:
        """A program that calls `preempt.loop` has such, with all its files."""
        names = self._checkpoints.names()
        with contextlib.suppress(DamagedError):
            return not names or WATCHED in self._checkpoints.manifest(names[0]).details
        return not any(WATCHED not in c.details for _, c in self._checkpoints.whole(lambda _: None))

    def _look(self, ended: bool, cut_off: bool) -> None:
        if self._has_no_checkpoints_of_its_own():
            super()._look(ended, cut_off)
