"""The transport."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from measure import RunError, Series, built, interleave, launcher, mpi_env, program, run
from report import Comparison, Table, amount, figure, part, verdict

KIB = 1 << 10
MIB = 1 << 20

Times = dict[int, float]
Contender = Callable[[], Times]


def perftest(test: str, sizes: Sequence[int], *options: str) -> Contender:
    job = [built("prun"), "-n", "2", "--bind-to", "core", built("prun-perftest"), "--json"]
    job += ["-t", test, "-s", ",".join(map(str, sizes)), *options]

    def measure() -> Times:
        rows = map(json.loads, run(job).stdout.splitlines())
        return {row["bytes"]: row["median_us"] for row in rows}

    return measure


def mpi(build: str, sizes: Sequence[int], buffers: str, **variables: str) -> Contender:
    """All builds are started by prun, so that they are bound alike."""
    # Open MPI 5 takes a second to close its libfabric component, which is not used here.
    env = {**mpi_env(build), "OMPI_MCA_btl": "^ofi", **variables}
    job = [built("prun"), "-n", "2", "--bind-to", "core", program(build, "ping_pong", "-O2")]
    job += [buffers, *map(str, sizes)]

    def measure() -> Times:
        lines = map(str.split, run(job, env).stdout.splitlines())
        return {int(words[0]): float(words[1]) for words in lines if words and words[0].isdigit()}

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
        # The overall message rate, which has more digits than the latency.
        return {size: 1e6 / float(last.split(",")[-1])}

    return measure


OB1 = {"OMPI_MCA_pml": "ob1"}
# Open MPI takes UCX only for certain adapters unless it is told otherwise.
UCX = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
}


def as_they_come(sizes: Sequence[int], buffers: str) -> dict[str, Contender]:
    return {
        "Open MPI 5, ob1": mpi("ompi5", sizes, buffers, **OB1),
        "Open MPI 5, UCX": mpi("ompi5", sizes, buffers, **UCX),
        "MPICH 5": mpi("mpich5", sizes, buffers),
        "Intel MPI": mpi("impi", sizes, buffers),
    }


def tuned(sizes: Sequence[int], buffers: str) -> dict[str, Contender]:
    return {
        "Open MPI 5, ob1, no CMA": mpi("ompi5", sizes, buffers, **OB1, OMPI_MCA_smsc="^cma"),
        "Open MPI 5, UCX, no CMA": mpi("ompi5", sizes, buffers, **UCX, UCX_TLS="posix,self"),
    }


def against_best(
    table: Comparison,
    case: str,
    size: int,
    results: Mapping[str, Series[Times]],
    peers: Sequence[str],
    target: float,
) -> None:
    at_size = {
        name: series.pick(lambda times: times[size])
        for name, series in results.items()
        if all(size in times for times in series.values)
    }
    rivals = [name for name in peers if name in at_size]
    best = min(rivals, key=lambda name: at_size[name].median() or float("inf"))
    table.compare(case, at_size["prun"], best, at_size[best], target)


def ours(sizes: Sequence[int], buffers: str) -> Contender:
    return perftest("tag_lat", sizes, *(["--fresh"] if buffers == "fresh" else []))


def small(buffers: str) -> Table:
    sizes = [8, KIB, 64 * KIB]
    peers = as_they_come(sizes, buffers) | tuned(sizes, buffers)
    if buffers == "untouched":
        peers["ucx_perftest"] = ucx_perftest("tag_lat", 8, 200_000, "sm")
    results = interleave({"prun": ours(sizes, buffers), **peers}, 5)
    table = Comparison("µs")
    for size in sizes:
        against_best(table, amount(size), size, results, list(peers), 1.2)
    return table


def large(buffers: str) -> Table:
    sizes = [MIB, 16 * MIB]
    plain, adjusted = as_they_come(sizes, buffers), tuned(sizes, buffers)
    results = interleave({"prun": ours(sizes, buffers), **plain, **adjusted}, 5)
    table = Comparison("µs")
    for size in sizes:
        against_best(table, f"{amount(size)}, as it comes", size, results, list(plain), 2)
        against_best(table, f"{amount(size)}, tuned", size, results, [*plain, *adjusted], 1)
    return table


@part("Shared memory, small messages")
def small_untouched() -> Table:
    """Half a round trip between two ranks, each bound to a core, from ordinary buffers that are
    not written between sends. The MPIs run the same loop, `integration/programs/ping_pong.c`. Each
    row shows the best of Open MPI 5 on ob1 and on UCX, both with and without CMA, MPICH 5, Intel
    MPI and, at 8 B, `ucx_perftest`."""
    return small("untouched")


@part("Shared memory, small messages, freshly written")
def small_fresh() -> Table:
    """As above, but each rank sends the bytes that it has just received."""
    return small("fresh")


@part("Shared memory, large messages")
def large_untouched() -> Table:
    """As for small messages. A peer is tuned by switching CMA off."""
    return large("untouched")


@part("Shared memory, large messages, freshly written")
def large_fresh() -> Table:
    """As above, but each rank sends the bytes that it has just received."""
    return large("fresh")


@part("TCP")
def tcp() -> Table:
    """The same ping-pong with every library held to TCP on the loopback interface."""
    sizes = [8, MIB]
    ucx = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    libfabric = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    ob1 = {**OB1, "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    peers = {
        "Open MPI 5, ob1": mpi("ompi5", sizes, "untouched", **ob1),
        "Open MPI 5, UCX": mpi("ompi5", sizes, "untouched", **UCX, **ucx),
        "MPICH 5": mpi("mpich5", sizes, "untouched", MPIR_CVAR_NOLOCAL="1", **ucx, **libfabric),
        "Intel MPI": mpi("impi", sizes, "untouched", I_MPI_FABRICS="ofi", **libfabric),
        "ucx_perftest": ucx_perftest("tag_lat", 8, 10_000, "tcp"),
    }
    results = interleave({"prun": perftest("tag_lat", sizes, "-x", "tcp"), **peers}, 5)
    table = Comparison("µs")
    for size, target in zip(sizes, (1.3, 1), strict=True):
        against_best(table, amount(size), size, results, list(peers), target)
    return table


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
