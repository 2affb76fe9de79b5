"""The ranks' own line to each other, apart from the one that they train over.

Their states fit together when each rank has made the same number of collective calls. So a rank that
wants a checkpoint waits, and the others stop at their next step's end. A rank that sees another get
ahead goes on and tries at its next one, since the other may be waiting for it in a collective.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ...formats.errors import PreemptError
from ...formats.event_log import Event
from ...formats.events import Errored, Warned

ADDRESS = "JUPYTER_PREEMPT_TEAM"  # The host, the port and the key.
_PATIENCE = 600.0


class Moment(enum.IntEnum):
    """Where a rank is. All ranks must be at the same kind of place."""

    STEP = 0
    BEFORE_A_LIBRARY = 1
    INSIDE = 2


def listen(host: str, port: int, key: str, count: int) -> Callable[[], list[Any]]:
    """Opens the port. The function that it returns waits for `count` callers who know the key."""
    from multiprocessing import AuthenticationError, connection

    listener = connection.Listener((host, port), backlog=128, authkey=key.encode())

    def accept() -> list[Any]:
        lines: list[Any] = []
        with listener:
            while len(lines) < count:
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    lines.append(listener.accept())
        return lines

    return accept


def dial(host: str, port: int, key: str) -> Any:
    from multiprocessing import connection

    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return connection.Client((host, port), authkey=key.encode())
        except OSError as error:
            if time.monotonic() > deadline:
                raise PreemptError(f"Cannot reach the first node at {host}: {error}") from None
            time.sleep(0.05)


def collectives() -> int:
    """How many this process has begun."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    count = 0
    for group in list(getattr(getattr(c10d, "_world", None), "pg_map", ())):
        with contextlib.suppress(RuntimeError):  # A backend that does not count.
            count += group._get_sequence_number_for_group()
    return count


class RankCoordinator:
    @classmethod
    def join(
        cls, wake: Callable[[], object], report: Callable[..., object]
    ) -> RankCoordinator | None:
        """`wake` asks the job to stop at its next step's end. Rank 0 gets the others' `report`s."""
        address = os.environ.pop(ADDRESS, None)
        return cls(*address.split(), wake=wake, report=report) if address else None

    def __init__(
        self, host: str, port: str, key: str, *, wake: Any, report: Callable[..., object]
    ) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.wanted = False
        self.over = False  # A rank has come to the end of the cell.
        self._wake = wake
        if not self.rank:
            alone = os.environ["NNODES"] == "1"
            hub = _Hub(listen(host if alone else "", int(port), key, self.size), report)
            threading.Thread(target=hub.serve, daemon=True).start()
        self._line = dial(host, int(port), key)
        self._sending = threading.Lock()
        self._answers: dict[str, queue.SimpleQueue[Any]] = collections.defaultdict(
            queue.SimpleQueue
        )
        self._send(self.rank)
        threading.Thread(target=self._hear, daemon=True).start()

    def _send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # The guard is about to end this rank.
            self._line.send(message)

    def _hear(self) -> None:
        told = -1
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self.wanted and (count := collectives()) != told:
                    told = count
                    self._send(("count", count))
                if not self._line.poll(0.005 if self.wanted else None):
                    continue
                topic, answer = self._line.recv()
                if topic == "wanted":
                    self.wanted, told = True, -1
                    self._wake()
                    continue
                if topic == "meet" and answer is not False:
                    self.wanted, self.over = False, answer is None
                self._answers[topic].put(answer)

    def _ask(self, kind: str, topic: str, *content: Any) -> Any:
        answers = self._answers[topic]
        self._send((kind, topic, *content))
        return answers.get()

    def meet(self, moment: Moment) -> bool:
        """Whether all ranks have stopped for a checkpoint."""
        return not self.over and bool(self._ask("meet", "meet", (collectives(), int(moment))))

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Each rank's value, once all have given theirs."""
        return self._ask("gather", topic, value)

    def emit(self, event: Event) -> None:
        """In place of the event log, which is rank 0's."""
        if isinstance(event, (Warned, Errored)):
            self._ask("report", "report", event)


class _Hub:
    def __init__(self, accept: Callable[[], list[Any]], report: Callable[..., object]) -> None:
        self._accept = accept
        self._report = report
        self._lines: dict[int, Any] = {}
        self._waiting: dict[int, tuple[int, int]] = {}
        self._counts: dict[int, int] | None = None  # Set while a checkpoint is wanted.
        self._given: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def serve(self) -> None:
        from multiprocessing.connection import wait

        with contextlib.suppress(EOFError, OSError):  # A rank has died, which the guard sees too.
            ranks = {line: line.recv() for line in self._accept()}
            self._lines = {rank: line for line, rank in ranks.items()}
            while True:
                ready: list[Any] = wait(list(ranks))
                for line in ready:
                    kind, *content = line.recv()
                    getattr(self, f"_on_{kind}")(ranks[line], *content)
                    self._decide()

    def _to_all(self, topic: str, answer: Any = None) -> None:
        for line in self._lines.values():
            line.send((topic, answer))

    def _on_report(self, rank: int, topic: str, event: Event) -> None:
        self._report(rank, event)
        self._lines[rank].send((topic, None))

    def _on_gather(self, rank: int, topic: str, value: Any) -> None:
        self._given[topic][rank] = value
        if len(self._given[topic]) == len(self._lines):
            self._to_all(topic, [given for _, given in sorted(self._given.pop(topic).items())])

    def _on_count(self, rank: int, count: int) -> None:
        if self._counts is not None:
            self._counts[rank] = count

    def _on_meet(self, rank: int, topic: str, place: tuple[int, int]) -> None:
        if self._counts is None:
            self._counts = {}
            self._to_all("wanted")
        self._waiting[rank], self._counts[rank] = place, place[0]

    def _decide(self) -> None:
        if not self._waiting or self._counts is None:
            return
        over = bool(self._given.get("end"))
        front = max(*self._waiting.values(), (max(self._counts.values()), 0))
        for rank in [r for r, place in self._waiting.items() if over or place < front]:
            del self._waiting[rank]
            self._lines[rank].send(("meet", None if over else False))
        if len(self._waiting) == len(self._lines):
            self._waiting, self._counts = {}, None
            self._to_all("meet", True)
