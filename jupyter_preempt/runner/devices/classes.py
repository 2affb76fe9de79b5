"""Lets the attributes of a notebook's class, as in `class CFG: device = ...`, merge like variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..state.registry import from_notebook
from .parts import ATTRIBUTE, is_a, parts_of, put

_CLASS = "class"


def attributes_in(variables: Mapping[str, Any]) -> dict[Any, Any]:
    """The attributes of the notebook's classes among these variables, each under its own key."""
    return {
        (_CLASS, name, attribute): part
        for name, value in variables.items()
        if is_a(value, type) and from_notebook(value)
        for (_, attribute), part in parts_of(value).items()
    }


def variable_of(key: Any) -> str:
    """The variable's name, given that or a key of `attributes_in`."""
    return key if isinstance(key, str) else key[1]


def set_attributes(variables: Mapping[str, Any], values: Mapping[Any, Any]) -> None:
    """Write back the attributes under the keys of `attributes_in`. Other keys are ignored."""
    for key, value in values.items():
        if type(key) is tuple and key[0] == _CLASS and is_a(variables.get(key[1]), type):
            owner, step = variables[key[1]], (ATTRIBUTE, key[2])
            if parts_of(owner).get(step, owner) is not value:
                put(owner, step, value)
