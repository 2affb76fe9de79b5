"""A job feels like a running cell: its outputs, the way on from a failure, and its keys."""

import re
import signal

import pytest
from playwright.sync_api import expect
from rigs import lab, terminal
from rigs.jobs import queue
from rigs.lab import press, tab
from rigs.waiting import until

import jupyter_preempt as preempt

LOAD = "%load_ext jupyter_preempt\nimport math, time, jupyter_preempt as preempt\nlr = 0.1"
FAULTY = """%%preempt_submit --name run --every 10
from IPython.display import HTML, Image
display(Image("given.png"))
probe = "try { parent.document.title; say('open') } catch { say('closed') }"
display(HTML(f"<p id=x></p><script>const say = t => x.innerText = t; {probe}</script>"))
table = display(HTML("<table><tr><td>no loss yet</table>"), display_id=True)
for step in range(40):
    loss = math.exp(-lr * step) + 0 / (step - 25)
    preempt.log(loss=loss); table.update(HTML(f"<table><tr><th>step<td>{step}</table>"))
preempt.log(accuracy=0.9)
"""


def set_source(page, index, old, new):
    editor = page.locator(".jp-Cell .cm-content").nth(index)
    text = "\n".join(editor.locator(".cm-line").all_text_contents())
    editor.fill(text.replace(old, new))


def test_from_a_failure_to_a_second_run_and_their_comparison(browser, gate, new_server):
    server = new_server(app="jupyterlab")
    page = lab.open_notebook(browser, server, LOAD, FAULTY, "pass")
    card, notebook = page.locator(".preempt-card"), page.locator(".jp-Notebook")
    expect(card.locator(".preempt-failure code")).to_contain_text("0 / (step - 25)")
    outputs = card.get_by_role("region", name="Output")
    expect(outputs.locator("img")).to_have_js_property("naturalWidth", 300)
    expect(outputs.frame_locator("iframe").locator("#x")).to_have_text("closed")
    expect(outputs.locator("iframe")).not_to_have_attribute("height", "300")
    expect(outputs.locator("td")).to_have_text("24")
    card.scroll_into_view_if_needed()
    lab.screenshot(page, "card-failed")
    lab.assert_accessible(page)

    for place in (card.locator(".preempt-title b"), card.get_by_role("button", name="Details")):
        place.click()
        for key in ("ArrowDown", "m", "d", "d", "ArrowUp", "x"):
            page.keyboard.press(key)
    card.get_by_role("tab", name="Log").click()
    page.keyboard.press("ArrowRight")
    expect(card.get_by_role("tab", name="Charts")).to_have_attribute("aria-selected", "true")
    expect(page.locator(".jp-CodeCell")).to_have_count(3)

    set_source(page, 1, "step - 25", "step - 25.5")
    press(card, "Go on from step 20 with the mended cell")
    expect(card.get_by_role("status")).to_have_text("succeeded")
    assert preempt.job("run").status()["attempts"][0]["first_step"] == 20
    press(card, "Pull into this notebook")
    expect(notebook).to_contain_text(re.compile("pull run --wait.*Variables: ", re.S))

    set_source(page, 0, "0.1", "0.2")
    set_source(page, 3, "pass", "print(f'now {loss:.5f}')")
    notice = page.get_by_role("button", name="Show jobs")
    expect(notice).to_have_count(0)  # Those of the first two jobs have closed.
    lab.menu(page, "Run", "Restart Kernel and Run All Cells…")
    press(page, "Confirm Kernel Restart")
    expect(notebook).to_contain_text("now 0.00041")

    third, second, first = preempt.jobs()
    notice.click()
    sidebar = page.locator("#preempt-sidebar")
    expect(sidebar.locator(".preempt-chosen")).to_contain_text(third.id)
    page.get_by_role("tab", name="File Browser").click()
    expect(lab.open_sidebar(page).locator(".preempt-chosen")).to_contain_text(third.id)
    tab(sidebar, "Charts")
    expect(sidebar.get_by_role("img", name="Chart of accuracy")).to_be_visible()
    lab.screenshot(page, "sidebar-single-point")
    press(sidebar, "All jobs")
    expect(sidebar.locator("[data-job]").first).to_contain_text(re.compile(r"accuracy 0.9 · .*B"))
    press(sidebar, "Compare jobs")
    for job in (first, second, third):
        sidebar.locator(f"[data-job='{job.id}']").click()
    press(sidebar, "Compare 3 jobs")
    expect(sidebar.get_by_role("group", name="lr")).to_have_text("lr0.10.10.2")
    expect(sidebar.locator("[data-change='+']").first).to_contain_text("25.5")
    expect(sidebar.get_by_role("img", name="Chart of loss")).to_be_visible()
    lab.screenshot(page, "sidebar-comparison")
    lab.assert_accessible(page)
    press(sidebar, "All jobs")
    press(sidebar, "Done")
    sidebar.locator(f"[data-job='{first.id}']").click()
    press(sidebar, "Remove")
    press(sidebar, "Yes, remove")
    expect(sidebar.locator("[data-job]")).to_have_count(2)


@pytest.mark.soak
def test_a_frozen_server_is_noticed_and_a_cell_in_the_job_is_on_the_timeline(
    browser, gate, new_server
):
    job, server, page = queue(lab.TRAINING), new_server(app="jupyterlab"), lab.new_page(browser)
    page.goto(f"{server.url}lab?token={server.token}")
    sidebar = lab.open_sidebar(page)
    sidebar.locator("[data-job]").click()
    terminal.preempt("exec", job.id, "loss = 0")
    tab(sidebar, "Timeline")
    expect(sidebar).to_contain_text(re.compile(r"After step [\d,]+loss = 0"))
    lab.screenshot(page, "sidebar-exec")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(sidebar).to_contain_text("This is as it was")
        press(sidebar, "Cancel")
        press(sidebar, "Yes, cancel")
        expect(sidebar).to_contain_text("Try again when it is back")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(sidebar).not_to_contain_text("does not answer")
    assert job.state == "running"


@pytest.mark.soak
def test_go_to_the_cell_finds_its_own_notebook_and_scrolls_there(browser, gate, new_server, folder):
    filler = ["x = 1\n" * 8] * 60
    server = new_server(app="jupyterlab")
    page = lab.open_notebook(browser, server, LOAD, *filler, "%%preempt_submit\ny = 1", *filler)
    until(preempt.jobs)
    (folder / "copy.ipynb").write_bytes((folder / "train.ipynb").read_bytes())
    page.close()
    page = lab.new_page(browser)
    page.goto(f"{server.url}lab/workspaces/other/tree/copy.ipynb?token={server.token}")
    lab.wait_for_kernel(page)
    sidebar = lab.open_sidebar(page)
    sidebar.locator("[data-job]").click()
    press(sidebar, "Go to the cell")
    expect(page.locator(".lm-TabBar-tab.jp-mod-current")).to_have_text("train.ipynb")
    expect(
        page.locator(".jp-Cell.jp-mod-active:visible", has_text="preempt_submit")
    ).to_be_in_viewport()
