"""A folder of files named by the SHA-256 of their content."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Union

from .atomic_files import replacing, sync_folder
from .errors import PreemptError
from .parallel import in_parallel

PIECE_BYTES = 32 << 20
_BLOCK = 1 << 20
_TOO_LARGE_TO_CACHE = 8 << 20

Bytes = Union[bytes, bytearray, memoryview]


class DamagedError(PreemptError):
    """Stored data is missing, or is not what its checksum says."""


def split(data: Bytes) -> Iterator[memoryview]:
    """Cut data into the pieces in which it is stored."""
    view = memoryview(data).cast("B")
    for start in range(0, len(view), PIECE_BYTES):
        yield view[start : start + PIECE_BYTES]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()


class Pieces:
    """A content-addressed store: each piece of data is a file named by its SHA-256.

    `spares` are other such folders, read when a piece here is missing or damaged.
    """

    def __init__(self, folder: Path, spares: Sequence[Path] = ()) -> None:
        self.folder = folder
        self._folders = [folder, *spares]
        self._verified: dict[Path, tuple[int, int]] = {}
        self._known_before = 0
        # The digests of pieces whose content this process has on a device, by its checksum there.
        self.by_checksum: dict[bytes, str] = {}

    def put(self, data: Bytes) -> str:
        """Store a piece unless it is here, and return its digest."""
        digest = hashlib.sha256(data).hexdigest()
        path = self.folder / digest
        if not self._sound(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(data)
                file.seek(0)
                view = memoryview(data)
                block = bytearray(min(_BLOCK, len(view)))
                for start in range(0, len(view), _BLOCK):
                    del block[file.readinto(block) :]  # type: ignore[attr-defined]
                    if block != view[start : start + _BLOCK]:
                        raise OSError(f"{path} reads back differently than it was written")
            self._verified[path] = _stamp(path)
            if len(view) >= _TOO_LARGE_TO_CACHE:
                _drop_from_cache(path)
        return digest

    def put_file(self, path: Path, go_on: Callable[[], None] = lambda: None) -> list[str]:
        digests = []
        with open(path, "rb") as file:
            while data := file.read(PIECE_BYTES):
                go_on()
                digests.append(self.put(data))
        return digests

    def sync(self) -> None:
        """Make the pieces that have been added last through a loss of power."""
        if self.folder.exists():
            sync_folder(self.folder)

    def clear_cut_off(self) -> None:
        """Remove what writers that were killed had begun. It may be what has filled the disk."""
        for path in self.folder.glob(".*.tmp"):
            path.unlink(missing_ok=True)

    def holds(self, digest: str) -> bool:
        """Whether this folder has the piece, whole. A piece is read again only if it was touched."""
        return self._sound(self.folder / digest)

    def missing(
        self, digests: Iterable[str], go_on: Callable[[], None] = lambda: None
    ) -> list[str]:
        """Those that neither this folder nor a spare has whole. `go_on` raises to stop the search."""
        lacking = []

        def look_for(digest: str) -> None:
            go_on()
            if not any(self._sound(folder / digest) for folder in self._folders):
                lacking.append(digest)

        digests = list(digests)
        unread = [digest for digest in digests if self.folder / digest not in self._verified]
        in_parallel(look_for, digests, len(unread) or 1)
        return sorted(lacking)

    def expect(self, digests: Iterable[str]) -> None:
        """These are about to be read."""

    def require(self, digests: Iterable[str], go_on: Callable[[], None] = lambda: None) -> None:
        for digest in self.missing(digests, go_on):
            raise DamagedError(f"piece {digest[:12]} is missing or damaged")

    def forget_removed(self) -> None:
        """Keeps what is known of pieces from growing with each checkpoint."""
        if len(self._verified) > 2 * self._known_before + 1000:
            self._verified = {p: stamp for p, stamp in list(self._verified.items()) if p.exists()}
            names = {path.name for path in self._verified}
            self.by_checksum = {k: name for k, name in self.by_checksum.items() if name in names}
            self._known_before = len(self._verified)

    def stamps(self, digests: Iterable[str]) -> dict[str, tuple[int, int]]:
        """For `trust`, in another process: how these were when this one found them whole."""
        known = {digest: self._verified.get(self.folder / digest) for digest in digests}
        return {digest: stamp for digest, stamp in known.items() if stamp}

    def trust(self, stamps: dict[str, tuple[int, int]]) -> None:
        self._verified.update({self.folder / digest: stamp for digest, stamp in stamps.items()})

    def take(self, blocks: Iterable[bytes]) -> Path:
        """Store a piece as it arrives. It is durable only once its file has been synced."""
        digest, temporary = hashlib.sha256(), f"{self.folder}/.{os.urandom(16).hex()}.tmp"
        try:
            with open(temporary, "wb") as file:
                for block in blocks:
                    digest.update(block)
                    file.write(block)
            os.replace(temporary, path := self.folder / digest.hexdigest())
        except BaseException:
            Path(temporary).unlink(missing_ok=True)
            raise
        self._verified[path] = _stamp(path)
        return path

    def locate(self, digest: str) -> Path:
        """The path of a piece, here or in a spare folder."""
        if len(digest) == 64 and digest.isalnum():
            for folder in self._folders:
                if self._sound(folder / digest):
                    return folder / digest
        raise DamagedError(f"piece {digest[:12]} is missing or damaged")

    def read(self, digests: Iterable[str]) -> bytes:
        return b"".join(self.locate(digest).read_bytes() for digest in digests)

    def read_into(self, digests: Iterable[str], target: memoryview) -> None:
        for digest in digests:
            with open(self.locate(digest), "rb") as file:
                target = target[file.readinto(target) :]

    def lend(self, digests: Iterable[str], folder: Path) -> None:
        """Give another folder these pieces, as hard links where the file system has them."""
        folder.mkdir(parents=True, exist_ok=True)
        for digest in digests:
            source, target = self.locate(digest), folder / digest
            target.unlink(missing_ok=True)
            try:
                os.link(source, target)
            except OSError:
                with open(source, "rb") as original, replacing(target) as copy:
                    shutil.copyfileobj(original, copy)
        sync_folder(folder)

    def _sound(self, path: Path) -> bool:
        try:
            stamp = _stamp(path)
            if self._verified.get(path) != stamp:
                if file_digest(path) != path.name:
                    return False
                self._verified[path] = stamp
        except FileNotFoundError:
            return False
        return True


def _drop_from_cache(path: Path) -> None:
    """Free the memory that caches a synced file.

    Otherwise a large checkpoint pushes the job's data out of the cache. The next piece is also
    written faster, into the pages that this one has used.
    """
    if hasattr(os, "posix_fadvise"):  # macOS has none.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
