"""What one package offers to another says what it does. ruff asks the same of modules and classes."""

import ast
import importlib.util
from pathlib import Path

import jupyter_preempt

ROOT = Path(jupyter_preempt.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
}


def package_of(module):
    return module.rpartition(".")[0]


def names_taken(tree, package):
    """The full name of whatever this module imports, or reads from a module that it imports."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported.update({a.asname or a.name: f"{source}.{a.name}" for a in node.names})
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield f"{imported[node.value.id]}.{node.attr}"


def test_each_function_that_another_package_calls_has_a_docstring():
    trees = {module: ast.parse(path.read_text()) for module, path in FILES.items()}
    functions = {
        f"{module.removesuffix('.__init__')}.{node.name}": (package_of(module), node)
        for module, tree in trees.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
    }
    shared = {
        name
        for module, tree in trees.items()
        for name in names_taken(tree, package_of(module))
        if name in functions and functions[name][0] != package_of(module)
    }
    assert len(shared) > 100
    bare = sorted(name for name in shared if not ast.get_docstring(functions[name][1]))
    assert not bare, "\n".join(bare)
