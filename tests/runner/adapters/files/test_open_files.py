"""Readers and writers that stay open across a loop end with what they have in a plain run."""

import ast
import gzip
import subprocess
import sys
import zipfile

import pytest
from rigs import open_files, parts, terminal
from rigs.bundles import SHOW, result_in
from rigs.jobs import command
from rigs.open_files import (
    ALL,
    IN_A_CELL,
    IN_A_LIBRARY,
    IN_PREEMPT_LOOP,
    LIBRARIES,
    NOT_FOR_PREEMPT_LOOP,
    STANDARD,
    STANDARD_READERS,
)

from jupyter_preempt.formats.folder_plan import WRITERS

LOOPS = {"cell": IN_A_CELL, "library": IN_A_LIBRARY, "preempt.loop": IN_PREEMPT_LOOP}
# Each kill comes after a step that no checkpoint holds.
KILL_AND_NOTICE = "6 1n"


def literal_result(output):
    return ast.literal_eval(result_in(output))


def uses_for(loop, uses=ALL):
    return uses if loop == "preempt.loop" else {**uses, **NOT_FOR_PREEMPT_LOOP}


@pytest.mark.parametrize(
    "loop", ["cell", "library", pytest.param("preempt.loop", marks=pytest.mark.soak)]
)
def test_they_resume_after_a_kill_and_a_notice(cells, tinylib, loop):
    open_files.assert_exact(cells, uses_for(loop), KILL_AND_NOTICE, LOOPS[loop])


def test_preempt_loop_need_not_be_given_them(cells):
    uses = {name: ALL[name] for name in ("gzip", "sqlite with a WAL", "log", "sqlite cursor")}
    open_files.assert_exact(cells, uses, KILL_AND_NOTICE, IN_PREEMPT_LOOP)


@pytest.mark.soak
@pytest.mark.parametrize("loop", LOOPS)
def test_they_resume_after_every_step(cells, tinylib, loop):
    open_files.assert_exact(cells, uses_for(loop), "1n ...", LOOPS[loop], every=1)


@pytest.mark.soak
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("python", ["python3.9", "python3.14"])
def test_the_standard_library_s_resume_on_other_pythons(cells, tinylib, python, loop):
    uses = uses_for(loop, {**STANDARD, **STANDARD_READERS})
    open_files.assert_exact(cells, uses, "6 1n 4", LOOPS[loop], parts.tool(python))


@pytest.mark.soak
@pytest.mark.parametrize("loop", ["cell", "library"])
def test_a_workbook_resumes(cells, tinylib, loop):
    open_files.assert_exact(cells, {"excel": open_files.EXCEL}, "6 1n 4", LOOPS[loop])


@pytest.mark.soak
def test_a_command_that_has_called_us_before_it_opens_them_resumes(folder, tmp_path):
    start = "import jupyter_preempt as preempt\nfrom fate import tick"
    rest = open_files.the_rest(ALL, IN_PREEMPT_LOOP)
    script = f"{start}\n{open_files.set_up(ALL)}\n{rest}\nprint('RESULT', result)"
    (folder / "fill.py").write_text(script)
    (tmp_path / "plain").mkdir()
    plain = subprocess.check_output([sys.executable, folder / "fill.py"], cwd=tmp_path / "plain")
    job = terminal.succeeds(command("env", "python", "fill.py", every=2, env=["FATE=6 1n"]))
    assert literal_result(job.logs()) == literal_result(plain.decode())
    assert job.logs().count("Resuming from") == 2 and not job.status()["warnings"]


@pytest.mark.soak
def test_a_long_record_of_calls_is_kept_in_files_until_the_writer_is_closed(cells):
    job = cells.assert_exact(
        f"""
        import glob, hashlib, os, random, pyarrow as pa
        recorded = set()
        with pa.ipc.new_file("big.arrow", pa.schema({{"row": pa.binary()}})) as writer:
            for i in range(6):
                writer.write(pa.table({{"row": [random.Random(i).randbytes(3 << 20)]}})); tick()
                recorded.update(glob.glob("{WRITERS}/*/*"))
        assert len(recorded) == 3 or "JUPYTER_PREEMPT_ATTEMPT" not in os.environ
        result = hashlib.md5(open("big.arrow", "rb").read()).hexdigest()
        """,
        fate="5",
    )
    assert job.resumed_at[0] >= 3
    assert not list(job.work.glob(f"{WRITERS}/*"))


@pytest.mark.soak
def test_a_pull_opens_none_of_them(kernel, folder):
    job = kernel.finish(f"{open_files.set_up(ALL)}\n{IN_A_CELL}")
    kernel.run(f"%preempt pull {job.id}")
    assert kernel.value("parquet.closed, h5.closed, zipped.fp is None, env.closed") == (True,) * 4
    assert gzip.decompress((folder / "rows.gzip").read_bytes())


def test_a_writer_that_the_cell_leaves_open_is_completed(cells):
    job = cells.bundle("""
        import gzip, zipfile
        rows, archive = gzip.open("rows.gz", "wt"), zipfile.ZipFile("a.zip", "w")
        for result in range(3):
            rows.write(str(result)); archive.writestr(str(result), "")
    """)
    job.finish()
    assert gzip.decompress((job.work / "rows.gz").read_bytes()) == b"012"
    assert zipfile.ZipFile(job.work / "a.zip").namelist() == ["0", "1", "2"]


def test_those_of_the_kernel_go_on_in_the_job_and_leave_its_files_alone(kernel, folder):
    names = ["plain", "gzip", "zip", "tar", "sqlite", "log", "rotating log", "text, by next"]
    uses = {name: ALL[name] for name in names}
    uses.update(hdf5=LIBRARIES["hdf5"], wave=NOT_FOR_PREEMPT_LOOP["wave"])
    kernel.run(open_files.set_up(uses), "step(20)")
    job = kernel.finish(open_files.the_rest(uses), fate=KILL_AND_NOTICE)
    for log in ("anew.log", "rotated.log"):
        assert (folder / log).read_text().count("\n") == 1
    assert job.logs().count("Resuming from") == 2 and not job.status()["warnings"]
    here = kernel.run(open_files.the_rest(uses) + SHOW)
    assert literal_result(job.logs()) == literal_result(here.text)
