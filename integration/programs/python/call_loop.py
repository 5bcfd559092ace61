"""Times an allreduce of float32 as coll_loop.c does: call_loop.py MILLISECONDS KIND:BYTES...

Prints "KIND:BYTES MICROSECONDS" for each: the median of five batches that share the time, each as
slow as its slowest rank. KIND is array, numpy or torch. The last result is checked.
"""

import array
import statistics
import sys
import time

import numpy
import prun
import torch

BATCHES = 5
ONES = {
    "array": lambda count: array.array("f", [1] * count),
    "numpy": lambda count: numpy.ones(count, numpy.float32),
    "torch": torch.ones,
}


def batch(team: prun.Team, data: object, output: object, calls: int) -> float:
    """The seconds that one call takes."""
    team.barrier()
    begun = time.perf_counter()
    for _ in range(calls):
        team.allreduce(data, output)
    seconds = array.array("d", [(time.perf_counter() - begun) / calls])
    team.allreduce(seconds, op="max")
    return seconds[0]


def main() -> None:
    team, seconds = prun.world(), float(sys.argv[1]) / 1000
    for case in sys.argv[2:]:
        kind, size = case.split(":")
        data, output = (ONES[kind](int(size) // 4) for _ in range(2))
        estimate = min(batch(team, data, output, 200) for _ in range(3))
        calls = int(seconds / BATCHES / estimate) + 1
        median = statistics.median(batch(team, data, output, calls) for _ in range(BATCHES))
        if output[-1] != team.size:
            sys.exit(f"call_loop: {case} gave {output[-1]}")
        if team.rank == 0:
            print(case, median * 1e6)


main()
