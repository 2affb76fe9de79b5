"""Saves an open tar file, with its stream, its members that are being read, and a loop over it."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Iterator
from typing import Any

from ...state.open_files import ClosedFile, FileAdapter, adapts, portable
from ...state.packing import Packer
from ...state.registry import ITERATORS, UnsaveableError, reduces, stored
from ..patching import wrap
from .compressors import copy_of_deflate

_tarfile: Any = tarfile  # For its private classes.
_LEVEL = "_preempt_level"


@adapts(tarfile.TarFile)
@stored("tar.file")
class _File(FileAdapter):
    def writes(self, archive: Any) -> bool:
        return bool(archive.mode != "r")

    def inner(self, archive: Any) -> Any:
        return archive.fileobj

    def state(self, packer: Packer, archive: Any) -> Any:
        return {**vars(archive), "name": archive.name and portable(archive.name)}

    def restore(self, archive: Any, state: Any) -> None:
        vars(archive).update(state, name=state["name"] and os.path.abspath(state["name"]))

    def reduce_closed(self, archive: Any) -> Any:
        return None

    def let_go(self, archive: Any) -> None:
        archive.closed = True


@adapts(_tarfile._Stream)
@stored("tar.stream")
class _Stream(FileAdapter):
    """What is under an archive whose mode has a `|` in it."""

    def writes(self, stream: Any) -> bool:
        return bool(stream.mode == "w")

    def inner(self, stream: Any) -> Any:
        file = stream.fileobj
        return file.fileobj if isinstance(file, _tarfile._StreamProxy) else file

    def state(self, packer: Packer, stream: Any) -> Any:
        file = self.inner(stream)
        if not self.writes(stream):
            if not (hasattr(file, "seekable") and file.seekable()):
                raise UnsaveableError("holds a stream that cannot go back to its position")
            kept = ("name", "mode", "comptype", "bufsize", "pos", "_extfileobj")
            return {"fileobj": file, **{name: getattr(stream, name) for name in kept}}
        state = dict(vars(stream))
        if stream.comptype == "gz":
            state["cmp"] = copy_of_deflate(stream.cmp, getattr(stream, _LEVEL, 9))
        elif stream.comptype != "tar":
            raise UnsaveableError(
                f"holds a tar file with the mode w|{stream.comptype}, in place of w:{stream.comptype}"
            )
        return state

    def restore(self, stream: Any, state: Any) -> None:
        if state["mode"] == "w":
            vars(stream).update(state)
            return
        state["fileobj"].seek(0)
        mode = f"r|{state['comptype']}"
        archive: Any = tarfile.open(state["name"], mode, state["fileobj"], state["bufsize"])  # type: ignore[call-overload]  # noqa: SIM115
        vars(stream).update(vars(archive.fileobj), _extfileobj=state["_extfileobj"])
        archive.fileobj.closed = True
        stream.seek(state["pos"])

    def let_go(self, stream: Any) -> None:
        stream.closed = True


def _open_plainly(name: str, mode: str) -> Any:
    """In place of a bare descriptor, which could not be saved."""
    return open(name, f"{mode}b")


@adapts(_tarfile._FileInFile, pickles=False)
class _Part(FileAdapter):
    """What is under a member that is being read. It is saved with the member."""

    def writes(self, part: Any) -> bool:
        return False

    def inner(self, part: Any) -> Any:
        return part.fileobj

    def state(self, packer: Packer, part: Any) -> Any:
        return None

    def restore(self, part: Any, state: Any) -> None:
        pass


@reduces(_tarfile.ExFileObject)
def _member(packer: Packer, member: Any) -> Any:
    if member.closed or getattr(member.raw.fileobj, "closed", False):
        return ClosedFile, (member.raw.name,)
    part, position = member.raw, member.tell()
    if isinstance(part.fileobj, _tarfile._Stream) and position != part.position:
        raise UnsaveableError("holds a partly read member of a tar file whose mode has a `|`")
    return _member_again, (part.fileobj, {**vars(part), "position": position, "map_index": 0})


@stored("tar.member")
def _member_again(file: Any, attributes: dict[str, Any]) -> Any:
    if isinstance(file, ClosedFile):
        return file
    part = _tarfile._FileInFile.__new__(_tarfile._FileInFile)
    vars(part).update(attributes)
    member = _tarfile.ExFileObject.__new__(_tarfile.ExFileObject)
    io.BufferedReader.__init__(member, part)
    return member


@stored("tar.members")
class _Members(Iterator[tarfile.TarInfo]):
    """Iterates over an archive as its own generator does, which could not be saved."""

    def __init__(self, archive: Any) -> None:
        self.archive = archive
        self.index = 0

    def __next__(self) -> tarfile.TarInfo:
        archive = self.archive
        member: tarfile.TarInfo | None = None
        if self.index < len(archive.members) and (self.index or archive.firstmember is None):
            member = archive.members[self.index]
        elif not archive._loaded or archive.firstmember is not None:
            member = archive.next()
        if member is None:
            archive._loaded = True
            raise StopIteration
        self.index += 1
        return member


def _begin_gzip(real: Any, stream: Any, *level: int) -> None:
    if level:  # Since Python 3.12.
        setattr(stream, _LEVEL, level[0])
    real(stream, *level)


def install() -> None:
    """Make archives use parts that can be saved."""
    ITERATORS[tarfile.TarFile] = _Members
    _tarfile._LowLevelFile = _open_plainly
    wrap(_tarfile._Stream, "_init_write_gz", _begin_gzip)
