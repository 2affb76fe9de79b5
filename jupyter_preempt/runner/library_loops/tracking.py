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
from typing import TYPE_CHECKING, Any, cast

from ...formats.checkpoint_details import (
    DIGESTS,
    HARDWARE,
    INSIDE,
    LANDMARK,
    LIBRARY_FILES,
    ONLY_A_BASE,
    OUTSIDE,
    RUN_FOLDERS,
    Details,
    LibraryLoopDetails,
)
from ...formats.checkpoints import GUIDE, Checkpoint
from ...formats.errors import PreemptError
from ..adapters import fsdp_states
from ..background import activities
from ..background import saving as background
from ..background.saving import Background
from ..cell.cell_attempt import CellAttempt
from ..cell.trainings import PACKS_OF_A_BASE, Training, Trainings
from ..checkpointing import attempt, job_files
from ..checkpointing.rank_coordinator import Moment
from ..devices import gradient_scale, schedules
from ..flow.scalars import as_number
from ..state import files_in_place, registry, unsaved_files, variables, written_files
from ..state.inplace_restore import Anchor
from ..state.memory import Blob, Part, data_of
from ..state.packing import Packer, why_unsaveable
from ..state.registry import UnsaveableError
from ..state.unpacking import Purpose, Unpacker
from ..system import hardware
from ..verification import glimpses

if TYPE_CHECKING:
    from ..resume.refit import Refit

_BASE_FILES = "base files"
_WORTH_A_WORD = 60.0
_SHARDED_BY = ("FullyShardedDataParallel", "DeepSpeedEngine")


@contextlib.contextmanager
def training(library: str) -> Iterator[Training]:
    """Wrap one run of a library's training loop, for an adapter. See docs/libraries.md."""
    cell = attempt.of_this_process()
    is_main_thread = threading.current_thread().name == "MainThread"
    if not isinstance(cell, CellAttempt) or cell.trainings.current or not is_main_thread:
        yield Training()
        return
    trainings = cell.trainings
    cell.end_tracing()
    run = trainings.current = _begin(cell, library)
    try:
        yield run
        if isinstance(run, _Tracked):
            run.end()
    finally:
        trainings.current = None
        trainings.is_inside_one_that_resumes = False
    cell.after_training()


def _begin(cell: CellAttempt, library: str) -> Training:
    trainings = cell.trainings
    trainings.begun += 1
    wanted = trainings.awaited[1].details[INSIDE] if trainings.awaited else None
    if cell.explicit_loops or cell.awaits_explicit_loop or cell.setting_up:
        return Training()
    cell.settle_landmark()
    if wanted and wanted["number"] != trainings.begun:
        return Training()
    if wanted and wanted["library"] != library:
        raise PreemptError(
            f"The checkpoint is from inside {wanted['library']}, but this time the job has "
            f"come to {library}. What it runs depends on something that is not saved."
        )
    if (
        trainings.begun > trainings.begun_at_base + 1
        and time.monotonic() - trainings.base_taken > _WORTH_A_WORD
    ):
        cell.warn(
            f"One statement runs {library} several times. After an eviction, the runs that "
            "had ended are repeated. Write the loop in the cell to keep them."
        )
    return _Tracked(cell, trainings, library, wanted)


def _load_changes(unpacker: Unpacker) -> Any:
    changes = unpacker.load()
    with contextlib.suppress(EOFError):  # Older checkpoints end here.
        unpacker.load()  # The threads and tasks.
    return changes


class _Tracked(Training):
    """A `Training` inside a job, which takes checkpoints and restores one."""

    tracked = True

    def __init__(
        self,
        cell: CellAttempt,
        trainings: Trainings,
        library: str,
        wanted: LibraryLoopDetails | None,
    ) -> None:
        self._cell = cell
        self._trainings = trainings
        self._library = library
        self._anchor: Anchor | None = None
        self._spared: set[str] = set()
        self._stepping = False
        self._set_up: Details = {}  # What the set-up had created by the first step.
        self._is_resumed = bool(trainings.awaited)
        self._reopened: set[str] = set()  # The files that were open at the first step.
        self.model: Any = None
        self.first_step = wanted["first step"] if wanted else cell.step
        self.place = wanted["place"] if wanted else None
        if trainings.awaited:
            self._pieces = (cell.bundle.origin if cell.edited else cell.checkpoints).pieces
            pack = trainings.awaited[1].packs["carried"]
            self._is_on_other_hardware = bool(cell.refit and cell.refit.change)
            self.carried = Unpacker(cell.unpacking(Purpose.RESUME), self._pieces, pack).load()
        else:
            cell.catch_notice()

    def anchor(self, *roots: Any, leave: Collection[str] = ()) -> None:
        cell = self._cell
        modules = [vars(sys.modules[n]) for n in cell.own_modules()]
        spaces = {id(space) for space in (cell.namespace, *modules)}
        named = {
            "notebook": cell.namespace,
            "loop": roots,
            "modules": {space["__name__"]: space for space in modules},
        }
        self.model = roots[0]
        fsdp_states.reshard_all()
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
        self._trainings.is_inside_one_that_resumes = True
        objects = self._anchor.objects()
        self._files = files_in_place.FilesInPlace(
            (self._anchor.paths.get(id(value)), value) for value in objects
        )
        self._kept_in_place = background.kept_in_place(objects)
        self._trainings.was_sharded = any(type(o).__name__ in _SHARDED_BY for o in objects)
        self._scalers = gradient_scale.scalers_in(objects)
        self._schedules = schedules.find_schedules(objects, cell.namespace)
        guide = Packer(cell.packing).add(self._anchor.paths_within(self.model)).parts()
        self._guide = [Blob(bytes(data_of(part))) for part in guide]
        self._packing = dataclasses.replace(
            cell.packing,
            anchored=self._anchor.paths,
            handles=None,
            blobs={},
            places=self._anchor.places,
            home_of=self._anchor.homes.of,
        )
        self._starts = cell.starts_in(objects, None) if self._trainings.awaited else []

    def step(self, place: Any, before_saving: Callable[[], object] | None = None) -> None:
        cell = self._cell
        if self._anchor is None or cell.pid != os.getpid():
            return
        if not self._stepping:
            self._reopened = {file.path for file in written_files.by_this_process()}
        if self._trainings.awaited:
            self._restore(*self._trainings.awaited)
        elif self._stepping:
            cell.step_counter[0] = cell.step = cell.step + 1
            if cell.step >= cell.verifier.due:
                cell.verifier.sample([] if self._trainings.was_sharded else self._watched())
            if cell.step >= cell.alarm:
                snapshot = functools.partial(self._snapshot, place, before_saving)
                cell.checkpoint(self._library, snapshot, Moment.INSIDE)
        else:
            self._set_up = cell.files.note_set_up()
            self._anchor.look_at_data()  # A resume cannot undo what the callbacks have done so far.
        self._stepping = True

    def _watched(self) -> list[tuple[str, Any]]:
        """What a resume is checked by. Only torch's models are up to date between two steps."""
        return [("the model", self.model)] if glimpses.is_a_model(type(self.model)) else []

    def _weights(self) -> dict[str, Any]:
        """The tensors of the model and the optimizers, which a resume has to restore in place."""
        assert self._anchor
        if self._library == "Keras" and not self._watched():
            return {"the model": [weight.value for weight in self.model.weights]}
        if self._trainings.was_sharded or not self._watched():
            return {}
        optimizer = sys.modules["torch"].optim.Optimizer
        states = [
            vars(o).get("state") for o in self._anchor.objects() if issubclass(type(o), optimizer)
        ]
        module = sys.modules["torch"].nn.Module
        return {
            "the model": [*module.parameters(self.model), *module.buffers(self.model)],
            "the optimizer": [list(state.values()) for state in states if state is not None],
        }

    def end(self) -> None:
        cell = self._cell
        if self._trainings.awaited:
            raise PreemptError(
                f"{self._library} has ended before the step of the checkpoint. What it runs depends "
                "on something that is not saved, such as a file outside the job's folder."
            )
        if self._stepping:
            cell.step += 1
        cell.step_counter[0] = cell.step

    def log(self, metrics: Mapping[str, Any]) -> None:
        numbers = {k: v if type(v) is int else as_number(v) for k, v in metrics.items()}
        if values := {str(name): value for name, value in numbers.items() if value is not None}:
            self._cell.log(values)

    def warn(self, text: str | None) -> None:
        if text:
            self._cell.warn(text)

    def _snapshot(self, place: Any, before_saving: Any) -> attempt.CheckpointContent:
        cell = self._cell
        fsdp_states.reshard_all()
        carried = Packer(cell.packing).add(before_saving() if before_saving else None).parts()
        self._trainings.update_base()
        base = self._trainings.base
        process = Packer(cell.packing).add(cell.process.capture()).parts()
        packs: dict[str, Any] = {
            **self._pack(),
            "process now": process,
            "carried": carried,
            GUIDE: self._guide,
        }
        inside: LibraryLoopDetails = {
            "library": self._library,
            "number": self._trainings.begun,
            "place": place,
            "first step": self.first_step,
            "model": self._holder(),
            "total": self.total,
            "schedules": [schedule.lengths for schedule in self._schedules],
            "scales": gradient_scale.scales_of(self._scalers),
            "is sharded": self._trainings.was_sharded,
            "base": {"step": base.step, "files": base.files} if base else None,
        }
        if base:
            packs.update({name: base.packs[name] for name in PACKS_OF_A_BASE if name in base.packs})
            packs[_BASE_FILES] = [sorted(Checkpoint(0, files=base.files).digests())]
        details: Details = base.details.copy() if base else {}
        details[INSIDE] = inside
        details.update(self._set_up)
        if base and not self._is_resumed:  # A resume does not make again what the base has.
            had = {
                *base.files,
                *(base.details[OUTSIDE]["files"] if OUTSIDE in base.details else ()),
            }
            details[RUN_FOLDERS] = {n: v for n, v in details[RUN_FOLDERS].items() if n not in had}
        details.pop(ONLY_A_BASE, None)
        details.pop(LIBRARY_FILES, None)
        details.pop(DIGESTS, None)
        if digests := cell.verifier.digests(self._weights, Packer(cell.packing)):
            details[DIGESTS] = digests
        if HARDWARE in details:  # The library has taken its devices since, and the set-up is over.
            details[HARDWARE] = hardware.describe(cell.ranks)
        if cell.landmark and LANDMARK in details:
            details[LANDMARK] = {**details[LANDMARK], "trains": True}
        return packs, details

    def _holder(self) -> list[str] | None:
        """Where the base has the model: in a variable, or in an attribute of one."""
        cell = self._cell
        if self._trainings.begun != self._trainings.begun_at_base + 1:
            return None
        found = variables.globals_of(cell.namespace)
        for frame in cell.stack[1:]:
            found = {**variables.values_in(frame.cells), **found}
        places = [[name] for name, value in found.items() if value is self.model]
        places += [
            [name, "model"]
            for name, value in found.items()
            if type(value).__name__.endswith("Trainer") and vars(value).get("model") is self.model
        ]
        return places[0] if places else None

    def _pack(self) -> dict[str, list[Part]]:
        """Pack the changes since `anchor`. Values that cannot be saved are left out, with a warning."""
        assert self._anchor

        def cannot_be_saved(value: Any, name: str) -> bool:
            if name not in self._spared and (reason := why_unsaveable(value, self._packing)):
                self._spared.add(name)
                self.warn(
                    f"`{name}` {reason}, so a resume inside {self._library} does not bring it back. "
                    "If the training depends on its state, the result will differ."
                )
            return name in self._spared

        self._packing.anchored = self._files.among(self._anchor.paths)
        files = self._files.pack(Packer(self._packing))
        try:
            changes = self._anchor.changes(lambda value, name: name in self._spared)
            packer = Packer(self._packing).add(changes).add(Background(self._kept_in_place))
        except UnsaveableError:
            packer = Packer(self._packing).add(self._anchor.changes(cannot_be_saved))
            packer.add(Background(self._kept_in_place, is_careful=True))
        for veto in registry.VETOES:
            veto(packer)
        self._files.refuse_unknown_writers(functools.partial(self._is_saved, packer))
        unsaved_files.check(packer, files, reopened=self._reopened)
        fallbacks = registry.fallback_warnings(packer.found.get("type", ()))
        for warning in (*packer.found.get("warning", ()), *fallbacks):
            self.warn(warning)
        self._cell.saving_checks.look_over(packer.found, {}, self._cell.notice)
        self._packing.blobs = {k: v for k, v in self._packing.blobs.items() if k in packer.flat}
        return {"changes": packer.parts(), files_in_place.PACK: files.parts()}

    def _is_saved(self, changes: Packer, writer: Any) -> bool:
        """Whether a writer is in the changes, or is anchored and has all its state in sight."""
        assert self._anchor
        if id(writer) not in self._anchor.paths:
            return id(writer) in changes.objects()
        is_compiled = hasattr(type(writer), "__reduce_cython__")
        unanchored = dataclasses.replace(self._packing, anchored={})
        return not (is_compiled or why_unsaveable(writer, unanchored))

    def _apply(self, changes: Unpacker) -> list[Any]:
        """Make the saved changes in place. Returns all the objects that have come with them."""
        assert self._anchor
        saved = _load_changes(changes)
        if lost := self._anchor.apply(saved):
            self.warn(
                f"{self._library} has not made `{lost[0]}` this time, so its saved state is left out, "
                "and the result may differ."
            )
        if not self._anchor.has_the_data_of(saved):
            self.warn(
                f"The set-up of {self._library} has made other data this time, so the result will "
                "differ. Seed what makes the data, or make it before the call."
            )
        return changes.objects()

    def _rescale_gradients(self, before: list[float]) -> None:
        """The library's own scaler has not run a step yet. One in a variable may never do so."""
        assert self._anchor
        named = set(map(id, self._cell.namespace.values()))
        own = [scaler for scaler in self._scalers if id(scaler) not in named]
        after = gradient_scale.scales_of(self._scalers, about_to_be_used=own)
        gradient_scale.rescale(self._anchor.objects(), before, after, self.warn)

    def _restore(self, name: str, checkpoint: Checkpoint) -> None:
        cell, anchor = self._cell, self._anchor
        assert anchor
        pieces = self._pieces
        refit = cast("Refit", cell.refit) if cell.refit and cell.refit.change else None
        unpacking = cell.unpacking(Purpose.RESUME)
        unpacking.anchored, unpacking.places = anchor.resolve, anchor.places
        self._files.resolve_in(unpacking)
        activities.settle()
        fsdp_states.reshard_all()
        with self._files.letting_go():
            cell.put_files_back(checkpoint, pieces)
        self._set_up = job_files.set_up_in(checkpoint)
        cell.opened.move_to_ends()
        process = Unpacker(unpacking, pieces, checkpoint.packs["process now"]).load()
        if refit:
            process = cell.process.as_set_up(process, refit.own_draws())
        else:
            unpacking.home_at = anchor.home_at
        cell.process.prepare(process)
        loaded: list[Any] = []
        if files := checkpoint.packs.get(files_in_place.PACK):
            self._files.restore(Unpacker(unpacking, pieces, files))
        if refit:
            from ..resume.refit_library import apply_on_other_hardware

            inside = checkpoint.details[INSIDE]
            if refit.has_other_ranks and (inside["is sharded"] or self._trainings.was_sharded):
                raise refit.refusal()
            apply_on_other_hardware(anchor, refit, unpacking, pieces, checkpoint.packs["changes"])
            self._rescale_gradients(inside["scales"])
            ratios = [self.total / inside["total"]] if self.total and inside["total"] else []
            for schedule, old_lengths in zip(self._schedules, inside["schedules"]):
                schedules.stretch(schedule.scheduler, old_lengths, schedule.lengths, ratios)
        else:
            loaded = self._apply(Unpacker(unpacking, pieces, checkpoint.packs["changes"]))
        activities.release()
        unpacking.finish()
        if not (cell.edited or refit):
            cell.verifier.check_restored(checkpoint, self._weights, cell.packing)
        objects = [*anchor.objects(), *loaded]
        disordered = [*unpacking.disordered, *anchor.disordered()]
        cell.set_uses.warn_of(disordered, cell.namespace, cell.stack, objects)
        cell.process.resume(process)
        if "clocks" in process:
            starts = cell.starts_in(objects, process["clocks"])
            cell.clocks.go_on_from(process["clocks"], starts, self._starts)
        background.restart()
        self.place = self._trainings.awaited = None
        cell.go_on_from(name, checkpoint)
