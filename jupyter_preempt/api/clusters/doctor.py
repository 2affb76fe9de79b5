"""Checks that profiles work, and looks for machines that cost money and serve no job."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...backends import backend_named
from ...environments.provision import Tell
from ...formats.errors import PreemptError
from ...model import machines as states
from ...model.machines import Machines
from ...model.profiles import load_profiles
from ...model.records import changed
from ...model.spec import Gpus
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ..targets import placement
from .smoke_test import try_a_job


@dataclass
class Check:
    profile: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine(profile: str | None, spend: bool, timeout: float, tell: Tell) -> list[Check]:
    """The named profile, or else the default one, is also given a real job."""
    store, environment = Store(), placement.inherited_environment()
    held = [
        (job, m)
        for job in store.all()
        for m in Machines(store.folder(job.id).path).all
        if m.state != states.RELEASED
    ]
    findings = []
    for name in [profile] if profile else load_profiles().options:
        name, spec = placement.resolve(name, {})
        finding = Check(name)
        findings.append(finding)
        finding.notes += [
            f"Job {job.name}: {m.note}" for job, m in held if m.note and job.profile == name
        ]
        try:
            owned = {machine.name for _, machine in held}
            finding.problems += backend_named(spec.backend).strays(
                spec, client_of(store, environment), owned
            )
            if spec.backend == "runpod" and not spec.gpus:  # A job may give them.
                spec = changed(spec, gpus=Gpus(count=1))
            finding.notes += placement.check(store, name, spec, environment)
            if name != (profile or load_profiles().default):
                finding.notes.append(f"No job was run on it. `preempt doctor {name}` runs one.")
            elif spec.costs_money and not (spend and profile):
                finding.notes.append(
                    f"No job was run on it, as that costs money. `preempt doctor {name} --spend` does."
                )
            elif not finding.problems:
                finding.notes.append(try_a_job(name, spec, timeout, tell))
        except PreemptError as error:
            finding.problems.append(str(error))
    return findings
