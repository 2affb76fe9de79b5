"""Works out what a path in a system call names, as the job sees its working folder."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...formats.folder_plan import ALIAS, MIRROR
from ..workdir.links import Links, is_ours, source_of, target_of
from ..workdir.working_folder import Workdir
from .ptrace import Call
from .syscalls import AT_FDCWD

_MOST_LINKS = 40
_MOST_PLACES = 100_000
_LATEST = -1


class Where(NamedTuple):
    """Which of a call's arguments are a path, and the folder's descriptor that it starts from."""

    folder: int | None
    path: int


class Found(NamedTuple):
    """A path without `..` and without the job's own links."""

    path: str
    original: str  # Where it leads through one of our links. Empty if it passes none.


class Paths:
    """Resolves the job's paths, and remembers which of its descriptors are of original folders.

    A linked folder is not opened up just to be listed. The descriptor that the job then has is the
    original's, and a path that starts from it is rewritten to start from the working folder.
    """

    def __init__(self, workdir: Workdir, lasting: Workdir) -> None:
        self._folders = [workdir.links, lasting.links]
        self.surroundings = workdir.surroundings
        self.mirror = f"{workdir.base / MIRROR}/"
        self._places: dict[str, str] = {}  # Where each original that has been reached is linked.
        # By an original folder's path, then by descriptor: the path that it was opened by.
        self._opened: dict[str, dict[int, str]] = {}

    def folder_of(self, path: str) -> Links | None:
        """The working folder that a path is in."""
        for links in self._folders:
            if path.startswith(links.root) and path[len(links.root) : len(links.root) + 1] in "/":
                return links
        return None

    def is_borrowed(self, path: str) -> bool:
        """Whether the job has opened this original folder through a link."""
        return path in self._opened

    def opened(self, thread: int, descriptor: int, path: str) -> None:
        """Note by which path a folder has been opened."""
        known = self._opened.setdefault(file_of(thread, descriptor), {})
        known[descriptor] = known[_LATEST] = path

    def behind(self, thread: int, descriptor: int) -> str:
        """The path of a descriptor or of the current directory, as the job has named it."""
        return self._as_named(file_of(thread, descriptor), descriptor)

    def _as_named(self, file: str, descriptor: int) -> str:
        known = self._opened.get(file) if descriptor != AT_FDCWD else None
        return known.get(descriptor, known[_LATEST]) if known else file

    def place_of(self, original: str) -> str:
        """Where the working folder shows an original that the job has reached. Else that path."""
        above = original
        while above and above not in self._places:
            above = above.rpartition("/")[0]
        return self._places[above] + original[len(above) :] if above else original

    def named_in(self, call: Call, where: Where, text: str) -> str:
        """The absolute form of a call's path, whose text is given."""
        if text.startswith("/"):
            return text
        descriptor = AT_FDCWD if where.folder is None else call.integer(where.folder)
        file = file_of(call.thread, descriptor)
        folder = self._as_named(file, descriptor)
        if folder != file and text == ".." and self.is_borrowed(os.path.dirname(file)):
            return os.path.dirname(file)  # `rm -r` checks that it comes back to where it was.
        if folder != file and text:
            call.set_text(where.path, f"{folder}/{text}")
        return f"{folder}/{text}"

    def to_change(self, call: Call, where: Where, named: str) -> str:
        """If a call changes an entry of a folder above the job's, have it change the real one.

        So too for the link that stands in for a run folder.
        """
        if (target := target_of(named.rstrip("/"))).startswith(ALIAS):
            alias = named.rstrip("/")
            folder = os.path.join(os.path.dirname(alias), target.removeprefix(ALIAS))
            call.set_text(where.path, folder)
            call.at_its_end.append(lambda: _unlink_if_dangling(alias))
            return folder
        if not named.startswith(self.mirror) or (self.folder_of(named) and "/.." not in named):
            return named
        entry = self.resolve(call.thread, named.rstrip("/"), follow=False).path
        if not (real := self.surroundings.real_path_of(entry)):
            return named
        real.parent.mkdir(parents=True, exist_ok=True)
        call.set_text(where.path, str(real))
        call.at_its_end.append(lambda: self.surroundings.link(entry))
        return str(real)

    def resolve(self, thread: int, path: str, follow: bool, to_change: bool = False) -> Found:
        """Follow a path as the kernel will. `to_change` makes each folder on the way a real one."""
        links = self.folder_of(path)
        here = links.root if links else ""
        parts = path[len(here) :].split("/")[::-1]
        original, followed = "", 0
        while parts and followed <= _MOST_LINKS:
            part = parts.pop()
            if part == ".." and original:  # The kernel would go up from the original.
                here, original = self.resolve(thread, f"{here}/.", True, to_change=True)
            if part in ("", ".", ".."):
                here = here.rpartition("/")[0] if part == ".." else here
                continue
            step = f"{here}/{thread if here == '/proc' and part.endswith('self') else part}"
            if original:
                original += f"/{part}"
            elif is_ours(target := target_of(step)) and (links := self.folder_of(step)):
                original = self._pass(links, step, target, to_change and bool(parts))
            elif target and (parts or follow):
                followed += 1
                target = self.place_of(target) if "/fd/" in step[:32] else target
                parts += target.split("/")[::-1]
                step = "" if target.startswith("/") else here
            here = step
        return Found(here or "/", original)

    def _pass(self, links: Links, link: str, target: str, open_up: bool) -> str:
        """Come to one of our links. Returns the original, if the path goes on in that."""
        if open_up:
            links.open_up(link)
            return ""
        source = source_of(target)
        if len(self._places) < _MOST_PLACES:
            self._places[source] = link
        return source


def _unlink_if_dangling(link: str) -> None:
    if os.path.islink(link) and not os.path.exists(link):
        os.unlink(link)


def file_of(thread: int, descriptor: int) -> str:
    """The kernel's name for a thread's open file, or for its current directory."""
    return target_of(f"/proc/{thread}/{'cwd' if descriptor == AT_FDCWD else f'fd/{descriptor}'}")
