"""A library with long calls of many shapes, of which the runner knows nothing."""

import contextlib
import contextvars
import functools
import os
import random
import sys
import threading
import time

import fate

CONFIG = {"scale": 1}
_local = threading.local()
_session = None
REGISTRY = {}
HANDLERS = []
DEPTH = contextvars.ContextVar("depth", default=0)


def work(value=0):
    """One item of work. It is slow only while the job has yet to take a checkpoint that it wants."""
    os.write(1, b"WORK\n")
    module = sys.modules.get("jupyter_preempt.runner.checkpointing.attempt")
    attempt = module and module.of_this_process()
    has_saved = attempt and (attempt.saves or attempt.saved_step >= 0)
    if has_saved:
        fate.tick()
    if attempt and (attempt.notice or not has_saved):
        time.sleep(0.1)
    return value * CONFIG["scale"] * getattr(_local, "factor", 1) + random.randrange(1000)


def each(function, items):
    results = []
    for item in items:
        results.append(function(item))
    return results


def until(function, count):
    total = done = 0
    while True:
        total = total * 3 + function(done)
        if (done := done + 1) == count:
            return total


def by_closure(function, count, *, start=0):
    total = start

    def add(value):
        nonlocal total
        total += function(value)

    def run():
        for value in range(count):
            add(value)

    run()
    return total


def recursive(function, depth):
    if not depth:
        return function(depth)
    return [recursive(function, depth - 1) for _ in range(2)]


def _batches(function, count):
    for first in range(0, count, 7):
        batch = []
        for value in range(first, min(first + 7, count)):
            batch.append(function(value))
        yield batch


def _delegating(function, count):
    yield ["head"]
    yield from _batches(function, count)


def through_generators(function, count):
    found = {}
    for number, batch in enumerate(_delegating(function, count)):
        found[number] = batch
    return found


def with_a_waiting_generator(function, count):
    draws = (random.random() for _ in range(count))
    return [(draw, function(1)) for draw in draws]


class Model:
    def __init__(self, function, count):
        self.weights = []
        for value in range(count):
            self.weights.append(function(value))

    def grow(self, count):
        add = functools.partial(each, work)
        self.weights += add(range(count))
        return self.weights


class Runner:
    def __call__(self, *args, **keywords):
        return ("ran", each(*args, **keywords))


@contextlib.contextmanager
def scaled(scale):
    old, CONFIG["scale"] = CONFIG["scale"], scale
    try:
        yield
    finally:
        CONFIG["scale"] = old


class Factor:
    def __init__(self, factor):
        self.factor = factor

    def __enter__(self):
        self.old, _local.factor = getattr(_local, "factor", 1), self.factor

    def __exit__(self, *error):
        _local.factor = self.old


@contextlib.contextmanager
def emptied(path):
    open(path, "w").close()
    yield


def in_blocks(function, count):
    results = []
    with scaled(1000), Factor(7), threading.Lock(), emptied("lines"), open("lines", "a") as file:
        for value in range(count):
            results.append(function(value))
            print(value, file=file)
    return results, function(1)


class Handler:
    def __enter__(self):
        HANDLERS.append(self)

    def __exit__(self, *error):
        assert HANDLERS.pop() is self


@contextlib.contextmanager
def deeper():
    token = DEPTH.set(DEPTH.get() + 1)
    CONFIG["scale"] *= 2
    yield
    CONFIG["scale"] //= 2
    DEPTH.reset(token)


def in_blocks_that_add_up(function, count):
    results = []
    with Handler(), deeper(), deeper():
        for value in range(count):
            results.append((function(value), len(HANDLERS), DEPTH.get()))
    return results, function(1), HANDLERS


def keeping_each(function, count):
    """It must not find a file from after the checkpoint that it goes on from."""
    found = []
    for value in range(count):
        found.append(len([name for name in os.listdir() if name.endswith(".ckpt")]))
        with open(f"{value}.ckpt", "w") as file:
            file.write("x")
        function(value)
    return found


def catching(function, count):
    seen = []
    try:
        each(lambda value: seen.append(function(value)) or 1 / (count - 1 - value), range(count))
    except ZeroDivisionError:
        seen.append("caught")
    finally:
        seen.append("finally")
    return seen


def entry_point(function):
    @functools.wraps(function)
    def wrapper(*args):
        global _session
        _session = {"name": function.__name__}
        REGISTRY["arguments"] = args
        return "wrapped", function(*args)

    return wrapper


def session():
    return _session, REGISTRY


def with_a_spent_socket(function, count):
    import socket

    connection = socket.socket()
    connection.close()
    results = each(function, range(count))
    return results[::-1]


def with_a_socket(function, count):
    import socket

    with socket.socket():
        return each(function, range(count))


def for_seconds(function, count, budget):
    began, results = time.time(), []
    for value in range(count):
        if time.time() - began > budget:
            break
        results.append(function(value))
    return results


def slow(value=0):
    """One item of work, in any process. It is slow throughout a job's first attempt."""
    os.write(1, b"WORK\n")
    if os.environ.get("JUPYTER_PREEMPT_ATTEMPT") == "1":
        time.sleep(0.1)
    return value * value


def with_hidden_state(function, count):
    """Keeps a sum where no checkpoint looks."""
    for value in range(count):
        total = os.hidden_sum = getattr(os, "hidden_sum", 0) + function(value) + 1
    return total


def by_next(function, count):
    batches = _batches(function, count)
    return [next(batches), batches.send(None), next(batches, "end")]


def while_handling(function, count):
    try:
        try:
            raise KeyError("outer")
        except KeyError:
            try:
                [].pop()
            except IndexError as error:
                results = [*each(function, range(count)), repr(error), repr(sys.exc_info()[1])]
            raise
    except KeyError as error:
        return results, repr(error), repr(sys.exc_info()[1])


class Lazy:
    """Compiles a function as each run begins, and leaves that out of its pickle."""

    compiled = None

    def __getstate__(self):
        return {"compiled": None}

    def run(self, function, count):
        self.compiled = eval("lambda value: value + 1", {})
        return [self.compiled(function(value)) for value in range(count)]
