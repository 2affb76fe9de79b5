"""Writes the requests that create a job's pods."""

from __future__ import annotations

import base64
import math
import re
import shlex
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ...model.spec import POD_VOLUME, Spec
from ..pods import boot_timer
from .client import Enum, Volume
from .offers import Offer

IMAGE = "runpod/pytorch:2.8.0-py3.11-cuda12.8.1-cudnn-devel-ubuntu22.04"
MARKER = "/tmp/jupyter-preempt.watched"  # On the container's disk, which each start wipes.
_CONTAINER_GB = 20
_BOOT = "PREEMPT_BOOT"  # The variable that holds the boot script, in base64.
# RunPod's images start sshd in /start.sh.
_START_SSHD = """
[ ! -x /start.sh ] || exec /start.sh
mkdir -p ~/.ssh /run/sshd; echo "$PUBLIC_KEY" >> ~/.ssh/authorized_keys
ssh-keygen -A; exec /usr/sbin/sshd -D
"""


def volume_gb(spec: Spec) -> int:
    """The size of a pod's own volume."""
    return max(10, math.ceil((spec.disk or 50 << 30) / 2**30))


def image_of(spec: Spec) -> str:
    """The name of the job's image."""
    return (spec.image or IMAGE).removeprefix("docker://")


def cuda_floor(spec: Spec) -> tuple[int, int] | None:
    """The CUDA version in the image's name. NVIDIA's images do not start with an older driver."""
    pattern = r"cuda[:_-]?(1\d)\.(\d+)|\bcu(1\d)(\d)"
    found = re.search(pattern, image_of(spec))
    return (int(found[1] or found[3]), int(found[2] or found[4])) if found else None


@dataclass(frozen=True)
class PodRequest:
    """What all pods of one machine have in common."""

    spec: Spec
    name: str
    public_key: str
    api: str
    volume: Volume | None  # With none, the pod has a volume on its host.

    def _variables(self) -> dict[str, str]:
        if not self.spec.watchdog:
            return {"PUBLIC_KEY": self.public_key}
        source = (resources.files("jupyter_preempt.runner.pod") / "own_bill.py").read_text()
        kind = "network" if self.volume else "host"
        end = shlex.join(["python3", "-c", source, self.api, POD_VOLUME, kind])
        script = boot_timer.script(self.spec, MARKER, end) + _START_SSHD
        return {"PUBLIC_KEY": self.public_key, _BOOT: base64.b64encode(script.encode()).decode()}

    def _start_command(self) -> str:
        return f"bash -c 'printenv {_BOOT} | base64 -d > /tmp/boot.sh; exec bash /tmp/boot.sh'"

    def _with(self, compute: dict[str, Any]) -> dict[str, Any]:
        request = {
            "name": self.name,
            "image": image_of(self.spec),
            "cloud": "SECURE",
            "disk": _CONTAINER_GB,
            "mounts": {"persistent": {"size": volume_gb(self.spec), "path": POD_VOLUME}},
            "ports": ["22/tcp"],
            "env": self._variables(),
            **compute,
        }
        if self.spec.watchdog:
            request["args"] = self._start_command()
        if self.volume:
            request["mounts"] = {"network": [{"volumeId": self.volume.id, "path": POD_VOLUME}]}
            request["dataCenterIds"] = [self.volume.data_centre]
        return request

    def on_demand(self, gpu: str, count: int, allowed: list[str] | None) -> dict[str, Any]:
        """For REST. `allowed` are CUDA versions, if the job's torch limits them."""
        wish: dict[str, Any] = {"id": gpu, "count": count}
        if allowed:
            wish["allowedCudaVersions"] = allowed
        elif floor := cuda_floor(self.spec):
            wish["minCudaVersion"] = "{}.{}".format(*floor)
        return self._with({"gpu": wish})

    def without_gpu(self, flavour: str) -> dict[str, Any]:
        """For REST: the smallest pod, through which a network volume is read."""
        return self._with({"cpu": {"id": flavour, "vcpuCount": 2}})

    def spot(self, offer: Offer, count: int, allowed: list[str] | None) -> dict[str, Any]:
        """For GraphQL."""
        spec = self.spec
        request: dict[str, Any] = {
            "name": self.name,
            "imageName": image_of(spec),
            "gpuTypeId": offer.gpu,
            "gpuCount": count,
            "bidPerGpu": round(offer.price / count, 4),
            "cloudType": Enum("SECURE"),
            "containerDiskInGb": _CONTAINER_GB,
            "volumeInGb": 0 if self.volume else volume_gb(spec),
            "volumeMountPath": POD_VOLUME,
            "ports": "22/tcp",
            "supportPublicIp": True,
            "env": [{"key": key, "value": value} for key, value in self._variables().items()],
        }
        wishes = {
            "dockerArgs": spec.watchdog and self._start_command(),
            "networkVolumeId": self.volume and self.volume.id,
            "dataCenterId": self.volume and self.volume.data_centre,
            "minVcpuCount": spec.cpus,
            "minMemoryInGb": spec.mem and math.ceil(spec.mem / 2**30),
            "allowedCudaVersions": allowed,
        }
        return request | {key: value for key, value in wishes.items() if value}
