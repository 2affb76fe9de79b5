"""Random generators: the global ones of Python, NumPy, Numba and torch, and those that are objects."""

from __future__ import annotations

import array
import ctypes
import functools
import importlib
import random
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..system.import_hooks import when_imported
from . import numba_random


class Stream(NamedTuple):
    """Gets and sets the state of one random generator, or of another object that hides its state.

    A generator's states are plain values: they compare with `==`, and unpickle without its library.
    """

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _python(generator: random.Random) -> Stream:
    def get() -> Any:
        version, words, gauss = random.Random.getstate(generator)
        return version, array.array("I", words).tobytes(), gauss

    def restore(state: Any) -> None:
        random.Random.setstate(generator, (state[0], tuple(array.array("I", state[1])), state[2]))

    return Stream(get, restore)


def _freeze(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _freeze(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if hasattr(state, "ndim") and state.ndim else state


def _thaw(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _thaw(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return sys.modules["numpy"].frombuffer(state[1], state[0]).copy()
    return state


def _numpy(generator: Any) -> Stream:
    if hasattr(generator, "get_state"):
        return Stream(
            lambda: _freeze(generator.get_state(legacy=False)),
            lambda state: generator.set_state(_thaw(state)),
        )
    bits = generator.bit_generator
    return Stream(lambda: _freeze(bits.state), lambda state: setattr(bits, "state", _thaw(state)))


def _torch(generator: Any) -> Stream:
    torch = sys.modules["torch"]

    def get() -> bytes:
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())

    return Stream(
        get, lambda s: generator.set_state(torch.frombuffer(bytearray(s), dtype=torch.uint8))
    )


def _cuda() -> Stream:
    torch = sys.modules["torch"]

    def restore(states: list[bytes]) -> None:
        if torch.cuda.is_available():
            torch.cuda.init()
            for generator, state in zip(torch.cuda.default_generators, states):
                _torch(generator).set(state)

    return Stream(lambda: [_torch(g).get() for g in torch.cuda.default_generators], restore)


def _mps() -> Stream:
    mps = sys.modules["torch"].mps

    def restore(state: bytes) -> None:
        if mps.is_available():
            _torch(mps._get_default_mps_generator()).set(state)

    return Stream(lambda: _torch(mps._get_default_mps_generator()).get(), restore)


def stream_of(value: Any) -> Stream | None:
    """The stream of a generator object, or None for any other value."""
    kind = type(value)  # `isinstance` would ask a proxy, which may be dead.
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else _python(value)
    if kind.__name__ not in ("Generator", "RandomState"):
        return None
    maker = {"numpy": _numpy, "torch": _torch}.get(kind.__module__.partition(".")[0])
    return maker(value) if maker else None


_GLOBAL: dict[str, tuple[str, Callable[[], Stream]]] = {
    "python": ("random", lambda: _python(random._inst)),
    "numpy": ("numpy.random", lambda: _numpy(sys.modules["numpy.random"].mtrand._rand)),
    "torch": ("torch", lambda: _torch(sys.modules["torch"].default_generator)),
    "numba": (numba_random.MODULE, lambda: Stream(numba_random.get, numba_random.restore)),
    "cuda": ("torch", _cuda),
    "mps": ("torch", _mps),
}
_OF_DEVICES = ("cuda", "mps")


@functools.cache
def _global(name: str) -> Stream:
    return _GLOBAL[name][1]()


def global_streams() -> dict[str, Stream]:
    """The global generators of the libraries that are loaded, by name."""
    if "numpy" in sys.modules and "numpy.random" not in sys.modules:
        # NumPy 2 loads it at the first draw, too late to note the state before that draw.
        importlib.import_module("numpy.random")
    streams = {
        n: _global(n)
        for n, (module, _) in _GLOBAL.items()
        if n not in _OF_DEVICES and module in sys.modules
    }
    cuda = sys.modules["torch"].cuda if "torch" in streams else None
    # While a graph is being captured, the state can be neither read nor changed.
    if cuda and cuda.is_initialized() and not cuda.is_current_stream_capturing():
        streams["cuda"] = _global("cuda")
    if cuda and getattr(sys.modules.get("torch.mps"), "_default_mps_generator", None) is not None:
        streams["mps"] = _global("mps")
    return streams


def seed_from(state: bytes) -> int:
    """A seed made from a saved state, for a device whose generator has another algorithm."""
    return zlib.crc32(state)


def pending_gpu_seed() -> tuple[int, object] | None:
    """The seed that CUDA's generators will get at its start, and a token for that seeding call.

    torch holds the seed back until then, in a function. A build with no CUDA does so for ever.
    """
    torch = sys.modules.get("torch")
    tracker = getattr(getattr(torch, "cuda", None), "_lazy_seed_tracker", None)
    if not torch or not tracker or torch.cuda.is_initialized():
        return None
    for seeding, _ in filter(None, reversed(tracker.get_calls())):
        cells = dict(zip(seeding.__code__.co_freevars, seeding.__closure__))
        return cells["seed"].cell_contents, seeding
    return None


def capture() -> dict[str, Any]:
    """The states of all global generators."""
    return {name: stream.get() for name, stream in global_streams().items()}


def restore(states: Mapping[str, Any]) -> None:
    """Set the global generators. One whose library is not loaded yet is set when it is."""
    for name, state in states.items():
        when_imported(_GLOBAL[name][0], functools.partial(_set_global, name, state))


def _set_global(name: str, state: Any) -> None:
    _global(name).set(state)
