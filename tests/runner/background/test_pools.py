"""Work that is in flight in a pool at a checkpoint is done exactly once."""

import textwrap

import pytest

HEAD = """
import multiprocessing, queue, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
result = []
open("calls", "w").close()
def square(n):
    time.sleep(0.01)
    with open("calls", "a") as calls: print(n, file=calls)
    return 1 / 0 if n == 13 else n * n
"""
TAIL = "\nresult.append(sorted(open('calls').read().split()))"
EXECUTOR = """
    with {kind}(2) as pool:
        ahead, called = pool.submit(square, 0), []
        for n in range(1, 4):
            now, ahead = ahead.result(), pool.submit(square, n)
            ahead.add_done_callback(lambda future: called.append(future.result()))
            result.append(now); tick()
        for x in pool.map(square, range(20, 32), chunksize=2):
            result.append(x)
            if x % 3 == 0: tick()
        futures, got = {{pool.submit(square, n): n for n in range(10, 18)}}, {{}}
        for future in as_completed(futures):
            got[futures[future]] = repr(future.exception() or future.result())
            if len(got) % 2: tick()
    for n in range(2):
        try: pool.submit(square, 1)
        except RuntimeError as error: result.append(str(error))
        tick()
    result += [sorted(called), sorted(got.items())]
"""
CASES = {
    "threads": EXECUTOR.format(kind="ThreadPoolExecutor"),
    "processes": EXECUTOR.format(kind="ProcessPoolExecutor"),
    "tasks that nobody holds, and one that feeds the loop": """
        pool, done, fed = ThreadPoolExecutor(1), [], queue.Queue(1)
        def slow(n):
            time.sleep(0.03); done.append(n)
        def feed():
            for n in range(6): fed.put(n)
        feeder = ThreadPoolExecutor(1); feeder.submit(feed); feeder.shutdown(wait=False)
        for n in range(6):
            pool.submit(slow, fed.get()); tick()
        pool.shutdown(); result.append(done)
    """,
    "multiprocessing": """
        with multiprocessing.Pool(2) as pool:
            called = []
            waiting = [pool.apply_async(square, (n,), callback=called.append) for n in range(10)]
            mapped = pool.map_async(square, range(40, 50), 1)
            for n in range(2): tick()
            for x in pool.imap(square, range(50, 68), 2):
                result.append(x)
                if x % 5 == 0: tick()
            for x in pool.imap(square, (n for n in range(3))):
                result.append(x); tick()
            last = pool.starmap_async(square, [(n,) for n in range(70, 80)], 1); pool.close()
            for n in range(2): tick()
            pool.join()
        result += [[one.get() for one in waiting], sorted(called), mapped.get(), last.get()]
    """,
}


def test_pools_of_each_kind_do_each_task_once(cells):
    code = HEAD + "".join(map(textwrap.dedent, CASES.values())) + TAIL
    job = cells.assert_exact(code, fate="2n 3n 4n 3n 6n 4n 7n 4n 3n 6n", every=1000)
    assert len(job.resumed_at) == 10


@pytest.mark.soak
@pytest.mark.parametrize("fate", ["1n ...", "2 3s 4n"])
@pytest.mark.parametrize("case", CASES)
def test_pools_go_on_after_any_step(cells, case, fate):
    cells.assert_exact(HEAD + textwrap.dedent(CASES[case]) + TAIL, fate=fate)
