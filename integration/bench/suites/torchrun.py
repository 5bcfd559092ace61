"""In place of torchrun."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from measure import BenchError, built, interleave, run
from report import Comparison, Table, cluster, part

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TORCH = Path(os.environ.get("TEST_PEERS") or CACHE / "prun-peers", "torch/bin")

# The nodes of the cluster share one clock.
SCRIPT = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(f"reduced {time.time()}\\n", end="")
dist.destroy_process_group()
"""


def first_collective(command: Sequence[str]) -> Callable[[], float]:
    """A contender that gives the milliseconds until the last rank has its first result."""

    def contender() -> float:
        begun = time.time()
        words = run(command, {"PYTHON_EXEC": str(TORCH / "python")}, limit=60).stdout.split(
            "reduced "
        )
        return (max(float(rest.split()[0]) for rest in words[1:]) - begun) * 1000

    return contender


def launchers() -> dict[str, str]:
    if not (TORCH / "torchrun").exists():
        raise BenchError(f"{TORCH} has no torchrun; `make bench` installs it")
    Path("train.py").write_text(SCRIPT)
    return {"prun": built("prun"), "torchrun": str(TORCH / "torchrun")}


@part("From the command to the first collective")
def one_node() -> Table:
    """The same line under either name, until every rank has the result of an `all_reduce` through
    Gloo. Nearly all of prun's time is the ranks' own `import torch`."""
    table, paths = Comparison("ms"), launchers()
    for line in ["--standalone --nproc-per-node 2", "--nproc-per-node 2"]:
        contenders = {
            name: first_collective([path, *line.split(), "train.py"])
            for name, path in paths.items()
        }
        results = interleave(contenders, rounds=3)
        table.compare(f"`{line}`", results["prun"], "torchrun", results["torchrun"], 1.5)
    return table


@part("The same on two nodes", cluster(2))
def two_nodes() -> Table:
    """One rank on each node. ssh starts a launcher on each, but for `--torch -H`, where prun
    logs in itself. The nodes are namespaces of one machine, and share its CPUs."""
    table, paths = Comparison("ms"), launchers()
    line = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1 train.py"

    def on_each_node(launcher: str) -> list[str]:
        remote = f"cd $PWD; PYTHON_EXEC=$PYTHON_EXEC {launcher} {line}"
        return ["sh", "-c", f'ssh n1 "{remote}" & ssh n2 "{remote}" && wait $!']

    contenders = {
        "A launcher on each node": first_collective(on_each_node(paths["prun"])),
        "`--torch -H n1,n2`": first_collective(
            [paths["prun"], "--torch", "-H", "n1,n2", "train.py"]
        ),
        "torchrun": first_collective(on_each_node(paths["torchrun"])),
    }
    results = interleave(contenders, rounds=3)
    for case in list(contenders)[:2]:
        table.compare(case, results[case], "torchrun", results["torchrun"], 1.5)
    return table
