"""The links through which a working folder shows large files and folders without copying them.

Such a link is marked by how its target is spelled, so that every process knows it from one that the
job has made. Before anything is written through it, it is replaced: a folder's link by a real folder
of links (it is *opened up*), and a file's by a copy. The file tracer does that for the job, and makes
the links look like what they point to.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...formats.atomic_files import replacing

_DISGUISED = "/./"  # It stands for a file or a folder. A folder's target ends in a slash.
_SHOWN = "/.//./"  # It stands for a link of the user's that leads out of the notebook's folder.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_libc = ctypes.CDLL(None)

Stamp = tuple[int, int, int, int]
FOLDER: Stamp = 0, 0, 0, 0
GONE: Stamp = -1, 0, 0, 0
LINK: Stamp = -2, 0, 0, 0
LEFT_OUT: Stamp = -3, 0, 0, 0  # The job is not given this entry after all.


class Original(NamedTuple):
    """An entry of the working folder as the job was given it."""

    stamp: Stamp  # `LINK` for a disguised link, and `GONE` once the job has replaced that.
    target: str = ""  # What a link there pointed to. Empty for a folder, or a copy from the bundle.


def stamp_of(status: os.stat_result) -> Stamp:
    """A file's inode, size and times, which change when it is written. Zeros for a folder."""
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def target_of(path: str) -> str:
    """What a symbolic link holds. Empty for anything else."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def is_ours(target: str) -> bool:
    """Whether a link with this target leads to an original, which must not be written."""
    return target.startswith(_DISGUISED)


def is_disguised(target: str) -> bool:
    """Whether a link with this target is to look like what it points to."""
    return target.startswith(_DISGUISED) and not target.startswith(_SHOWN)


def source_of(target: str) -> str:
    """The plain path of the original that one of our links points to."""
    return os.path.normpath(target)


def target_for(source: str) -> str:
    """The target of a disguised link to a file or folder."""
    return _DISGUISED + source.lstrip("/") + ("/" if os.path.isdir(source) else "")


class Links:
    """Makes and replaces the links of one working folder. Any process of the job may do so.

    Each change is added to a journal, so that a checkpoint can tell what the job was given from what
    it has made. The journal and temporary files are named after `beside`. `origin` is the folder that
    it mirrors, if that is visible.
    """

    def __init__(self, root: Path, beside: Path, origin: str | None) -> None:
        self.root = str(root)
        self.journal = beside.with_suffix(".jsonl")
        self._beside = beside
        self._origin = origin

    def name_of(self, path: str) -> str:
        """A path in the folder as a name from its root."""
        return path[len(self.root) + 1 :]

    def target_in_place_of(self, entry: os.DirEntry[str], place: str) -> str:
        """The target of the link that stands for one entry of an original folder."""
        if not entry.is_symlink():
            return _DISGUISED + entry.path.lstrip("/") + ("/" if entry.is_dir() else "")
        target = os.readlink(entry.path)
        if not os.path.isabs(target) and ".." not in target.split("/"):
            return target
        leads_to = os.path.realpath(entry.path)
        if self._origin and Path(leads_to).is_relative_to(self._origin):
            mirrored = os.path.join(self.root, os.path.relpath(leads_to, self._origin))
            return os.path.relpath(mirrored, os.path.dirname(place))
        return _SHOWN + leads_to.lstrip("/")

    def open_up(self, path: str) -> None:
        """If `path` is our link to a folder, make it a real folder with a link for each entry."""
        with self._exclusively():
            target = target_of(path)
            if not (is_ours(target) and os.path.isdir(target)):
                return
            source, name = source_of(target), self.name_of(path)
            made = f"{self._beside}.opening"
            shutil.rmtree(made, ignore_errors=True)
            os.mkdir(made)
            originals = {name: Original(FOLDER)}
            for entry in sorted(os.scandir(source), key=lambda entry: entry.name):
                inner = self.target_in_place_of(entry, f"{path}/{entry.name}")
                originals[f"{name}/{entry.name}"] = make_link(f"{made}/{entry.name}", inner)
            status = os.stat(source)
            os.chmod(made, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            os.utime(made, ns=(status.st_atime_ns, status.st_mtime_ns))
            self.note(originals)
            _put_in_place_of_link(made, path)

    def copy_up(self, path: str, with_content: bool = True) -> None:
        """If `path` is our link to a file, make it a file of the job's own."""
        with self._exclusively():
            target = target_of(path)
            if not (is_ours(target) and os.path.isfile(target)):
                return
            status = os.stat(target)
            if with_content and status.st_size > shutil.disk_usage(self.root).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            made = Path(f"{self._beside}.copying")
            with (
                replacing(made) as copy,
                open(target if with_content else os.devnull, "rb") as file,
            ):
                shutil.copyfileobj(file, copy, 1 << 20)
            made.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
            if with_content:
                os.utime(made, ns=(status.st_atime_ns, status.st_mtime_ns))
            made.rename(path)
            # Many programs open for writing what they only read. That is not worth a checkpoint.
            stamp = stamp_of(os.lstat(path)) if with_content else GONE
            self.note({self.name_of(path): Original(stamp, target)})

    def release(self, path: str) -> None:
        """Call before `path` is removed or replaced, since a link of the job's may take its place."""
        if is_disguised(target := target_of(path)):
            with self._exclusively():
                self.note({self.name_of(path): Original(GONE, target)})

    def open_the_way_to(self, name: str) -> str:
        """Make each folder above `name` a real one, and return the path of `name`."""
        path = self.root
        for part in name.split("/")[:-1]:
            path = f"{path}/{part}"
            if is_ours(target_of(path)):
                self.open_up(path)
            if not os.path.lexists(path):
                os.mkdir(path)
        return f"{self.root}/{name}"

    def links_to_files(self, path: str) -> Iterator[str]:
        """Open up `path` and all folders below it, and yield the disguised links that are left."""
        if is_disguised(target := target_of(path)):
            if not target.endswith("/"):
                yield path
                return
            self.open_up(path)
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                yield from self.links_to_files(f"{path}/{name}")

    def note(self, originals: dict[str, Original]) -> None:
        """Add to the journal."""
        with open(self.journal, "a") as journal:
            journal.write(f"\n{json.dumps(originals)}\n")  # The line before may have been cut off.

    def noted_after(self, offset: int) -> tuple[Iterable[tuple[str, Original]], int]:
        """What has been added to the journal after `offset`, and the offset to ask with next."""
        try:
            with open(self.journal, "rb") as journal:
                journal.seek(offset)
                data = journal.read()
        except FileNotFoundError:
            return (), offset
        data = data[: data.rfind(b"\n") + 1]
        noted = {}
        for line in data.splitlines():
            with contextlib.suppress(ValueError):
                noted.update(json.loads(line))
        found = [(name, Original(tuple(stamp), text)) for name, (stamp, text) in noted.items()]
        return found, offset + len(data)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with open(f"{self._beside}.lock", "w") as lock:
            with contextlib.suppress(OSError):  # Lustre may be mounted with no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def make_link(path: str, target: str) -> Original:
    """Make a symbolic link, and describe it for the journal."""
    os.symlink(target, path)
    return Original(LINK if is_disguised(target) else stamp_of(os.lstat(path)), target)


def _put_in_place_of_link(folder: str, link: str) -> None:
    """Another thread may be reading through the link, so exchange the two where that is possible."""
    exchange = getattr(_libc, "renameat2", None)
    words = _AT_FDCWD, os.fsencode(folder), _AT_FDCWD, os.fsencode(link), _RENAME_EXCHANGE
    if exchange and exchange(*words) == 0:
        os.unlink(folder)
    else:
        os.unlink(link)
        os.rename(folder, link)
