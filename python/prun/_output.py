"""What ranks write, and the ways of passing it on."""

import sys
from collections import deque
from dataclasses import dataclass
from typing import Literal, TypeAlias

Stream: TypeAlias = Literal["stdout", "stderr"]


@dataclass(frozen=True, slots=True)
class Output:
    """Bytes that a rank has written."""

    rank: int
    stream: Stream
    data: bytes
    job: int = 0
    """0, unless the rank belongs to a job that was spawned, as by `MPI_Comm_spawn`."""

    @property
    def text(self) -> str:
        """The data as UTF-8 text, without a final newline."""
        return self.data.decode(errors="replace").removesuffix("\n")


def forward(output: Output) -> None:
    """Writes to this process's stream of the same name, which in a notebook takes only text."""
    stream = getattr(sys, output.stream)
    if hasattr(stream, "buffer"):
        # What this process has printed goes first.
        stream.flush()
        stream.buffer.write(output.data)
        stream.buffer.flush()
    elif stream is not None:
        stream.write(output.data.decode(errors="replace"))


class Capture:
    """Keeps each stream of each rank."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[int, int, Stream], list[bytes]] = {}

    def add(self, output: Output) -> None:
        self._pieces.setdefault((output.job, output.rank, output.stream), []).append(output.data)

    def take(self, job: int, rank: int, stream: Stream) -> bytes:
        return b"".join(self._pieces.pop((job, rank, stream), []))

    def take_all(self) -> list[Output]:
        return [
            Output(rank, stream, self.take(job, rank, stream), job)
            for job, rank, stream in list(self._pieces)
        ]


class Lines:
    """Cuts and joins the pieces in which output arrives into lines."""

    def __init__(self) -> None:
        self.ready: deque[Output] = deque()
        self._unfinished = Capture()

    def add(self, output: Output) -> None:
        job, rank, stream = output.job, output.rank, output.stream
        *lines, rest = output.data.split(b"\n")
        if lines:
            lines[0] = self._unfinished.take(job, rank, stream) + lines[0]
        self.ready.extend(Output(rank, stream, line + b"\n", job) for line in lines)
        if rest:
            self._unfinished.add(Output(rank, stream, rest, job))

    def flush(self) -> None:
        """Makes the lines ready that have no end yet."""
        self.ready.extend(self._unfinished.take_all())
