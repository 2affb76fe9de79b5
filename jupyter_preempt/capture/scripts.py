"""Whether a command is a Python script whose loops can be tracked like a cell's."""

from __future__ import annotations

import ast
import importlib.util
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..runner.cell.scripts import without_futures
from ..runner.rewrite.instrument_calls import prepare
from ..runner.rewrite.reach import Reach
from ..runner.rewrite.resumable_body import rewrite
from ..runner.rewrite.sources import Source, Sources
from .libraries import LibraryNotes
from .protection import may_have_a_long_call, protection
from .resume_notes import NO_LOOP, resume_notes

_STARTS_A_PROGRAM = re.compile(r"\bsubprocess\b|\bos\.(system|popen|exec|spawn)")
_LOADS_BY_NAME = re.compile(r"importlib|__import__|runpy|pkgutil|hydra|\bexec\(|'\S+\.py'")


def start_of(command: list[str]) -> int | None:
    """Where the script's name, or `-m`, stands in a command that is `python` and plain flags."""
    if not re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        return None
    plain = re.compile(r"-[uBOsbq]+|-[WX].+")
    at = next((n for n, word in enumerate(command) if n and not plain.fullmatch(word)), None)
    named = at and (command[at].endswith(".py") or (command[at] == "-m" and command[at + 1 :]))
    return at if named else None


def file_of(words: list[str]) -> str:
    """The path of the script that `SCRIPT ...` or `-m MODULE ...` runs."""
    return f"{words[1].replace('.', '/')}.py" if words[0] == "-m" else words[0]


def functions_in(files: Mapping[str, Path]) -> list[Source]:
    """The functions and methods that these files define, each under its file's label."""
    found = Sources()
    for label, path in files.items():
        found.add(label, 1, importlib.util.decode_source(path.read_bytes()))
    return [source for source in found if not source.is_class]


class Tracking(NamedTuple):
    """Where a script resumes, and warnings of what will not resume well."""

    protection: str
    notes: list[str]


def tracking_of(
    name: str, trees: Mapping[Path, ast.Module], libraries: LibraryNotes, is_alone: bool
) -> Tracking | None:
    """None if the script is better run without rewriting."""
    path = Path(os.path.abspath(name))
    if path not in trees or any("SIGTERM" in ast.unparse(tree) for tree in trees.values()):
        return None
    source = Source(name, 1, importlib.util.decode_source(path.read_bytes()), "", "", 0)
    body = [prepare(node, source) for node in without_futures(ast.parse(source.text).body)[0]]
    reach = Reach(list(trees.values()))
    functions = functions_in({os.path.relpath(file): file for file in trees})
    plan = rewrite(body, source, reach)
    # A program that it starts may keep its progress in any file, which a resume would take back.
    starts_programs = bool(_STARTS_A_PROGRAM.search(ast.unparse(trees[path])))
    is_one_call = is_alone and may_have_a_long_call(plan, trees[path]) and not starts_programs
    is_covered = libraries.train or is_one_call
    notes = resume_notes(plan, functions, reach, {}, is_covered, is_alone)
    return None if NO_LOOP in notes else Tracking(protection(plan, is_alone), notes)


def imported_from(name: str, trees: Mapping[Path, ast.Module]) -> list[ast.Module]:
    """The script and the files that it imports, without those that only share a package with them.

    All of them, if the code finds a module or a script while it runs.
    """
    found = {Path(os.path.abspath(name))}
    if not found <= trees.keys():
        return list(trees.values())
    modules = {path: path.with_suffix("").as_posix().removesuffix("/__init__") for path in trees}
    waiting = list(found)
    while waiting:
        file = waiting.pop()
        tree = trees[file]
        if _LOADS_BY_NAME.search(ast.unparse(tree)):
            return list(trees.values())
        endings = tuple(_import_paths(tree, file))
        new = {path for path in trees.keys() - found if modules[path].endswith(endings)}
        found |= new
        waiting += new
    return [tree for path, tree in trees.items() if path in found]


def _import_paths(tree: ast.Module, file: Path) -> Iterator[str]:
    """`/a` and `/a/b` for `import a.b` and for `from a import b`. A relative import's are whole."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            above = file.parents[: getattr(node, "level", 0)]
            start = above[-1].as_posix() if above else ""
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                paths = itertools.accumulate(f"/{part}" for part in parts)
                yield from (start + path for path in paths)
