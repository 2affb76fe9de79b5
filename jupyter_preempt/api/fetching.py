"""A job's pieces, each of which is brought to this machine only when it is about to be read."""

from __future__ import annotations

from collections.abc import Iterable

from ..model.records import JobRecord
from ..runner.disk.pieces import Pieces
from ..store.jobs import Store
from ..supervisor.targets import bring_home


class PiecesOnDemand(Pieces):
    def __init__(self, store: Store, job: JobRecord, checkpoint: str) -> None:
        folder = store.folder(job.id)
        super().__init__(folder.checkpoints.pieces.folder, [folder.bundle.pieces.folder])
        self._source = store, job, checkpoint

    def expect(self, digests: Iterable[str]) -> None:
        if lacking := self.missing(digests):
            bring_home(*self._source, only=lacking)
            self.require(lacking)
