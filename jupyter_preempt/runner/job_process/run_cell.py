"""Runs a cell: from its start, from its own checkpoint, or from another job's."""

from __future__ import annotations

import ast
import os
import sys
from types import CodeType
from typing import Any

from ...formats.attempt_report import earlier_attempts
from ...formats.bundle import ORIGIN
from ...formats.checkpoint_details import (
    EXPLICIT_LOOP,
    FROM_THE_START,
    HARDWARE,
    LIBRARY_FILES,
    ONLY_A_BASE,
    STOP,
    WATCHED,
)
from ...formats.checkpoints import Checkpoint, part_of
from ...formats.errors import PreemptError
from ...formats.run_variables import LONG_CALLS, RESTART
from ..background import saving as background
from ..cell import display, scripts, snapshot
from ..cell.cell_attempt import CellAttempt
from ..checkpointing import load_adapters, run_folders
from ..flow import iterators, module_generators
from ..long_calls import stops
from ..resume import stopped_calls
from ..resume.restoring import restore
from ..rewrite import names
from ..state import library_globals, results, rng, variables
from ..state.clocks import CLOCKS
from ..state.fingerprint import fingerprint
from ..state.memory import Places
from ..state.packing import device_memory_of
from ..state.unpacking import Purpose, Unpacker
from ..system import hardware, machine
from ..workdir import real_copies
from ..workdir.external_checkpoints import NEWEST

_LITTLE_TO_LOSE = 60.0  # Seconds that a script with no checkpoint has run.


def start(cell: CellAttempt, why_untraced: str) -> None:
    """Lay out the folder, run the prelude, restore a checkpoint if there is one, and run the cell."""
    name, whole = _lay_out(cell, why_untraced)
    cell.install()
    background.install()
    library_globals.install()
    load_adapters.install_registered(cell.manifest.adapters, cell.warn)
    if not cell.manifest.command:
        display.install(cell.workdir.cwd, cell.displays)
        if whole is None:
            cell.opened.take_back([0, 0], cell.warn)
    on_devices = _run_prelude(cell)
    code = _code_to_run(cell, name, whole, on_devices)
    stops.install(cell)
    cell.prelude.execute(code)
    cell.prelude.show_last_value()


def _run_prelude(cell: CellAttempt) -> list[str]:
    """Bring the process to the kernel's state. Returns the variables that hold device memory."""
    if seed := cell.manifest.random.get("seed"):
        scripts.seed(seed)
    iterators.rewritten = module_generators.rewritten
    cell.prelude.prepare()
    cell.prelude.run()
    cell.handles.adopt(cell.manifest.rebuilt)
    iterators.handles = cell.handles
    moved = _go_on_from_the_kernels_clocks(cell)
    on_devices = _note_the_start(cell, moved)
    is_elsewhere = any(map(machine.is_about_devices, cell.prelude.differing(cell.manifest.probes)))
    if changes := machine.changes(cell.manifest.machine, is_elsewhere or cell.settings.gpus > 0):
        cell.warn(f"Unlike in the kernel, {changes}. The result may differ in its last bits.")
    called = {
        names.callee_name(n)
        for tree in cell.trees()
        for n in ast.walk(tree)
        if isinstance(n, ast.Call)
    }
    cell.packing.backpropagates = bool(called & {"backward", "grad"})
    if "grad" in called and cell.manifest.graph_nodes and "torch" in sys.modules:
        from ..adapters.torch import backward_order

        backward_order.catch_up_with(cell.manifest.graph_nodes)
    called.update(cell.manifest.called)
    cell.process = snapshot.ProcessState(cell.workdir.cwd, called, cell.warn, cell.clocks)
    return on_devices


def _code_to_run(
    cell: CellAttempt, name: str, whole: Checkpoint | None, on_devices: list[str]
) -> CodeType:
    """Compile the cell, after restoring the job's checkpoint or, with `--from`, another job's."""
    origin = cell.manifest.origin or {}
    store = cell.checkpoints
    if whole is None and origin.get("kind") == "from":
        cell.edited = True
        store = cell.bundle.origin
        name, whole = ORIGIN, store.verified(ORIGIN)
    if whole:
        own = _own_part(cell, whole)
        if EXPLICIT_LOOP not in own.details and (base := cell.trainings.resume_from(name, own)):
            with stopped_calls.explaining_errors(base.details):
                return restore(cell, name, whole, base, store.pieces, on_devices)
    # The cell runs from its top. A library's loop or `preempt.loop` restores any checkpoint later.
    if origin.get("kind") == "after":
        _inherit(cell, origin)
    code = cell.compile()
    if not cell.trainings.awaited:
        cell.awaits_explicit_loop = whole is not None
        if cell.stack[0].outline.points:
            cell.catch_notice()
    if whole is None:
        cell.run()
    return code


def _go_on_from_the_kernels_clocks(cell: CellAttempt) -> set[str]:
    """Move the starts that the kernel has sent by the time since the submit. Returns their names."""
    if CLOCKS not in cell.manifest.packs:
        return set()
    pack = cell.manifest.packs[CLOCKS]
    saved, cell.clocks.known = Unpacker(
        cell.unpacking(Purpose.START), cell.bundle.pieces, pack
    ).load()
    sent = {
        name for name, value in cell.variables().items() if cell.prelude.is_as_sent(name, value)
    }
    own = {
        name: cell.namespace[name] for name in variables.globals_of(cell.namespace).keys() - sent
    }
    starts = cell.starts_in(cell.prelude.take_objects(), saved, sent)
    starts = [start for start in starts if own.get(start.name) is not start.value]
    cell.clocks.go_on_from(saved, starts)
    return {start.name for start in starts}


def _note_the_start(cell: CellAttempt, moved: set[str]) -> list[str]:
    """Note the starting values' device memory and fingerprints. Returns the variables on a device."""
    torch, found = sys.modules.get("torch"), cell.variables()
    has_devices = (torch and torch.cuda.is_initialized()) or "jax" in sys.modules
    memory = device_memory_of(found, cell.packing) if has_devices else {}
    cell.packing.places = Places.in_order(memory)
    rebuilt = cell.manifest.made_by if cell.prelude.rebuild.is_done else {}
    noted = (memory.keys() | rebuilt.keys() | moved) & cell.manifest.fingerprints.keys()
    if cell.manifest.made_by:  # What only a rebuild needs is no result of the job.
        results = {*cell.manifest.rebuilt, *cell.settings.swept, *names.bindings(cell.prelude.cell)}
        noted |= found.keys() - cell.manifest.fingerprints.keys() - results
    for name in noted & found.keys():
        cell.at_the_start[name] = fingerprint(found[name], cell.packing, quick=True)
    return list(memory)


def _own_part(cell: CellAttempt, whole: Checkpoint) -> Checkpoint:
    """This rank's part of a checkpoint. A rank that it did not have gets a copy of another's."""
    saved_ranks = hardware.ranks_of(whole)
    if saved_ranks != cell.ranks and HARDWARE not in whole.details:
        raise PreemptError(
            f"The checkpoint is of {saved_ranks} processes, and this attempt has {cell.ranks}. Resume "
            "with the --nodes, --gpus and --ranks that the job had."
        )
    return part_of(whole, cell.rank % saved_ranks)


def _lay_out(cell: CellAttempt, why_untraced: str) -> tuple[str, Checkpoint | None]:
    """Lay out the working folder, and agree among the ranks on the checkpoint to resume from."""
    found: tuple[str, Checkpoint | None] = "", None
    if not cell.rank:
        cell.library_checkpoints.take_those_left_behind()
        whole = cell.checkpoints.whole(cell.warn)
        # On a pod, the monitor saves a script's finished files until it has a checkpoint of its own.
        unwanted = {ONLY_A_BASE, WATCHED}
        if os.environ.get(LONG_CALLS) == RESTART:
            unwanted.add(STOP)
        found = next((pair for pair in whole if unwanted.isdisjoint(pair[1].details)), found)
    if not (cell.rank or cell.manifest.command):
        cell.workdir.lay_out(cell.bundle)
    if not cell.rank:
        found = _with_library_checkpoints(cell, *found)
        _ready_the_files(cell, found[1], why_untraced)
    name, checkpoint = cell.coordinator.gather("start", found)[0] if cell.coordinator else found
    cell.workdir.take_over()
    cell.files.begin()
    return name, checkpoint


def _ready_the_files(cell: CellAttempt, checkpoint: Checkpoint | None, why_untraced: str) -> None:
    """On rank 0: undo what earlier attempts wrote after the checkpoint, or with none, all."""
    is_a_script = bool(cell.manifest.command)
    if is_a_script:
        cell.workdir.take_over()
    seconds = earlier_attempts(cell.layout, cell.number)[0] if is_a_script else 0
    if checkpoint is None and seconds > _LITTLE_TO_LOSE:
        cell.outputs.keep_all()  # It may have saved its own work under any name.
    else:
        cell.outputs.roll_back(checkpoint, cell.checkpoints.pieces)
        if is_a_script and checkpoint is None and cell.number > 1:
            cell.workdir.restore({}, cell.checkpoints.pieces)
    if checkpoint:
        run_folders.clear_away(checkpoint, cell.workdir, cell.layout, cell.number)
    if why_untraced:
        real_copies.do_without_a_tracer(cell.workdir, why_untraced, cell.warn)


def _with_library_checkpoints(
    cell: CellAttempt, name: str, checkpoint: Checkpoint | None
) -> tuple[str, Checkpoint | None]:
    """Tell the job of checkpoint files that a library had saved. Returns what to resume from.

    If the job has no checkpoint but those files, they are put back here, and the cell starts again.
    """
    if not (checkpoint and checkpoint.details.get(LIBRARY_FILES)):
        return name, checkpoint
    newest = os.path.relpath(
        cell.workdir.root / checkpoint.details[LIBRARY_FILES][-1], cell.workdir.cwd
    )
    os.environ[NEWEST] = newest
    cell.warn(
        "A call that was cut off starts again, with the checkpoints that it had written put back "
        f"(the newest is in ${NEWEST}). Whether it goes on from them, and gives the same result, is "
        "up to its library."
    )
    if FROM_THE_START not in checkpoint.details:
        return name, checkpoint
    cell.workdir.restore(checkpoint.files, cell.checkpoints.pieces, exactly=False)
    return "", None


def _inherit(cell: CellAttempt, origin: dict[str, Any]) -> None:
    """`--after`: take what the earlier job changed."""
    final, pieces = cell.bundle.origin.verified(ORIGIN), cell.bundle.origin.pieces
    unpacking = cell.unpacking(Purpose.START)
    if final.files and not cell.rank:
        cell.workdir.restore(
            cell.workdir.rebased(final.files, origin["folder"]), pieces, exactly=False
        )
    if cell.coordinator:
        cell.coordinator.gather("after files")
    known = results.names_in(final)
    wanted = [n for n in known if n in final.details["changed"] or n in origin["missing"]]
    wanted = [name for name in wanted if name not in origin["newer"]]
    for name, value in results.load(final, pieces, wanted, unpacking).items():
        if name not in origin["newer"]:
            variables.bind(cell.namespace, name, value)
    unpacking.finish()
    if "random" in final.packs:
        states = Unpacker(unpacking, pieces, final.packs["random"]).load()
        rng.restore(
            {name: state for name, state in states.items() if name not in origin["reseeded"]}
        )
