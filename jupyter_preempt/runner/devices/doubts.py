"""Follows the variables of a rebuild whose settings may be wrong on the worker.

That happens where a statement cannot have the input that it had in the kernel: a file has changed
since, or weights that were too large to copy. What it reads out of those is wrong, and looks like any
setting. So whatever it changes is taken from the kernel, with a warning where that may drop a
setting of the worker's.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from . import classes, outline
from .outline import Outline


class Uses(NamedTuple):
    """What a statement does with inputs that are not as they were in the kernel."""

    reads: Collection[str] = ()
    changes: Collection[str] = ()
    changed_file: str | None = None  # One that it does not find as it did in the kernel.
    decides: bool = False  # It may choose a setting by the machine.


class _Doubt(NamedTuple):
    cause: str  # Follows "because".
    last_sound: Outline | None  # The worker's value before it came into doubt.


class Doubts:
    """Is shown each such statement, and chooses the outlines for a merge."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._doubts: dict[str, _Doubt] = {}
        self._with_settings: set[str] = set()  # Those that may hold one of the worker's too.
        self._before: dict[str, tuple[int, Outline]] = {}  # Ids and outlines, for one statement.
        self._untrained: dict[Any, Outline | None] = {}  # The outlines of the latest merges.

    def add(self, name: str, cause: str) -> None:
        """A variable is in doubt from here on."""
        known = name in self._namespace
        self._doubts[name] = _Doubt(cause, self._outline(name) if known else None)
        self._with_settings.add(name)

    def _outline(self, name: str) -> Outline:
        return outline.outline_of(self._namespace[name])

    def before_statement(self, uses: Uses) -> None:
        """Note what the variables are like that the next statement may change."""
        present = self._namespace.keys() & uses.changes
        self._before = {name: (id(self._namespace[name]), self._outline(name)) for name in present}

    def after_statement(self, uses: Uses, binds: Collection[str], cause: str | None) -> None:
        """`cause` is given if the statement itself has read something that is wrong here."""
        inherited = (self._doubts[name].cause for name in uses.reads if name in self._doubts)
        cause = cause or next(inherited, None)
        decides = uses.decides or not self._with_settings.isdisjoint(uses.reads)
        for name in {*binds, *uses.changes} & self._namespace.keys():
            value = self._namespace[name]
            identity, before = self._before.get(name, (None, None))
            is_new = identity != id(value)
            if is_new:
                self._doubts.pop(name, None)
                self._untrained.pop(name, None)
                self._with_settings.discard(name)
            # An evaluation leaves a model as it was, apart from its mode.
            is_spared = (
                not is_new and _has_a_state_dict(value) and not outline.differs(before, value)
            )
            if cause and name in uses.changes and not is_spared:
                self._doubts.setdefault(name, _Doubt(cause, None if is_new else before))
                self._with_settings.update([name] if decides or not is_new else [])

    def settle(self, outlines: Mapping[Any, Outline | None]) -> tuple[dict[Any, Any], list[str]]:
        """Given what the kernel's values should be like here, the outlines for a merge, and warnings.

        Of a variable in doubt, the worker keeps only the settings that neither side has changed.
        """
        chosen = dict(outlines)
        differing: dict[str, list[str]] = {}  # By cause.
        for key, expected in outlines.items():
            name = classes.variable_of(key)
            if name not in self._doubts or name not in self._namespace:
                continue
            cause, last_sound = self._doubts[name]
            known = self._untrained.get(key)
            chosen[key] = None
            if known and last_sound and key == name:
                chosen[key] = outline.where_equal(known, last_sound, self._outline(name))
            if key in self._with_settings and outline.differs(expected, self._namespace[name]):
                differing.setdefault(cause, []).append(name)
        self._doubts = {name: one for name, one in self._doubts.items() if name not in outlines}
        self._with_settings &= self._doubts.keys()
        return chosen, [_warning(names, cause) for cause, names in differing.items()]

    def note_training(self, outlines: Mapping[Any, Outline | None]) -> None:
        """These are the kernel's outlines from before the training that has just been merged in."""
        self._untrained.update(outlines)


def is_a_model_or_array(value: Any) -> bool:
    """Whether a value is a torch module, a tensor or an array."""
    return outline.is_array(value) or hasattr(type(value), "named_parameters")


def _has_a_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict")


def _warning(names: list[str], cause: str) -> str:
    return (
        f"The job takes `{'`, `'.join(sorted(names))}` from the kernel, because {cause}. A setting "
        "there that follows the device may so be the kernel's. If there is one, make it again in "
        "the submitted cell."
    )
