"""Shows a job's transfers to whoever looks at the job."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from ..model.records import changed
from ..model.transfers import Transfer
from .transfer_client import Meter


class TransferProgress(Meter):
    """Writes the state of a job's transfers to `sync.json`, from which its card shows them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._transfer = Transfer()
        self._size = self._done = 0
        self._began = self._shown = 0.0
        self.heard = time.monotonic()  # When the machine last gave a sign of life.
        self._transfer.write(folder)

    def show(self, **fields: object) -> None:
        with self._lock:
            if (transfer := changed(self._transfer, **fields)) != self._transfer:
                self._transfer, self._shown = transfer, time.monotonic()
                transfer.write(self._folder)

    def begin(self, size: int) -> None:
        with self._lock:
            self._size, self._done, self._began = size, 0, time.monotonic()
            self.show(bytes_in_flight=size, rate=None)

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            now = self.heard = time.monotonic()
            if self._size and now - self._shown > 0.3:
                self.show(
                    bytes_in_flight=max(0, self._size - self._done),
                    rate=self._done / (now - self._began),
                )
