"""`recipe.json`: what a job was made from, in a form that people can read and compare."""

from __future__ import annotations

from pathlib import Path

from ..formats.json_files import checking, read_json, write_json
from .spec import Stored

_FILE = "recipe.json"


class Value(Stored):
    """A variable that the job starts with."""

    digest: str
    text: str  # The value of a setting. Of anything else, its type.
    is_whole: bool = False  # Whether `text` says all.


class Input(Stored):
    """The statements of one cell that made what the job starts with."""

    cell: int
    text: str


class Recipe(Stored):
    """It has no secrets. Nothing runs from it: the bundle has all that the job needs."""

    code: str = ""  # The cell, or the command line.
    earlier_code: str = ""  # What the worker runs before the cell.
    definitions: dict[str, str] = {}  # The notebook's functions and classes that the job uses.
    values: dict[str, Value] = {}
    inputs: list[Input] = []
    files: dict[str, str] = {}  # The digest of each file that was copied.
    environment: dict[str, str | None] = {}
    random: str | None = None  # A digest of the random states, if the notebook has seeded them.
    packages: dict[str, str] = {}  # All that were installed where it was submitted, and Python.
    commit: str | None = None  # With " and changes" after it, if tracked files had any.

    @classmethod
    def read(cls, job_folder: Path) -> Recipe | None:
        """None for a job that has none."""
        path = job_folder / _FILE
        if not path.exists():
            return None
        with checking(path):
            return cls.model_validate(read_json(path))

    def write(self, job_folder: Path) -> None:
        write_json(job_folder / _FILE, self.model_dump(mode="json"))
