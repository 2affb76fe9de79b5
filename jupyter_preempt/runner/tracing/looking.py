"""Handles the calls that only look at files: makes our links look like what they point to."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from collections.abc import Callable

from ...formats.folder_plan import ALIAS
from ..outside.places import Places
from ..outside.reads import Reads
from ..workdir.links import is_disguised, target_of
from .hiding import Hiding
from .paths import Found, Paths, Where, file_of
from .ptrace import Afterwards, Call, Handler
from .run import Run
from .syscalls import AT_SYMLINK_NOFOLLOW
from .two_names import TwoNames

_FOLDER_ENTRY = struct.Struct("QqHB")  # A `linux_dirent64`, whose name follows.
_IS_A_FOLDER, _IS_A_FILE, _IS_A_LINK = 4, 8, 10


class Looking:
    """The handlers of those calls."""

    def __init__(
        self,
        paths: Paths,
        places: Places,
        two_names: TwoNames,
        run: Run,
        warn: Callable[[str, str], object],
    ) -> None:
        self._paths = paths
        self._places = places
        self._two_names = two_names
        self.hiding = Hiding()
        plan = run.workdir.plan
        is_away = run.settings.away or not os.path.isdir(plan["origin"])
        self._missing = tuple(f"{name}/" for name in plan["missing"]) if is_away else ()
        self._root = run.workdir.root
        self._bundle = f"{run.bundle.folder}/"
        self._warn = warn
        self.reads: Reads | None = None
        self.handlers: dict[str, Handler] = {
            "stat": lambda call: self._look_up(call, Where(None, 0)),
            "access": lambda call: self._look_up(call, Where(None, 0)),
            "faccessat": lambda call: self._look_up(call, Where(0, 1)),
            "faccessat2": lambda call: self._stat(call, Where(0, 1), 3),
            "lstat": lambda call: self._stat(call, Where(None, 0), None),
            "newfstatat": lambda call: self._stat(call, Where(0, 1), 3),
            "statx": lambda call: self._stat(call, Where(0, 1), 2),
            "readlink": lambda call: self._read_link(call, Where(None, 0)),
            "readlinkat": lambda call: self._read_link(call, Where(0, 1)),
            "getdents64": self._list,
            "chdir": self._enter,
            "fchdir": self._enter_open_folder,
        }

    def _named(self, call: Call, where: Where) -> str:
        path = self._paths.named_in(call, where, call.text(where.path))
        if "/.." in path:
            self._paths.resolve(call.thread, path, follow=False)
        if self.hiding.ahead:
            self._warn_if_ahead(self._paths.resolve(call.thread, path, True).path, is_opened=False)
        if self._missing and (links := self._paths.folder_of(path)):
            self._warn_if_missing(links.name_of(os.path.normpath(path)))
        return path

    def _is_disguised(self, call: Call, path: str) -> bool:
        """Another job's links stay links, or deleting its folder would delete its originals."""
        if not is_disguised(target := target_of(path)):
            return target.startswith(ALIAS)
        return self._has_our_links(
            os.path.dirname(self._paths.resolve(call.thread, path, False).path)
        )

    def _has_our_links(self, folder: str) -> bool:
        return bool(self._paths.folder_of(folder)) or self._paths.surroundings.holds(folder)

    def _warn_if_ahead(self, path: str, is_opened: bool) -> None:
        hiding = self.hiding
        if path in hiding.ahead or (is_opened and path in hiding.folders_ahead):
            self._warn(
                "ahead",
                f"The code before preempt.loop() runs again on a resume, and finds {path} as the loop "
                "has left it. If what it does depends on that, the result differs from an "
                "uninterrupted run's. A plain `for` loop resumes without running that code again.",
            )

    def _is_hidden(self, call: Call, path: str) -> bool:
        return bool(self.hiding) and self.hiding.hides(
            self._paths.resolve(call.thread, path, True).path
        )

    def _look_up(self, call: Call, where: Where) -> Afterwards | None:
        return (
            call.refuse(errno.ENOENT) if self._is_hidden(call, self._named(call, where)) else None
        )

    def _stat(self, call: Call, where: Where, flags: int | None) -> Afterwards | None:
        if flags is not None and not call.integer(flags) & AT_SYMLINK_NOFOLLOW:
            return self._look_up(call, where)
        path = self._named(call, where)
        if self._is_hidden(call, path):
            return call.refuse(errno.ENOENT)
        if self._is_disguised(call, path):
            if flags is None:
                call.become("stat")
            else:
                call.set_argument(flags, call.integer(flags) & ~AT_SYMLINK_NOFOLLOW)
        return None

    def _read_link(self, call: Call, where: Where) -> Afterwards | None:
        is_disguise = self._is_disguised(call, self._named(call, where))
        return call.refuse(errno.EINVAL) if is_disguise else None

    def _list(self, call: Call) -> Afterwards | None:
        folder = file_of(call.thread, call.integer(0))
        has_links = self._has_our_links(folder)
        if not (has_links or self.hiding):
            return None

        def amend(size: int) -> int | None:
            """Give our links the types of their targets, and leave out what is hidden."""
            data, offset, shown = bytearray(call.read(call.arguments[1], max(size, 0))), 0, b""
            while offset < size:
                _, _, length, kind = _FOLDER_ENTRY.unpack_from(data, offset)
                start = offset + _FOLDER_ENTRY.size
                path = f"{folder}/{os.fsdecode(bytes(data[start : data.index(0, start)]))}"
                if has_links and kind == _IS_A_LINK and is_disguised(target := target_of(path)):
                    data[start - 1] = _IS_A_FOLDER if target.endswith("/") else _IS_A_FILE
                if not self.hiding.hides(path):
                    shown += data[offset : offset + length]
                offset += length
            if not shown:  # A result of 0 would end the listing.
                return None
            call.write(call.arguments[1], shown)
            return len(shown)

        return amend

    def _enter(self, call: Call) -> None:
        """The current directory is never an original, so that a relative path starts in the copy."""
        path = self._paths.named_in(call, Where(None, 0), call.text(0))
        self._paths.resolve(call.thread, f"{path}/.", follow=True, to_change=True)

    def _enter_open_folder(self, call: Call) -> None:
        path = self._paths.behind(call.thread, call.integer(0))
        if path != file_of(call.thread, call.integer(0)):
            self._paths.resolve(call.thread, f"{path}/.", follow=True, to_change=True)
            call.set_text(0, path)
            call.become("chdir")

    def open(self, call: Call, path: str, flags: int) -> Afterwards | None:
        """Handle an `open` that cannot change the file. `flags` is the index of that argument."""
        is_inside = path.startswith(self._paths.mirror) or self._paths.folder_of(path)
        if not is_inside and self._places.is_ignored(path) and "/../" not in path:
            return None
        follow = not call.integer(flags) & os.O_NOFOLLOW
        if not follow and self._is_disguised(call, path):
            call.set_argument(flags, call.integer(flags) & ~os.O_NOFOLLOW)
        found = self._paths.resolve(call.thread, path, follow)
        self._two_names.note(found.path, is_changed=False)
        self._check_input(path, found)
        if not (
            (found.original and os.path.isdir(found.original))
            or self._paths.is_borrowed(found.path)
        ):
            return None

        def note_the_folder(descriptor: int) -> None:
            if descriptor >= 0:
                is_a_way_back = call.text(flags - 1) == ".." and not found.original
                named = self._paths.place_of(found.path) if is_a_way_back else found.path
                self._paths.opened(call.thread, descriptor, named)

        return note_the_folder

    def _name_as_an_input(self, named: str, found: Found) -> str:
        """The name under which a file's version is noted. Empty if there is no need."""
        if links := self._paths.folder_of(found.path):
            name = links.name_of(found.path)
            if not found.original:
                self._warn_if_missing(name)
                return ""
        elif self._places.is_ignored(found.path):
            return ""
        else:  # By the name that the job gave, since a link on the way may be what changes.
            name = (
                found.path
                if self._places.is_ignored(named) or "/.." in named
                else os.path.normpath(named)
            )
        is_an_input = not (links and self._places.is_ignored(f"/-/{name}"))
        return name if is_an_input and self.reads and self.reads.wants(name) else ""

    def about_to_read(self, thread: int, path: str) -> None:
        """Check a file that the job is opening to read and write."""
        self._check_input(path, self._paths.resolve(thread, path, follow=True))

    def _check_input(self, named: str, found: Found) -> None:
        self._warn_if_ahead(found.path, is_opened=True)
        file = found.original or found.path
        if file.startswith(self._bundle):  # That never changes.
            return
        if (name := self._name_as_an_input(named, found)) and self.reads:
            with contextlib.suppress(OSError):  # The job's own call fails too.
                self.reads.opened(name, file)

    def _warn_if_missing(self, name: str) -> None:
        if not f"{name}/".startswith(self._missing):
            return
        entry = next(entry[:-1] for entry in self._missing if f"{name}/".startswith(entry))
        if not os.path.lexists(self._root / entry):  # Or the job has made one of its own.
            self._warn(
                "missing",
                f"The job looks for {entry}, which was not sent to this machine. If it needs that, "
                "submit it again with --data or --include.",
            )
