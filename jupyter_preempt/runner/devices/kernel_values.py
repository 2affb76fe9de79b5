"""Loads the kernel's values for a rebuild, and merges them into those that it has made."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ...formats.bundle import BundleManifest
from ..state import device_names, variables
from ..state.unpacking import Unpacking
from . import classes, outline
from .doubts import Doubts
from .handover import PLACED, Handover


class KernelValues:
    """The packs of a bundle, as a rebuild uses them."""

    def __init__(
        self, manifest: BundleManifest, unpacking: Unpacking, load: Callable[[str, Unpacking], Any]
    ) -> None:
        self._manifest = manifest
        self._unpacking = unpacking
        self._namespace = unpacking.namespace
        self._load = load
        self.remade: set[str] = set()  # The variables that the rebuild's statements have bound.
        self.doubts = Doubts(self._namespace)

    def _remade_values(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in self.remade & self._namespace.keys()}

    @contextlib.contextmanager
    def sparing_classes(self) -> Iterator[None]:
        """Keep the remade classes' attributes, which loading a value would set to the kernel's."""
        own = classes.attributes_in(self._remade_values())
        yield
        classes.set_attributes(self._namespace, own)

    def final_value(self, name: str) -> Any:
        """A variable as it was at the submit, with its tensors on the host."""
        with self.sparing_classes():
            return self._from_packs([name], {})[name]

    def _from_packs(self, wanted: Iterable[str], snapshots: Mapping[str, str]) -> dict[Any, Any]:
        """All variables in the packs that have these, with `PLACED`. A snapshot's values win."""
        unpacking = dataclasses.replace(self._unpacking, on_host="torch" in sys.modules)
        final = {self._manifest.pack_of[name] for name in wanted if name not in snapshots}
        packs = [self._load(key, unpacking) for key in sorted(final)]
        for key in sorted(set(snapshots.values())):
            # A pack names a function by its id, which another function may have had since.
            packs.append(self._load(key, dataclasses.replace(unpacking, revived={})))
        found = {name: value for pack in packs for name, value in pack.items()}
        return {**found, PLACED: [pair for pack in packs for pair in pack[PLACED]]}

    def merge(
        self, wanted: Collection[str], handover: Handover | None = None, is_final: bool = True
    ) -> None:
        """Give these variables the kernel's numbers. With no handover, they get its settings too."""
        namespace = self._namespace
        snapshots = handover["snapshots"] if handover and not is_final else {}
        fresh = {**variables.globals_of(namespace), **variables.of_modules(wanted)}
        fresh.update(classes.attributes_in({name: namespace.get(name) for name in wanted}))
        with self.sparing_classes():
            loaded = self._from_packs(wanted, snapshots)
            saved = {name: loaded[name] for name in wanted}
            saved.update(classes.attributes_in(saved))
        before = self._outlines(saved, handover) if handover else {}
        if "torch" in sys.modules:
            from .merge import Merge

            merge = Merge(self._unpacking.warn, strict=False)
            merge.placement.chosen = self.chosen_gpu()
            merge.placement.seen = {id(part): where for part, where in loaded[PLACED]}
            # A final value that stands in for a snapshot has the hooks of later statements.
            merge.placement.takes_hooks = is_final or snapshots.keys() >= set(wanted)
            merge.keep_what_only_these_have(handover["mates"] if handover else (), saved)
            unrelated = self._manifest.made_by.keys() & fresh.keys() - loaded.keys()
            merge.run(saved, fresh, before, [fresh[name] for name in unrelated])
        for name, value in {**fresh, **saved}.items():
            if isinstance(name, str) and (name in saved or ":" not in name):
                variables.bind(namespace, name, value)
        classes.set_attributes(namespace, saved)
        self._unpacking.finish()

    def _outlines(self, saved: Mapping[Any, Any], handover: Handover) -> dict[Any, Any]:
        """For each of the kernel's values, an outline of what the worker is to decide in it."""
        worked_on = {key for key in saved if classes.variable_of(key) in handover["worked_on"]}
        worked_on |= saved.keys() & handover["outlines"].keys()
        untrained = {key: handover["outlines"].get(key) for key in worked_on}
        others = {key: outline.outline_of(saved[key]) for key in saved.keys() - worked_on}
        chosen, warnings = self.doubts.settle({**others, **untrained})
        self.doubts.note_training(untrained)
        for warning in warnings:
            self._unpacking.warn(warning)
        return chosen

    def mates_of(self, name: str) -> list[str]:
        """The variables that shared memory with this one at the submit, and itself."""
        packs = self._manifest.pack_of
        return [other for other, key in packs.items() if key == packs[name]]

    def chosen_gpu(self) -> Any:
        """Where the code puts things here that it put on the CPU in the kernel."""
        torch = sys.modules["torch"]
        if not self._manifest.on_the_cpu or not torch.cuda.is_available():
            return None
        named = outline.devices_named_in(self._remade_values())
        gpus = [device for device in named if device_names.is_accelerator(device)]
        if named and not gpus:
            return None
        return torch.device(gpus[0] if gpus else "cuda")
