from playwright.sync_api import expect
from rigs import terminal
from rigs.lab import notebook_page, screenshot

MARKUP = "<img src=x> $a$ & b"


def test_the_card_follows_a_job_in_jupyterlab(folder, gated):
    expect.set_options(timeout=60_000)
    cell = f"%%preempt_submit --name '{MARKUP}'\nprint({MARKUP!r}){gated.code}"
    with notebook_page(folder, "%load_ext jupyter_preempt", cell) as page:
        card = page.locator(".preempt-card")
        expect(card.get_by_role("status")).to_have_text("running")
        expect(card.locator("b")).to_have_text(MARKUP)
        expect(card.locator("pre")).to_contain_text(MARKUP)
        expect(card.locator("img")).to_have_count(0)
        terminal.preempt("evict", MARKUP, "--notice", 10)
        expect(card).to_contain_text("1 eviction")
        screenshot(page, "card-running")
        gated.gate.touch()
        expect(card.get_by_role("status")).to_have_text("succeeded")
        expect(card.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "100")
        screenshot(page, "card-succeeded")
