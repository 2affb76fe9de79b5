"""Saves progress bars so that they go on where they were, and turns a notebook's bars into text."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

import tqdm.std

from ..flow import iterators
from ..state.packing import UNPACKING, Packer
from ..state.registry import content_of, reduces, stored
from ..state.unpacking import Purpose, Unpacking

_Bar: Any = tqdm.std.tqdm
_KEPT = ("desc", "total", "leave", "unit", "unit_scale", "bar_format", "mininterval", "postfix")


@stored("tqdm.items")
class _Items(Iterator[Any]):
    """What `tqdm.__iter__` does, without being a generator."""

    def __init__(self, bar: Any) -> None:
        self.bar = bar
        self.iterator: Any = None

    @property
    def iterable(self) -> Any:
        return self.bar.iterable

    def __next__(self) -> Any:
        if self.iterator is None:
            self.iterator = iterators.iterate(self.bar.iterable)
        else:
            self.bar.update()
        try:
            return next(self.iterator)
        except StopIteration:
            self.bar.close()
            raise


@reduces(_Bar)
def _bar(packer: Packer, bar: Any) -> Any:
    options = {name: getattr(bar, name) for name in _KEPT if hasattr(bar, name)}
    options.update(initial=bar.n, disable=bar.disable)
    if options.get("bar_format") is not None and "notebook" in str(type(bar).__mro__):
        del options["bar_format"]
    state = UNPACKING, bar.iterable, options
    return _blank, (), state, None, None, _reopen


@stored("tqdm.blank")
def _blank() -> Any:
    return _Bar.__new__(_Bar)


@stored("tqdm.bar")
def _reopen(bar: Any, saved: tuple[Unpacking, Any, dict[str, Any]]) -> None:
    unpacking, iterable, options = saved
    bar.__init__(**{**options, "disable": options["disable"] or unpacking.purpose is Purpose.PULL})
    bar.iterable = iterable
    vars(bar).setdefault("desc", options.get("desc", ""))


@content_of(_Bar)
def _content(bar: Any) -> Any:
    return bar.iterable, bar.n, bar.total


def install() -> None:
    _Bar.__iter__ = lambda bar: _Items(bar)
    notebook: Any = types.ModuleType("tqdm.notebook")
    notebook.tqdm = notebook.tqdm_notebook = _Bar
    notebook.trange = notebook.tnrange = tqdm.std.trange
    sys.modules["tqdm.notebook"] = tqdm.notebook = notebook
