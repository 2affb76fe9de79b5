"""The accounts and QOS of a cluster that has slurmdbd. One that has none has no such limits."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from ...model.inventory import Qos
from ...model.spec import Spec
from ...model.units import format_duration, format_size, parse_size
from ...runner.slurm.commands import seconds
from ...transport import NoAnswerError, RefusedError, Transport
from .calls import call


class _Association(NamedTuple):
    account: str
    qos: str
    default_qos: str


class _Qos(NamedTuple):
    name: str
    preempts: str
    wall: str
    per_job: str
    per_user: str
    running: str
    submitted: str

    def caps(self) -> dict[str, float]:
        """The most that one job can have of each resource, by Slurm's name for it."""
        caps: dict[str, float] = {"time": limit} if (limit := seconds(self.wall)) else {}
        for item in f"{self.per_job},{self.per_user}".split(","):
            name, _, value = item.partition("=")
            if name == "mem" and value.isdecimal():
                value += "M"
            with contextlib.suppress(ValueError):
                cap = parse_size(value) if name == "mem" else int(value)
                caps[name] = min(cap, caps.get(name, cap))
        return caps


@dataclass(frozen=True)
class Accounting:
    """The user's accounts and the cluster's QOS, as `sacctmgr` lists them."""

    _own: list[_Association]
    _qos: dict[str, _Qos]

    @classmethod
    def read(cls, transport: Transport) -> Accounting:
        def table(*words: str) -> list[list[str]]:
            said = call(transport, ["sacctmgr", "--noheader", "--parsable2", "show", *words]).out
            return [line.split("|") for line in said.splitlines() if "|" in line]

        try:
            every = table(
                "qos", "format=Name,Preempt,MaxWall,MaxTRES,MaxTRESPU,MaxJobsPU,MaxSubmitPU"
            )
            user = call(transport, ["id", "-un"]).out.strip()
            own = table("assoc", f"user={user}", "format=Account,QOS,DefaultQOS")
        except (RefusedError, NoAnswerError):
            return cls([], {})
        return cls([_Association(*row) for row in own], {row[0]: _Qos(*row) for row in every})

    @property
    def accounts(self) -> list[str]:
        return sorted({association.account for association in self._own})

    @property
    def preemptible(self) -> set[str]:
        return {name for qos in self._qos.values() for name in qos.preempts.split(",") if name}

    def own_qos(self, preemptible: set[str]) -> list[Qos]:
        allowed = {name for association in self._own for name in association.qos.split(",")}
        found = []
        for qos in (qos for name, qos in self._qos.items() if name in allowed):
            labelled = {"a job": qos.per_job, "a user": qos.per_user}
            labelled |= {"running": qos.running, "submitted": qos.submitted}
            limits = "; ".join(f"{value} {label}" for label, value in labelled.items() if value)
            found.append(Qos(qos.name, seconds(qos.wall), limits, qos.name in preemptible))
        return found

    def notes_on_limits(self, spec: Spec, partition_qos: str | None) -> list[str]:
        """Warn if the job asks for more than its QOS allows.

        Without the flag DenyOnLimit, Slurm accepts such a job and never starts it.
        """
        defaults = {a.default_qos or a.qos for a in self._own if spec.account in (None, a.account)}
        own = spec.qos or (defaults.pop() if len(defaults) == 1 else None)
        asked = {"time": spec.time, "cpu": spec.cpus, "mem": spec.mem}
        if gpus := spec.gpus:
            asked |= dict.fromkeys(("gres/gpu", f"gres/gpu:{gpus.type}"), gpus.count)
        both = [self._qos[name] for name in (partition_qos, own) if name in self._qos]
        for resource, amount in asked.items():
            # Where both set a limit, a flag decides which holds.
            caps = [(qos.caps()[resource], qos.name) for qos in both if resource in qos.caps()]
            if amount and caps and amount > max(caps)[0]:
                cap, name = max(caps)
                most = {
                    "time": f"--time {format_duration(cap)}",
                    "cpu": f"--cpus {cap}",
                    "mem": f"--mem {format_size(cap).replace(' ', '')}",
                }.get(resource, f"--gpus {cap}")
                return [
                    f"QOS {name} allows {most} at most. Unless the site gives the job another, it is "
                    "stopped. Ask for less, or choose one with --qos. `preempt nodes` lists yours."
                ]
        return []
