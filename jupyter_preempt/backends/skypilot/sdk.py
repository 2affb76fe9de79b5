"""Calls on SkyPilot. Each is a process that runs `sdk_program`, and its answer becomes a value."""

from __future__ import annotations

import importlib.util
import json
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...runner.remote.programs import source_of
from ...transport import NoAnswerError, RefusedError
from ..base import Client

NO_ACCOUNT = "NONE"  # In SkyPilot's words, for a Kubernetes pod with no token.
_PATIENCE = 300.0  # The first call may start the API server, and download the clouds' catalogs.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The first lines of a console script. pip writes the second form for a long path.
_INTERPRETER = re.compile(r"""#!/bin/sh\n'''exec' ["']?(/[^"'\n]+?)["']? "\$0"|#!(/\S*python\S*)""")


@dataclass(frozen=True)
class Enabled:
    """What the user has set up in SkyPilot."""

    clouds: list[str]
    # The clouds whose keys it copies to every machine, whatever it is told.
    never_withheld: list[str] = field(default_factory=list)
    key_files: list[str] = field(default_factory=list)  # Such keys, if its server is here.
    # The clouds whose `remote_identity` the workspace sets.
    set_by_workspace: list[str] = field(default_factory=list)
    controller_is_here: bool = False


@dataclass(frozen=True)
class Roles:
    """What a job's machines act as on each cloud. With None, SkyPilot chooses."""

    aws: str | None  # An instance profile, or empty for none.
    azure: str | None
    kubernetes: str | None


@dataclass(frozen=True)
class Offer:
    """The cheapest kind of machine that suits a job on one cloud. Prices are by zone."""

    resources: dict[str, Any]
    prices: dict[str, float]
    machine: str = ""  # None is named on a cluster.
    on_demand: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuOffer:
    """A kind of machine with GPUs, and its lowest prices."""

    type: str
    cloud: str
    count: int
    price: float | None
    spot_price: float | None


@dataclass(frozen=True)
class Outcome:
    """How a request for a launch has ended. With no field set, the server does not know of it."""

    number: int | None = None
    controller_price: float = 0.0
    failure: str = ""


@dataclass(frozen=True)
class ManagedJob:
    """What SkyPilot's controller says of a job."""

    number: int
    state: str
    detail: str = ""
    recoveries: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.state in ("PENDING", "STARTING", "RECOVERING")

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "CANCELLED") or self.state.startswith("FAILED")


def plain(text: str) -> str:
    """SkyPilot's text without its colours."""
    return _COLOUR.sub("", text).strip()


def _python(client: Client) -> str:
    """This interpreter, or that of `sky`: SkyPilot's pins often get it an environment of its own."""
    if importlib.util.find_spec("sky") and importlib.util.find_spec("sky_templates"):
        return sys.executable
    if program := shutil.which("sky", path=client.environment.get("PATH", "")):
        start = Path(program).read_bytes()[:4096].decode(errors="replace")
        if found := _INTERPRETER.match(start):
            return found[1] or found[2]
    raise RefusedError(
        "SkyPilot is not installed. Install the `skypilot` extra of jupyter-preempt, or SkyPilot "
        "0.14 in an environment of its own, with its `sky` on the PATH."
    )


class SkyPilot:
    """SkyPilot as a user has it in `folder`, which may have a `.sky.yaml`."""

    def __init__(self, client: Client, folder: str = ".") -> None:
        self._client = client
        self._folder = folder

    def _ask(self, do: str, **request: Any) -> Any:
        command = [_python(self._client), "-c", source_of("backends.skypilot.sdk_program")]
        script = f"cd {shlex.quote(self._folder)} 2>/dev/null; exec {shlex.join(command)}"
        done = self._client.connect(None).run(
            script, [json.dumps({"do": do, **request}).encode()], silence=_PATIENCE
        )
        if done.status:
            said = (plain(done.err).splitlines() or ["it was cut off"])[-1]
            raise NoAnswerError(f"SkyPilot gave no answer: {said}")
        answer = json.loads(done.out)
        if "error" in answer:
            said = " ".join(plain(answer["error"]).split())[:800].rstrip(".")
            if answer["is_refusal"]:
                raise RefusedError(f"SkyPilot refuses: {said}.")
            raise NoAnswerError(
                f"SkyPilot gave no answer: {said}. `sky api info` tries its server."
            )
        return answer["result"]

    def enabled(self) -> Enabled:
        return Enabled(**self._ask("enabled"))

    def offers(
        self, resources: dict[str, Any], infra: Sequence[str]
    ) -> tuple[list[Offer], dict[str, str]]:
        """The offers, and for each of `infra` that has none, why."""
        found = self._ask("offers", resources=resources, infra=list(infra))
        lacking = {name: plain(why) for name, why in found["lacking"].items()}
        return [Offer(**offer) for offer in found["offers"]], lacking

    def gpus(self, clouds: Sequence[str]) -> list[GpuOffer]:
        return [GpuOffer(**kind) for kind in self._ask("gpus", clouds=list(clouds))]

    def start_controller(self, task: dict[str, Any]) -> str:
        """Ask for a managed job with the user's own settings, and return the request's id."""
        return str(self._ask("launch", task=task, roles=None))

    def launch(self, task: dict[str, Any], roles: Roles) -> str:
        """The same for a job whose machines are sent no key that SkyPilot can keep back."""
        return str(self._ask("launch", task=task, roles=asdict(roles)))

    def outcome(self, request: str) -> Outcome | None:
        """None while the request is under way."""
        found = self._ask("outcome", request=request)
        return None if found is None else Outcome(**found)

    def status(self, name: str) -> ManagedJob | None:
        """None if there is no such job, or its controller has stopped."""
        found = self._ask("status", name=name)
        return ManagedJob(**found) if found else None

    def cancel(self, name: str, request: str | None = None) -> None:
        self._ask("cancel", name=name, request=request)

    def output(self, number: int) -> str:
        """The end of what a managed job has printed."""
        return plain(self._ask("output", number=number))
