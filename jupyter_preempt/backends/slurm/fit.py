"""Says what would fit when Slurm refuses a request, and warns of one that may never start.

What `sbatch --test-only` accepts is not refused here: a site's filter may give the job another
partition or QOS, and a QOS may override the partition's limits.
"""

from __future__ import annotations

import re

from ...model.inventory import Inventory, Node, Partition
from ...model.spec import Spec
from ...model.suggest import did_you_mean
from ...model.units import format_duration, format_size
from ...runner.slurm.commands import seconds
from ...transport import NoAnswerError, RefusedError, Transport
from ...transport.base import NotNowError
from . import inventory, script
from .accounting import Accounting
from .calls import call


def check(spec: Spec, transport: Transport) -> list[str]:
    """Raise if Slurm refuses the job. Returns what the user should know."""
    trial = script.for_trial(spec)
    try:
        try:
            said = call(
                transport, ["sbatch", "--test-only"], script.unset_overrides(spec), trial
            ).err
        except RefusedError as error:
            return _explain(spec, str(error), inventory.read(transport))
        chosen = (
            spec.partition.split(",") if spec.partition else re.findall(r"in partition (\S+)", said)
        )
        partitions = inventory.partition_settings(transport)
        notes = []
        if len(chosen) == 1 and (spec.time or spec.gpus or spec.cpus or spec.mem):
            settings = next((p for p in partitions if p["PartitionName"] == chosen[0]), {})
            notes = Accounting.read(transport).notes_on_limits(spec, settings.get("QoS"))
        return notes + _check_time(spec, chosen, partitions)
    except NotNowError as error:
        return [f"{error} The supervisor submits the job once that has passed."]
    except NoAnswerError as error:
        return [f"{error} The job is submitted once it does, by the supervisor."]


def _check_time(spec: Spec, chosen: list[str], partitions: list[dict[str, str]]) -> list[str]:
    """Unless the site enforces limits at submit, Slurm accepts such a job and never starts it."""
    limits = {p["PartitionName"]: seconds(p.get("MaxTime", "")) for p in partitions}
    own = [p for p in partitions if p["PartitionName"] in chosen]
    if not own:
        return []
    name = own[0]["PartitionName"]
    if spec.time:
        enough = [other for other, limit in limits.items() if not limit or limit >= spec.time]
        if set(enough).isdisjoint(chosen):
            others = f", or use the partition {' or '.join(enough)}" if enough else ""
            return [
                f"--time {format_duration(spec.time)} is above the limit of partition {name}, "
                f"{format_duration(limits[name] or 0)}. Unless the site allows that, the job is "
                "stopped. Leave it out, and the job goes on in a new attempt whenever that is "
                f"reached{others}. --max-time limits the total."
            ]
    elif (default := seconds(own[0].get("DefaultTime", ""))) and default != limits[name]:
        return [
            f"Each attempt gets partition {name}'s default of {format_duration(default)}. "
            "--time sets that."
        ]
    return []


def _has_features(node: Node, constraint: str | None) -> bool:
    """Only `a|b` and `a&b` are worked out. Any other form counts as met."""
    if not constraint or re.search(r"[^\w.+|&,-]", constraint):
        return True
    return any(set(re.split("[&,]", way)) <= set(node.features) for way in constraint.split("|"))


def _fits(spec: Spec, node: Node) -> bool:
    gpus = spec.gpus
    return (
        node.cpus >= (spec.cpus or 0)
        and node.mem >= (spec.mem or 0)
        and node.disk >= (spec.disk or 0)
        and (
            not gpus or sum(g.total for g in node.gpus if gpus.type in (None, g.type)) >= gpus.count
        )
        and _has_features(node, spec.constraint)
    )


def gpu_types(spec: Spec, cluster: Inventory) -> list[str]:
    """The kinds of GPU that the job may get.

    Of the nodes that fit the job. Sites whose GRES has no type name the card in the features.
    """
    asked = spec.gpus.type if spec.gpus else None
    named = spec.partition.split(",") if spec.partition else []
    partitions = [p for p in cluster.partitions if p.name in named or (p.default and not named)]
    nodes = [node for partition in partitions for node in partition.nodes if _fits(spec, node)]
    return sorted(
        {
            gpus.type or " ".join(node.features)
            for node in nodes
            for gpus in node.gpus
            if asked in (None, gpus.type)
        }
    )


def _shapes(spec: Spec, partition: Partition) -> list[str]:
    """Each kind of node, as the options that would take all of it."""
    shapes = []
    for node in sorted(partition.nodes, key=lambda n: (-sum(g.total for g in n.gpus), -n.mem)):
        words = [f"--gpus {g.type + ':' if g.type else ''}{g.total}" for g in node.gpus]
        words += [f"--cpus {node.cpus}", f"--mem {node.mem >> 20}M"]
        if spec.disk:
            words.append(f"with {format_size(node.disk)} of --disk")
        if node.features:
            words.append(f"(features: {', '.join(node.features)})")
        shapes.append(f"  {' '.join(words)}")
    return list(dict.fromkeys(shapes))[:8]


def _explain(spec: Spec, refusal: str, cluster: Inventory) -> list[str]:
    partitions = {partition.name: partition for partition in cluster.partitions}
    names = _chosen_partitions(spec, partitions)
    fitting = [node for name in names for node in partitions[name].nodes if _fits(spec, node)]
    # A trial fails for nodes that are only drained, where the real job would wait for them.
    if fitting and not any(node.up for node in fitting) and "not available" in refusal:
        return ["The nodes that fit this job are down or drained. It waits for them."]
    lines = [refusal]
    if not fitting:
        lines += _what_would_fit(spec, names, partitions)
    if re.search("account|qos|policy", refusal, re.IGNORECASE) and cluster.accounts:
        lines += _accounts_and_qos(cluster)
    lines.append("`preempt nodes` shows what there is. Nothing was queued.")
    raise RefusedError("\n".join(lines))


def _chosen_partitions(spec: Spec, partitions: dict[str, Partition]) -> list[str]:
    if not spec.partition:
        return [name for name, partition in partitions.items() if partition.default]
    names = spec.partition.split(",")
    for name in names:
        if name not in partitions:
            raise RefusedError(
                f"There is no partition `{name}`.{did_you_mean(name, partitions)} The partitions "
                f"are: {', '.join(partitions)}."
            )
    return names


def _what_would_fit(spec: Spec, chosen: list[str], partitions: dict[str, Partition]) -> list[str]:
    lines = []
    for name in chosen:
        lines.append(f"No node of partition {name} has all that. Its nodes allow at most:")
        lines += _shapes(spec, partitions[name])
    others = [n for n, p in partitions.items() if any(_fits(spec, node) for node in p.nodes)]
    if others:
        lines.append(f"It would fit in the partition {' or '.join(others)}.")
    return lines


def _accounts_and_qos(cluster: Inventory) -> list[str]:
    lines = [f"Your accounts: {', '.join(cluster.accounts)}. Your QOS:"]
    for qos in cluster.qos:
        limits = [f"--time {format_duration(qos.max_time)}" if qos.max_time else "", qos.limits]
        lines.append(f"  {qos.name}: {'; '.join(filter(None, limits)) or 'no limits'}")
    return lines
