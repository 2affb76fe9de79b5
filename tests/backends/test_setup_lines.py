"""A profile's `setup` fails when its lines do, and leaves a command its Python."""

import sys

import pytest
from rigs import terminal
from rigs.jobs import command, configure, on_backends


@on_backends("local", "slurm")
def test_a_command_keeps_its_python_under_a_login_shell(laptop, backend):
    configure('setup = ["[ -f /none ] && source /none", "true && true"]')
    job = terminal.succeeds(command("sh", "-c", "python3 -c 'import sys; print(sys.prefix)'"))
    assert job.logs().strip() == sys.prefix


@pytest.mark.parametrize("backend", ["local"], indirect=True)
def test_a_line_that_bash_cannot_read_is_refused(laptop, backend):
    configure("""setup = ["echo 'open"]""")
    said = terminal.preempt("submit", "--", "true", status=1)
    assert "Bash cannot read the `setup` of profile `local`" in said
