"""Whose key a file is that SkyPilot copies to a machine."""

from __future__ import annotations

from pathlib import PurePosixPath

_SHARED_FOLDERS = ("~", "/", ".config", ".cache")
# The clouds whose folder has another name than they have in SkyPilot.
_CLOUD_BY_FOLDER = {
    "doctl": "do",
    "gcloud": "gcp",
    "kube": "kubernetes",
    "lambda_cloud": "lambda",
    "prime": "primeintellect",
    "seeweb_cloud": "seeweb",
    "vastai": "vast",
}


def owner_of(path: str) -> str:
    """The name by which `machine-credentials` allows a file: `runpod` for ~/.runpod/config.toml."""
    own = [part for part in PurePosixPath(path).parts if part not in _SHARED_FOLDERS]
    folder = own[0].lstrip(".").lower() if own else path
    return _CLOUD_BY_FOLDER.get(folder, folder)
