"""MPI programs under --accelerate."""

import re
import shutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from measure import (
    MPI_BUILDS,
    BenchError,
    Series,
    built,
    interleave,
    launcher,
    mpi_env,
    program,
    run,
    timed,
)
from report import Table, amount, figure, part, verdict

K = 1024
EVERY_SIZE = [1 << power for power in range(3, 25)]
SOME_SIZES = [*EVERY_SIZE[:-2:2], EVERY_SIZE[-1]]
# The Intel MPI Benchmarks have all but the last two.
OTHERS = """barrier bcast reduce gather gatherv scatter scatterv allgather allgatherv alltoall
    alltoallv reduce_scatter_block reduce_scatter scan exscan""".split()  # noqa: SIM905
Case = tuple[str, int]
Times = dict[Case, float]


def prun(accelerated: bool, *command: str) -> list[str]:
    flag = ["--accelerate"] if accelerated else []
    return ["taskset", "-c", "0,1", built("prun"), "-n", "2", *flag, *command]


def environment(mpi: str) -> dict[str, str]:
    built("libprun_mpi.so")
    # Open MPI 5 sleeps for a second when it closes its libfabric component.
    return {**mpi_env(mpi), "PRUN_COLL_TABLE": "none", "OMPI_MCA_btl": "^ofi,openib"}


def cases_of(names: Sequence[str], sizes: Sequence[int]) -> list[Case]:
    return [(name, size) for name in names for size in ([0] if name == "barrier" else sizes)]


def loop(mpi: str, accelerated: bool, how: str, cases: Sequence[Case], time: float) -> list[Times]:
    """The columns that mpi_loop prints."""
    words = [f"{name}:{size}" for name, size in cases]
    command = prun(accelerated, program(mpi, "mpi_loop"), how, str(time), *words)
    lines = (line.split() for line in run(command, environment(mpi), 60).stdout.splitlines())
    rows = [map(float, line[1:]) for line in lines if line and line[0] in words]
    return [dict(zip(cases, column, strict=True)) for column in zip(*rows, strict=True)]


def imb(mpi: str, accelerated: bool, cases: Sequence[Case]) -> Times:
    """The slowest rank's times. Away from its own libraries, the binary runs on any MPICH."""
    home = Path(launcher("impi")).parents[1]
    binary, libraries = Path("bin/IMB-MPI1"), Path(mpi).absolute()
    if not libraries.exists():
        binary.parent.mkdir(exist_ok=True)
        shutil.copy(home / binary, binary)
        libraries.mkdir()
        needed = run(["ldd", program(mpi, "mpi_loop")], mpi_env(mpi)).stdout
        library = Path(re.findall(r"libmpi(?:ch)?\.so\.12 => (\S+)", needed)[0])
        (libraries / "libmpi.so.12").symlink_to(library.resolve())
    names = list(dict.fromkeys(name for name, _ in cases))
    sizes = sorted({size or 8 for _, size in cases})
    iterations = "1000,32" if names == ["allreduce"] else "200,8"
    Path("sizes").write_text("".join(f"{size}\n" for size in sizes))
    options = ["-msglog", "3:24", "-msglen", "sizes", "-iter", iterations]
    # Each call is timed from the end of a barrier. Were that MPI_Barrier, the flag would change
    # how far apart the ranks start, and whether the MPI's queues are warm.
    options += ["-imb_barrier", "on"]
    env = {"LD_LIBRARY_PATH": f"{libraries}:{Path(launcher(mpi)).parents[1]}/lib"}
    command = prun(accelerated, str(binary), *options, *names)
    times, name = {}, ""
    for line in run(command, {**env, **environment(mpi)}, 60).stdout.splitlines():
        if heading := re.match(r"# Benchmarking (\w+)", line):
            name = heading[1].lower()
        elif re.fullmatch(r"[\d. ]+", line) and len(words := line.split()) >= 4:
            times[name, 0 if name == "barrier" else int(words[0])] = float(words[-2])
    if missing := set(cases) - set(times):
        raise BenchError(f"IMB-MPI1 on {mpi} gave no time for {sorted(missing)[0]}")
    return {case: times[case] for case in cases}


def both_ways(mpi: str, cases: Sequence[Case], rounds: int) -> list[Times]:
    """Each case's best time with the flag, and without."""

    def contender(accelerated: bool) -> Callable[[], Times]:
        def measure() -> Times:
            theirs = [case for case in cases if "scan" not in case[0] and "ompi" not in mpi]
            rest = [case for case in cases if case not in theirs]
            times = imb(mpi, accelerated, theirs) if theirs else {}
            return times | (loop(mpi, accelerated, "usual", rest, 3)[0] if rest else {})

        return measure

    def best(series: Series[Times]) -> Times:
        if not series.values:
            raise BenchError(f"{mpi} gave no result without the flag")
        return {case: min(times[case] for times in series.values) for case in series.values[0]}

    results = interleave({"with": contender(True), "without": contender(False)}, rounds)
    return [best(series) for series in results.values()]


@part("Allreduce, 2 ranks")
def allreduce() -> str:
    """The same binary under `prun -n 2`, with and without `--accelerate`: `IMB-MPI1` for the builds
    with MPICH's ABI, and `integration/programs/mpi_loop.c` for Open MPI. Runs alternate, and each
    size's best of five counts. The mean is geometric, over every power of two from 8 B to
    16 MiB. `IMB-MPI1` starts each call from its own barrier (`-imb_barrier on`), which the flag
    leaves as it is."""
    shown = [8, K, 64 * K, K * K, 16 * K * K]
    table = Table("Case", *map(amount, shown), "Least", "Speed-up", "Target")
    for mpi, title in MPI_BUILDS.items():
        ours, theirs = both_ways(mpi, cases_of(["allreduce"], EVERY_SIZE), 5)
        ratios = {case[1]: theirs[case] / ours[case] for case in ours}
        mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
        cases = [("allreduce", size) for size in shown]
        times = [f"{figure(theirs[case])} → {figure(ours[case])} µs" for case in cases]
        goal = verdict("1.5x", mean >= 1.5 and least >= 0.95)
        table.row(title, *times, f"{least:.2f}", f"{mean:.2f}x", goal)
    return str(table)


def ratios_apart(mpi: str, cases: Sequence[Case]) -> Times:
    ours, theirs = both_ways(mpi, cases, 1)
    return {case: theirs[case] / ours[case] for case in cases}


def ratios_paired(mpi: str, cases: Sequence[Case]) -> Times:
    return loop(mpi, True, "paired", cases, 2)[2]


def settled(measure: Callable[[str, Sequence[Case]], Times], mpi: str) -> Times:
    """Each case's median ratio. A suspect's comes from fresh rounds alone, whatever they show."""

    def medians(cases: Sequence[Case], rounds: int) -> Times:
        runs = [measure(mpi, cases) for _ in range(rounds if cases else 0)]
        return {case: statistics.median(run[case] for run in runs) for case in cases}

    first = medians(cases_of(OTHERS, SOME_SIZES), 2)
    return first | medians([case for case, ratio in first.items() if ratio < 0.95], 7)


def others(*builds: str) -> str:
    means = Table("Mean (least)", *(MPI_BUILDS[mpi] for mpi in builds))
    worst = Table("Case", "Where", "Below 0.95", "Speed-up", "Target")
    columns = []
    for mpi in builds:
        apart, paired = settled(ratios_apart, mpi), settled(ratios_paired, mpi)
        for how, ratios in (("separate runs", apart), ("paired", paired)):
            least, (name, size) = min((ratio, case) for case, ratio in ratios.items())
            below = sum(ratio < 0.95 for ratio in ratios.values())
            worst.row(
                f"{MPI_BUILDS[mpi]}, least of {how}",
                f"{name}, {amount(size)}",
                f"{below} of {len(ratios)}",
                f"{least:.2f}x",
                verdict("0.95x", not below),
            )
        by_name = [[r for case, r in apart.items() if case[0] == name] for name in OTHERS]
        columns.append([f"{statistics.geometric_mean(r):.2f} ({min(r):.2f})" for r in by_name])
    for row in zip(OTHERS, *columns, strict=True):
        means.row(*row)
    return f"{means}\n\n{worst}"


@part("Other collectives, Open MPI")
def open_mpi() -> str:
    """As for allreduce, at eleven sizes from 8 B to 16 MiB. Two runs of one command can differ
    twofold on a virtual machine. So two rounds screen the cases, each one below 0.95x gets seven
    more, and the median ratio of those seven alone is its figure. The paired figure is screened
    likewise and has far less noise: one process alternates batches through the layer with batches
    straight to the MPI, and a round's ratio is the median of neighbours."""
    return others("ompi4", "ompi5")


@part("Other collectives, MPICH")
def mpich() -> str:
    """As for Open MPI. `IMB-MPI1` has no scans, so those and the paired figures are the loop's."""
    return others("mpich4", "mpich5")


@part("Other collectives, Intel MPI")
def intel() -> str:
    """As for MPICH."""
    return others("impi")


@part("A call that is passed on")
def passed_on() -> str:
    """The paired loop on calls with no data, for which the MPI has least to do. The
    allreduces go round eight types, so nearly all are looked up in full; the broadcasts take the
    shortcut for a repeated call. Each side has its best of five runs."""
    table = Table("Case", "Allreduce, changing", "Bcast, repeated", "Target")
    cases = [("allreduce", 0), ("bcast", 0)]
    for mpi, title in MPI_BUILDS.items():
        runs = [loop(mpi, True, "paired", cases, 5) for _ in range(5)]
        ours, theirs = ([min(times[way][c] for times in runs) for c in cases] for way in (0, 1))
        costs = [1000 * (mine - other) for mine, other in zip(ours, theirs, strict=True)]
        cells = [f"{cost:+.1f} ns" for cost in costs]
        table.row(title, *cells, verdict("under 20 ns", max(costs) < 20))
    return str(table)


@part("A conjugate-gradient solver")
def solver() -> str:
    """The wall time of `prun -n 2` on `integration/programs/mpi_cg.c`, start-up included, as the
    median of three runs. An iteration has a halo exchange and two allreduces of one number. The
    small grid leaves a rank a few microseconds of work between them, as at the limit of strong
    scaling; the large one leaves it a few hundred."""
    table = Table("Case", "Without", "With", "Speed-up")
    for side, solves in ((16, 2500), (256, 2)):
        for mpi, title in MPI_BUILDS.items():
            command = [program(mpi, "mpi_cg", "-O3", "-lm"), str(side), str(solves)]
            ways = {
                str(on): timed(prun(on, *command), environment(mpi), 30) for on in (True, False)
            }
            ours, theirs = (series.median() or 0 for series in interleave(ways, 3).values())
            times = [f"{figure(time)} ms" for time in (theirs, ours)]
            table.row(f"{title}, {side} x {side}", *times, f"{theirs / ours:.2f}x")
    return str(table)
