"""Whose key a file is that SkyPilot copies to a machine."""

from __future__ import annotations

import re

_OTHER = "other"  # Such as the key of a logging agent.
# SkyPilot's clouds and stores that have keys, as `machine-credentials` names them.
OWNERS = (
    *("aws", "azure", "cloudflare", "coreweave", "cudo", "do", "fluidstack", "gcp", "huggingface"),
    *("hyperbolic", "ibm", "kubernetes", "lambda", "mithril", "nebius", "oci", "paperspace"),
    *("primeintellect", "runpod", "scp", "seeweb", "shadeform", "vast", "vastdata", "verda"),
    *("vsphere", "yotta", _OTHER),
)
_OWNER_BY_FOLDER = {
    **{name: name for name in OWNERS},
    "doctl": "do",
    "gcloud": "gcp",
    "kube": "kubernetes",
    "lambda_cloud": "lambda",
    "prime": "primeintellect",
    "seeweb_cloud": "seeweb",
    "vastai": "vast",
}
_A_PROGRAMS_FOLDER = re.compile(r"/\.(?:config/|cache/)?(\w+)(?=/)")


def owner_of(path: str) -> str:
    """The name by which `machine-credentials` allows a file: `runpod` for ~/.runpod/config.toml."""
    known = [name for name in _A_PROGRAMS_FOLDER.findall(path) if name in _OWNER_BY_FOLDER]
    return _OWNER_BY_FOLDER[known[-1]] if known else _OTHER
