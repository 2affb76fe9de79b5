"""Looks at what a profile's cluster has, and writes profiles for it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_dir

from ...backends import backend_named
from ...backends.base import Client
from ...formats.atomic_files import replacing
from ...formats.errors import PreemptError
from ...model.inventory import Inventory
from ...model.options import parse_options
from ...model.profiles import FILE, load_profiles
from ...model.spec import Spec
from ...model.user_files import read_text
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ...transport import RefusedError
from ..targets import placement


def _client() -> Client:
    return client_of(Store(), placement.inherited_environment())


def inventory(profile: str | None, beside: Path | None = None) -> tuple[str, Inventory]:
    """Ask a profile's backend what it offers. Returns the profile's name too."""
    name, spec = chosen(profile, beside)
    return name, backend_named(spec.backend).inspect(spec, _client())


def chosen(profile: str | None, beside: Path | None) -> tuple[str, Spec]:
    """The name and spec of a profile. Without a name, Slurm is preferred to a local default."""
    profiles = load_profiles(beside)
    if not profile and profiles.default == "local" and "slurm" in profiles.options:
        profile = "slurm"
    name, options = profiles.choose(profile)
    return name, Spec(**options)


def _candidates(cluster: Inventory) -> dict[str, dict[str, Any]]:
    """The keys of the profiles worth trying: preemptible ones first, then the default partition."""
    found: dict[str, dict[str, Any]] = {}
    partitions = sorted((p for p in cluster.partitions if p.up), key=lambda p: not p.default)
    for partition in sorted(partitions, key=lambda p: p.hidden):
        if partition.preemption:
            found[partition.name] = {"partition": partition.name}
    for qos in cluster.qos:
        if qos.preemptible:
            found.setdefault(qos.name, {"qos": qos.name})
    for partition in partitions[:1]:
        found.setdefault(partition.name, {"partition": partition.name})
    return found


def working_profiles(host: str | None, control_socket: bool) -> dict[str, dict[str, Any]]:
    """Work out profiles for a Slurm cluster, and return those whose test submit it accepts."""
    base: dict[str, Any] = {"backend": "slurm"}
    if host:
        base["host"] = host
    if control_socket:
        base["control-socket"] = True
    backend = backend_named("slurm")
    client = _client()
    cluster = backend.inspect(Spec(**parse_options(base, "`init`")), client)
    profiles = {}
    refusal = "It has no partition that is up."
    # A site may demand an account, or a QOS that goes with the partition.
    accounts = [{}, *({"account": account} for account in cluster.accounts)]
    by_risk = sorted(cluster.qos, key=lambda qos: not qos.preemptible)
    for name, own in _candidates(cluster).items():
        others = [{}, *({"qos": qos.name} for qos in by_risk)] if "partition" in own else [{}]
        for keys in (
            {**base, **account, **other, **own} for other in others for account in accounts
        ):
            try:
                backend.check(Spec(**parse_options(keys, "`init`")), client)
            except RefusedError as error:
                refusal = str(error)
            else:
                profiles[re.sub(r"[^\w-]", "-", name)] = keys
                break
    if not profiles:
        raise PreemptError(
            f"The cluster accepts no job from you, so nothing was written. {refusal}"
        )
    return profiles


def cloud_profile(storage: str | None, allowed: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Work out a profile for the clouds that SkyPilot has enabled, and try it if it has a bucket.

    Returns its keys, and a note on each cloud that is left out.
    """
    from ...backends.skypilot import credentials, shopping
    from ...backends.skypilot.sdk import SkyPilot

    client = _client()
    keys: dict[str, Any] = {"backend": "skypilot"}
    if allowed:
        keys["machine-credentials"] = list(allowed)
    spec, enabled = Spec(**parse_options(keys, "`init`")), SkyPilot(client).enabled()
    keys["infra"], notes = credentials.usable(spec, shopping.infra_of(spec, enabled))
    try:
        credentials.check(spec, enabled, keys["infra"])
    except credentials.NotAllowedError as error:
        raise PreemptError(
            f"{error.cause}\n{credentials.IF_THEY_MAY}, add --machine-credentials "
            f"{','.join(error.names)}. Nothing was written."
        ) from None
    if not set(keys["infra"]) <= set(shopping.NOT_RENTED):
        keys["spot"] = True
    if storage:
        keys["storage"] = storage
        backend_named("skypilot").check(Spec(**parse_options(keys, "`init`")), client)
    return keys, notes


def add_profiles(
    profiles: dict[str, dict[str, Any]], as_default: bool = True
) -> tuple[Path, list[str]]:
    """Append profiles to the user's config file. Returns its path, and their names in it.

    With `as_default`, the first becomes the default, unless the user has chosen one.
    """
    import tomlkit

    known = load_profiles()
    path = Path(jupyter_config_dir(), FILE).resolve()
    document = tomlkit.parse(read_text(path) if path.exists() else "")
    names = []
    added = ""
    for name, keys in profiles.items():
        parsed = parse_options(keys, "`init`")
        while not parsed.items() <= known.options.get(name, parsed).items():
            name += "-2"
        names.append(name)
        if name not in known.options:
            added += "\n" + tomlkit.dumps({"profiles": {name: keys}})
    if as_default and "default" not in document and known.default == "local":
        document["default"] = names[0]
    text = tomlkit.dumps(document).rstrip("\n") + f"\n{added}"
    try:
        tomlkit.parse(text)
    except ValueError:
        raise PreemptError(
            f"Cannot add to {path} as it is written. Add this yourself:\n{added}"
        ) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, path.stat().st_mode & 0o777 if path.exists() else 0o666) as file:
        file.write(text.encode())
    return path, names
