"""Finds the files that a job's code names."""

from __future__ import annotations

import ast
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..formats.errors import PreemptError

LARGEST_COPY = 128 << 20  # Of one file or folder that the code names. Larger ones stay in place.
_MOST_FILES = 2000


def named_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Every string in this code that could be a path. An f-string becomes a pattern."""
    found = set()
    for node in (part for tree in nodes for part in ast.walk(tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found |= {node.value, *node.value.split()[:50]}
        elif isinstance(node, ast.JoinedStr):
            parts = [str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values]
            found.add("".join(parts))
    return found


class Files:
    """The files that a job is sent, and those too large for that, which it reads in place.

    The job's working directory is a mirror of the notebook's folder and of any others that it
    needs.
    """

    def __init__(self, cwd: Path, private: Path) -> None:
        self.cwd = cwd
        self._private = private  # The store, which a job must not take along.
        self.copied: dict[Path, Path] = {}  # By the place that each has in the mirror.
        self.in_place: set[Path] = set()
        self._folders: set[Path] = set()
        self._shared = {cwd}

    def visit(self, folder: Path) -> None:
        """Let the job see all that is in this folder."""
        self._shared.add(folder)

    def copy(self, path: Path) -> None:
        """Send this file."""
        self.copied[path] = path
        self._shared.add(path.parent)

    def include(self, pattern: str) -> None:
        """Send whatever an `--include` pattern matches, at any size. Raises if nothing does."""
        path = self.cwd / os.path.expanduser(pattern)
        found = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]
        if not found:
            raise PreemptError(
                f"--include {pattern}: there is no such file or folder in {self.cwd}."
            )
        for source in (Path(os.path.abspath(match)) for match in found):
            # The code can only reach a file from elsewhere by a relative path if it is put here.
            is_near = source.is_relative_to(self.cwd) or not os.path.isabs(
                os.path.expanduser(pattern)
            )
            place = source if is_near else self.cwd / source.name
            for file in self._files_under(source):
                self.copied[place / file.relative_to(source)] = file
            self._shared.add(place.parent)

    def find(self, texts: Iterable[str], cwds: Iterable[Path]) -> None:
        """Add whatever these strings name, as relative paths or patterns in each of `cwds`."""
        texts = [t for t in texts if 0 < len(t) < 1024 and "\0" not in t and not os.path.isabs(t)]
        for cwd in cwds:
            here = {*os.listdir(cwd), ".", ".."} if os.access(cwd, os.R_OK) else set()
            for text in texts:
                self._find_one(text, cwd, here)

    def _find_one(self, text: str, cwd: Path, here: set[str]) -> None:
        first = text.partition("/")[0]
        is_pattern = "*" in text and re.search(r"\w", text) and " " not in first
        if first in here and os.path.exists(cwd / text):
            self._take(Path(os.path.abspath(cwd / text)), cwd)
        elif is_pattern and (first in here or "*" in first):
            pattern = os.path.join(glob.escape(str(cwd)), re.sub(r"\*+", "*", text))
            matches = itertools.islice(glob.iglob(pattern), _MOST_FILES + 1)
            self._take_all([Path(os.path.abspath(match)) for match in matches])
        if text.startswith("../"):  # The job may be about to write there.
            folder = Path(os.path.abspath(cwd / os.path.dirname(text.partition("*")[0])))
            if folder.is_dir() and not folder.is_relative_to(self._private):
                self._shared.add(folder if cwd.is_relative_to(folder) else folder.parent)

    def _take(self, path: Path, cwd: Path) -> None:
        if cwd.is_relative_to(path):
            self._shared.add(path)
        elif not path.is_relative_to(self._private) and path not in self._folders:
            files = list(itertools.islice(self._files_under(path), _MOST_FILES + 1))
            if _is_small(files):
                self.copied.update({file: file for file in (*files, *_journals_of(path))})
                self._shared.add(path.parent)
                if path.is_dir():
                    self._folders.add(path)
            else:
                self.in_place.add(path)
                self._shared.add(path.parent)

    def _take_all(self, paths: list[Path]) -> None:
        files = [path for path in paths if path.is_file() and path.suffix != ".ipynb"]
        for file in files if _is_small(files) else ():
            self.copy(file)

    def _files_under(self, path: Path) -> Iterator[Path]:
        if path.is_file() and os.access(path, os.R_OK):
            yield path
        for folder, inner, files in os.walk(path):
            inner[:] = [n for n in inner if n != "__pycache__" and Path(folder, n) != self._private]
            yield from (file for name in sorted(files) if (file := Path(folder, name)).is_file())

    def leave_to_data(self, places: Iterable[str]) -> None:
        """Drop what is at these paths, since `--data` provides them."""
        for place in (self.cwd / name for name in places):
            self.copied = {p: s for p, s in self.copied.items() if not p.is_relative_to(place)}
            for paths in (self.in_place, self._folders, self._shared):
                paths -= {path for path in paths if path.is_relative_to(place)}
            self._shared.add(place.parent)

    @property
    def root(self) -> Path:
        """The deepest folder that contains all that the job needs."""
        return Path(os.path.commonpath([*self._shared, *(path.parent for path in self.copied)]))

    @property
    def folders(self) -> set[Path]:
        """The folders of which the job sees every entry, apart from those above a copied file."""
        return self._shared | self._folders


def _journals_of(file: Path) -> list[Path]:
    """An SQLite database that is open has its latest commits in a file beside it."""
    beside = (file.with_name(file.name + ending) for ending in ("-wal", "-journal"))
    return [path for path in beside if path.is_file()]


def _is_small(files: list[Path]) -> bool:
    return len(files) <= _MOST_FILES and sum(file.stat().st_size for file in files) <= LARGEST_COPY
