"""Decides how a job gets the entries of the notebook's folder that its code does not name.

Each is copied whole or not at all, smallest first. The others are linked, or on another host missing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .private_content import holds_a_credential, own_credentials


class Limit(NamedTuple):
    """How much is copied."""

    bytes: int
    files: int


HERE, AWAY = Limit(32 << 20, 5000), Limit(128 << 20, 10_000)
_MOST_LOOKED_AT = 50_000
_PRIVATE = re.compile(
    r"\.(git|hg|svn|ssh|aws|gnupg|kube|docker|netrc|pypirc|npmrc|ipynb_checkpoints|env(\..*|rc)?)|"
    r".*\.(ipynb|pem|key|p12|pfx|env|kdbx)|id_(rsa|dsa|ecdsa|ed25519).*|jupyter_preempt\.toml|"
    r"kubeconfig.*|kaggle\.json|(.*[._-])?(credentials?|secrets?|passwords?|token)(\.\w+)?|node_modules"
)
_ENVIRONMENT_MARKS = "pyvenv.cfg", "conda-meta"


@dataclass
class Share:
    """What becomes of some entries and all that is in them."""

    copied: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    symlinks: dict[Path, str] = field(default_factory=dict)
    withheld: list[Path] = field(default_factory=list)  # Private, or of use only on this machine.
    too_large: list[Path] = field(default_factory=list)
    bytes: int = 0

    @property
    def count(self) -> int:
        return len(self.copied) + len(self.folders) + len(self.symlinks) + len(self.withheld)

    def add(self, other: Share) -> None:
        self.copied += other.copied
        self.folders += other.folders
        self.symlinks |= other.symlinks
        self.withheld += other.withheld
        self.bytes += other.bytes


class _TooLargeError(Exception):
    pass


class RestOfFolder:
    """Shares out the entries of some folders.

    `root` is the folder that the job's own mirrors, and `secrets` are the names from `--secret`.
    """

    def __init__(self, root: Path, store: Path, away: bool, secrets: Iterable[str]) -> None:
        self._credentials = own_credentials(secrets)
        self._root = root
        self._store = store
        self._limit = AWAY if away else HERE
        self._looked_at = 0

    def share_out(self, entries: Iterable[Path], may_be_copied: Collection[Path]) -> Share:
        """Only the entries of the folders that `may_be_copied` are, and no hidden ones among them."""
        whole, parts = Share(), {}
        for path in sorted(entries, key=os.path.isdir):
            if target := self._target_inside(path):
                whole.symlinks[path] = target
            elif path.parent not in may_be_copied or path.name.startswith("."):
                whole.withheld.append(path)
            else:
                try:
                    parts[path] = self._share_of(path, Share())
                except _TooLargeError:
                    whole.too_large.append(path)
        copied = 0
        for path, part in sorted(parts.items(), key=lambda item: (self._weight(item[1]), item[0])):
            if (
                whole.bytes + part.bytes <= self._limit.bytes
                and copied + part.count <= self._limit.files
            ):
                whole.add(part)
                copied += part.count
            else:
                whole.too_large.append(path)
        secret = {path for path in whole.copied if holds_a_credential(path, self._credentials)}
        whole.copied = [path for path in whole.copied if path not in secret]
        whole.withheld += sorted(secret)
        return whole

    def _weight(self, part: Share) -> float:
        return max(part.bytes / self._limit.bytes, part.count / self._limit.files)

    def _target_inside(self, path: Path) -> str:
        """For a link that stays in the folder, a relative target that leads to the same place."""
        if not path.is_symlink() or not Path(os.path.realpath(path)).is_relative_to(self._root):
            return ""
        target = os.readlink(path)
        if os.path.isabs(target) or not Path(os.path.normpath(path.parent / target)).is_relative_to(
            self._root
        ):
            return os.path.relpath(os.path.realpath(path), path.parent)
        return target

    def _share_of(self, path: Path, share: Share) -> Share:
        self._looked_at += 1
        if target := self._target_inside(path):
            share.symlinks[path] = target
        elif self._is_withheld(path):
            share.withheld.append(path)
        elif path.is_file():
            share.copied.append(path)
            share.bytes += path.stat().st_size
        else:
            share.folders.append(path)
            for inner in entries_of(path):
                self._share_of(inner, share)
        is_over = share.bytes > self._limit.bytes or share.count > self._limit.files
        if is_over or (self._looked_at > _MOST_LOOKED_AT and share.count > 100):
            raise _TooLargeError
        return share

    def _is_withheld(self, path: Path) -> bool:
        """A link may lead anywhere, so what is behind it is sent only if the code names it."""
        if _PRIVATE.fullmatch(path.name) or path.is_symlink() or not os.access(path, os.R_OK):
            return True
        if not path.is_dir():
            return not path.is_file()
        is_an_environment = any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS)
        return is_an_environment or path == self._store or not os.access(path, os.X_OK)


def entries_of(folder: Path) -> Iterator[Path]:
    """What is in a folder, apart from Python's cache. Nothing if it cannot be listed."""
    if os.access(f"{folder}/.", os.R_OK):
        with os.scandir(folder) as entries:
            yield from (folder / entry.name for entry in entries if entry.name != "__pycache__")
