"""One of a job's files in the store is damaged, or its backend is faulty."""

import json
import shutil

import psutil
from rigs import terminal
from rigs.disks import here
from rigs.jobs import folder_of, on_backends, queue, record_of, shut_the_laptop
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.api.lifecycle import control
from jupyter_preempt.backends import backend_named
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.leases import Lease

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


def runs(job):
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return any(f"{job.id}/bundle/job.py --run" in command for command in commands)


def test_a_job_is_listed_pulled_and_removed_whatever_is_damaged(tmp_path, folder, capsys):
    other = queue("y = 1", name="other")
    job = terminal.succeeds(queue("x = 7\nprint('said')\nopen('out.txt', 'w').write('kept')"))
    terminal.succeeds(other)
    shut_the_laptop()
    preempt.job("job")
    root, own = Store().root, f"jobs/{job.id}"
    shutil.copytree(root, tmp_path / "whole")
    names = ["job.json", "run.json", "bundle/bundle.json", "machines.json"]
    cases = [[f"{own}/{name}"] for name in (*names, "attempts/1/events.jsonl")]
    cases += [[f"secrets/{job.id}.json"], ["index.json"], ["index.json", f"{own}/job.json"]]
    cases += [[f"{own}/job.json", f"{own}/job.spare.json"]]
    for paths, how in ((paths, how) for paths in cases for how in DAMAGE):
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
    assert record_of(job).state == "cancelled" and not runs(job)
    assert job.status()["checkpoint"]["safe"]["step"] >= 3
    if backend == "local":
        job.resume()
        gated.assert_exact(job)


@on_backends("local", soak=["slurm", "ssh", "runpod"])
def test_a_job_with_no_spare_record_is_ended_by_its_traces(backend, gated, capsys, request):
    job = gated.queue()
    terminal.reaches(job, step=3)
    shut_the_laptop()
    for name in ("job.json", "job.spare.json", "run.json"):
        damage(folder_of(job).path / name)
    assert "has ended, but its record does not say so" in here(capsys, "cancel", job.id)
    until(lambda: not runs(job), 5)
    if backend != "runpod":  # Its pod is stopped, to end the bill.
        assert preempt.job(job.id).pull("draws")["draws"]
    said = here(capsys, "rm", "--force", job.id)
    assert ("could not be given back" in said) == (backend == "ssh") and not Store().ids()


def test_damaged_secrets_stop_only_their_own_job(gated, capsys):
    job = gated.queue()
    terminal.reaches(job)
    damage(Store().private_file(job.id), "wrong shape")
    terminal.succeeds(queue("x = 1", name="other"))
    until(lambda: "is damaged" in job.status()["message"])
    assert ": cancelled" in here(capsys, "cancel", "job") and not runs(job)


def test_a_job_is_removed_although_its_backend_cannot_be_polled(gated, capsys, monkeypatch):
    job = gated.queue()
    terminal.reaches(job)
    shut_the_laptop()
    until(Lease(Store()).take)  # As a supervisor that gets nowhere.
    monkeypatch.setattr(backend_named("local"), "poll", lambda targets: 1 / 0)
    monkeypatch.setattr(control, "_UNANSWERED", 0)
    here(capsys, "rm", "--force", "job")
    assert not runs(job) and json.loads(here(capsys, "list", "--json")) == []
