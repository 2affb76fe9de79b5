"""JupyterLab's pages, in a real Chromium."""

import contextlib
import os
import re
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright
from rigs import parts
from rigs.waiting import until

_AXE = Path(__file__).parents[2] / "labextension/node_modules/axe-core/axe.min.js"
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE = 90_000 if os.environ.get("CI") else 45_000
MARKUP = "<img src=x> $a$ & b"
# With colour, a progress bar, a figure and codes that would steer a terminal.
TRAINING = f"""\
import math, os, random, time, jupyter_preempt as preempt
random.seed(1)
open("plot.png", "wb").write(open("given.png", "rb").read())
print({MARKUP!r}, "\\x1b]0;title\\x07\\x1b[2J\\x1b[31min red\\x1b[0m")
print("bar 10%\\rbar 100%")
for step in range(100_000):
    loss = 2 * math.exp(-step / 100) + random.random() / 9
    preempt.log(**{{{MARKUP!r}: step}})
    if step % 10 == 0: print(f"step {{step}} done")
    time.sleep(0.02)
    if os.path.exists(os.environ["GATE"]): break
"""


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=parts.program("chromium"), args=_QUIET)
        yield browser
        browser.close()


def new_page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(PATIENCE)
    return page


def write_notebook(path, *cells, kernel="python3"):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": kernel, "display_name": kernel}
    nbformat.write(notebook, path)


def open_notebook(browser, server, *cells):
    """The page of a notebook with these cells, which have been told to run."""
    write_notebook(server.folder / "train.ipynb", *cells)
    page = new_page(browser)
    page.goto(f"{server.url}lab/tree/train.ipynb?token={server.token}")
    run_all(page)
    return page


def wait_for_kernel(page):
    """The indicator says "idle" before there is a kernel, when cells are silently not run."""
    page.locator(".jp-Toolbar-kernelName").get_by_text(re.compile("Python 3|other")).wait_for()
    page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()


def run_all(page):
    wait_for_kernel(page)

    def has_begun():
        menu(page, "Run", "Run All Cells")
        with contextlib.suppress(AssertionError):
            expect(page.locator(".jp-InputPrompt").first).to_contain_text(
                re.compile(r"[*\d]"), timeout=5000
            )
            return True

    until(has_begun)


def menu(page, first, *items):
    page.get_by_role("menuitem", name=first, exact=True).click()
    for item in items:
        page.locator(".lm-Menu").last.get_by_text(item, exact=True).click()


def open_sidebar(page):
    page.get_by_role("tab", name="Preempt jobs").click()
    return page.locator("#preempt-sidebar")


def press(place, name):
    place.get_by_role("button", name=name).click()


def tab(place, name):
    place.get_by_role("tab", name=name).click()


def assert_accessible(page):
    if not _AXE.exists():
        parts.missing("axe-core is not installed")
    if not page.evaluate("'axe' in window"):
        page.evaluate(_AXE.read_text())
    found = page.evaluate("axe.run('.preempt').then(result => result.violations)")
    serious = [v for v in found if v["impact"] in ("serious", "critical")]
    assert not [(v["id"], n["html"], n["failureSummary"]) for v in serious for n in v["nodes"]]


def screenshot(page, name):
    """Kept in the folder that SCREENSHOTS names, for a person to look at."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def record_notices(page):
    """Returns a function that lists the notifications from here on. Each shows for only 8 s."""
    page.evaluate(
        """() => {
          window.notices = new Map();
          const look = () => document.querySelectorAll(".jp-toast-message").forEach(
            (toast) => window.notices.set(toast, toast.textContent));
          new MutationObserver(look).observe(document.body, {childList: true, subtree: true});
        }"""
    )
    return lambda: page.evaluate("[...window.notices.values()]")
