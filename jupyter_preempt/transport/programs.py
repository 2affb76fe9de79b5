"""Builds the command line that runs one of our programs on a machine that has only Python."""

from __future__ import annotations

import functools
import json
from importlib import resources

_PACKAGE = "jupyter_preempt"


def _source_of(module: str) -> str:
    path = module.replace(".", "/") + ".py"
    return resources.files(_PACKAGE).joinpath(path).read_text(encoding="utf-8")


@functools.cache
def program_arguments(*modules: str) -> tuple[str, ...]:
    """The arguments that make `python` run the last of these modules, whose sources they hold.

    Name each module from the package's root, and after the modules that it imports. The program's
    own arguments may follow.
    """
    sources = [(f"{_PACKAGE}.{module}", _source_of(module)) for module in modules]
    return "-c", _source_of("runner.remote.loader"), json.dumps(sources)
