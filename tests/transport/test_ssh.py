"""Logging in to a real sshd."""

import os
import subprocess

import pytest
from rigs import terminal
from rigs.jobs import configure
from rigs.login import make_key
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.supervisor.targets import client_of
from jupyter_preempt.transport import NoAnswerError, RefusedError

pytestmark = pytest.mark.confined


def to(host="cluster"):
    return client_of(Store(), dict(os.environ)).connect(host)


def test_only_the_commands_own_bytes_come_back_through_one_connection(login):
    data = os.urandom(5 << 20)
    with to().stream('cat; echo "it\'s" >&2; exit 3', [data[:10], data[10:]]) as reply:
        assert (reply.readall() == data, reply.err, reply.status) == (True, "it's", 3)
    assert [to().run(f"echo {n}").out for n in range(12)] == [f"{n}\n" for n in range(12)]
    assert login.logins == 1


def test_an_alias_in_an_included_file_with_a_jump_host(login):
    config = login.ssh / "config"
    (login.ssh / "conf.d").mkdir()
    (login.ssh / "conf.d/site").write_text(
        f"Host inner\n  HostName 127.0.0.1 # Seen from the gate.\n  Port={login.port}\n  ProxyJump cluster\n"
    )
    config.write_text(f"Include conf.d/*\nConnectTimeout 5\n{config.read_text()}")
    subprocess.run(["ssh-keygen", "-qHf", login.ssh / "known_hosts"], check=True)
    assert to("inner").run("echo $HOME").out == f"{login.home}\n"
    assert login.logins == 2


def test_a_key_that_only_the_agent_has(login, tmp_path_factory, monkeypatch):
    address = tmp_path_factory.mktemp("a") / "s"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            until(address.exists)
            subprocess.run(["ssh-add", "-q", login.ssh / "id_ed25519"], check=True)
            (login.ssh / "id_ed25519").unlink()
            assert to().run("echo in").out == "in\n"
        finally:
            agent.kill()


def test_a_passphrase_is_asked_once_even_if_the_connection_is_lost(login, kernel):
    (login.ssh / "id_ed25519").unlink()
    login.authorize(make_key(login.ssh / "id_rsa", "open sesame", kind="rsa"))
    assert "needs the passphrase of" in terminal.preempt("nodes", status=1)
    reply, questions = kernel.answering("%preempt nodes", "wrong", "open sesame")
    assert "scavenger" in reply.text and "sesame" not in reply.text
    assert [("id_rsa" in text, hidden) for text, hidden in questions] == [(True, True)] * 2
    login.drop_connections()
    assert "scavenger" in terminal.preempt("nodes")


def test_a_code_is_asked_once_in_the_notebook_and_again_only_after_a_loss(login, kernel, gated):
    login.stop()
    login.start(codes=True)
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
