"""Files that a job writes by absolute path, across evictions."""

import dataclasses
import os
import shutil
import subprocess

import pytest
from rigs import long_calls
from rigs.bundles import result_in

from jupyter_preempt.formats.exits import LEFT_ON_NOTICE
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.formats.run_settings import RunSettings
from jupyter_preempt.runner.outside import segment_writer
from jupyter_preempt.runner.outside.journal import Journal
from jupyter_preempt.runner.outside.rollback import Rollback


@pytest.fixture
def out(tmp_path, monkeypatch):
    """Stands for a folder on a cluster's scratch disk."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("OUT", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


ROWS = """
import os
for step in range(12):
    with open(os.environ["OUT"] + "/results.csv", "a") as file:
        file.write(f"{step}\\n")
    tick()
result = 0
"""
HISTORY = """
import json, os
path = os.environ["OUT"] + "/history.json"
for step in range(12):
    result = [*json.load(open(path)), step]
    with open(path + ".tmp", "w") as file:
        json.dump(result, file)
    os.replace(path + ".tmp", path)
    tick()
"""


def rows(*numbers):
    return "".join(f"{number}\n" for number in numbers)


def test_a_database_a_memory_map_a_log_and_a_shell_count_each_step_once(cells, out):
    job = cells.bundle(
        """
        import logging, numpy, os, sqlite3
        out = os.environ["OUT"]
        database = sqlite3.connect(out + "/results.db")
        database.execute("pragma journal_mode=wal"); database.execute("create table t(x)")
        total = numpy.memmap(out + "/total.bin", dtype=int, mode="w+", shape=4)
        log = logging.getLogger("train"); log.addHandler(logging.FileHandler(out + "/train.log"))
        for step in range(30):
            database.execute("insert into t values (?)", (step,)); database.commit()
            total += 1
            log.error(step)
            os.system(f"echo {step} >> $OUT/shell.txt")
            tick()
        result = database.execute("select count(*), sum(x) from t").fetchone(), total.tolist()
        """,
        every=5,
    )
    assert result_in(job.finish("8s 9t 4n")) == repr(((30, 435), [30] * 4))
    assert (out / "train.log").read_text() == (out / "shell.txt").read_text() == rows(*range(30))
    assert len(job.resumed_at) == 3 and not job.warnings
    assert not (job.run / "undo").exists()


@pytest.mark.parametrize("trace", ["1", "0"])
def test_rows_that_someone_else_has_added_are_kept_and_named(cells, out, monkeypatch, trace):
    monkeypatch.setenv("JUPYTER_PREEMPT_TRACE", trace)
    job = cells.bundle(ROWS, every=5)
    assert job.attempt("8s") == LEFT_ON_NOTICE
    edited = rows(2, 3, 4, 5, 6, 7, "x")  # Shorter than the job left it, and longer than at step 5.
    (out / "results.csv").write_text(edited)
    job.finish()
    assert (out / "results.csv").read_text() == edited + rows(*range(5, 12))
    assert "results.csv" in job.warnings[-1] and "twice" in job.warnings[-1]


def test_rows_that_another_program_adds_meanwhile_are_kept(cells, out, tmp_path):
    os.mkfifo(tmp_path / "go"), os.mkfifo(tmp_path / "done")
    other = "read _ < go; echo theirs >> $OUT/results.csv; echo > done"
    meet = f"open('{tmp_path}/go', 'w').write('\\n'); open('{tmp_path}/done').read()"
    is_the_moment = "step == 6 and os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '1'"
    job = cells.bundle(ROWS.replace("tick()", f"if {is_the_moment}: {meet}\n    tick()"), every=5)
    with subprocess.Popen(other, shell=True, cwd=tmp_path):
        job.finish("9s")
    assert (out / "results.csv").read_text() == rows(*range(7), "theirs", 7, 8, *range(5, 12))
    assert job.warnings[0].startswith(f"Something else also writes to {out}/results.csv")


def test_a_file_that_someone_else_has_replaced_stays_and_the_jobs_is_beside_it(cells, out):
    (out / "history.json").write_text("[]")
    job = cells.bundle(HISTORY, every=5)
    assert job.attempt("8s") == LEFT_ON_NOTICE
    (out / "history.json").write_text('["theirs"]')
    assert result_in(job.finish()) == repr(["theirs", *range(5, 12)])
    assert (out / "history.json.at-checkpoint").read_text() == "[0, 1, 2, 3, 4]"
    assert len(job.warnings) == 1 and "history.json.at-checkpoint" in job.warnings[0]


def test_a_change_after_a_checkpoint_on_notice_is_named(cells, out):
    (out / "history.json").write_text("[]")
    job = cells.bundle(HISTORY, every=5)
    assert job.attempt("8n") == LEFT_ON_NOTICE
    (out / "history.json").write_text('["theirs"]')
    job.finish()
    assert job.warnings[0].startswith(f"Something else has changed {out}/history.json")


@pytest.mark.parametrize("may_move", [True, False])
def test_outputs_on_a_lost_machine_come_back_or_are_missed(cells, out, monkeypatch, may_move):
    job = cells.bundle(ROWS, every=5)
    if may_move:
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert job.attempt("8s") == LEFT_ON_NOTICE
    shutil.rmtree(job.run / "undo")
    (out / "results.csv").unlink()
    job.finish()
    assert (out / "results.csv").read_text() == rows(*range(0 if may_move else 5, 12))
    gone = f"{out}/results.csv, which the job wrote, has gone. The result may differ."
    assert job.warnings == ([] if may_move else [gone])


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_mapped_file_is_put_back_unless_another_job_maps_it(cells, out, is_shared):
    code = """
        import numpy, os
        counts = numpy.memmap(os.environ["OUT"] + "/counts", dtype="uint8")
        for step in range(12):
            counts[{}] += 1
            tick()
        result = 0
    """
    (out / "counts").write_bytes(bytes(2))
    job = cells.bundle(code.format(0), every=5)
    if is_shared:
        other = cells.bundle(code.format(1))
        subprocess.run([*other.command, "--run", job.run.with_name("other")], check=True)
    with open(out / "counts", "r+b"):  # As the notebook's kernel has it.
        job.finish("8s")
    assert list((out / "counts").read_bytes()) == ([15, 12] if is_shared else [12, 0])
    assert len(job.warnings) == is_shared
    assert [path.read_bytes() for path in job.run.glob("displaced/*")] == [b"\10\0"] * (
        not is_shared
    )


def test_a_job_on_a_pod_says_that_its_outputs_elsewhere_are_not_pulled(cells, out, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(out / "tmp"))
    job = cells.bundle(ROWS)
    settings = job.run.parent / "run.json"
    dataclasses.replace(RunSettings.read(settings), away=True).write(settings)
    job.finish()
    (warning,) = job.warnings
    assert warning.startswith(f"{out}/results.csv is outside the job's folder, so `pull` does not")


def test_a_mapped_input_that_someone_else_rewrites_is_not_put_back(cells, out):
    (out / "train.bin").write_bytes(b"old")
    job = cells.bundle(
        """
        import numpy, os
        tokens = numpy.memmap(os.environ["OUT"] + "/train.bin", dtype="uint8")
        for result in range(12):
            tick()
        """,
        every=5,
    )
    assert job.attempt("8s") == LEFT_ON_NOTICE
    (out / "train.bin").write_bytes(b"new")
    job.finish()
    assert (out / "train.bin").read_bytes() == b"new"
    assert "train.bin" in job.warnings[0]


def test_a_folder_that_the_job_made_goes_with_its_git_folder_and_locks(cells, out):
    job = cells.bundle("""
        import os
        for result in range(3):
            os.makedirs(f"{os.environ['OUT']}/clone{result}/.git")
            open(f"{os.environ['OUT']}/clone{result}/.git/index.lock", "w").close()
            tick()
    """)
    job.finish("2s")
    assert sorted(os.listdir(out)) == ["clone0", "clone1", "clone2"] and not job.warnings


def test_what_is_too_large_to_undo_is_named_before_any_eviction(cells, out):
    with open(out / "best.pt", "wb") as file:
        file.truncate(segment_writer.MOST_KEPT + 1)
    job = cells.bundle(
        "import os\nfor result in range(3): open(os.environ['OUT'] + '/best.pt', 'w')"
    )
    job.finish()
    assert len(job.warnings) == 1
    assert job.warnings[0].startswith(f"A resume cannot undo the job's changes to {out}/best.pt")


def test_ignored_files_are_left_as_they_are(cells, out, monkeypatch):
    monkeypatch.setenv("JUPYTER_PREEMPT_IGNORE_FILES", f"/nowhere: {out}/")
    job = cells.bundle(ROWS, every=5)
    job.finish("8s")
    assert (out / "results.csv").read_text() == rows(*range(8), *range(5, 12))
    assert not job.warnings


def test_a_long_call_finds_the_checkpoints_that_it_had_written_elsewhere(cells, out):
    job = cells.bundle("""
        import os, time
        for step in range(2): pass
        path = os.environ["OUT"] + "/checkpoint-5"
        result = os.path.exists(path), os.path.exists(path + "/../half.txt")
        if not result[0]:
            os.mkdir(path); open(path + "/state", "w").close(); open(path + "/../half.txt", "w").close()
            os.utime(path + "/state", (time.time() + 60,) * 2)  # As if the call had taken that long.
        tick()
    """)
    assert result_in(job.finish("1s")) == repr((True, False))
    assert "finds the checkpoints that it had written" in job.warnings[0]


def test_a_call_that_goes_on_from_inside_does_not_find_its_later_ones(cells, out):
    code = """
def save(number):
    path = f"{os.environ['OUT']}/{number}.ckpt"
    found = len(os.listdir(os.environ["OUT"]))
    open(path, "w").close()
    os.utime(path, (time.time() + 60,) * 2)  # As if the call had taken that long.
    work()
    return found
result = lib.each(save, range(40))
"""
    job = cells.bundle(f"import os\n{long_calls.HEAD}{code}", every="2s")
    assert result_in(job.finish("1n 5")) == str(list(range(40))) and not job.warnings


def test_a_rollback_that_is_killed_goes_on_where_it_was(out, tmp_path, monkeypatch):
    paths = [out / name for name in "abc"]
    for path in paths:
        path.write_text("before")
    journal = Journal(tmp_path / "1-0-tracer", pytest.fail)
    for path in paths:
        ended = journal.cut(str(path), 0)
        path.write_text("after the mark")
        ended(0)
    journal.close()

    def roll_back():
        rollback = Rollback(RunLayout(tmp_path), lambda change: False, ())
        rollback.run([tmp_path / "1-0-tracer"])
        return rollback.left

    def killed_in_the_second(path, mode):
        if path == str(paths[1]):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "chmod", killed_in_the_second)
        roll_back()
    assert [path.read_text() for path in paths] == ["after the mark", "before", "before"]
    assert roll_back() == {}
    assert [path.read_text() for path in paths] == ["before"] * 3
