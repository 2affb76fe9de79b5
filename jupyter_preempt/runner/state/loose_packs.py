"""Packs that are held in memory, so that another process's state can travel inside a checkpoint."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...formats.run_variables import SCRATCH
from .memory import pieces_of
from .packing import Packer
from .unpacking import Unpacker, Unpacking

LoosePack = list[list[bytes]]  # Like a stored pack, but with each piece in place of its digest.


class _InMemory:
    """Stands for `Pieces`, where each piece is its own digest."""

    def expect(self, pieces: Iterable[bytes]) -> None:
        pass

    def read(self, pieces: Iterable[bytes]) -> bytes:
        return b"".join(pieces)

    def read_into(self, pieces: Iterable[bytes], target: memoryview) -> None:
        data = self.read(pieces)
        target[: len(data)] = data

    def locate(self, piece: bytes) -> Path:
        with tempfile.NamedTemporaryFile(dir=os.environ[SCRATCH], delete=False) as file:
            file.write(piece)
        return Path(file.name)


def take(packer: Packer) -> LoosePack:
    """A copy of all that has been added to a packer."""
    return [[bytes(piece) for piece in pieces_of(part)] for part in packer.parts()]


def reader(unpacking: Unpacking, pack: LoosePack) -> Unpacker:
    """An unpacker for what `take` has returned."""
    pieces: Any = _InMemory()
    return Unpacker(unpacking, pieces, pack)  # type: ignore[arg-type]
