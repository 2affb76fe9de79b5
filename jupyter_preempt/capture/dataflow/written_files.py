"""Follows the files that the kernel's statements write and read, for a rebuild.

A statement is taken for the writer of a file if it opens or names the file, and ran when that was last
changed. Names count as well, since the kernel does not see what compiled code opens.
If it depends on the machine, a rebuild repeats it, so that the job has the worker's version.
In a file that is appended to, each statement is the writer of its own part.
"""

from __future__ import annotations

import ast
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from ...runner.devices.earlier_folder import NewerEntries
from ...runner.devices.repeated_writes import FilePart, Writes
from ...runner.rewrite import names
from ..files import named_in
from ..kernel.file_watch import FileActivity, is_data, stamp_of
from ..kernel.history import History, Statement
from ..kernel.module_code import edited_since
from ..kernel.recorder import Run
from ..kernel.torch_watch import LONG_LOOP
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
        # By path: the statements that wrote the file, and what each depends on.
        self.may_differ: dict[str, dict[Statement, frozenset[str]]] = {}

    def follow(self, statement: Statement, depends_on: frozenset[str]) -> None:
        """Note what a statement has written. What comes from a training stays as it was written."""
        run, seen = statement.run, _seen_by(statement)
        for path in (path for path, start in seen.starts.items() if start is None):
            self.may_differ.pop(path, None)
        if not self._analysis.can_be_rebuilt(statement) or self._trained & self._read_by(statement):
            self._trained |= self._analysis.changed_by(statement)
            return
        self._trained -= set(statement.binds)
        if not (run and depends_on) or statement.is_definition:
            return
        parts = _parts_of(statement)
        for path in parts:
            self.may_differ.setdefault(path, {})[statement] = depends_on
        in_parts = self.appended_by(statement) | parts.keys() | seen.handles.keys()
        for path in self._named_by(statement) - in_parts:
            if _was_last_written_in(run, path):
                self.may_differ.setdefault(path, {statement: depends_on})

    def appended_by(self, statement: Statement) -> set[str]:
        """The files that it may open for appending."""
        return self._given_to(statement, _appends) | _seen_by(statement).appended

    def changed_since_read_by(self, statement: Statement) -> str | None:
        """A file that it has read and that has changed since, or one that it has listed and is gone."""
        if not (run := statement.run) or statement.cell.setup:
            return None
        ended, now = run.began + run.seconds, time.time()
        named = self._given_to(statement, _reads) - run.files.read.keys()
        changed = [path for path in named if ended < os.path.getmtime(path) <= now]
        changed += edited_since(run.seen.module_code, ended)
        for path, stamp in run.files.read.items():
            is_its_cache = (
                stamp is None and os.path.isfile(path) and _was_last_written_in(run, path)
            )
            changed += [] if is_its_cache or stamp_of(path) == stamp else [path]
        for folder, listings in run.files.listings.items():
            gone = set(filter(is_data, listings[0])) - set(_entries_of(folder))
            if folder not in run.files.made_folders:
                changed += [os.path.join(folder, name) for name in gone]
        return os.path.relpath(min(changed), run.cwd) if changed else None

    def newer_entries(self, statement: Statement) -> NewerEntries | None:
        """The entries that a statement did not find when it looked, and that are there now."""
        if not (run := statement.run) or statement.cell.setup or statement.is_definition:
            return None

        newer = NewerEntries(unlisted={}, folders=[], files=[])
        for folder, listings in run.files.listings.items():
            now = set(_entries_of(folder))
            if any(lacking := [sorted(now.difference(then)) for then in listings]):
                newer["unlisted"][os.path.relpath(folder, run.cwd)] = lacking
        # What a download or a long computation has made stays in sight, so that it is used again.
        if not run.files.reached_out and run.seconds <= LONG_LOOP:
            newer["folders"] = _relative(filter(os.path.isdir, run.files.made_folders), run)
            own = self._written_by(statement) - _parts_of(statement).keys()
            newer["files"] = _relative((path for path in own if _was_made_in(run, path)), run)
        return newer if any(newer.values()) else None

    def writes_of(self, statement: Statement, wanted: Collection[str]) -> Writes | None:
        """What a statement has changed. Its part of a file is replaced only if that is `wanted`."""
        run, seen = statement.run, _seen_by(statement)
        paths = seen.written | seen.appended | seen.removed
        if not (run and paths) or statement.cell.setup:
            return None
        own = self._written_by(statement).intersection(wanted)
        parts = {path: part for path, part in _parts_of(statement).items() if path in own}
        written = filter(os.path.isfile, (seen.written | seen.removed) - parts.keys())
        put_back = (p for p in written if p in seen.handles or not _was_last_written_in(run, p))
        return Writes(
            paths=_relative(paths, run),
            parts={os.path.relpath(path, run.cwd): (*part,) for path, part in parts.items()},
            put_back=_relative(put_back, run),
            handles=sorted(seen.handles.values()),
        )

    def _written_by(self, statement: Statement) -> set[str]:
        return {path for path, writers in self.may_differ.items() if statement in writers}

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
        return frozenset().union(*(of for path in paths for of in self.may_differ[path].values()))

    def wanted_by(
        self, texts: Collection[str], statements: Iterable[Statement], sent: Iterable[str]
    ) -> set[str]:
        """Those of `may_differ` that these strings, statements or variables name.

        A statement that only appends to a file, as to a log, has no use for its content.
        """
        if not self.may_differ:
            return set()
        paths = _files_at({*texts, *self._texts_of(sent)}, os.getcwd())
        for statement in statements:
            paths |= self._named_by(statement) - self.appended_by(statement)
        return paths & self.may_differ.keys()

    def leading_to(self, variables: Collection[str], texts: Collection[str]) -> set[Statement]:
        """The statements that these variables come from, and the files that these strings name."""
        needed, found = set(variables), set()
        named = {*texts, *self._texts_of(variables)}
        paths = _files_at(named, os.getcwd())
        inside = (text for text in named if text.strip("./") and "\0" not in text)
        folders = tuple(os.path.join(os.path.abspath(text), "") for text in inside)
        for statement in reversed(self._history.statements):
            has_written = any(path.startswith(folders) for path in _seen_by(statement).written)
            has_written |= bool(paths) and self._has_written_one_of(paths, statement)
            if has_written or needed & self._analysis.changed_by(statement):
                found.add(statement)
                needed -= set(statement.binds) - statement.may_not_bind
                needed |= self._analysis.read_when_run(statement)
                paths |= set() if statement.is_definition else self._named_by(statement)
        return found

    def _has_written_one_of(self, paths: set[str], statement: Statement) -> bool:
        if not (run := statement.run) or statement.is_definition:
            return False
        written_then = {path for path in paths if _was_last_written_in(run, path)}
        return bool(written_then and written_then & self._named_by(statement))

    def _read_by(self, statement: Statement) -> set[str]:
        if statement.is_definition:
            return set()
        return self._analysis.read_by(statement)

    def _named_by(self, statement: Statement) -> set[str]:
        texts = _texts_in(statement.nodes) | self._texts_of(self._read_by(statement))
        seen = _seen_by(statement)
        opened = set(filter(os.path.isfile, {*seen.read, *seen.written}))
        return opened | _files_at(texts, statement.run.cwd if statement.run else os.getcwd())

    def _texts_of(self, variables: Iterable[str]) -> set[str]:
        """The values of those that are strings or paths, and the strings in those that are code."""
        found = set()
        for name in variables:
            if issubclass(type(value := self._variables.get(name)), str | PurePath):
                found.add(str(value))
            elif (binder := self._history.binder(name)) and binder.is_definition:
                found |= _texts_in(binder.nodes)
        return found


def _parts_of(statement: Statement) -> dict[str, FilePart]:
    """Where its bytes are, in the files that it or a later statement has appended to."""
    seen, parts = _seen_by(statement), {}
    for path, addition in seen.additions.items():
        if addition.end > (addition.start or 0) and addition.is_still_in(path):
            after = os.path.getsize(path) - addition.end
            length = None if addition.start is None else addition.end - addition.start
            if after or path in seen.appended:
                parts[path] = FilePart(length, after)
    return parts


def _relative(paths: Iterable[str], run: Run) -> list[str]:
    return [os.path.relpath(path, run.cwd) for path in sorted(paths)]


def _was_last_written_in(run: Run, path: str) -> bool:
    return run.began - _TICK <= os.path.getmtime(path) <= run.began + run.seconds


def _was_made_in(run: Run, path: str) -> bool:
    """Whether the run has surely written this file, and has read no earlier content of it."""
    has_written = path in run.files.written or os.path.getmtime(path) > run.began
    return has_written and run.files.read.get(path) in (None, stamp_of(path))


def _seen_by(statement: Statement) -> FileActivity:
    return statement.run.files if statement.run else FileActivity()


def _entries_of(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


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
