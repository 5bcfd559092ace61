"""Running a job, with or without asyncio."""

import contextlib
import io
import logging
import os
import select
import signal
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Final, Protocol, Self, TypeAlias

from prun import _installation, _task
from prun._errors import JobError, StartError
from prun._native import RunningJob
from prun._options import Command, Option, programs_of, settings_of
from prun._outcome import Outcome, RankResult, Usage
from prun._output import Capture, Lines, Output, forward
from prun._pool import Pool

if TYPE_CHECKING:
    import asyncio

    from prun._native import _Event, _OutcomeFields

PIPE: Final = -1
"""As a job's `input`, makes `Job.input` a pipe to the ranks. It equals `subprocess.PIPE`."""

_log = logging.getLogger("prun")
# The longest single wait, in seconds. `poll` takes no more than 24 days.
_LONGEST_POLL = 86400


class _File(Protocol):
    def fileno(self) -> int: ...


Input: TypeAlias = str | bytes | _File | int | None
Sink: TypeAlias = Callable[[Output], object]


class Job:
    """Starts a parallel job. Use it in a `with` or `async with` block, which waits for its end.

    `command` is a list of words, which no shell sees, or a list of `Program`. The options are those
    of the `prun` command, with `_` for `-`: `n=4`, `hosts="a,b"`, `bind_to="core"`, `timeout=600`.

    `input` is text, bytes, an open file or `PIPE`; rank 0 reads it, unless `stdin` names others.
    Iterating over the job gives the lines that its ranks write. All other output goes to
    `on_output`, to the outcome with `capture_output`, or else to `sys.stdout` and `sys.stderr`.
    With `check`, waiting for a job that fails raises `JobError`.

    An exception that leaves the block stops the job. Ranks get SIGINT for Ctrl-C and otherwise
    SIGTERM, and then their grace period, which a second Ctrl-C cuts short. A job whose object is
    dropped, or whose process ends, is killed.
    """

    input: io.FileIO | None
    """The pipe to the ranks, with `input=PIPE`. Closing it ends their input."""

    def __init__(
        self,
        command: Command,
        *,
        input: Input = None,
        capture_output: bool = False,
        on_output: Sink | None = None,
        check: bool = False,
        pool: Pool | str | bool | None = None,
        **options: Option,
    ) -> None:
        _task.refuse_while_importing_main()
        if capture_output and on_output:
            raise ValueError("give either capture_output or on_output")
        self._capture, self._lines = Capture(), Lines()
        self._sink = self._capture.add if capture_output else on_output or forward
        self._check, self._logs_failure = check, self._sink is forward
        self._owner = os.getpid()
        self._taken: deque[_Event] = deque()
        self._ending: _OutcomeFields | None = None
        self._outcome: Outcome | None = None
        self._waiting_tasks: set[asyncio.Event] = set()

        pool = pool.name if isinstance(pool, Pool) else pool
        options = {"pool_name" if isinstance(pool, str) else "pool": pool, **options}
        programs = programs_of(command)
        scopes = [(None, options), *enumerate(program.options for program in programs)]
        settings = [(index, *pair) for index, given in scopes for pair in settings_of(given)]
        commands = [program.command for program in programs]
        with contextlib.ExitStack() as stack:
            self.input, source = None, _source_of(input)
            if source == PIPE:
                source, writer = os.pipe()
                stack.callback(os.close, source)
                self.input = io.FileIO(writer, "w")
            agent = _installation.command("prun")
            self._running: RunningJob | None = RunningJob(commands, settings, source, agent)

    def send_signal(self, signal: int) -> None:
        """Signals the process group of every rank that runs."""
        if running := self._running:
            running.signal(signal, stop=False)

    def stop(self, signal: int = signal.SIGTERM) -> None:
        """Ends the job: its ranks get this signal, and SIGKILL after the option `grace`."""
        if running := self._running:
            running.signal(signal, stop=True)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Waits for the end. After `timeout` seconds it raises `TimeoutError`; the job runs on."""
        self._follow(self._sink, timeout)
        return self._conclude()

    async def wait_async(self) -> Outcome:
        """Waits for the end. If the wait is cancelled, the job runs on."""
        await self._follow_async(self._sink)
        return self._conclude()

    def __iter__(self) -> Iterator[Output]:
        while self._fill_lines():
            while self._lines.ready:
                yield self._lines.ready.popleft()
            self._block(None)

    async def __aiter__(self) -> AsyncIterator[Output]:
        while self._fill_lines():
            while self._lines.ready:
                yield self._lines.ready.popleft()
            await self._readable()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if not self._prepare_exit():
            return
        try:
            if error is None:
                self.wait()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if error is not None:
                self.stop(_signal_for(error))
                try:
                    self._follow(self._offer)
                finally:
                    self.stop(signal.SIGKILL)
                    self._follow(_discard)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if not self._prepare_exit():
            return
        try:
            if error is None:
                await self.wait_async()
        except BaseException as raised:
            error = raised
            raise
        finally:
            # A coroutine that is being destroyed cannot wait. Dropping the job then kills it.
            if error is not None and not isinstance(error, GeneratorExit):
                self.stop(_signal_for(error))
                try:
                    await self._follow_async(self._offer)
                finally:
                    self.stop(signal.SIGKILL)
                    await self._follow_async(_discard)

    def _prepare_exit(self) -> bool:
        """Ends the input, and says whether the job is still this process's to wait for."""
        if self.input:
            self.input.close()
        return self._outcome is None and self._owner == os.getpid()

    def _offer(self, output: Output) -> None:
        """Passes output on if it can. The ranks keep their grace period even if the sink fails."""
        with contextlib.suppress(Exception):
            self._sink(output)

    def _pass_on(self, sink: Sink) -> None:
        """Gives the output that has arrived to `sink`, without waiting."""
        if (running := self._running) and not self._taken and running.take_into(self._taken):
            self._ending, self._running = running.outcome(), None
        # If the sink raises an exception, the rest stays for the next call.
        while self._taken:
            if isinstance(event := self._taken.popleft(), str):
                _log.warning("prun: %s", event)
            else:
                sink(Output(*event))

    def _fill_lines(self) -> bool:
        """Says whether there are lines, or may be more."""
        if not self._lines.ready:
            self._pass_on(self._lines.add)
        if not self._running:
            self._lines.flush()
        return bool(self._running or self._lines.ready)

    def _take_back_lines(self) -> None:
        """Puts what an iteration has left over in front of the other output."""
        self._lines.flush()
        left = reversed(self._lines.ready)
        self._taken.extendleft((line.rank, line.stream, line.data, line.job) for line in left)
        self._lines.ready.clear()

    def _follow(self, sink: Sink, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        self._take_back_lines()
        while self._running or self._taken:
            self._block(None if deadline is None else max(deadline - time.monotonic(), 0))
            self._pass_on(sink)
            if self._running and deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"the job still runs after {timeout} seconds")

    async def _follow_async(self, sink: Sink) -> None:
        self._take_back_lines()
        while self._running or self._taken:
            await self._readable()
            self._pass_on(sink)

    def _block(self, seconds: float | None) -> None:
        if (running := self._running) and not self._taken:
            poller = select.poll()
            poller.register(running.descriptor, select.POLLIN)
            poller.poll(None if seconds is None else min(seconds, _LONGEST_POLL) * 1000)

    async def _readable(self) -> None:
        # A script that never awaits would spend longer on this import than on a short job.
        import asyncio

        if (running := self._running) and not self._taken:
            loop, readable = asyncio.get_running_loop(), asyncio.Event()
            # A loop keeps one callback for a descriptor, so that must serve all tasks.
            self._waiting_tasks.add(readable)
            loop.add_reader(running.descriptor, self._wake_tasks)
            try:
                await readable.wait()
            finally:
                self._waiting_tasks.remove(readable)
                if not self._waiting_tasks:
                    loop.remove_reader(running.descriptor)

    def _wake_tasks(self) -> None:
        for readable in self._waiting_tasks:
            readable.set()

    def _conclude(self) -> Outcome:
        assert self._ending is not None
        is_first = self._outcome is None
        outcome = self._outcome = self._outcome or _outcome_of(self._ending, self._capture)
        if outcome.failure == "request":
            raise StartError(outcome.report, outcome.returncode)
        if outcome.failure and self._check:
            raise JobError(outcome)
        if is_first and self._logs_failure and outcome.failure not in (None, "stopped"):
            _log.error("prun: %s", outcome.report)
        return outcome


def run(
    command: Command,
    *,
    input: Input = None,
    capture_output: bool = False,
    on_output: Sink | None = None,
    check: bool = False,
    pool: Pool | str | bool | None = None,
    **options: Option,
) -> Outcome:
    """Runs a job to its end. The arguments are those of `Job`."""
    with Job(
        command,
        input=None if input == PIPE else input,
        capture_output=capture_output,
        on_output=on_output,
        check=check,
        pool=pool,
        **options,
    ) as job:
        return job.wait()


async def run_async(
    command: Command,
    *,
    input: Input = None,
    capture_output: bool = False,
    on_output: Sink | None = None,
    check: bool = False,
    pool: Pool | str | bool | None = None,
    **options: Option,
) -> Outcome:
    """Runs a job to its end. Cancelling it stops the job. The arguments are those of `Job`."""
    async with Job(
        command,
        input=None if input == PIPE else input,
        capture_output=capture_output,
        on_output=on_output,
        check=check,
        pool=pool,
        **options,
    ) as job:
        return await job.wait_async()


def _source_of(input: Input) -> bytes | int | None:
    if isinstance(input, str):
        return input.encode()
    if isinstance(input, bytearray | memoryview):
        return bytes(input)
    if input is None or isinstance(input, bytes | int):
        return input
    return input.fileno()


def _signal_for(error: BaseException) -> int:
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM


def _discard(_: Output) -> None:
    pass


def _outcome_of(ending: "_OutcomeFields", capture: Capture) -> Outcome:
    status, failure, report, failed, fields = ending
    ranks = tuple(
        RankResult(
            rank,
            host,
            code,
            job,
            Usage(*usage) if usage else None,
            capture.take(job, rank, "stdout"),
            capture.take(job, rank, "stderr"),
        )
        for rank, host, code, job, usage in fields
    )
    return Outcome(status, failure, report, None if failed is None else ranks[failed], ranks)
