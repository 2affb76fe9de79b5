"""`%%capture` in a job."""

from __future__ import annotations

import io
import sys
from typing import Any

from ..state.registry import stored

_STREAMS = ("stdout", "stderr")


@stored("capture.output")
class CapturedOutput:
    """What the magic binds its name to. `outputs` has the forms of each rich output."""

    def __init__(self, keeps_displays: bool) -> None:
        self.keeps_displays = keeps_displays
        self.stdout = self.stderr = ""
        self.outputs: list[dict[str, str]] = []

    def show(self) -> None:
        """Print and display what was captured."""
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        for forms in self.outputs:
            __import__("builtins").display(forms, raw=True)

    __call__ = show


def begin(stdout: bool = True, stderr: bool = True, display: bool = True) -> CapturedOutput:
    """Redirect the streams. Each holds the result, so a checkpoint that saves them has it too."""
    captured = CapturedOutput(display)
    for name, is_wanted in zip(_STREAMS, (stdout, stderr)):
        if is_wanted:
            stream: Any = io.StringIO()
            stream.captured = captured
            setattr(sys, name, stream)
    return captured


def under_way() -> CapturedOutput | None:
    found = (getattr(getattr(sys, name), "captured", None) for name in _STREAMS)
    return next((captured for captured in found if type(captured) is CapturedOutput), None)


def end() -> None:
    """Put the process's streams back."""
    for name in _STREAMS:
        stream = getattr(sys, name)
        if type(captured := getattr(stream, "captured", None)) is CapturedOutput:
            setattr(captured, name, stream.getvalue())
            setattr(sys, name, getattr(sys, f"__{name}__"))
