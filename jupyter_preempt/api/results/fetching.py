"""A job's pieces, each of which is brought to this machine only when it is about to be read."""

from __future__ import annotations

from collections.abc import Iterable

from ...formats.pieces import Pieces
from ...model.records import JobRecord
from ...store.jobs import Store
from ...supervisor.targets import download_checkpoints


class PiecesOnDemand(Pieces):
    def __init__(self, store: Store, job: JobRecord, checkpoint: str) -> None:
        folder = store.folder(job.id)
        super().__init__(folder.checkpoints.pieces.folder, [folder.bundle.pieces.folder])
        self._source = store, job, checkpoint

    def expect(self, digests: Iterable[str]) -> None:
        if lacking := self.missing(digests):
            download_checkpoints(*self._source, only=lacking)
            self.require(lacking)
