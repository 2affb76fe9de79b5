"""Lets pickle follow objects that are linked deeper than Python's limit on recursion.

Pickle calls itself for each link. So it runs in a thread that has a large stack and a higher limit.
The objects' own code still runs in the thread that asked, since it may depend on that thread, as a
`threading.local`, a lock or torch's current device does.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_LEVELS = 600_000  # Pickle takes up to six for a link.
_STACK_BYTES = 512 << 20  # Only the part that is used takes memory.
_HEADROOM = 150
_NESTED, _EQUAL = (
    functools.reduce(lambda inner, _: [inner], range(_HEADROOM), list[Any]()) for _ in range(2)
)


def require_headroom() -> None:
    """Raise `RecursionError` if the limit is near.

    Otherwise it could be raised within an object's own code, and be taken for that object's fault.
    """
    _NESTED.__eq__(_EQUAL)


def _outcome_of(call: Callable[[], Any]) -> Callable[[], Any]:
    """Make a call. Returns a function that gives its result, or raises its error, in any thread."""
    try:
        result = call()
    except BaseException as error:
        return functools.partial(_raise, error)
    return lambda: result


def _raise(error: BaseException) -> None:
    raise error


def _raise_this_threads_limit() -> None:
    """`sys.setrecursionlimit` would hold for the job's threads too, and on 3.12 not for pickle."""
    one_more_level = ctypes.PYFUNCTYPE(None)(("Py_LeaveRecursiveCall", ctypes.pythonapi))
    for _ in range(_LEVELS):
        one_more_level()


class DeepStack:
    """Runs one function on a deep stack. That function can have calls made on the caller's own."""

    def __init__(self) -> None:
        # Each request says whether it is the last, which gives the outcome of the whole.
        self._requests: SimpleQueue[tuple[bool, Callable[[], Any]]] = SimpleQueue()
        self._answers: SimpleQueue[Callable[[], Any]] = SimpleQueue()

    def run(self, work: Callable[[], object]) -> None:
        """Call `work`, and meanwhile make the calls that it asks for."""
        self._start(work)
        try:
            is_last, call = self._requests.get()
            while not is_last:
                self._answers.put(_outcome_of(call))
                is_last, call = self._requests.get()
        except BaseException as error:  # An interrupt. It ends the work too, at its next request.
            self._answers.put(functools.partial(_raise, error))
            raise
        call()

    def in_the_caller(self, call: Callable[[], T]) -> T:
        """From within the work: make a call in the thread that waits in `run`."""
        self._requests.put((False, call))
        result: T = self._answers.get()()
        return result

    def _start(self, work: Callable[[], object]) -> None:
        def deeply() -> None:
            _raise_this_threads_limit()
            work()

        before = _thread.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(lambda: self._requests.put((True, _outcome_of(deeply))), ())
        except RuntimeError:  # The system has no room for the stack.
            raise RecursionError from None
        finally:
            _thread.stack_size(before)
