"""Which of `ssh`'s questions are answered from memory."""

import pytest

from jupyter_preempt.transport.ssh import User
from jupyter_preempt.transport.ssh.questions import CannotAskError, Questions
from jupyter_preempt.transport.ssh.settings import Host

PASSWORD = "me@gate's password: "


@pytest.mark.parametrize(
    ("version", "question"),
    [((9, 2), f"(me@pod) {PASSWORD}"), ((9, 2), "(me@pod) Code: "), ((8, 0), PASSWORD)],
)
def test_what_a_server_may_have_worded_is_never_answered_from_memory(version, question):
    host, secrets = Host("pod", "me", [], version), {}
    first = Questions(host, User(lambda text, echo: "secret", print), secrets)
    assert {first.answer(text, "", "") for text in (PASSWORD, question)} == {"secret"}
    first.keep()
    assert first.needs_the_user
    with pytest.raises(CannotAskError):
        Questions(host, None, secrets).answer(question, "", "")


def test_the_user_is_told_to_touch_a_hardware_key():
    told = []
    questions = Questions(Host("pod", "me", [], (9, 2)), User(None, told.append), {})
    questions.answer("Confirm user presence for key ED25519-SK", "none", "")
    assert told == ["Confirm user presence for key ED25519-SK"] and questions.needs_the_user
