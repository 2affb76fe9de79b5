"""Saves what connects the job's processes: `multiprocessing`'s pipes, queues, events and semaphores.

What is on its way through one is read while all processes are at rest, and is put back at once.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import functools
import multiprocessing
import os
import queue
import select
import socket
import termios
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import connection, queues, reduction, synchronize
from typing import Any

from ..state.packing import UNPACKING, Packer
from ..state.reducers import Missing, by_attributes
from ..state.registry import UnsaveableError, reduces, stored, type_name
from ..state.unpacking import Purpose, Unpacking
from . import waits
from .activities import Activity, State, gate

_PIPE = "_preempt_pipe"  # Of a connection: its `Pipe`, and which end it is.
_PATIENCE = 5.0
plain_pipe = connection.Pipe
_restored: weakref.WeakSet[Any] = weakref.WeakSet()  # The ends that a resume has made.
KINDS = (
    *(connection.Connection, queues.Queue, queues.SimpleQueue, synchronize.SemLock),
    *(synchronize.Event, synchronize.Condition),
)


class Pipe:
    """What the two ends of a pipe have in common."""

    def __init__(self, is_duplex: bool) -> None:
        self.is_duplex = is_duplex
        self.ends: list[Any] = []  # Weak references.
        self.unread = [b"", b""]  # At a checkpoint: what a child has found at each end.


def _watched_pipe(duplex: bool = True) -> Any:
    ends, pipe = plain_pipe(duplex), Pipe(duplex)
    for number, end in enumerate(ends):
        vars(end)[_PIPE] = pipe, number
        pipe.ends.append(weakref.ref(end))
    return ends


def is_an_end(value: Any) -> bool:
    """Whether this is one end of a pipe that was made in the job. A child cannot tell that."""
    return isinstance(value, connection.Connection) and (_PIPE in vars(value) or not gate.pid)


def _count(descriptor: int, request: int) -> int:
    count = array.array("i", [0])
    fcntl.ioctl(descriptor, request, count)
    return count[0]


@contextlib.contextmanager
def _as_a_socket(end: Any) -> Iterator[socket.socket]:
    wrapper = socket.socket(fileno=end.fileno())
    try:
        yield wrapper
    finally:
        wrapper.detach()


def unread_at(end: Any) -> bytes:
    """The bytes that wait to be read at an end. They stay there."""
    size = _count(end.fileno(), termios.FIONREAD) if end.readable and not end.closed else 0
    if not size:
        return b""
    if end.writable:
        with _as_a_socket(end) as wrapper:
            data = wrapper.recv(size, socket.MSG_PEEK)
    else:
        writer = os.open(f"/proc/self/fd/{end.fileno()}", os.O_WRONLY)
        os.write(writer, data := os.read(end.fileno(), size))
        os.close(writer)
    if len(data) != size or b"rebuild_storage" in data:  # A tensor is sent as a reference.
        raise UnsaveableError("holds a pipe with a tensor on its way", ready=lambda: True)
    return data


def note_unread(end: Any, data: bytes) -> None:
    """Record what a child has found at an end, which this process may have closed."""
    pipe, number = vars(end)[_PIPE]
    pipe.unread[number] = data


def _check(packer: Packer, value: Any) -> None:
    if not gate.saves_processes or packer.packing.lenient:
        raise UnsaveableError(f"holds a {type_name(value)}, which cannot be pickled")


def _check_it_is_ours(packer: Packer, value: Any) -> None:
    _check(packer, value)
    if id(value) in gate.given_to_others:
        raise UnsaveableError(f"holds a {type_name(value)} that a library's process uses")


@reduces(connection.Connection)
def _end(packer: Packer, end: Any) -> Any:
    _check(packer, end)
    if not is_an_end(end):
        raise UnsaveableError("holds a connection to another program")
    pipe, number = vars(end)[_PIPE]
    for reference in pipe.ends:
        _check_it_is_ours(packer, reference())
    return _end_of, (UNPACKING, pipe, number, end.closed)


@reduces(Pipe)
def _pipe(packer: Packer, pipe: Pipe) -> Any:
    unread = list(pipe.unread)
    for number, reference in enumerate(pipe.ends):
        if gate.is_frozen and (end := reference()) and not end.closed:
            unread[number] = unread_at(end)
    return _pipe_again, (UNPACKING, pipe.is_duplex, unread)


@stored("pipe.pipe")
def _pipe_again(unpacking: Unpacking, is_duplex: bool, unread: list[bytes]) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return [Missing("Connection")] * 2
    ends = _watched_pipe(is_duplex)
    for other, data in zip(reversed(ends), unread):
        while data:
            data = data[os.write(other.fileno(), data) :]
    _restored.update(ends)
    return ends


@stored("pipe.end")
def _end_of(unpacking: Unpacking, ends: Any, number: int, is_closed: bool) -> Any:
    if is_closed and unpacking.purpose is not Purpose.PULL:
        gate.after_restart.append(ends[number].close)  # A child may need it first.
    return ends[number]


def close_all_but(kept: list[Any], shared: list[Any]) -> None:
    """In a restarted child: close the other restored ends, or no reader would see one close."""
    kept = [*kept, *(end for one in shared for end in vars(one).values() if is_an_end(end))]
    for end in (*_restored, *filter(is_an_end, shared)):
        if not any(end is one for one in kept):
            end.close()


def _context_of(lock: Any) -> str:
    """Only a lock that was made for processes which are not forked has a name."""
    return "spawn" if lock._semlock.name else "fork"


@reduces(queues.Queue)
def _queue(packer: Packer, waiting: Any) -> Any:
    _check_it_is_ours(packer, waiting)
    if type(waiting).__module__ != queues.__name__:
        raise UnsaveableError(f"holds a {type_name(waiting)}, which cannot be pickled")
    items = _look_into(waiting) if gate.is_frozen and not waiting._closed else []
    tasks = waiting._unfinished_tasks.get_value() if hasattr(waiting, "_cond") else None
    arguments = _context_of(waiting._rlock), waiting._maxsize, items, tasks
    return _queue_again, (UNPACKING, *arguments, waiting._closed)


def _look_into(waiting: Any) -> list[Any]:
    """The items in a queue, with those that a process's feeder thread has yet to write."""
    items = []
    try:
        for _ in range(waiting.qsize()):
            if not waiting._reader.poll(_PATIENCE):
                raise UnsaveableError("holds a queue whose items do not arrive")
            items.append(reduction.ForkingPickler.loads(waiting._reader.recv_bytes()))
    finally:
        _write_first(waiting, items)
    return items


def _write_first(waiting: Any, items: list[Any]) -> None:
    """Write items to a queue's pipe, ahead of any other. That blocks, so a thread does it."""
    if not items:
        return
    messages = [reduction.ForkingPickler.dumps(item) for item in items]

    def write() -> None:
        try:
            with contextlib.suppress(OSError):  # The queue has been closed.
                for message in messages:
                    waiting._writer.send_bytes(message)
        finally:
            waiting._wlock.release()

    waiting._wlock.acquire()
    threading.Thread(target=write, name="preempt", daemon=True).start()


@stored("pipe.queue")
def _queue_again(
    unpacking: Unpacking, method: str, size: int, items: list[Any], tasks: Any, is_closed: bool
) -> Any:
    if unpacking.purpose is Purpose.PULL:
        return Missing("Queue")
    context: Any = multiprocessing.get_context(method)
    waiting = context.Queue(size) if tasks is None else context.JoinableQueue(size)
    for _ in items:
        waiting._sem.acquire()
    for _ in range(tasks or 0):
        waiting._unfinished_tasks.release()
    unpacking.later(functools.partial(_write_first, waiting, items))
    if is_closed:
        gate.after_restart.append(waiting.close)
    return waiting


@reduces(queues.SimpleQueue)
def _simple_queue(packer: Packer, waiting: Any) -> Any:
    _check_it_is_ours(packer, waiting)
    return by_attributes(waiting)


@reduces(synchronize.Event)
def _event(packer: Packer, event: Any) -> Any:
    _check_it_is_ours(packer, event)
    return _event_again, (_context_of(event._flag), event.is_set())


@stored("pipe.event")
def _event_again(method: str, is_set: bool) -> Any:
    event = multiprocessing.get_context(method).Event()
    if is_set:
        event.set()
    return event


@reduces(synchronize.Semaphore)
def _semaphore(packer: Packer, semaphore: Any) -> Any:
    _check_it_is_ours(packer, semaphore)
    is_bounded = issubclass(type(semaphore), synchronize.BoundedSemaphore)
    most = semaphore._semlock.maxvalue if is_bounded else None
    return _semaphore_again, (_context_of(semaphore), semaphore.get_value(), most)


@stored("pipe.semaphore")
def _semaphore_again(method: str, value: int, most: int | None) -> Any:
    context = multiprocessing.get_context(method)
    semaphore = context.Semaphore(value) if most is None else context.BoundedSemaphore(most)
    for _ in range((most or value) - value):
        semaphore.acquire()
    return semaphore


def _rest_until_readable(activity: Activity, end: Any, timeout: float | None) -> bool:
    poll = select.poll()  # The connection's own `poll` takes several times as long.
    poll.register(end.fileno(), select.POLLIN)
    if not end.readable or poll.poll(0):
        return True
    activity.become(State.WAITING)
    try:
        return bool(poll.poll(None if timeout is None else max(timeout, 0) * 1000))
    finally:
        activity.become(State.BUSY)


def _receiving(name: str) -> Any:
    def receive(activity: Activity, end: Any, *args: Any, **keywords: Any) -> Any:
        _rest_until_readable(activity, end, None)
        return getattr(end, name)(*args, **keywords)

    return receive


def _has_room(end: Any) -> bool:
    if end.closed or not end.writable:
        return True  # The call will say what is wrong.
    poll = select.poll()
    poll.register(end.fileno(), select.POLLOUT)
    if poll.poll(0) or not end.readable:
        return bool(poll.poll(0))
    with _as_a_socket(end) as wrapper:  # A socket is called writable only while it is nearly empty.
        size = wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    return _count(end.fileno(), termios.TIOCOUTQ) < size


def _sending(name: str) -> Any:
    def send(activity: Activity, end: Any, *args: Any, **keywords: Any) -> Any:
        waits.rest_until(activity, functools.partial(_has_room, end), None)
        return getattr(end, name)(*args, **keywords)

    return send


def _poll(activity: Activity, end: Any, timeout: float | None = 0.0) -> bool:
    return _rest_until_readable(activity, end, timeout)


def _get(activity: Activity, waiting: Any, block: bool = True, timeout: float | None = None) -> Any:
    if timeout is not None or not block:
        return waits.get(activity, waiting, block, timeout)
    while True:
        _rest_until_readable(activity, waiting._reader, None)
        with contextlib.suppress(queue.Empty):  # Another process has been quicker.
            return waiting.get(False)


def _get_simply(activity: Activity, waiting: Any) -> Any:
    _rest_until_readable(activity, waiting._reader, None)
    return waiting.get()


def _put(
    activity: Activity, waiting: Any, obj: Any, block: bool = True, timeout: float | None = None
) -> None:
    def give() -> bool:
        try:
            waiting.put(obj, False)
        except queue.Full:
            return False
        return True

    if not waits.rest_until(activity, give, timeout if block else 0):
        raise queue.Full


def _wait(activity: Activity, event: Any, timeout: float | None = None) -> bool:
    return waits.rest_until(activity, event.is_set, timeout)


def install() -> None:
    """Watch the pipes that are made from now on."""
    connection.Pipe = _watched_pipe
    end = "multiprocessing.connection._ConnectionBase"
    waits.STAND_INS.update(
        {
            **{f"{end}.{name}": _receiving(name) for name in ("recv", "recv_bytes")},
            **{f"{end}.{name}": _sending(name) for name in ("send", "send_bytes")},
            f"{end}.poll": _poll,
            "multiprocessing.queues.Queue.get": _get,
            "multiprocessing.queues.SimpleQueue.get": _get_simply,
            "multiprocessing.queues.Queue.put": _put,
            "multiprocessing.queues.JoinableQueue.put": _put,
            "multiprocessing.synchronize.Event.wait": _wait,
            "multiprocessing.process.BaseProcess.join": waits.join,
        }
    )
