"""The content of `index.json`, which `index` keeps up to date."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ..formats.errors import PreemptError
from ..formats.json_files import read_json

INDEX = "index.json"


class IndexEntry(NamedTuple):
    """The fields of a job's record that are fixed at its submit, and that jobs are found by."""

    id: str
    name: str
    created: float
    sweep_name: str | None
    parent: str | None
    folder: str
    notebook: str
    is_cell: bool


def read_index(root: Path) -> dict[str, IndexEntry]:
    """A store's cached entries by id. There are none if the file cannot be read."""
    try:
        stored = TypeAdapter(list[IndexEntry]).validate_python(read_json(root / INDEX)["jobs"])
    except (OSError, ValueError, KeyError, PreemptError):
        return {}
    return {entry.id: entry for entry in stored}
