"""Tells which of a rented machine's files something here might run with no word from the user."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ....model.profiles import FILE

_IMPORTED = re.compile(r"\.(py[cdwi]?|so|dylib|ipy)$|(^|/)(site|dist)-packages/|\.(dist|egg)-info/")
_HIDDEN = re.compile(r"(^|/)\.(?!hydra(/|$)|gitattributes$)")
_OBEYED = {FILE, "pyproject.toml", "setup.cfg", "Makefile", "pyvenv.cfg", "HEAD"}


def could_run(name: str, entry: dict[str, Any], path: Path) -> bool:
    """Whether an entry is code or settings, or would replace a script or a notebook at `path`."""
    if entry["kind"] == "folder":
        return bool(_HIDDEN.search(name) or _IMPORTED.search(f"{name}/"))
    is_a_script = path.is_file() and (
        path.suffix in (".sh", ".ipynb") or path.stat().st_mode & 0o100
    )
    is_listed = _IMPORTED.search(name) or _HIDDEN.search(name) or path.name in _OBEYED
    # Through a link, a later pull could write a harmless name into such a place.
    target = re.sub(r"^(\.\.?/)+", "", str(entry.get("relative", entry.get("target", ""))))
    return bool(
        is_a_script or is_listed or _HIDDEN.search(target) or _IMPORTED.search(f"{target}/")
    )
