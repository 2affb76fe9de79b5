"""Handles the calls that change files: keeps them from the originals, and notes those elsewhere."""

from __future__ import annotations

import errno
import functools
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator

from ...formats.run_layout import RunLayout
from ..outside import mapped_files
from ..outside.journal import Journal, Then, all_of
from ..outside.places import Places
from ..outside.reads import Reads
from ..outside.segments import ANY_SIZE
from ..system import proc
from ..workdir.links import is_disguised, target_of
from .hiding import Hiding
from .paths import Paths, Where, file_of
from .ptrace import Afterwards, Call, Handler
from .syscalls import AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW
from .two_names import TwoNames
from .witness import Witness

_FIRST, _SECOND, _AT = Where(None, 0), Where(None, 1), Where(0, 1)
_RENAME_EXCHANGE = 2
_KEEPS_THE_CONTENT = 0, 1  # Modes of `fallocate`.


class Changing:
    """The handlers of those calls."""

    def __init__(
        self,
        paths: Paths,
        places: Places,
        two_names: TwoNames,
        layout: RunLayout,
        warn: Callable[[str, str], object],
    ) -> None:
        self._paths = paths
        self._places = places
        self._two_names = two_names
        self._layout = layout
        self.hiding = Hiding()
        self._warn = warn
        self.journal: Journal | None = None
        self.reads: Reads | None = None
        self.witness: Witness | None = None
        by_names: dict[str, Handler] = {
            "write writev pwrite64 pwritev pwritev2 sendfile splice copy_file_range": self._write,
            "ftruncate fallocate ioctl": self._resize_open_file,
            "mmap": self._map,
            "truncate": self._truncate,
            "unlink rmdir": functools.partial(self._remove, where=_FIRST),
            "unlinkat": functools.partial(self._remove, where=_AT),
            "mkdir mknod": functools.partial(self._create, where=_FIRST),
            "mkdirat mknodat": functools.partial(self._create, where=_AT),
            "symlink": functools.partial(self._create, where=_SECOND),
            "symlinkat": functools.partial(self._create, where=Where(1, 2)),
            "link": functools.partial(self._link, old=_FIRST, new=_SECOND),
            "linkat": functools.partial(self._link, old=_AT, new=Where(2, 3)),
            "rename": functools.partial(self._rename, old=_FIRST, new=_SECOND),
            "renameat renameat2": functools.partial(self._rename, old=_AT, new=Where(2, 3)),
            "bind": self._bind,
            "chmod chown utime utimes setxattr removexattr": lambda c: self._alter(c, _FIRST, 0),
            "lchown lsetxattr lremovexattr": lambda c: self._alter(c, _FIRST, AT_SYMLINK_NOFOLLOW),
            "fchmodat futimesat": lambda call: self._alter(call, _AT, 0),
            "fchmodat2 utimensat": lambda call: self._alter(call, _AT, call.integer(3)),
            "fchownat": lambda call: self._alter(call, _AT, call.integer(4)),
            "fchmod fchown fsetxattr fremovexattr": self._alter_open_file,
        }
        self.handlers = {name: h for names, h in by_names.items() for name in names.split()}

    def _named(self, call: Call, where: Where) -> str:
        named = self._paths.named_in(call, where, call.text(where.path))
        return self._paths.to_change(call, where, named)

    def _reach(self, call: Call, path: str, follow: bool) -> str:
        """Resolve a path, and see that no folder on the way is an original."""
        path = self._paths.resolve(call.thread, path.rstrip("/"), follow, to_change=True).path
        self._two_names.note(path, is_changed=True)
        if self.hiding:
            self.hiding.use(path)
        return path

    def _make_real(self, path: str, with_content: bool = True) -> None:
        if links := self._paths.folder_of(path):
            links.open_up(path)
            links.copy_up(path, with_content)

    def _is_an_output(self, path: str) -> bool:
        return not (self._places.is_ignored(path) or self._paths.folder_of(path))

    def _noting(self, path: str, note: Callable[[Journal], Then]) -> Then:
        """Tell the journal of a change, if `path` is one of the job's outputs elsewhere."""
        if not self._is_an_output(path):
            return None
        if self.reads:
            self.reads.written(path)
        if self.witness:
            self.witness.written_outside(path)
        try:
            return note(self.journal) if self.journal else None
        except FileNotFoundError:  # Another process has just removed it.
            return None
        except OSError as error:
            self._warn(
                "not noted",
                f"A resume cannot undo the job's changes to {path}, since they could not be noted: "
                f"{error.strerror}. Free some space on the disk of the job's folder.",
            )
            return None

    def open(self, call: Call, named: str, flags: int) -> Afterwards | None:
        """Handle an `open` that may create or change the file."""
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            self._reach(call, f"{named}/.", follow=True)
            return None
        exists = os.path.exists(named)
        if (exists and flags & os.O_EXCL) or os.path.isdir(named):
            return None
        if not (
            exists or flags & os.O_CREAT or ".." in named or named.startswith(("/proc", "/dev"))
        ):
            return None
        path = self._reach(call, named, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        self._make_real(path, with_content=not flags & os.O_TRUNC)
        if self.witness:
            self.witness.written_again(path, flags)
        self._redirect_if_by_descriptor(call, named, path)
        if flags & os.O_TRUNC:
            return self._noting(path, lambda journal: journal.cut(path, 0))
        return None if exists else self._noting(path, lambda journal: journal.touch(path))

    def _redirect_if_by_descriptor(self, call: Call, named: str, path: str) -> None:
        """`/proc/self/fd/N` stays the original after that has been copied."""
        is_by_descriptor = named.startswith(("/proc/", "/dev/")) and "/fd/" in named
        if is_by_descriptor and self._paths.folder_of(path) and os.path.exists(path):
            call.set_text(int(call.name.endswith(("at", "at2"))), path)

    def _open_file(self, call: Call, index: int) -> str:
        """The path of a descriptor. Empty for a pipe, a socket, or a file that has no name now."""
        path = file_of(call.thread, call.integer(index))
        return path if path.startswith("/") and not path.endswith(" (deleted)") else ""

    def _write(self, call: Call) -> Afterwards | None:
        index = 2 if call.name in ("splice", "copy_file_range") else 0
        path = self._open_file(call, index)

        def note(journal: Journal) -> Then:
            offset, size = _range_written(call)
            if not journal.needs_the_offset(path):
                return journal.write(path, 0, size)
            position, flags = proc.position_and_flags(call.thread, call.integer(index))
            if flags & os.O_APPEND:
                return journal.write(path, None, size)
            return journal.write(path, position if offset < 0 else offset, size)

        return self._noting(path, note) if path else None

    def _resize_open_file(self, call: Call) -> Afterwards | None:
        path = self._open_file(call, 0)
        from_here = call.arguments[1] if call.name == "ftruncate" else 0
        if call.name == "fallocate":
            from_here = ANY_SIZE if call.integer(1) in _KEEPS_THE_CONTENT else call.arguments[2]
        return self._noting(path, lambda journal: journal.cut(path, from_here))

    def _map(self, call: Call) -> None:
        path = self._open_file(call, 4)

        def note(journal: Journal) -> None:
            if not journal.is_mapped(path):
                mapped_files.note(self._layout, path)
            journal.map(path, proc.process_of(call.thread))

        self._noting(path, note)

    def _truncate(self, call: Call) -> Afterwards | None:
        path, size = self._reach(call, self._named(call, _FIRST), follow=True), call.arguments[1]
        self._make_real(path, with_content=size > 0)
        return self._noting(path, lambda journal: journal.cut(path, size))

    def _remove(self, call: Call, where: Where) -> Afterwards | None:
        named = self._named(call, where)
        if not (os.path.lexists(named) or ".." in named):
            return None
        path = self._reach(call, named, follow=False)
        self._make_way(path)
        return self._noting(path, lambda journal: journal.remove(path))

    def _make_way(self, path: str) -> None:
        """Before a path is removed or replaced. For a folder the kernel must see if it is empty."""
        if (links := self._paths.folder_of(path)) and is_disguised(target_of(path)):
            links.open_up(path)
            links.release(path)

    def _create(self, call: Call, where: Where) -> Afterwards | None:
        named = self._named(call, where)
        if self.hiding and self.hiding.make(self._paths.resolve(call.thread, named, False).path):
            return call.refuse(0)
        if os.path.lexists(named) and ".." not in named:
            return None
        path = self._reach(call, named, follow=False)
        return self._noting(path, lambda journal: journal.touch(path))

    def _link(self, call: Call, old: Where, new: Where) -> Afterwards | None:
        follow = call.name == "linkat" and bool(call.integer(4) & AT_SYMLINK_FOLLOW)
        source = self._reach(call, self._named(call, old), follow)
        if follow or is_disguised(target_of(source)):
            self._make_real(source)  # Or a write through the new name would reach the original.
        named = self._named(call, new)
        path = self._reach(call, named, follow=False)
        return None if os.path.lexists(path) else self._noting(path, lambda j: j.remove(path))

    def _rename(self, call: Call, old: Where, new: Where) -> Afterwards | None:
        source, target = (self._reach(call, self._named(call, w), follow=False) for w in (old, new))
        exchanges = call.name == "renameat2" and bool(call.integer(4) & _RENAME_EXCHANGE)
        if source == target or not os.path.lexists(source) or _crosses_disks(source, target):
            return None
        for moved in (source, target) if exchanges else (source,):
            if links := self._paths.folder_of(
                moved
            ):  # A checkpoint can then save it by its new name.
                for link in list(links.links_to_files(moved)):
                    links.copy_up(link)
        self._make_way(target)
        if self.witness:
            self.witness.written_again(target)
            for name in _names_under(source) if self._is_an_output(target) else ():
                self.witness.written_outside(target + name)
        if self._is_an_output(source) and self._is_an_output(target) and not exchanges:
            self._noting(source, lambda journal: None)
            if self.reads and os.path.isdir(source):
                self.reads.moved(source)
                self.reads.moved(target)
            return self._noting(target, lambda journal: journal.move(source, target))
        if not (self._is_an_output(source) or self._is_an_output(target)):
            return None
        inner = sorted({*_names_under(source), *(_names_under(target) if exchanges else ())})
        # Undone in reverse, a folder is emptied before it goes, and is there before it is filled.
        paths = [*(target + name for name in inner), *(source + name for name in reversed(inner))]
        return all_of([self._noting(p, functools.partial(Journal.remove, path=p)) for p in paths])

    def _bind(self, call: Call) -> None:
        address = call.read(call.arguments[1], min(call.integer(2), 110))
        name = os.fsdecode(address[2:].partition(b"\0")[0])
        if int.from_bytes(address[:2], sys.byteorder) == socket.AF_UNIX and name:
            self._reach(call, self._paths.named_in(call, _SECOND, name), follow=False)

    def _alter(self, call: Call, where: Where, flags: int) -> Afterwards | None:
        """A mode, owner, time or attribute is set."""
        if where.folder is not None and not call.text(where.path):
            return self._alter_open_file(call)
        named, follow = self._named(call, where), not flags & AT_SYMLINK_NOFOLLOW
        path = self._reach(call, named, follow)
        if follow or is_disguised(target_of(path)):
            self._make_real(path)
        self._redirect_if_by_descriptor(call, named, path)
        return self._noting(path, lambda j: j.touch(path)) if os.path.lexists(path) else None

    def _alter_open_file(self, call: Call) -> Afterwards | None:
        path = self._open_file(call, 0)
        place = self._paths.place_of(path)
        if place == path or proc.position_and_flags(call.thread, call.integer(0))[1] & os.O_ACCMODE:
            return self._noting(path, lambda journal: journal.touch(path))
        self._warn(
            "read-only",
            f"The job has tried to change the mode or time of {path} while it has the original open "
            "for reading. That is refused. Give the call the file's name in place of its descriptor.",
        )
        return call.refuse(errno.EROFS)


def _range_written(call: Call) -> tuple[int, int]:
    """Where a call writes, with -1 for the file's own position, and how many bytes at most."""
    name, arguments = call.name, call.arguments
    if name == "sendfile":
        return -1, arguments[3]
    if name in ("splice", "copy_file_range"):
        offset = struct.unpack("q", call.read(arguments[3], 8))[0] if arguments[3] else -1
        return offset, min(arguments[4] & (ANY_SIZE - 1), 1 << 31)
    size = arguments[2]
    if "writev" in name:
        spans = call.read(arguments[1], 16 * min(max(call.integer(2), 0), 1024))
        size = sum(length for _, length in struct.iter_unpack("QQ", spans))
    return arguments[3] if name.startswith("p") else -1, size


def _crosses_disks(source: str, target: str) -> bool:
    """The kernel refuses such a rename, and the program then copies."""
    folders = [os.path.dirname(source), os.path.dirname(target)]
    return not os.path.isdir(folders[1]) or len({os.stat(f).st_dev for f in folders}) > 1


def _names_under(path: str) -> Iterator[str]:
    """What to add to a path to get itself and everything in it."""
    yield ""
    for folder, inner, files in () if os.path.islink(path) else os.walk(path):
        yield from (f"{folder[len(path) :]}/{name}" for name in (*inner, *files))
