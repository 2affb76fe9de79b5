"""Rewrites a generator of one of the user's modules as it starts, so that it can be saved.

The module itself is imported as it is.
"""

from __future__ import annotations

import functools
import sys
from types import CellType, CodeType
from typing import Any

from ..rewrite.sources import SOURCES, Source, Sources
from ..state.sentinels import is_installed
from . import frames


@functools.cache
def _source_of(path: str, code: CodeType) -> Source | None:
    if path in SOURCES.modules:
        return SOURCES.of(code)
    if path.startswith("<") or is_installed(path):
        return None
    in_its_file = Sources()  # The submit has not seen it, as when the job extends `sys.path`.
    in_its_file.add_module(path)
    source = in_its_file.of(code)
    return source and SOURCES.adopt(source)


def rewritten(generator: Any) -> Any:
    """A generator that does what this one would, which has not started. None if it is a library's."""
    code, namespace = generator.gi_code, generator.gi_frame.f_globals
    module = sys.modules.get(namespace.get("__name__"))
    is_a_modules = module and vars(module) is namespace and namespace is not frames.notebook()
    if not is_a_modules or code.co_freevars or code.co_name == "<genexpr>":
        return None
    if not (source := _source_of(code.co_filename, code)):
        return None
    cells = {name: CellType(value) for name, value in generator.gi_frame.f_locals.items()}
    return frames.frame_for(source, frozenset(), namespace, cells, ticks=False).start()
