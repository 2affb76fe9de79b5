"""Turns profiles and options into specs, and checks that their backends accept them."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from ...backends import backend_named
from ...formats.bundle import BundleManifest
from ...formats.errors import PreemptError
from ...model.options import BACKEND_OWN, OPTIONS, overlay
from ...model.profiles import load_profiles
from ...model.records import changed
from ...model.rules import SHORT_STAYS
from ...model.spec import Spec
from ...model.units import format_duration
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ...transport import RefusedError

# These tie a process to the kernel or the hub session that it was started from.
_NOT_INHERITED = ("JPY_", "JUPYTERHUB_", "JUPYTER_TOKEN", "CLICOLOR", "FORCE_COLOR", "MPLBACKEND")


def inherited_environment() -> dict[str, str]:
    """The environment variables of this process that a job inherits."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
    }


def resolve(profile: str | None, options: Mapping[str, Any]) -> tuple[str, Spec]:
    """Lay options over a profile's, within the limits. Returns the profile's name and the spec."""
    name, defaults = load_profiles().choose(profile)
    return name, within_limits(Spec(**overlay(defaults, options)))


def resolve_all(on: str | None, options: Mapping[str, Any]) -> list[tuple[str, Spec]]:
    """Resolve each profile of `--on FIRST,FALLBACK`, with the options that mean something to it."""
    profiles = load_profiles()
    names = [on] if not on or on in profiles.options else [n.strip() for n in on.split(",")]
    if len(names) > 1 and ("" in names or len(set(names)) < len(names)):
        raise PreemptError(
            f"Cannot read --on {on}. Name each profile once, as in --on first,second."
        )
    found = [resolve(name, options) for name in names]
    for key in options:
        if takers := [name for name, spec in found if takes(spec, key)]:
            found = [
                (n, s if n in takers else without(s, key, profiles.choose(n)[1])) for n, s in found
            ]
    return found


def takes(spec: Spec, key: str) -> bool:
    """Whether an option means anything to this spec's backend."""
    if key == "max_cost":
        return spec.has_a_price
    return key not in BACKEND_OWN or key in backend_named(spec.backend).options


def without(spec: Spec, key: str, defaults: Mapping[str, Any]) -> Spec:
    """Return the spec with one option reset to its profile's value."""
    kept = {name: getattr(spec, name) for name in spec.model_fields_set - {key}}
    return Spec(**kept, **({key: defaults[key]} if key in defaults else {}))


def with_ranks(spec: Spec, manifest: BundleManifest) -> Spec:
    """Return the spec with one rank for each GPU, if the job's code wants that."""
    if not manifest.has_a_rank_for_each_gpu:
        return spec
    return changed(spec, ranks=spec.gpus.count if spec.gpus and spec.gpus.count > 1 else None)


def check_fallbacks(found: Sequence[tuple[str, Spec]], manifest: BundleManifest) -> list[str]:
    """Raise unless a checkpoint from the first profile fits the others. Returns notes."""
    (first, spec), *rest = found
    for name, other in rest:
        shapes = [
            (s.nodes * (s.ranks or 1), 1 if manifest.tracked or not s.gpus else s.gpus.count)
            for s in (spec, other)
        ]
        if shapes[0] != shapes[1] and not manifest.ranks_work_together:
            raise PreemptError(
                f"Profiles `{first}` and `{name}` differ in their nodes, ranks or GPUs, and this "
                "job's checkpoints fit only their own. Give --nodes, --ranks or --gpus for both."
            )
    if not rest:
        return []
    others = ", then ".join(name for name, _ in rest)
    return [
        f"It moves to {others} if it finds no room for {format_duration(spec.fallback_after)}, or is "
        f"evicted {SHORT_STAYS} times in a row within that time of its start. That needs the "
        f"supervisor on {socket.gethostname()}."
    ]


def within_limits(spec: Spec) -> Spec:
    """Apply the configured limits to a spec."""
    return load_profiles().limits.apply(spec)


def check_room(store: Store, more: int = 1) -> None:
    """Raise if `more` new jobs would exceed the limit on active jobs."""
    load_profiles().limits.check_room(len(store.active_ids()), more)


def _hub_culling_notes(spec: Spec) -> list[str]:
    on_a_hub = "JUPYTERHUB_USER" in os.environ
    if not on_a_hub or backend_named(spec.backend).recovers_alone(spec):
        return []
    effect = "is not restarted or synced" if spec.away else "may be ended with it"
    return [
        f"When the hub stops your server, as it may when you are idle, this job {effect}. It goes "
        "on from its last safe checkpoint at your next login."
    ]


def _supervisor_notes(spec: Spec) -> list[str]:
    """Warn of what a remote job gets only while this machine's supervisor runs."""
    needs = []
    if spec.webhook:
        needs.append("calls the webhook")
    if spec.max_mem:
        needs.append("raises --mem")
    if not (needs and spec.away):
        return []
    return [f"It is this machine that {' and '.join(needs)}, so that waits while it sleeps."]


def check(store: Store, profile: str, spec: Spec, environment: dict[str, str]) -> list[str]:
    """Raise if the job could not run there. Returns what the user should know."""
    _refuse_other_backends_options(profile, spec)
    _refuse_contradictions(profile, spec)
    _refuse_broken_setup(profile, spec)
    notes = backend_named(spec.backend).check(spec, client_of(store, environment))
    return notes + _hub_culling_notes(spec) + _supervisor_notes(spec)


def _refuse_other_backends_options(profile: str, spec: Spec) -> None:
    backend = backend_named(spec.backend)
    for name in BACKEND_OWN:
        if getattr(spec, name) and name not in backend.options:
            shown = "A list of hosts" if name == "hosts" else f"`{name.replace('_', '-')}`"
            shown = next((f"--{option.name}" for option in OPTIONS if option.field == name), shown)
            raise PreemptError(
                f"{shown} means nothing to profile `{profile}`, whose backend is "
                f"{spec.backend}. Leave it out, or choose another profile with --on."
            )


def _refuse_broken_setup(profile: str, spec: Spec) -> None:
    """An open quote would swallow the lines of our script that follow."""
    if spec.setup and shutil.which("bash"):
        done = subprocess.run(
            ["bash", "-O", "extglob", "-n"],
            input="\n".join(spec.setup),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            said = done.stderr.splitlines()[0].removeprefix("bash: ")
            raise PreemptError(
                f"Bash cannot read the `setup` of profile `{profile}`: {said}. Mend it."
            )


def _refuse_contradictions(profile: str, spec: Spec) -> None:
    if spec.control_socket and not (spec.host or spec.hosts):
        raise RefusedError(f"Profile `{profile}` has a `control-socket` but no `host`. Add that.")
    if spec.nodes > 1 and not backend_named(spec.backend).has_nodes:
        raise PreemptError(
            f"Profile `{profile}` has one machine for each job. Leave out --nodes, or choose a "
            "Slurm, Kubernetes or SkyPilot profile with --on. For several processes on one machine, "
            "give --ranks."
        )
    if (spec.max_cost or spec.on_demand_price) and not spec.has_a_price:
        raise PreemptError(
            f"{'--max-cost' if spec.max_cost else '`on-demand-price`'} means nothing to profile "
            f"`{profile}`, which has no price. Give it one in dollars an hour, as in price = 1.20."
        )
    if spec.has_market_prices and (spec.price or spec.on_demand_price):
        seller = "RunPod" if spec.backend == "runpod" else "Each cloud"
        raise PreemptError(
            f"{seller} sets the prices of profile `{profile}`. Limit them with `max-price`."
        )
    if spec.max_mem and not spec.mem:
        raise PreemptError(
            f"Profile `{profile}` has `max-mem`, so the job needs a --mem to start from."
        )
