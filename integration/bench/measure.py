"""Running commands with a time limit, and taking interleaved measurements."""

import contextlib
import functools
import os
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

CHECKOUT = Path(__file__).resolve().parents[2]
SCRIPTS = CHECKOUT / "integration" / "bin"

T = TypeVar("T")
U = TypeVar("U")


@dataclass
class Settings:
    """What the command line chose."""

    profile: Path = CHECKOUT / "target" / "release"
    rounds: int | None = None


settings = Settings()


class BenchError(Exception):
    """A part cannot be measured."""


class RunError(BenchError):
    """A command failed."""


class HungError(RunError):
    """A command outlasted its time limit."""


def built(name: str) -> str:
    """A file that cargo built, such as `prun` or `examples/allreduce`."""
    path = settings.profile / name
    if not path.exists():
        raise BenchError(f"{path} is not built; run `make bench`")
    return str(path)


def _script(name: str, *arguments: str) -> str:
    done = subprocess.run([SCRIPTS / name, *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise BenchError(f"`{name} {shlex.join(arguments)}` failed; `make bench` installs peers")
    return done.stdout.strip()


def program(library: str, source: str, *flags: str) -> str:
    """A C program, compiled once. The arguments are those of bin/compile."""
    return _script("compile", str(settings.profile / "programs"), library, source, *flags)


def python_path() -> str:
    """A value for `PYTHONPATH` with which `import prun` gives the package that was built."""
    return _script("python-path", str(settings.profile))


def launcher(mpi: str) -> str:
    """The own launcher of one of `MPI_BUILDS`."""
    return _script("mpi", mpi, "launcher")


def mpi_env(mpi: str) -> dict[str, str]:
    """The variables that the programs of one of `MPI_BUILDS` need."""
    return dict(line.split("=", 1) for line in _script("mpi", mpi, "env").splitlines())


MPI_BUILDS = {
    "ompi4": "Open MPI 4",
    "ompi5": "Open MPI 5",
    "mpich4": "MPICH 4",
    "mpich5": "MPICH 5",
    "impi": "Intel MPI",
}


@dataclass
class Run:
    """A command that succeeded."""

    seconds: float
    stdout: str
    peak_bytes: int  # The resident size of its largest process, or of this one if greater.


def processes() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


@functools.cache
def _site_is_private() -> bool:
    """Whether process 1 is one of our scripts, so that every process in sight is ours."""
    return bytes(SCRIPTS) in Path("/proc/1/cmdline").read_bytes()


def run(command: Sequence[str], env: Mapping[str, str] | None = None, limit: float = 10) -> Run:
    """Run a command, with `env` added to the environment, and time it."""
    before = processes()
    environment = {**os.environ, **(env or {})}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, out.fileno(), 1),
            (os.POSIX_SPAWN_DUP2, err.fileno(), 2),
        ]
        begun = time.perf_counter()
        pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=streams,
            setpgroup=0,
            setsigdef=[signal.SIGPIPE],
        )
        watch = os.pidfd_open(pid)
        ended = select.select([watch], [], [], limit)[0]
        seconds = time.perf_counter() - begun
        os.close(watch)
        if not ended:
            # A hung launcher's daemons would weigh on the runs that follow.
            for leftover in processes() - before if _site_is_private() else [-pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(leftover, signal.SIGKILL)
        _, status, usage = os.wait4(pid, 0)
        out.seek(0)
        err.seek(0)
        if not ended:
            raise HungError(f"{shlex.join(command):.300} still ran after {limit:g} s")
        if status != 0:
            said = err.read().decode(errors="replace")[-1000:]
            code = os.waitstatus_to_exitcode(status)
            raise RunError(f"{shlex.join(command):.300} ended with {code}:\n{said}")
        return Run(seconds, out.read().decode(errors="replace"), usage.ru_maxrss * 1024)


def timed(
    command: Sequence[str], env: Mapping[str, str] | None = None, limit: float = 10
) -> Callable[[], float]:
    """A contender for `interleave` that gives a command's wall time in milliseconds."""
    return lambda: run(command, env, limit).seconds * 1000


@dataclass
class Series(Generic[T]):
    """One contender's results. Runs that hung or failed are counted, and give no value."""

    values: list[T] = field(default_factory=list)
    hung: int = 0
    failed: int = 0

    def pick(self, figure: Callable[[T], U]) -> "Series[U]":
        """One figure of runs that each gave several, as in `pick(lambda sizes: sizes[8])`."""
        return Series([figure(value) for value in self.values], self.hung, self.failed)

    def median(self: "Series[float]") -> float | None:
        return statistics.median(self.values) if self.values else None


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, Series[T]]:
    """Run every contender once a round, each round starting with the next one.

    The first contender is ours, and may neither hang nor fail. `--rounds` overrides `rounds`.
    """
    names = list(contenders)
    results: dict[str, Series[T]] = {name: Series() for name in names}
    for turn in range(settings.rounds or rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            try:
                results[name].values.append(contenders[name]())
            except RunError as error:
                if name == names[0]:
                    raise
                print(f"{name}: {error}", file=sys.stderr)
                if isinstance(error, HungError):
                    results[name].hung += 1
                else:
                    results[name].failed += 1
    return results
