"""Downloads the pieces of a checkpoint only when they are about to be read."""

from __future__ import annotations

from collections.abc import Iterable

from ...formats.pieces import Pieces
from ...model.records import JobRecord
from ...store.jobs import Store
from ...supervisor.targets import download_checkpoints


class PiecesOnDemand(Pieces):
    """A job's pieces, which `expect` downloads if this machine lacks them."""

    def __init__(self, store: Store, job: JobRecord, checkpoint: str) -> None:
        folder = store.folder(job.id)
        super().__init__(folder.checkpoints.pieces.folder, [folder.bundle.pieces.folder])
        self._source = store, job, checkpoint

    def expect(self, digests: Iterable[str]) -> None:
        """Download those of these pieces that are missing here."""
        if lacking := self.missing(digests):
            download_checkpoints(*self._source, only=lacking)
            self.require(lacking)
