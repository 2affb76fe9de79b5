"""The card and the panel in JupyterLab: drawn from the server, and as widgets."""

import contextlib
import re

import nbformat
import pytest
from playwright.sync_api import expect
from rigs import lab
from rigs.jobs import record_of
from rigs.lab import MARKUP, press, tab
from rigs.waiting import until

import jupyter_preempt as preempt

LOAD = "%load_ext jupyter_preempt"
SUBMIT = f"%%preempt_submit --name '{MARKUP}' --every 20\n{lab.TRAINING}"


def last_step(view):
    return max(map(int, re.findall(r"step (\d+) done", view.inner_text())), default=-1)


def assert_lines_arrive(view):
    before = until(lambda: last_step(view) + 1)
    until(lambda: last_step(view) > before + 20)


def evict_and_see_it_recover(view):
    expect(view.locator("dd").first).to_contain_text("step")
    press(view, "Evict as a drill")
    press(view, "Yes, evict")
    expect(view).to_contain_text("1 eviction survived")
    expect(view.get_by_role("status")).to_have_text("running")
    expect(view.locator(".preempt-verdict")).to_contain_text("Resume verified")
    safe = view.locator("dd").first
    expect(safe).not_to_have_text(safe.inner_text())


def look_at_the_details(page, view, name):
    log = view.get_by_role("log")
    expect(log.locator(".preempt-boundary")).to_have_text("attempt 2")
    view.get_by_label("Search the log").fill("IN RED")
    expect(log.locator(".preempt-line")).to_have_text([f"{MARKUP} in red"])
    expect(log.locator("[style*=oklch] mark")).to_have_text("in red")
    view.get_by_label("Search the log").fill("bar ")
    expect(log.locator(".preempt-line")).to_have_text(["bar 100%"])
    press(view, "Follow")
    assert_lines_arrive(log)
    press(view, "Pause")
    paused, further = last_step(log), preempt.jobs()[0].status()["progress"]["step"] + 30
    until(lambda: f"step {further // 10 * 10} done" in preempt.jobs()[0].logs())
    assert last_step(log) == paused
    with page.expect_download() as download:
        press(view, "Download")
    assert "--- attempt 2 ---" in download.value.path().read_text()
    lab.screenshot(page, f"{name}-log")

    tab(view, "Charts")
    expect(view.locator("figcaption b")).to_have_text([MARKUP, "loss", "CPU cores", "Memory"])
    expect(view.locator("img")).to_have_count(0)
    lab.screenshot(page, f"{name}-charts")
    tab(view, "Timeline")
    expect(view.get_by_role("listitem")).to_contain_text(["running", "evicted"])
    lab.screenshot(page, f"{name}-timeline")
    tab(view, "Files")
    expect(view.get_by_alt_text("plot.png")).to_have_js_property("naturalWidth", 300)
    lab.assert_accessible(page)


def cancel_resume_and_pull(view, gate):
    if view.get_by_role("tab", name="Log").count():
        tab(view, "Log")
    press(view, "Cancel")
    press(view, "Keep it running")
    assert not record_of(preempt.jobs()[0]).ending
    assert_lines_arrive(view)
    press(view, "Cancel")
    press(view, "Yes, cancel")
    expect(view.get_by_role("status")).to_have_text("cancelled")
    gate.touch()
    press(view, "Resume")
    expect(view.get_by_role("progressbar").last).to_have_attribute("aria-valuenow", "100")
    press(view, "Pull into this notebook")


def test_the_card_follows_its_job_through_every_restart(browser, gate, new_server, folder):
    server = new_server(app="jupyterlab")
    page = lab.open_notebook(browser, server, LOAD, SUBMIT, "import time; time.sleep(999)")
    card = page.locator(".preempt-card")
    expect(card.locator("b").first).to_have_text(MARKUP)
    assert_lines_arrive(card)
    evict_and_see_it_recover(card)
    lab.screenshot(page, "card")
    press(card, "Details")
    look_at_the_details(page, card, "card")

    def on_disk():
        with contextlib.suppress(nbformat.reader.NotJSONError):  # Jupyter saves in place.
            return nbformat.read(folder / "train.ipynb", 4)

    def saved():
        page.locator("[data-command='docmanager:save']").first.click()
        outputs = until(on_disk).cells[1].outputs
        return outputs[-1]["data"] if outputs else {"text/plain": ""}

    until(lambda: "Evictions: 1" in saved()["text/plain"])
    (kernel,) = server.api.get(f"{server.url}api/kernels").json()
    server.api.post(f"{server.url}api/kernels/{kernel['id']}/restart").raise_for_status()
    page.reload()
    assert_lines_arrive(card)

    server.__exit__()
    expect(card).to_contain_text(re.compile(r"server does not answer. This is as it was \d+s ago"))
    server.__enter__()
    expect(card).not_to_contain_text("does not answer")
    assert_lines_arrive(card)

    page.reload()
    lab.wait_for_kernel(page)
    notices = lab.record_notices(page)
    cancel_resume_and_pull(card, gate)
    expect(page.locator(".jp-Notebook")).to_contain_text("Variables: ")
    until(lambda: notices()[-1:] == [f"Job {MARKUP} has succeeded."], what=notices)
    until(lambda: f"%preempt pull {preempt.jobs()[0].id}" in saved()["text/plain"])
    assert len(str(saved())) < 1000


def test_the_widgets_need_nothing_of_the_server(browser, gate, new_server, tmp_path):
    config = tmp_path / "jupyter_config_dir/labconfig/page_config.json"
    config.parent.mkdir(parents=True)
    config.write_text('{"disabledExtensions": {"jupyter-preempt": true}}')
    off = 'c.ServerApp.jpserver_extensions = {"jupyter_preempt": False}'
    server = new_server(app="jupyterlab", config=off)
    assert server.api.get("jobs").status_code == 404
    busy = "import os, time\nwhile not os.path.exists('free'): time.sleep(0.1)"
    page = lab.open_notebook(browser, server, LOAD, SUBMIT, "%preempt panel", busy)
    card, panel = page.locator(".preempt-card"), page.locator(".preempt-panel")
    assert_lines_arrive(card)
    (server.folder / "free").touch()
    panel.scroll_into_view_if_needed()
    expect(panel.get_by_role("group", name="This notebook")).to_contain_text(MARKUP)
    evict_and_see_it_recover(panel)
    look_at_the_details(page, panel, "panel")
    page.locator("[data-command='docmanager:save']").first.click()
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    page.reload()
    assert_lines_arrive(panel)
    cancel_resume_and_pull(panel, gate)
    expect(panel).to_contain_text(re.compile("Variables: .*loss"))
    press(panel, "Go to the cell")
    expect(card).to_be_in_viewport()
    tab(panel, "Nodes")
    expect(panel).to_contain_text("Free CPUs")


@pytest.mark.soak
def test_a_card_whose_server_has_another_store_asks_its_kernel(browser, gate, new_server, tmp_path):
    server = new_server(app="jupyterlab", env={"JUPYTER_PREEMPT_HOME": str(tmp_path / "other")})
    own = f"%env JUPYTER_PREEMPT_HOME={tmp_path / 'jupyter_preempt_home'}\n{LOAD}"
    page = lab.open_notebook(browser, server, own, SUBMIT)
    assert_lines_arrive(page.locator(".preempt-card"))
    assert server.api.get("jobs").json() == []


@pytest.mark.soak
def test_a_card_far_down_a_reloaded_notebook_can_pull(browser, gate, new_server):
    gate.touch()
    page = lab.open_notebook(browser, new_server(app="jupyterlab"), LOAD, *["1"] * 80, SUBMIT)
    card = page.locator(".preempt-card")
    expect(card.get_by_role("status")).to_have_text("succeeded")
    page.locator("[data-command='docmanager:save']").first.click()
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    page.reload()
    lab.wait_for_kernel(page)
    page.locator(".jp-WindowedPanel-outer").evaluate("e => e.scrollTo(0, 1e6)")
    press(card, "Pull into this notebook")
    expect(page.locator(".jp-Notebook")).to_contain_text("Variables: ")
