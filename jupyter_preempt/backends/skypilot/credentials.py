"""Keeps the user's cloud credentials from a job's machines, unless the profile allows them. Pure.

Where SkyPilot has no way to keep them back, the cloud is left out or the job is refused.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass

from ...formats.key_files import owner_of
from ...model.spec import Spec
from ...sync.bucket_access import OF_THE_MACHINE
from ...transport import RefusedError
from .sdk import NO_ACCOUNT, Enabled, Roles

IF_THEY_MAY = "If the job's code and the machines' owners may have them"
_ON_KUBERNETES = {"kubernetes", "ssh"}  # An SSH pool is a Kubernetes cluster that SkyPilot sets up.


@dataclass(frozen=True)
class Given:
    """A credential that SkyPilot gives to a job's machines."""

    name: str  # What allows it in `machine-credentials`.
    what: str
    way_around: str = ""


_ON_ITS_MACHINES = (
    Given(
        "aws",
        "On aws, SkyPilot's role lets a machine start others and use all your buckets.",
        'With infra = ["aws"] and no other cloud, a machine needs no role.',
    ),
    Given(
        "azure",
        "On azure, SkyPilot's identity lets a machine start others in its resource group.",
        '"azure:ID" names an identity of your own instead, which may have no rights.',
    ),
    Given(
        "gcp",
        "On gcp, SkyPilot's service account lets a machine start others and use all your buckets.",
    ),
    Given("vast", "On vast, SkyPilot writes your API key to each machine."),
)


class NotAllowedError(RefusedError):
    """A machine would get credentials that the profile does not allow."""

    def __init__(self, spec: Spec, refused: list[Given]) -> None:
        needed = {given.name for given in refused}
        kept = [name for name in spec.machine_credentials if name.split(":")[0] not in needed]
        self.names = sorted([*kept, *needed])
        reasons = [f"{given.what} {given.way_around}".strip() for given in refused]
        self.cause = "\n".join(["The job's machines would get credentials of yours.", *reasons])
        super().__init__(
            f"{self.cause}\n{IF_THEY_MAY}, give the SkyPilot profile "
            f"machine-credentials = {json.dumps(self.names)}."
        )


def allowed_whole(spec: Spec) -> list[str]:
    """The clouds of which a machine may have whatever SkyPilot gives it."""
    return [name for name in spec.machine_credentials if ":" not in name]


def _own_roles(spec: Spec) -> dict[str, str]:
    return dict(name.split(":", 1) for name in spec.machine_credentials if ":" in name)


def roles_for(spec: Spec, clouds: Collection[str]) -> Roles:
    """The roles that SkyPilot is told to give the machines on `clouds`."""
    own, whole = _own_roles(spec), allowed_whole(spec)
    # One setting of SkyPilot's either names the role on AWS, or keeps the AWS key from the
    # machines of other clouds.
    is_aws_named = set(clouds) == {"aws"} and "aws" not in whole
    return Roles(
        aws=own.get("aws", "") if is_aws_named else None,
        azure=own.get("azure"),
        kubernetes=None if "kubernetes" in whole else own.get("kubernetes", NO_ACCOUNT),
    )


def task_config(spec: Spec, clouds: Collection[str]) -> dict[str, dict[str, str]]:
    """Those of the roles that a task can name by itself."""
    roles, config = roles_for(spec, clouds), {}
    if roles.kubernetes and _ON_KUBERNETES & set(clouds):
        config["kubernetes"] = {"remote_identity": roles.kubernetes}
    if roles.azure and "azure" in clouds:
        config["azure"] = {"remote_identity": roles.azure}
    return config


def _given_on(spec: Spec, clouds: Collection[str]) -> list[Given]:
    """What the machines of each cloud get there, where that is SkyPilot's choice."""
    roles = roles_for(spec, clouds)
    chosen = {"aws": roles.aws, "azure": roles.azure}
    return [g for g in _ON_ITS_MACHINES if g.name in clouds and chosen.get(g.name) is None]


def _given_everywhere(enabled: Enabled, clouds: Collection[str]) -> list[Given]:
    """The keys that reach every machine, on whichever cloud."""
    files = {cloud: f"your key for {cloud}" for cloud in enabled.never_withheld}
    for name in map(owner_of, enabled.key_files):
        files[name] = " and ".join(path for path in enabled.key_files if owner_of(path) == name)
    found = [
        Given(
            name,
            f"SkyPilot copies {key} to every machine, with the SSH key that opens its other machines.",
            "If no job of yours needs that key, move it away and run `sky check`.",
        )
        for name, key in files.items()
    ]
    for cloud in enabled.set_by_workspace:
        if not (cloud == "kubernetes" and set(clouds) <= _ON_KUBERNETES):
            what = (
                f"Your SkyPilot workspace sets `remote_identity` for {cloud}, so every machine may "
                f"get your own key for {cloud}."
            )
            found.append(Given(cloud, what, "Remove that setting, or use another workspace."))
    return found


def _refused(spec: Spec, given: list[Given]) -> list[Given]:
    return [one for one in given if one.name not in allowed_whole(spec)]


def usable(spec: Spec, clouds: Collection[str]) -> tuple[list[str], list[str]]:
    """Those of `clouds` that a job may use together, and a note on each that is left out.

    The clouds that a profile names are never left out, nor is the last one. `check` refuses those.
    """
    if spec.infra:
        return list(clouds), []
    if "aws" in clouds and "aws" in _own_roles(spec):
        note = "A role of your own on aws goes with no other cloud, so the others are left out."
        return ["aws"], [note] if len(clouds) > 1 else []
    # AWS needs no role once it is alone, so the others are sorted out first.
    kept = [cloud for cloud in clouds if not _refused(spec, _given_on(spec, [cloud]))]
    if _refused(spec, _given_on(spec, kept)):
        kept.remove("aws")
    notes = [
        f"{given.what} So {given.name} is left out. To allow that, name it in both `infra` and "
        f"`machine-credentials`. {given.way_around}".strip()
        for given in _ON_ITS_MACHINES
        if given.name in clouds and given.name not in kept
    ]
    return (kept, notes) if kept else (list(clouds), [])


def check(spec: Spec, enabled: Enabled, clouds: Collection[str]) -> list[str]:
    """Raises if a machine on `clouds` would get more than is allowed. Returns what it does get."""
    given = [*_given_everywhere(enabled, clouds), *_given_on(spec, clouds)]
    if refused := _refused(spec, given):
        raise NotAllowedError(spec, refused)
    _refuse_if_a_role_is_needed(spec, clouds)
    notes = [one.what for one in given]
    used = {"kubernetes" if cloud in _ON_KUBERNETES else cloud for cloud in clouds}
    notes += [
        f"On {c}, a machine acts as {name}." for c, name in _own_roles(spec).items() if c in used
    ]
    if "kubernetes" in used and "kubernetes" in allowed_whole(spec):
        notes.append("On kubernetes, SkyPilot's service account lets a pod start others.")
    return [f"{note} `machine-credentials` allows that." for note in notes]


def _refuse_if_a_role_is_needed(spec: Spec, clouds: Collection[str]) -> None:
    roles = roles_for(spec, clouds)
    if spec.storage_role == OF_THE_MACHINE:
        need = f'storage-role = "{OF_THE_MACHINE}"'
    elif roles.aws == "" and ".dkr.ecr." in (spec.image or ""):
        need = "An image in a private ECR"
    else:
        return
    lacks_an_account = roles.kubernetes == NO_ACCOUNT and _ON_KUBERNETES & set(clouds)
    if roles.aws == "" or lacks_an_account:
        entry = "aws:INSTANCE-PROFILE" if roles.aws == "" else "kubernetes:SERVICE-ACCOUNT"
        raise RefusedError(
            f"{need} takes a machine with a role, and this job's get none. Name one in the profile, "
            f'as in machine-credentials = ["{entry}"].'
        )
