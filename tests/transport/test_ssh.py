"""Logging in to a real sshd."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pexpect
import psutil
import pytest
from rigs import confine, terminal
from rigs.jobs import configure
from rigs.login import make_key
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.supervisor.targets import client_of
from jupyter_preempt.transport import NoAnswerError, RefusedError
from jupyter_preempt.transport.base import Done
from jupyter_preempt.transport.ssh.client import socket_path

pytestmark = pytest.mark.confined


def to(host="cluster"):
    return client_of(Store(), dict(os.environ)).connect(host)


def add_to_config(login, *lines):
    with open(login.ssh / "config", "a") as config:
        config.write("".join(f"{line}\n" for line in lines))


@contextlib.contextmanager
def holding_sessions(count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            script = "while echo; do sleep 0.1; done"
            assert stack.enter_context(to().stream(script)).read(1)
        yield


def test_only_the_commands_own_bytes_come_back_through_one_connection(login):
    data = os.urandom(5 << 20)
    with to().stream('cat; echo "it\'s" >&2; exit 3', [data[:10], data[10:]]) as reply:
        assert (reply.readall() == data, reply.err, reply.status) == (True, "it's", 3)
    assert [to().run(f"echo {n}").out for n in range(12)] == [f"{n}\n" for n in range(12)]
    assert to().run("echo own >&2; exit 255") == Done(255, "", "own")
    assert login.logins == 1


def test_more_sessions_than_a_connection_allows(login):
    with holding_sessions(12):
        assert to().run("cat", [b"whole"]).out == "whole"
    assert login.logins == 2 and not to().is_crowded


def test_where_a_login_needs_a_code_a_command_waits_for_a_session(login, kernel):
    login.restart(codes=True, MaxSessions=2)
    kernel.answering("%preempt nodes", login.code(0))
    done = []
    waiting = threading.Thread(target=lambda: done.append(to().run("cat", [b"whole"]).out))
    with holding_sessions(2):
        waiting.start()
        until(lambda: to().is_crowded)
        assert not done
    waiting.join(60)
    assert (done, login.logins) == (["whole"], 1)


def test_no_ssh_outlives_a_daemon_that_is_killed(login):
    to().run("true")
    own = socket_path("cluster", Store().active_folder, None)
    (master,) = [
        process
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "ssh" and str(own) in " ".join(process.info["cmdline"] or [])
    ]
    master.parent().kill()
    until(lambda: not master.is_running())
    assert to().run("echo again").out == "again\n"


def test_an_alias_in_an_included_file_with_a_jump_host(login):
    config = login.ssh / "config"
    (login.ssh / "conf.d").mkdir()
    (login.ssh / "conf.d/site").write_text(
        f"Host inner\n  HostName 127.0.0.1 # Seen from the gate.\n  Port={login.port}\n  ProxyJump cluster\n"
    )
    config.write_text(f"Include {login.ssh}/conf.d/*\nConnectTimeout 5\n{config.read_text()}")
    subprocess.run(["ssh-keygen", "-qHf", login.ssh / "known_hosts"], check=True)
    assert to("inner").run("echo $HOME").out == f"{login.home}\n"
    assert login.logins == 2


def test_the_config_means_what_it_means_to_ssh(login, tmp_path):
    """The rig's system config also has Red Hat's `Match final all`."""
    (tmp_path / "proxy").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/asked; exec ssh -W "$2" cluster\n'
    )
    (tmp_path / "proxy").chmod(0o755)
    (login.ssh / "other").write_text("Host *\n  User wrong\n")
    add_to_config(
        login,
        f"Host other\n  Include {login.ssh}/other",
        f"Match host=inner exec true\n  HostName 127.0.0.1\n  Port {login.port}",
        f"  ProxyCommand {tmp_path}/proxy %r@%n %h:%p\n  ConnectTimeout 1m",
        "  RemoteCommand tmux\n  RequestTTY force\n  ForwardAgent yes\n  ControlPersist 1",
        "Host inner\n  ProxyJump nowhere.invalid",
    )
    assert to(f"{confine.USER}@inner").run("test -t 0 || echo in").out == "in\n"
    assert (tmp_path / "asked").read_text() == f"{confine.USER}@inner\n"


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("Prot 22", "config: line 4: Bad configuration option: prot"),
        ("  ProxyJump gate\nHost gate\n  ProxyJump cluster", "goes in a circle"),
    ],
)
def test_a_config_that_cannot_work_is_refused_with_its_fault(login, lines, said):
    add_to_config(login, lines)
    with pytest.raises(RefusedError, match=said):
        to().run("true")


def test_certificates_let_us_in_to_any_node_behind_a_name(login, tmp_path):
    login.authorize("")
    login.certify(login.ssh / "id_ed25519", confine.USER).rename(login.ssh / "issued")
    add_to_config(login, f"  CertificateFile {login.ssh}/issued")
    (login.ssh / "known_hosts").write_text(
        known := f"@cert-authority * {login.authority.read_text()}"
    )
    for node in ("first", "second"):
        make_key(key := tmp_path / node)
        certificate = login.certify(key, "127.0.0.1", "-h")
        login.restart(HostKey=key, HostCertificate=certificate, TrustedUserCAKeys=login.authority)
        assert to().run("echo in").out == "in\n"
    assert (login.ssh / "known_hosts").read_text() == known


def test_a_key_that_only_the_agent_has(login, tmp_path_factory, monkeypatch):
    address = tmp_path_factory.mktemp("a") / "s"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            until(address.exists)
            subprocess.run(["ssh-add", "-q", login.ssh / "id_ed25519"], check=True)
            (login.ssh / "id_ed25519").unlink()
            add_to_config(login, "  ForwardAgent yes")
            assert to().run("echo in$SSH_AUTH_SOCK").out == "in\n"
        finally:
            agent.kill()


def test_a_passphrase_is_asked_once_even_if_the_connection_is_lost(login, kernel):
    (login.ssh / "id_ed25519").unlink()
    login.authorize(make_key(login.ssh / "id_rsa", "open sesame", kind="rsa"))
    assert "needs the passphrase of" in terminal.preempt("nodes", status=1)
    reply, questions = kernel.answering("%preempt nodes", "wrong", "open sesame")
    assert "scavenger" in reply.text and "sesame" not in reply.text
    key = str(login.ssh / "id_rsa")[:100]  # `ssh` shows no more.
    assert [(key in text, hidden) for text, hidden in questions] == [(True, True)] * 2
    login.drop_connections()
    assert "scavenger" in terminal.preempt("nodes")


def test_a_password_is_asked_once_in_a_terminal_and_never_guessed(login):
    login.restart(codes=True, PasswordAuthentication="yes", AuthenticationMethods="password")
    check = "auth required pam_exec.so expose_authtok quiet /usr/bin/grep -qzx sesame\n"
    permits = "".join(f"{s} required pam_permit.so\n" for s in ("auth", "account", "session"))
    Path(f"/etc/pam.d/sshd-{login.port}").write_text(check + permits)
    assert "needs a password" in terminal.preempt("nodes", status=1)
    assert login.failures == 0
    asked = pexpect.spawn(sys.executable, ["-m", "jupyter_preempt", "nodes"], timeout=60)
    for answer in ("wrong", "sesame"):
        asked.expect_exact("password: ")
        asked.sendline(answer)
    assert b"scavenger" in (shown := asked.read()) and b"sesame" not in shown
    login.drop_connections()
    assert "scavenger" in terminal.preempt("nodes")
    assert (login.logins, login.failures) == (2, 1)


def test_a_code_is_asked_once_in_the_notebook_and_again_only_after_a_loss(login, kernel, gated):
    login.restart(codes=True)
    reply, questions = kernel.answering(f"%%preempt_submit{gated.code}", "000000", login.code(0))
    assert not reply.error and "One-time password" in questions[0][0]
    job = preempt.job("job")
    terminal.reaches(job, 5)
    assert login.logins == 1

    login.drop_connections()
    until(lambda: "needs a password or a code" in job.status()["message"])
    gated.gate.touch()
    until(lambda: not login.cluster.queue())
    reply, _ = kernel.answering("%preempt pull job draws", login.code(1))
    assert not reply.error and kernel.value("len(draws) % 50") == 0
    assert login.logins == 2


def test_an_unknown_host_key_is_shown_and_needs_a_yes(login, kernel):
    (login.ssh / "known_hosts").unlink()
    assert "host key to be confirmed" in terminal.preempt("nodes", status=1)
    reply, [(question, _)] = kernel.answering("%preempt nodes", "no")
    said = subprocess.run(
        ["ssh-keygen", "-lf", "-"], input=login.host_key, text=True, capture_output=True
    )
    assert said.stdout.split()[1] in question
    assert "did not accept" in reply.error and login.logins == 0
    assert "scavenger" in kernel.answering("%preempt nodes", "yes")[0].text
    assert login.host_key.split()[1] in (login.ssh / "known_hosts").read_text()


@pytest.mark.parametrize("fault", ["has changed", "is revoked"])
def test_a_bad_host_key_is_refused(login, tmp_path, fault):
    other = f"[127.0.0.1]:{login.port} {make_key(tmp_path / 'other')}"
    known = login.ssh / "known_hosts"
    known.write_text(
        other if fault == "has changed" else f"{known.read_text()}@revoked * {login.host_key}"
    )
    add_to_config(login, "  StrictHostKeyChecking no")
    with pytest.raises(RefusedError, match=fault):
        to().run("true")
    assert login.logins == 0


def test_a_refused_login_is_not_tried_again_and_again(login):
    login.authorize("")
    with pytest.raises(RefusedError, match="did not let researcher in"):
        to().run("true")
    login.stop()
    with pytest.raises(NoAnswerError, match="did not let researcher in"):
        to().run("true")


def test_a_connection_that_died_in_silence_is_replaced(login):
    to().run("true")
    login.freeze_connections()
    assert to().run("echo again").out == "again\n"
    assert login.logins == 2


def test_a_command_that_is_cut_off_is_no_answer(login):
    with pytest.raises(NoAnswerError), to().stream("echo up; sleep 60") as reply:
        reply.read(1)
        login.drop_connections()
        reply.readall()


def test_a_job_through_a_control_socket(login, gated, tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "s"
    configure(f'control-socket = "{path}"')
    assert f"ssh -MNf -S {path} cluster" in terminal.preempt("nodes", status=1)
    own = ["-F", login.ssh / "config", "-i", login.ssh / "id_ed25519"]
    own += ["-o", f"UserKnownHostsFile={login.ssh}/known_hosts"]
    with subprocess.Popen(["ssh", "-qMN", "-S", path, *own, "cluster"]) as master:
        try:
            until(path.exists)
            terminal.reaches(job := gated.queue())
            assert len(gated.assert_exact(job)) == 1
            assert login.logins == 1
        finally:
            master.terminate()
