"""Gives the `with` blocks of a plain frame their effect again, on a resume.

A block's manager is saved as it is, and is not entered twice. But a manager that only holds settings
must have its effect in the process, as a library's `config_context` does. So a twin of it is entered,
and is never left. The saved one still ends the block, and puts back what it remembers.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from ..interpreter import continuations, frame_memory
from ..interpreter.bytecode import variables_of
from ..state.attributes import attributes_of, is_only_attributes
from ..state.library_watch import is_a_setting
from ..state.registry import from_notebook, type_name
from .blocks import Block, entering_again

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_WRITES = os.O_WRONLY | os.O_RDWR
_ACTS = ("os.", "shutil.", "subprocess.", "socket.", "tempfile.")
_ONLY_LOOKS = ("os.listdir", "os.scandir", "os.putenv", "os.unsetenv")
_twins: list[Any] = []  # Kept alive, as a generator that is freed runs its `finally`.
_entering = threading.local()


def in_stack(stack: Sequence[Any]) -> list[Any]:
    """The managers whose `__exit__` a frame's stack holds, outermost first."""
    found = []
    for number, value in enumerate(stack):
        following = next(iter(stack[number + 1 :]), None)
        if type(value) in (MethodType, BuiltinMethodType) and _is_the_exit_of(
            value.__self__, value
        ):
            found.append(value.__self__)
        # Since Python 3.14 the function and its object take a slot each.
        elif value is getattr(type(following), "__exit__", found):
            found.append(following)
    return found


def _is_the_exit_of(owner: Any, method: Any) -> bool:
    return hasattr(type(owner), "__exit__") and owner.__exit__ == method


def enter_again(manager: Any) -> None:
    """Give a restored manager the effect on the process that it had."""
    kind = type(manager)
    if kind is Block or issubclass(kind, _LOCKS):
        manager.__enter__()
    elif kind is contextlib.ExitStack:
        for inner in in_stack([callback for _, callback in manager._exit_callbacks]):
            enter_again(inner)
    elif kind is contextlib._GeneratorContextManager:
        if make := _fresh_generator(manager.gen):
            _enter_twin(make, next)
    elif type_name(manager).startswith("torch."):
        block = Block(manager, "")
        block.entered = True
        block.__enter__()
    elif (
        is_only_attributes(kind)
        and not from_notebook(kind)
        and is_a_setting(attributes_of(manager))
    ):
        _enter_twin(functools.partial(copy.deepcopy, manager), kind.__enter__)


def _fresh_generator(generator: Any) -> Callable[[], Any] | None:
    """The call that has made a library's generator, if its parameters hold nothing but settings."""
    frame = generator.gi_frame
    if frame is None or frame.f_globals.get("__name__") == "__main__":
        return None
    code = continuations.place_of(frame)[0]
    variables = dict(zip(variables_of(code), frame_memory.values_in(frame, 0)))
    spec = inspect.getargs(code)
    names = [name for name in (*spec.args, spec.varargs, spec.varkw) if name]
    given = {name: _content_of(variables[name]) for name in names}
    if code.co_freevars or not is_a_setting(given) or frame_memory.Empty in given.values():
        return None
    given = copy.deepcopy(given)
    args = [
        *(given[name] for name in spec.args[: code.co_argcount]),
        *given.get(spec.varargs or "", ()),
    ]
    keywords = {name: given[name] for name in spec.args[code.co_argcount :]}
    function = FunctionType(code, frame.f_globals)
    return functools.partial(function, *args, **keywords, **given.get(spec.varkw or "", {}))


def _content_of(value: Any) -> Any:
    if type(value) is not CellType:
        return value
    with contextlib.suppress(ValueError):
        return value.cell_contents
    return frame_memory.Empty


class _ActsOutside(BaseException):
    """Stops a twin that goes to change a file or the like. The checkpoint has that effect already."""


def _enter_twin(make: Callable[[], Any], enter: Callable[[Any], object]) -> None:
    _guard_twins()
    _entering.is_a_twin = True
    try:
        # Some managers refuse to be entered twice. Those keep their effect in what is saved.
        with entering_again(), contextlib.suppress(Exception, _ActsOutside):
            _twins.append(make())
            enter(_twins[-1])
    finally:
        _entering.is_a_twin = False


@functools.cache
def _guard_twins() -> None:
    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        acts = arguments[2] & _WRITES if event == "open" else event.startswith(_ACTS)
        if acts and event not in _ONLY_LOOKS and getattr(_entering, "is_a_twin", False):
            raise _ActsOutside

    sys.addaudithook(guard)
