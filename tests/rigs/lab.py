"""A real JupyterLab on loopback, in a real Chromium."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright
from rigs import parts
from rigs.waiting import until

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextlib.contextmanager
def _server(folder):
    runtime, token = folder.parent / "runtime", secrets.token_hex()
    options = {
        "ip": "127.0.0.1",
        "port": 0,
        "IdentityProvider.token": token,
        "LabApp.news_url": "",
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += [f"--{name}={value}" for name, value in options.items()]
    env = {**os.environ, "JUPYTER_RUNTIME_DIR": str(runtime)}

    def address():
        for path in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(ValueError):
                return json.loads(path.read_text())["url"]

    with subprocess.Popen(command, cwd=folder, env=env) as server:
        try:
            yield until(address), token
        finally:
            server.terminate()


@contextlib.contextmanager
def notebook_page(folder, *cells):
    """The page of a notebook with these cells, which have been told to run."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "train.ipynb")
    with _server(folder) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=parts.program("chromium"), args=_QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.set_default_timeout(90_000)
        page.goto(f"{url}lab/tree/train.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        yield page
        browser.close()


def screenshot(page, name):
    """Kept in the folder that SCREENSHOTS names, for a person to look at."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))
