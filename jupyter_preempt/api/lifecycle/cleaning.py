"""Frees the environments and the data that no job needs any more."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...environments.provision import Tell, site_of
from ...formats.errors import PreemptError
from ...model import records
from ...model.records import JobRecord, Site
from ...runner.remote.programs import program_source
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ..targets import placement

_PROGRAM = ("formats.disk_usage", "runner.remote.clean_caches")


class Unused(NamedTuple):
    """An environment or an input. One that was used lately stays, as a submit may be under way."""

    path: str
    bytes: int
    is_recent: bool


def _refuse(text: str) -> None:
    raise PreemptError(f"{text}\nWhat that job uses is not known, so nothing is freed.")


def _sites_of(jobs: list[JobRecord]) -> Iterator[Site]:
    for place in (place for job in jobs for place in (job.place, *job.fallbacks)):
        if (site := place.worker.site) and not (place.spec.on_pods or site.claim):
            yield site


def clean(
    store: Store, profile: str | None, age: float, is_a_dry_run: bool, tell: Tell
) -> Iterator[Unused]:
    """Clean a profile's folder, or else the store and every cluster that has a job's files."""
    jobs = store.all(_refuse)
    client = client_of(store, placement.inherited_environment())
    sites = [Site(root=str(store.root)), *_sites_of(jobs)]
    if profile:
        spec = placement.resolve(profile, {})[1]
        if spec.on_pods or spec.backend not in ("local", "slurm"):
            raise PreemptError(
                f"`clean` is for local and Slurm profiles, and `{profile}` is {spec.backend}."
            )
        sites = [site_of(spec, client.reach(spec))] if spec.host or spec.workdir else sites[:1]
    # A job that has failed, stopped or been cancelled can be resumed.
    named = "".join(job.model_dump_json() for job in jobs if job.state != records.SUCCEEDED)
    for site in {(site.host, site.root): site for site in sites}.values():
        request = {"root": site.root, "named": named, "age": age, "is_a_dry_run": is_a_dry_run}
        python = "python3" if site.host else sys.executable
        try:
            transport = client.link(site).transport
            command = shlex.join([python, "-I", "-c", program_source(*_PROGRAM)])
            with transport.stream(
                f"exec {command}", [json.dumps(request).encode()], silence=None
            ) as reply:
                lines = reply.readall().splitlines()
        except PreemptError as error:
            tell(f"{site.root} on {site.host} is passed over. {error}")
            continue
        for found in (Unused(**json.loads(line)) for line in lines if line.startswith(b"{")):
            yield found._replace(path=f"{site.host}:{found.path}") if site.host else found
        if reply.status:
            raise PreemptError(f"Cannot clean {site.root}: {reply.err.strip()}")
