"""Finds where a library keeps a function that a decorator or a factory of its own has made.

Such a function has no path of its own to import it by, and its library may look it up by identity.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import FunctionType, ModuleType

from .sentinels import is_installed

# The attributes that the job's code assigns. A module's function of such a name may be the job's.
ASSIGNED: set[str] = set()


@functools.lru_cache(maxsize=64)
def _functions_of(package: str, modules: int) -> dict[int, tuple[str, str]]:
    found: dict[int, tuple[str, str]] = {}
    for name, module in list(sys.modules.items()):
        is_one = name.partition(".")[0] == package and type(module) is ModuleType
        if is_one and is_installed(vars(module).get("__file__", "")):
            for attribute, value in list(vars(module).items()):
                if type(value) is FunctionType and value.__code__.co_flags & inspect.CO_NESTED:
                    found.setdefault(id(value), (name, attribute))
    return found


def place_of(function: FunctionType) -> tuple[str, str] | None:
    """The module and the global under which the function's own library has it, if it does."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in ("__main__", "jupyter_preempt"):
        return None
    place = _functions_of(package, len(sys.modules)).get(id(function))
    # Under a private name a library keeps what was last set, which another process would lack.
    if not place or place[1] in ASSIGNED or place[1].startswith("_"):
        return None
    return place if vars(sys.modules[place[0]]).get(place[1]) is function else None
