"""A job on a cluster that shares no folder with the notebook."""

import os
import shutil

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import command, configure, queue
from rigs.unwatched import Unwatched

from jupyter_preempt import PreemptError
from jupyter_preempt.store.jobs import Store

pytestmark = [pytest.mark.confined, pytest.mark.usefixtures("login")]


def test_the_laptop_is_shut_while_the_job_is_preempted_and_ends(login, gated):
    job = gated.queue(partition="testpreempt", every="1h")
    assert login.cluster.queue()
    alone = Unwatched(job, login.cluster)
    login.stop()
    home = Store().root
    home.rename(away := home.with_name("away"))
    alone.reaches()
    login.cluster.take_all_nodes(1)
    alone.reaches(attempt=2)
    gated.gate.touch()
    assert alone.leaves_the_queue() == ["evicted", "succeeded"]
    away.rename(home)
    assert "Cannot reach cluster" in terminal.show("job")["message"]
    login.start()
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]


def test_files_modules_and_secrets_travel_and_the_laptops_environment_does_not(
    login, kernel, folder
):
    (folder / "helper.py").write_text("def read(name): return open(name).read()")
    (folder / "in.txt").write_text("in")
    (folder / "unnamed").touch()
    (folder / ".private").touch()
    kernel.run("import os, helper", "%env API_TOKEN=hf_abcdefghijklmnopqrstuvwxyz012345678")
    cell = """
    open('out.txt', 'w').write(helper.read('in.txt'))
    result = len(os.environ['API_TOKEN']), os.getenv('JUPYTER_DATA' + '_DIR'), sorted(set(os.listdir()) - {'__pycache__'})
    """
    job = kernel.finish(cell)
    assert (
        result_in(job.logs())
        == "(38, None, ['artifacts', 'helper.py', 'in.txt', 'out.txt', 'unnamed'])"
    )
    job.pull()
    assert (folder / "out.txt").read_text() == "in"
    far = login.home / ".jupyter-preempt"
    (holder,) = [p for p in far.rglob("*") if p.is_file() and b"hf_abcdef" in p.read_bytes()]
    assert (holder.parent.name, holder.stat().st_mode & 0o777) == ("secrets", 0o600)
    terminal.preempt("rm", job.id)
    assert not [*far.glob("jobs/*"), *far.glob("secrets/*")]


def test_a_job_moves_to_the_cluster_and_back(gated):
    job = gated.queue(on="local", every="1h")
    for attempt, profile in enumerate(("far", "local"), 1):
        terminal.reaches(job, (job.status()["progress"]["step"]) + 10, attempt)
        job.cancel()
        job.resume(on=profile)
    first, second, third = gated.assert_exact(job)
    assert (first["last_step"], second["last_step"]) == (second["first_step"], third["first_step"])


def test_from_and_after_use_results_that_are_on_the_cluster(kernel):
    kernel.run("seen = []")
    kernel.finish("for i in range(3): seen.append(i)\nresult = 0", "--name first")
    longer = kernel.finish(
        "for i in range(5): seen.append(i)\nresult = seen", "--name longer --from first"
    )
    assert "Resuming from step 3" in longer.logs()
    assert result_in(kernel.finish("result = sum(seen)", "--after longer").logs()) == "10"


@pytest.mark.soak
def test_data_is_sent_once_and_what_only_the_cluster_has_is_read_there(login, folder):
    (folder / "images/cats").mkdir(parents=True)
    (folder / "images/cats/1").write_text("cat")
    (login.home / "corpus").write_text("dog")
    line = [
        "--data",
        "images",
        "--data",
        "~/corpus:sets/text",
        "--wait",
        "--",
        "cat",
        "images/cats/1",
        "sets/text",
    ]
    assert "catdog" in terminal.preempt("submit", *line)
    (sent,) = login.home.glob(".jupyter-preempt/data/*/images/cats/1")
    before = sent.stat().st_ino
    assert "catdog" in terminal.preempt("submit", *line)
    assert sent.stat().st_ino == before and len(list(login.home.rglob("cats"))) == 1
    assert "here or on cluster" in terminal.preempt(
        "submit", "--data", "nope", "--", "true", status=1
    )


def test_workdir_may_have_variables_and_setup_has_module(login):
    configure('workdir = "$HOME/it\'s $(x) 100%j"', 'setup = ["module load gcc"]')
    job = terminal.succeeds(command("bash", "-c", "echo $LOADED; pwd"))
    assert job.logs().startswith(f":gcc\n{login.home}/it's $(x) 100%j/jobs/{job.id}/")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('workdir = "$NO_SUCH/x"', "NO_SUCH is not set"),
        ('workdir = "/usr"', "Cannot use /usr on cluster"),
        ('python = "/no/python"', "not a Python 3.9 or later on cluster"),
    ],
)
def test_a_profile_that_cannot_work_there_is_refused(line, message):
    configure(line)
    with pytest.raises(PreemptError, match=message):
        queue("x = 1")


def test_a_damaged_result_is_made_again(login):
    job = terminal.succeeds(
        queue("big = [str(i) for i in range(3)]\nfor i in range(3): big.append(i)")
    )
    shutil.rmtree(login.home / ".jupyter-preempt/jobs" / job.id / "checkpoints/pieces")
    assert "are damaged" in terminal.preempt("pull", job.id, status=1)
    job.resume()
    assert terminal.succeeds(job).pull("big")["big"] == ["0", "1", "2", 0, 1, 2]


def test_workdir_with_no_host_is_for_nodes_that_do_not_see_the_store(login, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(login.cluster.conf))
    configure("[profiles.slurm]", f'workdir = "{tmp_path}/shared"')
    job = terminal.succeeds(queue("import os; cwd = os.getcwd()", on="slurm"))
    assert job.pull("cwd")["cwd"] == os.path.realpath(f"{tmp_path}/shared/jobs/{job.id}/work")
