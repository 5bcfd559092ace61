"""The Python package."""

import os
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

from measure import CHECKOUT, BenchError, built, interleave, python_path, run
from report import Table, amount, figure, part, verdict
from suites.collectives import with_library

KINDS = {"array": "`array`", "numpy": "NumPy", "torch": "PyTorch"}
SIZES = (8, 1024)
MILLISECONDS = "100"


def python_with_frameworks() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return str(Path(os.environ.get("TEST_PEERS") or cache / "prun-peers", "torch/bin/python"))


def loop(ranks: int, command: Sequence[str], *kinds: str) -> Callable[[], dict[str, float]]:
    """A contender that gives the microseconds of a call, by `KIND:BYTES`."""
    cases = [f"{kind}:{size}" for kind in kinds for size in SIZES]
    job = [built("prun"), "-n", str(ranks), *command, MILLISECONDS, *cases]
    env = {"PYTHONPATH": python_path(), "PRUN_COLL_TABLE": "none"}

    def measure() -> dict[str, float]:
        lines = run(job, env, limit=60).stdout.splitlines()
        return {case: float(time) for case, time in map(str.split, lines)}

    return measure


@part("The cost of a call from Python")
def call() -> Table:
    """`team.allreduce(data, output)` on float32 in a `for` loop, beside `prun_allreduce` in a C
    loop. Both arrays are looked at anew in each call. NumPy's and those of `array` come through the
    buffer protocol, and PyTorch's through DLPack."""
    table = Table("Ranks", "Size", "C", *KINDS.values(), "Target")
    script = [python_with_frameworks(), f"{CHECKOUT}/integration/programs/python/call_loop.py"]
    in_c = [with_library("coll_loop", "-DPRUN")]
    for ranks in (1, 2):
        contenders = {"Python": loop(ranks, script, *KINDS), "C": loop(ranks, in_c, "allreduce")}
        results = interleave(contenders, 3)
        for size in SIZES:
            theirs = results["C"].pick(itemgetter(f"allreduce:{size}")).median()
            medians = [theirs]
            medians += (results["Python"].pick(itemgetter(f"{it}:{size}")).median() for it in KINDS)
            times = [time for time in medians if time is not None]
            if len(times) < len(medians):
                raise BenchError("the C loop failed in every round")
            goal = verdict("under 1 µs more than C", max(times) - times[0] < 1)
            table.row(str(ranks), amount(size), *(f"{figure(time)} µs" for time in times), goal)
    return table
