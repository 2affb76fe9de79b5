"""What a piece of notebook code may change, and what it depends on, judged from its text.

This is an estimate. What is rebuilt on the strength of it is compared with the kernel's value.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...runner.devices.parts import is_a
from ...runner.rewrite import names
from ...runner.state.definitions import is_constant
from ...runner.state.groups import can_change
from ...runner.state.registry import from_notebook
from ...runner.system import machine
from ..kernel import translate
from ..kernel.history import END, History, Statement
from ..kernel.torch_watch import LONG_LOOP
from . import binding_by_name
from .setters import AUTOCAST, environment_set_by, settings_in, switches_autocast
from .stateful import changes_when_used

_CHANGES_SELF = re.compile(
    r"append|appendleft|extend|insert|pop|popleft|popitem|remove|clear|update|setdefault|add|discard"
    r"|sort|reverse|fill|resize|put|step|zero_grad|backward|partial_fit|write|writerows?|seed"
    r"|(fit|set|add|load|register)(_\w+)?|[^_]\w*[^_]_"
)
_CHANGES_FIRST = re.compile(r"shuffle|setattr|delattr|copyto|heappush|heappop|[^_]\w*[^_]_")
_ONLY_LOOKS = re.compile(
    r"head|tail|info|describe|plot|hist|show|display|summary|keys|items|values|size|mean|sum|max|min"
    r"|sample|value_counts|unique|score|predict\w*|to_\w+|save\w*|tolist|item|get\w*|query"
)
_FITS = {"fit", "partial_fit"}
_ASKS_MACHINE = re.compile(
    r"(.+\.)?(is_available|device_count|cpu_count|process_cpu_count|sched_getaffinity|getenv|gethostname"
    r"|is_bf16_supported|get_device_(name|capability|properties)|current_accelerator|default_backend"
    r"|environ\.get|jax\.devices|list_physical_devices)|platform\.\w+"
)
# torch's own questions are seen as they are asked. These calls may follow an answer that it has cached.
_ASKS_TORCH = re.compile(r"cuda|is_\w*(cuda|gpu|mps|bf16|tf32)\w*")
# Other libraries' setters may talk to a service, as `mlflow.set_tag` does, and are not repeated.
_COMPUTES = re.compile(r"\b(torch|jax|keras|tensorflow)\b")


@dataclass
class Effects:
    """What running some code may change, read, and ask about the machine."""

    mutates: set[str] = field(default_factory=set)  # Variables whose objects it may change.
    rebinds: set[str] = field(default_factory=set)  # Through a function's `global`, or by name.
    through_functions: set[str] = field(default_factory=set)  # Read by the functions that it uses.
    # Given to a library's function whose result is thrown away, and which so is there for its effect.
    given_for_an_effect: set[str] = field(default_factory=set)
    probes: set[str] = field(default_factory=set)  # The questions that it asks of the machine.
    # The setters that it may call on a library, and the attributes that it may assign there, where
    # that follows a condition or a value.
    sets: set[str] = field(default_factory=set)
    sets_always: set[str] = field(default_factory=set)  # The same, where it follows neither.
    environment: set[str] = field(default_factory=set)  # The variables that it may set there.
    trains: bool = False
    fits: bool = False  # It trains by a call such as `fit`, and not by a backward pass of its own.
    seeds: bool = False
    moves_to_cuda: bool = False  # It has a `.cuda()`, which a kernel with no GPU has gone past.


def is_trainable(value: Any) -> bool:
    """Whether a value looks like a model, an optimizer or a parameter."""
    kind = type(value)
    trained = any(hasattr(kind, name) for name in ("parameters", "fit", "zero_grad"))
    return trained or (
        kind.__module__.startswith("torch") and getattr(value, "requires_grad", False)
    )


class Analysis:
    """Estimates the effects of the kernel's statements, and of new code."""

    def __init__(self, history: History, namespace: Mapping[str, Any]) -> None:
        self._history = history
        self._namespace = namespace
        self._effects: dict[int, Effects] = {}

    def of(self, statement: Statement) -> Effects:
        """The effects of a statement that has run, from its text and from what was seen as it ran."""
        if statement.index not in self._effects:
            effects = self.of_code(statement.nodes, statement.index, loosely=True)
            effects.trains &= effects.fits or not _was_seen_not_to_train(statement)
            loops = any(isinstance(node, names.LOOPS) for node in names.in_scope(statement.nodes))
            slow = statement.run is not None and statement.run.seconds > LONG_LOOP
            changes_model = any(is_trainable(self._namespace.get(n)) for n in effects.mutates)
            effects.trains |= bool(statement.cell.pulled) or (loops and slow and changes_model)
            effects.mutates |= self._used_by_threads(statement, effects)
            effects.mutates |= self._decorating(statement)
            self._add_bindings_by_name(statement, effects)
            if switches_autocast(statement.nodes, self._namespace):
                effects.sets.add(AUTOCAST)
                effects.probes.add(machine.DEVICES)
            if statement.run:
                seen = statement.run.seen
                effects.trains |= seen.trained
                effects.mutates |= seen.changed | seen.placed
                effects.mutates |= seen.touched & effects.given_for_an_effect
                effects.probes |= {machine.DEVICES} if seen.asked or seen.chose_a_device else set()
            self._effects[statement.index] = effects
        return self._effects[statement.index]

    def _add_bindings_by_name(self, statement: Statement, effects: Effects) -> None:
        """To set a setting to the kernel's value leaves no trace, so it may have set any of them."""
        effects.rebinds |= statement.run.rebound_by_name if statement.run else set()
        executes = binding_by_name.executes_text(statement.nodes)
        if executes or binding_by_name.writes_to_the_namespace(statement.nodes):
            settings = {
                name
                for name, value in self._namespace.items()
                if is_constant(value) and self._history.binder(name, statement.index)
            }
            effects.rebinds |= settings
            effects.through_functions |= settings if executes else set()

    def read_by(self, statement: Statement) -> set[str]:
        """The names that a statement may read, also through the functions that it uses."""
        return names.read_names(statement.nodes) | self.of(statement).through_functions

    def read_when_run(self, statement: Statement) -> set[str]:
        """Like `read_by`, but without the body of a definition."""
        if statement.is_definition:
            return {read.name for read in statement.reads if not read.within}
        return self.read_by(statement)

    def changed_by(self, statement: Statement) -> set[str]:
        """The names that a statement may bind, or whose objects it may change."""
        return {*statement.binds, *self.of(statement).mutates, *self.of(statement).rebinds}

    def _decorating(self, statement: Statement) -> set[str]:
        """The variables in its decorators, with which a definition may register itself."""
        named = names.read_names(statement.decorators)
        held = {name for name in named if can_change(self._namespace.get(name))}
        return {name for name in held if not _is_imported(self._history, name, statement.index)}

    def _used_by_threads(self, statement: Statement, effects: Effects) -> set[str]:
        """The variables that the threads or processes which a statement starts may go on changing."""
        calls = [node for node in names.in_scope(statement.nodes) if isinstance(node, ast.Call)]
        if not any(names.callee_name(call) == "start" and not call.args for call in calls):
            return set()
        makers = [s for name in effects.mutates for s in self.changers(name, 0, statement.index)]
        used = effects.through_functions.union(*(self.of(s).through_functions for s in makers))
        values = {name: self._namespace.get(name) for name in used}
        return {n for n, value in values.items() if can_change(value) and not is_trainable(value)}

    def of_code(self, nodes: Sequence[ast.stmt], at: int = END, loosely: bool = False) -> Effects:
        """Estimate the effects of code, with the definitions that held at index `at`.

        `loosely` counts any method whose result is thrown away as one that changes its object.
        """
        walk = _Walk(self._history, at, nodes, loosely)
        effects = walk.effects
        direct = walk.scope(nodes)
        ran = {r.name for r in names.reads(nodes) if not r.within} | effects.through_functions
        direct |= {name for name in ran if changes_when_used(self._namespace.get(name))}
        held = self._held_by(direct | effects.mutates, at)
        if effects.trains:  # A trainer holds its data too, but changes only the model.
            held = {name for name in held | ran if is_trainable(self._namespace.get(name))} & (
                held | walk.handed_on
            )
        effects.mutates = {
            name
            for name in direct | effects.mutates | held
            if self._can_change(name)
            and (name in walk.assigned_to or not is_a(self._namespace.get(name), type))
        }
        return effects

    def _can_change(self, name: str) -> bool:
        value = self._namespace.get(name)
        is_own_class = is_a(value, type) and from_notebook(value)
        has_state = can_change(value) or changes_when_used(value)
        return name not in self._namespace or is_own_class or has_state

    def _held_by(self, holders: set[str], at: int) -> set[str]:
        """The variables that these were made from without a copy, as an optimizer from its model."""
        found: set[str] = set()
        waiting = [(name, at) for name in holders]
        while waiting:
            name, before = waiting.pop()
            binder = self._history.binder(name, before)
            for inner in _aliases(binder.nodes).get(name, set()) - found if binder else ():
                assert binder
                if (
                    rebound := self._history.binder(inner, at)
                ) is None or rebound.index < binder.index:
                    found.add(inner)
                    waiting.append((inner, binder.index))
        return found

    def changers(self, name: str, start: int, end: int) -> list[Statement]:
        """The statements in this range of indexes that may bind or change `name`."""
        changes = self._can_change(name)
        return [
            statement
            for statement in self._history.statements[start:end]
            if name in statement.binds
            or (
                not (statement.is_import or (statement.is_definition and not statement.decorators))
                and (
                    name in self.of(statement).rebinds
                    or (changes and name in self.of(statement).mutates)
                )
            )
        ]

    def why_unrepeatable(self, statement: Statement) -> str | None:
        """Why a statement cannot be replayed, as words that follow "because". None if it can."""
        if statement.cell.pulled:
            return "it comes from a job that was pulled"
        if self.of(statement).trains and not statement.cell.setup:
            return f"that would repeat the training in {statement.place}"
        return f"{statement.place} stopped half way, with an error" if statement.failed else None

    def can_be_rebuilt(self, statement: Statement) -> bool:
        """Whether a rebuild repeats a statement. It also repeats a look at the gradients."""
        if not self.why_unrepeatable(statement):
            return True
        return statement.index < self._first_training and self._only_backpropagates(statement)

    def _only_backpropagates(self, statement: Statement) -> bool:
        run = statement.run
        if not run or run.failed or run.seconds > LONG_LOOP or self.of(statement).fits:
            return False
        return run.seen.backward_passes == 1 and not run.seen.stepped

    @functools.cached_property
    def _first_training(self) -> int:
        """After it, a loss comes from the kernel, with no graph for a backward pass."""
        trained = (s for s in self._history.statements if self.of(s).trains and not s.cell.setup)
        return next((s.index for s in trained if not self._only_backpropagates(s)), END)


def _was_seen_not_to_train(statement: Statement) -> bool:
    """Whether torch made no backward pass in it, as where a training step is only handed on."""
    run = statement.run
    if not run or run.failed or run.seconds > LONG_LOOP or statement.is_a_branch:
        return False
    return run.seen.was_watched and not run.seen.trained


def _is_imported(history: History, name: str, at: int) -> bool:
    binder = history.binder(name, at)
    return bool(binder and binder.is_import)


def _is_a_trainers_train(name: str, receiver: ast.expr) -> bool:
    """Tells `trainer.train()` from `model.train()`, which only sets a mode."""
    return name == "train" and "trainer" in ast.unparse(receiver).lower()


def _fits(name: str, receiver: ast.expr | None) -> bool:
    if name in _FITS:
        return True
    return _is_a_trainers_train(name, receiver) if receiver else name == "train"


def _changes_its_object(call: ast.Call, receiver: ast.expr, may_change_anything: bool) -> bool:
    name = names.callee_name(call)
    return bool(
        _CHANGES_SELF.fullmatch(name)
        or _is_a_trainers_train(name, receiver)
        or any(word.arg == "inplace" for word in call.keywords)
        or (may_change_anything and not _ONLY_LOOKS.fullmatch(name))
    )


def _is_given_a_device(call: ast.Call) -> bool:
    given = [word.value for word in call.keywords if (word.arg or "").startswith("device")]
    if names.callee_name(call) == "to":
        given += [part for part in call.args[:1] if "dev" in ast.unparse(part).lower()]
    return any(getattr(part, "value", None) != "cpu" for part in given)


def _holds(node: ast.AST) -> set[str]:
    """The variables whose objects the value of this expression may be, or be part of, or hold."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred, ast.keyword)):
        return _holds(node.value)
    parts: list[Any] = []
    if isinstance(node, (ast.List, ast.Tuple, ast.Dict)):
        parts = node.values if isinstance(node, ast.Dict) else node.elts
    elif isinstance(node, names.COMPREHENSIONS):
        parts = [generator.iter for generator in node.generators]
    elif isinstance(node, ast.Call):
        name = names.callee_name(node)
        if name[:1].isupper() or name in (
            "list",
            "zip",
            "enumerate",
            "chain",
            "filter",
            "from_numpy",
        ):
            parts = [*node.args, *node.keywords]
        elif re.fullmatch(
            r"(named_)?(parameters|modules|children|buffers)|items|values|view|numpy", name
        ):
            parts = [node.func]
    return set().union(*map(_holds, parts))


def _aliases(nodes: Iterable[ast.AST]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for node in names.in_scope(nodes):
        if isinstance(node, (ast.Assign, ast.For)):
            targets, value = (
                (node.targets, node.value)
                if isinstance(node, ast.Assign)
                else ([node.target], node.iter)
            )
            for name in names.bindings(targets):
                found.setdefault(name, set()).update(_holds(value) - {name})
    return found


class _Walk:
    """Follows code into the notebook functions that it uses."""

    def __init__(self, history: History, at: int, own: Sequence[ast.stmt], loosely: bool) -> None:
        self._history = history
        self._at = at
        self._loosely = loosely
        self._own = {n.name: n for n in names.in_scope(own) if isinstance(n, names.DEFINITIONS)}
        self._changed_parameters: dict[int, set[str]] = {}
        self.effects = Effects()
        self.assigned_to: set[str] = set()
        self.handed_on: set[str] = set()  # Given to a function whose code is not the notebook's.

    def _definition(self, name: str) -> Any:
        binder = self._history.binder(name, self._at)
        return self._own.get(name) or (binder.nodes[0] if binder and binder.is_definition else None)

    def _methods(self, name: str) -> list[Any]:
        earlier = (s.nodes[0] for s in self._history.classes if s.index < self._at)
        classes = [n for n in (*earlier, *self._own.values()) if isinstance(n, ast.ClassDef)]
        return [
            m for c in classes for m in c.body if isinstance(m, ast.FunctionDef) and m.name == name
        ]

    def scope(self, nodes: Sequence[ast.AST]) -> set[str]:
        """The names of this scope whose objects it changes."""
        changed: set[str] = set()
        discarded = {id(n.value) for n in names.in_scope(nodes) if isinstance(n, ast.Expr)}
        for node in names.in_scope([*nodes, *translate.hidden_code(nodes)]):
            if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(
                node.ctx, ast.Load
            ):
                changed |= _holds(node)
                self.assigned_to |= _holds(node)
            elif isinstance(node, ast.AugAssign):
                changed |= _holds(node.target)
            elif (
                isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("environ")
            ) or (isinstance(node, ast.Compare) and ast.unparse(node).endswith("environ")):
                self.effects.probes.add(ast.unparse(node))
            elif isinstance(node, ast.Call):
                changed |= self._call(node, id(node) in discarded)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._use(self._definition(node.id))
        self._find_settings(nodes)
        aliases = _aliases(nodes)
        while more := set().union(*(aliases.get(name, ()) for name in changed)) - changed:
            changed |= more
        return changed

    def _find_settings(self, nodes: Sequence[ast.AST]) -> None:
        branches = [n for n in names.in_scope(nodes) if isinstance(n, (ast.If, ast.Try))]
        conditional = set(map(id, names.in_scope(branches)))
        for node in names.in_scope(nodes):
            for key, value in environment_set_by(node):
                if id(node) in conditional or not isinstance(value, ast.Constant):
                    self.effects.environment.add(key)
                self.effects.sets_always.add(f"${key}")
            for name, owner, given in settings_in(node):
                binder = self._history.binder(names.root_name(owner) or "", self._at)
                if not (binder and binder.is_import):
                    continue
                if isinstance(node, ast.Expr) and not _COMPUTES.search(binder.text):
                    continue
                varies = "seed" not in name and not all(isinstance(g, ast.Constant) for g in given)
                is_decided = varies or id(node) in conditional
                (self.effects.sets if is_decided else self.effects.sets_always).add(name)

    def _use(self, definition: Any) -> None:
        if isinstance(definition, ast.ClassDef) and id(definition) not in self._changed_parameters:
            self._changed_parameters[id(definition)] = set()
            self.effects.through_functions |= names.read_names([definition])
            for part in (*definition.bases, *definition.body):
                if isinstance(part, ast.Name):
                    self._use(self._definition(part.id))
                elif getattr(part, "name", "") in ("__init__", "__post_init__"):
                    self._function(part)
        elif isinstance(definition, names.FUNCTIONS):
            self._function(definition)

    def _function(self, node: Any) -> set[str]:
        if id(node) not in self._changed_parameters:
            self._changed_parameters[id(node)] = set()
            changed = self.scope(node.body)
            self.effects.through_functions |= {r.name for r in names.reads([node]) if r.within}
            self.effects.mutates |= changed - names.local_names(node)
            self.effects.rebinds |= names.declared(node.body, ast.Global) & {
                *names.bindings(node.body)
            }
            self._changed_parameters[id(node)] = changed & set(names.parameters(node))
        return self._changed_parameters[id(node)]

    def _call(self, call: ast.Call, discarded: bool) -> set[str]:
        """Note a call's effects, and return the names whose objects it may change."""
        name = names.callee_name(call)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        self._note_probes_and_seeds(call, name)
        candidates = self._methods(name) if receiver else [self._definition(name)]
        own = [node for node in candidates if isinstance(node, names.FUNCTIONS)]
        changed: set[str] = set()
        for function in own:
            changed |= self._changed_by_own_function(function, call, receiver)
        if own and not receiver:
            return changed
        # A method of the same name may also be a library's, whose code is not known.
        given = set().union(*map(_holds, [*call.args, *call.keywords]))
        self.handed_on |= given
        if discarded and name not in ("print", "display"):
            self.effects.given_for_an_effect |= given
        self.effects.fits |= _fits(name, receiver)
        self.effects.trains |= self.effects.fits or name == "backward"
        may_change_anything = self._loosely and discarded and not own
        return changed | self._changed_by_convention(call, receiver, may_change_anything)

    def _note_probes_and_seeds(self, call: ast.Call, name: str) -> None:
        if _ASKS_MACHINE.fullmatch(ast.unparse(call.func)):
            self.effects.probes.add(ast.unparse(call))
        if _ASKS_TORCH.fullmatch(name) or _is_given_a_device(call):
            self.effects.probes.add(machine.DEVICES)
        self.effects.moves_to_cuda |= name == "cuda"
        self.effects.seeds |= "seed" in name.lower()

    def _changed_by_own_function(
        self, function: Any, call: ast.Call, receiver: ast.expr | None
    ) -> set[str]:
        """The variables that are passed for parameters which a notebook function changes."""
        positional = [receiver, *call.args] if receiver else call.args
        given = dict(zip(names.parameters(function), positional, strict=False))
        given.update({word.arg: word.value for word in call.keywords if word.arg})
        return set().union(*(_holds(given[p]) for p in self._function(function) if p in given))

    def _changed_by_convention(
        self, call: ast.Call, receiver: ast.expr | None, may_change_anything: bool
    ) -> set[str]:
        """What a library's function changes, going by its name and its keywords."""
        name = names.callee_name(call)
        changed: set[str] = set()
        changed.update(*(_holds(word) for word in call.keywords if word.arg in ("out", "file")))
        is_method = receiver is not None and not self._is_imported(receiver)
        if receiver and is_method and _changes_its_object(call, receiver, may_change_anything):
            changed |= _holds(receiver)
        if call.args and _CHANGES_FIRST.fullmatch(name) and (name == "shuffle" or not is_method):
            changed |= _holds(call.args[0])
        return changed

    def _is_imported(self, node: ast.expr) -> bool:
        return _is_imported(self._history, names.root_name(node) or "", self._at)
