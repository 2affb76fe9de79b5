"""Puts a checkpoint's variables and frames in place, so that the cell's code goes on from there."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import os
import re
import sys
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from ...formats.checkpoint_details import GRAPHS, HARDWARE, LANDMARK, STOP, Details, FrameDetails
from ...formats.checkpoints import Checkpoint
from ...formats.errors import PreemptError
from ...formats.pieces import Pieces
from ..background import activities
from ..cell import snapshot
from ..cell.cell_attempt import CellAttempt
from ..cell.landmarks import Landmark
from ..flow import frames, set_up_calls
from ..flow.frames import Frame
from ..rewrite import compiler, edits, statement_points
from ..rewrite.sources import SOURCES, Source
from ..state import clocks, open_files, registry, variables
from ..state.attributes import attributes_of
from ..state.definitions import is_code, same_text
from ..state.fingerprint import fingerprint
from ..state.groups import can_change
from ..state.handles import Handles
from ..state.unpacking import Purpose, Unpacker, Unpacking
from ..system import hardware, machine
from . import apply_edits, kernel_edits, stopped_calls

if TYPE_CHECKING:
    from .refit import Refit

_ASKS_FOR_A_GPU = re.compile(r"cuda|(?i:accelerator)|Trainer")
_OTHER_BATCHES = (
    " A step may now have more or fewer samples. Epochs and schedulers go on at the same share of "
    "their length, and this epoch may repeat or skip some samples. Your own counters keep their "
    "values, so a rank's running sum is lost with that rank, and a new rank has a copy of another's."
)


def restore(
    cell: CellAttempt,
    name: str,
    whole: Checkpoint,
    checkpoint: Checkpoint,
    pieces: Pieces,
    on_devices: list[str],
) -> CodeType:
    """Restore files, variables and frames. Returns the cell's code, which will skip to its place.

    `checkpoint` is this rank's part of the `whole` one. `on_devices` are the variables that hold
    memory on a device before the restore.
    """
    details, edited = checkpoint.details, cell.edited
    stopped_calls.refuse_another_python(details)
    unpacking = cell.unpacking(Purpose.EDIT if edited else Purpose.RESUME)
    process = Unpacker(unpacking, pieces, checkpoint.packs["process"]).load()
    cell.landmark = Landmark.of(checkpoint, pieces)
    if refit := _refit_for(cell, whole, checkpoint, pieces, process["env"]):
        refit.set_up(cell.compile(details["reach"]))
        unpacking = refit.loading(unpacking)
        if refit.change:
            process = cell.process.as_set_up(process, refit.own_draws())
    else:
        _make_room(cell, unpacking, on_devices, details["variables"])
    _note_the_set_up(cell, refit)
    code = cell.compile(details["reach"])
    top = cell.stack[0]
    activities.settle()
    with open_files.letting_go() as earlier_files:
        cell.put_files_back(checkpoint, pieces)
    cell.process.prepare(process)
    late = []
    if edited and not refit:
        point = edits.fit(details["frames"][0], top.outline)
        late = apply_edits.define_early(top.outline, point, cell.namespace)
    if set_up_calls.PACK in checkpoint.packs and not refit:
        cell.set_up_calls.repeat(
            Unpacker(unpacking, pieces, checkpoint.packs[set_up_calls.PACK]).load()
        )
    newest = {_identity(source): source for source in SOURCES}
    unpacker = Unpacker(unpacking, pieces, checkpoint.packs["state"])
    saved, saved_frames, _figures = unpacker.load()
    check = functools.partial(_check, cell, checkpoint, saved, saved_frames)
    if STOP not in details:
        check()
    Handles.relink(unpacker.load())
    with contextlib.suppress(EOFError):  # Older checkpoints have their log files in `process`.
        _, streams = unpacker.load()  # The first gives the loggers their handlers.
        vars(sys).update(streams)
        unpacker.load()  # The threads and tasks, which start when the code has arrived.
    activities.release()
    stack = _stack_of(cell, saved_frames, details["frames"], newest)
    if STOP in details:
        stopped_calls.load(unpacker, unpacking, stack[-1])
        check()
    loaded, times = unpacker.objects(), process.get("clocks")
    scopes = [(Source(*source).path.split("."), cells) for source, _, cells, _ in saved_frames]
    from_before = (
        cell.clocks.starts_in([{**saved, "__spec__": None}, *loaded], scopes, times)
        if refit
        else []
    )
    if refit:
        refit.merge(saved, saved_frames, loaded)
    with open_files.muted(earlier_files):
        changed = _bind_variables(cell, saved, saved_frames)
    for node in late:
        exec(compiler.compile_top_level([node], top.outline.source), cell.namespace)
    cell.waiting = stack[1:]
    if refit:
        gc.collect()  # What the set-up has made and the merge has dropped may fill the device.
    unpacking.finish()
    if edited:
        _apply_edits(cell, stack, details, changed, code)
    if times:
        starts = cell.starts_in(loaded, times, saved)
        cell.starts = clocks.as_saved(starts, from_before) if refit else (starts, [])
    cell.set_uses.warn_of(unpacking.disordered, saved, stack, loaded)
    cell.step = checkpoint.step
    cell.arriving = name, checkpoint, process
    cell.has_resumed_in_a_call = STOP in details and not edited
    cell.helpers.names = set() if edited else set(details.get("helpers", ()))
    cell.longest_loop = details["longest loop"]
    return top.slots.pop(frames.STOPPED_AT).prepared() if frames.STOPPED_AT in top.slots else code


def _note_the_set_up(cell: CellAttempt, refit: Refit | None) -> None:
    cell.refit = refit
    cell.looks_at_steps = cell.has_trained = False
    if cell.landmark and cell.landmark.details["trains"]:
        cell.settle_landmark()


def _check(
    cell: CellAttempt, checkpoint: Checkpoint, saved: dict[str, Any], saved_frames: list[Any]
) -> None:
    """Compare what has been loaded with what was saved, where the two are meant to be equal."""
    if not (cell.edited or cell.refit or cell.trainings.awaited):
        restored = functools.partial(snapshot.by_name, saved, saved_frames)
        cell.verifier.check_restored(checkpoint, restored, cell.packing)


def _apply_edits(
    cell: CellAttempt, stack: list[Frame], details: Details, changed: set[str], code: CodeType
) -> None:
    if STOP in details:
        stopped_calls.move_into_edited_code(stack[-1], code)
    apply_edits.EditApplier(cell.namespace, changed, cell.warn).apply(stack, details["frames"])


def _refit_for(
    cell: CellAttempt, whole: Checkpoint, own: Checkpoint, pieces: Pieces, env: dict[str, Any]
) -> Refit | None:
    """A refit if one is needed, else None. `env` has the environment variables that the job set."""
    if HARDWARE not in own.details:
        return None
    undo = hardware.set_environment(env)  # torch reads it when it is imported.
    change = hardware.change_since(own.details[HARDWARE], cell.ranks, _wants_a_gpu(cell))
    hardware.set_environment(undo)
    has_graphs = GRAPHS in own.details
    if cell.coordinator:  # A set-up has collective calls in it, so all ranks run it or none does.
        changes, graphs = zip(*cell.coordinator.gather("refit", (change, has_graphs)))
        change, has_graphs = max(changes), any(graphs)
    if not (change or has_graphs):
        return None
    landmark = own.details.get(LANDMARK)
    if STOP in own.details and not (landmark and landmark["trains"]):
        _go_on_without_a_refit(cell, own.details, change, has_graphs)
        return None
    from .refit import Refit

    if change:
        more = _OTHER_BATCHES if "processes" in change else ""
        cell.warn(
            f"Since the checkpoint, {change}. The job goes on, but its result will not have the "
            f"bits of a run on one kind of hardware.{more}"
        )
    return Refit(cell, whole, own, pieces, change)


def _go_on_without_a_refit(
    cell: CellAttempt, details: Details, change: str, has_graphs: bool
) -> None:
    """Nothing tells where the set-up inside a long call ends, so that cannot be run again."""
    used = details[HARDWARE]["used"]
    lacks_a_gpu = used and max(used) >= hardware.describe(cell.ranks)["gpus"]
    if has_graphs or lacks_a_gpu or cell.ranks > 1:
        raise PreemptError(
            f"The checkpoint was taken inside the call at {details['frames'][-1]['place']}, and "
            f"since then {change or 'its CUDA graphs have gone'}. {hardware.AS_BEFORE}"
        )
    cell.warn(f"Since the checkpoint, {change}. The job goes on with the devices that it had.")


def _wants_a_gpu(cell: CellAttempt) -> bool:
    if cell.settings.gpus or any(map(machine.is_about_devices, cell.manifest.probes)):
        return True
    nodes = (node for tree in cell.trees() for node in ast.walk(tree))
    words = (getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes)
    return any(map(_ASKS_FOR_A_GPU.search, words))


def _make_room(
    cell: CellAttempt, unpacking: Unpacking, on_devices: list[str], saved: list[str]
) -> None:
    """See that a device never holds both a variable's starting value and its restored one."""
    replaced = on_devices
    if cell.edited:
        origin = cell.manifest.origin or {}
        kept = {*origin.get("mended", ()), *origin.get("sent", ())}
        replaced = [name for name in on_devices if name in saved and name not in kept]
    else:
        unpacking.places = cell.packing.places
    for name in replaced:
        if ":" not in name and not is_code(cell.namespace[name]):
            del cell.namespace[name]
    if replaced:
        gc.collect()


def _bind_variables(cell: CellAttempt, saved: dict[str, Any], saved_frames: list[Any]) -> set[str]:
    """Put the saved variables into the namespace. Returns the settings that an edit has changed."""
    changed = set()
    if cell.edited:
        changed = _prefer_the_edit(cell, saved, saved_frames)
    else:
        for deleted in set(cell.variables()) - set(saved):
            cell.namespace.pop(deleted, None)
    for name, value in saved.items():
        variables.bind(cell.namespace, name, value)
    return changed


def _stack_of(
    cell: CellAttempt,
    saved_frames: list[Any],
    outlines: list[FrameDetails],
    newest: dict[tuple[str, str], Source],
) -> list[Frame]:
    """Make frames of the saved ones, each set to skip to its resume point."""
    stack = []
    edited = cell.edited
    for depth, (source, at, cells, slots) in enumerate(saved_frames):
        frame = cell.stack[0]
        if depth:
            source = Source(*source)
            if edited and _identity(source) in newest:
                source = newest[_identity(source)]
            else:
                source = SOURCES.adopt(source)
            namespace = vars(slots["module"]) if slots.get("module") else cell.namespace
            frame = frames.frame_for(source, slots["free"], namespace, cells, ticks=True)
        frame.slots = slots
        frame.at = edits.fit(outlines[depth], frame.outline).key if edited else at
        if not at.startswith(statement_points.KIND):
            frame.seek(frame.at)
        stack.append(frame)
    return stack


def _prefer_the_edit(cell: CellAttempt, saved: dict[str, Any], saved_frames: list[Any]) -> set[str]:
    """`--from`: new definitions, settings and data win over saved ones. Returns the values' names."""
    origin = cell.manifest.origin
    assert origin
    before, sent = origin["fingerprints"], origin.get("sent", [])
    changed = set()
    old_work = origin["work"]
    mended = [name for name in origin.get("mended", ()) if name in saved]
    left_alone = {n for n in mended if fingerprint(saved[n], cell.packing) == before.get(n)}
    for name, value in list(saved.items()):
        new = (
            cell.namespace.get(name) if ":" not in name else variables.of_modules([name]).get(name)
        )
        if (
            isinstance(new, (type, FunctionType)) and isinstance(value, (type, FunctionType))
        ) or _wraps_edited_code(value, new):
            del saved[name]
        elif name in (*mended, *sent):
            if name in sent or name in left_alone:
                saved[name] = _take_over(value, new, [saved, saved_frames])
                changed.add(name)
            else:
                cell.warn(
                    f"`{name}` is taken from the checkpoint, because the job has changed it. To use "
                    f"the kernel's, submit again with --send {name}."
                )
        elif isinstance(value, (str, os.PathLike)) and f"{value}/".startswith(f"{old_work}/"):
            saved[name] = type(value)(str(value).replace(old_work, str(cell.workdir.cwd), 1))  # type: ignore[call-arg]
    kernel_edits.apply(origin.get("edits", ()), saved, cell.warn)
    return changed


def _wraps_edited_code(old: Any, new: Any) -> bool:
    """Whether these are a decorator's objects, such as caches, around functions that differ."""
    inner = [attributes_of(value).get("__wrapped__") for value in (old, new)]
    sources = [SOURCES.of(f.__code__) for f in inner if type(f) is FunctionType]
    return len(sources) == 2 and all(sources) and not same_text(*filter(None, sources))


def _take_over(old: Any, new: Any, roots: list[Any]) -> Any:
    """Put a new value in the place of a saved one, for all that hold that. Returns what to bind."""
    if kernel_edits.copy_into(old, new):
        return old
    is_a_record = type(old) in (list, dict, set) or registry.from_notebook(type(old))
    if is_a_record and apply_edits.update_in_place(old, new) is old:
        return old
    if can_change(old):
        kernel_edits.replace_everywhere(roots, old, new)
    return new


def _identity(source: Source) -> tuple[str, str]:
    """What stays the same about a function when it is edited."""
    return "" if source.label.startswith("<") else os.path.basename(source.label), source.path
