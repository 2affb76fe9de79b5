"""Builds the command lines that run our programs in an interpreter that lacks this package.

There are two ways. `program_source` packs a few modules into one script, for a machine that has
nothing of ours. `module_arguments` runs a module from a copy of the runner that is on the machine.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from pathlib import Path

_PACKAGE = "jupyter_preempt"
# The folder or archive that this package was imported from.
THIS_RUNTIME = str(Path(__file__).parents[3])


@functools.cache
def source_of(module: str) -> str:
    """The text of a module, which is named from the package's root."""
    data = pkgutil.get_data(_PACKAGE, module.replace(".", "/") + ".py")
    assert data is not None
    return data.decode()


def program_source(*modules: str) -> str:
    """One script that runs the last of these modules. Name each after those that it imports."""
    sources = [(f"{_PACKAGE}.{module}", source_of(module)) for module in modules]
    return f"{source_of('runner.remote.loader')}\nrun({sources!r})"


def module_arguments(runtime: str, module: str) -> list[str]:
    """The arguments that make Python run a module from the copy of the runner at `runtime`.

    `runtime` is an archive or a folder. `run_module` says how one stands in for the other.
    """
    return ["-c", source_of("runner.remote.run_module"), runtime, f"{_PACKAGE}.{module}"]


def module_command(python: str | None, module: str, *words: object) -> list[str]:
    """The command that runs another module of this copy, by default with this interpreter."""
    return [python or sys.executable, *module_arguments(THIS_RUNTIME, module), *map(str, words)]
