"""Each tracker ends with one run, which has every step once."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from jupyter_preempt.runner.adapters import trackers
from jupyter_preempt.runner.checkpointing import attempt

LOOP = "for step in range(8):\n    tick()\n    {}\nresult = 0"
FATE = "3n 3"


def test_tensorboard(cells):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    start = "from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter()\n"
    job = cells.bundle(start + LOOP.format("writer.add_scalar('x', step, step)"), every=2)
    job.finish(FATE)
    (run,) = (job.work / "runs").iterdir()
    assert [point.step for point in EventAccumulator(str(run)).Reload().Scalars("x")] == [*range(8)]
    assert len(job.resumed_at) == 2 and not job.warnings


@pytest.mark.parametrize(
    "store", ["in the job's folder", pytest.param("elsewhere", marks=pytest.mark.soak)]
)
def test_mlflow(cells, tmp_path, monkeypatch, store):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    place = str(tmp_path / "mlruns") if store == "elsewhere" else "mlruns"
    job = cells.bundle(
        f"import mlflow\nmlflow.set_tracking_uri({place!r})\nmlflow.set_experiment('tries')\n"
        "with mlflow.start_run():\n    tick()\n"
        "    for step in range(8):\n        tick(); mlflow.log_metric('x', step, step)\nresult = 0",
    )
    job.finish("1 4n 2n")
    (metric,) = (job.work / place).glob("*/*/metrics/x")
    assert len(list((job.work / place).glob("*/*/metrics"))) == 1
    assert [int(line.split()[2]) for line in metric.read_text().splitlines()] == [*range(8)]
    assert "status: 3" in (metric.parents[1] / "meta.yaml").read_text()  # Finished.
    assert not job.warnings


@pytest.mark.parametrize(
    ("store", "code", "is_reported"),
    [
        ("mlruns", "RESOURCE_DOES_NOT_EXIST", False),
        ("sqlite:///mlflow.db", "RESOURCE_DOES_NOT_EXIST", False),
        ("file://{cwd}/mlruns", "RESOURCE_DOES_NOT_EXIST", False),
        ("mlruns", "INTERNAL_ERROR", True),
        ("sqlite:////elsewhere/mlflow.db", "RESOURCE_DOES_NOT_EXIST", True),
        ("http://tracking.invalid", "RESOURCE_DOES_NOT_EXIST", True),
    ],
)
def test_a_second_mlflow_run_is_reported_unless_the_first_was_rolled_back(
    folder, monkeypatch, store, code, is_reported
):
    def update_run(run_id, status):
        error = RuntimeError("refused")
        error.error_code = code
        raise error

    warnings, noted = [], []
    workdir = SimpleNamespace(contains=lambda path: Path(path).resolve().is_relative_to(folder))
    job = SimpleNamespace(workdir=workdir, warn=warnings.append)
    monkeypatch.setattr(attempt, "of_this_process", lambda: job)
    monkeypatch.setattr(trackers, "_earlier_run", lambda tracker: ("first", noted.append))
    client = SimpleNamespace(tracking_uri=store.format(cwd=folder), update_run=update_run)
    second = SimpleNamespace(info=SimpleNamespace(run_id="second"))
    assert trackers._create_run(lambda client: second, client) is second
    assert noted == ["second"]
    if is_reported:
        assert "The MLflow run first of an earlier attempt cannot be continued" in warnings[0]
    else:
        assert not warnings


def test_wandb(cells, monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    start = "import wandb\nrun = wandb.init(project='p', config={'lr': 2})\nconfig = wandb.config\n"
    job = cells.bundle(
        start + LOOP.format("wandb.log({'x': step * config.lr})") + "\nrun.finish()", every=2
    )
    job.finish(FATE)
    (file,) = job.work.glob("wandb/offline-run-*/run-*.wandb")
    assert {other.name for other in job.work.glob("wandb/attempt-*/*.wandb")} == {file.name}
    assert list(history(file)) == [(n, 2 * n) for n in range(8)]
    assert not job.warnings


def history(file):
    """The file is a LevelDB log of records. These are all shorter than its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()[7:]
    while data:
        size = int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
        if items := {
            i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item
        }:
            yield items["_step"], items["x"]
