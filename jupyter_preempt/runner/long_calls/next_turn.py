"""Verifies a resume inside a long call, by the first turn that its loop makes after the checkpoint."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from types import CellType, FrameType

from ...formats.events import ResumeChecked
from ...formats.resume_outcomes import DIFFERS, VERIFIED
from ..interpreter import continuations, frame_memory
from ..interpreter.bytecode import variables_of
from ..state import process_bound, rng
from ..state.attributes import attributes_of, is_only_attributes
from ..verification import glimpses, verdicts
from ..verification.glimpses import Number

_MOST_VALUES = 64
_MOST_LOOKS = 3
# A library's code is not read, so its timings are told by their names.
_A_TIMING = re.compile(
    r"(?i)time|elapsed|start|began|stop|end\b|now|last|tic|toc|\bt\d?\b|\bdt\b|sec|dur|eta\b|fps"
    r"|speed|per_|mem|deadline"
)


def random_states() -> dict[str, int]:
    """A checksum of each global generator's state."""
    return {name: glimpses.of_a_state(one.get()) for name, one in rng.global_streams().items()}


def numbers_in(frame: FrameType, before: dict[str, int]) -> dict[str, Number]:
    """What stands for a frame's variables, and for the generators drawn from since `before`."""
    code = continuations.place_of(frame)[0]
    found: dict[str, Number] = {
        f"state({name})": state
        for name, state in random_states().items()
        if before.get(name) != state
    }
    variables = dict(zip(variables_of(code), frame_memory.values_in(frame, 0)))
    for name, value in variables.items():
        if type(value) is CellType:
            variables[name] = frame.f_locals.get(name)
    if is_only_attributes(type(variables.get("self"))) and not glimpses.is_a_model(
        type(variables["self"])
    ):
        variables.update({f"self.{n}": v for n, v in attributes_of(variables.pop("self")).items()})
    numbers = (
        (label, number)
        for name, value in variables.items()
        if not name.startswith(("_preempt_", "."))
        for label, number in glimpses.numbers_in(name, value, lambda kind: False, depth=1)
        if not (_A_TIMING.search(label) or process_bound.could_be_an_address(number))
        and not process_bound.is_named_as_a_handle(label, number)
    )
    found.update(itertools.islice(numbers, _MOST_VALUES))
    return found


class NextTurn:
    """Waits in one frame for its loop to turn, and then gives `report` the frame's numbers."""

    def __init__(self, frame: FrameType, report: Callable[[dict[str, Number]], object]) -> None:
        self._report = report
        self._random = random_states()
        self._at_the_stop = numbers_in(frame, self._random)
        self._looks = 0

    def is_over(self, frame: FrameType) -> bool:
        """Call where the loop turns. One turn may be seen twice, so some number has to be new."""
        self._looks += 1
        numbers = numbers_in(frame, self._random)
        has_turned = repr(numbers) != repr(self._at_the_stop)
        if has_turned:
            self._report(numbers)
        return has_turned or self._looks > _MOST_LOOKS


def verdict(
    function: str, first: dict[str, Number], again: dict[str, Number]
) -> ResumeChecked | None:
    """Compare two runs of that turn. None if they have no number in common."""
    if not first.keys() & again.keys():
        return None
    found = verdicts.differences({0: first}, {0: again})
    if not found:
        return ResumeChecked(VERIFIED, f"a repeated iteration in `{function}` agrees")
    difference = str(found[0]).partition(", ")[2]
    return ResumeChecked(
        DIFFERS,
        f"in `{function}`, {difference}. Either the call is not "
        "deterministic, or some state was lost",
    )
