"""Keeps a copy of one kind of object up to date, through a list and then a watch."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...formats.errors import PreemptError
from ...transport import NoAnswerError
from ...transport.kubernetes.api import Api, ApiError, Json

log = logging.getLogger(__name__)
T = TypeVar("T")
_ROUND = 45  # Seconds of one request. A connection that died while a laptop slept shows this late.
_UNUSED = 120.0
_EXPIRED = 410


class Watch(Generic[T]):
    """A thread that keeps a copy of one kind of object.

    `parse` gives an object's group and its value, or None for one that is of no interest.
    """

    def __init__(
        self,
        api: Api,
        kind: str,
        parse: Callable[[Json], tuple[str, T] | None],
        on_removal: Callable[[T], object] = lambda value: None,
        **query: Any,
    ) -> None:
        self._api = api
        self._kind = kind
        self._parse = parse
        self._on_removal = on_removal
        self._query = query
        self._lock = threading.Lock()
        self._groups: dict[str, dict[str, T]] = {}
        self._settled = threading.Event()
        self._trouble = ""
        self._asked = 0.0
        self._thread: threading.Thread | None = None

    def of(self, group: str) -> list[T]:
        """The values in one group. Raises NoAnswerError while the copy may be out of date."""
        with self._lock:
            self._asked = time.monotonic()
            if not self._thread:
                self._settled.clear()
                self._thread = threading.Thread(target=self._run, name=self._kind, daemon=True)
                self._thread.start()
        if not self._settled.wait(15) or self._trouble:
            raise NoAnswerError(self._trouble or f"No answer from {self._api.name}.")
        with self._lock:
            return list(self._groups.get(group, {}).values())

    def _is_wanted(self) -> bool:
        with self._lock:
            if time.monotonic() - self._asked > _UNUSED:
                self._thread = None
            return bool(self._thread)

    def _run(self) -> None:
        version, pause = "", 0.0
        while self._is_wanted():
            began = time.monotonic()
            try:
                version = self._follow(version or self._list())
            except Exception as error:  # Every job on the cluster depends on this thread.
                if not isinstance(error, PreemptError):
                    log.exception("The watch of %s failed", self._kind)
                version = ""
                if not (isinstance(error, ApiError) and error.status == _EXPIRED):
                    self._trouble = str(error)
                    self._settled.set()
            pause = min(max(0.2, 2 * pause), 10) if time.monotonic() - began < 5 else 0.0
            time.sleep(pause)

    def _list(self) -> str:
        listed = self._api.call("GET", self._api.path(self._kind), **self._query)
        groups: dict[str, dict[str, T]] = {}
        for raw in listed["items"] or ():
            if parsed := self._parse(raw):
                groups.setdefault(parsed[0], {})[raw["metadata"]["name"]] = parsed[1]
        for group, members in self._groups.items():
            for name in members.keys() - groups.get(group, {}).keys():
                self._on_removal(members[name])
        with self._lock:
            self._groups = groups
        return str(listed["metadata"]["resourceVersion"])

    def _follow(self, version: str) -> str:
        changes = self._api.watch(self._kind, _ROUND, resourceVersion=version, **self._query)
        self._trouble = ""
        self._settled.set()
        for change in changes:
            raw = change["object"]
            if change["type"] == "ERROR":
                raise ApiError(raw.get("code", 0), raw.get("message", ""))
            version = raw["metadata"]["resourceVersion"]
            if change["type"] != "BOOKMARK" and (parsed := self._parse(raw)):
                self._apply(raw["metadata"]["name"], *parsed, removed=change["type"] == "DELETED")
        return version

    def _apply(self, name: str, group: str, value: T, removed: bool) -> None:
        if removed:
            self._on_removal(value)
        with self._lock:
            members = self._groups.setdefault(group, {})
            members[name] = value
            if removed:
                del members[name]
            if not members:
                del self._groups[group]
