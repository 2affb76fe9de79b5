"""Watches a short piece of code, to see whether it sets a library up, as `tqdm.pandas()` does.

Such a call leaves its effect in the library's modules or classes, where no variable leads. It is
safe to repeat in another process if it has done nothing else.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from .attributes import attributes_of, items_of
from .definitions import is_code
from .packing import ATOMS

# A call of such a name is taken for set-up also where its effect is out of sight, as in C code.
_SETS_UP = re.compile(r"(un|de)?register(_?\w+)?|(monkey_?)?patch(_\w+)?|pandas|setNumThreads")
# What these keep is saved in other ways, or belongs to one process.
_SAVED_OTHERWISE = re.compile(
    r"(jupyter_preempt|IPython|ipykernel|zmq|traitlets|tornado|comm|asyncio|importlib|_frozen_\w+"
    r"|os|posixpath|sys|re|sre_\w+|enum|abc|typing|functools|linecache|inspect|encodings|codecs"
    r"|logging|warnings|random|decimal|atexit|signal|weakref|_weakrefset|threading|site|gc"
    r"|torch\.(cuda|xpu|mps|mtia|random)|numpy\.random|keras\.src\.backend\.common)(\..*)?"
)
# A call that runs any of these does more than to set up.
_DOES_MORE = re.compile(
    r"(socket|ssl|http|subprocess|shutil|tempfile|multiprocessing\.(process|pool)|wandb|mlflow|ray"
    r"|matplotlib|torch\.(distributed|serialization|autograd|_dynamo)|jax\._src\.distributed"
    r"|accelerate|deepspeed|IPython\.core\.(display_functions|formatters))(\..*)?"
)
_FILE_CALLS = {"open", "makedirs", "mkdir", "remove", "unlink", "rename", "system"}
_A_CACHE = re.compile(r"(?i)cache|memo|warn|seen|count|_id$|initial")
_MOST_CALLS = 3000
_WIDEST = 200  # A longer container counts by its length alone.


def is_named_as_set_up(name: str, module: str) -> bool:
    """Whether a function of this name, in a library's module of that name, is known to set it up."""
    return bool(_SETS_UP.fullmatch(name)) and is_worth_repeating(module)


def is_worth_repeating(module: str) -> bool:
    """Whether what a module keeps would otherwise be lost, and is more than a connection."""
    return not (_SAVED_OTHERWISE.fullmatch(module) or _DOES_MORE.fullmatch(module))


def is_a_setting(value: Any, depth: int = 4) -> bool:
    """Whether a call cannot change this value, or draw on it: code, text, numbers and the like."""
    if (
        type(value) in ATOMS
        or is_code(value)
        or issubclass(type(value), (os.PathLike, functools.partial))
    ):
        return True
    if type(value) not in (list, tuple, dict, set) or not depth or len(value) > _WIDEST:
        return False
    return all(is_a_setting(item, depth - 1) for item in items_of(value))


def _stamp(value: Any, depth: int) -> Any:
    """Changes when a value is replaced, or one of its nearest parts is."""
    if type(value) in ATOMS or not depth:
        return id(value)
    if isinstance(value, type):
        parts = {n: part for n, part in vars(value).items() if not n.startswith("__")}
    else:
        parts = {} if is_code(value) else attributes_of(value)
    sizes = (base.__len__(value) for base in (dict, list, set) if issubclass(type(value), base))
    size = next(sizes, 0)
    inside = [p for n, p in parts.items() if not _A_CACHE.search(str(n))][:_WIDEST]
    inside += items_of(value) if size <= _WIDEST else []
    return id(value), size, [_stamp(part, depth - 1) for part in inside]


@functools.lru_cache(maxsize=4096)
def _attributes_set_by(code: CodeType) -> set[str]:
    if dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
        return set()
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _resources() -> tuple[int, int]:
    with contextlib.suppress(OSError):
        return threading.active_count(), len(os.listdir("/dev/fd"))
    return threading.active_count(), 0


class LibraryWatch:
    """Notes the globals that a library's functions use as they are called, to compare afterwards."""

    def __init__(self, own_folder: str) -> None:
        """The modules in `own_folder` are the user's, whose state is saved."""
        self._own_folder = os.path.join(own_folder, "")
        self._stamps: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._classes: dict[type, Any] = {}
        self._setters: list[FrameType] = []
        self._seen: set[CodeType] = set()
        self._calls = 0
        self._importing: FrameType | None = None
        self.does_more = False
        self.changed: set[str] = set()  # The top-level packages, unless it `does_more`.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch what runs in this block, until it is clear that this is more than set-up."""
        if sys.gettrace():  # A debugger's.
            yield
            return
        resources = _resources()
        sys.settrace(self._called)
        try:
            yield
        finally:
            if sys.gettrace() == self._called:
                sys.settrace(None)
            with self._giving_up_on_error():
                if not self.does_more and (changed := set(self._changed_modules())):
                    self.does_more = _resources() > resources
                    packages = {name.partition(".")[0] for name in changed}
                    self.changed = set() if self.does_more else packages
            self._stamps, self._classes, self._setters = {}, {}, []

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        """Looking at a library's objects can raise anything, which must not end the watched code."""
        try:
            yield
        except Exception:
            self.does_more = True

    def _called(self, frame: FrameType, event: str, _: Any) -> Any:
        code, space = frame.f_code, frame.f_globals
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
            return None
        if code.co_name == "_find_and_load":  # What an import does, it does in every process.
            self._importing, frame.f_trace_lines = frame, False
            return self._called
        self._calls += 1
        module = str(space.get("__name__"))
        if code not in self._seen:
            self._seen.add(code)
            if _DOES_MORE.fullmatch(module):
                self.does_more = True
            elif self._is_a_library(module, code):
                with self._giving_up_on_error():
                    self._note(frame)
            elif module == "__main__":
                self.does_more |= not _FILE_CALLS.isdisjoint(code.co_names)
        if self.does_more or self._calls > _MOST_CALLS:
            self.does_more = True
            sys.settrace(None)
        return None

    def _is_a_library(self, module: str, code: CodeType) -> bool:
        file = code.co_filename
        is_own = module == "__main__" or (
            file.startswith(self._own_folder) and "-packages" not in file
        )
        return not (is_own or _SAVED_OTHERWISE.fullmatch(module))

    def _note(self, frame: FrameType) -> None:
        code = frame.f_code
        spaces = [frame.f_globals]
        used = (frame.f_globals.get(name) for name in code.co_names)
        spaces += [
            vars(m) for m in used if type(m) is ModuleType and is_worth_repeating(m.__name__)
        ]
        for space in spaces:
            for name in code.co_names:
                is_kept = name in space or space is frame.f_globals
                if is_kept and (id(space), name) not in self._stamps and not _A_CACHE.search(name):
                    self._stamps[id(space), name] = space, _stamp(space.get(name), 2)
        for value in frame.f_locals.values():
            if isinstance(value, type) and value not in self._classes:
                self._classes[value] = _stamp(value, 2)
        if _attributes_set_by(code):
            self._setters.append(frame)

    def _changed_modules(self) -> Iterator[str]:
        for (_, name), (space, stamp) in self._stamps.items():
            value = space.get(name)
            is_of_a_module = "__name__" in space  # Generated code may have globals of its own.
            if is_of_a_module and type(value) is not ModuleType and _stamp(value, 2) != stamp:
                yield space["__name__"]
        classes = [cls for cls, stamp in self._classes.items() if _stamp(cls, 2) != stamp]
        for frame in self._setters:  # It may have imported the class that it then changed.
            own = frame.f_globals.get("__name__", "")
            assigned = _attributes_set_by(frame.f_code)
            for cls in (value for value in frame.f_locals.values() if isinstance(value, type)):
                if any(getattr(vars(cls).get(n), "__module__", None) == own for n in assigned):
                    classes += [cls] if cls.__module__ != own else []
        modules = (str(cls.__module__) for cls in classes)
        yield from (name for name in modules if name != "__main__" and is_worth_repeating(name))
