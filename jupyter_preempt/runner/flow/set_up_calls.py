"""Records the job's own calls that set a library up, so that a resume makes them again.

A resume skips the statements before its loop, and what these did is in no variable.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from ..state.library_watch import LibraryWatch, is_a_setting, is_named_as_set_up, is_worth_repeating
from ..state.packing import Packing, why_unsaveable
from ..state.reducers import module_global

PACK = "set-up calls"
_MOST = 1000
_CALLABLES = (FunctionType, MethodType, BuiltinFunctionType, MethodWrapperType)
_CHANGES_A_CONTAINER = ("update", "append", "extend", "add", "insert", "setdefault", "__setitem__")

# The function, or the module, global and method that stand for it; its arguments; its keywords.
Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


class SetUpCalls:
    """The calls so far, oldest first."""

    def __init__(self, packing: Packing, warn: Callable[[str], object]) -> None:
        self._packing = packing
        self._warn = warn
        self.calls: list[Call] = []

    def plan(self, call: functools.partial[Any], is_in_a_loop: bool) -> Callable[[], Any]:
        """What to run for a call whose result is thrown away. In a loop only its name is looked at."""
        function = call.func
        name = getattr(function, "__name__", "") if type(function) in _CALLABLES else ""
        if not name or len(self.calls) >= _MOST:
            return call
        owner = getattr(function, "__self__", None)
        if owner is not None and not isinstance(owner, (type, ModuleType)):
            is_set_up = name in _CHANGES_A_CONTAINER or is_named_as_set_up(name, "")
            place = (
                _place_in_a_library(owner, self._packing)
                if is_set_up and not is_in_a_loop
                else None
            )
            return functools.partial(self._make, call, (*place, name)) if place else call
        module = str(getattr(function, "__module__", None) or "")
        if module != "__main__" and is_named_as_set_up(name, module):
            return functools.partial(self._make, call, function)
        is_python = type(function) is not BuiltinFunctionType
        if is_in_a_loop or not (is_python and is_worth_repeating(module)):
            return call
        if not is_a_setting((call.args, call.keywords)):
            return call
        return functools.partial(self._watch, call)

    def _make(self, call: functools.partial[Any], function: Any) -> None:
        call()
        self._add((function, call.args, call.keywords))

    def _watch(self, call: functools.partial[Any]) -> None:
        watch = LibraryWatch(self._packing.work or "")
        with watch.watching():
            call()
        if watch.changed:
            self._add((call.func, call.args, call.keywords))

    def _add(self, call: Call) -> None:
        if reason := why_unsaveable(call, self._packing):
            self._warn(
                f"`{_name_of(call[0])}` sets a library up, and a resume cannot call it again: what it "
                f"is given {reason}. Move that call to an earlier cell."
            )
        else:
            self.calls.append(call)

    def repeat(self, calls: list[Call]) -> None:
        """On a resume, before the variables are loaded: make the calls of the earlier attempts."""
        self.calls = calls
        for function, args, keywords in calls:
            try:
                if type(function) is tuple:
                    module, name, method = function
                    operator.methodcaller(method, *args, **keywords)(module_global(module, name))
                else:
                    function(*args, **keywords)
            except Exception as error:  # A library's code can raise anything.
                self._warn(
                    f"`{_name_of(function)}` had set a library up, and has failed on the resume "
                    f"({error!r}), so the result may differ. Move that call to an earlier cell."
                )


def _name_of(function: Any) -> str:
    return ".".join(function[1:]) if type(function) is tuple else str(function.__qualname__)


def _place_in_a_library(value: Any, packing: Packing) -> tuple[str, str] | None:
    """The module and the global under which a library keeps this object, such as a registry."""
    for name, module in list(sys.modules.items()):
        space = vars(module) if type(module) is ModuleType else {}
        if any(map(functools.partial(operator.is_, value), list(space.values()))):
            file = str(space.get("__file__"))
            is_own = file.startswith(packing.work or "\0") and "-packages" not in file
            if space.get("__name__") != "__main__" and not is_own and is_worth_repeating(name):
                return name, next(key for key, part in space.items() if part is value)
    return None
