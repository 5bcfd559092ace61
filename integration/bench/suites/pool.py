"""A standing pool."""

import contextlib
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from footprint import memory_mib, running
from measure import BenchError, built, interleave, launcher, program, run
from report import Comparison, Table, cluster, figure, part, verdict

HOSTS = "n1:2,n2:2,n3:2,n4:2"


@contextlib.contextmanager
def our_pool() -> Iterator[list[str]]:
    """Keep a pool up, and give the command that runs a job in it."""
    run([built("prunctl"), "pool", "start", "-H", HOSTS], limit=60)
    try:
        yield [built("prun"), "--pool"]
    finally:
        run([built("prunctl"), "pool", "stop"], limit=60)


@contextlib.contextmanager
def prrte_dvm() -> Iterator[list[str]]:
    """The same with PRRTE, whose start sometimes hangs."""
    tools, uri = Path(launcher("ompi5")).parent, Path("dvm.uri").absolute()
    command = [str(tools / "prte"), "--host", HOSTS, "--report-uri", str(uri)]
    os.environ.update(PRTE_ALLOW_RUN_AS_ROOT="1", PRTE_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    for _ in range(3):
        with open("dvm.log", "w") as log, subprocess.Popen(command, stdout=log) as dvm:
            try:
                for _ in range(100):
                    if "DVM ready" in Path("dvm.log").read_text():
                        yield [str(tools / "prun"), "--dvm-uri", f"file:{uri}"]
                        return
                    time.sleep(0.1)
            finally:
                dvm.kill()
    raise BenchError("prte did not start")


def rate(job: Sequence[str], jobs: int, at_once: int, limit: float = 20) -> Callable[[], float]:
    """A contender that gives the jobs a second, each job being a run of this command."""
    script = f"seq {jobs} | xargs -P {at_once} -I @@ {shlex.join(job)}"
    return lambda: jobs / run(["sh", "-c", script], limit=limit).seconds


@part("Jobs a second", cluster(4))
def throughput() -> Table:
    """Jobs of two ranks on 4 nodes of two slots, each started by its own `prun`. The peer is `prte`
    with PRRTE's `prun`, which is given the DVM's address, as it comes and with `--stdin none`, with
    which it hangs less often. The nodes are namespaces of one machine,
    reached by ssh, so launchers, daemons and ranks share its CPUs."""
    table = Comparison("jobs/s", higher_is_better=True)
    cases: list[tuple[str, list[str], int, float | None]] = [
        ("`-n 2 true`, one at a time", ["-n", "2", "true"], 1, 10),
        ("`-n 2 true`, four at a time", ["-n", "2", "true"], 4, 10),
        ("The same on two nodes each", ["-n", "2", "--map-by", "node", "true"], 4, None),
        ("A PMIx fence, four at a time", ["-n", "2", program("pmix", "pmix_exchange")], 4, None),
    ]
    with our_pool() as ours, prrte_dvm() as theirs:
        for case, job, at_once, target in cases:
            contenders = {
                "prun": rate([*ours, *job], 10 * at_once, at_once),
                "PRRTE": rate([*theirs, *job], 4 * at_once, at_once, limit=2.5),
                "PRRTE, no input": rate(
                    [*theirs, "--stdin", "none", *job], 4 * at_once, at_once, 2.5
                ),
            }
            results = interleave(contenders, rounds=7)
            for peer in list(results)[1:]:
                table.compare(case, results["prun"], peer, results[peer], target)
    return table


def footprint() -> tuple[float, int]:
    """The resident MiB and the descriptors of all that the pool keeps running, but for ssh."""
    # Each daemon forks its next agent just after a job.
    time.sleep(0.5)
    pids = running(built("prun"))
    return memory_mib(pids, "Rss"), sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)


@part("10,000 jobs", cluster(4))
def endurance() -> Table:
    """The master, the four daemons, their keepers and their waiting agents, summed, as 10,000 jobs
    pass eight at a time. Of each 1,000, 50 are PMIx jobs, 100 span two nodes and 10 fail."""
    table = Table("After", "Resident", "Descriptors", "Target")
    with our_pool() as prun:
        exchange = program("pmix", "pmix_exchange")
        batch = [
            rate([*prun, "-n", "2", "true"], 840, 8, limit=120),
            rate([*prun, "-n", "2", "--map-by", "node", "true"], 100, 8, limit=120),
            rate([*prun, "-n", "2", exchange], 25, 8, limit=120),
            rate([*prun, "-n", "4", exchange], 25, 8, limit=120),
            rate(["sh", "-c", f"! {shlex.join(prun)} -n 2 false"], 10, 8, limit=120),
        ]
        for thousands in range(1, 11):
            for jobs in batch:
                jobs()
            memory, descriptors = footprint()
            if thousands == 1:
                first = memory, descriptors
            level = memory <= first[0] * 1.02 and descriptors == first[1]
            goal = verdict("within 2%, and no more descriptors", level) if thousands == 10 else ""
            if thousands in (1, 5, 10):
                table.row(f"{thousands},000 jobs", f"{figure(memory)} MiB", str(descriptors), goal)
    return table
