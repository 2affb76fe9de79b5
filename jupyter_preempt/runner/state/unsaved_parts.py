"""Words what a variable loses when it is saved, for the submit's notes and the job's warnings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .own_pickles import LeftOut
from .packing import Packer, Packing
from .registry import UnsaveableError, type_name
from .round_trip import NOT_LOADED, Flaw

_DIFFERS = "If the result depends on that part's state, it will differ after a resume."
_FAILS = "The job will fail when it loads that."
_FIX = "Make it inside the loop, or give its class a `__getstate__` and `__setstate__` that work."


class UnsavedParts:
    """Gives one message for each type and problem, which names the variable and its line."""

    def __init__(self, packing: Packing, place_of: Callable[[str], str | None]) -> None:
        """`place_of` gives the cell and line that make a variable, if that is known."""
        self._packing = dataclasses.replace(packing, lenient=True, trial=True, blobs={})
        self._place_of = place_of
        self._told: set[type] = set()

    def messages(
        self, left_out: Iterable[LeftOut], flaws: Iterable[Flaw], variables: Mapping[str, Any]
    ) -> list[str]:
        """The messages for those of these findings whose types have had none."""
        problems = [(flaw.value, flaw.problem) for flaw in flaws if flaw.problem]
        problems += [
            (part.holder, f"leaves out `{part.attribute}` when it is saved, which {part.reason}")
            for part in left_out
        ]
        found = []
        for value, problem in problems:
            if type(value) not in self._told:
                self._told.add(type(value))
                outcome = _FAILS if problem.startswith(NOT_LOADED) else _DIFFERS
                found.append(f"{self._subject(value, variables)} that {problem}. {outcome} {_FIX}")
        return found

    def _subject(self, value: Any, variables: Mapping[str, Any]) -> str:
        """Such as "`env` (cell 2, line 1) holds a LunarLander"."""
        name = next((name for name, whole in variables.items() if whole is value), None)
        verb = "is" if name else "holds"
        name = name or next(
            (n for n, whole in variables.items() if self._holds(whole, value)), None
        )
        if name is None:
            return f"The job has a {type_name(value)}"
        place = self._place_of(name)
        return f"`{name}`{f' ({place})' if place else ''} {verb} a {type_name(value)}"

    def _holds(self, whole: Any, value: Any) -> bool:
        packer = Packer(self._packing)
        with contextlib.suppress(UnsaveableError):
            packer.add(whole)
        return id(value) in packer.objects()
