"""Shows what a slow submit is doing, on one line that is wiped afterwards."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE = 1.0  # Seconds. A quicker submit shows nothing.
_REFRESH = 0.25

_began: float | None = None  # None unless somebody is watching.
_steps: list[str] = []


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Time a submit from here, and show the steps that are under way once it has been slow."""
    global _began
    _began = time.monotonic()
    try:
        yield
    finally:
        _began = None


@contextlib.contextmanager
def doing(step: str) -> Iterator[None]:
    """Name a step, which may be inside another. Nothing else should print meanwhile."""
    is_over, line = threading.Event(), None
    _steps.append(step)
    if _began is not None and len(_steps) == 1:
        line = threading.Thread(target=_keep_a_line, args=(_began, is_over), name="preempt")
        line.start()
    try:
        yield
    finally:
        is_over.set()
        if line:
            line.join()
        _steps.pop()


def _keep_a_line(began: float, is_over: threading.Event) -> None:
    width = 0
    while not is_over.wait(max(began + _PATIENCE - time.monotonic(), _REFRESH if width else 0.05)):
        text = f"Submitting, {time.monotonic() - began:.0f} s: {_steps[-1]}"
        width = max(width, len(text))
        print(f"\r{text:{width}}", end="", file=sys.stderr, flush=True)
    if width:
        print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
