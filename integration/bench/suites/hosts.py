"""Launching over SSH."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from footprint import cpu_seconds, idle_job, memory_mib, running
from measure import CHECKOUT, built, interleave, launcher, program, timed
from report import Comparison, Table, cluster, figure, part, verdict


def hosts(nodes: int, slots: int) -> str:
    return ",".join(f"n{node}:{slots}" for node in range(1, nodes + 1))


def true_on(nodes: int, rounds: int, against_prrte: float) -> Table:
    job, limit = [hosts(nodes, 1), "-n", str(nodes), "true"], 3 + nodes / 6
    logins = f"for node in $(seq {nodes}); do ssh n$node true & done; wait"
    contenders: dict[str, Callable[[], float]] = {
        "prun": timed([built("prun"), "-H", *job], limit=60),
        "hydra": timed([launcher("mpich5"), "-hosts", *job], limit=limit),
        "PRRTE": timed([launcher("ompi5"), "-H", *job], limit=limit),
        "bare logins": timed(["sh", "-c", logins], limit=60),
    }
    results = interleave(contenders, rounds)
    table = Comparison("ms")
    for peer, target in {"hydra": 1, "PRRTE": against_prrte, "bare logins": None}.items():
        table.compare(f"`true` on {nodes} nodes", results["prun"], peer, results[peer], target)
    return table


@part("4 nodes", cluster(4))
def true4() -> Table:
    """The wall time of one rank a node. The nodes are namespaces of one machine, each with a real
    sshd, so they share its CPUs and a tree cannot spread the cost of the logins. "Bare logins"
    runs `ssh NODE true` for all nodes at once."""
    return true_on(4, 21, 1.3)


@part("32 nodes", cluster(32))
def true32() -> Table:
    """As for 4 nodes."""
    return true_on(32, 5, 1.7)


@part("128 nodes", cluster(128))
def true128() -> Table:
    """As for 4 nodes."""
    return true_on(128, 3, 1.7)


@part("PMIx wire-up across nodes", cluster(32))
def pmix() -> Table:
    """The wall time of a job in which each rank puts a value, joins a fence and gets every
    rank's value."""
    job = ["-H", hosts(32, 4), "-n", "128", program("pmix", "pmix_exchange")]
    results = interleave(
        {
            "prun": timed([built("prun"), *job], limit=60),
            "PRRTE": timed([launcher("ompi5"), "--bind-to", "none", *job], limit=20),
        },
        rounds=5,
    )
    table = Comparison("ms")
    table.compare("32 nodes x 4 ranks", results["prun"], "PRRTE", results["PRRTE"], 1.5)
    return table


@part("An idle agent", cluster(2))
def idle() -> Table:
    """The agent and keeper of one node with four idle PMIx clients, watched for 20 s. The resident
    size counts a shared page once for each process; the proportional size divides it."""
    prun, seconds = built("prun"), 20
    with idle_job([prun, "-H", hosts(2, 4)], 8, [program("pmix", "pmix_idle")]):
        node = Path("/run/netns/n2")
        pids = [pid for pid in running(prun) if os.path.samefile(f"/proc/{pid}/ns/net", node)]
        before = cpu_seconds(pids)
        time.sleep(seconds)
        percent = (cpu_seconds(pids) - before) / seconds * 100
        resident, proportional = (memory_mib(pids, size) for size in ("Rss", "Pss"))
    table = Table("Measure", "Result", "Target")
    table.row("Resident", f"{figure(resident)} MiB", verdict("under 15 MiB", resident < 15))
    table.row("Proportional", f"{figure(proportional)} MiB", "")
    table.row("Share of a CPU", f"{percent:.4f}%", verdict("under 0.05%", percent < 0.05))
    return table


def simulate(name: str) -> str:
    test = ["--lib", name, "--", "--ignored", "--nocapture"]
    command = ["cargo", "test", "--quiet", "--release", "--package", "prun-launcher", *test]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout


@part("Simulated scale", ())
def simulated() -> Table:
    """Simulated: the real root and relays on a virtual clock, with 128 make-believe ranks on each
    node and a fan-out of 32. A login or a message is one round. The whole job has a fence of all
    nodes with four bytes from each, a fence of pairs, a fetch and the exits. Bytes are the most on
    any one link between agents; memory is the peak of the root's heap."""
    traffic = ["Data towards the nodes", "Data towards prun"]
    table = Table("Nodes", "Rounds to start", "Rounds in all", *traffic, "prun's memory")
    for line in re.findall(r"cost ([\d ]+)", simulate("print_costs")):
        nodes, to_start, rounds, *sizes = map(int, line.split())
        down, up, heap = (size / 1024 for size in sizes)
        sent = [f"{figure(size)} KiB" for size in (down, up)]
        table.row(f"{nodes:,}", str(to_start), str(rounds), *sent, f"{figure(heap / 1024)} MiB")
    return table


@part("A simulated step", ())
def step() -> Table:
    """Simulated: the same job as a step under the srun plugin, where the head has a link to every
    node. Bytes are all that the head sends. They grow with the square of the nodes, since each
    node gets every host's name and the whole fence. The time is the real time that the root and
    the head take on one core, without any socket."""
    table = Table("Nodes", "Rounds in all", "Data sent by srun's host", "Time on srun's host")
    for line in re.findall(r"step ([\d .]+)", simulate("print_step_costs")):
        nodes, rounds, sent, seconds = line.split()
        table.row(f"{int(nodes):,}", rounds, f"{figure(int(sent) / 2**20)} MiB", f"{seconds} s")
    return table
