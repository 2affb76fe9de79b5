"""How quickly the card, the widgets and the sidebar show things, in a real JupyterLab."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from bench import report, workspace
from rigs import lab
from rigs.jobs import folder_of, queue
from rigs.server import Server

from jupyter_preempt.store.jobs import Store

STAMPS = (
    "import time\nfor n in range(3000):\n    print('at', time.time() * 1000); time.sleep(0.137)"
)
BUSY = "while True: pass"
ONE_MODEL = "import click, pydantic; pydantic.create_model('One', field=(int, 0))"
FLOOD = """
import time
began = time.time()
for n in range(2000):
    for row in range(100): print(f"step {n} row {row} loss 0.123456 accuracy 0.98765 lr 0.0001")
    time.sleep(max(0, began + n / 100 - time.time()))
"""
# From the time that a line holds to the frame that first has it.
_DELAYS = """selector => new Promise(resolve => {
  const seen = new Set(), delays = [];
  const look = () => {
    for (const [, at] of document.querySelector(selector).innerText.matchAll(/at ([\\d.]{15,})/g))
      if (!seen.has(at)) seen.add(at), delays.push(Date.now() - at);
    delays.length > 110 ? resolve(delays.slice(10)) : requestAnimationFrame(look);
  };
  look();
})"""
_FRAMES = """() => new Promise(resolve => {
  const gaps = [], end = performance.now() + 5000;
  let last = performance.now();
  const frame = now => {
    gaps.push(now - last); last = now;
    now < end ? requestAnimationFrame(frame) : resolve(Math.max(...gaps));
  };
  requestAnimationFrame(frame);
})"""
_UNTIL_SHOWN = """([button, text]) => new Promise(resolve => {
  const began = performance.now();
  document.querySelector(button).click();
  const look = () => document.querySelector("#preempt-sidebar").innerText.includes(text)
    ? resolve(performance.now() - began) : requestAnimationFrame(look);
  look();
})"""


def latency(browser: Any, folder: Path) -> None:
    def p95(page: Any, selector: str) -> float:
        page.locator(selector).get_by_text("at 1").first.wait_for()
        return quantiles(page.evaluate(_DELAYS, selector), n=20)[-1]

    submit = f"%load_ext jupyter_preempt\n\n%%preempt_submit\n{STAMPS}".split("\n\n")
    off = 'c.ServerApp.jpserver_extensions = {"jupyter_preempt": False}'
    with Server(folder, "jupyterlab") as server:
        page = lab.open_notebook(browser, server, STAMPS)
        plain = p95(page, ".jp-OutputArea")
        page.close()
    for name, config in (("the card", ""), ("the widget", off)):
        with Server(folder, "jupyterlab", config=config) as server:
            page = lab.open_notebook(browser, server, *submit, BUSY)
            ours = p95(page, ".preempt-card")
            page.close()
        what, peer = f"a line in {name}, kernel busy, p95", f"a cell's own output {plain:.0f} ms"
        report(what, f"{ours:.0f} ms", peer, "250 ms", ours <= 250)
    subprocess.run([sys.executable, "-m", "jupyter_preempt", "rm", "-f", "train"], check=True)


def slowest_reply(server: Server) -> float:
    return max(timed(lambda: server.api.get(f"{server.url}api/status")) for _ in range(200))


def timed(work: Any) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def logs(page: Any, server: Server) -> None:
    sidebar, job = page.locator("#preempt-sidebar"), queue("print('first')", name="large")
    job.wait()
    path = folder_of(job).layout.log(1)
    with open(path, "ab") as log:
        log.writelines(
            [b"a line of a long log, sixty-four bytes long, as they often are.\n" * 16384] * 1024
        )
        log.write(b"the last line\n")
    sidebar.locator(f"[data-job='{job.id}']").wait_for()
    ours = page.evaluate(_UNTIL_SHOWN, [f"[data-job='{job.id}']", "the last line"])
    peer = timed(lambda: subprocess.run(["wc", "-l", path], capture_output=True))
    report("a log of 1 GB opens", f"{ours:.0f} ms", f"wc -l {peer:.0f} ms", "1 s", ours <= 1000)
    lab.press(sidebar, "All jobs")

    calm = page.evaluate(_FRAMES), slowest_reply(server)
    job = queue(FLOOD, name="flood")
    sidebar.locator(f"[data-job='{job.id}']").click()
    sidebar.get_by_text("row 99").first.wait_for()
    flooded = page.evaluate(_FRAMES), slowest_reply(server)
    assert job.state == "running"
    shown = "longest frame {:.0f} ms, slowest reply {:.0f} ms"
    figures = shown.format(*flooded), f"with no job, {shown.format(*calm)}"
    report("10,000 lines a second", *figures, "no freeze", max(flooded) < 250)
    job.cancel()
    lab.press(sidebar, "All jobs")


def listing(page: Any, server: Server) -> None:
    store, job = Store(), queue("for n in range(50): pass")
    job.wait()
    record = json.loads((folder_of(job).path / "job.json").read_text())
    for number in range(1000):
        copy = store.folder(f"{number:08x}").path
        shutil.copytree(
            folder_of(job).path,
            copy,
            symlinks=True,
            ignore=shutil.ignore_patterns("bundle", "job.json"),
        )
        (copy / "job.json").write_text(
            json.dumps({**record, "id": copy.name, "name": f"run {number}"})
        )
    page.locator("#preempt-sidebar").get_by_text("1,003").wait_for()
    ours = median(timed(lambda: server.api.get("jobs").json()) for _ in range(9))
    peer = timed(lambda: server.api.get(f"{server.url}api/contents/jobs").json())
    report(
        "1,000 jobs by REST",
        f"{ours:.0f} ms",
        f"1,000 folders {peer:.0f} ms",
        "300 ms",
        ours <= 300,
    )
    streamed = median(timed(lambda: server.stream("jobs").wait_for("jobs")) for _ in range(5))
    lab.tab(page.locator("#preempt-sidebar"), "Nodes")
    drawn = page.evaluate(_UNTIL_SHOWN, ["#preempt-sidebar [role=tab]", "1,003"])
    figure = f"{streamed:.0f} ms to arrive and {drawn:.0f} ms to draw"
    report("1,000 jobs in the sidebar", figure, "as above", "300 ms", streamed + drawn <= 300)
    floor, whole = (
        median(
            timed(lambda w=w: subprocess.run([sys.executable, *w], capture_output=True, check=True))
            for _ in range(9)
        )
        for w in (["-c", ONE_MODEL], ["-m", "jupyter_preempt", "list"])
    )
    peer = f"importing click and one pydantic model {floor:.0f} ms"
    report("preempt list", f"{whole:.0f} ms", peer, "300 ms", whole <= 300)


if __name__ == "__main__":
    with workspace() as root, lab.chromium() as browser:
        latency(browser, root / "notebooks")
        (root / "notebooks/jobs").symlink_to(Store().root / "jobs")
        with Server(root / "notebooks", "jupyterlab") as server:
            page = lab.new_page(browser)
            page.goto(f"{server.url}lab?reset&token={server.token}")
            lab.open_sidebar(page)
            logs(page, server)
            listing(page, server)
