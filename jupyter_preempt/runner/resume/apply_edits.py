"""`--from`: brings an edit's new settings into the state that the old code saved."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

from ...formats.checkpoint_details import FrameDetails
from ...formats.errors import PreemptError
from ..flow import frames
from ..flow.frames import Frame, Loop
from ..rewrite import compiler, edits, names, syntax
from ..rewrite.resumable_body import BodyOutline, ResumePoint
from ..rewrite.sources import where
from ..state.definitions import is_constant
from ..state.variables import values_in
from . import kernel_edits

_KEEP: Any = object()  # Stands for an argument that keeps its saved value.


def define_early(
    plan: BodyOutline, point: ResumePoint, namespace: dict[str, Any]
) -> list[ast.stmt]:
    """Run the cell's definitions, so that saved objects get the new classes. Returns the rest."""
    waiting: list[ast.stmt] = []
    for node in edits.behind(plan, point)[0]:
        if isinstance(node, edits.REDEFINITIONS):
            try:
                exec(compiler.compile_top_level([node], plan.source), namespace)
            except (NameError, ImportError):  # It needs something from the checkpoint.
                waiting.append(node)
    return waiting


def update_in_place(old: Any, new: Any) -> Any:
    """Give `old` the content of `new` and return it, so that its holders see it. Else return `new`."""
    if type(old) is not type(new) or is_constant(old):
        return new
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, (dict, set)) or hasattr(old, "__dict__"):
        target, source = (old, new) if isinstance(old, (dict, set)) else (vars(old), vars(new))
        target.clear()
        target.update(source)
    else:
        return new
    return old


def _if_new_setting(value: Any, is_new: bool) -> Any:
    """Of a `*args` or `**kwargs` that has changed, only the constants are passed on."""
    return value if is_new and is_constant(value) else _KEEP


def _fill_in_kept(name: str, new: Any, current: Any, spec: ast.arguments) -> Any:
    """If `name` is the `*args` or `**kwargs`, replace each `_KEEP` in it by its current value."""
    if spec.vararg and name == spec.vararg.arg:
        return tuple(current[i] if v is _KEEP else v for i, v in enumerate(new))
    if spec.kwarg and name == spec.kwarg.arg:
        return {k: current[k] if v is _KEEP else v for k, v in new.items()}
    return new


class EditApplier:
    """Applies an edit to restored frames: new settings, longer ranges and changed arguments."""

    def __init__(
        self, namespace: dict[str, Any], changed: set[str], warn: Callable[[str], object]
    ) -> None:
        self._namespace = namespace
        self._changed_globals = changed
        self._warn = warn

    def apply(self, stack: Sequence[Frame], outlines: Sequence[FrameDetails]) -> None:
        """Update each frame, outermost first. `outlines` describe the code before the edit."""
        changed = self._changed_globals
        for depth, (frame, old) in enumerate(zip(stack, outlines)):
            point = frame.outline.point(frame.at)
            self._redo_settings(frame, point, old, changed)
            for loop in edits.open_loops(frame.outline, point):
                self._extend(frame, loop, old["loops"][loop.key][0], changed)
            stopped = frame.slots.get(frames.STOPPED_AT)
            is_under_way = frame.in_library or (stopped and stopped.then is not frames.arrive)
            if is_under_way and (stale := names.read_names([point.node]) & changed):
                raise PreemptError(
                    f"`{min(stale)}` has changed, but the library at {point.place} has already been "
                    "given it. Undo that edit, or train on with --after."
                )
            if depth + 1 < len(stack):
                callee = stack[depth + 1]
                given = self._pass_arguments(frame, point, old, changed, callee)
                changed = (self._changed_globals - set(callee.cells)) | given

    def _evaluate(self, node: ast.expr, frame: Frame) -> Any:
        return eval(
            compile(ast.Expression(node), frame.outline.source.label, "eval"), self._scope(frame)
        )

    def _scope(self, frame: Frame) -> dict[str, Any]:
        return {**self._namespace, syntax.FRAME: frame, **values_in(frame.cells)}

    def _assign(self, frame: Frame, name: str, value: Any) -> None:
        if frame.outline.source.path:
            frame.cells.setdefault(name, CellType()).cell_contents = value
        else:
            self._namespace[name] = value

    def _redo_settings(
        self, frame: Frame, point: ResumePoint, old: FrameDetails, changed: set[str]
    ) -> None:
        """Run again the settings before `point` that were edited, or that read a changed name."""
        plan, known = frame.outline, dict(old["done"])
        for node in edits.behind(plan, point)[0]:
            stale = sorted({r.name for r in names.reads([node]) if not r.within} & changed)
            edited = edits.digest(node) not in known
            nested_definition = plan.source.path and isinstance(node, edits.REDEFINITIONS)
            if (edits.is_setting(node, plan) and (edited or stale)) or (
                nested_definition and edited
            ):
                scope = self._scope(frame)
                before = dict(scope)
                exec(compiler.compile_top_level([node], plan.source), scope)
                for name in names.bindings([node]):
                    value = scope[name]
                    if not nested_definition and type(value) in (dict, list):
                        value = update_in_place(before.get(name), value)
                    self._assign(frame, name, value)
                    changed.add(name)
            elif stale and self._retune(node, frame, changed):
                continue
            elif stale and not isinstance(node, (ast.Expr, *edits.REDEFINITIONS)):
                self._warn(
                    f"{where(plan.source.label, node.lineno)} used the old value of `{stale[0]}` "
                    "before the checkpoint, and does not run again."
                )

    def _retune(self, node: ast.stmt, frame: Frame, changed: set[str]) -> bool:
        """If a statement made an optimizer, give that its changed keywords. False if it did not."""
        call = getattr(node, "value", None)
        if not (isinstance(call, ast.Call) and (bound := names.bindings([node]))):
            return False
        given = {word.arg or "": word.value for word in call.keywords}
        given.update(zip(["", "lr"], call.args))
        stale = {key: part for key, part in given.items() if names.read_names([part]) & changed}
        if not stale or not all(map(edits.is_pure, stale.values())):
            return False
        scope = self._scope(frame)
        settings = {key: self._evaluate(part, frame) for key, part in stale.items()}
        return kernel_edits.set_on_an_optimizer(scope.get(bound[0]), settings, list(scope.values()))

    def _extend(self, frame: Frame, point: ResumePoint, old_header: int, changed: set[str]) -> None:
        """If an open loop's `range` has a new end, let the loop go on to that."""
        iterable = point.node.iter
        stale = sorted(names.read_names([iterable]) & changed)
        if edits.digest(iterable) == old_header and not stale:
            return
        if not edits.range_in(iterable):
            self._warn(
                f"The loop at {point.place} goes on over what it began with, although `{stale[0]}` "
                "has changed."
            )
            return
        old: Loop = frame.slots[point.key]
        new = Loop(self._evaluate(iterable, frame), old.first_step)
        if (
            old.range is None
            or new.range is None
            or (old.range.start, old.range.step) != (new.range.start, new.range.step)
        ):
            raise PreemptError(
                f"The loop at {point.place} ran over {old.range} and now runs over {new.range}. "
                "Only the end of a range can change with --from."
            )
        if len(new.range) < old.begun:
            self._warn(
                f"The loop at {point.place} has already run {old.begun} times, more than it now "
                "asks for."
            )
        for _ in range(old.begun):
            next(new.iterator, None)
        old.iterator, old.length, old.range = new.iterator, new.length, new.range

    def _pass_arguments(
        self, frame: Frame, point: ResumePoint, old: FrameDetails, changed: set[str], callee: Frame
    ) -> set[str]:
        """Give the running function the arguments that the edit changes. Returns their names."""

        def value(key: str, node: ast.expr) -> Any:
            edited = edits.digest(node) != old["arguments"].get(key)
            if (edited or names.read_names([node]) & changed) and edits.is_pure(node):
                return self._evaluate(node, frame)
            return _KEEP

        positions, given_names = callee.slots["implicit"]
        args, keywords = [_KEEP] * positions, dict.fromkeys(given_names, _KEEP)
        for key, node in edits.arguments_of(point.node).items():
            if isinstance(node, ast.Starred) or key == "**":
                whole = getattr(node, "value", node) if key != "**" else node
                if not edits.is_pure(whole):
                    return set()
                spread = self._evaluate(whole, frame)
                is_new = bool(names.read_names([whole]) & changed)
                if key == "**":
                    keywords.update({k: _if_new_setting(v, is_new) for k, v in spread.items()})
                else:
                    args += [_if_new_setting(v, is_new) for v in spread]
            elif key.isdecimal():
                args.append(value(key, node))
            else:
                keywords[key] = value(key, node)
        return self._rebind(callee, args, keywords)

    def _rebind(self, callee: Frame, args: list[Any], keywords: dict[str, Any]) -> set[str]:
        """Assign the arguments that differ to a running function's parameters. Returns their names."""
        source = callee.outline.source
        tracked = compiler.tracked_function(source, callee.slots["free"], frames.tracker.reach)
        spec = source.node().args

        def default(node: ast.expr | None) -> Any:
            with contextlib.suppress(NameError):
                if (
                    node
                    and edits.is_pure(node)
                    and is_constant(found := self._evaluate(node, callee))
                ):
                    return found
            return _KEEP

        function = FunctionType(tracked.binder, {}, source.name, tuple(map(default, spec.defaults)))
        function.__kwdefaults__ = {
            a.arg: default(d) for a, d in zip(spec.kwonlyargs, spec.kw_defaults)
        }
        scope = self._scope(callee)
        rebound = set(names.bindings(callee.outline.written))
        changed = set()
        for name, given in frames.bind(function, tracked, args, keywords).items():
            current = scope.get(name, _KEEP) if name in callee.cells else _KEEP
            new = _fill_in_kept(name, given, current, spec)
            if new is _KEEP or (is_constant(new) and is_constant(current) and new == current):
                continue
            if name in rebound and current is not _KEEP:
                continue
            self._assign(callee, name, new)
            changed.add(name)
        return changed
