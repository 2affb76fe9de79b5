"""A command's files outlive its pod, with no --watch."""

import pytest
from rigs import terminal
from rigs.jobs import command, folder_of
from rigs.waiting import until

pytestmark = pytest.mark.confined
TRAINER = """
if [ -d out ]; then find out -type f | sort; cat out/last.bin; exit; fi
trap 'echo on notice > out/last.bin; exit 143' TERM
mkdir -p out/checkpoint-1 out/checkpoint-2
exec 3> out/train.log 4> out/open.bin
echo 1 | tee out/last.bin out/checkpoint-1/{model,optimizer} > /dev/null
sleep 0.2; echo 2 > out/checkpoint-2/model
while true; do echo step >&3; sleep 0.1; done
"""


def safe_files(job):
    checkpoints = folder_of(job).checkpoints
    return {name for c in checkpoints.names()[:1] for name in checkpoints.manifest(c).files}


def start(cloud, folder):
    (folder / "train.sh").write_text(TRAINER)
    job = command("bash", "train.sh")
    wanted = {"out/last.bin", "out/checkpoint-1/model"}
    until(lambda: job.state and wanted <= safe_files(job), what=job.status)
    return job


def test_finished_files_come_back_on_a_new_pod_and_half_a_save_does_not(cloud, folder):
    job = start(cloud, folder)
    cloud.pod(1).destroy()
    assert terminal.succeeds(job).logs().split("---")[-1].split() == [
        *("out/checkpoint-1/model", "out/checkpoint-1/optimizer", "out/last.bin"),
        *("out/train.log", "1"),
    ]


@pytest.mark.soak
def test_what_a_command_saves_on_a_spot_notice_is_synced(cloud, folder):
    job = start(cloud, folder)
    loop = next(
        p for p in cloud.pod(1).processes() if "runner.pod.restart_loop" in str(p.cmdline())
    )
    loop.terminate()
    logs = terminal.succeeds(job).logs()
    assert logs.endswith("on notice\n") and "checkpoint-2" not in logs and len(cloud.pods) == 2
