"""`preempt.loop`: checkpoints for code that the runner does not rewrite.

The program runs again from its top. Each loop that had finished then only loads its final state,
and the one that was under way loads its state and goes on.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sized
from types import FrameType
from typing import Any

from ...formats.checkpoint_details import (
    DIGESTS,
    EXPLICIT_LOOP,
    MADE_BY_SET_UP,
    RUN_FOLDERS,
    SET_UP,
    Details,
)
from ...formats.checkpoints import Checkpoint
from ...formats.errors import PreemptError
from ..checkpointing import job_files
from ..checkpointing.attempt import Attempt, CheckpointContent
from ..flow.iterators import DONE, Samples
from ..state import files_in_place, open_files, rng, temporary_state, unsaved_files
from ..state.clocks import CLOCKS, JobClocks
from ..state.groups import can_change
from ..state.memory import Blob, Part, Places, data_of
from ..state.packing import Packer, Packing, device_memory_of
from ..state.registry import fallback_warnings
from ..state.unpacking import Purpose, Unpacker, Unpacking
from ..state.variables import modules_under
from ..system import tracer_requests
from ..verification import glimpses
from . import explicit_budgets
from .apply_edits import update_in_place

ALONE = (
    "preempt.loop() takes no checkpoints in a job of several processes, so after an eviction its "
    "loop starts again. Use a plain `for` loop, which resumes, or save from the ranks with --watch."
)


def check(state: dict[str, Any]) -> None:
    """Raise `TypeError` unless each value can be updated in place."""
    for name, value in state.items():
        if not can_change(value):
            raise TypeError(
                f"preempt.loop() cannot update `{name}` in place: it is a {type(value).__name__}. "
                f"Keep it in a dict, as in `state = {{{name!r}: {name}}}`, and pass that."
            )


def _extract(value: Any) -> Any:
    if stream := rng.stream_of(value):
        return stream.get()
    if hasattr(value, "state_dict"):
        gradients = [p.grad for p in value.parameters()] if hasattr(value, "parameters") else []
        modes = [m.training for m in value.modules()] if hasattr(value, "modules") else []
        return value.state_dict(), gradients, modes
    return value


def _checked(state: dict[str, Any]) -> dict[str, Any]:
    """What a resume is checked by. A `state_dict` may have more, which loading does not give back."""
    return {
        name: list(value.parameters()) if glimpses.is_a_model(type(value)) else value
        for name, value in state.items()
        if glimpses.is_a_model(type(value)) or not hasattr(value, "state_dict")
    }


def _load(target: Any, saved: Any) -> None:
    if saved is target:  # An open file.
        return
    if stream := rng.stream_of(target):
        stream.set(saved)
    elif hasattr(target, "state_dict"):
        state, gradients, modes = saved
        target.load_state_dict(state)
        for parameter, gradient in zip(target.parameters() if gradients else (), gradients):
            parameter.grad = gradient
        for module, training in zip(target.modules() if modes else (), modes):
            module.training = training
    elif hasattr(target, "copy_"):
        target.data.copy_(saved.data)
        target.grad = saved.grad
    elif hasattr(target, "ndim"):
        target[...] = saved
    elif update_in_place(target, saved) is not target:
        raise PreemptError(f"preempt.loop() cannot update a {type(target).__name__} in place.")


def loop(attempt: Attempt, iterable: Iterable[Any], state: dict[str, Any]) -> Iterable[Any]:
    """Wrap `iterable` so that checkpoints of `state` are taken between its items, where possible."""
    if attempt.explicit_loops is None and not attempt.in_tracked_loop:
        # Each rank would write over the others' checkpoints, and all would resume from one's.
        if attempt.coordinator or os.environ.get("WORLD_SIZE", "1") != "1":
            attempt.warn(ALONE)
            return iterable
        attempt.explicit_loops = _Loops(attempt)
    # Inside another loop it is part of that one's step.
    if attempt.explicit_loops is None or attempt.explicit_loops.open:
        return iterable
    caller = sys._getframe(2)
    place = f"{caller.f_code.co_filename.strip('<>')}, line {caller.f_lineno}"
    return attempt.explicit_loops.run(iterable, state, place, caller)


def _numbers_of(caller: FrameType, begun_with: dict[str, int]) -> dict[str, Any]:
    """The variables that the loop has assigned. One that it should have been given shows there."""
    return {n: v for n, v in caller.f_locals.items() if begun_with.get(n) != id(v) and n[:1] != "_"}


class _Loops:
    """Runs a process's `preempt.loop`s, which are told apart by their order."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._packing = Packing(
            vars(sys.modules["__main__"]), attempt.secrets, work=str(attempt.workdir.root)
        )
        tracer_requests.ask(tracer_requests.HIDE, 0)  # The set-up is over.
        if not attempt.manifest.tracked:
            attempt.files.begin_late(attempt.layout.begun(attempt.number))
        self._clocks = JobClocks(attempt.trees, attempt.warn)
        self._finished: dict[str, list[Part]] = {}
        found = attempt.checkpoints.whole(attempt.warn)
        self._resume: Checkpoint | None
        self._name, self._resume = next(
            (f for f in found if EXPLICIT_LOOP in f[1].details), ("", None)
        )
        self.open = False
        self._set_up: Details = {MADE_BY_SET_UP: [], RUN_FOLDERS: {}}

    def _unpacker(self, key: str) -> Unpacker:
        assert self._resume
        attempt = self._attempt
        # The program has defined its classes again, and its objects must keep those.
        unpacking = Unpacking(
            self._packing.namespace,
            Purpose.RESUME,
            attempt.secrets,
            warn=attempt.warn,
            work=self._packing.work,
            places=self._packing.places,
        )
        self._files.resolve_in(unpacking)
        return Unpacker(unpacking, attempt.checkpoints.pieces, self._resume.packs[key])

    def _unpack(self, key: str, state: dict[str, Any]) -> tuple[Samples, Any]:
        """Load a loop's pack. Returns its samples, and a function that updates `state` from it."""
        saved, samples, random = self._unpacker(key).load()
        if set(saved) != set(state):
            raise PreemptError(
                f"The checkpoint has {sorted(saved)}, but preempt.loop() was given {sorted(state)}."
            )
        return samples, functools.partial(self._apply, state, saved, random)

    @staticmethod
    def _apply(state: dict[str, Any], saved: dict[str, Any], random: Any) -> None:
        for name, value in state.items():
            _load(value, saved[name])
        rng.restore(random)

    def _pack(self, state: dict[str, Any], samples: Samples) -> list[Part]:
        saved = {name: _extract(value) for name, value in state.items()}
        self._packing.anchored = self._files.among({})
        packer = Packer(self._packing).add((saved, samples, rng.capture()))
        for warning in fallback_warnings(packer.found.get("type", ())):
            self._attempt.warn(warning)
        return packer.parts()

    def _is_the_users(self, value: Any) -> bool:
        """Whether an object's class is the user's, who then has to name it for its state to last."""
        return type(value).__module__ in ("__main__", *modules_under(str(self._packing.work)))

    def _snapshot(self, key: str, state: dict[str, Any], samples: Samples) -> CheckpointContent:
        attempt = self._attempt
        packs = {**self._finished, key: self._pack(state, samples)}
        files = self._files.pack(Packer(self._packing))
        self._files.refuse_unknown_writers(is_saved=self._is_the_users)
        unsaved_files.check(files, reopened=())
        for warning in files.found.get("warning", ()):
            attempt.warn(warning)
        packs[files_in_place.PACK] = files.parts()
        packs[CLOCKS] = Packer(self._packing).add(self._clocks.capture()).parts()
        details: Details = {**self._set_up, EXPLICIT_LOOP: key}
        if digests := attempt.verifier.digests(lambda: _checked(state), files):
            details[DIGESTS] = digests
        return packs, details

    def run(
        self, iterable: Iterable[Any], state: dict[str, Any], place: str, caller: FrameType
    ) -> Iterator[Any]:
        attempt, resume = self._attempt, self._resume
        key = f"loop {len(self._finished)}"
        self._packing.places = Places.in_order(device_memory_of(state, self._packing))
        named = list(temporary_state.reachable(state))
        self._files = files_in_place.FilesInPlace(named, open_files.in_this_process())
        if resume and resume.details[EXPLICIT_LOOP] != key:
            _, load = self._unpack(key, state)
            load()
            if not self._finished:  # The code between the loops may read what this one has written.
                with self._files.letting_go():
                    attempt.files.put_back(resume, attempt.checkpoints.pieces)
                attempt.opened.move_to_ends()
            self._finished[key] = [
                Blob(attempt.checkpoints.pieces.read(p)) for p in resume.packs[key]
            ]
            return
        samples, iterator = Samples(), iter(iterable)

        if resume:
            self._set_up = job_files.set_up_in(resume)
        else:
            more = attempt.files.note_set_up()
            self._set_up = {
                SET_UP: self._set_up.get(SET_UP, more[SET_UP]),
                MADE_BY_SET_UP: [*self._set_up[MADE_BY_SET_UP], *more[MADE_BY_SET_UP]],
                RUN_FOLDERS: self._set_up[RUN_FOLDERS] if self._finished else more[RUN_FOLDERS],
            }

        snapshot = functools.partial(self._snapshot, key, state, samples)
        if resume:
            wanted, load = self._unpack(key, state)
            while samples.count < wanted.count and (item := next(iterator, DONE)) is not DONE:
                samples.add(item)
            wanted.check(samples, f"The loop at {place}", attempt.warn)
            load()
            with self._files.letting_go():
                attempt.opened.take_back(resume.details["appended"], attempt.warn)
                attempt.files.put_back(resume, attempt.checkpoints.pieces)
            attempt.opened.move_to_ends()
            if files_in_place.PACK in resume.packs:
                self._files.restore(self._unpacker(files_in_place.PACK))
            attempt.verifier.check_restored(resume, lambda: _checked(state), self._packing)
            if CLOCKS in resume.packs:
                explicit_budgets.go_on(self._clocks, self._unpacker(CLOCKS).load(), state, caller)
            attempt.count_on_from(self._name, resume)
            self._resume = None
        attempt.catch_notice()
        attempt.run()
        total = (
            attempt.step - samples.count + len(iterable) if isinstance(iterable, Sized) else None
        )
        attempt.total = lambda: total
        if not resume:  # So that a resume knows what the files were before the loop.
            attempt.save(place, snapshot, block=True)
        self.open = True
        begun_with = {name: id(value) for name, value in caller.f_locals.items()}
        try:
            while (item := next(iterator, DONE)) is not DONE:
                samples.add(item)
                yield item
                attempt.step_counter[0] = attempt.step = attempt.step + 1
                if attempt.step >= attempt.verifier.due:
                    attempt.verifier.sample({**state, **_numbers_of(caller, begun_with)}.items())
                if attempt.step >= attempt.alarm:
                    attempt.save(place, snapshot)
        finally:
            self.open = False
            attempt.verifier.conclude()
            attempt.writer.wait()
            attempt.files.begin_again()
            attempt.report_progress()
            self._finished[key] = [
                Blob(bytes(data_of(part))) for part in self._pack(state, samples)
            ]
