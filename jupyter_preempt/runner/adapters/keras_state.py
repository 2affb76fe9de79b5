"""Saves Keras objects by their attributes. Their own pickling loses shared layers and random state."""

from __future__ import annotations

import collections
import sys
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking

from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import IN_PLACE, content_of, reduces, stored
from ..state.rng import Stream

COMPILED = ("train_function", "test_function", "predict_function")
_TRACKED = [kind for name, kind in vars(tracking).items() if name.startswith("Tracked")]


@reduces(KerasSaveable, keras.layers.Layer)  # On torch, a layer is a `Module` first.
def _saveable(packer: Packer, value: Any) -> Any:
    attributes = {k: None if k in COMPILED else v for k, v in vars(value).items()}
    for name in filter(vars(value).get, COMPILED):
        packer.note("made when needed", name)
    if attributes.get("_trainable_variables_indices"):
        keys = (_Later(_key, type(value), variable) for variable in value._trainable_variables)
        attributes["_trainable_variables_indices"] = {key: n for n, key in enumerate(keys)}
    return by_attributes(value, attributes)


@stored("keras.key")
def _key(optimizer: Any, variable: Any) -> Any:
    return optimizer._var_key(None, variable)


def index_again(optimizer: Any) -> None:
    """Rebuild an optimizer's index of its variables, whose keys are valid in one process only."""
    if getattr(optimizer, "_trainable_variables_indices", None):
        keys = map(optimizer._var_key, optimizer._trainable_variables)
        vars(optimizer)["_trainable_variables_indices"] = {key: n for n, key in enumerate(keys)}
    if inner := getattr(optimizer, "inner_optimizer", None):
        index_again(inner)


class _Later:
    """Is unpickled as the result of calling `function(*arguments)` at that time."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


@reduces(tracking.Tracker)
def _tracker(packer: Packer, tracker: Any) -> Any:
    ids = {
        name: {_Later(id, item) for item in store} for name, (_, store) in tracker.config.items()
    }
    return by_attributes(tracker, {**vars(tracker), "stored_ids": ids})


@content_of(keras.layers.Layer, keras.optimizers.Optimizer)
def _values(value: Any) -> Any:
    return ([keras.ops.convert_to_numpy(variable) for variable in value.variables],)


@reduces(*_TRACKED)
def _tracked(packer: Packer, container: Any) -> Any:
    items = list(container.items() if isinstance(container, dict) else container)
    return _blank, (type(container),), (items, dict(vars(container))), None, None, _fill


@stored("keras.blank")
def _blank(kind: Any) -> Any:
    return kind.__new__(kind)


@stored("keras.fill")
def _fill(container: Any, saved: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = saved
    kinds = (collections.OrderedDict, dict, list, set)
    base: Any = next(kind for kind in kinds if isinstance(container, kind))
    if isinstance(container, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, items)
    vars(container).update(attributes)


if keras.backend.backend() == "tensorflow":
    IN_PLACE[keras.src.backend.Variable] = lambda variable: Stream(variable.numpy, variable.assign)
    _default = sys.modules["tensorflow"].distribute.get_strategy
    if not sys.modules["tensorflow"].distribute.has_strategy():  # It is told by its identity.
        reduces(type(_default()))(lambda packer, strategy: (_default, ()))
