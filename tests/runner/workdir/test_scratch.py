"""Running on a node's own disk, which an eviction takes with it."""

import http.server
import threading

import pytest
from rigs import terminal
from rigs.jobs import command, configure, folder_of, on_backends, queue
from rigs.waiting import until


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "node disk"


@pytest.fixture
def scratch(laptop, backend, disk):
    # As on many clusters, the path is another in each attempt.
    configure(
        "scratch = true",
        f"""setup = ['export SLURM_TMPDIR="{disk}/$$"; mkdir -p "$SLURM_TMPDIR"']""",
    )


@on_backends("local", "slurm", "far")
def test_a_cell_keeps_its_files_and_paths_when_the_disk_changes(scratch, disk, folder, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a").write_text("a")
    code = """
import os, pathlib, signal
out, lasting = pathlib.Path(os.environ["ARTIFACTS_DIR"]), os.environ["PERSISTENT_ARTIFACTS_DIR"]
many, text = [os.path.abspath("input/a")] * 100, os.path.abspath("log")
log, places = open(text, "a"), set()
for i in range(6):
    (out / f"{i}").write_text(open(many[i]).read()); print(i, file=log, flush=True)
    places.add(os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath("input")))))
    if i == 3 and os.environ["JUPYTER_PREEMPT_ATTEMPT"] == "1": os.kill(os.getpid(), signal.SIGKILL)
log.close(); open(lasting + "/direct", "w").close(); same = os.path.samefile(text, "log")
"""
    job = terminal.succeeds(queue(code, every=1, data=f"{tmp_path}/set:input"))
    pulled = job.pull("places", "same")
    assert (
        pulled["same"] and [place.startswith(str(disk)) for place in pulled["places"]] == [True] * 2
    )
    assert sorted(path.name for path in (folder / "artifacts").iterdir()) == [*"012345", "direct"]
    assert (folder / "log").read_text().split() == [*"012345"]
    assert not list(disk.glob("*/*")) and not job.status()["warnings"]


@on_backends("local", "slurm", "far")
def test_a_project_runs_as_it_is_and_its_artifacts_are_safe_before_it_ends(
    scratch, disk, folder, tmp_path
):
    files = {
        "data/numbers": "3",
        "artifacts/earlier": "4",
        "lib/install_env.sh": "mkdir -p venv; touch venv/pyvenv.cfg; export READY=yes\nexit 0",
        "code/main.py": f"""
import os, pathlib, time
out, lasting = (pathlib.Path(os.environ[n + "ARTIFACTS_DIR"]) for n in ("", "PERSISTENT_"))
assert os.getcwd().startswith({str(disk)!r}) and os.environ["READY"] == "yes"
if not (out / "model").exists():
    (out / "model").write_text(open("data/numbers").read() + (out / "earlier").read_text())
    while not (lasting / "model").exists(): time.sleep(0.05)
    half = open(out / "model", "w"); half.write("half"); half.flush()
    (out / "marker").touch()
    while not (lasting / "marker").exists(): time.sleep(0.05)
    print("copied"); time.sleep(100)
(out / "result").write_text((out / "model").read_text())
""",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    job = command("env", "python3", "code/main.py")  # Not tracked, so it starts again.
    until(lambda: "copied" in job.logs(), what=job.logs)
    terminal.preempt("evict", job.id)
    terminal.succeeds(job).pull()
    assert (folder / "artifacts/result").read_text() == "34"
    assert not (folder / "venv").exists()


def test_a_file_that_the_command_removes_goes_from_the_lasting_copy_too(disk, folder):
    configure("[profiles.local]", f'scratch = "{disk}"')
    script = 'echo 1 > artifacts/old; until [ -e "$PERSISTENT_ARTIFACTS_DIR/old" ]; do sleep 0.1; done; mv artifacts/old artifacts/new'
    terminal.succeeds(command("bash", "-c", script)).pull()
    assert [path.name for path in (folder / "artifacts").iterdir()] == ["new"]


def test_a_projects_failing_script_fails_the_job(folder):
    for name in ("code", "lib"):
        (folder / name).mkdir()
    (folder / "lib/install_env.sh").write_text("echo no such module; exit 3")
    job = command("echo", "ran")
    assert job.wait(60) == "failed" and "ran" not in job.logs()


def test_data_that_changes_under_a_job_is_reported(gated, folder):
    (folder / "set").write_text("1")
    job = gated.queue(data="set")
    terminal.reaches(job)
    assert not list(folder_of(job).bundle.folder.rglob("set"))
    (folder / "set").write_text("12")
    terminal.preempt("evict", job.id)
    gated.assert_exact(job)
    assert "has changed since the job began" in job.status()["warnings"][0]


def test_data_at_an_address_is_fetched_once():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/a.csv" else 404)
            self.end_headers()
            self.wfile.write(b"1,2")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for data, name in ((f"{address}/a.csv", "a.csv"), (f"{address}/a.csv:in/b", "in/b")):
            assert terminal.succeeds(command("cat", name, data=data)).logs() == "1,2"
        assert "404" in terminal.preempt("submit", "--data", f"{address}/b", "--", "true", status=1)
        server.shutdown()
    assert asked == ["/a.csv", "/b"]


@pytest.mark.parametrize("data", ["x:/etc", "x:../up", "https://me:pw@host/x", "/"])
def test_a_bad_data_option_is_refused(data):
    said = terminal.preempt("submit", "--data", data, "--", "true", status=1)
    assert "Cannot read for --data" in said and "pw" not in said
