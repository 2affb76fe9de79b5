"""Watches the files that the job opens for writing, so that a resume repeats no line in them."""

from __future__ import annotations

import builtins
import contextlib
import gc
import io
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ...formats.event_log import EventLog, stream_events
from ...formats.events import Append, AppendsUndone
from ...formats.run_layout import RunLayout
from ...formats.run_variables import TRACER
from .working_folder import Workdir

_open = io.open
# While set-up that has run before runs again: where its writes to files outside the job's folder go.
diverting: Path | None = None


class OpenedFiles:
    """Replaces `open`, to flush the job's files for a checkpoint.

    Where the job has no file tracer, it also notes each append to a file outside the working folder,
    so that a resume can take back the bytes that the job appended after its checkpoint.
    """

    def __init__(self, layout: RunLayout, attempt: int, workdir: Workdir, rank: int = 0) -> None:
        self._layout = layout
        self._attempt = attempt
        self._workdir = workdir
        self._name = f"appends-{rank}.jsonl" if rank else "appends.jsonl"
        self._journal = EventLog(layout.attempt(attempt) / self._name)
        self._appends = 0
        self._writing: weakref.WeakSet[IO[Any]] = weakref.WeakSet()

    def install(self) -> None:
        """Put `open` in place of the built-in one."""
        builtins.open = io.open = self.open  # type: ignore[assignment]

    def adopt(self) -> None:
        """Watch the files that a script had opened for writing before its first call of ours."""
        for file in gc.get_objects():
            if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(ValueError, AttributeError):  # Closed, or not a file.
                    if file.writable() and isinstance(file.name, str) and os.path.isfile(file.name):
                        self._watch(file, file.name, file.mode)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        """The built-in `open`, which also watches a file that is opened for writing."""
        if isinstance(file, int) or not set(mode) & set("wax+"):
            return _open(file, mode, *args, **kwargs)
        path = os.fsdecode(file)
        if diverting and os.path.isfile(path) and not self._workdir.contains(path):
            file = path = _stand_in_for(path, diverting, with_content="r" in mode)
        opened: IO[Any] = _open(file, mode, *args, **kwargs)
        self._watch(opened, path, mode)
        return opened

    def _watch(self, opened: IO[Any], path: str, mode: str) -> None:
        is_unseen = "a" in mode and TRACER not in os.environ
        if is_unseen and os.path.isfile(path) and not self._workdir.contains(path):
            self._note_appends(opened, os.path.realpath(path))
        self._writing.add(opened)

    def _note_appends(self, opened: IO[Any], path: str) -> None:
        buffered: Any = getattr(opened, "buffer", opened)
        raw = getattr(buffered, "raw", buffered)
        descriptor = raw.fileno()

        def write(data: bytes) -> int:
            self._appends += 1
            start, size = os.fstat(descriptor).st_size, memoryview(data).nbytes
            self._journal.emit(Append(self._appends, path, start, size, zlib.crc32(data)))
            return os.write(descriptor, data)

        raw.write = write

    def flush(self) -> list[int]:
        """Flush every file, and return a mark for `take_back`."""
        for file in list(self._writing):
            with contextlib.suppress(ValueError):  # Closed.
                file.flush()
        return [self._attempt, self._appends]

    def move_to_ends(self) -> None:
        """Seek each file to its end, after its content has been put back."""
        for file in list(self._writing):
            with contextlib.suppress(ValueError, OSError):
                file.seek(0, os.SEEK_END)

    def take_back(self, mark: list[int], warn: Callable[[str], object]) -> None:
        """Remove what this job has appended to outside files since `mark`."""
        self.flush()
        appends: dict[str, list[Append]] = {}
        for attempt in self._layout.attempt_numbers():
            for _, event in stream_events(self._layout.attempt(attempt) / self._name):
                if isinstance(event, AppendsUndone):
                    earlier = appends.get(event.path, [])
                    appends[event.path] = [one for one in earlier if one.start < event.start]
                elif isinstance(event, Append) and [attempt, event.number] > mark:
                    appends.setdefault(event.path, []).append(event)
        for path, ours in appends.items():
            if not ours or not os.path.isfile(path):
                continue
            start = ours[0].start
            if not _ends_with(path, ours):
                warn(
                    f"Something else also writes to {path}, so the lines that this job added "
                    "after its last checkpoint stay, and will appear twice. Give the job a file "
                    "of its own."
                )
            else:
                os.truncate(path, start)
            self._journal.emit(AppendsUndone(path=path, start=start))


def _ends_with(path: str, appends: list[Append]) -> bool:
    """Whether a file has nothing from the first of these on but their bytes. The last may be unmade."""
    with _open(path, "rb") as file:
        if file.seek(0, os.SEEK_END) < appends[0].start:
            return False
        file.seek(appends[0].start)
        for append in appends:
            is_in_place, data = file.tell() == append.start, file.read(append.bytes)
            if data and not (is_in_place and zlib.crc32(data) == append.crc):
                return False
        return not file.read(1)


def _stand_in_for(path: str, folder: Path, with_content: bool) -> str:
    other = os.path.join(tempfile.mkdtemp(dir=folder), os.path.basename(path))
    return shutil.copyfile(path, other) if with_content else other
