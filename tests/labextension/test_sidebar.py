import re
import time

import pytest
from playwright.sync_api import expect
from rigs import lab, terminal
from rigs.jobs import queue
from rigs.lab import MARKUP, press, tab

import jupyter_preempt as preempt


def test_the_sidebar_at_250_pixels_in_both_themes_and_by_keyboard(browser, gate, new_server):
    server = new_server(app="jupyterlab")
    page = lab.new_page(browser)
    page.goto(f"{server.url}lab?token={server.token}")
    sidebar = lab.open_sidebar(page)
    expect(sidebar).to_contain_text("%%preempt_submit")
    lab.screenshot(page, "sidebar-empty")
    lab.assert_accessible(page)
    page.add_style_tag(content="#preempt-sidebar { width: 250px !important }")

    cell = f"%%preempt_submit --name '{MARKUP}'\n{lab.TRAINING}"
    lab.write_notebook(server.folder / "train.ipynb", "%load_ext jupyter_preempt", cell, "pass")
    page.goto(f"{server.url}lab/tree/train.ipynb")
    lab.run_all(page)
    expect(page.locator(".preempt-card")).to_contain_text("running")
    if not sidebar.is_visible():
        lab.open_sidebar(page)
    page.add_style_tag(content="#preempt-sidebar { width: 250px !important }")
    queue("1 / 0", name="broken")
    expect(page.locator(".jp-toast-message")).to_have_text("Job broken has failed.")
    entries = sidebar.locator("[data-job]")
    expect(entries).to_contain_text([MARKUP, "ZeroDivisionError"])
    sidebar.get_by_label("Filter jobs").select_option("Failed")
    expect(entries).to_contain_text(["broken"])
    expect(entries).to_have_count(1)
    sidebar.get_by_label("Filter jobs").select_option("All")
    sidebar.get_by_label("Search jobs").fill("IMG run")
    expect(entries).to_contain_text([MARKUP])
    expect(entries).to_have_count(1)
    sidebar.get_by_label("Search jobs").fill("")
    terminal.preempt("evict", MARKUP)

    def check(name):
        lab.screenshot(page, f"sidebar-{name}")
        lab.assert_accessible(page)
        wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).length"
        assert not sidebar.locator(".preempt, .preempt-chosen, .preempt-entries").evaluate_all(wide)

    for theme in ("Light", "Dark"):
        lab.menu(page, "Settings", "Theme", f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        check(f"{theme}-list")
        sidebar.get_by_label("Search jobs").focus()
        for key in ("Tab", "Tab", "ArrowDown", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        expect(sidebar.get_by_role("button", name="All jobs")).to_be_focused()
        expect(sidebar.get_by_role("log")).to_contain_text("done")
        check(f"{theme}-Log")
        sidebar.get_by_role("tab", name="Log").focus()
        for name, shown in {"Charts": "loss", "Timeline": "evicted", "Files": "plot.png"}.items():
            page.keyboard.press("ArrowRight")
            expect(sidebar.get_by_role("tabpanel", name=name)).to_contain_text(shown)
            check(f"{theme}-{name}")
        press(sidebar, "All jobs")
        expect(entries.first).to_be_focused()
        tab(sidebar, "Nodes")
        expect(sidebar).to_contain_text("Free CPUs")
        check(f"{theme}-nodes")
        tab(sidebar, "Jobs")

    lab.menu(page, "File", "Save Notebook")
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    lab.menu(page, "File", "Close All Tabs")
    sidebar.get_by_role("button", name=MARKUP).click()
    press(sidebar, "Go to the cell")
    expect(page.locator(".jp-Cell.jp-mod-active")).to_contain_text("%%preempt_submit")
    sidebar.get_by_role("button", name="Cancel").focus()
    for key in ("Enter", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(sidebar.get_by_role("status")).to_have_text("cancelled")


def test_notebook_7_has_the_card_and_the_sidebar(browser, new_server):
    server = new_server(app="notebook")
    cell = "%%preempt_submit\nfor n in range(5000): print('line', n)"
    lab.write_notebook(server.folder / "train.ipynb", "%load_ext jupyter_preempt", cell)
    page = lab.new_page(browser)
    page.goto(f"{server.url}notebooks/train.ipynb?token={server.token}")
    lab.run_all(page)
    expect(page.locator(".preempt-card").get_by_role("status")).to_have_text("succeeded")
    lab.menu(page, "View", "Left Sidebar", "Show Preempt jobs")
    sidebar = page.locator("#preempt-sidebar")
    sidebar.locator(f"[data-job='{preempt.jobs()[0].id}']").click()
    shown = sidebar.locator(".preempt-line")
    expect(shown.last).to_have_text("line 4999")
    press(sidebar, "Show earlier lines")
    expect(shown).to_have_count(800)
    assert shown.all_inner_texts() == [f"line {n}" for n in range(4200, 5000)]
    lab.screenshot(page, "notebook-7")


@pytest.mark.soak
def test_a_late_sync_is_warned_of_and_an_end_is_told_on_return(browser, gated, new_server):
    server, job, page = new_server(app="jupyterlab"), gated.queue(), lab.new_page(browser)

    def late(route):
        """A local checkpoint is safe at once, so the server's news is altered."""
        since = f'"unsynced_since": {time.time() - 300}'
        upstream = route.connect_to_server()
        upstream.on_message(
            lambda text: route.send(re.sub(r'"unsynced_since": ?null', since, text))
        )

    page.route_web_socket(re.compile("preempt/api/stream"), late)
    page.goto(f"{server.url}lab?token={server.token}")
    sidebar = lab.open_sidebar(page)
    expect(sidebar).to_contain_text("running")
    sidebar.locator("[data-job]").click()
    expect(sidebar).to_contain_text("Sync lags: a checkpoint from 5m")
    page.goto("about:blank")
    gated.assert_exact(job)
    page.goto(f"{server.url}lab")
    expect(page.locator(".jp-toast-message")).to_contain_text("has succeeded")


@pytest.mark.confined
@pytest.mark.soak
def test_the_sidebar_says_why_a_pod_waits(browser, kube, new_server):
    kube.allow_nodes()
    node = kube.add_node({"nvidia.com/gpu.product": "NVIDIA-A100"}, gpus=2)
    kube.add_pod("greedy", {"nvidia.com/gpu": 2}, nodeName=node)
    queue("x = 1", gpus=1)
    server, page = new_server(app="jupyterlab"), lab.new_page(browser)
    page.goto(f"{server.url}lab?token={server.token}")
    sidebar = lab.open_sidebar(page)
    expect(sidebar).to_contain_text("No GPU is free")
    sidebar.locator("[data-job]").click()
    expect(sidebar.get_by_role("list", name="Evidence")).to_contain_text("greedy holds 2")
    expect(sidebar.locator(".preempt-why code")).to_have_text("priority-class")
    lab.screenshot(page, "sidebar-why")
    lab.assert_accessible(page)
    press(sidebar, "All jobs")
    tab(sidebar, "Nodes")
    expect(sidebar).to_contain_text("0 of 2")
    lab.screenshot(page, "sidebar-kubernetes-nodes")
