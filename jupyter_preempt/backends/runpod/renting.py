"""Rents, watches and gives back RunPod's pods."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ...environments.wanted import PackageRequest
from ...formats.agent_requests import WatchdogSettings
from ...formats.atomic_files import replacing
from ...model import machines as states
from ...model.machines import Machine, Machines
from ...model.records import JobRecord
from ...model.spec import POD_VOLUME
from ...transport import RefusedError
from ..base import Client
from ..pods.provider import MachineObservation, NoMachineError, Provider
from . import drivers, offers
from .client import NotFoundError, NotPlacedError, Pod, RunPodApi, Volume
from .pod_requests import MARKER, PodRequest, cuda_floor, image_of, volume_gb

STOPPED_GB_MONTH = 0.20
NETWORK_GB_MONTH = 0.07
_LOST_CREATE = 60.0  # A create that got no answer may still show this late.
_MOST_CENTRES = 3  # Each try makes and deletes a volume, and 60 calls a minute are allowed.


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

    def setup(self) -> list[str]:
        if not image_of(self.spec).startswith("runpod/"):  # Another image may come with a cache.
            return self.spec.setup
        # The container's disk is too small for the downloads of pip and Hugging Face.
        return [
            f'export XDG_CACHE_HOME="${{XDG_CACHE_HOME:-{POD_VOLUME}/.cache}}"',
            *self.spec.setup,
        ]

    def obtain(self, machine: Machine) -> Machine:
        if machine.unanswered:
            if found := self._named(machine):
                return self._ready(machine, found[0].id, machine.unanswered)
            if time.time() - machine.unanswered < _LOST_CREATE:
                raise NoMachineError(
                    "RunPod did not answer a request for a pod. Looking for that pod.", 3
                )
            self._delete_volumes(machine)
        found_offers = offers.offers(self._api, self.spec)
        # Another type of GPU may give other last bits.
        before = next((m.kind for m in reversed(self.machines.all) if m.worker), None)
        choices = sorted(
            offers.affordable(self.spec, found_offers), key=lambda offer: offer.gpu != before
        )
        lacks: list[NoMachineError | NotPlacedError] = []
        for offer, centre in self._candidates(choices):
            try:
                return self._place(machine, offer, centre)
            except (NoMachineError, NotPlacedError) as error:
                lacks.append(error)
        # RunPod has no code for a lack of capacity. A request that has worked before is not wrong.
        if lacks and not before and all(isinstance(lack, NotPlacedError) for lack in lacks):
            raise lacks[-1]
        kind = ("spot pod" if self.spec.spot else "pod") + (
            " at that price" if found_offers else ""
        )
        lack = lacks[-1] if lacks else NoMachineError(f"RunPod offers no such {kind} now.", 60)
        raise NoMachineError(f"{lack} It is tried again.", getattr(lack, "wait", 20))

    def _candidates(self, choices: list[offers.Offer]) -> Iterator[tuple[offers.Offer, str | None]]:
        """Each offer with the data centres in which to make it a network volume, and then with none."""
        is_safe_elsewhere = self.spec.volume or self.spec.storage
        for offer in choices:
            if not is_safe_elsewhere:
                for centre in self._api.centres_with_volumes(offer.gpu)[:_MOST_CENTRES]:
                    yield offer, centre
            yield offer, None

    def _place(self, machine: Machine, offer: offers.Offer, centre: str | None) -> Machine:
        """Create one candidate. If RunPod refuses, nothing of it is left."""
        allowed = self._allowed_cuda_versions(offer)
        if allowed == []:
            raise NoMachineError(
                f"None of RunPod's machines with the {offer.gpu} suits the job's torch or image. "
                "Choose another GPU type or --torch-build.",
                60,
            )
        volume = self._api.volume(self.spec.volume) if self.spec.volume else None
        asked, count = time.time(), self.spec.gpus.count if self.spec.gpus else 1
        machine = self.machines.save(
            machine,
            unanswered=asked,
            price=offer.price,
            on_demand=offer.on_demand if self.spec.spot else None,
            kind=offer.gpu,
            volume=None,
            until=asked,
            since=asked,
        )
        try:
            if centre:
                volume = self._api.create_volume(machine.name, volume_gb(self.spec), centre)
                machine = self.machines.save(machine, volume=volume.id)
            request = self._request(machine, volume)
            if self.spec.spot:
                pod_id = self._api.create_spot(request.spot(offer, count, allowed))
            else:
                pod_id = self._api.create(request.on_demand(offer.gpu, count, allowed))
        except (NoMachineError, RefusedError):
            if machine.volume:
                self._api.delete_volume(machine.volume)
            self.machines.save(machine, unanswered=None, volume=None)
            raise
        return self._ready(machine, pod_id, asked)

    def _request(self, machine: Machine, volume: Volume | None) -> PodRequest:
        return PodRequest(self.spec, machine.name, self._public_key(), self._api.address, volume)

    def _ready(self, machine: Machine, pod_id: str, since: float) -> Machine:
        return self.machines.save(machine, state=states.READY, id=pod_id, since=since, until=None)

    def _allowed_cuda_versions(self, offer: offers.Offer) -> list[str] | None:
        """None if the job's torch sets no limit, or if there is no telling."""
        packages = PackageRequest(**self.job.worker.packages or {})
        has_torch = bool(packages.own_build or packages.other_builds)
        floor = cuda_floor(self.spec) if self.spec.spot else None  # REST takes the floor itself.
        if not (self.spec.gpus and (has_torch or floor)):
            return None
        if not (offered := self._api.cuda_versions(offer.gpu, self.spec.gpus.count)):
            return None
        if has_torch:
            return drivers.allowed_cuda_versions(packages, offer.gpu, offered)
        return [text for text in offered if tuple(map(int, text.split("."))) >= (floor or ())]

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
        if observed is MachineObservation.GONE and self._own_volume(machine):
            observed = MachineObservation.STOPPED
        if pod and observed is MachineObservation.RUNNING and pod.address:
            price = machine.price if machine.only_deliver else pod.price or machine.price
            machine = self.machines.save(
                machine, address=pod.address, boot=pod.started, price=price
            )
        self._looked = time.monotonic(), machine.name, observed
        return observed, machine

    def _own_volume(self, machine: Machine) -> Volume | None:
        with contextlib.suppress(NotFoundError):
            return self._api.volume(machine.volume) if machine.volume else None
        return None

    def _terminate(self, machine: Machine) -> None:
        ids = {pod.id for pod in self._named(machine)} if machine.unanswered else set()
        for pod_id in ids | ({machine.id} if machine.id else set()):
            self._api.terminate(pod_id)

    def _delete_volumes(self, machine: Machine) -> None:
        if machine.volume:
            self._api.delete_volume(machine.volume)
        elif machine.unanswered and not machine.id:  # The request for one may have had no answer.
            for volume in self._api.volumes():
                if volume.name == machine.name:
                    self._api.delete_volume(volume.id)

    def release(self, machine: Machine) -> None:
        self._terminate(machine)
        self._delete_volumes(machine)

    def keep(self, machine: Machine) -> str:
        if self.spec.volume:
            self._terminate(machine)
            return "Its files are on the network volume, and the pod is terminated."
        if machine.volume:
            self._terminate(machine)
        elif self.look(machine)[0] is MachineObservation.RUNNING:
            self._api.stop(str(machine.id))
        monthly = (NETWORK_GB_MONTH if machine.volume else STOPPED_GB_MONTH) * volume_gb(self.spec)
        return f"Its volume costs about ${monthly:.2f} a month."

    def wake(self, machine: Machine) -> None:
        self._looked = -math.inf, "", MachineObservation.UNKNOWN
        if volume := self._own_volume(machine):
            self._terminate(machine)
            self.machines.save(machine, id=self._create_a_reader(machine, volume))
            return
        try:
            self._api.start(str(machine.id))
        except (NoMachineError, NotPlacedError) as error:  # Its host's GPUs are taken.
            try:
                self._api.start_without_gpu(str(machine.id))
            except RefusedError:
                raise error from None

    def _create_a_reader(self, machine: Machine, volume: Volume) -> str:
        """Create a pod through which a volume's files can be fetched, with no GPU if it can."""
        request = self._request(machine, volume)
        for flavour in self._api.cpu_flavours():
            with contextlib.suppress(NoMachineError, NotPlacedError):
                return self._api.create(request.without_gpu(flavour))
        return self._api.create(request.on_demand(str(machine.kind), 1, None))

    def watchdog(self, machine: Machine) -> WatchdogSettings | None:
        if not self.spec.watchdog:
            return None
        return {
            **self.deadlines(machine),
            "marker": MARKER,
            "api": self._api.address,
            "network_volume": bool(self.spec.volume or machine.volume),
        }
