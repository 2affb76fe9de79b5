"""Writes checkpoints in the background, while training goes on.

The training thread only copies the files and the memory that have changed (see `staging`). Another
thread then stores those as pieces, commits the manifest, and prunes old checkpoints. In a
distributed job every rank stores pieces, and rank 0 alone saves files and commits. A checkpoint on
notice may *overtake* a slow write: that one stops, and the pieces that it has stored are reused.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...formats.checkpoint_details import ONLY_A_BASE, OUTSIDE, stop_time
from ...formats.checkpoints import FINAL, Checkpoint, SupersededError, fence_of, joined
from ...formats.events import NotSaved, Saved, Saving
from ...formats.pieces import PIECE_BYTES, DamagedError
from ..outside.outputs import Outputs
from ..state.memory import Part, size_of
from ..workdir.checkpoint_context import CheckpointContext
from ..workdir.saved_files import Entry, store
from .forecast import Forecast
from .rank_coordinator import RankCoordinator
from .staging import Staged, Staging, all_chunks, store_all


class _OvertakenError(Exception):
    """The write in flight is to make way for a newer one."""


@dataclass
class _Write:
    """A checkpoint whose content has been staged, on its way to the disk."""

    name: str
    checkpoint: Checkpoint  # This rank's part.
    keys: list[str]  # Of the staged packs.
    staged: Staged
    began: float
    stall: float | None = None  # How long the training waited. None if it waits to the end.

    def bytes_to_store(self) -> int:
        memory = sum(len(chunk.data or b"") or chunk.size for chunk in self.staged.own)
        return memory + sum(e["bytes"] for e in self.checkpoint.files.values() if "from" in e)


class CheckpointWriter:
    """Writes an attempt's checkpoints, one at a time. A failed write leaves the last one intact."""

    def __init__(
        self,
        context: CheckpointContext,
        coordinator: RankCoordinator | None = None,
        outputs: Outputs | None = None,
        first_number: int = 1,
    ) -> None:
        self._context = context
        self._outputs = outputs
        self._checkpoints = context.checkpoints
        self._coordinator = coordinator
        self._is_rank_0 = not (coordinator and coordinator.rank)
        self._fence = fence_of(context.layout, context.attempt)
        self._staging = Staging(context.checkpoints.pieces, self._compare if coordinator else None)
        self._spool = context.attempt_folder / "spool"  # Copies of files that are yet to be stored.
        self._thread: threading.Thread | None = None
        self._committing = threading.Lock()  # Held to begin a write, or to amend a manifest.
        self._overtaken = False
        self._count = first_number - 1
        self.files_elsewhere: Callable[[], dict[str, Entry]] = dict  # Of a command on a pod.
        self.forecast = Forecast(context.settings, context.layout.root, context.warn)
        self.wants_another = False  # The forecast needs the next checkpoint at once.
        self.writing: Checkpoint | None = None  # This rank's part of the newest that was begun.
        self.is_large = False  # Whether that write takes long enough to be worth overtaking.
        self.saved = False  # Whether it has been committed.
        self.last: Checkpoint | None = None  # This rank's part of the newest that was saved.
        self.seconds = 0.0  # How long the last write took in all.
        self.stall = 0.0  # How much of that the training waited.

    @property
    def busy(self) -> bool:
        """Whether a write is in flight."""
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
        """Copy the state, and store it in the background; with `block` or no memory, store it now."""
        with self._committing:
            self.wait()
            self._begin(checkpoint, packs, began, final, block)

    def commit_amended(self, make: Callable[[], Checkpoint]) -> None:
        """From any thread: commit `make()`, whose pieces are all stored, between two writes."""
        with self._committing:
            self.wait()
            checkpoint, name = make(), self._next_name()
            self._checkpoints.commit(name, checkpoint, self._fence)
            self._context.events.emit(
                Saved(name=name, step=checkpoint.step, bytes=checkpoint.bytes)
            )
            self._tidy(self._context.settings.keep)

    def _next_name(self) -> str:
        self._count += 1
        return self._context.checkpoint_name(self._count)

    def _begin(
        self,
        checkpoint: Checkpoint,
        packs: dict[str, list[Part]],
        began: float,
        final: bool,
        block: bool,
    ) -> None:
        """The training thread's share: copy the files and the memory, and start storing them."""
        self.saved = False
        self.writing = checkpoint
        name = FINAL if final else self._next_name()
        has_files = self._copy_files(checkpoint, block)
        if self._coordinator and not final:
            # No rank goes on, and perhaps writes a file, before the files have been copied.
            has_files = all(self._coordinator.gather("files", has_files))
        if not has_files:
            return
        checkpoint.bytes = sum(size_of(pack) for pack in packs.values())
        checkpoint.bytes += sum(entry.get("bytes", 0) for entry in checkpoint.files.values())
        staged = self._staging.stage(list(packs.values()), copy=not block, together=not final)
        if self._is_rank_0 and not block:
            self.forecast.before_a_write(staged.copied, lambda: len(self._checkpoints.names()))
        self.is_large = checkpoint.bytes > PIECE_BYTES
        write = _Write(name, checkpoint, list(packs), staged, began)
        if staged.is_detached and not block:
            write.stall = time.monotonic() - began
            self._thread = threading.Thread(target=self._store, args=(write,), daemon=True)
            self._thread.start()
        else:
            self._store(write)

    def _copy_files(self, checkpoint: Checkpoint, block: bool) -> bool:
        """On rank 0, add the working folder's changes to `checkpoint`. False if that fails."""
        if self._is_rank_0:
            spool = None if block else self._spool
            pieces = self._checkpoints.pieces
            try:
                checkpoint.files = self._context.workdir.snapshot(pieces, spool)
                checkpoint.files.update(self.files_elsewhere())
                if self._outputs and OUTSIDE in checkpoint.details:
                    checkpoint.files.update(self._outputs.carried(pieces, spool))
            except OSError as error:
                self._give_up(error)
                return False
        return True

    def finish(
        self, results: Checkpoint, packs: dict[str, list[Part]], give_up: Callable[[], bool]
    ) -> bool:
        """Write the final checkpoint, trying again until it is saved or `give_up()`.

        It is the only copy of the results, so a full disk is waited out. Returns whether it was
        saved.
        """
        pause = 0.5
        while True:
            self.write(results, packs, time.monotonic(), final=True, block=True)
            if self.saved or give_up():
                return self.saved
            time.sleep(pause)
            pause = min(2 * pause, 30)

    def _store(self, write: _Write) -> None:
        """Store the pieces and commit the manifest, in step with the other ranks."""
        checkpoint = write.checkpoint
        coordinator = self._coordinator if write.name != FINAL else None
        self._context.events.emit(
            Saving(name=write.name, step=checkpoint.step, bytes=checkpoint.bytes)
        )
        changed = write.bytes_to_store()
        stored = self._succeeds(lambda: self._store_pieces(checkpoint, write.staged))
        if coordinator:
            stored = self._learn_of_the_others(write.staged, stored)
        whole = self._commit(write, coordinator) if stored else None
        self.seconds = time.monotonic() - write.began
        self.stall = self.seconds if write.stall is None else write.stall
        if whole:
            self._after_commit(write, whole, changed)
        self._checkpoints.pieces.forget_removed()
        saved = whole is not None
        # The others wait for this, so that none of them is writing while old pieces are removed.
        self.saved = coordinator.gather("saved", saved)[0] if coordinator else saved
        if self.saved:
            self.last = checkpoint

    def _commit(self, write: _Write, coordinator: RankCoordinator | None) -> Checkpoint | None:
        """Join the ranks' parts into one manifest, which rank 0 commits. None if it cannot."""
        own = write.checkpoint
        for key, pack in zip(write.keys, write.staged.packs):
            own.packs[key] = [[chunk.digest for chunk in part] for part in pack]
        whole = joined(coordinator.gather("part", own)) if coordinator else own
        commit = functools.partial(self._checkpoints.commit, write.name, whole, self._fence)
        if self._is_rank_0 and not self._succeeds(commit):
            return None
        return whole

    def _after_commit(self, write: _Write, whole: Checkpoint, changed: int) -> None:
        """Report the checkpoint, remove old ones, and tell the forecast what it cost."""
        self._context.events.emit(
            Saved(
                name=write.name,
                step=whole.step,
                bytes=whole.bytes,
                copied=write.staged.copied,
                changed=changed,
                stall=self.stall,
                seconds=self.seconds,
                stop=stop_time(whole.details),
            )
        )
        self._tidy(self._context.settings.keep)
        if self._is_rank_0 and self._outputs and ONLY_A_BASE not in whole.details:
            self._outputs.committed(whole)
        if self._is_rank_0 and write.name != FINAL:
            self.wants_another = self.forecast.after_a_write(changed, self.seconds)

    def _store_pieces(self, checkpoint: Checkpoint, staged: Staged) -> None:
        pieces = self._checkpoints.pieces
        self._fence()
        store_all(staged.own, pieces, self._go_on)
        store(checkpoint.files, pieces, self._go_on)
        if not self._is_rank_0:
            pieces.sync()

    def _learn_of_the_others(self, staged: Staged, stored: bool) -> bool:
        """Take the digests of what other ranks have stored. False unless all have done their part."""
        assert self._coordinator
        pieces = self._checkpoints.pieces
        chunks = all_chunks(staged.packs)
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
        self._context.events.emit(NotSaved())
        self._context.warn(
            f"A checkpoint could not be written: {getattr(error, 'strerror', None) or error}. "
            f"The last good one is kept, and the job will try again. Free some space in "
            f"{self._context.layout.root}."
        )

    def _tidy(self, keep: int) -> None:
        if not self._is_rank_0:
            return
        shutil.rmtree(self._spool, ignore_errors=True)
        with contextlib.suppress(OSError, SupersededError, _OvertakenError):
            self._checkpoints.prune(keep, self._fence, self._go_on)
