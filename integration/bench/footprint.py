"""The memory and CPU time of prun's own processes while a job is idle."""

import contextlib
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from measure import HungError, processes


@contextlib.contextmanager
def idle_job(launch: Sequence[str], ranks: int, program: Sequence[str]) -> Iterator[None]:
    """Hold a job open, from when each of its ranks has printed a line."""
    with subprocess.Popen(
        [*launch, "-q", "-n", str(ranks), *program],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as job:
        limit = threading.Timer(60, job.kill)
        limit.start()
        try:
            if not all(job.stdout and job.stdout.readline() for _ in range(ranks)):
                raise HungError("the idle job did not start")
            yield
        finally:
            limit.cancel()
            job.terminate()


def running(binary: str) -> list[int]:
    """The processes that run this file."""
    found = []
    for pid in processes():
        with contextlib.suppress(OSError):
            if os.path.samefile(f"/proc/{pid}/exe", binary):
                found.append(pid)
    return found


def memory_mib(pids: Sequence[int], kind: str) -> float:
    """Their total `Rss` or `Pss`."""
    rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(kib) for kib in re.findall(rf"^{kind}: +(\d+)", rollups, re.MULTILINE)) / 1024


def cpu_seconds(pids: Sequence[int]) -> float:
    """The time that their threads have spent on a CPU."""
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9
