"""Threads of the job's go on after an eviction. Each case is one part of a job that is evicted often."""

import textwrap

import pytest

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
    job = cells.assert_exact(ALL, fate="3n ...", every=3)
    assert len(job.resumed_at) >= 18


@pytest.mark.soak
@pytest.mark.parametrize("fate", ["1n ...", "2 3s 4n"])
@pytest.mark.parametrize("case", CASES)
def test_threads_go_on_after_any_step(cells, case, fate):
    cells.assert_exact(HEAD + textwrap.dedent(CASES[case]), fate=fate)
