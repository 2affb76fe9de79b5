"""Restores the part of a checkpoint that is there only if it was taken inside a long call."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any

from ...formats.checkpoint_details import STOP, Details
from ...formats.errors import PreemptError
from ...formats.run_variables import LONG_CALLS, RESTART
from ..flow import frames, plain_frames
from ..flow.frames import STOPPED_AT, Frame
from ..flow.plain_frames import PlainFrame
from ..interpreter.bytecode import Bytecode, Instruction, bytecode_of, variables_of
from ..interpreter.frame_memory import Empty
from ..rewrite import compiler, statement_points
from ..state import library_globals
from ..state.unpacking import Unpacker, Unpacking

TO_RESTART = f"To start that call again instead, resume it with --env {LONG_CALLS}={RESTART}."


def refuse_another_python(details: Details) -> None:
    """Raise if the checkpoint has frames that this Python cannot run."""
    if STOP in details and details[STOP]["python"] != plain_frames.PYTHON:
        raise PreemptError(
            f"The checkpoint was taken inside the call at {details['frames'][-1]['place']}, and only "
            f"the same version of Python can go on from there. That was {details[STOP]['version']}, "
            f"and this is {sys.version.split()[0]}. Nothing is lost: resume the job with that one. "
            f"{TO_RESTART}"
        )


@contextlib.contextmanager
def explaining_errors(details: Details) -> Iterator[None]:
    """Wrap a restore. A library's object may turn out not to load, and the user needs a way on."""
    try:
        yield
    except Exception as error:
        if STOP not in details or isinstance(error, PreemptError):
            raise
        raise PreemptError(
            f"The checkpoint from inside the call at {details['frames'][-1]['place']} cannot be "
            f"loaded ({error!r}). If the cause is in this worker, mend it and resume the job. "
            f"{TO_RESTART}"
        ) from error


def load(unpacker: Unpacker, unpacking: Unpacking, innermost: Frame) -> None:
    """Read the call's frames and its libraries' globals, which are the last values in the pack."""
    unpacking.revived[STOPPED_AT] = innermost
    innermost.slots[STOPPED_AT] = unpacker.load()
    try:
        while changes := unpacker.load():
            library_globals.apply(changes)
    except Exception as error:  # Most of that is not needed, and the work so far is worth more.
        unpacking.warn(
            f"What the call had changed in its library's globals cannot be put back ({error!r}), so "
            "the result may differ."
        )


def move_into_edited_code(frame: Frame, cells_code: CodeType) -> None:
    """`--from`: make a frame go on from the same instruction of its statement in the new code."""
    saved: PlainFrame = frame.slots[STOPPED_AT]
    source, code = frame.outline.source, cells_code
    if source.path:
        code = compiler.tracked_function(source, frame.slots["free"], frames.tracker.reach).code
    point = frame.outline.point(frame.at)
    old, new = bytecode_of(saved.code), bytecode_of(code)
    behind = old.at(saved.offset if saved.is_in_a_call else saved.offset - 1)
    lines = statement_points.lines_of(point)
    own = [one for one in new.instructions if one.line in lines and one.start in new.depths]
    floor = min(new.depths[one.start] for one in own)
    found = next((one for one in own if _lead_here_alike(old, behind, new, one, floor)), None)
    if found is None:
        raise PreemptError(
            f"The checkpoint was taken inside the statement at {point.place}, which the edit makes "
            "run in another way. Undo the edit of the lines next to it, or use --after."
        )
    names = variables_of(saved.code)
    known: dict[str, Any] = dict(zip(names, saved.values))
    for name in code.co_freevars:
        known[name] = frame.cells.setdefault(name, CellType())
    for name in code.co_cellvars:
        known.setdefault(name, CellType())
    variables = [known.get(name, Empty) for name in variables_of(code)]
    saved.code, saved.values = code, [*variables, *saved.values[len(names) :]]
    saved.offset = found.start if saved.is_in_a_call else found.end
    saved.clocks = {}


def _lead_here_alike(
    old: Bytecode, one: Instruction, new: Bytecode, other: Instruction, floor: int
) -> bool:
    """Whether the same instructions lead to these two, from where the stack was `floor` deep."""
    while _what(one) == _what(other) and old.depths.get(one.start) == new.depths.get(other.start):
        if new.depths.get(other.start) == floor:
            return True
        one, other = old.at(one.start - 1), new.at(other.start - 1)
    return False


def _what(instruction: Instruction) -> tuple[str, str]:
    is_about_a_place = instruction.jumps or isinstance(instruction.value, CodeType)
    return instruction.name, "" if is_about_a_place else repr(instruction.value)
