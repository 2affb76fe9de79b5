"""Append-only JSON Lines: how the runner reports."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from .json_files import FORMAT
from .secrets import Secrets


class EventLog:
    def __init__(self, path: Path, secrets: Secrets | None = None) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._secrets = secrets or Secrets()
        self._torn = False

    def emit(self, event: str, **fields: Any) -> None:
        record = {"format": FORMAT, "event": event, "time": time.time(), **self._hide(fields)}
        line = b"\n" * self._torn + json.dumps(record).encode() + b"\n"
        try:
            self._torn = os.write(self._descriptor, line) < len(line)
        except OSError:  # A full disk loses a report; it must not end the job.
            self._torn = True

    def close(self) -> None:
        os.close(self._descriptor)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._hide(item) for key, item in value.items()}
        return self._secrets.hide(value) if isinstance(value, str) else value


def read_events(path: Path, offset: int = 0, about: int = -1) -> tuple[list[dict[str, Any]], int]:
    """The whole lines after `offset`, and the offset after them. Torn lines are skipped.

    `about` is how many bytes to read, if not all.
    """
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(about) + file.readline()
    except FileNotFoundError:
        return [], offset
    data = data[: data.rfind(b"\n") + 1]
    events = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            event = json.loads(line)
            moment = event.get("time") if isinstance(event, dict) else None
            if isinstance(moment, (int, float)) and 0 <= moment < 1e11:
                events.append(event)
    return events, offset + len(data)
