"""The transport."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from measure import (
    CHECKOUT,
    BenchError,
    RunError,
    built,
    interleave,
    launcher,
    mpi_env,
    program,
    run,
)
from report import Comparison, Table, amount, figure, part, verdict

KIB = 1 << 10
MIB = 1 << 20

Times = dict[int, float]
Contender = Callable[[], Times]
# For each size, prun's time and a peer's, taken within milliseconds of each other.
Pairs = dict[int, tuple[float, float]]


def perftest(test: str, sizes: Sequence[int], *options: str) -> Contender:
    job = [built("prun"), "-n", "2", "--bind-to", "core", built("prun-perftest"), "--json"]
    job += ["-t", test, "-s", ",".join(map(str, sizes)), *options]

    def measure() -> Times:
        rows = map(json.loads, run(job).stdout.splitlines())
        return {row["bytes"]: row["median_us"] for row in rows}

    return measure


def ping_pong_program(build: str) -> str:
    """Prints a line for each size: the bytes, the transport's time and the MPI's."""
    folder = Path(built("libprun_comm.so")).parent
    flags = [f"-I{CHECKOUT}/coll/capi/include", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    return program(build, "ping_pong", *flags, "-lprun_comm")


def beside(build: str, sizes: Sequence[int], buffers: str, **variables: str) -> Callable[[], Pairs]:
    """Runs an MPI and the transport in turns. prun starts all builds, to bind them alike."""
    # Open MPI 5 takes a second to close its libfabric component, which is not used here.
    # PRUN_TLS keeps UCX_TLS, which is meant for the MPI, from the transport.
    env = {**mpi_env(build), "OMPI_MCA_btl": "^ofi", "PRUN_TLS": "all", **variables}
    job = [built("prun"), "-n", "2", "--bind-to", "core"]
    job += [ping_pong_program(build), buffers, *map(str, sizes)]

    def measure() -> Pairs:
        lines = map(str.split, run(job, env, limit=40).stdout.splitlines())
        rows = [words for words in lines if len(words) == 3 and words[0].isdigit()]
        return {int(size): (float(ours), float(theirs)) for size, ours, theirs in rows}

    return measure


def ucx_perftest(test: str, size: int, iterations: int, lanes: str) -> Contender:
    tool = str(Path(launcher("ompi5")).with_name("ucx_perftest"))
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    env = {"UCX_TLS": lanes, "UCX_NET_DEVICES": "lo"} if lanes == "tcp" else {"UCX_TLS": lanes}
    client = [tool, "127.0.0.1", "-c", second, "-t", test, "-s", str(size), "-f", "-v"]
    client += ["-n", str(iterations), "-w", str(iterations // 10)]

    def measure() -> Times:
        server = ["stdbuf", "-oL", tool, "-c", first]
        with subprocess.Popen(server, stdout=subprocess.PIPE, env=os.environ | env) as process:
            try:
                if not any(b"Waiting" in line for line in process.stdout or ()):
                    raise RunError("ucx_perftest's server did not start")
                last = run(client, env).stdout.splitlines()[-1]
            finally:
                process.kill()
        _, median_us, *_, overall_rate = map(float, last.split(","))
        # A stream has only an overall rate. prun's latency is a median, so UCX's must be, too.
        return {size: median_us if test == "tag_lat" else 1e6 / overall_rate}

    return measure


OB1 = {"OMPI_MCA_pml": "ob1"}
# Open MPI takes UCX only for certain adapters unless it is told otherwise.
UCX = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
}


def against_best(
    peers: Mapping[str, Callable[[], Pairs]], targets: Mapping[int, float], rounds: int
) -> tuple[Table, list[float]]:
    """For each size, the peer that comes closest, in its round with the median ratio."""
    results = interleave(peers, rounds)
    table = Table("Case", "prun", "Peer", "Peer's result", "Speed-up", "Target")
    if missing := [name for name, series in results.items() if not series.values]:
        raise BenchError(f"no run of {', '.join(missing)} ended")
    speed_ups = []
    for size, target in targets.items():
        medians = []
        for name, series in results.items():
            pairs = [pairs[size] for pairs in series.values]
            ratios = [(theirs / ours, name, ours, theirs) for ours, theirs in pairs]
            medians.append(statistics.median_low(ratios))
        ratio, name, ours, theirs = min(medians)
        times = [f"{figure(ours)} µs", name, f"{figure(theirs)} µs"]
        table.row(amount(size), *times, f"{ratio:.2f}x", verdict(f"{target:g}x", ratio >= target))
        speed_ups.append(ratio)
    return table, speed_ups


def every_size(buffers: str) -> Table:
    sizes = [1 << power for power in range(3, 27)]
    peers = {
        "Intel MPI": beside("impi", sizes, buffers),
        "Open MPI 5, ob1": beside("ompi5", sizes, buffers, **OB1),
        "Open MPI 5, ob1, no CMA": beside("ompi5", sizes, buffers, **OB1, OMPI_MCA_smsc="^cma"),
        "Open MPI 5, UCX": beside("ompi5", sizes, buffers, **UCX),
        "Open MPI 5, UCX, no CMA": beside("ompi5", sizes, buffers, **UCX, UCX_TLS="posix,self"),
        "MPICH 5": beside("mpich5", sizes, buffers),
    }
    table, speed_ups = against_best(peers, dict.fromkeys(sizes, 1), 3)
    mean = statistics.geometric_mean(speed_ups)
    table.row("Geometric mean", "", "", "", f"{mean:.2f}x", verdict("1.25x", mean >= 1.25))
    return table


@part("Shared memory")
def ping_pong() -> Table:
    """Half a round trip between two ranks, each bound to a core, from ordinary buffers that are
    not written between sends. `integration/programs/ping_pong.c` calls an MPI and prun's C
    interface in turns of a few milliseconds, so both meet the same state of the machine. Each row
    shows the closest of Open MPI 5 on ob1 and on UCX, both with and without CMA, MPICH 5 and Intel
    MPI. Times of different rows may come from different states."""
    return every_size("untouched")


@part("Shared memory, freshly written")
def ping_pong_fresh() -> Table:
    """As above, but each rank sends the bytes that it has just received."""
    return every_size("fresh")


@part("Beside ucx_perftest")
def bare_ucx() -> Table:
    """The median half round trip of 8 B, by `tag_lat` of `prun-perftest` and `ucx_perftest`."""
    table = Comparison("µs")
    for case, lanes, iterations in ("Shared memory", "sm", 200_000), ("TCP", "tcp", 10_000):
        ours = perftest("tag_lat", [8], "-x", lanes)
        theirs = ucx_perftest("tag_lat", 8, iterations, lanes)
        results = interleave({"prun": ours, "ucx": theirs}, 7)
        mine, other = (series.pick(lambda times: times[8]) for series in results.values())
        table.compare(case, mine, "ucx_perftest", other, 1)
    return table


@part("TCP")
def tcp() -> Table:
    """The ping-pong beside the MPIs, with every library held to TCP on the loopback interface."""
    targets = {8: 1.3, MIB: 1}

    def over_tcp(build: str, **variables: str) -> Callable[[], Pairs]:
        ours = {"PRUN_TLS": "tcp", "PRUN_NET_DEVICES": "lo"}
        return beside(build, list(targets), "untouched", **ours, **variables)

    ucx = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    libfabric = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    ob1 = {**OB1, "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    peers = {
        "Open MPI 5, ob1": over_tcp("ompi5", **ob1),
        "Open MPI 5, UCX": over_tcp("ompi5", **UCX, **ucx),
        "MPICH 5": over_tcp("mpich5", MPIR_CVAR_NOLOCAL="1", **ucx, **libfabric),
        "Intel MPI": over_tcp("impi", I_MPI_FABRICS="ofi", **libfabric),
    }
    return against_best(peers, targets, 5)[0]


@part("Message rate")
def rate() -> Table:
    """Millions of 8 B messages a second, streamed one way through shared memory. `tag_bw` keeps
    32 operations in flight, as that of `ucx_perftest` does; `tag_rate` makes blocking calls."""
    tests = {test: perftest(test, [8]) for test in ("tag_bw", "tag_rate")}
    results = interleave({**tests, "ucx": ucx_perftest("tag_bw", 8, 1_000_000, "sm")}, 7)
    rates = {name: series.pick(lambda times: 1 / times[8]) for name, series in results.items()}
    table = Comparison("M/s", higher_is_better=True)
    for test in tests:
        table.compare(f"`{test}`", rates[test], "`ucx_perftest -t tag_bw`", rates["ucx"], 1.3)
    return table


@part("Memory")
def memory() -> Table:
    """The greatest growth of a rank, page tables included, when 128 ranks on one node join and
    each sends every other six messages of 8 B to 20 kB. PSS divides a shared page among its users,
    so it adds up to what the node spends; RSS counts it for each of them."""
    job = run([built("prun"), "-n", "128", built("transport-scenes"), "memory"], limit=30)
    pss, rss = (int(kib) / KIB for kib in job.stdout.split())
    table = Table("Counted as", "Memory", "Target")
    table.row("PSS", f"{figure(pss)} MiB", verdict("under 8 MiB", pss < 8))
    table.row("RSS", f"{figure(rss)} MiB", "")
    return table
