"""Follows which of a rebuild's variables have the worker's own settings across the kernel's training.

Those are *in step*: each setting is what the notebook would have had here at this point. A value from
the kernel is brought in step by `rewinding`, and stays so while the statements that change it read
only such values.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypedDict

from ..state import rng
from . import outline
from .outline import Outline
from .parts import ATTRIBUTE, is_a
from .rewinding import rewind

_NEAR = 100


class AroundTraining(TypedDict):
    """Outlines of the kernel's variables before and after one statement that has trained."""

    before: dict[Any, Outline]
    after: dict[Any, Outline]


class Uses(NamedTuple):
    """What a statement after a training does with the variables that come from that."""

    reads: Sequence[str] = ()
    changes: Sequence[str] = ()
    # What it makes anew with settings of the machine, whether or not its other inputs are in step.
    sets_up: Sequence[str] = ()


class TrainedValues:
    """Chooses the outlines by which a merge tells settings from the work of a training."""

    def __init__(self) -> None:
        self.from_training: set[str] = set()  # Also what has been made of those.
        self._in_step: set[str] = set()
        # Those that were made here from numbers or files which the kernel has changed since.
        self._of_another_moment: set[str] = set()
        self._misled: set[str] = set()  # Those that a statement has changed by one of them.
        self._were_in_step: set[str] = set()  # When the training began.
        self._training: AroundTraining | None = None  # Until the next statement.

    @property
    def is_at_a_training(self) -> bool:
        """Whether no statement has run since the last one that was left out."""
        return self._training is not None

    def note_training(self, around: AroundTraining, changed: Collection[str]) -> None:
        """A training is left out here."""
        self._training, self._were_in_step = around, set(self._in_step)
        self._in_step.difference_update(changed)
        self.from_training.update(changed)

    def note_statement(self, uses: Uses, binds: Collection[str], exact: bool) -> None:
        """A statement has run. It is not `exact` if it has failed, or has read a tensor's numbers."""
        self._training = None
        follows_on = self._in_step.issuperset(uses.reads)
        has_wrong_numbers = not self._of_another_moment.isdisjoint(uses.reads)
        self._in_step.difference_update(uses.changes)
        self.from_training.update(uses.changes)
        if exact:
            self._in_step.update(uses.changes if follows_on else uses.sets_up)
        made = set(binds).intersection(uses.changes).difference(uses.reads)
        self._of_another_moment -= set(binds)
        self._misled.update(uses.changes if has_wrong_numbers else ())
        self._of_another_moment |= made if has_wrong_numbers else made - self._in_step

    def take_back(self, saved: dict[Any, Any]) -> None:
        """Undo in the kernel's values what the statements after this training have done."""
        after = self._training["after"] if self._training else {}
        for name in saved.keys() & after.keys():
            value = _unwrapped(saved[name], after[name].get("kind"))
            if _hides_its_state(value):
                self._of_another_moment.add(name)
            elif rewind(value, after[name]):
                saved[name] = value
                self._in_step.add(name)

    def outlines(self, saved: Mapping[Any, Any], common: dict[Any, Outline]) -> dict[Any, Outline]:
        """What a merge is to take for settings. `common` has what no training has seen changed."""
        doubtful = {name for name in self.from_training if self._is_doubtful(name, saved.get(name))}
        if self._training:
            before = self._training["before"]
            known = {**common, **{n: before[n] for n in self._were_in_step & before.keys()}}
            return {name: one for name, one in known.items() if name not in doubtful}
        theirs = [saved[name] for name in saved.keys() & self.from_training - self._in_step]
        shared = outline.near(theirs, outline.MOST_PARTS)
        passed_over = {id(part) for part in shared if not outline.is_setting(part)}
        # A figure that is read out of a model is a float. A setting of the machine rarely is.
        mixed = outline.near([saved[name] for name in saved.keys() & doubtful], outline.MOST_PARTS)
        passed_over.update(id(part) for part in mixed if type(part) is float)
        known = {name: one for name, one in common.items() if name not in doubtful}
        own = self._in_step & saved.keys()
        return {**known, **{name: outline.outline_of(saved[name], passed_over) for name in own}}

    def _is_doubtful(self, name: str, value: Any) -> bool:
        """Whether what looks like a setting in this variable may be a wrong figure on the worker."""
        is_a_misled_record = name in self._misled and is_a(value, (dict, list))
        return name in self._of_another_moment or is_a_misled_record or _is_an_iterator(value)


def _is_an_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def _hides_its_state(value: Any) -> bool:
    is_opaque = _is_an_iterator(value) or type(value) is FunctionType
    return is_opaque or outline.is_array(value) or rng.stream_of(value) is not None


def _unwrapped(value: Any, kind: str | None) -> Any:
    """The value, or its nearest part of that kind. A later statement may have wrapped an optimizer."""
    return next((p for p in outline.near(value, _NEAR) if type(p).__name__ == kind), value)


def other_sizes(here: Mapping[str, Any], before: Mapping[Any, Outline]) -> list[str]:
    """Say which whole numbers, lengths and batch sizes are not what a training had in the kernel."""
    found = []
    for name in sorted(here.keys() & before.keys()):
        what, then = _size_in(name, before[name])
        now = _size_in(name, outline.outline_of(here[name]))[1]
        if then and now and now != then:  # A count of GPUs or of workers is 0 in the kernel.
            found.append(f"{what} was {then} there and is {now} here")
    return found


def _size_in(name: str, known: Outline) -> tuple[str, int | None]:
    what = f"`{name}`"
    if batch_size := known.get("parts", {}).get((ATTRIBUTE, "batch_size")):
        what, known = f"`{name}.batch_size`", batch_size
    if "text" in known:
        return what, known["text"] if type(known["text"]) is int else None
    return f"the size of {what}", known.get("size")
