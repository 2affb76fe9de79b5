"""Why a job waits, in plain words."""

from __future__ import annotations

import re

from ...model.findings import Finding
from ...model.records import JobRecord, Queue
from ...model.units import format_duration, format_size

_REASONS = {
    r"None|Dependency|Prolog|Cleaning|WaitingForScheduling": "",
    r"Priority": "Waiting behind jobs of higher priority",
    r"Resources": "Waiting for a node with enough free resources",
    r"BeginTime": "Slurm holds it back for a moment, or until the start time that it was given",
    r"JobHeldUser": "You have put it on hold. `scontrol release` lets it go",
    r"JobHeldAdmin": "An administrator has put it on hold",
    r".*Reserv.*": "The nodes are reserved for a while. A shorter --time may fit before that",
    r"ReqNodeNotAvail.*|NodeDown|Nodes.required.*": "Its nodes are down, drained or taken",
    r"PartitionDown|PartitionInactive": "Its partition takes no jobs at present",
    r"PartitionTimeLimit|.*MaxWall.*": "It will not start: its --time is above the limit",
    r"PartitionNodeLimit|PartitionConfig|BadConstraints|.*Per(Job|Node).*": (
        "It will not start: it asks for more than one job may have"
    ),
    r"QOSMin.*": "It will not start: it asks for less than its QOS demands",
    r"Invalid(Account|QOS)|.*NotAllowed": "It will not start: its account or QOS is not allowed here",
    r".*(Minutes|Billing|Usage).*": "Your allocation of time is used up",
    r"(QOS|Assoc).*Grp.*": "Your group is at its limit, until one of its other jobs ends",
    r"(QOS|Assoc).*": "You are at your limit, until one of your other jobs ends",
    r"Licenses": "Waiting for a licence",
}
_FIXES = {
    r"JobHeldUser": "`scontrol release {queue}`",
    r"JobHeldAdmin": "Ask the cluster's administrators why.",
    r"BeginTime|Licenses": "",
    r"PartitionTimeLimit|.*MaxWall.*|.*Reserv.*": "`{move} {profile} --time` with a shorter time.",
    r"Partition(NodeLimit|Config)|BadConstraints|.*Per(Job|Node).*|QOSMin.*": (
        "`preempt nodes {profile}` shows the limits, and `{move} {profile}` takes other resources."
    ),
    r"Invalid.*|.*NotAllowed|(QOS|Assoc).*": (
        "`preempt nodes {profile}` lists your accounts and QOS with their limits. "
        "`{move} {profile}` takes another --qos or --account."
    ),
    r".*": "`preempt nodes {profile}` shows what is free. `{move} PROFILE` moves the job.",
}
# No wait ends these. PartitionNodeLimit and PartitionConfig can also mean that nodes are down.
OVER_A_LIMIT = re.compile(
    r"PartitionTimeLimit|\w*MaxWall\w*|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w*"
)
# Slurm itself has put the job on hold, as after its fifth requeue. Only an operator may release some.
HELD_BY_SLURM = re.compile(r".*requeued.(in.)?held.*|JobHoldMaxRequeue|launch.failed.*")


def in_plain_words(reason: str) -> str:
    text = next((t for pattern, t in _REASONS.items() if re.fullmatch(pattern, reason)), "Waiting")
    code = re.split(r"[, ]", reason)[0]
    return text and (f"{text} ({code})." if code[:1].isupper() and code != "Nodes" else f"{text}.")


def explain(job: JobRecord, queue: Queue) -> tuple[Finding, ...]:
    if not (summary := in_plain_words(reason := queue.reason or "")):
        return ()
    spec = job.spec
    asked = {
        "partition": spec.partition,
        "account": spec.account,
        "qos": spec.qos,
        "gpus": spec.gpus and spec.gpus.count,
        "cpus": spec.cpus,
        "mem": spec.mem and format_size(spec.mem).replace(" ", ""),
        "time": spec.time and format_duration(spec.time),
    }
    options = " ".join(f"--{name} {value}" for name, value in asked.items() if value)
    evidence = [f"Slurm gives job {queue.id} the reason {reason}."]
    if options:
        evidence.append(f"It asks for {options}.")
    fix = next((text for pattern, text in _FIXES.items() if re.fullmatch(pattern, reason)), "")
    fix = fix.format(queue=queue.id, move=f"preempt resume {job.id} --on", profile=job.profile)
    return (Finding(summary=summary, evidence=evidence, fix=fix),)
