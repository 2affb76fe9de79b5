"""Stands in for IPython's display functions in a job. Pictures also become files."""

from __future__ import annotations

import base64
import builtins
import importlib
import io
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..system.import_hooks import when_imported
from ..workdir.working_folder import FIGURES
from . import capturing, mime_bundles
from .display_log import DisplayLog
from .mime_bundles import PLAIN, PNG

_folder = Path(FIGURES)
# None outside a job, where a pulled function may call these. They are IPython's own there.
_log: DisplayLog | None = None


def _ipython() -> Any:
    return importlib.import_module("IPython.display")


def _save_picture(data: bytes) -> str:
    """Write the next file in the folder of figures, and return the text that stands for it."""
    _folder.mkdir(exist_ok=True)
    paths = (_folder / f"figure-{number:03}.png" for number in itertools.count(1))
    path = next(path for path in paths if not os.path.lexists(path))
    path.write_bytes(data)
    return f"[{FIGURES}/{path.name}]"


def open_figures() -> list[Any]:
    """The figures that pyplot has open."""
    if "matplotlib.pyplot" not in sys.modules:
        return []
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    return [manager.canvas.figure for manager in managers]


def show_figures(but: Sequence[Any] = ()) -> None:
    """Show and close the open figures, as a notebook does at the end of a cell."""
    for figure in open_figures():
        if figure.get_axes() and figure not in but:
            display(figure)
    close_figures(but)


def close_figures(but: Sequence[Any]) -> None:
    for figure in open_figures():
        if figure not in but:
            sys.modules["matplotlib.pyplot"].close(figure)


def _forms_of(value: Any, is_raw: bool) -> dict[str, str]:
    if hasattr(type(value), "savefig"):
        value.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        return mime_bundles.checked({PNG: picture.getvalue()})
    return mime_bundles.checked(value) if is_raw else mime_bundles.of(value)


def _prepared(value: Any, is_raw: bool) -> dict[str, str] | None:
    """A value's forms. None if `%%capture` or `preempt exec` has taken them."""
    try:
        forms = _forms_of(value, is_raw)
    except Exception as error:  # As in IPython, that does not end the cell.
        forms = {PLAIN: f"[A {type(value).__name__} cannot be shown: {error!r}]"}
    if (captured := capturing.under_way()) and captured.keeps_displays:
        captured.outputs.append(forms)
        return None
    if PNG in forms:
        forms[PLAIN] = _save_picture(base64.b64decode(forms[PNG]))
    return forms


class _Handle:
    """IPython's `DisplayHandle`. Its id is an output's key, unless the user has chosen one."""

    display_id: int | str | None = None

    def __init__(self, display_id: int | str | None = None) -> None:
        self.display_id = display_id

    def display(self, value: Any, **options: Any) -> None:
        own_id = self.display_id if isinstance(self.display_id, str) else True
        if handle := display(value, display_id=own_id, **options):
            self.display_id = handle.display_id

    def update(self, value: Any, **options: Any) -> None:
        if self.display_id is None:
            self.display(value, **options)
        else:
            update_display(value, display_id=self.display_id, **options)


def display(*values: Any, display_id: Any = None, raw: bool = False, **options: Any) -> Any:
    """IPython's `display` for a job."""
    if _log is None:
        return _ipython().display(*values, display_id=display_id, raw=raw, **options)
    if options.get("update") and values:
        return update_display(values[-1], display_id=display_id, raw=raw)
    if options.get("clear"):
        clear_output()
    name, key = display_id if isinstance(display_id, str) else None, -1
    for value in values:
        if not raw and hasattr(type(value), "_ipython_display_") and "IPython" in sys.modules:
            value._ipython_display_()
        elif (forms := _prepared(value, raw)) and (display_id or len(forms) > 1):
            key = _log.add(forms, name)
        elif forms:
            print(forms[PLAIN])
    return _Handle(name or key) if display_id else None


def update_display(value: Any, *, display_id: Any, raw: bool = False, **options: Any) -> None:
    """IPython's `update_display` for a job."""
    if _log is None:
        _ipython().update_display(value, display_id=str(display_id), raw=raw, **options)
    elif forms := _prepared(value, raw):
        _log.update(display_id, forms)


def clear_output(wait: bool = False) -> None:
    """IPython's `clear_output` for a job. The log keeps everything."""
    if _log is None:
        _ipython().clear_output(wait)
    elif not capturing.under_way():
        _log.clear()


def is_a_stand_in(value: Any) -> bool:
    """Whether a job has this in place of something that a notebook has a richer form of."""
    bars = sys.modules.get("tqdm.std")
    own = (
        display,
        update_display,
        clear_output,
        _Handle,
        *([bars.tqdm, bars.trange] if bars else []),
    )
    return any(value is stand_in for stand_in in own)


def install(cwd: Path, log: DisplayLog) -> None:
    """Put these functions in place of IPython's. Pictures go to a folder under `cwd`."""
    global _folder, _log
    _folder, _log = cwd / FIGURES, log
    builtins.display = display  # type: ignore[attr-defined]
    replacements = {
        "display": display,
        "update_display": update_display,
        "clear_output": clear_output,
        "DisplayHandle": _Handle,
    }
    when_imported(
        "IPython.display", lambda: vars(sys.modules["IPython.display"]).update(replacements)
    )
