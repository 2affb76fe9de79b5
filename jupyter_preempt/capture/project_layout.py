"""A project layout that command jobs recognise: a `code/` folder beside `lib/install_env.sh`.

Such a project is sent whole, and its script is sourced before the command in each attempt.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..runner.workdir.working_folder import ARTIFACTS
from .files import Files

_SETUP_SCRIPT = "lib/install_env.sh"


def is_project(folder: Path) -> bool:
    """Whether this folder has the layout."""
    return (folder / _SETUP_SCRIPT).is_file() and (folder / "code").is_dir()


def add_files(files: Files) -> None:
    """Send the project's code and earlier artifacts, and its data if that is small."""
    for name in ("code", "lib", ARTIFACTS):
        if (files.cwd / name).is_dir():
            files.include(name)
    files.find(["data", "requirements.txt"], [files.cwd])


def setup_script(folder: Path, command: Sequence[str]) -> str | None:
    """The script to source before the command. None if there is none, or the command runs it."""
    if is_project(folder) and "install_env.sh" not in " ".join(command):
        return _SETUP_SCRIPT
    return None
