"""What is free on a profile's cluster. All of a user's servers and kernels share one answer."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import time
from pathlib import Path
from typing import cast

from ..api.clusters import inventory
from ..formats.errors import PreemptError
from ..formats.json_files import read_json, write_json
from ..model.profiles import load_profiles
from ..store.jobs import Store
from ..store.locks import locked
from .messages import ClusterAnswer, FreeNodes

_FRESH = 30.0


def free_nodes(store: Store, profile: str | None, beside: Path | None) -> FreeNodes:
    """Ask a profile's cluster what is free, unless a recent answer is cached.

    If the cluster does not answer, its last answer is returned with the reason.
    """
    name, spec = inventory.chosen(profile, beside)
    place = spec.model_dump_json(
        include={"backend", "host", "hosts", "gpus", "spot", "infra", "context", "namespace"}
    )
    path = store.root / "nodes" / f"{hashlib.sha256(place.encode()).hexdigest()[:16]}.json"
    store.prepare()
    path.parent.mkdir(exist_ok=True)
    known: ClusterAnswer = {"asked": 0, "answered": None, "partitions": [], "trouble": ""}
    with locked(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):
            known.update(cast(ClusterAnswer, read_json(path)))
        if not 0 <= time.time() - known["asked"] < _FRESH:
            try:
                found = dataclasses.asdict(inventory.inventory(name, beside)[1])
                known["answered"] = time.time()
                known["partitions"] = found["partitions"]
                known["trouble"] = " ".join(found["notes"])
            except PreemptError as error:
                known["trouble"] = str(error)
            known["asked"] = time.time()
            write_json(path, dict(known))
    return {**known, "profile": name, "profiles": list(load_profiles(beside).options)}
