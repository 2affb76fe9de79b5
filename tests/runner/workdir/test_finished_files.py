"""What is saved of a command whose folder would go with its pod. Its bundle is run by hand."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys

import pytest
from rigs.waiting import until

from jupyter_preempt.api.submit import prepare
from jupyter_preempt.formats.bundle import Bundle
from jupyter_preempt.formats.event_log import events_of_kind
from jupyter_preempt.formats.events import Warned
from jupyter_preempt.formats.run_layout import RunLayout
from jupyter_preempt.model.options import parse_options
from jupyter_preempt.runner.pod.leftovers import keep_everything

GATE = 'gate() { until [ -e "$JUPYTER_PREEMPT_RUN/gate" ]; do sleep 0.05; done; }\n'


class Command:
    def __init__(self, root, stack):
        self._root, self._stack = root, stack
        self.bundle, self.layout = Bundle(root), RunLayout(root / "run")

    def start(self, script=None, words=None, **settings):
        if words := words or (script and ["bash", "-c", GATE + script]):
            options = prepare.SubmitOptions(parse_options({}))
            submission = prepare.prepare_command(options, words)
            submission.captured.draft.write(self._root)
            given = submission.record.run_settings([])
            given = dataclasses.replace(given, may_lose_its_folder=True, **settings)
            given.write(self._root / "run.json")
            self.layout.root.mkdir()
            shutil.copy(self._root / "run.json", self.layout.settings)
        words = [sys.executable, str(self._root / "job.py"), "--launch", "test"]
        self.process = self._stack.enter_context(subprocess.Popen(words, start_new_session=True))
        self._stack.callback(self.power_off, self.process)

    @staticmethod
    def power_off(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def open_the_gate(self):
        (self.layout.root / "gate").touch()

    def log(self, attempt=1):
        return self.layout.log(attempt).read_text() if self.layout.log(attempt).exists() else ""

    def warnings(self):
        return " ".join(event.text for event in events_of_kind(self.layout.events(1), Warned))

    def saved(self, name=None):
        """The content of each file in a checkpoint, by default the newest, and each link's target."""
        checkpoints = self.bundle.checkpoints(self.layout)
        found = (c for _, c in checkpoints.whole(lambda text: None))
        checkpoint = checkpoints.verified(name) if name else next(found, None)
        return {
            name: entry.get("target") or bytes(checkpoints.pieces.read(entry["pieces"])).decode()
            for name, entry in (checkpoint.files if checkpoint else {}).items()
            if entry["kind"] in ("file", "link")
        }


@pytest.fixture
def job(folder, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Command(tmp_path / "bundle", stack)


SAVER = """
[ -e last.pt ] && exec cat last.pt optimizer.pt
printf whole > last.pt; printf old > optimizer.pt; gate
printf new > optimizer.pt
(%s; exec 3> last.pt; printf ha >&3; echo "saving $BASHPID"; while :; do sleep 0.05 3>&-; done)
%s
"""
BEFORE = {"last.pt": "whole", "optimizer.pt": "old"}


def start_saving(job, handler=":", then="exit $?"):
    """Returns the id of the process that is half way through a save."""
    job.start(SAVER % (handler, then))
    until(lambda: job.saved() == BEFORE, what=job.log)
    job.open_the_gate()
    return int(until(lambda: job.log().partition("saving ")[2]).split()[0])


@pytest.mark.parametrize(
    "handler", [":", pytest.param("trap 'exec 3>&-; exit 0' TERM", marks=pytest.mark.soak)]
)
def test_a_save_that_a_notice_cuts_off_does_not_replace_the_safe_one(job, handler):
    start_saving(job, handler)
    job.process.terminate()
    job.process.wait()
    assert job.saved() == BEFORE and "last.pt" in job.warnings()
    keep_everything(job.layout, job.bundle)
    assert job.saved().items() >= {**BEFORE, "preempt-unfinished/last.pt.part": "ha"}.items()
    job.start()
    assert job.process.wait() == 0 and job.log(2).endswith("wholeold")


@pytest.mark.soak
def test_nor_does_one_that_a_power_off_cuts_off(job):
    start_saving(job)
    job.power_off(job.process)
    keep_everything(job.layout, job.bundle)
    assert job.saved().items() >= BEFORE.items() and "last.pt" in job.warnings()


@pytest.mark.soak
def test_nor_one_whose_writer_is_killed_while_its_shell_goes_on(job):
    os.kill(start_saving(job, then="sleep 1; mkdir b; echo > b/later; sleep 99"), signal.SIGKILL)
    until(lambda: "b/later" in job.saved())
    assert job.saved() == {**BEFORE, "b/later": "\n"}


@pytest.mark.soak
def test_a_save_that_is_made_again_after_the_notice_counts(job):
    start_saving(job, "trap 'exec 3>&-; printf again > last.pt; exit' TERM")
    job.process.terminate()
    job.process.wait()
    assert job.saved() == {"last.pt": "again", "optimizer.pt": "new"} and not job.warnings()


@pytest.mark.soak
def test_a_file_that_is_updated_in_place_and_closed_at_the_notice_counts(job):
    job.start(
        "printf 00 > store; gate; exec 3<> store; trap 'printf 1 >&3; exec 3>&-; exit' TERM\n"
        "printf 1 >&3; echo open; while :; do sleep 0.05 3>&-; done"
    )
    until(job.saved)
    job.open_the_gate()
    until(lambda: "open" in job.log())
    job.process.terminate()
    job.process.wait()
    assert job.saved() == {"store": "11"}


@pytest.mark.parametrize(
    "save",
    [
        "echo $i > last.tmp; mv last.tmp last.pt",
        pytest.param("echo $i > last.pt", marks=pytest.mark.soak),
    ],
)
def test_a_file_is_saved_however_often_it_is_replaced(job, save):
    job.start(f"for i in $(seq 1000 9999); do {save}; sleep 0.2; done")
    assert int(until(job.saved, 20)["last.pt"]) > 1000


def test_an_open_log_goes_with_a_save_and_an_open_table_does_not(job):
    job.start("exec 3> train.log 4> rows.csv; echo 1 >&3; echo 1 >&4; echo w > model.pt; gate")
    assert until(job.saved, 20) == {"train.log": "1\n", "model.pt": "w\n"}


def test_a_link_is_saved_with_what_it_leads_to(job):
    job.start(
        "[ $JUPYTER_PREEMPT_ATTEMPT = 1 ] || exec cat last.pt latest/model\n"
        "mkdir run; printf 3 | tee ckpt-3.pt > run/model; ln -s ckpt-3.pt last.pt; ln -s run latest\n"
        "gate; exec 3> ckpt-4.pt; ln -sfn ckpt-4.pt last.pt; rm ckpt-3.pt; echo > run/later; sleep 99"
    )
    until(lambda: {"last.pt", "latest"} <= job.saved().keys(), 20)
    job.open_the_gate()
    until(lambda: "run/later" in job.saved())
    job.power_off(job.process)
    shutil.rmtree(job.layout.root / "mirror")  # As on a new pod.
    job.start()
    assert job.process.wait() == 0 and job.log(2).endswith("33")


@pytest.fixture
def out(tmp_path, monkeypatch):
    """A folder outside the job's, which its script has as $OUT."""
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("OUT", str(tmp_path / "outputs"))
    return tmp_path / "outputs"


def test_outputs_at_absolute_paths_come_back_there_on_a_new_pod(job, out):
    (data := out.with_name("data.npy")).write_text("only opened")
    job.start(
        '[ $JUPYTER_PREEMPT_ATTEMPT = 1 ] || { cat "$OUT/last.pt" | tee "$OUT/result"; exit; }\n'
        f'mkdir "$OUT.new"; echo w | tee "$TMPDIR/x" > "$OUT.new/1.pt"; : <> {data}\n'
        'mv "$OUT"{.new,}; ln -s 1.pt "$OUT/last.pt"; gate'
    )
    saved = {f"preempt-outside{out}/1.pt": "w\n", f"preempt-outside{out}/last.pt": "1.pt"}
    until(lambda: job.saved() == saved, 20, job.saved)
    job.power_off(job.process)
    for folder in (job.layout.root / "mirror", out):
        shutil.rmtree(folder)
    (job.layout.root / "outside.jsonl").unlink()
    job.start()
    assert job.process.wait() == 0 and not job.warnings()
    assert job.saved("final") == {**saved, f"preempt-outside{out}/result": "w\n"}


@pytest.mark.parametrize("end", ["notice", pytest.param("kill", marks=pytest.mark.soak)])
def test_a_save_that_is_cut_off_there_does_not_replace_the_safe_one(job, out, end):
    out.mkdir()
    safe = {f"preempt-outside{out}/{name}": text for name, text in BEFORE.items()}
    job.start('cd "$OUT"' + SAVER % (":", "exit $?"))
    until(lambda: job.saved() == safe, what=job.saved)
    job.open_the_gate()
    writer = int(until(lambda: job.log().partition("saving ")[2]).split()[0])
    os.kill(*((job.process.pid, signal.SIGTERM) if end == "notice" else (writer, signal.SIGKILL)))
    job.process.wait()
    assert job.saved() == safe
    keep_everything(job.layout, job.bundle)
    half = f"preempt-unfinished/preempt-outside{out}/last.pt.part"
    assert job.saved().items() >= {**safe, half: "ha"}.items()


def test_a_large_data_set_there_is_named_and_not_synced(job, out):
    job.start('mkdir "$OUT"; truncate -s 3G "$OUT/corpus.txt"; echo 1 > "$OUT/scores.json"')
    assert job.process.wait() == 0 and "corpus.txt is not synced" in job.warnings()
    assert job.saved("final") == {f"preempt-outside{out}/scores.json": "1\n"}


SLOW_TO_BEGIN = f"""
import os, subprocess, time
subprocess.run(["bash", "-c", {GATE!r} + "ls; echo 1 > a; sleep 3; echo 2 > b; gate"])
for step in range(99_999):
    time.sleep(0.01)
    if os.environ["JUPYTER_PREEMPT_ATTEMPT"] == "3":
        break
print("ends at", step)
"""


def test_a_tracked_scripts_own_checkpoints_follow_those_of_its_first_files(job, folder):
    (folder / "train.py").write_text(SLOW_TO_BEGIN)
    checkpoints = job.bundle.checkpoints(job.layout)
    job.start(words=["python", "train.py"])
    until(lambda: "b" in job.saved(), what=job.log)
    job.power_off(job.process)
    shutil.rmtree(job.layout.root / "mirror")
    job.start()
    until(
        lambda: len([n for n in checkpoints.names() if n.startswith("0002")]) > 1,
        20,
        lambda: job.log(2),
    )
    job.open_the_gate()
    until(lambda: next(checkpoints.whole(print))[1].step > 50, 20, lambda: job.log(2))
    job.power_off(job.process)
    job.start()
    assert job.process.wait() == 0 and int(job.log(3).partition("ends at")[2].split()[0]) > 50, (
        job.log(3)
    )


def test_a_tracked_scripts_results_have_the_outputs_from_before_its_pod_was_lost(job, folder, out):
    out.mkdir()
    (folder / "train.py").write_text(
        "import os, time\nfor n in range(2):\n"
        "    with open(f\"{os.environ['OUT']}/{n}.pt\", 'w') as file: file.write('x' * (1 if n else 65 << 20))\n"
        "    time.sleep(0 if os.environ['JUPYTER_PREEMPT_ATTEMPT'] == '2' else 99 * n)"
    )
    job.start(words=["python", "train.py"], away=True)
    until(lambda: job.bundle.checkpoints(job.layout).names() and (out / "1.pt").exists())
    job.power_off(job.process)
    for gone in (job.layout.root / "mirror", job.layout.undo, out):
        shutil.rmtree(gone)
    (job.layout.root / "outside.jsonl").unlink()
    job.start()
    assert job.process.wait() == 0
    sizes = {name: len(text) for name, text in job.saved("final").items()}
    assert sizes == {f"preempt-outside{out}/0.pt": 65 << 20, f"preempt-outside{out}/1.pt": 1}
    assert not job.warnings()
