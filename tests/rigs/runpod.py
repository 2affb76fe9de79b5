"""A stand-in for RunPod's API, after its OpenAPI description of v2 and its GraphQL examples. Its pods are real."""

import json
import re
import shlex
import shutil
import threading
import time

from rigs.cloud import Service
from rigs.pod import Pod

KEY = "rpa_0123456789abcdef"
GPUS = {
    "NVIDIA A100 80GB PCIe": ("A100 PCIe", 1.64, 0.82),
    "NVIDIA A100-SXM4-80GB": ("A100 SXM", 1.89, None),
    "NVIDIA GeForce RTX 4090": ("RTX 4090", 0.69, None),
}
_CREATE = {
    "name",
    "image",
    "args",
    "disk",
    "ports",
    "env",
    "registry",
    "mounts",
    "gpu",
    "cpu",
    "cloud",
    "dataCenterIds",
}
_NO_STOCK = "There are no longer any instances available with the requested specifications."


def _problem(status, detail):
    return status, {"title": "Error", "status": status, "detail": detail}


class RunPod(Service):
    def __init__(self, tmp_path):
        super().__init__()
        self._tmp = tmp_path
        self._lock = threading.RLock()
        self.records, self.pods, self.calls = {}, {}, []
        self.sold_out = set()
        self.cuda_versions = ["12.4", "12.8", "13.0", "13.2"]
        self.price_factor = 1
        self.throttled = self.lost_answers = 0
        self.can_resume = self.has_graphql = self.is_reachable = True
        self.own_key_opens = {"rest"}  # And "graphql". RunPod does not say which it does.
        self.refusals = {}  # The status and detail for a create, by GPU type.
        self.centres = {"EU-RO-1": ["STANDARD"], "US-KS-2": []}  # With their types of volume.
        self.full_centres = set()
        self.volumes = {
            "vol1": {"id": "vol1", "name": "mine", "size": 100, "dataCenter": "EU-RO-1"}
        }
        self._made = 1

    def status(self, number):
        return self.records.get(f"pod{number}", {}).get("status")

    def answer(self, method, path, query, headers, body):
        with self._lock:
            key = headers.get("Authorization", "").removeprefix("Bearer ")
            self.calls.append((time.monotonic(), key, method, path, body))
            if path == "/graphql" and not self.has_graphql:
                return 404, "Not Found"
            if key.startswith("own-"):
                opens = {
                    "rest": path == f"/v2/pods/{key[4:]}/action",
                    "graphql": path == "/graphql" and f'podId: "{key[4:]}"' in body["query"],
                }
                if not any(map(opens.get, self.own_key_opens)):
                    return _problem(403, "access denied")
            elif key != KEY:
                return _problem(401, "invalid bearer token")
            if self.throttled:
                self.throttled -= 1
                return *_problem(429, "rate limit exceeded for the minute window"), (
                    "Retry-After",
                    "1",
                )
            return (
                self._graphql(body["query"])
                if path == "/graphql"
                else self._rest(method, path, query, body)
            )

    def _rest(self, method, path, query, body):
        match method, path.split("/")[2:]:
            case "GET", ["catalog", kind]:
                return self._catalog(kind, query)
            case method, ["network-volumes", *rest]:
                return self._volumes(method, rest, body)
            case "GET", ["pods"]:  # One to a page.
                every, at = (
                    [r for r in self.records.values() if r["status"] != "TERMINATED"],
                    int(query.get("cursor", 0)),
                )
                more = at + 1 < len(every)
                return 200, {
                    "pods": every[at : at + 1],
                    "pagination": {
                        "hasNextPage": more,
                        "nextCursor": str(at + 1) if more else None,
                    },
                }
            case "POST", ["pods"]:
                if refusal := self._refusal_of(body):
                    return refusal
                gpu = body.get("gpu")
                record = self.create(body, GPUS[gpu["id"]][1] * gpu["count"] if gpu else 0.06)
                self.lost_answers -= 1
                return None if self.lost_answers >= 0 else (201, record)
            case method, ["pods", pod, *rest] if (
                self.records.get(pod, {}).get("status", "TERMINATED") != "TERMINATED"
            ):
                if method == "GET":
                    return 200, self.records[pod]
                action = body["action"] if rest == ["action"] else {"DELETE": "terminate"}[method]
                if action == "start" and self.records[pod]["status"] != "EXITED":
                    return _problem(409, "action not valid for the pod's status")
                if action == "start" and not self.can_resume:
                    return _problem(400, "There are not enough free GPUs on the host machine.")
                {"stop": self.stop, "terminate": self.terminate, "start": self._start}[action](pod)
                return (200, self.records[pod]) if rest else (204, "")
        return _problem(404, "resource not found")

    def _catalog(self, kind, query):
        match kind:
            case "gpus":
                if ("include" in query) != ("product" in query):
                    return _problem(400, "product goes with include=AVAILABILITY")
                return 200, {"gpus": [self._gpu(gpu, query) for gpu in GPUS]}
            case "cpus":
                return 200, {"cpus": [{"id": "cpu3c"}]}
            case "datacenters":
                stock = [{"id": gpu, "name": gpu, "availability": "LOW"} for gpu in GPUS]
                more = (
                    {"gpuAvailability": stock} if query.get("include") == "GPU_AVAILABILITY" else {}
                )
                centres = [
                    {"id": c, "networkVolumeTypes": t, **more} for c, t in self.centres.items()
                ]
                return 200, {"dataCenters": centres}
        return _problem(404, "resource not found")

    def _volumes(self, method, rest, body):
        if (method, rest) == ("GET", []):
            return 200, {"networkVolumes": list(self.volumes.values())}
        if method == "POST":
            if (
                body.keys() != {"name", "size", "dataCenter"}
                or not self.centres[body["dataCenter"]]
            ):
                return _problem(400, "no network volume can be made there")
            self._made += 1
            volume = self.volumes[f"vol{self._made}"] = {"id": f"vol{self._made}", **body}
            return 201, volume
        if rest[0] not in self.volumes:
            return _problem(404, "resource not found")
        if method == "GET":
            return 200, self.volumes[rest[0]]
        del self.volumes[rest[0]]
        shutil.rmtree(self._tmp / "pods" / rest[0], ignore_errors=True)
        return 204, ""

    def _refusal_of(self, body):
        gpu, mounts = body.get("gpu", {}), body.get("mounts", {})
        known = {"id", "count", "allowedCudaVersions", "minCudaVersion"}
        if not ({"name", "image"} <= body.keys() <= _CREATE and gpu.keys() <= known):
            return _problem(422, "Request validation failed.")
        if (
            len(mounts) > 1
            or ("cpu" in body) == ("gpu" in body)
            or ("cpu" in body and "persistent" in mounts)
            or (gpu.get("allowedCudaVersions") and "minCudaVersion" in gpu)
        ):
            return _problem(400, "The request breaks a rule.")
        if gpu.get("id") in self.refusals:
            status, problem = _problem(*self.refusals[gpu["id"]][:2])
            return status, {**problem, "errors": list(self.refusals[gpu["id"]][2:])}
        is_full = self.full_centres.intersection(body.get("dataCenterIds", ()))
        if gpu.get("id") in self.sold_out or is_full or not (gpu or self.can_resume):
            return _problem(400, _NO_STOCK)
        return None

    def _gpu(self, gpu, query):
        name, price, _ = GPUS[gpu]
        prices = dict.fromkeys(("secure", "community"), price * self.price_factor)
        versions = [{"version": version, "available": True} for version in self.cuda_versions]
        return {
            **({"cudaVersions": versions} if query.get("include") == "AVAILABILITY" else {}),
            "id": gpu,
            "name": name,
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": 80,
            "secure": True,
            "community": True,
            "price": prices,
            "maxCount": {"secure": 8, "community": 4},
        }

    def _graphql(self, query):
        field, text = re.match(r"\w+ \{ (\w+)\(input: (\{.*?\})\) [{}]", query).groups()
        given = json.loads(
            re.sub(r"(?<=[{ ])(\w+): ", r'"\1": ', text).replace(": SECURE", ': "SECURE"')
        )
        if field == "gpuTypes":
            return 200, {
                "data": {field: [{"lowestPrice": {"minimumBidPrice": GPUS[given["id"]][2]}}]}
            }
        if field in ("pod", "podStop", "podTerminate"):
            {"pod": str, "podStop": self.stop, "podTerminate": self.terminate}[field](
                given["podId"]
            )
            return 200, {"data": {field: {"id": given["podId"]}}}
        if field == "podResume" and self.can_resume:
            self._start(given["podId"], 0.1)
            return 200, {"data": {field: {"id": given["podId"]}}}
        if field == "podRentInterruptable" and given["gpuTypeId"] not in self.sold_out:
            request = {
                "name": given["name"],
                "image": given["imageName"],
                "ports": [given["ports"]],
                "spot": True,
            }
            request["gpu"] = {"id": given["gpuTypeId"], "count": given["gpuCount"]}
            if "allowedCudaVersions" in given:
                request["gpu"]["allowedCudaVersions"] = given["allowedCudaVersions"]
            request["env"] = {entry["key"]: entry["value"] for entry in given["env"]}
            request["mounts"] = {
                "persistent": {"size": given["volumeInGb"], "path": given["volumeMountPath"]}
            }
            if "networkVolumeId" in given:
                request["mounts"] = {"network": [{"volumeId": given["networkVolumeId"]}]}
            request["args"] = given.get("dockerArgs", "")
            return 200, {"data": {field: {"id": self.create(request, given["bidPerGpu"])["id"]}}}
        return 200, {"errors": [{"message": _NO_STOCK}], "data": {field: None}}

    def create(self, request, price):
        pod = f"pod{len(self.records) + 1}"
        self.records[pod] = {
            **request,
            "id": pod,
            "status": "PROVISIONING",
            "cost": 0,
            "runtime": None,
        }
        network = request["mounts"].get("network")
        volume = self._tmp / "pods" / network[0]["volumeId"] if network else None
        env = {**request["env"], "RUNPOD_POD_ID": pod, "RUNPOD_API_KEY": f"own-{pod}"}
        self.pods[pod] = Pod(self._tmp, pod, request["env"]["PUBLIC_KEY"], env, volume)
        self.pods[pod].command = shlex.split(request.get("args") or "/start.sh")
        if not self.is_reachable:
            self.pods[pod].proxy.close()
        answer = dict(self.records[pod])
        self._start(pod, price * self.price_factor)
        return answer

    def _start(self, pod, price=0.1):
        port = {
            "private": 22,
            "public": self.pods[pod].start().proxy.port,
            "type": "tcp",
            "ip": "127.0.0.1",
        }
        ports = [port] if "22/tcp" in self.records[pod]["ports"] else []
        self.records[pod].update(
            status="RUNNING", cost=price, runtime={"ports": ports}, startedAt=str(time.time())
        )

    def stop(self, pod):
        with self._lock:
            self.pods[pod].stop()
            self.records[pod].update(status="EXITED", cost=0, runtime=None)

    def terminate(self, pod):
        with self._lock:
            self.pods[pod].destroy()
            self.records[pod].update(status="TERMINATED", cost=0, runtime=None)

    def close(self):
        super().close()
        for pod in self.pods.values():
            pod.destroy()
