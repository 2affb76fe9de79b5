"""Options and notebooks as people type them who are used to a cluster, or to Jupyter."""

import pytest
from rigs import lab, terminal
from rigs.jobs import record_of

import jupyter_preempt as preempt
from jupyter_preempt.commands import line
from jupyter_preempt.commands.slurm_habits import Directives, translate


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-p gpu -c4 -t 90", "--partition=gpu --cpus=4 --time=90m0s"),
        ("-t 1-12 -J run --cpus-per-task 2", "--time=1-12:00:00 --name=run --cpus=2"),
        ("--gres=gpu:a100:2", "--gpus=a100:2"),
        ("--gres gpu:a100 --gres=gpu --gres=nvme:1", "--gpus=a100:1 --gpus=1 --sbatch=--gres=nvme:1"),
        ("--name -p -- python -c 1", "--name -p -- python -c 1"),
    ],
)  # fmt: skip
def test_sbatchs_spellings(typed, meant):
    assert translate(typed.split(), {"--name"}) == meant.split()


def test_sbatch_lines():
    lines = ["-p gpu --mem=16000  # for now", "--time 30:00", "-J run", "--exclusive", "-o x.log"]
    found = Directives("".join(f"#SBATCH {text}\n" for text in lines) + "##SBATCH -c 9\nx = 1")
    resources = {"mem": 16000 << 20, "time": 1800}
    assert found.options(True) == {**resources, "partition": "gpu", "sbatch": ["--exclusive"]}
    assert (found.name, found.options(False)) == ("run", resources)
    assert "--output, --partition, --exclusive" in found.notes(False)[0]
    with pytest.raises(preempt.PreemptError, match="In an #SBATCH line: Cannot read `lots`"):
        Directives("#SBATCH -c lots")


def test_a_dollar_sign_fills_in_a_variable_as_in_a_shell(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/s")
    typed = """$n "it's ${n}x" '$n' $$n $SCRATCH/{n} -- sh -c "echo $n" # $nothing"""
    filled = ["a b", "it's a bx", "$n", "$n", "/s/a b", "--", "sh", "-c", "echo $n"]
    assert line.split(typed, {"n": "a b"}) == filled
    with pytest.raises(preempt.PreemptError, match="Did you mean `name`"):
        line.split("$nmae", {"name": 1})


def test_a_cell_as_a_cluster_user_writes_it(new_kernel):
    kernel = new_kernel()
    assert "--max-restarts" in kernel.run("%%preempt_submit --help").text
    assert "no code" in kernel.refuses("%%preempt_submit")
    kernel.run("title = 'my run'")
    kernel.run(
        "%%preempt_submit -J $title \\\n  -c 2 \\\n  -t 10\n#SBATCH -c 1 --mem=2G -p gpu\n1 / 0"
    )
    job = preempt.job("my run")
    spec = record_of(job).spec
    assert (spec.cpus, spec.time, spec.mem, spec.partition) == (2, 600, 2 << 30, None)
    assert job.wait(60) == "failed" and job.status()["failure"]["place"].endswith("line 5")
    typed = "%%preempt_submit --max-r"
    kernel.client.complete(typed)
    while (reply := kernel.client.get_shell_msg(timeout=30))["msg_type"] != "complete_reply":
        pass
    found = reply["content"]
    assert [typed[: found["cursor_start"]] + match for match in found["matches"]] == [
        f"{typed}estarts"
    ]


def test_a_notebook_file_may_have_what_jupyter_runs(folder):
    lab.write_notebook(
        folder / "all.ipynb",
        "%load_ext jupyter_preempt",
        "\n    a = 1\n    b = a + 1",
        "pip --version",
        "mkdir made",
        "%%writefile made/given.txt\nit's here",
        "%%bash\ncp made/given.txt made/copy.txt",
        "%%capture quiet\nprint('hidden')",
        "%%preempt_submit --name other \\\n  --every 5\n#SBATCH --cpus-per-task=2\nenv = b * 2",
        "if env:\n    %preempt pull other \\\n        env",
        "env",
        "result = env, open('made/copy.txt').read(), quiet.stdout",
    )
    terminal.preempt("submit", "all.ipynb")
    job = terminal.succeeds(preempt.job("all"))
    assert job.pull("result")["result"] == (4, "it's here\n", "hidden\n")
    assert "pip " in job.logs() and "hidden" not in job.logs() and record_of(job).spec.cpus == 2
    assert "without the options of its magic: --name other --every 5" in " ".join(
        job.status()["notes"]
    )


def test_each_cell_of_a_notebook_file_ends_its_figures_and_shows_its_last_line(folder):
    lab.write_notebook(
        folder / "plots.ipynb",
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
        "7 * 5\n7 * 6  # Shown.",
        "class Shy:\n    def __repr__(self): return 1 / 0\nShy()",
        "plt.plot([2, 1])\nlines = len(plt.gca().lines)",
    )
    assert "end_cell" not in terminal.preempt("submit", "plots.ipynb")
    assert terminal.succeeds(preempt.job("plots")).pull("lines")["lines"] == 1
    shown = preempt.job("plots").logs().split()
    assert "42" in shown and "35" not in shown and "Line2D" not in str(shown) and "Shy" in shown
