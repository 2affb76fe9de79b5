"""Saves `multiprocessing.Pool` and its results, with the work that is in flight."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Sized
from typing import Any

from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import REDUCERS, UnsaveableError, reduces, stored
from ..system.own_code import saveable
from . import channels, pools
from .activities import State, gate
from .pools import SentTask

_module: Any = importlib.import_module("multiprocessing.pool")
_TASKS = "_preempt_tasks"  # Of a result that is ours: its tasks that have been sent, by number.
_MOST_TASKS = 100_000  # More than these, or a stream of them, are left to the pool, and waited for.
_CHUNKS_EACH = 256
REDUCERS[_module.Pool] = pools.refuse
channels.compare_by_type(_module.Pool, _module.ApplyResult, _module.IMapIterator)


@reduces(_module.ApplyResult, _module.IMapIterator)
def _result(packer: Packer, result: Any) -> Any:
    is_ours = _TASKS in vars(result) and not packer.packing.lenient
    if result._cache.get(result._job) is result and not is_ours:
        raise UnsaveableError("holds a result that its pool has not finished")
    attributes = {k: v for k, v in vars(result).items() if k not in ("_set", "_set_length")}
    attributes.update(_cache={}, _pool=None)
    if _TASKS in attributes:
        attributes[_TASKS] = {}
    return by_attributes(result, attributes)


def _set(result: Any, number: int, outcome: Any) -> None:
    """Takes the place of a result's `_set`, which the pool calls when one of its tasks has ended."""
    task = vars(result)[_TASKS].pop(number)
    task.begin_to_settle()
    try:
        if task.is_retired:
            result._cache.pop(result._job, None)
        else:
            type(result)._set(result, number, outcome)
    finally:
        task.backlog.done(task)


@stored("process-pool.task")
class _Task(SentTask):
    """One call that a worker makes. Its owner is the pool, the result, and its number in that."""

    def start_again(self) -> None:
        pool, result, _ = self.owner
        if pool._cache.get(result._job) is not result:
            result._job, result._cache, result._pool = next(_module.job_counter), pool._cache, pool
            pool._cache[result._job] = result
        super().start_again()

    def send(self) -> None:
        pool, result, number = self.owner
        call: Any = self.call
        vars(result)[_TASKS][number] = self
        vars(result)["_set"] = functools.partial(_set, result)
        pool._taskqueue.put(([(result._job, number, call.func, call.args, call.keywords)], None))


class _Intercepted:
    """Stands for a pool during one call, and takes the tasks which that call would queue."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self._taskqueue = self

    def __getattr__(self, name: str) -> Any:
        if name == "_map_async":
            return functools.partial(_module.Pool._map_async, self)
        return getattr(self.pool, name)

    def put(self, queued: tuple[Any, Any]) -> None:
        tasks, set_length = list(queued[0]), queued[1]
        result = self.pool._cache[tasks[0][0]] if tasks else None
        if set_length:
            set_length(len(tasks))
        if result is not None:
            vars(result).update({_TASKS: {}, "_pool": self.pool})
        for _, number, function, args, keywords in tasks:
            call = functools.partial(function, *args, **keywords)
            named = args[0][0] if function in (_module.mapstar, _module.starmapstar) else function
            _Task((self.pool, result, number), call, pools.task_name(named)).start_again()


class _Stream(SentTask):
    """All the tasks of a call whose items are not known in advance. Checkpoints wait for its end."""

    def is_a_bystander(self) -> bool:
        return False

    def watch(self, result: Any) -> None:
        def then_look(real: Any, *arguments: Any) -> None:
            real(*arguments)
            if result._job not in result._cache:
                self.end()

        self.state = State.BUSY
        for name in ("_set", "_set_length"):
            setattr(result, name, functools.partial(then_look, getattr(result, name)))


def _intercepting(real: Any) -> Any:
    @functools.wraps(real)
    def call(pool: Any, func: Any, *args: Any, **keywords: Any) -> Any:
        is_ours = callable(func) and pools.is_the_jobs_call(pool)
        return real(_Intercepted(pool) if is_ours else pool, func, *args, **keywords)

    return call


def _iterating(real: Any, kind: type) -> Any:
    @functools.wraps(real)
    def call(pool: Any, func: Any, iterable: Any, chunksize: int = 1) -> Any:
        if chunksize < 1 or not (callable(func) and pools.is_the_jobs_call(pool)):
            return real(pool, func, iterable, chunksize)
        is_known = isinstance(iterable, Sized) and len(iterable) // chunksize <= _MOST_TASKS
        name = pools.task_name(func)
        if chunksize > 1:
            func, iterable = _module.mapstar, pool._get_tasks(func, iterable, chunksize)
        if is_known:
            result = real(_Intercepted(pool), func, iterable)
        else:
            pool._check_running()
            result = kind(pool)
            _Stream((pool, result), tuple, name).watch(result)
            tasks = pool._guarded_task_generation(result._job, func, iterable)
            pool._taskqueue.put((tasks, result._set_length))
        return pools.Unchunked(result) if chunksize > 1 else result

    return call


@stored("process-pool.has-ended")
def _has_ended(result: Any, seconds: float) -> bool:
    return bool(result._event.wait(seconds))


def _waiting(real: Any) -> Any:
    """Make `wait`, and so `get`, a loop in which the main thread can take checkpoints."""

    def wait(result: Any, timeout: float | None = None) -> None:
        if timeout is None and _TASKS in vars(result) and pools.is_the_main_thread():
            return pools.wait_in_a_loop(functools.partial(_has_ended, result))
        return real(result, timeout)

    return functools.wraps(real)(wait)


def _blocking(start: Any) -> Any:
    """Make `map` or its like out of its `_async` form, as the pool itself does."""

    @saveable
    def call(pool: Any, func: Any, iterable: Any, chunksize: int | None = None) -> Any:
        iterable = iterable if isinstance(iterable, Sized) else list(iterable)
        # The pool would make only four chunks for each worker, and one in flight is lost.
        if chunksize is None and pools.is_the_jobs_call(pool):
            chunksize = len(iterable) // (_CHUNKS_EACH * pool._processes) + 1
        return start(pool, func, iterable, chunksize).get()

    return call


def _how_to_close(pool: Any) -> Any:
    method = {_module.CLOSE: "close", _module.TERMINATE: "terminate"}.get(pool._state)
    return operator.methodcaller(method) if method else None


def install() -> None:
    """Watch the pools that are made from now on."""
    kind = _module.Pool
    terminate = kind.terminate

    @functools.wraps(terminate)
    def end_with_its_tasks(pool: Any) -> None:
        for task in list(gate.activities):
            if isinstance(task, SentTask) and task.owner[0] is pool:
                task.end()
        terminate(pool)

    for name in ("apply_async", "map_async", "starmap_async"):
        setattr(kind, name, _intercepting(getattr(kind, name)))
    kind.map, kind.starmap = _blocking(kind.map_async), _blocking(kind.starmap_async)
    _module.ApplyResult.wait = _waiting(_module.ApplyResult.wait)
    kind.imap = _iterating(kind.imap, _module.IMapIterator)
    kind.imap_unordered = _iterating(kind.imap_unordered, _module.IMapUnorderedIterator)
    kind.terminate = end_with_its_tasks
    pools.watch(kind, _how_to_close)
