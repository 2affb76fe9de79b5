"""A real ipykernel, driven as a notebook would drive it."""

import ast
import os
import re
import textwrap
import uuid
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel
from rigs.bundles import SHOW, result_in
from rigs.terminal import succeeds

import jupyter_preempt as preempt


@dataclass
class Reply:
    text: str = ""
    error: str = ""  # As the notebook shows it.
    shown: list = field(default_factory=list)
    # What a front end is left with, after clears and updates: texts, and the forms of displays.
    outputs: list = field(default_factory=list)
    _ids: dict = field(default_factory=dict)

    def apply(self, kind, content):
        display_id = content.get("transient", {}).get("display_id")
        if kind == "clear_output":
            self.outputs.clear()
        elif kind == "stream":
            self.outputs.append(content["text"])
        elif kind == "display_data":
            self.outputs.append(self._ids.setdefault(display_id or object(), dict(content["data"])))
        elif kind == "update_display_data":
            self._ids[display_id].clear()
            self._ids[display_id].update(content["data"])


class Kernel:
    def __init__(self, cwd, env=None, load=True, **options):
        env = {**os.environ, **(env or {})}
        self.manager, self.client = start_new_kernel(cwd=str(cwd), env=env, **options)
        if load:
            self.run("%load_ext jupyter_preempt\nfrom fate import tick")

    def send(self, code, history=True, stdin=False, cell_id=None):
        content = {"code": _tidy(code), "silent": False}
        content.update(store_history=history, allow_stdin=stdin, stop_on_error=False)
        message = self.client.session.msg(
            "execute_request", content, metadata={"cellId": cell_id or uuid.uuid4().hex}
        )
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def collect(self, request, stop_at=None):
        reply = Reply()
        while not (stop_at and stop_at in reply.text):
            message = self.client.get_iopub_msg(timeout=200)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            reply.apply(kind, content)
            if kind == "stream":
                reply.text += content["text"]
            elif kind == "error":
                reply.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind in ("execute_result", "display_data"):
                reply.shown.append(content["data"])
            elif kind == "status" and content["execution_state"] == "idle":
                break
        return reply

    def run(self, *cells):
        for cell in cells:
            reply = self.collect(self.send(cell))
            assert not reply.error, f"{reply.text}\n{reply.error}"
        return reply

    def in_cell(self, cell_id, code):
        """Run a cell that has been run before, perhaps with other code. It may fail."""
        return self.collect(self.send(code, cell_id=cell_id))

    def answering(self, cell, *answers, cell_id=None):
        """Run a cell that asks for these. Returns its reply, and each question with whether it hid."""
        request, questions = self.send(cell, stdin=True, cell_id=cell_id), []
        for answer in answers:
            asked = self.client.get_stdin_msg(timeout=60)["content"]
            questions.append((asked["prompt"], asked["password"]))
            self.client.input(answer)
        return self.collect(request), questions

    def fails(self, cell):
        reply = self.collect(self.send(cell))
        assert reply.error, reply
        return reply.error

    def refuses(self, cell):
        """The message of an error of ours, which must come with no traceback."""
        error = self.fails(cell)
        assert "Traceback" not in error, error
        return error

    def value(self, expression):
        reply = self.collect(self.send(f"print(repr(({expression})))", history=False))
        assert not reply.error, reply.error
        return ast.literal_eval(reply.text)

    def submit(self, cell, options=""):
        return self.run(submitting(cell, options))

    def finish(self, cell, options="", fate=""):
        """Submit the cell, and return its job once that has succeeded."""
        self.submit(f"{_tidy(cell)}{SHOW}", f"--every 1 --env 'FATE={fate}' {options}")
        return succeeds(preempt.jobs()[0])

    def assert_same(self, cell, options="", fate=""):
        """The job leaves in `result` what the cell does when it is then run here."""
        job = self.finish(cell, options, fate)
        assert result_in(job.logs()) == result_in(self.run(_tidy(cell) + SHOW).text)
        assert not fate or "Resuming from" in job.logs()
        return job

    def shut_down(self):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)


def _tidy(cell):
    return textwrap.dedent(cell).strip("\n")


def submitting(cell, options=""):
    return f"%%preempt_submit {options}\n{_tidy(cell)}"
