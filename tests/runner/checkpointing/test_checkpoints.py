import os
import subprocess
import time

import pytest
from rigs import parts
from rigs.bundles import assert_an_old_attempt_cannot_commit, result_in, started
from rigs.waiting import until

from jupyter_preempt.formats.checkpoints import Checkpoint, Checkpoints
from jupyter_preempt.formats.exits import LEFT_ON_NOTICE
from jupyter_preempt.runner.system.dirty_pages import PageWatch

COUNT = "result = []\nfor i in range(10):\n    tick(); result.append(i)"


def stored(job):
    return Checkpoints(job.run / "checkpoints")


@pytest.mark.parametrize(("options", "kept"), [({}, [7, 6, 5]), ({"keep": 1}, [7])])
def test_the_newest_are_kept_and_no_piece_beyond_theirs(cells, options, kept):
    job = cells.bundle(COUNT, **options)
    job.attempt("7n")
    manifests = [stored(job).verified(name) for name in stored(job).names()]
    assert [manifest.step for manifest in manifests] == kept
    used = set().union(*(manifest.digests() for manifest in manifests))
    assert set(os.listdir(stored(job).pieces.folder)) == used


@pytest.mark.parametrize("damage", ["cut manifest", "edited manifest", "flipped bit", "lost piece"])
def test_a_damaged_newest_one_falls_back_with_a_warning(cells, damage):
    job = cells.bundle(COUNT)
    job.attempt("7n")
    checkpoints = stored(job)
    newest, before, _ = checkpoints.names()
    manifest = checkpoints.path(newest)
    own = checkpoints.manifest(newest).digests() - checkpoints.manifest(before).digests()
    piece = checkpoints.pieces.folder / min(own)
    if damage == "cut manifest":
        manifest.write_text(manifest.read_text()[:200])
    elif damage == "edited manifest":
        manifest.write_text(manifest.read_text().replace('"step": 7', '"step": 8'))
    elif damage == "flipped bit":
        piece.write_bytes(bytes([piece.read_bytes()[0] ^ 1]) + piece.read_bytes()[1:])
    else:
        piece.unlink()
    assert result_in(job.finish()) == str(list(range(10)))
    assert job.resumed_at == [6]
    assert f"Checkpoint {newest} is damaged" in job.warnings[0]


def test_a_full_disk_never_costs_the_last_good_one(cells):
    job = cells.bundle("""
        import os
        result = 0
        for i in range(8):
            tick()
            state = os.urandom(3_000_000 if i in (4, 5) else 100)
            result += i
    """)
    # A real file system of 2 MB, in a mount namespace of its own. The kill may or may not catch
    # a write, so between the attempts the disk is filled as by one that it caught.
    script = """mount -t tmpfs -o size=2m small "$0" || exit
    FATE="7" "$@"
    cat /dev/zero > "$0/checkpoints/pieces/.cut-off.tmp"
    "$@"
    """
    job.run.mkdir()
    unshare = [parts.program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        parts.missing("user namespaces are switched off")
    done = subprocess.run(
        [*unshare, "sh", "-c", script, job.run, *job.command], capture_output=True, text=True
    )
    assert "No space left on device. The last good one is kept" in done.stdout
    assert "Resuming from step 4 " in done.stdout
    assert result_in(done.stdout) == "28"


def test_the_runner_caches_no_bytecode_which_a_full_disk_could_cut_short(cells, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    job = cells.bundle("""
        result = 0
        for i in range(8):
            tick()
            result += i
    """)
    assert job.attempt("4")
    assert not list(job.run.parent.rglob("*.pyc"))
    assert result_in(job.finish()) == "28"
    assert "Resuming from step" in job.output


def test_sigterm_from_outside_finishes_the_step_saves_and_leaves(cells, tmp_path):
    began, proceed = tmp_path / "began", tmp_path / "proceed"
    job = cells.bundle(
        f"""
        import os, time
        result = []
        for i in range(4):
            if i == 2:
                open({str(began)!r}, "w").close()
                os.system("until [ -e '{proceed}' ]; do sleep 0.01; done; sleep 0.2")
            result.append(i)
    """,
        every="1h",
    )
    with started(job) as process:
        until(began.exists)
        process.terminate()
        proceed.touch()
        assert process.wait() == LEFT_ON_NOTICE
    assert result_in(job.finish()) == "[0, 1, 2, 3]"
    assert job.resumed_at == [3]


def test_an_older_attempt_that_is_still_alive_cannot_commit(cells):
    assert_an_old_attempt_cannot_commit(cells)


def test_an_attempt_that_is_replaced_just_after_its_fence_cannot_commit(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    with pytest.raises(FileNotFoundError):
        checkpoints.commit("final", Checkpoint(1), fence=checkpoints.shut_out_older_attempts)
    assert not checkpoints.finished()


def test_starting_a_finished_job_does_nothing(cells):
    job = cells.bundle(COUNT)
    job.finish()
    assert job.attempt() == 0
    assert job.output.count("RESULT") == len(job.events("start")) == 1


BIG = """
    import numpy as np
    data, weights = np.arange(4e6), np.zeros(1 << 18)
    for i in range(8):
        tick()
        weights += 1
        if i == 5: memoryview(data)[2_000_000] = -1.0
    result = float(data.sum()), float(weights.sum())
"""


def test_data_that_does_not_change_is_stored_once_and_a_hidden_write_is_seen(cells):
    job = cells.assert_exact(BIG, fate="7n", keep=20)
    size = sum(path.stat().st_size for path in stored(job).pieces.folder.iterdir())
    assert size < 2 * 32e6 + 10 * 2.2e6


def test_data_that_does_not_change_is_not_copied(cells):
    if not PageWatch().available:
        parts.missing("userfaultfd's write protection (Linux 6.7) is not available")
    job = cells.bundle(BIG)
    job.finish()
    large = [event["step"] for event in job.events("checkpoint") if event["copied"] > 3e6]
    assert large[:2] == [1, 6]


def test_files_that_the_job_writes_survive_and_repeat_no_line(cells, tmp_path):
    outside = tmp_path / "outside.log"
    outside.write_text("from before\n")
    job = cells.bundle(f"""
        import csv, logging, os
        logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
        kept_open = open("kept.txt", "w")
        with open("table.csv", "w", newline="") as file:
            table = csv.writer(file)
            for i in range(6):
                with open("appended.txt", "a") as log: print(i, file=log)
                with open({str(outside)!r}, "a") as log: print(i, file=log)
                print(i, file=kept_open, flush=True); table.writerow([i]); logging.info(i)
                os.makedirs("models", exist_ok=True)
                with open(f"models/{{i}}.pt", "w") as model: model.write(str(i))
                if i: os.remove(f"models/{{i - 1}}.pt")
                tick()
        result = 0
    """)
    job.finish("3 3 1n 2")
    lines = list("012345")
    for name in ("appended.txt", "kept.txt", "table.csv", "train.log"):
        assert (job.work / name).read_text().split() == lines
    assert outside.read_text().splitlines() == ["from before", *lines]
    assert os.listdir(job.work / "models") == ["5.pt"]
    assert max(job.resumed_at) > 1


def test_a_file_that_is_read_line_by_line_goes_on(cells):
    cells.assert_exact("""
        import csv, sqlite3
        with open("rows.csv", "w") as file: file.write("a,b\\n1,é\\n2,y\\n3,z\\n")
        db = sqlite3.connect("rows.db"); db.execute("create table t (a)")
        with open("rows.csv") as file:
            for row in csv.DictReader(file):
                tick(); db.execute("insert into t values (?)", [row["b"]]); db.commit()
        result = db.execute("select * from t").fetchall()
    """)


def test_kills_at_any_instant_of_a_write(cells):
    code = """
        import numpy as np
        weights = np.zeros(1 << 19)
        for i in range(150):
            weights += np.random.default_rng(i).random(len(weights))
        result = weights[::50_000].tolist()
    """
    job = cells.bundle(code)
    for attempt, delay in enumerate([0, 0.002, 0.005, 0.009, 0.014, 0.02], 1):
        with started(job):
            events = job.run / f"attempts/{attempt}/events.jsonl"
            saved = '"event": "checkpoint"'
            until(lambda path=events, saved=saved: path.exists() and saved in path.read_text())
            time.sleep(delay)
    assert result_in(job.finish()) == cells.plainly(code)
    assert job.resumed_at[0] >= 6
    assert job.warnings == []
