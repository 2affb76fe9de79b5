"""Writes checkpoints behind the training thread."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Callable

from ..formats import RunLayout
from ..state.memory import Part, size_of
from .checkpoints import FINAL, Checkpoint, Checkpoints, SupersededError, fence_of
from .events import EventLog
from .pieces import DamagedError
from .staging import Chunk, Staging
from .workdir import Workdir


class Writer:
    """At most one write is in flight. One that fails changes nothing that was there before."""

    def __init__(
        self,
        layout: RunLayout,
        attempt: int,
        checkpoints: Checkpoints,
        workdir: Workdir,
        events: EventLog,
        keep: int,
        warn: Callable[[str], object],
    ) -> None:
        self._layout = layout
        self._attempt = attempt
        self._checkpoints = checkpoints
        self._workdir = workdir
        self._events = events
        self._keep = keep
        self._warn = warn
        self._staging = Staging(checkpoints.pieces)
        self._spool = layout.attempt(attempt) / "spool"
        self._thread: threading.Thread | None = None
        self._count = 0
        self.fence = fence_of(layout, attempt)
        self.saved = False
        self.seconds = 0.0

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> bool:
        """Wait for the write in flight, and say whether the last one succeeded."""
        if self._thread:
            self._thread.join()
        return self.saved

    def write(
        self,
        checkpoint: Checkpoint,
        packs: dict[str, list[Part]],
        began: float,
        *,
        final: bool = False,
        block: bool = False,
    ) -> None:
        """Copy the state and return. With `block`, or no memory for a copy, write it first."""
        self.wait()
        self.saved = False
        self._count += 1
        name = FINAL if final else f"{self._attempt:04}-{self._count:06}"
        pieces = self._checkpoints.pieces
        try:
            checkpoint.files = self._workdir.snapshot(pieces, None if block else self._spool)
        except OSError as error:
            self._give_up(error)
            return
        checkpoint.bytes = sum(size_of(pack) for pack in packs.values())
        checkpoint.bytes += sum(entry.get("bytes", 0) for entry in checkpoint.files.values())
        staged, copied = self._staging.stage(list(packs.values()), copy=not block)
        behind = copied and not block
        stall = time.monotonic() - began if behind else None
        arguments = name, checkpoint, dict(zip(packs, staged)), began, stall
        if behind:
            self._thread = threading.Thread(target=self._store, args=arguments, daemon=True)
            self._thread.start()
        else:
            self._store(*arguments)

    def finish(
        self, results: Checkpoint, packs: dict[str, list[Part]], give_up: Callable[[], bool]
    ) -> bool:
        """Write the final checkpoint. It is the only copy of the results, so wait for room."""
        pause = 0.5
        while True:
            self.write(results, packs, time.monotonic(), final=True, block=True)
            if self.saved or give_up():
                return self.saved
            time.sleep(pause)
            pause = min(2 * pause, 30)

    def _store(
        self,
        name: str,
        checkpoint: Checkpoint,
        staged: dict[str, list[list[Chunk]]],
        began: float,
        stall: float | None,
    ) -> None:
        pieces = self._checkpoints.pieces
        self._events.emit("saving", name=name, step=checkpoint.step, bytes=checkpoint.bytes)
        try:
            self.fence()
            for key, pack in staged.items():
                checkpoint.packs[key] = [[chunk.store(pieces) for chunk in part] for part in pack]
            self._workdir.store(checkpoint.files, pieces)
            self._checkpoints.commit(name, checkpoint, self.fence)
        except SupersededError:
            return
        except (OSError, DamagedError) as error:
            self._give_up(error)
            return
        self.saved = True
        self.seconds = time.monotonic() - began
        self._events.emit(
            "checkpoint",
            name=name,
            step=checkpoint.step,
            bytes=checkpoint.bytes,
            copied=self._staging.copied,
            stall=self.seconds if stall is None else stall,
            seconds=self.seconds,
        )
        self._tidy(self._keep)

    def _give_up(self, error: Exception) -> None:
        # Older checkpoints make room for the next try. The newest whole one always stays.
        self._tidy(keep=1)
        self._events.emit("unsaved")
        self._warn(
            f"A checkpoint could not be written: {getattr(error, 'strerror', None) or error}. "
            f"The last good one is kept, and the job will try again. Free some space in "
            f"{self._layout.root}."
        )

    def _tidy(self, keep: int) -> None:
        shutil.rmtree(self._spool, ignore_errors=True)
        with contextlib.suppress(OSError, SupersededError):
            self._checkpoints.prune(keep, self.fence)
