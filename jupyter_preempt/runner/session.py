"""Runs a cell: from its start, from its own checkpoint, or from another job's."""

from __future__ import annotations

import ast
import builtins
import math
import os
import time
from types import FunctionType
from typing import Any

from . import carry, display, machine, results, snapshot
from .attempt import Attempt, Snapshot
from .bundle import ORIGIN
from .code import edits, names, scopes, syntax
from .code.reach import Reach
from .code.sources import SOURCES, Source
from .disk import scratch
from .disk.checkpoints import Checkpoint, Checkpoints
from .disk.workdir import Workdir
from .flow import frames, iterators
from .flow.frames import Frame, Loop
from .prelude import Prelude
from .state import rng, variables
from .state.fingerprint import fingerprint
from .state.handles import Handles
from .state.packing import Packer, Packing
from .state.unpacking import Purpose, Unpacker, Unpacking

_LONG_LOOP = 10.0  # Seconds. The end of such a loop is always worth a checkpoint.


class Session(Attempt):
    def __init__(self, home: dict[str, Any]) -> None:
        super().__init__()
        self.home = home
        self.stack: list[Frame] = []
        self.waiting: list[Frame] = []
        self.reach = Reach([])
        self.total = self._total
        self._handles = Handles(home)
        self._packing = Packing(
            home, self.secrets, handles=self._handles, work=str(self.workdir.root)
        )
        self._snapshots = snapshot.Snapshots(self._packing)
        self._prelude = Prelude(
            self.bundle, self.manifest, self.workdir, self._unpacking(Purpose.START)
        )
        self._prelude.shell.on_kill = lambda: self.notice and self.leave()
        self._assigned: set[str] = set()
        self._resumed: dict[str, Any] | None = None
        self._longest_loop = -1
        self._saved_at: tuple[Any, ...] = ()
        frames.tracker = self

    def _unpacking(self, purpose: Purpose) -> Unpacking:
        return Unpacking(
            self.home, purpose, self.secrets, self._handles, self.warn, work=str(self.workdir.root)
        )

    def start(self) -> None:
        name, checkpoint = next(self.checkpoints.whole(self.warn), ("", None))
        for changed in self.workdir.lay_out(self.bundle.files):
            self.warn(
                f"{changed} was too large to copy, and has changed since the job was submitted."
            )
        self.install()
        display.install(self.workdir.cwd)
        if checkpoint is None:
            self.opened.take_back([0, 0], self.warn)
        self._prelude.run()
        self._handles.adopt(self.manifest.rebuilt)
        iterators.handles = self._handles
        if changes := machine.changes(self.manifest.machine):
            self.warn(f"Unlike in the kernel, {changes}. The result may differ in its last bits.")
        called = {names.callee_name(n) for n in self._nodes() if isinstance(n, ast.Call)}
        self._packing.backpropagates = bool(called & {"backward", "grad"})
        self._process = snapshot.Process(self.workdir.cwd, called | set(self.manifest.called))
        origin = self.manifest.origin or {}
        if checkpoint and "by hand" not in checkpoint.details:
            code = self._restore(name, checkpoint, self.checkpoints, Purpose.RESUME)
        elif origin.get("kind") == "from":
            code = self._restore(
                ORIGIN, self.bundle.origin.verified(ORIGIN), self.bundle.origin, Purpose.EDIT
            )
        else:
            if origin:
                self._inherit(origin)
            code = self._compile()
            if self.stack[0].outline.sites:
                self.catch_notice()
            if checkpoint is None:
                self.run()
            else:
                self.awaits_loop_by_hand = True
        self._prelude.execute(code)
        if (result := self.home.pop(syntax.RESULT, None)) is not None:
            display.display(result)

    def _nodes(self) -> list[ast.AST]:
        return [node for tree in self._trees() for node in ast.walk(tree)]

    def _trees(self) -> list[ast.AST]:
        return [*self._prelude.trees, *(source.node() for source in SOURCES)]

    def _compile(self, known: Any = ((), False)) -> Any:
        self.reach = Reach(self._trees(), known)
        self._assigned = variables.assigned_attributes(self._trees()) | set(self.manifest.assigned)
        plan, code = scopes.compile_cell(self._prelude.cell, self._prelude.cell_source, self.reach)
        self.stack = [Frame(plan, self.home, {})]
        setattr(builtins, syntax.FRAME, self.stack[0])
        return code

    def _inherit(self, origin: dict[str, Any]) -> None:
        """`--after`: take what the earlier job changed."""
        final, pieces = self.bundle.origin.verified(ORIGIN), self.bundle.origin.pieces
        unpacking = self._unpacking(Purpose.START)
        if final.files:
            self.workdir.restore(
                self.workdir.rebased(final.files, origin["folder"]), pieces, exactly=False
            )
        known = results.names_in(final)
        wanted = [n for n in known if n in final.details["changed"] or n in origin["missing"]]
        wanted = [name for name in wanted if name not in origin["newer"]]
        for name, value in results.load(final, pieces, wanted, unpacking).items():
            if name not in origin["newer"]:
                variables.bind(self.home, name, value)
        unpacking.finish()
        if "random" in final.packs:
            states = Unpacker(unpacking, pieces, final.packs["random"]).load()
            rng.restore(
                {name: state for name, state in states.items() if name not in origin["reseeded"]}
            )

    def _restore(
        self, name: str, checkpoint: Checkpoint, store: Checkpoints, purpose: Purpose
    ) -> Any:
        details, edited = checkpoint.details, purpose is Purpose.EDIT
        code = self._compile(details["reach"])
        cell = self.stack[0]
        unpacking = self._unpacking(purpose)
        self.opened.take_back([self.number, 0] if edited else details["appended"], self.warn)
        self.workdir.restore(
            self.workdir.rebased(checkpoint.files, details["origin"]), store.pieces
        )
        self._resumed = Unpacker(unpacking, store.pieces, checkpoint.packs["process"]).load()
        self._process.prepare(self._resumed)
        late = (
            carry.define_early(
                cell.outline, edits.fit(details["frames"][0], cell.outline), self.home
            )
            if edited
            else []
        )
        newest = {source.path: source for source in SOURCES}
        unpacker = Unpacker(unpacking, store.pieces, checkpoint.packs["state"])
        saved, saved_frames, _figures = unpacker.load()
        Handles.relink(unpacker.load())
        changed = self._merge(saved) if edited else set()
        if not edited:
            for variable in set(self._variables()) - set(saved):
                self.home.pop(variable, None)
        for variable, value in saved.items():
            variables.bind(self.home, variable, value)
        for node in late:
            exec(scopes.compile_top_level([node], cell.outline.source), self.home)
        stack = []
        for depth, (source, at, cells, slots) in enumerate(saved_frames):
            frame = cell
            if depth:
                source = Source(*source)
                source = (
                    newest[source.path]
                    if edited and source.path in newest
                    else SOURCES.adopt(source)
                )
                frame = frames.frame_for(source, slots["free"], self.home, cells, ticks=True)
            frame.slots = slots
            frame.seek(edits.fit(details["frames"][depth], frame.outline).key if edited else at)
            stack.append(frame)
        self.waiting = stack[1:]
        unpacking.finish()
        if edited:
            carry.Carry(self.home, changed, self.warn).apply(stack, details["frames"])
        self.take_up(name, checkpoint)
        self._longest_loop = details["longest loop"]
        if edited:
            self.saved_step, self.logged = -1, 0
        return code

    def _merge(self, saved: dict[str, Any]) -> set[str]:
        """`--from`: new definitions and settings win over saved ones. Returns the settings' names."""
        assert self.manifest.origin
        before, changed = self.manifest.origin["fingerprints"], set()
        old_work = self.manifest.origin["work"]
        for name, value in list(saved.items()):
            new = self.home.get(name)
            if isinstance(new, (type, FunctionType)) and isinstance(value, (type, FunctionType)):
                del saved[name]
            elif name in self.manifest.plain and self.manifest.fingerprints[name] != before.get(
                name
            ):
                if fingerprint(value, self._packing) == before.get(name):  # The job left it alone.
                    saved[name] = carry.update_in_place(value, new)
                    changed.add(name)
            elif isinstance(value, (str, os.PathLike)) and f"{value}/".startswith(f"{old_work}/"):
                saved[name] = type(value)(str(value).replace(old_work, str(self.workdir.cwd), 1))  # type: ignore[call-arg]
        return changed

    def _variables(self) -> dict[str, Any]:
        local = variables.modules_under(str(self.workdir.root))
        found = variables.globals_of(self.home)
        found.update(variables.module_state(self.home, self._assigned, local))
        return {
            name: value for name, value in found.items() if name not in self.manifest.of_the_machine
        }

    def arrive(self) -> None:
        assert self._resumed
        self._process.resume(self._resumed)
        self._resumed = None
        self._saved_at = self._position() if self.saved_step >= 0 else ()
        self.catch_notice()
        self.run()

    def _loops(self) -> list[Loop]:
        return [
            v for frame in list(self.stack) for v in list(frame.slots.values()) if type(v) is Loop
        ]

    @property
    def in_tracked_loop(self) -> bool:
        return bool(self._loops())

    def _position(self) -> tuple[Any, ...]:
        return self.step, *(frame.at for frame in self.stack)

    def boundary(self) -> None:
        if self.by_hand is None and not self.awaits_loop_by_hand:
            top = self.stack[-1]
            self.save(top.outline.sites[top.at].place, self._snapshot)

    def exhausted(self, loop: Loop) -> None:
        """The end of a main loop is saved: `--from` adds epochs there, or mends what follows."""
        steps = self.step - loop.first_step
        main = steps > self._longest_loop or time.time() - loop.opened > _LONG_LOOP
        if not (main and steps and self._loops()[0] is loop) or self._saved_at == self._position():
            return
        node = self.stack[-1].outline.sites[self.stack[-1].at].node
        if isinstance(node, ast.For) or edits.is_pure(
            node.test
        ):  # A resume evaluates the test again.
            self._longest_loop = max(steps, self._longest_loop)
            self.boundary()

    def _snapshot(self) -> Snapshot:
        found = self._variables()
        process = self._process.capture()
        state, warnings = self._snapshots.take(found, self.stack)
        for warning in warnings:
            self.warn(warning)
        details = {
            "frames": snapshot.outlines(self.stack),
            "reach": self.reach.known,
            "variables": sorted(found),
            "longest loop": self._longest_loop,
        }
        self._saved_at = self._position()
        return {"state": state, "process": Packer(self._packing).add(process).parts()}, details

    def _total(self) -> int | None:
        loops = self._loops()
        if not loops or loops[0].length is None:
            return None
        outer = loops[0]
        if outer.begun > 1:
            each = (outer.last_step - outer.first_step) / (outer.begun - 1)
        else:
            each = math.prod(loop.length or math.nan for loop in loops[1:])
        total = outer.first_step + each * (outer.length or 0)
        return None if math.isnan(total) else max(self.step, round(total))

    def finish(self) -> None:
        """Save the results. The job has succeeded once this returns."""
        self.catch_notice()
        display.show_figures()
        self.stop_reporting()
        self.report_progress(total=self.step)
        self.opened.flush()
        os.chdir(self.workdir.cwd)
        if self.workdir.root != self.layout.work:
            lasting = Workdir.of(self.layout, self.manifest, self.settings, None)
            scratch.gather(self.layout, lasting, self.workdir)
        found = self._variables()
        packs, details = results.pack(found, self._packing, self.manifest.fingerprints)
        if self.manifest.origin and self.manifest.origin["kind"] == "after":
            inherited = self.bundle.origin.manifest(ORIGIN).details.get("changed", [])
            details["changed"] += [
                n for n in inherited if n in found and n not in details["changed"]
            ]
        packs["random"] = Packer(self._packing).add(rng.capture()).parts()
        if not self.writer.finish(
            Checkpoint(self.step, details=details), packs, lambda: self.notice
        ):
            self.leave()
