"""MPI programs under --accelerate."""

import math
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import monotonic

from measure import (
    MPI_BUILDS,
    BenchError,
    RunError,
    Series,
    built,
    interleave,
    launcher,
    mpi_env,
    program,
    run,
    settings,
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
# One round's speed-ups, from the build, the cases and the round's number; none if the MPI failed.
Round = Callable[[str, Sequence[Case], int], Times | None]


def prun(accelerated: bool, *command: str) -> list[str]:
    flag = ["--accelerate"] if accelerated else []
    return ["taskset", "-c", "0,1", built("prun"), "-n", "2", *flag, *command]


def environment(mpi: str) -> dict[str, str]:
    built("libprun_mpi.so")
    tables = {"PRUN_COLL_TABLE": "none", "PRUN_COLL_ACCELERATE_TABLE": "none"}
    # Open MPI 5 sleeps for a second when it closes its libfabric component.
    return {**mpi_env(mpi), **tables, "OMPI_MCA_btl": "^ofi,openib"}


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
        raise RunError(f"IMB-MPI1 on {mpi} gave no time for {sorted(missing)[0]}")
    return {case: times[case] for case in cases}


def one_way(mpi: str, accelerated: bool, cases: Sequence[Case]) -> Times:
    theirs = [case for case in cases if "scan" not in case[0] and "ompi" not in mpi]
    rest = [case for case in cases if case not in theirs]
    # IMB runs each name at each size, so of scattered cases the long ones run a size at a time.
    is_whole = theirs == cases_of(
        list(dict.fromkeys(name for name, _ in theirs)), sorted({s for _, s in theirs if s})
    )
    groups: dict[int, list[Case]] = {}
    for name, size in theirs:
        groups.setdefault(0 if is_whole or size < K * K else size, []).append((name, size))
    times: Times = {}
    for group in groups.values():
        times |= imb(mpi, accelerated, group)
    return times | (loop(mpi, accelerated, "usual", rest, 3)[0] if rest else {})


def failures(count: int) -> str:
    return f" ({count} failed without the flag)" if count else ""


def best(mpi: str, series: Series[Times]) -> Times:
    if not series.values:
        raise BenchError(f"{mpi} gave no result without the flag")
    return {case: min(times[case] for times in series.values) for case in series.values[0]}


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
        every = cases_of(["allreduce"], EVERY_SIZE)
        ways = {"with": True, "without": False}
        runs = interleave({way: partial(one_way, mpi, on, every) for way, on in ways.items()}, 5)
        ours, theirs = (best(mpi, series) for series in runs.values())
        ratios = {case[1]: theirs[case] / ours[case] for case in ours}
        mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
        cases = [("allreduce", size) for size in shown]
        times = [f"{figure(theirs[case])} → {figure(ours[case])} µs" for case in cases]
        goal = verdict("1.5x", mean >= 1.5 and least >= 0.95)
        lost = failures(runs["without"].hung + runs["without"].failed)
        table.row(title + lost, *times, f"{least:.2f}", f"{mean:.2f}x", goal)
    return str(table)


@part("Allreduce, 2 ranks, in one process")
def paired() -> str:
    """`integration/programs/mpi_loop.c` alternates batches through the layer with batches straight
    to the MPI. A virtual machine's two CPUs share a cache at some times and not at others, which
    doubles the times; here both sides meet the same conditions. Each figure is the median ratio of
    neighbouring batches, and the median of five runs."""
    cases = cases_of(["allreduce"], [8, K, 64 * K, K * K, 16 * K * K])
    table = Table("Case", *(amount(size) for _, size in cases), "Target")
    for mpi, title in MPI_BUILDS.items():
        ratios = middle(
            [loop(mpi, True, "paired", cases, 8)[2] for _ in range(settings.rounds or 5)]
        )
        cells = [f"{ratios[case]:.2f}x" for case in cases]
        table.row(title, *cells, verdict("1.5x", min(ratios.values()) >= 1.5))
    return str(table)


@part("Non-blocking and persistent collectives, 2 ranks")
def requests() -> str:
    """The paired loop, with each call waited for at once, at seven sizes from 8 B to 1 MiB. A cell
    has the geometric mean of the speed-ups, and the least. Sizes that the layer passes on count
    too, with 1.00. Each size has the median of three runs."""
    kinds = "barrier bcast reduce allreduce allgather alltoall reduce_scatter_block scan".split()  # noqa: SIM905
    sizes = [8, 128, K, 8 * K, 64 * K, 256 * K, K * K]
    forms = {"non-blocking": "i{}", "persistent": "{}_init"}
    builds = {
        **{mpi: MPI_BUILDS[mpi] for mpi in ("ompi4", "ompi5", "mpich5")},
        "mvapich": "MVAPICH 4",
    }
    table = Table("Mean (least)", *kinds)
    for mpi, title in builds.items():
        for form, pattern in forms.items():
            if (mpi, form) == ("ompi4", "persistent"):
                continue
            groups = [
                [(pattern.format(kind), size) for _, size in cases_of([kind], sizes)]
                for kind in kinds
            ]
            cases = [case for group in groups for case in group]
            ratios = middle(
                [round_paired(mpi, cases, turn) for turn in range(settings.rounds or 3)]
            )
            found = [[ratios[case] for case in group] for group in groups]
            cells = [f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})" for each in found]
            table.row(f"{title}, {form}", *cells)
    return str(table)


def round_apart(mpi: str, cases: Sequence[Case], turn: int) -> Times | None:
    times = {}
    for accelerated in (False, True) if turn % 2 else (True, False):
        try:
            times[accelerated] = one_way(mpi, accelerated, cases)
        except RunError as error:
            if accelerated:
                raise
            print(f"without: {error}", file=sys.stderr)
            return None
    return {case: times[False][case] / times[True][case] for case in cases}


def round_paired(mpi: str, cases: Sequence[Case], _turn: int) -> Times:
    return loop(mpi, True, "paired", cases, 2)[2]


def middle(rounds: Sequence[Times]) -> Times:
    """Each case's median. Between two it is their geometric mean, which favours neither side."""
    return {
        case: math.exp(statistics.median(math.log(ratios[case]) for ratios in rounds))
        for case in rounds[0]
    }


def settled(measure: Round, mpi: str) -> tuple[Times, Times, str]:
    """Each case's speed-up in the screening, the same with the suspects' from fresh rounds alone,
    and how many those were."""
    turns = failed = 0

    def rounds(cases: Sequence[Case], least: int, most: int) -> list[Times]:
        nonlocal turns, failed
        least, most = settings.rounds or least, settings.rounds or most
        found: list[Times] = []
        # Only the clock cuts rounds short, never what they show.
        deadline = monotonic() + 12
        while len(found) < least or (len(found) < most and monotonic() < deadline):
            if ratios := measure(mpi, cases, turns):
                found.append(ratios)
                turns += 1
            elif (failed := failed + 1) > 3:
                raise BenchError(f"{mpi} keeps failing without the flag")
        return found

    screening = rounds(cases_of(OTHERS, SOME_SIZES), 2, 2)
    first = middle(screening)
    suspects = [case for case in first if any(ratios[case] < 0.95 for ratios in screening)]
    if not suspects:
        return first, first, "none" + failures(failed)
    fresh = rounds(suspects, 3, 7)
    return first, first | middle(fresh), f"{len(suspects)}, {len(fresh)} rounds{failures(failed)}"


def others(*builds: str) -> str:
    means = Table("Mean (least)", *(MPI_BUILDS[mpi] for mpi in builds))
    worst = Table("Case", "Where", "Suspects", "Below 0.95", "Speed-up", "Target")
    columns = []
    for mpi in builds:
        apart, paired = settled(round_apart, mpi), settled(round_paired, mpi)
        for how, (_, ratios, suspects) in (("separate runs", apart), ("paired", paired)):
            least, (name, size) = min((ratio, case) for case, ratio in ratios.items())
            below = sum(ratio < 0.95 for ratio in ratios.values())
            worst.row(
                f"{MPI_BUILDS[mpi]}, least of {how}",
                f"{name}, {amount(size)}",
                suspects,
                f"{below} of {len(ratios)}",
                f"{least:.2f}x",
                verdict("0.95x", not below),
            )
        screened, ratios, _ = apart
        column, each = [], []
        for name in OTHERS:
            cases = cases_of([name], SOME_SIZES)
            mean = statistics.geometric_mean(screened[case] for case in cases)
            column.append(f"{mean:.2f} ({min(ratios[case] for case in cases):.2f})")
            each.append(mean)
        columns.append(column)
        overall = f"{statistics.geometric_mean(each):.2f}x"
        worst.row(f"{MPI_BUILDS[mpi]}, mean of the collectives", "", "", "", overall, "")
    for row in zip(OTHERS, *columns, strict=True):
        means.row(*row)
    return f"{means}\n\n{worst}"


@part("Other collectives, Open MPI")
def open_mpi() -> str:
    """The programs are those for allreduce, at eleven sizes from 8 B to 16 MiB. Two runs of one
    command can differ twofold on a virtual machine. So two rounds screen the cases, and the mean
    is the geometric one of those rounds alone. A case below 0.95x in either is a suspect. It gets
    three fresh rounds, and up to seven as long as 12 s have not passed; their median ratio alone
    is its figure for the least and the target. The paired figure is screened likewise and has far
    less noise: one process alternates batches through the layer with batches straight to the MPI,
    and a round's ratio is the median of neighbours."""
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
    """The paired loop on calls with no data, for which the MPI has least to do. The allreduces go
    round eight types. Each side has its best of five runs."""
    cases = [("allreduce", 0), ("bcast", 0)]
    heads = ["Allreduce", "Bcast", "Allreduce, two communicators", "Bcast, two communicators"]
    table = Table("Case", *heads, "Target")
    for mpi, title in MPI_BUILDS.items():
        costs = []
        for how in ("paired", "alternating"):
            runs = [loop(mpi, True, how, cases, 5) for _ in range(settings.rounds or 5)]
            for case in cases:
                ours, theirs = (min(times[side][case] for times in runs) for side in (0, 1))
                costs.append(1000 * (ours - theirs))
        cells = [f"{cost:+.1f} ns" for cost in costs]
        table.row(title, *cells, verdict("under 20 ns", max(costs) < 20))
    return str(table)


def whole_program(table: Table, name: str, mpi: str, command: Sequence[str], rounds: int) -> None:
    ways = {str(on): timed(prun(on, *command), environment(mpi), 30) for on in (True, False)}
    runs = interleave(ways, rounds)
    if not runs["False"].values:
        raise BenchError(f"{name} gave no result without the flag")
    ours, theirs = (series.values for series in runs.values())
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=False))
    lost = failures(runs["False"].hung + runs["False"].failed)
    times = [f"{figure(statistics.median(side))} ms" for side in (theirs, ours)]
    table.row(name + lost, *times, f"{ratio:.2f}x", verdict("0.98x", ratio >= 0.98))


@part("Whole programs")
def solver() -> str:
    """The wall time of `prun -n 2`, start-up included. Runs alternate, the times are medians of 15,
    and the speed-up is the median ratio of neighbouring runs. An iteration of the solver by
    conjugate gradients, `integration/programs/mpi_cg.c`, has a halo exchange and two allreduces of
    one number. The small grid leaves a rank a few microseconds of work between them, as at the
    limit of strong scaling; the large one leaves it a few hundred. Debian's `hpcc` has a matrix of
    500 x 500. It gets 61 runs, since it times its own loops to choose their lengths, and so varies
    by a tenth."""
    table = Table("Case", "Without", "With", "Speed-up", "Target")
    for side, solves in ((16, 2000), (256, 2)):
        for mpi, title in MPI_BUILDS.items():
            command = [program(mpi, "mpi_cg", "-O3", "-lm"), str(side), str(solves)]
            whole_program(table, f"{title}, {side} x {side}", mpi, command, 15)
    if hpcc := shutil.which("hpcc"):
        # It reads values by line number: sizes, block sizes, the grid, and choices of algorithm.
        values = "- - - 8 1 500 1 40 0 1 1 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0 "
        Path("hpccinf.txt").write_text(values.replace(" ", "\n"))
        whole_program(table, "Open MPI 4, hpcc", "ompi4", [hpcc], 61)
    return str(table)
