"""A `with` block that has a loop in it, and how it is entered again on resume."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, cast

from ..rewrite.syntax import FRAME
from ..state import contexts, library_globals
from ..state.open_files import adapter_of
from ..state.packing import ATOMS, Packer
from ..state.registry import from_notebook, reduces, stored, type_name

# Entering these a second time is known to change nothing that is saved.
_HARMLESS = (
    "torch.",
    "io.",
    "contextlib.",
    "tqdm.",
    "thread.",
    "threading.",
    "concurrent.",
    "numpy.",
    "warnings.",
    "multiprocessing.",
    "sqlite3.",
    "mlflow.",
    "wandb.",
)
_ENDS_NOTHING = ("torch.", "io.", "tqdm.", "thread.", "threading.", "numpy.", "warnings.")
_GeneratorBlock = contextlib._GeneratorContextManager
_left_open: list[Any] = []  # Kept alive, as a generator that is freed runs its `finally`.


class SetUpIsOver(BaseException):
    """Ends the run of the job's set-up in a refit. The job's `except` and `finally` do not see it."""


def is_dropping_the_run() -> bool:
    """Whether `SetUpIsOver` is being raised, so that a `finally` block must be skipped."""
    return sys.exc_info()[0] is SetUpIsOver


@contextlib.contextmanager
def entering_again() -> Iterator[None]:
    """Wrap a manager's second entry, so that it leaves alone what the checkpoint has put back."""
    with library_globals.set_aside(), contexts.keeping_restored_values():
        yield


@stored("block.block")
class Block:
    """Wraps the context manager of a `with` block, so that a resume can enter the block again.

    A manager from the notebook is saved as it is, and is not entered twice. A library's manager may
    keep its effect in the process, as `torch.no_grad` does. It is entered again, and then gets back
    the values that it remembered from its first entry.
    """

    def __init__(self, manager: Any, place: str) -> None:
        self.manager = manager
        self.place = place
        self.call: Any = None
        self.entered = False
        self.binds = True
        self.name = type_name(manager)
        self.own = from_notebook(type(manager))
        if type(manager) is _GeneratorBlock:
            self.own = cast(Any, manager.gen).gi_code.co_varnames[:1] == (FRAME,)
            self.name = f"{manager.func.__module__}.{manager.func.__name__}"
            self.call = None if self.own else (manager.func, manager.args, manager.kwds)

    def __enter__(self) -> Any:
        if not self.entered:
            if not hasattr(type(self.manager), "__exit__"):
                raise TypeError(f"{type_name(self.manager)!r} object is not a context manager")
            value = type(self.manager).__enter__(self.manager)
            self.entered = True
            return value
        self.binds = self.call is not None
        if self.own or adapter_of(self.manager):  # Entering an open file does nothing.
            return None
        if _has_redirected(self.manager):
            return None
        if self.call:
            self.manager = _GeneratorBlock(*self.call)
        attributes = getattr(self.manager, "__dict__", {})
        remembered = {name: value for name, value in attributes.items() if _is_plain(value)}
        with entering_again():
            value = type(self.manager).__enter__(self.manager)
        attributes.update(remembered)
        return value

    def __exit__(self, *error: Any) -> Any:
        if error[0] is SetUpIsOver:  # The job goes on inside this block, so its work is not over.
            if self.name.startswith(_ENDS_NOTHING):
                type(self.manager).__exit__(self.manager, None, None, None)
            _left_open.append(self.manager)
            return False
        return type(self.manager).__exit__(self.manager, *error)


def _is_plain(value: Any) -> bool:
    """Whether a manager may have remembered this as an earlier setting, as autocast does a dtype."""
    return type(value) in ATOMS or type_name(value) == "torch.dtype"


def _has_redirected(manager: Any) -> bool:
    """Whether this is a `redirect_stdout` or its like, whose stream the resume has put in place."""
    kinds = contextlib.redirect_stdout, contextlib.redirect_stderr
    return type(manager) in kinds and getattr(sys, manager._stream) is manager._new_target


def _entering_does_nothing(manager: Any) -> bool:
    code = getattr(getattr(type(manager), "__enter__", None), "__code__", None)
    return bool(code and code.co_code == (lambda self: self).__code__.co_code)


@reduces(Block)
def _block(packer: Packer, block: Block) -> Any:
    is_harmless = block.name.startswith(_HARMLESS) or _entering_does_nothing(block.manager)
    if not (block.own or is_harmless or adapter_of(block.manager)):
        packer.note(
            "warning",
            f"The `with` block at {block.place} ({block.name}) is entered again on resume. If "
            "entering it changes your variables, the result will differ: open it inside the loop.",
        )
    state = {**vars(block), "manager": None if block.call else block.manager}
    return object.__new__, (Block,), state
