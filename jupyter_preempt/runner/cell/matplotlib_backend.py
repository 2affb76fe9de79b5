"""A matplotlib backend that saves what a notebook would have shown."""

from __future__ import annotations

from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from .display import show_figures

__all__ = ["FigureCanvas", "show"]


def show(*args: Any, **keywords: Any) -> None:
    show_figures()
