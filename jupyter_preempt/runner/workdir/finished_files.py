"""Saves each file that a command has finished, where the job's folder would go with its pod."""

from __future__ import annotations

import os
import re
import stat

from ...formats.checkpoint_details import WATCHED
from .checkpoint_context import CheckpointContext
from .external_checkpoints import ExternalCheckpoints, Shape
from .links import stamp_of
from .saved_files import Entry

# A trainer writes such a folder file by file, and can only go on from a whole one.
_ONE_SAVE = re.compile(
    r"(.*?/)??([^/]*(checkpoint|ckpt|step|epoch|iter|snapshot|model)[^/]*\d[^/]*|\d{1,9})(?=/)",
    re.IGNORECASE,
)
_PASSING = re.compile(r"(^|/)(\.cache|__pycache__)/|\.(te?mp|part|lock)$")
_A_LOG = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl)$|tfevents")
_FOR_NEIGHBOURS = 60.0  # Seconds for which a file waits for those beside it.


def _item_of(name: str) -> str:
    folder = _ONE_SAVE.match(name)
    return folder[0] if folder else name


class FinishedFiles(ExternalCheckpoints):
    """Adds to the watched items each other file, or folder of one save, that the command writes."""

    shortest_pause, longest_pause = 1.0, 60.0

    def __init__(self, context: CheckpointContext) -> None:
        super().__init__(context)
        self._others: set[str] = set()
        self._busy_folders: set[str] = set()

    def put_back(self, fresh: bool) -> str | None:
        newest = super().put_back(fresh)
        watched = self._watched_prefixes(self._items)
        for name, entry in self._restored.files.items():
            if entry["kind"] == "file" and not f"{name}/".startswith(watched):
                self._items.setdefault(_item_of(name), {})[name] = entry
                self._others.add(_item_of(name))
        for item in self._others & self._taken.keys():
            if not self._is_saved(item, self._taken[item]):
                del self._taken[item]
        return newest

    def start(self) -> None:
        self._thread.start()

    @staticmethod
    def _watched_prefixes(items: dict[str, Shape] | dict[str, dict[str, Entry]]) -> tuple[str, ...]:
        return tuple(f"{item}/" for item in items)

    def _matches(self, patterns: list[str] | None = None) -> dict[str, Shape]:
        found = super()._matches(patterns)
        if patterns is not None:
            return found
        watched, others = self._watched_prefixes(found), dict[str, Shape]()
        for name, status in self._workdir.changes()[0].items():
            is_wanted = stat.S_ISREG(status.st_mode) and not _PASSING.search(name)
            if is_wanted and not f"{name}/".startswith(watched):
                item = _item_of(name)
                # A log that stays open must not hold back its folder, nor may a watched item be in one.
                is_apart = _A_LOG.search(name) and name.count("/") > item.count("/") + 1
                is_apart = is_apart or any(prefix.startswith(f"{item}/") for prefix in watched)
                others.setdefault(name if is_apart else item, {})[name] = stamp_of(status)
        self._others = (self._others | others.keys()) - found.keys()
        return {**others, **found}

    def _new_items(self, matches: dict[str, Shape], now: float) -> list[str]:
        new = super()._new_items(matches, now)
        self._busy_folders = {
            os.path.dirname(item)
            for item in new
            if now - self._seen[item][1] < self.shortest_pause and not _A_LOG.search(item)
        }
        return new

    def _is_whole(self, item: str, shape: Shape, quiet: float, sure: bool) -> bool:
        # Weights and an optimizer's state, side by side, are only of use as a pair.
        waits = item in shape and os.path.dirname(item) in self._busy_folders
        is_ending = self._stopping.is_set()
        if item in self._others and waits and quiet < _FOR_NEIGHBOURS and not is_ending:
            return False
        if item in self._others and is_ending:  # Nothing is going to change any more.
            quiet = max(quiet, 10.0)
        return super()._is_whole(item, shape, quiet, sure)

    def _watched_of(self, items: dict[str, dict[str, Entry]]) -> list[str]:
        return [item for item in items if item not in self._others]

    def _look(self, ended: bool, cut_off: bool) -> None:
        names = self._checkpoints.names()
        # A program that calls `preempt.loop` has checkpoints of its own, with all its files.
        if not names or WATCHED in self._checkpoints.manifest(names[0]).details:
            super()._look(ended, cut_off)
