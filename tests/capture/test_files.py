import os
import shutil
import subprocess
import sys

from rigs import terminal
from rigs.bundles import result_in
from rigs.jobs import folder_of
from rigs.kernel import submitting


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_modules_paths_and_files_travel_in_the_bundle(kernel, folder, tmp_path):
    write(
        folder,
        {
            "beside.py": "import deeper\ncalls = 0\ndef count():\n    global calls\n    calls += deeper.STEP\n    return calls",
            "deeper.py": "STEP = 2",
            "lib/tools/__init__.py": "from .inner import Thing",
            "lib/tools/inner.py": "class Thing:\n    def name(self): return 'thing'",
            "my project/data/é 100%.txt": "labels",
            "my project/part-1.csv": "one",
            "my project/weights.bin": "included",
        },
    )
    kernel.run(
        "import sys; sys.path.append('lib')\nimport beside, tools\nthing = tools.Thing()\nbeside.count()"
    )
    kernel.run("%cd 'my project'", "from pathlib import Path\nDATA = Path('data')")
    cell = """
        result = [thing.name(), (DATA / "é 100%.txt").read_text(), open("".join(reversed("nib.sthgiew"))).read()]
        for i in range(1, 4):
            tick(); result += [beside.count(), open(f"part-{i ** 0}.csv").read()]
    """
    job = kernel.assert_same(cell, "--include weights.bin", fate="1n 1n")
    terminal.preempt("export", job.id, tmp_path / "exported")
    kernel.shut_down()
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    by_hand = subprocess.run(
        [sys.executable, tmp_path / "exported/job.py"],
        capture_output=True,
        text=True,
        env={"PYTHONPATH": os.environ["PYTHONPATH"]},
    )
    while by_hand.returncode == 75:
        by_hand = subprocess.run(by_hand.args, capture_output=True, text=True)
    assert result_in(by_hand.stdout) == result_in(job.logs())


def test_a_library_in_a_target_folder_is_not_copied(kernel, tmp_path):
    files = {"mine.py": "A = 1", "tool/__init__.py": "B = 2"}
    write(tmp_path / "extra", {**files, "tool-1.dist-info/RECORD": "tool/__init__.py,,\n"})
    kernel.run(f"import sys; sys.path.append('{tmp_path}/extra')\nimport mine, tool")
    job = kernel.assert_same("result = [mine.A, tool.B]")
    assert [path.name for path in folder_of(job).bundle.files.rglob("*.py")] == ["mine.py"]


def test_a_module_edited_since_its_import_is_refused(kernel, folder):
    write(folder, {"nets.py": "def size(): return 1"})
    kernel.run("import nets")
    write(folder, {"nets.py": "def size(): return 200"})
    assert "importlib.reload(nets)" in kernel.refuses(submitting("print(nets.size())"))


def test_files_are_frozen_at_the_submit_and_the_notebooks_are_not_touched(kernel, folder):
    write(folder, {"input.txt": "first", "log.txt": "old\n"})
    cell = """
        import time; time.sleep(0.5)
        with open("log.txt", "a") as log: log.write(open("input.txt").read())
    """
    kernel.submit(cell, "--name frozen")
    write(folder, {"input.txt": "second"})
    terminal.preempt("wait", "frozen")
    assert (folder / "log.txt").read_text() == "old\n"
    terminal.preempt("pull", "frozen")
    assert (folder / "log.txt").read_text() == "old\nfirst"
    assert (folder / "input.txt").read_text() == "second"


def test_pull_keeps_a_file_that_is_in_its_way(kernel, folder):
    job = kernel.finish("result = open('best.pt', 'w').write('theirs')")
    write(folder, {"best.pt": "mine"})
    job.pull()
    assert [(folder / name).read_text() for name in ("best.pt", "best.pt.old")] == [
        "theirs",
        "mine",
    ]


def test_a_missing_include_is_refused(kernel):
    assert "no such file" in kernel.refuses(submitting("x = 1", "--include nothing.csv"))
