"""Writes checkpoints behind the training thread."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from collections.abc import Callable

from ...formats.checkpoints import FINAL, Checkpoint, Checkpoints, SupersededError, fence_of, joined
from ...formats.event_log import EventSink
from ...formats.events import NotSaved, Saved, Saving
from ...formats.pieces import PIECE_BYTES, DamagedError
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ..state.memory import Part, size_of
from ..workdir.working_folder import Workdir
from .forecast import Forecast
from .rank_coordinator import RankCoordinator
from .staging import Staged, Staging, store_all


class _OvertakenError(Exception):
    """The write in flight is to make way for a newer one."""


class CheckpointWriter:
    """At most one write is in flight. One that fails changes nothing that was there before."""

    def __init__(
        self,
        layout: RunLayout,
        attempt: int,
        checkpoints: Checkpoints,
        workdir: Workdir,
        events: EventSink,
        settings: RunSettings,
        warn: Callable[[str], object],
        coordinator: RankCoordinator | None = None,
    ) -> None:
        self._coordinator = coordinator
        self._leads = not (coordinator and coordinator.rank)
        self._layout = layout
        self._attempt = attempt
        self._checkpoints = checkpoints
        self._workdir = workdir
        self._events = events
        self._keep = settings.keep
        self._warn = warn
        self._staging = Staging(checkpoints.pieces, self._compare if coordinator else None)
        self._overtaken = False
        self._committing = threading.Lock()  # Held to begin a write, or to amend a manifest.
        self.is_large = False  # Whether the newest write takes long enough to be worth overtaking.
        self.forecast = Forecast(settings, layout.root, warn)
        self.wants_another = False  # The forecast needs the next checkpoint at once.
        self.writing: Checkpoint | None = None  # This rank's part of the newest that was begun.
        self._spool = layout.attempt(attempt) / "spool"
        self._thread: threading.Thread | None = None
        self._count = 0
        self.fence = fence_of(layout, attempt)
        self.saved = False
        self.last: Checkpoint | None = None  # This rank's part of the newest that was saved.
        self.seconds = self.stall = 0.0

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self, unless: Callable[[], bool] = lambda: False) -> bool:
        """Wait for the write in flight, and say whether the last one succeeded."""
        while self._thread and self._thread.is_alive() and not unless():
            self._thread.join(0.02)
        return self.saved

    def overtake(self) -> None:
        """Stop the write in flight. The next one does not repeat what it has copied or stored."""
        self._overtaken = True
        self.wait()
        self._overtaken = False

    def _go_on(self) -> None:
        if self._overtaken:
            raise _OvertakenError

    def _compare(self, checksums: list[bytes]) -> tuple[list[list[bytes]], int]:
        assert self._coordinator
        return self._coordinator.gather("checksums", checksums), self._coordinator.rank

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
        with self._committing:
            self.wait()
            self._begin(checkpoint, packs, began, final, block)

    def commit_amended(self, make: Callable[[], Checkpoint]) -> None:
        """From another thread: a checkpoint whose pieces are all stored."""
        with self._committing:
            self.wait()
            checkpoint, name = make(), self._next_name()
            self._checkpoints.commit(name, checkpoint, self.fence)
            self._events.emit(Saved(name=name, step=checkpoint.step, bytes=checkpoint.bytes))
            self._tidy(self._keep)

    def _next_name(self) -> str:
        self._count += 1
        return f"{self._attempt:04}-{self._count:06}"

    def _begin(
        self,
        checkpoint: Checkpoint,
        packs: dict[str, list[Part]],
        began: float,
        final: bool,
        block: bool,
    ) -> None:
        self.saved, self.writing = False, checkpoint
        name = FINAL if final else self._next_name()
        pieces = self._checkpoints.pieces
        try:
            if self._leads:
                checkpoint.files = self._workdir.snapshot(pieces, None if block else self._spool)
        except OSError as error:
            self._give_up(error)
            if self._coordinator and not final:
                self._coordinator.gather("files", False)
            return
        # No rank goes on, and perhaps writes a file, before the files have been copied.
        if self._coordinator and not final and not all(self._coordinator.gather("files", True)):
            return
        checkpoint.bytes = sum(size_of(pack) for pack in packs.values())
        checkpoint.bytes += sum(entry.get("bytes", 0) for entry in checkpoint.files.values())
        staged = self._staging.stage(list(packs.values()), copy=not block, together=not final)
        if self._leads and not block:
            self.forecast.before_a_write(staged.copied, lambda: len(self._checkpoints.names()))
        self.is_large = checkpoint.bytes > PIECE_BYTES
        behind = staged.is_detached and not block
        stall = time.monotonic() - began if behind else None
        arguments = name, checkpoint, list(packs), staged, began, stall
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
        keys: list[str],
        staged: Staged,
        began: float,
        stall: float | None,
    ) -> None:
        coordinator = self._coordinator if name != FINAL else None
        self._events.emit(Saving(name=name, step=checkpoint.step, bytes=checkpoint.bytes))
        changed = sum(len(chunk.data or b"") or chunk.size for chunk in staged.own)
        changed += sum(entry["bytes"] for entry in checkpoint.files.values() if "from" in entry)
        saved = self._succeeds(lambda: self._store_pieces(checkpoint, staged))
        if coordinator:
            saved = self._learn_of_the_others(staged, saved)
        if saved:
            for key, pack in zip(keys, staged.packs):
                checkpoint.packs[key] = [[chunk.digest for chunk in part] for part in pack]
        whole = (
            joined(coordinator.gather("part", checkpoint)) if coordinator and saved else checkpoint
        )
        if saved and self._leads:
            saved = self._succeeds(lambda: self._checkpoints.commit(name, whole, self.fence))
        self.seconds = time.monotonic() - began
        self.stall = self.seconds if stall is None else stall
        if saved:
            self._events.emit(
                Saved(
                    name=name,
                    step=whole.step,
                    bytes=whole.bytes,
                    copied=staged.copied,
                    changed=changed,
                    stall=self.stall,
                    seconds=self.seconds,
                )
            )
            self._tidy(self._keep)
        if saved and self._leads and name != FINAL:
            self.wants_another = self.forecast.after_a_write(changed, self.seconds)
        self._checkpoints.pieces.forget_removed()
        # The others wait for this, so that none of them is writing while old pieces are removed.
        self.saved = coordinator.gather("saved", saved)[0] if coordinator else saved
        self.last = checkpoint if self.saved else self.last

    def _store_pieces(self, checkpoint: Checkpoint, staged: Staged) -> None:
        pieces = self._checkpoints.pieces
        self.fence()
        store_all(staged.own, pieces, self._go_on)
        self._workdir.store(checkpoint.files, pieces, self._go_on)
        if not self._leads:
            pieces.sync()

    def _learn_of_the_others(self, staged: Staged, stored: bool) -> bool:
        """Take the digests of what other ranks have stored. False unless all have done their part."""
        assert self._coordinator
        pieces = self._checkpoints.pieces
        chunks = [chunk for pack in staged.packs for part in pack for chunk in part]
        digests = {chunk.checksum: chunk.digest for chunk in staged.own if chunk.checksum}
        own = digests, pieces.stamps(chunk.digest for chunk in chunks)
        answers = self._coordinator.gather("stored", own if stored else None)
        if not all(answers):
            return False
        for digests, stamps in answers:
            pieces.by_checksum.update(digests)
            pieces.trust(stamps)
        for chunk in chunks:
            if chunk.checksum and not chunk.digest:
                chunk.digest = pieces.by_checksum[chunk.checksum]
        return True

    def _succeeds(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except (SupersededError, _OvertakenError):
            return False
        except (OSError, DamagedError) as error:
            self._give_up(error)
            return False
        return True

    def _give_up(self, error: Exception) -> None:
        # Older checkpoints make room for the next try. The newest whole one always stays.
        self._tidy(keep=1)
        self._events.emit(NotSaved())
        self._warn(
            f"A checkpoint could not be written: {getattr(error, 'strerror', None) or error}. "
            f"The last good one is kept, and the job will try again. Free some space in "
            f"{self._layout.root}."
        )

    def _tidy(self, keep: int) -> None:
        if not self._leads:
            return
        shutil.rmtree(self._spool, ignore_errors=True)
        with contextlib.suppress(OSError, SupersededError, _OvertakenError):
            self._checkpoints.prune(keep, self.fence, self._go_on)
