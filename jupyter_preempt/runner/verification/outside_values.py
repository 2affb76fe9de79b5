"""Finds from a job's code which values come from outside it, and so may differ by right.

This only explains a difference that has been seen. Variables, attributes and keys go by their bare
names, in whichever function they are.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ..rewrite import names

_CLOCK = re.compile(
    r"(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|now|utcnow|today|default_timer"
    r"|elapsed_time|(max_)?memory_(allocated|reserved|info)|virtual_memory|getrusage|cpu_percent"
)
_OUTSIDE = re.compile(
    r"id|hash|getpid|gethostname|getenv|environ|exists|is_?file|is_?dir|listdir|scandir|r?glob|stat"
    r"|getmtime|getsize|read|read_text|readlines?|urlopen|requests|httpx|recv|input|check_output"
    r"|popen|poll|is_alive|is_set|done|ready|empty|qsize|get_nowait|as_completed|imap_unordered"
    r"|urandom|uuid\d|secrets|SystemRandom|mkdtemp|mkstemp|strftime|localtime|gmtime|cpu_count"
)
_UNSEEDED_WITHOUT_ARGUMENTS = ("seed", "default_rng", "RandomState", "Random", "SeedSequence")
_ARITHMETIC = re.compile(
    r"int|float|round|abs|min|max|sum|mean|median|len|divmod|total_seconds|item"
)
_ADDS_TO = re.compile(r"append|appendleft|extend|add|update|insert")
_ONLY_REPORTS = re.compile(
    r"print|log|info|debug|warning|write|flush|format|set_(description|postfix)\w*|add_scalars?"
    r"|sleep|save\w*|dump|makedirs|mkdir|join|state_dict|checkpoint"
)
# What libraries call the timings that they log.
_LOGGED_TIMING = re.compile(
    r"(^|[_/ ])(\w*time|sec(ond)?s?|ms|speed|throughput|eta|mfu|sps|fps|mem\w*|elapsed)($|[_/ ])",
    re.I,
)
_WRAPPED = re.compile(r"^(checksum|len|state|logged)\(")


class OutsideValues:
    """Follows the clock's readings, and other answers from outside, through assignments."""

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self._nodes = list({id(n): n for tree in trees for n in ast.walk(tree)}.values())
        self._timings: set[str] = set()  # Worked out from the clock by arithmetic alone.
        self._doubtful: set[str] = set()  # May depend on the clock or on anything else outside.
        flows = [flow for node in self._nodes for flow in _flows(node)]
        size = -1
        while size != (size := len(self._timings) + len(self._doubtful)):
            for targets, source in flows:
                if self._is_a_timing(source):
                    self._timings |= targets
                if self._is_doubtful(source):
                    self._doubtful |= targets

    def is_a_timing(self, label: str) -> bool:
        """Whether the value under this label of `glimpses` is a timing or a reading of memory."""
        is_named_so = label.startswith("logged(") and _LOGGED_TIMING.search(label[7:-1])
        return bool(is_named_so or self._timings & _words(label))

    def is_doubtful(self, label: str) -> bool:
        """Whether it may depend on something outside the job's state."""
        return bool(self._doubtful & _words(label))

    def steering_branch(self) -> ast.If | None:
        """An `if` in a loop, whose test comes from outside, and which does more than to report."""
        loops = (node for node in self._nodes if isinstance(node, names.LOOPS))
        for branch in (part for loop in loops for part in ast.walk(loop)):
            if isinstance(branch, ast.If) and self._is_doubtful(branch.test):
                inside = [n for part in (*branch.body, *branch.orelse) for n in ast.walk(part)]
                if any(map(self._has_an_effect, inside)):
                    return branch
        return None

    def _has_an_effect(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = names.callee_name(node)
            return not any(known.fullmatch(name) for known in (_ONLY_REPORTS, _CLOCK, _ARITHMETIC))
        is_assigned = isinstance(node, (ast.Assign, ast.AugAssign))
        return isinstance(node, ast.Continue) or (is_assigned and not self._is_a_timing(node.value))  # type: ignore[attr-defined]

    def _is_a_timing(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = names.callee_name(node)
            if not _ARITHMETIC.fullmatch(name):
                return bool(_CLOCK.fullmatch(name))
            return any(map(self._is_a_timing, (getattr(node.func, "value", node.func), *node.args)))
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            return _name_of(node) in self._timings or self._is_a_timing(
                getattr(node, "value", _NONE)
            )
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.IfExp)):
            parts = (
                getattr(node, p, _NONE) for p in ("left", "right", "operand", "body", "orelse")
            )
            return any(map(self._is_a_timing, parts))
        return False

    def _is_doubtful(self, tree: ast.AST) -> bool:
        for node in ast.walk(tree):
            name = _name_of(node)
            if name in self._doubtful or name == "environ":
                return True
            if isinstance(node, ast.Call) and _asks_outside(node):
                return True
        return False


_NONE = ast.Constant(None)


def _words(label: str) -> set[str]:
    return set(re.findall(r"[^\W\d][\w/]*", _WRAPPED.sub("", label)))


def _asks_outside(call: ast.Call) -> bool:
    name = names.callee_name(call)
    if name in _UNSEEDED_WITHOUT_ARGUMENTS:
        return not (call.args or call.keywords)
    library = names.root_name(call.func) or ""
    return bool(_CLOCK.fullmatch(name) or _OUTSIDE.fullmatch(name) or _OUTSIDE.fullmatch(library))


def _name_of(node: ast.AST) -> str | None:
    """The variable, attribute or key that an expression ends in."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None) if isinstance(node.slice, ast.Constant) else None
        return key if isinstance(key, str) else _name_of(node.value)
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _flows(node: ast.AST) -> Iterator[tuple[set[str], ast.AST]]:
    """Each expression that this node stores or hands on, with the names that it goes to."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _assigned(target, node.value)
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        yield from _assigned(node.target, node.value)
    elif isinstance(node, ast.Dict):
        keys = (getattr(key, "value", None) for key in node.keys)
        yield from (({k}, part) for k, part in zip(keys, node.values) if isinstance(k, str))
    elif isinstance(node, ast.keyword) and node.arg:
        yield {node.arg}, node.value
    elif isinstance(node, ast.Call) and _ADDS_TO.fullmatch(names.callee_name(node)):
        receiver = _name_of(getattr(node.func, "value", _NONE))
        yield from (({receiver}, part) for part in node.args if receiver)
    elif isinstance(node, ast.FunctionDef):
        returns = (part for part in names.in_scope(node.body) if isinstance(part, ast.Return))
        yield from (({node.name}, part.value) for part in returns if part.value)


def _assigned(target: ast.AST, value: ast.AST) -> Iterator[tuple[set[str], ast.AST]]:
    if not isinstance(target, (ast.Tuple, ast.List)):
        yield set(filter(None, [_name_of(target)])), value
    elif isinstance(value, (ast.Tuple, ast.List)) and len(value.elts) == len(target.elts):
        for pair in zip(target.elts, value.elts):
            yield from _assigned(*pair)
    else:
        for part in target.elts:
            yield from _assigned(part, value)
