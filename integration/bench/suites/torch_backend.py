"""The PyTorch backend."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path

from measure import CHECKOUT, Series, built, interleave, python_path, run
from report import Comparison, Table, amount, cluster, part, summary, verdict

PROGRAM = CHECKOUT / "integration" / "programs" / "torch_speed.py"
TARGETS = {1 << 10: 30, 1 << 20: 8, 16 << 20: 3}
# The nodes of a cluster share their CPUs, so each would bind its only rank to the first.
CPUS = " ".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
BOUND = ["bash", "-c", f'cpus=({CPUS}); exec taskset -c ${{cpus[RANK]}} "$@"', "-"]
BATCH = ["chrt", "--batch", "0"]
GLOOS = {"Gloo, unbound": [], "Gloo, unbound, batch": BATCH, "Gloo, bound, batch": BOUND + BATCH}

Figures = Series[dict[str, float]]


def race(hosts: list[str], interface: str, *cases: str) -> dict[str, Figures]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    python = Path(os.environ.get("TEST_PEERS") or cache / "prun-peers", "torch/bin/python")
    env = {
        "PYTHONPATH": python_path(),
        "GLOO_SOCKET_IFNAME": interface,
        "XDG_CONFIG_HOME": os.getcwd(),
    }

    def job(backend: str, wrapper: list[str]) -> Callable[[], dict[str, float]]:
        rank = [*wrapper, str(python), str(PROGRAM), backend, *cases]
        command = [built("prun"), "--torch", *hosts, "-n", "2", "--bind-to", "none", *rank]
        return lambda: dict(json.loads(run(command, env, 90).stdout.splitlines()[-1]))

    peers = {name: job("gloo", wrapper) for name, wrapper in GLOOS.items()}
    return interleave({"prun": job("prun", BOUND), **peers}, rounds=3)


def compare(
    table: Comparison, case: str, results: dict[str, Figures], key: str, target: float | None
) -> float:
    """Adds a row with the best of Gloo's settings, and gives the speed-up."""
    picked = {name: series.pick(lambda it: it[key]) for name, series in results.items()}
    ours = picked["prun"].median() or 0
    medians = {name: median for name in GLOOS if (median := picked[name].median())}
    sign = -1 if table.higher_is_better else 1
    best = min(medians, key=lambda name: sign * medians[name])
    table.compare(case, picked["prun"], best, picked[best], target)
    return float((medians[best] / ours) ** sign)


@part("Beside Gloo on one host")
def one_host() -> Table:
    """Two ranks of one thread each, through `torch.distributed`. prun's are bound to a core each.
    Each row has the best of three settings for Gloo: as it comes, and under `SCHED_BATCH` both
    bound and unbound. That policy keeps its threads from preempting each other, and makes its short
    calls several times faster. The transformer has four layers of width 256, is split as in
    Megatron-LM, and decodes one token at a time, with two `all_reduce` calls a layer. The DDP model
    has two linear layers of width 512, and a batch of one."""
    results = race([], "lo", "allreduce", "decode", "ddp")
    table = Comparison("µs")
    for size, target in TARGETS.items():
        compare(table, f"`all_reduce` of {amount(size)}", results, str(size), target)
    table.unit = "ms"
    compare(table, "A DDP step", results, "ddp", 1.5)
    alone = summary(results["prun"].pick(lambda it: it["alone"]), "ms")
    table.row("That step with no communication", alone, "", "", "", "")
    table.unit, table.higher_is_better = "tokens/s", True
    compare(table, "Tensor-parallel decoding", results, "decode", 1.5)
    return table


@part("Beside Gloo on two hosts", cluster(2))
def two_hosts() -> Table:
    """As on one host, with one rank on each node, over TCP. The nodes are namespaces of one
    machine, so no real network is in the way."""
    results, table = race(["-H", "n1,n2"], "eth0", "allreduce"), Comparison("µs")
    mean = statistics.geometric_mean(
        compare(table, f"`all_reduce` of {amount(size)}", results, str(size), None)
        for size in TARGETS
    )
    table.row("Geometric mean", "", "", "", f"{mean:.2f}x", verdict("1.5x", mean >= 1.5))
    return table
