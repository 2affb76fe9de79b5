"""What `torch.compile` gives is saved as the call that made it, and is compiled again on use."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from ...state.definitions import FUNCTION_MAKERS
from ...state.packing import Packer
from ...state.reducers import by_attributes
from ...state.registry import UnsaveableError, reduces, stored
from ..patching import wrap

_CALL = "_preempt_compiled"


def _compile(real: Any, target: Any = None, **options: Any) -> Any:
    if target is None:
        return lambda later: _compile(real, later, **options)
    compiled = real(target, **options)
    if compiled is not target:
        vars(compiled)[_CALL] = target, options
    return compiled


@stored("compiled.again")
def _again(target: Any, options: dict[str, Any]) -> Any:
    return torch.compile(target, **options)


def _function(packer: Packer, function: FunctionType) -> Any:
    if _CALL in vars(function):
        return _again, vars(function)[_CALL]
    if "_torchdynamo_orig_callable" in vars(function) and function.__module__ == "__main__":
        raise UnsaveableError("is or holds a function that torch has compiled")
    return None


FUNCTION_MAKERS.append(_function)


@reduces(torch.nn.Module)
def _module(packer: Packer, module: Any) -> Any:
    if _CALL in vars(module):
        return _again, vars(module)[_CALL], {"training": module.training}, None, None, _set_mode
    # `module.compile()`, which torch's own pickling would silently undo.
    if call := vars(module).get("_compiled_call_impl"):
        if _CALL not in vars(call):
            raise UnsaveableError("is or holds a module that torch has compiled")
        return by_attributes(module)
    return None


@stored("compiled.mode")
def _set_mode(module: Any, state: dict[str, bool]) -> None:
    module.training = state["training"]


def install() -> None:
    wrap(torch, "compile", _compile)
