"""Append-only JSON Lines files, through which the runner reports. `events` lists what they hold.

A line is an object with `format`, `event`, `time` and the event's fields. It may come from another
release or from a worker that cannot be trusted, so reading checks each field's type.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from .json_files import FORMAT
from .secrets import Secrets

_BLOCK = 1 << 16
_LARGEST_NUMBER = 1e18
_LATEST_TIME = 1e11


class Event(Protocol):
    """A named tuple that is registered with `event`."""

    def _asdict(self) -> dict[str, Any]: ...


class EventSink(Protocol):
    """Whatever takes events: a log, or the connection to the rank that writes the log."""

    def emit(self, event: Event) -> None: ...


class Logged(NamedTuple):
    """An event as it is read back. One of a kind that this release does not know is None."""

    time: float
    event: Event | None


class _Field(NamedTuple):
    name: str
    kind: type
    is_optional: bool


E = TypeVar("E", bound=Event)

_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, dict)}
_NAMES: dict[type, str] = {}
_KINDS: dict[str, tuple[type, list[_Field]]] = {}


class event:
    """Registers a named tuple as the event of this name. The name and the fields are stored."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, kind: type[E]) -> type[E]:
        fields = []
        # Python 3.9 cannot evaluate `int | None`, so the annotations are read as text.
        for name, annotation in kind.__annotations__.items():
            text = annotation.__forward_arg__
            base = text.split()[0].partition("[")[0]
            fields.append(_Field(name, _TYPES[base], text.endswith("| None")))
        _NAMES[kind] = self._name
        _KINDS[self._name] = kind, fields
        return kind


def event_kinds() -> dict[str, type]:
    """Each event's class by its stored name, for the modules of events that have been imported."""
    return {name: kind for kind, name in _NAMES.items()}


class EventLog:
    """Appends events to a file, with the values of secrets taken out."""

    def __init__(self, path: Path, secrets: Secrets | None = None) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._secrets = secrets or Secrets()
        self._torn = False

    def emit(self, event: Event) -> None:
        """Append one event. A full disk loses it, and does not end the job."""
        head = {"format": FORMAT, "event": _NAMES[type(event)], "time": time.time()}
        fields = {name: self._secrets.hide_within(v) for name, v in event._asdict().items()}
        line = json.dumps({**head, **fields}).encode() + b"\n"
        if self._torn:
            line = b"\n" + line
        try:
            self._torn = os.write(self._descriptor, line) < len(line)
        except OSError:
            self._torn = True

    def close(self) -> None:
        os.close(self._descriptor)


def read_events(path: Path, offset: int = 0, about: int = -1) -> tuple[list[Logged], int]:
    """Read the whole lines after `offset`, and return their events and the offset after them.

    `about` is roughly how many bytes to read, if not all. Torn and damaged lines are skipped.
    """
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(about) + file.readline()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return [], offset
    data = data[: data.rfind(b"\n") + 1]
    records = filter(_has_a_time, _decode(data.decode(errors="replace").split("\n")[:-1]))
    events: list[Logged] = []
    for name, run in itertools.groupby(records, operator.methodcaller("get", "event")):
        events += _events(name, list(run))
    return events, offset + len(data)


def stream_events(path: Path, offset: int = 0) -> Iterator[Logged]:
    """All events of a file of any size, read a block at a time."""
    while True:
        events, end = read_events(path, offset, _BLOCK)
        yield from events
        if end == offset:
            return
        offset = end


def events_of_kind(path: Path, kind: type[E]) -> list[E]:
    """A file's events of one kind, oldest first."""
    return [logged.event for logged in stream_events(path) if isinstance(logged.event, kind)]


def _decode(lines: list[str]) -> list[Any]:
    """The values of the lines that are JSON. One call for all is twice as quick as one for each."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(values := json.loads(f"[{','.join(lines)}]")) == len(lines):
            return values
    values = []
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            values.append(json.loads(line))
    return values


def _has_a_time(record: Any) -> bool:
    moment: Any = record.get("time") if type(record) is dict else None
    return type(moment) in (float, int) and 0 <= moment < _LATEST_TIME


def _events(name: Any, records: list[dict[str, Any]]) -> Iterable[Logged]:
    """Records of one kind, checked a field at a time, since a job may log millions in a row."""
    times = [record["time"] for record in records]
    if type(name) is not str or name not in _KINDS:
        return [Logged(moment, None) for moment in times]
    kind, fields = _KINDS[name]
    if not fields:
        return [Logged(moment, kind()) for moment in times]
    return map(Logged, times, map(kind, *[_column(records, field) for field in fields]))


def _column(records: list[dict[str, Any]], field: _Field) -> list[Any]:
    name = field.name
    values: list[Any] = [record.get(name) for record in records]
    is_a_number = field.kind in (int, float)
    is_of_its_type = set(map(type, values)) == {field.kind}
    if is_of_its_type and (not is_a_number or sum(map(abs, values)) < _LARGEST_NUMBER):
        return values
    return [_checked(value, field) for value in values]


def _checked(value: Any, field: _Field) -> Any:
    """A value of the wrong type counts as absent: None where that is allowed, or else empty."""
    given = type(value)
    if given is int or given is float:
        if abs(value) < _LARGEST_NUMBER and field.kind in (given, float):
            return value
    elif given is field.kind:
        return value
    return None if field.is_optional else field.kind()
