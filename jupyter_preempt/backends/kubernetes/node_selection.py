"""Which nodes a job's pods may go to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...model.spec import Spec
from .objects import GPU_LABELS, NVIDIA, Json, Node


class Spot(NamedTuple):
    """How a cloud labels its spot nodes, and the seconds of notice that it gives."""

    service: str
    labels: dict[str, str]  # A spot node has one of these.
    notice: int  # The seconds that a pod gets, at best.


SPOT = {
    "gcp": Spot("GKE", {"cloud.google.com/gke-spot": "true"}, 15),
    "aws": Spot(
        "EKS", {"eks.amazonaws.com/capacityType": "SPOT", "karpenter.sh/capacity-type": "spot"}, 120
    ),
    "azure": Spot("AKS", {"kubernetes.azure.com/scalesetpriority": "spot"}, 30),
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def spot_of(spec: Spec) -> Spot | None:
    return SPOT.get(spec.cloud or "") if spec.spot else None


def _toleration(taint: str) -> Json:
    pair, _, effect = taint.partition(":")
    key, _, value = pair.partition("=")
    matching = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
    return {"key": key, **matching, **({"effect": effect} if effect else {})}


def tolerations(spec: Spec) -> list[Json]:
    spot = spot_of(spec)
    taints = [*spec.tolerations, *([f"{NVIDIA}:NoSchedule"] if spec.gpus else [])]
    taints += [f"{key}={value}:NoSchedule" for key, value in spot.labels.items()] if spot else []
    return list(map(_toleration, dict.fromkeys(taints)))


def is_of_type(label: str, kind: str) -> bool:
    """Whether a node's GPU label is of the type that the user has asked for.

    `a10` is not `NVIDIA-A100`, and `a100-80gb` is `NVIDIA-A100-SXM4-80GB`.
    """
    words, wanted = (set(re.split(r"[-_ ]", text.lower())) for text in (label, kind))
    return wanted <= words


def _gpu_labels(kind: str, nodes: Sequence[Node]) -> dict[str, list[str]]:
    """A pool that is scaled to zero has no node to read, so the usual spellings are added."""
    name = kind.lower()
    guesses = (
        [kind],
        [name, f"nvidia-{name}", f"nvidia-tesla-{name}", f"nvidia-{name}-80gb"],
        [name],
    )
    seen = ([n.labels[key] for n in nodes if key in n.labels] for key in GPU_LABELS)
    return {
        key: sorted({*guess, *(value for value in values if is_of_type(value, kind))})
        for key, guess, values in zip(GPU_LABELS, guesses, seen, strict=True)
    }


def narrow(pod: Json, spec: Spec, nodes: Sequence[Node]) -> None:
    """Add to what a pod's spec requires of its node."""
    if spot := spot_of(spec):
        _require_one_of(pod, {key: [value] for key, value in spot.labels.items()})
    if spec.gpus and spec.gpus.type:
        _require_one_of(pod, _gpu_labels(spec.gpus.type, nodes))


def _require_one_of(pod: Json, labels: dict[str, list[str]]) -> None:
    if len(labels) == 1 and len(values := next(iter(labels.values()))) == 1:
        # GKE's Autopilot looks for the selector.
        pod.setdefault("nodeSelector", {})[next(iter(labels))] = values[0]
        return
    required = (
        pod.setdefault("affinity", {}).setdefault("nodeAffinity", {}).setdefault(_REQUIRED, {})
    )
    # A node has to meet any one term, and all of that term's expressions.
    required["nodeSelectorTerms"] = [
        {
            **term,
            "matchExpressions": [
                *term.get("matchExpressions", ()),
                {"key": key, "operator": "In", "values": values},
            ],
        }
        for term in required.get("nodeSelectorTerms") or [{}]
        for key, values in labels.items()
    ]
