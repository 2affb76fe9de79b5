"""Reads a pack with Python's own unpickler, whose every call and change goes through a `Guard`."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn

from ....formats.errors import PreemptError
from ....formats.pieces import Pieces
from ....runner.state import columns, registry
from ....runner.state.attributes import attributes_of
from ....runner.state.packing import UNPACKING_ID
from ....runner.state.unpacking import PackReading, Unpacking
from . import allow_list
from .guard import COLUMNS, TAKE_REFUSED, Guard, Stored
from .refusals import RefusalError, Refused

_ALLOCATORS = ("", "torch.allocate", "torch.allocate-shared", "values.allocate")
_DATA = (
    *("span", "table", "member", "same", "batch", "blob", "blob with rows"),
    *("secret", "path", "id of"),
)
_PLAIN: dict[int, Any] = pickle._Unpickler.dispatch
# The methods that these opcodes look up on an object.
_METHODS = {
    pickle.BUILD: ("__setstate__",),
    pickle.APPEND: ("append",),
    pickle.APPENDS: ("extend", "append"),
    pickle.ADDITEMS: ("add",),
}


class _OnlyData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RefusalError(f"{module}.{name}")


class _Reader(columns.Reader):
    def read(self, column: columns.Column) -> Iterable[Any]:
        function = column[0]
        if type(function) is not Stored or function.name not in COLUMNS:
            raise RefusalError("a call in a table")
        for part in column[1:]:
            if type(part) is Refused or part is type:
                raise RefusalError(getattr(part, "what", "a class in a table"))
        return super().read((registry.resolve(function.name), *column[1:]))


class GuardedUnpacker(PackReading, pickle._Unpickler):
    """Loads what the guard allows. A variable that would lack something comes as a `Refused`."""

    stack: list[Any]
    metastack: list[list[Any]]
    dispatch: ClassVar[dict[int, Any]] = dict(_PLAIN)

    def __init__(
        self, guard: Guard, unpacking: Unpacking, pieces: Pieces, pack: Sequence[Sequence[str]]
    ) -> None:
        self._guard, self._refusals = guard, guard.refusals
        self._last_call: tuple[Any, tuple[Any, ...]] = None, ()
        super().__init__(unpacking, pieces, pack)
        if any(allocator not in _ALLOCATORS for *_, allocator, _ in self._index["regions"]):
            raise PreemptError("The job's results are not as its runner writes them.")

    def load(self) -> Any:
        loaded = super().load()
        variables = loaded[0] if type(loaded) is tuple and loaded else loaded
        if type(variables) is dict:
            for name, value in self._guard.with_imports(variables).items():
                variables[name] = self._refusals.within(value, self._guard.is_shared) or value
        return loaded

    def _attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except RefusalError as refusal:
            return self._refusals.of(str(refusal))

    def _load_flat(self, data: Any) -> Any:
        return _OnlyData(io.BytesIO(data)).load()

    def _homes_in(self, data: Any) -> Any:
        return {}  # They are places in a running job's memory.

    def _fill(self, container: Any, parts: Any, early: Any) -> Any:
        self._guard.require_new(container)
        filled = self._attempt(_Reader(self._members, early).fill, container, parts)
        if type(filled) is Refused:
            self._refusals.spoil(container, filled)
        return container

    def find_class(self, module: str, name: str) -> Any:
        return self._attempt(self._guard.look_up, module, name)

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        return self._attempt(self._refer, *reference)

    def _refer(self, kind: str, key: Any) -> Any:
        if kind == "member" and key not in self._members:
            raise RefusalError("a row of a table that has been refused")
        if kind in _DATA:
            found = super().persistent_load((kind, key))
            return (self._guard.share(found[0]), found[1]) if kind == "span" else found
        if kind == "stored":
            return self._guard.stored(key)
        if kind in ("library", "sentinel"):
            return self._guard.look_up(*key[:2])
        if kind == UNPACKING_ID:
            return self._guard.share(self._unpacking)
        if kind == "anchored" and allow_list.may_name(type(live := self._unpacking.anchored(key))):
            return self._guard.share(live)
        raise RefusalError(f"a reference to the job's {kind}")

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(function) is Refused:
            return function
        takes_refused = type(function) is Stored and function.name in TAKE_REFUSED
        refused = self._refusals.among(arguments[:1] if takes_refused else arguments)
        return refused or self._attempt(self._guard.call, self._unpacking, function, arguments)

    def _reduce(self) -> None:
        arguments = tuple(self.stack.pop())
        self.stack[-1] = self._call(self.stack[-1], arguments)
        self._last_call = self.stack[-1], arguments

    def _pop(self) -> None:
        """Only a call that gives an object its state has its result dropped."""
        result, arguments = self._last_call
        is_refused = (
            type(result) is Refused and self.stack and self.stack[-1] is result and arguments
        )
        if is_refused and not self._guard.is_shared(arguments[0]):
            self._refusals.spoil(arguments[0], result)
        _PLAIN[pickle.POP[0]](self)

    def _new(self, count: int, code: bytes) -> None:
        cls = self.stack[-count]
        refused = self._refusals.among(self.stack[-count:])
        is_raw = getattr(cls, "__name__", "") in ("ndarray", "matrix")
        if not refused and (not isinstance(cls, type) or issubclass(cls, type) or is_raw):
            refused = self._refusals.of(f"a call of {getattr(cls, '__name__', 'an object')}")
        if refused:
            self.stack[-count:] = [refused]
        else:
            _PLAIN[code[0]](self)

    def _check(self, target: Any, code: bytes) -> None:
        self._guard.require_new(target)
        for name in () if type(target) in (list, dict, set) else _METHODS.get(code, ()):
            found = getattr(target, name, None)
            is_its_own = hasattr(type(target), name) and name not in attributes_of(target)
            if found is not None and not is_its_own:
                raise RefusalError(f"an object with its own `{name}`")

    def _change(self, count: int | None, code: bytes) -> None:
        """Give state or items to the object under the top `count` values, or under the mark."""
        target = self.stack[-1 - count] if count else self.metastack[-1][-1]
        parts = self.stack[-count:] if count else self.stack
        refused = target if type(target) is Refused else self._attempt(self._check, target, code)
        if not refused and type(target) not in (list, dict, set):
            refused = self._refusals.among(parts)
        if not refused:
            _PLAIN[code[0]](self)
            return
        if not self._guard.is_shared(target):
            self._refusals.spoil(target, refused)
        if count:
            del self.stack[-count:]
        else:
            self.stack = self.metastack.pop()
            self.append = self.stack.append

    def _unknown(self) -> NoReturn:
        raise PreemptError("The job's results are not as its runner writes them.")


def _install(dispatch: dict[int, Any]) -> None:
    steps: dict[bytes, Any] = {
        pickle.REDUCE: GuardedUnpacker._reduce,
        pickle.POP: GuardedUnpacker._pop,
    }
    for code, count in ((pickle.NEWOBJ, 2), (pickle.NEWOBJ_EX, 3)):
        steps[code] = functools.partial(GuardedUnpacker._new, count=count, code=code)
    changes = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
    for code in (*changes, pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS):
        steps[code] = functools.partial(GuardedUnpacker._change, count=changes.get(code), code=code)
    for code in (pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.PERSID):
        steps[code] = GuardedUnpacker._unknown
    dispatch.update({code[0]: step for code, step in steps.items()})


_install(GuardedUnpacker.dispatch)
