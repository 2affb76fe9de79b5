"""Saves the executors and futures of `concurrent.futures`, with the work that is in flight.

The job gets a future of ours for each task, so that it is settled only while no checkpoint is copied.
"""

from __future__ import annotations

import concurrent.futures
import functools
import operator
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any

from ..flow import iterators
from ..flow.blocks import SetUpIsOver
from ..state.packing import Packer
from ..state.reducers import by_attributes
from ..state.registry import REDUCERS, UnsaveableError, reduces, stored
from ..system.import_hooks import when_imported
from ..system.own_code import saveable
from . import pools, tracked_code
from .activities import Activity, State, gate, wait_on
from .pools import Backlog, SentTask

_IS_OURS = "_preempt_is_ours"
_submits: dict[type, Any] = {}  # The real `submit` of each kind of task's pool.
REDUCERS[Executor] = pools.refuse


@reduces(Future)
def _future(packer: Packer, future: Any) -> Any:
    if not future.done() and (packer.packing.lenient or _IS_OURS not in vars(future)):
        raise UnsaveableError("holds a future that has not finished")
    spent: Any = {"_done_callbacks": []} if future.done() else {}
    return by_attributes(future, {**vars(future), "_waiters": [], **spent})


def _pass_on_failure(future: Any, real: Future[Any]) -> None:
    """Settle our future, if the pool has dropped its task or could not run it."""
    if real.cancelled():
        if future.cancel():
            future.set_running_or_notify_cancel()
    elif (error := real.exception()) and not future.done():
        future.set_exception(error)


@stored("executor.thread-task")
class _ThreadTask(Activity):
    """A task of a `ThreadPoolExecutor`. Its owner is the pool and the future."""

    def start_again(self) -> None:
        try:
            real = _submits[_ThreadTask](self.owner[0], self._run)
        except BaseException:
            self.end()
            raise
        real.add_done_callback(self._was_handled)

    def _was_handled(self, real: Future[Any]) -> None:
        if not self.is_retired:
            _pass_on_failure(self.owner[1], real)
        self.end()

    def _run(self) -> None:
        future = self.owner[1]
        with self.running():
            if not (future.running() or future.set_running_or_notify_cancel()):
                return
            try:
                result = tracked_code.run(self)
            except SetUpIsOver:
                return
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)


@stored("executor.process-task")
class _ProcessTask(SentTask):
    """A task of a `ProcessPoolExecutor`. Its owner is the pool and the future."""

    def send(self) -> None:
        pool, future = self.owner
        call: Any = self.call
        try:
            if future.running() or future.set_running_or_notify_cancel():
                real = _submits[_ProcessTask](pool, call.func, *call.args, **call.keywords)
                real.add_done_callback(self._has_ended)
                return
        except RuntimeError as error:  # The pool is broken, or the process is ending.
            future.set_exception(error)
        self.backlog.done(self)

    def _has_ended(self, real: Future[Any]) -> None:
        self.begin_to_settle()
        future = self.owner[1]
        error = concurrent.futures.CancelledError() if real.cancelled() else real.exception()
        if isinstance(error, BrokenExecutor):  # The pool holds its lock, so it can be sent nothing.
            for task in _drop_backlog(self.owner[0]):
                if task.set_running_or_notify_cancel():
                    task.set_exception(error)
        if error and not self.is_retired:
            future.set_exception(error)
        elif not self.is_retired:
            future.set_result(real.result())
        self.backlog.done(self)


def _drop_backlog(pool: Any) -> list[Any]:
    """End the tasks that a pool has not been sent. Returns their futures."""
    with gate.changed:
        tasks = [task for task in Backlog.of(pool).tasks if task.state is State.NEW]
        for task in tasks:
            task.end()
    return [task.owner[1] for task in tasks]


def _cancel(futures: Iterable[Future[Any]]) -> None:
    for future in futures:
        future.cancel()


@stored("executor.results")
class _Results(Iterator[Any]):
    """What `Executor.map` returns, without being a generator."""

    def __init__(self, futures: list[Future[Any]], timeout: float | None) -> None:
        self.futures = futures[::-1]
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.has_begun = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "deadline": self._seconds_left()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.deadline is not None:
            self.deadline += time.monotonic()

    def _seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def __next__(self) -> Any:
        self.has_begun = True
        if not self.futures:
            raise StopIteration
        try:
            result = self.futures[-1].result(self._seconds_left())
        except BaseException:
            self.close()
            raise
        self.futures.pop()
        return result

    def close(self) -> None:
        """Cancel the rest, as the generator does if it has been started."""
        futures, self.futures = self.futures, []
        _cancel(futures if self.has_begun else ())

    __del__ = close


@stored("executor.completed")
class _Completed(_Results):
    """What `as_completed` returns, without being a generator that has to be saved."""

    def __init__(self, fs: Iterable[Future[Any]], timeout: float | None = None) -> None:
        super().__init__([], timeout)
        self.left = dict.fromkeys(fs)
        self.generator: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "generator": None}

    def __next__(self) -> Any:
        if self.generator is None:
            self.generator = concurrent.futures.as_completed(list(self.left), self._seconds_left())
        future = next(self.generator)
        del self.left[future]
        return future


def _watch(kind: Any, task: type[Activity]) -> None:
    submit = _submits[task] = kind.submit

    @functools.wraps(submit)
    def submit_watched(pool: Any, function: Any, /, *args: Any, **keywords: Any) -> Any:
        is_refused = _how_to_close(pool) or pool._broken or not callable(function)
        if is_refused or not pools.is_the_jobs_call(pool):
            return submit(pool, function, *args, **keywords)
        future: Future[Any] = Future()
        vars(future)[_IS_OURS] = True
        call = functools.partial(function, *args, **keywords)
        task((pool, future), call, pools.task_name(function)).start_again()
        return future

    kind.submit = submit_watched
    pools.watch(kind, _how_to_close)


@stored("executor.is-idle")
def _is_idle(pool: Any, seconds: float) -> bool:
    def has_no_task() -> bool:
        owners = (
            task.owner for task in gate.activities if isinstance(task, (_ThreadTask, _ProcessTask))
        )
        return not any(owner[0] is pool for owner in owners)

    deadline = time.monotonic() + seconds
    with gate.changed:
        while not has_no_task() and (left := deadline - time.monotonic()) > 0:
            wait_on(gate.changed, left)
        return has_no_task()


@saveable
def _leave(pool: Any, *error: Any) -> bool:
    """Takes the place of `Executor.__exit__`, and waits where checkpoints can be taken."""
    if pools.is_the_main_thread():
        pools.wait_in_a_loop(functools.partial(_is_idle, pool))
    pool.shutdown(wait=True)
    return False


def _how_to_close(pool: Any) -> Any:
    is_closed = vars(pool).get("_shutdown") or vars(pool).get("_shutdown_thread")
    return operator.methodcaller("shutdown", wait=False) if is_closed else None


def _watch_process_pools() -> None:
    module: Any = sys.modules["concurrent.futures.process"]
    kind, unchunk = module.ProcessPoolExecutor, module._chain_from_iterable_of_lists
    shutdown = kind.shutdown

    @functools.wraps(shutdown)
    def shut_down(pool: Any, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if pools.has_a_backlog(pool):
            for future in _drop_backlog(pool) if cancel_futures else ():
                future.cancel()
                future.set_running_or_notify_cancel()
            Backlog.of(pool).feed(everything=True)
        shutdown(pool, wait, cancel_futures=cancel_futures)

    def unchunked(chunks: Any) -> Any:
        return pools.Unchunked(chunks) if type(chunks) is _Results else unchunk(chunks)

    kind.shutdown = shut_down
    module._chain_from_iterable_of_lists = unchunked
    _watch(kind, _ProcessTask)


def install() -> None:
    """Watch the executors that are made from now on."""
    real_map = Executor.map

    @functools.wraps(real_map)
    def map_(pool: Any, fn: Any, *iterables: Any, **options: Any) -> Any:
        if not pools.is_the_jobs_call(pool) or options.get("buffersize"):
            return real_map(pool, fn, *iterables, **options)
        futures = [pool.submit(fn, *arguments) for arguments in zip(*iterables)]
        return _Results(futures, options.get("timeout"))

    Executor.map = map_  # type: ignore[method-assign, assignment]
    Executor.__exit__ = _leave  # type: ignore[method-assign]
    iterators.STAND_INS[id(concurrent.futures.as_completed)] = _Completed
    _watch(ThreadPoolExecutor, _ThreadTask)
    when_imported("concurrent.futures.process", _watch_process_pools)
