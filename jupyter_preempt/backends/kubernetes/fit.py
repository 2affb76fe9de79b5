"""What can be told about a job's chances on a cluster before it is queued."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor

from ...model.spec import Spec
from ...model.units import format_duration
from ...transport import RefusedError
from ...transport.kubernetes.api import Api, ApiError, ignoring
from ...transport.kubernetes.helper_pod import users_of
from . import manifests, node_selection
from .cluster import Cluster
from .objects import Json

_OLDEST = 1, 30
# What docs/rbac.yaml grants in the namespace. The `get` of pods/exec is a WebSocket's.
NEEDED = {
    "batch/jobs": ("create", "get", "list", "watch", "delete"),
    "/pods": ("list", "watch", "delete"),
    "/pods/exec": ("get", "create"),
    "/events": ("list", "watch"),
    "/configmaps": ("create",),
    "/secrets": ("create",),
    "/persistentvolumeclaims": ("get",),
}
_HUB_USER = "hub.jupyter.org/username"


def check_options(spec: Spec) -> None:
    """Raise if the options cannot be met on any cluster."""
    if spec.volume and spec.storage:
        raise RefusedError(
            "The profile has both `volume` and `storage`. Choose the one that is to keep the "
            "checkpoints. A `template` can mount other claims."
        )
    if spec.nodes > 1 and not spec.volume:
        raise RefusedError(
            "The pods of a job with --nodes share its folder. Name a ReadWriteMany claim as the "
            "profile's `volume`."
        )
    if spec.spot != bool(spec.cloud):
        raise RefusedError(
            'For spot nodes, the profile needs both `spot = true` and `cloud`: "gke", "eks" or "aks".'
        )


def check(cluster: Cluster, spec: Spec, template: Json, user: str) -> list[str]:
    """Raise if the job could never run on this cluster. Returns what the user should know."""
    api = cluster.api
    _check_version(api)
    _check_rights(api)
    notes = _volume(api, spec) if spec.volume else []
    warnings: list[str] = []
    trial = manifests.job(spec, template, "trial", "trial", user, cluster.nodes() or (), 30)
    try:
        with ignoring(409):
            api.create(trial, warnings=warnings, dryRun="All", fieldValidation="Strict")
    except ApiError as error:
        raise RefusedError(
            f"The cluster would not accept the job. {error} Mend the profile or its `template`."
        ) from None
    notes += [f"Kubernetes warns: {text}" for text in warnings]
    if spot := node_selection.spot_of(spec):
        notes.append(
            f"{spot.service} gives a pod on a spot node at most {format_duration(spot.notice)} of "
            "notice. If saving takes longer, an eviction goes back to the last safe checkpoint."
        )
    return notes + _neighbours(api, user)


def _check_version(api: Api) -> None:
    said = api.call("GET", "/version").get("gitVersion", "")
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < _OLDEST:
        raise RefusedError(
            f"The cluster has Kubernetes {said}, and jobs need {_OLDEST[0]}.{_OLDEST[1]} or later."
        )


def _check_rights(api: Api) -> None:
    def allowed(right: tuple[str, str]) -> bool:
        group, resource, part = [*right[0].split("/"), ""][:3]
        asked = {"group": group, "resource": resource, "subresource": part, "verb": right[1]}
        review = {"spec": {"resourceAttributes": {**asked, "namespace": api.namespace}}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(api.call("POST", path, review)["status"]["allowed"])

    rights = [(resource, verb) for resource, verbs in NEEDED.items() for verb in verbs]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(allowed, rights))
    lacking = [
        f"{verb} {resource.partition('/')[2]}"
        for (resource, verb), answer in zip(rights, answers, strict=True)
        if not answer
    ]
    if lacking:
        raise RefusedError(
            f"In the namespace {api.namespace} you may not {', '.join(lacking)}. Set `namespace` in "
            "the profile, or ask an administrator for the Role in the manual's rbac.yaml."
        )


def _volume(api: Api, spec: Spec) -> list[str]:
    name = str(spec.volume)
    if not (claim := api.get("persistentvolumeclaims", name)):
        raise RefusedError(
            f"The namespace {api.namespace} has no volume claim `{name}`. Create it, or mend the "
            f"profile's `volume`. `kubectl -n {api.namespace} get pvc` lists them."
        )
    modes = claim["spec"]["accessModes"]
    if "ReadWriteMany" in modes:
        return []
    if spec.nodes > 1 or modes == ["ReadOnlyMany"]:
        raise RefusedError(
            f"The claim `{name}` is {modes[0]}, and the job's pods all have to write to it. Name a "
            "ReadWriteMany claim as the profile's `volume`."
        )
    notes = [f"The claim `{name}` is {modes[0]}: it serves one node at a time, in its own zone."]
    for pod in users_of(api, name)[:1]:
        notes[0] += (
            f" {pod['metadata']['name']} has it on {pod['spec']['nodeName']}, so on another node "
            "this job waits until that pod ends."
        )
    return notes


def _neighbours(api: Api, user: str) -> list[str]:
    if "JUPYTERHUB_USER" not in os.environ:
        return []
    pods = [pod["metadata"] for pod in api.find("pods")]
    marks = (pod.get("annotations", {}) for pod in pods)
    others = {mark.get(_HUB_USER) or mark.get(manifests.USER) for mark in marks} - {None, user}
    has_hub = any(pod.get("labels", {}).get("component") == "hub" for pod in pods)
    # KubeSpawner names a user's own namespace after a slug of the user's name.
    slug = next(iter(re.findall(r"[a-z0-9]+", user.lower())), user)
    if not (others or has_hub) and slug in api.namespace.split("-"):
        return []
    how = "is shared with other users of the hub" if others or has_hub else "may be shared"
    return [
        f"The namespace {api.namespace} {how}. Whoever can run a job in it can read and end your "
        "jobs, and read their secrets and volume. Only a namespace for each user prevents that."
    ]
