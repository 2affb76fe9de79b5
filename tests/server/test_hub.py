import json
import random
import socket
import subprocess

import httpx
import pytest
import websocket
from playwright.sync_api import expect
from rigs import lab
from rigs.confine import USER
from rigs.hub import Hub
from rigs.server import Stream
from rigs.waiting import until

from jupyter_preempt.formats.attempt_report import read_attempts
from jupyter_preempt.store.jobs import Store
from jupyter_preempt.store.lookup import find_job

pytestmark = [pytest.mark.hub, pytest.mark.timeout(500)]
SITE = """
default = "site"
[profiles.site]
backend = "slurm"
partition = "scavenger"
every = 10
[limits]
gpus = 1
"""
CELL = """
import os, random, time, kernel_only
random.seed(3); draws = []; open("private.txt", "w").write(kernel_only.NAME)
while len(draws) % 50 or not os.path.exists(os.path.expanduser("~/gate")):
    draws.append(random.random()); print("step", len(draws)); time.sleep(0.05)
print("sum", len(draws), sum(draws))
"""


def let_two_minutes_pass(store, job):
    """For what the other host can see of the first: its supervisor's lease, and a job's reports."""
    for path in (store.root / "supervisors/login.json", store.folder(job.id).layout.events(1)):
        text = path.read_text()
        rows = [json.loads(row) for row in (text.splitlines() if "events" in path.name else [text])]
        aged = [{k: v - 120 if k in ("time", "expires") else v for k, v in r.items()} for r in rows]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in aged))


def assert_kept_out(hub, browser, job):
    hub.start("colleague")
    token = hub.token("colleague")
    client = httpx.Client(headers={"Authorization": f"token {token}"})
    page = lab.new_page(browser)
    hub.log_in(page, "colleague", "lab")
    expect(lab.open_sidebar(page)).to_contain_text("No jobs yet")
    own, other = (f"{hub.url}user/{name}/" for name in ("colleague", USER))
    assert client.get(f"{own}preempt/api/jobs").json() == []
    assert client.get(f"{other}preempt/api/jobs").status_code == 403
    routes = [("GET", ""), ("GET", "/log"), ("GET", "/files/private.txt"), ("GET", "/usage.csv")]
    for method, end in routes + [
        ("POST", f"/{do}") for do in ("cancel", "evict", "resume", "forward")
    ]:
        path = f"preempt/api/jobs/{job.id}{end}"
        assert client.request(method, own + path).status_code == 404
        assert client.request(method, other + path).status_code == 403
        assert page.request.fetch(other + path, method=method, max_redirects=0).status == 403
    path = f"preempt/forward/{job.id}/8123/private.txt"
    assert client.get(own + path).status_code == 404
    assert client.get(other + path).status_code in (302, 403)
    assert Stream(own, token, [f"log/{job.id}"]).wait_for(f"log/{job.id}")["gone"]
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        Stream(other, token)
    theirs = {"JUPYTER_PREEMPT_HOME": str(hub.home(USER) / ".local/share/jupyter/preempt")}
    for env in ({}, theirs):
        for verb in ("logs", "cancel"):
            done = hub.as_user(
                "colleague", "preempt", verb, job.id, env=env, stderr=subprocess.STDOUT
            )
            said = done.communicate()[0]
            assert done.returncode == 1 and "Traceback" not in said, said
    page.close()


def test_jobs_outlive_culling_come_back_on_another_host_and_are_private(browser, monkeypatch):
    for name in ("JUPYTER_PREEMPT_HOME", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "PYTHONPATH"):
        monkeypatch.delenv(name)
    with Hub(SITE) as hub:
        store = Store(hub.home(USER) / ".local/share/jupyter/preempt")
        submits = [
            f"%%preempt_submit {line}{CELL}"
            for line in ("--name far", "--name near --on local --every 10", "--gpus 2")
        ]
        lab.write_notebook(
            hub.home(USER) / "a.ipynb", "%load_ext jupyter_preempt", *submits, kernel="other"
        )
        page = lab.new_page(browser)
        hub.log_in(page, USER, "lab/tree/a.ipynb")
        lab.run_all(page)
        notebook = page.locator(".jp-Notebook")
        expect(notebook).to_contain_text("--gpus 2 is above the limit of 1")
        far, near = find_job(store, "far"), find_job(store, "near")
        told = [any("When the hub stops" in note for note in job.notes) for job in (far, near)]
        assert told == [False, True] and far.python == str(hub.python)

        sidebar = lab.open_sidebar(page)
        sidebar.locator(f"[data-job='{far.id}']").click()
        expect(sidebar.get_by_role("log")).to_contain_text("step 20")
        lab.press(sidebar, "Evict as a drill")
        lab.press(sidebar, "Yes, evict")
        expect(sidebar).to_contain_text("1 eviction survived")
        expect(sidebar.get_by_role("log")).to_contain_text("Resuming from")
        with page.expect_download() as download:
            lab.press(sidebar, "Download")
        assert "--- attempt 2 ---" in download.value.path().read_text()
        lab.screenshot(page, "hub")
        lab.tab(sidebar, "Worker")
        sidebar.get_by_label("Port", exact=True).fill("8123")
        for _ in range(2):  # What is being typed outlasts the job's news.
            before = sidebar.inner_text()
            until(lambda before=before: sidebar.inner_text() != before)
        expect(sidebar.get_by_label("Port", exact=True)).to_have_value("8123")
        sidebar.get_by_label("Command").fill("python -m http.server -b 127.0.0.1 8123")
        lab.press(sidebar, "Forward")
        with page.expect_popup() as opened:
            sidebar.get_by_role("link").click()
        expect(opened.value.get_by_role("link", name="private.txt")).to_be_visible()
        assert opened.value.evaluate("fetch('private.txt').then(reply => reply.status)") == 200
        opened.value.close()
        assert_kept_out(hub, browser, far)
        page.close()

        hub.cull(USER)
        layout = store.folder(far.id).layout
        worker = read_attempts(layout)[-1].worker
        hub.as_user(USER, "scancel", "--signal=KILL", worker).communicate()
        until(lambda: [a for a in read_attempts(layout)[2:] if a.running])

        socket.sethostname("other")
        for name in store.root.glob("supervisors/*.host"):  # Or it would be the same host, renamed.
            name.unlink()
        let_two_minutes_pass(store, near)
        hub.start(USER)
        layout = store.folder(near.id).layout
        until(
            lambda: [a for a in read_attempts(layout) if a.host == "other"],
            what=lambda: (store.read(near.id), [a.host for a in read_attempts(layout)]),
        )
        page = lab.new_page(browser)
        # In the first workspace the sidebar may come back open, and a click would shut it.
        hub.log_in(page, USER, "lab/workspaces/second")
        expect(page.locator(".jp-Launcher")).to_be_visible()
        sidebar = lab.open_sidebar(page)
        expect(sidebar.locator("[data-job]")).to_contain_text(["1 eviction", "2 evictions"])
        sidebar.locator(f"[data-job='{far.id}']").click()
        lab.press(sidebar, "Cancel")
        lab.press(sidebar, "Yes, cancel")
        expect(sidebar.get_by_role("status")).to_have_text("cancelled")
        (hub.home(USER) / "gate").touch()
        lab.press(sidebar, "Resume")
        for job in (far, near):
            until(lambda job=job: store.read(job.id).state == "succeeded")
            said = hub.as_user(USER, "preempt", "logs", job.id).communicate()[0]
            (_, count, total), generator = said.splitlines()[-1].split(), random.Random(3)
            assert float(total) == sum(generator.random() for _ in range(int(count)))
        page.close()
