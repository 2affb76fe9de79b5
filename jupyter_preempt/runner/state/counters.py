"""Saves the endless iterators of `itertools` on Python 3.14 and later, which cannot pickle them.

The cell's own are replaced as they are made: see `flow.iterators`. These are those of modules.
"""

from __future__ import annotations

import ast
import gc
import itertools
import operator
import sys
from typing import Any

from .packing import Packer
from .registry import reduces


def _count(packer: Packer, count: Any) -> Any:
    try:
        return itertools.count, ast.literal_eval(f"{repr(count).removeprefix('count')[:-1]},)")
    except (ValueError, SyntaxError):  # It counts in numbers of another kind.
        return None


def _repeat(packer: Packer, repeat: Any) -> Any:
    left = operator.length_hint(repeat, -1)
    return itertools.repeat, (gc.get_referents(repeat)[-1], *([left] if left >= 0 else []))


if sys.version_info >= (3, 14):
    reduces(itertools.count)(_count)
    reduces(itertools.repeat)(_repeat)
