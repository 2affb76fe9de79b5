"""The user's own modules: those beside the notebook, or on a path that it added."""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType

from ..formats.errors import PreemptError
from ..runner.rewrite.sources import nested_code, signature
from ..runner.system.target_folders import is_in_a_target_folder

_INTERPRETER = tuple(
    {os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib")}
)
_SMALL_DATA = 1 << 20
_MOST_TRACKED = 1 << 19  # Bytes of source, which each attempt parses.


def _is_installed(path: str) -> bool:
    in_interpreter = os.path.join(path, "").startswith(_INTERPRETER) or path.endswith(".zip")
    return in_interpreter or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def imported_by(nodes: Iterable[ast.AST]) -> set[str]:
    """The modules that this code imports by absolute name."""
    found = set()
    for node in (part for tree in nodes for part in ast.walk(tree)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.add(node.module)
    return found


def find(top: str) -> importlib.machinery.ModuleSpec | None:
    """Find a top-level module without importing it."""
    with contextlib.suppress(ValueError, ImportError):
        return importlib.util.find_spec(top)
    return None


def _location(top: str) -> Path | None:
    """The file or the folder of a top-level module that is the user's own."""
    spec = None if top in ("__main__", "jupyter_preempt") else find(top)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    place = next((os.fspath(p) for p in places if p and os.path.exists(p)), None)
    if place is None or _is_installed(place):
        return None
    location = Path(os.path.abspath(place))
    # What pip has put into the notebook's own folder goes with that folder.
    is_a_library = is_in_a_target_folder(place) and not location.is_relative_to(Path.cwd())
    return None if is_a_library else location


class LocalModules:
    """The user's own modules among some imports, and those that they import in turn."""

    def __init__(self, imported: Iterable[str]) -> None:
        self.locations: dict[str, Path] = {}
        self.files: list[Path] = []
        self.parsed: dict[Path, ast.Module] = {}
        waiting = sorted({name.partition(".")[0] for name in imported})
        seen = set()
        while waiting:
            top = waiting.pop()
            if top not in seen and (location := _location(top)):
                self.locations[top] = location
                for file in _files_of(location):
                    self.files.append(file)
                    with contextlib.suppress(SyntaxError, ValueError):
                        if file.suffix == ".py":
                            tree = self.parsed[file] = ast.parse(file.read_bytes())
                            waiting += [name.partition(".")[0] for name in imported_by([tree])]
            seen.add(top)
        self.trees = list(self.parsed.values())

    def tracked(self) -> dict[Path, ast.Module]:
        """The modules whose loops are to resume.

        Of a large project, only what the kernel has loaded.
        """
        if sum(file.stat().st_size for file in self.parsed) <= _MOST_TRACKED:
            return self.parsed
        loaded = {getattr(sys.modules[name], "__file__", None) for name in self.loaded()}
        return {file: tree for file, tree in self.parsed.items() if str(file) in loaded}

    def loaded(self) -> list[str]:
        """The names of those of the modules, and of their submodules, that the kernel has imported."""
        return [name for name in sys.modules if name.partition(".")[0] in self.locations]

    def refuse_if_edited(self) -> None:
        """Raise if a module's file has changed since the kernel imported it."""
        for name in self.loaded():
            module = sys.modules[name]
            file = getattr(module, "__file__", None) or ""
            if file.endswith(".py") and os.path.exists(file) and _differs(vars(module), file):
                raise PreemptError(
                    f"{file} has changed since this kernel imported it, so the job would run other "
                    f"code than the kernel does. Run `importlib.reload({name})` and the cells that "
                    "use it, or restart the kernel."
                )

    def search_path(self, cwd: Path) -> list[tuple[str, Path]]:
        """What the kernel's `sys.path` has beyond the interpreter's own, and where in it."""
        entries = []
        place = "first"
        for entry in sys.path:
            if not _is_installed(entry):
                entries.append((place, Path(os.path.abspath(cwd / entry))))
            elif "-packages" in entry:
                place = "last"
            elif place == "first":
                place = "before packages"
        # A module that was imported before a `%cd` is no longer on the path.
        parents = {location.parent for location in self.locations.values()}
        return entries + [("before packages", p) for p in sorted(parents - {e for _, e in entries})]


def _files_of(location: Path) -> Iterator[Path]:
    if location.is_file():
        yield location
        return
    is_package = (location / "__init__.py").exists()
    for folder, inner, files in os.walk(location):
        inner[:] = sorted(name for name in inner if name.isidentifier() and name != "__pycache__")
        has_code = any(name.endswith(".py") for name in files)
        for path in (Path(folder, name) for name in sorted(files)):
            is_data = (
                is_package and has_code and path.is_file() and path.stat().st_size < _SMALL_DATA
            )
            if (path.suffix in (".py", ".so") and path.is_file()) or is_data:
                yield path


def _differs(namespace: dict[str, object], file: str) -> bool:
    own = [v for v in namespace.values() if getattr(v, "__module__", None) == namespace["__name__"]]
    own += [member for cls in own if isinstance(cls, type) for member in vars(cls).values()]
    live = [
        f.__code__ for f in own if isinstance(f, FunctionType) and f.__code__.co_filename == file
    ]
    try:
        on_disk = list(
            nested_code(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
        )
    except (SyntaxError, ValueError):
        return True
    moved = [code for code in live if code not in on_disk]
    return any(
        all(
            signature(code) != signature(other)
            for other in on_disk
            if other.co_name == code.co_name
        )
        for code in moved
    ) or _constants_differ(namespace, file)


def _constants_differ(namespace: dict[str, object], file: str) -> bool:
    """Whether a constant such as `LR = 0.1` was edited. It is checked if the `.pyc` is outdated."""
    cached = namespace.get("__cached__")
    if not isinstance(cached, str) or not os.path.exists(cached):
        return False
    header = Path(cached).read_bytes()[:16]
    status = os.stat(file)
    if (
        header[4:8] != bytes(4)
        or int.from_bytes(header[8:12], "little") == int(status.st_mtime) & 0xFFFFFFFF
    ):
        return False
    for node in ast.parse(Path(file).read_bytes()).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.targets[0])
            if namespace.get(name) != node.value.value:
                return True
    return False
