"""What a job gets of the files that its code does not name."""

import dataclasses
import os
import shutil
import sqlite3

import pytest
from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import queue

from jupyter_preempt.formats.run_settings import RunSettings
from jupyter_preempt.model.spec import Spec

WALK = """
import os, pathlib
top = "da" + "ta"
result = sum(len(files) for _, _, files in os.walk(top)), len(list(pathlib.Path(top).rglob("*.jpg")))
"""


@pytest.fixture
def away(cells, folder, monkeypatch):
    """Makes a bundle for another host, which cannot see the notebook's folder."""
    monkeypatch.setattr(Spec, "away", True)

    def bundle(code):
        job = cells.bundle(code)
        settings = job.run.parent / "run.json"
        dataclasses.replace(RunSettings.read(settings), away=True).write(settings)
        return job

    return bundle


def write_images(folder):
    for kind in ("cat", "dog"):
        (folder / "data" / kind).mkdir(parents=True)
        for number in range(1100):
            (folder / "data" / kind / f"{number}.jpg").touch()


def test_a_named_folder_that_is_too_large_to_copy_can_be_walked(cells, folder):
    write_images(folder)
    job = cells.bundle(WALK.replace('"da" + "ta"', '"data"'))
    assert result_in(job.finish()) == "(2200, 2200)"
    assert not (job.run.parent / "files" / "data").exists()


def test_another_host_finds_computed_names(away, folder):
    write_images(folder)
    job = away(WALK)
    folder.rename(folder.with_name("out of sight"))
    assert result_in(job.finish()) == "(2200, 2200)"
    assert not job.warnings and not any("will not find" in note for note in job.notes)


def test_past_the_limit_the_submit_and_the_job_name_what_is_missing(away, folder):
    (folder / "corpus").mkdir()
    with open(folder / "corpus" / "all.txt", "wb") as file:
        file.truncate(129 << 20)
    (folder / "small.txt").touch()
    job = away("import os\nresult = [os.path.exists(n[::-1]) for n in ('txt.llams', 'suproc')]")
    (note,) = (note for note in job.notes if "will not find" in note)
    assert "find corpus." in note and "128 MB and 10,000 files" in note and "--data" in note
    assert result_in(job.finish()) == "[True, False]"
    assert job.warnings[0].startswith("The job looks for corpus, which was not sent")


def test_private_files_are_not_sent_unless_they_are_named(away, folder, tmp_path):
    (folder / "conf" / ".git").mkdir(parents=True)
    (folder / "venv").mkdir()
    (tmp_path / "elsewhere.txt").write_text("private")
    (folder / "conf" / "link.txt").symlink_to(tmp_path / "elsewhere.txt")
    private = ".env .bash_history train.ipynb conf/.git/config conf/id_rsa conf/secrets.yaml"
    for name in (*private.split(), "venv/pyvenv.cfg", "conf/model.yaml", ".named"):
        (folder / name).write_text("text")
    (folder / "conf" / "hub.yaml").write_text("key: hf_" + "a" * 30)
    files = away("result = open('.named').read()").run.parent / "files"
    sent = {str(path.relative_to(files)) for path in files.rglob("*") if path.is_file()}
    assert sent == {"conf/model.yaml", ".named"}


def test_a_file_with_a_credential_in_it_is_private(away, folder, tmp_path, monkeypatch):
    key = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYzzsecretzz"
    (tmp_path / "aws").write_text("[default]\naws_secret_access_key = from-the-keys-file\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    private = {
        "env.sh": f"export AWS_SECRET_ACCESS_KEY={key}\n",
        "rclone.conf": f"[r2]\ntype = s3\nsecret_access_key = {key}\n",
        "role.json": f'{{"SecretAccessKey": "{key}"}}',
        "db.yaml": "password: hunter2hunter2\n",
        "login.py": "os.environ['WANDB_API_KEY'] = '0123456789abcdef'",
        "new user.csv": f"Access key ID,Secret access key\nme,{key}\n",
        "creds.csv": "me,from-the-environment\n",
        "dump.bin": "\0" * (2 << 20) + "from-the-keys-file",
    }
    ordinary = {
        "helpers.py": "token = last_token2\napi_key = os.environ['API_KEY']\npassword=args.pw1234567",
        "tokenizer.json": '{"eos_token": "<|endoftext|>", "secret": 35951234, "unk_token": "[UNK]"}',
        "scenes.json": '{"sample_token": "ca9a282c9e77460f8360f564131a8af5"}',
        "run.sh": "export HF_TOKEN=$TOKEN_1234\nAPI_KEY=YOUR_API_KEY\nprivate_key=/home/me/key1\n",
    }
    for name, text in (private | ordinary).items():
        (folder / name).write_text(text)
    files = away("result = 1").run.parent / "files"
    assert {path.name for path in files.iterdir()} == set(ordinary)


ABOVE = """
import os, pathlib
above = pathlib.Path.cwd().parent
result = [path.read_text() for path in above.glob("raw/*")]
for step in range(6):
    os.makedirs("." * 2 + "/checkpoints", exist_ok=True)
    with open(above / "checkpoints" / "steps", "a") as file:
        file.write(str(step))
    tick()
result.append(os.listdir(above / "checkpoints"))
"""


def test_computed_paths_above_the_folder_lead_to_the_real_ones(cells, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "rows").write_text("rows")
    job = cells.bundle(ABOVE, every=2)
    assert result_in(job.finish("1 4s")) == "['rows', ['steps']]" and not job.warnings
    assert (tmp_path / "checkpoints" / "steps").read_text() == "012345"


def test_on_another_host_what_is_written_there_is_among_the_results(away, tmp_path):
    job = away(ABOVE)
    assert job.attempt("4s")
    shutil.rmtree(job.run / "mirror")  # As on a new pod.
    assert result_in(job.finish()) == "[['steps']]" and not (tmp_path / "checkpoints").exists()
    assert (job.work / "preempt-above/1/checkpoints/steps").read_text() == "012345"


def test_a_pull_keeps_times_and_links_and_leaves_no_old_file_in_git(folder, capsys):
    (folder / ".git").mkdir()
    (folder / ".git" / "main").write_text("first")
    code = """
import os
open(".g" + "it/main", "w").write("second")
open("model", "w").write(os.getcwd()); os.utime("model", (5, 5))
os.symlink(os.path.abspath("model"), "best")
"""
    terminal.succeeds(queue(code)).pull()
    assert "paths into the job's own working folder in model." in capsys.readouterr().err
    assert os.listdir(".git") == ["main"] and (folder / ".git" / "main").read_text() == "second"
    assert os.readlink("best") == "model" and os.path.getmtime("model") == 5


def test_a_database_that_the_kernel_has_open_comes_with_its_last_commit(cells, folder):
    database = sqlite3.connect("study.db")
    database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (7)")
    job = cells.bundle(
        "import sqlite3\nresult = sqlite3.connect('study.db').execute('select x from t').fetchall()"
    )
    database.close()
    assert result_in(job.finish()) == "[(7,)]"


def test_a_pull_moves_away_what_the_job_deleted_unless_it_has_changed_since(folder, capsys):
    for name in ("old", "edited"):
        (folder / name).write_text(name)
    job = terminal.succeeds(queue("import os\nfor name in os.listdir(): os.system(f'rm {name}')"))
    (folder / "edited").write_text("since")
    job.pull()
    assert os.listdir(folder) == ["edited"]
    (kept,) = folder.parent.glob("*/jobs/*/removed/old")
    assert kept.read_text() == "old" and str(kept) in capsys.readouterr().err


def test_a_pull_makes_no_link_that_leads_out_of_the_folder(folder):
    links = {"here": ".", "up": "..", "through": "here/..", "root": "/", "latest": "run3"}
    code = f"import os\nfor name, target in {links}.items(): os.symlink(target, name)"
    terminal.succeeds(
        queue(code.replace("'..'", "'.' * 2").replace("here/..'", "here/.' + '.'"))
    ).pull()
    assert sorted(os.listdir(folder)) == ["here", "latest"]
