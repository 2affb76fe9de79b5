"""A stand-in for RunPod's API, after its OpenAPI description of v2 and its GraphQL examples. Its pods are real."""

import json
import re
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
        self.can_resume = True

    def status(self, number):
        return self.records.get(f"pod{number}", {}).get("status")

    def answer(self, method, path, query, headers, body):
        with self._lock:
            key = headers.get("Authorization", "").removeprefix("Bearer ")
            self.calls.append((time.monotonic(), key, method, path, body))
            own = key.startswith("own-") and path == f"/v2/pods/{key[4:]}/action"
            if key != KEY and not own:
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
            case "GET", ["catalog", "gpus"]:
                if ("include" in query) != ("product" in query):
                    return _problem(400, "product goes with include=AVAILABILITY")
                return 200, {"gpus": [self._gpu(gpu, query) for gpu in GPUS]}
            case "GET", ["network-volumes", "vol1"]:
                return 200, {"id": "vol1", "name": "mine", "size": 100, "dataCenter": "EU-RO-1"}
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
                if (
                    not {"name", "image", "gpu"} <= body.keys() <= _CREATE
                    or len(body.get("mounts", ())) > 1
                    or not body["gpu"].keys() <= {"id", "count", "allowedCudaVersions"}
                ):
                    return _problem(422, "Request validation failed.")
                if body["gpu"]["id"] in self.sold_out:
                    return _problem(400, _NO_STOCK)
                record = self.create(body, GPUS[body["gpu"]["id"]][1] * body["gpu"]["count"])
                self.lost_answers -= 1
                return None if self.lost_answers >= 0 else (201, record)
            case method, ["pods", pod, *rest] if (
                self.records.get(pod, {}).get("status", "TERMINATED") != "TERMINATED"
            ):
                if method == "GET":
                    return 200, self.records[pod]
                action = body["action"] if rest == ["action"] else {"DELETE": "terminate"}[method]
                {"stop": self.stop, "terminate": self.terminate}[action](pod)
                return (200, self.records[pod]) if rest else (204, "")
        return _problem(404, "resource not found")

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
        field, text = re.match(r"\w+ \{ (\w+)\(input: (\{.*?\})\) \{", query).groups()
        given = json.loads(
            re.sub(r"(?<=[{ ])(\w+): ", r'"\1": ', text).replace(": SECURE", ': "SECURE"')
        )
        if field == "gpuTypes":
            return 200, {
                "data": {field: [{"lowestPrice": {"minimumBidPrice": GPUS[given["id"]][2]}}]}
            }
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
        volume = self._tmp / "pods/vol1" if "network" in request["mounts"] else None
        env = {"RUNPOD_POD_ID": pod, "RUNPOD_API_KEY": f"own-{pod}"}
        self.pods[pod] = Pod(self._tmp, pod, request["env"]["PUBLIC_KEY"], env, volume)
        answer = dict(self.records[pod])
        self._start(pod, price * self.price_factor)
        return answer

    def _start(self, pod, price):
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
