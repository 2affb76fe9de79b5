"""Threads of the job's go on after an eviction. Each case is one part of a job that is evicted often."""

import textwrap

import pytest
from rigs import parts

HEAD = """
import collections, itertools, queue, random, threading, time
result = []
"""
CASES = {
    "a producer for each epoch, under a bar": """
        from tqdm import tqdm
        class Prefetch:
            def __init__(self, source):
                self.q = queue.Queue(2)
                def fill():
                    for item in source: self.q.put(item)
                    self.q.put(None)
                threading.Thread(target=fill, daemon=True).start()
            def __iter__(self): return self
            def __next__(self):
                item = self.q.get()
                if item is None: raise StopIteration
                return item
        random.seed(0)
        for epoch in range(2):
            for x in tqdm(Prefetch(random.sample(range(6), 6))):
                result.append(x); tick()
        for x in Prefetch(Prefetch(Prefetch(x * x for x in range(12)))):
            result.append(x); tick()
    """,
    "an endless producer that is a subclass, with a stop event": """
        class Producer(threading.Thread):
            def __init__(self):
                super().__init__()
                self.out, self.stop, self.random = queue.Queue(1), threading.Event(), random.Random(1)
            def offer(self, item):
                while not self.stop.is_set():
                    try:
                        return self.out.put(item, timeout=0.05)
                    except queue.Full:
                        pass
            def run(self):
                total = 0
                while not self.stop.is_set():
                    total += self.random.random()
                    self.offer(total)
        producer = Producer(); producer.start()
        for n in range(6):
            result.append((producer.out.get(), producer.is_alive())); tick()
        producer.stop.set(); producer.join()
        for n in range(4):
            result.append(producer.is_alive()); producer.join(); tick()
    """,
    "a library's prefetcher": """
        from prefetch_generator import BackgroundGenerator
        def draws(generator):
            while True: yield generator.random()
        endless = BackgroundGenerator(draws(random.Random(2)), max_prefetch=2)
        for x in BackgroundGenerator(range(7)):
            result.append((x, next(endless))); tick()
    """,
    "writers that the loop feeds": """
        rows, simple, kept, seen = queue.Queue(), queue.SimpleQueue(), [], []
        def write():
            with open("rows", "w") as file:
                for row in iter(rows.get, None):
                    time.sleep(0.01); print(row, file=file); rows.task_done()
        def keep(into):
            while (item := simple.get()) is not None:
                into.append(item)
        writers = [threading.Thread(target=write), threading.Thread(target=lambda: keep(kept))]
        for writer in writers: writer.start()
        for n in range(7):
            rows.put(n); rows.put(-n); simple.put(n); tick()
        rows.join(); rows.put(None); simple.put(None)
        for writer in writers: writer.join()
        result += [open("rows").read(), kept]
    """,
    "a buffer behind a condition": """
        buffer, changed = collections.deque(), threading.Condition()
        def top_up():
            for n in itertools.count():
                with changed:
                    while len(buffer) > 1: changed.wait()
                    buffer.append(n); changed.notify_all()
        threading.Thread(target=top_up, daemon=True).start()
        for n in range(7):
            with changed:
                changed.wait_for(lambda: buffer)
                result.append(buffer.popleft()); changed.notify_all()
            tick()
    """,
    "a thread for each step, and a timer": """
        late, helpers, rang = {}, [], threading.Event()
        def work(n):
            time.sleep(0.03); late[n] = n * n
        threading.Timer(0.1, rang.set).start()
        for n in range(6):
            helpers.append(threading.Thread(target=work, args=(n,))); helpers[-1].start(); tick()
        for helper in helpers: helper.join()
        result += [sorted(late.items()), rang.wait()]
    """,
    "monitors": """
        import http.server, select
        beats, over = [], threading.Event()
        def beat():
            while not over.wait(30): beats.append(time.time())
        def watch():
            while True: select.select([], [], [], 600)
        for target in (beat, watch): threading.Thread(target=target, daemon=True).start()
        threading.Thread(target=select.select, args=([], [], []), daemon=True).start()
        for n in range(4):
            result.append(n); tick()
        over.set()
    """,
}
ALL = HEAD + "".join(map(textwrap.dedent, CASES.values()))


def test_threads_of_each_kind_go_on_where_they_were(cells):
    job = cells.assert_exact(ALL, fate="8n 7n 12n 5n 5n 7n 7n 7n 5n", every=3)
    assert len(job.resumed_at) == 9


@pytest.mark.soak
@pytest.mark.parametrize("fate", ["1n ...", "2 3s 4n"])
@pytest.mark.parametrize("case", CASES)
def test_threads_go_on_after_any_step(cells, case, fate):
    cells.assert_exact(HEAD + textwrap.dedent(CASES[case]), fate=fate)


def test_threads_that_were_started_in_the_kernel_run_once_in_the_job(kernel):
    kernel.run(
        HEAD
        + textwrap.dedent("""
        from concurrent.futures import ThreadPoolExecutor
        class Prefetch:
            def __init__(self, source):
                self.q, self.made = queue.Queue(2), 0
                threading.Thread(target=self.fill, args=(source,), daemon=True).start()
            def fill(self, source):
                for item in source: self.q.put(item); self.made += 1
        prefetch, pool, squares = Prefetch(range(100)), ThreadPoolExecutor(2), queue.Queue(3)
        def produce():
            for n in itertools.count(): squares.put(n * n)
        producer = threading.Thread(target=produce, daemon=True)
        producer.start()
        while prefetch.made < 2: time.sleep(0.01)
        """)
    )
    loop = """
        for n in range(12):
            result.append((prefetch.q.get(), squares.get(), pool.submit(abs, -n).result())); tick()
    """
    kernel.assert_same(loop, fate="5n")


TOLD = {
    "a wait that cannot be entered": (
        "the thread that runs `drain` waits at cell 1, line 6",
        """
        rows = queue.Queue()
        def each():
            while True: yield rows.get()
        def drain():
            for row in each(): result.append(row)
        threading.Thread(target=drain, daemon=True).start()
        """,
    ),
    "a variable that cannot be saved": (
        "the thread that runs `send` has a variable `link`",
        """
        import mmap
        rows = queue.Queue()
        def send():
            for link in [mmap.mmap(-1, 8)]:
                while True: link.write(rows.get())
        threading.Thread(target=send, daemon=True).start()
        """,
    ),
}


@pytest.mark.parametrize("case", TOLD)
def test_a_thread_that_cannot_go_on_is_named_and_nothing_is_saved_without_it(cells, case):
    words, code = TOLD[case]
    wait = "while not rows.not_empty._waiters and [time.sleep(0.01)]: pass"
    job = cells.bundle(
        f"{HEAD.strip()}{textwrap.dedent(code)}exec({wait!r})\nfor n in range(20): tick()"
    )
    job.finish()
    assert words in job.warnings[0]
    assert [event["name"] for event in job.events("checkpoint")] == ["final"]


def test_threads_go_on_in_python_3_9(cells):
    code = HEAD + textwrap.dedent(CASES["writers that the loop feeds"])
    cells.assert_exact(code, fate="3n", python=parts.tool("python3.9"))


def test_a_librarys_iterator_that_empties_a_threads_queue_is_not_replayed(cells):
    job = cells.bundle(
        HEAD
        + textwrap.dedent("""
        import heapq
        rows = queue.Queue(1)
        class Rows:
            def __iter__(self): return iter(rows.get, None)
        def fill():
            for row in [0, 1, 2, 3, None]: rows.put(row)
        threading.Thread(target=fill).start()
        for row in heapq.merge(Rows()):
            result.append(row); tick()
        """)
    )
    assert "RESULT [0, 1, 2, 3]" in job.finish("2n")
    assert "from a queue which one of the job's threads fills" in job.warnings[0]
