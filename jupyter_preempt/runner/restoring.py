"""Puts a checkpoint's variables and frames in place, so that the cell's code goes on from there."""

from __future__ import annotations

import ast
import gc
import os
import re
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from . import carry, hardware, machine
from .code import edits, scopes
from .code.sources import SOURCES, Source
from .disk.checkpoints import Checkpoint
from .disk.pieces import Pieces
from .flow import frames
from .flow.frames import Frame
from .hardware import HARDWARE
from .landmarks import Landmark
from .session import Session
from .state import variables
from .state.definitions import is_code
from .state.fingerprint import fingerprint
from .state.handles import Handles
from .state.registry import GRAPHS
from .state.unpacking import Purpose, Unpacker

if TYPE_CHECKING:
    from .refit import Refit

_ASKS_FOR_A_GPU = re.compile(r"cuda|(?i:accelerator)|Trainer")
_OTHER_BATCHES = (
    " A step may now have more or fewer samples. Epochs and schedulers go on at the same share of "
    "their length, and counters of your own keep their values."
)


def restore(
    session: Session,
    name: str,
    whole: Checkpoint,
    checkpoint: Checkpoint,
    pieces: Pieces,
    on_devices: list[str],
) -> CodeType:
    """Returns the code to run. `checkpoint` is what this rank restores of the `whole` one.

    `on_devices` are the variables that hold memory on a device now.
    """
    details, edited = checkpoint.details, session.edited
    unpacking = session.unpacking(Purpose.EDIT if edited else Purpose.RESUME)
    process = Unpacker(unpacking, pieces, checkpoint.packs["process"]).load()
    session.landmark = Landmark.of(checkpoint, pieces)
    if refit := _refit_for(session, whole, checkpoint, pieces, process["env"]):
        refit.set_up(session.compile(details["reach"]))
        unpacking = refit.loading(unpacking)
        if refit.change:
            process = session.process.as_set_up(process, session.rank < refit.ranks_before)
    else:
        _let_go_of(
            session, set(on_devices).intersection(details["variables"]) if edited else on_devices
        )
        if not edited:
            unpacking.places = session.packing.places
    session.refit = refit
    session.looks_at_steps = session.has_trained = False
    if session.landmark and session.landmark.details["trains"]:
        session.settle_landmark()
    code = session.compile(details["reach"])
    cell = session.stack[0]
    session.put_files_back(checkpoint, pieces)
    session.process.prepare(process)
    late = []
    if edited and not refit:
        site = edits.fit(details["frames"][0], cell.outline)
        late = carry.define_early(cell.outline, site, session.home)
    newest = {_identity(source): source for source in SOURCES}
    unpacker = Unpacker(unpacking, pieces, checkpoint.packs["state"])
    saved, saved_frames, _figures = unpacker.load()
    Handles.relink(unpacker.load())
    if refit:
        refit.merge(saved, saved_frames, unpacker.objects())
    changed = _merge(session, saved) if edited else set()
    if not edited:
        for variable in set(session.variables()) - set(saved):
            session.home.pop(variable, None)
    for variable, value in saved.items():
        variables.bind(session.home, variable, value)
    for node in late:
        exec(scopes.compile_top_level([node], cell.outline.source), session.home)
    stack = _stack_of(session, saved_frames, details["frames"], newest)
    session.waiting = stack[1:]
    unpacking.finish()
    if edited:
        carry.Carry(session.home, changed, session.warn).apply(stack, details["frames"])
    session.step, session.arriving = checkpoint.step, (name, checkpoint, process)
    session.longest_loop = details["longest loop"]
    return code


def _refit_for(
    session: Session, whole: Checkpoint, own: Checkpoint, pieces: Pieces, env: dict[str, Any]
) -> Refit | None:
    """None if the saved state can be loaded as it is. `env` has the job's own variables."""
    if HARDWARE not in own.details:
        return None
    undo = hardware.set_environment(env)  # torch reads it when it is imported.
    change = hardware.change_since(own.details[HARDWARE], session.ranks, _wants_a_gpu(session))
    hardware.set_environment(undo)
    has_graphs = GRAPHS in own.details
    if session.team:  # A set-up has collective calls in it, so all ranks run it or none does.
        changes, graphs = zip(*session.team.gather("refit", (change, has_graphs)))
        change, has_graphs = max(changes), any(graphs)
    if not (change or has_graphs):
        return None
    from .refit import Refit

    if change:
        more = _OTHER_BATCHES if "processes" in change else ""
        session.warn(
            f"Since the checkpoint, {change}. The job goes on, but its result will not have the "
            f"bits of a run on one kind of hardware.{more}"
        )
    return Refit(session, whole, own, pieces, change)


def _wants_a_gpu(session: Session) -> bool:
    if session.settings.gpus or any(map(machine.is_about_devices, session.manifest.probes)):
        return True
    nodes = (node for tree in session.trees() for node in ast.walk(tree))
    words = (getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes)
    return any(map(_ASKS_FOR_A_GPU.search, words))


def _let_go_of(session: Session, replaced: Any) -> None:
    """So that the device never has both a variable's old value and the restored one."""
    for name in replaced:
        if ":" not in name and not is_code(session.home[name]):
            del session.home[name]
    if replaced:
        gc.collect()


def _stack_of(
    session: Session,
    saved_frames: list[Any],
    outlines: list[dict[str, Any]],
    newest: dict[tuple[str, str], Source],
) -> list[Frame]:
    stack, edited = [], session.edited
    for depth, (source, at, cells, slots) in enumerate(saved_frames):
        frame = session.stack[0]
        if depth:
            source = Source(*source)
            source = (edited and newest.get(_identity(source))) or SOURCES.adopt(source)
            namespace = vars(slots["module"]) if slots.get("module") else session.home
            frame = frames.frame_for(source, slots["free"], namespace, cells, ticks=True)
        frame.slots = slots
        frame.seek(edits.fit(outlines[depth], frame.outline).key if edited else at)
        stack.append(frame)
    return stack


def _merge(session: Session, saved: dict[str, Any]) -> set[str]:
    """`--from`: new definitions and settings win over saved ones. Returns the settings' names."""
    assert session.manifest.origin
    before, changed = session.manifest.origin["fingerprints"], set()
    old_work = session.manifest.origin["work"]
    for name, value in list(saved.items()):
        new = session.home.get(name)
        if isinstance(new, (type, FunctionType)) and isinstance(value, (type, FunctionType)):
            del saved[name]
        elif name in session.manifest.plain and session.manifest.fingerprints[name] != before.get(
            name
        ):
            if fingerprint(value, session.packing) == before.get(name):  # The job left it alone.
                saved[name] = carry.update_in_place(value, new)
                changed.add(name)
        elif isinstance(value, (str, os.PathLike)) and f"{value}/".startswith(f"{old_work}/"):
            saved[name] = type(value)(str(value).replace(old_work, str(session.workdir.cwd), 1))  # type: ignore[call-arg]
    return changed


def _identity(source: Source) -> tuple[str, str]:
    """What stays the same about a function when it is edited."""
    return "" if source.label.startswith("<") else os.path.basename(source.label), source.path
