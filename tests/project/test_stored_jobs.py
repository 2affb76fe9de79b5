"""The jobs that a release stored are pulled, resumed and edited. The archive is never made again.

A resume runs the job's own runner under today's supervisor. With `--from`, today's runner reads the
old checkpoint. Each kind of job has one test, so that its kernel imports its libraries once.
"""

import contextlib
import hashlib
import shutil
import sys
import tarfile
from pathlib import Path

import psutil
import pytest
import tomlkit
from rigs import terminal
from rigs.jobs import folder_of, shut_the_laptop

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"
NOTEBOOKS = tomlkit.parse((FIXTURES / "format-1-jobs.toml").read_text()).unwrap()
STOP = NOTEBOOKS["stop"]

# For a plain run: where the job was evicted, it notes what the checkpoint has to hold.
NOTE_HALFWAY = f"""
def end_of_step(step, evict=True):
    global halfway
    if step == {STOP}:
        halfway = repr(view(**globals())), open("steps.txt").read()
"""


@pytest.fixture(autouse=True)
def stored(folder):
    Store().prepare()
    with tarfile.open(FIXTURES / "format-1-jobs.tar.gz") as archive:
        archive.extractall(Store().root, filter="data")


class Notebook:
    """`view` defines a function of that name, from variables to the plain values to be compared.

    An outcome is what it gives, with the text of the file that each step appends to.
    """

    def __init__(self, kernel, name, view):
        self._kernel = kernel
        self.setup, self.cell = NOTEBOOKS[name]["setup"], NOTEBOOKS[name]["cell"]
        kernel.run("import jupyter_preempt as preempt", view)

    def _outcome(self, variables):
        # This is not the folder that the jobs were submitted from. So one that goes on `--from` them
        # has their lines in a file of that folder, which `pull` puts under `preempt-ID`.
        files = [*Path().glob("preempt-*/**/steps.txt"), Path("steps.txt")]
        text = "".join(file.read_text() for file in files)
        for file in files:
            file.unlink()
        return self._kernel.value(f"view(**{variables})"), text

    def pull(self, job, *names):
        self._kernel.run(f"pulled = preempt.job({job.id!r}).pull(*{names})")
        return self._outcome("pulled")

    def go_on_from(self, job, cell):
        self._kernel.run(NOTEBOOKS["first"], self.setup)
        said = self._kernel.submit(cell, f"--from {job.id} --name edited").text
        assert f"Going on from step {STOP} of job {job.name}." in said
        return preempt.job("edited")

    def run_plainly(self, cell, setup=None):
        """The outcomes at the step of the eviction, and at the end."""
        self._kernel.run(setup or self.setup, NOTE_HALFWAY, cell)
        return self._kernel.value("eval(halfway[0]), halfway[1]"), self._outcome("globals()")


def assert_no_step_is_repeated(resumed, edited, edited_steps):
    def counts(job):
        return [row["count"] for row in job.metrics() if "count" in row]

    first, second = terminal.succeeds(resumed).status()["attempts"]
    (only,) = terminal.succeeds(edited).status()["attempts"]
    assert first["last_step"] == second["first_step"] == only["first_step"] == STOP
    assert counts(resumed) == list(range(1, 16))
    assert counts(edited) == list(range(STOP + 1, edited_steps + 1))


def assert_goes_on_exactly(notebook, job, names, edit, resume):
    """`edit` is the replacement in the cell that makes it 20 steps, where it was 15."""
    longer = notebook.cell.replace(*edit)
    assert job.state == "stopped"
    halfway = notebook.pull(job, *names)  # The kernel has none of the job's classes yet.
    edited = notebook.go_on_from(job, longer)
    resume()
    assert_no_step_is_repeated(job, edited, 20)
    assert (halfway, notebook.pull(job, *names)) == notebook.run_plainly(notebook.cell)
    assert notebook.pull(edited, *names) == notebook.run_plainly(longer)[1]


def test_a_torch_job_goes_on_from_the_middle_of_an_epoch(kernel):
    view = """
        def view(model, optimizer, schedule, table, column, frozen, order, losses, **others):
            import hashlib
            def exactly(tensor):
                return str(tensor.dtype), tensor.tolist()
            weights = optimizer.param_groups[0]["params"]
            return {
                "model": [type(model).__name__, *map(exactly, model.state_dict().values())],
                "gradients": [exactly(p.grad) for p in model.parameters()],
                "momentum": [exactly(optimizer.state[p]["momentum_buffer"]) for p in weights],
                "rate": (optimizer.param_groups[0]["lr"], schedule.last_epoch),
                "large": [(*t.shape, hashlib.sha256(t.numpy()).hexdigest()) for t in (table, frozen)],
                "shared": (weights[0] is model.layer.weight, column.data_ptr() - table.data_ptr()),
                "steps": (order, losses),
            }
    """
    job = preempt.job("torch")
    assert_goes_on_exactly(
        Notebook(kernel, "torch", view),
        job,
        ["model", "optimizer", "schedule", "table", "column", "frozen", "order", "losses"],
        ("range(3)", "range(4)"),
        lambda: job.resume(python=sys.executable),
    )


def test_a_trainer_goes_on_from_inside_its_call(kernel):
    """This processor may round otherwise than the one that took the first steps.

    So the weights are only close to a plain run's. All else is exact: the batches, the random draws,
    the weights that were stored, and what the two runners make of them here.
    """
    view = """
        def view(model, order=None, **others):
            return [p.tolist() for p in model.parameters()], order
    """
    notebook, job = Notebook(kernel, "trainer", view), preempt.job("trainer")
    assert job.state == "stopped"
    (weights, _), lines = notebook.pull(job, "model")
    assert f"step {STOP} {hashlib.sha256(repr(weights).encode()).hexdigest()}" in job.logs()

    edited = notebook.go_on_from(job, f"{notebook.cell}print('It took', steps, 'steps.')")
    job.resume(python=sys.executable)
    assert_no_step_is_repeated(job, edited, 15)
    assert "It took 15 steps." in edited.logs()
    (weights, order), all_lines = outcome = notebook.pull(job, "model", "order")
    assert notebook.pull(edited, "model", "order") == outcome

    (_, plain_lines), ((plain_weights, plain_order), all_plain) = notebook.run_plainly(
        notebook.cell
    )
    assert (lines, all_lines, order) == (plain_lines, all_plain, plain_order)
    # With and without AVX2 they differ by 5e-7. The learning rate is 1e-2.
    assert flat(weights) == pytest.approx(flat(plain_weights), rel=0, abs=1e-5)


def flat(nested):
    return [x for part in nested for x in flat(part)] if isinstance(nested, list) else [nested]


def test_a_sweep_goes_on_with_the_member_that_stopped(kernel):
    view = """
        def view(walk, strides, generator, order, **others):
            state = generator.get_state()
            return walk.rate, walk.place.tolist(), int(strides.sum()), state[1].tolist(), state[2], order
    """
    notebook, sweep = Notebook(kernel, "sweep", view), preempt.sweep("sweep")
    names = ["walk", "strides", "generator", "order"]
    finished, stopped = preempt.job("sweep-0"), preempt.job("sweep-1")
    assert [(row["rate"], row["state"]) for row in sweep.table()] == [
        (2, "succeeded"),
        (3, "stopped"),
    ]
    assert_goes_on_exactly(
        notebook, stopped, names, ("15", "20"), lambda: sweep.resume(python=sys.executable)
    )
    assert len(finished.status()["attempts"]) == 1
    assert (sweep.best("distance"), sweep.best("distance", highest=True)) == (finished, stopped)
    slower = notebook.setup.replace("rate = 3", "rate = 2")
    assert notebook.pull(finished, *names) == notebook.run_plainly(notebook.cell, slower)[1]


@pytest.mark.confined
def test_a_pod_job_goes_on_on_new_pods(cloud, new_kernel):
    view = """
        def view(tally, order, **others):
            return len(tally.counts), [(at, n) for at, n in enumerate(tally.counts) if n], order
    """
    job = preempt.job("pod")
    assert_goes_on_exactly(
        Notebook(new_kernel(), "pod", view),
        job,
        ["tally", "order"],
        ("15", "20"),
        lambda: job.resume(on="pod"),  # The cloud that its record names is no more.
    )
    assert len(cloud.pods) == 2


@pytest.mark.confined
def test_a_pod_that_has_the_runner_of_format_1_is_still_driven(cloud, gated):
    """Its agent and its restart loop are the old ones, and today's supervisor talks to them."""
    job = gated.queue(name="upgraded", every=5)
    terminal.is_safe(job, 5)
    shut_the_laptop()
    pod = cloud.pod(1)
    for process in list(pod.processes()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("python"):
                process.kill()
    there = pod.job_folder(job) / "pod"
    (there / "runtime.zip").unlink()
    shutil.copytree(folder_of(preempt.job("pod")).bundle.folder / "runtime", there / "runtime")

    terminal.reaches(job, attempt=2)
    restart_loop = there / "runtime/jupyter_preempt/runner/pod/steward.py"
    assert restart_loop.exists() and not (there / "runtime.zip").exists()
    terminal.preempt("evict", job.id)
    terminal.reaches(job, attempt=3)
    assert len(gated.assert_exact(job)) == 3
    assert cloud.released == cloud.pods == [pod]
