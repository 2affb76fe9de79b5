"""Decides what a rented machine's results may refer to, call and change."""

from __future__ import annotations

import ast
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from ....formats.bundle import Bundle
from ....runner.rewrite.sources import SOURCES, Source
from ....runner.state import registry
from ....runner.state.definitions import NOTEBOOK, global_reads
from ....runner.state.reducers import module_global
from ....runner.state.unpacking import Unpacking
from . import allow_list
from .own_code import OwnCode
from .refusals import RefusalError, Refusals, Refused

# Our stored functions, by what they do. Those that are in no list open, start or replay something.
_MAKERS = {
    *("builtin.missing", "builtin.blank", "builtin.bind", "builtin.cache", "pickle.blank"),
    *(
        "code.cell",
        "numpy.generator",
        "numpy.masked",
        "xgboost.matrix",
        "jax.array",
        "jax.device",
        "jax.mesh",
    ),
    *("torch.device", "torch.typed-storage", "torch.storage", "torch.tensor", "torch.view"),
    *("torch.generator", "distributed.group", "distributed.blank", "loader.blank"),
    *("class.new", "cache.content-again", "keras.blank", "keras.key", "scipy.distribution"),
}
_SETTERS = {
    *("builtin.attributes", "pickle.attributes", "code.fill", "torch.tensor-state", "cache.refill"),
    *(
        "torch.tensor-state-and-cast",
        "torch.optimizer-state",
        "compiled.mode",
        "keras.fill",
        "distributed.parallel",
        "cuda.scaler",
    ),
}
COLUMNS = {
    *("column.as-it-is", "column.mixed", "column.members", "column.even-rows", "column.records"),
    *(
        "column.ragged-rows",
        "column.sequences",
        "arrays.arrays",
        "arrays.scalars",
        "tensors.tensors",
    ),
}
_CHECKED = {
    *("builtin.global", "builtin.new", "pickle.complete", "numpy.array", "compiled.again"),
    *("code.function", "code.function-state", "class.source", "class.state"),
    "container.fill",
}
# These functions of libraries call or import what their arguments name.
_JAX_ARRAY = "jax._src.array._reconstruct_array"
_HUB_FUNCTION = "kernels._internals.layer.layer._rebuild_kernel_func"
_WORDS_OF_COMPILE = {"inductor", "eager", "aot_eager", "default", "reduce-overhead", "max-autotune"}


def _name_of(value: Any) -> str:
    return (
        f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value).__name__)}"
    )


class Guard:
    """The rules for one pull. A refusal raises `RefusalError`."""

    def __init__(self, bundle: Bundle | None) -> None:
        self.own = OwnCode(bundle)
        self.refusals = Refusals()
        self._shared: dict[int, Any] = {}
        self._sources: dict[type, Source] = {}

    def share(self, value: Any) -> Any:
        """Note that a value was here before the load, which therefore must not change it."""
        self._shared[id(value)] = value
        return value

    def is_shared(self, value: Any) -> bool:
        """Whether `share` has had it."""
        return id(value) in self._shared

    def require_new(self, value: Any) -> None:
        """Refuse to change what the load has not made, and classes and functions in any case."""
        if self.is_shared(value) or isinstance(value, type | ModuleType | FunctionType):
            raise RefusalError(f"a change to {_name_of(value)}")

    def look_up(self, module: str, path: str = "") -> Any:
        """A module's class, function or constant."""
        name = f"{module}.{path}".rstrip(".")
        if name == "builtins.getattr":  # `call` allows only one use of it.
            return _TORCH_FUNCTION
        if name == "torch._C._VariableFunctionsClass":
            return _OF_TORCH
        if name in (_JAX_ARRAY, _HUB_FUNCTION):
            return self.share(Stored(name))
        is_own = module in self.own.modules
        if not (path and (is_own or allow_list.may_look_up(module, path))):
            raise RefusalError(name)
        found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        is_its_own = isinstance(found, type | FunctionType) and found.__module__ in self.own.modules
        if not (is_its_own or allow_list.may_name(found)):
            raise RefusalError(name)
        return self.share(found)

    def stored(self, name: str) -> Any:
        """One of our own stored functions, as a token."""
        if name not in _MAKERS | _SETTERS | _CHECKED | COLUMNS:
            raise RefusalError(name)
        return self.share(Stored(name))

    def call(self, unpacking: Unpacking, function: Any, arguments: tuple[Any, ...]) -> Any:
        """Make a call that the pickle asks for."""
        if function is _TORCH_FUNCTION:
            owner, name = arguments
            if owner is not _OF_TORCH or not allow_list.TORCH_FUNCTIONS.fullmatch(name):
                raise RefusalError(f"the method {type(owner).__name__}.{name}")
            return self.share(getattr(sys.modules["torch"], name))
        if function is type and arguments in ((None,), (...,), (NotImplemented,)):
            return self.share(type(*arguments))
        if type(function) is Stored:
            return self._call_ours(unpacking, function.name, arguments)
        if not allow_list.may_call(function):
            raise RefusalError(f"a call of {_name_of(function)}")
        result = function(*arguments)
        # An enum returns a member that exists already.
        return self.share(result) if isinstance(function, enum.EnumMeta) else result

    def _call_ours(self, unpacking: Unpacking, name: str, arguments: tuple[Any, ...]) -> Any:
        if name == _JAX_ARRAY and not allow_list.may_call(arguments[0]):
            raise RefusalError(f"a call of {_name_of(arguments[0])}")
        if name == _HUB_FUNCTION and not allow_list.may_have_closures(arguments[0]):
            raise RefusalError(f"a function of {arguments[0]}")
        if name in (_JAX_ARRAY, _HUB_FUNCTION):
            return module_global(*name.rsplit(".", 1))(*arguments)
        if name in _CHECKED:
            check: Callable[..., Any] = getattr(
                self, "_" + name.replace(".", "_").replace("-", "_")
            )
            return check(unpacking, registry.resolve(name), *arguments)
        if name in _SETTERS:
            self.require_new(arguments[0])
        elif name not in _MAKERS:
            raise RefusalError(name)
        return registry.resolve(name)(*arguments)

    def with_imports(self, values: dict[str, Any]) -> dict[str, Any]:
        """Take what the job's imports bind from those, and not from its results."""
        return {
            name: self.share(self.own.imported(name))
            if type(value) is Refused and self.own.binds(name)
            else value
            for name, value in values.items()
        }

    def _builtin_global(self, unpacking: Unpacking, _: Any, module: str, path: str = "") -> Any:
        return self.look_up(module, path)

    def _builtin_new(self, unpacking: Unpacking, make: Any, kind: str, *arguments: Any) -> Any:
        if kind == "view" and arguments[1] not in ("keys", "values", "items"):
            raise RefusalError(f"a call of the method {arguments[1]}")
        if kind == "exception" and not issubclass(arguments[0], BaseException):
            raise RefusalError(f"a call of {_name_of(arguments[0])}")
        return make(kind, *arguments)

    def _pickle_complete(self, unpacking: Unpacking, restore: Any, value: Any, saved: Any) -> None:
        self.require_new(value)
        state, setter, *rest = saved
        guarded = setter and (lambda *arguments: self.call(unpacking, setter, arguments))
        restore(value, (state, guarded, *rest))

    def _container_fill(self, unpacking: Unpacking, fill: Any, value: Any, saved: Any) -> None:
        self._pickle_complete(unpacking, fill, value, saved)

    def _numpy_array(self, unpacking: Unpacking, make: Any, *arguments: Any) -> Any:
        if sys.modules["numpy"].dtype(arguments[3]).hasobject:
            raise RefusalError("an array of addresses")
        return make(*arguments)

    def _compiled_again(self, unpacking: Unpacking, make: Any, target: Any, options: Any) -> Any:
        for name, value in options.items():  # Another one may name a compiler to run.
            if not (type(value) is bool or value is None or value in _WORDS_OF_COMPILE):
                raise RefusalError(f"torch.compile with the option {name}")
        return make(target, options)

    def _require_own(self, source: Source, origin: str) -> None:
        is_the_notebooks = origin == NOTEBOOK or origin.startswith("private ")
        if not (is_the_notebooks and self.own.has(source)):
            raise RefusalError(f"a definition of {source.name} that the bundle does not have")

    def _code_function(self, unpacking: Unpacking, make: Any, _: Any, *arguments: Any) -> Any:
        origin, (kind, *details) = arguments[1:3]
        if kind == "source":
            self._require_own(Source(*details), origin)
        elif kind != "library":
            raise RefusalError("a function with no source")
        elif not (origin in self.own.modules or allow_list.may_have_closures(origin)):
            raise RefusalError(f"a function of {origin}")
        function = make(unpacking, *arguments)
        if kind == "library" and not function.__code__.co_flags & inspect.CO_NESTED:
            raise RefusalError(f"{origin}.{function.__name__}")
        return function

    def _globals_for(self, source: Source | None, taken: dict[str, Any]) -> dict[str, Any]:
        """Of the globals that come with a definition, those that it reads."""
        read = {read.name for read in global_reads(source)} if source else ()
        values = self.with_imports({name: v for name, v in taken.items() if name in read})
        if refused := self.refusals.among(values):
            raise RefusalError(refused.what)
        return values

    def _code_function_state(
        self, unpacking: Unpacking, setter: Any, function: FunctionType, saved: Any
    ) -> None:
        if type(function) is not FunctionType or self.is_shared(function):
            raise RefusalError(f"a change to {_name_of(function)}")
        _, state, taken = saved
        known = (
            "__name__",
            "__qualname__",
            "__module__",
            "__defaults__",
            "__kwdefaults__",
            "__dict__",
        )
        state = {name: state[name] for name in known}
        if refused := self.refusals.among(state):
            raise RefusalError(refused.what)
        setter(
            function, (unpacking, state, self._globals_for(SOURCES.of(function.__code__), taken))
        )

    def _class_source(self, unpacking: Unpacking, make: Any, _: Any, *arguments: Any) -> Any:
        identity, origin, details, bound, bases, inputs = arguments
        self._require_own(source := Source(*details), origin)
        inputs = self.with_imports(inputs)
        bases = tuple(map(self._base, bases, [*source.node().bases, *[None] * len(bases)]))
        if refused := self.refusals.among((bases, inputs)):
            raise RefusalError(refused.what)
        cls = make(unpacking, identity, origin, details, bound, bases, inputs)
        self._sources[cls] = source
        return cls

    def _base(self, saved: Any, written: ast.expr | None) -> Any:
        """A base that is not on the list is the user's choice if an import of theirs names it."""
        first, *path = ast.unparse(written).split(".") if written else [""]
        if type(saved) is not Refused or not self.own.binds(first):
            return saved
        return functools.reduce(lambda at, n: getattr(at, n, saved), path, self.own.imported(first))

    def _class_state(self, unpacking: Unpacking, setter: Any, cls: type, saved: Any) -> None:
        if not isinstance(cls, type) or self.is_shared(cls):
            raise RefusalError(f"a change to {_name_of(cls)}")
        _, state, taken, origin = saved
        if refused := self.refusals.among(state):
            raise RefusalError(refused.what)
        origin = origin if origin.startswith("private ") else NOTEBOOK
        setter(cls, (unpacking, state, self._globals_for(self._sources.get(cls), taken), origin))


class Stored:
    """Names one of our stored functions. Only the guard can call that."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


# These replace refused values themselves, where an import of the job's can do so.
TAKE_REFUSED = ("code.function-state", "class.source", "class.state")
_TORCH_FUNCTION, _OF_TORCH = object(), object()
