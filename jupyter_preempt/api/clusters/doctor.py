"""Checks that profiles work, and looks for machines that cost money and serve no job."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...backends import backend_named
from ...environments.provision import Tell
from ...formats.errors import PreemptError
from ...model import machines as states
from ...model.machines import Machine, Machines
from ...model.profiles import load_profiles
from ...model.records import JobRecord, changed
from ...model.spec import Gpus, Spec
from ...store.jobs import Store
from ...supervisor.targets import client_of
from ..targets import placement
from .smoke_test import try_a_job


@dataclass
class Check:
    """What `preempt doctor` has found about one profile."""

    profile: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine(profile: str | None, spend: bool, timeout: float, tell: Tell) -> list[Check]:
    """Check the named profile, or all. The named or default one is also given a real job."""
    store = Store()
    environment = placement.inherited_environment()
    held = _machines_held(store)
    owned = {machine.name for _, machine in held}
    checks = []
    for name in [profile] if profile else load_profiles().options:
        name, spec = placement.resolve(name, {})
        check = Check(name)
        checks.append(check)
        check.notes += [
            f"Job {job.name}: {m.note}" for job, m in held if m.note and job.profile == name
        ]
        try:
            backend = backend_named(spec.backend)
            check.problems += backend.strays(spec, client_of(store, environment), owned)
            if spec.backend == "runpod" and not spec.gpus:  # A job may give them.
                spec = changed(spec, gpus=Gpus(count=1))
            check.notes += placement.check(store, name, spec, environment)
            if excuse := _why_no_job(name, spec, profile, spend):
                check.notes.append(excuse)
            elif not check.problems:
                check.notes.append(try_a_job(name, spec, timeout, tell))
        except PreemptError as error:
            check.problems.append(str(error))
    return checks


def _machines_held(store: Store) -> list[tuple[JobRecord, Machine]]:
    return [
        (job, machine)
        for job in store.all()
        for machine in Machines(store.folder(job.id).path).all
        if machine.state != states.RELEASED
    ]


def _why_no_job(name: str, spec: Spec, named: str | None, spend: bool) -> str | None:
    if name != (named or load_profiles().default):
        return f"No job was run on it. `preempt doctor {name}` runs one."
    if spec.costs_money and not (spend and named):
        return f"No job was run on it, as that costs money. `preempt doctor {name} --spend` does."
    return None
