"""Ends a job on its machines from a command, with no driver and no disk that can be written."""

from __future__ import annotations

import contextlib
import json

from ...formats import agent_requests as requests
from ...formats.bundle import checkpoints_in
from ...formats.errors import PreemptError
from ...model import machines as states
from ...model.machines import Machine
from ...sync.checkpoint_download import is_safe
from ...sync.transfer_client import TransferClient
from ...transport import NoAnswerError
from .follower import AgentClient
from .provider import Provider


def agent_on(provider: Provider, machine: Machine) -> AgentClient:
    """A client for the agent on a machine that has been set up."""
    assert machine.worker and machine.worker.site
    link = TransferClient(provider.reach(machine), machine.worker.site)
    return AgentClient(link, provider.job.id)


def halt(provider: Provider, machine: Machine) -> list[str]:
    """End the job on a machine, and give that back unless it has the only copy of a checkpoint."""
    try:
        has_the_only_copy = bool(machine.worker) and not _stop_safely(provider, machine)
    except PreemptError as error:
        cost = _keep(provider, machine)
        raise NoAnswerError(f"{machine.name} was not reached. {error} {cost}".strip()) from None
    if not provider.rents:
        return []
    if has_the_only_copy:
        return [
            f"{machine.name} has the only copy of the job's newest work, so it is kept until that "
            f"is here. {_keep(provider, machine)} `preempt rm --force {provider.job.id}` gives it "
            "back."
        ]
    try:
        provider.release(machine)
    except PreemptError as error:
        return [_not_released(machine, error)]
    return []


def _stop_safely(provider: Provider, machine: Machine) -> bool:
    """Stop the job, and return whether its newest checkpoint is here or in its bucket."""
    state = agent_on(provider, machine).stop_and_wait(provider.folder)
    stored = None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(state["stored"] or "")["name"]
    is_elsewhere = is_safe(checkpoints_in(provider.folder), state["newest"])
    return not state["alive"] and (is_elsewhere or stored == state["newest"])


def _keep(provider: Provider, machine: Machine) -> str:
    with contextlib.suppress(PreemptError):
        return provider.keep(machine) if provider.rents else ""
    return "It may still cost money."


def release_all(provider: Provider) -> None:
    """Give back each machine that is still held. Raises, at the end, for those that may remain."""
    failures = []
    for machine in provider.machines.all:
        if machine.state != states.RELEASED:
            try:
                provider.release(machine)
            except PreemptError as error:
                failures.append(_not_released(machine, error))
                if machine.worker and machine.state == states.READY:
                    with contextlib.suppress(PreemptError, OSError):
                        agent_on(provider, machine).ask(requests.Stop(force=True))
                continue
            with contextlib.suppress(OSError):
                provider.machines.save(machine, state=states.RELEASED)
    if failures:
        raise NoAnswerError(" ".join(failures))


def _not_released(machine: Machine, error: PreemptError) -> str:
    return f"{machine.name} could not be given back, and may still cost money: {error}"
