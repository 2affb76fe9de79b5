"""Writes the SkyPilot task of a launch. Pure, apart from reading the runner's sources."""

from __future__ import annotations

import base64
import json
import posixpath
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ...formats.bucket_mail import Terms, as_text
from ...formats.exits import LEFT_ON_NOTICE
from ...formats.json_files import FORMAT
from ...model.cloud_keys import cloud_keys_among
from ...model.records import JobRecord
from ...runner.remote.programs import module_arguments
from ...sync.runtime_archive import runtime_archive
from .. import unattended
from ..base import Target
from .credentials import task_config
from .shopping import cloud_of

SECRETS = "JUPYTER_PREEMPT_SECRETS"
_GIVEN = "$preempt_given"
_LEFT_OUT = "(left out here)"
_LONGEST_WAIT = 3 * 86400.0


def name_of(tag: str) -> str:
    return f"preempt-{tag}"


def root_of(job: JobRecord) -> str:
    """It is the same on every cloud, as a home is not, so the paths in a job's variables stay good."""
    return posixpath.join(job.spec.workdir or "/var/tmp", f"jupyter-preempt-{job.id}")


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _run(target: Target, terms: Terms, runtime: str) -> str:
    """The runner is in the script itself: for a file, SkyPilot would make a bucket of its own."""
    job, spec = target.job, target.job.spec
    config = unattended.pod_config(target, root_of(job), "", spec.image or "")
    flag, loader, _, module = module_arguments("", "runner.skypilot.boot")
    start = shlex.join([*unattended.after_setup(spec), spec.python or "python3", flag, loader])
    lines = [
        "set -e -o pipefail",
        'preempt_given=$(mktemp -d "$HOME/.jupyter-preempt-XXXXXXXX")',
        f'printf %s "${SECRETS}" | base64 -d > "{_GIVEN}/secrets.json"',
        f"unset {SECRETS}",
        f'printf %s {shlex.quote(as_text(config))} > "{_GIVEN}/order.json"',
        f'printf %s {shlex.quote(as_text(terms))} > "{_GIVEN}/terms.json"',
        f'printf %s {shlex.quote(runtime)} | base64 -d > "{_GIVEN}/runtime.zip"',
        f'exec {start} "{_GIVEN}/runtime.zip" {module} "{_GIVEN}"',
    ]
    return "".join(f"{line}\n" for line in lines)


def _task(name: str, choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    task: dict[str, Any] = {"name": name, "api_server_access": False}
    recovery = {"job_recovery": {"recover_on_exit_codes": [LEFT_ON_NOTICE]}}
    either = [{**choice, **recovery} for choice in choices]
    task["resources"] = either[0] if len(either) == 1 else {"any_of": either}
    return task


def for_the_controller(tag: str, choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A task with nothing to run, for which SkyPilot starts its controller and rents nothing else.

    One setting decides whether the controller and the job's machines get the user's credentials.
    So this goes first with that setting as it is, and the controller keeps what it is sent.
    """
    return _task(f"start-controller-{tag}", choices)


def longest_wait(terms: Terms) -> int | None:
    """The seconds for which a rented controller may look for the launch's first machine."""
    if not terms.controller_price:
        return None
    limits = [_LONGEST_WAIT]
    if terms.leave_at:
        limits.append(terms.leave_at - terms.began)
    if terms.max_cost:
        limits.append(3600 * (terms.max_cost - terms.spent) / terms.controller_price)
    return max(1, int(min(limits)))


def for_the_job(
    target: Target,
    choices: Sequence[Mapping[str, Any]],
    terms: Terms,
    storage: Mapping[str, str] | None,
) -> dict[str, Any]:
    """The task of a launch. Without the variables for its `storage`, it is only one to look at."""
    runtime = secrets = _LEFT_OUT
    if storage is not None:
        runtime = _encoded(runtime_archive(with_bytecode=False))
        withheld = cloud_keys_among(target.secrets) - set(target.job.spec.secret)
        content = {
            "format": FORMAT,
            "secrets": {**target.secrets, **dict.fromkeys(withheld, "")},
            "storage": storage,
        }
        secrets = _encoded(json.dumps(content).encode())
    task = _task(name_of(target.launch.tag), choices)
    clouds = {cloud_of(choice.get("infra", "")) for choice in choices}
    if config := task_config(target.job.spec, clouds):
        task["config"] = config
    if (nodes := target.job.spec.nodes) > 1:
        task["num_nodes"] = nodes
    if wait := longest_wait(terms):
        task["job"] = {"wait_for_scheduling_timeout": wait}
    return {**task, "secrets": {SECRETS: secrets}, "run": _run(target, terms, runtime)}
