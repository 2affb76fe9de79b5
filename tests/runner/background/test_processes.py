"""Child processes of the job's go on after an eviction, with what was on its way between them."""

import textwrap

import pytest

HEAD = """
import itertools, multiprocessing, random, time
result = []
"""
CASES = {
    "an endless producer of large items": """
        def produce(out, stop):
            random.seed(1)
            for n in itertools.count():
                if stop.is_set(): return
                out.put((n, random.random(), bytes(100_000)))
        out, stop = multiprocessing.Queue(3), multiprocessing.Event()
        producer = multiprocessing.Process(target=produce, args=(out, stop), daemon=True)
        producer.start()
        for n in range(5):
            result.append((out.get()[:2], producer.is_alive())); tick()
        producer.terminate(); producer.join()
        for n in range(2):
            result.append(producer.exitcode); tick()
    """,
    "workers with state behind pipes": """
        calls = 0
        class Worker(multiprocessing.Process):
            def __init__(self, pipe, total):
                super().__init__()
                self.pipe, self.total = pipe, total
            def run(self):
                global calls
                while (order := self.pipe.recv()) is not None:
                    self.total += order; calls += 1
                    self.pipe.send((self.total, calls))
        ends, workers = [], []
        for start in (0, 100):
            ours, theirs = multiprocessing.Pipe()
            workers.append(Worker(theirs, start)); workers[-1].start()
            theirs.close(); ends.append(ours); ours.send(1)
        for n in range(5):
            for end in ends:
                result.append(end.recv()); end.send(n)
            tick()
        for end in ends: end.send(None)
        for worker in workers: worker.join()
    """,
    "a producer that ends by closing its pipe": """
        def count(pipe):
            for n in range(5):
                time.sleep(0.02); pipe.send(n)
        reader, writer = multiprocessing.Pipe(False)
        multiprocessing.Process(target=count, args=(writer,)).start(); writer.close()
        while True:
            try: result.append(reader.recv())
            except EOFError: break
            tick()
    """,
}
VECTORS = """
    import gymnasium
    result = []
    if __name__ == "__main__":
        make = lambda: gymnasium.make("CartPole-v1")
        envs = gymnasium.vector.AsyncVectorEnv([make] * 2, shared_memory=False, context={context!r})
        envs.reset(seed=0); envs.action_space.seed(0)
        for n in range(40):
            result.append(envs.step(envs.action_space.sample())[0].tolist()); tick()
        envs.close()
"""


def test_processes_of_each_kind_go_on_where_they_were(cells):
    code = HEAD + "".join(map(textwrap.dedent, CASES.values()))
    job = cells.assert_exact(code, fate="3n 3n 3n 4n", every=2)
    assert len(job.resumed_at) == 4


@pytest.mark.parametrize("context", ["fork", pytest.param("forkserver", marks=pytest.mark.soak)])
def test_a_librarys_workers_keep_their_environments(cells, context):
    cells.assert_exact(VECTORS.format(context=context), fate="9n 20n", every=1000)


@pytest.mark.soak
@pytest.mark.parametrize("fate", ["1n ...", "2 3s 4n"])
@pytest.mark.parametrize("case", CASES)
def test_processes_go_on_after_any_step(cells, case, fate):
    cells.assert_exact(HEAD + textwrap.dedent(CASES[case]), fate=fate)
