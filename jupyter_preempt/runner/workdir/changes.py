"""Finds what a job has changed in its working folder, at a cost that ignores what it has only read."""

from __future__ import annotations

import collections
import os
import stat
import threading
import time
from typing import NamedTuple

from .links import LEFT_OUT, LINK, Links, Original, is_disguised, stamp_of, target_of
from .saved_files import SETTLED_NS

_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_CROWDED = 1000  # A folder with more entries is listed again only when its times have changed.


class Changes(NamedTuple):
    """How a working folder differs from its layout."""

    written: dict[str, os.stat_result]  # Parents come first.
    removed: list[str]  # Without what was inside a removed folder.


class _Listing(NamedTuple):
    own: list[tuple[str, bool]]  # Each entry but our disguised links, and whether it is a link.
    removed: list[str]


class Survey:
    """Compares a working folder with the entries that it was laid out with."""

    def __init__(self, links: Links, originals: dict[str, Original]) -> None:
        self._links = links
        self._originals: dict[str, dict[str, Original]] = collections.defaultdict(
            dict
        )  # By folder.
        self._offset = 0
        self._listings: dict[str, tuple[tuple[int, int], _Listing]] = {}
        self._lock = threading.Lock()
        for name, original in originals.items():
            self._add(name, original)

    def _add(self, name: str, original: Original) -> None:
        folder, _, entry = name.rpartition("/")
        self._originals[folder][entry] = original
        if original.stamp == LEFT_OUT:
            del self._originals[folder][entry]

    def catch_up(self) -> None:
        """Read what has been added to the journal of links."""
        with self._lock:
            noted, self._offset = self._links.noted_after(self._offset)
            for name, original in noted:
                self._add(name, original)

    def original(self, name: str) -> Original | None:
        """What the job was given under this name, as of the last `catch_up`."""
        folder, _, entry = name.rpartition("/")
        return self._originals.get(folder, {}).get(entry)

    def originals_in(self, folder: str) -> list[str]:
        """The names of the entries that the job was given in a folder."""
        return [f"{folder}/{entry}" for entry in self._originals.get(folder, ())]

    def changes(self) -> Changes:
        """Compare the folder as it is now. Python's caches and environments are left out."""
        self.catch_up()
        found = Changes({}, [])
        self._compare("", found)
        return found

    def _compare(self, folder: str, found: Changes) -> None:
        listing, prefix = self._listing(folder), f"{folder}/" if folder else ""
        if listing is None:
            found.written.pop(folder, None)
            return
        originals = self._originals.get(folder, {})
        found.removed.extend(prefix + entry for entry in listing.removed)
        for entry, is_link in listing.own:
            name = prefix + entry
            try:
                # Unlike `lstat`, a `stat` does not always stop for the tracer.
                status = os.stat(f"{self._links.root}/{name}", follow_symlinks=not is_link)
            except FileNotFoundError:
                continue
            if entry not in originals or originals[entry].stamp != stamp_of(status):
                found.written[name] = status
            if stat.S_ISDIR(status.st_mode):
                self._compare(name, found)

    def _listing(self, folder: str) -> _Listing | None:
        path = f"{self._links.root}/{folder}"
        try:
            if folder in self._listings and self._listings[folder][0] == _times_of(path):
                return self._listings[folder][1]
            status = os.stat(path)
            entries = {entry.name: entry.is_symlink() for entry in os.scandir(path)}
        except (FileNotFoundError, NotADirectoryError):
            return None
        originals = self._originals.get(folder, {})
        if folder and (entries.keys() & _ENVIRONMENT_MARKS) - originals.keys():
            return None  # Gigabytes that the job can install again, and work only here.
        own = [
            (entry, is_link)
            for entry, is_link in entries.items()
            if entry != "__pycache__"
            if not (is_link and _is_untouched_link(originals.get(entry), f"{path}/{entry}"))
        ]
        listing = _Listing(own, sorted(originals.keys() - entries.keys() - {"__pycache__"}))
        if len(entries) > _CROWDED and time.time_ns() - status.st_ctime_ns > SETTLED_NS:
            self._listings[folder] = (status.st_ino, status.st_ctime_ns), listing
        return listing


def _is_untouched_link(original: Original | None, path: str) -> bool:
    return (original is not None and original.stamp == LINK) or is_disguised(target_of(path))


def _times_of(folder: str) -> tuple[int, int]:
    descriptor = os.open(
        folder, os.O_RDONLY
    )  # On NFS, this asks the server where `stat` would not.
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_ino, status.st_ctime_ns
