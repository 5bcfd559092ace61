"""Calls in flight, as PyTorch's `Work`, and the thread that completes their futures."""

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from prun._native import GroupCall

Finish = Callable[[], None]


class Done(dist.Work):
    """What a blocking call returns. One serves for all, since making a `Work` takes long."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


DONE = Done()


class Work(dist.Work):
    """`finish` runs once after the call has ended well, as to copy a result into its place."""

    def __init__(
        self, call: GroupCall, outputs: list[Tensor], finish: Finish | None, notifier: "Notifier"
    ) -> None:
        super().__init__()
        self._call, self._outputs, self._finish, self._notifier = call, outputs, finish, notifier
        self._lock = threading.RLock()
        self._is_concluded = self._is_registered = False
        self._error: Exception | None = None
        self._future: torch.futures.Future | None = None
        # Completing this one completes `_future`.
        self._trigger: torch.futures.Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises an error, and the call goes on."""
        limit = timeout.total_seconds() if timeout else None
        if not self.settle(limit):
            raise dist.DistBackendError(f"the wait timed out after {limit:g} s")
        self.result()
        if self._is_registered:
            # Nothing else takes a work that is written in Python out of the registry.
            self._is_registered = False
            for tensor in self._outputs:
                torch.ops._c10d_functional.wait_tensor(tensor)
        return True

    def register(self) -> None:
        """Lets a compiled graph wait for this work, given only one of its outputs."""
        self._is_registered = True
        for tensor in self._outputs:
            torch._C._distributed_c10d._register_work(tensor, self)

    def settle(self, limit: float | None = None, drives: bool = True) -> bool:
        """Waits for the end, keeps any error, and says whether the end came within `limit`."""
        try:
            if not self._call.wait(limit, drives):
                return False
        except dist.DistBackendError as error:
            self._error = error
        with self._lock:
            finish, self._finish = self._finish, None
            try:
                if finish and not self._error:
                    finish()
            except Exception as error:
                self._error = error
            self._is_concluded = True
            trigger, self._trigger = self._trigger, None
        if trigger is not None:
            trigger.set_result(None)
        elif self._future is not None:
            # Another thread may be about to complete it.
            with contextlib.suppress(RuntimeError):
                self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._is_concluded or (self._call.is_done() and self.settle())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Tensor]:
        if not self.is_completed():
            raise RuntimeError("the work has not completed; call wait() before result()")
        if self._error:
            raise self._error
        return self._outputs

    def _source_rank(self) -> int:
        source = self._call.source()
        if source is None:
            raise RuntimeError("only a receive that has completed has a source rank")
        return source

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        with self._lock:
            if self._future is not None:
                return self._future
            # C++ callers, such as DDP, overlook an error from `set_exception`, but not one that a
            # callback has raised.
            self._trigger = torch.futures.Future()
            self._future = self._trigger.then(lambda _: self.result())
        # A callback may wait for this future, which its own thread would have to complete.
        if self._call.is_done() or self._notifier.is_current():
            self.settle()
        else:
            self._notify()
        return self._future

    def _notify(self) -> None:
        self._notifier.add(self)


class Message(Work):
    """A send or a receive."""

    def _notify(self) -> None:
        self._notifier.add_unordered(self)


class Notifier:
    """Concludes a group's collectives in their order, even if nobody waits for them.

    It is not the progress thread, so that the GIL and the users' callbacks hold up no data.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._unsettled: dict[int, Work] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._unordered: list[threading.Thread] = []

    def add(self, work: Work) -> None:
        with self._lock:
            self._unsettled[id(work)] = work
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="prun-futures", daemon=True)
                self._thread.start()
        self._queue.put(work)

    def add_unordered(self, work: Work) -> None:
        """For a message, which must not queue behind one that may end later."""
        thread = threading.Thread(target=work.settle, args=(None, False), daemon=True)
        with self._lock:
            thread.start()
            self._unordered = [*filter(threading.Thread.is_alive, self._unordered), thread]

    def unsettled(self) -> list[Work]:
        with self._lock:
            return list(self._unsettled.values())

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self, patience: float) -> None:
        """Waits for the callbacks of the calls that closing the engine has ended.

        A thread that is inside PyTorch when the interpreter exits aborts the process.
        """
        self._queue.put(None)
        for thread in [self._thread, *self._unordered]:
            if thread is not None and thread is not threading.current_thread():
                thread.join(patience)

    def _run(self) -> None:
        while (work := self._queue.get()) is not None:
            work.settle(drives=False)
            with self._lock:
                self._unsettled.pop(id(work), None)
            # Its tensors must not live until the next call.
            del work
