import re
import shutil
import subprocess
from pathlib import Path

import pytest
from rigs import parts, terminal
from rigs.jobs import command, configure, folder_of, queue, record_of
from rigs.waiting import until

from jupyter_preempt import PreemptError
from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.formats.run_layout import RunLayout

pytestmark = pytest.mark.confined


@pytest.fixture(autouse=True)
def profile(cluster):
    configure('default = "slurm"', "[profiles.slurm]")


def test_every_option_reaches_slurm_whatever_the_sites_defaults(cluster, gated, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "normal")
    monkeypatch.setenv("SQUEUE_STATES", "PD")
    monkeypatch.setenv("SLURM_EXPORT_ENV", "NONE")
    name, comment = 'a "b" \\ #c', "it's # 100%"
    options = {"gpus": "a100:1", "cpus": 2, "mem": "1G", "time": "90m", "constraint": "old|new"}
    sbatch = [f"--comment={comment}", "--nice 5"]
    job = gated.queue(name=name, partition="scavenger", account="lab", sbatch=sbatch, **options)
    terminal.reaches(job)
    said = cluster.run("scontrol", "show", "job", job.status()["queue"]["id"])
    for expected in (
        *(
            f"JobName={name}\n",
            f"Comment={comment}",
            "Partition=scavenger",
            "Account=lab",
            "Nice=5",
        ),
        *(
            "gpu:a100:1",
            "CPUs/Task=2",
            "MinMemoryNode=1G",
            "TimeLimit=01:30:00",
            "Features=old|new",
        ),
    ):
        assert expected in said
    assert 5000 < job.status()["queue"]["time_left"] <= 5400


def test_dry_run_shows_the_script_that_is_kept_with_the_job():
    shown = terminal.preempt("submit", "--dry-run", "--cpus", 2, "--name", "job", "--", "true")
    (path,) = folder_of(terminal.succeeds(command("true", cpus=2))).path.glob("launches/*.sh")
    lines = path.read_text().splitlines()
    assert len(lines) < 30 and "#SBATCH --cpus-per-task=2" in lines
    assert [line for line in lines if line not in shown and path.parts[-3] not in line] == []


def test_an_exported_job_is_submitted_by_hand_and_survives_preemption(cluster, gated, tmp_path):
    job = gated.queue(partition="testpreempt")
    assert "sbatch job.sbatch" in terminal.preempt("export", job.id, tmp_path / "out")
    terminal.preempt("rm", "--force", job.id)
    bundle = shutil.move(tmp_path / "out", tmp_path / "moved here")
    subprocess.run(["sbatch", "job.sbatch"], cwd=bundle, check=True)
    layout = RunLayout(bundle / "run")
    until(lambda: read_attempts(layout) and len(cluster.queue()) == 2)
    cluster.take_all_nodes(1)
    until(lambda: read_attempts(layout)[1:])
    gated.gate.touch()
    until(lambda: not cluster.queue())
    assert [attempt.exit for attempt in read_attempts(layout)] == ["evicted", "succeeded"]


def test_setup_runs_once_in_each_attempt_in_a_login_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".bash_profile").write_text("module() { export LOADED=$LOADED:$2; }")
    configure('setup = ["module load cuda"]')
    code = (
        "import os\nfrom fate import tick\nfor i in range(4): tick()\nseen = os.environ['LOADED']"
    )
    job = terminal.succeeds(queue(code, env="FATE=2n"))
    assert (job.pull("seen")["seen"], len(job.status()["attempts"])) == (":cuda", 2)


def test_a_sites_own_template(folder):
    text = "#!/bin/bash\r\n#SBATCH --comment=site\r\n{{ directives }}\r\nexport SITE=${X:-ours}\r\n{{command}}\r\ntouch done\r\n"
    (folder / "site.sh").write_bytes(text.encode("utf-8-sig"))
    configure('template = "site.sh"')
    code = "import os\nfrom fate import tick\nfor i in range(4): tick()\nseen = os.environ['SITE']"
    job = terminal.succeeds(queue(code, env="FATE=2"))
    assert job.pull("seen")["seen"] == "ours" and (folder_of(job).path / "done").exists()
    assert len(record_of(job).launches) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("#!/bin/bash\n{{directives}}\n{{comand}}", "Did you mean `command`"),
        ("#!/bin/bash\necho\n{{directives}}\n{{command}}", "before its first command"),
        ("#!/bin/bash\n{{directives}}", "have {{command}} once"),
    ],
)
def test_a_faulty_template_is_refused(folder, template, message):
    (folder / "site.sh").write_text(template)
    configure('template = "site.sh"')
    assert message in terminal.preempt("submit", "--", "true", status=1)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--array=1-9", "would break the job's recovery"),
        ("-p scavenger", "Use --partition"),
        ("exclusive", "Write one option"),
        ("--exclusiv3", "unrecognized option"),
    ],
)
def test_a_bad_sbatch_option_is_refused(option, message):
    with pytest.raises(PreemptError, match=message):
        command("true", sbatch=option)


def test_submitting_from_inside_a_slurm_job(cluster, folder):
    inner = "preempt submit --name inner --cpus 2 --constraint new -- env"
    outer = [
        "--mem-per-cpu=100",
        "--gres=gpu:1",
        "--cpu-bind=none",
        "--export=ALL,SBATCH_EXCLUSIVE=1,TMPDIR=.",
    ]
    subprocess.run(["srun", *outer, "bash", "-c", inner], check=True)
    terminal.preempt("wait", "inner")
    seen = dict(
        line.split("=", 1) for line in terminal.preempt("logs", "inner").splitlines() if "=" in line
    )
    assert (seen["SLURM_JOB_NAME"], seen["SLURM_CPUS_PER_TASK"]) == ("inner", "2")
    assert not {"SLURM_MEM_PER_CPU", "SBATCH_EXCLUSIVE", "CUDA_VISIBLE_DEVICES"} & seen.keys()


@pytest.mark.soak
def test_a_job_runs_in_an_apptainer_image(tmp_path, gated):
    image, old_python = tmp_path / "image", Path(parts.tool("python3.9"))
    shutil.copytree(old_python.parents[1], image / "opt/python", symlinks=True)
    for program in ("/bin/sh", old_python):
        for path in [
            program,
            *re.findall(
                r"(?<=\s)/(?:usr/)?lib\S+", subprocess.check_output(["ldd", program], text=True)
            ),
        ]:
            if str(path).startswith(("/bin", "/lib", "/usr")):
                (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, image / path[1:])
    for name in ("proc", "sys", "dev", "tmp", "var/tmp", "etc", "home"):
        (image / name).mkdir(parents=True, exist_ok=True)
    configure(f'setup = ["PATH={Path(parts.tool("apptainer")).parent}:$PATH"]')
    gated.code += "import sys; inside = sys.prefix, os.path.exists('/usr/bin/sbatch')"
    job = gated.queue(image=str(image), python="/opt/python/bin/python3.9", every="1h")
    terminal.reaches(job, 5)
    terminal.preempt("evict", job.id, "--notice", 20)
    first, second = gated.assert_exact(job)
    assert second["first_step"] == first["last_step"]
    assert job.pull("inside")["inside"] == ("/opt/python", False)
