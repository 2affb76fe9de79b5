"""Reads the variables out of an unfinished job's checkpoint, for a user to look at."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...formats.checkpoint_details import EXPLICIT_LOOP, INSIDE, LibraryLoopDetails
from ...formats.checkpoints import GUIDE, Checkpoint, part_of
from ...formats.errors import PreemptError
from ...formats.pieces import Pieces
from ..state.anchor_nodes import ATTRIBUTE, KEY, ObjectPath
from ..state.inplace_restore import Anchor
from ..state.unpacking import Unpacking
from ..state.variables import values_in


class CheckpointVariables(NamedTuple):
    """The variables in a checkpoint, and a note for the user on how current they are."""

    variables: dict[str, Any]
    current: list[str] | None = None  # Those that are as at the checkpoint, if not all are.
    note: str = ""


class _Unneeded(dict[Any, Any]):
    """Stands for a part of the library's loop, in objects that are loaded only to be dropped."""


def load(checkpoint: Checkpoint, pieces: Pieces, unpacking: Unpacking) -> CheckpointVariables:
    """Read rank 0's variables out of a checkpoint, with the locals of the functions under way."""
    checkpoint = part_of(checkpoint, 0)
    unpack = functools.partial(_unpack, checkpoint, pieces, unpacking)
    if EXPLICIT_LOOP in checkpoint.details:
        saved = unpack(checkpoint.details[EXPLICIT_LOOP])[0]
        found = {n: v[0] if type(v) is tuple and len(v) == 3 else v for n, v in saved.items()}
        return CheckpointVariables(
            found, list(found), "An object with a `state_dict()` comes as that."
        )
    found = {}
    if "state" in checkpoint.packs:
        found, frames, _figures = unpack("state")
        for _source, _at, cells, _slots in frames[1:]:  # The innermost function's own win.
            found.update(values_in(cells))
    if inside := checkpoint.details.get(INSIDE):
        return _with_the_trained_model(found, inside, unpack)
    return CheckpointVariables(found)


def _unpack(
    checkpoint: Checkpoint, pieces: Pieces, unpacking: Unpacking, key: str, anchored: Any = None
) -> Any:
    if anchored:
        unpacking = dataclasses.replace(unpacking, anchored=anchored)
    return unpacking.read(pieces, checkpoint.packs[key])


def _with_the_trained_model(
    found: dict[str, Any], inside: LibraryLoopDetails, unpack: Callable[..., Any]
) -> CheckpointVariables:
    """`found` is from before a library's loop. Bring its model up to the checkpoint."""
    library, place = inside["library"], inside.get("model")
    note = f"The checkpoint is from inside {library}. Other variables are from before that call."
    if library in ("XGBoost", "LightGBM"):
        booster = _booster(library, unpack("carried"))
        return CheckpointVariables({**found, "booster": booster}, ["booster"], note)
    if place and place[0] in found:
        model = found[place[0]] if len(place) == 1 else getattr(found[place[0]], place[1])
        if _load_weights(model, unpack):
            variables = {**found, "model": model} if len(place) > 1 else found
            return CheckpointVariables(variables, [place[-1]], note)
    raise PreemptError(
        f"The checkpoint is from inside {library}, and its model cannot be put together outside "
        "the job. That needs a variable with the model, fully built, before the call."
    )


def _load_weights(model: Any, unpack: Callable[..., Any]) -> bool:
    """Apply those of the loop's changes that are the model's weights. False if one has no place."""
    guide: dict[ObjectPath, ObjectPath] = unpack(GUIDE)
    anchor = Anchor({"model": model}, lambda function: False, ())

    def here(path: ObjectPath) -> ObjectPath:
        return ((KEY, "model"), *guide[path])

    def find(path: ObjectPath) -> Any:
        try:
            return anchor.resolve(here(path))
        except (KeyError, PreemptError):
            return _Unneeded()

    for path, changes, _spared in unpack("changes", anchored=find):
        weights = {step: value for step, value in changes.items() if _is_weight(step, value)}
        # Keras keeps its metrics' sums among the model's parts, and makes them in `fit`.
        lost = weights and path in guide and not anchor.apply_to(here(path), weights)
        if lost and not any("metric" in str(key) or "loss" in str(key) for _, key in guide[path]):
            return False
    return True


def _is_weight(step: tuple[str, Any], value: Any) -> bool:
    is_array = hasattr(type(value), "shape") and hasattr(type(value), "dtype")
    return step[0] == "content" or (step[0] in (ATTRIBUTE, KEY) and is_array)


def _booster(library: str, carried: Any) -> Any:
    if library == "LightGBM":
        import lightgbm

        return lightgbm.Booster(model_str=carried)
    import xgboost

    booster = xgboost.Booster()
    booster.__setstate__(carried)
    return booster
