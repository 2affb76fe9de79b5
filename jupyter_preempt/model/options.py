"""The options of a job, which are the same in profiles, in the magic and on the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..formats.errors import PreemptError
from . import values
from .suggest import did_you_mean

# A command line in another encoding comes with surrogates, which no record can hold.
_NOT_UNICODE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Option:
    """One option: its name, its help text, and the function that parses its value."""

    name: str
    metavar: str
    parse: Callable[[Any], Any]
    help: str
    repeats: bool = False
    at_capture: bool = False  # It shapes the bundle, so `resume` cannot change it.

    @property
    def field(self) -> str:
        """The name of its field in `Spec`."""
        return self.name.replace("-", "_")


OPTIONS = (
    Option("gpus", "[TYPE:]N", values.gpus, "GPUs."),
    Option("cpus", "N", values.whole_number(1), "CPU cores."),
    Option("mem", "SIZE", values.size, "Memory, such as 16G."),
    Option("disk", "SIZE", values.size, "Scratch disk, such as 100G."),
    Option("nodes", "N", values.whole_number(1), "Nodes, on Slurm, Kubernetes and SkyPilot."),
    Option(
        "ranks", "N", values.whole_number(1), "Processes on each node. For DDP, one for each GPU."
    ),
    Option(
        "time",
        "TIME",
        values.duration,
        "The limit of one attempt, such as 2h. The job goes on in the next.",
    ),
    Option(
        "max-time",
        "TIME",
        values.duration,
        "The limit of all attempts together. The job then stops.",
    ),
    Option(
        "max-idle", "TIME", values.duration, "Stop a resume that does nothing for so long (10m)."
    ),
    Option("partition", "NAME", values.line, "Slurm partition."),
    Option("constraint", "FEATURES", values.line, "Slurm node features."),
    Option("account", "NAME", values.line, "Slurm account."),
    Option("qos", "NAME", values.line, "Slurm quality of service."),
    Option(
        "sbatch",
        "OPTION",
        values.listed,
        "Any other sbatch option, as in --sbatch=--exclusive.",
        repeats=True,
    ),
    Option("image", "IMAGE", values.image, "Run in this container image."),
    Option("requirements", "FILE", values.path, "Build an environment from pip's or conda's file."),
    Option(
        "torch-build",
        "BUILD",
        values.torch_build,
        "The worker's build of torch, such as cu126. By default, one that suits its GPU.",
    ),
    Option(
        "data",
        "SOURCE[:PATH]",
        values.data,
        "A large input, kept outside the bundle.",
        repeats=True,
        at_capture=True,
    ),
    Option("python", "PATH", values.line, "The worker's interpreter. By default, this one."),
    Option("every", "STEPS|TIME", values.every, "Checkpoint interval, such as 250 or 5m."),
    Option("keep", "N", values.whole_number(1), "How many checkpoints to keep (3)."),
    Option(
        "watch",
        "GLOB",
        values.globs,
        "Files or folders that a command saves as checkpoints.",
        repeats=True,
        at_capture=True,
    ),
    Option("max-cost", "DOLLARS", values.dollars, "Stop when the job has cost this much."),
    Option("max-parallel", "N", values.whole_number(1), "How many of a sweep run at once (4)."),
    Option(
        "fallback-after", "TIME", values.duration, "How long to wait before the next profile (15m)."
    ),
    Option("max-restarts", "N", values.whole_number(0), "Stop after this many restarts."),
    Option("trust", "", values.switch, "Let what a rented machine has written run on your own."),
    Option("env", "K=V", values.environment, "Set an environment variable.", repeats=True),
    Option(
        "secret", "NAME", values.words, "Pass on an environment variable as a secret.", repeats=True
    ),
    Option(
        "send", "NAME", values.words, "Send this variable by value.", repeats=True, at_capture=True
    ),
    Option(
        "replay",
        "NAME",
        values.words,
        "Make this variable on the worker.",
        repeats=True,
        at_capture=True,
    ),
    Option(
        "include", "PATH", values.listed, "Add files to the bundle.", repeats=True, at_capture=True
    ),
    Option(
        "max-bundle", "SIZE", values.size, "The largest bundle to accept (2G).", at_capture=True
    ),
)
PROFILE_ONLY = (
    Option("backend", "", values.line, ""),
    Option("host", "", values.host, ""),
    Option("control-socket", "", values.switch_or_path, ""),
    Option("provision", "", values.script, ""),
    Option("release", "", values.script, ""),
    Option("wake", "", values.script, ""),
    Option("power-off", "", values.script, ""),
    Option("cloud", "", values.cloud, ""),
    Option("notice-url", "", values.address, ""),
    Option("storage", "", values.address, ""),
    Option("storage-role", "", values.line, ""),
    Option("infra", "", values.words, ""),
    Option("machine-credentials", "", values.machine_credentials, ""),
    Option("spot", "", values.switch, ""),
    Option("volume", "", values.identifier, ""),
    Option("context", "", values.line, ""),
    Option("namespace", "", values.identifier, ""),
    Option("node-selector", "", values.selector, ""),
    Option("tolerations", "", values.taints, ""),
    Option("priority-class", "", values.identifier, ""),
    Option("shm", "", values.size, ""),
    Option("pull-secrets", "", lambda value: list(map(values.identifier, values.words(value))), ""),
    Option("queue", "", values.identifier, ""),
    Option("max-price", "", values.dollars, ""),
    Option("price", "", values.dollars, ""),
    Option("on-demand-price", "", values.dollars, ""),
    Option("max-mem", "", values.size, ""),
    Option("webhook", "", values.web_address, ""),
    Option("linger", "", values.duration, ""),
    Option("max-unused", "", values.duration, ""),
    Option("watchdog", "", values.switch, ""),
    Option("template", "", values.path, ""),
    Option("scratch", "", values.switch_or_path, ""),
    Option("workdir", "", values.line, ""),
    Option("setup", "", values.shell_lines, ""),
)
BACKEND_OWN = (
    *("partition", "constraint", "account", "qos", "sbatch", "template", "image"),
    *("host", "hosts", "control_socket", "workdir", "provision", "release", "cloud", "notice_url"),
    *("storage", "spot", "volume", "max_price", "max_mem", "context", "namespace"),
    *("node_selector", "tolerations", "priority_class", "shm", "pull_secrets", "queue"),
    *("wake", "power_off", "storage_role", "infra", "machine_credentials"),
)


def _leaves(value: Any) -> list[Any]:
    """The single values in nested lists and dicts, with the dicts' keys."""
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return (
        [leaf for p in parts for leaf in _leaves(p)] if isinstance(parts, list | tuple) else [value]
    )


def parse_options(given: Mapping[str, Any], profile: str | None = None) -> dict[str, Any]:
    """Parse options into values by `Spec` field. `profile` names their source, if it is a file."""
    known = {option.name: option for option in (*OPTIONS, *(PROFILE_ONLY if profile else ()))}
    parsed: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("_", "-")
        what = f"`{key}` in {profile}" if profile else f"--{name}"
        if name not in known:
            raise PreemptError(f"{what} is not an option.{did_you_mean(name, known)}")
        try:
            if any(map(_NOT_UNICODE.search, map(str, _leaves(value)))):
                raise ValueError("write it in UTF-8")
            if name == "host":
                first, *more = values.host_list(value)
                parsed.update(host=None if more else first, hosts=[first, *more] if more else [])
            else:
                parsed[known[name].field] = known[name].parse(value)
        except ValueError as error:
            may_hold_a_credential = ("env", "secret", "data", "storage", "webhook", "torch-build")
            shown = "" if name in may_hold_a_credential else f" `{value}`"
            raise PreemptError(f"Cannot read{shown} for {what}: {error}.") from None
    return parsed


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sets of options.

    Later ones win, but environment variables, secrets and files add up.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key == "env":
                value = {**merged.get(key, {}), **value}
            elif key in ("secret", "include", "data", "sbatch"):
                value = list(dict.fromkeys([*merged.get(key, ()), *value]))
            merged[key] = value
    return merged
