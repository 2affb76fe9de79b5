"""The `sbatch` options and the batch script for a job."""

from __future__ import annotations

import math
import re
import shlex

from ...model.spec import Spec
from ..base import Target

# A Jupyter server that is itself a Slurm job would hand its own allocation down through these.
_INHERITED = re.compile(r"SLURM_(?!CONF$|CONF_SERVER$|CLUSTERS$|JWT$).*|SRUN_.*|PMIX?_.*|SLURMD_.*")


def clean_environment(environment: dict[str, str]) -> dict[str, str]:
    inside_job = "SLURM_JOB_ID" in environment
    return {
        name: value
        for name, value in environment.items()
        if not (
            name.startswith(("SQUEUE_", "SCANCEL_")) or name in ("SBATCH_WAIT", "SBATCH_ARRAY_INX")
        )
        and not (inside_job and _INHERITED.fullmatch(name))
    }


def resources(spec: Spec) -> list[str]:
    gpus = spec.gpus and ":".join(
        str(part) for part in ("gpu", spec.gpus.type, spec.gpus.count) if part
    )
    options = {
        "nodes": spec.nodes,
        "ntasks": 1,
        "cpus-per-task": spec.cpus,
        "gres": gpus,
        "mem": spec.mem and f"{math.ceil(spec.mem / 2**20)}M",
        "tmp": spec.disk and f"{math.ceil(spec.disk / 2**20)}M",
        "time": spec.time and math.ceil(spec.time / 60),
        "partition": spec.partition,
        "constraint": spec.constraint,
        "account": spec.account,
        "qos": spec.qos,
    }
    return [f"--{name}={value}" for name, value in options.items() if value]


def arguments(target: Target) -> list[str]:
    """On the command line, where nothing needs quoting and `SBATCH_*` variables do not win."""
    return [
        *resources(target.job.spec),
        f"--job-name={target.job.name}",
        f"--comment={comment(target)}",
        f"--chdir={target.folder}",
        f"--output={_literal(str(target.output))}",
        "--open-mode=append",
        "--export=ALL",
        "--requeue",
    ]


def _literal(path: str) -> str:
    """Slurm expands `%j` in an output path, unless the path has a backslash, which it drops."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")


def comment(target: Target) -> str:
    return f"preempt:{target.launch.tag}"


def batch_script(target: Target) -> str:
    spec = target.job.spec
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    cpus = [f"--cpus-per-task={spec.cpus}"] if spec.cpus else []
    return "\n".join(
        [
            # `module` is a function that only a login shell has.
            "#!/bin/bash -l" if spec.setup else "#!/bin/bash",
            "set -e",
            *spec.setup,
            "# A preemption's notice reaches job steps only, not this shell.",
            f"exec {shlex.join(['srun', '--ntasks=1', *cpus, *target.command])}",
            "",
        ]
    )
