"""In the job's process: ties the files that it writes outside its folder to its checkpoints."""

from __future__ import annotations

import functools
import os
import shutil
import socket
from collections.abc import Callable, Iterable
from pathlib import Path

from ...formats.checkpoint_details import OUTSIDE, OutsideDetails
from ...formats.checkpoints import Checkpoint
from ...formats.event_log import stream_events
from ...formats.events import Progress, Running, Start
from ...formats.folder_plan import CARRIED_OUTPUTS
from ...formats.pieces import Pieces
from ...formats.run_layout import RunLayout
from ...formats.run_settings import RunSettings
from ...formats.run_variables import TRACER
from ..system import completeness, proc, tracer_requests
from ..system.tracer_requests import untraced
from ..workdir import outside_files
from ..workdir.call_marker import CallMarker
from ..workdir.file_kinds import LOOKS_LIKE_A_CHECKPOINT
from ..workdir.saved_files import Entry, SavedFiles, write_back
from . import reads, segments
from .rollback import Rollback, free_name
from .segments import ABSENT, FOLDER, Change, Mark, State, Status, state_of

MOST_LISTED = 2000  # The outputs that a checkpoint knows of: those that were written last.
MOST_CARRIED = 64 << 20
_SECOND = 1_000_000_000
_LONG_CALL = 10 * _SECOND
_MOST_NAMED = 3


class Outputs:
    """Sets the marks in the undo journal, and returns the outputs to a checkpoint's state."""

    def __init__(
        self,
        layout: RunLayout,
        attempt: int,
        settings: RunSettings,
        warn: Callable[[str], object],
        is_a_script: bool = False,
    ) -> None:
        self._layout = layout
        self._attempt = attempt
        self._may_move = settings.away or "SLURM_JOB_ID" in os.environ  # To another machine.
        # On a pod, a script's outputs are kept as those of any other command are.
        self._keeps_all = is_a_script and settings.may_lose_its_folder
        self._is_on_a_pod = (
            settings.away and "SLURM_JOB_ID" not in os.environ and not self._keeps_all
        )
        self._warn = warn
        # An earlier program of the same command may have set marks.
        own = layout.undo.glob(f"{attempt}-*-{os.environ.get(TRACER)}")
        self.count = max((segments.mark_of(segment)[1] for segment in own), default=0)
        self._committed: Mark = 0, 0
        self._files: dict[str, list[int]] = {}
        self.is_rehearsed = False  # Then all is undone in the end.
        self.created: list[str] = []  # Up to the last mark, oldest first.
        self._saved = SavedFiles()
        self._has_warned_of_size = False
        self._last_steps: dict[int, int] = {}  # When each earlier attempt last took a step.

    def _next_segment(self, after: int) -> list[Change]:
        """Have the tracer begin a segment, and return the changes in the one that this ends."""
        mark = self._attempt, self.count
        self.count = max(self.count, after) + 1
        if not tracer_requests.ask(tracer_requests.MARK, self.count):
            return []
        changes = segments.read(segments.folder_of(self._layout, mark, os.environ[TRACER]))
        made = [c.path for c in changes if c.before == ABSENT != c.slot.state and not c.moved_to]
        self.created = [*self.created, *made][-MOST_LISTED:]
        return changes

    def mark(self, after: int = 0) -> OutsideDetails:
        """Set a mark that a resume can roll back to. `after` is the highest `count` of any rank."""
        files = self._files
        for change in self._next_segment(after):
            old, new, slot = change.path, change.moved_to, change.slot
            if new:
                moved = [path for path in files if f"{path}/".startswith(f"{old}/")]
                files.update({new + path[len(old) :]: files.pop(path) for path in moved})
                continue
            if change.is_mapped and slot.state == change.before and old not in files:
                continue
            only_appended = files.pop(old, [True])[-1] and slot.only_appended
            if slot.status == Status.LEFT and (slot.size >= 0 or slot.state == FOLDER):
                files[old] = [*slot.state, int(only_appended)]
        self._files = dict(list(files.items())[-MOST_LISTED:])
        if self._is_on_a_pod:
            self._warn_if_left_on_the_pod()
        mark = [self._attempt, self.count]
        return {"mark": mark, "host": socket.gethostname(), "files": self._files.copy()}

    def _lasting(self) -> dict[str, int]:
        """The sizes of the outputs that are neither empty nor temporary."""
        temporary = outside_files.temporary_prefix()
        sizes = {path: size for path, (size, *_) in self._files.items()}
        return {p: size for p, size in sizes.items() if size > 0 and not p.startswith(temporary)}

    def _kept_whatever_their_size(self) -> set[str]:
        if not self._keeps_all:
            return set()
        sizes = self._lasting()
        left = outside_files.past_the_limit(sizes, functools.cache(proc.is_on_this_machine))
        if left and not self._has_warned_of_size:
            self._has_warned_of_size = True
            self._warn(outside_files.not_synced(left))
        return sizes.keys() - left

    def _warn_if_left_on_the_pod(self) -> None:
        if path := next(iter(self._lasting()), None):
            self._is_on_a_pod = False  # Once is enough.
            self._warn(
                f"{path} is outside the job's folder, so `pull` does not fetch it, and it goes with "
                "the pod unless it is on a volume. Write what you want to keep by a relative path."
            )

    def carried(self, pieces: Pieces, spool: Path | None) -> dict[str, Entry]:
        """Manifest entries for the outputs that another machine would not find."""
        found, room = {}, MOST_CARRIED
        folders = {os.path.dirname(path) for path in self._files} if self._may_move else set()
        local = set(filter(proc.is_on_this_machine, folders))
        kept = self._kept_whatever_their_size()
        with untraced():
            for path, (size, *_) in sorted(self._files.items(), key=lambda item: item[1][0]):
                if os.path.dirname(path) in local and os.access(path, os.R_OK):
                    room -= 0 if path in kept else max(size, 0)
                    if room >= 0 or path in kept:
                        found[Path(path)] = os.stat(path)
                    elif os.stat(path).st_dev != self._layout.root.stat().st_dev:
                        self._warn_of_size(path)
            entries = self._saved.entries(found, pieces, spool)
        for entry in entries.values():
            entry["kind"] = "outside"
        return {f"{CARRIED_OUTPUTS}{path}": entry for path, entry in entries.items()}

    def _warn_of_size(self, path: str) -> None:
        if not self._has_warned_of_size:
            self._has_warned_of_size = True
            self._warn(
                f"{path} is on this machine's own disk, and a checkpoint takes along only "
                f"{MOST_CARRIED >> 20} MB of such files, so a resume on another machine will not "
                "have it. Write it in the job's folder, or on a shared disk."
            )

    def committed(self, checkpoint: Checkpoint) -> None:
        """Delete the segments that neither this checkpoint nor the one before it needs."""
        oldest, self._committed = self._committed, _mark_in(checkpoint)
        for segment in segments.all_in(self._layout):
            if segments.mark_of(segment) < oldest and not self.is_rehearsed:
                shutil.rmtree(segment, ignore_errors=True)

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        """Take the list of outputs from this rank's part of the checkpoint that was restored."""
        self.created = []
        self._files = dict(checkpoint.details[OUTSIDE]["files"]) if checkpoint else {}

    def roll_back(self, checkpoint: Checkpoint | None, pieces: Pieces) -> None:
        """Undo what earlier attempts wrote after this checkpoint, or with None, all of it."""
        mark = _mark_in(checkpoint)
        written = [path for outside in _of_each_rank(checkpoint) for path in outside["files"]]
        spared: list[str] = []
        goes_on = CallMarker(self._layout.attempt(self._attempt - 1)).goes_on_inside(checkpoint)

        def spare(change: Change) -> bool:
            if is_spared := not goes_on and self._is_a_librarys_checkpoint(change):
                spared.append(change.moved_to or change.path)
            return is_spared

        with untraced():
            later = [s for s in segments.all_in(self._layout) if segments.mark_of(s) >= mark]
            left = self._undo(
                (s for s in later if segments.mark_of(s)[0] < self._attempt), spare, written
            )
            reads.forget_after(self._layout, mark)
            if checkpoint:
                self._compare_with(checkpoint, pieces, {*left, *spared})
        if spared:
            self._warn(
                f"A call that was cut off starts again, and finds the checkpoints that it had written, "
                f"such as {spared[0]}. Whether it goes on from them, and gives the same result, is up "
                "to its library."
            )

    def keep_all(self) -> None:
        """Take the outputs as they are for the state that this attempt starts from."""
        shutil.rmtree(self._layout.undo, ignore_errors=True)
        reads.forget_after(self._layout, (0, 0))

    def undo_all(self) -> None:
        """Leave nothing of what the job has written."""
        self.mark()
        with untraced():
            self._undo(segments.all_in(self._layout), lambda change: False)

    def undo_set_up(self) -> None:
        """Undo this attempt's changes, which only repeat earlier ones. What it has created stays.

        Each rank calls `mark` first.
        """
        made: set[str] = set()
        now = self._attempt, self.count
        with untraced():
            own = [
                s for s in segments.all_in(self._layout) if (now[0], 0) <= segments.mark_of(s) < now
            ]
            for segment in sorted(own, key=segments.mark_of, reverse=True):
                for change in reversed(segments.read(segment)):
                    (made.add if change.before == ABSENT else made.discard)(change.path)
            self._undo(own, lambda change: change.path in made and not change.moved_to)

    def _undo(
        self,
        folders: Iterable[Path],
        spare: Callable[[Change], bool],
        written: list[str] | None = None,
    ) -> dict[str, str]:
        rollback = Rollback(self._layout, spare, written)
        rollback.run(folders)
        self._name_some(
            f"{path} is not put back as it was at the checkpoint: {reason}. What the job wrote there "
            "after the checkpoint stays, and may appear twice, so the result may differ."
            for path, reason in rollback.left.items()
        )
        return rollback.left

    def _name_some(self, warnings: Iterable[str]) -> None:
        texts = list(warnings)
        for text in texts[:_MOST_NAMED]:
            self._warn(text)
        if len(texts) > _MOST_NAMED:
            self._warn(f"The same goes for {len(texts) - _MOST_NAMED} more files.")

    def _is_a_librarys_checkpoint(self, change: Change) -> bool:
        """Whether a long call with no steps has saved itself here. To undo that would lose its work."""
        path, attempt = change.moved_to or change.path, segments.mark_of(change.segment)[0]
        is_written_anew = change.moved_to or change.before.size <= 0 or change.copy.exists()
        if change.is_mapped or not is_written_anew or not LOOKS_LIKE_A_CHECKPOINT.fullmatch(path):
            return False
        if attempt not in self._last_steps:
            events = stream_events(self._layout.events(attempt))
            times = [at for at, event in events if isinstance(event, (Start, Running, Progress))]
            self._last_steps[attempt] = int(max(times, default=0) * _SECOND)
        now = state_of(path)
        is_late = max(change.time, now.time) > self._last_steps[attempt] + _LONG_CALL
        return is_late and (now.size < 0 or completeness.is_whole(Path(path)) is not False)

    def _compare_with(self, checkpoint: Checkpoint, pieces: Pieces, named: set[str]) -> None:
        """Bring back the outputs that the checkpoint carries, and name those that still differ."""
        warnings = []
        for outside in _of_each_rank(checkpoint):
            has_moved = outside["host"] != socket.gethostname()
            for path, (size, time, only_appended) in sorted(outside["files"].items()):
                now, entry = state_of(path), checkpoint.files.get(f"{CARRIED_OUTPUTS}{path}")
                if now == State(size, time) or path in named:
                    continue
                named.add(path)
                if entry and (now == ABSENT or (has_moved and now.size >= 0)):
                    warnings += _bring_back(path, entry, pieces)
                elif now == ABSENT:
                    warnings.append(
                        f"{path}, which the job wrote, has gone. The result may differ."
                    )
                elif not (only_appended and now.size > size):
                    warnings.append(
                        f"Something else has changed {path} since the job wrote it. It is left as it "
                        "is, and the result may differ."
                    )
        self._name_some(warnings)


def _bring_back(path: str, entry: Entry, pieces: Pieces) -> list[str]:
    """Write a carried output. Returns what the user has to be told."""
    warnings = []
    try:
        if os.path.lexists(path):
            aside = free_name(f"{path}.before-resume")
            os.rename(path, aside)
            warnings.append(f"This machine had another {path}, which is now {aside}.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_back(Path(path), entry, pieces)
    except OSError as error:
        warnings.append(f"{path} could not be put back ({error.strerror}). The result may differ.")
    return warnings


def _of_each_rank(checkpoint: Checkpoint | None) -> list[OutsideDetails]:
    if checkpoint is None:
        return []
    ranks = [checkpoint.details, *(rank["details"] for rank in checkpoint.details.get("ranks", ()))]
    return [details[OUTSIDE] for details in ranks if OUTSIDE in details]


def _mark_in(checkpoint: Checkpoint | None) -> Mark:
    if checkpoint is None or OUTSIDE not in checkpoint.details:
        return 0, 0
    attempt, count = checkpoint.details[OUTSIDE]["mark"]
    return attempt, count
