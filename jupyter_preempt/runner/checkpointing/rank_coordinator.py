"""Gets the ranks of a distributed job to take each checkpoint at the same point.

The ranks talk over sockets of their own, through a hub in rank 0, and never over the process group
that they train with. Their states fit together when each has made the same number of collective
calls. So a rank that wants a checkpoint waits, and the others stop at their next step's end. A rank
that sees another get ahead goes on and tries again after its next step, since the other may be
waiting for it in a collective.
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
    """The kind of place at which a rank has stopped. A checkpoint needs all at the same kind."""

    STEP = 0
    BEFORE_A_LIBRARY = 1
    INSIDE = 2


def listen(host: str, port: int, key: str, count: int) -> Callable[[], list[Any]]:
    """Open the port. Returns a function that waits for `count` callers who know the key."""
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
    """Connect to a port that `listen` opens, waiting up to ten minutes for it."""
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
    """How many of torch's collective calls this process has begun."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    count = 0
    for group in list(getattr(getattr(c10d, "_world", None), "pg_map", ())):
        with contextlib.suppress(RuntimeError):  # A backend that does not count.
            count += group._get_sequence_number_for_group()
    return count


class RankCoordinator:
    """One rank's connection to the others, for agreeing on checkpoints and exchanging values."""

    @classmethod
    def join(
        cls, wake: Callable[[], object], report: Callable[..., object]
    ) -> RankCoordinator | None:
        """Connect to the other ranks. None in a job of one process.

        `wake` is called when another rank wants a checkpoint. On rank 0, `report` is called with
        the others' warnings and errors.
        """
        address = os.environ.pop(ADDRESS, None)
        return cls(*address.split(), wake=wake, report=report) if address else None

    def __init__(
        self, host: str, port: str, key: str, *, wake: Any, report: Callable[..., object]
    ) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.wanted = False  # Some rank is waiting for a checkpoint.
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
        with self._sending, contextlib.suppress(OSError):  # The attempt is about to be ended.
            self._line.send(message)

    def _hear(self) -> None:
        """In a thread: receive from the hub, and send it `collectives` while a rank waits."""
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
                    self.wanted = True
                    told = -1
                    self._wake()
                    continue
                if topic == "meet" and answer is not False:
                    # True: all have met. None: a rank has ended. (False: go on and try again.)
                    self.wanted = False
                    self.over = answer is None
                self._answers[topic].put(answer)

    def _ask(self, kind: str, topic: str, *content: Any) -> Any:
        answers = self._answers[topic]
        self._send((kind, topic, *content))
        return answers.get()

    def meet(self, moment: Moment) -> bool:
        """Ask for a checkpoint and wait. True once all ranks have stopped, False if this must go on."""
        return not self.over and bool(self._ask("meet", "meet", (collectives(), int(moment))))

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Wait until every rank has given a value for `topic`, and return them in rank order."""
        return self._ask("gather", topic, value)

    def emit(self, event: Event) -> None:
        """Send a warning or an error to rank 0, which has the event log. Other events are dropped."""
        if isinstance(event, (Warned, Errored)):
            self._ask("report", "report", event)


class _Hub:
    """Serves all ranks from a thread of rank 0. A message of kind `x` goes to `_on_x`."""

    def __init__(self, accept: Callable[[], list[Any]], report: Callable[..., object]) -> None:
        self._accept = accept
        self._report = report
        self._lines: dict[int, Any] = {}
        self._waiting: dict[int, tuple[int, int]] = {}
        self._counts: dict[int, int] | None = None  # Set while a checkpoint is wanted.
        self._given: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def serve(self) -> None:
        from multiprocessing.connection import wait

        with contextlib.suppress(EOFError, OSError):  # A rank has died, and the attempt will end.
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
        self._waiting[rank] = place
        self._counts[rank] = place[0]

    def _decide(self) -> None:
        """Send on the waiting ranks that are behind, and release all once they are at one place."""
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
