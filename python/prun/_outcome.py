"""How a job ended."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Failure: TypeAlias = Literal["request", "host", "program", "rank", "timeout", "stopped"]


@dataclass(frozen=True, slots=True)
class Usage:
    """What a rank used, with the children that it waited for. Times are in seconds."""

    started: float
    """Since 1970, by the clock of the rank's host."""
    elapsed: float
    user: float
    system: float
    peak_memory: int
    """In bytes."""


@dataclass(frozen=True, slots=True)
class RankResult:
    """What became of one rank. Its output is here only with `capture_output`."""

    rank: int
    host: str
    returncode: int | None
    """Its exit code, or minus the signal that killed it. `None` if it never ran or was lost."""
    job: int
    """0, unless the rank belongs to a job that was spawned, as by `MPI_Comm_spawn`."""
    usage: Usage | None
    """Only with the option `report_usage`."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Outcome:
    """The end of a job."""

    returncode: int
    """The status with which the `prun` command would exit."""
    failure: Failure | None
    """What kind of thing went wrong, if anything did."""
    report: str
    """What went wrong, in the words of the `prun` command; empty after a success."""
    failed_rank: RankResult | None
    """The rank that is the likeliest cause, if the failure is "rank"."""
    ranks: tuple[RankResult, ...] = field(repr=False)
    """The job's ranks in order, and then those that it spawned. Empty if none was launched."""

    @property
    def stdout(self) -> str:
        """The captured output of one rank after another."""
        return "".join(rank.stdout for rank in self.ranks)

    @property
    def stderr(self) -> str:
        """The captured error output of one rank after another."""
        return "".join(rank.stderr for rank in self.ranks)
