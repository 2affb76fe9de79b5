"""Plots, tables and HTML appear as they would in the cell: once, and unable to run on the page."""

import pytest
from rigs import terminal
from rigs.jobs import folder_of, queue, reports_of

import jupyter_preempt as preempt
from jupyter_preempt.views.displays import Displays
from jupyter_preempt.views.lines import Tail
from jupyter_preempt.views.rich_output import safe_forms

SHOWING = """
from IPython.display import HTML, clear_output, update_display
import time
status = display(HTML("<b>starting</b>"), display_id=True)
display(HTML("<i>old</i>"), display_id="named")
for step in range(6):
    print("step", step)
    display(HTML(f"<p>table {step}</p>"))
    status.update(HTML(f"<b>at {step}</b>"))
    time.sleep(0.15); tick()
update_display(HTML("<i>new</i>"), display_id="named")
"""
SHOWN = ["<b>at 5</b>", "<i>new</i>", *(f"<p>table {step}</p>" for step in range(6))]
REDRAWING = """
from IPython.display import HTML, clear_output
for step in range(3000):
    clear_output(wait=True)
    print("frame", step)
    display(HTML(f"<p>{step}</p>" + " " * 5000)); tick()
"""


def in_the_card(job):
    news = Displays(folder_of(job).layout, reports_of(job)).news()
    forms = {output["key"]: output["forms"] for output in news["changed"]}
    return [forms[key]["text/html"].strip() for key in news["keys"]]


def as_text(reply):
    return "".join(o if isinstance(o, str) else o["text/html"].strip() for o in reply.outputs)


def test_each_output_is_there_once_after_a_resume(new_kernel):
    kernel = new_kernel()
    reply = kernel.submit(SHOWING, "--wait --every 2 --env 'FATE=4s 1n'")
    job = preempt.job("job")
    assert len(job.status()["attempts"]) == 3
    assert in_the_card(job) == SHOWN
    assert [o["text/html"] for o in reply.outputs if isinstance(o, dict)] == SHOWN
    assert "step 0\n<p>table 0</p>step 1\n<p>table 1</p>" in as_text(reply)
    assert "table 5\n" in job.logs() and "at 5\n" in job.logs()
    assert "<" not in job.logs() and "\x1b" not in job.logs() and "at 2" not in job.logs()

    reply = kernel.submit(REDRAWING, "--wait --name live --every 1000 --env FATE=1500s")
    job = preempt.job("live")
    assert in_the_card(job) == ["<p>2999</p>"]
    assert as_text(reply).startswith("frame 2999\n<p>2999</p>")
    lines = Tail(folder_of(job).layout, 6, heeds_clears=True).news()["lines"]
    assert [text for _, _, text in lines][:2] == ["frame 2999", "2999"]
    assert (
        sum(p.stat().st_size for p in folder_of(job).path.glob("attempts/*/displays.jsonl")) < 1e6
    )


def test_outputs_come_home_from_any_worker(backend):
    code = "display({'text/html': '<b>far</b>'}, raw=True)"
    assert in_the_card(terminal.succeeds(queue(code))) == ["<b>far</b>"]


def test_capture_survives_a_resume_and_pull_leaves_the_kernels_own_tools(new_kernel):
    kernel = new_kernel()
    kernel.run("from tqdm.notebook import tqdm\nfrom IPython.display import display, HTML")
    kernel.run("before = tqdm, display")
    job = kernel.finish(
        """
        %%capture out
        from tqdm.notebook import tqdm
        from IPython.display import display
        for step in tqdm(range(4)):
            print("hidden", step); display(HTML(f"<b>{step}</b>")); tick()
        result = 1
        """,
        fate="3",
    )
    assert "hidden" not in job.logs() and in_the_card(job) == []
    kernel.run("%preempt pull job")
    assert kernel.value("before == (tqdm, display)")
    shown = kernel.run("out.show()")
    assert shown.text.startswith("".join(f"hidden {step}\n" for step in range(4)))
    assert [forms["text/html"] for forms in shown.shown] == [f"<b>{n}</b>" for n in range(4)]
    assert not kernel.run("%%capture\n%%preempt_submit --name quiet\ny = 1").shown


@pytest.mark.parametrize(
    "forms",
    [
        {"text/html": "<img src=x onerror=steal()><a href='javascript:steal()'>x</a>"},
        {"text/html": "<img src='/api/steal'><p style='position: fixed; background: url(steal)'>"},
        {"text/html": "<form action=/steal><object data=steal></object><base href=//steal>"},
        {"text/markdown": "[x](javascript:steal()) <img src=x onerror=steal()>"},
        {"image/svg+xml": "<svg onload=steal()>"},
        {"image/png": '"><script>steal()</script>', "application/javascript": "steal()"},
    ],
)
def test_nothing_of_a_workers_can_act_on_the_page(forms):
    assert "steal" not in str(safe_forms({"text/plain": "x", **forms}))


def test_html_with_a_script_gets_a_frame_that_it_cannot_leave():
    html = safe_forms({"text/html": '<script>a("</iframe>")</script>"><b>'})["text/html"]
    assert html.count("<") == 2 and 'sandbox="allow-scripts"' in html
