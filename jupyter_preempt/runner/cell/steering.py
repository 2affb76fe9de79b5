"""Runs cells from `preempt exec` inside the job, each between two checkpoints.

The first checkpoint is the way back. If the cell is interrupted, or leaves a state that cannot be
saved, the attempt ends and the next goes on from there. So a change is saved, or has never been.
"""

from __future__ import annotations

import ast
import contextlib
import io
import json
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NoReturn

from ...formats.atomic_files import replacing
from ...formats.events import Steered, SteeringUndone
from ...formats.exits import LEFT_ON_NOTICE
from ..checkpointing.attempt import Attempt
from ..flow.frames import Frame
from ..rewrite import names
from ..state import rng
from ..state.variables import values_in
from . import capturing, display
from .patches import Patches

_LABEL, _LENT = "<the cell>", "<the notebook>"
_LOOK_EVERY = 0.4
_ABANDONED_AFTER = 8.0  # The sender touches its request twice a second.
_TO_FETCH = 5.0
_MOST_TEXT = 1 << 20
_PATIENCE = 15.0  # How long a request waits for a job that cannot take a checkpoint.


class Steering:
    """Serves the requests in the attempt's `exec` folder. Only rank 0 reads and answers them."""

    def __init__(self, job: Attempt) -> None:
        self.is_running_a_cell = False
        self._job = job
        self._folder = job.layout.exec_requests(job.number)
        self._look_at = 0.0
        self._waiting: dict[str, float] = {}  # By name: when it came.
        self._touched: dict[str, tuple[int, float]] = {}  # Its file's time, and since when.
        self._answered: set[str] = set()
        self._current: str | None = None
        self._deciding = (
            threading.Lock()
        )  # A cell that is being undone must not be saved meanwhile.

    def look(self) -> None:
        """From another thread: ask for a checkpoint if a request waits, and watch one that runs."""
        job, now = self._job, time.monotonic()
        if job.rank or now < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY
        with self._deciding:
            if (name := self._current) and (job.notice or self._is_abandoned(name)):
                self._undo(name, "the job was evicted" if job.notice else "it was interrupted")
        with contextlib.suppress(OSError):
            asked = {n for n in os.listdir(self._folder) if n.endswith(".request")} - self._answered
            live = [name for name in sorted(asked) if not self._is_abandoned(name)]
            self._waiting = {name: self._waiting.get(name, now) for name in live}
        if self._waiting and job.explicit_loops:
            self.refuse("it saves only what it gives to `preempt.loop`", after=0)
        elif self._waiting.keys() - self._answered - {self._current}:
            job.request_checkpoint()

    def _is_abandoned(self, name: str) -> bool:
        try:
            touched = (self._folder / name).stat().st_mtime_ns
        except OSError:
            return True
        if self._touched.get(name, (None,))[0] != touched:
            self._touched[name] = touched, time.monotonic()
        return time.monotonic() - self._touched[name][1] > _ABANDONED_AFTER

    def refuse(self, why: str, after: float = _PATIENCE) -> None:
        """Turn away the requests that have waited this long."""
        for name, since in list(self._waiting.items()):
            if time.monotonic() - since >= after and name not in self._answered:
                self._answer(name, refusal=f"Nothing was run, because {why}.")

    def serve(self, stack: Sequence[Frame], save: Callable[[], bool]) -> None:
        """On every rank, just after a checkpoint: run one request. `save` takes another checkpoint."""
        job = self._job
        if not (found := self._all_ranks("exec", self._next_request())[0]):
            return
        name, request = found
        if not all(self._all_ranks("exec saved", job.writer.wait())):
            self.refuse("the job cannot write a checkpoint", after=0)
            return
        job.verifier.conclude()  # Steps that are repeated after a change no longer have to agree.
        self._current, self.is_running_a_cell = name, True
        patches = Patches(stack[0].namespace, job.is_the_users_module)
        outcome = _run(request["code"], request["loans"], stack, patches)
        errors = self._all_ranks("exec ran", outcome["error"])
        if patched := next(filter(None, self._all_ranks("exec set", outcome.pop("patched"))), None):
            self._undo(
                name,
                f"it changes `{patched}`, and a checkpoint holds no patch to a library or to the "
                "code of a module or class. Submit that change with --from",
            )
        with self._deciding:
            self._current, self.is_running_a_cell = None, False
        self._answered.add(name)
        others = (f"On rank {rank}:\n{error}" for rank, error in enumerate(errors) if error)
        outcome["error"] = errors[0] or next(others, None)
        job.verifier.renumber()
        job.events.emit(Steered(number=job.steered, step=job.step, code=request["summary"]))
        job.steered += 1
        if not all(self._all_ranks("exec kept", save())):
            self._undo(
                name, f"the job could not be saved after it: {job.obstacle or 'see its log'}"
            )
        self._answer(name, **outcome, step=job.step, number=job.steered - 1)
        self._wait_until_fetched(name)

    def _wait_until_fetched(self, name: str) -> None:
        """The cell may have ended the job's loop, and a scheduler ends the sender with the job."""
        deadline = time.monotonic() + _TO_FETCH
        while (
            (self._folder / name).exists() and time.monotonic() < deadline and not self._job.notice
        ):
            time.sleep(0.02)

    def _all_ranks(self, topic: str, value: Any) -> list[Any]:
        return self._job.coordinator.gather(topic, value) if self._job.coordinator else [value]

    def _next_request(self) -> tuple[str, dict[str, Any]] | None:
        for name in [name for name in self._waiting if name not in self._answered]:
            with contextlib.suppress(OSError, ValueError):
                return name, json.loads((self._folder / name).read_bytes())
        return None

    def _answer(self, name: str, **reply: Any) -> None:
        self._answered.add(name)
        if not self._job.rank:
            text = json.dumps({n: self._job.secrets.hide_within(v) for n, v in reply.items()})
            path = (self._folder / name).with_suffix(".reply")
            with contextlib.suppress(OSError), replacing(path, 0o600) as file:
                file.write(text.encode())

    def _undo(self, name: str, why: str) -> NoReturn:
        job = self._job
        while job.rank:  # Rank 0 ends the attempt.
            time.sleep(1)
        job.events.emit(SteeringUndone(why=why))
        text = (
            f"The cell from `exec` is undone, because {why}. The job goes on from step {job.step}."
        )
        self._answer(name, refusal=text)
        print(f"[preempt] {text}", file=sys.__stderr__, flush=True)
        if job.settings.nodes == 1:
            with contextlib.suppress(OSError):
                job.layout.again(job.number).touch()
        os._exit(LEFT_ON_NOTICE)


@contextlib.contextmanager
def _variables_of(stack: Sequence[Frame], passing: set[str]) -> Iterator[dict[str, Any]]:
    """The job's variables, and the locals of its functions that are under way.

    What is assigned to one of those names is put back. New names are not, so they cost no checkpoint,
    nor are those in `passing`.
    """
    namespace = stack[0].namespace
    cells: dict[str, CellType] = {n: cell for frame in stack for n, cell in frame.cells.items()}
    before = {**namespace, **values_in(cells)}
    variables = dict(before)
    try:
        yield variables
    finally:
        for name, old in before.items():
            new = variables.get(name, old)
            if new is not old and name not in passing:
                if name in cells:
                    cells[name].cell_contents = new
                else:
                    namespace[name] = new


def _passing_names(cell: ast.AST) -> set[str]:
    """The names that only a `for` or a `with` binds. A look at a list must not set the job's `i`."""
    nodes = list(ast.walk(cell))
    targets = [node.target for node in nodes if isinstance(node, (ast.For, ast.comprehension))]
    targets += [n.optional_vars for n in nodes if isinstance(n, ast.withitem) and n.optional_vars]
    within = {id(part) for target in targets for part in ast.walk(target)}
    stores = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    assigned = {node.id for node in stores if id(node) not in within}
    return {node.id for node in stores} - assigned


def _borrow(code: ast.Module, loans: dict[str, str], variables: dict[str, Any]) -> None:
    """Run the notebook's statements for the names that `code` reads and the job lacks."""
    for name in sorted(names.read_names(code.body)):
        if name in loans and name not in variables:
            statement = ast.parse(loans.pop(name), _LENT)
            _borrow(statement, loans, variables)
            own = dict(variables)  # The statement may bind the job's names too.
            exec(compile(statement, _LENT, "exec", dont_inherit=True), variables)
            variables.update(own)


def _run(
    code: str, loans: dict[str, str], stack: Sequence[Frame], patches: Patches
) -> dict[str, Any]:
    """Run a cell, and return what it shows. The job's random states and figures are left alone."""
    states, streams, figures = rng.capture(), (sys.stdout, sys.stderr), display.open_figures()
    text: Any = io.StringIO()
    text.captured = captured = capturing.CapturedOutput(keeps_displays=True)
    sys.stdout = sys.stderr = text
    linecache.cache[_LABEL] = len(code), None, code.splitlines(keepends=True), _LABEL
    error, tree, variables = None, ast.Module([], []), dict[str, Any]()
    try:
        tree = ast.parse(code, _LABEL)
        with _variables_of(stack, _passing_names(tree)) as variables:
            own = set(variables)
            _borrow(tree, dict(loans), variables)
            if borrowed := sorted(names.read_names(tree.body) & variables.keys() - own):
                print(f"[preempt] From the notebook, since the job lacks it: {', '.join(borrowed)}")
            body = list(tree.body)
            last: Any = body.pop() if body and isinstance(body[-1], ast.Expr) else None
            exec(compile(ast.Module(body, []), _LABEL, "exec", dont_inherit=True), variables)
            value = last and eval(compile(ast.Expression(last.value), _LABEL, "eval"), variables)
            if value is not None and not code.endswith(";"):
                display.display(value)
            display.show_figures(but=figures)
    except BaseException as raised:  # Not even `sys.exit` ends the job.
        frames = raised.__traceback__ and raised.__traceback__.tb_next
        lines = [
            *traceback.format_tb(frames),
            *traceback.format_exception_only(type(raised), raised),
        ]
        error = "".join(lines).rstrip()
    finally:
        sys.stdout, sys.stderr = streams
        display.close_figures(but=figures)
        rng.restore(states)
    return {
        "text": text.getvalue()[-_MOST_TEXT:],
        "outputs": captured.outputs,
        "error": error,
        "patched": patches.first(tree, variables),
    }
