"""Saves plum's functions, which cannot be pickled. Each of fastai's transforms holds some."""

from __future__ import annotations

from typing import Any

import plum

from ..state.packing import Packer
from ..state.registry import reduces, stored


@reduces(plum.Function)
def _function(packer: Packer, function: Any) -> Any:
    methods = [(method.implementation, *_parts_of(method.signature)) for method in function.methods]
    return _new_function, (function._f, function._owner_name), methods, None, None, _register


def _parts_of(signature: Any) -> tuple[Any, dict[str, Any]]:
    varargs = {"varargs": signature.varargs} if signature.has_varargs else {}
    return signature.types, {**varargs, "precedence": signature.precedence}


@stored("plum.function")
def _new_function(first: Any, owner: str | None) -> Any:
    return plum.Function(first, owner)


@stored("plum.methods")
def _register(function: Any, methods: list[Any]) -> None:
    for implementation, types, options in methods:
        function.register(implementation, plum.Signature(*types, **options), precedence=None)
