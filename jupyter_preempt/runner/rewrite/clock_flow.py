"""Follows readings of a clock through source code, to find those that time is measured against.

A reading stays one when it is assigned, passed, returned, or has a duration added. Where two readings
meet in a subtraction or a comparison, the places that they came from hold a *start*: the beginning of
a span of time, or its deadline. A reading that meets no other is only a record.

Order of execution is ignored, and attributes and functions go by their names alone. So the values
that are found in these places are checked too: see `state.clocks`.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Union

from . import names

GLOBAL, FIELD, RESULT = "", ".", "()"  # Scopes. Any other is the name of a function.
WALL = "time"
_OF_THE_TIME_MODULE = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_PASS_ON = {"int", "float", "round", "min", "max", "list", "tuple", "deque", "dict", "Value"}
_CONVERT = {"timestamp", "astimezone", "replace", "copy", "item"}
_TAKE_OUT = {"get", "pop", "popleft", "setdefault", "values"}
_PUT_IN = {"append", "appendleft", "add", "insert", "setdefault"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Clock(NamedTuple):
    """One of the `time` module's clocks, and how many units a reading has to the second."""

    name: str
    scale: float = 1


class Place(NamedTuple):
    """A variable, an attribute or key, or a function's result. A container stands for its items."""

    scope: str
    name: str


_Source = Union[Clock, Place]


class _Scope(NamedTuple):
    functions: tuple[tuple[str, frozenset[str]], ...] = ()  # With their locals, innermost first.
    owner: str = ""  # The class around it.
    is_a_class_body: bool = False

    def place(self, name: str) -> Place:
        return Place(next((f for f, local in self.functions if name in local), GLOBAL), name)


def _clock_named(name: str) -> Clock | None:
    if name == "default_timer":
        return Clock("perf_counter")
    plain = name.removesuffix("_ns")
    return Clock(plain, 1 if plain == name else 10**9) if plain in _OF_THE_TIME_MODULE else None


class ClockFlow:
    """What some code does with readings of clocks."""

    def __init__(self, trees: Sequence[ast.AST], known: Iterable[Any] = ()) -> None:
        """`known` is the `summary` of code that has run before, such as a kernel's earlier cells."""
        self.readings: dict[Place, set[Clock]] = collections.defaultdict(set)
        self.starts: dict[Place, set[Clock]] = {}
        # What is subtracted from a reading, but is not seen to be given one.
        self.suspects: dict[Place, set[Clock]] = {}
        # For each attribute, the classes whose methods give it a reading. "" stands for any.
        self.owners: dict[str, set[str]] = collections.defaultdict(set)
        self.compared: set[Place] = set()  # What is tested against the present time.
        self._modules = {"time", "timeit"}
        self._functions: dict[str, list[ast.FunctionDef]] = collections.defaultdict(list)
        self._flows: list[tuple[Place, ast.expr, _Scope, str]] = []
        self._meetings: list[tuple[ast.expr, ast.expr, _Scope, bool]] = []
        self._tests: list[tuple[ast.expr, _Scope]] = []
        self._calls: list[tuple[ast.Call, _Scope]] = []
        self._known_starts: list[Place] = []
        self._differences: set[ast.AST] = set()  # The subtractions that give a reading.
        for scope, name, clocks, owners, is_a_start in known:
            self.readings[Place(scope, name)].update(Clock(*clock) for clock in clocks)
            self._known_starts += [Place(scope, name)] if is_a_start else []
            self.owners[name].update(owners)
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self._learn_imports(nodes)
        if self.readings or any(map(self._clock_of, nodes)):
            for tree in trees:
                self._visit(tree, _Scope())
            self._solve()
        self.readings = {place: clocks for place, clocks in self.readings.items() if clocks}

    def summary(self) -> list[Any]:
        """The places that hold readings, as plain values."""
        return [
            (
                *place,
                sorted(map(tuple, clocks)),
                sorted(self.owners.get(place.name, ())),
                place in self.starts,
            )
            for place, clocks in sorted(self.readings.items())
        ]

    def _learn_imports(self, nodes: list[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.Import):
                self._modules.update(a.asname for a in node.names if a.asname and a.name == "time")
            elif isinstance(node, ast.ImportFrom) and node.module in ("time", "timeit"):
                for alias in node.names:
                    for name in _OF_THE_TIME_MODULE if alias.name == "*" else [alias.name]:
                        if clock := _clock_named(name):
                            self.readings[Place(RESULT, alias.asname or name)].add(clock)

    def _clock_of(self, node: ast.AST) -> Clock | None:
        """The clock that an expression such as `time.time` or `datetime.now` names."""
        if not isinstance(node, ast.Attribute):
            return None
        if node.attr in ("now", "utcnow", "today"):
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "self")
            return None if owner == "self" else Clock(WALL)
        return _clock_named(node.attr) if getattr(node.value, "id", "") in self._modules else None

    def _visit(self, node: Any, scope: _Scope) -> None:
        if isinstance(node, ast.ClassDef):
            scope = _Scope(scope.functions, node.name, True)
        elif isinstance(node, names.FUNCTIONS):
            scope = self._enter(node, scope)
        else:
            self._note_flows(node, scope)
            self._note_meetings(node, scope)
        for child in ast.iter_child_nodes(node):
            self._visit(child, scope)

    def _enter(self, node: Any, around: _Scope) -> _Scope:
        name, given = getattr(node, "name", "<lambda>"), node.args
        local = frozenset({*names.local_names(node), *names.parameters(node)})
        self._functions[around.owner if name == "__init__" else name].append(node)
        positional = [*given.posonlyargs, *given.args]
        defaults = [*zip(positional[::-1], given.defaults[::-1])]
        for parameter, default in (*defaults, *zip(given.kwonlyargs, given.kw_defaults)):
            if default:
                self._flows.append((Place(name, parameter.arg), default, around, ""))
        return _Scope(((name, local), *around.functions), around.owner)

    def _note_flows(self, node: Any, scope: _Scope) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value, scope)
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr)) and node.value:
            self._assign(node.target, node.value, scope)
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._assign(node.target, node.iter, scope)
        elif isinstance(node, (ast.Return, ast.Yield)) and node.value and scope.functions:
            self._flows.append((Place(RESULT, scope.functions[0][0]), node.value, scope, ""))
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values):
                if name := _text_of(key):
                    self._flows.append((Place(FIELD, name), value, scope, ""))
        elif isinstance(node, ast.Call):
            self._calls.append((node, scope))

    def _note_meetings(self, node: Any, scope: _Scope) -> None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            self._meetings.append((node.left, node.right, scope, True))
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS):
            sides = [node.left, *node.comparators]
            self._meetings += [(one, other, scope, False) for one, other in zip(sides, sides[1:])]
            self._tests.append((node, scope))

    def _assign(self, target: ast.expr, value: ast.expr, scope: _Scope) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            values = getattr(value, "elts", ())
            for n, part in enumerate(target.elts):
                self._assign(part, values[n] if len(values) == len(target.elts) else value, scope)
        elif isinstance(target, ast.Name) and scope.is_a_class_body:
            self._flows.append((Place(FIELD, target.id), value, scope, scope.owner))
        else:
            holder = target.value if isinstance(target, ast.Subscript) else target
            is_own = getattr(getattr(holder, "value", None), "id", "") == "self"
            owner = scope.owner if is_own and not _text_of(getattr(target, "slice", None)) else ""
            places = [s for s in self._sources(target, scope) if isinstance(s, Place)]
            self._flows += [(place, value, scope, owner) for place in places[:1]]

    def _pass_arguments(self, call: ast.Call, scope: _Scope) -> None:
        name = names.callee_name(call)
        if name in _PUT_IN and isinstance(call.func, ast.Attribute) and call.args:
            self._assign(call.func.value, call.args[-1], scope)
        for function in self._functions.get(name, ()):
            own = getattr(function, "name", "")
            parameters = [p for p in names.parameters(function) if p not in ("self", "cls")]
            given = [*zip(parameters, call.args), *((k.arg, k.value) for k in call.keywords)]
            self._flows += [(Place(own, p), value, scope, "") for p, value in given if p]
        if name not in self._functions:  # It may make a record, as a dataclass or `dict` does.
            self._flows += [
                (Place(FIELD, k.arg), k.value, scope, "") for k in call.keywords if k.arg
            ]

    def _sources(self, node: Any, scope: _Scope) -> Iterator[_Source]:
        """The clocks and places whose reading an expression may give."""
        if clock := self._clock_of(node):
            yield clock
        elif isinstance(node, ast.Name):
            yield scope.place(node.id)
            yield Place(RESULT, node.id)
        elif isinstance(node, ast.Attribute):
            yield Place(FIELD, node.attr)
            yield Place(RESULT, node.attr)  # A property.
        elif isinstance(node, ast.Subscript):
            key = _text_of(node.slice)
            yield from [Place(FIELD, key)] if key else self._sources(node.value, scope)
        elif isinstance(node, ast.BinOp):
            yield from self._sources_of_arithmetic(node, scope)
        else:
            for part in _passed_on(node):
                yield from self._sources(part, scope)

    def _sources_of_arithmetic(self, node: ast.BinOp, scope: _Scope) -> Iterator[_Source]:
        if isinstance(node.op, ast.Add):
            yield from (*self._sources(node.left, scope), *self._sources(node.right, scope))
        elif isinstance(node.op, ast.Sub):
            yield from self._sources(node.left, scope) if node.left in self._differences else ()
        elif isinstance(node.op, (ast.Mult, ast.Div, ast.FloorDiv)):
            is_a_product = isinstance(node.op, ast.Mult)
            pairs = [(node.left, node.right), (node.right, node.left)][: 1 + is_a_product]
            for reading, factor in pairs:
                if isinstance(factor, ast.Constant) and isinstance(factor.value, (int, float)):
                    by = factor.value if is_a_product or not factor.value else 1 / factor.value
                    is_fresh = isinstance(reading, ast.Call)
                    for clock in self._clocks(reading, scope) if is_fresh and by else ():
                        yield Clock(clock.name, clock.scale * by)

    def _clocks(self, node: ast.expr, scope: _Scope) -> set[Clock]:
        found: set[Clock] = set()
        for source in self._sources(node, scope):
            found.update([source] if isinstance(source, Clock) else self.readings.get(source, ()))
        return found

    def _places(self, node: ast.expr, scope: _Scope) -> list[Place]:
        return [source for source in self._sources(node, scope) if isinstance(source, Place)]

    def _spread(self) -> None:
        for _ in range(_FURTHEST):
            has_grown = False
            for place, value, scope, owner in self._flows:
                if clocks := self._clocks(value, scope):
                    has_grown |= not clocks <= self.readings[place]
                    self.readings[place] |= clocks
                    self.owners[place.name].update([owner] if place.scope == FIELD else ())
            if not has_grown:
                return

    def _solve(self) -> None:
        for call, scope in self._calls:
            self._pass_arguments(call, scope)
        self._spread()
        # A reading less a duration is a reading, but which is which shows only now.
        for left, right, scope, is_a_difference in self._meetings:
            if is_a_difference and not self._clocks(right, scope):
                self._differences.add(left)
                for place in self._places(right, scope) if self._clocks(left, scope) else ():
                    self.suspects.setdefault(place, set()).update(self._clocks(left, scope))
        self._spread()
        waiting = list(self._known_starts)
        for left, right, scope, _ in self._meetings:
            if self._clocks(left, scope) and self._clocks(right, scope):
                waiting += [*self._places(left, scope), *self._places(right, scope)]
        given = collections.defaultdict(list)
        for place, value, scope, _ in self._flows:
            given[place].append((value, scope))
        while waiting:
            place = waiting.pop()
            if place not in self.starts and self.readings.get(place):
                self.starts[place] = self.readings[place]
                waiting += [p for value, scope in given[place] for p in self._places(value, scope)]
        for test, scope in self._tests:
            parts = [part for part in ast.walk(test) if isinstance(part, ast.expr)]
            if any(isinstance(part, ast.Call) and self._clocks(part, scope) for part in parts):
                self.compared.update(p for part in parts for p in self._places(part, scope))


_FURTHEST = 50  # Rounds of assignments. Only a function that scales its own result needs a limit.


def _text_of(node: Any) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _passed_on(node: Any) -> list[ast.expr]:
    """The parts of an expression whose value it may give, or hold as an item."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, (ast.BoolOp, ast.List, ast.Tuple)):
        return node.values if isinstance(node, ast.BoolOp) else node.elts
    if isinstance(node, (ast.NamedExpr, ast.Lambda, ast.DictComp)):
        return [node.body if isinstance(node, ast.Lambda) else node.value]
    if isinstance(node, ast.Dict):
        return [value for key, value in zip(node.keys, node.values) if not _text_of(key)]
    if not isinstance(node, ast.Call):
        return []
    name = names.callee_name(node)
    if name == "field":
        return [keyword.value for keyword in node.keywords]
    if name in _PASS_ON:
        return node.args
    if name in _TAKE_OUT and node.args and _text_of(node.args[0]):
        return [ast.Subscript(node.func, node.args[0], ast.Load())]
    if name in _CONVERT | _TAKE_OUT and isinstance(node.func, ast.Attribute):
        return [node.func.value]
    return [node.func]
