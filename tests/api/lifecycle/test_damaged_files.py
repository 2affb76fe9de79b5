"""One of a job's files in the store is damaged, or its backend is faulty."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from rigs import terminal
from rigs.disks import here, workers
from rigs.jobs import configure, folder_of, on_backends, queue, record_of, shut_the_laptop
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.api.lifecycle import control
from jupyter_preempt.backends import backend_named
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease
from jupyter_preempt.supervisor.reconcile import Reconciler

DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "cut off": lambda path: path.write_text('{"format": 1, "id": "'),
    "garbage": lambda path: path.write_bytes(b"\xff\x00\xfe" * 9),
    "a list": lambda path: path.write_text("[1]"),
    "wrong shape": lambda path: path.write_text('{"format": 1, "secrets": 3, "workdir": 4}'),
    "missing": lambda path: None,
    "a folder": lambda path: path.mkdir(),
}


def damage(path, how="garbage"):
    path.unlink(missing_ok=True)
    DAMAGE[how](path)


@pytest.mark.parametrize(
    "kinds", [("cut off", "wrong shape", "missing"), pytest.param(DAMAGE, marks=pytest.mark.soak)]
)
def test_a_job_is_listed_pulled_and_removed_whatever_is_damaged(kinds, tmp_path, folder, capsys):
    other = queue("y = 1", name="other")
    job = terminal.succeeds(queue("x = 7\nprint('said')\nopen('out.txt', 'w').write('kept')"))
    terminal.succeeds(other)
    spare = folder_of(job).path / "job.spare.json"
    until(lambda: '"state": "succeeded"' in spare.read_text())  # It is written after the record.
    until(lambda: not Store().active_ids())
    shut_the_laptop()
    preempt.job("job")
    root, own = Store().root, f"jobs/{job.id}"
    shutil.copytree(root, tmp_path / "whole")
    names = ["job.json", "run.json", "bundle/bundle.json", "machines.json"]
    cases = [[f"{own}/{name}"] for name in (*names, "attempts/1/events.jsonl")]
    cases += [[f"secrets/{job.id}.json"], ["index.json"], ["index.json", f"{own}/job.json"]]
    cases += [[f"{own}/job.json", f"{own}/job.spare.json"]]
    for paths, how in ((paths, how) for paths in cases for how in kinds):
        for path in paths:
            damage(root / path, how)
        listed = here(capsys, "list")
        assert other.id in listed and job.id in listed, (paths, how)
        if f"{own}/job.json" in paths:
            assert "is damaged" in listed and "rm --force" in here(
                capsys, "show", "job", fails=True
            )
            assert "is damaged" in here(capsys, "rm", "job", fails=True)
        assert "said" in here(capsys, "logs", "job")
        assert preempt.job(job.id[:7]).pull("x") == {"x": 7}
        assert (folder / "out.txt").read_text() == "kept"
        (folder / "out.txt").unlink()
        here(capsys, "rm", "--force", "job")
        assert Store().ids() == [other.id] and not list(root.glob(f"secrets/{job.id}*"))
        shutil.rmtree(root)
        shutil.copytree(tmp_path / "whole", root)

    for path in (f"{own}/job.json", f"{own}/machines.json", f"secrets/{job.id}.json"):
        (root / path).write_text('{"format": 2}')
        assert "has format 2" in here(capsys, "rm", "--force", "job", fails=True)
        assert (root / path).read_text() == '{"format": 2}'
        shutil.copytree(tmp_path / "whole", root, dirs_exist_ok=True)
        (root / own / "machines.json").unlink(missing_ok=True)


@on_backends("local", soak=["slurm", "far", "ssh", "runpod", "kubernetes"])
def test_a_cancel_mends_the_record_and_loses_nothing(backend, gated, capsys):
    job = gated.queue()
    terminal.reaches(job, step=3)
    damage(folder_of(job).path / "job.json")
    assert "is mended" in here(capsys, "cancel", "job")
    assert record_of(job).state == "cancelled" and not workers(job)
    assert job.status()["checkpoint"]["safe"]["step"] >= 3
    if backend == "local":
        job.resume()
        gated.assert_exact(job)


@on_backends("slurm", soak=["local", "ssh", "runpod"])
def test_a_job_with_no_spare_record_is_ended_by_its_traces(backend, gated, capsys):
    job = gated.queue()
    terminal.reaches(job, step=3)
    shut_the_laptop()
    settings = folder_of(job).layout.settings.read_text()
    for name in ("job.json", "job.spare.json", "run.json"):
        damage(folder_of(job).path / name)
    assert "has ended, but its record does not say so" in here(capsys, "cancel", job.id)
    until(lambda: not workers(job), 5)
    if backend != "runpod":  # Its pod is stopped, to end the bill.
        assert preempt.job(job.id).pull("draws")["draws"]
    if backend == "local":  # As the cancel has advised.
        gated.open(job)
        folder_of(job).layout.settings.write_text(settings)
        by_hand = [sys.executable, "bundle/job.py", "--run", "."]
        subprocess.run(by_hand, cwd=folder_of(job).path, check=True, timeout=60)
        assert len(preempt.job(job.id).pull("draws")["draws"]) % 50 == 0
    said = here(capsys, "rm", "--force", job.id)
    assert ("could not be given back" in said) == (backend == "ssh") and not Store().ids()


def test_damaged_secrets_stop_only_their_own_job(gated, capsys):
    job = gated.queue()
    terminal.reaches(job)
    damage(Store().private_file(job.id), "wrong shape")
    terminal.succeeds(queue("x = 1", name="other"))
    until(lambda: "is damaged" in job.status()["message"])
    assert ": cancelled" in here(capsys, "cancel", "job") and not workers(job)


@pytest.mark.parametrize("supervisor", ["reports the fault", "hangs"])
def test_a_job_is_removed_although_its_backend_cannot_be_polled(
    supervisor, gated, capsys, monkeypatch
):
    store = Store()
    store.prepare()
    assert Lease(store).take()  # So that no other supervisor starts.
    job, reconciler = gated.queue(), Reconciler(store)
    until(lambda: reconciler.run_once() and job.state == "running")
    monkeypatch.setattr(backend_named("local"), "poll", lambda targets: 1 / 0)
    monkeypatch.setattr(control, "_UNANSWERED", 0 if supervisor == "hangs" else 1e6)
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(here, capsys, "rm", "--force", "job")
        while supervisor != "hangs" and not removal.done():
            reconciler.run_once()
            wait([removal], 0.05)
        said = removal.result(20)
    assert "may still be running" in said and "ZeroDivisionError" in said
    until(lambda: not workers(job), 5)
    assert json.loads(here(capsys, "list", "--json")) == []


@pytest.mark.confined
@pytest.mark.soak
def test_results_are_copied_by_hand_if_nothing_says_where_they_are(login, capsys):
    configure(f'python = "{sys.executable}"')
    job = terminal.succeeds(queue("x = 7"))
    there, own = record_of(job).worker.site.folder(job.id), folder_of(job).path
    for name in ("job.json", "job.spare.json"):
        damage(own / name)
    assert f"Copy jobs/{job.id}/checkpoints" in here(capsys, "pull", job.id, fails=True)
    shutil.copytree(f"{there}/checkpoints", own / "checkpoints", dirs_exist_ok=True)
    assert preempt.job(job.id).pull("x") == {"x": 7}
