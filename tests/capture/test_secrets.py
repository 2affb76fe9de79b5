import re
import stat

from rigs import terminal
from rigs.kernel import submitting

from jupyter_preempt.store.jobs import Store

TOKEN, KEY, PLAIN = "hf_" + "a1B2" * 8, "hf_" + "z9Y8" * 8, "correct-horse-battery"


def test_secrets_reach_the_job_and_no_record_bundle_or_log(new_kernel):
    kernel = new_kernel(env={"DB": PLAIN})
    kernel.run(
        f"%env HF_TOKEN={TOKEN}",
        f"def login(token): return token[::-1]\ndef session(): return login('{KEY}')",
    )
    cell = """
        import os
        result = []
        for i in range(2):
            tick()
            held = os.environ["HF_TOKEN"]
            print(held, os.environ["DB"])
            result.append((held[::-1], os.environ["DB"][::-1], session()))
    """
    assert "Treated as secret" in kernel.submit(cell, "--dry-run").text
    job = kernel.assert_same(cell, "--secret DB", fate="1n")
    assert "<secret:HF_TOKEN> <secret:DB>" in job.logs()
    store = Store()
    files = [path for path in store.root.rglob("*") if path.is_file()]
    holders = [p for p in files if any(s.encode() in p.read_bytes() for s in (TOKEN, KEY, PLAIN))]
    assert holders == [store.private_file(job.id)]
    assert stat.S_IMODE(holders[0].stat().st_mode) == 0o600
    terminal.preempt("rm", job.id)
    assert not holders[0].exists()


def test_a_secret_that_is_not_set_is_refused_without_showing_a_value(kernel):
    error = kernel.refuses(submitting("x = 1", f"--secret DB={PLAIN}"))
    assert "--secret DB: no environment variable" in error
    assert PLAIN not in error


def test_a_password_in_a_url_is_a_secret(new_kernel):
    kernel = new_kernel()
    kernel.run("url = 'postgresql://bob:hunter22@db/x'", "%env DB=mysql://al:sesame99@db/y")
    cell = """
        import os
        for i in range(2):
            tick()
            print(url, os.environ["DB"])
            result = url[::-1], os.environ["DB"][::-1]
    """
    job = kernel.assert_same(cell, fate="1n")
    store = Store()
    files = (path for path in store.root.rglob("*") if path.is_file())
    holders = [p for p in files if re.search(b"hunter22|sesame99", p.read_bytes())]
    assert holders == [store.private_file(job.id)]
