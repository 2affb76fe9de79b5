"""Runs a cell: from its start, from its own checkpoint, or from another job's."""

from __future__ import annotations

import ast
import os
import sys
from typing import Any

from . import adapters, display, hardware, machine, results, scripts, snapshot
from .bundle import ORIGIN
from .code import names, syntax
from .disk.checkpoints import ONLY_A_BASE, Checkpoint, part_of
from .disk.own_checkpoints import FROM_THE_START, OWN
from .disk.watched import NEWEST
from .flow import iterators
from .formats import PreemptError
from .hardware import HARDWARE
from .restoring import restore
from .session import Session
from .state import rng, variables
from .state.fingerprint import fingerprint
from .state.memory import Places
from .state.packing import device_memory_of
from .state.unpacking import Purpose, Unpacker


def start(session: Session) -> None:
    name, whole = _lay_out(session)
    session.install()
    adapters.install_registered(session.manifest.adapters, session.warn)
    if not session.manifest.command:
        display.install(session.workdir.cwd)
        if whole is None:
            session.opened.take_back([0, 0], session.warn)
    if seed := session.manifest.random.get("seed"):
        scripts.seed(seed)
    session.prelude.run()
    session.handles.adopt(session.manifest.rebuilt)
    iterators.handles = session.handles
    holders = _note_the_start(session)
    is_elsewhere = any(
        map(machine.is_about_devices, session.prelude.differing(session.manifest.probes))
    )
    if changes := machine.changes(
        session.manifest.machine, is_elsewhere or session.settings.gpus > 0
    ):
        session.warn(f"Unlike in the kernel, {changes}. The result may differ in its last bits.")
    called = {
        names.callee_name(n)
        for tree in session.trees()
        for n in ast.walk(tree)
        if isinstance(n, ast.Call)
    }
    session.packing.backpropagates = bool(called & {"backward", "grad"})
    session.process = snapshot.Process(session.workdir.cwd, called | set(session.manifest.called))
    origin = session.manifest.origin or {}
    store, base = session.checkpoints, None
    if whole is None and origin.get("kind") == "from":
        session.edited, store = True, session.bundle.origin
        name, whole = ORIGIN, store.verified(ORIGIN)
    checkpoint = whole and _own_part(session, whole)
    if checkpoint and "by hand" not in checkpoint.details:
        base = session.trainings.take_up(name, checkpoint)
    if whole and base:
        code = restore(session, name, whole, base, store.pieces, holders)
    else:
        if origin.get("kind") == "after":
            _inherit(session, origin)
        code = session.compile()
        session.awaits_loop_by_hand = bool(checkpoint and not session.trainings.awaited)
        if session.stack[0].outline.sites and not session.trainings.awaited:
            session.catch_notice()
        if checkpoint is None:
            session.run()
    session.prelude.execute(code)
    if (result := session.home.pop(syntax.RESULT, None)) is not None:
        display.display(result)


def _note_the_start(session: Session) -> list[str]:
    """Returns the variables that hold memory on a device."""
    torch, found = sys.modules.get("torch"), session.variables()
    has_devices = (torch and torch.cuda.is_initialized()) or "jax" in sys.modules
    memory = device_memory_of(found, session.packing) if has_devices else {}
    session.packing.places = Places.in_order(memory)
    rebuilt = session.manifest.made_by if session.prelude.rebuild.is_done else {}
    for name in (
        (memory.keys() | rebuilt.keys()) & session.manifest.fingerprints.keys() & found.keys()
    ):
        session.at_the_start[name] = fingerprint(found[name], session.packing, quick=True)
    return list(memory)


def _own_part(session: Session, whole: Checkpoint) -> Checkpoint:
    """A rank that the checkpoint did not have begins as a copy of one that it had."""
    then = hardware.ranks_of(whole)
    if then != session.ranks and HARDWARE not in whole.details:
        raise PreemptError(
            f"The checkpoint is of {then} processes, and this attempt has {session.ranks}. Resume "
            "with the --nodes, --gpus and --ranks that the job had."
        )
    return part_of(whole, session.rank % then)


def _lay_out(session: Session) -> tuple[str, Checkpoint | None]:
    """Returns the checkpoint to go on from."""
    found: tuple[str, Checkpoint | None] = "", None
    if not (session.rank or session.manifest.command):
        session.own_checkpoints.take_those_left_behind()
    if not session.rank:
        whole = session.checkpoints.whole(session.warn)
        found = next((pair for pair in whole if ONLY_A_BASE not in pair[1].details), found)
    if not (session.rank or session.manifest.command):
        for changed in session.workdir.lay_out(session.bundle.files):
            session.warn(
                f"{changed} was too large to copy, and has changed since the job was submitted."
            )
        found = _with_own_checkpoints(session, *found)
    name, checkpoint = session.team.gather("start", found)[0] if session.team else found
    session.workdir.take_over()
    return name, checkpoint


def _with_own_checkpoints(
    session: Session, name: str, checkpoint: Checkpoint | None
) -> tuple[str, Checkpoint | None]:
    """Puts back those of a job that has no other checkpoint. Returns the one to go on from."""
    if not (checkpoint and checkpoint.details.get(OWN)):
        return name, checkpoint
    newest = os.path.relpath(
        session.workdir.root / checkpoint.details[OWN][-1], session.workdir.cwd
    )
    os.environ[NEWEST] = newest
    session.warn(
        "A call that was cut off starts again, with the checkpoints that it had written put back "
        f"(the newest is in ${NEWEST}). Whether it goes on from them, and gives the same result, is "
        "up to its library."
    )
    if FROM_THE_START not in checkpoint.details:
        return name, checkpoint
    session.workdir.restore(checkpoint.files, session.checkpoints.pieces, exactly=False)
    return "", None


def _inherit(session: Session, origin: dict[str, Any]) -> None:
    """`--after`: take what the earlier job changed."""
    final, pieces = session.bundle.origin.verified(ORIGIN), session.bundle.origin.pieces
    unpacking = session.unpacking(Purpose.START)
    if final.files and not session.rank:
        session.workdir.restore(
            session.workdir.rebased(final.files, origin["folder"]), pieces, exactly=False
        )
    if session.team:
        session.team.gather("after files")
    known = results.names_in(final)
    wanted = [n for n in known if n in final.details["changed"] or n in origin["missing"]]
    wanted = [name for name in wanted if name not in origin["newer"]]
    for name, value in results.load(final, pieces, wanted, unpacking).items():
        if name not in origin["newer"]:
            variables.bind(session.home, name, value)
    unpacking.finish()
    if "random" in final.packs:
        states = Unpacker(unpacking, pieces, final.packs["random"]).load()
        rng.restore(
            {name: state for name, state in states.items() if name not in origin["reseeded"]}
        )
