"""RunPod's API: REST v2, and GraphQL for spot pods and as a last way to start a stopped pod."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from ...transport import NoAnswerError, RefusedError
from ..pods.provider import NoMachineError

_SOLD_OUT = re.compile(
    r"no (longer any )?instances|capacity|(not|un) ?available"
    r"|not have the resources|enough free|stock|outbid",
    re.IGNORECASE,
)
_IN_STOCK = ("HIGH", "MEDIUM", "LOW")


class NotFoundError(RefusedError):
    """RunPod has no such object."""


class NotPlacedError(RefusedError):
    """RunPod will not make this pod. Another GPU type or data centre may do."""


@dataclass(frozen=True)
class Volume:
    """A network volume."""

    id: str
    name: str
    data_centre: str
    gb: int

    @classmethod
    def parse(cls, volume: dict[str, Any]) -> Volume:
        return cls(volume["id"], volume["name"], volume["dataCenter"], volume["size"])


@dataclass(frozen=True)
class Pod:
    """A pod as RunPod describes it."""

    id: str
    name: str
    status: str
    price: float
    started: str
    address: str | None
    gpu: str | None
    volume_gb: int

    @classmethod
    def parse(cls, pod: dict[str, Any]) -> Pod:
        ports = (pod.get("runtime") or {}).get("ports") or ()
        ssh = (
            p
            for p in ports
            if p.get("private") == 22 and p.get("type") == "tcp" and p.get("public") and p.get("ip")
        )
        return cls(
            pod["id"],
            pod["name"],
            pod["status"],
            float(pod.get("cost") or 0),
            pod.get("startedAt") or "",
            next((f"root@{port['ip']}:{port['public']}" for port in ssh), None),
            (pod.get("gpu") or {}).get("id"),
            ((pod.get("mounts") or {}).get("persistent") or {}).get("size", 0),
        )


@dataclass(frozen=True)
class GpuType:
    """One kind of GPU that RunPod offers."""

    id: str
    name: str
    memory_gb: int
    price: float  # Of one, for an hour, on demand.
    most: int


class Enum(str):
    """A value that GraphQL takes without quotes."""


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return str(value) if isinstance(value, Enum) else json.dumps(value)


class RunPodApi:
    """Calls RunPod's API with the key from the environment."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.address = environment.get("RUNPOD_API_BASE_URL", "https://api.runpod.io").rstrip("/")
        self._key = environment.get("RUNPOD_API_KEY", "").strip()
        self._held_until = 0.0
        if not re.fullmatch(r"[!-~]+", self._key):
            raise RefusedError("Set RUNPOD_API_KEY to a key from RunPod's console, under Settings.")

    def _call(self, method: str, path: str, **options: Any) -> Any:
        for _ in range(4):
            time.sleep(max(0.0, self._held_until - time.monotonic()))
            headers = {"Authorization": f"Bearer {self._key}", "User-Agent": "jupyter-preempt"}
            try:
                reply = httpx.request(
                    method, self.address + path, headers=headers, timeout=30, **options
                )
            except httpx.HTTPError as error:
                raise NoAnswerError(
                    f"RunPod does not answer: {error or type(error).__name__}."
                ) from None
            if reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return _answer(reply)
            wait = reply.headers.get("Retry-After", "")
            self._held_until = time.monotonic() + min(int(wait) if wait.isdecimal() else 5, 120)
        raise NoMachineError("RunPod's rate limit is reached. It is tried again.", 30)

    def _graphql(self, kind: str, field: str, arguments: dict[str, Any], selection: str) -> Any:
        query = f"{kind} {{ {field}(input: {_literal(arguments)}) {{ {selection} }} }}"
        try:
            answer = self._call("POST", "/graphql", json={"query": query})
        except NotFoundError:
            raise RefusedError(
                "RunPod has withdrawn its GraphQL API, and spot pods with it. Take `spot` out of "
                "the profile."
            ) from None
        if answer.get("errors"):
            raise _refusal(str(answer["errors"][0].get("message")))
        return answer["data"][field]

    def pods(self) -> list[Pod]:
        found, query = [], dict[str, str]()
        while True:
            page = self._call("GET", "/v2/pods", params=query)
            found += [Pod.parse(pod) for pod in page["pods"] if pod["status"] != "TERMINATED"]
            cursor = (page.get("pagination") or {}).get("nextCursor")
            if not cursor or cursor == query.get("cursor"):
                return found
            query = {"cursor": cursor}

    def pod(self, pod_id: str) -> Pod | None:
        try:
            return Pod.parse(self._call("GET", f"/v2/pods/{pod_id}"))
        except NotFoundError:
            return None

    def gpu_types(self) -> list[GpuType]:
        return [
            GpuType(
                gpu["id"],
                gpu["name"],
                gpu["memory"],
                gpu["price"]["secure"],
                gpu["maxCount"]["secure"],
            )
            for gpu in self._call("GET", "/v2/catalog/gpus")["gpus"]
            if gpu["secure"] and gpu["manufacturer"] == "NVIDIA"
        ]

    def cuda_versions(self, gpu: str, count: int) -> list[str]:
        """What the drivers of the machines with this GPU support, whether or not any is free."""
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE", "count": count}
        return [
            entry["version"]
            for offered in self._call("GET", "/v2/catalog/gpus", params=query)["gpus"]
            if offered["id"] == gpu
            for entry in offered.get("cudaVersions") or ()
        ]

    def volume(self, volume_id: str) -> Volume:
        try:
            return Volume.parse(self._call("GET", f"/v2/network-volumes/{volume_id}"))
        except NotFoundError:
            raise NotFoundError(
                f"RunPod has no network volume `{volume_id}`. Give its id, from the console."
            ) from None

    def volumes(self) -> list[Volume]:
        return list(map(Volume.parse, self._call("GET", "/v2/network-volumes")["networkVolumes"]))

    def create_volume(self, name: str, gb: int, data_centre: str) -> Volume:
        request = {"name": name, "size": gb, "dataCenter": data_centre}
        return Volume.parse(self._call("POST", "/v2/network-volumes", json=request))

    def delete_volume(self, volume_id: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call("DELETE", f"/v2/network-volumes/{volume_id}")

    def centres_with_volumes(self, gpu: str) -> list[str]:
        """The data centres that have network volumes and this GPU in stock, the best stocked first."""
        query = {"include": "GPU_AVAILABILITY"}
        found = [
            (_IN_STOCK.index(offered["availability"]), centre["id"])
            for centre in self._call("GET", "/v2/catalog/datacenters", params=query)["dataCenters"]
            for offered in centre.get("gpuAvailability") or ()
            if offered["id"] == gpu and offered["availability"] in _IN_STOCK
            if centre["networkVolumeTypes"]
        ]
        return [centre for _, centre in sorted(found)]

    def cpu_flavours(self) -> list[str]:
        return [cpu["id"] for cpu in self._call("GET", "/v2/catalog/cpus")["cpus"]]

    def least_bid(self, gpu: str, count: int) -> float | None:
        """The lowest spot price for one GPU. None where there is no spot offer."""
        wish = _literal({"gpuCount": count, "secureCloud": True})
        price = f"lowestPrice(input: {wish}) {{ minimumBidPrice }}"
        found = self._graphql("query", "gpuTypes", {"id": gpu}, price)
        return (found[0]["lowestPrice"] or {}).get("minimumBidPrice") if found else None

    def create(self, request: dict[str, Any]) -> str:
        return str(self._call("POST", "/v2/pods", json=request)["id"])

    def create_spot(self, request: dict[str, Any]) -> str:
        return str(self._graphql("mutation", "podRentInterruptable", request, "id")["id"])

    def start(self, pod_id: str) -> None:
        self._call("POST", f"/v2/pods/{pod_id}/action", json={"action": "start"})

    def start_without_gpu(self, pod_id: str) -> None:
        self._graphql("mutation", "podResume", {"podId": pod_id, "gpuCount": 0}, "id")

    def stop(self, pod_id: str) -> None:
        self._call("POST", f"/v2/pods/{pod_id}/action", json={"action": "stop"})

    def terminate(self, pod_id: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call("DELETE", f"/v2/pods/{pod_id}")


def _refusal(said: str) -> Exception:
    if _SOLD_OUT.search(said):
        return NoMachineError(f"RunPod has no capacity ({said.rstrip('.')}).", 20)
    return NotPlacedError(f"RunPod refused: {said.rstrip('.')}.")


def _answer(reply: httpx.Response) -> Any:
    status = reply.status_code
    try:
        body = reply.json() if reply.content else {}
    except ValueError:
        if status not in (404, 410):
            raise NoAnswerError(f"RunPod does not answer properly (status {status}).") from None
        body = {}
    if reply.is_success:
        return body
    errors = [e if isinstance(e, str) else e.get("message") for e in body.get("errors") or ()]
    said = " ".join(map(str, filter(None, [body.get("detail"), *errors]))) or reply.reason_phrase
    said = said.rstrip(".")
    is_a_create = reply.request.method == "POST" and reply.request.url.path.count("/") == 2
    if status == 403 and is_a_create:
        raise NotPlacedError(f"RunPod does not let this account have that: {said}.")
    if status in (401, 403):
        raise RefusedError(f"RunPod refused the key: {said}. Check RUNPOD_API_KEY and its rights.")
    if status == 402:
        raise RefusedError(f"RunPod refused: {said}. Add funds to the account, and resume the job.")
    if status in (404, 410):
        raise NotFoundError(f"RunPod refused: {said}.")
    if status == 422:
        raise RefusedError(f"RunPod finds the request malformed: {said}.")
    # After an error of the server's, a pod may exist all the same.
    if reply.is_server_error and not re.search("no (longer any )?instances", said):
        raise NoAnswerError(f"RunPod does not answer: {said}.")
    raise _refusal(said)
