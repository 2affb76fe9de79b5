"""Rents, watches and gives back RunPod's pods."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ...environments.wanted import PackageRequest
from ...formats.agent_requests import WatchdogSettings
from ...formats.atomic_files import replacing
from ...model import machines as states
from ...model.machines import Machine, Machines
from ...model.records import JobRecord
from ...model.spec import POD_VOLUME, Spec
from ...transport import RefusedError
from ..base import Client
from ..pods.provider import MachineObservation, NoMachineError, Provider
from . import drivers, offers
from .client import Enum, Pod, RunPodApi

IMAGE = "runpod/pytorch:2.8.0-py3.11-cuda12.8.1-cudnn-devel-ubuntu22.04"
STOPPED_GB_MONTH = 0.20
_CONTAINER_GB = 20
_LOST_CREATE = 60.0  # A create that got no answer may still show this late.


def volume_gb(spec: Spec) -> int:
    return max(10, math.ceil((spec.disk or 50 << 30) / 2**30))


class RunPodProvider(Provider):
    """Rents a job's pods from RunPod, and stops or terminates them."""

    def __init__(self, job: JobRecord, folder: Path, client: Client, machines: Machines) -> None:
        super().__init__(job, folder, client, machines)
        self._api = RunPodApi(client.environment)
        self._looked: tuple[float, str, MachineObservation] = (
            -math.inf,
            "",
            MachineObservation.UNKNOWN,
        )

    def identity(self) -> str:
        """A key for this job's pods alone."""
        path = self.client.folder / "secrets" / f"{self.job.id}.key"
        if not path.exists():
            form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
            with replacing(path, 0o600) as file:
                file.write(
                    Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption())
                )
        return str(path)

    def _public_key(self) -> str:
        key = serialization.load_ssh_private_key(
            Path(self.identity()).read_bytes(), None
        ).public_key()
        return key.public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        ).decode()

    def _named(self, machine: Machine) -> list[Pod]:
        return [pod for pod in self._api.pods() if pod.name == machine.name]

    def obtain(self, machine: Machine) -> Machine:
        if machine.unanswered:
            if found := self._named(machine):
                return self._ready(machine, found[0].id, machine.unanswered)
            if time.time() - machine.unanswered < _LOST_CREATE:
                raise NoMachineError(
                    "RunPod did not answer a request for a pod. Looking for that pod.", 3
                )
        found_offers = offers.offers(self._api, self.spec)
        # Another type of GPU may give other last bits.
        before = next((m.kind for m in reversed(self.machines.all) if m.worker), None)
        choices = sorted(
            offers.affordable(self.spec, found_offers), key=lambda offer: offer.gpu != before
        )
        kind = "spot pod" if self.spec.spot else "pod"
        if found_offers:
            kind += " at that price"
        lack = NoMachineError(f"RunPod offers no such {kind} now.", 60)
        for offer in choices:
            allowed = self._allowed_cuda_versions(offer)
            if allowed == []:
                lack = NoMachineError(
                    f"None of RunPod's machines with the {offer.gpu} suits the job's torch. Choose "
                    "another GPU type or --torch-build.",
                    60,
                )
                continue
            asked = time.time()
            machine = self.machines.save(
                machine,
                unanswered=asked,
                price=offer.price,
                on_demand=offer.on_demand if self.spec.spot else None,
                kind=offer.gpu,
                until=asked,
                since=asked,
            )
            try:
                return self._ready(machine, self._create(machine, offer, allowed), asked)
            except (NoMachineError, RefusedError) as error:
                machine = self.machines.save(machine, unanswered=None)
                if isinstance(error, RefusedError):
                    raise
                lack = error
        raise NoMachineError(f"{lack} It is tried again.", lack.wait)

    def _ready(self, machine: Machine, pod_id: str, since: float) -> Machine:
        return self.machines.save(machine, state=states.READY, id=pod_id, since=since, until=None)

    def _allowed_cuda_versions(self, offer: offers.Offer) -> list[str] | None:
        """None if any will do, or if there is no telling."""
        packages = PackageRequest(**self.job.worker.packages or {})
        if not (self.spec.gpus and (packages.own_build or packages.other_builds)):
            return None
        offered = self._api.cuda_versions(offer.gpu, self.spec.gpus.count)
        return drivers.allowed_cuda_versions(packages, offer.gpu, offered) if offered else None

    def _create(self, machine: Machine, offer: offers.Offer, allowed: list[str] | None) -> str:
        spec, count = self.spec, self.spec.gpus.count if self.spec.gpus else 1
        image = (spec.image or IMAGE).removeprefix("docker://")
        centre = spec.volume and self._api.data_centre(spec.volume)
        if spec.spot:
            request: dict[str, Any] = {
                "name": machine.name,
                "imageName": image,
                "gpuTypeId": offer.gpu,
                "gpuCount": count,
                "bidPerGpu": round(offer.price / count, 4),
                "cloudType": Enum("SECURE"),
                "containerDiskInGb": _CONTAINER_GB,
                "volumeInGb": 0 if spec.volume else volume_gb(spec),
                "volumeMountPath": POD_VOLUME,
                "ports": "22/tcp",
                "supportPublicIp": True,
                "env": [{"key": "PUBLIC_KEY", "value": self._public_key()}],
            }
            wishes = {
                "networkVolumeId": spec.volume,
                "dataCenterId": centre,
                "minVcpuCount": spec.cpus,
                "allowedCudaVersions": allowed,
            }
            wishes["minMemoryInGb"] = spec.mem and math.ceil(spec.mem / 2**30)
            return self._api.create_spot(request | {k: v for k, v in wishes.items() if v})
        request = {
            "name": machine.name,
            "image": image,
            "gpu": {"id": offer.gpu, "count": count},
            "cloud": "SECURE",
            "disk": _CONTAINER_GB,
            "mounts": {"persistent": {"size": volume_gb(spec), "path": POD_VOLUME}},
            "ports": ["22/tcp"],
            "env": {"PUBLIC_KEY": self._public_key()},
        }
        if allowed:
            request["gpu"]["allowedCudaVersions"] = allowed
        if spec.volume:
            request.update(
                mounts={"network": [{"volumeId": spec.volume, "path": POD_VOLUME}]},
                dataCenterIds=[centre],
            )
        return self._api.create(request)

    def look(self, machine: Machine) -> tuple[MachineObservation, Machine]:
        when, name, observed = self._looked
        if name == machine.name and time.monotonic() - when < 3:  # 60 calls a minute are allowed.
            return observed, machine
        pod = self._api.pod(str(machine.id))
        statuses = {
            "TERMINATED": MachineObservation.GONE,
            "EXITED": MachineObservation.STOPPED,
            "ERROR": MachineObservation.STOPPED,
        }
        observed = (
            statuses.get(pod.status, MachineObservation.RUNNING) if pod else MachineObservation.GONE
        )
        if pod and observed is MachineObservation.RUNNING and pod.address:
            price = machine.price if machine.only_deliver else pod.price or machine.price
            machine = self.machines.save(
                machine, address=pod.address, boot=pod.started, price=price
            )
        self._looked = time.monotonic(), machine.name, observed
        return observed, machine

    def release(self, machine: Machine) -> None:
        ids = {pod.id for pod in self._named(machine)} if machine.unanswered else set()
        for pod_id in ids | ({machine.id} if machine.id else set()):
            self._api.terminate(pod_id)

    def keep(self, machine: Machine) -> str:
        if self.spec.volume:  # The volume outlives the pod.
            self.release(machine)
            return "Its files are on the network volume, and the pod is terminated."
        if self.look(machine)[0] is MachineObservation.RUNNING:
            self._api.stop(str(machine.id))
        return f"Its volume costs about ${STOPPED_GB_MONTH * volume_gb(self.spec):.2f} a month."

    def wake(self, machine: Machine) -> None:
        self._api.start_without_gpu(str(machine.id))
        self._looked = -math.inf, "", MachineObservation.UNKNOWN

    def watchdog(self, machine: Machine) -> WatchdogSettings:
        left = None
        if self.spec.max_cost and machine.price and not machine.only_deliver:
            left = (self.spec.max_cost - self.machines.spent()) / machine.price * 3600
            left -= min(120, left / 10)  # Saving and fetching cost money too.
        return WatchdogSettings(
            api=self._api.address,
            linger=self.spec.linger,
            seconds_left=left,
            network_volume=bool(self.spec.volume),
        )
