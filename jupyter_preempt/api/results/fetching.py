"""Downloads the pieces of a checkpoint only when they are about to be read."""

from __future__ import annotations

from collections.abc import Iterable

from ...formats.pieces import Pieces
from .source import Source


class PiecesOnDemand(Pieces):
    """A job's pieces, which `expect` downloads if this machine lacks them."""

    def __init__(self, source: Source, checkpoint: str) -> None:
        folder = source.folder
        super().__init__(folder.checkpoints.pieces.folder, [folder.bundle.pieces.folder])
        self._source = source
        self._checkpoint = checkpoint

    def expect(self, digests: Iterable[str]) -> None:
        """Download those of these pieces that are missing here."""
        if lacking := self.missing(digests):
            self._source.download(self._checkpoint, only=lacking)
            self.require(lacking)
