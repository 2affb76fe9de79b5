"""What the job has put in the place of `sys.stdout` is there again after a resume."""


def test_printed_lines_go_on_reaching_their_files(cells):
    job = cells.assert_exact(
        """
        import contextlib, sys
        class Tee:
            def __init__(self): self.terminal, self.file = sys.stdout, open("all.txt", "w")
            def write(self, text): self.terminal.write(text); self.file.write(text)
            def __getattr__(self, name): return getattr(self.terminal, name)
        sys.stdout = Tee()
        for i in range(4):
            print("outer", i); tick()
        with open("some.txt", "w") as file, contextlib.redirect_stdout(file):
            for i in range(4):
                print("inner", i); tick()
        print("the end")
        sys.stdout.file.flush()
        result = open("all.txt").read(), open("some.txt").read()
        """,
        fate="2n 5",
    )
    assert len(job.resumed_at) == 2 and job.resumed_at[1] > 4


def test_the_kernels_own_log_is_not_taken_for_the_jobs(new_kernel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # With it, ipykernel leaves its descriptors alone.
    with open(tmp_path / "nohup.out", "w") as log:
        kernel = new_kernel(stdout=log, stderr=log)
    assert not kernel.finish("result = 1").status()["warnings"]
