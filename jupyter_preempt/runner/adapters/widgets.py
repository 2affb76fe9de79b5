"""Saves a widget as its class and the values that it shows, without its link to the browser."""

from __future__ import annotations

from typing import Any

import ipywidgets

from ..state.packing import Packer
from ..state.registry import reduces, stored

_OF_THE_KERNEL = ("comm", "keys", "log")
_FOLLOW_THE_INDEX = ("value", "label")


@reduces(ipywidgets.Widget)
def _widget(packer: Packer, widget: Any) -> Any:
    values = {
        name: getattr(widget, name)
        for name, trait in sorted(widget.traits().items())
        if not (name.startswith("_") or name in _OF_THE_KERNEL or trait.read_only)
    }
    if "index" in values and "options" in values:
        values = {name: value for name, value in values.items() if name not in _FOLLOW_THE_INDEX}
    return _revive, (type(widget), values)


@stored("widget.widget")
def _revive(kind: Any, values: dict[str, Any]) -> Any:
    # A subclass of the user's may have a constructor of another form.
    made_by = next(base for base in kind.__mro__ if base.__module__.startswith("ipywidgets."))
    widget = kind.__new__(kind)
    made_by.__init__(widget, **values)
    return widget
