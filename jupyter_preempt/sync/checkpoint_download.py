"""Downloads a pod's checkpoints as it makes them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ..formats.agent_requests import PinnedCheckpoint
from ..formats.atomic_files import replacing, sync_folder
from ..formats.bundle import checkpoints_in
from ..formats.checkpoints import FINAL, Checkpoints, newest_first, parse_manifest
from ..formats.errors import PreemptError
from ..formats.pieces import DamagedError
from ..model.disks import disk_error
from ..model.transfers import Transfer
from ..transport import NoAnswerError
from .jobs import fetch_pieces
from .progress import TransferProgress
from .storage import Storage
from .transfer_client import TransferClient

Pin = Callable[[str], PinnedCheckpoint | None]


def local_trouble(error: OSError, folder: Path) -> str:
    """The message for a failure to write a job's folder on this machine."""
    return (
        f"{disk_error(error, folder)} Then the sync goes on. Nothing is lost: the pod keeps its "
        "checkpoints, and is not given back."
    )


def has_local_trouble(folder: Path) -> bool:
    """Whether the download of this job's checkpoints is held up by this machine's disk."""
    return Transfer.read(folder).trouble.startswith("Cannot write to")


def is_safe(checkpoints: Checkpoints, name: str | None) -> bool:
    """Whether that checkpoint, or a newer one, is here."""
    has_finished = checkpoints.path(FINAL).exists()
    here = [FINAL] if has_finished else checkpoints.names()
    return not name or newest_first([name, *here])[:1] == here[:1]


def note_stored(folder: Path, keep: int, name: str, manifest: str) -> None:
    """Record a checkpoint that is safe in the bucket. Only its manifest is kept here."""
    checkpoints = checkpoints_in(folder)
    parse_manifest(manifest.encode())
    if not is_safe(checkpoints, name):
        checkpoints.folder.mkdir(exist_ok=True)
        with replacing(checkpoints.path(name)) as file:
            file.write(manifest.encode())
        sync_folder(checkpoints.folder)
        for old in checkpoints.names()[keep:]:
            checkpoints.path(old).unlink(missing_ok=True)


def fetch_pinned(link: TransferClient, pinned: PinnedCheckpoint, folder: Path) -> None:
    """Download a checkpoint that a pod holds for us, into a folder that no thread is filling."""
    checkpoints, checkpoint = checkpoints_in(folder), parse_manifest(pinned["manifest"].encode())
    missing = checkpoints.pieces.missing(checkpoint.digests())
    fetch_pieces(link, pinned["folder"], missing, checkpoints.pieces)
    for name in newest_first([pinned["name"]]):  # That drops any name but a checkpoint's.
        checkpoints.commit(name, checkpoint, fence=lambda: None)


def fetch_newest_stored(bucket: Storage, url: str, folder: Path, number: int | None) -> None:
    """Download from the bucket the reports and the newest manifest of a machine, or of all."""
    if newest := bucket.ask("catch_up", url, folder=str(folder), number=number):
        with contextlib.suppress(DamagedError):
            note_stored(folder, sys.maxsize, *newest)


class CheckpointDownloader:
    """A thread that downloads one checkpoint at a time to its end, and then the newest one."""

    def __init__(
        self, folder: Path, keep: int, link: TransferClient, progress: TransferProgress, pin: Pin
    ) -> None:
        self._folder = folder
        self._checkpoints = checkpoints_in(folder)
        self._keep = keep
        self._link = link
        self._progress = progress
        self._pin = pin
        self._changed = threading.Condition()
        self._wanted: str | None = None
        self._closed = False
        self.damaged: str | None = None  # Why the wanted one can never be fetched.
        threading.Thread(target=self._run, name="incoming", daemon=True).start()

    def has(self, name: str | None) -> bool:
        return is_safe(self._checkpoints, name)

    def want(self, name: str | None) -> None:
        """Say which checkpoint is the pod's newest."""
        with self._changed:
            if name != self._wanted:
                self._wanted, self.damaged = name, None
                self._changed.notify()

    def close(self) -> None:
        """Stop. No checkpoint is committed after this."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        begun: str | None = None
        tries = 0
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or not (self.damaged or self.has(self._wanted))
                )
                if self._closed:
                    return
                name = begun = begun or str(self._wanted)
            pause = 0.0
            try:
                self._fetch(name)
                begun, tries = None, 0
                self._progress.show(trouble="")
            except NoAnswerError:
                pause = 0.5
            except OSError as error:
                self._progress.show(trouble=local_trouble(error, self._folder))
                pause = 3
            except PreemptError as error:
                begun, tries, pause = None, tries + 1, 1
                if tries >= 3 and isinstance(error, DamagedError):
                    self.damaged = f"Checkpoint {name} cannot be fetched: {error}."
                    self._progress.show(trouble=self.damaged)
            finally:
                self._progress.begin(0)
            with self._changed:
                self._changed.wait_for(lambda: self._closed, pause)

    def _fetch(self, name: str) -> None:
        checkpoints, pinned = self._checkpoints, self._pin(name)
        if not pinned:
            if name != self._wanted:
                return
            raise DamagedError("the pod does not have it whole")
        name = newest_first([name, pinned["name"]])[0]
        checkpoint = parse_manifest(pinned["manifest"].encode())
        missing = checkpoints.pieces.missing(checkpoint.digests())
        with contextlib.suppress(TypeError, KeyError):
            self._progress.begin(sum(pinned["sizes"][digest] for digest in missing))
        fetch_pieces(self._link, pinned["folder"], missing, checkpoints.pieces)
        with self._changed:
            if not self._closed:
                checkpoints.commit(name, checkpoint, fence=lambda: None)
                checkpoints.prune(self._keep, fence=lambda: None)
