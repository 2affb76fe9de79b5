"""The profile's pod template, and how it is merged into ours."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from ...model.user_files import read_text
from ...transport import RefusedError
from ...transport.kubernetes.commands import CONTAINER
from .objects import Json

_KEYS = {"volumeMounts": "mountPath"}  # What tells a list's entries apart, if not their name.
_ADDED_TO = ("tolerations",)


def read(path: str | None) -> Json:
    if not path:
        return {}
    try:
        content = yaml.safe_load(read_text(Path(path)))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not YAML"
        raise RefusedError(f"Cannot read {path}{where}: {problem}. Mend it.") from None
    shape = RefusedError(
        f"{path} must be a pod's manifest, with `metadata`, `spec` or both at its top. A batch "
        "script is a template only for Slurm."
    )
    if not isinstance(content, dict) or content.get("kind", "Pod") != "Pod":
        raise shape
    if content.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        raise shape
    template = {key: content.get(key) or {} for key in ("metadata", "spec")}
    if not all(isinstance(part, dict) for part in template.values()):
        raise shape
    template["metadata"].pop("name", None)
    _check(template["spec"], path)
    return dict(json.loads(json.dumps(template, default=str)))


def _check(spec: Json, path: str) -> None:
    containers = spec.setdefault("containers", [])
    if not isinstance(containers, list) or not all(isinstance(c, dict) for c in containers):
        raise RefusedError(f"In {path}, `containers` must be a list, as in `- name: {CONTAINER}`.")
    if len(containers) > 1:
        raise RefusedError(
            f"{path} has several containers, and the others would keep the job from ending. List "
            "them under `initContainers`, with `restartPolicy: Always`."
        )
    own = {"restartPolicy", "shareProcessNamespace", "hostPID"} & spec.keys()
    for container in containers:
        container["name"] = CONTAINER
        own |= {"command", "args"} & container.keys()
    if own:
        raise RefusedError(f"{path} sets `{min(own)}`, on which recovery depends. Leave it out.")


def as_yaml(manifests: list[Json]) -> str:
    plain = json.loads(json.dumps(manifests))  # Or shared parts would be written as anchors.
    return yaml.safe_dump_all(plain, sort_keys=False, allow_unicode=True)


def merged(ours: Any, theirs: Any, field: str = "") -> Any:
    """Merge a template into our manifest: entries with the same name merge, and null removes."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = {**ours, **{k: merged(ours.get(k), v, k) for k, v in theirs.items()}}
        return {key: value for key, value in both.items() if value is not None}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if field in _ADDED_TO:
        return [*ours, *theirs]
    key = _KEYS.get(field, "name")
    if not all(
        isinstance(entry, dict) and isinstance(entry.get(key), str) for entry in ours + theirs
    ):
        return theirs
    entries = {entry[key]: entry for entry in ours}
    for entry in theirs:
        # A volume or a variable has one source, so two of them do not mix.
        known = entries.get(entry[key]) if field == "containers" else None
        entries[entry[key]] = merged(known, entry)
    return list(entries.values())
