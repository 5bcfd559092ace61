"""Collectives."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from measure import CHECKOUT, Series, built, interleave, launcher, mpi_env, program, run
from report import Table, amount, cluster, figure, part, verdict

K = 1024
SIZES = [8, K, 64 * K, K * K, 16 * K * K]
NODES = ["n1", "n2", "n3", "n4"]

Case = tuple[str, int]
Times = dict[Case, float]


def with_library(source: str, *flags: str) -> str:
    folder = Path(built("libprun_comm.so")).parent
    paths = [f"-I{CHECKOUT}/coll/capi/include", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    return program("none", source, *flags, *paths, "-lprun_comm")


@dataclass
class Job:
    """What every contender runs."""

    ranks: int
    cases: Sequence[Case]
    milliseconds: int
    hosts: Sequence[str] = ()
    limit: float = 8

    @property
    def crowded(self) -> bool:
        return self.ranks > 2

    def contender(self, command: list[str], env: dict[str, str]) -> Callable[[], Times]:
        names = {f"{name}:{size}": (name, size) for name, size in self.cases}
        # All get the same two CPUs, whatever the machine has.
        whole = ["taskset", "-c", "0,1", *command, str(self.milliseconds), *names]

        def measure() -> Times:
            lines = (line.split() for line in run(whole, env, self.limit).stdout.splitlines())
            return {names[line[0]]: float(line[1]) for line in lines if line and line[0] in names}

        return measure

    def placed(self, option: str) -> list[str]:
        slots = ",".join(f"{host}:{self.ranks // len(self.hosts)}" for host in self.hosts)
        return ["-n", str(self.ranks), *([option, slots] if self.hosts else [])]

    def ours(self) -> Callable[[], Times]:
        loop = with_library("coll_loop", "-DPRUN")
        spread = ["--bind-to", "none"] if self.hosts else []
        command = [built("prun"), *self.placed("-H"), *spread, loop]
        return self.contender(command, {"PRUN_COLL_TABLE": "none"})

    def open_mpi(self, **parameters: str) -> Callable[[], Times]:
        options = ["--oversubscribe"] if self.crowded and not self.hosts else []
        if self.hosts:
            options += ["--bind-to", "none"]
            parameters["mpi_yield_when_idle"] = "1"
        for name, value in parameters.items():
            options += ["--mca", name, value]
        loop = program("ompi5", "coll_loop")
        return self.contender([launcher("ompi5"), *self.placed("-H"), *options, loop], {})

    def hydra(self, mpi: str, **env: str) -> Callable[[], Times]:
        options = [] if self.crowded else ["-bind-to", "core"]
        command = [launcher(mpi), *self.placed("-hosts"), *options, program(mpi, "coll_loop")]
        return self.contender(command, {**mpi_env(mpi), **env})

    def contenders(self) -> dict[str, Callable[[], Times]]:
        contenders = {
            "prun": self.ours(),
            "Open MPI 5": self.open_mpi(),
            "Open MPI 5, CMA off": self.open_mpi(smsc="^cma"),
            "Open MPI 5 with UCC": self.open_mpi(coll_ucc_enable="1", coll_ucc_priority="100"),
        }
        if self.crowded:
            yielding = self.hydra("impi", I_MPI_THREAD_YIELD="2", I_MPI_SPIN_COUNT="1")
            return {**contenders, "Intel MPI": yielding}
        return {**contenders, "MPICH 5": self.hydra("mpich5"), "Intel MPI": self.hydra("impi")}


def median(series: Series[Times], case: Case) -> float | None:
    return series.pick(lambda times: times[case]).median()


def compare(job: Job, rounds: int, each: float | None, mean: float | None) -> str:
    """A row for each case against the best peer there. The targets are least speed-ups."""
    results = interleave(job.contenders(), rounds)
    ours = results.pop("prun")
    table = Table("Case", "prun", "Best peer", "Peer's result", "Speed-up", "Target")
    ratios = []
    for case in job.cases:
        times = ((median(series, case), peer) for peer, series in results.items())
        best, peer = min((time, peer) for time, peer in times if time)
        mine = median(ours, case) or 0
        ratios.append(best / mine)
        name = case[0] if case[0] == "barrier" else f"{case[0]}, {amount(case[1])}"
        goal = verdict(f"{each}x", best / mine >= each) if each else ""
        table.row(
            name, f"{figure(mine)} µs", peer, f"{figure(best)} µs", f"{best / mine:.2f}x", goal
        )
    average = statistics.geometric_mean(ratios)
    goal = verdict(f"{mean}x", average >= mean) if mean else ""
    table.row("Geometric mean", "", "", "", f"{average:.2f}x", goal)
    lost = [
        f"{peer}: {series.hung} stopped after {job.limit:g} s, {series.failed} failed"
        for peer, series in results.items()
        if series.hung or series.failed
    ]
    note = f" Runs that gave no result: {'; '.join(lost)}." if lost else ""
    return f"{table}\n\nMedians of {len(ours.values)} rounds.{note}"


ALLREDUCE = [("allreduce", size) for size in SIZES]
OTHERS = [("barrier", 0)] + [
    (name, size)
    for name in ("bcast", "allgather", "alltoall", "reduce_scatter")
    for size in (8, K, 64 * K, K * K)
]


@part("Allreduce, 2 ranks")
def allreduce2() -> str:
    """One C loop, `integration/programs/coll_loop.c`, is linked against each library and run by
    that library's launcher on two CPUs. It sums float32 in buffers from `malloc`, and checks the
    result. The peers are Open MPI 5 as it comes, with `--mca smsc ^cma` and with UCC, MPICH 5 and
    Intel MPI; each row shows the one with the best median. prun runs without a tuning table."""
    return compare(Job(2, ALLREDUCE, 15), 9, each=1.5, mean=None)


@part("Allreduce, 8 ranks on 2 cores")
def allreduce8() -> str:
    """As for two ranks, with the peers yielding while they wait. MPICH 5 is left out wherever ranks
    share cores: it spins out its time slices, even with `MPIR_CVAR_ENABLE_HEAVY_YIELD`, and takes
    over 10 ms for a barrier."""
    return compare(Job(8, ALLREDUCE, 25), 7, each=None, mean=2.5)


@part("Allreduce with a late rank, 64 ranks on 2 cores")
def late() -> str:
    """`integration/programs/coll_late.c` sums 256 KiB, in turn with no rank late and with rank 0
    arriving 400 ms late, by when the others sleep. The first time runs from the earliest call and
    the second from the late one, both until the last rank returns. Each is the median of seven."""
    command = [built("prun"), "-n", "64", with_library("coll_late"), str(256 * K), "400"]
    printed = run(["taskset", "-c", "0,1", *command], {"PRUN_COLL_TABLE": "none"}, 30).stdout
    usual, delayed = map(float, printed.split())
    table = Table("Case", "None late", "One late", "Ratio", "Target")
    times = [f"{figure(time)} ms" for time in (usual, delayed)]
    goal = verdict("at most 2", delayed <= 2 * usual)
    table.row("allreduce, 256 KiB", *times, f"{delayed / usual:.2f}", goal)
    return str(table)


@part("Other collectives, 2 ranks")
def others2() -> str:
    """The size is the broadcast's message, or one rank's block. A broadcast's root goes round the
    ranks."""
    return compare(Job(2, OTHERS, 12), 3, each=0.9, mean=1.2)


@part("Barrier, bcast and allgather, 8 ranks on 2 cores")
def others8() -> str:
    """As for two ranks."""
    return compare(Job(8, OTHERS[:9], 20), 2, each=0.9, mean=1.2)


@part("Alltoall and reduce_scatter, 8 ranks on 2 cores")
def exchanges8() -> str:
    """As for two ranks."""
    return compare(Job(8, OTHERS[9:], 12), 2, each=0.9, mean=1.2)


@part("Allreduce, 4 nodes of 2 ranks over TCP", cluster(4))
def allreduce_tcp() -> str:
    """The nodes are namespaces joined by virtual Ethernet, and share the same two CPUs. The peers
    cannot see that, so they are told to yield while they wait. No rank is bound."""
    return compare(Job(8, ALLREDUCE, 25, NODES), 2, each=None, mean=1.2)
