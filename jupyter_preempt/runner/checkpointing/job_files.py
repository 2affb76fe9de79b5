"""Puts all of a job's files back, in its working folder and elsewhere, after its set-up has run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from ...formats.checkpoint_details import (
    EXPLICIT_LOOP,
    INSIDE,
    MADE_BY_SET_UP,
    RUN_FOLDERS,
    SET_UP,
    Details,
    SetUpDetails,
)
from ...formats.checkpoints import Checkpoint
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ...formats.run_variables import TRACER
from ..outside.outputs import Outputs
from ..system import tracer_requests
from ..system.tracer_requests import untraced
from ..workdir import clock_names, real_copies
from ..workdir.working_folder import Workdir
from . import run_folders
from .rank_coordinator import RankCoordinator

_MOST_NOTED = 500
_LIGHT = 64 << 20


def set_up_in(checkpoint: Checkpoint) -> Details:
    """What `JobFiles.note_set_up` returned in the attempt that first came to a checkpoint's loop."""
    details = checkpoint.details
    return {
        MADE_BY_SET_UP: details.get(MADE_BY_SET_UP, []),
        RUN_FOLDERS: details.get(RUN_FOLDERS, {}),
        SET_UP: details.get(SET_UP, SetUpDetails(ended=0, light=False)),
    }


class JobFiles:
    """Keeps the ranks in step while rank 0 does that."""

    def __init__(
        self,
        workdir: Workdir,
        outputs: Outputs,
        layout: RunLayout,
        coordinator: RankCoordinator | None,
    ) -> None:
        self._workdir = workdir
        self._outputs = outputs
        self._layout = layout
        self._coordinator = coordinator
        self._is_rank_0 = not (coordinator and coordinator.rank)
        self._before_set_up: set[str] = set()
        self._aliases: set[str] = set()

    def begin(self) -> None:
        """Call when the files are as the attempt is to find them, before any of the job's code."""
        tracer_requests.ask(tracer_requests.BEGIN, 1)
        self._before_set_up = set(self._workdir.changes().written) if self._is_rank_0 else set()

    def begin_late(self, begun: Path) -> None:
        """The same for a command that has been running since that file was made."""
        since = begun.stat().st_mtime_ns if begun.exists() else 0
        written = self._workdir.changes().written
        self._before_set_up = {name for name in written if written[name].st_ctime_ns < since}

    def note_set_up(self) -> Details:
        """Call before a loop's first step. Returns what the checkpoints in that loop have to say."""
        made = self._made_by_set_up()
        written = self._workdir.changes().written.values() if self._is_rank_0 else ()
        is_light = len(written) <= _MOST_NOTED and sum(s.st_size for s in written) <= _LIGHT
        return {
            MADE_BY_SET_UP: made,
            RUN_FOLDERS: run_folders.among(made, self._workdir),
            SET_UP: {"ended": time.time_ns(), "light": is_light},
        }

    def begin_again(self) -> None:
        """Call after a loop that a resume does not repeat. What it has made is not the set-up's."""
        self._outputs.mark()
        self._outputs.created = []
        self._before_set_up = set(self._workdir.changes().written)

    def _made_by_set_up(self) -> list[str]:
        """The paths that this process has created since it began or put files back, oldest first."""
        self._outputs.mark()
        if not self._is_rank_0:
            return []
        written = self._workdir.changes().written
        inside = sorted(written.keys() - self._before_set_up, key=lambda n: written[n].st_ctime_ns)
        return [*inside[-_MOST_NOTED:], *self._outputs.created[-_MOST_NOTED:]]

    def put_back(
        self,
        checkpoint: Checkpoint,
        pieces: Pieces,
        spare: Callable[[str], object] = lambda name: False,
        is_own: bool = True,
    ) -> None:
        """Return the files to their state at a checkpoint of this job, or else of another."""
        made = self._made_by_set_up()
        is_in_a_loop = INSIDE in checkpoint.details or EXPLICIT_LOOP in checkpoint.details
        if is_in_a_loop:
            tracer_requests.ask(tracer_requests.HIDE, 0)
        self._meet("before files")
        if self._is_rank_0:
            self._outputs.undo_set_up()
            with untraced():
                self._put_back_folder(
                    checkpoint, pieces, spare, made if is_in_a_loop else [], is_own
                )
            self._before_set_up = set(self._workdir.changes().written)
        self._meet("after files")
        self._outputs.go_on_from(checkpoint if is_own else None)

    def _put_back_folder(
        self,
        checkpoint: Checkpoint,
        pieces: Pieces,
        spare: Callable[[str], object],
        made: list[str],
        is_own: bool,
    ) -> None:
        workdir, root = self._workdir, self._workdir.root
        files = workdir.rebased(checkpoint.files, checkpoint.details["origin"])
        first = [n for n in checkpoint.details.get(MADE_BY_SET_UP, ()) if is_own or n in files]
        renamed = set(made) if set(first) - set(made) else set()
        kept = self._aliases
        workdir.restore(
            files, pieces, spare=lambda name: name in renamed or name in kept or spare(name)
        )
        if renamed:
            paths = ([os.path.join(root, name) for name in names] for names in (first, made))
            aliases = clock_names.join(*paths)
            clock_names.note_aliases(self._layout, aliases)
            kept.update(map(workdir.links.name_of, aliases))
            workdir.undo_all_but(files, lambda name: name in kept or spare(name))
        if TRACER not in os.environ:  # What the set-up had removed may be a link again.
            real_copies.replace_links(workdir, "The job has no file tracer", lambda text: None)

    def _meet(self, place: str) -> None:
        if self._coordinator:
            self._coordinator.gather(place)
