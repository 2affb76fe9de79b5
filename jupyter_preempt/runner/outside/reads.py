"""In the tracer: notices an input that has changed between two attempts.

Each tracer appends to a file in the run's `reads` folder what the job has opened for reading.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...formats.atomic_files import replacing
from ...formats.run_layout import RunLayout
from ...formats.run_variables import IGNORED_FILES
from ..system import proc
from . import places
from .segments import Mark

MOST_FILES = 500_000  # Of further ones, only the time of their last change is looked at.
_CLOSELY_WATCHED = 2000  # The first ones are also compared by content, and each time they are read.
_SMALL = 1 << 20
_RECORD = struct.Struct("<4Q")  # Digests of the name, the version and the content; and the mark.
_FREE = 0  # As a version: the job writes the file, or polls it.
_NO_INPUT = re.compile(r"(^|/)([^/]*[._-])?caches?(/|$)|^/.*/etc/", re.I)  # Or a site's settings.


class InputChangedError(Exception):
    """The job is about to read again a file that is no longer what it was."""


@dataclass(frozen=True)
class Times:
    """When things happened, in nanoseconds."""

    submitted: int
    first_attempt: int
    this_attempt: int


class Reads:
    """The files that the job has read, in this attempt and before its checkpoint."""

    def __init__(
        self, log: Path, times: Times, has_copies: bool, warn: Callable[[str, str], object]
    ) -> None:
        """With `has_copies`, the large inputs are copies, whose times are rounded to seconds."""
        self.mark = 0
        self.stops = False  # Whether the attempt is known to go on from an earlier one.
        # Where `--data` is. Each attempt's monitor looks at its times.
        self.data: tuple[str, ...] = ()
        self._times = times
        self._tick = 1_000_000_000 if has_copies else 1
        self._warn = warn
        self._ignored = tuple(f"{name}/" for name in places.named_by_the_user())
        self._earlier: dict[int, int] = {}
        self._contents: dict[int, int] = {}
        self._free: set[int] = set()
        self._seen: set[int] = set()
        self._watched: dict[int, int] = {}
        self._has_moved = False
        log.parent.mkdir(exist_ok=True)
        for earlier in sorted(log.parent.glob("*-*-*"), key=_attempt_of):
            if _attempt_of(earlier) < _attempt_of(log):
                self._load(earlier)
        self._has_history = bool(self._earlier or self._free)
        self._names = log.parent / "names"
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def _load(self, log: Path) -> None:
        self._has_moved |= log.name.split("-", 2)[2] != socket.gethostname()
        for key, version, content, _ in _records_in(log):
            if version == _FREE:
                self._free.add(key)
            else:
                self._earlier[key] = version
            if content:
                self._contents[key] = content

    def _note_name(self, name: str) -> None:
        with contextlib.suppress(OSError), open(self._names, "ab") as names:
            names.write(os.fsencode(name) + b"\0")

    def look_for_the_missing(self) -> None:
        """Warn of inputs elsewhere that have gone. The job may just pass over a file that it misses."""
        names = os.fsdecode(self._names.read_bytes()).split("\0") if self._names.exists() else []
        for name in sorted(set(filter(os.path.isabs, names))):
            key = _digest(name)
            is_an_input = key in self._earlier and key not in self._free
            if (
                is_an_input
                and not os.path.exists(name)
                and not f"{name}/".startswith(self._ignored)
            ):
                real = os.path.realpath(name)
                is_its_own = _digest(real) in self._free or self._is_in_a_moved_folder(real)
                if not (is_its_own or (self._has_moved and proc.is_on_this_machine(name))):
                    self._warn(
                        "gone", f"{name}, which the job has read, has gone. The result may differ."
                    )

    def wants(self, name: str) -> bool:
        """Whether to call `opened`. A name in the working folder is relative to its root."""
        key = _digest(name)
        return key not in self._seen or key in self._watched

    def written(self, path: str) -> None:
        """The job changes this path, so that neither it nor its folder is an input."""
        for name in (path, os.path.dirname(path)):
            if (key := _digest(name)) not in self._free and len(self._free) < MOST_FILES:
                self._set_free(key)

    def moved(self, path: str) -> None:
        """The job renames a folder from or to this path, so that nothing in it is an input."""
        self._set_free(_digest(f"{path}/"))

    def _is_in_a_moved_folder(self, name: str) -> bool:
        return any(_digest(f"{folder}/") in self._free for folder in Path(name).parents)

    def _set_free(self, key: int) -> None:
        self._free.add(key)
        self._watched.pop(key, None)
        self._record(key, _FREE, 0)

    def _record(self, key: int, version: int, content: int) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported with the next checkpoint.
            os.write(self._log, _RECORD.pack(key, version, content, self.mark))

    def opened(self, name: str, file: str) -> None:
        """The job is opening `name`, whose real path is `file`."""
        key, status = _digest(name), os.stat(file)
        is_new = key not in self._seen
        has_room = len(self._seen) < MOST_FILES
        if has_room:
            self._seen.add(key)
        is_own = key in self._free or _digest(file) in self._free
        if is_own or _NO_INPUT.search(name) or f"{name}/".startswith(self._ignored):
            return
        if stat.S_ISDIR(status.st_mode):
            self._listed(name, key, os.listdir(file))
        elif stat.S_ISREG(status.st_mode):
            version = _digest(f"{status.st_size} {status.st_mtime_ns // self._tick}")
            if is_new:
                self._first_read(name, key, version, status, file, has_room)
            elif self._watched.get(key, version) != version:
                self._set_free(key)  # It changes while the job runs, and the job looks again.

    def _listed(self, name: str, key: int, entries: list[str]) -> None:
        version = _digest("/".join(sorted(e for e in entries if not e.startswith((".", "__")))))
        is_for_imports = any(entry.endswith(".py") for entry in entries)
        if (
            self._earlier.get(key, version) != version
            and not is_for_imports
            and not self._is_in_a_moved_folder(f"{name}/any")
        ):
            self._warn(
                "listed",
                f"Files have come or gone in {name} since an earlier attempt listed it. The result "
                "may differ from that of an uninterrupted run.",
            )
        self._record(key, version, 0)

    def _first_read(
        self, name: str, key: int, version: int, status: os.stat_result, file: str, has_room: bool
    ) -> None:
        content = 0
        is_watched = len(self._watched) < _CLOSELY_WATCHED
        if is_watched:
            self._watched[key] = version
        if self._earlier.get(key) == version and key not in self._contents:
            return
        if (is_watched or key in self._contents) and status.st_size <= _SMALL:
            content = _digest(Path(file).read_bytes())
        if key not in self._earlier:
            self._check_time(name, file, status.st_mtime_ns)
            if is_watched:
                self._note_name(name)
        elif not content or content != self._contents.get(key):
            self._changed(name, file)
        if has_room:
            self._record(key, version, content)

    def _check_time(self, name: str, file: str, changed: int) -> None:
        times = self._times
        if f"{name}/".startswith(self.data):
            return
        if not os.path.isabs(name) and self._tick == 1:
            since, when = times.submitted, "was submitted"
        elif self._has_history and not self._has_moved:
            since, when = times.first_attempt, "began"
        else:
            return
        if since < changed < times.this_attempt and not self._is_in_a_moved_folder(file):
            self._warn(
                "newer",
                f"{name} has changed since the job {when}, and the job reads it as it is now. The "
                "result may differ.",
            )

    def _changed(self, name: str, path: str) -> None:
        if self._is_in_a_moved_folder(path):
            return
        is_another_machines = self._has_moved and proc.is_on_this_machine(path)
        if not self.stops or is_another_machines:
            self._warn(
                "changed",
                f"{name} is not the file that an earlier attempt read. The result may differ.",
            )
            return
        raise InputChangedError(
            f"{name} has changed since the job read it, so the result would mix two versions. Put "
            "the old one back and resume the job. To go on with the new one, resume it with "
            f"--env {IGNORED_FILES}={name}"
        )


def log_of(layout: RunLayout, attempt: int, tracer: str) -> Path:
    """Where a tracer on this machine notes the job's reads."""
    return layout.reads / f"{attempt}-{tracer}-{socket.gethostname()}"


def forget_after(layout: RunLayout, mark: Mark) -> None:
    """Drop the reads that a resume from this mark has no trace of. Such a file may have been mended."""
    for log in layout.reads.glob("*-*-*"):
        if (attempt := _attempt_of(log)) >= mark[0]:
            kept = [r for r in _records_in(log) if r[1] == _FREE or (attempt, r[3]) < mark]
            with replacing(log, 0o600) as file:
                file.writelines(_RECORD.pack(*record) for record in kept)


def _attempt_of(log: Path) -> int:
    return int(log.name.partition("-")[0])


def _records_in(log: Path) -> list[tuple[int, ...]]:
    data = log.read_bytes()
    return list(_RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))


def _digest(data: str | bytes) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(data), digest_size=8).digest(), "little")
