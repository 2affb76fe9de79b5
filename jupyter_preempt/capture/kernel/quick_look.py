"""What a compiled statement may touch, found quickly enough to ask before each one runs."""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...runner.devices.parts import is_a
from ...runner.rewrite.sources import nested_code
from ...runner.state.attributes import leaves_of
from ...runner.state.definitions import is_code
from ...runner.state.groups import can_change
from ...runner.state.registry import from_notebook
from ...runner.state.sentinels import is_installed

GIVE_THE_NAMESPACE = frozenset({"globals", "locals", "vars"})
_MAY_TRAIN = re.compile(r"train|fit|learn|backward|step|run", re.IGNORECASE)


def user_variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The user's variables, without IPython's record of inputs and outputs."""
    hidden = ("In", "Out", "exit", "quit", "get_ipython")
    return {n: v for n, v in list(namespace.items()) if n[:1] != "_" and n not in hidden}


def _is_own(value: Any) -> bool:
    return from_notebook(value if is_a(value, (type, FunctionType)) else type(value))


def _module_of(value: Any) -> str:
    """The name of a module, or of the one that defines a function, a class or an object's class."""
    owner = value if is_a(value, (type, FunctionType)) else type(value)
    return str(value.__name__ if type(value) is ModuleType else owner.__module__)


def is_the_users(value: Any) -> bool:
    """Whether its code is the notebook's, or that of a module which is not installed."""
    file = getattr(sys.modules.get(_module_of(value)), "__dict__", {}).get("__file__")
    return _is_own(value) or (isinstance(file, str) and not is_installed(file))


def is_a_record(value: Any) -> bool:
    """Whether it is a container, or an object of one of the user's classes."""
    return is_a(value, (list, dict, set)) or (is_the_users(value) and not is_code(value))


def is_a_librarys_object(value: Any) -> bool:
    """Whether it is one that a call may change, and is no table of data or part of a figure."""
    package = _module_of(value).partition(".")[0]
    is_passive = package in ("builtins", "matplotlib") or hasattr(type(value), "shape")
    return can_change(value) and not (is_passive or is_code(value) or is_the_users(value))


def may_train(code: CodeType, mentioned: set[str], used: Mapping[str, Any]) -> bool:
    """Whether a statement may train. It does not if it only calls models, torch and NumPy."""
    if _has_a_loop(code) or any(map(_MAY_TRAIN.search, mentioned)):
        return True
    module = sys.modules["torch"].nn.Module
    for value in used.values():
        if is_a(value, module):
            own = mentioned.intersection(dir(type(value))).difference(dir(module))
            if own:
                return True
        elif _module_of(value).partition(".")[0] not in ("builtins", "numpy", "torch"):
            return True
    return False


def names_a_training(reached: set[str], variables: Mapping[str, Any]) -> bool:
    """Whether code with these names may be taken for a training, even if it makes no step."""
    has_a_trainer = any("trainer" in name.lower() for name in reached)
    calls_train = "train" in reached and (has_a_trainer or callable(variables.get("train")))
    return calls_train or not reached.isdisjoint(["fit", "partial_fit", "backward"])


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that code mentions."""
    return {name for part in (code, *nested_code(code)) for name in part.co_names}


def texts_in(code: CodeType) -> set[str]:
    """The strings in it."""
    constants = (one for part in (code, *nested_code(code)) for one in part.co_consts)
    return {text for one in constants for text in leaves_of(one) if type(text) is str}


def reached_from(mentioned: set[str], variables: Mapping[str, Any]) -> set[str]:
    """These names, and those in the notebook's functions and methods that they lead to."""
    waiting = list(mentioned & variables.keys())
    found = set(mentioned)
    while waiting:
        if not _is_own(value := variables[waiting.pop()]):
            continue
        kinds = filter(from_notebook, (value if is_a(value, type) else type(value)).__mro__)
        for part in (value, *(member for kind in kinds for member in vars(kind).values())):
            if is_a(part, FunctionType) and is_a(inner := inspect.unwrap(part), FunctionType):
                more = names_in(inner.__code__) - found
                found |= more
                waiting += more & variables.keys()
    return found


def _has_a_loop(code: CodeType) -> bool:
    """Whether code jumps back, outside of its functions."""
    return any(
        step.opname == "FOR_ITER"
        or (step.opcode in dis.hasjrel + dis.hasjabs and step.argval < step.offset)
        for step in dis.get_instructions(code)
    )
