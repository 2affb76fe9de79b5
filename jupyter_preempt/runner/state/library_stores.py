"""Finds where a library keeps the job's parameters or layers in variables of its own.

Pyro has its parameters in a global store, and snnTorch resets the neurons that a class attribute
lists. A new process would find both empty, while the job's variables hold the restored objects.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .attributes import attributes_of, is_only_attributes
from .definition_state import is_special
from .sentinels import is_installed

# What these keep of a model is saved by their adapters, or belongs to one process.
_SAVED_OTHERWISE = {
    *("__main__", "__mp_main__", "jupyter_preempt", "torch", "transformers", "accelerate", "keras"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "bitsandbytes", "wandb"),
}
_CONTAINERS = (dict, list, set, weakref.WeakSet, weakref.WeakValueDictionary)
_CONTAINER_MODULES = ("builtins", "collections", "weakref", "_weakrefset")
_LOOKED_AT = 32  # Items of each container.
# The names that have been saved or restored. They stay saved, also once they are emptied.
_kept: set[str] = set()


class _Owner(NamedTuple):
    """A library's module, class or global object, and how the names of its attributes begin."""

    value: Any
    prefix: str


@functools.lru_cache(maxsize=1)
def _modules_by_package(count: int) -> dict[str, list[ModuleType]]:
    """The loaded modules of the libraries that use torch."""
    found: dict[str, list[ModuleType]] = {}
    for name, module in sorted(sys.modules.copy().items()):
        package = name.partition(".")[0]
        if type(module) is ModuleType and package not in _SAVED_OTHERWISE:
            file = vars(module).get("__file__")
            if file and is_installed(file) and vars(module).get("__name__") == name:
                found.setdefault(package, []).append(module)
    return {name: modules for name, modules in found.items() if any(map(_uses_torch, modules))}


def _uses_torch(module: ModuleType) -> bool:
    space = vars(module)
    return space.get("torch") is sys.modules["torch"] or space.get("nn") is sys.modules["torch.nn"]


@functools.lru_cache(maxsize=1)
def _owners(count: int) -> list[_Owner]:
    found: dict[int, _Owner] = {}
    for package, modules in _modules_by_package(count).items():
        for module in modules:
            found[id(module)] = _Owner(module, f"{module.__name__}:")
            for name, value in list(vars(module).items()):
                if _is_an_owner(value, module, package) and not is_special(name):
                    found.setdefault(id(value), _Owner(value, f"{module.__name__}:{name}."))
    return list(found.values())


def _is_an_owner(value: Any, module: ModuleType, package: str) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return vars(value).get("__module__") == module.__name__
    is_the_librarys = str(kind.__module__).partition(".")[0] == package
    return is_the_librarys and is_only_attributes(kind) and not _is_of_a_model(value)


def _is_of_a_model(value: Any) -> bool:
    """Whether this is a tensor that trains, or a layer that has state."""
    torch = sys.modules["torch"]
    if issubclass(type(value), torch.Tensor):
        return bool(value.requires_grad and value.is_leaf)
    parts = ("_parameters", "_buffers", "_modules")
    return issubclass(type(value), torch.nn.Module) and any(map(vars(value).get, parts))


def _is_a_store(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, _CONTAINERS) or kind.__module__ not in _CONTAINER_MODULES:
        return False
    items = value.values() if hasattr(kind, "values") else value
    first = list(itertools.islice(items, _LOOKED_AT))
    first += [part for item in first if type(item) is tuple for part in item[:_LOOKED_AT]]
    return any(map(_is_of_a_model, first))


def _stores_of(owner: _Owner) -> Iterator[tuple[str, Any]]:
    is_an_object = not issubclass(type(owner.value), (type, ModuleType))
    attributes = attributes_of(owner.value) if is_an_object else dict(vars(owner.value))
    stores = {
        name: value
        for name, value in attributes.items()
        if (_is_a_store(value) or (_kept and f"{owner.prefix}{name}" in _kept))
        and not is_special(name)
    }
    # An object's other attributes go with its store, as the constraints do with Pyro's parameters.
    for name, value in (attributes if stores and is_an_object else stores).items():
        yield f"{owner.prefix}{name}", value


def state() -> dict[str, Any]:
    """The libraries' variables that hold parameters or layers, by `module:path`."""
    if "torch.nn" not in sys.modules:
        return {}
    found = dict(pair for owner in _owners(len(sys.modules)) for pair in _stores_of(owner))
    _kept.update(found)
    return found


def before_setting(name: str, value: Any) -> None:
    """Note that a variable is being restored, and give it to the modules that have imported it."""
    module, _, path = name.partition(":")
    if "torch.nn" not in sys.modules or not (_is_a_store(value) or name in _kept):
        return
    _kept.add(name)
    if (old := vars(sys.modules[module]).get(path)) is not None:
        for other in _modules_by_package(len(sys.modules)).get(module.partition(".")[0], ()):
            vars(other).update({n: value for n, held in vars(other).items() if held is old})
