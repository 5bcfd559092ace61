#!/usr/bin/env python3
"""Runs a job for each value, side by side, from one thread: sweep.py RANKS VALUES PROGRAM [ARGS].

Each job's rank 0 reads one of the comma-separated values on its standard input. From the
project's root:

    LD_LIBRARY_PATH=target/release examples/sweep.py 2 1,2,3 sed 's/^/got /'
"""

import asyncio
import ctypes as c
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

# From prun/launch.h.
NOT_YET, ENDED = 1, 2
STDOUT, STDERR = 5, 6

Handle = c.c_void_p
library = c.CDLL("libprun.so")
library.prun_launch_error.restype = c.c_char_p
library.prun_outcome_report.restype = c.c_char_p
library.prun_event_text.restype = c.c_void_p


class PrunError(Exception):
    """A call that the library refused."""


def call(name: str, *arguments: object) -> int:
    """Calls a function that returns a status or a number. ctypes passes a bare int as C's int."""
    status: int = getattr(library, f"prun_{name}")(*arguments)
    if status < 0:
        raise PrunError(library.prun_launch_error().decode(errors="replace"))
    return status


@dataclass
class Output:
    rank: int
    stream: int
    data: bytes


@dataclass
class Outcome:
    status: int
    report: str
    # As in subprocess, a signal is negative. None is for a rank that never ran.
    codes: list[int | None]


class Job:
    """A running job. Leaving its `with` block ends it."""

    def __init__(self, ranks: int, command: Sequence[str], options: Mapping[str, str]) -> None:
        job, self.running, self.input = Handle(), Handle(), Handle()
        call("job_create", c.byref(job))
        try:
            argv = (c.c_char_p * (len(command) + 1))(*map(os.fsencode, command))
            call("job_add_program", job, ranks, argv)
            for name, value in options.items():
                call("job_set", job, name.encode(), os.fsencode(value))
            call("job_start", job, c.byref(self.running), c.byref(self.input))
        finally:
            library.prun_job_free(job)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.close_input()
        library.prun_running_free(self.running)

    def close_input(self) -> None:
        library.prun_input_close(self.input)
        self.input = Handle()

    async def feed(self, data: bytes) -> None:
        """Writes the whole input."""
        descriptor, written = call("input_descriptor", self.input), c.c_size_t()
        while True:
            size, now = c.c_size_t(len(data)), c.c_double(0)
            if call("input_write", self.input, data, size, now, c.byref(written)) != NOT_YET:
                return self.close_input()
            data = data[written.value :]
            await ready(descriptor, writing=True)

    async def output(self) -> AsyncIterator[Output]:
        descriptor, event, size = call("running_descriptor", self.running), Handle(), c.c_size_t()
        while True:
            await ready(descriptor, writing=False)
            status = call("running_next", self.running, c.c_double(0), c.byref(event))
            if status == ENDED:
                return
            if status == NOT_YET:
                continue
            with ExitStack() as stack:
                stack.callback(library.prun_event_free, event)
                if (kind := call("event_kind", event)) in (STDOUT, STDERR):
                    text = library.prun_event_text(event, c.byref(size))
                    yield Output(call("event_rank", event), kind, c.string_at(text, size.value))

    def wait(self) -> Outcome:
        outcome, code, signal = Handle(), c.c_int(), c.c_int()
        call("running_wait", self.running, c.c_double(-1), c.byref(outcome))
        report = library.prun_outcome_report(outcome).decode(errors="replace")
        result = Outcome(call("outcome_status", outcome), report, [])
        for rank in range(call("outcome_count", outcome)):
            unknown = call("outcome_exit", outcome, rank, c.byref(code), c.byref(signal))
            result.codes.append(None if unknown else -signal.value or code.value)
        library.prun_outcome_free(outcome)
        return result


async def ready(descriptor: int, writing: bool) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(descriptor, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


async def run(ranks: int, command: Sequence[str], value: str) -> int:
    # Jobs side by side would otherwise be bound to the same cores.
    with Job(ranks, command, {"bind-to": "none", "timeout": "600"}) as job:

        async def show() -> None:
            async for output in job.output():
                file = sys.stdout if output.stream == STDOUT else sys.stderr
                for line in output.data.decode(errors="replace").splitlines():
                    print(f"{value}, rank {output.rank}: {line}", file=file)

        await asyncio.gather(job.feed(os.fsencode(value) + b"\n"), show())
        outcome = job.wait()
    print(f"{value}: exit codes {outcome.codes}")
    if outcome.report:
        print(f"{value}: {outcome.report}", file=sys.stderr)
    return outcome.status


async def sweep(ranks: int, values: Sequence[str], command: Sequence[str]) -> int:
    return max(await asyncio.gather(*(run(ranks, command, value) for value in values)))


if __name__ == "__main__":
    if len(sys.argv) < 4 or not sys.argv[1].isdecimal():
        sys.exit("usage: sweep.py RANKS VALUES PROGRAM [ARGUMENTS]")
    try:
        sys.exit(asyncio.run(sweep(int(sys.argv[1]), sys.argv[2].split(","), sys.argv[3:])))
    except PrunError as error:
        sys.exit(f"sweep.py: {error}")
