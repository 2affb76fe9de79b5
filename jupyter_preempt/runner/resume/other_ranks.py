"""Shares out among another number of ranks what each rank had for itself.

Each new rank has loaded the part of an old one. A merge would leave it that rank's position in the
data, its random generators, and the gradients that it had not yet sent to the others.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..devices import outline
from ..devices.outline import Outline
from ..devices.parts import KEY, Step, is_a, parts_of, put
from ..state import rng
from ..state.definitions import is_constant

Gather = Callable[[str, Any], list[Any]]
Path = tuple[Step, ...]


class _Place(NamedTuple):
    """One part of the job's values, in the checkpoint and in the set-up that has run here."""

    path: Path
    holder: Any
    saved: Any
    fresh: Any
    before: Outline  # Of the saved one, at the end of the set-up that made it.


def _places(root: _Place) -> Iterator[_Place]:
    waiting, seen = collections.deque([root]), set[int]()
    while waiting and len(seen) < outline.MOST_PARTS:
        yield (place := waiting.popleft())
        is_learned = is_a(place.saved, (torch.nn.Module, torch.optim.Optimizer, tuple))
        if id(place.saved) in seen or is_learned or "parts" not in place.before:
            continue
        seen.add(id(place.saved))
        fresh, before = parts_of(place.fresh), place.before["parts"]
        waiting += [
            _Place((*place.path, step), place.saved, part, fresh[step], before[step])
            for step, part in parts_of(place.saved).items()
            if is_constant(step[1]) and step in fresh and step in before
        ]


class OtherRanks:
    """This rank's side of it. All ranks have to make the same calls."""

    def __init__(self, rank: int, ranks_before: int, gather: Gather) -> None:
        self._rank = rank
        self._ranks_before = ranks_before
        self._gather = gather

    def with_their_own_draws(self, states: Mapping[Any, Any]) -> set[Any]:
        """Of these generators, as set up here, those that keep that state and not the saved one.

        A new rank goes on from its own seed, unless the set-up seeds it as it does the others.
        """
        of_each = self._gather(
            "generators", {key: pickle.dumps(state) for key, state in states.items()}
        )
        own, copied = of_each[self._rank], of_each[self._rank % self._ranks_before]
        return {key for key in own if own[key] != copied.get(key)}

    def share_out(
        self, saved: dict[Any, Any], fresh: dict[Any, Any], before: Mapping[Any, Outline]
    ) -> None:
        """Give the saved values this rank's own positions and random generators."""
        known = {"parts": {(KEY, name): part for name, part in before.items()}}
        places = list(_places(_Place((), None, saved, fresh, known)))
        self._move_positions([place for place in places if _is_a_count(place)])
        streams = {
            place.path: (old, new)
            for place in places
            if (old := rng.stream_of(place.saved)) and (new := rng.stream_of(place.fresh))
        }
        for path in self.with_their_own_draws({p: new.get() for p, (_, new) in streams.items()}):
            streams[path][0].set(streams[path][1].get())

    def _move_positions(self, places: Sequence[_Place]) -> None:
        """Keep whole numbers as far apart among the ranks as the set-up puts them here."""
        own = {place.path: (place.before["text"], place.saved, place.fresh) for place in places}
        of_each = self._gather("positions", own)
        for place in (place for place in places if all(place.path in one for one in of_each)):
            before, saved, fresh = zip(*(one[place.path] for one in of_each))
            have_kept_their_distance = len({now - then for then, now in zip(before, saved)}) == 1
            first = 0 if have_kept_their_distance else self._rank % self._ranks_before
            put(place.holder, place.path[-1], saved[first] + fresh[self._rank] - fresh[first])


def _is_a_count(place: _Place) -> bool:
    """Whether it is a whole number that has changed since the set-up."""
    before = place.before.get("text")
    return {type(before), type(place.saved), type(place.fresh)} == {int} and before != place.saved


def unsent_gradients(loaded: Iterable[Any], wrappers: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The parameters whose gradient one rank was adding up by itself, each with that gradient.

    `loaded` is all that its part has, and `wrappers` stand for its DDP models.
    """
    found = [
        (parameter, parameter.grad)
        for wrapper in wrappers
        if not wrapper.require_forward_param_sync  # Its last forward pass was under `no_sync`.
        for parameter in wrapper.parameters()
        if parameter.grad is not None
    ]
    for state in (vars(value) for value in loaded if type(value).__name__ == "FSDPParam"):
        gradient = state.get("unsharded_accumulated_grad")
        if gradient is None:
            gradient = getattr(state.get("_unsharded_param"), "grad", None)
        found += [] if gradient is None else [(state["sharded_param"], gradient)]
    return found


def mean_of(of_each_rank: Iterable[Sequence[tuple[Any, Any]]]) -> list[Any]:
    """The mean of each of the `unsent_gradients`, which is what the ranks would have agreed on."""
    sums: list[Any] = []
    count = 0
    for found in of_each_rank:
        gradients = [gradient for _, gradient in found]
        sums = (
            [a.add_(b) for a, b in zip(sums, gradients)]
            if count
            else [gradient.clone() for gradient in gradients]
        )
        count += 1
    return [total.div_(count) for total in sums]
