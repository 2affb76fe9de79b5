"""Finds where a job can run and at what price, or says why it cannot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...environments import cards
from ...model.inventory import GpuCount, GpuPrice, Inventory, Node, Partition
from ...model.spec import Spec
from ...model.suggest import did_you_mean
from ...transport import RefusedError
from ..base import NotSetUpError
from . import credentials
from .sdk import Enabled, GpuOffer, Offer, SkyPilot

_GB = 1 << 30
_SYSTEM_DISK = 50  # GB, beside --disk: the image and the job's environment.
_OLDEST_CARD = 7.5  # Present builds of the frameworks have no kernels for older ones.
NOT_RENTED = ("kubernetes", "slurm", "ssh")


@dataclass(frozen=True)
class Choice:
    """The machines that SkyPilot may choose from."""

    offers: list[Offer]
    notes: list[str]

    @property
    def clouds(self) -> list[str]:
        return sorted({cloud_of(offer.resources["infra"]) for offer in self.offers})

    @property
    def prices(self) -> dict[str, float]:
        return {place: price for offer in self.offers for place, price in offer.prices.items()}

    @property
    def on_demand(self) -> dict[str, float]:
        return {place: price for offer in self.offers for place, price in offer.on_demand.items()}

    @property
    def resources(self) -> list[dict[str, Any]]:
        return [offer.resources for offer in self.offers]


def cloud_of(infra: str) -> str:
    name = infra.split("/")[0].lower()
    return "kubernetes" if name == "k8s" else name


def resources(spec: Spec, gpu_type: str | None = None) -> dict[str, Any]:
    """What a job asks for, in SkyPilot's words."""
    gpus = spec.gpus
    wanted = {
        "accelerators": gpus and f"{gpus.type or gpu_type or 'TYPE'}:{gpus.count}",
        "cpus": spec.cpus and f"{spec.cpus}+",
        "memory": spec.mem and f"{math.ceil(spec.mem / _GB)}+",
        "disk_size": spec.disk and math.ceil(spec.disk / _GB) + _SYSTEM_DISK,
        "image_id": spec.image and f"docker:{spec.image.removeprefix('docker://')}",
        "max_hourly_cost": spec.max_price,
    }
    return {**{key: value for key, value in wanted.items() if value}, "use_spot": spec.spot}


def infra_of(spec: Spec, enabled: Enabled) -> list[str]:
    """The profile's `infra`, or every enabled cloud. Raises unless all of them are enabled."""
    if not enabled.clouds:
        raise NotSetUpError(
            "SkyPilot has no cloud enabled. Log in to one, and run `sky check`, which says what "
            "each needs."
        )
    for cloud in map(cloud_of, spec.infra):
        if cloud not in enabled.clouds:
            raise NotSetUpError(
                f"`infra` names {cloud}, which SkyPilot has not enabled."
                f"{did_you_mean(cloud, enabled.clouds)} Run `sky check`, or choose from: "
                f"{', '.join(enabled.clouds)}."
            )
    return spec.infra or enabled.clouds


def _cheapest_type(spec: Spec, found: Sequence[GpuOffer]) -> str:
    count = spec.gpus.count if spec.gpus else 0
    prices = [
        (price or 0, gpu.type)
        for gpu in found
        if (cards.capability(gpu.type) or 0) >= _OLDEST_CARD
        for price in [gpu.spot_price if spec.spot else gpu.price]
        if (gpu.count >= count if gpu.cloud in NOT_RENTED else gpu.count == count and price)
    ]
    if not prices:
        raise RefusedError(
            f"SkyPilot lists no machine with {count} GPUs of a recent type. Name a type, as in "
            "--gpus a100:1. `preempt nodes` lists them."
        )
    return min(prices)[1]


def _price_note(offer: Offer, spec: Spec) -> str:
    wanted, most = offer.resources, spec.max_price
    prices = sorted(price for price in offer.prices.values() if price <= (most or price))
    ends = " to ".join(dict.fromkeys(f"${price:.3g}" for price in (prices[0], prices[-1])))
    kind = "a spot machine" if wanted["use_spot"] else "a machine on demand"
    each = f", for each of {spec.nodes} nodes" if spec.nodes > 1 else ""
    return f"On {wanted['infra']} this rents {kind}, {offer.machine}, at {ends} an hour{each}."


def _within(offer: Offer, most: float | None) -> list[Offer]:
    """SkyPilot's own limit goes by a machine's cheapest region, so the others are ruled out here."""
    places = {place: price for place, price in offer.prices.items() if price <= (most or price)}
    if places == offer.prices:
        return [offer]
    return [
        replace(offer, resources={**offer.resources, "infra": place}, prices={place: price})
        for place, price in places.items()
    ]


def choose(sky: SkyPilot, spec: Spec) -> Choice:
    """Ask SkyPilot what would suit the job. Raises if nothing does, or if that would leak a key."""
    enabled = sky.enabled()
    infra, notes = credentials.usable(spec, infra_of(spec, enabled))
    notes += credentials.check(spec, enabled, set(map(cloud_of, infra)))
    gpu_type = None
    if spec.gpus and not spec.gpus.type:
        gpu_type = _cheapest_type(spec, sky.gpus(sorted(set(map(cloud_of, infra)))))
        notes.append(f"--gpus names no type, so the job gets the cheapest recent one: {gpu_type}.")
    offers, lacking = sky.offers(resources(spec, gpu_type), infra)
    for offer in [
        offer for offer in offers if not (offer.prices and _within(offer, spec.max_price))
    ]:
        offers.remove(offer)
        lacking[offer.resources["infra"]] = "It lists no price that the job may pay."
    reasons = [f"{name}: {' '.join(why.split())[:400]}" for name, why in lacking.items()]
    if not offers:
        advice = "Ask for less, or raise `max-price`." if spec.max_price else "Ask for less."
        raise RefusedError(
            "\n".join(["SkyPilot has no machine for this job.", *reasons, advice])
            + " `preempt nodes` lists the GPUs and their prices."
        )
    notes += [_price_note(offer, spec) for offer in offers if offer.machine]
    notes += [f"There is no such machine on {', '.join(lacking)}."] if lacking else []
    if enabled.controller_is_here:
        notes.append(
            "SkyPilot's config has `consolidation_mode`, and its server is on this machine. So a "
            "lost machine is replaced, and a finished one given back, only while this one is awake."
        )
    return Choice([part for offer in offers for part in _within(offer, spec.max_price)], notes)


def inventory(sky: SkyPilot, spec: Spec) -> Inventory:
    """The GPU types of the profile's clouds, each with the price of its smallest machine."""
    clouds = sorted(set(map(cloud_of, infra_of(spec, sky.enabled()))))
    kinds: dict[tuple[str, str], list[GpuOffer]] = {}
    for gpu in sky.gpus(clouds):
        kinds.setdefault((gpu.type, gpu.cloud), []).append(gpu)
    prices, partitions = [], []
    for (name, cloud), found in sorted(kinds.items()):
        counts = sorted({gpu.count for gpu in found})
        smallest = [gpu for gpu in found if gpu.count == counts[0]]
        on_demand = min((gpu.price for gpu in smallest if gpu.price), default=None)
        spot = min((gpu.spot_price for gpu in smallest if gpu.spot_price), default=None)
        prices.append(GpuPrice(name, cloud, counts, spot, on_demand))
        facts = {"spot": spot, "on demand": on_demand}
        features = [f"${price:.3g} an hour {kind}" for kind, price in facts.items() if price]
        gpus = [GpuCount(name, counts[-1], counts[-1])]
        node = Node(cloud, True, 0, 0, 0, gpus=gpus, features=features)
        partitions.append(Partition(f"{name} on {cloud}", [node]))
    return Inventory(partitions, prices=prices)
