"""Makes one call of SkyPilot's SDK: a request on its input, and the answer on its output.

It runs in the interpreter that has SkyPilot, which need not have this package, with the job's
environment. The SDK keeps its server, its user and its config in global state.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import os
import sys
import time
from typing import Any

_RELEASE = "0.14"
_NOT_RENTED = ("kubernetes", "slurm", "ssh")
_REFUSALS = (
    *("ValueError", "NotSupportedError", "ResourcesUnavailableError", "NoCloudAccessError"),
    *("InvalidSkyPilotConfigError", "ApiServerAuthenticationError", "PermissionDeniedError"),
    *("APIVersionMismatchError", "UserRequestRejectedByPolicy", "ImportError"),
)
_UNDER_WAY = ("PENDING", "WAITING", "RUNNING")
_WAIT = 15.0


def _cloud(infra: str) -> str:
    name = infra.split("/")[0].lower()
    return "kubernetes" if name == "k8s" else name


def _can_withhold() -> list[str]:
    """The clouds whose credentials SkyPilot can be told to keep from a job's machines."""
    from sky.skylet.constants import ALL_CLOUDS
    from sky.utils.schemas import get_config_schema

    known = get_config_schema()["properties"]
    return [c for c in ALL_CLOUDS if "remote_identity" in known.get(c, {}).get("properties", {})]


def _withholding(roles: dict[str, str | None], places: list[str]) -> dict[str, Any]:
    """The config under which no keys are copied, and the machines have these roles."""
    config: dict[str, Any] = {cloud: {"remote_identity": "NO_UPLOAD"} for cloud in _can_withhold()}
    if roles["aws"] is not None:
        # SkyPilot pastes the name into YAML, hence the quotes. To EC2 an empty name means no role.
        # A controller that matched it would delete its own key.
        controller = {"sky-jobs-controller-*": "NO_UPLOAD"}
        config["aws"]["remote_identity"] = [controller, {"*": json.dumps(roles["aws"])}]
    if roles["kubernetes"]:
        # A context's setting beats the task's, and a server that has NONE refuses NO_UPLOAD there.
        contexts = [p.removeprefix("kubernetes/") for p in places if p.startswith("kubernetes/")]
        contexts += [p.replace("/", "-", 1) for p in places if p.startswith("ssh/")]
        config["kubernetes"]["context_configs"] = {
            context: {"remote_identity": roles["kubernetes"]} for context in contexts
        }
    return config


def enabled() -> dict[str, Any]:
    """The enabled clouds, and the credentials that SkyPilot hands out whatever it is told."""
    import sky
    from sky.server.common import is_api_server_local
    from sky.utils.registry import CLOUD_REGISTRY

    asked = sky.client.sdk.enabled_clouds(), sky.client.sdk.workspaces()
    clouds = [name.lower() for name in sky.get(asked[0])]
    workspace = sky.get(asked[1]).get(sky.skypilot_config.get_active_workspace(), {})
    withheld, is_local, key_files = _can_withhold(), is_api_server_local(), {}
    if is_local:
        key_files = importlib.import_module("sky.check").get_cloud_credential_file_mounts(
            list(map(CLOUD_REGISTRY.from_str, withheld))
        )
    is_merged = sky.skypilot_config.get_nested(("jobs", "controller", "consolidation_mode"), False)
    return {
        "clouds": clouds,
        "never_withheld": [cloud for cloud in clouds if cloud not in withheld],
        "key_files": sorted(key_files),
        "set_by_workspace": [c for c in clouds if "remote_identity" in str(workspace.get(c))],
        "controller_is_here": is_local and bool(is_merged),
    }


def _room_on_a_cluster(wanted: dict[str, Any]) -> dict[str, Any]:
    """Only the server knows a cluster's nodes. It raises if none fits, and tells no price."""
    import sky

    wanted = {**wanted, "use_spot": False}
    with sky.Dag() as dag:
        sky.Task.from_yaml_config({"resources": dict(wanted), "run": "true"})
    sky.get(sky.optimize(dag))
    return {"resources": wanted, "prices": {_cloud(wanted["infra"]): 0.0}}


def _machine_for_rent(wanted: dict[str, Any]) -> dict[str, Any]:
    """The machine that SkyPilot's optimizer takes on this cloud, with its price in each place."""
    import sky
    from sky.utils.resources_utils import make_launchables_for_valid_region_zones

    (asked,) = sky.Resources.from_yaml_config(dict(wanted))
    asked.validate()
    feasible = asked.cloud.get_feasible_launchable_resources(asked, 1)
    if not feasible.resources_list:
        near = ", ".join(sorted(feasible.fuzzy_candidate_list)[:8])
        raise ValueError(feasible.hint or (f"It has only {near}." if near else "Nothing fits."))
    cheapest = feasible.resources_list[0]
    prices: dict[str, float] = {}
    on_demand: dict[str, float] = {}
    for there in make_launchables_for_valid_region_zones(cheapest):
        name = "/".join(filter(None, [_cloud(wanted["infra"]), there.region, there.zone]))
        with contextlib.suppress(ValueError):  # The catalog has no price for that place.
            prices[name] = float(there.get_cost(3600))
            if there.use_spot:
                on_demand[name] = float(there.copy(use_spot=False).get_cost(3600))
    return {
        "resources": wanted,
        "machine": cheapest.instance_type,
        "prices": {name: price for name, price in prices.items() if price > 0},
        "on_demand": {name: price for name, price in on_demand.items() if price > 0},
    }


def offers(resources: dict[str, Any], infra: list[str]) -> dict[str, Any]:
    """For each of `infra`, the cheapest kind of machine and its prices, or why there is none."""
    import sky

    found, lacking = [], {}
    for name in infra:
        try:
            find = _room_on_a_cluster if _cloud(name) in _NOT_RENTED else _machine_for_rent
            found.append(find({**resources, "infra": name}))
        except (sky.exceptions.ResourcesUnavailableError, ValueError) as error:
            lacking[name] = str(error)
    return {"offers": found, "lacking": lacking}


def gpus(clouds: list[str]) -> list[dict[str, Any]]:
    import sky

    def price(value: Any) -> float | None:
        return float(value) if value and value > 0 else None  # Or it is NaN.

    return [
        {
            "type": name,
            "cloud": kind.cloud.lower(),
            "count": int(kind.accelerator_count),
            "price": price(kind.price),
            "spot_price": price(kind.spot_price),
        }
        for name, kinds in sky.get(sky.client.sdk.list_accelerators(clouds=clouds)).items()
        for kind in kinds
        if kind.accelerator_count >= 1
    ]


def launch(task: dict[str, Any], roles: dict[str, str | None] | None) -> str:
    """Returns the request's id. With no `roles`, the user's own settings hold."""
    import sky

    config = None
    if roles:
        config = _withholding(roles, sky.get(sky.client.sdk.enabled_clouds(expand=True)))
    with sky.skypilot_config.override_skypilot_config(config):
        return str(sky.jobs.launch(sky.Task.from_yaml_config(task), job_group=None))


def outcome(request: str) -> dict[str, Any] | None:
    """What a launch has led to, or None while it is under way."""
    import sky

    deadline = time.monotonic() + _WAIT
    while (known := sky.api_status([request])) and known[0].status in _UNDER_WAY:
        if time.monotonic() > deadline:
            return None
        time.sleep(0.5)
    if not known:
        return {}
    try:
        numbers, controller = sky.get(request)
    except sky.exceptions.ApiServerConnectionError:
        raise
    except Exception as error:  # Whatever the server has raised.
        return {"failure": str(error) or type(error).__name__}
    price = 0.0
    # One that is part of the API server has a dummy for its cloud.
    with contextlib.suppress(AssertionError, NotImplementedError, ValueError):
        price = float(controller.launched_resources.get_cost(3600))
    return {"number": numbers[0], "controller_price": price}


def _jobs(name: str) -> list[Any]:
    import sky

    fields = ["job_id", "job_name", "status", "failure_reason", "details", "recovery_count"]
    try:
        # With `refresh`, a look would start a stopped controller, and its bill.
        found = sky.get(sky.jobs.queue_v2(refresh=False, name_match=name, fields=fields))[0]
    except sky.exceptions.ClusterNotUpError as error:
        if error.cluster_status not in (None, sky.ClusterStatus.STOPPED):
            raise
        return []
    return [job for job in found if job.job_name == name]


def status(name: str) -> dict[str, Any] | None:
    """None if there is no such job, or no controller that could run one."""
    for job in _jobs(name):
        return {
            "number": job.job_id,
            "state": job.status.value,
            "detail": job.failure_reason or job.details or "",
            "recoveries": job.recovery_count or 0,
        }
    return None


def cancel(name: str, request: str | None) -> None:
    import sky

    if request and [r for r in sky.api_status([request]) if r.status in _UNDER_WAY]:
        sky.get(sky.api_cancel([request], silent=True))
    if numbers := [job.job_id for job in _jobs(name) if not job.status.is_terminal()]:
        sky.get(sky.jobs.cancel(job_ids=numbers))


def output(number: int) -> str:
    import sky

    text = io.StringIO()
    sky.jobs.tail_logs(job_id=number, follow=False, tail=40, output_stream=text)
    return text.getvalue()


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        import sky

        if not sky.__version__.startswith(f"{_RELEASE}."):
            raise ImportError(
                f"this is release {sky.__version__}, and {_RELEASE} is needed. Install the "
                "`skypilot` extra of jupyter-preempt"
            )
        return {"result": globals()[request.pop("do")](**request)}
    except Exception as error:
        is_refusal = any(kind.__name__ in _REFUSALS for kind in type(error).__mro__)
        return {"error": str(error) or type(error).__name__, "is_refusal": is_refusal}


if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)  # The notebook's folder may have a `sky.py`.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # The SDK prints its progress.
        json.dump(_answer(json.load(sys.stdin)), answers)
