"""Runs `python train.py` as a cell, with the module that Python would have given it."""

from __future__ import annotations
import __future__

import ast
import hashlib
import importlib.util
import os
import random
import sys
from typing import Any

from ..system.import_hooks import when_imported


def without_futures(body: list[ast.stmt]) -> tuple[list[ast.stmt], int]:
    """Take out the `__future__` imports, which rewritten code cannot hold. Also returns their flags."""
    futures = [n for n in body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    flags = {getattr(__future__, a.name).compiler_flag for node in futures for a in node.names}
    return [node for node in body if node not in futures], sum(flags)


def enter(namespace: dict[str, Any], words: list[str]) -> tuple[str, str]:
    """Set up `sys` and the namespace as `python WORDS` would. Returns the script's path and text."""
    if words[0] == "-m":
        sys.path[0] = os.getcwd()
        spec: Any = importlib.util.find_spec(words[1])
        namespace.update(__spec__=spec, __package__=spec.parent)
        sys.argv = [spec.origin, *words[2:]]
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(words[0]))
        namespace["__spec__"] = None
        sys.argv = words
    namespace["__file__"] = path = os.path.abspath(sys.argv[0])
    with open(path, "rb") as file:
        text = importlib.util.decode_source(file.read())
    namespace["__doc__"] = ast.get_docstring(ast.parse(text, path), clean=False)
    return path, text


def seed(job: str) -> None:
    """Seed the global generators from the job's id, so that each attempt draws the same numbers."""
    number = int(hashlib.sha256(f"{job} {os.environ.get('RANK')}".encode()).hexdigest()[:8], 16)
    random.seed(number)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(number))
    when_imported("torch", lambda: sys.modules["torch"].manual_seed(number))
