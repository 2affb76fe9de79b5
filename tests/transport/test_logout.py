"""A host with KillUserProcesses. Scripts stand in for systemd, which cannot run here."""

import os
import subprocess

import pytest
from rigs import systemd

from jupyter_preempt.transport.logout import outliving_the_login


@pytest.mark.parametrize(
    ("kills", "has_scopes", "expected"),
    [("true", True, "scope"), ("true", False, "login"), ("false", True, "login")],
)
def test_a_process_gets_a_scope_where_it_needs_one(tmp_path, kills, has_scopes, expected):
    systemd.stand_in(tmp_path, kills, has_scopes)
    words = outliving_the_login(["sh", "-c", 'echo "$UNIT $0 $(cat)"', "a $b"])
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "UNIT": "login"}
    assert subprocess.check_output(words, env=env, input="in", text=True) == f"{expected} a $b in\n"
