"""Finds what the kernel has done to the job's libraries, and that the worker has to do too."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from ..environments.loaded import loaded_libraries
from ..runner.rewrite import names
from ..runner.state.attributes import attributes_of, items_of
from ..runner.state.library_watch import is_a_setting, is_named_as_set_up, is_worth_repeating
from .dataflow.effects import Analysis
from .kernel.history import History, Statement
from .modules import imported_by

_CHANGES_A_CONTAINER = ("update", "append", "extend", "add", "insert", "setdefault")


def _top(module: str) -> str:
    return module.partition(".")[0]


class LibrarySetUp:
    """Looks through the kernel's history for set-up that bears on a job with these imports."""

    def __init__(
        self, history: History, analysis: Analysis, variables: Mapping[str, Any], imports: set[str]
    ) -> None:
        self._history = history
        self._analysis = analysis
        self._variables = variables
        self._imports = set(map(_top, imports))
        self._in_use: set[str] | None = None

    def _is_in_use(self, packages: Collection[str]) -> bool:
        """Whether the job imports one of these, or its libraries do."""
        if not self._imports.isdisjoint(packages):
            return True
        if packages and self._in_use is None:
            loaded = loaded_libraries(self._imports)
            self._in_use = {name for name, holders in loaded.items() if holders}
        return bool(packages) and not set(packages).isdisjoint(self._in_use or ())

    def statements(self) -> list[Statement]:
        """Those to replay. Of several with the same text, the last."""
        found = {}
        for statement in self._history.statements:
            if not (statement.failed or statement.cell.setup or statement.is_import):
                packages = self._set_up_by(statement)
                if packages and self._is_in_use(packages):
                    found[statement.text] = statement
        return [s for s in found.values() if not self._analysis.why_unrepeatable(s)]

    def _set_up_by(self, statement: Statement) -> set[str]:
        """The packages that a statement has been seen to set up, or says that it does."""
        nodes = list(names.in_scope(statement.nodes))
        if any(
            isinstance(node, (ast.Assign, ast.AugAssign)) and names.bindings([node])
            for node in nodes
        ):
            return set()
        packages = {_top(module) for node in nodes for module in self._named_by(node, statement)}
        seen = statement.run.set_up if statement.run else set()
        if seen:
            effects = self._analysis.of(statement)
            read = {read.name for read in statement.reads} | effects.through_functions
            values = [self._variables[name] for name in read & self._variables.keys()]
            if not (effects.mutates or effects.rebinds) and all(map(is_a_setting, values)):
                packages |= seen
        return packages

    def _named_by(self, node: ast.AST, statement: Statement) -> Iterator[str]:
        """The module that this node sets up by its form, as `lib.register(x)` or `lib.TABLE[k] = x`."""
        targets: list[tuple[Any, str]] = []
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets = [(node.value.func, names.callee_name(node.value))]
        elif isinstance(node, names.DEFINITIONS):
            called = (getattr(part, "func", part) for part in node.decorator_list)
            targets = [(part, ast.unparse(part).rpartition(".")[2]) for part in called]
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            targets = [(node, "update")]
        for target, name in targets:
            root = names.root_name(target) or ""
            binder = self._history.binder(root, statement.index)
            if not (binder and binder.is_import) or self._is_own(root):
                continue
            for module in imported_by(binder.nodes):
                inner = _value_of(getattr(target, "value", target), self._variables)
                is_a_table = name in _CHANGES_A_CONTAINER and type(inner) in (dict, list, set)
                if is_named_as_set_up(name, module) or (is_a_table and is_worth_repeating(module)):
                    yield module
                    yield from [name] if name in sys.modules else []  # As `tqdm.pandas`.

    def _is_own(self, name: str) -> bool:
        """Whether an imported name is from one of the user's modules, whose state is sent."""
        value = self._variables.get(name)
        origin = getattr(
            type(value) if type(value) is not FunctionType else value, "__module__", ""
        )
        module = value if isinstance(value, ModuleType) else sys.modules.get(origin)
        file = getattr(module, "__file__", None) or "-packages"
        return "-packages" not in file and _top(getattr(module, "__name__", "")) not in (
            sys.stdlib_module_names
        )

    def modules(self, trees: Iterable[ast.AST]) -> list[str]:
        """The modules to import beside those that the job's code names, in the kernel's order."""
        imports = [n for s in self._history.statements for n in names.in_scope(s.nodes)]
        candidates = dict.fromkeys(name for node in imports for name in _modules_in(node))
        foreign = {_top(name) for name in candidates} - self._imports - sys.stdlib_module_names
        foreign = set(filter(is_worth_repeating, foreign))
        plugins = _known_to(self._imports, foreign) if foreign else set()
        read = {read.name for s in self._history.statements for read in s.reads}
        unread = {name for node in imports for name in _modules_in(node, unless_among=read)}
        found = [
            name
            for name in candidates
            if _top(name) in plugins or (name in unread and _top(name) in self._imports)
        ]
        reached = (_value_of(n, self._variables) for tree in trees for n in ast.walk(tree))
        found += [m.__name__ for m in reached if type(m) is ModuleType and "." in m.__name__]
        dotted = (
            a.name for n in imports if isinstance(n, ast.Import) for a in n.names if not a.asname
        )
        found += [name for name in dotted if "." in name and _top(name) in self._imports]
        return [name for name in dict.fromkeys(found) if name in sys.modules]


def _modules_in(node: ast.AST, unless_among: Collection[str] = ()) -> list[str]:
    """The loaded modules that an import statement names, without those bound to these names."""
    if not isinstance(node, (ast.Import, ast.ImportFrom)):
        return []
    package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    aliases = [alias for alias in node.names if names.bindings([alias])[:1] != [""]]
    wanted = [package + a.name for a in aliases if not set(names.bindings([a])) & set(unless_among)]
    if package and not unless_among:
        wanted.append(package[:-1])
    return [name for name in wanted if name in sys.modules]


def _value_of(node: ast.AST, variables: Mapping[str, Any]) -> Any:
    """What `a.b.c` is, if `a` is a variable and the others are attributes of modules. Else None."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    owner = _value_of(node.value, variables) if isinstance(node, ast.Attribute) else None
    return vars(owner).get(getattr(node, "attr", "")) if isinstance(owner, ModuleType) else None


def _known_to(libraries: set[str], foreign: set[str]) -> set[str]:
    """Those of the foreign packages that have entered themselves in a table or class of a library."""
    holders = loaded_libraries(foreign)
    extended = {name for name in libraries if holders.get(name)}  # A plugin imports its library.
    found: set[str] = set()
    for name, module in list(sys.modules.items()):
        if _top(name) in extended and type(module) is ModuleType:
            for value in list(vars(module).values()):
                is_own_class = type(value) is type and value.__module__ == name
                entries = list(vars(value).values()) if is_own_class else items_of(value)
                found.update(_origins(entries if len(entries) < 20_000 else ()))
    return {
        package for package in found & foreign if not extended.isdisjoint(_uses(holders, package))
    }


def _uses(holders: Mapping[str, list[str]], package: str) -> set[str]:
    return {name for name, users in holders.items() if package in users}


def _origins(entries: Iterable[Any]) -> Iterator[str]:
    """The packages of the code in these entries, and of entry points such as "package.module:Env"."""
    for entry in entries:
        is_an_object = not isinstance(entry, (str, int, float, type, FunctionType, ModuleType))
        for part in (entry, *(attributes_of(entry).values() if is_an_object else ())):
            if type(part) is str:
                yield from [_top(part.partition(":")[0])] if ":" in part[:200] else []
            elif type(part) in (FunctionType, type):
                yield _top(str(part.__module__))
