"""Calling Slurm's commands, and reading what they print."""

from __future__ import annotations

import re
from collections.abc import Mapping

# `module load slurm` and sites' defaults set the exceptions. A job sets the rest.
_OF_A_JOB = re.compile(
    r"SLURM_(?!(CONF|CONF_SERVER|CLUSTERS|JWT|MPI_TYPE|ROOT|HOME)$).*|(SRUN|PMIX?|SLURMD)_.*"
    r"|SBATCH_(?!(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT|TIMELIMIT|WCKEY)$).*"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|TMPDIR|XDG_RUNTIME_DIR"
)
_STEERS_OUTPUT = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_")
NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Connection re|temporarily|Zero Bytes|Communication connection"
    r"|backup controller|standby mode",
    re.IGNORECASE,
)
# Refusals that pass. The texts are those of Slurm's `slurm_errno.c`, and the names of its limits.
NOT_NOW = re.compile(
    r"Rate limit exceeded|try again|submissions disabled|inactive or drain|authentication error"
    r"|(Max|Grp)Submit\w*Limit",
    re.IGNORECASE,
)


def clean_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without the variables of an enclosing Slurm job.

    A Jupyter server that is itself a Slurm job would hand its own allocation down.
    """
    inside_job = "SLURM_JOB_ID" in environment
    return {
        name: value
        for name, value in environment.items()
        if not (name.startswith(_STEERS_OUTPUT) or (inside_job and _OF_A_JOB.fullmatch(name)))
    }


def number(text: str) -> int | None:
    """A number that Slurm has printed. None for N/A and the like."""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def seconds(text: str) -> int | None:
    """The seconds in `[DAYS-][HOURS:]MINUTES:SECONDS`. None for UNLIMITED and the like."""
    found = re.fullmatch(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d\d?)", text.strip())
    if not found:
        return None
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1)))


def job_id(said: str) -> str | None:
    """The id in the output of `sbatch --parsable`, around which a site's wrapper may print more."""
    found = re.findall(r"^(?:Submitted batch job )?([0-9]{1,18})(?:;\S+)?\s*$", said, re.MULTILINE)
    return found[-1] if found else None
