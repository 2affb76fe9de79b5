"""Stands in for a notebook's display in a job: text goes to the log, and pictures to files."""

from __future__ import annotations

import builtins
import itertools
import os
import sys
from pathlib import Path
from typing import Any

from ..system.import_hooks import when_imported
from ..workdir.working_folder import FIGURES

_folder = Path(FIGURES)


def _next_picture() -> Path:
    _folder.mkdir(exist_ok=True)
    paths = (_folder / f"figure-{number:03}.png" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    print(f"[{FIGURES}/{path.name}]")
    return path


def open_figures() -> list[Any]:
    """The figures that pyplot has open."""
    if "matplotlib.pyplot" not in sys.modules:
        return []
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    return [manager.canvas.figure for manager in managers]


def show_figures() -> None:
    """Save and close the open figures, as a notebook shows them at the end of a cell."""
    for figure in open_figures():
        if figure.get_axes():
            display(figure)
        sys.modules["matplotlib.pyplot"].close(figure)


class _Handle:
    def update(self, value: Any, **options: Any) -> None:
        display(value)

    display = update


def display(*values: Any, display_id: Any = None, **options: Any) -> _Handle | None:
    """IPython's `display` for a job: saves a picture as a file, and prints anything else."""
    for value in values:
        if hasattr(type(value), "savefig"):
            value.savefig(_next_picture(), bbox_inches="tight")
        elif hasattr(type(value), "_repr_png_") and isinstance(data := value._repr_png_(), bytes):
            _next_picture().write_bytes(data)
        elif type(value).__module__.startswith("IPython") and isinstance(
            getattr(value, "data", None), str
        ):
            print(value.data)
        else:
            print(repr(value))
    return _Handle() if display_id else None


def clear_output(wait: bool = False) -> None:
    """IPython's `clear_output` for a job. It does nothing, as a log keeps everything."""


def install(cwd: Path) -> None:
    """Put these functions in place of IPython's. Pictures go to a folder under `cwd`."""
    global _folder
    _folder = cwd / FIGURES
    builtins.display = display  # type: ignore[attr-defined]
    replacements = {"display": display, "clear_output": clear_output}
    when_imported(
        "IPython.display", lambda: vars(sys.modules["IPython.display"]).update(replacements)
    )
