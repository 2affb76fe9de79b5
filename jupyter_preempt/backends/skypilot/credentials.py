"""Keeps the user's cloud credentials from a job's machines, unless the profile allows them. Pure.

Where SkyPilot has no way to keep them back, the cloud is left out or the job is refused.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...formats.key_files import owner_of
from ...model.spec import Spec
from ...sync.bucket_access import OF_THE_MACHINE
from ...transport import RefusedError
from .sdk import Enabled

IF_THEY_MAY = "If the job's code and the machines' owners may have them"
_ON_KUBERNETES = {"kubernetes", "ssh"}  # An SSH pool is a Kubernetes cluster that SkyPilot sets up.
_NO_ACCOUNT = {"remote_identity": "NONE"}
_GIVEN_ON_ITS_MACHINES = {
    "aws": "On aws, SkyPilot's role lets a machine start others and use all your buckets.",
    "azure": "On azure, SkyPilot's identity lets a machine start others in its resource group.",
    "gcp": "On gcp, SkyPilot's service account lets a machine start others and use all your buckets.",
    "vast": "On vast, SkyPilot writes your API key to each machine.",
}
_WAYS_AROUND = {
    "aws": "It can be left off only where aws is the one cloud in `infra`.",
    "azure": '"azure:ID" names an identity of your own instead, which may have no rights.',
    "runpod": "RunPod has a backend of its own, which keeps its key here.",
}


class NotAllowedError(RefusedError):
    """A machine would get credentials that the profile does not allow."""

    def __init__(self, spec: Spec, reasons: dict[str, str]) -> None:
        self.names = sorted({*spec.machine_credentials, *reasons})
        self.cause = "\n".join(
            ["The job's machines would get credentials of yours.", *_explained(reasons)]
        )
        super().__init__(
            f"{self.cause}\n{IF_THEY_MAY}, give the profile "
            f"machine-credentials = {json.dumps(self.names)}."
        )


@dataclass(frozen=True)
class Grant:
    """What a launch's machines are to get."""

    keys: list[str] = field(default_factory=list)  # The owners of the files that may be copied.
    aws_profile: str | None = None  # Empty for no role. With None, SkyPilot's own.
    task_config: dict[str, Any] = field(default_factory=dict)


def _explained(reasons: dict[str, str]) -> list[str]:
    return [f"{why} {_WAYS_AROUND.get(name, '')}".strip() for name, why in reasons.items()]


def _allowed_whole(spec: Spec) -> list[str]:
    return [name for name in spec.machine_credentials if ":" not in name]


def _own_roles(spec: Spec) -> dict[str, str]:
    return dict(name.split(":", 1) for name in spec.machine_credentials if ":" in name)


def _given_by(spec: Spec, clouds: Collection[str]) -> dict[str, str]:
    """The clouds whose machines would get credentials of SkyPilot's choice, and what these are."""
    avoided = {"azure"} & _own_roles(spec).keys()
    # One setting of SkyPilot's either names the role on AWS, or keeps the AWS key from the
    # machines of other clouds.
    if set(clouds) == {"aws"} and (
        "aws" in _own_roles(spec) or "aws" not in spec.machine_credentials
    ):
        avoided.add("aws")
    return {c: why for c, why in _GIVEN_ON_ITS_MACHINES.items() if c in set(clouds) - avoided}


def _copied(enabled: Enabled, clouds: Collection[str]) -> dict[str, str]:
    """The keys that reach every machine, on whichever cloud, and why."""
    found = {}
    for cloud in enabled.set_by_workspace:
        if not (cloud == "kubernetes" and set(clouds) <= _ON_KUBERNETES):
            found[cloud] = (
                f"Your SkyPilot workspace sets `remote_identity` for {cloud}, which a job cannot "
                "overrule."
            )
    keys = {cloud: f"your key for {cloud}" for cloud in enabled.never_withheld}
    for name, key in (keys | {owner_of(path): path for path in enabled.key_files}).items():
        found[name] = f"SkyPilot copies {key} to every machine, for as long as it finds that key."
    return found


def _not_allowed(spec: Spec, reasons: dict[str, str]) -> dict[str, str]:
    return {name: why for name, why in reasons.items() if name not in _allowed_whole(spec)}


def usable(spec: Spec, clouds: Collection[str]) -> tuple[list[str], list[str]]:
    """Those of `clouds` that a job may use together, and a note on each that is left out.

    The clouds that a profile names are never left out, nor is the last one. `check` refuses those.
    """
    alone = [cloud for cloud in clouds if not _not_allowed(spec, _given_by(spec, [cloud]))]
    kept = [cloud for cloud in alone if cloud not in _not_allowed(spec, _given_by(spec, alone))]
    if spec.infra or not kept:
        return list(clouds), []
    return kept, [
        f"{_GIVEN_ON_ITS_MACHINES[cloud]} So {cloud} is left out, unless `machine-credentials` "
        "names it."
        for cloud in clouds
        if cloud not in kept
    ]


def check(spec: Spec, enabled: Enabled, clouds: Collection[str]) -> list[str]:
    """Raises if a machine on `clouds` would get more than is allowed. Returns what it does get."""
    given = _copied(enabled, clouds) | _given_by(spec, clouds)
    if reasons := _not_allowed(spec, given):
        raise NotAllowedError(spec, reasons)
    grant = grant_for(spec, clouds)
    has_no_role = grant.aws_profile == "" or grant.task_config.get("kubernetes") == _NO_ACCOUNT
    if spec.storage_role == OF_THE_MACHINE and has_no_role:
        raise RefusedError(
            f'With storage-role = "{OF_THE_MACHINE}" a machine needs a role, and it gets none. Name '
            'one in the profile, as in machine-credentials = ["aws:PROFILE"] or '
            '["kubernetes:ACCOUNT"], or leave `storage-role` out.'
        )
    return [f"{why} `machine-credentials` allows that." for why in given.values()]


def grant_for(spec: Spec, clouds: Collection[str]) -> Grant:
    """How SkyPilot is told to give the machines on `clouds` no more than it must."""
    roles, whole = _own_roles(spec), _allowed_whole(spec)
    config: dict[str, Any] = {}
    if _ON_KUBERNETES & set(clouds):
        if "kubernetes" in roles:
            config["kubernetes"] = {"remote_identity": roles["kubernetes"]}
        elif "kubernetes" not in whole:
            config["kubernetes"] = _NO_ACCOUNT
    if "azure" in clouds and "azure" in roles:
        config["azure"] = {"remote_identity": roles["azure"]}
    names_the_profile = "aws" in clouds and "aws" not in _given_by(spec, clouds)
    return Grant(whole, roles.get("aws", "") if names_the_profile else None, config)
