"""Makes a kernel's values as they would be on this worker. `job.py` has this as `_job.rebuild`.

The notebook's statements that depend on the machine run again. One that trained is left out: what it
changed comes from the kernel, and is merged into what the statements before it have set up here.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ...formats.bundle import BundleManifest
from ...formats.errors import PreemptError
from ..adapters import autocast_state
from ..state.fingerprint import fingerprint
from ..state.packing import Packing
from ..state.registry import from_notebook
from ..state.unpacking import Unpacking
from ..system import machine
from ..system.import_hooks import when_imported
from . import earlier_folder, outline, repeated_writes
from .doubts import Uses
from .handover import Handover
from .kernel_values import KernelValues
from .random_states import Draws, RandomStates
from .records import Records


class Rebuild:
    """Runs the machine-dependent statements again, and merges the kernel's trained values in.

    The text of `job.py` calls the public methods as `_job.rebuild.name`, so they cannot be renamed.
    """

    def __init__(
        self,
        manifest: BundleManifest,
        unpacking: Unpacking,
        load: Callable[[str, Unpacking], Any],
        differing: Callable[[Iterable[str]], list[str]],
    ) -> None:
        """`load` reads a pack anew. `differing` picks the probes that give other values here."""
        self._manifest = manifest
        self._unpacking = unpacking
        self._namespace = unpacking.namespace
        self._load = load
        self._differing = differing
        self.is_under_way = self.is_done = False
        self.values = KernelValues(manifest, unpacking, load)
        self.writers = repeated_writes.Writers()  # As in a spawned child, unless it is replaced.
        self._kept: set[str] = set()
        self._failures: dict[str, str] = {}  # By variable.
        self._draws: Draws | None = None  # Those of the statement that is to run next.
        self._uses = Uses()  # The same.
        self._newer_entries: earlier_folder.NewerEntries | None = None  # The same.
        self._writes: repeated_writes.Writes | None = None  # The same.
        self._records = Records()
        self._random = RandomStates()
        self._from_training: set[str] = set()  # Also what has been made of those.
        self._ahead: set[str] = set()  # These have numbers that the kernel had only later.
        self._last_training = ""  # Its place.
        self._drew_other_numbers = False
        self._drawn: Any = None  # What has been filled with random numbers since the last training.
        self._drawn_anew: set[str] = set()  # These may have other random numbers than the kernel's.
        self._drawn_otherwise: set[str] = set()  # These surely do.

    def begin(self) -> None:
        """If the machine differs, make the sections up to `end` run in place of those after it."""
        if "torch" in self._manifest.machine and machine.DEVICES in self._manifest.probes:
            with contextlib.suppress(ImportError):  # The job's own imports will say so.
                importlib.import_module("torch")
        self.is_under_way = bool(self._differing(self._manifest.probes))
        self.writers.agree(self.is_under_way)
        if self.is_under_way:
            print("[preempt] Making again what depends on the machine.", file=sys.__stderr__)
            self._unpacking.made_here = self._is_remade
            self._unpacking.remade = self.values.remade

    def _is_remade(self, definition: Any) -> bool:
        name = definition.__qualname__.partition(".")[0]
        return from_notebook(definition) and name in self.values.remade

    def forget_the_default_device(self) -> None:
        """Undo the kernel's default device, so that the statements choose it anew."""
        importlib.import_module("torch").set_default_device(None)

    def forget_autocast(self) -> None:
        """Leave the blocks that the kernel has entered by hand, so that the statements enter them."""
        autocast_state.restore(importlib.import_module("torch"), autocast_state.OFF)

    def torch_defaults(self, dtype: str, has_gradients: bool) -> None:
        """Set these as they were in the kernel at this point."""

        def apply() -> None:
            torch = sys.modules["torch"]
            torch.set_default_dtype(getattr(torch, dtype))
            torch.set_grad_enabled(has_gradients)

        when_imported("torch", apply)

    def appended_to(self, *paths: str) -> None:
        """The kernel's files have all that the statements append, so that is cut off again."""
        if self.writers.is_the_one:
            self._records.files = list(map(os.path.abspath, paths))

    def note_loaded(self, name: str) -> None:
        """A variable has been given the kernel's value."""
        value = self._namespace.get(name)
        if self.is_under_way and type(value) is list and name not in self._manifest.made_by:
            self._records.lists.append(value)

    def draws(self, key: str) -> None:
        """Set the generators for the next statement, unless an earlier one has left them here."""
        self._draws = draws = self._load(f"draws {key}", self._unpacking)
        self._random.prepare(draws)

    def uses(self, *facts: Any) -> None:
        """Say which of the next statement's inputs are not as in the kernel: see `Uses`."""
        self._uses = Uses(*facts)

    def hide_newer_entries(self, index: int) -> None:
        """Let the next statement see the folder as it did in the kernel."""
        self._newer_entries = self._load(f"newer entries {index}", self._unpacking)

    def changes_files(self, index: int) -> None:
        """Say that the next statement has changed files in the kernel."""
        self._writes = self._load(f"writes {index}", self._unpacking)

    def run(self, place: str, binds: Collection[str], execute: Callable[[], None]) -> None:
        """Run one of the notebook's statements. If it fails, `end` takes its values from the kernel."""
        draws, self._draws = self._draws, None
        uses, self._uses = self._uses, Uses()
        newer, self._newer_entries = self._newer_entries, None
        writes, self._writes = self._writes, None
        made = [name for name, places in self._manifest.made_by.items() if place in places]
        if draws and draws["only_draws"] and not self._random.differ_for(draws):
            self.writers.pass_over(writes)
            return
        folder = earlier_folder.hiding(newer) if newer else contextlib.nullcontext()
        watch = self._watch() if self._ahead and (draws or uses.reads) else None
        self.values.doubts.before_statement(uses)
        cause = uses.changed_file and f"`{uses.changed_file}` has changed since {place} read it"
        try:
            with watch or contextlib.nullcontext(), self._as_a_repeat(place, writes), folder:
                execute()
        except Exception as error:  # It may need a file or a network that only the kernel has.
            if place in self._manifest.essential:
                raise
            cause = f"{place} fails on the worker ({type(error).__name__}: {error})"
            self._note_failure(cause, made, draws)
        else:
            self.values.remade.update(binds)
            self._note_draws(place, binds, made, draws)
        if watch and watch.has_read_numbers:
            cause = cause or f"{place} has read weights that are too large to be kept as they were"
        self.values.doubts.after_statement(uses, binds, cause)
        self._from_training.update(uses.changes)

    @contextlib.contextmanager
    def _as_a_repeat(self, place: str, writes: repeated_writes.Writes | None) -> Iterator[None]:
        """A repeat adds to no record, and is not the job's training. A setup cell is no repeat."""
        variables = self._unpacking.namespace
        open_files = functools.partial(repeated_writes.open_files_of, writes, variables)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.writers.writing(writes))
            if place not in self._manifest.essential:
                stack.enter_context(self._records.unchanged(writes["parts"] if writes else ()))
                if "torch" in sys.modules:
                    from . import gpu_use

                    stack.enter_context(gpu_use.unchecked())
            stack.enter_context(self.writers.appending(open_files))
            yield
        for file in open_files():  # Later statements' bytes have been put back.
            file.seek(0, os.SEEK_END)

    def _note_failure(self, failure: str, made: list[str], draws: Draws | None) -> None:
        """Remember the variables that a failed statement makes: `end` takes the kernel's."""
        self._failures = {**dict.fromkeys(made, failure), **self._failures}
        if draws:
            if self._random.differ_for(draws) or draws["on_a_device"]:
                self._unpacking.warn(f"{failure}, so the random numbers after it are others.")
            self._random.forget(draws)

    def _note_draws(
        self, place: str, binds: Collection[str], made: list[str], draws: Draws | None
    ) -> None:
        """Remember whether a statement drew other random numbers than it did in the kernel."""
        self._drawn_otherwise.difference_update(binds)
        if draws:
            self._random.compare(draws)
            self._drawn_otherwise.update(binds if self._random.differ_for(draws) else ())
            if self._random.differ_for(draws) or draws["on_a_device"]:
                self._drew_other_numbers = True
        if self._drew_other_numbers or place in self._manifest.unobserved:
            self._drawn_anew.update(made, binds)

    def _watch(self) -> Any:
        """The watch on tensors for the next statement. None in a job with no torch."""
        if "torch" not in sys.modules:
            return None
        from .drawn import Drawn

        if not self._drawn:
            own, theirs = self._drawn_anew - self._from_training, self._ahead | self._kept
            self._drawn = Drawn(map(self._namespace.get, own), map(self._namespace.get, theirs))
        self._drawn.has_read_numbers = False
        return self._drawn

    def skip(self, index: int, place: str, reads: list[str]) -> None:
        """Called in place of a statement that has trained, which is not run again.

        `reads` are the variables that it has used and that depend on the machine.
        """
        here = {name: self._namespace[name] for name in self._namespace.keys() & reads}
        if sizes := outline.other_sizes(here, self._load(f"inputs {index}", self._unpacking)):
            self._unpacking.warn(
                f"The training in {place} ran in the kernel and is not repeated, but {sizes[0]}. "
                "The job goes on from its numbers and its count of steps. To train with the "
                "worker's settings only, make the model again after it."
            )
        elif drawn := sorted(self._drawn_otherwise.intersection(reads) - self._kept):
            self._unpacking.warn(
                f"The training in {place} ran in the kernel and is not repeated. It used "
                f"`{drawn[0]}`, which has other random numbers on this worker. To keep the "
                f"kernel's, pass --send {drawn[0]}."
            )
        self._last_training = place
        self._drawn = None

    def restore(self, index: int, *restored: str) -> None:
        """Merge in these variables as they were after the training that has just been left out."""
        handover = self._take_over(index, restored, is_final=False)
        self._ahead.update(handover["ahead"])
        for name in handover["unknown"]:
            cause = f"it has no copy of `{name}` as the training in {self._last_training} left it"
            self.values.doubts.add(name, cause)

    def keep(self, index: int, *kept: str) -> None:
        """Merge the kernel's final values of these variables into the ones that were set up here."""
        values = list(map(self._namespace.get, kept))
        lost = [n for n, v in zip(kept, values) if self._drawn and self._drawn.loses_draws(v)]
        if lost:
            self._unpacking.warn(
                f"`{lost[0]}` is made of trained numbers and of random ones. The job takes it from "
                "the kernel, which has drawn on the CPU. To draw on the GPU, move that statement "
                "into the submitted cell."
            )
        with self._drawn.preserving(values) if self._drawn else contextlib.nullcontext():
            self._take_over(index, kept, is_final=True)
        self._kept.update(kept)
        self._records.lists += [
            self._namespace[n] for n in kept if type(self._namespace.get(n)) is list
        ]

    def _take_over(self, index: int, names: Collection[str], is_final: bool) -> Handover:
        handover: Handover = self._load(f"handover {index}", self._unpacking)
        for name in self._failures.keys() & names:
            self.values.doubts.add(name, self._failures[name])
        self.values.merge(names, handover, is_final)
        self._from_training.update(handover["worked_on"])
        self._ahead.difference_update(names)
        return handover

    def end(self) -> None:
        """Check the rebuilt variables against the kernel's, and take the kernel's for failed ones."""
        if not self.is_under_way:
            return
        failed = sorted(self._failures.keys() & self._manifest.pack_of.keys() - self._kept)
        if failed:
            mates = {mate for name in failed for mate in self.values.mates_of(name)}
            self.values.merge(sorted(mates & self._manifest.made_by.keys()))
            cause, listed = self._failures[failed[0]], "`, `".join(failed)
            self._unpacking.warn(f"{cause}, so the job takes `{listed}` from the kernel.")
        rebuilt = (
            self._manifest.made_by.keys() & self._manifest.pack_of.keys() & self._namespace.keys()
        )
        for name in sorted(rebuilt - self._kept - self._drawn_anew - set(failed)):
            self._check(name)
        self._unpacking.made_here = lambda definition: False
        self.is_under_way = False
        self.is_done = True
        self._records = Records()
        if "torch" in sys.modules:
            self._check_what_trains()

    def _check(self, name: str) -> None:
        """Deal with a variable that came out differently than in the kernel, as when a file changed."""
        packing = Packing(self._namespace, self._unpacking.secrets)
        if (
            fingerprint(self._namespace[name], packing, quick=True)
            == self._manifest.checksums[name]
        ):
            return
        probes = self._differing(self._manifest.depends_on.get(name, ()))
        if others := [probe for probe in probes if not machine.is_about_devices(probe)]:
            self._unpacking.warn(f"`{name}` differs from the kernel's, because {others[0]} does.")
        elif not probes:
            self.values.merge([name])
        elif "torch" in sys.modules:
            from .compare import take_the_kernels_numbers

            if take_the_kernels_numbers(self.values.final_value(name), self._namespace[name]):
                self._unpacking.warn(
                    f"The statements that made `{name}` give other numbers on the worker, so the "
                    "job takes the kernel's. If the worker's are wanted, make it in a "
                    "%%preempt_setup cell."
                )

    def _check_what_trains(self) -> None:
        from . import gpu_use

        gpu_use.note_left_over(map(self._namespace.get, self.values.remade))
        for optimizer, (model, place) in self._manifest.optimizers.items():
            if not gpu_use.updates(self._namespace[optimizer], self._namespace[model]):
                raise PreemptError(
                    f"On this worker `{optimizer}` ({place}) does not hold the parameters of "
                    f"`{model}`, so nothing would be learned. Create it after `{model}` is on its "
                    "device, or in the submitted cell."
                )
        if self.values.chosen_gpu() is not None:
            for name, place in self._manifest.unseen_moves.items():
                gpu_use.expect_on_a_gpu(name, self._namespace[name], place)
