"""Tells the runner's own code, and Python's, from that of the user and of libraries."""

import os
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_OWN_FILE = re.compile(r"/jupyter_preempt/(runner|formats)/")
may_be_saved: set[CodeType] = set()


def is_runner_code(filename: str) -> bool:
    """Whether a code object's `co_filename` names a file of the runner."""
    return _OWN_FILE.search(filename) is not None


def is_of_the_standard_library(module: str) -> bool:
    """Whether a loaded module comes with Python. Python 3.9 has no list of their names."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    if not isinstance(file, str):
        return top in sys.builtin_module_names
    return file.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages" not in file


def saveable(function: F) -> F:
    """Let a checkpoint be taken inside this function of the runner's, as in a library's."""
    may_be_saved.add(function.__code__)
    return function
