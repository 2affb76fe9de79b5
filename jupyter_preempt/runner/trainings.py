"""Checkpoints inside a library's own loop, such as `trainer.train()`.

Such a checkpoint has two layers. Its *base* is an ordinary one, mostly from just before the call. The
rest is what has changed since the library set its loop up. A resume goes on from the base, lets the
library set up again, and makes those changes in place before its first step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import attempt, hardware
from .devices import schedules
from .disk.checkpoints import INSIDE, ONLY_A_BASE, Checkpoint
from .disk.own_checkpoints import OWN
from .formats import PreemptError
from .hardware import HARDWARE
from .landmarks import LANDMARK
from .ranks.team import Moment
from .scalars import as_number
from .state import registry, variables
from .state.anchor import Anchor
from .state.memory import Blob, Part, data_of
from .state.packing import Packer, why_unsaveable
from .state.registry import UnsaveableError
from .state.unpacking import Purpose, Unpacker

if TYPE_CHECKING:
    from .session import Session

GUIDE = "model paths"  # A pack that tells `pull` which of the changes are the model's.
_BASE_FILES = "base files"
_OF_A_BASE = ("state", "process", LANDMARK)
_BASE_SHARE = 0.02  # Of the job's time, at most, goes to checkpoints taken only as a base.
_WORTH_A_WORD = 60.0
_SHARDED_BY = ("FullyShardedDataParallel", "DeepSpeedEngine")


class Training:
    """One run of a library's loop. Outside a job, and inside another such loop, it does nothing."""

    tracked = False
    place: Any = None  # On a resume, until the first `step`: what that was given at the checkpoint.
    carried: Any = None  # On a resume: what `before_saving` returned at the checkpoint.
    total: int | None = None
    first_step = 0
    _is_on_other_hardware = False  # On a resume, whose loop may then have another length.

    def anchor(self, *roots: Any, leave: Collection[str] = ()) -> None:
        """Name the loop's objects, the model first: after its set-up, and before its callbacks.

        Attributes that are named in `leave` are not saved, since the library makes them again.
        """

    def step(self, place: Any, before_saving: Callable[[], object] | None = None) -> None:
        """Call before each step. On a resume, the first call brings back the state."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record the numbers among these, for the charts and `Job.metrics()`."""

    def warn(self, text: str | None) -> None:
        """Tell the user, once."""


@contextlib.contextmanager
def training(library: str) -> Iterator[Training]:
    """For the adapter of a library whose loop is to resume. See docs/libraries.md."""
    session = attempt.of_this_process()
    trainings: Trainings | None = getattr(session, "trainings", None)
    if trainings is None or trainings.current or threading.current_thread().name != "MainThread":
        yield Training()
        return
    run = trainings.current = trainings.begin(library)
    try:
        yield run
        if isinstance(run, _Tracked):
            run.end()
    finally:
        trainings.current = None


class Trainings:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.current: Training | None = None
        self.begun = self.begun_at_base = 0
        self.awaited: tuple[str, Checkpoint] | None = None  # While a resume is on its way there.
        self.base: Checkpoint | None = None
        self.base_taken = time.monotonic()
        self._base_cost = 0.0
        self.was_sharded = False  # Whether the latest loop's model can be saved only inside it.

    def begin(self, library: str) -> Training:
        self.begun += 1
        session = self._session
        wanted = self.awaited[1].details[INSIDE] if self.awaited else None
        if session.by_hand or session.awaits_loop_by_hand or session.setting_up:
            return Training()
        session.settle_landmark()
        if wanted and wanted["number"] != self.begun:
            return Training()
        if wanted and wanted["library"] != library:
            raise PreemptError(
                f"The checkpoint is from inside {wanted['library']}, but this time the job has "
                f"come to {library}. What it runs depends on something that is not saved."
            )
        if (
            self.begun > self.begun_at_base + 1
            and time.monotonic() - self.base_taken > _WORTH_A_WORD
        ):
            session.warn(
                f"One statement runs {library} several times. After an eviction, the runs that "
                "had ended are repeated. Write the loop in the cell to keep them."
            )
        return _Tracked(session, self, library, wanted)

    @property
    def is_inside_one_that_resumes(self) -> bool:
        return isinstance(self.current, _Tracked) and self.current.is_anchored

    def settle(self) -> None:
        """Call while no write is in flight."""
        last = self._session.writer.last
        if last and INSIDE not in last.details and last is not self.base:
            self.base, self._base_cost = last, self._session.writer.stall

    def note_snapshot(self) -> int:
        """An ordinary checkpoint is being taken. Returns how many trainings lie behind it."""
        self.settle()
        self.base_taken, self.begun_at_base = time.monotonic(), self.begun
        return self.begun

    @property
    def wants_a_base(self) -> bool:
        session = self._session
        age = time.monotonic() - self.base_taken
        always = session.team or session.settings.every_steps or session.step >= session.alarm
        return bool(always) or age * _BASE_SHARE >= self._base_cost

    def take_up(self, name: str, checkpoint: Checkpoint) -> Checkpoint | None:
        """What to restore first: the checkpoint itself, or its base if it has one."""
        self.base = checkpoint
        if INSIDE in checkpoint.details:
            self.awaited, self.base = (name, checkpoint), base_of(checkpoint)
        self.begun = self.begun_at_base = self.base.details.get("trainings", 0) if self.base else 0
        return self.base


def base_of(checkpoint: Checkpoint) -> Checkpoint | None:
    base = checkpoint.details[INSIDE]["base"]
    if base is None:
        return None
    packs = {name: checkpoint.packs[name] for name in _OF_A_BASE if name in checkpoint.packs}
    # What was appended to outside files since the base stays: it is not going to be written again.
    details = {key: value for key, value in checkpoint.details.items() if key != INSIDE}
    return Checkpoint(base["step"], packs=packs, files=base["files"], details=details)


class _Tracked(Training):
    tracked = True

    def __init__(self, session: Session, trainings: Trainings, library: str, wanted: Any) -> None:
        self._session = session
        self._trainings = trainings
        self._library = library
        self._anchor: Anchor | None = None
        self._spared: set[str] = set()
        self._stepping = False
        self.model: Any = None
        self.first_step = wanted["first step"] if wanted else session.step
        self.place = wanted["place"] if wanted else None
        if trainings.awaited:
            self._pieces = (session.bundle.origin if session.edited else session.checkpoints).pieces
            pack = trainings.awaited[1].packs["carried"]
            self._is_on_other_hardware = bool(session.refit and session.refit.change)
            self.carried = Unpacker(session.unpacking(Purpose.RESUME), self._pieces, pack).load()
        else:
            session.catch_notice()

    def anchor(self, *roots: Any, leave: Collection[str] = ()) -> None:
        session = self._session
        modules = [vars(sys.modules[n]) for n in variables.modules_under(str(session.workdir.root))]
        spaces = {id(space) for space in (session.home, *modules)}
        named = {
            "notebook": session.home,
            "loop": roots,
            "modules": {space["__name__"]: space for space in modules},
        }
        self.model = roots[0]
        try:
            self._anchor = Anchor(named, lambda f: id(f.__globals__) in spaces, leave)
        except Exception as error:  # Any object may be among the variables.
            if self._trainings.awaited:
                raise
            self.warn(
                f"No checkpoint can be taken inside {self._library} ({error!r}), so after an "
                "eviction that call starts again."
            )
            return
        objects = self._anchor.objects()
        self._trainings.was_sharded = any(type(o).__name__ in _SHARDED_BY for o in objects)
        self._schedulers = schedules.among(objects)
        self._lengths = [schedules.lengths_of(one, session.home) for one in self._schedulers]
        guide = Packer(session.packing).add(self._anchor.paths_within(self.model)).parts()
        self._guide = [Blob(bytes(data_of(part))) for part in guide]
        self._packing = dataclasses.replace(
            session.packing,
            anchored=self._anchor.paths,
            handles=None,
            blobs={},
            places=self._anchor.places,
        )

    def step(self, place: Any, before_saving: Callable[[], object] | None = None) -> None:
        session = self._session
        if self._anchor is None or session.pid != os.getpid():
            return
        if self._trainings.awaited:
            self._restore(*self._trainings.awaited)
        elif self._stepping:
            session.gauge[0] = session.step = session.step + 1
            if session.step >= session.alarm:
                snapshot = functools.partial(self._snapshot, place, before_saving)
                session.checkpoint(self._library, snapshot, Moment.INSIDE)
        self._stepping = True

    @property
    def is_anchored(self) -> bool:
        return self._anchor is not None

    def end(self) -> None:
        session = self._session
        if self._trainings.awaited:
            raise PreemptError(
                f"{self._library} has ended before the step of the checkpoint. What it runs depends "
                "on something that is not saved, such as a file outside the job's folder."
            )
        session.gauge[0] = session.step = session.step + self._stepping

    def log(self, metrics: Mapping[str, Any]) -> None:
        numbers = {k: v if type(v) is int else as_number(v) for k, v in metrics.items()}
        if values := {str(name): value for name, value in numbers.items() if value is not None}:
            self._session.log(values)

    def warn(self, text: str | None) -> None:
        if text:
            self._session.warn(text)

    def _snapshot(self, place: Any, before_saving: Any) -> attempt.Snapshot:
        session = self._session
        carried = Packer(session.packing).add(before_saving and before_saving()).parts()
        self._trainings.settle()
        base = self._trainings.base
        process = Packer(session.packing).add(session.process.capture()).parts()
        packs: dict[str, Any] = {
            "changes": self._pack(),
            "process now": process,
            "carried": carried,
            GUIDE: self._guide,
        }
        inside = {
            "library": self._library,
            "number": self._trainings.begun,
            "place": place,
            "first step": self.first_step,
            "model": self._holder(),
            "total": self.total,
            "schedules": self._lengths,
            "is sharded": self._trainings.was_sharded,
            "base": base and {"step": base.step, "files": base.files},
        }
        if base:
            packs.update({name: base.packs[name] for name in _OF_A_BASE if name in base.packs})
            packs[_BASE_FILES] = [sorted(Checkpoint(0, files=base.files).digests())]
        details = {**(base.details if base else {}), INSIDE: inside}
        details.pop(ONLY_A_BASE, None)
        details.pop(OWN, None)
        if HARDWARE in details:  # The library has taken its devices since, and the set-up is over.
            details[HARDWARE] = hardware.describe(session.ranks)
        if session.landmark and LANDMARK in details:
            details[LANDMARK] = {**details[LANDMARK], "trains": True}
        return packs, details

    def _holder(self) -> list[str] | None:
        """Where the base has the model: in a variable, or in an attribute of one."""
        session = self._session
        if self._trainings.begun != self._trainings.begun_at_base + 1:
            return None
        found = variables.globals_of(session.home)
        for frame in session.stack[1:]:
            found = {**variables.values_in(frame.cells), **found}
        places = [[name] for name, value in found.items() if value is self.model]
        places += [
            [name, "model"]
            for name, value in found.items()
            if type(value).__name__.endswith("Trainer") and vars(value).get("model") is self.model
        ]
        return places[0] if places else None

    def _pack(self) -> list[Part]:
        assert self._anchor

        def cannot_be_saved(value: Any, name: str) -> bool:
            if name not in self._spared and (reason := why_unsaveable(value, self._packing)):
                self._spared.add(name)
                self.warn(
                    f"`{name}` {reason}, so a resume inside {self._library} does not bring it back. "
                    "If the training depends on its state, the result will differ."
                )
            return name in self._spared

        try:
            changes = self._anchor.changes(lambda value, name: name in self._spared)
            packer = Packer(self._packing).add(changes)
        except UnsaveableError:
            packer = Packer(self._packing).add(self._anchor.changes(cannot_be_saved))
        for veto in registry.VETOES:
            veto(packer)
        for warning in packer.found.get("warning", ()):
            self.warn(warning)
        self._packing.blobs = {k: v for k, v in self._packing.blobs.items() if k in packer.flat}
        return packer.parts()

    def _restore(self, name: str, checkpoint: Checkpoint) -> None:
        session, anchor = self._session, self._anchor
        assert anchor
        pieces = self._pieces
        refit = session.refit if session.refit and session.refit.change else None
        unpacking = session.unpacking(Purpose.RESUME)
        unpacking.anchored, unpacking.places = anchor.resolve, anchor.places
        session.put_files_back(checkpoint, pieces)
        session.opened.move_to_ends()
        process = Unpacker(unpacking, pieces, checkpoint.packs["process now"]).load()
        if refit:
            process = session.process.as_set_up(process, session.rank < refit.ranks_before)
        session.process.prepare(process)
        if refit:
            from .devices.library import apply_on_other_hardware

            inside = checkpoint.details[INSIDE]
            if refit.has_other_ranks and (inside["is sharded"] or self._trainings.was_sharded):
                raise refit.refusal()
            apply_on_other_hardware(anchor, refit, unpacking, pieces, checkpoint.packs["changes"])
            ratios = [self.total / inside["total"]] if self.total and inside["total"] else []
            for scheduler, then, now in zip(self._schedulers, inside["schedules"], self._lengths):
                schedules.stretch(scheduler, then, now, ratios)
        elif lost := anchor.apply(Unpacker(unpacking, pieces, checkpoint.packs["changes"]).load()):
            self.warn(
                f"{self._library} has not made `{lost[0]}` this time, so its saved state is left out, "
                "and the result may differ."
            )
        unpacking.finish()
        session.process.resume(process)
        self.place = self._trainings.awaited = None
        session.go_on_from(name, checkpoint)
