"""Which of the installed packages a job uses, including those that nothing says that it needs."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from importlib.machinery import PathFinder

from ..runner.system.installed import FRAMEWORKS, Installed, Package
from .cuda import TORCH_FAMILY

# The runner brings these, or stands in for them.
_OURS = {"jupyter_preempt", "IPython", "ipywidgets", "ipykernel", "__main__"}
_NOT_A_FEATURE = re.compile(
    r"(^|-)(all|full|complete|dev\w*|test\w*|docs?|quality|lint\w*|typing|bench\w*|ci)(-|$)"
)
# torch's builds for Linux bring their own CUDA libraries, whatever those here are.
_COMES_WITH_TORCH = ("nvidia-", "triton", "cuda-")


class UsedLibraries:
    """The packages behind a job's `imports`. `loaded` is what `loaded_libraries` saw at the submit."""

    def __init__(self, imports: Iterable[str], loaded: Mapping[str, Sequence[str]]) -> None:
        self._modules = set(imports) - _OURS - sys.stdlib_module_names
        self._loaded = loaded

    @cached_property
    def installed(self) -> Installed:
        return Installed()

    @cached_property
    def _imported(self) -> set[str]:
        return self.installed.providers(self._modules) if self._modules else set()

    @cached_property
    def frameworks(self) -> set[str]:
        """Whether or not they are installed."""
        if not self._modules:
            return set()
        held = {name for name in FRAMEWORKS if name in self._modules or self._is_held(name)}
        return held | self.installed.frameworks_behind(self._imported)

    @cached_property
    def required(self) -> set[str]:
        """What pip is asked for. A framework is among them, since its build has to be chosen."""
        if not self._imported:
            return set()
        names = self._imported | self.installed.providers(self.frameworks)
        # torch does not say that it needs NumPy, and `tensor.numpy()` does.
        if "torch" in names and self._is_loaded("numpy"):
            names |= self.installed.providers(["numpy"])
        return names | self.installed.with_requirements(names).intersection(TORCH_FAMILY)

    @cached_property
    def optional(self) -> set[str]:
        """What the job's libraries make use of when it is installed."""
        if not self._imported:
            return set()
        installed, needed = self.installed, self.installed.with_requirements(self.required)
        loaded = installed.providers(self._loaded) - self._loaded_by_jupyter()
        found = installed.providers(["numpy"]) if "torch" in needed else set()
        for module in filter(self._is_held, self._loaded):
            if len(providers := installed.providers([module])) == 1:  # Not such as `google`.
                found |= providers
        for package in (installed.packages[name] for name in needed):
            if package.built_on:
                found |= self._companions(package, loaded)
            if package.built_on or package.name in self._imported:
                found |= loaded & set().union(*_features(package).values())
        # None of them is worth gigabytes of a framework that the job would otherwise not have.
        unwanted = (installed.providers(FRAMEWORKS) | installed.providers(_OURS)) - needed
        return {
            name
            for name in found - needed
            if not name.startswith(_COMES_WITH_TORCH)
            and not unwanted & installed.with_requirements([name])
        }

    @property
    def dependencies(self) -> set[str]:
        """What pip will add by itself."""
        if not self._imported:
            return set()
        named = self.required | self.optional
        found = self.installed.with_requirements(named) - named
        return {name for name in found if not name.startswith(_COMES_WITH_TORCH)}

    @property
    def absent(self) -> list[str]:
        """The imported modules that no package provides."""
        return [
            module
            for module in sorted(self._modules)
            if not self.installed.providers([module]) and not self._is_made_at_run_time(module)
        ]

    def _is_loaded(self, module: str) -> bool:
        return module in self._loaded or module in sys.modules

    def _is_held(self, module: str) -> bool:
        return not self._modules.isdisjoint(self._loaded.get(module, ()))

    def _is_made_at_run_time(self, module: str) -> bool:
        """As is `_cython_3_2_4`, by NumPy. It is loaded, and yet there is no file of its name."""
        return self._is_loaded(module) and PathFinder.find_spec(module) is None

    def _loaded_by_jupyter(self) -> set[str]:
        """Or by this extension. That these are loaded says nothing about the job."""
        ours = self.installed.providers(_OURS) | {"jupyter-preempt"}
        if extension := self.installed.packages.get("jupyter-preempt"):
            ours = ours.union(*_features(extension).values())
        return self.installed.with_requirements(ours)

    def _companions(self, package: Package, loaded: set[str]) -> set[str]:
        """For a library such as transformers, which leaves even its framework to the user.

        It imports the rest only once a model is loaded, and that may first happen on the worker.
        """
        installed, found = self.installed, set()
        for extra, names in _features(package).items():
            if names <= installed.packages.keys():
                found |= names
            elif extra in names and extra in installed.packages:
                found.add(extra)
        for name in installed.providers(set().union(*package.imports_by_file())):
            is_add_on = package.built_on & installed.with_requirements([name])
            if is_add_on or name in loaded:
                found.add(name)
        return found


def _features(package: Package) -> dict[str, set[str]]:
    """The packages of each extra that is for its users, and not for its developers."""
    features = defaultdict(set)
    for need in package.needs:
        if need.for_extra and not _NOT_A_FEATURE.search(need.for_extra):
            features[need.for_extra].add(need.name)
    return features
