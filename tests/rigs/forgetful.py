"""A library that keeps state where no checkpoint looks, and whose classes pickle themselves badly."""

import copyreg
import ctypes
import os
import threading
import weakref

_calls = 0


def count():
    global _calls
    _calls += 1
    return _calls


class Restarting:
    """It pickles as its constructor's arguments."""

    def __init__(self, name):
        self.name, self.place, self.port, self.last_token = name, 0.0, 0, "a"
        self.visits = []

    def __reduce__(self):
        return Restarting, (self.name,)

    def move(self, by):
        self.place += by
        self.port += 1
        self.last_token += "b"
        self.visits.append(by)
        return self.place, self.port, self.last_token, len(self.visits)


class Connected:
    """It lets go of its handles, its key and its statistics, and makes them anew."""

    def __init__(self):
        self.name = "connected"
        self._connect()

    def _connect(self):
        self.api_key = os.environ.get("SERVICE", "none")
        self.settings = {"password": self.api_key}
        self.lock, self.pid, self.uses = threading.Lock(), os.getpid(), 0
        self._buffer = ctypes.pointer(ctypes.c_int(7))
        self._address = ctypes.addressof(self._buffer.contents)

    def __getstate__(self):
        return {"name": self.name, "value": self._buffer.contents.value}

    def __setstate__(self, state):
        self.name = state["name"]
        self._connect()

    def use(self):
        with self.lock:
            self.uses += 1
        assert self.pid == os.getpid() and self._address == ctypes.addressof(self._buffer.contents)
        return self.uses


class Simulator:
    """Its state is in an object of C code, which its pickle leaves out."""

    def __init__(self):
        self.world = ctypes.pointer(ctypes.c_int(0))

    def __reduce__(self):
        return Simulator, ()

    def step(self):
        self.world.contents.value += 1
        return self.world.contents.value


class Made(type):
    """Its classes pickle as the call that made them."""


copyreg.pickle(Made, lambda cls: (Made, (cls.__name__, cls.__bases__, {})))


def _primitive(function):
    def wrapped(value):
        return function(value)

    return wrapped


negate = _primitive(lambda value: -value)
SLOPES = {negate: -1}
KINDS = {}
_scale = 1


def configure(scale):
    global _scale
    _scale = scale


def offer(function):
    KINDS[function.__name__] = function
    return function


def apply(kind, value):
    return KINDS[kind](value) * _scale


def shuffled(order, shuffle):
    shuffle(order)
    yield from order


class _Trace:
    level = 0

    def __init__(self):
        self.parents = []


TRACE = _Trace()


class Traced:
    """It is good only under the trace that it was made in, as a Flax variable is."""

    def __init__(self):
        self.trace = weakref.ref(TRACE)

    def __getstate__(self):
        return {}

    def __setstate__(self, state):
        self.__init__()


class StandsFor:
    """It hands every question on to a module, also those of pickle."""

    def __init__(self, name):
        object.__setattr__(self, "name", name)

    def __getattribute__(self, name):
        return getattr(__import__(object.__getattribute__(self, "name")), name)


class Member:
    """It leaves its world out of its pickle, and counts the looks at that world."""

    def __init__(self, world):
        self.world = world

    def __getstate__(self):
        return {}


class World:
    pickled = 0

    def __init__(self):
        self.places = [[number] for number in range(300)]

    def __reduce__(self):
        World.pickled += 1
        return World, (), vars(self)
