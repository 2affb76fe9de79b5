"""Decides what becomes of the files that a repeated statement changes.

The job's folder is that of the submit, so it has the work of this statement and of all later ones.
Several processes repeat the statement in that folder: each rank, and each child that is spawned.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

from ..adapters.patching import replaced
from .earlier_folder import absolute


class FilePart(NamedTuple):
    """Where a statement's bytes are in a file. It counts from the end, as earlier parts may change."""

    length: int | None  # None: the statement has begun the file.
    after: int  # The bytes that later statements have appended.


class Writes(TypedDict):
    """What a statement changed in the kernel. Paths are relative to its working directory."""

    paths: list[str]  # All that it has written, renamed or removed.
    parts: dict[str, tuple[int | None, int]]  # Each is a `FilePart`, which the repeat replaces.
    put_back: list[str]  # Later statements have the last word on these files.
    handles: list[str]  # The variables of open files that it has made or written through.


@contextlib.contextmanager
def _put_back_afterwards(path: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy2(path, folder)
        try:
            yield
        finally:
            shutil.copy2(copy, path)


@contextlib.contextmanager
def _replacing(part: FilePart, path: str) -> Iterator[None]:
    """In the block, the file is as it was before that part. Then the later bytes are added again."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy2(path, folder)
        end = os.path.getsize(copy) - part.after
        if part.length is None:
            os.remove(path)
        else:
            os.truncate(path, end - part.length)
        try:
            yield
        except Exception:
            shutil.copy2(copy, path)
            raise
        with open(copy, "rb") as kernels, open(path, "ab") as own:
            kernels.seek(end)
            shutil.copyfileobj(kernels, own)


def open_files_of(writes: Writes | None, variables: Mapping[str, Any]) -> list[Any]:
    """Those of its `handles` that are open now."""
    values = (variables.get(name) for name in (writes["handles"] if writes else ()))
    return [value for value in values if isinstance(value, io.IOBase) and not value.closed]


@contextlib.contextmanager
def _going_nowhere(file: Any) -> Iterator[None]:
    descriptor = file.fileno()
    with open(os.dup(descriptor), "rb") as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield
        finally:
            if not file.closed:
                os.dup2(real.fileno(), descriptor)


class _Diversion:
    """Keeps changes to some paths in a scratch folder. Its methods go around the real functions."""

    def __init__(self, paths: list[str], scratch: str) -> None:
        self._copies = {
            absolute(path): os.path.join(scratch, str(n)) for n, path in enumerate(paths)
        }
        self._files: list[Any] = []

    def _copy_of(self, path: Any) -> str | None:
        is_a_path = isinstance(path, (str, bytes, os.PathLike))
        return self._copies.get(absolute(path)) if is_a_path else None

    def open(self, real: Any, file: Any, mode: str = "r", *given: Any, **options: Any) -> Any:
        copy = self._copy_of(file)
        if not copy or not (os.path.exists(copy) or {"w", "a", "x"} & set(mode)):
            return real(file, mode, *given, **options)
        options["opener"] = lambda _, flags: os.open(copy, flags)
        self._files.append(opened := real(file, mode, *given, **options))
        return opened

    def save(self, real: Any, obj: Any, f: Any, *given: Any, **options: Any) -> None:
        real(obj, self._copy_of(f) or f, *given, **options)

    def rename(self, real: Any, src: Any, dst: Any, **options: Any) -> None:
        source, target = self._copy_of(src), self._copy_of(dst)
        if not target:
            real(src, dst, **options)
        elif source and os.path.exists(source):
            real(source, target)

    def remove(self, real: Any, path: Any, *given: Any, **options: Any) -> None:
        if not self._copy_of(path):
            real(path, *given, **options)

    def close(self) -> None:
        """Divert nothing more. A file that is still open goes on at the end of the real one."""
        self._copies = {}
        for file in self._files:
            if not file.closed and file.writable():
                file.flush()
                with open(file.name, "ab") as real:
                    os.dup2(real.fileno(), file.fileno())


@contextlib.contextmanager
def _diverted(paths: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        diversion = stack.enter_context(contextlib.closing(_Diversion(paths, scratch)))
        for owner, name, around in (
            (builtins, "open", diversion.open),
            (io, "open", diversion.open),
            (sys.modules.get("torch"), "save", diversion.save),  # It opens its file in C++.
            (os, "rename", diversion.rename),
            (os, "replace", diversion.rename),
            (os, "remove", diversion.remove),
            (os, "unlink", diversion.remove),
            (shutil, "rmtree", diversion.remove),
        ):
            if hasattr(owner, name):
                stack.enter_context(replaced(owner, name, around))
        yield


@dataclasses.dataclass
class Writers:
    """The processes that repeat a statement in one folder. The writes of only one of them count."""

    is_the_one: bool = False
    gather: Callable[[str, Any], list[Any]] | None = None  # Among the ranks, if there are several.

    def agree(self, rebuilds: bool) -> None:
        """Say whether this rank repeats the statements. Ranks wait for each other only if all do."""
        if self.gather and not all(self.gather("rebuild", rebuilds)):
            self.gather = None

    def _meet(self) -> None:
        if self.gather:
            self.gather("repeated writes", None)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        self._meet()
        try:
            yield
        finally:
            self._meet()

    @contextlib.contextmanager
    def appending(self, open_files: Callable[[], list[Any]]) -> Iterator[None]:
        """Inside `writing`: what goes through these files is at their end when the block ends."""
        with contextlib.ExitStack() as stack:
            for file in open_files():
                file.seek(0, os.SEEK_END)
                if not self.is_the_one:
                    stack.enter_context(_going_nowhere(file))
            try:
                yield
            finally:
                for file in open_files():
                    file.flush()

    @contextlib.contextmanager
    def writing(self, writes: Writes | None) -> Iterator[None]:
        """Around a statement. No rank runs any while the files are made ready or are put back."""
        if not writes:
            yield
            return
        with self._together(), contextlib.ExitStack() as stack:
            if self.is_the_one:
                for path in filter(os.path.isfile, writes["put_back"]):
                    stack.enter_context(_put_back_afterwards(absolute(path)))
                for path in filter(os.path.isfile, writes["parts"]):
                    part = FilePart(*writes["parts"][path])
                    stack.enter_context(_replacing(part, absolute(path)))
            else:
                stack.enter_context(_diverted(writes["paths"]))
            with self._together():
                yield

    def pass_over(self, writes: Writes | None) -> None:
        """In place of `writing`, for a statement that only other ranks may run."""
        with self.writing(writes and Writes(paths=[], parts={}, put_back=[], handles=[])):
            pass
