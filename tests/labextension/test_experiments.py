"""A sweep's card, cost, and the ways into a worker."""

import re
import sys

import pytest
from playwright.sync_api import expect
from rigs import lab, terminal
from rigs.jobs import configure, folder_of, queue
from rigs.lab import MARKUP, press, tab
from rigs.ports import free_port
from rigs.waiting import until

import jupyter_preempt as preempt

LOAD = "%load_ext jupyter_preempt\nimport math, os, time, jupyter_preempt as preempt"
SWEEP = f"""%%preempt_submit --name search --sweep lr=0.01,0.03,0.1 --sweep 'tag=a,{MARKUP}' --max-parallel 3
for step in range(60):
    loss = math.exp(-lr * step) + len(tag) / 50
    preempt.log(loss=loss, precision=loss, mAP=loss, r2=loss); time.sleep(0.02)
while lr == 0.1 and not os.path.exists(os.environ["GATE"]): time.sleep(0.1)
"""


@pytest.mark.parametrize("source", ["server", pytest.param("kernel", marks=pytest.mark.soak)])
def test_a_sweep_is_compared_cancelled_retried_and_pulled(source, browser, gate, new_server):
    off = 'c.ServerApp.jpserver_extensions = {"jupyter_preempt": False}' * (source == "kernel")
    page = lab.open_notebook(browser, new_server(app="jupyterlab", config=off), LOAD, SWEEP)
    card = page.locator(".preempt-card")
    expect(card.get_by_role("status")).to_have_text("4 succeeded, 2 running")
    rows = card.locator("tbody tr")
    expect(rows.first).to_contain_text("search-4")
    expect(rows.last).to_contain_text(re.compile(rf"search-1[\d.]+0\.01{re.escape(MARKUP)}"))
    expect(card.get_by_role("img", name="Chart of loss")).to_be_visible()
    expect(card.get_by_role("button", name="Pull the checkpoint of search-4")).to_be_visible()
    lab.screenshot(page, f"sweep-{source}")
    lab.assert_accessible(page)
    with page.expect_download() as download:
        press(card, "Metrics as CSV")
    assert download.value.path().read_text().startswith('"job","lr","tag","step","loss"')
    press(card, "Cancel all")
    press(card, "Yes, cancel all")
    expect(card.get_by_role("status")).to_have_text("4 succeeded, 2 cancelled")
    gate.touch()
    press(card, "Retry the rest")
    expect(card.get_by_role("status")).to_have_text("6 succeeded")
    for metric in ("precision", "mAP", "r2"):
        card.get_by_label("Metric").select_option(metric)
        expect(card.get_by_label("Direction")).to_have_value("highest")
    press(card, "Pull the best, search-1")
    expect(page.locator(".jp-Notebook")).to_contain_text("Pulled from job search-1")
    if source == "server":
        expect(page.locator(".jp-Notebook")).to_contain_text("pull search --highest=r2 --wait")
        told = page.locator(".jp-toast-message")
        expect(told.last).to_have_text("Sweep search has ended: 6 succeeded.")
        assert not [text for text in told.all_inner_texts() if "Job" in text]


@pytest.mark.soak
def test_cost_a_shell_and_tensorboard_from_the_sidebar(browser, gate, new_server):
    configure("price = 360", "on-demand-price = 900")
    job = queue(
        "import time\nfrom torch.utils.tensorboard import SummaryWriter\n"
        "writer = SummaryWriter('runs', flush_secs=1)\n"
        "for step in range(5000):\n    writer.add_scalar('perplexity', 1 / (step + 1), step); time.sleep(0.1)",
        every=10,
    )
    terminal.is_safe(job, 10)
    server, port = new_server(app="jupyterlab"), free_port()
    page = lab.open_notebook(browser, server, LOAD, f"%preempt forward job {port}")
    expect(page.locator(".jp-Notebook").get_by_role("link")).to_have_attribute(
        "href", f"{server.url}preempt/forward/{job.id}/{port}/"
    )
    sidebar = lab.open_sidebar(page)
    page.add_style_tag(content="#preempt-sidebar { width: 250px !important }")
    sidebar.locator("[data-job]").click()
    expect(sidebar).to_contain_text(re.compile(r"Spent\$\d.*Projected.*Saved against on-demand"))
    tab(sidebar, "Worker")
    sidebar.get_by_label("Port", exact=True).fill(str(port))
    serve = f"{sys.executable} -m tensorboard.main --logdir runs --port {port} --load_fast false"
    sidebar.get_by_label("Command").fill(serve)
    press(sidebar, "Forward")
    with page.expect_popup() as opened:
        sidebar.get_by_role("link").click()
    board = opened.value
    expect(board.get_by_text("perplexity").first).to_be_visible()
    terminal.preempt("evict", job.id)
    terminal.reaches(job, attempt=2)
    board.reload()
    expect(board.get_by_text("perplexity").first).to_be_visible()
    lab.screenshot(board, "tensorboard")
    board.close()

    press(sidebar, "Open a shell")
    page.locator(".jp-Terminal").click()
    page.keyboard.type("touch from-the-shell\n")
    until((folder_of(job).path / "work/from-the-shell").exists)
    lab.screenshot(page, "sidebar-worker")
    lab.assert_accessible(page)
    page.get_by_role("tab", name="train.ipynb").click()
    press(sidebar, "Pull its checkpoint")
    expect(page.locator(".jp-Notebook")).to_contain_text("This is its last safe checkpoint")
    assert preempt.job("job").state == "running"
