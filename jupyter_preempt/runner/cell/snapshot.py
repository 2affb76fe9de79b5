"""The content of a cell's checkpoint: variables, frames, and the state of the process."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ...formats.checkpoint_details import FrameDetails
from ..background.saving import Background
from ..flow import plain_frames
from ..flow.frames import Frame
from ..rewrite import edits
from ..rewrite.compiler import still_read
from ..rewrite.sources import SOURCES, Source
from ..state import (
    clocks,
    device_names,
    log_handlers,
    open_files,
    redirection,
    registry,
    rng,
    unsaved_files,
)
from ..state.definitions import global_reads
from ..state.handles import Handles
from ..state.library_globals import LibraryGlobals
from ..state.packing import Packer, Packing, why_unsaveable
from ..state.registry import EARLY, UnsaveableError
from ..state.variables import values_in
from ..state.written_files import is_of_concern
from ..system import hardware
from . import display, process_settings
from .imports import Imports, import_again


class SavedProcess(TypedDict, total=False):
    """The state of the process, as a checkpoint's pack holds it. The keys are stored."""

    env: dict[str, str | None]  # The environment variables that the job set, or removed (None).
    cwd: str  # Relative to where the cell began.
    path: list[str]  # What the job added to `sys.path`.
    modules: list[str]  # What it imported.
    unimportable: list[str]  # Those of them whose import may fail. Older checkpoints lack this.
    early: dict[str, Any]  # The state of each entry of `registry.EARLY`.
    settings: dict[str, Any]  # See `process_settings`.
    random: dict[str, Any]  # The states of the global random generators.
    clocks: clocks.SavedClocks  # Older checkpoints lack this.


class Stop(NamedTuple):
    """What a checkpoint inside a long call has beside the variables and the rewritten frames."""

    frame: plain_frames.PlainFrame  # The innermost rewritten frame, which leads to those under it.
    libraries: LibraryGlobals


class ProcessState:
    """Saves and restores what the job has changed about its process since the cell began."""

    def __init__(
        self,
        cwd: Path,
        called: set[str],
        warn: Callable[[str], object],
        job_clocks: clocks.JobClocks,
    ) -> None:
        self._clocks = job_clocks
        self._cwd = cwd
        self._called = called
        self._environment = dict(os.environ)
        self._warn = warn
        self._imports = Imports()
        self._path = list(sys.path)

    def capture(self) -> SavedProcess:
        """The changes so far, with the current settings and random states."""
        current, before = os.environ, self._environment
        names = sorted(
            {*current, *before} - {"WANDB_SERVICE"}
        )  # That names a socket of this process.
        modules, unimportable = self._imports.since_the_start()
        return {
            "env": {
                name: current.get(name) for name in names if current.get(name) != before.get(name)
            },
            "cwd": os.path.relpath(os.getcwd(), self._cwd),
            "path": [entry for entry in sys.path if entry not in self._path],
            "modules": modules,
            "unimportable": unimportable,
            "early": {name: get() for name, (get, _) in EARLY.items()},
            "settings": {
                **process_settings.capture(self._called, with_log_files=False),
                **process_settings.capture_backward_order(self._called),
            },
            "random": rng.capture(),
            "clocks": self._clocks.capture(),
        }

    def as_set_up(self, saved: SavedProcess, own_draws: Collection[str]) -> SavedProcess:
        """For a refit: `saved`, but with the settings that the set-up has chosen for this hardware.

        The generators that are named in `own_draws` keep the set-up's states too.
        """
        own = self.capture()
        device_names.former_own_gpu = saved["settings"]["torch"].get("gpu")
        torch = {key: own["settings"]["torch"][key] for key in ("gpu", "gpu seed", "autocast")}
        settings = {**saved["settings"], "torch": {**saved["settings"]["torch"], **torch}}
        settings.update(
            {key: value for key, value in own["settings"].items() if key.startswith("set_")}
        )
        random = {**saved["random"], **{name: own["random"][name] for name in own_draws}}
        env = {**saved["env"], **own["env"]}
        return {
            **saved,
            "env": env,
            "early": {},
            "settings": settings,
            "random": random,
            "unimportable": saved["modules"],  # Other hardware may come with other builds.
        }

    def prepare(self, saved: SavedProcess) -> None:
        """Restore the part that has to be in place before variables are loaded."""
        hardware.set_environment(saved["env"])
        os.chdir(self._cwd / saved["cwd"])
        sys.path[:0] = [entry for entry in saved["path"] if entry not in sys.path]
        import_again(saved["modules"], saved.get("unimportable"), self._warn)
        if "torch" in saved["settings"]:  # Or each rank's groups would start up the first GPU too.
            process_settings.choose_gpu(saved["settings"]["torch"])
        for name, state in saved.get("early", {}).items():
            EARLY[name][1](state)
        process_settings.restore({k: v for k, v in saved["settings"].items() if k == "jax"})

    @staticmethod
    def resume(saved: SavedProcess) -> None:
        """Restore the settings and random states, as the last thing before the job's code goes on."""
        process_settings.restore(saved["settings"])
        rng.restore(saved["random"])
        device_names.former_own_gpu = None


class StatePacker:
    """Packs a cell's variables and frames, leaving out unsaveable ones that are no longer needed."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._left_out: dict[tuple[str, ...], set[tuple[int, str]]] = {}

    def take(
        self, variables: dict[str, Any], stack: Sequence[Frame], stop: Stop | None
    ) -> tuple[Packer, dict[str, Any]]:
        """Pack the variables and frames. Also returns the variables and locals that the pack has."""
        if "asyncio" in sys.modules and _other_tasks():
            raise UnsaveableError(
                "other asyncio tasks are running", ready=lambda: not _other_tasks()
            )
        position = tuple(frame.at for frame in stack)
        try:
            packer = self._pack(variables, stack, stop, self._left_out.get(position, set()))
        except UnsaveableError:
            self._left_out[position] = self._spent(variables, stack)
            packer = self._pack(variables, stack, stop, self._left_out[position], is_careful=True)
        for veto in registry.VETOES:
            try:
                veto(packer)
            except UnsaveableError as error:
                raise UnsaveableError(f"a variable {error}", error.ready) from None
        unsaved_files.check(packer)
        if stop:
            self._refuse_doubts(stop, packer)
        packer.found["warning"] = packer.found.get("warning", []) + [
            f"A {registry.type_name(handle)} cannot be saved, so it is made again on resume. If "
            "the loop changes it in a way that matters, the result will differ: give it "
            "`__getstate__` and `__setstate__`, or make it inside the loop."
            for handle in packer.found.get("handle", ())
            if Handles.worth_a_warning(handle)
        ]
        packer.found["warning"] += [
            f"`{name.replace(':', '.')}` {why_unsaveable(variables[name], self._packing)}, so a resume "
            "makes it anew with its module. If the loop changes it, the result will differ."
            for _, name in sorted(self._left_out.get(position, ()))
            if ":" in name and name in variables and Handles.worth_a_warning(variables[name])
        ]
        packer.found["warning"] += registry.fallback_warnings(packer.found.get("type", ()))
        self._packing.blobs = {k: v for k, v in self._packing.blobs.items() if k in packer.flat}
        return packer, by_name(*packer.found["content"][0])

    def _packing_for(self, stop: Stop) -> Packing:
        # A library's calls of `backward` are out of sight.
        references = stop.libraries.references()
        return dataclasses.replace(self._packing, of_libraries=references, backpropagates=True)

    def _refuse_doubts(self, stop: Stop, packer: Packer) -> None:
        """A call that starts again is exact. One that goes on without a part of its state is not."""
        used = {name for code in packer.found["frame's code"] for name in code.co_names}
        if lacking := used.intersection(packer.found.get("made when needed", ())):
            raise UnsaveableError(f"it uses `{min(lacking)}`, which is not saved")
        if not _doubts_in(packer):
            return
        trial = dataclasses.replace(self._packing_for(stop), trial=True, blobs={})
        if doubts := _doubts_in(Packer(trial).add(stop.frame)):
            raise UnsaveableError(f"it holds a {doubts[0]}, which cannot be saved whole")

    def _own_streams(self) -> dict[str, Any]:
        streams = redirection.own_streams(self._packing.work)
        return {name: s for name, s in streams.items() if not why_unsaveable(s, self._packing)}

    def _pack(
        self,
        variables: dict[str, Any],
        stack: Sequence[Frame],
        stop: Stop | None,
        left_out: set[tuple[int, str]],
        is_careful: bool = False,
    ) -> Packer:
        frames = [
            (
                tuple(frame.outline.source),
                frame.at,
                {name: cell for name, cell in frame.cells.items() if (depth, name) not in left_out},
                frame.slots_at_a_stop() if stop and frame is stack[-1] else frame.slots,
            )
            for depth, frame in enumerate(stack)
        ]
        kept = {name: value for name, value in variables.items() if (0, name) not in left_out}
        figures = [] if (0, "<figures>") in left_out else display.open_figures()
        if plain_frames.stopped:
            plain_frames.stopped.is_careful = is_careful
        packer = Packer(self._packing_for(stop) if stop else self._packing)
        packer.note("content", (kept, frames))
        packer.add((kept, frames, figures))
        packer.add(Handles.links(packer)).add((log_handlers.Attached(), self._own_streams()))
        packer.add(Background(is_careful=is_careful))
        if stop:
            stop.libraries.add_to(packer.add(stop.frame))
        return packer

    def _spent(self, variables: dict[str, Any], stack: Sequence[Frame]) -> set[tuple[int, str]]:
        """The variables that cannot be saved but will not be read again. Raises for any other."""
        by_functions = {
            read.name
            for source in SOURCES
            if source.label not in SOURCES.modules
            for read in global_reads(source)
            if read.within
        }
        spent = set()
        for depth, frame in enumerate(stack):
            point = frame.outline.point(frame.at)
            live = still_read(frame.outline, point) | (by_functions if depth == 0 else set())
            own = {**variables, "<figures>": display.open_figures()} if depth == 0 else frame.cells
            for name, value in own.items():
                if reason := why_unsaveable(value, self._packing):
                    if name in live:
                        raise UnsaveableError(f"`{name}` {reason}")
                    spent.add((depth, name))
            for key, value in frame.slots.items():
                if reason := why_unsaveable(value, self._packing):
                    loop = frame.outline.points.get(key)
                    what = (
                        f"the iterator at {loop.place}"
                        if loop
                        else f"a `{key.split()[0]}` around it"
                    )
                    raise UnsaveableError(f"{what} {reason}")
        return spent


def _doubts_in(packer: Packer) -> list[str]:
    """The types of the objects that would come back from a pack without some of their state."""
    remade = filter(Handles.worth_a_warning, packer.found.get("handle", ()))
    partly_saved = (part.holder for part in packer.found.get("left out", ()))
    # No checkpoint has the content of a file in a cache.
    written = filter(open_files.writes, packer.found.get("open file", ()))
    in_caches = (file for file in written if not is_of_concern(open_files.path_of(file)))
    return [registry.type_name(value) for value in (*remade, *partly_saved, *in_caches)]


def by_name(variables: dict[str, Any], frames: Sequence[Any]) -> dict[str, Any]:
    """The variables in a pack of the state, with the locals of its frames."""
    found = dict(variables)
    for source, _, cells, _ in frames[1:]:
        function = Source(*source).name
        found.update({f"{n} in {function}()": value for n, value in values_in(cells).items()})
    return found


def _other_tasks() -> bool:
    try:
        return len(sys.modules["asyncio"].all_tasks()) > 1
    except RuntimeError:  # No event loop is running.
        return False


def outlines(stack: Sequence[Frame]) -> list[FrameDetails]:
    """Describe the code around each frame's position, for the checkpoint's details."""
    return [
        {
            **edits.outline(frame.outline, frame.outline.point(frame.at)),
            "library": frame.in_library,
        }
        for frame in stack
    ]
