"""Placement."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from measure import Run, built, interleave, launcher, run, timed
from report import Comparison, Table, figure, part, verdict

SHAPE = "package:2 group:4 [numa] l3:2 core:8 pu:2"
SLOTS = 100


def hostfile(hosts: int) -> str:
    path = Path(f"hosts-{hosts}")
    path.write_text("".join(f"n{host} slots={SLOTS}\n" for host in range(hosts)))
    return str(path)


def dry_run(*options: str) -> list[str]:
    return [built("prun"), "--dry-run", "--topology", SHAPE, *options, "true"]


def rankfile(hosts: int) -> str:
    with open("ranks", "w") as file:
        for rank in range(hosts * SLOTS):
            file.write(f"rank {rank}=n{rank // SLOTS} slot={rank % SLOTS}\n")
    return "ranks"


@part("A million ranks", ())
def million() -> Table:
    """The wall time and peak memory of `prun --dry-run`, which reads the files, places the job
    and draws it. Each host has 128 cores and 100 slots. The target is under 1 s and 200 MiB."""
    full = ["--hostfile", hostfile(10_000)]
    cases = {
        "Default shares, a tenth of the size": (1_000, ["--hostfile", hostfile(1_000)]),
        "Default shares": (10_000, full),
        "Default shares, four times the size": (40_000, ["--hostfile", hostfile(40_000)]),
        "`--map-by node --bind-to core`": (10_000, [*full, "--map-by=node", "--bind-to=core"]),
        "`--map-by numa:SPAN`": (10_000, [*full, "--map-by=numa:SPAN"]),
        "A rankfile with a line for each rank": (10_000, ["--rankfile", rankfile(10_000)]),
    }

    def contender(options: list[str]) -> Callable[[], Run]:
        return lambda: run(dry_run(*options))

    results = interleave({case: contender(options) for case, (_, options) in cases.items()}, 3)
    table = Table("Case", "Ranks", "Hosts", "Time", "Per rank", "Memory", "Target")
    for case, (hosts, _) in cases.items():
        seconds = results[case].pick(lambda done: done.seconds).median() or 0
        mib = max(done.peak_bytes for done in results[case].values) / 2**20
        table.row(
            case,
            f"{hosts * SLOTS:,}",
            f"{hosts:,}",
            f"{figure(seconds * 1000)} ms",
            f"{figure(seconds * 1e9 / (hosts * SLOTS))} ns",
            f"{figure(mib)} MiB",
            verdict("1 s, 200 MiB", seconds < 1 and mib < 200) if hosts == 10_000 else "",
        )
    return table


@part("Beside PRRTE")
def beside_prrte() -> Table:
    """`--map-by core` on the same hosts, against `prterun --rtos donotlaunch`. prun also draws
    its map, while PRRTE prints none."""
    subprocess.run(["lstopo-no-graphics", "-i", SHAPE, "--of", "xml", "shape.xml"], check=True)
    prterun = [str(Path(launcher("ompi5")).with_name("prterun")), "--allow-run-as-root"]
    prterun += ["--rtos", "donotlaunch", "--prtemca", "hwloc_use_topo_file", "shape.xml"]
    table = Comparison("ms")
    for hosts in (10, 100):
        job = ["--hostfile", hostfile(hosts), "--map-by", "core"]
        results = interleave(
            {"prun": timed(dry_run(*job)), "PRRTE": timed([*prterun, *job, "true"])}, 3
        )
        case = f"{hosts * SLOTS:,} ranks on {hosts} hosts"
        table.compare(case, results["prun"], "PRRTE", results["PRRTE"])
    return table
