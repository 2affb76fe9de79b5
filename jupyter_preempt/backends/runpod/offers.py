"""Which of RunPod's GPU types a job may have, and at what price."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...model.spec import Spec
from ...model.suggest import did_you_mean
from ...transport import RefusedError
from .client import GpuType, RunPodApi


class Offer(NamedTuple):
    """A GPU type with the price that the job would pay for it."""

    price: float  # Dollars an hour, for all of the job's GPUs.
    gpu: str
    on_demand: float | None = None


def short_name(gpu: GpuType) -> str:
    return "-".join(_words(gpu.name))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def matching(spec: Spec, types: list[GpuType]) -> list[GpuType]:
    if not spec.gpus:
        raise RefusedError(
            "A RunPod job needs --gpus, as in --gpus a100:1. `preempt nodes` lists the types."
        )
    wanted = set(_words(spec.gpus.type or ""))
    exact = [gpu for gpu in types if set(_words(gpu.name)) == wanted]
    found = exact or [gpu for gpu in types if wanted <= set(_words(f"{gpu.id} {gpu.name}"))]
    if not found:
        names = sorted(map(short_name, types))
        raise RefusedError(
            f"RunPod has no GPU type `{spec.gpus.type}`.{did_you_mean(str(spec.gpus.type), names)} "
            f"It has: {', '.join(names)}."
        )
    if not (enough := [gpu for gpu in found if gpu.most >= spec.gpus.count]):
        raise RefusedError(
            f"A pod has at most {max(gpu.most for gpu in found)} of those GPUs. Ask for fewer."
        )
    return enough


def offers(client: RunPodApi, spec: Spec) -> list[Offer]:
    """The offers that suit the job, cheapest first. With `spot`, never one on demand."""
    types, count = matching(spec, client.gpu_types()), spec.gpus.count if spec.gpus else 1
    prices = {gpu.id: client.least_bid(gpu.id, count) if spec.spot else gpu.price for gpu in types}
    return sorted(
        Offer(round(price * count, 4), gpu.id, gpu.price and gpu.price * count)
        for gpu in types
        if (price := prices[gpu.id])
    )


def affordable(spec: Spec, found: list[Offer]) -> list[Offer]:
    return [offer for offer in found if offer.price <= (spec.max_price or offer.price)]
