"""Runs jobs on pods that it rents from RunPod."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ...model.inventory import GpuCount, Inventory, Node, Partition
from ...model.machines import Machines
from ...model.records import JobRecord
from ...model.spec import POD_VOLUME, Spec
from ...transport import RefusedError
from ..base import Client
from ..pods import POD_OPTIONS, PodBackend
from ..pods.provider import Provider
from . import offers
from .client import Pod, RunPodApi
from .renting import NETWORK_GB_MONTH, STOPPED_GB_MONTH, RunPodProvider


class RunPodBackend(PodBackend):
    """Runs a job on pods that `RunPodProvider` rents."""

    options = (*POD_OPTIONS, "image", "spot", "max_price", "volume")

    def provider(self, job: JobRecord, folder: Path, client: Client) -> Provider:
        return RunPodProvider(job, folder, client, Machines(folder))

    def check(self, spec: Spec, client: Client) -> list[str]:
        if spec.scratch or not f"{spec.workdir or POD_VOLUME}/".startswith(f"{POD_VOLUME}/"):
            raise RefusedError(
                f"Only {POD_VOLUME} outlives a pod's stop, so a RunPod profile has no `scratch`, and "
                "its `workdir` must be in there."
            )
        api = RunPodApi(client.environment)
        if spec.volume:
            api.volume(spec.volume)
        found = offers.offers(api, spec)
        if not found:
            raise RefusedError(
                "RunPod offers no spot pod of that type at present. Choose another type, or set "
                "`spot = false` to rent on demand."
                if spec.spot
                else "RunPod has no price for that GPU type. Choose another."
            )
        if not (choices := offers.affordable(spec, found)):
            raise RefusedError(
                f"The cheapest such pod costs ${found[0].price:g} an hour, above `max-price`. Raise "
                "that, or choose another GPU type."
            )
        prices = " to $".join(
            dict.fromkeys(f"{offer.price:g}" for offer in (choices[0], choices[-1]))
        )
        notes = [
            f"This rents {'a spot pod' if spec.spot else 'a pod on demand'}, at ${prices} an hour."
        ]
        if not spec.spot and (spec.cpus or spec.mem):
            notes.append("An on-demand pod has the CPUs and memory that come with its GPUs.")
        if not spec.watchdog:
            notes.append(
                "The profile has `watchdog = false`, so a pod bills until this machine ends it."
            )
        return notes + self.check_storage(spec, client)

    def inspect(self, spec: Spec, client: Client) -> Inventory:
        partitions = []
        for gpu in sorted(RunPodApi(client.environment).gpu_types(), key=lambda gpu: gpu.price):
            name, facts = (
                offers.short_name(gpu),
                [f"${gpu.price:g} an hour", f"{gpu.memory_gb} GB a GPU"],
            )
            node = Node(
                gpu.id, True, 0, 0, 0, gpus=[GpuCount(name, gpu.most, gpu.most)], features=facts
            )
            partitions.append(Partition(name, [node]))
        return Inventory(partitions)

    def strays(self, spec: Spec, client: Client, owned: Collection[str]) -> list[str]:
        api = RunPodApi(client.environment)
        found = [
            (pod.name, f"Pod {pod.name} ({pod.id}) is {pod.status.lower()}, costs {_cost_of(pod)}")
            for pod in api.pods()
        ] + [
            (v.name, f"Volume {v.name} ({v.id}) costs ${NETWORK_GB_MONTH * v.gb:.2f} a month")
            for v in api.volumes()
        ]
        return [
            f"{text}, and belongs to no job here. Unless another computer's job has it, delete it "
            "in RunPod's console."
            for name, text in found
            if name.startswith("preempt-") and name not in owned
        ]


def _cost_of(pod: Pod) -> str:
    if pod.price:
        return f"${pod.price:g} an hour"
    return f"${STOPPED_GB_MONTH * pod.volume_gb:.2f} a month"
