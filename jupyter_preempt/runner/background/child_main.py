"""What runs in a child process of the job's, so that it can rest, be saved, and be started again.

The child's work is an activity in its main thread. Another thread answers the parent's requests.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any, NamedTuple

from ..flow import frames, iterators
from ..state import loose_packs, rng, written_files
from ..state.handles import Handles
from ..state.loose_packs import LoosePack
from ..state.packing import Packer, Packing
from ..state.registry import UnsaveableError
from ..state.unpacking import Purpose, Unpacking
from ..system import forked_memory
from ..system.parent_signals import obey_only_parent
from . import activities, ownership, pipes, threads, tracked_code, waits
from .activities import Activity, State

HALT, PACK, RELEASE = "halt", "pack", "release"
_GLANCE = 0.5  # Seconds between two looks whether the parent is still there.


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return True
    return False


class Failure(NamedTuple):
    """An answer: why the child cannot be saved, and whether that may pass by itself."""

    reason: str
    passes: bool


class ChildMain:
    """Takes the place of a process's `run`.

    `shared` are the objects that it has in common with its parent. Its pack refers to them by number.
    """

    def __init__(
        self, call: Any, name: str, shared: list[Any], control: Any, saved: LoosePack | None
    ) -> None:
        self.call, self.name, self.shared = call, name, shared
        self.control, self.saved = control, saved
        self.parent = os.getpid()
        self.namespace: Any = None

    def __call__(self) -> None:
        obey_only_parent(self.parent)
        waits.install()
        pipes.install()
        self.namespace = frames.notebook()
        self.inherited_files = set(written_files.by_this_process())
        iterators.handles = Handles(self.namespace)
        activity = self.activity = Activity(None, self.call, self.name)
        activity.state = State.BUSY
        if self.saved:
            self._load()
        threading.Thread(target=self._answer, name="preempt", daemon=True).start()
        with activity.running():
            tracked_code.run(activity, of_a_library=True)

    def _answer(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                while not self.control.poll(_GLANCE):
                    if _has_ended(self.parent):
                        os._exit(1)  # A resume starts another in its place.
                request = self.control.recv()
                if request == RELEASE:
                    activities.release()
                    continue
                try:
                    answer = self._halt() if request == HALT else self._pack()
                except UnsaveableError as error:
                    answer = Failure(str(error), error.ready is not None)
                except Exception as error:  # The parent must not be left waiting.
                    answer = Failure(f"{self.name} cannot be saved ({error!r})", False)
                self.control.send(answer)

    def _halt(self) -> Any:
        activities.halt()
        if self.activity.state is State.DONE:
            raise UnsaveableError(f"{self.name} is ending", ready=lambda: True)
        if any(map(threads.runs_the_users_code, threading.enumerate())):
            raise UnsaveableError(f"{self.name} has threads of its own")
        return None

    def _pack(self) -> Any:
        ends = {n: end for n, end in enumerate(self.shared) if pipes.is_an_end(end)}
        open_ends = [n for n, end in ends.items() if not end.closed]
        packing = Packing(self.namespace, handles=iterators.handles)
        packing.anchored = {id(value): number for number, value in enumerate(self.shared)}
        homes = ownership.globals_used_around(self.call)
        variables = {key: home[key[1]] for key, home in homes.items()}
        activity = self.activity
        try:
            try:
                packer = self._packed(
                    packing, tracked_code.saved_frames(activity), variables, open_ends
                )
            except UnsaveableError:
                stack = tracked_code.saved_frames(activity, packing)
                packer = self._packed(packing, stack, variables, open_ends)
            is_shared = forked_memory.shared_test()
            if any(span.size and is_shared(span.address) for span in packer.every_span()):
                raise UnsaveableError("keeps a view of memory that it shares with the job")
            written = set(written_files.by_this_process()) - self.inherited_files
            if packer.found.get("handle") or written:
                raise UnsaveableError("holds a connection, or a file that is open for writing")
        except UnsaveableError as error:
            raise activity.cannot_be_saved(error) from None
        return loose_packs.take(packer), {n: pipes.unread_at(ends[n]) for n in open_ends}

    def _packed(self, packing: Packing, *state: Any) -> Packer:
        return Packer(packing).add((*state, sorted(self.activity.reach.leading), rng.capture()))

    def _load(self) -> None:
        assert self.saved
        unpacking = Unpacking(self.namespace, Purpose.RESUME, handles=iterators.handles)
        unpacking.anchored = self.shared.__getitem__
        stack, variables, open_ends, leading, streams = loose_packs.reader(
            unpacking, self.saved
        ).load()
        self.saved = None
        for (module, name), value in variables.items():
            (self.namespace if module == "__main__" else vars(sys.modules[module]))[name] = value
        unpacking.finish()
        kept = [self.shared[number] for number in open_ends]
        pipes.close_all_but(kept, self.shared)
        tracked_code.restore_frames(self.activity, leading, stack)
        rng.restore(streams)
