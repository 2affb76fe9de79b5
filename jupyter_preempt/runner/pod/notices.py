"""Asks a cloud's metadata service whether this spot machine is about to be taken away."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

Get = Callable[..., str]
_ADDRESSES = {
    "aws": "http://169.254.169.254",
    "azure": "http://169.254.169.254",
    "gcp": "http://metadata.google.internal",
}


def _aws(get: Get) -> bool:
    token = get("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    # It is 404 until there is a notice.
    return bool(get("/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}))


def _azure(get: Get) -> bool:
    headers = {"Metadata": "true"}
    events = json.loads(get("/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
    # The events of a whole scale set come to each of its machines.
    names = [
        n for e in events if e["EventType"] in ("Preempt", "Terminate") for n in e["Resources"]
    ]
    own = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
    return bool(names) and get(own, headers) in names


def _gcp(get: Get) -> bool:
    return get("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"}) == "TRUE"


def has_come(cloud: str, address: str | None) -> bool:
    """Whether the cloud has given this machine notice."""
    import http.client  # Slow, and every command loads this file for the names of the clouds.
    import urllib.request

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path: str, headers: dict[str, str], method: str = "GET") -> str:
        url = (address or _ADDRESSES[cloud]).rstrip("/") + path
        with opener.open(
            urllib.request.Request(url, headers=headers, method=method), timeout=3
        ) as reply:
            return str(reply.read().decode().strip())

    try:
        return {"aws": _aws, "azure": _azure, "gcp": _gcp}[cloud](get)
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        return False


def wait_for(cloud: str, address: str | None) -> None:
    """Return once the cloud has given this machine notice."""
    while not has_come(cloud, address):
        time.sleep(1)
