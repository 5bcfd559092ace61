#!/usr/bin/env python3
"""Runs a job for each value, side by side, from one thread: sweep.py RANKS VALUES PROGRAM [ARGS].

Each job's rank 0 reads one of the comma-separated values on its standard input. With the package
`prun` installed:

    examples/sweep.py 2 1,2,3 sed 's/^/got /'
"""

import asyncio
import sys
from collections.abc import Sequence

import prun


async def run(ranks: int, command: Sequence[str], value: str) -> int:
    # Jobs side by side would otherwise be bound to the same cores.
    async with prun.Job(command, n=ranks, input=f"{value}\n", bind_to="none", timeout=600) as job:
        async for line in job:
            file = sys.stdout if line.stream == "stdout" else sys.stderr
            print(f"{value}, rank {line.rank}: {line.text}", file=file)
        outcome = await job.wait_async()
    print(f"{value}: exit codes {[rank.returncode for rank in outcome.ranks]}")
    return outcome.returncode


async def sweep(ranks: int, values: Sequence[str], command: Sequence[str]) -> int:
    return max(await asyncio.gather(*(run(ranks, command, value) for value in values)))


if __name__ == "__main__":
    if len(sys.argv) < 4 or not sys.argv[1].isdecimal():
        sys.exit("usage: sweep.py RANKS VALUES PROGRAM [ARGUMENTS]")
    try:
        sys.exit(asyncio.run(sweep(int(sys.argv[1]), sys.argv[2].split(","), sys.argv[3:])))
    except (prun.StartError, ValueError) as error:
        sys.exit(f"sweep.py: {error}")
