"""A *refit* resumes where saved objects cannot simply be loaded: on other hardware, or CUDA graphs.

The job's code runs from its start to the end of its set-up, which makes its devices, groups, shards
and graphs as they have to be here. That run is dropped, and the checkpoint is merged into its values.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...formats.checkpoint_details import GRAPHS, HARDWARE, LANDMARK
from ...formats.checkpoints import Checkpoint, part_of
from ...formats.errors import PreemptError
from ...formats.pieces import Pieces
from ...formats.run_variables import SCRATCH
from ..adapters import fsdp_states
from ..adapters.torch import cuda_objects
from ..adapters.torch.device_memory import is_capturing
from ..adapters.torch.resharding import SavedShard, Shards, is_sharded
from ..cell import open_generators
from ..cell.cell_attempt import CellAttempt
from ..cell.landmarks import Landmark, add_unnamed, loops_in, position_of, values_of
from ..devices import classes, gradient_scale, outline, references
from ..devices.merge import Merge
from ..devices.parts import is_a
from ..flow.blocks import SetUpIsOver
from ..flow.frames import Frame, Loop
from ..rewrite.sources import Source
from ..state import device_names, rng
from ..state.reducers import Missing
from ..state.unpacking import Purpose, Unpacker, Unpacking
from ..system.hardware import AS_BEFORE, ranks_of
from ..workdir import append_tracking
from . import other_ranks
from .epoch_shares import EpochShares
from .removal_guard import RemovalGuard


class Refit:
    """One refit: `set_up` runs the code again, then `merge` puts the loaded state into its values."""

    def __init__(
        self, cell: CellAttempt, whole: Checkpoint, own: Checkpoint, pieces: Pieces, change: str
    ) -> None:
        """`change` says what is different about the hardware. With none, it is for CUDA graphs."""
        self._cell = cell
        self._whole = whole
        self._details = own.details
        self._packs = own.packs
        self._pieces = pieces
        self.change = change
        self.ranks_before = ranks_of(whole)
        self.share = self.ranks_before / cell.ranks  # A rank has so many times as much of the data.
        self.has_other_ranks = self.ranks_before != cell.ranks
        self._fresh: dict[Any, Any] = {}
        self._loops: dict[str, Loop] = {}
        self._shards: list[SavedShard] = []
        self._wrappers: list[Any] = []
        self.chosen: Any = None
        gather = cell.coordinator.gather if cell.coordinator else lambda topic, value: [value]
        self._other_ranks = other_ranks.OtherRanks(cell.rank, self.ranks_before, gather)

    def own_draws(self) -> set[str]:
        """The global generators that keep the states which the set-up has left them in."""
        return self._other_ranks.with_their_own_draws(rng.capture())

    def set_up(self, code: CodeType) -> None:
        """Run the cell from its start, until `stop_if_set_up` ends that."""
        cell = self._cell
        print("[preempt] Running the job's set-up again.", file=sys.__stderr__)
        cell.setting_up = self
        append_tracking.diverting = Path(os.environ[SCRATCH])
        sys.addaudithook(RemovalGuard(cell))
        begun = cell.trainings.begun
        cell.scalars.due = sys.maxsize  # This run's numbers are not to be charted.
        try:
            cell.prelude.execute(code)
        except SetUpIsOver:
            return
        finally:
            cell.setting_up = append_tracking.diverting = None
            cell.trainings.begun = begun
            cell.scalars.due = 0
        raise PreemptError(
            "Here the job's code ends without coming to the loop that it was in, so it cannot go on "
            f"from its checkpoint. {AS_BEFORE}"
        )

    def stop_if_set_up(self, stack: Sequence[Frame], before_a_library: bool) -> None:
        """At the landmark, keep the fresh values and raise `SetUpIsOver`.

        Called after each step, and before each call of a library that may train.
        """
        cell, landmark = self._cell, self._details.get(LANDMARK)
        if self.change and landmark and not cell.has_trained:
            is_at_its_place = position_of(stack) == landmark["at"]
            if not is_at_its_place or (landmark["trains"] and not before_a_library):
                return
        if cuda_objects.captured < self._details.get(GRAPHS, 0) or is_capturing():
            return
        fsdp_states.reshard_all()
        found = cell.variables()
        self._fresh = values_of(
            found, [(frame.outline.source.path, frame.cells) for frame in stack]
        )
        slots = [(frame.outline.source.path, frame.slots) for frame in stack]
        self._loops = loops_in(slots)
        add_unnamed(self._fresh, slots)
        if self.change:
            cell.landmark = Landmark.here(found, stack, cell.packing)
            cell.landmark.details["trains"] = bool(landmark and landmark["trains"])
        raise SetUpIsOver

    def loading(self, unpacking: Unpacking) -> Unpacking:
        """Options that load tensors onto the host, and shards, groups and wrappers as data."""

        def shard(*arguments: Any) -> SavedShard:
            self._shards.append(SavedShard(*arguments))
            return self._shards[-1]

        def wrapper(*arguments: Any) -> Any:
            self._wrappers.append(object.__new__(torch.nn.DataParallel))
            return self._wrappers[-1]

        instead = {
            "sharded.tensor": shard,
            "distributed.blank": wrapper,
            "distributed.group": lambda *_: Missing("torch.ProcessGroup"),
        }
        own = {"on_host": True, "instead": instead, "made_here": lambda definition: True}
        return dataclasses.replace(unpacking, **own)  # type: ignore[arg-type]

    def merge(self, saved: dict[str, Any], saved_frames: list[Any], loaded: list[Any]) -> None:
        """Merge the loaded values with the fresh ones, leaving the results in `saved` and its frames.

        `loaded` lists every object that was unpickled.
        """
        cell = self._cell
        frames = [(Source(*source).path, cells) for source, _, cells, _ in saved_frames]
        slots = [(Source(*source).path, slots) for source, _, _, slots in saved_frames]
        values = {**values_of(saved, frames), ("slots",): [own for _, own in slots]}
        add_unnamed(values, slots)
        before = {}
        if self.change and LANDMARK in self._packs:
            unpacking = cell.unpacking(Purpose.RESUME)
            before = Unpacker(unpacking, self._pieces, self._packs[LANDMARK]).load()
        unsent = []
        if self.has_other_ranks:
            self._refuse_unless_data_parallel(loaded)
            self._refuse_generators_of_other_ranks([*loops_in(slots).values(), *values.values()])
            self._other_ranks.share_out(values, self._fresh, before)
        if self.change:
            unsent = self._mean_of_unsent_gradients(loaded)
        merge = Merge(cell.warn, strict=True, in_place=GRAPHS in self._details)
        merge.placement.chosen = self.chosen = self._chosen_gpu()
        epochs = EpochShares(loaded, saved, self._fresh, self.share) if self.change else None
        scales = gradient_scale.scales_of(gradient_scale.scalers_in(loaded))
        objects = merge.run(values, self._fresh, before)
        self._refuse_what_is_not_set_up(objects)
        self.fill_shards(merge.shards, "state")
        for parameter, gradient in unsent:
            merge.shards.add_to_the_gradient(parameter, gradient)
        scales_here = gradient_scale.scales_of(gradient_scale.scalers_in(objects))
        gradient_scale.rescale(objects, scales, scales_here, cell.warn)
        _write_back(values, saved, frames)
        if epochs:
            extents = self._details[LANDMARK]["loops"] if LANDMARK in self._details else {}
            epochs.fit_loaders()
            ratios = epochs.fit_loops(loops_in(slots), self._loops, extents)
            epochs.fit_schedules(merge.result, ratios)
        self._fresh, self._loops = {}, {}

    def _chosen_gpu(self) -> Any:
        """The GPU that the code uses here, if the checkpoint is from a machine with none."""
        if HARDWARE not in self._details or self._details[HARDWARE]["gpus"]:
            return None
        named = outline.devices_named_in(self._fresh)
        is_in_a_library = self._cell.trainings.awaited and torch.cuda.is_available()
        gpus = [device for device in named if device_names.is_accelerator(device)]
        if gpus:
            return torch.device(gpus[0])
        return torch.device("cuda") if is_in_a_library else None

    def _load_part_of(self, rank: int, pack: str, anchored: Any = None) -> list[Any]:
        """Load a pack of an earlier rank to look at it, and note its shards and wrappers anew."""
        self._shards, self._wrappers, cell = [], [], self._cell
        looking = Unpacking(dict(cell.namespace), Purpose.PULL, cell.secrets, anchored=anchored)
        part = part_of(self._whole, rank).packs[pack]
        unpacker = Unpacker(self.loading(looking), self._pieces, part)
        unpacker.load()
        return unpacker.objects()

    def _mean_of_unsent_gradients(self, loaded: list[Any]) -> list[tuple[SavedShard, Any]]:
        """Give DDP's saved parameters the mean over the earlier ranks. Returns that for the shards."""
        own = other_ranks.unsent_gradients(loaded, self._wrappers)
        if not own:
            return []
        kept = self._shards, self._wrappers
        parts = (self._load_part_of(rank, "state") for rank in range(self.ranks_before))
        means = other_ranks.mean_of(other_ranks.unsent_gradients(p, self._wrappers) for p in parts)
        self._shards, self._wrappers = kept
        for (parameter, _), mean in zip(own, means):
            if not is_a(parameter, SavedShard):
                parameter.grad = mean
        return [(one, mean) for (one, _), mean in zip(own, means) if is_a(one, SavedShard)]

    def fill_shards(self, shards: Shards, pack: str, anchored: Any = None) -> None:
        """Fill this rank's shards from that pack of each earlier rank. Its own is loaded."""
        own = list(self._shards)

        def of_rank(rank: int) -> list[SavedShard]:
            self._load_part_of(rank, pack, anchored)
            return self._shards

        if own:
            others = map(of_rank, range(self.ranks_before))
            shards.fill(own, others if self.has_other_ranks else [own])
        self._shards = []

    def _refuse_generators_of_other_ranks(self, saved: list[Any]) -> None:
        """Raise if a generator would go on with another rank's share of the data."""
        if not (self._cell.landmark and LANDMARK in self._details):
            return
        then, here = self._details[LANDMARK]["loops"], self._cell.landmark.details["loops"]
        for key in sorted(open_generators.under(saved).keys() & then.keys() & here.keys()):
            if then[key] != here[key]:
                raise PreemptError(
                    f"Since the checkpoint, {self.change}. `{key.partition(' ')[2]}` is a generator "
                    "that was started for the earlier ranks, so it would skip or repeat data. "
                    f"{AS_BEFORE}"
                )

    def _refuse_unless_data_parallel(self, loaded: list[Any]) -> None:
        """Raise if each rank has work of its own, which other ranks would lose or do twice."""
        fresh = references.replace_within([self._fresh], lambda step, part: part).values()
        ddp = torch.nn.parallel.DistributedDataParallel
        was_parallel = self.ranks_before == 1 or self._wrappers or self._shards
        is_parallel = self._cell.ranks == 1 or any(is_a(v, ddp) or is_sharded(v) for v in fresh)
        splits_its_state = any(type(v).__name__ == "ZeroRedundancyOptimizer" for v in loaded)
        in_a_library = bool(self._cell.trainings.awaited)
        trains = LANDMARK in self._details and self._details[LANDMARK]["trains"]
        if not (in_a_library or (was_parallel and is_parallel and trains)) or splits_its_state:
            raise self.refusal()

    def refusal(self) -> PreemptError:
        """The error for a job that cannot change its number of ranks."""
        return PreemptError(
            f"Since the checkpoint, {self.change}. That can change only for a job that is "
            f"training with DistributedDataParallel or `fully_shard`. {AS_BEFORE}"
        )

    def _refuse_what_is_not_set_up(self, objects: list[Any]) -> None:
        wrappers = set(map(id, self._wrappers if self._cell.ranks > 1 else ()))
        for value in objects:
            if id(value) in wrappers or is_a(value, cuda_objects.SavedGraph):
                what = "DDP model" if id(value) in wrappers else "CUDA graph"
                raise PreemptError(
                    f"The checkpoint has a {what} that the job's set-up has not made this time, so "
                    "the job cannot go on from it here. "
                    + (AS_BEFORE if self.change else "Keep it in one variable throughout.")
                )


def _write_back(
    values: dict[Any, Any], variables: dict[str, Any], frames: list[tuple[str, Any]]
) -> None:
    """The reverse of `values_of`: put merged values into variables, classes and functions' locals."""
    variables.update({name: value for name, value in values.items() if isinstance(name, str)})
    classes.set_attributes(variables, values)
    for path, cells in frames[1:]:
        for name in cells:
            if ("local", path, name) in values:
                cells[name].cell_contents = values["local", path, name]
