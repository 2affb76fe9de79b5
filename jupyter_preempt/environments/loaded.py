"""Observes which libraries the kernel has loaded, and which of them the job's own have taken in."""

from __future__ import annotations

import sys
from collections.abc import Collection
from types import FunctionType, ModuleType


def loaded_libraries(imports: Collection[str]) -> dict[str, list[str]]:
    """Each loaded top-level module, with those of `imports` that have imported something from it.

    That tells pyarrow, which pandas takes in when it is installed, from what only Jupyter uses.
    """
    modules = {
        name: module
        for name, module in sys.modules.copy().items()
        if _top(name) not in sys.stdlib_module_names and _top(name) != "__main__"
    }
    holders: dict[str, set[str]] = {_top(name): set() for name in modules}
    for name, module in modules.items():
        if _top(name) in imports:
            for origin in set(map(_origin, _globals(module).values())):
                if _top(origin) in holders and _top(origin) != _top(name):
                    holders[_top(origin)].add(_top(name))
    return {name: sorted(holders[name]) for name in sorted(holders)}


def _top(name: str) -> str:
    return name.partition(".")[0]


def _globals(module: object) -> dict[str, object]:
    # Any ordinary look at a lazy module or a proxy, even `isinstance`, may make it load.
    if issubclass(type(module), ModuleType):
        return dict(object.__getattribute__(module, "__dict__"))
    return {}


def _origin(value: object) -> str:
    """The module that a module, class or function is from. Empty for other values."""
    name: object = ""
    if issubclass(type(value), ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    elif issubclass(type(value), type):
        name = type.__getattribute__(value, "__dict__").get("__module__")
    elif type(value) is FunctionType:
        name = value.__module__
    return name if type(name) is str else ""
