"""Brings the pods of a job of several nodes together, through their volume.

Kubernetes replaces one pod at a time, and the others live on. So each attempt is a round: the other
pods each leave a call, the first pod answers them all at once, and a round is over when the first
pod withdraws its answer or another pod's call shows a new life.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

from ...formats.json_files import read_json, write_json
from ..launcher.rank_launcher import NODE
from .pod_config import POD_ADDRESS, PodConfig


class Rendezvous:
    """The files through which a job's pods agree to start a round: one attempt with all of them."""

    def __init__(self, config: PodConfig) -> None:
        self._folder = config.folder / "rounds" / config.tag
        self._folder.mkdir(parents=True, exist_ok=True)
        self._nodes = int(config.settings["nodes"])
        self._life = uuid.uuid4().hex
        self._round: dict[str, Any] = {}

    def _read(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            # On NFS, listing the folder shows a new file sooner than asking for it does.
            if name in os.listdir(self._folder):
                return read_json(Path(self._folder, name))
        return {}

    def _calls(self) -> list[dict[str, Any]]:
        return [self._read(f"node-{node}") for node in range(1, self._nodes)]

    def variables(self, node: int) -> dict[str, str]:
        return {NODE: f"{node} {self._round['address']} {self._round['id']}"}

    # The first pod's side.

    def withdraw(self) -> None:
        write_json(self._folder / "round", {"calls": self._read("round").get("calls", [])})

    def open(self, python: str) -> list[int]:
        """Returns the nodes that are still missing. With none, the round has begun."""
        calls, answered = self._calls(), self._read("round").get("calls", [])
        missing = [n for n, call in enumerate(calls, 1) if not call or call in answered]
        if not missing:
            self._round = {"id": uuid.uuid4().hex, "calls": calls, "python": python}
            self._round["address"] = os.environ[POD_ADDRESS]
            write_json(self._folder / "round", self._round)
        return missing

    def has_lost_a_node(self) -> bool:
        pairs = zip(self._calls(), self._round["calls"])
        return any(now and now["life"] != then["life"] for now, then in pairs)

    # The other pods' side.

    def call(self, node: int, afresh: bool) -> None:
        """`afresh` says that this node has dropped out of the round that it was in."""
        self._life = uuid.uuid4().hex if afresh else self._life
        self._call = {"life": self._life, "turn": uuid.uuid4().hex}
        write_json(self._folder / f"node-{node}", self._call)

    def answer(self) -> str | None:
        """The job's interpreter, once there is a round for this node."""
        self._round = self._read("round")
        return self._round.get("python") if self._call in self._round.get("calls", []) else None

    def was_passed_over(self) -> bool:
        """The round that answered this node's call has been withdrawn already."""
        return self._call in self._round.get("calls", []) and "id" not in self._round

    def is_over(self) -> bool:
        now = self._read("round")
        return bool(now) and now.get("id") != self._round["id"]
