"""A job's secrets and inherited environment, in a file that only the user can read."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..formats.json_files import checking, read_json, write_json


@dataclass(frozen=True)
class Private:
    """What a job is given that no record, script or log may hold."""

    secrets: dict[str, str]
    environment: dict[str, str]  # The submitting process's, which the job inherits.
    webhook: str | None = None

    @classmethod
    def read(cls, path: Path) -> Private:
        """Read the file. Without one, there are no secrets, and the environment is this process's."""
        try:
            with checking(path):
                stored = read_json(path)
                return cls(
                    _texts(stored["secrets"]), _texts(stored["environment"]), stored.get("webhook")
                )
        except FileNotFoundError:
            return cls({}, dict(os.environ))

    def write(self, path: Path) -> None:
        """Write the file, with mode 0600."""
        write_json(path, vars(self), mode=0o600)


def _texts(stored: object) -> dict[str, str]:
    if not (isinstance(stored, dict) and all(isinstance(v, str) for v in stored.values())):
        raise TypeError
    return stored


def remove_private(path: Path) -> None:
    """Delete the file, and those that backends keep beside it."""
    for suffix in (path.suffix, ".env", ".key"):
        if os.path.isdir(file := path.with_suffix(suffix)):
            shutil.rmtree(file)
        elif os.path.lexists(file):
            file.unlink(missing_ok=True)
