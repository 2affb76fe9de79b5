"""`nodes`, `init` and `doctor`."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter

import click

from ..api.clusters import inventory
from ..api.clusters.doctor import examine
from ..api.status.status_text import tell
from ..formats.errors import PreemptError
from ..model.inventory import GpuPrice, Partition
from ..model.units import format_duration, format_size
from .completion import complete_profile
from .options import Seconds, json_option
from .output import note, say, say_json, table


def _limit(seconds: int | None) -> str:
    return format_duration(seconds) if seconds else "none"


def _free_gpus(partition: Partition) -> str:
    free, total = Counter[str](), Counter[str]()
    for node in partition.nodes:
        for gpus in node.gpus:
            free[gpus.type or "gpu"] += gpus.free
            total[gpus.type or "gpu"] += gpus.total
    return ", ".join(f"{kind} {free[kind]}/{count}" for kind, count in total.items()) or "-"


def _row(partition: Partition) -> tuple[str, ...]:
    nodes = partition.nodes
    flags = {"default": partition.default, "hidden": partition.hidden, "down": not partition.up}
    marks = ", ".join(name for name, holds in flags.items() if holds)
    notice = f"{format_duration(partition.grace)} notice" if partition.grace else "no notice"
    return (
        partition.name + (f" ({marks})" if marks else ""),
        f"{partition.preemption}, {notice}" if partition.preemption else "no",
        _limit(partition.max_time),
        f"{sum(node.up for node in nodes)}/{len(nodes)}",
        f"{sum(node.cpus_free for node in nodes)}/{sum(node.cpus for node in nodes)}",
        _free_gpus(partition),
        format_size(max((node.mem for node in nodes), default=0)),
        ", ".join(sorted({feature for node in nodes for feature in node.features})),
    )


def _price_row(gpu: GpuPrice) -> tuple[str, ...]:
    prices = (f"${price:.2f}" if price else "-" for price in (gpu.spot, gpu.on_demand))
    return gpu.type, gpu.cloud, ", ".join(map(str, gpu.counts)), *prices


@click.command()
@click.argument("profile", required=False, shell_complete=complete_profile)
@json_option
def nodes(profile: str | None, as_json: bool) -> None:
    """Show a cluster's partitions, their limits, and what is free."""
    name, found = inventory.inventory(profile)
    if as_json:
        say_json({"profile": name, **dataclasses.asdict(found)})
        return
    if found.prices:
        say(table(("GPU", "CLOUD", "COUNTS", "SPOT", "ON DEMAND"), map(_price_row, found.prices)))
        note(
            ["A price is for an hour of the machine with the fewest GPUs, in its cheapest region."]
        )
        return
    heading = (
        "PARTITION",
        "PREEMPTIBLE",
        "TIME LIMIT",
        "NODES UP",
        "CPUS FREE",
        "GPUS FREE",
        "MEMORY",
    )
    say(table((*heading, "FEATURES"), map(_row, found.partitions)))
    note(found.notes)
    if found.accounts:
        rows = [
            (q.name, "yes" if q.preemptible else "no", _limit(q.max_time), q.limits)
            for q in found.qos
        ]
        say(f"\n{table(('QOS', 'PREEMPTIBLE', 'TIME LIMIT', 'OTHER LIMITS'), rows)}")
        say(f"\nYour accounts: {', '.join(found.accounts)}")


def _init_cloud(storage: str | None, allowed: tuple[str, ...]) -> None:
    keys, notes = inventory.cloud_profile(storage, allowed)
    path, (name,) = inventory.add_profiles({"spot": keys}, as_default=False)
    say(f"{path} has the profile {name}, for {', '.join(keys['infra'])}.")
    for text in notes:
        say(text)
    if not storage:
        say('Its jobs need a bucket. Add one there, as in storage = "s3://bucket/jobs".')
    say(f"Check it with: preempt doctor {name}")


@click.command()
@click.option(
    "--host", help="The login node, as you would give it to ssh. Leave it out on the cluster."
)
@click.option("--control-socket", is_flag=True, help="Use OpenSSH's open connection to it.")
@click.option("--cloud", is_flag=True, help="Write one for SkyPilot's enabled clouds instead.")
@click.option("--storage", metavar="URL", help="With --cloud, the bucket for its jobs.")
@click.option(
    "--machine-credentials",
    "allowed",
    metavar="CLOUD",
    multiple=True,
    help="With --cloud, a cloud whose credentials its machines may have.",
)
def init(
    host: str | None,
    control_socket: bool,
    cloud: bool,
    storage: str | None,
    allowed: tuple[str, ...],
) -> None:
    """Write a profile for each preemptible partition of a Slurm cluster, and for its default one."""
    if (host or control_socket) if cloud else (storage or allowed):
        raise PreemptError(
            "--host and --control-socket are for Slurm, and --storage and --machine-credentials go "
            "with --cloud. Give those of one kind."
        )
    if cloud:
        return _init_cloud(storage, allowed)
    path, names = inventory.add_profiles(inventory.working_profiles(host, control_socket))
    say(f"{path} has these profiles for the cluster: {', '.join(names)}.")
    say(f"Try one with: preempt submit --on {names[0]} --wait -- hostname")


@click.command()
@click.argument("profile", required=False, shell_complete=complete_profile)
@click.option("--spend", is_flag=True, help="Run the job even if the profile costs money.")
@click.option(
    "--timeout", type=Seconds(), default=300, metavar="S", help="How long the job may take."
)
@json_option
def doctor(profile: str | None, spend: bool, timeout: float, as_json: bool) -> None:
    """Check profiles, one of them with a tiny real job. Exits 1 on a problem."""
    checks = examine(profile, spend, timeout, tell)
    if as_json:
        say_json(list(map(dataclasses.asdict, checks)))
    else:
        for check in checks:
            say(f"{check.profile}: {'has a problem' if check.problems else 'works'}")
            for line in (*check.problems, *(f"Note: {text}" for text in check.notes)):
                say(textwrap.indent(line, "  "))
    if any(check.problems for check in checks):
        raise PreemptError("There is something to mend.")
