"""Notes what the kernel runs. It is on the path of every cell, so it analyses nothing itself."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import inspect
import os
import re
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...runner.state import rng
from ...runner.state.definitions import is_code, is_constant
from ...runner.state.library_watch import LibraryWatch, is_a_setting
from ...runner.system.import_hooks import when_imported
from . import quick_look
from .file_watch import FileActivity, FileWatch
from .torch_watch import TorchActivity, TorchWatch

_LACKS_A_GPU = re.compile(r"CUDA|NVIDIA|GPU|bf16/gpu")
# What a GPU's generators would start from: a seed or a pulled job's states. See `rng.pending_gpu_seed`.
Seeding = tuple[int | list[bytes], object]


def _torch_defaults() -> tuple[str, bool]:
    """The dtype of a new tensor, and whether gradients are on."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "get_default_dtype"):
        return "float32", True
    return str(torch.get_default_dtype()).removeprefix("torch."), torch.is_grad_enabled()


@dataclass
class Run:
    """One top-level statement's execution."""

    random: dict[str, Any]  # The generators before it.
    cwd: str
    began: float = field(default_factory=time.time)
    torch_defaults: tuple[str, bool] = field(default_factory=_torch_defaults)
    drew: tuple[str, ...] = ()
    rebound: frozenset[str] = frozenset()  # The names in it that it has bound to other objects.
    # Other names that it has bound, as through `exec`, `globals()` or `%run`.
    rebound_by_name: frozenset[str] = frozenset()
    seconds: float = 0.0
    failed: bool = False
    failed_on_a_device: bool = False  # Its error speaks of one that the kernel lacks.
    random_after: dict[str, Any] = field(default_factory=dict)
    # What torch had last been seeded with for a GPU that it had not started, before it and after.
    seeding: Seeding | None = None
    seeding_after: Seeding | None = None
    seen: TorchActivity = field(default_factory=TorchActivity)
    files: FileActivity = field(default_factory=FileActivity)
    # The libraries in which it has changed something.
    set_up: set[str] = field(default_factory=set)


@dataclass
class Cell:
    """A cell that the kernel has run, or a note that a job was submitted or pulled."""

    number: int
    text: str
    id: str | None = None
    runs: list[Run] | None = None  # None: it ran before the extension was loaded.
    setup: bool = False  # Recorded by `%%preempt_setup`, and never run here.
    first_line: int = 1
    reported: int = 0  # So many of its statements are in an earlier entry.
    pulled: tuple[str, ...] = ()  # Not code: `pull` bound these names.
    pulling: TorchActivity | None = None
    took_random_states: bool = False  # That pull did.
    submitted: str = ""  # Not code: the id of a job that was submitted at this point.


@dataclass
class Recorder:
    """Hooks into IPython to record each cell, and the random states around each statement."""

    shell: Any
    learn_sources: Callable[[Recorder], None]  # A snapshot saves functions as their source.
    kernel: str = field(default_factory=lambda: uuid.uuid4().hex)
    cells: list[Cell] = field(default_factory=list)  # Those that have finished, in that order.
    running: list[Cell] = field(default_factory=list)
    analysis: Any = None  # Kept here by `history`.
    torch: TorchWatch = field(default_factory=TorchWatch)
    _files: FileWatch = field(default_factory=FileWatch)
    go_on_from: tuple[str, str] | None = None  # A cell's id, and the job that its card has chosen.
    _seeding: Seeding | None = None
    _pending_seed: Seeding | None = None
    _random: dict[str, Any] = field(default_factory=dict)
    _number: int = 0

    def start(self) -> None:
        """Install the hooks, and take the cells that ran before from IPython's history."""
        earlier = (
            list(self.shell.history_manager.input_hist_raw) if self.shell.history_manager else []
        )
        self.cells += [Cell(n, text) for n, text in enumerate(earlier) if text and n > self._number]
        self._number = max(self._number, len(earlier) - 1)
        self.shell.events.register("pre_run_cell", self._before)
        self.shell.events.register("post_run_cell", self._after)
        self.torch.start(lambda: self.learn_sources(self))
        when_imported("torch", self._files.install)
        run_code = self.shell.run_code

        # IPython has no event for a statement, but runs each one through this method.
        async def recorded(code: Any, *args: Any, **keywords: Any) -> Any:
            runs = self.running[-1].runs if self.running else None
            if runs is None:
                return await run_code(code, *args, **keywords)
            run = self.snapshot()
            began = time.monotonic()
            runs.append(run)
            variables = self.shell.user_ns
            before = {name: id(variables.get(name, code)) for name in code.co_names}
            stamps = _stamps_of(variables) if _may_bind_by_name(code, variables) else None
            watch = LibraryWatch(run.cwd)
            watching = (
                watch.watching() if _may_set_up(code, variables) else contextlib.nullcontext()
            )
            files = self._files.statement(run.cwd, run.files, code.co_names, variables)
            with self.torch.statement(code, variables, run.seen), files, watching:
                run.failed = run.seen.failed = bool(await run_code(code, *args, **keywords))
            error = str(getattr(sys, "last_value", "")) if run.failed else ""
            run.failed_on_a_device = bool(_LACKS_A_GPU.search(error))
            run.set_up = watch.changed
            run.rebound = frozenset(n for n in before if id(variables.get(n, code)) != before[n])
            if stamps is not None:
                differing = _stamps_of(variables).items() - stamps.items()
                run.rebound_by_name = frozenset(name for name, _ in differing) - before.keys()
            run.seconds = time.monotonic() - began
            run.random_after = self._generators()
            run.seeding_after = self._latest_seeding()
            run.drew = tuple(
                n for n, state in run.random.items() if run.random_after.get(n) is not state
            )
            return run.failed

        self.shell.run_code = recorded

    def stop(self) -> None:
        """Remove the hooks."""
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)
        vars(self.shell).pop("run_code", None)
        self.running.clear()
        self.torch.is_on = False

    def snapshot(self) -> Run:
        """The working directory and the random states at this moment."""
        try:
            cwd = os.getcwd()
        except OSError:
            cwd = ""
        return Run(self._generators(), cwd, seeding=self._latest_seeding())

    def _latest_seeding(self) -> Seeding | None:
        """Torch's pending GPU seed, as the same object for as long as torch is not seeded again."""
        pending = rng.pending_gpu_seed()
        if pending != self._pending_seed:
            self._seeding = self._pending_seed = pending
        return self._seeding

    def take_random_states(self, states: dict[str, Any]) -> None:
        """Go on from a pulled job's states. A GPU's are kept for the next job, if none is in use."""
        self._latest_seeding()
        gpu = None if "cuda" in rng.global_streams() else states.pop("cuda", None)
        rng.restore(states)
        if gpu:
            self._seeding = gpu, object()
        if self.running and (runs := self.running[-1].runs):  # The pull itself has drawn nothing.
            runs[-1].random, runs[-1].seeding = self._generators(), self._seeding

    def _generators(self) -> dict[str, Any]:
        """Capture the random states. Unchanged ones are shared, so a long session keeps few."""
        known = self._random
        states = rng.capture()
        if states != known:
            self._random = {n: known[n] if known.get(n) == s else s for n, s in states.items()}
        return self._random

    @property
    def number(self) -> int:
        """The running cell's execution count."""
        return self.running[-1].number if self.running else self._number + 1

    def _before(self, info: Any) -> None:
        history = self.shell.history_manager
        if self.running:  # `%%capture` runs its body as a cell.
            self.running.append(Cell(self.number, info.raw_cell, runs=[], first_line=2))
            return
        counted = info.store_history and history
        self._number = len(history.input_hist_raw) if counted else self._number + 1
        self.running.append(Cell(self._number, info.raw_cell, getattr(info, "cell_id", None), []))

    def _after(self, result: Any) -> None:
        if self.running:
            self.cells.append(self.running.pop())

    def add(self, cell: Cell) -> None:
        """Add an entry after what the running cell has done so far."""
        if self.running and (runs := self.running[-1].runs):
            current = self.running[-1]
            self.cells.append(dataclasses.replace(current, runs=runs[:-1]))
            current.reported = len(runs) - 1
        self.cells.append(cell)

    def take_job_to_go_on_from(self) -> str | None:
        """The failed job that the running cell is to go on from, for this one run of it."""
        asked, self.go_on_from = self.go_on_from, None
        return asked[1] if asked and self.running and self.running[0].id == asked[0] else None

    def catch_up(self) -> None:
        """Record the statements that the running cell has finished so far."""
        self.add(Cell(self.number, ""))


def _may_bind_by_name(code: Any, variables: dict[str, Any]) -> bool:
    if "run_line_magic" in code.co_names:
        return "run" in code.co_consts
    reached = quick_look.reached_from(quick_look.names_in(code), variables)
    return "exec" in reached or bool(reached & quick_look.GIVE_THE_NAMESPACE)


def _stamps_of(variables: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """A new number may get the address of the one that it replaces, so its hash counts too."""
    return {
        name: (id(value), hash(value) if is_constant(value) else 0)
        for name, value in quick_look.user_variables(variables).items()
    }


def _may_set_up(code: Any, variables: dict[str, Any]) -> bool:
    """Whether a statement may call a library for its effect, and hands it none of the user's data."""
    operations = set(code.co_code[::2])
    defines = dis.opmap["MAKE_FUNCTION"] in operations or dis.opmap["FOR_ITER"] in operations
    if dis.opmap["STORE_NAME"] in operations and not defines:
        return False
    used = [variables[name] for name in code.co_names if name in variables]
    is_awaited = code.co_flags & inspect.CO_COROUTINE
    return any(map(is_code, used)) and all(map(is_a_setting, used)) and not is_awaited


def this_notebook() -> str:
    """The notebook's path, as the server gave it when the kernel started, or ""."""
    name = os.environ.get("JPY_SESSION_NAME", "")
    return name if name.endswith(".ipynb") else ""


active: Recorder | None = None  # Set while the extension is loaded.
