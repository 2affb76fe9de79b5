"""The file tracer with no privileges, and what a job does without it."""

import os
import shutil
import subprocess
import sys

import pytest
from rigs import parts, terminal
from rigs.bundles import result_in
from rigs.file_programs import make_tree, tree_of
from rigs.jobs import command, queue

VANDAL = """
import ctypes, os, shutil
big = "b" + "ig"
for step in range(4):
    if step == 2:
        libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
        libc.fclose(ctypes.c_void_p(libc.fopen(f"{big}/a.txt".encode(), b"w")))
        os.system(f"echo job >> {big}/b.txt")
        shutil.rmtree(big + "/in")
    tick()
sizes = [os.path.getsize(f"{big}/{name}.txt") for name in "ab"]
result = sizes, sorted(os.listdir(big)), os.path.islink(big)
"""
VANDALISED = repr(([0, 34], ["a.txt", "b.txt", "c.bin", "link.txt", "weights"], False))


@pytest.fixture
def originals(folder):
    make_tree(folder, large=True)
    return tree_of(folder)


def test_it_needs_no_privilege_and_no_user_namespace(cells, folder, originals):
    if not shutil.which("setpriv"):
        parts.missing("setpriv is not installed")
    job = cells.bundle(VANDAL)
    # With no capability, not even root can make a namespace that it could mount anything in.
    no_rights = ["setpriv", "--no-new-privs", *["--bounding-set=-all"] * (os.geteuid() == 0)]
    job.command = [*no_rights, *job.command]
    assert result_in(job.finish("3 2t")) == VANDALISED and not job.warnings
    assert tree_of(folder) == originals
    assert (job.work / "big" / "weights").is_symlink(), "a large input has been copied"


def test_a_command_is_kept_from_the_originals(folder, originals):
    script = "cd b?g && echo job > a.txt && rm -r in && chmod 600 weights && yes | head -1"
    job = terminal.succeeds(command("sh", "-c", script))
    assert job.logs().split() == ["y"]
    assert tree_of(folder) == originals and (folder / "big/weights").stat().st_mode & 0o044
    job.pull()
    assert (folder / "big/a.txt").read_text() == "job\n" and not (folder / "big/in").exists()


def test_members_of_a_sweep_do_not_meet(folder, originals):
    script = 'cd b?g; echo "$n" >> a.txt; sleep 1; tail -n 2 a.txt'
    terminal.preempt("submit", "--name", "s", "--sweep", "n=1,2", "--", "sh", "-c", script)
    terminal.preempt("wait", "s")
    logs = sorted(path.read_text() for path in folder.parent.glob("*/jobs/*/attempts/1/output.log"))
    assert logs == ["big/a.txt\n1\n", "big/a.txt\n2\n"]
    assert tree_of(folder) == originals


def test_a_change_that_cannot_be_redirected_fails_with_the_cause(cells, folder, originals):
    job = cells.bundle("""
        import os
        try:
            os.fchmod(os.open("b" + "ig/a.txt", os.O_RDONLY), 0o755)
        except OSError as error:
            result = error.strerror
    """)
    assert result_in(job.finish()) == "'Read-only file system'"
    assert "big/a.txt while it has the original open" in job.warnings[0]
    assert tree_of(folder) == originals


def test_a_job_that_deletes_another_jobs_folder_harms_no_original(cells, folder, originals):
    other = cells.bundle("import os\nresult = os.kill(os.getpid(), 9)")
    other.attempt()
    assert (other.work / "big").is_symlink()
    cells.bundle(f"import shutil\nresult = shutil.rmtree('{other.run}')").finish()
    assert not other.run.exists() and tree_of(folder) == originals


def test_a_job_that_uses_a_file_by_both_names_says_so(cells, folder):
    (folder / "results.csv").write_text("old")
    job = cells.bundle(
        f"print(1, file=open('{folder}/results.csv', 'w'))\nresult = open('results.csv')"
    )
    job.finish()
    assert job.warnings[0].startswith("The job uses results.csv both by a relative path")


def test_where_ptrace_is_refused_the_job_gets_copies(cells, folder, originals):
    if not shutil.which("strace"):
        parts.missing("strace is not installed")
    job = cells.bundle(VANDAL)
    job.command = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=ptrace",
        "-o",
        os.devnull,
        *job.command,
    ]
    assert result_in(job.finish("3")) == VANDALISED
    assert "because this machine does not allow ptrace" in job.warnings[0]
    assert tree_of(folder) == originals


def test_with_no_tracer_what_is_left_out_is_named_and_is_not_deleted_by_a_pull(folder):
    with open(folder / "huge", "wb") as file:
        file.truncate(3 << 30)
    job = terminal.succeeds(queue("for x in range(2): pass", env={"JUPYTER_PREEMPT_TRACE": "0"}))
    assert "are left out: huge." in job.status()["warnings"][0]
    job.pull()
    assert (folder / "huge").exists()


def test_a_job_that_needs_ptrace_itself_starts_again_without_the_tracer(cells):
    asks = "import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))"  # As under a debugger.
    job = cells.bundle(f"""
        import subprocess
        result = subprocess.check_output([{sys.executable!r}, "-c", {asks!r}])
    """)
    assert result_in(job.finish()) == repr(b"0\n")
    assert len(job.events("start")) == 2 and "does not work under" in job.warnings[0]


def test_a_suspended_job_stays_suspended(cells):
    job = cells.bundle("import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)\nresult = 1")
    with subprocess.Popen(job.command, stdout=subprocess.PIPE, text=True) as monitor:
        with pytest.raises(subprocess.TimeoutExpired):
            monitor.wait(2.5)
        while monitor.poll() is None:
            for started in job.events("process"):
                subprocess.run(["kill", "-CONT", str(started["pid"])], capture_output=True)
        assert result_in(monitor.stdout.read()) == "1"
