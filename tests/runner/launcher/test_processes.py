import psutil
import pytest
from rigs import terminal
from rigs.jobs import queue
from rigs.waiting import until

from jupyter_preempt.runner.launcher.processes import oom_kills


@pytest.mark.parametrize(
    ("groups", "file", "text"),
    [
        ("0::/job_7/step_0\n", "job_7/step_0/memory.events", "oom 5\noom_kill 2\noom_group_kill 0\n"),
        ("5:cpu,cpuacct:/x\n4:memory:/job_7\n0::/\n", "memory/job_7/memory.oom_control", "oom_kill_disable 0\noom_kill 2\n"),
    ],
)  # fmt: skip
def test_the_kernels_count_of_kills_is_read_for_either_kind_of_control_group(
    tmp_path, groups, file, text
):
    assert oom_kills(tmp_path) == 0
    for path, content in (("proc/self/cgroup", groups), (f"sys/fs/cgroup/{file}", text)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(content)
    assert oom_kills(tmp_path) == 2


def test_a_child_that_ignores_sigterm_does_not_outlive_its_attempt():
    code = """
import signal, subprocess
deaf = lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)
pid = subprocess.Popen(["sleep", "100"], preexec_fn=deaf).pid
"""
    pid = terminal.succeeds(queue(code)).pull("pid")["pid"]

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, 10)
