"""Follows the files that the kernel's statements write and read, for a rebuild.

A statement is taken for the writer of a file if it names the file, and ran when that was last changed.
If it depends on the machine, a rebuild repeats it, so that the job has the worker's version.
"""

from __future__ import annotations

import ast
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from ...runner.rewrite import names
from ..files import named_in
from ..kernel.history import History, Statement
from .effects import Analysis

READS_FILES = re.compile(
    r"open|load\w*|read\w*|from_?(file|txt|pretrained)|genfromtxt|imread|\w*(Folder|File)"
)
_MODE = re.compile(r"[rwax][bt+]{0,2}")
_TICK = 0.02  # Seconds. A file's time is taken from a coarser clock, which lags behind.


class WrittenFiles:
    """Is shown each statement in turn, and knows the files that would differ on another machine."""

    def __init__(self, history: History, analysis: Analysis, variables: Mapping[str, Any]) -> None:
        self._history = history
        self._analysis = analysis
        self._variables = variables
        self._trained: set[str] = set()  # Variables with numbers that only the kernel has.
        # By path: the statement that wrote the file, and what that depends on.
        self.may_differ: dict[str, tuple[Statement, frozenset[str]]] = {}

    def follow(self, statement: Statement, depends_on: frozenset[str]) -> None:
        """Note what a statement has written. What comes from a training stays as it was written."""
        effects, run = self._analysis.of(statement), statement.run
        changed = {*statement.binds, *effects.mutates, *effects.rebinds}
        if not self._analysis.can_be_rebuilt(statement) or self._trained & self._read_by(statement):
            self._trained |= changed
            return
        self._trained -= set(statement.binds)
        if run and depends_on and not (statement.is_definition or self.appended_by(statement)):
            for path in self._named_by(statement):
                if run.began - _TICK <= os.path.getmtime(path) <= run.began + run.seconds:
                    self.may_differ.setdefault(path, (statement, depends_on))

    def appended_by(self, statement: Statement) -> set[str]:
        """The files that it may open for appending."""
        return self._given_to(statement, _appends)

    def has_read_an_older_file(self, statement: Statement) -> bool:
        """Whether a file that it reads has been changed since it ran."""
        if not (run := statement.run) or statement.cell.setup:
            return False
        ended, now = run.began + run.seconds, time.time()
        return any(
            ended < os.path.getmtime(path) <= now for path in self._given_to(statement, _reads)
        )

    def _given_to(self, statement: Statement, is_wanted: Callable[[ast.Call], bool]) -> set[str]:
        """The files that some of its calls name, also in the notebook's functions that it uses."""
        if statement.is_definition:
            return set()
        binders = (self._history.binder(name, statement.index) for name in self._read_by(statement))
        trees = [*statement.nodes, *(b.nodes[0] for b in binders if b and b.is_definition)]
        nodes = (node for tree in trees for node in ast.walk(tree))
        calls = [node for node in nodes if isinstance(node, ast.Call) and is_wanted(node)]
        used = {node.id for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)}
        texts = _texts_in(calls) | self._texts_of(used)
        return _files_at(texts, statement.run.cwd if statement.run else os.getcwd())

    def read_by(self, statement: Statement) -> frozenset[str]:
        """What the files that this statement names depend on."""
        if not self.may_differ or statement.is_definition:
            return frozenset()
        paths = self._named_by(statement) & self.may_differ.keys()
        return frozenset().union(*(self.may_differ[path][1] for path in paths))

    def writers_for(
        self, texts: Collection[str], statements: Iterable[Statement], sent: Iterable[str]
    ) -> set[Statement]:
        """The writers of the files that these strings, statements or variables name."""
        paths = _files_at({*texts, *self._texts_of(sent)}, os.getcwd())
        paths = paths.union(*map(self._named_by, statements))
        return {self.may_differ[path][0] for path in paths & self.may_differ.keys()}

    def _read_by(self, statement: Statement) -> set[str]:
        if statement.is_definition:
            return set()
        return self._analysis.read_by(statement)

    def _named_by(self, statement: Statement) -> set[str]:
        texts = _texts_in(statement.nodes) | self._texts_of(self._read_by(statement))
        return _files_at(texts, statement.run.cwd if statement.run else os.getcwd())

    def _texts_of(self, variables: Iterable[str]) -> set[str]:
        """The values of those that are strings or paths, and the strings in those that are code."""
        found = set()
        for name in variables:
            if issubclass(type(value := self._variables.get(name)), str | PurePath):
                found.add(str(value))
            elif (binder := self._history.binder(name)) and binder.is_definition:
                found |= _texts_in(binder.nodes)
        return found


def _modes_of(call: ast.Call) -> set[str]:
    given = [*call.args, *(word.value for word in call.keywords if word.arg == "mode")]
    texts = {part.value for part in given if isinstance(part, ast.Constant)}
    return {text[0] for text in texts if isinstance(text, str) and _MODE.fullmatch(text)}


def _appends(call: ast.Call) -> bool:
    return "a" in _modes_of(call)


def _reads(call: ast.Call) -> bool:
    return bool(READS_FILES.fullmatch(names.callee_name(call))) and _modes_of(call) <= {"r"}


def _texts_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {text for text in named_in(nodes) if "*" not in text}


def _files_at(texts: Collection[str], cwd: str) -> set[str]:
    """The files below a folder that these strings name, alone or as a folder and a name in it."""
    paths = {os.path.normpath(text) for text in texts if 0 < len(text) < 256 and "\0" not in text}
    paths = {path for path in paths if not path.startswith(("/", ".."))}
    folders = {path for path in paths if os.path.isdir(os.path.join(cwd, path))} | {"."}
    joined = (os.path.normpath(os.path.join(cwd, at, path)) for at in folders for path in paths)
    return set(filter(os.path.isfile, joined))
