"""TensorBoard, MLflow and W&B: each attempt goes on with the run that the one before it had."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import sys
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...formats.attempt_report import events_of_run
from ...formats.events import TrackerRun
from ..flow.scalars import as_number
from ..state.packing import UNPACKING, Packer
from ..state.reducers import Missing, by_attributes
from ..state.registry import FLUSHES, content_of, reduces, stored
from ..state.unpacking import Purpose, Unpacking
from .patching import wrap

IN_USE = re.compile(r"(.*/)?wandb(/.*)?")  # W&B's own process writes here, so a resume leaves it.
_WRITERS = ("torch.utils.tensorboard", "tensorboardX")

_writers: weakref.WeakSet[Any] = weakref.WeakSet()
_started: collections.Counter[str] = collections.Counter()
_experiments: dict[str, str] = {}
_rows: dict[str, list[str]] = collections.defaultdict(list)


def flush() -> None:
    """Write out what the TensorBoard writers hold."""
    for writer in list(_writers):
        writer.flush()


FLUSHES.append(flush)


def close_writers() -> None:
    """Close the TensorBoard writers before files are put back. Each reopens when next used."""
    for writer in list(_writers):
        writer.close()


def _earlier_run(tracker: str) -> tuple[str | None, Callable[[str], None]]:
    """The id that an earlier attempt got for the run that is being started, and a way to note one."""
    from ..checkpointing.attempt import of_this_process

    _started[tracker] += 1
    key, attempt = f"{tracker} {_started[tracker]}", of_this_process()
    if attempt is None or attempt.rank:
        return None, lambda id: None
    known = [e.id for e in events_of_run(attempt.layout, TrackerRun) if e.run == key]
    return next(reversed(known), None), lambda id: attempt.events.emit(TrackerRun(run=key, id=id))


def _writer(packer: Packer, writer: Any) -> Any:
    writer.flush()
    return by_attributes(writer, {**vars(writer), "file_writer": None, "all_writers": None})


def _in_use(real: Any, writer: Any) -> Any:
    _writers.add(writer)
    return real(writer)


def _create_run(real: Any, client: Any, *args: Any, **keywords: Any) -> Any:
    """Continue the MLflow run that an earlier attempt created at this point, or else create one."""
    earlier, note = _earlier_run("mlflow")
    if earlier:
        try:
            client.update_run(earlier, status="RUNNING")
            return client.get_run(earlier)
        except Exception as error:  # Each kind of store has errors of its own.
            _report_lost_run(client, earlier, error)
    run = real(client, *args, **keywords)
    note(run.info.run_id)
    return run


def _report_lost_run(client: Any, run_id: str, error: Exception) -> None:
    """Warn of a second run, unless the first went when the job's folder was put back."""
    from ..checkpointing.attempt import of_this_process

    attempt = of_this_process()
    assert attempt
    store = re.sub(r"^(sqlite:///|file:(//)?)", "", unquote(str(client.tracking_uri)))
    is_in_the_folder = "://" not in store and attempt.workdir.contains(store)
    if is_in_the_folder and getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST":
        return
    attempt.warn(
        f"The MLflow run {run_id} of an earlier attempt cannot be continued ({error}), so a second "
        "run is started, and the job's records are split between the two. Check that every worker "
        "can reach the tracking store, and delete the earlier run if it is not wanted."
    )


def mlflow_get(mlflow: Any) -> dict[str, Any]:
    """MLflow's tracking URI, experiment and active runs, for a checkpoint."""
    fluent = mlflow.tracking.fluent
    if (experiment := fluent._active_experiment_id) and experiment not in _experiments:
        with contextlib.suppress(Exception):  # The server may be out of reach.
            _experiments[experiment] = mlflow.get_experiment(experiment).name
    return {
        "address": mlflow.tracking._tracking_service.utils._tracking_uri,
        "experiment": _experiments.get(experiment),
        "runs": [run.info.run_id for run in fluent._active_run_stack.get()],
        "started": _started["mlflow"],
    }


def mlflow_set(mlflow: Any, state: dict[str, Any]) -> None:
    """Restore what `mlflow_get` returned."""
    current = mlflow_get(mlflow)
    _started["mlflow"] = state["started"]
    if state["address"] and state["address"] != current["address"]:
        mlflow.set_tracking_uri(state["address"])
    if state["experiment"] and state["experiment"] != current["experiment"]:
        mlflow.set_experiment(state["experiment"])
    if state["runs"] != current["runs"]:
        mlflow.tracking.fluent._active_run_stack.get().clear()
        for run in state["runs"]:
            mlflow.start_run(run_id=run, nested=True)


def _wandb_init(real: Any, *args: Any, **keywords: Any) -> Any:
    current = sys.modules["wandb"].run
    earlier, note = _earlier_run("wandb")
    if not (keywords.get("id") or os.environ.get("WANDB_RUN_ID") or current):
        keywords.update(id=earlier or uuid.uuid4().hex[:8], resume="allow")
        note(keywords["id"])
    return real(*args, **keywords)


def _wandb_log(real: Any, run: Any, data: Any, step: Any = None, commit: Any = None) -> Any:
    if run.offline and data:
        plain = {key: as_number(v) if hasattr(v, "ndim") else v for key, v in data.items()}
        row = {key: v for key, v in plain.items() if isinstance(v, (int, float, str))}, step, commit
        _rows[run.id].append(json.dumps(row, skipkeys=True))
    return real(run, data, step, commit)


def _log_again(run: Any, rows: list[str]) -> None:
    """Log earlier attempts' rows again: offline, W&B holds its last rows back from the file."""
    for row in rows[len(_rows[run.id]) :]:
        run.log(*json.loads(row))
    own = Path(run.dir).parent
    for earlier in own.parent.glob(f"offline-run-*-{run.id}"):
        if earlier != own:  # Kept for its media, under a name that `wandb sync` passes over.
            earlier.rename(earlier.with_name(earlier.name.replace("offline-run", "attempt")))


def _description(run: Any) -> dict[str, Any]:
    found = {name: getattr(run, name) for name in ("id", "project", "entity", "name")}
    found.update(config=dict(run.config), mode=run.settings.mode)
    return {name: value for name, value in found.items() if value}


@stored("tracker.wandb")
def _wandb_run(unpacking: Unpacking | None, description: dict[str, Any] | None) -> Any:
    if description is None or (unpacking and unpacking.purpose is Purpose.PULL):
        return Missing("wandb.Run")
    import wandb

    if wandb.run and wandb.run.id != description["id"]:
        wandb.finish()
    return wandb.run or wandb.init(**description, resume="allow")


def wandb_get(wandb: Any) -> dict[str, Any]:
    """The open W&B run, and the rows that it has logged offline, for a checkpoint."""
    run = wandb.run
    return {
        "run": _description(run) if run else None,
        "rows": _rows[run.id] if run else None,
        "started": _started["wandb"],
    }


def wandb_set(wandb: Any, state: dict[str, Any]) -> None:
    """Resume the run that `wandb_get` described."""
    if state["run"]:
        run = _wandb_run(None, state["run"])
        if run.offline:
            _log_again(run, state["rows"])
    _started["wandb"] = state["started"]


def _run(packer: Packer, run: Any) -> Any:
    is_open = run is sys.modules["wandb"].run
    return _wandb_run, (UNPACKING, _description(run) if is_open else None)


def register() -> None:
    """Teach the pickler about the trackers that are loaded."""
    for name in _WRITERS:
        if kind := getattr(sys.modules.get(name), "SummaryWriter", None):
            reduces(kind)(_writer)
            content_of(kind)(lambda writer: ("SummaryWriter",))
    if hasattr(sdk := sys.modules.get("wandb.sdk"), "wandb_run"):
        assert sdk
        reduces(sdk.wandb_run.Run)(_run)
        reduces(sdk.wandb_config.Config)(lambda packer, config: by_attributes(config))
        content_of(sdk.wandb_run.Run)(lambda run: ("Run",))


def install(library: str) -> None:
    """Hook into one tracker's library."""
    module = sys.modules[library]
    if library in _WRITERS:
        wrap(module.SummaryWriter, "_get_file_writer", _in_use)
    elif library == "mlflow":
        wrap(module.MlflowClient, "create_run", _create_run)
    else:
        wrap(module, "init", _wandb_init)
        wrap(module.sdk.wandb_run.Run, "log", _wandb_log)
