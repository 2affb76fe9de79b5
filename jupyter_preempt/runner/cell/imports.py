"""Notes the modules that a job imports, and imports them again on resume.

An import can draw random numbers or change settings. So a resume makes all of the job's imports
before it restores those, and leaves none for the code to make later.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable
from types import ModuleType

from ..system.import_hooks import is_awaited


class Imports:
    """The modules that have been imported since this object was made."""

    def __init__(self) -> None:
        self._before = set(sys.modules)
        self._importable: dict[str, bool] = {}

    def since_the_start(self) -> tuple[list[str], list[str]]:
        """Their names, and those among them that no `import` statement is known to find."""
        names = [n for n in list(sys.modules) if n not in self._before and not _is_ours(n)]
        if new := [name for name in names if name not in self._importable]:
            folders = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}
            self._importable.update({name: _is_on_the_path(name, folders) for name in new})
        return names, [name for name in names if not self._importable[name]]


def _is_ours(name: str) -> bool:
    """The runner imports its own modules as it needs them, and they move between releases."""
    return name.startswith("jupyter_preempt.")


def _is_on_the_path(name: str, folders: set[str]) -> bool:
    """Whether a loaded module's file is where its name says, under one of these folders.

    That is not so for an alias, or for a module that was made in memory or loaded by its path.
    """
    module, parts = sys.modules.get(name), name.split(".")
    # A package whose import failed leaves behind the submodules that it had imported.
    has_parents = all(".".join(parts[:end]) in sys.modules for end in range(1, len(parts)))
    if not (has_parents and issubclass(type(module), ModuleType)):
        return False
    file = object.__getattribute__(module, "__dict__").get("__file__")  # Wakes no lazy module.
    if not isinstance(file, str):
        return False
    folder, filename = os.path.split(os.path.abspath(file))
    stem = filename.partition(".")[0]
    place = folder if stem == "__init__" else os.path.join(folder, stem)
    ending = os.path.join(os.sep, *parts)
    return place.endswith(ending) and place.removesuffix(ending) in folders


def import_again(
    names: Iterable[str], unimportable: Collection[str] | None, warn: Callable[[str], object]
) -> None:
    """Import these modules, and warn if one fails that is not among the `unimportable`.

    Where a checkpoint does not list those, any module that is not found is taken for one.
    """
    errors = {}
    # A library comes before its adapter, which cannot be installed while it is half imported.
    for name in sorted(names, key=lambda name: not is_awaited(name)):
        if name in sys.modules or _is_ours(name) or name.endswith(("__main__", "__mp_main__")):
            continue
        try:
            importlib.import_module(name)
        except Exception as error:  # A module's code can raise anything.
            if unimportable is None:
                is_expected = isinstance(error, ModuleNotFoundError)
            else:
                is_expected = name in unimportable
            if not is_expected:
                errors[name] = f"{type(error).__name__}: {error}"
    # A later import may have created one that failed by itself.
    if failed := sorted(errors.keys() - sys.modules.keys()):
        warn(
            f"The job had imported `{failed[0]}`, which cannot be imported on resume "
            f"({errors[failed[0]]}). What that import did is missing, so the result may differ. "
            "Make the module available to every attempt."
        )
