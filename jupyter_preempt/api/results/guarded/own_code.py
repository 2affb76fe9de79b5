"""The user's own code, as the bundle on this machine has it. A worker cannot have changed that."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....formats.bundle import Bundle
from ....runner.rewrite import names
from ....runner.rewrite.sources import LAZY_ANNOTATIONS, SOURCES, Source

_DEFINITIONS = (*names.FUNCTIONS, ast.ClassDef)


def _nodes_in(path: Path) -> list[ast.AST]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return list(ast.walk(ast.parse(importlib.util.decode_source(path.read_bytes()))))
    return []


def _imports_in(nodes: list[ast.AST]) -> Iterator[tuple[str, tuple[str, str | None]]]:
    """Each name that an import binds, with the module and the attribute that it stands for."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, (alias.name if alias.asname else top, None)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            for alias in node.names:
                yield alias.asname or alias.name, (node.module, alias.name)


class OwnCode:
    """Says which definitions and modules are the user's, and what the job's imports bind."""

    def __init__(self, bundle: Bundle | None) -> None:
        """With no bundle, only what this kernel has defined is the user's."""
        self._definitions: set[str] = set()
        self._imports: dict[str, tuple[str, str | None]] = {}
        self.modules: set[str] = set()
        if bundle:
            self._read(bundle)

    def _read(self, bundle: Bundle) -> None:
        manifest = bundle.manifest()
        program = _nodes_in(bundle.program)
        files = [bundle.files / name for name in manifest.modules]
        script = manifest.command is not None
        nodes = [node for path in files for node in _nodes_in(path)]
        self._definitions = {ast.dump(n) for n in program + nodes if isinstance(n, _DEFINITIONS)}
        self._imports = dict(_imports_in(nodes if script else program))
        roots = [manifest.workdir["cwd"], *(path for _, path in manifest.sys_path)]
        roots += [os.path.dirname(name) for name in manifest.modules] if script else []
        self.modules = {
            re.sub(r"(/__init__)?\.py$", "", os.path.relpath(name, root or ".")).replace("/", ".")
            for name in manifest.modules
            for root in roots
            if not os.path.isabs(root)
        }

    def has(self, source: Source) -> bool:
        """Whether the bundle, or this kernel, has a definition with this text."""
        is_plain = re.fullmatch(r"\w*", source.owner) and re.fullmatch(r"[\w.<>]+", source.path)
        if not is_plain or source.flags not in (0, LAZY_ANNOTATIONS):
            return False
        text = ast.dump(source.node())
        known = (ast.dump(other.node()) for other in SOURCES.named(source.name))
        return text in self._definitions or text in known

    def binds(self, name: str) -> bool:
        """Whether one of the job's imports binds this name."""
        return name in self._imports

    def imported(self, name: str) -> Any:
        """Run the job's import of this name here, and return its value."""
        module, attribute = self._imports[name]
        found = importlib.import_module(module)
        if attribute and not hasattr(found, attribute):
            return importlib.import_module(f"{module}.{attribute}")
        return getattr(found, attribute) if attribute else found
