"""The attempt of a cell: where its code is, what its checkpoints hold, and its results."""

from __future__ import annotations

import ast
import builtins
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from types import GeneratorType
from typing import Any, Protocol

from ...formats.bundle import ORIGIN
from ...formats.checkpoint_details import (
    DIGESTS,
    GRAPHS,
    HARDWARE,
    INSIDE,
    LANDMARK,
    ONLY_A_BASE,
    Details,
)
from ...formats.checkpoints import Checkpoint
from ...formats.events import Running
from ...formats.pieces import Pieces
from ..adapters import trackers
from ..background import saving as background
from ..checkpointing.attempt import Attempt, CheckpointContent
from ..checkpointing.rank_coordinator import Moment
from ..devices.repeated_writes import Writers
from ..flow import frames, set_up_calls
from ..flow.frames import Frame, Loop
from ..flow.helper_calls import HelperCalls
from ..flow.scalars import final_numbers
from ..rewrite import compiler, edits, names, syntax
from ..rewrite.reach import Reach
from ..rewrite.sources import SOURCES, where
from ..state import clocks, registry, results, rng, variables
from ..state.handles import Handles
from ..state.packing import Packer, Packing
from ..state.unpacking import Purpose, Unpacking
from ..system import hardware, machine
from ..system.tracer_requests import untraced
from ..workdir import scratch
from ..workdir.library_checkpoints import LibraryCheckpoints
from ..workdir.working_folder import Workdir
from . import current_call, display, loop_variables, snapshot
from .display_log import DisplayLog
from .landmarks import Landmark
from .prelude import Prelude
from .saving_checks import SavingChecks
from .set_uses import SetUses
from .steering import Steering
from .trainings import Trainings

_GLANCE = 0.1
_GLANCE_AT_QUICK_STEPS = 0.6  # Each glance takes the interpreter's lock from the job for a moment.
_LONG_LOOP = 10.0  # Seconds. The end of such a loop is always worth a checkpoint.


class Refitting(Protocol):
    """A resume that runs the job's set-up again. See `resume.refit`."""

    change: str  # What is different about the hardware, if anything.

    def stop_if_set_up(self, stack: Sequence[Frame], before_a_library: bool) -> None: ...


class Rehearsing(Protocol):
    """`--rehearse`, which chooses the steps that are saved. See `job_process.rehearsal`."""

    def wants_a_checkpoint(self, is_a_base: bool) -> bool: ...

    def conclude(self) -> None: ...


class CellAttempt(Attempt):
    """An attempt that runs a rewritten cell or script.

    Its frames call it as their `flow.frames.Tracker`. It decides where a checkpoint is worth
    taking, packs the variables and frames for one, and saves the results at the end.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.namespace = namespace
        self.stack: list[Frame] = []
        self.waiting: list[Frame] = []
        self.reach = Reach([])
        self.total = self._total
        self.handles = Handles(namespace)
        self.packing = Packing(
            namespace, self.secrets, handles=self.handles, work=str(self.workdir.root)
        )
        self._state_packer = snapshot.StatePacker(self.packing)
        self.set_up_calls = set_up_calls.SetUpCalls(self.packing, self.warn)
        self.saving_checks = SavingChecks(
            self.packing, self._place_of, self.warn, self.request_checkpoint
        )
        self.prelude = Prelude(
            self.bundle,
            self.manifest,
            self.workdir,
            self.unpacking(Purpose.START),
            self.settings.swept,
        )
        gather = self.coordinator.gather if self.coordinator else None
        self.prelude.rebuild.writers = Writers(self.rank == 0, gather)
        self.prelude.shell.on_kill = self._leave_if_on_notice
        self._assigned: set[str] = set()
        self.clocks = clocks.JobClocks(self._whole_trees, self.warn)
        self.set_uses = SetUses(self.trees, self.warn)
        # The starts that are to be moved on arrival, and those of them that this attempt has read.
        self.starts: tuple[list[clocks.Start], list[clocks.Start]] = [], []
        self.process: snapshot.ProcessState
        # A restored checkpoint with its name and its process's state, until the code gets there.
        self.arriving: tuple[str, Checkpoint, snapshot.SavedProcess] | None = None
        self.longest_loop = -1
        self._saved_at: tuple[Any, ...] = ()
        self.trainings = Trainings(self)
        self.edited = False  # With `--from`, until another job's checkpoint has been restored.
        self.rehearsal: Rehearsing | None = None
        self.landmark: Landmark | None = None
        self.notes_loops = True  # Until the landmark is settled.
        self.looks_at_steps = False
        self.has_trained = False  # Whether an optimizer has stepped.
        self.setting_up: Refitting | None = None  # While the job's code runs only to set things up.
        self.refit: Refitting | None = None  # From then until the job has gone on.
        # Quick fingerprints of the variables that start on a device, or were rebuilt.
        self.at_the_start: dict[str, str] = {}
        self.library_checkpoints = LibraryCheckpoints(self.context, self.writer.commit_amended)
        self.can_stop = False  # Whether checkpoints can be taken inside long calls.
        self.is_in_a_saved_call = False  # Whether one has been, inside the call under way.
        self.has_resumed_in_a_call = False
        self.helpers = HelperCalls(self)
        self.is_saving = False
        self.end_tracing: Callable[[], None] = lambda: None
        self.after_training: Callable[[], None] = lambda: None
        self.after_arriving: Callable[[Checkpoint], None] = lambda checkpoint: None
        self.displays = DisplayLog(self.layout.displays(self.number), self.secrets)
        self._steering = Steering(self)
        frames.tracker = self

    def _leave_if_on_notice(self) -> None:
        if self.notice:
            self.leave()

    def unpacking(self, purpose: Purpose) -> Unpacking:
        """The options for reading packs into this cell's namespace."""
        return Unpacking(
            self.namespace,
            purpose,
            self.secrets,
            self.handles,
            self.warn,
            work=str(self.workdir.root),
        )

    def trees(self) -> list[ast.AST]:
        """The syntax trees of all of the user's code that the job has."""
        return [*self.prelude.trees, *(source.node() for source in SOURCES)]

    def _place_of(self, name: str) -> str | None:
        """The line of the cell, or else of the kernel's, that makes a variable."""
        binding = next((n for n in self.prelude.cell if name in names.bindings([n])), None)
        if binding is None:
            return self.manifest.places.get(name)
        stores = (n for n in names.in_scope([binding]) if getattr(n, "id", None) == name)
        return where(self.prelude.cell_source.label, getattr(next(stores, binding), "lineno", 0))

    def _whole_trees(self) -> list[ast.AST]:
        """`trees`, without the definitions that stand inside others."""
        return [
            *self.prelude.trees,
            *(s.node() for s in SOURCES if "." not in s.path and s.label not in SOURCES.modules),
        ]

    def compile(self, known: Any = ((), False)) -> Any:
        """Rewrite and compile the cell, and make its frame. `known` is a checkpoint's `Reach.known`."""
        trees = self.trees()
        self.reach = Reach(trees, known)
        self._assigned = variables.assigned_attributes(trees) | set(self.manifest.assigned)
        plan, code = compiler.compile_cell(self.prelude.cell, self.prelude.cell_source, self.reach)
        self.stack = [Frame(plan, self.namespace, {})]
        setattr(builtins, syntax.FRAME, self.stack[0])
        return code

    def put_files_back(self, checkpoint: Checkpoint, pieces: Pieces) -> None:
        """Return the job's files, in its folder and elsewhere, to a checkpoint's state."""
        trackers.close_writers()
        appended = [self.number, 0] if self.edited else checkpoint.details["appended"]
        self.opened.take_back(appended, self.warn)
        self.files.put_back(checkpoint, pieces, trackers.IN_USE.fullmatch, is_own=not self.edited)

    def own_modules(self) -> list[str]:
        """The names of the user's loaded modules. A cell's are all copied, but a script's are not."""
        imported = self.manifest.imports if self.manifest.script else ()
        return variables.modules_under(str(self.workdir.root), imported)

    def variables(self, warn: Callable[[str], object] = lambda text: None) -> dict[str, Any]:
        """The variables to save, with the state in modules. `warn` hears of unreadable ones."""
        found = variables.globals_of(self.namespace)
        local = self.own_modules()
        found.update(variables.module_state(self.namespace, self._assigned, local, warn))
        return {
            name: value for name, value in found.items() if name not in self.manifest.of_the_machine
        }

    def starts_in(
        self,
        objects: list[Any],
        saved: clocks.SavedClocks | None,
        restored: Collection[str] = (),
    ) -> list[clocks.Start]:
        """The readings that time is measured against: in the variables, the frames and `objects`.

        `restored` names the variables that have come from the same pack as those.
        """
        generators = (value.gi_frame for value in objects if type(value) is GeneratorType)
        suspended = [frame.f_locals.get(syntax.FRAME) for frame in generators if frame]
        scopes = [
            (frame.outline.source.path.split("."), frame.cells)
            for frame in (*self.stack, *self.waiting, *filter(None, suspended))
        ]
        found = self.clocks.starts_in([self.namespace, *objects], scopes, saved)
        in_modules = self.clocks.starts_in(variables.holders_of(restored), (), saved)
        attributes = {re.split("[.:]", name)[-1] for name in restored if ":" in name}
        return found + [start for start in in_modules if start.name in attributes]

    def arrive(self) -> None:
        """Called when a resume has skipped to the saved position: restores the process's state."""
        assert self.arriving
        name, checkpoint, process = self.arriving
        self.arriving = None
        self._count_displays_from(checkpoint)
        self.process.resume(process)
        if "clocks" in process:
            self.clocks.go_on_from(process["clocks"], *self.starts)
            self.starts = [], []
        background.restart()
        self.after_arriving(checkpoint)
        if not self.trainings.awaited:
            self.go_on_from(name, checkpoint)
        elif self.edited or self.refit:  # The base is another job's, or is for other hardware.
            self.trainings.base = None
            self.save("the start", self._snapshot_as_a_base, block=True)
            self.alarm = sys.maxsize

    def go_on_from(self, name: str, checkpoint: Checkpoint) -> None:
        """End a resume: count on from the checkpoint, and start taking new ones."""
        refit, self.refit = self.refit, None
        self.count_on_from(name, checkpoint, is_refitted=bool(refit and refit.change))
        # The next attempt is not to depend on the old hardware's state, or on another job's.
        if self.edited or (refit and refit.change):
            self.saved_step = -1
            if INSIDE not in checkpoint.details:
                self.trainings.base = None
        if self.edited:
            self.logged = self.steered = 0
        self.edited = False
        self._saved_at = self._position() if self.saved_step >= 0 else ()
        self.catch_notice()
        self.run()

    def count_on_from(self, name: str, checkpoint: Checkpoint, is_refitted: bool = False) -> None:
        super().count_on_from(name, checkpoint, is_refitted)
        self._count_displays_from(checkpoint)

    def _count_displays_from(self, checkpoint: Checkpoint) -> None:
        if saved := checkpoint.details.get("displayed"):
            self.displays.go_on_from(saved, is_another_jobs=self.edited)

    def _running(self) -> Running:
        self.displays.is_on = not (self.rank or self.manifest.command)
        return super()._running()._replace(displayed=self.displays.events)

    def _now_and_then(self) -> None:
        self.displays.write_if_due()
        self._steering.look()

    def _write(self, content: CheckpointContent, began: float, block: bool) -> None:
        if (shown := self.displays.for_a_checkpoint())["next key"]:
            content[1]["displayed"] = shown
        super()._write(content, began, block)

    def log(self, metrics: dict[str, Any]) -> None:
        """Record metrics, unless the code is only repeating what an earlier attempt did."""
        if not (self.trainings.awaited or self.setting_up):
            super().log(metrics)

    def run(self) -> None:
        is_first = not self.is_running
        super().run()
        if is_first and not self.rank:
            threading.Thread(
                target=self._keep_library_checkpoints, name="preempt", daemon=True
            ).start()

    def _keep_library_checkpoints(self) -> None:
        step = self.step
        with untraced():
            while self.is_running:
                is_tracked = self.trainings.is_inside_one_that_resumes or self.is_in_a_saved_call
                # A script with no checkpoint keeps all of its files anyway.
                is_needless = self.manifest.command and not self._has_a_checkpoint()
                call = None if is_tracked or is_needless else current_call.under_way()
                self.library_checkpoints.look((self.step, call) if call else None)
                is_quick, step = self.step > step + 1, self.step
                time.sleep(_GLANCE_AT_QUICK_STEPS if is_quick else _GLANCE)

    def _has_a_checkpoint(self) -> bool:
        return self.saved_step >= 0 or self.writer.last is not None

    def optimizer_stepped(self) -> None:
        if not (self.has_trained or self.trainings.current):
            self.has_trained = self.looks_at_steps = True

    def loop_opened(self) -> None:
        """Called when a loop begins. The first step of an outermost one may be the landmark."""
        if "torch" in sys.modules and len(self._loops()) == 1:
            self.looks_at_steps = True

    def look_at_step(self, before_a_library: bool = False) -> None:
        """After a step of the set-up: move the landmark here, or in a refit, stop if this is it."""
        if self.setting_up:
            self.setting_up.stop_if_set_up(self.stack, before_a_library)
            self.looks_at_steps = True
            return
        self.looks_at_steps = False
        if self.notes_loops and "torch" in sys.modules:
            self.landmark = Landmark.here(self.variables(), self.stack, self.packing)
            if self.has_trained:
                self.settle_landmark()

    def settle_landmark(self) -> None:
        """Fix the landmark where it is, because the job has begun to train."""
        if self.landmark and self.notes_loops:
            self.landmark.details["trains"] = True
        self.notes_loops = False

    def _loops(self) -> list[Loop]:
        return [
            v for frame in list(self.stack) for v in list(frame.slots.values()) if type(v) is Loop
        ]

    @property
    def in_tracked_loop(self) -> bool:
        return bool(self._loops())

    def _position(self) -> tuple[Any, ...]:
        return self.step, *(frame.at for frame in self.stack)

    def checkpoint(
        self,
        place: str,
        take: Callable[[], CheckpointContent],
        moment: Moment,
        is_needed: bool = True,
    ) -> None:
        """Save what `take` packs, unless a resume is under way or `preempt.loop` is in charge."""
        if (
            self.explicit_loops
            or self.awaits_explicit_loop
            or self.trainings.awaited
            or self.setting_up
            or self._steering.is_running_a_cell
        ):
            return
        rehearsal = self.rehearsal
        if rehearsal is None or rehearsal.wants_a_checkpoint(moment is Moment.BEFORE_A_LIBRARY):
            self.is_saving = True
            try:
                self.end_tracing()
                self._save_and_serve(place, take, moment, is_needed)
            finally:
                self.is_saving = False

    def _save_and_serve(
        self, place: str, take: Callable[[], CheckpointContent], moment: Moment, is_needed: bool
    ) -> None:
        """Take a checkpoint. If that works, run any cell that `preempt exec` has sent."""

        def has_saved(block: bool, is_needed: bool) -> bool:
            before = self.saves
            self.save(place, take, block, moment, is_needed)
            return self.saves > before

        if not has_saved(self.rehearsal is not None, is_needed):
            if self.obstacle:
                self._steering.refuse(f"the job cannot take a checkpoint: {self.obstacle}")
        elif moment is not Moment.BEFORE_A_LIBRARY:
            self._steering.serve(self.stack, lambda: has_saved(True, False) and self.writer.saved)

    def save_a_stop(self, place: str, take: Callable[[], CheckpointContent]) -> None:
        """Take a checkpoint inside a long call. The first one between steps is still to come."""
        saved_step, position = self.saved_step, self._saved_at
        self._postponements.forget(place)  # Its caller spaces out the tries.
        self.checkpoint(place, take, Moment.STEP, is_needed=False)
        self.saved_step, self._saved_at = saved_step, position
        if saved_step < 0:
            self.alarm = min(self.alarm, self.step + 1)

    def sample(self, frame: Frame, key: str) -> None:
        """Give the verifier the variables that the open loops use, after a step of this one."""
        is_elsewhere = self.explicit_loops or self.trainings.awaited or self.setting_up
        if not is_elsewhere and os.getpid() == self.pid and frame is self.stack[-1]:
            self.verifier.sample(loop_variables.in_use(self.stack, key))

    def boundary(self, moment: Moment = Moment.STEP, is_needed: bool = True) -> None:
        """Take a checkpoint of the variables and frames, at the resume point where the code stands."""
        top = self.stack[-1]
        if moment is not Moment.STEP or not self.helpers.is_in_one():
            self.checkpoint(top.outline.points[top.at].place, self.take_snapshot, moment, is_needed)

    def take_steps_back(self, latest: int, earlier: int) -> None:
        """Uncount the steps of a helper: those of the call that has just ended, and earlier ones."""
        self.verifier.renumber()
        if earlier and self._loops()[-1].begun > 1:
            earlier -= 1  # The iteration that it ran in was a step.
        step = self.step_counter[0] = self.step = max(0, self.step - latest - earlier)
        for loop in self._loops():
            loop.last_step = min(loop.last_step, step)
            loop.first_step = min(loop.first_step, step)
        if self.saved_step > step:
            self.saved_step = step
            self.request_checkpoint()
        self.scalars.due = min(self.scalars.due, step + 1) if not self.setting_up else sys.maxsize

    def before_library(self) -> None:
        """Called before a call that may train. Saves a base for the checkpoints inside it."""
        self.look_at_step(before_a_library=True)
        if self.trainings.wants_a_base:
            is_first = self.saved_step < 0
            self.boundary(Moment.BEFORE_A_LIBRARY)
            if is_first and not self.trainings.awaited:
                self.alarm = min(self.alarm, self.step + 1)

    def after_library(self, first_step: int, began: float) -> None:
        """Called after such a call. Takes a checkpoint if it was a main part of the job."""
        if self._is_main(self.step - first_step, began) and not self._loops():
            self.longest_loop = max(self.step - first_step, self.longest_loop)
            self.boundary(is_needed=not self.trainings.was_sharded)

    def _is_main(self, steps: int, began: float) -> bool:
        return steps > 0 and (steps > self.longest_loop or time.time() - began > _LONG_LOOP)

    def exhausted(self, loop: Loop) -> None:
        """Called when a loop has run out. Takes a checkpoint if it was a main loop.

        From there, `--from` can add epochs, or mend the code that follows.
        """
        steps = self.step - loop.first_step
        main = self._is_main(steps, loop.opened) and self._loops()[0] is loop
        if not main or self._saved_at == self._position():
            return
        node = self.stack[-1].outline.points[self.stack[-1].at].node
        # A resume evaluates a `while`'s test again.
        if isinstance(node, ast.For) or edits.is_pure(node.test):
            self.longest_loop = max(steps, self.longest_loop)
            self.boundary()

    def _snapshot_as_a_base(self) -> CheckpointContent:
        packs, details = self.take_snapshot()
        details[ONLY_A_BASE] = True
        return packs, details

    def take_snapshot(self, stop: snapshot.Stop | None = None) -> CheckpointContent:
        """Pack the variables, the frames and the state of the process."""
        found = self.variables(self.warn)
        process = self.process.capture()
        packer, saved = self._state_packer.take(found, self.stack, stop)
        state, noted = packer.parts(), packer.found
        for warning in noted["warning"]:
            self.warn(warning)
        self.saving_checks.look_over(noted, saved, self.notice)
        self.set_uses.warn_of(noted.get("set by address", []), found, self.stack)
        details: Details = {
            "frames": snapshot.outlines(self.stack),
            "reach": self.reach.known,
            "variables": sorted(found),
            "longest loop": self.longest_loop,
            "trainings": self.trainings.note_checkpoint(),
            "helpers": sorted(self.helpers.names),
        }
        packs = {"state": state, "process": Packer(self.packing).add(process).parts()}
        if calls := self.set_up_calls.calls:
            packs[set_up_calls.PACK] = Packer(self.packing).add(calls).parts()
        if digests := self.verifier.digests(lambda: saved, packer):
            details[DIGESTS] = digests
        if "torch" in sys.modules:
            details[HARDWARE] = hardware.describe(self.ranks)
        if GRAPHS in noted:
            details[GRAPHS] = max(noted[GRAPHS])
        if self.landmark:
            details[LANDMARK] = self.landmark.details.copy()
            packs[LANDMARK] = self.landmark.pack
        self._saved_at = self._position()
        return packs, details

    def _total(self) -> int | None:
        """Estimate the job's last step, from the lengths of the open loops."""
        training = self.trainings.current
        end = None
        if training and training.tracked and training.total:
            end = training.first_step + training.total
        is_in_a_training = bool(training and training.tracked)
        for depth, loop in enumerate(reversed(self._loops())):
            is_innermost = not (depth or is_in_a_training)
            if loop.length is None:
                end = None
            elif loop.begun > 1:
                each = (loop.last_step - loop.first_step) / (loop.begun - 1)
                end = round(loop.first_step + each * loop.length)
            elif end is not None:  # No iteration has ended, so go by the one that is under way.
                end = loop.first_step + (end - loop.last_step) * loop.length
            elif is_innermost and self.step == loop.last_step:
                end = loop.first_step + loop.length
        return None if end is None else max(self.step, end)

    def finish(self) -> None:
        """Save the results. The job has succeeded once this returns."""
        self.is_saving = True
        self.end_tracing()
        if self.trainings.awaited:
            self.warn("The job has ended without coming to the training that it was to resume.")
        if self.rehearsal:
            self.rehearsal.conclude()
        self.verifier.conclude()
        self.writer.wait()
        trackers.flush()
        self.opened.flush()
        self.outputs.mark()  # It warns of results that will stay behind.
        found = self.variables()
        self.saving_checks.conclude(found)
        if self.coordinator:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # No checkpoint can be taken any more.
            self.coordinator.gather("end")
        if not self.manifest.command:
            for collect in registry.COLLECTORS:
                collect(found)
        self.stop_reporting()
        self.report_progress(total=self.step)
        if self.rank or self.manifest.command:  # The attempt monitor saves a command's files.
            return
        self.catch_notice()
        display.show_figures()
        self.displays.conclude()
        self._save_results(found)

    def _save_results(self, found: dict[str, Any]) -> None:
        os.chdir(self.workdir.cwd)
        if self.workdir.base != self.layout.root:
            lasting = Workdir.of(self.layout, self.manifest, self.settings, None)
            scratch.gather(self.layout, lasting, self.workdir)
        packs, details = results.pack(
            found, self.packing, self.manifest.fingerprints, self.at_the_start
        )
        if self.manifest.origin and self.manifest.origin["kind"] == "after":
            inherited = self.bundle.origin.manifest(ORIGIN).details.get("changed", [])
            details["changed"] += [
                n for n in inherited if n in found and n not in details["changed"]
            ]
        details["machine"] = machine.describe()
        details["numbers"] = final_numbers(found, details["changed"])
        packs["random"] = Packer(self.packing).add(rng.capture()).parts()
        if not self.writer.finish(
            Checkpoint(self.step, details=details), packs, lambda: self.notice
        ):
            self.leave()
