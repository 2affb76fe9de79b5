"""What the sidebar shows only of a job that is elsewhere."""

import re
import sys

import pytest
from playwright.sync_api import expect
from rigs import lab, terminal
from rigs.jobs import configure, queue
from rigs.lab import press, tab
from rigs.ports import free_port
from rigs.waiting import until

pytestmark = [pytest.mark.confined, pytest.mark.soak]


def open_the_job(browser, new_server):
    server, page = new_server(app="jupyterlab"), lab.new_page(browser)
    page.goto(f"{server.url}lab?token={server.token}")
    sidebar = lab.open_sidebar(page)
    sidebar.locator("[data-job]").click()
    return page, sidebar


def test_the_place_in_slurms_queue_and_a_shell_in_the_allocation(
    browser, cluster, gated, new_server, tmp_path
):
    urgent = cluster.take_all_nodes(600)
    until(lambda: cluster.in_state("RUNNING"))
    cluster.take_all_nodes(1)
    gated.queue(on="slurm")
    page, sidebar = open_the_job(browser, new_server)
    expect(sidebar.locator(".preempt-chosen")).to_contain_text("number 2 in line")
    lab.screenshot(page, "sidebar-queue")
    cluster.run("scancel", urgent)
    expect(sidebar.get_by_role("status")).to_have_text("running")
    tab(sidebar, "Worker")
    press(sidebar, "Open a shell")
    expect(page.locator(".jp-Terminal")).to_be_visible()
    page.locator(".jp-Terminal").click()
    page.keyboard.type(f"touch {tmp_path}/in-$SLURM_JOB_NAME\n")
    until(lambda: list(tmp_path.glob("in-?*")))


def test_a_pods_transfer_cost_port_and_silence(browser, cloud, new_server):
    configure("price = 360")
    cloud.rate = 2 << 20
    job = queue(
        "import os, time\nwhile True:\n    state = os.urandom(12 << 20); time.sleep(8)", every=1
    )
    page, sidebar = open_the_job(browser, new_server)
    expect(sidebar).to_contain_text(re.compile(r"In transfer[\d.]+ MB to go"))
    expect(sidebar).to_contain_text(re.compile(r"Spent\$\d"))
    lab.screenshot(page, "sidebar-transfer")
    terminal.is_safe(job, 1)

    port = free_port()
    tab(sidebar, "Worker")
    sidebar.get_by_label("Port", exact=True).fill(str(port))
    sidebar.get_by_label("Command").fill(f"{sys.executable} -m http.server -b 127.0.0.1 {port}")
    press(sidebar, "Forward")
    expect(sidebar.get_by_role("link")).to_be_visible()
    page.reload()
    tab(sidebar, "Worker")
    with page.expect_popup() as opened:
        sidebar.get_by_role("link").click()
    expect(opened.value.get_by_role("heading")).to_contain_text("Directory listing")
    opened.value.close()

    cloud.sold_out = True
    cloud.pod(1).proxy.passing.clear()
    expect(sidebar).to_contain_text("is out of reach. This is as it was")
    lab.screenshot(page, "sidebar-out-of-reach")
    cloud.pod(1).proxy.passing.set()
    expect(sidebar).not_to_contain_text("is out of reach")
