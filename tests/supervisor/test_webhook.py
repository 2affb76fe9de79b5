import contextlib

from rigs import terminal
from rigs.cloud import Service
from rigs.jobs import configure, queue
from rigs.waiting import until

import jupyter_preempt as preempt
from jupyter_preempt.store.jobs import Store


class Chat(Service):
    """It is down for the first call."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def answer(self, method, path, query, headers, body):
        self.calls.append(body)
        return 200 if self.calls[1:] else 503, ""


def test_ends_are_announced_once_and_the_address_stays_private():
    with contextlib.closing(Chat()) as chat:
        configure("[profiles.local]", f'webhook = "{chat.url}/s3cret"')
        job = queue("1 / 0", name="<!everyone>")
        until(lambda: chat.calls[1:])
        assert chat.calls[1]["text"].startswith(
            f"Job &lt;!everyone&gt; ({job.id}) on local: failed. Zero"
        )
        assert chat.calls[1]["job"]["name"] == "<!everyone>"
        terminal.preempt(
            "submit", "--name", "s", "--sweep", "n=0,1,00", "--", "sh", "-c", "exit $n"
        )
        preempt.sweep("s").wait(60)
        until(lambda: not Store().active_ids())
        told = "\n".join(call["text"] for call in chat.calls[2:])
        assert told.count("has ended: 2 succeeded, 1 failed") == told.count("Job s-") == 1
    stored = [
        path
        for path in (Store().root / "jobs").rglob("*")
        if path.is_file() and not path.is_symlink()
    ]
    assert not [path for path in stored if b"s3cret" in path.read_bytes()]
