"""A `concurrent.futures` executor whose calls are jobs in a pool."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import pickle
import resource
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from prun import _task
from prun._answers import Answers
from prun._job import Input, run_async
from prun._options import Command, Option
from prun._outcome import Outcome
from prun._pool import Pool, status_of

P = ParamSpec("P")
T = TypeVar("T")

# What one job in flight takes of the limit on open files, and what is left to the script.
_DESCRIPTORS_PER_JOB = 8
_SPARE_DESCRIPTORS = 128


@dataclass
class _Call:
    future: Future[Any]
    run: Callable[[], Coroutine[Any, Any, Outcome]]
    result_of: Callable[[Outcome], object]


class Executor(concurrent.futures.Executor):
    """Runs each call as a job of `n` ranks in a pool, on cores of its own.

    `pool` is a `Pool`, or the name of one that `prunctl pool start` has started. By default the
    executor keeps a pool of its own, on the scheduler's allocation or else on this host. The other
    options are those of `Job`, and hold for every call. At most `max_workers` calls are in the pool
    at once, by default as many as fill it; the others can still be cancelled.

    Functions, arguments and results are pickled by `dumps`, under the rules of
    `ProcessPoolExecutor`. Ctrl-C stops the jobs that run, and cancels the rest.
    """

    def __init__(
        self,
        pool: Pool | str | None = None,
        *,
        n: int = 1,
        max_workers: int | None = None,
        dumps: Callable[[Any], bytes] = pickle.dumps,
        **options: Option,
    ) -> None:
        _task.refuse_while_importing_main()
        if n < 1 or (max_workers is not None and max_workers < 1):
            raise ValueError("n and max_workers must be at least 1")
        self._resources = contextlib.ExitStack()
        pool = self._resources.enter_context(Pool()) if pool is None else pool
        self._pool = pool.name if isinstance(pool, Pool) else pool
        self._max_workers = max_workers or _workers_to_fill(self._pool, n)
        self._options: dict[str, Any] = {"n": n, **options}
        self._dumps = dumps
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._is_shut_down = False
        self._waiting: deque[_Call] = deque()
        # One thread follows all the jobs. Only it touches their tasks.
        self._tasks: set[asyncio.Task[Outcome]] = set()
        self._loop = asyncio.new_event_loop()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="prun-executor", daemon=True)
        self._thread.start()
        atexit.register(self._end_at_exit)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Calls the function on every rank of a job. The result is that of rank 0."""
        return self._submit_function((fn, args, kwargs), on_all_ranks=False)

    def submit_all(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[list[T]]:
        """As `submit`, but the result is the list of what each rank returned."""
        return self._submit_function((fn, args, kwargs), on_all_ranks=True)

    def submit_command(
        self, command: Command, *, input: Input = None, **options: Option
    ) -> Future[Outcome]:
        """Runs a command as `prun.run` does. Its options win over the executor's."""
        return self._enqueue(command, {"input": input, **options}, lambda outcome: outcome)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. With `wait`, returns when the others and an own pool have ended."""
        if self._owner != os.getpid():
            return
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            for call in self._waiting.copy():
                call.future.cancel()
        self._in_loop(self._dispatch)
        if wait and threading.current_thread() is self._thread:
            raise RuntimeError("a future's callback cannot wait for its executor; pass wait=False")
        try:
            if wait:
                self._has_ended.wait()
                atexit.unregister(self._end_at_exit)
        except KeyboardInterrupt:
            self._abort()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and self._owner == os.getpid():
            self._abort()
        else:
            self.shutdown()

    def _end_at_exit(self) -> None:
        # The interpreter keeps the exception that has ended the script, and a prompt its latest.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self.__exit__(None, uncaught, None)

    def _abort(self) -> None:
        """Stops the jobs that run. A second Ctrl-C comes here again, and kills them."""
        self.shutdown(wait=False, cancel_futures=True)
        self._in_loop(self._cancel_tasks)
        self.shutdown()

    def _submit_function(self, call: object, on_all_ranks: bool) -> Future[Any]:
        answers = Answers()
        data = _task.encode(call, answers.marker, on_all_ranks, self._dumps)

        def result_of(outcome: Outcome) -> object:
            return answers.values(outcome, None) if on_all_ranks else answers.values(outcome, 1)[0]

        given = {"input": data, "stdin": "all", "on_output": answers.add}
        # These are for commands. A function's output holds its result, or its exception.
        given |= {"capture_output": False, "check": False}
        return self._enqueue([sys.executable, "-c", _task.BOOTSTRAP], given, result_of)

    def _enqueue(
        self, command: Command, given: Mapping[str, Any], result_of: Callable[[Outcome], object]
    ) -> Future[Any]:
        if self._owner != os.getpid():
            raise RuntimeError("a forked child cannot use its parent's executor")
        run = functools.partial(run_async, command, pool=self._pool, **{**self._options, **given})
        call = _Call(Future(), run, result_of)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(call)
        self._in_loop(self._dispatch)
        return call.future

    def _in_loop(self, callback: Callable[[], None]) -> None:
        # A loop that is closed has nothing left to do.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def _serve(self) -> None:
        try:
            with self._resources, contextlib.closing(self._loop):
                self._loop.run_forever()
        finally:
            self._has_ended.set()

    def _dispatch(self) -> None:
        while self._waiting and len(self._tasks) < self._max_workers:
            call = self._waiting.popleft()
            if call.future.set_running_or_notify_cancel():
                task = self._loop.create_task(call.run())
                task.add_done_callback(functools.partial(self._settle, call))
                self._tasks.add(task)
        if self._is_shut_down and not self._waiting and not self._tasks:
            self._loop.stop()

    def _settle(self, call: _Call, task: asyncio.Task[Outcome]) -> None:
        self._tasks.remove(task)
        try:
            if task.cancelled():
                raise CancelledError
            result = call.result_of(task.result())
        except BaseException as error:
            call.future.set_exception(error)
        else:
            call.future.set_result(result)
        self._dispatch()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()


def _workers_to_fill(pool: str, ranks: int) -> int:
    wanted: int = max(sum(host["slots"] for host in status_of(pool)["hosts"]) // ranks, 1)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    possible = max((limit - _SPARE_DESCRIPTORS) // _DESCRIPTORS_PER_JOB, 1)
    if possible < wanted:
        warnings.warn(
            f"the pool has room for {wanted} jobs, but the limit of {limit} open files allows only"
            f" {possible} at once; raise it with `ulimit -n`",
            RuntimeWarning,
            stacklevel=3,
        )
    return min(wanted, possible)
