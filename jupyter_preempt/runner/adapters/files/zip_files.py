"""Saves an open zip file, and a member of it that is being read or written."""

from __future__ import annotations

import threading
import zipfile
from typing import Any

from ...state.open_files import FileAdapter, adapts
from ...state.packing import Packer
from ...state.registry import UnsaveableError, stored
from .compressed_files import reading_position
from .compressors import copy_of_deflate

_zipfile: Any = zipfile  # For its private classes.


@adapts(zipfile.ZipFile)
@stored("zip.file")
class _File(FileAdapter):
    def is_open(self, archive: Any) -> bool:
        return archive.fp is not None

    def writes(self, archive: Any) -> bool:
        return bool(archive.mode != "r")

    def inner(self, archive: Any) -> Any:
        return archive.fp

    def state(self, packer: Packer, archive: Any) -> Any:
        return {name: value for name, value in vars(archive).items() if name != "_lock"}

    def restore(self, archive: Any, state: Any) -> None:
        vars(archive).update(state)
        vars(archive).setdefault("_lock", threading.RLock())

    def reduce_closed(self, archive: Any) -> Any:
        return None  # It can still list its members.

    def let_go(self, archive: Any) -> None:
        archive.fp = None


@adapts(_zipfile._ZipWriteFile)
@stored("zip.written-member")
class _WrittenMember(FileAdapter):
    def is_open(self, member: Any) -> bool:
        return not member.closed and member._zipfile is not None

    def inner(self, member: Any) -> Any:
        return member._zipfile

    def state(self, packer: Packer, member: Any) -> Any:
        state, info = dict(vars(member)), member._zinfo
        state.pop("close", None)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            state["_compressor"] = copy_of_deflate(member._compressor, info._compresslevel)
        elif member._compressor:
            raise UnsaveableError(
                f"holds the unfinished zip member {info.filename}, which is neither stored nor deflated"
            )
        return state

    def restore(self, member: Any, state: Any) -> None:
        vars(member).pop("close", None)
        vars(member).update(state)

    def let_go(self, member: Any) -> None:
        # It cannot be opened again once it is closed, so it is only kept from closing.
        vars(member).update(_zipfile=None, close=lambda: None)


@adapts(zipfile.ZipExtFile)
@stored("zip.read-member")
class _ReadMember(FileAdapter):
    def inner(self, member: Any) -> Any:
        return member._fileobj._file

    def role(self, member: Any) -> str:
        return str(member.name)

    def state(self, packer: Packer, member: Any) -> Any:
        file = self.inner(member)
        position = reading_position(member, file)
        archive, start = member._fileobj._close.__self__, member._orig_compress_start
        named = [info for info in archive.filelist if info.filename == member.name]
        info = max((i for i in named if i.header_offset < start), key=lambda i: i.header_offset)
        return archive, file, info, start, member._pwd, position

    def restore(self, member: Any, state: Any) -> None:
        archive, file, info, start, password, position = state
        shared = _zipfile._SharedFile(
            file, start, archive._fpclose, archive._lock, lambda: archive._writing
        )
        zipfile.ZipExtFile.__init__(member, shared, "r", info, password, True)
        file.seek(start)  # Some versions skip ahead from wherever the shared file is.
        member.seek(position)
